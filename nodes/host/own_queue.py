"""Queues prompts on the server that we run in. Its own address may be behind a login or a certificate."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from typing import Any

import execution
from aiohttp import web

from ...workflows.answers import rejection
from ...workflows.errors import UserError
from ...workflows.node_inputs import with_replaced

_POLL_SECONDS = 0.05


async def node_types(instance: Any, request: web.Request) -> dict[str, Any]:
    """The host describes its nodes only inside this route."""
    route = next(route for route in instance.routes if getattr(route, "path", None) == "/object_info")
    return with_replaced(json.loads((await route.handler(request)).body), instance.node_replace_manager.as_dict())


async def empty_cache(instance: Any) -> None:
    """As a POST to /free does. The host's worker would run a waiting prompt first, so this waits for it."""
    instance.prompt_queue.set_flag("free_memory", True)
    while instance.prompt_queue.get_flags(reset=False):
        await asyncio.sleep(_POLL_SECONDS)


async def run_prompt(instance: Any, prompt: dict[str, Any]) -> dict[str, Any]:
    """As a POST to /prompt does. Gives its entry in the history, with its `prompt_id`."""
    prompt_id, queue = str(uuid.uuid4()), instance.prompt_queue
    prompt = instance.trigger_on_prompt({"prompt": json.loads(json.dumps(prompt))})["prompt"]
    instance.node_replace_manager.apply_replacements(prompt)
    is_valid, error, outputs, node_errors = await execution.validate_prompt(prompt_id, prompt, None)
    if not is_valid or node_errors:
        raise UserError(rejection({"error": error, "node_errors": node_errors}))
    # With a client of its own, no page takes the prompt's progress for its workflow's.
    extra = {"client_id": prompt_id, "create_time": int(1000 * time.time())}
    instance.number += 1
    queue.put((instance.number - 1, prompt_id, prompt, extra, outputs, {}))
    try:
        while any(item[1] == prompt_id for items in queue.get_current_queue_volatile() for item in items):
            await asyncio.sleep(_POLL_SECONDS)
    except asyncio.CancelledError:
        if not queue.delete_queue_item(lambda item: item[1] == prompt_id):
            queue.interrupt_if_running(prompt_id)
        raise
    if not (history := queue.get_history(prompt_id)):
        raise UserError("The prompt was removed from the server's queue.")
    return history[prompt_id] | {"prompt_id": prompt_id}
