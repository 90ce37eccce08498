"""Wan 2.2 from new text and a picture to decoded frames, as ComfyUI's template runs it: two experts from the stock FP8
files, each with a LoRA and two of the four steps. The card has 12 GiB, and the machine 32."""

from __future__ import annotations

import itertools
import os
import statistics
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import architectures
import psutil
from architectures import Architecture
from cards import Card
from chains import stock
from main_memory import MainMemory, disk_gib_s
from model_files import EXPERTS, file_name, write_wan
from record import entry_of
from rig import GIB, Chain, Contender, Nodes, Rig, as_prompt, linked, prompt_ms

CARD_GIB, MAIN_MEMORY_GIB = 12, 32
SIZES = {"480p": (832, 480, 81), "720p": (1280, 720, 81)}
TINY_SIZES = {"480p": (32, 32, 5), "720p": (48, 32, 5)}
_STAGES = {"text": "text", "picture": "encode", "high": "first", "low": "second", "frames": "decode"}  # by node
_numbers = itertools.count()


class Job(NamedTuple):
    quality: str | None  # None leaves Dyno Speed Up out
    size: tuple[int, int, int]  # width, height and frames
    tiny: bool = False  # noise in the text encoder's place, to try this script


def experts(tiny: bool) -> Architecture:
    network = architectures.TINY["wan"] if tiny else architectures.WAN_14B
    return network.changed(network.latents, network.context, in_dim=36)


def sped_up(quality: str | None, more_inputs: dict[str, Any]) -> Chain:
    """Random weights have no sparsity to earn, so at `draft` the density is held at a quarter."""
    held: Chain = [("DynoAttention", {"backend": "sparse", "density": 0.25})] if quality == "draft" else []
    return [*held, ("DynoSpeedUp", {"quality": quality} | more_inputs)] if quality else []


