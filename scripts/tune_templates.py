"""Wires and tunes each official template that has a stock sampler, on a server with tiny networks (`stand_ins.py`).

    python scripts/tune_templates.py [NAME ...]

A template is wired if Dyno Speed Up comes to stand before each of its samplers, and the result runs. It is tuned if a
trial of the original and one with all levers at once can be compared, and the workflow runs with those written in.
It exits with 1 if under 95% of those that this ComfyUI can load pass both."""

from __future__ import annotations

import asyncio
import json
import sys
import tempfile
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any

import templates
from check_templates import TEMPLATES
from stand_in_switch import SWITCH

from comfyui_dyno.command.client import Client, new_session
from comfyui_dyno.command.local_server import LocalServer
from comfyui_dyno.tuning.limits import Limits
from comfyui_dyno.tuning.setting import ORIGINAL, Setting
from comfyui_dyno.tuning.tuner import TrialServer, Tuner
from comfyui_dyno.workflows.answers import failure
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.files import Saved
from comfyui_dyno.workflows.graph import Prompt
from comfyui_dyno.workflows.speed_up import sped_up
from comfyui_dyno.workflows.workflow import Workflow

TARGET = 0.95
CANNOT_LOAD = "this ComfyUI cannot load it"
PASSED, NOT_LOADED = "wired and tuned", f"wired; {CANNOT_LOAD}"


def read(name: str) -> Saved:
    return json.loads((TEMPLATES / f"{name}.json").read_bytes())


def wired(workflow: Saved, node_types: dict[str, Any]) -> Saved:
    """Judged by the stock nodes' names, and not by the types that the wiring goes by."""
    result, _ = sped_up(Workflow(workflow, node_types, strict=False))
    prompt = result.graph.prompt
    for node in prompt.values():
        if node["class_type"] in templates.SAMPLERS or node["class_type"].endswith("Guider"):
            for link in (link for name, link in node["inputs"].items() if name.startswith("model")):
                if prompt[link[0]]["class_type"] != "DynoSpeedUp":
                    raise UserError(f"A {node['class_type']} was left without Dyno Speed Up.")
    return result.saved


def _opened(workflow: Saved, node_types: dict[str, Any]) -> Workflow:
    (opened := Workflow(workflow, node_types)).require_nodes("this address")
    return opened


async def _run(client: Client, workflow: Saved, node_types: dict[str, Any]) -> None:
    if problem := failure(await client.run(_opened(workflow, node_types).graph.prompt)):
        raise UserError(problem)


async def _is_refused(client: Client, prompt: Prompt) -> bool:
    """As it is: some templates hold values that this ComfyUI's nodes do not have."""
    try:
        await client.run(prompt)
    except UserError:
        return True
    return False


async def tune(client: Client, workflow: Saved, node_types: dict[str, Any]) -> str:
    tuner = Tuner(_opened(workflow, node_types), Limits(min_psnr=0))
    server = TrialServer(tuner, client)
    try:
        runs = [await server.run(ORIGINAL, 0, False)]  # it tells which levers can act
        menu = tuner.menu()
        choices = [ladder[-1] for ladder in reversed(menu.ladders)]
        choices += [choice for setting in menu.speed_ups[-1:] for choice in setting.choices]
        setting = Setting(tuple({choice.lever: choice for choice in choices}.values()))
        runs.append(await server.run(setting, 0, True))
    finally:
        await client.forget_references(tuner.session)
    if problem := next(filter(None, (run.problem for run in runs)), None):
        raise UserError(problem)
    await _run(client, tuner.workflow.written(tuner.offers.edits(setting)), node_types)
    return str(setting)


async def verdict(client: Client, name: str, networks: list[str], node_types: dict[str, Any]) -> tuple[str, str]:
    workflow = read(name)
    try:
        lacking = templates.NOT_IN_THIS_HOST.keys() & networks
        stage = f"not wired; {CANNOT_LOAD}" if lacking else "not wired"
        with_speed_up, stage = wired(workflow, node_types), NOT_LOADED
        if lacking:
            raise UserError(f"It lacks the network {min(lacking)}.")
        prompt = _opened(workflow, node_types).graph.prompt
        stage = "wired; it fails to run"
        try:
            await _run(client, with_speed_up, node_types)
        except UserError:
            stage = NOT_LOADED if await _is_refused(client, prompt) else stage
            raise
        stage = "wired; tuning refuses it"
        Tuner(_opened(workflow, node_types), Limits())
        stage = "wired; tuning fails"
        return PASSED, await tune(client, workflow, node_types)
    except UserError as problem:
        return stage, str(problem)


async def check(url: str, names: list[str]) -> int:
    urllib.request.urlopen(f"{url}/stand_ins", b"true")
    networks, found = templates.networks_by_template(), defaultdict(list)
    async with new_session() as session:
        node_types = await (client := Client(url, session)).node_types()
        for name in names or networks:
            stage, detail = await verdict(client, name, networks[name], node_types)
            found[stage].append(name)
            print(f"{name}: {stage}. {detail[:250]}", flush=True)
    print(*(f"{len(listed):4} {stage}" for stage, listed in found.items()), sep="\n")
    loaded = sum(len(listed) for stage, listed in found.items() if CANNOT_LOAD not in stage)
    print(f"{len(found[PASSED])} of the {loaded} that this ComfyUI can load are wired and tuned.")
    return int(len(found[PASSED]) < TARGET * loaded)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        (nodes := Path(folder, "custom_nodes")).mkdir()
        (nodes / "stand_in_switch.py").write_text(SWITCH + "\nimport gc\ngc.freeze()\n")
        with LocalServer(Path(folder), ["--cpu"], {"OMP_NUM_THREADS": "1"}, api_nodes=True) as server:
            return asyncio.run(check(server.url, sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
