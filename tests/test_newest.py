"""The second pass would prove nothing if it found the versions that the first one has."""

import importlib
import importlib.metadata
import os
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not os.environ.get("DYNO_NEWEST"), reason="belongs to `python scripts/test.py --newest`"),
]

LINES = Path(__file__).with_name("requirements-newest.txt").read_text().splitlines()
WANTED = dict(line.split("==") for line in LINES if not line.startswith("#"))


def folder_of(package):
    return Path(next(iter(importlib.import_module(package.replace("-", "_")).__path__)))


@pytest.mark.parametrize("package", WANTED)
def test_the_tests_import_the_newest(package):
    (beside,) = importlib.metadata.distributions(name=package, path=[str(folder_of(package).parent)])
    assert beside.version == WANTED[package]


@pytest.mark.server
def test_the_server_has_them_too(server):
    stats = server.get("/system_stats")["system"]
    assert WANTED.items() <= {(each["name"], each["installed"]) for each in stats["comfy_package_versions"]}
    assert server.raw("/") == (folder_of("comfyui-frontend-package") / "static" / "index.html").read_bytes()
