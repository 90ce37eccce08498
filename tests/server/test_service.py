"""`dyno speedup`, `dyno warm`, and what a report says of its workflow, against a real server."""

import asyncio
import csv
import json
import socket

import aiohttp
import host
import pytest

from comfyui_dyno.command import client, connection, warm
from comfyui_dyno.profiling.version import VERSION
from support.command import dyno, in_process, saved
from support.profiles import strict
from support.proxy import Proxy
from support.server import demo_prompt, node, unsampled_prompt, with_model

pytestmark = pytest.mark.server


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(connection, "PAUSES", [])
    monkeypatch.setattr(client, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(warm, "_PAUSE_SECONDS", 0.01)
    with Proxy(server) as running:
        yield running


@pytest.fixture
def command(proxy, capsys):
    return lambda *words, code=0: in_process(capsys, *words, "--server", proxy.url, code=code)


def files_of(server):
    return {path for kind in ("output", "temp") for path in (server.base / kind).rglob("*") if path.is_file()}


def test_the_version():
    assert dyno("--version") == f"dyno {VERSION}\n"


@pytest.mark.parametrize("form", ["editor", "exported"])
def test_speedup_gives_a_workflow_that_runs_and_may_be_given_its_own_result(command, tmp_path, form):
    demo = json.loads((host.ROOT / "example_workflows" / "Demo.json").read_bytes())
    path = saved(tmp_path / "w.json", demo if form == "editor" else demo_prompt())
    changes = json.loads(command("speedup", path, "--quality", "draft", "--json", "-")[0])["changes"]
    assert {(each["type"], each["quality"], each["added"]) for each in changes} == {
        ("DynoSpeedUp", "draft", True),
        ("DynoSaveImage", None, False),
    }
    fast = tmp_path / "w.fast.json"
    again, said = command("speedup", fast, "--out", "-")
    assert (
        again == fast.read_text()
        and "already passes through" in said
        and ("nodes" in json.loads(again)) == (form == "editor")
    )
    assert "would overwrite" in command("speedup", fast, "--out", fast, code=2)[1]

    report, summary = command("run", fast, "--set", "KSampler.steps=2", "--runs", 2, "--json", "-")
    chosen = strict(report)["runs"][0]["settings"]["speed_up"]
    assert chosen["quality"] == "draft" and any(line.startswith("On: cache") for line in chosen["choices"])
    assert all(summary.count(line) == 1 for line in chosen["choices"]) and summary.count("end to end") == 1


def test_warm_waits_for_the_server_runs_each_variant_and_leaves_nothing(command, proxy, server, tmp_path):
    plain = saved(tmp_path / "plain.json", demo_prompt(1))
    checked = saved(tmp_path / "checked.json", with_model(demo_prompt(1), node("DynoAttention")))
    before, history = files_of(server), server.get("/history").keys()
    proxy.slips["object_info"] = [None, (502, b"")]
    settings = ["--set", "DynoAttention.backend=auto", "--set", "3.steps=1", "--set", "3.steps=2"]
    server.run({"1": node("DynoDoctor", only="dense", forget=True)})
    result = json.loads(command("warm", plain, checked, *settings, "--json", "-")[0])
    assert result["ready"] and [(each["workflow"], each["variant"]) for each in result["warmed"]] == [
        (str(path), f"3.steps={steps}") for path in (plain, checked) for steps in (1, 2)
    ]
    checks = [[run["checked"] for run in each["runs"]] for each in result["warmed"][2:]]
    assert checks[0][0] > 0 and checks[0][1:] == [0] and checks[1] == [0, 0]
    assert files_of(server) == before and len(server.get("/history").keys() - history) == 1


@pytest.mark.gpu
@pytest.mark.group("warm")
def test_a_warmed_server_compiles_nothing_for_a_new_seed(server, capsys, tmp_path):
    prompt = with_model(demo_prompt(4), node("DynoSpeedUp", quality="same"))
    arguments = "warm", saved(tmp_path / "w.json", prompt), "--server", server.url, "--json", "-"
    result = json.loads(in_process(capsys, *arguments)[0])
    assert result["ready"]
    prompt["3"]["inputs"]["seed"] += 1
    (run,) = server.report(server.run(prompt))["runs"]
    assert run["settings"]["compile"] and not run["compile"]["graphs"]


def test_warm_exits_0_only_if_the_server_is_ready(command, proxy, capsys, tmp_path, monkeypatch):
    path = saved(tmp_path / "w.json", demo_prompt(1))
    failing = saved(tmp_path / "failing.json", with_model(demo_prompt(1), node("Fail", seconds=0)))
    printed, said = command("warm", path, failing, "--json", "-", code=2)
    assert "failing.json: Node m0 (Fail) failed" in said and json.loads(printed)["ready"] is False
    assert "has no node Absent" in command("warm", path, "--set", "Absent.x=1", code=2)[1]
    proxy.slips["object_info"] = [(401, b"")]
    assert "wants a login" in command("warm", path, code=2)[1]
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        silent = "--server", f"127.0.0.1:{ours.getsockname()[1]}", "--wait", 0.1
        assert "Dyno waited 0.1 s" in in_process(capsys, "warm", path, *silent, code=2)[1]
    monkeypatch.setattr(warm, "result_of", lambda history: {"compiled": 1, "checked": 0})
    assert "Not ready" in command("warm", path, code=1)[0]


def test_doctor_requires_what_it_is_told_and_forgets_only_when_asked(command, server):
    (kept := server.base / "user" / "__dyno" / "verdicts" / "planted.json").write_text("{}")
    result = json.loads(command("doctor", "--require", "dense,Attention", "--json", "-")[0])
    assert result["required"] == {"dense": True, "attention": True} and result["rows"][0]["ms"] > 0 and kept.exists()
    if result["machine"]["device"] == "cpu":
        assert "triton is required, and does not work: only on" in command("doctor", "--require", "triton", code=1)[0]
    command("doctor", "--require", "dense", "--forget")
    assert not kept.exists()


def test_no_route_writes_into_the_cache_folder(server):
    with pytest.raises(AssertionError):
        server.raw("/userdata/..%2F__dyno%2Fverdicts%2Fplanted", {})
    server.raw("/userdata/__dyno%2Fverdicts%2Fplanted", {})  # which is below the user's own folder
    assert not (server.base / "user" / "__dyno" / "verdicts" / "planted").exists()


def test_a_benchmark_that_saves_nothing_still_decodes_and_keeps_its_label(command, server, tmp_path):
    path, before = saved(tmp_path / "w.json", demo_prompt(1, label="mine")), files_of(server)
    (run,) = strict(command("run", path, "--no-save", "--json", "-")[0])["runs"]
    assert run["label"] == "mine" and [row["status"] for row in run["nodes"] if row["kind"] == "vae_decode"] == ["ran"]
    assert {path.suffix for path in files_of(server) - before} == {".json"}
    (row,) = json.loads(command("run", path, "--no-save", "--queue", 2, "--runs", 3, "--json", "-")[0])["throughput"]
    assert row["prompts"] == 3 and row["pictures_per_minute"] == row["prompts_per_minute"]
    assert "cannot go with --cold" in command("run", path, "--queue", 2, "--cold", code=2)[1]


def test_a_sweeps_csv_has_the_documented_columns_and_the_tables_figures(command, proxy, tmp_path):
    sweep = [word for steps in (3, 2) for word in ("--set", f"3.steps={steps}")]
    printed, said = command("run", saved(tmp_path / "w.json", demo_prompt()), *sweep, "--csv", "-")
    first, second = csv.DictReader(printed.splitlines())
    page = (host.ROOT / "docs" / "headless.md").read_text(encoding="utf-8")
    assert [column for column in first if f"`{column}`" not in page] == []
    assert (first["likeness"], second["server"]) == ("", proxy.url) and 5 < float(second["psnr_db"]) < 60
    change = 100 * (float(second["mean_step_ms"]) / float(first["mean_step_ms"]) - 1)
    assert float(second["change_percent"]) == pytest.approx(change, abs=0.02)
    assert float(second["pictures_per_second"]) == pytest.approx(1e3 / float(second["prompt_ms"]), rel=1e-3)
    line = next(line for line in said.splitlines() if line.startswith(second["label"]))
    assert f"{float(second['psnr_db']):.1f} dB" in line and f"step {float(second['change_percent']):+.1f}%" in line


def test_compare_names_each_change_and_no_report_holds_a_secret_or_a_text(command, capsys, tmp_path):
    def report(name, text, seconds=None, **sampler):
        prompt = demo_prompt(2)
        prompt["3"]["inputs"] |= sampler
        prompt["key"] = node("PrimitiveString", value=f"SECRET{name}")
        prompt["w"] = node("Wait", value=["4", 0], seconds=0, api_key=["key", 0], password=f"SECRET{name}", text=text)
        prompt["5"]["inputs"]["images"] = ["w", 0]
        if seconds:
            prompt["slow"] = node("Wait", value=["w", 0], seconds=seconds) | {"_meta": {"title": "Upscale"}}
            prompt["5"]["inputs"]["images"] = ["slow", 0]
        command("run", saved(tmp_path / "w.json", prompt), "--runs", 3, "--json", tmp_path / name)
        assert "SECRET" not in (written := (tmp_path / name).read_text()) and text not in written
        return tmp_path / name

    old, new = report("old", "a private wish"), report("new", "another wish", 0.7, scheduler="karras", denoise=0.5)
    printed, said = in_process(capsys, "compare", old, new, "--fail-slower", "5%", "--json", "-", code=1)
    assert [change for change in json.loads(printed)["changes"] if "Workflow" in change] == [
        "Workflow: Upscale #slow: added",
        "Workflow: KSampler #3, scheduler: simple -> karras",
        "Workflow: KSampler #3, denoise: 1.0 -> 0.5",
        "Workflow: Wait #w, text: changed",
    ]
    assert "The time went to: Upscale #slow, 0.0 ms to 7" in said
    assert "the settings and the workflow are the same" in in_process(capsys, "compare", old, old)[0]


def test_the_host_hashes_no_cache_keys_for_dynos_sake_and_every_prompt_is_still_timed(server):
    prompt = demo_prompt(1)
    prompt["5"]["inputs"]["images"] = ["check", 0]
    for seconds in (0, 1):  # which only has it run again
        prompt["check"] = node("NeedsNoProvider", value=["4", 0], seconds=seconds)
        server.history(server.queue(with_model(demo_prompt(1), node("Fail", seconds=0))))
        rows = server.report(server.run(prompt))["runs"][0]["nodes"]
        assert [row["status"] for row in rows if row["id"] == "check"] == ["ran"]


def test_the_report_is_whole_when_the_server_says_that_the_prompt_succeeded(server):
    async def at_success():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=ours") as socket:
            server.queue(with_model(demo_prompt(1), node("SlowEnd", seconds=0.5)), client_id="ours")
            async for message in socket:
                match message.json():
                    case {"type": "executed", "data": {"output": {"dyno_report": [file]}}}:
                        pass
                    case {"type": "execution_success"}:
                        return strict((server.base / "output" / "dyno" / file["filename"]).read_text())

    report = asyncio.run(asyncio.wait_for(at_success(), 120))
    assert report["status"] == "success" and {row["status"] for row in report["runs"][0]["nodes"]} <= {"ran", "cached"}
    server.run(unsampled_prompt())
