"""Small cards, made by holding most of a large one. Every server has default flags."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from chains import LEVERS, PEER, dyno, stock
from model_files import file_name, write_encoder_and_vae, write_models
from rig import GIB, GPU, Chain, Contender, Rig, as_prompt, linked, prompt_ms

from comfyui_dyno.profiling.timers import time_calls

CONTEXT = GIB // 2  # of a card's stated size, what a server that has just started has taken
WHOLE = 0
Measure = Callable[[Contender, str], dict[str, Any]]  # is given the name of the set-up
_serials = itertools.count()


class Card:
    """Holds all of the GPU but what a card of some size has free. Sizes come in rising order."""

    def __init__(self) -> None:
        self.held: list[torch.Tensor] = []

    def be(self, gib: int, was: int) -> None:
        """`was` is 0 for a server that has run nothing yet."""
        if not GPU:
            return
        holding, self.held = sum(tensor.nbytes for tensor in self.held), []
        torch.cuda.empty_cache()
        size = holding - (gib - was) * GIB if was else torch.cuda.mem_get_info()[0] - gib * GIB + CONTEXT
        self.held = [torch.empty(size, dtype=torch.uint8, device="cuda")] if gib else []


def link_gib_s() -> float:
    source = torch.empty(GIB // 4, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    return 250 / time_calls(lambda: target.copy_(source, non_blocking=True), target.device)


def _streaming(run: dict[str, Any]) -> dict[str, Any]:
    figures = {"mode": run["settings"]["memory_mode"], "findings": [finding["id"] for finding in run["findings"]]}
    if facts := run["memory"].get("streaming"):
        figures |= {"streamed_gib": facts["streamed_bytes"] / GIB, "fetched_gib": facts["fetched_bytes"] / GIB}
        figures |= {"wait_ms": facts["wait_ms"], "activation_gib": (facts["activation_bytes"] or 0) / GIB}
        figures |= {"chunks": facts["feed_forward_chunks"], "pinned": facts["pinned"]}
    return figures | {key: (run["compile"] or {}).get(key) for key in ("graphs", "replayed_blocks")}


def steps(chains: dict[str, Chain]) -> Measure:
    def measure(contender: Contender, name: str) -> dict[str, Any]:
        few = name in ("peer", "other") or contender.rig.architecture.latents[0][2:] == (21, 60, 104)
        first = contender.sample(chains[name], steps=1 if name in ("peer", "stock") else 2 if few else 5)
        outcome = contender.sample(chains[name], steps=3 if few else 6)
        figures = {"ms": outcome.step_ms, "python_ms": outcome.python_ms, "digest": outcome.digest[:8]}
        figures["steps_ms"] = [round(step["ms"]) for run in (first.run, outcome.run) for step in run["steps"]]
        return figures | _streaming(outcome.run)

    return measure


def text_to_picture(chain: Chain, name: str) -> dict[str, Any]:
    """Text to saved picture, with new text of the same length each time."""
    loader = {"stock": "CLIPLoader", "peer": "CLIPLoaderGGUF"}.get(name, "DynoLoadTextEncoder")
    encoder = file_name("bf16" if name == "stock" else "gguf")
    sampling = {"seed": 0, "steps": 8, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    text = f"A lighthouse on a rocky coast at dusk, long exposure, picture number {next(_serials):04}"
    links = [*chain, ("DynoProfiler", {})]
    nodes = linked(links)
    conditioning = {"positive": ["text", 0], "negative": ["text", 0], "latent_image": ["latent", 0]}
    nodes |= {
        "clip": (loader, {"clip_name": encoder, "type": "lumina2"}),
        "text": ("CLIPTextEncode", {"clip": ["clip", 0], "text": text}),
        "latent": ("EmptySD3LatentImage", {"width": 1024, "height": 1024, "batch_size": 1}),
        "sampler": ("KSampler", {"model": [str(len(links) - 1), 0], **conditioning, **sampling}),
        "vae": ("VAELoader", {"vae_name": file_name("bf16")}),
        "decode": ("VAEDecode", {"samples": ["sampler", 0], "vae": ["vae", 0]}),
        "save": ("SaveImage", {"images": ["decode", 0], "filename_prefix": "bench"}),
    }
    return as_prompt(nodes)


def prompts(chains: dict[str, Chain]) -> Measure:
    def measure(contender: Contender, name: str) -> dict[str, Any]:
        times, runs = [], []
        for _ in range({"dyno": 6, "stock": 4, "peer": 2}.get(name, 3)):
            history, reports = contender.run(text_to_picture(chains[name], name))
            times.append(prompt_ms(history))
            runs.append(reports[0]["runs"][0])
        nodes = {
            f"{key}_ms": statistics.median(n["ms"] for run in runs[1:] for n in run["nodes"] if n["id"] == key)
            for key in ("text", "sampler", "decode", "save")
        }
        figures = {"ms": float(statistics.median(times[1:])), "prompts_ms": times} | nodes
        return figures | {"steps_ms": [round(step["ms"]) for step in runs[-1]["steps"]]} | _streaming(runs[-1])

    return measure


def cards(rig: Rig, model: str, sizes: Sequence[int], only: Sequence[str], other: Path | None, results: Path) -> None:
    """Z-Image's whole prompt, and the other models' steps. `other` is another checkout, which runs on the smallest
    card and the whole one."""
    format = "fp8" if model == "qwen_image" else "bf16"
    levers: Chain = [dyno("gguf", "fast"), *LEVERS]
    chains: dict[str, Chain] = {"dyno": levers, "uncompiled": levers[:1], "stock": [stock(format)]}
    chains |= {"peer": [PEER]} if rig.peer else {}
    chains |= {"other": levers} if other else {}
    chains = {name: chain for name, chain in chains.items() if not only or name in only}
    for name in chains:
        rig.start(name, [], other if name == "other" else None)
    write_models(rig.models, rig.architecture, ["gguf", *([format] if "stock" in chains else [])])
    if whole_prompt := model == "z_image" and rig.architecture.settings.get("dim") == 3840:
        write_encoder_and_vae(rig.models)
    files = sum(path.stat().st_size for path in rig.models.rglob("*.gguf"))
    rig.say("machine", link_gib_s=link_gib_s() if GPU else None, gguf_files_gib=files / GIB)
    rig.wait()
    measure, card = (prompts if whole_prompt else steps)(chains), Card()

    def row(name: str, gib: int) -> None:
        if figures := rig.try_with(name, lambda contender: measure(contender, name)):
            contender = rig.contenders[name]
            rig.say(f"{gib or 'whole'}, {name}", **figures, host_gib=contender.own_bytes() / GIB, card=gib)
            if name in ("dyno", "other") and gib == sizes[0] and model == "qwen_image":
                capture(name)

    def capture(name: str) -> None:
        """Where a step's time goes, on the smallest card."""
        if outcome := rig.attempt(name, chains[name], steps=4, kernels=True):
            spent = {f"{kind}_ms": ms for kind, ms in (outcome.run["kernels"].get("categories") or {}).items()}
            rig.say(f"capture, {name}", **spent, idle_ms=outcome.run["kernels"].get("idle_ms"))
            (results / f"{model}-{name}.report").write_text(json.dumps(rig.contenders[name].report))

    for name in chains:
        wanted = {"uncompiled": sizes[:1], "peer": sizes, "other": [sizes[0], WHOLE]}.get(name, [*sizes, WHOLE])
        for was, gib in itertools.pairwise([0, *wanted]):
            card.be(gib, was if gib else 0)
            row(name, gib)
        rig.stop(name)
