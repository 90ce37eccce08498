"""Starts a ComfyUI server of our own, in a folder of its own, with this pack in it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from ..workflows.errors import UserError

PACK = Path(__file__).resolve().parent.parent
_EARLY = "prestartup_script.py"
_LAUNCHER = '''"""Loads ComfyUI-Dyno from where it lies. Windows needs special rights for a link."""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("comfyui_dyno", {entry!r})
sys.modules["comfyui_dyno"] = pack = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
comfy_entrypoint, WEB_DIRECTORY = pack.comfy_entrypoint, {web!r}
'''


def find_comfyui() -> Path:
    named = os.environ.get("COMFYUI_DIR")
    for folder in [Path(named)] if named else [PACK / ".dev" / "ComfyUI", PACK.parent.parent, Path.cwd()]:
        if (folder / "comfyui_version.py").is_file():
            return folder.resolve()
    raise UserError("ComfyUI was not found. Set COMFYUI_DIR to its folder, or name a running server with --server.")


def device_flags() -> list[str]:
    """ComfyUI fails without a GPU unless it is told. Asked in a child, so that this process stays free of torch."""
    question = (
        "import sys, torch; "
        "sys.exit(not (torch.cuda.is_available() or torch.mps.is_available() or torch.xpu.is_available()))"
    )
    return ["--cpu"] if subprocess.run([sys.executable, "-c", question], capture_output=True).returncode else []


def _add_pack(custom_nodes: Path) -> None:
    link = custom_nodes / "ComfyUI-Dyno"
    custom_nodes.mkdir(parents=True, exist_ok=True)
    if link.is_symlink():
        link.unlink()
    elif (link / "nodes").is_dir():  # somebody's own copy, which is not ours to replace
        return
    try:
        link.symlink_to(PACK, target_is_directory=True)
    except OSError:
        link.mkdir(exist_ok=True)
        launcher = _LAUNCHER.format(entry=str(PACK / "__init__.py"), web=str(PACK / "web"))
        (link / "__init__.py").write_text(launcher, encoding="utf-8")
        (link / _EARLY).write_text(f"import runpy\nrunpy.run_path({str(PACK / _EARLY)!r})\n", encoding="utf-8")


class LocalServer:
    def __init__(
        self, base: Path, flags: Sequence[str] = (), environment: dict[str, str] | None = None, api_nodes: bool = False
    ) -> None:
        comfyui, self.base, self.log = find_comfyui(), base, base / "server.log"
        _add_pack(base / "custom_nodes")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, str(comfyui / "main.py"), "--port", str(port), "--base-directory", str(base), *flags]
        command += ["--database-url", "sqlite:///:memory:", "--disable-auto-launch"]
        command += [] if api_nodes else ["--disable-api-nodes"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=base, stdout=log, stderr=log, env=os.environ | (environment or {})
            )

    def wait(self, seconds: float = 300) -> LocalServer:
        deadline, direct = time.monotonic() + seconds, urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                with direct.open(f"{self.url}/queue", timeout=5):
                    return self
            except OSError:
                time.sleep(0.2)
        self.stop()
        raise UserError(f"ComfyUI did not start. The end of its log:\n{self.log.read_text(errors='replace')[-2000:]}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> LocalServer:
        try:
            return self.wait()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()
