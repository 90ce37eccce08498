"""Speed and memory on true-size models with random weights, beside stock ComfyUI, in real servers.

    python benchmarks/speed.py PART [--model z_image|klein9b] [--peer ComfyUI-GGUF] [--json FILE]

Every ratio is of two times from the same run. It needs an 80 GB GPU, and up to 55 GB for the models.
"""

from __future__ import annotations

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path

import paths  # noqa: F401
import host  # isort: skip

host.enter(["--cpu"])
import architectures  # noqa: E402
from model_files import file_name, write_models  # noqa: E402
from rig import Chain, Contender, Node, Outcome, Rig, device_bytes, highest  # noqa: E402

FORMATS = ["gguf", "nvfp4", "svdquant", "int8_rotated", "fp8"]
MODELS = {"z_image": architectures.Z_IMAGE, "klein9b": architectures.KLEIN_9B, "tiny": architectures.TINY["flux2"]}
PHASES = ("plain", "lora", "int8", "levers", "cache", "offload", "findings")
GIB = 2**30
LORA: Node = ("LoraLoaderModelOnly", {"lora_name": file_name("lora"), "strength_model": 1.0})
LEVERS: Chain = [("DynoAttention", {}), ("DynoCompile", {})]
PEER: Node = ("UnetLoaderGGUF", {"unet_name": file_name("gguf")})
BY_BLOCK: Node = ("BenchCompileBlocks", {})
HALF: Node = ("BenchOffloadHalf", {})


def stock(format: str = "bf16") -> Node:
    return "UNETLoader", {"unet_name": file_name(format), "weight_dtype": "default"}


def dyno(format: str, compute: str = "auto", product: str = "auto") -> Node:
    return "DynoLoadModel", {"model_name": file_name(format), "compute": compute, "product": product}


def size_of(rig: Rig, format: str) -> int:
    return (rig.models / "diffusion_models" / file_name(format)).stat().st_size


def gguf_part(rig: Rig, _: list[str]) -> None:
    """A Q4_K_M file against bf16, with --highvram and with default flags, and the Profiler's own cost."""
    chains: dict[str, Chain] = {"dyno": [dyno("gguf")], "bf16": [stock()], "dyno_default": [dyno("gguf")], "bf16_default": [stock()]}
    chains |= {"peer": [PEER]} if rig.peer else {}
    for name in chains:
        rig.start(name, [] if name.endswith("default") else ["--highvram"])
    rig.start("dyno_lowvram", ["--lowvram", "--disable-dynamic-vram"])
    write_models(rig.models, rig.architecture, ["bf16", "gguf", "lora"])
    rig.wait()
    for name in ("dyno", "dyno_default"):  # alone, since the device's figure is for all programs
        with highest(device_bytes) as rise:
            rig.contenders[name].sample(chains[name], steps=3)
        rig.say(name, peak_above_file_gib=(rise[0] - size_of(rig, "gguf")) / GIB)

    timed = rig.race(chains, rounds=3)
    for name, (ms, _warm, last) in timed.items():
        baseline = timed["bf16_default" if name.endswith("default") else "bf16"][0]
        rig.say(name, ms=ms, over_bf16=ms / baseline, over_dyno=ms / timed["dyno"][0], mode=last.run["settings"]["memory_mode"])

    ours = rig.contenders["dyno"]
    pairs = [[ours.sample(chains["dyno"], profile=on) for on in (False, True)] for _ in range(5)]
    rig.say(
        "profiler",
        cost_percent=100 * (statistics.median(on.loop_ms / off.loop_ms for off, on in pairs) - 1),
        steps_over_clock=statistics.median(sum(step["ms"] for step in on.run["steps"]) / on.loop_ms for _, on in pairs),
        same_picture=len({outcome.digest for pair in pairs for outcome in pair}) == 1,
    )
    modes = ("dyno", "dyno_default", "dyno_lowvram")
    for label, extra in (("plain", []), ("with a LoRA", [LORA]), ("plain again", [])):
        chain = [dyno("gguf"), *extra]
        outcomes = rig.together(modes, lambda c, chain=chain: c.sample(chain, steps=2))  # type: ignore[misc]
        rig.say(f"memory modes, {label}", digests=[outcome.digest[:8] for outcome in outcomes.values()])


