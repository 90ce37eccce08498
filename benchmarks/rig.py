"""Real ComfyUI servers, one for each contender. They warm up side by side, then take turns to be timed."""

from __future__ import annotations

import asyncio
import importlib.util
import itertools
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from architectures import Architecture
from model_files import file_name
from PIL import Image

from comfyui_dyno.command.client import Client, new_session
from comfyui_dyno.command.local_server import LocalServer
from comfyui_dyno.nodes.host.cache_folder import INDUCTOR, TRITON
from comfyui_dyno.profiling.summary_stats import steady
from comfyui_dyno.workflows.answers import failure
from comfyui_dyno.workflows.errors import UserError
from support.server import complaints

GIB = 2**30
GPU = torch.cuda.is_available()
Node = tuple[str, dict[str, Any]]  # a type and its inputs, other than the model
Chain = Sequence[Node]
Nodes = dict[str, tuple[str, dict[str, Any]]]  # each one's type and inputs, by its id
_serials = itertools.count()


@dataclass
class Outcome:
    run: dict[str, Any]
    loop_ms: float
    python_ms: float | None  # to queue one model call. A step cannot be quicker
    digest: str

    @property
    def step_ms(self) -> float:
        return statistics.median(step["ms"] for step in steady(self.run["steps"]) if not step["cached"])


@dataclass
class Timed:
    rounds: list[Outcome]
    warm_up: Outcome

    @property
    def ms(self) -> float:
        return statistics.median(outcome.step_ms for outcome in self.rounds)

    def figures(self, baseline_ms: float) -> dict[str, Any]:
        first, run = self.warm_up.run, self.rounds[-1].run
        memory, figures = (
            run["memory"],
            {"ms": self.ms, "faster": baseline_ms / self.ms, "over_baseline": self.ms / baseline_ms},
        )
        peak = memory["peak"]["torch_bytes"]
        used = peak and (memory["weights_on_device_bytes"] + peak - memory["after_load"]["torch_bytes"]) / GIB
        more = {
            "rounds_ms": [round(outcome.step_ms, 1) for outcome in self.rounds],
            "python_ms": [round(outcome.python_ms, 1) for outcome in self.rounds if outcome.python_ms],
            "memory_gib": used,
            "first_step_s": first["steps"][0]["ms"] / 1e3,
            "findings": [f["id"] for f in run["findings"]],
        }
        if "loader" in run["settings"]:
            more["paths"] = list(run["settings"]["loader"]["paths"])
        if section := first["compile"]:
            more |= {
                "compile_s": section["ms"] / 1e3,
                "breaks": len(section["graph_breaks"]),
                "fallbacks": section["fallbacks"],
            }
            more |= {"later_graphs": run["compile"]["graphs"], "replayed": run["compile"]["replayed_blocks"]}
        return (
            figures | more | {"detail": {"steps": [step["ms"] for step in run["steps"]], "findings": run["findings"]}}
        )


@contextmanager
def highest(read: Callable[[], int]) -> Iterator[list[int]]:
    """Gives a list that ends up holding the largest rise of `read` above its value at the start."""
    rise, start, done = [0], read(), threading.Event()

    def poll() -> None:
        while not done.wait(0.004):
            rise[0] = max(rise[0], read() - start)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield rise
    finally:
        done.set()
        thread.join()


def linked(chain: Chain, prefix: str = "") -> Nodes:
    """Each takes the model from the one before. Their ids are the prefix and their place."""
    return {
        f"{prefix}{i}": (kind, inputs | ({"model": [f"{prefix}{i - 1}", 0]} if i else {}))
        for i, (kind, inputs) in enumerate(chain)
    }


def as_prompt(nodes: Nodes) -> dict[str, Any]:
    return {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}


def prompt_ms(history: dict[str, Any]) -> int:
    """By the server's own clock."""
    stamps = {kind: facts["timestamp"] for kind, facts in history["status"]["messages"]}
    return stamps["execution_success"] - stamps["execution_start"]


def device_bytes() -> int:
    free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
    return total - free


def caches_in(folder: Path) -> dict[str, str]:
    """Each is named, since this process has given some a value by importing torch."""
    places = {"DYNO_CACHE_DIR": "", "TORCHINDUCTOR_CACHE_DIR": INDUCTOR, "TRITON_CACHE_DIR": TRITON}
    return {name: str(folder / part) for name, part in places.items()}


