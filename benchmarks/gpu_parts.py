"""The parts of scripts/gpu_check.py. Each gives its entry in the record."""

from __future__ import annotations

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any

import architectures
import by_card
import families
import headline
import making
import torch
import wan
from gpu_tests import RTX_CARDS, TestRun
from headline import STOCK, SetUp
from paths import ROOT
from record import Rows, with_ratios
from rig import GIB, GPU, Rig
from sdxl import Bench as SdxlBench

from comfyui_dyno.nodes.host import cards, facts
from comfyui_dyno.workflows.errors import UserError

DEVICE = torch.device("cuda" if GPU else "cpu")
EVERY_SET_UP = [STOCK, *(SetUp(files, quality) for files in ("bf16", "gguf") for quality in families.QUALITIES[1:])]
TUNING_SECONDS = 170
_WORKER_BYTES = 3 * GIB  # of the card
_DYNO = "import sys, host; host.import_pack(); from comfyui_dyno.command.main import main; sys.exit(main())"


def machine() -> dict[str, Any]:
    found = facts.describe_environment(DEVICE) | facts.package_versions(DEVICE)
    names = "python", "torch", "cuda", "driver_cuda", "triton", "comfyui", "comfy-kitchen", "comfy-aimdo", "platform"
    return {"card": found["device_name"], "cores": os.cpu_count(), "versions": {name: found[name] for name in names}}


