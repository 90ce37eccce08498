"""The headline figure: from new text to a saved picture, after *Speed up this workflow*."""

from __future__ import annotations

import asyncio
import copy
import itertools
import json
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cards import Card
from model_files import file_name, write_encoder_and_vae, write_models, write_vae
from paths import ROOT
from rig import GIB, GPU, Contender, Rig, caches_in, prompt_ms

from comfyui_dyno.command.client import Client, new_session
from comfyui_dyno.workflows.editor_graph import BYPASSED
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.workflow import Workflow

EXAMPLE = ROOT / "example_workflows" / "Z-Image GGUF with levers.json"
WARM_UPS = 2
ROOM_FOR_ALL = 70 * GIB
PADDED_TO = 32  # Z-Image's text
_STAGES = {"text": "CLIPTextEncode", "sampler": "KSampler", "decode": "VAEDecode", "save": "SaveImage"}
_WORDS = ["house", "on", "a", "rocky", "coast", "at", "dusk"]  # a token each


class SetUp(NamedTuple):
    files: str  # bf16 or fp8, through the stock loaders, or gguf, through Dyno's
    quality: str | None = None  # None leaves Dyno Speed Up out
    release: Path | None = None  # another checkout, to run in place of this one

    def __str__(self) -> str:
        return f"{self.files}, {self.quality}{', last release' * bool(self.release)}" if self.quality else "stock"


STOCK = SetUp("bf16")


def write_files(rig: Rig, tiny: bool, stock: SetUp = STOCK) -> None:
    write_models(rig.models, rig.architecture, ["gguf", stock.files])
    write_vae(rig.models, "flux") if tiny else write_encoder_and_vae(rig.models, rig.architecture.kind)


def new_text(number: int, first_word: str = "red") -> str:
    """Each is longer than the last by so much that the network meets a new shape."""
    return " ".join([first_word, *itertools.islice(itertools.cycle(_WORDS), 10 + PADDED_TO * number)])


def workflow(files: str, kind: str = "ZImage") -> dict[str, Any]:
    """The example as the editor saves it, without its levers and its Profiler."""
    saved, name = json.loads(EXAMPLE.read_text(encoding="utf-8")), file_name(files)
    clip_type, vae = ("qwen_image", "wan") if kind == "QwenImage" else ("lumina2", "bf16")
    changes = {
        "DynoLoadModel": ("DynoLoadModel", [name]) if files == "gguf" else ("UNETLoader", [name, "default"]),
        "DynoLoadTextEncoder": ("DynoLoadTextEncoder" if files == "gguf" else "CLIPLoader", [name, clip_type]),
        "VAELoader": ("VAELoader", [file_name(vae)]),
        "KSampler": ("KSampler", [0, "fixed", 8, 1, "euler", "simple", 1]),
    }
    for node in saved["nodes"]:
        node["mode"] = BYPASSED if node["type"] in ("DynoAttention", "DynoCompile", "DynoProfiler") else 0
        if node["type"] in changes:
            node["type"], node["widgets_values"] = changes[node["type"]]
    return saved


async def _queued_form(url: str, set_up: SetUp, kind: str) -> dict[str, Any]:
    """The server makes the edit, as it does for the menu."""
    async with new_session() as session:
        saved = workflow(set_up.files, kind)
        if set_up.quality:
            async with session.post(f"{url}/dyno/speed_up", json={"workflow": saved}) as reply:
                saved = (await reply.json())["workflow"]
        prompt = Workflow(saved, await Client(url, session).node_types()).graph.prompt
    # Last of all, since whatever follows a Profiler runs again in every prompt.
    (sampler,) = (node["inputs"] for node in prompt.values() if node["class_type"] == "KSampler")
    prompt["profiler"] = {"class_type": "DynoProfiler", "inputs": {"model": sampler["model"]}}
    sampler["model"] = ["profiler", 0]
    return prompt


class _Runner:
    def __init__(self, contender: Contender, set_up: SetUp, tiny: bool) -> None:
        self.contender, self.set_up, self.tiny = contender, set_up, tiny
        self.prompt = asyncio.run(_queued_form(contender.server.url, set_up, contender.rig.architecture.kind))
        self.ids = {node["class_type"].replace("DynoSave", "Save"): key for key, node in self.prompt.items()}
        self.runs: list[dict[str, Any]] = []
        self.new_over_seen: list[float] = []

    def _numbered(self, number: int, first_word: str = "red") -> dict[str, Any]:
        prompt = copy.deepcopy(self.prompt)
        inputs = {kind: prompt[key]["inputs"] for kind, key in self.ids.items()}
        inputs["CLIPTextEncode"]["text"], inputs["KSampler"]["seed"] = new_text(number, first_word), number
        if self.set_up.quality:
            inputs["DynoSpeedUp"]["quality"] = self.set_up.quality
        if self.tiny:  # the host builds an encoder at true size only
            network, text = self.contender.rig.architecture, self.ids["CLIPTextEncode"]
            shapes = json.dumps([(1, 8 + number, network.context[2]), *network.latents])
            prompt[text] = {"class_type": "BenchInputs", "inputs": {"shapes": shapes}}
            inputs["KSampler"]["latent_image"] = [text, 1]
            inputs.get("DynoSpeedUp", {}).pop("clip", None)
        return prompt

    def timed(self, number: int, first_word: str = "red") -> dict[str, Any]:
        """Milliseconds, of the whole and by node."""
        history, reports = self.contender.run(self._numbered(number, first_word))
        (run,) = reports[0]["runs"]
        compiling = {key: (run["compile"] or {}).get(key) or 0 for key in ("graphs", "replayed_blocks")}
        whole = {"all": prompt_ms(history), "picture": self.contender.checksum(history, self.ids["SaveImage"])}
        step = {"step": run["statistics"]["computed_median_ms"]}
        return {node["id"]: node["ms"] for node in run["nodes"]} | whole | compiling | step

    def run(self, prompts: int, then_again: bool = False) -> bool:
        """`then_again` follows each with other words of the same length. Twice, since the first such prompt may still
        record a few blocks."""
        for _ in range(prompts):
            self.runs.append(new := self.timed(number := len(self.runs)))
            if then_again and self.set_up.quality and not self.set_up.release:
                sampler = self.ids["KSampler"]
                seen = [self.timed(number, word)[sampler] for word in ("blue", "green")]
                self.new_over_seen.append(new[sampler] / min(seen))
        return True

    def figures(self) -> dict[str, Any]:
        later = self.runs[WARM_UPS:]
        keys = {"ms": "all", "step_ms": "step"} | {f"{stage}_ms": self.ids[kind] for stage, kind in _STAGES.items()}
        found = {name: float(statistics.median(run[key] for run in later)) for name, key in keys.items()}
        return found | {
            "new_over_seen": statistics.median(self.new_over_seen) if self.new_over_seen else None,
            "prompts_ms": [run["all"] for run in self.runs],
            "replayed_blocks": later[-1]["replayed_blocks"],
            **self.contender.what_ran(),
        }


