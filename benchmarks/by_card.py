"""A step of each popular model on each size of card: what people run now, and the same with Dyno Speed Up."""

from __future__ import annotations

import itertools
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import architectures
from architectures import Architecture
from cards import Card
from chains import PEER, dyno, stock
from model_files import write_models
from record import CARDS_GIB, OTHER_PACK
from rig import Chain, Contender, Rig


class Steps(NamedTuple):
    """Of each prompt on a card. The last is timed, without its first step. Dyno plans its memory in the first two."""

    plain: tuple[int, ...]
    sped_up: tuple[int, ...]


class Model(NamedTuple):
    network: Architecture
    formats: tuple[str, ...]  # the first is for the stock loader
    edit: str | None = None  # its title when it is also given a picture, of the result's size
    steps: Steps = Steps((1, 4), (3, 3, 6))


MODELS = {
    "Z-Image": Model(architectures.Z_IMAGE, ("fp8", "gguf")),
    "FLUX.1": Model(architectures.FLUX_1, ("fp8", "gguf")),
    "LTX-Video 2B": Model(architectures.LTX_2B, ("bf16",)),
    "Qwen-Image": Model(architectures.QWEN_IMAGE, ("fp8", "gguf"), "Qwen-Image-Edit"),
}
TINY = {
    "FLUX.1": Model(architectures.TINY["flux"], ("fp8", "gguf"), "FLUX.1 Kontext"),
    "LTX-Video 2B": Model(architectures.LTX_2B.changed(((1, 128, 2, 4, 4),), (1, 8, 4096), num_layers=2), ("bf16",)),
}


def wan(tiny: bool) -> dict[str, Model]:
    """Its steps take seconds, so it has a part of its own, and few of them."""
    network = architectures.TINY["wan"] if tiny else architectures.WAN_14B
    return {"Wan 2.2 14B, one expert": Model(network, ("fp8", "gguf"), steps=Steps((2,), (2, 2)))}


def _chains(model: Model, has_peer: bool) -> dict[str, Chain]:
    loader = stock(model.formats[0])
    chains: dict[str, Chain] = {"stock": [loader], "same": [loader, ("DynoSpeedUp", {"quality": "same"})]}
    if "gguf" in model.formats:
        chains["gguf, close"] = [dyno("gguf"), ("DynoSpeedUp", {"quality": "close"})]
        chains |= {OTHER_PACK: [PEER]} if has_peer else {}
    return chains


def _row(contender: Contender, chain: Chain, steps: Steps, with_picture: bool) -> dict[str, Any]:
    counts = steps.sped_up if len(chain) > 1 else steps.plain
    *_, outcome = (contender.sample(chain, count, with_picture=with_picture) for count in counts)
    return {"ms": outcome.step_ms, "main_memory_gib": contender.own_bytes() / 2**30} | contender.what_ran()


def measure(
    models: dict[str, Model], scratch: Path | None, peer: Path | None, code: Path, tiny: bool
) -> dict[str, dict[str, Any]]:
    """Each set-up has a server, which goes through the cards from the smallest up, alone on the GPU."""
    rows, card = dict[str, dict[str, Any]](), Card()
    with ExitStack() as stack:
        rigs = {
            name: stack.enter_context(closing(Rig(m.network, peer, scratch, (), code))) for name, m in models.items()
        }
        for name, rig in rigs.items():
            for set_up in _chains(models[name], bool(peer)):
                rig.start(set_up, [])
        for name, model in models.items():
            rig = rigs[name]
            write_models(rig.models, model.network, list(model.formats))
            for each in rigs.values():
                each.wait()
            for set_up, chain in _chains(model, bool(peer)).items():
                for was, gib in itertools.pairwise([0, *CARDS_GIB[: 1 if tiny else None]]):
                    card.be(gib, was)
                    for title in filter(None, (name, model.edit)):
                        row = _row(rig.contenders[set_up], chain, model.steps, title == model.edit)
                        rows.setdefault(f"{title} on {gib} GiB", {})[set_up] = row
                        rig.say(f"{title} on {gib} GiB, {set_up}", **row)
                rig.stop(set_up)
            rig.close()
        card.be(0, 0)
    return rows
