"""`dyno quantize`: has a server calibrate, quantise and save a model, through its queue."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import re
import shutil
import statistics
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from ..profiling.same_file import digest_of, stamp_of
from ..workflows.edits import SetValue
from ..workflows.errors import UserError
from ..workflows.files import Saved, read_workflow
from ..workflows.graph import Link, Prompt
from ..workflows.node_inputs import inputs_of
from ..workflows.trial import IDENTICAL_DB, Trial, problem_of, result_of
from ..workflows.workflow import Workflow
from . import destinations, options, text
from .address import Address, parse_address
from .client import Client, new_session

GGUF_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", *(f"Q{bits}_K_{mix}" for bits in "345" for mix in "SM"))
FORMATS = ("gguf", "svdquant", "nvfp4", "int8", "fp8", *GGUF_TYPES)
CALIBRATION_RUNS = 3
_LOADERS = {"DynoLoadModel": "model_name", "DynoLoadCheckpoint": "ckpt_name"}
_SOURCE, _CHANGED, _END = "dyno_source", "dyno_changed", "dyno_end"


@dataclass
class Order:
    model: str
    address: Address
    format: str
    size_gib: float  # as on the node
    out: Path | None
    workflow: Saved | None
    result: dict[str, Any] = field(default_factory=dict)  # filled as it goes

    @property
    def settings(self) -> dict[str, Any]:
        kind = {"format": "gguf", "gguf_type": self.format} if self.format in GGUF_TYPES else {"format": self.format}
        return kind | {"size_gib": self.size_gib}


def check_out(order: Order) -> None:
    """As far as it can be without the server."""
    if order.format in GGUF_TYPES and order.size_gib:
        raise UserError(f"--size chooses each layer's type, so it cannot go with {order.format}. Use --format gguf.")
    if order.out is None:
        return
    if Path(order.model).exists() and order.out.exists() and order.out.samefile(order.model):
        raise UserError(f"--out {order.out} would replace the model itself. Name another file.")
    suffix = ".gguf" if order.settings["format"] == "gguf" else ".safetensors"
    if order.out.suffix.lower() != suffix:
        raise UserError(f"--out {order.out} does not end in {suffix}, so other loaders would not list it. Name it so.")


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def _loader(order: Order, node_types: dict[str, Any], url: str) -> dict[str, Any]:
    """The model may be named as the server lists it, by its file's name alone, or by a path that ends so."""
    if "DynoSaveModel" not in node_types:
        raise UserError(f"The server at {url} has no Dyno Save Model node. Install or update ComfyUI-Dyno there.")
    wanted, found = PureWindowsPath(order.model).parts, defaultdict(list)
    for kind, key in _LOADERS.items():
        for name in next(item for item in inputs_of(node_types[kind]) if item.name == key).choices or ():
            parts = PureWindowsPath(name).parts
            if parts[-len(wanted) :] == wanted or wanted[-len(parts) :] == parts:
                found[parts == wanted, min(len(parts), len(wanted))].append(_node(kind, **{key: name}, compute="exact"))
    if not found:
        raise UserError(f"The server at {url} has no model {order.model}. Put it in models/diffusion_models there.")
    if len(best := found[max(found)]) > 1:
        raise UserError(
            f"The server has {len(best)} models called {order.model}. Name it with its folder, or rename one."
        )
    return best[0]


