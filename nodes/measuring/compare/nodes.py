from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ....profiling.findings import diagnose
from ....profiling.report import new_report, to_json, write_atomically
from ....tuning.limits import Limits
from ....tuning.setting import ORIGINAL
from ...host import outputs
from ...host.facts import describe_environment
from ...levers import presets
from ..remeasure import AlwaysMeasures
from ..sampling_setup import Setup, setup_inputs
from . import comparing, sheet
from .tuning import ModelTuning
from .variants import Variant

MOST_MODELS = 100
_MIN_PSNR, _BUDGET_S = 30.0, 600.0


def _publish(
    name: str, variants: list[Variant], rows: list[dict[str, Any]], baseline: Variant, **more: Any
) -> tuple[Path, Any, str]:
    frames = [row["worst_frame"] for row in rows if row.get("worst_frame")]
    worst = min(frames, key=lambda frame: frame["psnr"])["index"] if frames else 0
    picture = sheet.side_by_side(variants, baseline, worst)
    png, tile = sheet.with_names(picture, [variant.label for variant in variants])
    path = outputs.new_path(name, ".json")
    write_atomically(path.with_suffix(".png"), png)
    last_runs = [
        variant.runs[-1] | {"findings": diagnose(variant.runs[-1], [])} for variant in variants if variant.runs
    ]
    comparison = {"rows": rows, "sheet": path.with_suffix(".png").name, "tile": tile, **more}
    runs = sorted(last_runs, key=lambda run: run["started_at"])
    text = to_json(new_report(describe_environment(baseline.model.load_device), runs, "success", comparison=comparison))
    write_atomically(path, text)
    return path, picture, text


def _vae_input() -> Any:
    return io.Vae.Input("vae", tooltip="Decodes the pictures that are compared.")


