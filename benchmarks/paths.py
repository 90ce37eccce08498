"""Imported first by each benchmark, to reach the helpers that it shares with the scripts and the tests."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = [str(ROOT / "scripts"), str(ROOT / "tests")]
