from __future__ import annotations

from typing import Any

from comfy_api.latest import io


def model_input() -> Any:
    return io.Model.Input("model", tooltip="Any model. It can come before or after LoRAs and Dyno's other nodes.")
