"""`dyno doctor`: has a server run the Dyno Doctor node, since only the server knows what its own Python can do."""

from __future__ import annotations

from ..workflows.answers import failure
from ..workflows.errors import UserError
from .address import Address
from .client import Client, new_session

NODE = "DynoDoctor"


async def examine(address: Address) -> str:
    async with new_session() as session:
        client = Client(address, session)
        if NODE not in await client.node_types():
            raise UserError(
                f"The server at {client.url} has no Dyno Doctor node. Install or update ComfyUI-Dyno there. "
                "If it is there, the server's log says why it did not load."
            )
        history = await client.run({"1": {"class_type": NODE, "inputs": {}}})
    match history["outputs"]:
        case {"1": {"text": [str(text)]}}:
            return text
    raise UserError(failure(history) or "The server ran Dyno Doctor and gave no table. Its log says why.")
