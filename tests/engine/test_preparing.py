"""The host's own dynamic patcher, on the CPU, where it pages nothing but prepares every layer as on a GPU."""

from types import SimpleNamespace

import comfy.model_management
import comfy.model_patcher
import pytest
import torch
from architectures import TINY
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow

from comfyui_dyno.nodes.host.preparing import prepare_once
from support.models import dense_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, real servers run this")

Z_IMAGE, NORM = TINY["z_image"], "diffusion_model.layers.1.ffn_norm1.weight"


class Dynamic(comfy.model_patcher.ModelPatcherDynamic):
    def __new__(cls, *_, **__):
        return object.__new__(cls)

    def register_load_device(self, device):
        self.model.dynamic_pins.setdefault(device, {"hostbufs_initialized": True})

    def partially_unload(self, *_):
        return self.restore_loaded_backups()

    def loaded_ram_size(self):
        return 0

    partially_unload_ram = pinned_memory_size = lambda *_, **__: 0


@pytest.fixture
def loads(monkeypatch):
    """How often the host has gone over the layers."""
    seen, real = SimpleNamespace(count=0), Dynamic._load_list

    def load_list(*args, **kwargs):
        seen.count += 1
        return real(*args, **kwargs)

    monkeypatch.setattr(Dynamic, "_load_list", load_list)
    return seen


def dynamic():
    source = dense_model("z_image")
    return Dynamic(source.model, source.load_device, source.offload_device)


def with_norm(model, strength):
    model = model.clone()
    model.add_patches({NORM: ("diff", (torch.ones(256),))}, strength)
    return model


def prompts(stock, prepare):
    """Each model that a user might queue in turn, and whether the layers have to be prepared for it."""
    ours = stock.clone()
    prepare(ours)
    patched = with_norm(ours, 1.0)
    yield from [(ours, 1), (ours, 0), (ours.clone(), 0), (patched, 1), (patched, 0), (with_norm(ours, 0.5), 1)]
    yield from [(patched, 1), (ModelSamplingAuraFlow().patch_aura(patched, 9.0)[0], 0), (patched, 0)]
    yield from [(with_norm(stock, 2.0), 1), (patched, 1)]
    comfy.model_management.unload_all_models()
    yield from [(patched, 1), (patched, 0)]


@pytest.mark.newest
def test_layers_are_prepared_only_when_something_has_changed(loads):
    def sample(model):
        return Z_IMAGE.sample(model, steps=2), model.loaded_size()

    expected = [sample(model) for model, _ in prompts(dynamic(), lambda model: None)]
    assert not torch.equal(expected[0][0], expected[3][0])
    for (model, needed), (picture, size) in zip(prompts(dynamic(), prepare_once), expected, strict=True):
        loads.count = 0
        found = sample(model)
        assert torch.equal(found[0], picture) and (found[1], loads.count) == (size, needed)


def test_a_host_that_unloads_the_layers_by_another_way_prepares_them_all(loads, monkeypatch):
    model, load = with_norm(dynamic(), 1.0), Dynamic.load
    prepare_once(model)
    expected = Z_IMAGE.sample(model, steps=1)
    monkeypatch.setattr(Dynamic, "load", lambda it, *a, **k: (Dynamic.restore_loaded_backups(it), load(it, *a, **k)))
    assert torch.equal(Z_IMAGE.sample(model, steps=1), expected) and loads.count == 2
