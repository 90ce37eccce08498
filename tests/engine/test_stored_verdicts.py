"""Verdicts on disk. A restart is a process that remembers none."""

import platform
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfyui_dyno.nodes.host import store
from comfyui_dyno.nodes.kernels import selfcheck

CPU, ONES = torch.device("cpu"), torch.ones(4)


@pytest.fixture
def restarted(monkeypatch, tmp_path):
    """Checks a path in a new process, and gives its verdict and whether its trial ran."""

    def check(gain=1.01, case=(torch.float16, 128), folder=tmp_path, **options):
        monkeypatch.setattr(selfcheck, "verdicts", {})
        monkeypatch.setattr(selfcheck, "_store", None)
        selfcheck.keep_verdicts_in(store.Store(folder))
        ran = []

        def trial():
            ran.append(True)
            return selfcheck.Trial([(gain * ONES, ONES)], ONES.sum)

        return selfcheck.self_check("path", trial, 0.05, CPU, case, **options), bool(ran)

    yield check
    store._machine.cache_clear()


def test_a_pass_outlives_a_restart_for_its_own_case_alone(restarted):
    first, ran = restarted()
    assert ran and first.ms and restarted() == (first, False)
    assert restarted(case=(torch.bfloat16, 128))[1]


def test_a_pass_on_disk_is_not_believed_where_the_path_no_longer_runs(restarted):
    first, _ = restarted()
    assert restarted(still_runs=lambda: None) == (first, False)
    assert "ZeroDivisionError" in restarted(still_runs=lambda: 1 / 0)[0].problem


def test_a_failure_is_tried_again(restarted):
    assert restarted(gain=2)[0].problem
    assert not restarted()[0].problem


@pytest.mark.parametrize("name", ["describe_environment", "package_versions", "_own_source"])
def test_another_gpu_version_or_source_finds_nothing(restarted, monkeypatch, name):
    restarted()
    monkeypatch.setattr(store, name, lambda *_: {"other": 1})
    store._machine.cache_clear()
    assert restarted(gain=2)[0].problem


def test_another_worker_of_the_same_kind_finds_it_until_the_doctor_clears_all(restarted, monkeypatch):
    restarted()
    monkeypatch.setattr(platform, "release", lambda: "another kernel")
    store._machine.cache_clear()
    assert not restarted()[1]
    selfcheck.forget_verdicts()
    assert restarted()[1]


def test_a_damaged_entry_is_never_believed(restarted, tmp_path):
    (first, _), draw = restarted(), random.Random(0)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for _ in range(200):
        at = draw.randrange(len(whole))
        path.write_bytes(
            draw.choice([whole[:at], whole[:at] + draw.choice([b"7", b"\xff", b"[" * 9999]) + whole[at + 1 :]])
        )
        verdict, ran = restarted()
        assert ran or verdict == first


def test_a_folder_that_cannot_be_written_costs_only_time(restarted, tmp_path):
    (tmp_path / "file").touch()
    for _ in range(2):
        verdict, ran = restarted(folder=tmp_path / "file" / "verdicts")
        assert ran and not verdict.problem


def test_servers_that_share_a_folder_see_only_whole_entries(tmp_path):
    def serve(number):
        own = store.Store(tmp_path)
        return [(own.put(CPU, "key", [number] * 5000), own.get(CPU, "key"))[1] for _ in range(20)]

    with ThreadPoolExecutor(3) as servers:
        assert all(value == [value[0]] * 5000 for values in servers.map(serve, range(3)) for value in values)
