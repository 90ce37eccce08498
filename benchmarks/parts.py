"""The benchmark's smaller parts."""

from __future__ import annotations

import itertools
import statistics
from pathlib import Path

from chains import LEVERS, PEER, dyno, stock
from model_files import file_name, write_models
from rig import GIB, Chain, Rig


def gguf(rig: Rig) -> None:
    """A Q4_K_M file against bf16, with --highvram and with default flags, and the Profiler's own cost."""
    chains: dict[str, Chain] = {
        "bf16": [stock()],
        "gguf": [dyno("gguf")],
        "bf16 default": [stock()],
        "gguf default": [dyno("gguf")],
    }
    chains |= {"peer": [PEER]} if rig.peer else {}
    for name in chains:
        rig.start(name, [] if name.endswith("default") else ["--highvram"])
    write_models(rig.models, rig.architecture, ["bf16", "gguf"])
    rig.wait()
    for name in ("gguf", "gguf default"):
        with rig.device_peak() as rise:
            rig.contenders[name].sample(chains[name], steps=3)
        rig.say(f"memory, {name}", peak_above_file_gib=(rise[0] - rig.size_of("gguf")) / GIB)

    timed = rig.race(chains, rounds=3)
    for name, result in timed.items():
        default = name.endswith("default")
        phase = ("exact" if "gguf" in name else "stock") + " with default flags" * default
        figures = result.figures(timed["bf16 default" if default else "bf16"].ms)
        rig.say(f"{phase}, {name.split()[0]}", **figures, over_ours=result.ms / timed["gguf"].ms)

    pairs = [[rig.contenders["gguf"].sample(chains["gguf"], profile=on) for on in (False, True)] for _ in range(5)]
    rig.say(
        "profiler",
        cost_percent=100 * (statistics.median(on.loop_ms / off.loop_ms for off, on in pairs) - 1),
        steps_over_clock=statistics.median(sum(step["ms"] for step in on.run["steps"]) / on.loop_ms for _, on in pairs),
        same_picture=len({outcome.digest for pair in pairs for outcome in pair}) == 1,
    )
    timed = rig.race({"bf16 default": [stock()], "gguf default": [dyno("gguf", "fast")]}, rounds=3)
    if len(timed) == 2:
        rig.say("fast with default flags, gguf", **timed["gguf default"].figures(timed["bf16 default"].ms))


def against(rig: Rig, checkouts: list[Path]) -> None:
    """This checkout beside others, on the Q4_K_M file. Each is timed against stock bf16 with default flags."""
    set_ups: dict[str, tuple[Chain, list[str]]] = {
        "fast with default flags": ([dyno("gguf", "fast")], []),
        "levers with default flags": ([dyno("gguf", "fast"), *LEVERS], []),
        "levers": ([dyno("gguf", "fast"), *LEVERS], ["--highvram"]),
    }
    chains: dict[str, Chain] = {"stock with default flags, bf16": [stock()]}
    rig.start(next(iter(chains)), [])
    for (set_up, (chain, flags)), pack in itertools.product(set_ups.items(), [None, *checkouts]):
        chains[name := f"{set_up}, {pack.name if pack else 'gguf'}"] = chain
        rig.start(name, flags, pack)
    write_models(rig.models, rig.architecture, ["bf16", "gguf"])
    rig.wait()
    timed = rig.race(chains, rounds=3)
    for name, result in timed.items():
        rig.say(name, **result.figures(timed["stock with default flags, bf16"].ms), loop_ms=result.rounds[-1].loop_ms)


def _side_by_side(rig: Rig, rows: dict[str, Chain], formats: list[str]) -> None:
    """With default flags. The first row is the baseline."""
    names = {f"server {number}": row for number, row in enumerate(rows)}
    for name in names:
        rig.start(name, [])
    write_models(rig.models, rig.architecture, formats)
    rig.wait()
    timed = rig.race({name: rows[row] for name, row in names.items()}, rounds=3)
    for name, result in timed.items():
        rig.say(names[name], **result.figures(timed["server 0"].ms))


def video(rig: Rig) -> None:
    quantised: Chain = [stock(), ("DynoQuantize", {"format": "int8"}), *LEVERS]
    _side_by_side(rig, {"levers, bf16": [stock(), *LEVERS], "levers, int8_rotated": quantised}, ["bf16"])


def h3(rig: Rig) -> None:
    rows: dict[str, Chain] = {
        "stock, bf16": [stock()],
        "stock, nvfp4": [stock("nvfp4")],
        "fast, nvfp4": [dyno("nvfp4")],
    }
    _side_by_side(rig, rows, ["bf16", "nvfp4"])


def checkpoint(rig: Rig, file: Path, dense: Path | None) -> None:
    """A user's own file. One server runs each row in turn, so that one model at a time has to fit."""
    format = "gguf" if file.suffix.lower() == ".gguf" else "yours"
    for name, path in ((format, file), ("bf16", dense)):
        if path:
            (rig.models / "diffusion_models").mkdir(exist_ok=True)
            (rig.models / "diffusion_models" / file_name(name)).symlink_to(path.resolve(strict=True))
    rows: dict[str, Chain] = {"stock, bf16": [stock()]} if dense else {}
    if format != "gguf":
        rows[f"stock, {format}"] = [stock(format)]
    elif rig.peer:
        rows["stock, peer"] = [PEER]
    rows |= {f"{compute}, {format}": [dyno(format, compute)] for compute in ("exact", "fast")}
    rows[f"levers, {format}"] = [dyno(format, "fast"), *LEVERS]
    rig.start("server", [])
    rig.wait()
    baseline = None
    for row, chain in rows.items():
        for result in rig.race({"server": chain}, rounds=2).values():
            baseline = baseline or result.ms
            rig.say(row, **result.figures(baseline))
