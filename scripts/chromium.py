"""Gets the browser that the browser tests drive, or says what to install."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys

from bootstrap import PYTHON, make_environment, pip, say

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")  # where tests/support/browser.py looks
INSTALL = {
    "apt-get": ["apt-get update -qq", "apt-get install -y -qq chromium"],
    "dnf": ["dnf install -y -q chromium"],
    "pacman": ["pacman -S --noconfirm chromium"],
    "zypper": ["zypper --non-interactive install chromium"],
}
_LAUNCH = "from playwright.sync_api import sync_playwright as p\nwith p() as it: it.chromium.launch().close()"


def _on_path() -> bool:
    return any(map(shutil.which, NAMES))


def _succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _playwright_has_one() -> bool:
    """Starting it is the test: a downloaded browser may lack the system's libraries."""
    return PYTHON.exists() and _succeeds(PYTHON, "-c", _LAUNCH)


def is_here() -> bool:
    return _on_path() or _playwright_has_one()


def _system_commands() -> list[str]:
    try:
        # There apt's package is a stub that asks for the snap, and would hide a browser that works.
        if platform.freedesktop_os_release()["ID"] == "ubuntu":
            return ["snap install chromium"] if shutil.which("snap") else []
    except OSError:  # not Linux
        return []
    return next((commands for tool, commands in INSTALL.items() if shutil.which(tool)), [])


def _from_the_system(commands: list[str]) -> bool:
    """As root, or where sudo asks for no password."""
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if sudo and not (shutil.which("sudo") and _succeeds(*sudo, "true")):
        return False
    say(f"Installing Chromium from the system's packages: {' '.join([*sudo, commands[-1]])}")
    quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for command in commands:  # one stale source fails apt's update, and the package may be there all the same
        subprocess.run([*sudo, *command.split()], env=quiet, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return _on_path()


def _from_playwright() -> bool:
    say("Asking Playwright for a Chromium")
    make_environment()
    pip("install", "playwright")
    return subprocess.call([str(PYTHON), "-m", "playwright", "install", "chromium"]) == 0 and _playwright_has_one()


def get() -> None:
    commands = _system_commands()
    if (commands and _from_the_system(commands)) or _from_playwright():
        return
    how = " && ".join(f"sudo {command}" for command in commands) or "Chromium or Google Chrome, on the PATH"
    sys.exit(
        "The browser tests need Chromium, and it could not be installed.\n"
        f"Install it, and run this command again: {how}\n"
        'Or leave those tests out: python scripts/test.py -m "not browser"'
    )
