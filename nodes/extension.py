from __future__ import annotations

from threading import Thread

import folder_paths
import server
from comfy_api.latest import ComfyAPI, ComfyExtension, io

from .demo.nodes import DynoDemoModel
from .host.cache_folder import VERDICTS, open_cache_folder
from .host.numbered_files import remove_abandoned_parts
from .host.store import Store
from .kernels.selfcheck import keep_verdicts_in
from .levers.attention.node import DynoAttention
from .levers.cache.node import DynoCache
from .levers.compile.node import DynoCompile
from .levers.save_image.node import DynoSaveImage
from .levers.speed_up.node import DynoSpeedUp
from .levers.vae.node import DynoFastVAE
from .loading.loader_nodes import DynoLoadCheckpoint, DynoLoadModel, DynoLoadTextEncoder
from .making.nodes import DynoCalibrate, DynoQuantize, DynoQuantizeCheck, DynoSaveModel
from .measuring.compare.nodes import DynoCompare, DynoPreset, DynoTune
from .measuring.doctor.node import DynoDoctor
from .measuring.inspect.nodes import DynoCapture, DynoLayerBench, DynoReplay
from .measuring.profiler.node_clock import PromptEvents
from .measuring.profiler.nodes import DynoProfiler, DynoReport
from .measuring.remeasure import forget_change_markers
from .measuring.tuning.node import DynoTuneTrial
from .measuring.tuning.routes import add_routes

NODES = [
    DynoSpeedUp,
    DynoLoadModel,
    DynoLoadCheckpoint,
    DynoLoadTextEncoder,
    DynoQuantize,
    DynoCalibrate,
    DynoSaveModel,
    DynoQuantizeCheck,
    DynoCompile,
    DynoAttention,
    DynoCache,
    DynoFastVAE,
    DynoSaveImage,
    DynoProfiler,
    DynoReport,
    DynoLayerBench,
    DynoCapture,
    DynoReplay,
    DynoCompare,
    DynoTune,
    DynoTuneTrial,
    DynoPreset,
    DynoDoctor,
    DynoDemoModel,
]


class DynoExtension(ComfyExtension):
    async def on_load(self) -> None:
        await ComfyAPI().caching.register_provider(PromptEvents())
        if instance := getattr(
            server.PromptServer, "instance", None
        ):  # there is none when nodes are loaded by a script
            instance.add_on_prompt_handler(forget_change_markers)
            add_routes(instance)
            Thread(target=remove_abandoned_parts, args=[folder_paths.get_output_directory()], daemon=True).start()
            keep_verdicts_in(Store(open_cache_folder() / VERDICTS))

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return list(NODES)
