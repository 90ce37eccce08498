"""The Dyno Tune node's front on the one search: it samples in the node itself, with the levers that a preset holds."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from ....tuning import outcome
from ....tuning.bench import Bench
from ....tuning.checkpoint import Checkpoint, Files
from ....tuning.levers import LEVERS, QUALITIES, Choice, compute
from ....tuning.limits import Limits, Run
from ....tuning.search import Search
from ....tuning.setting import ORIGINAL, Menu, Setting, acting_parts, distinct
from ....workflows.errors import UserError
from ....workflows.trial import IDENTICAL_DB
from ...levers import obstacles, presets
from ..progress import Progress
from ..sampling_setup import Setup
from ..tuning.signals import signals_of, worst_psnr
from .variants import Variant, time_figures

_USUAL_RUNS = 60


def _other_compute(model: Any) -> Choice | None:
    """The compute mode that would take other paths than the model does now, if there is one."""
    if not obstacles.packed_layers(model):
        return None
    engine, modes = model.model.dyno_engine, map(compute, ("fast", "exact"))
    now = engine.plan_for(model).paths
    return next(
        (mode for mode in modes if engine.plan_for(presets.applied(ORIGINAL.plus(mode), model)).paths != now), None
    )


def _menu(model: Any, lossy_attention: bool) -> Menu:
    hindered, other = obstacles.of_model(model), _other_compute(model)

    def acts(choice: Choice) -> bool:
        if choice.lever == "attention" and choice.lossy:
            return lossy_attention and "max_error" in choice.inputs and choice.need not in hindered
        return choice.lever in presets.NODES and choice.need not in hindered

    def speed_up(quality: str) -> Setting:
        is_fast = other == compute("fast") and quality in LEVERS["products"].speed_up
        return ORIGINAL.plus(*acting_parts(quality, acts), *([other] if other and is_fast else []))

    ladders = [ladder for lever in LEVERS.values() for ladder in lever.ladders if acts(ladder[0])]
    return Menu(distinct(map(speed_up, QUALITIES)), [*ladders, *([(other,)] if other else [])])


def _at_once(work: Coroutine[Any, Any, Setting]) -> Setting:
    """A node that awaited would let the host run other nodes beside the timed runs. With one server nothing waits."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("The search waited.")


class ModelTuning:
    def __init__(self, model: Any, setup: Setup, vae: Any, limits: Limits, lossy_attention: bool) -> None:
        self.model, self.setup, self.vae = model, setup, vae
        self.variants: dict[Setting, Variant] = {}
        self._references: dict[int, Any] = {}
        self._progress, self._doing = Progress(_USUAL_RUNS), ""
        (checkpoint := Checkpoint()).open(None, Files("", 0.0))
        bench = Bench([self], limits, checkpoint, self._announce)
        self.search = Search(bench, lambda: _menu(model, lossy_attention), limits, self._announce)

    def _announce(self, doing: str) -> None:
        self._doing = doing

    def _variant(self, setting: Setting) -> Variant:
        if setting not in self.variants:
            variant = self.variants[setting] = Variant(presets.name_of(setting), self.model, self.setup)
            try:
                variant.model = presets.applied(setting, self.model)
            except (ValueError, RuntimeError) as refusal:
                variant.problem = str(refusal)
        return self.variants[setting]

    async def run(self, setting: Setting, seed: int, previews: bool) -> Run:
        spent, budget = self.search.clock() - self.search.started, self.search.limits.budget_s or 0.0
        rows = [row for row in outcome.rows(self.search) if row["problem"] or row["speedup"]]
        tried = [f"{row['label']}: " + (row["problem"] or f"{row['speedup']:.2f}×") for row in rows]
        text = f"{self._doing} ({spent:.0f} s of at most {budget:.0f} s)"
        self._progress.next_run(text, tried, spent / budget if budget else 0.0)
        variant = self._variant(setting)
        variant.sample(self.vae, self.setup.seed + seed)
        if variant.problem:
            return Run(seed, problem=variant.problem)
        # Only the first seed's pictures are shown, and a video's are large.
        (ours,) = signals_of(
            variant.pictures.pop(self.setup.seed + seed) if seed else variant.pictures[self.setup.seed]
        )
        psnr = min(IDENTICAL_DB, worst_psnr(ours, self._references.setdefault(seed, ours.values)))
        ms = variant.times[-1]
        return Run(seed, psnr, None, variant.peak_bytes or variant.model.model_size(), ms, ms)

    def tune(self) -> Setting:
        try:
            return _at_once(self.search.run())
        except UserError as problem:
            raise ValueError(str(problem).replace("workflow", "model")) from None

    def rows(self, winner: Setting) -> list[dict[str, Any]]:
        """As Dyno Compare's, with the search's figures."""
        baseline, found = self.variants[ORIGINAL], []
        figures = {row["label"]: row for row in outcome.rows(self.search, winner)}
        for setting, variant in self.variants.items():
            row, judged = variant.row(baseline, timed=False), figures[str(setting)]
            if not variant.problem:
                row |= {"problem": judged["problem"], "identical": judged["identical"]}
                row["psnr"] = None if judged["identical"] else judged["psnr"]
                if judged["ms"]:  # as there, times are shares of the baseline's mean
                    evidence, baseline_ms = self.search.tried.get(setting), judged["ms"] * judged["speedup"]
                    times = [baseline_ms * share for share in evidence.shares] if evidence else variant.times[1:]
                    row |= time_figures(evidence.difference if evidence else None, times)
                    row |= {"baseline_ms": baseline_ms} | {key: judged[key] for key in ("ms", "speedup_interval")}
                    if evidence and evidence.pays:  # a large gain shows in fewer runs than an interval takes
                        row |= {"verdict": "faster", "verdict_text": "faster"}
            found.append(row)
        return found

    def conclusion(self, winner: Setting) -> str:
        described = outcome.describe(self.search, winner)
        if described["status"] == outcome.NOTHING_HELPS:
            return "Nothing beat the baseline within the limits, so the model is unchanged."
        return " ".join([described["conclusion"], *described["left_out"]])
