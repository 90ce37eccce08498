"""Dyno Speed Up as users wire it, in real servers, held to the same workflow without Dyno."""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import host
import pytest
import safetensors.torch
import torch

from comfyui_dyno.nodes.host import cards
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, unets
from support.models import lora, nunchaku_tensors
from support.profiles import findings
from support.server import Server, complaints, node
from support.tiny_in_a_server import NETWORKS

STOCK, OURS = "UNETLoader", "DynoLoadModel"
# fp8 has scales, and fp8_cast is the plain cast that Qwen-Image's template loads.
SOURCES = [(STOCK, file) for file in ("fp16", "bf16", "fp8", "fp8_cast", "int8_rotated")]
SOURCES += [(OURS, file) for file in ("gguf", "bf16", "fp8", "int8_rotated")]
QUALITIES = ("same", "close", "draft")
CASTS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8_cast": torch.float8_e4m3fn}
# Of the latent. Rounding to 16 bits gives about 1%, and rounding each layer's input to FP8 or to four bits, 4 or 10.
SIXTEEN_BITS, EIGHT_BITS, DRAFT = 0.03, 0.08, 0.15
FAULTS = {
    "attention_fell_back", "attention_kernel_failed", "attention_unused", "blocks_not_compiled", "cuda_graphs_refused",
    "eager_fallback", "fast_unavailable", "fusion_refused", "product_refused", "reference_path", "shortcut_refused",
}  # fmt: skip

HELPER = f"""
import importlib, sys
from server import PromptServer

sys.path += [{str(host.ROOT / "scripts")!r}, {str(Path(__file__).parents[1] / "support")!r}]
import tiny_in_a_server as tiny

def before_each_prompt(request):
    pack = next(name for name in sys.modules if name.endswith(".nodes.kernels.selfcheck"))
    tiny.waive_speed(lambda name: importlib.import_module(pack.replace("kernels.selfcheck", name)))
    return request

tiny.recognise_them()
PromptServer.instance.add_on_prompt_handler(before_each_prompt)
NODE_CLASS_MAPPINGS = {{"TinyInputs": tiny.TinyInputs}}
"""


class Wiring(NamedTuple):
    family: str
    source: tuple[str, str]
    quality: str
    lora: bool
    streamed: bool
    dynamic: bool

    @property
    def flags(self):
        return ("--reserve-vram", "10000") * self.streamed + ("--disable-dynamic-vram",) * (not self.dynamic)

    def __str__(self):
        switches = [name for name in ("lora", "streamed", "dynamic") if getattr(self, name)]
        return "-".join(
            [self.family, "stock" if self.source[0] == STOCK else "ours", self.source[1], self.quality, *switches]
        )


