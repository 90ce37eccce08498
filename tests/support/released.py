"""The pack as its users reach it. tests/released/record.py asks the released code through these functions, and the
tests ask today's, so nothing here may name what is private."""

import asyncio
import functools
import importlib
import inspect
import json
import lzma
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import comfy.samplers
import comfy.sd
import host
import nodes as stock
import torch

import comfyui_dyno

FILES = Path(__file__).parent.parent / "released" / "files"
SAVED_FORMATS = ("int8", "fp8", "nvfp4")
# They change with ComfyUI's version, so the record names the list and not its items.
HOST_LISTS = {
    "the host's samplers": comfy.samplers.KSampler.SAMPLERS,
    "the host's schedulers": comfy.samplers.KSampler.SCHEDULERS,
    "the host's encoder types": [kind.name.lower() for kind in comfy.sd.CLIPType],
}
_ONLY_SHOWN = ("tooltip", "advanced", "step", "display_name")
# Maps whose keys are data: they differ from one machine to the next.
_DATA = ("machines", "categories", "paths", "products", "stages", "chosen", "backends")


def stored(name):
    return json.loads((FILES / name).read_text(encoding="utf-8"))


@functools.cache
def node_classes():
    async def ask():
        return await (await comfyui_dyno.comfy_entrypoint()).get_node_list()

    with ThreadPoolExecutor() as thread:  # Playwright may be running a loop in this one
        return {node.GET_SCHEMA().node_id: node for node in thread.submit(asyncio.run, ask()).result()}


def parameters(function):
    """Each as it is written, without its annotation."""
    return [str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()]


def _without_display(value):
    if isinstance(value, dict):
        return {key: _without_display(item) for key, item in value.items() if key not in _ONLY_SHOWN}
    if isinstance(value, (list, tuple)):
        named = (name for name, options in HOST_LISTS.items() if list(value) == options)
        return next(named, None) or [_without_display(item) for item in value]
    return value


def describe_node(node):
    """What `/object_info` tells a client, less what only changes the node's looks."""
    info = json.loads(json.dumps(node.GET_NODE_INFO_V1()))
    inputs = {
        group: [
            {"name": name, "type": kind, **_without_display(settings)}
            for name, (kind, settings) in info["input"].get(group, {}).items()
        ]
        for group in ("required", "optional")
    }
    outputs = zip(info["output"], info["output_name"], info["output_is_list"], strict=True)
    return inputs | {"outputs": [list(output) for output in outputs], "output_node": info["output_node"]}


def library_profile():
    return importlib.import_module("comfyui_dyno.profiling.library").profile


def dyno(*arguments):
    """Through the entry point that pip installs."""
    module, function = re.search(r'^dyno = "(.+):(.+)"', (host.ROOT / "pyproject.toml").read_text(), re.M).groups()
    start = f"import sys; sys.path[0] = {str(host.ROOT / 'scripts')!r}; import host; host.import_pack(); "
    start += f"from {module} import {function}; sys.exit({function}())"
    command = [sys.executable, "-c", start, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=240)


def usage(command):
    """From `--help`: whether each flag takes a value, and how many arguments must be given."""
    line = dyno(command, "--help").stdout.partition("\n\n")[0].partition(f"dyno {command}")[2]
    flags = {flag: bool(value) for flag, value in re.findall(r"\[(--[\w-]+)( [^\]]+)?\]", line)}
    return {"flags": flags, "required": len(re.sub(r"\[[^\]]*\]+", "", line).split())}


def key_paths(value, path=""):
    """Such as `.runs[].steps[].ms`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if isinstance(value, dict) and path.rpartition(".")[2] not in _DATA:
        return {path}.union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))
    return {path}


def run(node, *arguments, **inputs):
    return node_classes()[node].execute(*arguments, **inputs)


@functools.cache
def _demo_inputs():
    return run("DynoDemoModel").result[1:]


def sample(model, side=2, steps=1):
    positive, negative, *_ = _demo_inputs()
    latent = {"samples": torch.zeros(1, 128, side, side)}
    return stock.KSampler().sample(model, 7, steps, 1.0, "euler", "simple", positive, negative, latent)[0]["samples"]


def unpack(name, folder):
    (folder / name).write_bytes(lzma.decompress((FILES / f"{name}.xz").read_bytes()))
    return name


def reports_of_nodes(model):
    positive, _, latent, vae = _demo_inputs()
    setup = {"positive": positive, "latent_image": latent, "steps": 2, "repeats": 2}
    compared = run("DynoCompare", {"model0": model, "model1": model}, vae, fewer_steps=0.0, **setup).result[1]
    benched = run("DynoLayerBench", model, block="single_blocks.0", **setup).result[0]
    return {"comparison.json": json.loads(compared), "layer-bench.json": json.loads(benched)}
