"""Dyno Speed Up after a stock loader, against that loader alone and against the quickest wiring by hand."""

from __future__ import annotations

from cards import Card
from chains import LEVERS, dyno, stock
from model_files import write_models
from rig import Chain, Rig


def _chains(format: str) -> dict[str, Chain]:
    lossy: Chain = [("DynoAttention", {"backend": "8bit", "max_error": 0.02}), LEVERS[1]]
    eight_bit: Chain = [dyno(format, "fast")] if format == "fp8" else [stock(), ("DynoQuantize", {"format": "auto"})]
    return {
        "stock": [stock(format)],
        "same": [stock(format), ("DynoSpeedUp", {"quality": "same"})],
        "same by hand, attention": [stock(format), LEVERS[0]],
        "same by hand, both levers": [stock(format), *LEVERS],
        "close": [stock(format), ("DynoSpeedUp", {"quality": "close"})],
        "close by hand, exact attention": [*eight_bit, *LEVERS],
        "close by hand, 8bit attention": [*eight_bit, *lossy],
    }


def speed_up(rig: Rig, model: str, gib: int) -> None:
    """One server runs the wirings in turn, twice over. `gib` is the size of the card, or 0 for all of it."""
    chains = _chains(format := "fp8" if model == "qwen_image" else "bf16")  # as their templates ship
    rig.start("server", [])
    write_models(rig.models, rig.architecture, [format])
    rig.wait()
    (card := Card()).be(gib, 0)
    contender, ms = rig.contenders["server"], dict.fromkeys(chains, float("inf"))
    for name, chain in [*chains.items()] * 2:
        contender.sample(chain, steps=2)
        ms[name] = min(ms[name], contender.sample(chain, steps=3 if model == "wan" else 6).step_ms)
        rig.say(name, ms=ms[name])
    card.held.clear()
    for quality in ("same", "close"):
        by_hand = min(ms[name] for name in ms if name.startswith(("same by", f"{quality} by")))
        ratios = {"times as fast": ms["stock"] / ms[quality], "over the best by hand": ms[quality] / by_hand}
        rig.say("ratios", **{f"{quality}, {what}": ratio for what, ratio in ratios.items()})