class Formats:
    """Every format, then the levers, then the Profiler's findings. Each phase times bf16 again."""

    def __init__(self, rig: Rig, phases: list[str]) -> None:
        self.rig, self.phases = rig, phases
        self.ms: dict[tuple[str, str], float] = {}
        self.digests: dict[str, str] = {}
        self.others: dict[str, Chain] = {}
        if "findings" in phases:
            self.others = {"stock_nvfp4": [stock("nvfp4")], "stock_int8_by_block": [stock("int8_rotated"), BY_BLOCK]}
            self.others |= {"peer": [PEER]} if rig.peer else {}
        if rig.peer and "levers" in phases:
            self.others["peer_by_block"] = [PEER, BY_BLOCK]
        for name in ("bf16", *FORMATS, *self.others, *(["restarted"] if "levers" in phases else [])):
            rig.start(name)
        write_models(rig.models, rig.architecture, ["bf16", *FORMATS, "lora"])
        rig.wait()

    def race(self, phase: str, chains: dict[str, Chain]) -> dict[str, tuple[float, Outcome, Outcome]]:
        timed = self.rig.race({"bf16": [stock()]} | chains)
        baseline = (timed["bf16"][0] + self.rig.contenders["bf16"].sample([stock()]).step_ms) / 2
        for name, (ms, warm, last) in timed.items():
            self.ms[phase, name] = ms = baseline if name == "bf16" else ms
            figures = {"paths": list(last.run["settings"]["loader"]["paths"])} if "loader" in last.run["settings"] else {}
            if section := warm.run["compile"]:
                figures |= {"compile_s": section["ms"] / 1e3, "breaks": len(section["graph_breaks"]), "fallbacks": section["fallbacks"]}
                figures |= {"first_step_s": warm.run["steps"][0]["ms"] / 1e3, "later_graphs": last.run["compile"]["graphs"]}
            if plain := self.ms.get((phase.removesuffix(" + LoRA"), name)) if "LoRA" in phase and name != "bf16" else None:
                figures["lora_percent"] = 100 * (ms / plain - 1)
            self.rig.say(f"{phase}, {name}", ms=ms, over_bf16=ms / baseline, faster=baseline / ms, **figures)
        return timed

    def load(self, contender: Contender) -> float:
        with highest(contender.resident_bytes) as rise:
            contender.sample([dyno(contender.name, "exact") if contender.name in FORMATS else stock()], steps=1)
        return (rise[0] - size_of(self.rig, contender.name)) / GIB

    def run(self) -> None:
        if "plain" in self.phases:
            self.rig.say("host memory above the file, GiB", **self.rig.together(["bf16", *FORMATS], self.load))
        for compute in ("exact", "fast") if "plain" in self.phases else ():
            timed = self.race(compute, {name: [dyno(name, compute)] for name in FORMATS})
            self.digests = {name: last.digest for name, (*_, last) in timed.items()}
            if "lora" in self.phases:
                self.race(f"{compute} + LoRA", {name: [dyno(name, compute), LORA] for name in FORMATS})
        if "levers" in self.phases:
            self.levers()
        if "offload" in self.phases:
            timed = self.race("half offloaded", {name: [dyno(name, "fast"), HALF] for name in FORMATS})
            self.rig.say("half offloaded, same output", **{n: timed[n][2].digest == self.digests.get(n) for n in FORMATS if n in timed})
        if "int8" in self.phases:
            self.race("int8 product", {name: [dyno(name, "fast", "int8")] for name in ("gguf", "int8_rotated")})
        if "findings" in self.phases:
            self.findings()

    def levers(self) -> None:
        chains: dict[str, Chain] = {name: [dyno(name, "fast"), *LEVERS] for name in FORMATS}
        self.race("levers", chains | {name: chain for name, chain in self.others.items() if name.endswith("by_block")})
        if ("levers", "peer_by_block") in self.ms and ("levers", "gguf") in self.ms:
            self.rig.say("levers, gguf", faster_than_peer=self.ms["levers", "peer_by_block"] / self.ms["levers", "gguf"])
        for outcome in self.rig.in_turn(["restarted"], lambda c: c.sample(chains["gguf"], steps=2)).values():
            self.rig.say("after a restart", compile_s=outcome.run["compile"]["ms"] / 1e3, first_step_s=outcome.run["steps"][0]["ms"] / 1e3)
        self.rig.contenders["restarted"].server.stop()
        for method in ("first_block", "forecast") if "cache" in self.phases else ():
            cache: Node = ("DynoCache", {"method": method, "threshold": 10.0, "max_skips": 1})
            cached: dict[str, Chain] = {"bf16": [stock(), cache], "gguf": [*chains["gguf"], cache]}
            for name, outcome in self.rig.in_turn(list(cached), lambda c, cached=cached: c.sample(cached[c.name], 12)).items():  # type: ignore[misc]
                ms = outcome.run["statistics"]["cached_median_ms"]
                self.rig.say(f"{method}, {name}", cached_ms=ms, percent_of_computed=100 * ms / outcome.step_ms)
        self.capture("gguf", chains["gguf"], "levers")

    def capture(self, name: str, chain: Chain, label: str, remedied_ms: float | None = None) -> None:
        for outcome in self.rig.in_turn([name], lambda c: c.sample(chain, steps=5, kernels=True)).values():
            run, kernels = outcome.run, outcome.run["kernels"]
            if not kernels["rows"]:
                return self.rig.say(f"capture, {label}, {name}", failed=kernels["reason"])
            total = sum(kernels["categories"].values())
            figures = {"parts_over_step": (total + kernels["idle_ms"]) / kernels["step_ms"], "other_percent": 100 * kernels["categories"]["other"] / total}
            lead = next(iter(run["findings"]), {})
            if remedied_ms and lead.get("cost_ms"):
                figures |= {"promised_ms": lead["cost_ms"] / len(run["steps"]), "gained_ms": outcome.step_ms - remedied_ms}
            spent = " ".join(f"{category[:6]} {ms:.1f}" for category, ms in kernels["categories"].items() if ms)
            self.rig.say(f"capture, {label}, {name}", ms=outcome.step_ms, spent=spent, leading=lead.get("id"), **figures, run=run)

    def findings(self) -> None:
        """Each planted cause, with the time of the set-up that its finding should recommend."""
        remedies = {"stock_nvfp4": ("fast", "nvfp4"), "peer": ("fast", "gguf"), "stock_int8_by_block": ("levers", "int8_rotated")}
        planted = {name: chain for name, chain in self.others.items() if name in remedies} | {"fp8": [dyno("fp8", "fast"), HALF]}
        for name in self.rig.together(list(planted), lambda c: c.sample(planted[c.name], steps=2)):
            self.capture(name, planted[name], "planted", self.ms.get(remedies.get(name, ("fast", name))))
        self.capture("bf16", [stock()], "stock")
        long_run = self.rig.contenders["bf16"].sample([stock()], steps=50, kernels=True).run
        self.rig.say("report of 50 steps", kilobytes=len(json.dumps(long_run)) / 1e3)


