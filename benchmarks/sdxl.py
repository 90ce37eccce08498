"""A whole prompt of SDXL as its users run it: the stock checkpoint loader, two LoRAs, new text, 25 steps of
euler_ancestral at CFG 7, and a saved picture."""

from __future__ import annotations

import itertools
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import architectures
import unet_cache
from cards import Card
from model_files import file_name, write_sdxl
from record import CARDS_GIB, with_ratios
from rig import GIB, Contender, Nodes, Rig, as_prompt, prompt_ms

STEPS = 25
_ON_A_CARD = " on a card"
_numbers = itertools.count()


class Job(NamedTuple):
    quality: str | None = None  # None leaves Dyno Speed Up out
    controlnet: bool = False
    image_prompt: bool = False  # a patch on every cross-attention
    waits: bool = False  # whether that patch waits for the GPU in each call
    skips: int = 0  # steps, at `draft`
    strength: float = 0.8  # of the second LoRA
    side: int = 1024
    steps: int = STEPS
    tiny: bool = False  # the demo model in SDXL's place, to try this script


def _forced_skips(job: Job) -> dict[str, Any]:
    """With random weights a cache's decisions mean nothing. This one skips two late steps in every three."""
    first = job.steps - job.skips - math.ceil(job.skips / 2)
    shares = {"start_percent": first / job.steps - 0.001, "end_percent": 0.99}
    return {"method": "first_block", "threshold": 10.0, "max_skips": 2} | shares


def _with_loras(job: Job) -> tuple[Nodes, dict[str, Any]]:
    nodes: Nodes = {"file": ("CheckpointLoaderSimple", {"ckpt_name": file_name("sdxl")})}
    links = {"model": ["file", 0], "clip": ["file", 1]}
    for name, strength in (("rank 32", 1.0), ("rank 16", job.strength)):
        strengths = {"strength_model": strength, "strength_clip": strength}
        nodes[name] = "LoraLoader", links | strengths | {"lora_name": file_name(name)}
        links = {"model": [name, 0], "clip": [name, 1]}
    return nodes, links | {"vae": ["file", 2]}


def _conditioning(job: Job, number: int, clip: Any) -> tuple[Nodes, dict[str, Any]]:
    size = {"width": job.side, "height": job.side, "batch_size": 1}
    nodes: Nodes = {
        "text": ("CLIPTextEncode", {"clip": clip, "text": f"a lighthouse on a rocky coast at dusk, picture {number}"}),
        "negative": ("CLIPTextEncode", {"clip": clip, "text": "blurry, watermark"}),
        "latent": ("EmptyLatentImage", size),
    }
    links = {"positive": ["text", 0], "negative": ["negative", 0]}
    if job.controlnet:
        hint = {"control_net": ["controlnet", 0], "image": ["hint", 0], "start_percent": 0.0, "end_percent": 1.0}
        nodes["controlnet"] = "ControlNetLoader", {"control_net_name": file_name("sdxl")}
        nodes["hint"] = "EmptyImage", size | {"color": 0x808080}
        nodes["guided"] = "ControlNetApplyAdvanced", links | hint | {"strength": 0.1}
        links = {"positive": ["guided", 0], "negative": ["guided", 1]}
    return nodes, links | {"latent_image": ["latent", 0]}


def prompt_for(job: Job, number: int) -> dict[str, Any]:
    nodes, links = _with_loras(job)
    if job.tiny:
        nodes, links = {"text": ("DynoDemoModel", {})}, {"model": ["text", 0], "vae": ["text", 4]}
    if job.image_prompt:
        nodes["patch"] = "BenchImagePrompt", {"model": links["model"], "waits": job.waits}
        nodes["patch time"], links["model"] = ("BenchPatchTime", {"latent": ["sampler", 0]}), ["patch", 0]
    if job.skips:
        nodes["cache"], links["model"] = ("DynoCache", {"model": links["model"], **_forced_skips(job)}), ["cache", 0]
    if job.quality:
        nodes["speed up"] = "DynoSpeedUp", links | {"quality": job.quality}
        links = {name: ["speed up", slot] for slot, name in enumerate(("model", "vae", "clip"))}
    more, given = _conditioning(job, number, links.get("clip"))
    if job.tiny:
        more, given = {}, {name: ["text", slot] for slot, name in enumerate(given, 1)}
    sampling = {"seed": number, "steps": job.steps, "cfg": 7.0, "sampler_name": "euler_ancestral", "denoise": 1.0}
    nodes |= more | {
        "profiler": ("DynoProfiler", {"model": links["model"]}),
        "sampler": ("KSampler", given | sampling | {"model": ["profiler", 0], "scheduler": "normal"}),
        "decode": ("VAEDecode", {"samples": ["sampler", 0], "vae": links["vae"]}),
        "save": ("DynoSaveImage" if job.quality else "SaveImage", {"images": ["decode", 0], "filename_prefix": "sdxl"}),
    }
    return as_prompt(nodes)


def timed(contender: Contender, job: Job, number: int | None = None) -> dict[str, Any]:
    number = next(_numbers) if number is None else number
    history, reports = contender.run(prompt_for(job, number))
    (run,) = reports[0]["runs"]
    return {f"{node['id']}_ms": node["ms"] for node in run["nodes"]} | {
        "ms": prompt_ms(history),
        "step_ms": run["statistics"]["computed_median_ms"],
        "patch_ms": history["outputs"]["patch time"]["bench"][0] / job.steps if job.image_prompt else 0,
        "skipped_steps": sum(step["cached"] for step in run["steps"]),
        "traced": (run["compile"] or {}).get("graphs") or 0,
        "replayed_blocks": (run["compile"] or {}).get("replayed_blocks") or 0,
        "number": number,
        "picture": contender.checksum(history, "save"),
    }