def prompt_for(job: Job, number: int) -> dict[str, Any]:
    nodes: Nodes = {
        "clip": ("CLIPLoader", {"clip_name": file_name("umt5"), "type": "wan"}),
        "vae": ("VAELoader", {"vae_name": file_name("wan")}),
    }
    shared = {"vae": ["vae", 0]} | ({} if job.tiny else {"clip": ["clip", 0]})
    for first, expert in zip((True, False), EXPERTS, strict=True):
        chain = [
            stock(expert),
            ("LoraLoaderModelOnly", {"lora_name": file_name(expert), "strength_model": 1.0}),
            ("ModelSamplingSD3", {"shift": 5.0}),
            *sped_up(job.quality, shared if first else {}),
            ("DynoProfiler", {}),
        ]
        nodes |= linked(chain, f"{expert} ")
        if first and job.quality:
            shared = {name: [f"{expert} {len(chain) - 2}", slot] for slot, name in enumerate(shared, 1)}
        sampling = {"noise_seed": number, "steps": 4, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
        sampling |= {"start_at_step": 0 if first else 2, "end_at_step": 2 if first else 4}
        sampling |= dict.fromkeys(("add_noise", "return_with_leftover_noise"), "enable" if first else "disable")
        given = {"model": [f"{expert} {len(chain) - 1}", 0], "positive": ["picture", 0], "negative": ["picture", 1]}
        latent = ["picture", 2] if first else [EXPERTS[0], 0]
        nodes[expert] = "KSamplerAdvanced", sampling | given | {"latent_image": latent}
    for name, text in (("text", f"waves break around a lighthouse at dawn, take {number}"), ("negative", "still")):
        noise = "BenchInputs", {"shapes": "[[1, 8, 4096], [1, 16, 1, 2, 2]]"}
        nodes[name] = noise if job.tiny else ("CLIPTextEncode", {"clip": shared["clip"], "text": text})
    size = dict(zip(("width", "height", "length"), job.size, strict=True)) | {"batch_size": 1}
    given = {"positive": ["text", 0], "negative": ["negative", 0], "vae": shared["vae"], "start_image": ["start", 0]}
    nodes |= {
        "start": ("EmptyImage", {"width": 1024, "height": 768, "batch_size": 1, "color": 0x306090 + number}),
        "picture": ("WanImageToVideo", size | given),
        "frames": ("VAEDecode", {"samples": [EXPERTS[1], 0], "vae": shared["vae"]}),
        "end": ("BenchDiscard", {"images": ["frames", 0]}),
    }
    return as_prompt(nodes)


def timed(contender: Contender, job: Job) -> dict[str, Any]:
    process = psutil.Process(contender.server.process.pid)
    read_before = process.io_counters().read_bytes
    history, reports = contender.run(prompt_for(job, next(_numbers)))
    runs = [run for report in reports for run in report["runs"]]
    nodes = {node["id"]: node["ms"] for run in runs for node in run["nodes"]}
    return {f"{stage}_ms": nodes.get(node) or 0 for node, stage in _STAGES.items()} | {
        "ms": prompt_ms(history),
        "steps_ms": [step["ms"] for run in runs for step in run["steps"]],
        "traced": [(run["compile"] or {}).get("graphs") or 0 for run in runs],
        "read_gib": (process.io_counters().read_bytes - read_before) / GIB,
        "main_memory_gib": contender.resident_bytes() / GIB,
    }


def _row(contender: Contender, job: Job, prompts: int) -> dict[str, Any]:
    """Of the last prompt."""
    first, *_ = runs = [timed(contender, job) for _ in range(prompts)]
    assert contender.report is not None
    streaming = contender.report["runs"][-1]["memory"].get("streaming") or {}
    row = runs[-1] | {"prompts_ms": [run["ms"] for run in runs], "first_traced": first["traced"]} | contender.what_ran()
    measured = contender.report["runs"][-1]["settings"].get("attention", {}).get("measured", {})
    densities = [density for layer in measured.get("layers", ()) for density in layer["density"] if density]
    row |= {"density": statistics.fmean(densities)} if densities else {}
    row |= {f"second_{key}": streaming.get(key) for key in ("blocks_found_in_place", "wait_ms")}
    contender.rig.say(f"{job.quality or 'stock'} at {job.size[1]}p", **row)
    return row


class Bench:
    """The files go on the disk whatever --scratch says, since reading them is part of the job."""

    def __init__(self, code: Path, tiny: bool) -> None:
        self.tiny, self.rig = tiny, Rig(experts(tiny), None, None, (), code)

    def write_files(self) -> dict[str, Any]:
        """Gives their sizes. It may run beside other work."""
        models = self.rig.models
        write_wan(models, self.rig.architecture, with_encoder=not self.tiny)
        os.sync()  # or a prompt would share the disk with that
        return {kind.name: sum(path.stat().st_size for path in kind.iterdir()) / GIB for kind in models.iterdir()}

    def measure(self, sizes: Sequence[str]) -> dict[str, dict[str, Any]]:
        """An entry for each of the sizes, which run one after another in the same servers. `close` and `draft` share
        one, since they share their 8-bit copy."""
        servers: dict[str, list[str | None]] = {"close": ["close", "draft"], "stock": [None], "same": ["same"]}
        rows, card = {size: dict[str, Any]() for size in sizes}, Card()
        with closing(self.rig) as rig, closing(MainMemory(MAIN_MEMORY_GIB)) as memory:
            rig.environment |= memory.environment
            for name in servers:
                rig.start(name, [])
            machine = {"disk_gib_s": disk_gib_s(rig.models / "loras" / file_name(EXPERTS[0]))}
            rig.wait()
            for name, qualities in servers.items():
                card.be(CARD_GIB, 0)
                memory.leave_for(rig.contenders[name])
                for size, quality in itertools.product(sizes, qualities):
                    job = Job(quality, (TINY_SIZES if self.tiny else SIZES)[size], self.tiny)
                    # A later size is slow, so only the quickest set-up shows what its first prompt costs there.
                    prompts = 2 if size == sizes[0] or quality == "draft" else 1
                    row = rig.try_with(name, partial(_row, job=job, prompts=prompts))
                    rows[size][quality or "stock"] = row or {"failed": rig.results[name]["failed"]}
                rig.stop(name)
            card.be(0, 0)
        return {size: machine | entry_of(f"Wan 2.2 at {size}", rows[size]) for size in sizes}
