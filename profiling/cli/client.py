"""Talks to a ComfyUI server through its public HTTP API."""

from __future__ import annotations

import asyncio
import contextlib
import json
import uuid
from collections.abc import Callable
from typing import Any

import aiohttp

from ..report import Report
from .errors import UserError
from .workflow import PROFILER, Workflow

Progress = Callable[[int, int], None]
_POLL_SECONDS = 1.0


class ServerLost(UserError):
    pass


def _rejection(answer: dict[str, Any]) -> str:
    faults = [
        f"node {node_id} ({node.get('class_type')}): {fault.get('message')}: {str(fault.get('details'))[:300]}"
        for node_id, node in (answer.get("node_errors") or {}).items()
        for fault in node.get("errors", ())
    ]
    error = answer.get("error")
    text = faults[0] if faults else str(error.get("message") if isinstance(error, dict) else error)
    remedy = (
        " If that is a model, put it in the server's models folder, or choose another with --set."
        if "not in" in text
        else ""
    )
    return f"The server refused the workflow: {text.rstrip('.')}.{remedy}"


def failure(history: dict[str, Any]) -> str | None:
    for kind, detail in history["status"]["messages"]:
        if kind == "execution_error":
            return f"Node {detail['node_id']} ({detail['node_type']}) failed: {detail['exception_message'].strip()}"
        if kind == "execution_interrupted":
            return "The run was cancelled on the server."
    return None


class Client:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url, self._session = (url if "://" in url else f"http://{url}").rstrip("/"), session

    def _lost(self, fault: BaseException) -> ServerLost:
        reason = str(getattr(fault, "strerror", None) or fault) or type(fault).__name__
        return ServerLost(
            f"No ComfyUI server answers at {self.url} ({reason}). Start it, or name another with --server."
        )

    async def request(self, path: str, body: Any = None, **query: str) -> Any:
        try:
            async with self._session.request(
                "GET" if body is None else "POST", self.url + path, json=body, params=query
            ) as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as fault:
            raise self._lost(fault) from None
        try:
            if reply.status in (200, 400):
                return json.loads(text or "null")
        except ValueError:
            pass
        raise ServerLost(
            f"{self.url}{path} gave an answer that is not ComfyUI's (HTTP {reply.status}). Check --server."
        )

    async def node_types(self, workflow: Workflow) -> dict[str, Any]:
        known = await self.request("/object_info")
        if missing := sorted(
            {node["class_type"] for node in workflow.values()} - known.keys() | {PROFILER} - known.keys()
        ):
            pack = "ComfyUI-Dyno" if all(name.startswith("Dyno") for name in missing) else "the pack that has it"
            raise UserError(
                f"The server at {self.url} has no node {', '.join(missing)}. Install {pack}, and restart it."
            )
        return known

    async def cancel(self, prompt_id: str) -> None:
        """This prompt alone, whether it is waiting or running."""
        with contextlib.suppress(UserError):
            await self.request("/queue", {"delete": [prompt_id]})
            await self.request("/interrupt", {"prompt_id": prompt_id})

    async def _wait(
        self, socket: aiohttp.ClientWebSocketResponse, prompt_id: str, progress: Progress
    ) -> dict[str, Any]:
        while True:
            try:
                message = await socket.receive(timeout=_POLL_SECONDS)
                if message.type is aiohttp.WSMsgType.BINARY:
                    continue
                if message.type is aiohttp.WSMsgType.TEXT:
                    event = message.json()
                    if event["type"] == "progress":
                        progress(event["data"]["value"], event["data"]["max"])
                    if event["type"] != "executing" or event["data"].get("node") is not None:
                        continue
                else:  # the socket has closed, and HTTP will tell whether the server has too
                    await asyncio.sleep(_POLL_SECONDS)
            except asyncio.TimeoutError:
                pass
            queue = await self.request("/queue")  # before the history, which is written as a prompt leaves it
            if history := (await self.request(f"/history/{prompt_id}")).get(prompt_id):
                return history
            if all(item[1] != prompt_id for items in queue.values() for item in items):
                raise UserError("The prompt was removed from the server's queue before it ran.")

    async def run(self, workflow: Workflow, progress: Progress = lambda *_: None) -> dict[str, Any]:
        """Queues the workflow, and gives its entry in the history."""
        prompt_id = str(uuid.uuid4())
        try:
            async with self._session.ws_connect(
                f"{self.url}/ws", params={"clientId": prompt_id}, max_msg_size=0
            ) as socket:
                answer = await self.request(
                    "/prompt", {"prompt": workflow, "client_id": prompt_id, "prompt_id": prompt_id}
                )
                if answer.get("error") or answer.get("node_errors"):
                    await self.cancel(prompt_id)  # the server runs whichever outputs are valid
                    raise UserError(_rejection(answer))
                return await self._wait(socket, prompt_id, progress)
        except aiohttp.ClientError as fault:
            raise self._lost(fault) from None
        except asyncio.CancelledError:
            await self.cancel(prompt_id)
            raise

    async def reports(self, history: dict[str, Any]) -> list[Report]:
        files = [file for output in history["outputs"].values() for file in output.get("dyno_report", ())]
        return [
            await self.request("/view", **{key: file[key] for key in ("filename", "subfolder", "type")})
            for file in files
        ]


def new_session() -> aiohttp.ClientSession:
    # A server that is compiling can keep us waiting, so only connecting has a short limit.
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600))
