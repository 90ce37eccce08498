"""Writes a PNG several times as fast as Pillow, whose time goes into trying every filter on every row and into
searching for repeats that a photograph does not have.

One filter serves the whole picture, and zlib only counts runs. A few rows show whether that leaves the file about as
small as Pillow's. Where it does not, as for a drawing, Pillow writes it."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

STOCK_LEVEL = 4
MOST_GROWTH = 1.05  # on the sample. The promise is a tenth
DRAWING = 0.2  # of the raw size. What packs smaller has repeats, which a few rows do not show
STRIP_ROWS, SAMPLED_BANDS, BAND_ROWS = 64, 12, 3
_COLOUR_TYPES = {3: 2, 4: 6}  # by channels
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"

Filter = Callable[[np.ndarray, np.ndarray], np.ndarray]  # a prediction of rows, from them and the row above each


def _left(rows: np.ndarray) -> np.ndarray:
    moved = np.zeros_like(rows)
    moved[:, 1:] = rows[:, :-1]
    return moved


def _average(rows: np.ndarray, above: np.ndarray) -> np.ndarray:
    left = _left(rows)
    return (left & above) + ((left ^ above) >> 1)  # without leaving eight bits


def _paeth(rows: np.ndarray, above: np.ndarray) -> np.ndarray:
    left, corner = _left(rows), _left(above)
    down, across = above.astype(np.int16) - corner, left.astype(np.int16) - corner
    from_left, from_above, from_corner = np.abs(down), np.abs(across), np.abs(down + across)
    other = corner + (above - corner) * (from_above <= from_corner)
    return other + (left - other) * (from_left <= np.minimum(from_above, from_corner))


# By PNG's number for each, the quickest first.
_FILTERS: dict[int, Filter] = {2: lambda _, above: above, 1: lambda rows, _: _left(rows), 3: _average, 4: _paeth}


def _filtered(rows: np.ndarray, above: np.ndarray, kind: int) -> np.ndarray:
    lines = np.empty((len(rows), 1 + rows[0].size), np.uint8)
    lines[:, 0], lines[:, 1:] = kind, (rows - _FILTERS[kind](rows, above)).reshape(len(rows), -1)
    return lines


def _deflated(lines: np.ndarray) -> bytes:
    """It ends on a whole byte, so that strips can be joined."""
    packer = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    return packer.compress(lines.data) + packer.flush(zlib.Z_SYNC_FLUSH)


def _by_pillow(pixels: np.ndarray, text: PngInfo | None) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", pnginfo=text, compress_level=STOCK_LEVEL)
    return file.getvalue()


def _filter_for(pixels: np.ndarray) -> int | None:
    """None where Pillow's file would be much smaller."""
    if pixels.ndim != 3 or pixels.shape[2] not in _COLOUR_TYPES or len(pixels) < 2 * STRIP_ROWS:
        return None
    starts = np.linspace(0, len(pixels), 2 * SAMPLED_BANDS + 1, dtype=int)[1::2]
    sample = np.concatenate([pixels[start : start + BAND_ROWS] for start in starts])
    stock = len(_by_pillow(sample, None))
    if stock < DRAWING * sample.size:
        return None
    above = np.roll(sample, 1, axis=0)
    return next(
        (kind for kind in _FILTERS if len(_deflated(_filtered(sample, above, kind))) <= MOST_GROWTH * stock), None
    )


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))


def encode(pixels: np.ndarray, text: PngInfo | None, threads: Executor) -> bytes:
    """`pixels` are bytes: [height, width, channels]."""
    if (kind := _filter_for(pixels)) is None:
        return _by_pillow(pixels, text)

    def strip(start: int) -> tuple[np.ndarray, bytes]:
        rows = pixels[start : start + STRIP_ROWS]
        first = pixels[start - 1 : start] if start else np.zeros_like(rows[:1])
        lines = _filtered(rows, np.concatenate([first, rows[:-1]]), kind)
        return lines, _chunk(b"IDAT", (b"" if start else _ZLIB_HEADER) + _deflated(lines))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    parts = [
        b"\x89PNG\r\n\x1a\n",
        _chunk(b"IHDR", header),
        *(_chunk(*chunk[:2]) for chunk in (text.chunks if text else ())),
    ]
    checksum = zlib.adler32(b"")
    for lines, chunk in threads.map(strip, range(0, height, STRIP_ROWS)):
        checksum = zlib.adler32(lines.data, checksum)
        parts.append(chunk)
    return b"".join([*parts, _chunk(b"IDAT", _LAST_BLOCK + struct.pack(">I", checksum)), _chunk(b"IEND", b"")])
