from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DOWNLOAD_AGAIN = "Download it again, and compare its size with the one on its page."
ANOTHER_FILE = "Use another file of this model, or quantise the dense one with Dyno Quantize."


class BadFile(ValueError):
    """What is wrong with a model file, worded to follow its name, and what to do about it."""

    def __init__(self, cause: str, remedy: str = DOWNLOAD_AGAIN) -> None:
        super().__init__(f"{cause}. {remedy}")


class ModelFileError(ValueError):
    """A `BadFile` with the file's name in front."""


def in_one_line(fault: Exception) -> str:
    """The start of another library's message, to go into one of ours."""
    return " ".join(str(fault).split())[:300].rstrip(".")


@contextmanager
def naming(path: Path, partner: Path | None = None) -> Iterator[None]:
    beside = f'with "{partner.name}" ' if partner else ""
    try:
        yield
    except BadFile as fault:
        raise ModelFileError(f'"{path.name}" {beside}{fault}') from None
    except OSError as fault:
        raise ModelFileError(
            f'"{path.name}" cannot be read: {fault.strerror or fault}. Check that it is there and that you may read it.'
        ) from fault
