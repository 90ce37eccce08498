import json
import os
import tempfile
from pathlib import Path

import folder_paths
import pytest
from comfy.cli_args import args

from comfyui_dyno.nodes.host import cache_folder
from comfyui_dyno.nodes.host.cache_folder import INDUCTOR, TRITON, VERDICTS, open_cache_folder

THEIRS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    others = {name: value for name, value in os.environ.items() if name not in (*THEIRS, "TRITON_HOME")}
    monkeypatch.setattr(os, "environ", others | {"DYNO_CACHE_DIR": str(tmp_path / "cache")})
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path / "user"))
    return tmp_path / "cache"


def write(path, content="x", age=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    os.utime(path, (1e9 - age, 1e9 - age))
    return path


def test_every_compiler_is_sent_there_unless_the_user_has_chosen(folder):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = default_cache_dir()  # as torch leaves it
    assert open_cache_folder() == folder and {Path(os.environ[name]).parent for name in THEIRS} == {folder}
    os.environ |= (own := {name: os.path.join(tempfile.gettempdir(), name) for name in THEIRS})
    assert open_cache_folder() == folder and os.environ.items() >= own.items()


def test_the_oldest_entries_go_whole_and_nothing_else_is_touched(folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 25)
    kept = [write(folder / VERDICTS / "new", "x" * 10), write(folder / INDUCTOR / "a" / "b", "x" * 10, 1)]
    kept.append(write(folder / "the user's own", "x" * 99, 9))
    gone = [write(folder / TRITON / "kernel" / "cubin", "x" * 5, 2), write(folder / TRITON / "kernel" / "json", "x", 5)]
    open_cache_folder()
    assert [path.exists() for path in kept + gone] == [True] * 3 + [False] * 2


def test_triton_finds_its_kernels_in_a_copy_and_drops_a_damaged_list(folder):
    caches = pytest.importorskip("triton.runtime.cache")
    listed = json.dumps({"child_paths": {"k.cubin": "/on/another/machine/k.cubin"}})
    write(folder / TRITON / "good" / "__grp__k.json", listed)
    cubin, damaged = write(folder / TRITON / "good" / "k.cubin"), write(folder / TRITON / "bad" / "__grp__k.json", "{")
    open_cache_folder()
    manager = caches.FileCacheManager.__new__(caches.FileCacheManager)
    manager.cache_dir = str(cubin.parent)
    assert manager.get_group("k.json") == {"k.cubin": str(cubin)} and not damaged.parent.exists()


def test_a_read_only_folder_still_serves(folder, monkeypatch):
    def refuse(place):
        if place.is_relative_to(folder):
            raise OSError(30, "Read-only file system")

    monkeypatch.setattr(cache_folder, "try_writing_in", refuse)
    write(folder / VERDICTS / "a.json", "kept")
    copy = open_cache_folder()
    assert copy != folder and (copy / VERDICTS / "a.json").read_text() == "kept" and open_cache_folder() == copy


@pytest.mark.parametrize("place", ["output", "output/deep/er", "user/default/x", "user", "scratch/temp/x"])
def test_no_code_is_taken_from_where_a_client_can_write(tmp_path, monkeypatch, place):
    monkeypatch.setattr(args, "temp_directory", str(tmp_path / "scratch"))
    os.environ["DYNO_CACHE_DIR"] = str(tmp_path / place)
    write(tmp_path / place / VERDICTS / "planted.json")
    used = open_cache_folder()
    assert not used.is_relative_to(tmp_path) and not list(used.rglob("*.json"))
    assert {Path(os.environ[name]).parent for name in THEIRS} == {used}
