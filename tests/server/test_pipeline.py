"""`dyno run` as a CI job meets it: behind a proxy, with secrets, stopped by signals, and writing to odd places."""

import base64
import csv
import json
import os
import signal
import threading

import host
import pytest

from comfyui_dyno.command import client, connection
from support.command import finish, in_process, saved, start
from support.profiles import strict
from support.proxy import Proxy
from support.server import demo_prompt, node, unsampled_prompt, with_model

pytestmark = pytest.mark.server
posix = pytest.mark.skipif(os.name == "nt", reason="needs signals, pipes and links")
ODD = [(200, b""), (200, b"null"), (200, b"[]"), (200, b'{"a": 1}'), (200, b"<html>"), (400, b"{}"), (404, b""), None]


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(connection, "PAUSES", [0] * len(connection.PAUSES))
    monkeypatch.setattr(client, "_POLL_SECONDS", 0.05)
    with Proxy(server) as running:
        yield running


@pytest.fixture
def run(proxy, capsys, tmp_path):
    def run(*flags, workflow=None, url=proxy.url, code=0):
        path = saved(tmp_path / "w.json", workflow or unsampled_prompt())
        return in_process(capsys, "run", path, "--server", url, *flags, code=code)

    return run


def report_of(printed):
    return strict(printed[0])


def test_a_workflow_with_no_sampler_is_measured_each_time_and_gated(run, capsys, tmp_path):
    run("--runs", 3, "--json", tmp_path / "old", "--set", "2.seconds=0.05")
    printed, _ = run("--runs", 3, "--json", tmp_path / "new", "--set", "2.seconds=0.9", "--set", "1.color=4219008")
    for each in strict((tmp_path / "new").read_text())["runs"]:
        (waited,) = (row["ms"] for row in each["nodes"] if row["id"] == "2")
        assert each["steps"] == [] and each["timing"]["end_to_end_ms"] > waited >= 900
    assert printed.count("no sampler, 3 runs") == printed.count("end to end") == 1
    said, _ = in_process(capsys, "compare", tmp_path / "old", tmp_path / "new", "--fail-slower", "20%", code=1)
    assert "Slower by more than 20%: whole prompt" in said and "identical" in said


def test_the_likeness_gate_sees_the_saved_picture(run, capsys, tmp_path):
    run("--json", tmp_path / "old")
    run("--json", tmp_path / "new", "--set", f"1.color={0x406080 + 0x0A0A0A}")  # 20 log10(255 / 10) is 28.1
    for least, code in ((27, 0), (29, 1)):
        in_process(capsys, "compare", tmp_path / "old", tmp_path / "new", "--min-psnr", least, code=code)


def test_a_cold_run_of_a_workflow_as_the_editor_saves_it_includes_the_loading_that_the_cache_hides(run):
    workflow = json.loads((host.ROOT / "example_workflows" / "Demo.json").read_bytes())
    for flags, status in ((["--runs", 1], "cached"), (["--cold"], "ran")):
        (made,) = report_of(run("--json", "-", "--set", "KSampler.steps=1", *flags, workflow=workflow))["runs"]
        assert [row["status"] for row in made["nodes"] if row["kind"] == "loading"] == [status]
        assert len(made["steps"]) == 1
        assert made["cold"] == (status == "ran")


def test_the_results_of_compare_are_kept(run):
    inputs = {"models.model0": ["1", 0], "positive": ["1", 1], "latent_image": ["1", 3], "vae": ["1", 4]}
    workflow = {"1": demo_prompt()["1"], "c": node("DynoCompare", **inputs, steps=1, repeats=2, labels="mine")}
    printed = run("--json", "-", workflow=workflow)
    (result,) = report_of(printed)["results"]
    assert (result["node"], [row["label"] for row in result["comparison"]["rows"]]) == ("c", ["mine"])
    assert "DynoCompare c:" in printed[1]


def test_a_sweep_is_one_table_and_a_csv_whose_labels_stay_text(run, tmp_path):
    workflow = unsampled_prompt()
    workflow["=A1+"] = workflow.pop("2")
    workflow["3"]["inputs"]["images"] = ["=A1+", 0]
    sweep = ["--set", "Wait.seconds=0", "--set", "Wait.seconds=0.5", "--runs", 3, "--csv", tmp_path / "t.csv"]
    header, *lines = run(*sweep, workflow=workflow)[0].split("\n\n")[1].splitlines()
    assert "whole prompt" in header and len(lines) == 2 and lines[1].endswith("slower")
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [(row["label"], row["runs"]) for row in rows] == [("'=A1+.seconds=0", "3"), ("'=A1+.seconds=0.5", "3")]
    assert float(rows[1]["prompt_ms"]) >= 500


