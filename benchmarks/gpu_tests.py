"""Runs the GPU tests, as they are and on the code of RTX cards, and counts what passed."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil
from paths import ROOT

RTX_CARDS = {"RTX 30": "sm86", "RTX 40": "sm89"}


def _files_with(mark: str) -> list[str]:
    """The others need a browser and the templates even to be collected."""
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    return [str(path) for path in paths if re.search(rf"mark\.(also_)?{mark}", path.read_text(encoding="utf-8"))]


class TestRun:
    """Starts at once, so that several can share the GPU. `marks` begins with one that each of its tests has."""

    def __init__(self, folder: Path, marks: str, workers: int, more: Sequence[str] = (), card: str = "") -> None:
        folder.mkdir(parents=True)
        self.results, self.log = folder / "results.xml", folder / "output.txt"
        # Inductor's cache does not tell one card's code from another's, and each of its pools would take every core.
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        environment |= {"TRITON_OVERRIDE_ARCH": RTX_CARDS[card]} if card else {}
        command = [sys.executable, "-m", "pytest", "-q", "-m", marks, f"-n{workers}", "--dist=loadgroup"]
        command += ["--no-loadscope-reorder", "--tb=short", "--show-capture=no", "--durations=10"]
        command += [f"--junitxml={self.results}", "-o", "junit_family=xunit1", f"--basetemp={folder / 'files'}", *more]
        command += _files_with(marks.split()[0])
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log)

    def stop(self) -> None:
        """With its workers and their servers, which would keep their GPU memory."""
        if self.process.poll() is not None:
            return
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                process.kill()
        self.process.kill()

    def outcome(self) -> dict[str, Any]:
        """Waits for the end."""
        status, found = self.process.wait(), {"passed": 0, "skipped": 0, "failed": list[str]()}
        print(self.log.read_text(errors="replace"), flush=True)
        for case in ElementTree.parse(self.results).iter("testcase") if self.results.exists() else ():
            if case.find("failure") is not None or case.find("error") is not None:
                found["failed"].append(f"{case.get('classname')}.{case.get('name', '').partition('@')[0]}")
            else:
                found["passed" if case.find("skipped") is None else "skipped"] += 1
        if not found["failed"] and (status or not found["passed"]):
            found["failed"].append(f"pytest ended with status {status}, after {found['passed']} tests")
        return found
