"""The plan and the schedule, on seeded random networks."""

import itertools
import random

import pytest

from comfyui_dyno.nodes.engine.streaming.plan import SLOTS, make_plan, priority, spread
from comfyui_dyno.nodes.engine.streaming.schedule import Schedule


def cost(sizes, resident, slots):
    return sum(sizes[:resident]) + min(slots, len(sizes) - resident) * max(sizes[resident:], default=0)


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_no_larger_one_does(seed):
    draw = random.Random(seed)
    for _ in range(50):
        sizes = [draw.choice([10, 100, 101, 250]) for _ in range(draw.randint(0, 40))]
        budget = draw.randint(-100, sum(sizes) + 200)
        plan = make_plan(sizes, budget)
        assert (plan.resident == len(sizes)) == (sum(sizes) <= budget or not sizes)
        assert plan.slot_bytes == max(sizes[plan.resident :], default=0) and bool(plan.slots) == bool(plan.slot_bytes)
        fitting = [
            (slots, n)
            for slots in range(1, SLOTS + 1)
            for n in range(len(sizes) + 1)
            if cost(sizes, n, slots) <= budget
        ]
        assert plan.resident == max(fitting, default=(1, 0))[1]
        assert not fitting or cost(sizes, plan.resident, plan.slots) <= budget


@pytest.mark.parametrize("count", [1, 2, 3, 7, 29, 39, 59, 64, 100])
def test_any_number_of_resident_blocks_is_spread_evenly(count):
    order = spread(count)
    assert sorted(order) == list(range(count))
    for resident in range(1, count + 1):
        places = sorted(order[:resident])
        assert max(b - a for a, b in itertools.pairwise([*places, count])) <= 2 * count / resident + 1


def test_blocks_that_always_run_come_first():
    assert priority([True, False, False, True, False, False]) == [0, 3, 1, 4, 2, 5]


class Simulation:
    """One link and one GPU, each doing one thing at a time, in the order in which it was queued."""

    def __init__(self, order, streamed, slots, copy_ms=1.0):
        self.schedule, self.copy_ms = Schedule(order, streamed, slots), copy_ms
        self.link = self.gpu = 0.0
        self.arrives, self.freed, self.fetched = {}, [0.0] * slots, []

    def _fetch(self, name):
        slot = self.schedule.slot_of[name]
        self.link = self.arrives[name] = max(self.link, self.freed[slot]) + self.copy_ms
        self.schedule.holds[slot] = name
        self.fetched.append(name)

    def step(self, calls):
        """Its time, and what it fetched."""
        start, self.fetched = self.gpu, []
        for name in (None, *calls):
            if name in self.schedule.slot_of:
                if not self.schedule.is_fetched(name):
                    self._fetch(name)
                self.gpu = self.freed[self.schedule.slot_of[name]] = max(self.gpu, self.arrives[name]) + 1
            elif name:
                self.gpu += 1
            due = self.schedule.due_after(name)
            assert len({self.schedule.slot_of[name] for name in due}) == len(due)
            for coming in due:
                self._fetch(coming)
        return self.gpu - start, self.fetched


def network(draw):
    order = [f"blocks.{i}" for i in range(draw.randint(20, 64))]
    ranked = [order[i] for i in priority([i == 0 for i in range(len(order))])]
    return order, set(ranked[draw.randint(1, len(order) - 2 * SLOTS) :])


@pytest.mark.parametrize("seed", range(40))
def test_a_step_takes_little_more_than_the_longer_of_copying_and_computing(seed):
    draw = random.Random(seed)
    (order, streamed), copy_ms = network(draw), draw.choice([0.3, 1.0, 2.0, 4.0])
    machine = Simulation(order, streamed, SLOTS, copy_ms)
    *_, (ms, fetched) = (machine.step(order) for _ in range(4))
    assert sorted(fetched) == sorted(streamed)
    assert ms <= 1.15 * max(len(order), copy_ms * len(streamed))


@pytest.mark.parametrize("seed", range(20))
def test_a_cached_step_fetches_nothing_and_wastes_no_fetch(seed):
    draw = random.Random(seed)
    order, streamed = network(draw)
    machine = Simulation(order, streamed, draw.randint(1, SLOTS))
    machine.step(order)
    for _ in range(10):
        cached = draw.random() < 0.5
        assert sorted(machine.step(order[:1] if cached else order)[1]) == ([] if cached else sorted(streamed))
