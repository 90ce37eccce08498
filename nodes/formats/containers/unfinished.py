"""Finds what a download never filled in. Downloaders make the whole file first, full of zeros.

A model has zeros of its own, but they are whole rows, columns or layers. A download stops anywhere.
"""

from __future__ import annotations

import mmap
from bisect import bisect_right

from ..errors import BadFile
from .checkpoint import Span

# A healthy file costs this many pages, whatever its size. A hole smaller than their spacing may be missed.
_PROBES = 128
_PAGE = 4096
_CHUNK = 1 << 20
_BY_CHANCE = 16  # zero bytes that real weights may have beside a zero row


def _is_zero(memory: mmap.mmap, start: int, end: int) -> bool:
    return memory[start:end] == bytes(end - start)


def _looks_zero(memory: mmap.mmap, span: Span) -> bool:
    places = span.start, (span.start + span.end) // 2, max(span.start, span.end - _PAGE)
    return all(_is_zero(memory, at, min(at + _PAGE, span.end)) for at in places)


def _first_zero(memory: mmap.mmap, at: int, span: Span) -> int:
    """Where the zeros that end at `at` begin, within the span."""
    while at > span.start:
        start = max(span.start, at - _CHUNK)
        if not _is_zero(memory, start, at):
            return start + len(memory[start:at].rstrip(b"\0"))
        at = start
    return at


def _last_zero(memory: mmap.mmap, at: int, span: Span) -> int:
    """Where the zeros that begin at `at` end, within the span."""
    while at < span.end:
        end = min(span.end, at + _CHUNK)
        if not _is_zero(memory, at, end):
            return end - len(memory[at:end].lstrip(b"\0"))
        at = end
    return at


def _run_around(memory: mmap.mmap, spans: list[Span], index: int, at: int) -> tuple[int, int]:
    """The zeros around a place in one of the spans. Tensors that they cover are only sampled."""
    start, end = _first_zero(memory, at, spans[index]), _last_zero(memory, at, spans[index])
    first = last = index
    while first > 0 and start == spans[first].start:
        span = spans[first := first - 1]
        start = span.start if _looks_zero(memory, span) else _first_zero(memory, span.end, span)
    while last + 1 < len(spans) and end == spans[last].end:
        span = spans[last := last + 1]
        end = span.end if _looks_zero(memory, span) else _last_zero(memory, span.start, span)
    return start, end


def _tears_a_row(span: Span, start: int, end: int) -> bool:
    """Whether the zeros cover whole rows of the tensor, and then part of another."""
    row = max(1, (span.end - span.start) // span.shape[0]) if span.shape else 1
    start, end = max(start, span.start) - span.start, min(end, span.end) - span.start
    return end - start >= 2 * row and max(-start % row, end % row) > _BY_CHANCE


def _is_damage(spans: list[Span], start: int, end: int) -> bool:
    touched = [span for span in spans if min(end, span.end) > max(start, span.start)]
    covered = [span for span in touched if start <= span.start and span.end <= end]
    cut = [span for span in touched[:1] + touched[-1:] if span.start < start or end < span.end]
    cut = [span for span in cut if min(end, span.end) - max(start, span.start) > _BY_CHANCE]
    layers = len({span.name.rpartition(".")[0] for span in covered if len(span.shape) > 1})
    if any(_tears_a_row(span, start, end) for span in cut):
        return True
    if end == spans[-1].end:
        return layers >= (1 if cut else 8)
    return bool(cut) and layers >= 3


def refuse_unfinished(memory: mmap.mmap, spans: list[Span]) -> None:
    """`spans` are in the file's order."""
    if not spans or spans[-1].end - spans[0].start < _PAGE:
        return
    starts, length, end = [span.start for span in spans], spans[-1].end - _PAGE - spans[0].start, 0
    for at in (starts[0] + length * probe // (_PROBES - 1) for probe in range(_PROBES)):
        if at >= end and _is_zero(memory, at, at + _PAGE):
            index = bisect_right(starts, at) - 1
            start, end = _run_around(memory, spans, index, min(at, spans[index].end))
            if _is_damage(spans, start, end):
                name = next(span.name for span in spans if span.end > start)
                raise BadFile(
                    f"is an unfinished download: it has only zeros from byte {start:,}, in {name[:200]}, to {end:,}",
                    "Let the download finish, or download it again and compare its checksum with the one on its page.",
                )