async def _run(client: Client, prompt: Prompt, doing: str) -> dict[str, Any]:
    def progress(done: int, total: int) -> None:
        if sys.stderr.isatty():
            print(f"\r{doing}: {done} of {total}   ", end="", file=sys.stderr, flush=True)

    print(doing, end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
    history = await client.run(prompt, progress)
    print(end="\n" * sys.stderr.isatty(), file=sys.stderr)
    if problem := problem_of(history):
        raise UserError(re.sub(r"^Node dyno_\w+ \(\w+\) failed: ", "", problem))
    return history


async def _checked(client: Client, order: Order, source: Prompt, doing: str, **more: Any) -> dict[str, Any]:
    prompt = source | {_END: _node("DynoQuantizeCheck", model=[_SOURCE, 0], **order.settings, **more)}
    return (await _run(client, prompt, doing))["outputs"][_END]["dyno_check"][0]


async def _is_the_model(client: Client, order: Order, source: Prompt, found: dict[str, Any]) -> bool:
    """Fine-tunes of one model have the same size to the byte, and often the same name."""
    if not (local := Path(order.model)).is_file():
        wanted = PureWindowsPath(order.model).parts
        return PureWindowsPath(found["path"]).parts[-len(wanted) :] == wanted
    if (stamp := stamp_of(local)) == found["source"] or stamp[0] != found["source"][0]:
        return stamp == found["source"]
    theirs = await _checked(client, order, source, "Comparing the server's file with yours", digest=True)
    return theirs["sha256"] == digest_of(local)


async def _check(client: Client, order: Order, source: Prompt) -> None:
    found = await _checked(client, order, source, "Checking")
    if "path" not in found:
        raise UserError(f"The server at {client.url} has an older Dyno. Update ComfyUI-Dyno there.")
    if not await _is_the_model(client, order, source, found):
        raise UserError(
            f"The server's {found['path']} is another file than {order.model}. Copy yours there, under a new name."
        )
    if order.out is None:
        return
    if order.out.exists() and stamp_of(order.out)[:2] == found["source"][:2]:  # a network share has inodes of its own
        raise UserError(f"--out {order.out} would replace the model itself. Name another file.")
    folder = next(parent for parent in order.out.resolve().parents if parent.exists())
    if (free := shutil.disk_usage(folder).free) < found["bytes"]:
        raise UserError(
            f"{order.out} needs {text.size(found['bytes'])}, and its disk has {text.size(free)}. Make room."
        )


def _loader_in(trial: Trial, file: str) -> Link:
    """Where this file's model comes from: the loader that names it, or else the only one that is sampled."""
    graph, name = trial.graph, PureWindowsPath(file).name  # it splits at either slash
    models = [node for node in graph.prompt if node in trial.running and "MODEL" in graph.gives(node)]
    loaders = [node for node in models if not graph.sockets([node], "MODEL")]

    def names_it(node: str) -> bool:
        return any(
            isinstance(v, str) and PureWindowsPath(v).name == name for v in graph.prompt[node]["inputs"].values()
        )

    if len(found := list(filter(names_it, loaders)) or loaders) != 1:
        raise UserError(
            f"The workflow has {len(found)} model loaders that could stand for {name}. Choose that file in just one."
        )
    return [found[0], graph.gives(found[0]).index("MODEL")]


class _Sampler:
    """Runs the user's workflow as a trial, with another model in its loader's place."""

    def __init__(self, client: Client, workflow: Workflow, file: str) -> None:
        self.client, self.trial, self.session = client, Trial(workflow.graph), uuid.uuid4().hex
        self.sockets = workflow.graph.users_of(_loader_in(self.trial, file))

    async def run(self, nodes: Prompt, seed: int, doing: str, is_reference: bool = True) -> dict[str, Any]:
        """The model is the last of the nodes."""
        edits = [SetValue(socket, [list(nodes)[-1], 0]) for socket in self.sockets]
        inputs = {"reference": f"{self.session}-{seed}", "original": is_reference, "lpips": False, "previews": False}
        return await _run(self.client, self.trial.prompt(edits, seed, nodes, **inputs), doing)

    async def close(self) -> None:
        with contextlib.suppress(UserError, asyncio.TimeoutError):  # it empties that folder when it next starts
            await asyncio.wait_for(self.client.forget_references(self.session), 3)


def _by_layer(layers: list[dict[str, Any]]) -> str:
    """A row for each layer of a block, with its type in each block in turn."""
    kinds = defaultdict(list)
    for layer in layers:
        kinds[re.sub(r"\.\d+\.", ".*.", layer["name"], count=1)].append(layer)
    rows = [("layer", "bits", "error", "types, block by block")]
    for name, same in kinds.items():
        bits, error = (statistics.fmean(layer[key] for layer in same) for key in ("bits", "error"))
        types = [layer["type"] for layer in same]
        rows.append((name, f"{bits:.2f}", f"{error:.1%}", " ".join(types) if len(set(types)) > 1 else types[0]))
    return text.table(rows)


async def _make(client: Client, order: Order, source: Prompt, sampler: _Sampler | None) -> None:
    await _check(client, order, source)
    settings, stem = order.settings | {"compute": "exact"}, PureWindowsPath(order.model).stem
    if sampler:
        label = f"{uuid.uuid4().hex[:6]}-{stem}"
        watched = source | {_CHANGED: _node("DynoCalibrate", model=[_SOURCE, 0], label=label)}
        for run in range(CALIBRATION_RUNS):
            history = await sampler.run(watched, run, f"Calibrating, run {run + 1} of {CALIBRATION_RUNS}")
            if run == 0:
                settings["calibration"] = history["outputs"][_CHANGED]["dyno_calibration"][0]["filename"]
        await sampler.run(source, CALIBRATION_RUNS, "Sampling the source")

    made = source | {_CHANGED: _node("DynoQuantize", model=[_SOURCE, 0], **settings)}
    save = _node("DynoSaveModel", model=[_CHANGED, 0], filename_prefix=f"diffusion_models/{stem}-{order.format}")
    outputs = (await _run(client, made | {_END: save}, "Quantising"))["outputs"]
    (file,), result = outputs[_END]["dyno_saved"], outputs[_CHANGED]
    order.result |= {"file": file, "weight_error": result["dyno_weight_error"][0], "layers": result["dyno_layers"]}
    order.result |= {"out": None, "calibrated": bool(sampler), "psnr": None}
    print(_by_layer(result["dyno_layers"]), end="\n\n")
    print(text.printable(f"Saved {file['subfolder']}/{file['filename']} in the server's output folder."))
    print(f"Size: {text.size(file['bytes'])} ({file['bytes']:,} bytes).")
    print(f"The packed weights are {result['dyno_weight_error'][0]:.1%} from the source's.", flush=True)
    if order.out is not None:
        await client.save(file, order.out)
        order.result["out"] = str(order.out)
        print(text.printable(f"Copied it to {order.out}."), flush=True)
    if not sampler:
        print("Uncalibrated. With --calibrate WORKFLOW the pictures are closer at this size, and are measured.")
        return
    psnr = result_of(await sampler.run(made, CALIBRATION_RUNS, "Sampling the result", is_reference=False))["psnr"]
    order.result["psnr"] = psnr
    found = "the outputs are the source's" if psnr == IDENTICAL_DB else f"PSNR against the source is {psnr:.1f} dB"
    print(f"Calibrated. On a new seed, {found}.")


async def _quantize(order: Order) -> None:
    async with new_session() as session:
        node_types = await (client := Client(order.address, session)).node_types()
        source = {_SOURCE: _loader(order, node_types, client.url)}
        sampler = _Sampler(client, client.opened(order.workflow, node_types), order.model) if order.workflow else None
        try:
            await _make(client, order, source, sampler)
        finally:
            if sampler:
                await sampler.close()


def main(arguments: argparse.Namespace) -> int:
    address, path = parse_address(arguments.server, arguments.header), arguments.calibrate
    order = Order(
        arguments.model, address, arguments.format, arguments.size, arguments.out, path and read_workflow(path)
    )
    check_out(order)
    inputs = [Path(order.model), *filter(None, [path])]
    destinations.check({"out": str(order.out) if order.out else None, "json": arguments.json}, *inputs)
    with destinations.json_result(arguments.json) as order.result:
        asyncio.run(_quantize(order))
    return 0


def add_to(commands: Any) -> None:
    command = commands.add_parser("quantize", help="make a quantised file of a model")
    command.add_argument("model", metavar="MODEL", help="a file in the server's diffusion_models or checkpoints")
    options.add_server(command)
    command.add_argument("--out", type=Path, metavar="FILE", help="copy it here from the server's output folder")
    command.add_argument("--format", choices=FORMATS, default="gguf", help="gguf is Q4_K, unless there is a size")
    command.add_argument(
        "--size", type=options.gibibytes, default=0.0, metavar="GIB", help="at most; card fits the server's GPU"
    )
    command.add_argument("--calibrate", type=Path, metavar="WORKFLOW", help="one that you use this model in")
    options.add_json(command, "the file's size and error")
    command.set_defaults(command=main)