WIRINGS = [
    Wiring(family, source, QUALITIES[(i + j) % 3], (i + j) % 2 == 1, (i + j) // 2 % 2 == 1, (i + j // 2) % 2 == 0)
    for (i, family), (j, source) in itertools.product(enumerate(NETWORKS), enumerate(SOURCES))
]
# Each quality, four bits, both kinds of lossy attention, streaming, and what the stock loader holds in FP8.
ON_RTX_CARDS = [
    Wiring("z_image", (OURS, "gguf"), "same", True, False, True),
    Wiring("z_image", (OURS, "gguf"), "close", False, False, True),
    Wiring("qwen_image", (STOCK, "fp8_cast"), "same", False, False, True),
    Wiring("sdxl", (STOCK, "bf16"), "close", True, False, True),
    Wiring("flux", (OURS, "svdquant"), "draft", True, True, True),
    Wiring("wan", (STOCK, "bf16"), "close", False, True, True),
    Wiring("wan", (OURS, "gguf"), "draft", True, True, True),
]


def test_every_pair_of_choices_is_wired():
    choices = [list(NETWORKS), SOURCES, QUALITIES, *[(False, True)] * 3]
    for a, b in itertools.combinations(range(len(choices)), 2):
        assert {(w[a], w[b]) for w in WIRINGS} == set(itertools.product(choices[a], choices[b])), (a, b)


@functools.cache
def weights_of(family):
    return dict(NETWORKS[family].weights())


@functools.cache
def written(models, family, file):
    """Its name, and that of a file of the dense weights that it stands for."""
    weights, path = weights_of(family), models / "unet" / f"{family}-{file}.safetensors"
    if file == "gguf":
        dense = encoders.write_gguf(path := path.with_suffix(".gguf"), weights, encoders.blocks_as("Q4_K"))
    elif file == "svdquant":
        tensors, dense = nunchaku_tensors(family, False)
        encoders.save(path, tensors)
    elif file in ("fp16", "bf16"):  # the file's type can decide the one that the network computes in
        return (encoders.save(path, {name: weight.to(CASTS[file]) for name, weight in weights.items()}).name,) * 2
    elif file in CASTS:
        encoders.save(path, dense := {name: weight.to(CASTS[file]) for name, weight in weights.items()})
    else:
        tensors, markers, dense = encoders.native({name: weight.bfloat16() for name, weight in weights.items()}, file)
        encoders.save(path, encoders.with_markers(tensors, markers))
    dense = {name: weight.float() for name, weight in dense.items()}
    return path.name, encoders.save(path.with_suffix(".dense.safetensors"), dense).name


@pytest.fixture(scope="module")
def server_with(tmp_path_factory):
    @functools.cache
    def started(flags):
        base = tmp_path_factory.mktemp("wirings")
        for folder in ("custom_nodes", "models/unet", "models/loras", "models/controlnet"):
            (base / folder).mkdir(parents=True)
        (base / "custom_nodes" / "tiny.py").write_text(HELPER)
        for family in NETWORKS:
            encoders.save(base / "models" / "loras" / f"{family}.safetensors", lora(weights_of(family), 0.5))
        return running.enter_context(Server(base, *flags))

    with contextlib.ExitStack() as running:
        yield started


def sampled(server, family, loader, file, with_lora, *levers, controlnet=None):
    """The latent, and the prompt's history."""
    chain = [node(STOCK, unet_name=file, weight_dtype="default") if loader == STOCK else node(OURS, model_name=file)]
    chain += [node("LoraLoaderModelOnly", lora_name=f"{family}.safetensors", strength_model=1.0)] * with_lora
    prompt = {"in": node("TinyInputs", family=family)}
    for i, link in enumerate([*chain, *levers]):
        prompt[link["class_type"]] = node(link["class_type"], **link["inputs"])
        prompt[link["class_type"]]["inputs"] |= {"model": [list(prompt)[-2], 0]} if i else {}
    inputs = {"model": [list(prompt)[-1], 0], "positive": ["in", 0], "negative": ["in", 1], "latent_image": ["in", 2]}
    if controlnet:
        prompt["net"] = node("ControlNetLoader", control_net_name=controlnet)
        prompt["hint"] = node("EmptyImage", width=128, height=128, batch_size=1, color=0x3080C0)
        given = {name: inputs[name] for name in ("positive", "negative")} | {
            "control_net": ["net", 0],
            "image": ["hint", 0],
        }
        prompt["guided"] = node("ControlNetApplyAdvanced", **given, strength=1.0, start_percent=0.0, end_percent=1.0)
        inputs |= {"positive": ["guided", 0], "negative": ["guided", 1]}
    sampling = {"seed": 0, "steps": 4, "sampler_name": "euler", "scheduler": "simple"}
    # From full noise, a UNet with random weights magnifies any rounding tenfold.
    guidance = {"cfg": 1.5, "denoise": 0.4} if family == "sdxl" else {"cfg": 1.0, "denoise": 1.0}
    prompt["sampler"] = node("KSampler", **inputs, **sampling, **guidance)
    prompt["save"] = node("SaveLatent", samples=["sampler", 0], filename_prefix="latent")
    history = server.run(prompt)
    return safetensors.torch.load(server.view(history["outputs"]["save"]["latents"][0]))["latent_tensor"], history


def case(wiring, *marks):
    """A worker has one server, and few kinds of block to compile."""
    group = f"wirings-{wiring.streamed}-{wiring.dynamic}-{wiring.family in ('sdxl', 'wan')}"
    return pytest.param(wiring, marks=[pytest.mark.group(group), *marks], id=str(wiring))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wiring", [case(w, *[pytest.mark.rtx] * (w in ON_RTX_CARDS)) for w in dict.fromkeys(WIRINGS + ON_RTX_CARDS)]
)
def test_speed_up_gives_the_picture_and_no_lever_fails(server_with, wiring, record_property):
    server, (family, (loader, format), quality, *_) = server_with(wiring.flags), wiring
    file, dense = written(server.base / "models", family, format)
    expected, _ = sampled(server, family, STOCK, dense, wiring.lora)
    # The stock loader rounds a quantised layer's input, and a LoRA into its weight. Dyno may be as far off as that.
    without_dyno = sampled(server, family, STOCK, file, wiring.lora)[0] if loader == STOCK else expected
    logged = server.log.stat().st_size
    levers = node("DynoSpeedUp", quality=quality), node("DynoProfiler")
    found, history = sampled(server, family, loader, file, wiring.lora, *levers)
    said, run = (
        "\n".join(history["outputs"]["DynoSpeedUp"]["dyno_status"]),
        server.report(history, "DynoProfiler")["runs"][0],
    )

    error, stocks_error = relative_error(found, expected), relative_error(without_dyno, expected)
    record_property("errors", (error, stocks_error))
    in_eight_bits = quality == "close" or (loader == OURS and format in ("fp8", "int8_rotated"))
    in_eight_bits |= format == "fp8_cast" and wiring.lora  # merged once into FP8, as the host does on a large card
    assert error < stocks_error + (DRAFT if quality == "draft" else EIGHT_BITS if in_eight_bits else SIXTEEN_BITS)
    assert not complaints(server.log.read_bytes()[logged:].decode())
    assert not [finding for name, finding in findings(run).items() if name in FAULTS] and "it raised" not in said
    assert "On: compile" in said and run["compile"]["fallbacks"] == run["compile"]["graph_breaks"] == []
    assert bool(run["memory"].get("streaming")) == wiring.streamed
    assert (run["settings"]["memory_mode"] == "dynamic") == wiring.dynamic
    if quality != "same":
        products = {path.split()[0] for path in run["settings"]["loader"]["paths"]} - {"exact"}
        has_int4 = cards.capability(torch.device("cuda")) < (9, 0)
        assert products and ("4bit" in products) == (format == "svdquant" and has_int4), said
        assert "fp8" not in products or quality == "draft" or format in ("fp8", "fp8_cast", "gguf")
    if family == "wan" and quality != "same":
        layers = run["settings"]["attention"]["measured"]["layers"]
        assert any("int8" in (kernel or "") for layer in layers for kernel in layer["kernel"]), run["findings"]
    elif not wiring.streamed:
        assert run["compile"]["replayed_blocks"], run["findings"]
    if wiring.lora:
        assert error < relative_error(sampled(server, family, STOCK, dense, False)[0], expected) / 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wiring",
    [case(Wiring("sdxl", (STOCK, "fp16"), "same", True, *how)) for how in itertools.product((False, True), repeat=2)],
)
def test_a_controlnet_is_sped_up_with_the_model_that_it_guides(server_with, wiring):
    server = server_with(wiring.flags)
    file, _ = written(server.base / "models", "sdxl", "fp16")
    weights = unets.controlnet(NETWORKS["sdxl"]).control_model.half().state_dict()
    guided = {"controlnet": encoders.save(server.base / "models" / "controlnet" / "sdxl.safetensors", weights).name}
    unguided, expected = (sampled(server, "sdxl", STOCK, file, True, **how)[0] for how in ({}, guided))
    logged, levers = server.log.stat().st_size, (node("DynoSpeedUp"), node("DynoProfiler"))
    for _ in range(2):
        found, history = sampled(server, "sdxl", STOCK, file, True, *levers, **guided)
        assert relative_error(found, expected) < min(SIXTEEN_BITS, relative_error(unguided, expected) / 3)
    run = server.report(history, "DynoProfiler")["runs"][0]
    assert not FAULTS & set(findings(run)) and not complaints(server.log.read_bytes()[logged:].decode())
    assert wiring.streamed or run["compile"]["replayed_blocks"] == 4 * (16 + 9)  # the UNet's blocks, and its own


@pytest.mark.gpu
@pytest.mark.group("wirings-turns")
@pytest.mark.parametrize(("loader", "format"), [(STOCK, "bf16"), (OURS, "gguf")])
def test_qualities_and_a_lora_in_turn_on_one_model(server_with, loader, format):
    """Its graphs, its scales and its 8-bit copy outlive each prompt."""
    server = server_with(())
    file, dense = written(server.base / "models", "flux", format)
    expected = {with_lora: sampled(server, "flux", STOCK, dense, with_lora)[0] for with_lora in (False, True)}
    logged = server.log.stat().st_size
    for turn, quality in enumerate(("same", "close", "same", "close", "close", "draft", "close")):
        with_lora = turn == 4
        levers = node("DynoSpeedUp", quality=quality), node("DynoProfiler")
        found, history = sampled(server, "flux", loader, file, with_lora, *levers)
        assert relative_error(found, expected[with_lora]) < (SIXTEEN_BITS if quality == "same" else EIGHT_BITS), turn
        said = history["outputs"]["DynoSpeedUp"]["dyno_status"]
        assert any(line.startswith(("On: int8", "On: fp8")) for line in said) == (quality != "same"), said
    assert not complaints(server.log.read_bytes()[logged:].decode())