def start_servers(rig: Rig, set_ups: Sequence[SetUp]) -> None:
    """One for each, since a server that has run another set-up has met its lengths."""
    for set_up in set_ups:
        if str(set_up) not in rig.contenders:
            rig.start(str(set_up), [], set_up.release)


def _rows(rig: Rig, runners: Sequence[_Runner]) -> dict[str, Any]:
    rows = {str(runner.set_up): runner.figures() for runner in runners}
    for name, row in rows.items():
        rig.say(name, **row)
    return rows


def _alone(rig: Rig, set_ups: Sequence[SetUp], prompts: int, gib: int, tiny: bool) -> dict[str, Any]:
    rows, card = {}, Card()
    for set_up in set_ups:
        card.be(gib, 0)
        runner = _Runner(rig.contenders[str(set_up)], set_up, tiny)
        runner.run(WARM_UPS + prompts - 1)
        runner.run(1, then_again=True)
        rows |= _rows(rig, [runner])
        rig.stop(str(set_up))
    card.be(0, 0)
    return rows


def measure(rig: Rig, set_ups: Sequence[SetUp], prompts: int, gib: int, tiny: bool) -> dict[str, Any]:
    """`gib` is the size of the card, or 0 for all of it. Where that has room for every set-up, they warm up side by
    side and then take turns."""
    for name in [name for name in rig.contenders if gib or name not in map(str, set_ups)]:
        rig.stop(name)  # a small card is made for servers that hold nothing yet
    start_servers(rig, set_ups)
    rig.wait()
    if gib or (GPU and torch.cuda.mem_get_info()[1] < ROOM_FOR_ALL):
        return _alone(rig, set_ups, prompts, gib, tiny)
    runners = {str(each): _Runner(rig.contenders[str(each)], each, tiny) for each in set_ups}
    warm = rig.together(list(runners), lambda contender: runners[contender.name].run(WARM_UPS))
    if failed := runners.keys() - warm.keys():
        raise UserError(f"A prompt failed in: {', '.join(sorted(failed))}.")
    for _ in range(prompts):
        for runner in runners.values():
            runner.run(1, then_again=True)
    return _rows(rig, list(runners.values()))


def _start_with_caches(rig: Rig, name: str) -> None:
    """In a folder of that name."""
    usual, rig.environment = rig.environment, rig.environment | caches_in(rig.folder / name)
    rig.start(name, [])
    rig.environment = usual


def start_with_empty_caches(rig: Rig, set_ups: Sequence[SetUp]) -> list[str]:
    names = [f"{set_up}, empty" for set_up in set_ups]
    for name in (name for name in names if name not in rig.contenders):
        _start_with_caches(rig, name)
    return names


def from_the_start(rig: Rig, set_ups: Sequence[SetUp], prompts: int, tiny: bool) -> dict[str, Any]:
    """Each has the GPU to itself: one prompt with empty caches, and then several in a new server that has a copy of
    those. That server starts during the next set-up's first prompt."""
    empty, cold, rows = start_with_empty_caches(rig, set_ups), {}, dict[str, Any]()
    for name in set(rig.contenders) - set(empty):
        rig.stop(name)
    rig.wait()
    for set_up, name in zip(set_ups, empty, strict=True):
        cold[set_up] = _Runner(rig.contenders[name], set_up, tiny).timed(0)
        rig.say(str(set_up), empty_caches_ms=cold[set_up]["all"])
        rig.stop(name)
        for copy_to in (Path(rig.environment["DYNO_CACHE_DIR"]), rig.folder / str(set_up)):
            shutil.copytree(rig.folder / name, copy_to, dirs_exist_ok=True)
        shutil.rmtree(rig.folder / name)
        _start_with_caches(rig, str(set_up))
    rig.wait()
    for set_up in set_ups:
        runner = _Runner(rig.contenders[str(set_up)], set_up, tiny)
        runner.run(WARM_UPS + prompts - 1)
        runner.run(1, then_again=True)
        first, last = runner.runs[0], runner.timed(0)
        rows |= _rows(rig, [runner])
        rows[str(set_up)] |= {
            "empty_caches_ms": cold[set_up]["all"],
            "restarted_ms": first["all"],
            "traced_after_restart": first["graphs"],
            "same_picture": cold[set_up]["picture"] == first["picture"] == last["picture"],
        }
        rig.stop(str(set_up))
    return rows
