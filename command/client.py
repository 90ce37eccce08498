"""Runs prompts on a ComfyUI server through its public HTTP API."""

from __future__ import annotations

import asyncio
import contextlib
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp

from ..profiling.prompt_marker import report_name
from ..profiling.report import Report
from ..tuning.checkpoint import Files
from ..workflows.answers import rejection
from ..workflows.errors import ServerLost, UserError
from ..workflows.files import Saved
from ..workflows.graph import Prompt
from ..workflows.node_inputs import with_replaced
from ..workflows.workflow import Workflow
from . import answers
from .address import Address, parse_address
from .connection import Connection, NotFound, patiently
from .text import warn

Progress = Callable[[int, int], None]
_POLL_SECONDS = 1.0
_BRIEF_SECONDS = 3.0  # for what we can do without: the WebSocket, and cancelling on a server that may be frozen


class Client:
    def __init__(self, url: str | Address, session: aiohttp.ClientSession) -> None:
        self._http = Connection(parse_address(url) if isinstance(url, str) else url, session)
        self.url = self._http.url
        self.may_be_running = False  # a prompt of ours that could not be cancelled
        self._has_socket = True

    async def node_types(self) -> dict[str, Any]:
        types = await self._http.ask("/object_info", answers.is_node_types)
        with contextlib.suppress(NotFound):  # a proxy may pass only some routes
            return with_replaced(types, await self._http.ask("/node_replacements", answers.is_replacements))
        return types

    def opened(self, saved: Saved, node_types: dict[str, Any]) -> Workflow:
        """As this server's nodes have it read."""
        workflow = Workflow(saved, node_types)
        workflow.require_nodes(self.url)
        for warning in workflow.warnings:
            warn(warning)
        return workflow

    async def gpu(self) -> str:
        """Equal for servers whose times can be pooled."""
        with contextlib.suppress(ServerLost):
            match await self._http.ask_once("/system_stats", lambda _: True):
                case {"devices": [{"name": str(name)}, *_]}:
                    return re.sub(r"^\w+:\d+ | : \w*$", "", name)
        return self.url

    async def unload(self) -> None:
        await self._http.tell("/free", {"unload_models": True, "free_memory": True})

    async def files_of(self, prompt: Prompt) -> Files:
        try:
            return Files(**await self._http.ask("/dyno/tuning/files", answers.is_files, {"prompt": prompt}))
        except NotFound:
            raise UserError(f"The server at {self.url} has an older Dyno. Update ComfyUI-Dyno there.") from None

    async def forget_prompt(self, prompt_id: str) -> None:
        await self._http.tell("/history", {"delete": [prompt_id]})

    async def forget_references(self, session: str) -> None:
        await self._http.tell("/dyno/tuning/forget", {"session": session})

    async def _cancel(self, prompt_id: str, sending: asyncio.Future[Any]) -> None:
        """This prompt alone, whether it is waiting, running or still on its way."""

        async def ask() -> None:
            await asyncio.wait([sending], timeout=_BRIEF_SECONDS / 2)
            sending.cancel()
            await self._http.tell("/queue", {"delete": [prompt_id]})
            await self._http.tell("/interrupt", {"prompt_id": prompt_id})

        try:
            await asyncio.wait_for(ask(), _BRIEF_SECONDS)
        except (ServerLost, asyncio.TimeoutError):
            self.may_be_running = True

    async def _look_up(self, prompt_id: str) -> tuple[bool, dict[str, Any] | None]:
        """Whether the prompt is in the queue, and its entry in the history."""
        queue = await self._http.ask("/queue", answers.is_queue)  # first: the history is written as a prompt leaves it
        history = await self._http.ask(f"/history/{prompt_id}", answers.is_history)
        queued = any(item[1] == prompt_id for item in queue["queue_running"] + queue["queue_pending"])
        return queued, history.get(prompt_id)

    async def _send(self, workflow: Prompt, prompt_id: str) -> None:
        body, tried = {"prompt": workflow, "client_id": prompt_id, "prompt_id": prompt_id}, False

        async def once() -> dict[str, Any]:
            nonlocal tried
            try:
                if tried and any(await self._look_up(prompt_id)):  # only its receipt was lost: it must not run twice
                    return {}
            except ServerLost as fault:
                raise ServerLost(str(fault)) from None  # that was tried often enough
            tried = True
            return await self._http.ask_once("/prompt", answers.is_receipt, body)

        answer = await patiently(once)
        if answer.get("error") or answer.get("node_errors"):
            raise UserError(rejection(answer))

    async def _listen(self, prompt_id: str, progress: Progress, ready: asyncio.Event, ended: asyncio.Event) -> None:
        """Shows progress and shortens the wait. Polling does the rest, so a proxy need not pass WebSockets."""
        socket = None
        try:
            if self._has_socket:
                socket = await asyncio.wait_for(self._http.open_socket(clientId=prompt_id), _BRIEF_SECONDS)
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError):
            self._has_socket = False
        finally:
            ready.set()
        if socket is None:
            return
        try:
            async for message in socket:
                with contextlib.suppress(ValueError):
                    # The server tells everyone about a prompt that was queued without a client's id.
                    match message.json() if message.type is aiohttp.WSMsgType.TEXT else None:
                        case {"type": "progress", "data": {"prompt_id": whose, "value": step, "max": total}}:
                            if whose == prompt_id:
                                progress(step, total)
                        case {"type": "executing", "data": {"prompt_id": whose, "node": None}} if whose == prompt_id:
                            ended.set()
        finally:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(socket.close(), 0.5)

    async def _wait(self, prompt_id: str, ended: asyncio.Event) -> dict[str, Any]:
        missed = 0
        while missed < 2:  # an empty history may be a proxy's slip
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(ended.wait(), _POLL_SECONDS)
            ended.clear()
            queued, history = await self._look_up(prompt_id)
            if history:
                return history
            missed = 0 if queued else missed + 1
        raise UserError("The prompt was removed from the server's queue, or the server was restarted.")

    async def run(self, prompt: Prompt, progress: Progress = lambda *_: None) -> dict[str, Any]:
        """Queues the workflow, and gives its entry in the history, with its `prompt_id`."""
        prompt_id, ready, ended = str(uuid.uuid4()), asyncio.Event(), asyncio.Event()
        listening = asyncio.ensure_future(self._listen(prompt_id, progress, ready, ended))
        sending = None
        try:
            await ready.wait()
            await asyncio.shield(sending := asyncio.ensure_future(self._send(prompt, prompt_id)))
            return await self._wait(prompt_id, ended) | {"prompt_id": prompt_id}
        except BaseException:  # after a refusal too: the server runs whichever outputs are valid
            if sending is not None:
                await self._cancel(prompt_id, sending)
            raise
        finally:
            listening.cancel()
            await asyncio.gather(listening, *filter(None, [sending]), return_exceptions=True)

    async def download(self, file: dict[str, str]) -> bytes:
        return await self._http.download("/view", **_place(file))

    async def save(self, file: dict[str, Any], to: Path) -> None:
        await self._http.save("/view", to, file["bytes"], **_place(file))

    async def report(self, file: dict[str, str]) -> Report:
        """Of a prompt that has ended."""
        with contextlib.suppress(NotFound):
            report = await self._http.ask("/view", answers.is_report, **_place(file))
            if report["status"] != "running":
                return report
        raise UserError(
            f"The server at {self.url} ran the prompt but could not write its report: its output folder is full or "
            "read-only, and its log says which. If it is neither, update ComfyUI-Dyno there."
        )

    async def reports(self, history: dict[str, Any]) -> list[Report]:
        return [await self.report(file) for _, file in report_files(history)]

    async def unsampled_report(self, history: dict[str, Any]) -> Report:
        name = report_name(history["prompt_id"])
        return await self.report({"filename": name, "subfolder": "dyno", "type": "output"})


def _place(file: dict[str, str]) -> dict[str, str]:
    return {key: str(file.get(key, "")) for key in ("filename", "subfolder", "type")}


def report_files(history: dict[str, Any]) -> list[tuple[str, dict[str, str]]]:
    """Each with the node that wrote it."""
    return [(node, file) for node, output in history["outputs"].items() for file in output.get("dyno_report", ())]


def new_session() -> aiohttp.ClientSession:
    # A server that is compiling can keep us waiting, so only connecting has a short limit.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)
    # Each queued prompt holds a WebSocket, which must not keep the others from asking.
    return aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0))
