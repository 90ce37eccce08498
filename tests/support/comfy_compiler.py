"""The rules of the Comfy Compiler (ComfyUI 0.35 and later), modelled for any device.

The network opens a recording inside its own forward, unless --disable-comfy-compiler is set, and each block has a
scope of its own. Until the forward ends, a tensor must be freed in the scope that made it. One that outlives the
forward is tolerated. A pause works only while a recording is open.
"""

import weakref
from contextlib import contextmanager

import comfy.model_prefetch
import torch
from comfy.cli_args import args
from comfy.ldm.minimax.model import MiniMaxH3Model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(value):
    return [
        tensor.untyped_storage() for tensor in tree_leaves(value) if type(tensor) in (torch.Tensor, torch.nn.Parameter)
    ]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.scope = None  # the forward's number and the block, while a recording is open
        self.forwards = self.fatal_frees = 0
        self.paused = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = set(map(StorageWeakRef, _storages((args, kwargs))))
        for storage in _storages(result):
            if not self.paused and StorageWeakRef(storage) not in given:
                weakref.finalize(storage, self._freed, self.scope)
        return result

    def _freed(self, made_in):
        if self.scope and not self.paused and made_in[0] == self.scope[0] and made_in != self.scope:
            self.fatal_frees += 1

    def next_block(self, queue, device, block):
        self.scope = self.scope and (self.forwards, block)

    @contextmanager
    def pause(self):
        self.paused = self.scope is not None
        yield
        self.paused = False

    @contextmanager
    def recording(self):
        self.forwards += 1
        self.scope = self.forwards, None
        try:
            with self:
                yield
        finally:
            self.scope = None


def install(monkeypatch):
    """MiniMax H3 then uses it, as it does in those hosts."""
    recorder, plain = Recorder(), MiniMaxH3Model.forward

    def forward(*arguments, **named):
        if args.disable_comfy_compiler:
            return plain(*arguments, **named)
        with recorder.recording():
            return plain(*arguments, **named)

    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)
    monkeypatch.setattr(MiniMaxH3Model, "forward", forward)
    monkeypatch.setattr(comfy.model_prefetch, "make_prefetch_queue", lambda *_: [])
    monkeypatch.setattr(comfy.model_prefetch, "prefetch_queue_pop", recorder.next_block)
    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", recorder.pause, raising=False)
    return recorder
