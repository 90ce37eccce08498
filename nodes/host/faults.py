"""Tells a failure that will pass from one that will come again."""

from __future__ import annotations

import errno

import comfy.model_management


def causes(fault: BaseException) -> list[BaseException]:
    """The fault, and those that it wraps. Dynamo and Inductor wrap whatever is raised while they compile."""
    found: list[BaseException] = []
    cause: BaseException | None = fault
    while cause is not None and cause not in found:
        found.append(cause)
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
    return found


def is_out_of_memory(fault: BaseException) -> bool:
    return any(map(comfy.model_management.is_oom, causes(fault)))


def is_passing(fault: BaseException) -> bool:
    """Memory or disk ran out, or the user cancelled. That says nothing of the code that was running."""
    kinds = MemoryError, comfy.model_management.InterruptProcessingException
    return is_out_of_memory(fault) or any(
        isinstance(cause, kinds) or getattr(cause, "errno", None) in (errno.ENOSPC, errno.ENOMEM)
        for cause in causes(fault)
    )


def reason_of(fault: BaseException) -> str:
    last_line = (str(fault).strip().splitlines() or [""])[-1]
    return f"it raised {type(fault).__name__}: {last_line[:300]}"
