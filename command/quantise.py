"""`dyno quantize`: has a server calibrate, quantise and save a model, through its queue."""

from __future__ import annotations

import asyncio
import re
import shutil
import statistics
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ..profiling.same_file import digest_of, stamp_of
from ..workflows import rewiring
from ..workflows.answers import failure
from ..workflows.errors import UserError
from ..workflows.graph import Prompt
from ..workflows.node_inputs import inputs_of
from . import destinations, likeness, text
from .address import Address
from .client import Client, new_session

GGUF_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", *(f"Q{bits}_K_{mix}" for bits in "345" for mix in "SM"))
FORMATS = ("gguf", "svdquant", "nvfp4", "int8", "fp8", *GGUF_TYPES)
CALIBRATION_RUNS = 3
_LOADERS = {"DynoLoadModel": "model_name", "DynoLoadCheckpoint": "ckpt_name"}
_SOURCE, _CHANGED, _END = "dyno_source", "dyno_changed", "dyno_end"


@dataclass
class Job:
    model: str
    address: Address
    format: str
    size_gib: float  # as on the node
    out: Path | None
    workflow: Prompt | None

    @property
    def settings(self) -> dict[str, Any]:
        kind = {"format": "gguf", "gguf_type": self.format} if self.format in GGUF_TYPES else {"format": self.format}
        return kind | {"size_gib": self.size_gib}


def check_out(job: Job, workflow: Path | None) -> None:
    """As far as it can be without the server."""
    if job.format in GGUF_TYPES and job.size_gib:
        raise UserError(f"--size chooses each layer's type, so it cannot go with {job.format}. Use --format gguf.")
    if job.out is None:
        return
    if Path(job.model).exists() and job.out.exists() and job.out.samefile(job.model):
        raise UserError(f"--out {job.out} would replace the model itself. Name another file.")
    suffix = ".gguf" if job.settings["format"] == "gguf" else ".safetensors"
    if job.out.suffix.lower() != suffix:
        raise UserError(f"--out {job.out} does not end in {suffix}, so other loaders would not list it. Name it so.")
    destinations.check({"out": str(job.out)}, workflow or Path(job.model))


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def _loader(job: Job, node_types: dict[str, Any], url: str) -> dict[str, Any]:
    """The model may be named as the server lists it, by its file's name alone, or by a path that ends so."""
    if "DynoSaveModel" not in node_types:
        raise UserError(f"The server at {url} has no Dyno Save Model node. Install or update ComfyUI-Dyno there.")
    wanted, found = PureWindowsPath(job.model).parts, defaultdict(list)
    for kind, key in _LOADERS.items():
        for name in next(item for item in inputs_of(node_types[kind]) if item.name == key).choices or ():
            parts = PureWindowsPath(name).parts
            if parts[-len(wanted) :] == wanted or wanted[-len(parts) :] == parts:
                found[parts == wanted, min(len(parts), len(wanted))].append(_node(kind, **{key: name}, compute="exact"))
    if not found:
        raise UserError(f"The server at {url} has no model {job.model}. Put it in models/diffusion_models there.")
    if len(best := found[max(found)]) > 1:
        raise UserError(
            f"The server has {len(best)} models called {job.model}. Name it with its folder, or rename one."
        )
    return best[0]