class Contender:
    last_prompt = 0.0
    left_off: Sequence[str] = ()  # by Dyno Speed Up, in the last prompt
    _read = 0  # of its log
    report: dict[str, Any] | None = None  # the last one

    def __init__(self, rig: Rig, name: str, flags: Sequence[str], pack: Path | None) -> None:
        self.rig, self.name, base = rig, name, rig.folder / f"{name} {next(_serials)}"
        (base / "custom_nodes").mkdir(parents=True)
        (base / "models").symlink_to(rig.models)
        for other in filter(None, (Path(__file__).with_name("bench_nodes"), rig.peer)):
            (base / "custom_nodes" / other.name).symlink_to(other.resolve())
        if pack:
            shutil.copytree(pack, base / "custom_nodes" / "ComfyUI-Dyno", ignore=shutil.ignore_patterns(".*"))
        frontend = [] if importlib.util.find_spec("comfyui_frontend_package") else ["--front-end-root", str(base)]
        device = [*flags, *rig.flags] if GPU else ["--cpu"]
        self.server = LocalServer(base, [*device, *frontend], dict(rig.environment))

    def what_ran(self) -> dict[str, Any]:
        """In its last prompt, and how many complaints it has logged since it was last asked. Those are printed only,
        since they may hold a path."""
        log = self.server.log.read_text(errors="replace").partition("got prompt")[2]
        logged, self._read = complaints(log[self._read :]), len(log)
        for line in logged[:5]:
            print(f"{self.name} logged: {line[:300]}", flush=True)
        assert self.report is not None
        run = self.report["runs"][0]
        return {
            "products": sorted(run["settings"].get("loader", {}).get("paths", ())),
            "left_off": self.left_off,
            "findings": [finding["id"] for finding in run["findings"]],
            "complaints": len(logged),
        }

    def checksum(self, history: dict[str, Any], node: str) -> int:
        """Of the pixels that this node has saved."""
        (saved,) = history["outputs"][node]["images"]
        with Image.open(self.server.base / "output" / saved["subfolder"] / saved["filename"]) as picture:
            return zlib.crc32(picture.tobytes())

    def resident_bytes(self) -> int:
        return psutil.Process(self.server.process.pid).memory_info().rss

    def own_bytes(self) -> int:
        """Its main memory, pinned included, without the model files that it has mapped."""
        regions = psutil.Process(self.server.process.pid).memory_maps()
        return sum(region.rss for region in regions if not region.path.startswith(str(self.rig.models)))

    def run(self, prompt: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The prompt's history, and its reports."""
        history, reports = asyncio.run(self._send(prompt))
        self.last_prompt = time.monotonic()
        if problem := failure(history):
            lines = self.server.log.read_text(errors="replace").splitlines()
            without_tables = [line for line in lines if not line.startswith("|")]  # of memory, which bury the traceback
            raise UserError("\n".join([problem, *without_tables[-40:]]))
        said = (line for output in history["outputs"].values() for line in output.get("dyno_status", ()))
        self.left_off = [line for line in said if line.startswith("Off: ")]
        for report in reports:
            self.rig.machine = "{device_name}, torch {torch}, ComfyUI {comfyui}.".format(**report["environment"])
            self.report = report
        return history, reports

    def sample(
        self, chain: Chain, steps: int = 8, profile: bool = True, kernels: bool = False, with_picture: bool = False
    ) -> Outcome:
        profiler: Chain = [("DynoProfiler", {"kernels": kernels})] if profile else []
        prompt = as_prompt(linked([*chain, ("BenchClock", {"serial": next(_serials)}), *profiler]))
        shapes = json.dumps([self.rig.architecture.context, *self.rig.architecture.latents])
        sampler = {
            "model": [str(len(prompt) - 1), 0],
            "positive": ["in", 0],
            "negative": ["in", 0],
            "latent_image": ["in", 1],
        }
        sampler |= {
            "seed": 0,
            "steps": steps,
            "cfg": 1.0,
            "sampler_name": "euler",
            "scheduler": "simple",
            "denoise": 1.0,
        }  # type: ignore[dict-item]
        prompt["in"] = {"class_type": "BenchInputs", "inputs": {"shapes": shapes}}
        if with_picture:
            given = {"conditioning": ["in", 0], "latent": ["in", 1]}
            prompt["picture"], sampler["positive"] = {"class_type": "ReferenceLatent", "inputs": given}, ["picture", 0]
        prompt["sampler"] = {"class_type": "KSampler", "inputs": sampler}
        prompt["out"] = {"class_type": "BenchResult", "inputs": {"latent": ["sampler", 0]}}
        history, reports = self.run(prompt)
        (result,) = history["outputs"]["out"]["bench"]
        if not result["finite"]:
            raise UserError("The output is not finite.")
        return Outcome(
            reports[0]["runs"][0] if profile else {}, result["loop_ms"], result["python_ms"], result["digest"]
        )

    async def _send(self, prompt: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        async with new_session() as session:
            client = Client(self.server.url, session)
            history = await client.run(prompt)
            return history, await client.reports(history)


class Rig:
    def __init__(
        self, architecture: Architecture, peer: Path | None, scratch: Path | None,
        flags: Sequence[str] = ("--bf16-unet", "--cache-classic"), code: Path | None = None,
    ) -> None:  # fmt: skip
        """`flags` are for every server on a GPU. `code` is a folder for compiled code, to share it with other rigs."""
        self.architecture, self.peer, self.flags = architecture, peer, flags
        self.folder = Path(tempfile.mkdtemp(prefix="dyno-benchmark-"))
        self.models = Path(tempfile.mkdtemp(prefix="dyno-models-", dir=scratch))
        self.environment = caches_in(code or self.folder / "cache") | {
            "DYNO_CACHE_DIR": str(self.folder / "cache"),
            "TORCHINDUCTOR_COMPILE_THREADS": "4",
            "OMP_NUM_THREADS": str(min(4, os.cpu_count() or 1)),
        }
        self.contenders: dict[str, Contender] = {}
        self.results: dict[str, Any] = {}
        self.machine = "No run finished."
        self.started = time.monotonic()

    def start(self, name: str, flags: Sequence[str] = ("--highvram",), pack: Path | None = None) -> None:
        """`pack` is another checkout of Dyno, to run in place of this one."""
        self.contenders[name] = Contender(self, name, flags, pack)

    def wait(self) -> None:
        for contender in self.contenders.values():
            contender.server.wait()

    def device_peak(self) -> AbstractContextManager[list[int]]:
        """The device's figure is for all programs, and a ComfyUI gives memory back for ten seconds after a prompt."""
        latest = max(contender.last_prompt for contender in self.contenders.values())
        time.sleep(max(1.5, 11 - (time.monotonic() - latest)) * GPU)
        return highest(device_bytes)

    def size_of(self, format: str) -> int:
        return (self.models / "diffusion_models" / file_name(format)).stat().st_size

    def say(self, name: str, **figures: Any) -> None:
        self.results.setdefault(name, {}).update(figures)
        shown = ", ".join(
            f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}"
            for k, v in figures.items()
            if not isinstance(v, dict)
        )
        print(f"[{time.monotonic() - self.started:4.0f} s] {name}: {shown}", flush=True)

    def try_with(self, name: str, work: Callable[[Contender], Any]) -> Any:
        try:
            return work(self.contenders[name])
        except UserError as problem:
            self.say(name, failed=str(problem))
            return None

    def attempt(self, name: str, chain: Chain, **sampling: Any) -> Outcome | None:
        return self.try_with(name, lambda contender: contender.sample(chain, **sampling))

    def together(self, names: Sequence[str], work: Callable[[Contender], Any]) -> dict[str, Any]:
        """Results by name. A contender that fails is reported and left out."""
        with ThreadPoolExecutor(len(names)) as pool:
            results = dict(zip(names, pool.map(lambda name: self.try_with(name, work), names), strict=True))
        return {name: result for name, result in results.items() if result is not None}

    def race(self, chains: dict[str, Chain], rounds: int = 1, steps: int | None = None) -> dict[str, Timed]:
        warm = self.together(list(chains), lambda c: c.sample(chains[c.name], steps=2))
        steps = steps or max(6, self.architecture.steps)
        turns = [{name: self.attempt(name, chains[name], steps=steps) for name in warm} for _ in range(rounds)]
        timed = {name: [outcome for turn in turns if (outcome := turn[name])] for name in warm}
        return {name: Timed(outcomes, warm[name]) for name, outcomes in timed.items() if len(outcomes) == rounds}

    def stop(self, name: str) -> None:
        self.contenders.pop(name).server.stop()

    def close(self) -> None:
        for contender in self.contenders.values():
            contender.server.stop()
        for folder in (self.folder, self.models):
            shutil.rmtree(folder, ignore_errors=True)
