"""Every command of docs/deployment.md, in its order, in a shell."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress

import host
import pytest
import torch

from support.command import finish, saved, start
from support.installing import as_repository
from support.server import HELPERS, complaints, demo_prompt, unsampled_prompt

pytestmark = [
    pytest.mark.server,
    pytest.mark.group("deployment"),
    pytest.mark.skipif(os.name == "nt" or torch.cuda.is_available(), reason="it is for a POSIX shell, and two CPUs"),
]

# It stands where ComfyUI's own does, and starts that in this folder.
MAIN = """import os, sys
flags = ["--cpu", "--base-directory", os.getcwd(), "--disable-api-nodes"]
os.execv(sys.executable, [sys.executable, {main!r}, *sys.argv[1:], *flags])
"""


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(probe.getsockname()[1]) for probe in probes]


def get(port, path):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=5) as reply:
        return json.load(reply)


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """The folder, the two servers by port, and each command's exit code and output."""
    folder, ports = tmp_path_factory.mktemp("ComfyUI"), free_ports(2)
    (folder / "main.py").write_text(MAIN.format(main=str(host.comfyui_dir() / "main.py")))
    (folder / "custom_nodes").mkdir()
    (folder / "custom_nodes" / "helpers.py").write_text(HELPERS)
    workflow = demo_prompt(2)
    workflow["3"]["inputs"]["model"] = workflow.pop("2")["inputs"]["model"]
    saved(folder / "workflow.json", workflow)
    site = tmp_path_factory.mktemp("site")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")} | {
        "DYNO_REPOSITORY": str(as_repository(tmp_path_factory.mktemp("repository"))),
        "PATH": os.pathsep.join([str(site / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
    }
    page = (host.ROOT / "docs" / "deployment.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    script = re.sub(r"\b818([89])\b", lambda found: ports[found[1] == "9"], script)
    script = script.replace("pip install", f"pip install --no-deps --no-compile --target {site}")
    servers, results, exports = {}, [], ""
    with ExitStack() as stack:
        for line in script.splitlines():
            if line.startswith("export "):
                exports += line + "\n"
            elif line.endswith(" &"):
                log = stack.enter_context((folder / f"{(port := ports[len(servers)])}.log").open("wb"))
                command = ["sh", "-c", f"{exports}exec {line[:-2]}"]
                servers[port] = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
                stack.callback(servers[port].wait)
                stack.callback(servers[port].kill)
            else:
                if line.startswith("dyno speedup"):  # the one that relies on the usual port, and does not wait
                    until(lambda: get(ports[0], "/queue"))
                    line += f" --server 127.0.0.1:{ports[0]}"
                done = subprocess.run(["sh", "-c", exports + line], cwd=folder, env=environment, capture_output=True)
                results.append((line, done.returncode, (done.stdout + done.stderr).decode()))
        yield folder, servers, results


def test_every_command_does_what_the_page_says(deployed):
    folder, servers, results = deployed
    doctor, load, gate = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("doctor", "load", "gate"))
    expected = {"doctor": 1, "compare": gate["exit_code"]}  # a CPU has no Triton, and two may differ by 5%
    for line, code, said in results:
        assert code == expected.get(line.split()[1], 0), f"{line}\n{said}"
    assert doctor["required"] == {"triton": False, "int8": False} and gate["exit_code"] != 2
    (output,) = gate["outputs"]
    # Each server runs its own race, and two back ends round differently.
    assert all("attention.chosen" in change for change in gate["changes"])
    assert output["identical"] or (gate["changes"] and output["psnr"] > 60)
    assert load["throughput"][0]["prompts"] == 20
    assert len(list((folder / "output").rglob("*.png"))) == 12  # only the two profiles save
    assert {part.name for part in (folder / "dyno-cache").iterdir()} >= {"verdicts", "driver-code"}
    assert not (folder / "user" / "__dyno").exists()
    assert [complaints((folder / f"{port}.log").read_text().partition("got prompt")[2]) for port in servers] == [[], []]
    assert "PRESTARTUP FAILED" not in (log := (folder / f"{min(servers)}.log").read_text())
    assert "Torch already imported" not in log


def load_test(folder, ports, prompts):
    workflow = saved(folder / "waits.json", unsampled_prompt(0.4))
    servers = [word for port in ports for word in ("--server", f"127.0.0.1:{port}")]
    return start("run", workflow, *servers, "--queue", 2, "--runs", prompts, "--json", folder / "waited.json")


def test_two_servers_do_more_than_one_can(deployed):
    """With a delay of 0.4 s, one server cannot pass 150 prompts a minute."""
    folder, servers, _ = deployed
    for count in (1, 2):
        finish(load_test(folder, list(servers)[:count], 6 * count))
        (row,) = json.loads((folder / "waited.json").read_bytes())["throughput"]
        assert 150 * (count - 1) < row["prompts_per_minute"] == row["pictures_per_minute"] <= 150 * count
        assert 700 < row["median_latency_ms"] <= row["p95_latency_ms"]  # each waits for one other
        assert sum(server["prompts"] for server in row["servers"]) == row["prompts"] == 6 * count


def test_losing_a_server_loses_no_prompt(deployed):
    folder, servers, _ = deployed
    kept, lost = servers
    before = {port: len(get(port, "/history")) for port in servers}
    process = load_test(folder, servers, 12)
    until(lambda: len(get(lost, "/history")) > before[lost] + 1)
    servers[lost].send_signal(signal.SIGKILL)
    assert f"answers at http://127.0.0.1:{lost}" in finish(process, code=2)
    (row,) = json.loads((folder / "waited.json").read_bytes())["throughput"]
    assert row["prompts"] == 12 and row["requeued"] >= 1
    assert row["servers"][0]["prompts"] == len(get(kept, "/history")) - before[kept] - 1  # less its warm-up