def test_secrets_reach_the_server_and_no_output(run, proxy, tmp_path):
    files = [word for form in ("json", "html", "csv") for word in (f"--{form}", tmp_path / f"r.{form}")]
    url = f"http://ann:SECRET%231@{proxy.address}/?token=SECRET2#a-workflow-id"
    printed = run(*files, "--header", "X-Api-Key: SECRET3", url=url)
    login = base64.b64encode(b"ann:SECRET#1").decode()
    for _, path, headers in proxy.seen:
        assert "token=SECRET2" in path and (headers["Authorization"], headers["X-Api-Key"]) == (
            f"Basic {login}",
            "SECRET3",
        )
    for slip in [(401, b"SECRET3"), (302, b""), (502, b"SECRET2"), None]:
        proxy.slips["object_info"] = [slip] * 20
        printed += run("--header", "X-Api-Key: SECRET3", url=url, code=2)
    everything = "".join([*printed, *(path.read_text() for path in tmp_path.glob("r.*"))])
    assert proxy.url in everything and "SECRET" not in everything and login not in everything


@pytest.mark.parametrize("word", ["object_info", "prompt", "queue", "history", "view"])
def test_a_proxys_slips_are_ridden_out_and_nothing_runs_twice(run, proxy, server, word):
    before = len(server.get("/history"))
    proxy.slips[word] = [(502, b"Bad Gateway"), (503, b"")] + [None, (200, b"")] * (word != "object_info")
    assert len(report_of(run("--json", "-"))["runs"]) == 1
    assert len(server.get("/history")) == before + 1


@pytest.mark.parametrize("word", ["object_info", "queue", "history", "view"])
def test_an_odd_answer_that_stays_is_one_message(run, proxy, word):
    for slip in ODD if word == "queue" else ODD[::3]:
        proxy.slips[word] = [slip] * 40
        _, errors = run(code=2)
        assert errors.count("dyno: ") == 1 and proxy.url in errors, slip


def test_a_report_that_the_server_could_not_finish_is_said_to_be_that(run, proxy):
    """On a full disk the file stays as the Profiler first wrote it."""
    unfinished = json.dumps({"status": "running", "environment": {}, "runs": []}).encode()
    for answer in ((200, unfinished), (404, b"")):
        proxy.slips["view"] = [answer] * 5
        assert "output folder is full or read-only" in run(code=2)[1]


def test_another_clients_steps_are_not_shown_as_ours(server, capsys, tmp_path):
    def queue_theirs_first(*arguments):
        server.queue(with_model(demo_prompt(2), node("SlowSteps", seconds=0.2)))  # with no client's id
        return send(*arguments)

    send = client.Client._send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client.Client, "_send", queue_theirs_first)
        _, errors = in_process(capsys, "run", saved(tmp_path / "w", demo_prompt(1)), "--server", server.url)
    assert errors == "run 1 of 1: 1 steps\n"


@posix
@pytest.mark.parametrize(("stop", "frozen"), [("SIGTERM", False), ("SIGINT", True)])
def test_a_signal_keeps_the_finished_runs(server, proxy, tmp_path, stop, frozen):
    workflow = unsampled_prompt()
    workflow["2"]["class_type"] = "WaitOrStop"
    sweep = ["--set", "2.seconds=0", "--set", "2.seconds=99", "--json", tmp_path / "r"]
    process = start("run", saved(tmp_path / "w", workflow), "--server", proxy.url, *sweep)
    (item,) = server.until(
        lambda: [i for i in server.get("/queue")["queue_running"] if i[2]["2"]["inputs"].get("seconds") == 99]
    )
    if frozen:
        proxy.thawed.clear()
    process.send_signal(getattr(signal, stop))
    said = finish(process, code=2)
    assert "Cancelled" in said and ("may still be running" in said) == frozen
    assert [run["variant"] for run in strict((tmp_path / "r").read_text())["runs"]] == ["2.seconds=0"]
    if frozen:
        server.get("/interrupt", {"prompt_id": item[1]})
    assert server.history(item[1])["status"]["messages"][-1][0] == "execution_interrupted"


@posix
def test_a_pipe_stays_a_pipe_and_a_link_a_link(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("deep/page.html")
    read = []
    reader = threading.Thread(target=lambda: read.append((tmp_path / "pipe").read_text()), daemon=True)
    reader.start()
    run("--json", tmp_path / "pipe", "--html", tmp_path / "link")
    reader.join()
    assert (tmp_path / "pipe").is_fifo() and len(strict(read[0])["runs"]) == 1
    assert (tmp_path / "link").is_symlink() and "<script" in (tmp_path / "deep/page.html").read_text()


@posix
def test_a_bad_place_for_a_file_is_found_before_the_server_is_asked(run, proxy, tmp_path):
    (tmp_path / "alias").symlink_to("w.json")
    (tmp_path / "loop").symlink_to("loop")
    cases = {
        "would overwrite the workflow": [["--json", tmp_path / "w.json"], ["--csv", tmp_path / "alias"]],
        "cannot be written": [["--json", tmp_path / name] for name in ("w.json/r", "r" * 300, "loop")],
        "is a folder": [["--html", tmp_path], ["--html", f"{tmp_path}/new/"]],
        "a file of its own": [["--json", place, "--csv", place] for place in ("-", tmp_path / "r")],
    }
    for said, each in cases.items():
        for flags in each:
            assert said in run(*flags, code=2)[1], flags
    assert not proxy.seen
