"""What the packed layers allocate, and when."""

import comfy.model_base
import pytest
import torch

from comfyui_dyno.nodes.engine import workspace
from comfyui_dyno.nodes.engine.binding import _warm_up, engine_of
from support import encoders
from support.models import FLUX2, load, weights_of, write

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def borrow(size=100, stream=0):
    tensor = workspace.borrowed(size, DEVICE, stream)
    assert tensor.nbytes >= size and tensor.device == DEVICE
    return tensor


def test_scratch_is_shared_within_one_stream_and_one_call(monkeypatch):
    monkeypatch.setattr(workspace, "MOST_BYTES", 1000)
    with workspace.reused():
        first, smaller, other = borrow(), borrow(3), borrow(stream=1)
        larger, too_large = borrow(640), borrow(1280)
        assert first.data_ptr() == smaller.data_ptr() != other.data_ptr()
        assert borrow().data_ptr() == larger.data_ptr() != too_large.data_ptr()
        with workspace.reused(False):
            assert borrow().data_ptr() != larger.data_ptr()
    after = borrow(), borrow()
    assert len({larger.data_ptr(), *(tensor.data_ptr() for tensor in after)}) == 3


def test_scratch_does_not_outlive_a_failed_call(tmp_path):
    model, held = load(write(tmp_path, "svdquant")[0]), []

    def fail(*_):
        held.append(borrow().data_ptr() == borrow().data_ptr() and len(workspace._kept.buffers))
        raise ZeroDivisionError

    with model.model.diffusion_model.final_layer.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        FLUX2.sample(model)
    assert held[0] and not workspace._kept.buffers


def test_no_row_scale_is_made_between_unpacked_matrices(tmp_path, monkeypatch):
    """Under cudaMallocAsync that left 1.4 GiB of Z-Image's pool in pieces too small to use."""
    model = load(write(tmp_path, "gguf")[0], "fast", "fp8")
    layers, made, empty = list(engine_of(model).layers.values()), [], torch.empty
    with monkeypatch.context() as watching:
        watching.setattr(torch, "empty", lambda *args, **kwargs: made.append(empty(*args, **kwargs)) or made[-1])
        _warm_up(layers, DEVICE, torch.float32)
    for layer in layers:
        layer.to(DEVICE)(torch.ones(64, layer.in_features, device=DEVICE))
    assert [id(layer.scale) for layer in layers] == [id(tensor) for tensor in made]


def test_norms_are_cast_once_where_the_host_keeps_the_files_types(tmp_path, monkeypatch):
    weights = {name: weight.half() if weight.ndim == 1 else weight for name, weight in weights_of("flux2").items()}
    path = encoders.save(tmp_path / "model.safetensors", encoders.with_markers(*encoders.native(weights, "fp8")[:2]))
    expected, base = FLUX2.sample(load(path)), comfy.model_base.BaseModel
    real = base.load_model_weights
    monkeypatch.setattr(base, "load_model_weights", lambda *args, **_: real(*args, assign=True))  # as dynamic VRAM does
    model = load(path)
    assert {p.dtype for p in model.model.diffusion_model.parameters() if p.ndim == 1} == {torch.float32}
    assert torch.equal(FLUX2.sample(model), expected)
