"""The headline figure: Z-Image from new text to a saved picture, after *Speed up this workflow*."""

from __future__ import annotations

import asyncio
import copy
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cards import Card
from model_files import file_name
from paths import ROOT
from rig import GIB, GPU, Contender, Rig
from whole_prompt import new_text, timed_prompt

from comfyui_dyno.command.client import Client, new_session
from comfyui_dyno.workflows.editor_graph import BYPASSED
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.workflow import Workflow

EXAMPLE = ROOT / "example_workflows" / "Z-Image GGUF with levers.json"
WARM_UPS = 2
ROOM_FOR_ALL = 70 * GIB
_STAGES = {"text": "CLIPTextEncode", "sampler": "KSampler", "decode": "VAEDecode", "save": "SaveImage"}


class SetUp(NamedTuple):
    files: str  # bf16, through the stock loaders, or gguf, through Dyno's
    quality: str | None = None  # None leaves Dyno Speed Up out
    release: Path | None = None  # another checkout, to run in place of this one

    @property
    def server(self) -> str:
        return "release" if self.release else self.files if self.quality else "stock"

    def __str__(self) -> str:
        return f"{self.files}, {self.quality}{', last release' * bool(self.release)}" if self.quality else "stock"


STOCK = SetUp("bf16")


def workflow(files: str) -> dict[str, Any]:
    """The example as the editor saves it, without its levers and its Profiler."""
    saved, name = json.loads(EXAMPLE.read_text(encoding="utf-8")), file_name(files)
    changes = {
        "DynoLoadModel": ("DynoLoadModel", [name]) if files == "gguf" else ("UNETLoader", [name, "default"]),
        "DynoLoadTextEncoder": ("DynoLoadTextEncoder" if files == "gguf" else "CLIPLoader", [name, "lumina2"]),
        "VAELoader": ("VAELoader", [file_name("bf16")]),
        "KSampler": ("KSampler", [0, "fixed", 8, 1, "euler", "simple", 1]),
    }
    for node in saved["nodes"]:
        node["mode"] = BYPASSED if node["type"] in ("DynoAttention", "DynoCompile", "DynoProfiler") else 0
        if node["type"] in changes:
            node["type"], node["widgets_values"] = changes[node["type"]]
    return saved


async def _queued_form(url: str, set_up: SetUp) -> dict[str, Any]:
    """The server makes the edit, as it does for the menu."""
    async with new_session() as session:
        saved = workflow(set_up.files)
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
        self.prompt = asyncio.run(_queued_form(contender.server.url, set_up))
        self.ids = {node["class_type"]: key for key, node in self.prompt.items()}
        self.runs: list[dict[str, float]] = []
        self.first_decode_ms = 0.0

    def _numbered(self, number: int) -> dict[str, Any]:
        prompt = copy.deepcopy(self.prompt)
        inputs = {kind: prompt[key]["inputs"] for kind, key in self.ids.items()}
        inputs["CLIPTextEncode"]["text"], inputs["KSampler"]["seed"] = new_text(number), number
        if self.set_up.quality:
            inputs["DynoSpeedUp"]["quality"] = self.set_up.quality
        if self.tiny:  # the host builds an encoder at true size only
            network, text = self.contender.rig.architecture, self.ids["CLIPTextEncode"]
            shapes = json.dumps([(1, 8 + number, network.context[2]), *network.latents])
            prompt[text] = {"class_type": "BenchInputs", "inputs": {"shapes": shapes}}
            inputs["KSampler"]["latent_image"] = [text, 1]
            inputs.get("DynoSpeedUp", {}).pop("clip", None)
        return prompt

    def decode_once(self) -> None:
        """Fast VAE races the stock decoder on two calls, and loses if another server takes the GPU for just those."""
        whole, decoder = self._numbered(0), self.ids["VAEDecode"]
        latent, vae = whole[self.ids["KSampler"]]["inputs"]["latent_image"], [self.ids["VAELoader"], 0]
        prompt = {key: whole[key] for key in (latent[0], vae[0], decoder, self.ids["SaveImage"])}
        if self.set_up.quality:
            prompt["fast"], vae = {"class_type": "DynoFastVAE", "inputs": {"vae": vae}}, ["fast", 0]
        prompt[decoder]["inputs"] = {"samples": latent, "vae": vae}
        started = time.monotonic()
        self.contender.run(prompt)
        self.first_decode_ms = 1e3 * (time.monotonic() - started)

    def run(self, prompts: int) -> bool:
        self.runs += [timed_prompt(self.contender, self._numbered(len(self.runs) + n)) for n in range(prompts)]
        return True

    def figures(self) -> dict[str, Any]:
        later = self.runs[WARM_UPS:]
        keys = {"ms": "all", "step_ms": "step"} | {f"{stage}_ms": self.ids[kind] for stage, kind in _STAGES.items()}
        found = {name: float(statistics.median(run[key] for run in later)) for name, key in keys.items()}
        return found | {
            "first_decode_ms": self.first_decode_ms,
            "prompts_ms": [run["all"] for run in self.runs],
            "replayed_blocks": later[-1]["replayed_blocks"],
            **self.contender.what_ran(),
        }


def start_servers(rig: Rig, set_ups: Sequence[SetUp]) -> None:
    for set_up in set_ups:
        if set_up.server not in rig.contenders:
            rig.start(set_up.server, [], set_up.release)


def _in_turns(rig: Rig, set_ups: Sequence[SetUp], prompts: int, tiny: bool) -> dict[str, Any]:
    """Each has a server of its own. They warm up side by side."""
    runners = {each.server: _Runner(rig.contenders[each.server], each, tiny) for each in set_ups}
    for runner in runners.values() if len(runners) > 1 else ():
        runner.decode_once()
    warm = rig.together(list(runners), lambda contender: runners[contender.name].run(WARM_UPS))
    if failed := runners.keys() - warm.keys():
        raise UserError(f"A prompt failed in: {', '.join(sorted(failed))}.")
    for _ in range(prompts):
        for runner in runners.values():
            runner.run(1)
    rows = {str(runner.set_up): runner.figures() for runner in runners.values()}
    for name, row in rows.items():
        rig.say(name, **row)
    return rows


def measure(rig: Rig, rounds: Sequence[Sequence[SetUp]], prompts: int, gib: int, tiny: bool) -> dict[str, Any]:
    """The set-ups of a round take turns where the GPU has room for all. `gib` is the size of the card, or 0 for all."""
    set_ups, rows, card = [set_up for each in rounds for set_up in each], {}, Card()
    for name in [name for name in rig.contenders if gib or name not in {set_up.server for set_up in set_ups}]:
        rig.stop(name)  # a small card is made for servers that hold nothing yet
    start_servers(rig, set_ups)
    rig.wait()
    if not gib and (not GPU or torch.cuda.mem_get_info()[1] > ROOM_FOR_ALL):
        for each in rounds:
            rows |= _in_turns(rig, each, prompts, tiny)
    else:
        for server in dict.fromkeys(set_up.server for set_up in set_ups):
            card.be(gib, 0)
            for set_up in dict.fromkeys(set_up for set_up in set_ups if set_up.server == server):
                rows |= _in_turns(rig, [set_up], prompts, tiny)
            rig.stop(server)
        card.be(0, 0)
    return rows
