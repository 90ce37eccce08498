"""Sets up ComfyUI and the pack, then profiles the demo model and speeds it up. Takes the options of `dyno demo`."""

import subprocess
import sys

from bootstrap import PYTHON, ROOT, set_up

if __name__ == "__main__":
    set_up(for_tests=False)
    command = [str(PYTHON), "-m", "comfyui_dyno.command.main", "demo"]
    try:
        sys.exit(subprocess.call([*command, "--folder", str(ROOT / ".dev" / "demo"), *sys.argv[1:]]))
    except KeyboardInterrupt:
        sys.exit(0)
