"""Wires and tunes each official template that has a stock sampler, on a server with tiny networks (`stand_ins.py`).

    python scripts/tune_templates.py [NAME ...]

A template is wired if Dyno Speed Up comes to stand before each of its samplers, and the result runs. It is tuned if a
search ends, and its workflow runs with the levers written in. To keep each to seconds, the search has four unseen seeds
and one setting: all levers at once but compile and products. It exits with 1 if under 95% of those that this ComfyUI
can load pass both."""

from __future__ import annotations

import asyncio
import json
import sys
import tempfile
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import templates
from check_templates import TEMPLATES
from stand_in_switch import SWITCH

from comfyui_dyno.command.client import Client, new_session
from comfyui_dyno.command.local_server import LocalServer
from comfyui_dyno.tuning import search
from comfyui_dyno.tuning.checkpoint import Checkpoint
from comfyui_dyno.tuning.levers import Choice
from comfyui_dyno.tuning.limits import Limits
from comfyui_dyno.tuning.tuner import Tuner
from comfyui_dyno.workflows.answers import failure
from comfyui_dyno.workflows.editor_graph import to_prompt
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.graph import Prompt
from comfyui_dyno.workflows.speed_up import sped_up
from comfyui_dyno.workflows.writing import with_edits

TARGET = 0.95
CANNOT_LOAD = "this ComfyUI cannot load it"
PASSED, NOT_LOADED = "wired and tuned", f"wired; {CANNOT_LOAD}"


def read(name: str) -> Prompt:
    return json.loads((TEMPLATES / f"{name}.json").read_bytes())


def wired(workflow: Prompt, node_types: dict[str, Any]) -> Prompt:
    """Judged by the stock nodes' names, and not by the types that the wiring goes by."""
    result = sped_up(workflow, node_types)
    prompt = to_prompt(result, node_types, strict=False)
    for node in prompt.values():
        if node["class_type"] in templates.SAMPLERS or node["class_type"].endswith("Guider"):
            for link in (link for name, link in node["inputs"].items() if name.startswith("model")):
                if prompt[link[0]]["class_type"] != "DynoSpeedUp":
                    raise UserError(f"A {node['class_type']} was left without Dyno Speed Up.")
    return result


async def _run(client: Client, workflow: Prompt, node_types: dict[str, Any]) -> None:
    if problem := failure(await client.run(as_prompt(workflow, node_types, client.url))):
        raise UserError(problem)


async def _is_refused(client: Client, prompt: Prompt) -> bool:
    """As it is: some templates hold values that this ComfyUI's nodes do not have."""
    try:
        await client.run(prompt)
    except UserError:
        return True
    return False


async def tune(client: Client, workflow: Prompt, node_types: dict[str, Any]) -> dict[str, Any]:
    prompt = as_prompt(workflow, node_types, client.url)
    tuner = Tuner(workflow, prompt, node_types, Limits(min_psnr=0), without=("compile", "products"))
    if unwritable := [reason for reason in tuner.left_out if "cannot be" in reason]:
        raise UserError(unwritable[0])
    first_of_each = {ladder[0].lever: ladder[-1] for ladder in reversed(tuner.ladders)}
    edits = tuple(edit for choice in first_of_each.values() for edit in choice.edits)
    tuner.ladders = [(Choice("cache", " + ".join(choice.label for choice in first_of_each.values()), edits),)]
    with mock.patch.object(search, "MOST_UNSEEN", search.FEWEST_UNSEEN):
        outcome = await tuner.run([client], Checkpoint(), lambda _: None)
    if failed := [row["problem"] for row in outcome["rows"] if row["psnr"] is None]:
        raise UserError(failed[0])
    await _run(client, with_edits(workflow, edits, node_types), node_types)
    return outcome


async def verdict(client: Client, name: str, networks: list[str], node_types: dict[str, Any]) -> tuple[str, str]:
    workflow = read(name)
    try:
        lacking = templates.NOT_IN_THIS_HOST.keys() & networks
        stage = f"not wired; {CANNOT_LOAD}" if lacking else "not wired"
        with_speed_up, stage = wired(workflow, node_types), NOT_LOADED
        if lacking:
            raise UserError(f"It lacks the network {min(lacking)}.")
        prompt = as_prompt(workflow, node_types, client.url)
        stage = "wired; it fails to run"
        try:
            await _run(client, with_speed_up, node_types)
        except UserError:
            stage = NOT_LOADED if await _is_refused(client, prompt) else stage
            raise
        stage = "wired; tuning refuses it"
        Tuner(workflow, prompt, node_types, Limits())
        stage = "wired; tuning fails"
        return PASSED, (await tune(client, workflow, node_types))["conclusion"]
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
