"""Runs each fast path's own self-check, on samples in place of the user's model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management
import torch

from ...blocks.discovery import find_blocks
from ...blocks.streams import known_layout, surveying
from ...engine import dispatch, four_bit, matmul, routines, selfcheck
from ...engine.layer import PackedLinear
from ...engine.storage import store
from ...host import cards, facts
from ...host.allocator import has_graphs
from ...host.remedies import remedy_for, triton_remedy
from ...host.transfers import Pinned
from ...kernels import fused, launcher, rope
from ...kernels.attention import BLOCK
from ...kernels.backends import REFERENCE, Backend
from ...kernels.selfcheck import MAX_KERNEL_ERROR, TOKENS, Trial, Verdict, random_source, self_check
from ...levers.attention import backends as attention
from ...levers.attention import lossy
from ...levers.attention.context import Context
from ...levers.attention.token_order import token_order
from ...levers.compile.compiled_kind import CompiledKind, CompileSettings
from ...levers.compile.cuda_graphs import Graphs
from ...levers.obstacles import why_no_triton
from . import samples
from .table import Row, judged, unavailable

_HEAD = 128
_VIDEO = 16, 32, 32  # tokens along time, height and width
_COPIED_BYTES = 64 << 20
_REPORT = "The plain code runs in its place. Please report this table."
NEEDS_CUDA_13 = "Install a torch that is built for CUDA 13. With an older one, ComfyUI turns its quickest kernels off."


class Checks:
    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type != "cpu"
        self.dtype: torch.dtype = comfy.model_management.unet_dtype(
            device, supported_dtypes=[torch.bfloat16, torch.float16, torch.float32]
        )
        self.width, self.tokens = (3072, TOKENS) if self.on_gpu else (256, selfcheck.COMPARED_ROWS)
        self.random, self.layers = random_source(device, self.dtype), samples.layers(self.width, self.dtype)
        self.kernels: Backend = REFERENCE

    def _sample(self, name: str, dtype: torch.dtype | None = None) -> selfcheck.Sample:
        return selfcheck.Sample(partial(self.layers[name].to, self.device), self.device, dtype or self.dtype, name)

    def _without_triton(self, path: str) -> Row:
        if not dispatch.runs_triton(self.device):
            return unavailable(path, "only on an NVIDIA or AMD GPU", "Use one, and start ComfyUI without --cpu.")
        return unavailable(path, "only with a working Triton", triton_remedy())

    def dense(self) -> Iterator[Row]:
        product = partial(
            torch.nn.functional.linear,
            x := self.random(self.tokens, self.width),
            w := self.random(self.width, self.width),
        )
        trial = Trial([(product()[:16], x[:16].float() @ w.float().T)], product)
        verdict = self_check("dense layer", lambda: trial, MAX_KERNEL_ERROR, self.device)
        yield judged(verdict.path, verdict, "Update the GPU's driver, and reinstall torch.")

    def unpacking(self) -> Iterator[Row]:
        if not dispatch.runs_triton(self.device):
            yield self._without_triton("Triton kernels")
            return
        for name in self.layers:
            verdict = selfcheck.check_backend(self._sample(name), dispatch.triton_backend)
            yield judged(f"{name}, unpacking", verdict, triton_remedy(), against="PyTorch")
            self.kernels = self.kernels if verdict.refusal else dispatch.triton_backend()

    def _products(self, name: str, product: str, dtype: torch.dtype | None = None) -> Iterator[Row]:
        for path in dispatch.low_precision_paths(product, self.layers[name], self.kernels, self.device):
            if path.is_emulated:
                yield self._without_triton(f"{name}, {product} (Triton)")
                continue
            verdict = selfcheck.check_precision(self._sample(name, dtype), path)
            lacks_cuda_13 = path.vendor == four_bit.KITCHEN and not facts.kitchen_cuda() and self.on_gpu
            remedy = NEEDS_CUDA_13 if lacks_cuda_13 else "The quickest path that is right runs in its place."
            yield judged(f"{name}, {path.name}", verdict, remedy, against="exact")

    def products(self) -> Iterator[Row]:
        offered = cards.eight_bit_products(self.device)
        offered += tuple(set(cards.eight_bit_products(self.device, with_fp8=False)) - set(offered))
        for name, product in ((name, product) for name in ("GGUF", "int8") for product in offered):
            yield from self._products(name, product)
        if cards.has_only_fp16(self.device):
            yield from self._products("GGUF", "fp16", torch.float32)
        if not offered:
            yield unavailable("8-bit matmuls", "only on an RTX 30 or later", "Quantised files still save memory.")
        for name, cards_that_can in (("SVDQuant", "an RTX 20, 30 or 40"), ("NVFP4", "an RTX 50")):
            if four_bit.has_tensor_cores(self.layers[name], cards.capability(self.device)):
                yield from self._products(name, "4bit")
            else:
                yield unavailable(f"{name}, 4bit", f"only on {cards_that_can}", "Leave product at auto.")

    def fused_kernels(self) -> Iterator[Row]:
        if self.kernels is REFERENCE:
            yield self._without_triton("fused kernels")
            return
        place = self.device, self.dtype
        checks = [partial(rope.check_norm_rope, *place, _HEAD, _HEAD), partial(fused.check_gate, *place, self.width)]
        checks += [partial(fused.check_add_norm, *place, self.width, True, True)]
        if "fp8" in cards.eight_bit_products(self.device):
            checks += [partial(fused.check_norm_quantise, *place, self.width, True, True)]
            checks += [partial(fused.check_layer_norm_quantise, *place, self.width)]
            checks += [partial(fused.check_gate_quantise, *place, self.width, 0, is_gelu) for is_gelu in (False, True)]
        for check in checks:
            verdict = check()
            yield judged(f"fused {verdict.path}", verdict, _REPORT, against="unfused")

    def routine(self) -> Iterator[Row]:
        """Timed with Python's share, which is what it saves."""
        if self.kernels is REFERENCE:
            return
        if not launcher.can_relaunch():
            remedy = "Uncompiled steps spend longer in Python. Dyno Compile avoids that, or update Triton and Dyno."
            yield unavailable(
                "quick launcher", "only on an NVIDIA GPU, with a Triton whose launcher Dyno knows", remedy
            )
        layer: Any = PackedLinear(self.width, self.width, False)
        path = matmul.Matmul("exact", self.kernels)
        weight, x = self.layers["GGUF"].to(self.device), self.random(16, self.width)
        layer.adopt(store(weight, self.dtype))
        layer.configure(path, None)

        def trial() -> Trial:
            plain = partial(matmul.linear, x, weight, None, path)
            return Trial([(layer(x), plain()) for _ in range(2)], partial(layer, x), plain)

        with routines.noting_refusals(refusals := set[str]()):
            verdict = self_check("repeated launches", trial, 0.0, self.device, device_only=False)
        verdict = replace(verdict, problem=verdict.problem or min(refusals, default=None))
        yield judged(verdict.path, verdict, _REPORT, against="plain")

    def attention(self) -> Iterator[Row]:
        q, k, v = self.random(3, 1, self.width // _HEAD, self.tokens, _HEAD)
        entrants = [*attention.BACKENDS.values(), attention.hosts_default()]
        verdicts = {verdict.path: verdict for verdict in attention.race(entrants, q, k, v, None, Context())}
        for backend in entrants:
            path = f"attention, {backend.name}"
            if constraint := backend.constraint(q):
                remedy = "Dyno Attention takes another." if backend.installed else "Install it only to use allow_lossy."
                yield unavailable(path, constraint, remedy)
            else:
                yield judged(path, verdicts[backend.name], "Dyno Attention takes another.")

    def lossy_attention(self) -> Iterator[Row]:
        grid = _VIDEO if self.on_gpu else (3, BLOCK)
        q, k, v = self.random(3, 1, self.width // _HEAD, math.prod(grid), _HEAD)
        if not (kernels := lossy.installed(q)):
            yield unavailable("attention, 8bit and sparse", "only on an RTX 30 or later", "They step aside.")
            return
        exact = attention.race(attention.entrants("auto", False), q, k, v, None, Context())[0]
        for _, _, verdict in lossy.race(kernels, q, k, v, None, token_order(q.shape[2], grid, True, self.device)):
            remedy = "Dyno Attention takes another, or steps aside."
            yield judged(f"attention, {verdict.path}", replace(verdict, baseline_ms=exact.ms), remedy, against="exact")

    def compiling(self) -> Iterator[Row]:
        network, x = samples.Network(256).to(self.device, self.dtype), self.random(1, 256, 256)
        kind, blocks = CompiledKind("doctor", "doctor", CompileSettings()), find_blocks(network)
        module = blocks[0].module

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return kind(module, args, kwargs, [], False)

        verdict = self_check("compile", lambda: Trial([(run((x,), {}), module(x))]), MAX_KERNEL_ERROR, self.device)
        problem = kind.failure or verdict.problem
        row = judged("compile", replace(verdict, problem=problem), remedy_for(problem or "", self.device))
        if not problem and (why := why_no_triton(self.device)):
            reason = f"Dyno Speed Up leaves it off, because {why}"
            row = row._replace(verdict="unused", reason=reason, remedy="Dyno Compile, wired by hand, still runs.")
        yield row
        if problem or not has_graphs(self.device):
            yield unavailable("CUDA graphs", "only with compile, on an NVIDIA GPU", "Blocks are called as usual.")
            return
        with surveying(network, blocks):
            network(x)
        layout, graphs = known_layout(network, blocks), Graphs()
        assert layout is not None
        graphs.start_run()
        graphs.start_call(self.device, None)
        graphs.replay(blocks[0], layout.streams[blocks[0].stack], kind.title, (), run, ((x,), {}))
        graphs.release()
        if graphs.saved_ms or graphs.refusal:
            yield judged("CUDA graphs", graphs.refusal or Verdict("CUDA graphs"), _REPORT)
        else:
            yield unavailable("CUDA graphs", "the card is too full to try", "Unload the models, and run this again.")

    def streaming(self) -> Iterator[Row]:
        if self.device.type != "cuda":
            return

        def trial() -> Trial:
            pinned, there = Pinned(_COPIED_BYTES), torch.empty(_COPIED_BYTES, dtype=torch.uint8, device=self.device)
            pinned.bytes.fill_(7)

            def copy() -> torch.Tensor:
                return there.copy_(pinned.bytes, non_blocking=True)

            return Trial([(copy()[-16:], torch.full((16,), 7, device=self.device))], copy)

        verdict = self_check("streaming 64 MiB", trial, 0.0, self.device)
        yield judged(verdict.path, verdict, "Close other programs, and start ComfyUI without --disable-pinned-memory.")

    def in_order(self) -> dict[str, Callable[[], Iterator[Row]]]:
        """By what to tell the user meanwhile. Those after unpacking depend on its outcome."""
        return {
            "a dense layer": self.dense, "unpacking": self.unpacking, "matmuls": self.products,
            "fused kernels": self.fused_kernels, "repeated launches": self.routine, "attention": self.attention,
            "8-bit and sparse attention": self.lossy_attention, "compile": self.compiling, "streaming": self.streaming,
        }  # fmt: skip
