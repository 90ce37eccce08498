"""Every format, then the levers, then the Profiler's findings. Each phase times bf16 again."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

from chains import BY_BLOCK, HALF, LEVERS, LORA, PEER, dyno, stock
from model_files import write_models
from rig import GIB, Chain, Contender, Rig, Timed, highest

FORMATS = ["gguf", "nvfp4", "svdquant", "int8_rotated", "fp8"]
FOUR_BIT = FORMATS[:3]
PHASES = ("plain", "lora", "stock", "int8", "levers", "cache", "unpacked", "default", "offload", "findings")
STOCK_BY_BLOCK = "stock int8"
_CURED_BY_FAST = ("emulated_format", "evenly_slower", "streamed_weights")


def levers(format: str, **more: object) -> Chain:
    return [dyno(format, "fast", **more), *LEVERS]


class Formats:
    def __init__(self, rig: Rig, phases: Sequence[str], rounds: int) -> None:
        self.rig, self.phases, self.rounds = rig, phases, rounds
        self.ms: dict[tuple[str, str], float] = {}
        self.digests: dict[str, str] = {}
        self.peer = ["peer"] if rig.peer else []
        for name in ("bf16", *FORMATS, *self.peer, *([STOCK_BY_BLOCK] if "findings" in phases else [])):
            rig.start(name)
        for name in FOUR_BIT if "default" in phases else ():
            rig.start(f"{name} default", [])
        write_models(rig.models, rig.architecture, ["bf16", *FORMATS, "lora"])
        rig.wait()

    def race(self, phase: str, chains: dict[str, Chain], rounds: int = 0, steps: int | None = None) -> dict[str, Timed]:
        timed = self.rig.race({"bf16": [stock()]} | chains, rounds or self.rounds, steps)
        baseline = self.ms[phase, "bf16"] = timed["bf16"].ms
        for name, result in timed.items():
            self.ms[phase, name], figures = result.ms, result.figures(baseline)
            if phase.endswith("LoRA") and name != "bf16":
                figures["lora_percent"] = 100 * (result.ms / self.ms[phase.split()[0], name] - 1)
            self.rig.say(f"{phase}, {name}", **figures)
        return timed

    def load(self, contender: Contender) -> float:
        with highest(contender.resident_bytes) as rise:
            contender.sample([dyno(contender.name, "exact") if contender.name in FORMATS else stock()], steps=1)
        return round((rise[0] - self.rig.size_of(contender.name)) / GIB, 2)

    def plain(self) -> None:
        self.rig.say("host memory above the file, GiB", **self.rig.together(["bf16", *FORMATS], self.load))
        for compute in ("exact", "fast"):
            timed = self.race(compute, {name: [dyno(name, compute)] for name in FORMATS})
            self.digests = {name: result.warm_up.digest for name, result in timed.items()}
            if "lora" in self.phases:
                self.race(f"{compute} + LoRA", {name: [dyno(name, compute), LORA] for name in FORMATS})

    def stock(self) -> None:
        chains: dict[str, Chain] = {name: [stock(name)] for name in ("nvfp4", "int8_rotated", "fp8")}
        self.race("stock", chains | dict.fromkeys(self.peer, [PEER]), rounds=1)

    def levers(self) -> None:
        """The servers compile at the same time, from an empty cache."""
        chains = {name: levers(name) for name in FORMATS} | dict.fromkeys(self.peer, [PEER, BY_BLOCK])
        chains |= {STOCK_BY_BLOCK: [stock("int8_rotated"), BY_BLOCK]} if "findings" in self.phases else {}
        timed = self.race("levers", chains)
        if "peer" in timed and "gguf" in timed:
            self.rig.say("levers, gguf", faster_than_peer=timed["peer"].ms / timed["gguf"].ms)

    def default(self) -> None:
        """Fresh servers with default flags, which find the compile cache on disk. Alone, for the device's memory."""
        for name in FOUR_BIT:
            with self.rig.device_peak() as rise:
                timed = self.rig.race({f"{name} default": levers(name)}, self.rounds)
            for result in timed.values():
                figures = result.figures(self.ms["levers", "bf16"]) | {
                    "over_highvram": result.ms / self.ms["levers", name]
                }
                self.rig.say(
                    f"levers with default flags, {name}",
                    **figures,
                    peak_above_file_gib=(rise[0] - self.rig.size_of(name)) / GIB,
                )
            self.rig.stop(f"{name} default")

    def cache(self) -> None:
        """Python starts on a skip while the GPU is still at a computed step. After another skip it cannot."""
        for method, skips in itertools.product(("first_block", "forecast"), (1, 3)):
            cache = ("DynoCache", {"method": method, "threshold": 10.0, "max_skips": skips})
            for name, chain in (("bf16", [stock(), cache]), ("gguf", [*levers("gguf"), cache])):
                if outcome := self.rig.attempt(name, chain, steps=12):
                    ms = outcome.run["statistics"]["cached_median_ms"]
                    share = 100 * ms / outcome.step_ms
                    self.rig.say(f"{method}, {skips} in a row, {name}", cached_ms=ms, percent_of_computed=share)

    def unpacked(self) -> None:
        self.race("levers + keep_unpacked", {"gguf": levers("gguf", keep_unpacked=True)})

    def offload(self) -> None:
        timed = self.race("half offloaded", {name: [dyno(name, "fast"), HALF] for name in FORMATS}, rounds=1, steps=3)
        same = {name: timed[name].warm_up.digest == digest for name, digest in self.digests.items() if name in timed}
        self.rig.say("half offloaded, same output", **same)

    def int8(self) -> None:
        self.race("int8 product", {name: [dyno(name, "fast", product="int8")] for name in ("gguf", "int8_rotated")})

    def capture(self, label: str, name: str, chain: Chain, remedied: str | None = None) -> None:
        if not (outcome := self.rig.attempt(name, chain, steps=5, kernels=True)):
            return
        run, kernels = outcome.run, outcome.run["kernels"]
        if not kernels["rows"]:
            return self.rig.say(f"capture, {label}, {name}", failed=kernels["reason"])
        spent, lead = kernels["categories"], next(iter(run["findings"]), {})
        figures = {
            "step_ms": outcome.step_ms,
            "floor_ms": spent["matmul"] + spent["attention"],
            "parts_over_step": (sum(spent.values()) + kernels["idle_ms"]) / kernels["step_ms"],
            "other_percent": 100 * spent["other"] / sum(spent.values()),
            "spent": " ".join(f"{category} {ms:.1f}" for category, ms in spent.items() if ms),
            "leading": lead.get("id"),
        }
        remedy = "levers" if run["settings"]["compiled"] else "fast"  # the phase that ran what it recommends
        if lead.get("id") in _CURED_BY_FAST and (remedied_ms := self.ms.get((remedy, remedied or ""))):
            figures |= {"promised_ms": lead["cost_ms"] / len(run["steps"]), "gained_ms": outcome.step_ms - remedied_ms}
        self.rig.say(f"capture, {label}, {name}", **figures, run=run)

    def findings(self) -> None:
        """Each planted cause, with the format in which Dyno runs the same file."""
        planted: dict[str, tuple[Chain, str]] = {
            "nvfp4": ([stock("nvfp4")], "nvfp4"),
            STOCK_BY_BLOCK: ([stock("int8_rotated"), BY_BLOCK], "int8_rotated"),
            "fp8": ([dyno("fp8", "fast"), HALF], "fp8"),
        }
        planted |= dict.fromkeys(self.peer, ([PEER], "gguf"))
        for name in self.rig.together(list(planted), lambda c: c.sample(planted[c.name][0], steps=1)):
            self.capture("planted", name, *planted[name])
        if outcome := self.rig.attempt("svdquant", levers("svdquant"), steps=50, kernels=True):
            self.rig.say("report of 50 steps", kilobytes=len(json.dumps(outcome.run)) / 1e3)

    def run(self) -> None:
        for phase in PHASES:
            if phase in self.phases and phase != "lora":
                getattr(self, phase)()
        # Last, because a capture can slow down what follows it.
        self.capture("stock", "bf16", [stock()])
        for name in FOUR_BIT if "levers" in self.phases else ():
            self.capture("levers", name, levers(name))
