"""The one self-check. A fast path proves itself on this machine before it is used: it has to agree with a
reference, fit in the memory that is set aside for it, and be quicker. That is what makes paths for GPUs that we have
never run on safe to ship."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...profiling.quality import relative_error
from ...profiling.timers import time_calls
from ..host.faults import is_passing, reason_of
from ..host.peak_memory import peak_bytes
from ..host.store import Store
from .launcher import only_compiling

MAX_KERNEL_ERROR = 0.01  # a few roundings to bfloat16
TOKENS = 4096  # a picture of 1024 x 1024
_MOST_VERDICTS = 4096
_RACES = 3  # that a path has to lose. Another program may have had the GPU during one
_SPARE_BYTES = 32 << 20  # such as a copy of one weight, which does not grow with the picture


class Trial(NamedTuple):
    results: Sequence[tuple[Tensor, Tensor]]  # the fast path's, each with the reference's
    candidate: Callable[[], object] | None = None  # these two are timed, if the results agree
    baseline: Callable[[], object] | None = None
    calls: int = 12
    allowed_bytes: int | None = None  # what the host frees before such a call, where it has an estimate
    work: int | None = None  # where the verdict also serves other sizes: a number to which the time is proportional


@dataclass(frozen=True)
class Verdict:
    path: str
    problem: str | None = None
    error: float | None = None
    ms: float | None = None
    baseline_ms: float | None = None
    lasting: bool = True  # False if another try could end otherwise
    work: int | None = None

    @property
    def slower(self) -> bool:
        return self.ms is not None and self.baseline_ms is not None and self.ms >= self.baseline_ms

    @property
    def refusal(self) -> str | None:
        """Why the path is not worth taking, or None."""
        slower = f"it took {self.ms or 0:.3f} ms where the plainer path took {self.baseline_ms or 0:.3f}"
        return self.problem or (slower if self.slower else None)


verdicts: dict[Hashable, Verdict] = {}
checks_made = 0  # of those whose verdict is kept
_store: Store | None = None
_rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)


def keep_verdicts_in(store: Store) -> None:
    global _store
    _store = store


def store_in_use() -> Store | None:
    """None outside a server."""
    return _store


def forget_verdicts() -> None:
    verdicts.clear()
    if _store:
        _store.empty()


@contextmanager
def afresh() -> Iterator[None]:
    """Every check is made again, and the server's verdicts are left as they are."""
    global verdicts, _store
    kept, (verdicts, _store) = (verdicts, _store), ({}, None)
    try:
        yield
    finally:
        verdicts, _store = kept


def _memory_problem(trial: Trial, device: torch.device) -> str | None:
    """The candidate may need what the host allows for, or what the baseline needs anyway."""
    if trial.allowed_bytes is None or trial.candidate is None or trial.baseline is None:
        return None
    needed, limit = peak_bytes(trial.candidate, device), trial.allowed_bytes
    if needed > limit + _SPARE_BYTES:
        limit = max(limit, peak_bytes(trial.baseline, device))
    fits = needed <= limit + _SPARE_BYTES
    return None if fits else f"it needed {needed >> 20} MiB of memory, and the limit is {limit >> 20}"


def _judge(path: str, trial: Trial, bound: float, device: torch.device, device_only: bool) -> Verdict:
    error = max(relative_error(*pair) for pair in trial.results)
    if error > bound:
        return Verdict(path, f"its result was off by {error:.1%}, and the limit is {bound:.0%}", min(error, 1e9))
    if problem := _memory_problem(trial, device):
        return Verdict(path, problem, error)
    timed = partial(time_calls, device=device, calls=trial.calls, device_only=device_only)
    ms, baseline_ms = (timed(call) if call else None for call in (trial.candidate, trial.baseline))
    for _ in range(_RACES - 1):
        if trial.candidate and ms is not None and baseline_ms is not None and ms >= baseline_ms:
            ms = min(ms, timed(trial.candidate))
    return Verdict(path, None, error, ms, baseline_ms, work=trial.work)


def rehearse(checks: Callable[[], object], device: torch.device) -> None:
    """Compiles, side by side, the Triton kernels that these checks would compile one after another. They all seem to
    pass, and nothing is kept of that."""
    if device.type != "cuda":
        return
    token = _rehearsing.set(True)
    try:
        with only_compiling():
            checks()
    finally:
        _rehearsing.reset(token)


def self_check(
    path: str,
    run_trial: Callable[[], Trial],
    bound: float,
    device: torch.device,
    case: Hashable = None,
    device_only: bool = True,
    still_runs: Callable[[], object] | None = None,
) -> Verdict:
    """`bound` is the largest relative error. A verdict is kept for each `case`, which is all else that it
    depends on, unless memory ran out. Only a pass is kept on disk: the user may have followed a failure's remedy.

    `device_only` leaves out Python's time to launch, which varies from run to run and vanishes under compile.
    `still_runs` is called in place of the trial where a pass is on disk, and raises if that no longer holds."""
    global checks_made
    if (verdict := verdicts.get(key := (path, device, case))) is not None:
        return verdict
    store = _store if case is not None else None
    stored = store and store.get(device, (path, case))
    if _rehearsing.get():
        with suppress(Exception):  # the real check meets it again
            _ = stored or run_trial()
        return Verdict(**stored) if stored else Verdict(path)
    checks_made += case is not None and not stored
    try:
        if stored and still_runs:
            still_runs()
        verdict = Verdict(**stored) if stored else _judge(path, run_trial(), bound, device, device_only)
    except Exception as fault:  # whatever a driver, a compiler or a missing package can raise
        verdict = Verdict(path, reason_of(fault), lasting=not is_passing(fault))
    if store and not stored and not verdict.refusal:
        store.put(device, (path, case), asdict(verdict))
    if case is not None and verdict.lasting:
        if len(verdicts) >= _MOST_VERDICTS:
            del verdicts[next(iter(verdicts))]
        verdicts[key] = verdict
    return verdict


def random_source(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)  # never the sampler's generator
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def kernel_trial(kernel: Callable[..., object], reference: Callable[..., object], *inputs: object) -> Trial:
    """For two functions that give a tensor, or 8-bit codes with their rows' scales."""

    def values(result: object) -> Tensor:
        if isinstance(result, tuple):
            return result[0].float() * result[1][:, None]
        assert isinstance(result, Tensor)
        return result

    results = values(kernel(*inputs)), values(reference(*inputs))
    return Trial([results], lambda: kernel(*inputs), lambda: reference(*inputs))