def kernels(contender: Contender, job: Job) -> dict[str, float]:
    """The milliseconds of each kernel and copy in one step."""
    prompt = prompt_for(job._replace(steps=4), next(_numbers))
    del prompt["decode"], prompt["save"]
    prompt["profiler"] = {"class_type": "BenchBusy", "inputs": prompt["profiler"]["inputs"] | {"step": 4}}
    prompt["kernels"] = {"class_type": "BenchKernels", "inputs": {"latent": ["sampler", 0]}}
    return contender.run(prompt)[0]["outputs"]["kernels"]["bench"][0]


def _row(contender: Contender, job: Job) -> dict[str, Any]:
    first = timed(contender, job._replace(steps=4, skips=min(job.skips, 2)))
    runs = [timed(contender, job) for _ in range(3 if job.quality else 2)]
    keys = "ms", "step_ms", "patch_ms", "text_ms", "sampler_ms", "decode_ms", "save_ms"
    row = {key: float(statistics.median(run.get(key) or 0 for run in runs)) for key in keys} | contender.what_ran()
    row |= {key: runs[-1][key] for key in ("skipped_steps", "replayed_blocks")}
    row |= {"prompts_ms": [run["ms"] for run in runs], "main_memory_gib": contender.own_bytes() / GIB}
    if job.quality and not job.skips:
        row["same_picture"] = timed(contender, job._replace(steps=4), first["number"])["picture"] == first["picture"]
    return row


def _traced_after(contender: Contender, job: Job) -> dict[str, int]:
    changes = {"a change of LoRA": {"strength": 0.5}, "a larger size": {"side": job.side * 3 // 2}}
    return {name: timed(contender, job._replace(steps=2, **change))["traced"] for name, change in changes.items()}


class Bench:
    """Stock ComfyUI and Dyno each have one server for the whole GPU, and one for the small cards."""

    def __init__(self, scratch: Path | None, tiny: bool) -> None:
        self.rig, self.base = Rig(architectures.SDXL, None, scratch, ()), Job(steps=4, tiny=True) if tiny else Job()
        self.jobs, self.skips = {"stock": self.base, "same": self.base._replace(quality="same")}, 0

    def warm_up(self) -> None:
        """It times nothing, so other work may go on beside it."""
        for name in (name + card for name in self.jobs for card in ("", _ON_A_CARD)):
            self.rig.start(name, [])
        if not self.base.tiny:
            write_sdxl(self.rig.models, self.rig.architecture)
        self.skips = round(self.base.steps * unet_cache.share_skipped("euler_ancestral"))
        self.rig.wait()
        self.rig.together(list(self.jobs), self._load_and_compile)

    def _load_and_compile(self, contender: Contender) -> None:
        for guided in (True, False):
            timed(contender, self.jobs[contender.name]._replace(steps=2, controlnet=guided))

    def _row(self, server: str, job: Job) -> dict[str, Any]:
        row = _row(self.rig.contenders[server], job)
        extras = (
            ", with a ControlNet" * job.controlnet + ", with a patch" * job.image_prompt + " that waits" * job.waits
        )
        self.rig.say(f"{server} at {job.quality or 'stock'}{extras}", **row)
        return row

    def on_small_cards(self) -> dict[str, Any]:
        card, rows = Card(), {gib: dict[str, Any]() for gib in CARDS_GIB}
        for name, job in self.jobs.items():
            for was, gib in itertools.pairwise([0, *CARDS_GIB]):
                card.be(gib, was)
                rows[gib][name] = self._row(name + _ON_A_CARD, job)
            self.rig.stop(name + _ON_A_CARD)
        card.be(0, 0)
        return {"times": {f"SDXL on {gib} GiB": with_ratios(its_rows) for gib, its_rows in rows.items()}}

    def on_the_whole_gpu(self) -> dict[str, Any]:
        plain = {name: self._row(name, job) for name, job in self.jobs.items()}
        plain["close"] = self._row("same", self.base._replace(quality="close"))
        plain["draft"] = self._row("same", self.base._replace(quality="draft", skips=self.skips))
        guided, patched, waiting = (
            {name: self._row(name, job._replace(**change)) for name, job in self.jobs.items()}
            for change in ({"controlnet": True}, {"image_prompt": True}, {"image_prompt": True, "waits": True})
        )
        for name, job in self.jobs.items():  # after the rows, since the tracer logs warnings and could disturb a time
            plain[name]["busy_ms"] = sum(kernels(self.rig.contenders[name], job).values())
            patched[name]["busy_ms"] = sum(kernels(self.rig.contenders[name], job._replace(image_prompt=True)).values())
        titles = {"SDXL": plain, "SDXL with a ControlNet": guided, "SDXL with a patch on cross-attention": patched}
        titles["SDXL with a patch like IPAdapter's"] = waiting
        times = {title: with_ratios(rows) for title, rows in titles.items()}
        return {"times": times, "traced_after": _traced_after(self.rig.contenders["same"], self.jobs["same"])}
