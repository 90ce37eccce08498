"""A server's address as people paste it, with its secrets set apart so that nothing can print them."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from ..workflows.errors import UserError

_FORM = "Write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with a password's / ? # as %2F %3F %23."


@dataclass(frozen=True)
class Address:
    url: str  # the only part that is ever shown or saved
    query: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # some proxies take a token there
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)


def _header(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"\s*([\w!#$%&'*+.^`|~-]+)\s*:\s*([!-~][ -~\t]*?)\s*", text, re.ASCII)):
        raise UserError('A --header is not "NAME: VALUE" on one line. Quote it, and check that its value is not empty.')
    return found[1], found[2]


def parse_address(text: str, headers: Sequence[str] = ()) -> Address:
    """Its messages never repeat the text: where it cannot be split, any part may be a password."""
    text, pairs = text.strip(), [_header(header) for header in headers]
    try:
        parts = urlsplit(text if re.match(r"\w+://", text) else f"http://{text}")
        cut_password = ":" in parts.netloc and "@" in parts.path + parts.query + parts.fragment
        if cut_password or parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise UserError(f"A --server is not an address. {_FORM}") from None
    user, _, host = parts.netloc.rpartition("@")
    if user:
        if any(name.lower() == "authorization" for name, _ in pairs):
            raise UserError("A --server holds a user name, and a --header is Authorization. Give one of the two.")
        login = unquote(user if ":" in user else f"{user}:")
        pairs.append(("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}"))
    return Address(f"{parts.scheme}://{host}{parts.path.rstrip('/')}", tuple(parse_qsl(parts.query)), tuple(pairs))
