"""What differs on Windows, and with the versions of torch that are common there."""

import importlib.util
import sys
import sysconfig

import pytest
import torch
import torch._inductor.config

from comfyui_dyno.nodes.host import remedies
from comfyui_dyno.nodes.levers.compile import compiled_kind

CUDA = torch.device("cuda")
FAILED_BUILD = "CalledProcessError: Command '['tcc.exe', 'cuda_utils.c']' returned non-zero exit status 1."


@pytest.fixture
def portable(monkeypatch, tmp_path):
    """Portable ComfyUI's Python, with Triton installed."""
    pytest.importorskip("triton")
    monkeypatch.setattr(remedies, "_is_windows", lambda: True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / name))
    return tmp_path


def test_portable_comfyui_is_told_of_both_folders_and_not_of_a_compiler(portable):
    for file in ("include/Python.h", "libs/python313.lib"):
        for remedy in (remedies.triton_remedy(), remedies.remedy_for(FAILED_BUILD, CUDA)):
            assert "include and libs" in remedy and "Install a C" not in remedy
        (portable / file).parent.mkdir()
        (portable / file).touch()
    assert "include and libs" not in remedies.triton_remedy()


def test_a_missing_triton_is_named_with_the_version_for_this_torch(portable, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu130")
    assert '"triton-windows==3.5.*"' in remedies.triton_remedy()


@pytest.mark.skipif(not hasattr(torch._inductor.config, "use_static_cuda_launcher"), reason="torch 2.7 has none")
@pytest.mark.parametrize("is_earlier", [False, True])
def test_the_static_launcher_of_torch_2_8_to_2_10_is_turned_off(monkeypatch, is_earlier):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: not is_earlier or None if "static_" in name else find(name)
    )
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: options)
    assert compiled_kind.generate_code(None, [], {}) == ({"use_static_cuda_launcher": False} if is_earlier else {})
