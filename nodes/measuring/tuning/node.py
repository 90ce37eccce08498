from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ....workflows.trial import IDENTICAL_DB, MOST_OUTPUTS, NO_REFERENCE, TRIAL
from ...levers import obstacles
from ..profiler.node_clock import NodeClock
from . import references
from .previews import side_by_side
from .signals import NO_LPIPS, has_lpips, signals_of, worst_lpips, worst_psnr


def _cost() -> dict[str, Any]:
    """Of the prompt so far. It is taken first, so that comparing is no part of it."""
    if (clock := NodeClock.current) is None:
        raise RuntimeError("This ComfyUI does not tell Dyno when nodes run. Update ComfyUI-Dyno.")
    ms: dict[str, float] = defaultdict(float)
    for node, spent in clock.times.items():
        ms[clock.graph.get_real_node_id(node)] += spent  # a loop's nodes count for the one that made them
    peak = clock.peak.highest
    return {"ms": dict(ms), "peak_bytes": peak["device_bytes"] or peak["process_bytes"], **clock.preparation()}


def _to_examine(name: str, kind: Any) -> Any:
    one = kind.Input(name, tooltip="The answer says which levers cannot act on it.")
    many = io.Autogrow.TemplatePrefix(one, name, min=0, max=MOST_OUTPUTS)
    return io.Autogrow.Input(f"{name}s", many, optional=True, tooltip=one.tooltip)


def _obstacles(given: dict[str, list[Any]] | None, find: Callable[[Any], dict[str, str]]) -> list[dict[str, str]]:
    return [find(values[0]) for values in (given or {}).values()]


class DynoTuneTrial(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        output = io.AnyType.Input("output", tooltip="Pictures, masks, a video, sound or a latent.")
        outputs = io.Autogrow.TemplatePrefix(output, "output", min=1, max=MOST_OUTPUTS)
        return io.Schema(
            node_id=TRIAL,
            display_name="Dyno Tune Trial",
            category="Dyno",
            description="For tuning, calibrating and warming. It takes the place of a workflow's saving nodes.",
            inputs=[
                io.Autogrow.Input("outputs", outputs, tooltip=output.tooltip),
                io.String.Input("reference", tooltip="Names the tuning and the seed. Empty compares nothing."),
                io.Boolean.Input("original", tooltip="Keeps the outputs as the reference, if there is none yet."),
                io.Boolean.Input("lpips", tooltip="Measures LPIPS too."),
                io.Boolean.Input("previews", tooltip="Sends samples of the outputs back."),
                _to_examine("model", io.Model),
                _to_examine("vae", io.Vae),
            ],
            is_input_list=True,
            is_output_node=True,
            is_dev_only=True,
        )

    @classmethod
    def validate_inputs(
        cls, lpips: list[bool], outputs: Any = None, models: Any = None, vaes: Any = None
    ) -> bool | str:
        return not lpips[0] or has_lpips() or NO_LPIPS

    @classmethod
    def execute(
        cls, outputs: dict[str, list[Any]], reference: list[str], original: list[bool], lpips: list[bool],
        previews: list[bool], models: dict[str, list[Any]] | None = None, vaes: dict[str, list[Any]] | None = None,
    ) -> io.NodeOutput:  # fmt: skip
        cost = _cost()
        if not reference[0]:
            batches = (value for values in outputs.values() for value in values if isinstance(value, Tensor))
            pictures_made = sum(len(batch) for batch in batches if batch.ndim == 4)
            return io.NodeOutput(ui={"dyno_trial": [cost | {"pictures": pictures_made}]})
        path = references.path_of(reference[0])
        signals = [signal for values in outputs.values() for value in values for signal in signals_of(value)]
        if not signals:
            raise ValueError("The workflow's outputs are empty.")
        if not path.exists():
            if not original[0]:
                raise FileNotFoundError(NO_REFERENCE)
            references.save(path, [signal.values for signal in signals])
        if len(expected := references.load(path)) != len(signals):
            raise ValueError(f"There are {len(signals)} outputs, and the original has {len(expected)}.")
        pairs = list(zip(signals, expected, strict=True))
        found: dict[str, Any] = {"psnr": min(IDENTICAL_DB, *(worst_psnr(*pair) for pair in pairs)), "lpips": None}
        if lpips[0]:
            if not (pictures := [(ours.values, theirs) for ours, theirs in pairs if ours.kind == "pictures"]):
                raise ValueError("LPIPS is for pictures, and this workflow makes none. Leave that limit out.")
            found["lpips"] = max(worst_lpips(*pair) for pair in pictures)
        found["previews"] = side_by_side(pairs) if previews[0] else []
        found |= {"models": _obstacles(models, obstacles.of_model), "vaes": _obstacles(vaes, obstacles.of_vae)}
        return io.NodeOutput(ui={"dyno_trial": [cost | found]})
