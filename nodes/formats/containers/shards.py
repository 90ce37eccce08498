"""A model in several files, named as llama.cpp and Hugging Face name them: `model-00002-of-00003.gguf`."""

from __future__ import annotations

import re
from pathlib import Path

from ..errors import BadFile
from .checkpoint import MAX_TENSORS, Checkpoint, absurd

MAX_SHARDS = 1000

_NAME = re.compile(r"(?P<stem>.*[-_.])(?P<number>\d{1,6})(?P<rest>-of-(?P<count>\d{1,6})\..*)", re.ASCII)
_ONE_DOWNLOAD = "Put all the shards of one download in the same folder, under their original names."


def first_shard(path: Path) -> Path | None:
    """The same for all shards of a model, and None for a file that is not named as one."""
    name = _NAME.fullmatch(path.name)
    return None if name is None else _numbered(path, name, 1)


def _numbered(path: Path, name: re.Match[str], number: int) -> Path:
    return path.with_name(f"{name['stem']}{number:0{len(name['number'])}}{name['rest']}")


def paths_of(path: Path, opened: Checkpoint) -> list[Path]:
    """All the files of the model that `path` belongs to. A GGUF shard says that it is one; safetensors cannot."""
    name, stated = _NAME.fullmatch(path.name), opened.metadata.get("split.count")
    if opened.container == "gguf" and stated in (None, 0, 1):
        return [path]
    if opened.container == "gguf" and (name is None or int(name["count"]) != stated):
        raise BadFile(f"is one of {str(stated)[:20]} shards, and its name does not lead to the others", _ONE_DOWNLOAD)
    if name is None or int(name["number"]) > int(name["count"]):
        return [path]
    if (count := int(name["count"])) > MAX_SHARDS:
        raise BadFile(f"is named as one of {count:,} shards, and Dyno reads up to {MAX_SHARDS:,}", _ONE_DOWNLOAD)
    paths = [_numbered(path, name, number) for number in range(count + 1)]
    if not paths[0].exists():  # some count from 0, and of those some go up to the count and some stop short of it
        del paths[0]
    elif not paths[-1].exists():
        del paths[-1]
    if missing := [shard.name for shard in paths if not shard.exists()]:
        more = f" and {len(missing) - 1} more are" if missing[1:] else " is"
        raise BadFile(
            f'is one of {len(paths)} shards, and "{missing[0]}"{more} missing',
            f"{_ONE_DOWNLOAD} If this file holds the whole model, take the numbers out of its name.",
        )
    return paths


def merged(shards: dict[Path, Checkpoint]) -> Checkpoint:
    whole = Checkpoint([], next(iter(shards.values())).container)
    for number, (path, shard) in enumerate(shards.items()):
        stranger = BadFile(f'is one of several shards, and "{path.name}" does not belong with them', _ONE_DOWNLOAD)
        if shard.container != whole.container or not whole.tensors.keys().isdisjoint(shard.tensors):
            raise stranger
        if shard.container == "gguf" and shard.metadata.get("split.no") != number:
            raise stranger
        # Only the first has the model's metadata. Writers disagree on whether its alignment holds for the rest.
        if "general.alignment" not in shard.metadata and whole.metadata.get("general.alignment", 32) != 32:
            raise BadFile(
                "can be read in two ways: its first shard has an alignment of its own, and the others name none",
                "Split it again with the usual alignment.",
            )
        whole.memories += shard.memories
        whole.metadata = shard.metadata | whole.metadata
        whole.tensors |= shard.tensors
        if len(whole.tensors) > MAX_TENSORS:
            raise absurd(f"over {MAX_TENSORS:,} tensors in all its shards")
    if (stated := whole.metadata.get("split.tensors.count", len(whole.tensors))) != len(whole.tensors):
        raise BadFile(
            f"should have {str(stated)[:20]} tensors in its shards, and has {len(whole.tensors)}", _ONE_DOWNLOAD
        )
    return whole
