"""Puts regional compilation on a model, for each of its sampling runs."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...blocks.discovery import find_blocks
from ...blocks.hooks import Depth, around_network
from ...engine import streaming
from ...host.journal import journal_of
from ...host.overlap import overlap_steps
from ...host.preferred_attention import layers_with_preferred_attention
from ...host.torch_modules import class_name
from ...host.wrappers import OVERRIDE, set_callback, set_wrapper, wrap_model_calls
from ..attention import uncompiled as attention
from ..attention.override import for_a_controlnet
from ..cache.run import decides_between_blocks
from .compiled_kind import CompileSettings
from .cuda_graphs import Graphs
from .regional import NetworkRun
from .tally import Tally

KEY = "dyno.compile"
STOCK_KEY = "torch.compile"
_CONTROLNET = "comfy.cldm.cldm.ControlNet"


def _controlnets(guider: Any) -> list[Any]:
    """The patchers of those that are UNets, each network once."""
    controls = (entry.get("control") for entries in guider.conds.values() for entry in entries or ())
    patchers = {patcher.model: patcher for control in controls if control for patcher in control.get_models()}
    device = guider.model_patcher.load_device
    return [
        each for network, each in patchers.items() if class_name(network) == _CONTROLNET and each.load_device == device
    ]


def _on_detach(patcher: Any, unpatch_all: bool) -> None:
    if unpatch_all and (graphs := getattr(patcher.model, "dyno_graphs", None)):
        graphs.release()


def compiled(source: Any, settings: CompileSettings) -> Any:
    if settings.scope == "blocks" and not find_blocks(source.get_model_object("diffusion_model")):
        raise ValueError("This model has no repeated blocks that Dyno can find. Set scope to model.")
    patcher = source.clone()
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, STOCK_KEY)
    patcher.model_options.pop("torch_compile_kwargs", None)

    def sample(executor: Any, guider: Any, sigmas: Any, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        model, device = guider.model_patcher.model, guider.model_patcher.load_device
        # A block cache decides between blocks, which one graph of the whole model cannot allow.
        by_block = decides_between_blocks(guider.model_options, executor.class_obj, len(sigmas) - 1)
        actual = replace(settings, scope="blocks") if by_block else settings
        graphs = model.dyno_graphs = getattr(model, "dyno_graphs", None) or Graphs()
        graphs.start_run()
        tally, journal = Tally(actual, graphs, device), journal_of(model)
        run, options = NetworkRun(guider.model_patcher, tally), extra_args["model_options"]["transformer_options"]
        journal.settings["compile"] = asdict(actual)
        if attention.chunked_is_the_default() and not layers_with_preferred_attention(run.network):
            options.setdefault(OVERRIDE, attention.host_attention)
        wrap_model_calls(extra_args, KEY, run.model_call)
        try:
            with ExitStack() as hooks:
                hooks.enter_context(run.sampling())
                for controlnet in _controlnets(guider):
                    its_run = NetworkRun(controlnet, tally, for_a_controlnet(options))
                    hooks.enter_context(streaming.placing_controlnet(controlnet))
                    hooks.enter_context(its_run.sampling())
                    hooks.enter_context(around_network(its_run.network, Depth.COMPILE, its_run.control_call))
                return executor(guider, sigmas, extra_args, *rest, **more)
        finally:
            journal.compile = tally.facts()
            journal.findings += tally.findings()
            graphs.end_run(device)

    streaming.add_streaming(patcher)
    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
    set_callback(patcher, CallbacksMP.ON_DETACH, KEY, _on_detach)
    overlap_steps(patcher)
    return patcher
