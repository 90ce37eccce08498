"""What an artist waits for: the first prompt, twenty more with texts of new lengths, and the VAEs on their own.
Every server has default flags, and runs alone."""

from __future__ import annotations

import itertools
import json
import math
import re
import statistics
from typing import Any

from cards import Card, text_to_picture
from chains import LEVERS, dyno, stock
from model_files import file_name, write_encoder_and_vae, write_models, write_vae
from rig import GIB, Chain, Contender, Rig

CHAINS: dict[str, Chain] = {"stock": [stock()], "dyno": [dyno("gguf", "fast"), *LEVERS]}
LATENTS = {"flux": (1, 16, 128, 128), "wan": (1, 16, 21, 60, 104)}  # 1024 x 1024, and 480p x 81
TINY_LATENTS = {"flux": (1, 16, 8, 8), "wan": (1, 16, 2, 4, 4)}
LATER_PROMPTS = 20
_WORDS = ["a", "lighthouse", "on", "a", "rocky", "coast", "at", "dusk"]


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def _vae(name: str, file: str) -> dict[str, Any]:
    loader = _node("VAELoader", vae_name=file)
    return {"vae": loader} if name == "stock" else {"plain": loader, "vae": _node("DynoFastVAE", vae=["plain", 0])}


def new_text(number: int) -> str:
    """Z-Image pads its text to 32 tokens, so every fourth or fifth has a new shape."""
    return " ".join(itertools.islice(itertools.cycle(_WORDS), 10 + 7 * number))


def _prompt(rig: Rig, name: str, number: int, tiny: bool) -> dict[str, Any]:
    prompt = text_to_picture(CHAINS[name], name) | _vae(name, file_name("bf16"))
    prompt["save"] = _node("BenchDiscard", images=["decode", 0])
    prompt["text"]["inputs"]["text"] = text = new_text(number)
    prompt["sampler"]["inputs"]["seed"] = number
    if name == "dyno":
        prompt["clip"]["inputs"]["compute"] = "fast"
    if tiny:  # the host builds an encoder at true size only
        shapes = [(1, len(text.split()), rig.architecture.context[2]), *rig.architecture.latents]
        prompt["text"], prompt["sampler"]["inputs"]["latent_image"] = (
            _node("BenchInputs", shapes=json.dumps(shapes)),
            ["text", 1],
        )
        del prompt["clip"], prompt["latent"]
    return prompt


def timed_prompt(contender: Contender, prompt: dict[str, Any]) -> dict[str, float]:
    """Milliseconds, of the whole and by node."""
    history, reports = contender.run(prompt)
    stamps = {kind: facts["timestamp"] for kind, facts in history["status"]["messages"]}
    (run,) = reports[0]["runs"]
    whole = {"all": stamps["execution_success"] - stamps["execution_start"]}
    compiling = {key: (run["compile"] or {}).get(key) or 0 for key in ("graphs", "replayed_blocks")}
    step = {"step": run["statistics"]["computed_median_ms"]}
    return {node["id"]: node["ms"] for node in run["nodes"]} | whole | compiling | step


def _vae_refusal(contender: Contender) -> str:
    found = re.search("Dyno Fast VAE stepped aside.*?: (.*)", contender.server.log.read_text(errors="replace"))
    return found[1] if found else "no"


def _prompts(rig: Rig, name: str, gib: int, tiny: bool) -> dict[str, Any]:
    rig.start(name, [])
    contender, card = rig.contenders[name], Card()

    def session(numbers: range) -> list[dict[str, float]]:
        rig.wait()
        card.be(gib, 0)
        runs = [timed_prompt(contender, _prompt(rig, name, number, tiny)) for number in numbers]
        card.be(0, 0)
        return runs

    first, *later = session(range(1 + LATER_PROMPTS))
    refusal = _vae_refusal(contender)
    contender.restart()
    (restarted,) = session(range(1))
    rig.stop(name)
    figures = {
        f"{key}_ms": float(statistics.median(run[key] for run in later)) for key in ("all", "text", "sampler", "decode")
    }
    return figures | {
        "slowest_over_median": max(run["all"] for run in later) / figures["all_ms"],
        "later_graphs": sum(run["graphs"] for run in later),
        "first_ms": first["all"],
        "restarted_ms": restarted["all"],
        "load_encoder_ms": restarted.get("clip"),
        "vae_stepped_aside": refusal,
        "prompts_ms": [run["all"] for run in later],
    }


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


def _empty_caches(rig: Rig, name: str) -> None:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        rig.environment[variable] = str(rig.folder / "caches" / name / variable)


def write_files(rig: Rig, tiny: bool) -> None:
    write_models(rig.models, rig.architecture, ["gguf", "bf16"])
    write_vae(rig.models, "flux") if tiny else write_encoder_and_vae(rig.models)


def prompt(rig: Rig, gib: int, tiny: bool) -> None:
    """`gib` is the size of the card, or 0 for all of it."""
    write_files(rig, tiny)
    for name in CHAINS:
        _empty_caches(rig, name)
        rig.say(name, **_prompts(rig, name, gib, tiny))
    theirs, ours = rig.results["stock"], rig.results["dyno"]
    saved = theirs["all_ms"] - ours["all_ms"]
    ratios = {
        "Text to picture, times as fast": theirs["all_ms"] / ours["all_ms"],
        "Text encoding, times as fast": theirs["text_ms"] / ours["text_ms"],
        f"The slowest of {LATER_PROMPTS} later prompts, over their median": ours["slowest_over_median"],
        "Graphs compiled in those": ours["later_graphs"],
    }
    for key, when in (("restarted_ms", "after a restart"), ("first_ms", "with empty caches")):
        ratios[f"First prompt over stock's, {when}"] = ours[key] / theirs[key]
        repaid = math.ceil(max(0, ours[key] - theirs[key]) / saved) if saved > 0 else "never"
        ratios[f"Pictures that repay the start, {when}"] = repaid
    rig.say("ratios", **ratios)


def vae(rig: Rig, tiny: bool) -> None:
    for kind, shape in (TINY_LATENTS if tiny else LATENTS).items():
        write_vae(rig.models, kind)
        for name in CHAINS:
            _empty_caches(rig, f"{name} {kind}")
            rig.say(f"{kind}, {name}", **_decodes(rig, name, kind, shape))
        theirs, ours = (rig.results[f"{kind}, {name}"] for name in CHAINS)
        ratios = {
            f"{kind} VAE, times as fast": theirs["ms"] / ours["ms"],
            f"{kind} VAE, seconds more in the first call": (ours["first_ms"] - theirs["first_ms"]) / 1e3,
            f"{kind} VAE, GiB more at the peak": ours["peak_gib"] - theirs["peak_gib"],
            f"{kind} VAE, stepped aside": ours["stepped_aside"],
        }
        rig.say("ratios", **ratios)
