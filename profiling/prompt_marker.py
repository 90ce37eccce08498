"""How the command asks a server to measure a whole prompt, even one that has no Profiler.

ComfyUI gives a node no input that it does not declare, but counts every input in its cache key.
So a node that is marked with a fresh value also runs again, as do those after it."""

from __future__ import annotations

import re

MARKER = "dyno_run"


def report_name(prompt_id: str) -> str:
    """In output/dyno. It is written only for a marked prompt in which no Profiler saw a sampler."""
    return f"prompt_{re.sub(r'[^A-Za-z0-9-]', '', prompt_id)[:64]}.json"
