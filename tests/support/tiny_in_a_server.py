"""Imported inside a server, so that its loaders open tiny networks and its levers treat them as large ones."""

import math

import comfy.model_detection
from architectures import TINY

# Wide enough to be quantised, and three blocks deep, since a list's first and last are special. Wan's sequence is long
# enough for 8-bit and sparse attention.
NETWORKS = {
    "sdxl": TINY["sdxl"].changed(
        ((1, 4, 16, 16),), (1, 77, 256), model_channels=128, context_dim=256, transformer_depth=[0, 1],
        transformer_depth_middle=3, transformer_depth_output=[0, 0, 1, 1],
    ),
    "wan": TINY["wan"].changed(((1, 16, 8, 64, 64),), TINY["wan"].context),
    "qwen_image": TINY["qwen_image"],
    "z_image": TINY["z_image"],
    "flux": TINY["flux"],
}  # fmt: skip
_TOLD_BY = {"sdxl": "label_emb.0.0.bias", "qwen_image": "txt_norm.weight", "z_image": "cap_pad_token"}


class TinyInputs:
    INPUT_TYPES = classmethod(lambda _: {"required": {"family": (list(NETWORKS),)}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "CONDITIONING", "LATENT"), "run"

    def run(self, family):
        network = NETWORKS[family]
        return network.conditioning(1), network.conditioning(2), {"samples": network.latent()}


def recognise_them():
    """The host knows three of them at true width only."""
    detection = comfy.model_detection
    detect, configure = detection.detect_unet_config, detection.model_config_from_unet_config

    def detected(tensors, prefix, **more):
        family = next((family for family, name in _TOLD_BY.items() if prefix + name in tensors), None)
        return {"tiny": family} if family else detect(tensors, prefix, **more)

    def configured(settings, *more):
        return NETWORKS[settings["tiny"]].config() if "tiny" in settings else configure(settings, *more)

    detection.detect_unet_config, detection.model_config_from_unet_config = detected, configured


def waive_speed(module):
    """Every path that is right is taken, though a tiny network or another card's code would lose the race.
    `module` gives one of the pack's by name."""
    module("kernels.selfcheck").Verdict.slower = False
    module("engine.dispatch")._WORTH_MENTIONING = math.inf
    module("levers.attention.budget").WORTH_TAKING = math.inf
    module("levers.compile.compiled_kind").CompiledKind.is_slower_at = lambda *_: False
    module("engine.streaming.feed_forward").MOST_CHUNKS = 2  # on a card with no room, 64 would take long to compile
