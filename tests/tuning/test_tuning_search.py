"""The search and its bench, on simulated machines whose best setting is known."""

import asyncio
import math
import random
import re

import pytest

from comfyui_dyno.tuning import outcome
from comfyui_dyno.tuning.bench import Bench
from comfyui_dyno.tuning.checkpoint import Checkpoint, Files
from comfyui_dyno.tuning.levers import LEVERS, QUALITIES, Choice
from comfyui_dyno.tuning.limits import Limits, Run
from comfyui_dyno.tuning.search import MOST_UNSEEN, Search
from comfyui_dyno.tuning.setting import ORIGINAL, WHOLE, Menu, acting_parts, distinct
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.trial import IDENTICAL_DB

# Each choice's share of the time, and its mean PSNR. Seeds spread by 3 dB about that. What is not here cannot act.
THRESHOLDS = {0.005: (1, 70), 0.01: (0.8, 62), 0.02: (0.65, 58), 0.03: (0.58, 54), 0.05: (0.5, 50), 0.08: (0.42, 38)}
THRESHOLDS |= {0.12: (0.38, 33), 0.2: (0.33, 28), 0.32: (0.3, 25)}
CPU = {"attention": (0.9, 90)} | {f"forecast {threshold}": rung for threshold, rung in THRESHOLDS.items()}
GPU = CPU | {"compile": (0.8, 90), "fast products": (0.7, 57), "sparse attention 0.025": (0.9, 30)}
BEST = "Speed Up at close + forecast 0.05"
STEPS = (Choice("steps", "17 steps"), Choice("steps", "8 steps"))


class Machine:
    """Errors add as powers, gains multiply, and an original takes 10 s at a speed of 1."""

    def __init__(self, world=GPU, luck=0, noise=0.01, models=("3",), speed=lambda now: 1, **more):
        self.world, self.luck, self.noise, self.models, self.speed, self.more = world, luck, noise, models, speed, more
        self.random, self.now, self.asked = random.Random(luck), 0.0, []

    def figures(self, part, model):
        return self.world.get(f"{part.label} for {model}") or self.world[part.label]

    def effects(self, setting, model):
        """As in a workflow: a model's own choice comes before the common one, and any lever before Speed Up's."""
        ranked = sorted(setting.choices, key=lambda choice: (choice.lever != WHOLE, choice.model))
        own = [choice for choice in ranked if choice.model in ("", model)]
        parts = {part.lever: part for choice in own for part in choice.parts or [choice]}
        return [self.figures(part, model) for part in parts.values()]

    def psnr(self, setting, seed):
        error = sum(10 ** (-decibels / 10) for model in self.models for _, decibels in self.effects(setting, model))
        return random.Random(f"{self.luck} {seed}").gauss(-10 * math.log10(error), 3) if error else IDENTICAL_DB

    def share(self, setting):
        return sum(math.prod(share for share, _ in self.effects(setting, m)) for m in self.models) / len(self.models)

    async def run(self, setting, seed, previews):
        self.asked.append((str(setting), seed))
        ms = 1e4 * self.share(setting) * self.random.lognormvariate(0, self.noise) / self.speed(self.now)
        self.now += ms / 1e3
        more = {name: value(setting) for name, value in self.more.items()}
        return Run(seed, **{"psnr": self.psnr(setting, seed), "ms": ms, "sampling_ms": ms} | more)

    def menu(self):
        def acts(choice):
            return choice.label in self.world

        def speed_up(quality):
            parts = tuple(acting_parts(quality, acts))
            return ORIGINAL.plus(Choice(WHOLE, f"Speed Up at {quality}", {}, quality != "same", parts=parts))

        every = [*(ladder for lever in LEVERS.values() for ladder in lever.ladders), STEPS]
        ladders = [rungs for ladder in every if (rungs := tuple(filter(acts, ladder)))]
        return Menu(distinct(s for s in map(speed_up, QUALITIES) if s.choices[0].parts), ladders, self.models)

    def search(self, checkpoint=None, **limits):
        (checkpoint := checkpoint or Checkpoint()).open("subject", Files("stamp", 0))
        bench = Bench([self], Limits(**limits), checkpoint, print)
        search = Search(bench, self.menu, bench.limits, clock=lambda: self.now)
        winner = asyncio.run(search.run())
        return winner, outcome.describe(search, winner)


