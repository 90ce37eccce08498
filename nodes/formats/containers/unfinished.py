"""Finds what a download never filled in. Downloaders make the whole file first, full of zeros.

A model has zeros of its own, but they are whole rows, columns or layers. A download stops anywhere.
"""

from __future__ import annotations

import mmap
from bisect import bisect_right
from collections.abc import Iterator

from ..errors import BadFile
from .checkpoint import Span

# Every tensor is looked at: at both ends, and between them at least once in this share of the file. Each place costs
# a page from the disk, and `benchmarks/opening.py` shows what they add to loading.
_FINENESS = 300
_PROBE = 256  # bytes
_PAGE = 4096  # the shortest run of zeros that counts
_CHUNK = 1 << 16
_BY_CHANCE = 16  # zero bytes that real weights may have beside a zero layer
_SURROUNDINGS = 1 << 14  # bytes on each side of a run, which show what zeros the tensor has of its own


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


def _tears_a_row(memory: mmap.mmap, span: Span, start: int, end: int) -> bool:
    """Whether the zeros cover whole rows of the tensor and part of another, and the tensor has nothing like that part
    elsewhere. One with zero columns has, and so has a sparse one."""
    shape = span.shape[1:] if len(span.shape) == 3 and span.shape[0] == 1 else span.shape  # a table of positions
    row = max(1, (span.end - span.start) // shape[0]) if shape else 1
    start, end = max(start, span.start), min(end, span.end)
    if end - start < 2 * row:
        return False
    parts = (span.start - start) % row, (end - span.start) % row
    torn = max((part for part in parts if span.slack < part < row - span.slack), default=0)
    reach = max(2 * row, _SURROUNDINGS)
    around = memory[max(span.start, start - reach) : start] + memory[end : min(span.end, end + reach)]
    return torn >= 4 and bytes(torn // 2) not in around


def _is_damage(memory: mmap.mmap, spans: list[Span], start: int, end: int) -> bool:
    touched = [span for span in spans if min(end, span.end) > max(start, span.start)]
    covered = [span for span in touched if start <= span.start and span.end <= end]
    cut = [span for span in touched[:1] + touched[-1:] if span.start < start or end < span.end]
    cut = [span for span in cut if min(end, span.end) - max(start, span.start) > _BY_CHANCE]
    layers = len({span.name.rpartition(".")[0] for span in covered if len(span.shape) > 1})
    if any(_tears_a_row(memory, span, start, end) for span in cut) or (covered and len(cut) == 2):
        return True
    if end == spans[-1].end:
        return layers >= (1 if cut else 8)
    return bool(cut) and layers >= 3


def _places(spans: list[Span]) -> Iterator[int]:
    widest = max(_PROBE, (spans[-1].end - spans[0].start) // _FINENESS)
    for span in spans:
        length = max(0, span.end - span.start - _PROBE)
        steps = length // widest + 1
        yield from (span.start + length * step // steps for step in range(steps + 1))


def _zero_places(memory: mmap.mmap, places: list[int]) -> list[int]:
    """Left to itself, the system would fetch the pages one after another, and up to megabytes around each."""
    for page in dict.fromkeys(at // mmap.PAGESIZE for at in places) if hasattr(mmap, "MADV_WILLNEED") else ():
        memory.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, mmap.PAGESIZE)
    zeros = bytes(_PROBE)
    return [at for at in places if memory[at : at + _PROBE] == zeros]


def refuse_unfinished(memory: mmap.mmap, spans: list[Span]) -> None:
    """`spans` are in the file's order."""
    if not spans:
        return
    starts, end = [span.start for span in spans], 0
    for at in _zero_places(memory, list(_places(spans))):
        if at < end:
            continue
        index = bisect_right(starts, at) - 1
        start, end = _run_around(memory, spans, index, min(at, spans[index].end))
        if end - start >= _PAGE and _is_damage(memory, spans, start, end):
            name = next(span.name for span in spans if span.end > start)
            raise BadFile(
                f"is an unfinished download: it has only zeros from byte {start:,}, in {name[:200]}, to {end:,}",
                "Let the download finish, or download it again and compare its checksum with the one on its page.",
            )
