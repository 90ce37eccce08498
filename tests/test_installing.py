"""The main job from a clone, a wheel and a git URL, each outside the checkout."""

import os
import re
import sys
import zipfile

import host
import pytest

from comfyui_dyno.profiling.version import VERSION
from support.installing import as_repository, run
from support.server import Server, demo_prompt

SHIPPED = (
    "__init__.py",
    "prestartup_script.py",
    "nodes/",
    "profiling/",
    "workflows/",
    "tuning/",
    "command/",
    "web/",
    "example_workflows/",
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return as_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_pack_and_cannot_replace_torch(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name.removeprefix("comfyui_dyno/") for name in archive.namelist() if ".dist-info/" not in name}
        metadata = archive.read(f"comfyui_dyno-{VERSION}.dist-info/METADATA").decode()
    assert held == {name for name in run("git", "ls-files", cwd=repository).splitlines() if name.startswith(SHIPPED)}
    needs = [line.split()[1].split(">")[0] for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert needs == ["gguf", "aiohttp", "numpy", "psutil", "pillow", "av"]


def installed(wanted, site):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, wanted)
    files = (path for folder in ("bin", "comfyui_dyno") for path in (site / folder).rglob("*") if path.is_file())
    return {path.relative_to(site): path.read_bytes() for path in files}


def test_a_git_url_installs_what_the_wheel_does_and_its_command_runs_the_demo(repository, wheel, tmp_path):
    site = tmp_path / "site"
    assert installed(f"git+{repository.as_uri()}", site) == installed(wheel, tmp_path / "from-wheel")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "COMFYUI_DIR": str(host.comfyui_dir()),
        "TRITON_INTERPRET": "0",
    }
    printed = run(next((site / "bin").glob("dyno*")), "demo", cwd=tmp_path, env=environment)
    assert "median step" in printed and str(site / "comfyui_dyno" / "example_workflows" / "Demo.json") in printed
    assert 25 < float(re.search(r"Speed Up \(draft\) .*x +([\d.]+) dB", printed)[1]) < 99 and "!" not in printed
    assert list((tmp_path / "dyno-demo" / "output").glob("*.png"))


def test_a_clone_in_custom_nodes_runs_the_demo(repository, tmp_path):
    run("git", "clone", repository, tmp_path / "custom_nodes" / "ComfyUI-Dyno")
    with Server(tmp_path) as server:
        assert len(server.report(server.run(demo_prompt(2)))["runs"][0]["steps"]) == 2
        assert not (tmp_path / "custom_nodes" / "ComfyUI-Dyno").is_symlink()
        assert b"registerExtension" in server.raw("/extensions/ComfyUI-Dyno/dyno.js")