def winning_row(found):
    (row,) = (row for row in found["rows"] if row["winner"])
    return row


def test_it_starts_at_draft_finds_the_quickest_that_holds_and_checks_it_on_further_seeds():
    machine = Machine(GPU | {"17 steps": (0.85, 28), "8 steps": (0.4, 20)})
    winner, found = machine.search()
    assert str(winner) == BEST and (found["status"], found["sure"], found["budget_ran_out"]) == ("tuned", True, False)
    assert winning_row(found)["speedup"] == pytest.approx(1 / (0.9 * 0.8 * 0.7 * 0.5), rel=0.02)
    assert next(label for label, _ in machine.asked if label != "original") == "Speed Up at draft"
    assert len({seed for label, seed in machine.asked if label == BEST and seed > 2}) >= MOST_UNSEEN
    assert sum(label.endswith("steps") for label, _ in machine.asked) == 1  # one bad seed settles a ladder


def test_later_seeds_seldom_miss_the_floor_and_little_speed_is_given_away():
    """The next threshold clears the floor on most seeds, and so often on the first three."""
    misses, best = 0, 0
    for luck in range(100):
        machine = Machine(luck=luck, noise=0.03)
        winner, _ = machine.search()
        misses += sum(machine.psnr(winner, seed) < 35 for seed in range(1000, 1032)) > 1
        best += str(winner) == BEST
    assert misses <= 2 and best >= 80


def test_noise_alone_seldom_makes_a_winner():
    found = [Machine(dict.fromkeys(GPU, (1.0, 90)), luck, noise=0.1).search() for luck in range(100)]
    assert sum(winner != ORIGINAL for winner, _ in found) <= 8
    assert all((said["status"] == "nothing_helps") == (winner == ORIGINAL) for winner, said in found)


@pytest.mark.parametrize("noise", [0.02, 0.15])
def test_ten_runs_are_enough_for_a_gain_and_it_says_that_it_is_not_sure(noise):
    gains, misses = [], 0
    for luck in range(100):
        machine = Machine(CPU, luck, noise)
        winner, found = machine.search(budget_s=100)
        gains.append(1 / machine.share(winner))
        misses += sum(machine.psnr(winner, seed) < 35 for seed in range(1000, 1020))
        assert machine.now < 108 and not found["sure"]  # a run that has begun is finished
        if winner != ORIGINAL:
            assert f"1 seed in {winning_row(found)['seeds'] + 1} will be worse" in found["conclusion"]
    assert sum(gain >= 1.5 for gain in gains) >= 95 and misses < 0.1 * 2000


