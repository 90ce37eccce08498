"""Ctrl-C, and the signals with which a CI job, a container or a terminal is ended, all mean the same."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

CANCELLED = "Cancelled. Other people's prompts were left alone."
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


def interrupt() -> None:
    raise KeyboardInterrupt


def ends_unstopped(work: Coroutine[Any, Any, None], stops: list[None]) -> bool:
    """Runs the work, and cancels it once `stops` holds anything."""

    async def watch() -> bool:
        running = asyncio.ensure_future(work)
        while not running.done() and not stops:
            await asyncio.wait([running], timeout=0.1)
        was_stopped = running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        return not was_stopped

    return asyncio.run(watch())


async def finish_all(jobs: Iterable[Awaitable[object]]) -> None:
    """Raises the first fault only once every job has ended, so that a stop waits until each prompt is cancelled."""
    for end in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(end, BaseException):
            raise end


@contextmanager
def on_stop(action: Callable[[], None]) -> Iterator[None]:
    """A signal that the caller has us ignore, as nohup does, stays ignored."""
    with ExitStack() as restore:
        for name in _NAMES if threading.current_thread() is threading.main_thread() else ():
            if (number := getattr(signal, name, None)) and signal.getsignal(number) is not signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, lambda *_: action()))
        yield
