"""Watches a model's layers while the user's own sampler runs it."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...profiling.report import safe_name
from ..host import outputs
from ..host.facts import STOCK_COMPILE
from ..host.malloc_graph import sample_without_comfy_compiler
from ..host.torch_internals import tree_map
from ..host.wrappers import set_wrapper, wrap_model_calls
from ..kernels.rounding import block_width
from . import calibration
from .calibration import Calibration, Layer
from .source import Source

KEY = "dyno.calibrate"
DEFAULT_LABEL = "model"
MOST_GROUPS = 96  # each takes a model call in each probe
MOST_PROBES = 4
PROBE_SIZE = 0.25  # of the weight. It has to stand out from the rounding of a 16-bit network
_PROBED_AT = (0.0, 0.4)  # of the steps
_TOKENS = 1024  # of each call

# The model of each file that is yet to be written. Wan's two experts may both be set up before either has run.
_promised: dict[Path, str] = {}


def groups_of(names: Iterable[str]) -> list[list[str]]:
    """Layers that are probed together: the same layer of neighbouring blocks, in as few blocks as the limit allows."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name, count=1), []).append(name)
    for size in count(1):
        groups = [same[at : at + size] for same in kinds.values() for at in range(0, len(same), size)]
        if len(groups) <= max(MOST_GROUPS, len(kinds)):
            break
    return groups


class _Watch:
    def __init__(self, source: Source, found: Calibration, sigmas: list[float]) -> None:
        self.source, self.found = source, found
        self.due = [sigmas[int(share * (len(sigmas) - 1))] for share in _PROBED_AT]
        self.sizes: dict[str, Tensor] = {}

    @contextmanager
    def _hooked(self, names: Iterable[str], hook: Callable[..., Tensor | None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(self.source.layers[name].register_forward_hook(partial(hook, name)))
            yield

    def _observe(self, name: str, _: Any, args: tuple[Any, ...], __: Tensor) -> None:
        cols = self.source.shapes[name][1]
        if not args or args[0].shape[-1] != cols or not args[0].numel():  # a LoRA may have widened it
            return
        x = args[0].reshape(-1, cols)
        step = len(x) // _TOKENS | 1  # odd, so that it does not keep to a few columns of the picture
        blocks = x[::step].float().unflatten(1, (-1, block_width(cols))).transpose(0, 1)
        if (moments := (blocks.mT @ blocks / blocks.shape[1]).cpu()).isfinite().all():
            layer = self.found.layers.setdefault(name, Layer(torch.zeros_like(moments)))
            layer.moments += moments
            layer.calls += 1

    def _disturb(self, injected: dict[str, Tensor], name: str, _: Any, args: tuple[Any, ...], out: Tensor) -> Tensor:
        """As a rounded weight would: by the same random matrix for every token."""
        if name not in self.sizes:
            self.sizes[name] = self.source.in_float32(name).square().mean().sqrt()
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(f"{name} {self.found.probes}".encode()))
        noise = torch.randn(self.source.shapes[name], generator=generator, device=out.device, dtype=out.dtype)
        error = torch.nn.functional.linear(args[0].to(out.dtype), noise.mul_(PROBE_SIZE * self.sizes[name]))
        injected[name] = (
            torch.linalg.vector_norm(error, dtype=torch.float32).square() * error.shape[-1] / max(1, error.numel())
        )
        return out + error

    def _probe(self, call: Callable[[], Tensor]) -> None:
        groups, expected = groups_of(self.found.layers), call().float()
        progress = comfy.utils.ProgressBar(len(groups))
        for group in groups:
            comfy.model_management.throw_exception_if_processing_interrupted()
            injected: dict[str, Tensor] = {}
            with self._hooked(group, partial(self._disturb, injected)):
                felt = (call().float() - expected).square().mean().nan_to_num(1e6, 1e6)  # it overflowed
            for name, energy in injected.items():
                self.found.layers[name].injected += float(energy.nan_to_num(0.0, 0.0))
                self.found.layers[name].felt += float(felt) / len(injected)
            progress.update(1)
        self.found.probes += 1

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is not self.source.patcher.model:  # a copy on another GPU
            return executor(*args, **kwargs)

        def again() -> Tensor:
            """Past any cache further in. A UNet takes the ControlNet's residuals out of their lists."""
            return executor.original(*args[:4], *tree_map(lambda leaf: leaf, args[4:5]), *args[5:], **kwargs)

        with self._hooked(self.source.layers, self._observe):
            output = executor(*args[:4], *tree_map(lambda leaf: leaf, args[4:5]), *args[5:], **kwargs)
        sigma = float(args[1].max())
        if self.due and self.found.probes < MOST_PROBES and sigma <= self.due[0] * (1 + 1e-4):
            self.due = [later for later in self.due if later < sigma * (1 - 1e-4)]
            self._probe(again)
        return output


def _file_for(label: str, model: str) -> Path:
    """The label's own file, unless another model has it. Then the model's fingerprint is part of the name."""
    own, other = (outputs.folder() / f"{safe_name(label)}{end}{calibration.SUFFIX}" for end in ("", f"-{model[:8]}"))
    owner = calibration.model_of(own) if own.exists() else _promised.setdefault(own, model)
    # A file without a fingerprint is taken for this model's only if the user has named it.
    return own if owner == model or (owner is None and label != DEFAULT_LABEL) else other


def calibrate(patcher: Any, label: str) -> Path:
    """Each run of this model then adds to the file that is returned."""
    model = Source(patcher, with_loras=False).fingerprint()

    def sample(executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        source, path = Source(guider.model_patcher, with_loras=False), _file_for(label, model)
        found = calibration.read(path, source.shapes) if path.exists() else Calibration()
        found.layers = {name: replace(layer, moments=layer.moments.clone()) for name, layer in found.layers.items()}
        wrap_model_calls(extra_args, KEY, _Watch(source, found, sigmas.tolist()).model_call)
        result = executor(guider, sigmas, extra_args, *rest, **more)
        replace(found, model=model).write(path)
        return result

    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, STOCK_COMPILE)  # its graph would leave the hooks out
    sample_without_comfy_compiler(patcher)
    return _file_for(label, model)
