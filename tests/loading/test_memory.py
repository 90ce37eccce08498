"""What the packed layers allocate, and when."""

import pytest
import torch

from comfyui_dyno.nodes.loading import scratch
from comfyui_dyno.nodes.loading.engine import _warm_up, engine_of
from support.models import FLUX2, load, write

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def borrow(purpose="matrix", shape=(4, 8), dtype=torch.float32):
    tensor = scratch.borrowed(purpose, shape, dtype, DEVICE)
    assert (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, DEVICE)
    return tensor


def test_scratch_is_shared_within_one_purpose_and_one_call(monkeypatch):
    monkeypatch.setattr(scratch, "MOST_BYTES", 1000)
    with scratch.reused():
        first, smaller, other = borrow(), borrow(shape=(3,), dtype=torch.int8), borrow("codes")
        larger, too_large = borrow(shape=(20, 8)), borrow(shape=(40, 8))
        assert first.data_ptr() == smaller.data_ptr() != other.data_ptr()
        assert borrow().data_ptr() == larger.data_ptr() != too_large.data_ptr()
        with scratch.reused(False):
            assert borrow().data_ptr() != larger.data_ptr()
    after = borrow(), borrow()
    assert len({larger.data_ptr(), *(tensor.data_ptr() for tensor in after)}) == 3


@pytest.mark.gpu
def test_another_stream_and_a_graph_get_scratch_of_their_own():
    with scratch.reused():
        usual, side = borrow(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            beside = borrow()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
            recorded = borrow().zero_()
    assert len({tensor.data_ptr() for tensor in (usual, beside, recorded)}) == 3


@pytest.mark.parametrize(("compute", "product"), [("exact", "auto"), ("fast", "fp8")])
def test_scratch_changes_no_picture_and_does_not_outlive_a_failed_call(tmp_path, monkeypatch, compute, product):
    model = load(write(tmp_path, "svdquant")[0], compute, product)
    picture, held = FLUX2.sample(model), []

    def fail(*_):
        held.extend(scratch._kept.buffers)
        raise ZeroDivisionError

    with model.model.diffusion_model.final_layer.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        FLUX2.sample(model)
    assert held and not scratch._kept.buffers and not scratch._kept.views
    monkeypatch.setattr(scratch, "MOST_BYTES", 0)
    assert torch.equal(FLUX2.sample(model), picture)


def test_no_row_scale_is_made_between_unpacked_matrices(tmp_path, monkeypatch):
    """Under cudaMallocAsync that left 1.4 GiB of Z-Image's pool in pieces too small to use."""
    layers = list(engine_of(load(write(tmp_path, "gguf")[0], "fast", "fp8")).layers.values())
    made, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: made.append(empty(*args, **kwargs)) or made[-1])
    _warm_up(layers, DEVICE, torch.float32)
    assert [id(layer.scale) for layer in layers] == [id(tensor) for tensor in made[: len(layers)]]
