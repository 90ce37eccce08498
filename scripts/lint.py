"""Runs ruff on all the code and mypy on the pack."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bootstrap import PYTHON, ROOT, set_up


def _type_check() -> int:
    # mypy names a package after its folder, and this one's name is the user's choice.
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "comfyui_dyno")
        for folder in ("profiling", "workflows", "tuning", "command", "nodes"):
            shutil.copytree(ROOT / folder, package / folder)
        for file in ROOT.glob("*.py"):
            shutil.copy(file, package)
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        return subprocess.call([str(PYTHON), "-m", "mypy", *options, package.name], cwd=scratch)


if __name__ == "__main__":
    set_up(for_tests=True)
    ruff = [
        subprocess.call([str(PYTHON), "-m", "ruff", *command], cwd=ROOT)
        for command in (["check"], ["format", "--check"])
    ]
    sys.exit(max(*ruff, _type_check()))
