"""Opens a model file by what it holds, whatever it is called."""

from __future__ import annotations

import mmap
import warnings
import weakref
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from ...host import fast_disk, mapped_files
from ..errors import BadFile, naming
from . import gguf_file, safetensors_file, shards
from .checkpoint import Blocks, Checkpoint, refuse_endless_lists


def _impostor(start: bytes) -> BadFile:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return BadFile("is a Git LFS pointer, not the model", "Run `git lfs pull`, or use the page's download button.")
    if text.startswith((b"<", b'{"', b"entry not found", b"invalid username", b"access to model")):
        remedy = "Sign in if the model is gated, and use the page's download button."
        return BadFile("is a web page or a server's error message, not a model", remedy)
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")):
        remedy = "Use a .safetensors or .gguf file of this model."
        return BadFile("is a pickle or a zip archive, which Dyno never opens because it can run code", remedy)
    if len(start) < 9:
        return BadFile(f"is truncated: it has only {len(start)} bytes")
    return BadFile("is neither GGUF nor safetensors: its first bytes are wrong")


def _copied(checkpoint: Checkpoint) -> Checkpoint:
    """Into memory of their own, which lets go of the file."""
    for name, value in checkpoint.tensors.items():
        checkpoint.tensors[name] = (
            value._replace(data=value.data.clone()) if isinstance(value, Blocks) else value.clone()
        )
    checkpoint.memories = []
    return checkpoint


def _stored_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    return [value.data if isinstance(value, Blocks) else value for value in checkpoint.tensors.values()]


def _open_file(path: Path, access: int) -> Checkpoint:
    with ExitStack() as closing, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        file = closing.enter_context(path.open("rb", buffering=0))
        start = file.read(512)
        if not start:
            raise BadFile("is empty")
        if start.startswith(b"GGUF"):
            read = gguf_file.read
        elif start[8:9] == b"{" and not start[:8].decode("latin-1").replace("\n", " ").isprintable():
            read = safetensors_file.read
        else:
            raise _impostor(start)
        checkpoint = read(memory := mmap.mmap(file.fileno(), 0, access=access))
        if mapped_files.mmap_is_disabled():
            checkpoint = _copied(checkpoint)
        else:
            mapped_files.mark_file_slices(_stored_tensors(checkpoint), memory, file)
            weakref.finalize(memory, closing.pop_all().close)  # the file stays open for as long as a tensor lies in it
        fast_disk.mark_source(_stored_tensors(checkpoint), path)
        return checkpoint


def open_checkpoint(path: Path, disable_dynamic: bool = False) -> Checkpoint:
    """The whole model, if the file is one of its shards."""
    checkpoint = _open_file(path, access := mapped_files.mmap_access(disable_dynamic))
    if len(paths := shards.paths_of(path, checkpoint)) > 1:
        opened = {}
        for shard in paths:
            with naming(shard):
                opened[shard] = checkpoint if shard == path else _open_file(shard, access)
        checkpoint = shards.merged(opened)
        refuse_endless_lists(checkpoint.tensors)
    if checkpoint.container == "gguf":
        gguf_file.restore_shapes(checkpoint)
    return checkpoint
