"""What "Speed up this workflow" and "Tune this workflow" ask for. They take workflows and limits alone."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ....tuning.limits import Limits
from ....tuning.tuner import Tuner
from ....workflows.errors import UserError, unforeseen
from ....workflows.files import checked_workflow, is_editors
from ....workflows.graph import Graph
from ....workflows.speed_up import sped_up
from ....workflows.workflow import Workflow
from ...host.own_queue import node_types
from . import references
from .files import files_of
from .in_background import BackgroundTuning
from .signals import NO_LPIPS, has_lpips

_LIMITS = {
    "min_psnr": "The lowest PSNR",
    "max_lpips": "The highest LPIPS",
    "max_memory_gib": "The peak memory",
    "budget_s": "The time budget",
}


async def _body(request: web.Request, *keys: str) -> dict[str, Any]:
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or body.keys() - set(keys):
        raise UserError(f"Send a JSON object with nothing but {', '.join(keys)}.")
    return body


def _limits(given: Any) -> Limits:
    if not isinstance(given, dict) or given.keys() - _LIMITS.keys():
        raise UserError(f"The limits are {', '.join(sorted(_LIMITS))}.")
    for name, value in given.items():
        if type(value) not in (int, float) or not (0 < value < math.inf or (name, value) == ("min_psnr", 0)):
            or_none = "" if name == "min_psnr" else " Leave it empty for no limit."
            raise UserError(f"{_LIMITS[name]} must be a number above 0.{or_none}")
    if "max_lpips" in given and not has_lpips():
        raise UserError(NO_LPIPS)
    return Limits(**given)


class _Routes:
    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.tuning: BackgroundTuning | None = None  # the last one. Two at once would spoil each other's times

    async def speed_up(self, request: web.Request) -> Any:
        saved = checked_workflow((await _body(request, "workflow")).get("workflow"), "This workflow")
        if not is_editors(saved):
            raise UserError("Send the workflow as the editor saves it.")
        types = await node_types(self.instance, request)
        result, notes = await asyncio.to_thread(lambda: sped_up(Workflow(saved, types, strict=False)))
        return {"workflow": result.saved, "notes": notes}

    async def start(self, request: web.Request) -> Any:
        """`prompt` is the editor's own export of the workflow, which knows other packs' widgets."""
        body, types = await _body(request, "workflow", "prompt", "limits"), await node_types(self.instance, request)
        limits, saved = _limits(body.get("limits", {})), checked_workflow(body.get("workflow"), "This workflow")
        exported = checked_workflow(body["prompt"], "This workflow") if "prompt" in body else None
        workflow = await asyncio.to_thread(Workflow, saved, types, exported)
        workflow.require_nodes(request.host)
        tuner = await asyncio.to_thread(Tuner, workflow, limits)
        if self.tuning and not self.tuning.task.done():
            raise UserError("Another tuning is running on this server. Wait for it, or cancel its prompt in the queue.")
        self.tuning = BackgroundTuning(self.instance, tuner, self.tuning)
        return {"id": self.tuning.id}

    def _named(self, request: web.Request) -> BackgroundTuning:
        if self.tuning is None or self.tuning.id != request.match_info["id"]:
            raise UserError("The server no longer has this tuning: it was restarted, or has begun another.")
        return self.tuning

    async def progress(self, request: web.Request) -> Any:
        return self._named(request).describe()

    async def cancel(self, request: web.Request) -> Any:
        tuning = self._named(request)
        tuning.task.cancel()
        await asyncio.wait([tuning.task])
        return tuning.describe()

    async def files(self, request: web.Request) -> Any:
        prompt = checked_workflow((await _body(request, "prompt")).get("prompt"), "This prompt")
        graph = Graph(prompt, await node_types(self.instance, request))
        return (await asyncio.to_thread(files_of, graph))._asdict()

    async def forget(self, request: web.Request) -> Any:
        await asyncio.to_thread(references.forget, (await _body(request, "session")).get("session"))
        return {}


def _answering(handle: Callable[[web.Request], Awaitable[Any]]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def answer(request: web.Request) -> web.Response:
        try:
            return web.json_response(await handle(request))
        except UserError as problem:
            return web.json_response({"problem": str(problem)}, status=400)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as fault:
            return web.json_response({"problem": unforeseen(fault)}, status=400)

    return answer


def add_routes(instance: Any) -> None:
    routes = _Routes(instance)
    instance.routes.post("/dyno/speed_up")(_answering(routes.speed_up))
    instance.routes.post("/dyno/tuning")(_answering(routes.start))
    instance.routes.post("/dyno/tuning/forget")(_answering(routes.forget))
    instance.routes.post("/dyno/tuning/files")(_answering(routes.files))
    instance.routes.get("/dyno/tuning/{id}")(_answering(routes.progress))
    instance.routes.post("/dyno/tuning/{id}/cancel")(_answering(routes.cancel))
