"""A real ComfyUI server, and the demo prompt to send it."""

import importlib.util
import io
import json
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import torch
from PIL import Image
from stand_in_switch import SWITCH

from comfyui_dyno.command.demo import DEMO
from comfyui_dyno.command.local_server import LocalServer
from support.profiles import strict

# Nodes with a known delay or a known fault.
HELPERS = """
import gc
import itertools
import pathlib
import time

gc.freeze()  # the host collects between prompts, and would walk all that it has imported

class Wait:
    INPUT_TYPES = classmethod(lambda _: {"required": {"value": ("*",), "seconds": ("FLOAT", {"max": 100})}})
    RETURN_TYPES, FUNCTION = ("*",), "run"

    def run(self, value, seconds, **_):
        time.sleep(seconds)
        return (value,)

class WaitOrStop(Wait):
    def run(self, value, seconds):
        import comfy.model_management
        for _ in range(round(20 * seconds)):
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)
        return (value,)

class Fail(Wait):
    def run(self, value, seconds):
        raise ValueError("planted fault")

class SlowSteps(Wait):
    def run(self, value, seconds):
        model = value.clone()
        model.add_wrapper("diffusion_model", lambda call, *a, **k: (time.sleep(seconds), call(*a, **k))[1])
        return (model,)

class HeldSteps(Wait):
    INPUT_TYPES = classmethod(lambda _: {"required": {"value": ("*",), "free_calls": ("INT", {})}})

    def run(self, value, free_calls):
        import comfy.model_management
        model, calls, hold = value.clone(), itertools.count(), pathlib.Path(__file__).with_name("hold")

        def held(call, *arguments, **more):
            is_free = next(calls) < free_calls
            while not is_free and hold.exists():
                comfy.model_management.throw_exception_if_processing_interrupted()
                time.sleep(0.05)
            return call(*arguments, **more)

        model.add_wrapper("diffusion_model", held)
        return (model,)

class SlowEnd(Wait):
    def run(self, value, seconds):
        import comfy.memory_management as host
        real = host.set_ram_cache_release_state  # the host calls it between its last message and the prompt's end

        def once(*arguments):
            host.set_ram_cache_release_state = real
            time.sleep(seconds)
            real(*arguments)

        host.set_ram_cache_release_state = once
        return (value,)

class NeedsNoProvider(Wait):
    def run(self, value, seconds):
        from comfy_execution.cache_provider import _has_cache_providers
        assert not _has_cache_providers()
        return (value,)

NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in (Wait, *Wait.__subclasses__())}

from comfy_api.latest import io
from server import PromptServer

kept = [{"new_id": name, "old_id": name} for name in ("value", "seconds")]
PromptServer.instance.node_replace_manager.register(io.NodeReplace("Wait", "RenamedWait", ["seconds"], kept))

for name, gives, more in (
    ("SlowLoader", "MODEL", "file"), ("SlowEncode", "CONDITIONING", "clip"), ("SlowDecode", "IMAGE", "vae")
):
    inputs = {"required": Wait.INPUT_TYPES()["required"] | {more: ("*",)}}
    members = {"RETURN_TYPES": (gives,), "INPUT_TYPES": staticmethod(inputs.copy)}
    NODE_CLASS_MAPPINGS[name] = type(name, (Wait,), members)
"""


def complaints(log):
    """The lines of a server's log that a user would worry about."""
    return [line for line in log.splitlines() if re.search(r"WARNING|ERROR|Traceback|Warning:|^[WE]\d{4} ", line)]


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def demo_prompt(steps=3, **profiler):
    """1 is the demo model, 2 the Profiler, 3 the sampler, 4 the decoder and 5 saves the picture."""
    prompt = json.loads(DEMO.read_text())
    prompt["2"]["inputs"] |= profiler
    prompt["3"]["inputs"]["steps"] = steps
    return prompt


def unsampled_prompt(seconds=0):
    """1 makes a picture, 2 waits and 3 previews it."""
    return {
        "1": node("EmptyImage", width=32, height=32, batch_size=1, color=0x406080),
        "2": node("Wait", value=["1", 0], seconds=seconds),
        "3": node("PreviewImage", images=["2", 0]),
    }


def with_model(prompt, *chain):
    """Puts nodes between the demo model and the Profiler. One that names a file replaces the model."""
    source = ["1", 0]
    for i, link in enumerate(chain):
        key = "value" if link["class_type"] in ("Wait", "Fail", "SlowSteps", "SlowEnd") else "model"
        prompt[f"m{i}"] = node(
            link["class_type"], **link["inputs"], **({} if "model_name" in link["inputs"] else {key: source})
        )
        source = [f"m{i}", 0]
    prompt["2"]["inputs"]["model"] = source
    return prompt


def with_more_samplers(prompt, count):
    """Each goes on from the last one's latent."""
    for i in range(count):
        latent = prompt["4"]["inputs"]["samples"]
        prompt[f"s{i}"] = node("KSampler", **prompt["3"]["inputs"] | {"latent_image": latent})
        prompt["4"]["inputs"]["samples"] = [f"s{i}", 0]
    return prompt


class Server(LocalServer):
    def __init__(self, base, *flags):
        (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
        (base / "custom_nodes" / "helpers.py").write_text(HELPERS)
        (base / "custom_nodes" / "stand_in_switch.py").write_text(SWITCH)
        if not importlib.util.find_spec("comfyui_frontend_package"):
            flags = (*flags, "--front-end-root", str(base))
        device = [] if torch.cuda.is_available() else ["--cpu"]
        # On Hopper and Blackwell torch gives a process's first attention call to cuDNN, whatever ComfyUI asks for,
        # so a server's first picture would differ a little from later ones.
        super().__init__(base, [*device, *flags], {"TRITON_INTERPRET": "0", "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"})

    def raw(self, path, body=None):
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode())
        try:
            with urllib.request.urlopen(request, timeout=120) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def get(self, path, body=None):
        return json.loads(self.raw(path, body) or "null")

    def queue(self, prompt, **more):
        return self.get("/prompt", {"prompt": prompt, **more})["prompt_id"]

    def until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline and self.process.poll() is None, self.log.read_text()[-3000:]
            time.sleep(0.05)
        return result

    @contextmanager
    def holding_steps(self):
        """A model from HeldSteps waits meanwhile, so that a page can take any time to show what is running."""
        (hold := self.base / "custom_nodes" / "hold").touch()
        try:
            yield
        finally:
            hold.unlink()

    def history(self, prompt_id):
        return self.until(lambda: self.get(f"/history/{prompt_id}").get(prompt_id))

    def run(self, prompt, **more):
        history = self.history(self.queue(prompt, **more))
        # As text, since pytest would cut the exception out of a list.
        assert history["status"]["status_str"] == "success", str(history["status"]["messages"][-1])
        return history

    def view(self, entry):
        return self.raw(f"/view?{urllib.parse.urlencode(entry)}")

    def report(self, history, node_id="2"):
        return strict(self.view(history["outputs"][node_id]["dyno_report"][0]))

    def pixels(self, history, node_id="5"):
        return Image.open(io.BytesIO(self.view(history["outputs"][node_id]["images"][0]))).tobytes()
