"""The search, on simulated runs whose best setting is known."""

import asyncio
import math
import random

import pytest

from comfyui_dyno.tuning import outcome
from comfyui_dyno.tuning.bench import Request
from comfyui_dyno.tuning.levers import ORIGINAL, Choice, Setting
from comfyui_dyno.tuning.limits import IDENTICAL_DB, Limits, Run
from comfyui_dyno.tuning.search import MOST_UNSEEN, Search
from comfyui_dyno.workflows.errors import UserError

# Each choice's share of the time, and its mean PSNR. Seeds spread by 3 dB about that.
WORLD = {
    ("attention", "attention"): (0.85, 90),
    ("compile", "compile"): (1.1, 90),
    ("products", "int8"): (0.7, 55),
    **{("cache", f"cache {n}"): rung for n, rung in enumerate([(0.8, 60), (0.6, 52), (0.5, 48), (0.4, 38), (0.3, 25)])},
    **{("steps", f"steps {n}"): rung for n, rung in enumerate([(0.8, 28), (0.5, 20)])},
}


class Machine:
    """Errors add as powers, gains multiply, and an original takes 10 s."""

    width = 1

    def __init__(self, world=WORLD, luck=0, noise=0.01, **more):
        self.world, self.luck, self.noise, self.more = world, luck, noise, more
        self.random, self.now, self.asked = random.Random(luck), 0.0, []

    def psnr(self, setting, seed):
        error = sum(10 ** (-self.world[c.lever, c.label][1] / 10) for c in setting.choices)
        return random.Random(f"{self.luck} {seed}").gauss(-10 * math.log10(error), 3) if error else IDENTICAL_DB

    def one(self, request):
        setting, seed = request.setting, request.seed
        ms = 1e4 * math.prod(self.world[c.lever, c.label][0] for c in setting.choices)
        ms *= self.random.lognormvariate(0, self.noise)
        self.now += ms / 1e3
        more = {name: value(setting) for name, value in self.more.items()}
        return Run(seed, **{"psnr": self.psnr(setting, seed), "ms": ms, "sampling_ms": ms} | more)

    async def run(self, requests):
        self.asked += requests
        return list(map(self.one, requests))

    def search(self, **limits):
        ladders = {}
        for lever, label in self.world:
            ladders.setdefault(lever, []).append(Choice(lever, label, lossy=lever not in ("attention", "compile")))
        search = Search(self, list(map(tuple, ladders.values())), Limits(**limits), clock=lambda: self.now)
        winner = asyncio.run(search.run())
        return winner, outcome.describe(search, winner, [], True)


def test_it_finds_the_quickest_setting_that_holds_and_checks_it_on_seeds_of_its_own():
    machine = Machine()
    winner, found = machine.search()
    assert str(winner) == "attention + cache 2 + int8"
    (row,) = (row for row in found["rows"] if row["winner"])
    assert row["speedup"] == pytest.approx(1 / (0.85 * 0.5 * 0.7), rel=0.02)
    others = {request.seed for request in machine.asked if request.setting not in (winner, ORIGINAL)}
    assert len({request.seed for request in machine.asked if request.setting == winner} - others) == MOST_UNSEEN
    assert sum("steps" in str(request.setting) for request in machine.asked) == 1  # one bad seed settles a ladder


def test_later_seeds_seldom_miss_the_floor_and_little_speed_is_given_away():
    """The fourth cache clears the floor on most seeds, and so often on the first three."""
    misses, best = 0, 0
    for luck in range(100):
        machine = Machine(luck=luck, noise=0.03)
        winner, _ = machine.search()
        misses += sum(machine.psnr(winner, seed) < 35 for seed in range(1000, 1032)) > 1
        best += str(winner) == "attention + cache 2 + int8"
    assert misses <= 2 and best >= 80


def test_noise_alone_seldom_makes_a_winner():
    useless = dict.fromkeys(WORLD, (1.0, 90))
    found = [Machine(useless, luck, noise=0.1).search() for luck in range(100)]
    assert sum(winner != ORIGINAL for winner, _ in found) <= 8
    assert all(("Nothing that was tried" in said["conclusion"]) == (winner == ORIGINAL) for winner, said in found)


def test_a_lever_that_steps_aside_costs_one_run_a_rung():
    machine = Machine({("products", f"idle {n}"): (1.0, math.inf) for n in range(3)})
    assert machine.search()[0] == ORIGINAL
    assert [str(request.setting) for request in machine.asked[3:]] == ["idle 1", "idle 2"]


def test_a_lossy_lever_gives_way_where_the_cache_makes_more_of_its_error():
    world = {("products", "int8"): (0.9, 40), ("cache", "cache 0"): (0.5, 40)}
    machine = Machine(world)
    machine.psnr = lambda setting, seed: (IDENTICAL_DB, 40, 34)[len(setting.choices)]
    assert str(machine.search()[0]) == "cache 0"


@pytest.mark.parametrize(
    ("figure", "limit", "reason"),
    [
        ({"peak_bytes": lambda setting: 2**30 * (1 + ("int8" in str(setting)))}, {"max_memory_gib": 1.5}, "2.00 GiB"),
        ({"lpips": lambda setting: 0.3 * ("int8" in str(setting))}, {"max_lpips": 0.1}, "LPIPS of 0.300"),
        ({"problem": lambda setting: "Out of memory" if "int8" in str(setting) else None}, {}, "Out of memory"),
    ],
)
def test_each_limit_drops_a_setting_and_says_why(figure, limit, reason):
    winner, found = Machine(**figure).search(**limit)
    assert str(winner) == "attention + cache 2"
    assert reason in next(row["problem"] for row in found["rows"] if "int8" in row["label"])


@pytest.mark.parametrize("budget", [30, 200, 250, 300])
def test_the_budget_is_kept_and_no_winner_goes_unchecked(budget):
    machine = Machine()
    winner, found = machine.search(budget_s=budget)
    assert machine.now <= budget and "The time budget left no room" in found["left_out"][-1]
    assert (winner == ORIGINAL) == (budget == 30) == ("budget ran out" in found["conclusion"])
    assert winner == ORIGINAL or len({r.seed for r in machine.asked if r.setting == winner and r.seed > 2}) >= 4


def test_a_workflow_that_does_not_repeat_itself_is_refused_at_once():
    machine = Machine(psnr=lambda _: 12.0)
    with pytest.raises(UserError, match="only 12.0 dB alike"):
        machine.search()
    assert machine.asked == [Request(Setting(), 0)]