async def _run(client: Client, prompt: Prompt, doing: str) -> dict[str, Any]:
    def progress(done: int, total: int) -> None:
        if sys.stderr.isatty():
            print(f"\r{doing}: {done} of {total}   ", end="", file=sys.stderr, flush=True)

    print(doing, end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
    history = await client.run(prompt, progress)
    print(end="\n" * sys.stderr.isatty(), file=sys.stderr)
    if problem := failure(history):
        raise UserError(re.sub(r"^Node dyno_\w+ \(\w+\) failed: ", "", problem))
    return history


async def _checked(client: Client, job: Job, source: Prompt, doing: str, **more: Any) -> dict[str, Any]:
    prompt = source | {_END: _node("DynoQuantizeCheck", model=[_SOURCE, 0], **job.settings, **more)}
    return (await _run(client, prompt, doing))["outputs"][_END]["dyno_check"][0]


async def _is_the_model(client: Client, job: Job, source: Prompt, found: dict[str, Any]) -> bool:
    """Fine-tunes of one model have the same size to the byte, and often the same name."""
    if not (local := Path(job.model)).is_file():
        wanted = PureWindowsPath(job.model).parts
        return PureWindowsPath(found["path"]).parts[-len(wanted) :] == wanted
    if (stamp := stamp_of(local)) == found["source"] or stamp[0] != found["source"][0]:
        return stamp == found["source"]
    theirs = await _checked(client, job, source, "Comparing the server's file with yours", digest=True)
    return theirs["sha256"] == digest_of(local)


async def _check(client: Client, job: Job, source: Prompt) -> None:
    found = await _checked(client, job, source, "Checking")
    if "path" not in found:
        raise UserError(f"The server at {client.url} has an older Dyno. Update ComfyUI-Dyno there.")
    if not await _is_the_model(client, job, source, found):
        raise UserError(
            f"The server's {found['path']} is another file than {job.model}. Copy yours there, under a new name."
        )
    if job.out is None:
        return
    if job.out.exists() and stamp_of(job.out)[:2] == found["source"][:2]:  # a network share has inodes of its own
        raise UserError(f"--out {job.out} would replace the model itself. Name another file.")
    folder = next(parent for parent in job.out.resolve().parents if parent.exists())
    if (free := shutil.disk_usage(folder).free) < found["bytes"]:
        raise UserError(f"{job.out} needs {text.size(found['bytes'])}, and its disk has {text.size(free)}. Make room.")


async def _pictures(client: Client, prompt: Prompt, doing: str) -> list[dict[str, Any]]:
    files = [file for _, file in likeness.output_files(await _run(client, prompt, doing))]
    return [await asyncio.to_thread(likeness.describe, file["filename"], await client.download(file)) for file in files]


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


async def _make(client: Client, job: Job) -> None:
    node_types = await client.node_types()
    source, stem = {_SOURCE: _loader(job, node_types, client.url)}, PureWindowsPath(job.model).stem
    graph: Prompt = {}
    if job.workflow is not None:
        prompt = client.opened(job.workflow, node_types).graph.prompt
        loader = rewiring.loader_of(prompt, node_types, job.model)
        graph = rewiring.relinked(rewiring.previewed(prompt, node_types), loader, [_CHANGED, 0])
    await _check(client, job, source)

    settings, expected = job.settings | {"compute": "exact"}, []
    unseen = rewiring.reseeded(graph, CALIBRATION_RUNS)
    if graph:
        watched = source | {
            _CHANGED: _node("DynoCalibrate", model=[_SOURCE, 0], label=f"{uuid.uuid4().hex[:6]}-{stem}")
        }
        for run in range(CALIBRATION_RUNS):
            history = await _run(
                client, watched | rewiring.reseeded(graph, run), f"Calibrating, run {run + 1} of {CALIBRATION_RUNS}"
            )
            if run == 0:
                settings["calibration"] = history["outputs"][_CHANGED]["dyno_calibration"][0]["filename"]
        expected = await _pictures(
            client, source | rewiring.relinked(unseen, [_CHANGED, 0], [_SOURCE, 0]), "Sampling the source"
        )

    made = source | {_CHANGED: _node("DynoQuantize", model=[_SOURCE, 0], **settings)}
    save = _node("DynoSaveModel", model=[_CHANGED, 0], filename_prefix=f"diffusion_models/{stem}-{job.format}")
    outputs = (await _run(client, made | {_END: save}, "Quantising"))["outputs"]
    (file,), result = outputs[_END]["dyno_saved"], outputs[_CHANGED]
    print(_by_layer(result["dyno_layers"]), end="\n\n")
    print(text.printable(f"Saved {file['subfolder']}/{file['filename']} in the server's output folder."))
    print(f"Size: {text.size(file['bytes'])} ({file['bytes']:,} bytes).")
    print(f"The packed weights are {result['dyno_weight_error'][0]:.1%} from the source's.", flush=True)
    if job.out is not None:
        await client.save(file, job.out)
        print(text.printable(f"Copied it to {job.out}."), flush=True)
    if not graph:
        print("Uncalibrated. With --calibrate WORKFLOW the pictures are closer at this size, and are measured.")
    elif expected:
        each = list(map(likeness.psnr, expected, await _pictures(client, made | unseen, "Sampling the result")))
        print(f"Calibrated. On a new seed, PSNR against the source is {statistics.fmean(each):.1f} dB.")
    else:
        print("Calibrated. The workflow makes no pictures, so there is no PSNR.")


async def run(job: Job) -> None:
    async with new_session() as session:
        await _make(Client(job.address, session), job)
