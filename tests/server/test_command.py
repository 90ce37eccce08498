"""`dyno run`, against real servers."""

import json
import os
import re
import signal
import socket

import pytest
import torch

from comfyui_dyno.command import demo
from support.command import dyno, finish, in_process, saved, start
from support.profiles import strict
from support.server import Server, demo_prompt, node, unsampled_prompt, with_model

pytestmark = pytest.mark.server


def without_profiler(prompt):
    prompt["3"]["inputs"]["model"] = prompt.pop("2")["inputs"]["model"]
    return prompt


def is_running(server):
    return server.get("/queue")["queue_running"]


def test_a_sweep_of_a_workflow_with_no_profiler_and_its_gate(server, tmp_path):
    workflow = saved(tmp_path / "w.json", without_profiler(with_model(demo_prompt(), node("SlowSteps", seconds=0))))
    before = len(server.get("/history"))
    sweep = ["--set", "KSampler.steps=1", "--set", "3.steps=2", "--runs", 2, "--json", tmp_path / "r.json"]
    table = dyno("run", workflow, "--server", server.url, *sweep).split("\n\n")[1].splitlines()
    assert [line.split()[2:5] for line in table[1:]] == [["3.steps=1", "2", "1"], ["3.steps=2", "2", "2"]]
    runs = strict((tmp_path / "r.json").read_text())["runs"]
    assert [(run["label"], len(run["steps"])) for run in runs] == [
        (f"KSampler 3, 3.steps={n}", n) for n in (1, 1, 2, 2)
    ]
    assert len(server.get("/history")) - before == 6  # with the warm-ups


def test_a_png_that_comfyui_wrote_runs_again(server, tmp_path):
    history = server.run(demo_prompt(2, label="from a picture"))
    (tmp_path / "w.png").write_bytes(server.view(history["outputs"]["5"]["images"][0]))
    printed = dyno("run", tmp_path / "w.png", "--server", server.url, "--kernels")
    assert "from a picture" in printed and "matmul" in printed


def test_the_demo_on_a_running_server(server, tmp_path):
    """With a brief comparison. test_installing.py runs the whole of it."""
    brief = json.loads(demo.DEMO_COMPARISON.read_text())
    brief["3"]["inputs"] |= {"steps": 2, "repeats": 2}
    path = saved(tmp_path / "brief.json", brief)
    swap = f"from comfyui_dyno.command import demo; demo.DEMO_COMPARISON = demo.Path({str(path)!r})"
    printed = finish(start("demo", "--server", server.url, "--json", tmp_path / "r", first=swap))
    assert (report := strict((tmp_path / "r").read_text()))["runs"] and report["results"][0]["comparison"]
    assert "median step" in printed and f"Open {server.url} in a browser" in printed and "Demo.json" in printed


@pytest.mark.parametrize(
    ("link", "said"),
    [
        (node("Absent"), "has no node Absent"),
        (node("DynoLoadModel", model_name="absent.gguf"), "absent.gguf"),
        (node("Fail", seconds=0), "Node m0 (Fail) failed: planted fault"),
    ],
    ids=["node", "model", "run"],
)
def test_each_failure_is_one_message(server, tmp_path, link, said):
    assert said in dyno("run", saved(tmp_path / "w", with_model(demo_prompt(), link)), "--server", server.url, code=2)


def test_a_server_that_is_down(tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        said = dyno("run", saved(tmp_path / "w", demo_prompt()), "--server", address, code=2)
    assert f"No ComfyUI server answers at http://{address}" in said


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize("ours", ["queue_pending", "queue_running"])
def test_ctrl_c_cancels_only_our_prompt(server, tmp_path, ours):
    slow = with_model(demo_prompt(1000), node("SlowSteps", seconds=0.1))
    theirs = server.queue(slow) if ours == "queue_pending" else None
    process = start("run", saved(tmp_path / "w", slow), "--server", server.url)
    server.until(lambda: [item for item in server.get("/queue")[ours] if item[1] != theirs])
    later = server.queue(demo_prompt(2))
    process.send_signal(signal.SIGINT)
    assert "Cancelled" in finish(process, code=2)
    if theirs:
        assert {name: [item[1] for item in items] for name, items in server.get("/queue").items()} == {
            "queue_running": [theirs],
            "queue_pending": [later],
        }
        server.get("/interrupt", {"prompt_id": theirs})
    assert server.history(later)["status"]["status_str"] == "success"


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """The last test stops it."""
    with Server(tmp_path_factory.mktemp("second"), "--cache-none") as running:
        yield running


def test_the_node_clock_sees_the_first_node_without_a_cache(second):
    """It depends on the order in which the host starts a prompt."""
    for _ in range(2):
        (run,) = second.report(second.run(demo_prompt(1)))["runs"]
        assert [(row["id"], row["status"]) for row in run["nodes"]] == [(i, "ran") for i in "12345"]


def test_two_servers_share_the_runs_of_one_variant(server, second, tmp_path, capsys):
    both, waits = ["--server", server.url, "--server", second.url], saved(tmp_path / "w", unsampled_prompt(0.3))
    shared = strict(in_process(capsys, "run", waits, *both, "--runs", 6, "--json", "-")[0])["runs"]
    assert len(shared) == 6 and {run["machine"] for run in shared} == {server.url, second.url}


def test_two_servers_share_a_sweep_and_finished_runs_outlive_one(server, second, tmp_path):
    workflow = saved(tmp_path / "w", with_model(demo_prompt(1), node("SlowSteps", seconds=0.5)))
    seeds = [word for seed in range(8) for word in ("--set", f"3.seed={seed}")]
    second.get("/history", {"clear": True})
    process = start("run", workflow, "--server", server.url, "--server", second.url, *seeds, "--json", tmp_path / "r")
    second.until(lambda: second.get("/history") and is_running(second))
    second.stop()
    assert f"answers at {second.url}" in finish(process, code=2)
    report = strict((tmp_path / "r").read_text())
    assert sorted(run["settings"]["seed"] for run in report["runs"]) == list(range(8))
    assert {run["machine"] for run in report["runs"]} == report["machines"].keys() == {server.url, second.url}


def test_the_doctor_prints_the_servers_table_with_no_path(server):
    printed = dyno("doctor", "--server", server.url)
    assert re.search(rf"\| compile +\| {'works' if torch.cuda.is_available() else 'unused'}", printed) and re.search(
        rf"\| torch +\| {re.escape(torch.__version__)}", printed
    )
    assert "/" not in printed
