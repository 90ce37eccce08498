"""The rule by which scripts/gpu_check.py passes or fails, and the figures that the docs take from its record."""

import importlib
import re
import subprocess
import sys

import host
import pytest


@pytest.fixture
def record(monkeypatch):
    monkeypatch.syspath_prepend(host.ROOT / "benchmarks")
    return importlib.import_module("record")


def problems(record, ms=100.0, step_ms=10.0, stock_ms=200.0, complaints=0):
    rows = {
        "stock": {"ms": stock_ms, "complaints": 3},
        "gguf, close": {"ms": ms, "step_ms": step_ms, "complaints": complaints},
        "gguf, close, last release": {"ms": 100.0, "step_ms": 10.0, "complaints": 3},
    }
    return [text.partition(": ")[2] for text in record.problems({"times": {"Z-Image": record.with_ratios(rows)}})]


def test_a_loss_of_over_five_percent_a_warning_or_a_failed_test_is_a_problem(record):
    assert problems(record, ms=104.0, step_ms=10.4, stock_ms=100.0) == []
    assert problems(record, ms=107.0) == ["7% slower than the last release"]
    assert problems(record, step_ms=12.5) == ["20% slower than its step there"]
    assert problems(record, stock_ms=90.0) == ["10% slower than stock"]
    assert problems(record, complaints=2) == ["the server logged 2 warnings or errors"]
    traced = {"a change of LoRA": 1, "a larger size": 2}
    assert list(record.problems({"traced_after": traced})) == ["a change of LoRA compiled 1 times"]
    assert list(record.problems({"tests": {"RTX 30": {"failed": ["test_a"]}}})) == ["RTX 30: test_a failed"]


def test_two_pictures_from_one_seed_are_a_problem_and_first_prompts_are_held_to_stocks(record):
    rows = {
        "stock": {"ms": 2, "restarted_ms": 5000, "empty_caches_ms": 8000, "same_picture": False, "complaints": 0},
        "ours": {"ms": 1, "restarted_ms": 6000, "empty_caches_ms": 20000, "same_picture": False, "complaints": 0},
    }
    part = {"times": {"Z-Image": rows}}
    assert list(record.problems(part)) == ["Z-Image, ours: the first prompt gave another picture than a later one"]
    assert record.first_prompts({"qualities": part}).endswith("| ours | 6.0 | 1.20 | 20.0 | 2.50 |")


def test_only_stock_may_fail_and_only_for_want_of_memory(record):
    ran, full = {"ms": 5, "complaints": 0}, {"failed": "Allocation would exceed allowed memory. (out of memory)"}
    entry = record.entry_of("Wan", {"stock": full, "same": ran})
    assert entry == {"stock_ran_out_of_memory": True, "times": {"Wan": {"same": ran}}}
    assert not list(record.problems(entry))
    for rows in ({"stock": ran, "same": full}, {"stock": full, "same": full}, {"stock": {"failed": "x"}, "same": ran}):
        assert "a prompt failed in" in next(record.problems(record.entry_of("Wan", rows)))


def test_the_hash_follows_the_sources_and_not_their_line_ends(record, tmp_path):
    (tmp_path / "nodes").mkdir()
    hashes = []
    for content in (b"a = 1\n", b"a = 1\r\n", b"a = 2\n"):
        (tmp_path / "nodes" / "a.py").write_bytes(content)
        hashes.append(record.hash_of_sources(tmp_path))
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_docs_give_the_records_figures_and_it_passed(record):
    found = record.read()
    tables = {
        "README.md": [record.headline(found)],
        "docs/benchmarks.md": [
            record.prompts(found),
            record.first_prompts(found),
            record.sdxl_stages(found),
            record.wan(found),
        ],
        "docs/models.md": record.gains(found),
    }
    for name, its_tables in tables.items():
        assert all(table and table in (host.ROOT / name).read_text(encoding="utf-8") for table in its_tables), name
    lead = (host.ROOT / "README.md").read_text(encoding="utf-8").partition("## Install")[0]
    on_12 = (found["by-card"]["times"][f"{model} on 12 GiB"]["same"] for model in ("FLUX.1", "Qwen-Image"))
    rows = found["qualities"]["times"]["Z-Image"]["bf16, same"], *on_12
    assert re.findall(r"([\d.]+) times", lead) == [f"{row['speed_up']:.1f}" for row in rows]
    assert {"tests", "rtx", "prompt"} <= found.keys() and not [
        p for part in found.values() for p in record.problems(part)
    ]


def test_an_unknown_part_is_refused_before_anything_is_set_up():
    done = subprocess.run([sys.executable, host.ROOT / "scripts/gpu_check.py", "promt"], capture_output=True, text=True)
    assert done.returncode == 2 and "no part promt. The parts are tests, rtx" in done.stderr
