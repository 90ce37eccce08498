"""Dyno Fast VAE against the stock decoder. Every server has default flags and empty caches, and runs alone."""

from __future__ import annotations

import json
import re
import statistics
from typing import Any

from model_files import file_name, write_vae
from rig import GIB, Contender, Rig, caches_in

CONTENDERS = ("stock", "dyno")
LATENTS = {"flux": (1, 16, 128, 128), "wan": (1, 16, 21, 60, 104)}  # 1024 x 1024, and 480p x 81
TINY_LATENTS = {"flux": (1, 16, 8, 8), "wan": (1, 16, 2, 4, 4)}


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def _vae(name: str, file: str) -> dict[str, Any]:
    loader = _node("VAELoader", vae_name=file)
    return {"vae": loader} if name == "stock" else {"plain": loader, "vae": _node("DynoFastVAE", vae=["plain", 0])}


def _vae_refusal(contender: Contender) -> str:
    found = re.search("Dyno Fast VAE stepped aside.*?: (.*)", contender.server.log.read_text(errors="replace"))
    return found[1] if found else "no"


def _decodes(rig: Rig, name: str, vae: str, shape: tuple[int, ...]) -> dict[str, Any]:
    rig.start(server := f"{name} {vae}", [])
    rig.wait()
    prompt = _vae(name, file_name({"flux": "bf16"}.get(vae, vae)))
    history, _ = rig.contenders[server].run(
        prompt | {"out": _node("BenchDecode", vae=["vae", 0], shape=json.dumps(shape))}
    )
    refusal = _vae_refusal(rig.contenders[server])
    rig.stop(server)
    (result,) = history["outputs"]["out"]["bench"]
    rig.machine, (first, *later) = result["machine"], result["ms"]
    figures = {"ms": statistics.median(later), "first_ms": first, "peak_gib": result["peak_bytes"] / GIB}
    return figures | {"stepped_aside": refusal}


def vae(rig: Rig, tiny: bool) -> None:
    for kind, shape in (TINY_LATENTS if tiny else LATENTS).items():
        write_vae(rig.models, kind)
        for name in CONTENDERS:
            rig.environment |= caches_in(rig.folder / f"cache of {name} {kind}")
            rig.say(f"{kind}, {name}", **_decodes(rig, name, kind, shape))
        theirs, ours = (rig.results[f"{kind}, {name}"] for name in CONTENDERS)
        ratios = {
            f"{kind} VAE, times as fast": theirs["ms"] / ours["ms"],
            f"{kind} VAE, seconds more in the first call": (ours["first_ms"] - theirs["first_ms"]) / 1e3,
            f"{kind} VAE, GiB more at the peak": ours["peak_gib"] - theirs["peak_gib"],
            f"{kind} VAE, stepped aside": ours["stepped_aside"],
        }
        rig.say("ratios", **ratios)