def video_part(rig: Rig, _: list[str]) -> None:
    """HunyuanVideo-1.5, quantised at load, against bf16 with the same levers."""
    chains: dict[str, Chain] = {"bf16": [stock(), *LEVERS], "int8": [stock(), ("DynoQuantize", {"format": "int8"}), *LEVERS]}
    for name in chains:
        rig.start(name, [])
    write_models(rig.models, rig.architecture, ["bf16"])
    rig.wait()
    timed = rig.race(chains, rounds=2)
    for name, (ms, warm, last) in timed.items():
        sections = warm.run["compile"], last.run["compile"]
        rig.say(name, ms=ms, faster=timed["bf16"][0] / ms, breaks=len(sections[0]["graph_breaks"]), later_graphs=sections[1]["graphs"], fallbacks=sections[0]["fallbacks"])


def h3_part(rig: Rig, _: list[str]) -> None:
    """MiniMax H3 at true width with 4 of its 50 blocks, in NVFP4, with default flags."""
    chains: dict[str, Chain] = {"stock": [stock("nvfp4")], "dyno": [dyno("nvfp4")]}
    for name in chains:
        rig.start(name, [])
    write_models(rig.models, rig.architecture, ["nvfp4"])
    rig.wait()
    for name, (ms, *_outcomes) in rig.race(chains).items():
        rig.say(name, ms=ms)


def main() -> None:
    parts = {"gguf": gguf_part, "formats": lambda rig, phases: Formats(rig, phases).run(), "video": video_part, "h3": h3_part}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", choices=MODELS, default="z_image", help="tiny only tries the benchmark itself")
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES), help="of the formats part")
    parser.add_argument("--peer", type=Path, help="the folder of an installed ComfyUI-GGUF")
    parser.add_argument("--scratch", type=Path, help="where to write the models, best a RAM disk")
    parser.add_argument("--json", type=Path, help="write every figure here")
    arguments = parser.parse_args()

    h3 = replace(architectures.MINIMAX_H3, settings=architectures.MINIMAX_H3.settings | {"num_layers": 4})
    special = {"video": architectures.HUNYUAN_VIDEO_15, "h3": h3}
    if arguments.model == "tiny":
        special = {"video": architectures.TINY["hunyuan_video"], "h3": architectures.TINY["minimax_h3"]}
    rig = Rig(special.get(arguments.part, MODELS[arguments.model]), arguments.peer, arguments.scratch)
    try:
        parts[arguments.part](rig, arguments.phases)
    finally:
        rig.close()
        if arguments.json:
            arguments.json.write_text(json.dumps(rig.results))


if __name__ == "__main__":
    main()
