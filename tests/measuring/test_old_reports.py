import os
import time

import pytest

from comfyui_dyno.nodes.host import outputs
from comfyui_dyno.nodes.host.old_reports import remove_old_reports


def write(path, age):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")
    os.utime(path, (time.time() - age,) * 2)
    return path


@pytest.mark.parametrize(("limit", "kept"), [(None, 4), ("", 4), ("0", 4), ("many", 4), ("3", 3), ("1", 2)])
def test_only_reports_beyond_the_limit_go_and_never_the_last_prompts(monkeypatch, limit, kept):
    monkeypatch.delenv("DYNO_KEEP_REPORTS", raising=False)
    if limit is not None:
        monkeypatch.setenv("DYNO_KEEP_REPORTS", limit)
    reports = [
        write(outputs.new_path(label, ".json"), age) for label, age in (("a b", 1), ("", 2), ("c", 50), ("d", 60))
    ]
    with_the_oldest = [write(reports[-1].with_suffix(suffix), 60) for suffix in (".png", ".trace0.json")]
    others = [outputs.new_path("x", suffix) for suffix in (".preset.json", ".call.safetensors")]
    others = [write(path, 99) for path in (*others, outputs.folder() / "baseline.json")]
    remove_old_reports(before=time.time() - 10)
    assert [path for path in reports if path.exists()] == reports[:kept] and all(path.exists() for path in others)
    assert [path.exists() for path in with_the_oldest] == [kept == 4] * 2
