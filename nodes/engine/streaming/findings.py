"""What to tell the user about a run whose weights did not all fit."""

from __future__ import annotations

from typing import Any

from ....profiling.finding import Finding

GIB = 2**30


def streaming_findings(
    facts: dict[str, Any], would_fit: int | None, unpinned: str | None, retries: int, kept_unpacked: bool
) -> list[Finding]:
    """`would_fit` is the size of the largest model that would have been resident."""
    found = []
    if facts["streamed_blocks"]:
        waited = "" if facts["wait_ms"] is None else f" The GPU waited {facts['wait_ms']:.0f} ms for them in this run."
        evidence = (
            f"{facts['streamed_blocks']} of {facts['blocks']} blocks, {facts['streamed_bytes'] / GIB:.1f} GiB, cross "
            f"the link in every computed step, while other blocks compute.{waited}"
        )
        if would_fit is None:
            remedy = "Use a smaller file. With dynamic VRAM, ComfyUI's default on NVIDIA cards, Dyno says how small."
        elif would_fit < GIB / 2:
            remedy = "The activations leave no room for weights. Only a smaller picture or fewer frames would."
        else:
            remedy = f"A file of {would_fit * 10 // GIB / 10:.1f} GiB or less would fit whole, at this size of picture."
        found.append(Finding("blocks_streamed", "Part of the model is streamed", evidence, remedy, facts["wait_ms"]))
        if kept_unpacked:
            evidence = "It holds a byte for each weight, so more blocks cross the link. It ran because it was chosen."
            title = "keep_unpacked costs time on this card"
            found.append(Finding("unpacked_is_streamed", title, evidence, "Turn keep_unpacked off."))
    if unpinned and facts["streamed_blocks"]:
        evidence = f"Some blocks are not pinned, because {unpinned}. The GPU cannot compute while those are copied."
        remedy = "Close other programs, use a smaller file, and start ComfyUI without --disable-pinned-memory."
        found.append(Finding("streaming_unpinned", "Weights are streamed from pageable memory", evidence, remedy))
    if retries:
        evidence = f"Memory ran out {retries} times. Each time the model call was made again, with a smaller plan."
        remedy = "Close other programs that use the GPU, or raise --reserve-vram."
        found.append(Finding("memory_replanned", "The GPU ran out of memory, and the run went on", evidence, remedy))
    if (chunks := facts["feed_forward_chunks"]) > 1:
        evidence = f"Its activations did not fit, so the tokens went through it in {chunks} parts."
        remedy = "None is needed: it changes only rounding."
        found.append(Finding("feed_forward_chunked", "The feed-forward was split", evidence, remedy))
    return found
