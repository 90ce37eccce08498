"""Sets up ComfyUI, the pack and the test tools, then runs the tests. Arguments go to pytest.

`--newest` runs the tests marked `newest`, or those that `-m` names, on the packages in tests/requirements-newest.txt.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict

import chromium
from bootstrap import PYTHON, ROOT, check_python, get_newest, set_up

PYTEST = [str(PYTHON), "-m", "pytest"]
_LEAVES_NO_TEST_OUT = re.compile(r"-[xqvsl]+|-[nr]\w+|--(tb|durations|maxfail|junit-?xml|color)=.*")


def _split(arguments: list[str]) -> tuple[str, list[str]]:
    """The expression of `-m`, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", default="")
    known, others = parser.parse_known_args(arguments)
    return known.m.strip(), others


def _plainly_selects_browser_tests(marks: str, others: list[str]) -> bool:
    """As much as can be told before pytest is installed."""
    if not all(
        _LEAVES_NO_TEST_OUT.fullmatch(word) or re.match(r"(\./)?tests(/?$|/browser\b)", word) for word in others
    ):
        return False
    try:
        return bool(eval(marks or "browser", {"__builtins__": {}}, defaultdict(bool, browser=True)))
    except (SyntaxError, TypeError):  # pytest's to judge
        return False


def _selects_browser_tests(marks: str, others: list[str]) -> bool:
    listing = [*PYTEST, *others, "--collect-only", "--verbosity=-1", "-m", f"browser and ({marks or 'browser'})"]
    return bool(
        re.search(r"^tests/\S+::", subprocess.run(listing, cwd=ROOT, capture_output=True, text=True).stdout, re.M)
    )


def main(arguments: list[str]) -> int:
    check_python()
    # Set-up compiles no module, and each of the tests' servers would compile torch and ComfyUI anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if newest := "--newest" in arguments:
        arguments = ["-m", "newest", *(word for word in arguments if word != "--newest")]
    marks, others = _split(arguments)
    missing = not chromium.is_here()
    if missing and _plainly_selects_browser_tests(marks, others):
        chromium.get()  # first, so that nobody waits for several GB to hear that it cannot be had
        missing = False
    set_up(for_tests=True)
    if missing and _selects_browser_tests(marks, others):
        chromium.get()
    environment = dict(os.environ)
    if newest:
        path = [str(get_newest()), *filter(None, [environment.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(path), "DYNO_NEWEST": "1"}
    workers = "-n0" if marks == "gpu" else "-n2"  # two on one GPU would disturb each other's clocks and memory
    sharing = ["--dist=loadgroup", "--no-loadscope-reorder"]  # tests/conftest.py sets the groups and their order
    return subprocess.call([*PYTEST, "-q", workers, *sharing, *arguments], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