@pytest.mark.parametrize("world", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_budget_that_is_too_small_ends_after_one_run_and_names_one_that_does(world):
    machine = Machine(world, speed=lambda _: 1 / 14)  # a video of 140 s
    winner, found = machine.search(budget_s=400)
    assert (winner, found["status"], len(machine.asked)) == (ORIGINAL, "unfinished", 1)
    assert (
        f"a budget of {found['useful_budget_s']} s would do" in found["conclusion"] and found["useful_budget_s"] < 1800
    )
    assert Machine(world, speed=machine.speed).search(budget_s=found["useful_budget_s"])[1]["status"] == "tuned"


def test_an_exact_lever_is_judged_on_few_runs():
    machine = Machine({"attention": (0.85, 42)})  # rounding alone can be this far from the original
    winner, found = machine.search()
    assert str(winner) == "Speed Up at same" and found["sure"] and len(machine.asked) <= 11  # five of its own


def test_a_lever_that_steps_aside_costs_one_run_a_rung():
    machine = Machine({f"sparse attention {most}": (1.0, math.inf) for most in (0.025, 0.1, 0.2)})
    assert machine.search()[1]["status"] == "nothing_helps"
    assert [label for label, _ in machine.asked if label != "original"] == [f"sparse attention {n}" for n in (0.1, 0.2)]


def test_a_lossy_lever_gives_way_where_the_cache_makes_more_of_its_error():
    machine = Machine({"fast products": (0.9, 40), "forecast 0.05": (0.5, 40)})
    machine.psnr = lambda setting, seed: (IDENTICAL_DB, 40, 34)[len(setting.choices)]
    assert str(machine.search()[0]) == "forecast 0.05"


def test_each_of_two_experts_gets_what_it_bears():
    world = CPU | {f"forecast {threshold} for low": (share, 70) for threshold, (share, _) in THRESHOLDS.items()}
    machine = Machine(world, models=("high", "low"))
    assert str(machine.search()[0]) == "Speed Up at same + forecast 0.05 + forecast 0.32 for node low"


@pytest.mark.parametrize(
    ("figure", "limit", "reason"),
    [
        (
            {"peak_bytes": lambda s: 2**30 * (1 + (s.choices and "fast" in str(s.parts) or 0))},
            {"max_memory_gib": 1.5},
            "memory",
        ),
        ({"lpips": lambda setting: 0.3 * ("fast" in str(setting.parts))}, {"max_lpips": 0.1}, "LPIPS"),
        ({"problem": lambda setting: "Out of memory" if "fast" in str(setting.parts) else None}, {}, "Out of memory"),
    ],
)
def test_each_limit_drops_a_setting_and_says_why(figure, limit, reason):
    winner, found = Machine(**figure).search(**limit)
    assert str(winner) == "Speed Up at same + forecast 0.05"
    assert reason in next(row["problem"] for row in found["rows"] if row["label"] == "Speed Up at close")


def test_a_machine_that_slows_down_changes_no_figure():
    winner, found = Machine(speed=lambda now: 1 / (1 + now / 300)).search()
    assert str(winner) == BEST and winning_row(found)["speedup"] == pytest.approx(3.97, rel=0.06)


@pytest.mark.parametrize("speed", [0.4, 2.5])
def test_it_goes_on_from_its_runs_on_a_machine_of_another_speed(tmp_path, speed):
    before = Machine(CPU).search(Checkpoint(tmp_path / "p"), budget_s=150)[1]
    machine, afresh = Machine(CPU, speed=lambda _: speed), Machine(CPU)
    winner, after = machine.search(Checkpoint(tmp_path / "p"))
    assert winner == afresh.search()[0] and len(machine.asked) < len(afresh.asked) - 8
    then, now = ({row["label"]: row["speedup"] for row in found["rows"] if row["speedup"]} for found in (before, after))
    assert len(then) > 2 and {label: now[label] for label in then if label in now} == pytest.approx(
        {label: then[label] for label in then if label in now}, rel=0.04
    )


def test_the_table_agrees_with_itself_on_any_machine_and_budget():
    statuses = set()
    for luck in range(150):
        dice = random.Random(luck)
        world = {label: (dice.choice([share, share, 1, 1.1]), decibels) for label, (share, decibels) in GPU.items()}
        machine = Machine(world if luck % 9 else {"attention": (1.1, 90)}, luck, dice.choice([0.01, 0.1, 0.3]))
        winner, found = machine.search(budget_s=dice.choice([20, 60, 100, 200, 400, None]))
        statuses.add((found["status"], found["sure"]))
        original, *rows = found["rows"]
        best = winning_row(found)["speedup"] if winner != ORIGINAL else 1
        assert winner == ORIGINAL or (f"{best:.2f} times" in found["conclusion"] and not winning_row(found)["problem"])
        for row in rows:
            assert not re.search(r"\d dB|no quicker", row["problem"] or "")
            assert (row["psnr"] < 35) == ("under the floor" in (row["problem"] or ""))
            assert row["problem"] or (row["speedup"] or 0) <= best
            assert "lead" not in (row["problem"] or "") or row["speedup"] > best
            assert not row["ms"] or row["ms"] * row["speedup"] == pytest.approx(original["ms"])
        late = [line.partition(": ")[2][:-1].split(", ") for line in found["left_out"]]
        assert not {part for row in rows for part in row["label"].split(" + ")} & set(*late)
    assert statuses == {("tuned", True), ("tuned", False), ("nothing_helps", True), ("unfinished", False)}


def test_a_workflow_that_does_not_repeat_itself_is_refused_at_once():
    machine = Machine(psnr=lambda _: 12.0 if len(machine.asked) > 1 else IDENTICAL_DB)
    with pytest.raises(UserError, match="only 12.0 dB alike"):
        machine.search()
    assert machine.asked == [("original", 0)] * 2
