"""ComfyUI-Dyno: quantised diffusion models, speed levers and a profiler."""

from typing import Any

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    # Imported here so that the `dyno` command and the profiling library start without ComfyUI.
    from .nodes.extension import DynoExtension

    return DynoExtension()
