import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from comfyui_dyno.profiling.difference import judge, judge_steps


def times(chance, ms, runs=5, noise=0.03):
    return [ms * chance.gauss(1, noise) for _ in range(runs)]


def verdicts(ms, pairs=2000):
    chance = random.Random(ms)
    counts = Counter(judge(times(chance, 100), times(chance, ms)).verdict for _ in range(pairs))
    return {verdict: count / pairs for verdict, count in counts.items()}


def run(*steps_ms, cached=()):
    return {"steps": [{"ms": ms, "first": i == 0, "cached": i in cached} for i, ms in enumerate((9000, *steps_ms))]}


def test_five_runs_with_3_percent_of_noise_get_the_right_answer_19_times_in_20():
    assert verdicts(100)["same"] >= 0.95
    assert verdicts(110)["slower"] >= 0.95
    assert verdicts(90)["faster"] >= 0.95


@pytest.mark.parametrize("runs", [2, 3, 4, 5, 6, 8, 11, 16, 31])
def test_the_interval_and_the_bound_are_students(runs):
    chance = random.Random(runs)
    old, new = times(chance, 100, runs), times(chance, 104, runs)
    test = stats.ttest_ind(np.log(new), np.log(old))
    assert judge(old, new).interval == pytest.approx(np.exp(test.confidence_interval(0.97)), rel=1e-4)
    bound = math.exp(test.confidence_interval(0.90).high) - 1
    assert judge(old, new, bound + 1e-4).exceeds_margin() is False
    assert judge(old, new, bound - 1e-4).exceeds_margin() is None


def test_noise_is_never_called_the_same():
    assert judge([2290, 2350], [4150, 3900]).verdict == "slower"
    assert judge([2290, 1500], [4150, 5900]).verdict == "noisy"
    assert str(judge([2290], [4150])) == "too noisy to tell: 5 runs of each would settle it"
    assert judge([200, 210, 450], [400, 420, 800], 0.2).exceeds_margin() is None


def test_it_never_advises_more_runs_than_can_be_made():
    said = {
        str(judge(*(times(random.Random(seed + side), 100, 3, seed / 400) for side in (0, 999)))) for seed in range(160)
    }
    advised = [int(text.split()[4]) for text in said if "would settle it" in text]
    assert 50 < max(advised) <= 100 and any("too busy" in text for text in said)


def test_three_runs_at_twice_the_time_on_a_busy_machine_never_pass_a_gate_in_silence():
    chance = random.Random(0)
    answers = Counter(
        judge(*(times(chance, ms, 3, 0.12) for ms in (200, 400)), 0.2).exceeds_margin() for _ in range(1000)
    )
    assert answers[True] >= 950 and not answers[False]


def test_a_steady_difference_under_one_percent_is_the_same():
    assert str(judge([100.0] * 5, [100.5] * 5)) == "the same within 10%"
    assert judge([100.0] * 5, [102.0] * 5).verdict == "slower"


@pytest.mark.parametrize("ms", [100, 130])
def test_as_many_runs_as_it_asks_for_do_settle_it(ms):
    chance, settled = random.Random(ms), []
    while len(settled) < 200:
        first = judge(times(chance, 100, noise=0.15), times(chance, ms, noise=0.15))
        if first.verdict == "noisy":
            runs = first.runs_to_settle()
            settled.append(judge(times(chance, 100, runs, 0.15), times(chance, ms, runs, 0.15)).verdict != "noisy")
    assert sum(settled) >= 180


def test_single_runs_are_judged_by_their_steps_whatever_one_spike_does_to_the_mean():
    calm, spiked = run(200, 204, 198, 201, 203, 199), run(200, 204, 198, 860, 203, 199)  # +55% by the mean
    assert judge_steps([calm], [spiked]).verdict == "noisy"
    doubled = judge_steps([run(200, 204, 198, 450, 203, 199, 210)], [run(400, 410, 395, 405, 640, 402, 399)])
    assert (doubled.verdict, doubled.by_steps) == ("slower", True)


def test_cached_steps_count_in_the_time_and_not_in_the_noise():
    found = judge_steps([run(200, 201, 199, 200)], [run(200, 2, 202, 2, cached=(2, 4))])
    assert found.verdict == "faster" and found.new == pytest.approx(101.5, rel=1e-3)