class DynoCompare(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model = io.Model.Input(
            "model", tooltip="From any loader, through any nodes. The others are held against the first."
        )
        return io.Schema(
            node_id="DynoCompare",
            display_name="Dyno Compare",
            category="Dyno",
            description="Samples several models on the same noise, and compares their speed, memory and pictures.",
            inputs=[
                io.Autogrow.Input(
                    "models", io.Autogrow.TemplatePrefix(model, "model", min=1, max=MOST_MODELS), tooltip=model.tooltip
                ),
                _vae_input(),
                *setup_inputs(),
                io.String.Input(
                    "labels", default="", optional=True, tooltip="A name for each model socket, with commas between."
                ),
                io.Int.Input(
                    "repeats",
                    default=5,
                    min=2,
                    max=100,
                    optional=True,
                    tooltip="Timed runs of each. More give a surer result.",
                ),
                io.Float.Input(
                    "fewer_steps",
                    default=0.5,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    optional=True,
                    tooltip="Adds a row for the first model with this share of the steps. 0 leaves it out.",
                ),
            ],
            outputs=[io.Image.Output("sheet", display_name="sheet"), io.String.Output("json", display_name="json")],
            hidden=outputs.ORIGIN,
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        models: dict[str, Any],
        vae: Any,
        labels: str = "",
        repeats: int = 5,
        fewer_steps: float = 0.5,
        **sampling: Any,
    ) -> io.NodeOutput:
        outputs.require_room()
        setup = Setup(**sampling)
        # By socket, since a muted or bypassed loader leaves a gap among the models but none among the labels.
        names = {f"model{i}": label.strip() for i, label in enumerate(labels.split(","))}
        variants = [Variant(names.get(key) or key, model, setup) for key, model in models.items() if model is not None]
        if 0 < (steps := round(fewer_steps * setup.steps)) < setup.steps:
            variants.append(
                Variant(f"{variants[0].label}, {steps} steps", variants[0].model, replace(setup, steps=steps))
            )
        interleaved = comparing.run_variants(variants, vae, repeats)
        baseline = next((variant for variant in variants if not variant.problem), None)
        if baseline is None:
            raise ValueError(f"Every variant failed. The first: {variants[0].problem}")
        notes = {
            f"The first variant failed, so {baseline.label} is the baseline.": baseline is not variants[0],
            (
                "The variants ran one after another, since they cannot all stay loaded; "
                "a drift in speed would count as a difference."
            ): not interleaved,
        }
        conclusion = " ".join(note for note, holds in notes.items() if holds) or None
        rows = [variant.row(baseline) for variant in variants]
        path, picture, text = _publish(
            "compare", variants, rows, baseline, interleaved=interleaved, conclusion=conclusion
        )
        return io.NodeOutput(picture, text, ui=outputs.report_ui(path, cls.hidden))


class DynoTune(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def limit(name: str, default: float, most: float, tooltip: str) -> Any:
            return io.Float.Input(name, default=default, min=0.0, max=most, step=0.5, optional=True, tooltip=tooltip)

        return io.Schema(
            node_id="DynoTune",
            display_name="Dyno Tune",
            category="Dyno",
            description=("Finds the quickest settings that keep this model's pictures, and saves them as a preset."),
            inputs=[
                io.Model.Input(
                    "model", tooltip="With its LoRAs, and without Dyno Speed Up, Compile, Attention or Cache."
                ),
                _vae_input(),
                *setup_inputs(),
                limit(
                    "min_psnr",
                    _MIN_PSNR,
                    100.0,
                    "How alike the pictures must stay, in dB. At 35 a change is hard to see; at 25 details differ.",
                ),
                limit(
                    "max_memory_gib", 0.0, 4096.0, "The most of the card's memory that a run may take. 0 for no limit."
                ),
                limit(
                    "time_budget_s",
                    _BUDGET_S,
                    86400.0,
                    "Seconds for the whole search. Allow ten runs or more. It ends with the best that it has checked.",
                ),
                io.Boolean.Input(
                    "lossy_attention",
                    default=False,
                    optional=True,
                    tooltip="Also try 8bit and sparse attention, which are for video and large pictures.",
                ),
            ],
            outputs=[io.Model.Output(), io.String.Output("json", display_name="json")],
            hidden=outputs.ORIGIN,
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls, model: Any, vae: Any, min_psnr: float = _MIN_PSNR, max_memory_gib: float = 0.0,
        time_budget_s: float = _BUDGET_S, lossy_attention: bool = False, **sampling: Any,
    ) -> io.NodeOutput:  # fmt: skip
        outputs.require_room()
        limits = Limits(min_psnr, None, max_memory_gib or None, time_budget_s)
        tuning = ModelTuning(model, Setup(**sampling), vae, limits, lossy_attention)
        winner, variants = tuning.tune(), tuning.variants
        presets.save(preset := outputs.new_path("tuned", presets.SUFFIX), winner, model)
        more = {"conclusion": f"{tuning.conclusion(winner)} The preset is {preset.name}."}
        more |= {"winner": variants[winner].label, "preset": preset.name}
        path, _, text = _publish("tune", list(variants.values()), tuning.rows(winner), variants[ORIGINAL], **more)
        ui = outputs.report_ui(path, cls.hidden) | {"dyno_preset": [outputs.entry(preset)]}
        return io.NodeOutput(variants[winner].model, text, ui=ui)


class DynoPreset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoPreset",
            display_name="Dyno Preset",
            category="Dyno",
            description="Applies what Dyno Tune found, and warns if the GPU or the model is another.",
            inputs=[
                io.Model.Input("model", tooltip="The model that was tuned, as it went into Dyno Tune."),
                io.Combo.Input(
                    "preset",
                    options=outputs.list_saved(presets.SUFFIX),
                    tooltip="From output/dyno or the input folder.",
                ),
            ],
            outputs=[io.Model.Output()],
            has_intermediate_output=True,  # so that a run from the host's cache has its status too
        )

    @classmethod
    def validate_inputs(cls, preset: str | None = None) -> bool | str:
        return outputs.check_saved(preset)

    @classmethod
    def fingerprint_inputs(cls, preset: str | None = None, **_: Any) -> str:
        return outputs.version_of_saved(preset)

    @classmethod
    def execute(cls, model: Any, preset: str) -> io.NodeOutput:
        model, status = presets.apply(outputs.find_saved(preset), model)
        return io.NodeOutput(model, ui={"dyno_status": [*status, *outputs.namesakes(preset)]})
