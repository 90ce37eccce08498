import copy
import random
from collections import Counter

import pytest

from comfyui_dyno.command.comparison import compare
from comfyui_dyno.command.main import main
from comfyui_dyno.profiling.fairness import differences, workflow_changes
from support.command import dyno, in_process, saved

GIB = 2**30


def report(*samplers_ms, outside=0, noise=0.01, seed=0, runs=3, label="a", gpu="H100", peak=GIB, old=False, **more):
    """Each prompt has a run for each sampler, all of one Profiler. An `old` one lacks what the first release lacked."""
    chance, made = random.Random(seed), []
    for prompt in range(runs):
        luck = chance.lognormvariate(0, noise)
        steps = [
            [{"ms": ms * luck * chance.lognormvariate(0, noise) + 500 * (i == 0), "first": i == 0} for i in range(8)]
            for ms in samplers_ms
        ]
        whole = outside * luck + sum(step["ms"] for own in steps for step in own)
        for i, own in enumerate(steps):
            memory = {"torch_bytes": peak, "device_bytes": None, "process_bytes": chance.randrange(1, 9) * GIB}
            run = {"label": label, "steps": own, "settings": {}, "timing": {"end_to_end_ms": whole}}
            run |= {"machine": f"http://{gpu}-{seed}", "nodes": [{"kind": "sampling"}] * len(steps)}
            run["memory"] = {"peak": memory} if old else {"peak": memory, "prompt_peak": memory}
            newer = {"prompt_id": f"{label}{gpu}{prompt}", "sampler_node": {"id": f"{seed}{i}", "title": "KSampler"}}
            made.append(run | more | ({} if old else newer))
    machines = {f"http://{gpu}-{seed}": {"device_name": gpu}}
    return {"schema": 1, "environment": {"torch": "2.11"}, "machines": machines, "runs": made}


def joined(*reports):
    machines = {url: machine for each in reports for url, machine in each["machines"].items()}
    return reports[0] | {"machines": machines, "runs": [run for each in reports for run in each["runs"]]}


@pytest.fixture
def gate(tmp_path, capsys):
    def gate(old, new, *flags, code):
        files = saved(tmp_path / "old", old), saved(tmp_path / "new", new)
        return "".join(in_process(capsys, "compare", *files, *(flags or ["--fail-slower", "5%"]), code=code))

    return gate


@pytest.mark.parametrize(
    ("new", "code", "verdict"),
    [
        (report(120, seed=1), 1, "slower"),
        (report(101, noise=0.001, seed=1), 0, "the same within 5%"),
        (report(120, noise=0.4, seed=5), 3, "too noisy to tell"),
        (report(80, seed=1), 0, "faster"),
        (report(0) | {"schema": 1.0}, 0, "faster"),
    ],
)
def test_only_a_slow_down_over_the_limit_and_outside_the_noise_fails(gate, new, code, verdict):
    assert verdict in gate(report(100), new, code=code).splitlines()[1]


def test_too_noisy_exits_3_unless_it_is_told_not_to(gate):
    old, new, strictly = report(100), report(120, noise=0.4, seed=5), ["--fail-slower", "5%", "--fail-noisy"]
    assert "warning: a: step: too noisy" in gate(old, new, "--fail-slower", "5%", "--no-fail-noisy", code=0)
    assert "runs of each would settle it" in gate(old, report(100, noise=0.04, seed=5), *strictly, code=3)
    assert "the machine is too busy" in gate(old, new, code=3)
    assert "warning" not in gate(old, report(100, seed=1), *strictly, code=0)
    gate(old, report(200), *strictly, code=1)
    assert "needs a limit" in gate(old, new, "--fail-noisy", code=2)


def test_unlike_runs_under_one_label_are_not_taken_for_repeats(gate):
    def with_inputs(*each):
        made = report(100)
        for run, inputs in zip(made["runs"], each, strict=True):
            run["nodes"] = [{"id": "3", "type": "KSampler", "title": "KSampler", "inputs": inputs}]
        return made

    alike = with_inputs(*({"seed": seed, "denoise": 1} for seed in range(3)))
    gate(alike, alike, code=0)
    said = gate(alike, with_inputs({"denoise": 0.5}, {"denoise": 1}, {"denoise": 1}), code=2)
    assert "not alike: KSampler #3, denoise: 0.5 -> 1" in said
    assert "A report does not say what its workflow was" in gate(report(100), alike, code=0)


def test_without_a_gate_it_only_tells(tmp_path):
    files = (
        saved(tmp_path / "old", report(100)),
        saved(tmp_path / "new", report(200) | {"environment": {"torch": "2.14"}}),
    )
    assert "torch: 2.11 -> 2.14" in dyno("compare", *files)