def checked_out(commit: str) -> Path:
    """Kept in .dev, so that a machine without the history can be given it."""
    if not (folder := ROOT / ".dev" / f"release-{commit}").is_dir():
        archive = subprocess.run(
            ["git", "archive", commit, "--", ".", ":!tests", ":!docs"], cwd=ROOT, capture_output=True
        )
        if archive.returncode:
            raise UserError(f"git does not have {commit}. Run `git fetch --unshallow`, or name another --release.")
        folder.parent.mkdir(exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(unpacked := tempfile.mkdtemp(dir=folder.parent))
        Path(unpacked).rename(folder)
    return folder


def _against_stock(by_title: dict[str, Rows]) -> dict[str, Any]:
    return {"times": {title: with_ratios(rows) for title, rows in by_title.items()}}


class Parts:
    """Until the first part that is timed, whatever can be got ready goes on beside the tests."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.tiny, wanted = arguments, arguments.tiny, set(arguments.parts)
        self.folder, self.runs = Path(tempfile.mkdtemp(prefix="dyno-check-")), dict[str, TestRun]()
        self.code = self.folder / "code"  # the parts that run Wan compile much the same
        self.network = architectures.TINY["flux"] if self.tiny else architectures.Z_IMAGE
        self.rig = Rig(self.network, None, arguments.scratch, ())
        self.headline = [STOCK, SetUp("bf16", "same"), SetUp("gguf", "close")]
        self.files: Future[None] | None = None
        if "prompt" in wanted:
            self.headline.append(SetUp("gguf", "close", checked_out(arguments.release)))
        self._start_tests(wanted)
        self.sdxl_bench, self.wan_bench = SdxlBench(arguments.scratch, self.tiny), wan.Bench(self.code, self.tiny)
        self.wan_sizes = [size for part, size in {"wan": "480p", "wan-720p": "720p"}.items() if part in wanted]
        self.wan_files = ThreadPoolExecutor(1).submit(self.wan_bench.write_files) if self.wan_sizes else None
        # Its servers would hold memory during any other part that is timed.
        timed = wanted - {"tests", "rtx"}
        self.sdxl_ready = self._warm_sdxl() if timed and timed <= {"sdxl", "sdxl-card"} else None
        if wanted & {"prompt", "qualities", "small-card", "tune"}:
            self.files = ThreadPoolExecutor(1).submit(headline.write_files, self.rig, self.tiny)
        if "prompt" in wanted:
            headline.start_servers(self.rig, self.headline)
        elif "qualities" in wanted:
            headline.start_with_empty_caches(self.rig, EVERY_SET_UP)

    def _warm_sdxl(self) -> Future[None]:
        return ThreadPoolExecutor(1).submit(self.sdxl_bench.warm_up)

    def _start_tests(self, wanted: set[str]) -> None:
        room = torch.cuda.mem_get_info()[0] // _WORKER_BYTES if GPU else 1
        workers, more = max(1, min(room, (os.cpu_count() or 1) * 3 // 4)), self.arguments.pytest
        if "tests" in wanted:
            self.runs["this card"] = TestRun(self.folder / "own", "gpu and not alone", workers, more)
        if "rtx" in wanted and cards.capability(DEVICE)[0] == cards.HOPPER:
            for card in RTX_CARDS:
                self.runs[card] = TestRun(self.folder / card, "rtx and gpu", max(1, workers // 3), more, card)

    def _alone(self) -> None:
        for run in self.runs.values():
            run.process.wait()
        wait(filter(None, (self.sdxl_ready, self.wan_files)))  # their own parts report a failure
        if self.files:
            self.files.result()

    def tests(self) -> dict[str, Any]:
        shared = self.runs["this card"].outcome()
        self._alone()
        timing = TestRun(self.folder / "alone", "alone", 0).outcome()
        return {"tests": {"this card": {key: shared[key] + timing[key] for key in shared}}}

    def rtx(self) -> dict[str, Any]:
        """On another GPU than Hopper there is nothing to do."""
        return {"tests": {card: self.runs[card].outcome() for card in RTX_CARDS if card in self.runs}}

    def prompt(self) -> dict[str, Any]:
        self._alone()
        rows = headline.measure(self.rig, self.headline, 5, 0, self.tiny)
        return {"release": self.arguments.release, "times": {"Z-Image": with_ratios(rows)}}

    def qualities(self) -> dict[str, Any]:
        self._alone()
        return {"times": {"Z-Image": with_ratios(headline.from_the_start(self.rig, EVERY_SET_UP, 3, self.tiny))}}

    def small_card(self) -> dict[str, Any]:
        self._alone()
        return {"times": {"Z-Image": with_ratios(headline.measure(self.rig, EVERY_SET_UP, 3, 8, self.tiny))}}

    def _stop_servers(self) -> None:
        for name in list(self.rig.contenders):
            self.rig.stop(name)

    def tune(self) -> dict[str, Any]:
        """From the GGUF files, with a time budget."""
        self._alone()
        self._stop_servers()
        self.rig.start("tune", [])
        self.rig.wait()
        (path := self.folder / "z-image.json").write_text(json.dumps(headline.workflow("gguf")))
        contender, started = self.rig.contenders["tune"], time.monotonic()
        command = [sys.executable, "-c", _DYNO, "tune", str(path), "--server", contender.server.url]
        done = subprocess.run(
            [*command, "--budget", str(TUNING_SECONDS)], cwd=ROOT / "scripts", stdout=subprocess.PIPE, text=True
        )
        print(done.stdout, flush=True)
        self.rig.stop("tune")
        if done.returncode:
            raise UserError(f"dyno tune ended with status {done.returncode}.")
        said = [line for line in done.stdout.splitlines() if line and str(self.folder) not in line]
        return {"budget_s": TUNING_SECONDS, "took_s": time.monotonic() - started, "said": said}

    def _without_z_images_files(self) -> None:
        self._alone()
        self.rig.close()

    def qwen_image(self) -> dict[str, Any]:
        self._without_z_images_files()
        self.rig = Rig(self.network if self.tiny else architectures.QWEN_IMAGE, None, self.arguments.scratch, ())
        set_ups = [SetUp("fp8"), SetUp("fp8", "same"), SetUp("gguf", "close")]
        headline.write_files(self.rig, self.tiny, set_ups[0])
        return {"times": {"Qwen-Image": with_ratios(headline.measure(self.rig, set_ups, 3, 12, self.tiny))}}

    def families(self) -> dict[str, Any]:
        self._without_z_images_files()
        return _against_stock(families.measure(self.arguments.scratch, self.code, self.tiny))

    @cached_property
    def _wan(self) -> dict[str, dict[str, Any]]:
        self._without_z_images_files()
        assert self.wan_files is not None
        files = {"files_gib": self.wan_files.result()}
        return {size: files | entry for size, entry in self.wan_bench.measure(self.wan_sizes).items()}

    def wan(self) -> dict[str, Any]:
        return self._wan["480p"]

    def wan_720p(self) -> dict[str, Any]:
        return self._wan["720p"]

    def _on_each_card(self, models: dict[str, by_card.Model]) -> dict[str, Any]:
        self._without_z_images_files()
        return _against_stock(
            by_card.measure(models, self.arguments.scratch, self.arguments.peer, self.code, self.tiny)
        )

    def by_card(self) -> dict[str, Any]:
        return self._on_each_card(by_card.TINY if self.tiny else by_card.MODELS)

    def wan_card(self) -> dict[str, Any]:
        return self._on_each_card(by_card.wan(self.tiny))

    def quantise(self) -> dict[str, Any]:
        self._without_z_images_files()
        self.rig = Rig(self.network, None, self.arguments.scratch)
        making.quantise(self.rig, "z_image", 8, self.tiny)
        return dict(self.rig.results["quantise"])

    def _sdxl(self) -> SdxlBench:
        self._without_z_images_files()
        self.sdxl_ready = self.sdxl_ready or self._warm_sdxl()
        self.sdxl_ready.result()
        return self.sdxl_bench

    def sdxl_card(self) -> dict[str, Any]:
        return self._sdxl().on_small_cards()

    def sdxl(self) -> dict[str, Any]:
        return self._sdxl().on_the_whole_gpu()

    def close(self) -> None:
        for run in self.runs.values():
            run.stop()
        self.rig.close()
        self.sdxl_bench.rig.close()
        self.wan_bench.rig.close()
        shutil.rmtree(self.folder, ignore_errors=True)
