"""Sets up ComfyUI, the pack and the test tools, then runs the tests. Arguments go to pytest."""

import shutil
import subprocess
import sys

from bootstrap import PYTHON, ROOT, say, set_up

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")

if __name__ == "__main__":
    set_up(for_tests=True)
    if not any(map(shutil.which, BROWSERS)):
        say("No Chromium on the PATH, so asking Playwright for one")
        subprocess.call([str(PYTHON), "-m", "playwright", "install", "chromium"])
    sys.exit(subprocess.call([str(PYTHON), "-m", "pytest", "-q", "-n2", "--dist=loadgroup", *sys.argv[1:]], cwd=ROOT))
