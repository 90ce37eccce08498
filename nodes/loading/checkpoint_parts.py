"""Refuses a checkpoint whose VAE or text encoder lacks a layer. One that leaves out a whole encoder still serves for
all else, so that is only said."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from ...profiling.finding import Finding
from ..formats.errors import BadFile
from .completeness import lacks, parameter_shapes
from .encoder_parts import check_encoder, encoders_of

# What only encoding needs. Hunyuan3D 2 is published without it.
_ENCODING = re.compile(r"[^.]*encoder|quant_conv\.|conv1\.")
# The host has values of its own for these parameters, and for all buffers but these.
_HAS_DEFAULT = re.compile(r"(vae_scale|vae_shift|\.mean|\.std|timestep_scale_multiplier)$")
_STATISTICS = re.compile(r"running_(mean|var)$|-of-means$")
# The host looks for the second of a pair to decide whether the VAE has either.
_PAIRS = {"quant_conv.weight": "post_quant_conv.weight", "post_quant_conv.bias": "post_quant_conv.weight"}


def _left_out(part: str, remedy: str) -> Finding:
    evidence = "ComfyUI builds it all the same, without weights, so what comes out of it is meaningless."
    return Finding("missing_tensors", f"The file has no {part}", evidence, remedy)


def check_vae(vae: Any, stored: Collection[str], results: dict[nn.Module, Any]) -> list[Finding]:
    """`stored` names the file's tensors under the VAE's prefix."""
    if (network := vae.first_stage_model) is None and any("decoder" in name for name in stored):
        raise BadFile(
            "has a VAE that is incomplete, or that this ComfyUI does not know",
            "Download it again, or open only its diffusion model, with Dyno Load Model.",
        )
    if network not in results:
        return []
    missing, unexpected = results[network]
    weights = {name for name in parameter_shapes(network) if not _HAS_DEFAULT.search(name)}
    needed = {name for name in missing if name in weights or _STATISTICS.search(name)}
    if "decoder.mid.block_1.mix_factor" not in weights:  # Stable Video Diffusion's has neither, whatever its file has
        needed |= {_PAIRS[name] for name in unexpected if name in _PAIRS}
    encoding = set(filter(_ENCODING.match, weights))
    only_decodes = bool(encoding) and {name for name in encoding if "encoder" in name} <= needed
    if needed := needed - encoding if only_decodes else needed:
        raise lacks([f"the VAE's {name}" for name in needed])
    return [_left_out("encoder in its VAE", "To encode, open a whole one with Load VAE.")] if only_decodes else []


def check_text_encoders(clip: Any, results: dict[nn.Module, Any]) -> list[Finding]:
    findings = []
    for name, encoder in encoders_of(clip).items():
        network, missing = encoder.transformer, set(results[encoder].missing_keys)
        # The host's quantised layers do not report a missing weight, and are left with none.
        present = [own for own, _ in network.named_parameters() if f"{name}.transformer.{own}" not in missing]
        if present:
            check_encoder(clip, name, set(present), f"{name}'s ")
        else:
            findings.append(_left_out(f"{name} text encoder", "Load the text encoders from files of their own."))
    return findings
