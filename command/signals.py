"""Ctrl-C, and the signals with which a CI job, a container or a terminal is ended, all mean the same."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


def interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def on_stop(action: Callable[[], None]) -> Iterator[None]:
    """A signal that the caller has us ignore, as nohup does, stays ignored."""
    with ExitStack() as restore:
        for name in _NAMES if threading.current_thread() is threading.main_thread() else ():
            if (number := getattr(signal, name, None)) and signal.getsignal(number) is not signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, lambda *_: action()))
        yield
