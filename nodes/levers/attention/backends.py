"""The one registry of attention back ends, and a race between them. Tensors are [batch, heads, tokens, width]."""

from __future__ import annotations

import importlib.util
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from comfy.ldm.modules import attention as host
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....profiling.kernel_capture.ceilings import SDPA_KERNELS
from ...kernels.selfcheck import Trial, Verdict, self_check
from . import peers
from .context import Context

MAX_ERROR, MAX_LOSSY_ERROR = 0.02, 0.1
_CHECKED_QUERIES = 32
SHORT = 512  # tokens. Up to here it is text, and one race serves every length
LONGEST_RACED = 32768  # tokens. Beyond that the ranking stays as it is, and a race would take many seconds
_LONG_WORK = 16384**2  # from which a call takes so long that its time hardly varies
_LOSSLESS = re.compile(r"_(basic|sub_quad|split|xformers|pytorch|flash)$")  # of the host's functions
_HALVES = (torch.float16, torch.bfloat16)


@cache
def _can_be_imported(package: str) -> bool:
    """It is asked before every replayed block, and looking takes a search of the disk."""
    return importlib.util.find_spec(package) is not None


@dataclass(frozen=True)
class Backend:
    """`attend` takes q, k, v, the scale or None, and a `Context`. The rest are its constraints."""

    name: str
    attend: Callable[[Tensor, Tensor, Tensor, float | None, Context], Tensor]
    dtypes: dict[str, tuple[torch.dtype, ...]]  # for each type of device that it runs on
    widest_head: int | None = None
    package: str | None = None
    lossy: bool = False
    # Whether a CUDA graph can hold it: it runs on the stream that it is given, and does the same in every step.
    capturable: bool = True
    plans_each_length: bool = False  # which takes some 40 ms, far more than it could save on text

    @property
    def installed(self) -> bool:
        if self.package in sys.modules:
            return sys.modules[self.package] is not None
        return self.package is None or _can_be_imported(self.package)

    def constraint(self, q: Tensor) -> str | None:
        """The one that these queries do not meet, or None."""
        if not self.installed:
            return f"the package {self.package} is not installed"
        if q.dtype not in self.dtypes.get(q.device.type, ()):
            return f"it does not take {str(q.dtype).removeprefix('torch.')} on {q.device.type}"
        if self.widest_head and q.shape[3] > self.widest_head:
            return f"it takes heads up to {self.widest_head} wide"
        return None


def _sdpa(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, scale: float | None, _: Context) -> Tensor:
    with sdpa_kernel(kernel):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)


_ANY = (*_HALVES, torch.float32)
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("cudnn", partial(_sdpa, SDPA_KERNELS["cudnn"]), {"cuda": _HALVES}, 256, plans_each_length=True),
        Backend("flash", partial(_sdpa, SDPA_KERNELS["flash"]), {"cuda": _HALVES, "cpu": _ANY, "xpu": _HALVES}, 256),
        Backend("efficient", partial(_sdpa, SDPA_KERNELS["efficient"]), {"cuda": _ANY}),
        Backend("sage", peers.sage, {"cuda": _HALVES}, 128, "sageattention", lossy=True, capturable=False),
    )
}


HOSTS = "comfyui"
EXACT = "exact"  # auto, for a call that the network marks as too delicate for low precision


def _hosts(q: Tensor, k: Tensor, v: Tensor, scale: float | None, _: Context) -> Tensor:
    scaled = {} if scale is None else {"scale": scale}
    return host.optimized_attention(q, k, v, q.shape[1], skip_reshape=True, skip_output_reshape=True, **scaled)


def hosts_default() -> Backend:
    """What would run without Dyno. If a flag has made that a lossy one, the user has asked for it."""
    name = getattr(host.optimized_attention, "__name__", "")
    return Backend(HOSTS, _hosts, dict.fromkeys(("cuda", "cpu", "xpu", "mps"), _ANY), lossy=not _LOSSLESS.search(name))


def entrants(choice: str, lossy: bool) -> list[Backend]:
    """The host's default runs beside a forced back end too, to show what forcing costs."""
    own = [backend for backend in BACKENDS.values() if backend.installed and (lossy or not backend.lossy)]
    default = hosts_default()
    if choice == EXACT:
        return [backend for backend in (*own, default) if not backend.lossy]
    return [*(own if choice == "auto" else [BACKENDS[choice]]), default]


def _about(tokens: int) -> int:
    """Lengths within a factor of two share a race, with each power of two in the middle of its class."""
    return round(math.log2(max(tokens, SHORT)))


def race(
    backends: Sequence[Backend], q: Tensor, k: Tensor, v: Tensor, scale: float | None, context: Context,
    device_only: bool = False,
) -> list[Verdict]:  # fmt: skip
    """Those that work, quickest first, then those that do not. Times from another length are scaled to this one.
    `device_only` leaves out the time to launch them, which on a short sequence can be longer than the kernel's."""
    work = max(q.shape[2], SHORT) * max(k.shape[2], SHORT)
    q, k, v = (x[:, :, :LONGEST_RACED] for x in (q, k, v))
    raced = max(q.shape[2], SHORT) * max(k.shape[2], SHORT)
    heads = slice(None, None, max(1, q.shape[1] // 4))  # a few are enough, and need little memory

    def trial(backend: Backend) -> Trial:
        call = partial(backend.attend, q, k, v, scale, context)
        scores = q[:, heads, :_CHECKED_QUERIES].float() @ k[:, heads].float().transpose(2, 3)
        expected = (scores * (q.shape[3] ** -0.5 if scale is None else scale)).softmax(dim=3) @ v[:, heads].float()
        found = call()[:, heads, :_CHECKED_QUERIES].clone()
        return Trial([(found, expected)], call, calls=6 if raced < _LONG_WORK else 2, work=raced)

    def verdict(backend: Backend) -> Verdict:
        if constraint := backend.constraint(q):
            return Verdict(backend.name, constraint)
        bound, default = (
            MAX_LOSSY_ERROR if backend.lossy else MAX_ERROR,
            getattr(host.optimized_attention, "__name__", ""),
        )
        case = q.shape[:2], q.shape[3], _about(q.shape[2]), _about(k.shape[2]), q.dtype, scale, default, device_only
        found = self_check(backend.name, partial(trial, backend), bound, q.device, case, device_only)
        return replace(found, ms=found.ms * work / found.work) if found.ms and found.work else found

    return sorted(map(verdict, backends), key=lambda verdict: (verdict.ms is None, verdict.ms))


def as_row(verdict: Verdict) -> dict[str, Any]:
    return {"backend": verdict.path, "ms": verdict.ms, "error": verdict.error, "problem": verdict.problem}