def test_five_noisy_runs_get_the_right_answer_19_times_in_20():
    def verdicts(ms):
        pairs = ([report(t, noise=0.03, seed=seed, runs=5) for t, seed in ((100, i), (ms, -i))] for i in range(1, 301))
        return Counter(compare(*pair).times[0].difference.verdict for pair in pairs)

    assert verdicts(100)["same"] >= 285 and verdicts(110)["slower"] >= 285


def test_a_slow_down_outside_the_sampler_fails_wherever_there_are_three_runs(gate):
    said = gate(report(100, outside=200), report(100, outside=4000, seed=1), code=1)
    assert said.endswith("Slower by more than 5%: whole prompt\n") and "steps only" not in said
    for old in (report(100, runs=2), report(100, old=True)):
        assert "Judged on the steps only" in gate(old, report(100, outside=4000, seed=1), code=0)


@pytest.mark.parametrize("runs", [1, 3])
@pytest.mark.parametrize("old", [(False, False), (True, False), (True, True)], ids=str)
def test_two_samplers_of_one_profiler_are_judged_apart(gate, runs, old):
    before = report(20, 900, runs=runs, old=old[0])
    assert gate(before, report(40, 1800, runs=runs, old=old[1], seed=1), code=1).count(": step ") == 2
    failed = gate(before, report(40, 900, runs=runs, old=old[1], seed=1), code=1).splitlines()[-1]
    assert failed == f"Slower by more than 5%: a, {'sampler 1' if old[1] else 'KSampler 10'}: step"


def test_a_second_network_is_judged_apart(gate):
    def two_networks(second):
        made = report(100, runs=1)
        for i, step in enumerate(made["runs"][0]["steps"]):
            step |= {"network": "transformer_2", "ms": step["ms"] * second} if i > 3 else {"network": "transformer"}
        return made

    assert gate(two_networks(9), two_networks(12), code=1).endswith("5%: a, transformer_2: step\n")


def test_runs_are_matched_by_gpu_and_not_by_address(gate):
    old = joined(report(100), report(300, gpu="4090"))
    gate(old, joined(report(300, gpu="4090", seed=1), report(100, seed=2)), code=0)
    said = gate(old, joined(report(300, gpu="4090", seed=1), report(150, seed=2)), code=1)
    assert "5%: a on H100: step" in said and "4090" not in said.splitlines()[-1]
    gate(report(100), report(300, gpu="4090", label="renamed"), code=1)


@pytest.mark.parametrize("shape", [{}, {"runs": 1}, {"old": True}], ids=str)
def test_the_memory_gate(gate, shape):
    old, flags = report(100, **shape), ["--fail-memory", "10%", "--fail-noisy"]
    gate(old, report(200, peak=int(1.05 * GIB), seed=1), *flags, code=0)
    assert "peak memory (torch)" in gate(old, report(100, peak=int(1.2 * GIB)), *flags, code=1).splitlines()[-1]


@pytest.mark.parametrize(
    ("new", "flags", "said"),
    [
        ({"1": {"class_type": "KSampler"}}, [], "not a Dyno report"),
        (report(float("nan")), [], "not a Dyno report"),
        (report(-100), [], "not a Dyno report"),
        (report(100) | {"schema": 2}, [], "newer Dyno"),
        (report(100, runs=0), [], "no finished run"),
        (report(100) | {"status": "failed"}, [], "gate cannot pass"),
        (joined(report(100), report(100, label="b")), [], "gate cannot pass"),
        (report(100, 100, runs=1), [], "gate cannot pass"),
        (report(100, cold=True), [], "only one report was made with --cold"),
        (report(100, memory=None), ["--fail-memory", "5%"], "no figure for memory"),
        (report(100), ["--min-psnr", "30"], "no picture or video"),
    ],
)
def test_a_gate_never_passes_on_what_it_cannot_judge(gate, new, flags, said):
    assert said in gate(report(100), new, *flags, code=2)


def test_a_damaged_report_is_never_taken_for_a_failed_gate(tmp_path, capsys):
    whole = report(100, runs=1)
    for key in whole["runs"][0]:
        for odd in (None, 7, "x", [[]], {"a": []}):
            damaged = copy.deepcopy(whole)
            damaged["runs"][0][key] = odd
            files = saved(tmp_path / "old", whole), saved(tmp_path / "new", damaged)
            code = main(["compare", *map(str, files), "--fail-slower", "5%"])
            assert code == 0 or (code == 2 and "new is not a Dyno report" in capsys.readouterr().err), (key, odd)


def test_a_setting_is_left_out_only_for_its_own_widget():
    def side(on, sampler):
        nodes = [{"id": "3", "title": "Node", "kind": "sampling", "inputs": {"dynamic": on, "sampler_name": sampler}}]
        settings = {"compile": {"dynamic": on}, "loader": {"keep_unpacked": on}, "sampler": sampler}
        return nodes, settings

    (old_nodes, old), (new_nodes, new) = side(False, "euler"), side(True, "heun")
    assert differences(old, new, workflow_changes(old_nodes, new_nodes)) == ["loader.keep_unpacked: False -> True"]
