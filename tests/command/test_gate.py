import random

import pytest

from comfyui_dyno.profiling.cli.compare import compare
from support.command import dyno, saved


def report(ms, noise=0.01, seed=0, runs=3, label="a", **environment):
    chance = random.Random(seed)

    def run():
        luck = chance.lognormvariate(0, noise)
        steps = [
            {"ms": ms * luck * chance.lognormvariate(0, noise) + 5000 * (i == 0), "first": i == 0} for i in range(8)
        ]
        return {"label": label, "steps": steps, "settings": {}}

    return {"schema": 1, "environment": {"torch": "2.11"} | environment, "runs": [run() for _ in range(runs)]}


@pytest.mark.parametrize(
    ("new", "code", "verdict"),
    [
        (report(120, seed=1), 1, "slower"),
        (report(103, noise=0.001, seed=1), 0, "+"),  # within the limit
        (report(120, noise=0.4, seed=5), 0, "no difference"),  # over the limit, and inside the noise
        (report(80, seed=1), 0, "faster"),
    ],
)
def test_only_a_slow_down_over_the_limit_and_outside_the_noise_fails(tmp_path, new, code, verdict):
    files = saved(tmp_path / "old", report(100)), saved(tmp_path / "new", new)
    assert verdict in dyno("compare", *files, "--fail-slower", "5%", code=code).splitlines()[1]
    assert compare(report(100), new)[0][0].ratio > 1.05 or verdict in ("+", "faster")


def test_without_a_gate_it_only_tells(tmp_path):
    files = saved(tmp_path / "old", report(100)), saved(tmp_path / "new", report(200, torch="2.14"))
    assert "torch: 2.11 -> 2.14" in dyno("compare", *files)


def test_steps_of_no_time_and_a_version_written_with_a_point_are_read(tmp_path):
    files = saved(tmp_path / "old", report(100)), saved(tmp_path / "new", report(0) | {"schema": 1.0})
    assert "faster" in dyno("compare", *files)


def test_equal_models_are_rarely_called_different_and_a_tenth_is_found():
    def verdicts(ms):
        return [compare(report(100, seed=i, runs=5), report(ms, seed=-i, runs=5))[0][0].verdict for i in range(1, 201)]

    assert verdicts(100).count("no difference") >= 195
    assert verdicts(110).count("slower") >= 198


@pytest.mark.parametrize(
    ("new", "said"),
    [
        ({"1": {"class_type": "KSampler"}}, "not a Dyno report"),
        (report(float("nan")), "not a Dyno report"),
        (report(-100), "not a Dyno report"),
        (report(100) | {"schema": 2}, "newer Dyno"),
        (report(100, runs=0), "no finished run"),
        (report(100) | {"status": "failed"}, "gate cannot pass"),
        (report(100) | {"runs": report(100)["runs"] + report(100, label="b")["runs"]}, "gate cannot pass"),
    ],
)
def test_a_gate_never_passes_on_what_it_cannot_judge(tmp_path, new, said):
    files = saved(tmp_path / "old", report(100)), saved(tmp_path / "new", new)
    assert said in dyno("compare", *files, "--fail-slower", "5%", code=2)
