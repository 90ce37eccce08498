"""HTTP to one server. What a proxy or a busy network may get wrong once is asked for again."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from ..profiling.report import replacing
from ..workflows.errors import ServerLost, UserError
from .address import Address

T = TypeVar("T")
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)  # seconds between tries
_FEW = 4  # of those, for a fault that seldom passes


class NotFound(ServerLost):
    pass


class Refused(ServerLost):
    """Waiting would not help."""


class Connection:
    def __init__(self, address: Address, session: aiohttp.ClientSession) -> None:
        self.address, self.url, self._session = address, address.url, session
        self._has_answered = False

    def _lost(self, fault: BaseException) -> ServerLost:
        # Only this kind's text is sure to be free of the whole URL, with its query.
        reason = str(fault) if isinstance(fault, aiohttp.ClientConnectorError) else type(fault).__name__
        waited = isinstance(fault, asyncio.TimeoutError)
        return ServerLost(
            f"No ComfyUI server answers at {self.url} ({reason}). Start it, or name another with --server.",
            _FEW if self._has_answered and not waited else 0,
        )

    def _odd(self, path: str, status: int) -> ServerLost:
        said = f"{self.url}{path} gave an answer that is not ComfyUI's (HTTP {status})."
        if status in (401, 403, 407):
            return Refused(f'{said} It wants a login: give USER:PASSWORD@ in --server, or --header "NAME: VALUE".')
        if 300 <= status < 400:
            return Refused(f"{said} It redirects, which could give your secrets away. Name its final address.")
        if status in (408, 429) or status >= 500:
            return ServerLost(f"{said} Check the server and its proxy.", len(PAUSES) if self._has_answered else _FEW)
        return (NotFound if status in (404, 405) else ServerLost)(f"{said} Check --server.", _FEW * self._has_answered)

    async def _send(
        self, path: str, body: Any, query: dict[str, str], take: Callable[[bytes], object] | None = None
    ) -> tuple[int, bytes]:
        """With `take`, the answer goes there in pieces."""
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                params=dict(self.address.query) | query,
                headers=self.address.headers,
                allow_redirects=not self.address.headers,
            ) as reply:
                if take is None:
                    return reply.status, await reply.read()
                async for piece in reply.content.iter_chunked(1 << 20):
                    take(piece)
                return reply.status, b""
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as fault:
            raise self._lost(fault) from None

    async def ask_once(self, path: str, is_right: Callable[[Any], object], body: Any = None, **query: str) -> Any:
        """`is_right` says whether the answer has the shape of ComfyUI's."""
        status, data = await self._send(path, body, query)
        try:
            answer = json.loads(data or b"null")
        except (ValueError, RecursionError):
            raise self._odd(path, status) from None
        if (status != 200 and (status, path) != (400, "/prompt")) or not is_right(answer):
            raise self._odd(path, status)
        self._has_answered = True
        return answer

    async def ask(self, path: str, is_right: Callable[[Any], object], body: Any = None, **query: str) -> Any:
        return await patiently(lambda: self.ask_once(path, is_right, body, **query))

    async def tell(self, path: str, body: Any) -> None:
        await self.ask(path, lambda _: True, body)

    async def download(self, path: str, **query: str) -> bytes:
        async def once() -> bytes:
            status, data = await self._send(path, None, query)
            if status != 200:
                raise self._odd(path, status)
            return data

        return await patiently(once)

    async def save(self, path: str, to: Path, size: int, **query: str) -> None:
        """For a file that may be larger than memory."""

        async def once() -> None:
            with replacing(to) as partial, partial.open("wb") as file:
                status, _ = await self._send(path, None, query, file.write)
                if status != 200:
                    raise self._odd(path, status)
                if file.tell() != size:
                    raise ServerLost(f"{self.url} sent {file.tell():,} of {size:,} bytes. Check its proxy.", _FEW)

        try:
            await patiently(once)
        except OSError as fault:
            raise UserError(f"{to} cannot be written: {fault.strerror}. The file is still on the server.") from None

    async def open_socket(self, **query: str) -> aiohttp.ClientWebSocketResponse:
        return await self._session.ws_connect(
            f"{self.url}/ws", params=dict(self.address.query) | query, headers=self.address.headers, max_msg_size=0
        )


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    for tried, pause in enumerate(PAUSES):
        try:
            return await attempt()
        except ServerLost as fault:
            if tried >= fault.retries:
                raise
        await asyncio.sleep(pause)
    return await attempt()
