import gc
import weakref
from types import MethodType

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_model_merging import ModelSave
from zoo import ZOO

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.making import quantising
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.models import (
    FORMATS,
    assert_stands_for,
    dense_model,
    load,
    lora,
    sample,
    weights_of,
    with_lora,
    write,
)


def quantised(model, format, compute="exact"):
    return DynoQuantize.execute(model, format, compute).result[0]


def saved(model, folder):
    ModelSave().save(model, f"saved{len(list(folder.rglob('saved*')))}")
    return max(folder.rglob("saved*"))


@pytest.mark.parametrize(("format", "theirs"), [("int8", "int8_rotated"), ("fp8", "fp8"), ("nvfp4", "nvfp4")])
@pytest.mark.parametrize("family", ["flux", "z_image"])
def test_it_gives_comfy_kitchens_rounding_and_leaves_sensitive_layers(family, format, theirs):
    model = quantised(dense_model(family), format)
    names = {f"{name.removeprefix('diffusion_model.')}.weight" for name in engine_of(model).layers}
    assert len(names) >= 20 and not any(word in name for name in names for word in ("mod", "_in.", "final", "embed"))
    weights = {name: weight.to(model.load_device) for name, weight in weights_of(family).items()}
    if format == "nvfp4" and torch.cuda.is_available():  # that CUDA encoder raises for float32
        weights |= {name: weights[name].bfloat16() for name in names}
    assert_stands_for(model, encoders.native(weights, theirs, lambda name, _: name in names)[2], family)


def test_the_input_is_untouched_and_its_lora_is_kept():
    source = with_lora(dense_model(), lora(weights_of("flux2"), 0.3))
    before = sample(source)  # the LoRA is now merged into the network that is about to be read
    model = quantised(source, "int8")
    assert 0 < relative_error(sample(model), before) < 0.03
    assert torch.equal(sample(source), before)


def test_a_bypass_lora_before_it_is_kept():
    source = comfy.sd.load_bypass_lora_for_models(dense_model(), None, lora(weights_of("flux2"), 0.5), 1, 0)[0]
    before = sample(source)  # it is now injected
    assert relative_error(sample(dense_model()), before) > 0.1
    assert relative_error(sample(quantised(source, "int8")), before) < 0.02
    assert torch.equal(sample(source), before)


def test_another_packs_patched_method_runs_on_the_quantised_block():
    def forward(block, *args, **kwargs):
        seen.append(block)
        return type(block).forward(block, *args, **kwargs)

    source, seen, name = dense_model(), [], "diffusion_model.double_blocks.0"
    source.add_object_patch(f"{name}.forward", MethodType(forward, source.get_model_object(name)))
    model = quantised(source, "int8")
    sample(model)
    assert seen == [model.get_model_object(name)] != [source.get_model_object(name)]


def test_a_model_with_weights_outside_its_network():
    audio = ZOO["stable_audio"]
    source = audio.patcher(dict(audio.weights()))
    assert 0 < relative_error(audio.sample(quantised(source, "int8")), audio.sample(source)) < 0.03


def test_the_result_can_be_rebuilt_and_does_not_keep_the_dense_network():
    source = dense_model()
    network, model = weakref.ref(source.model), quantised(source, "nvfp4")
    del source
    gc.collect()
    assert network() is None
    factory, arguments = model.cached_patcher_init
    assert torch.equal(sample(factory(*arguments, disable_dynamic=True)), sample(model))


def test_auto_leaves_a_model_dense_if_that_is_quicker_and_quantises_one_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(quantising, "time_against_dense", lambda *_: (1.1, 1.0))
    source = dense_model()
    output = DynoQuantize.execute(source, "auto")
    assert output.result[0] is source and "Left dense: it fits in memory" in output.ui["dyno_status"][0]

    reserved = comfy.model_management.minimum_inference_memory()
    for share, formats in ((0.6, ("int8", "fp8")), (0.2, ("nvfp4",))):
        room = reserved + share * source.model_size()
        monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda *_, room=room: room)
        output = DynoQuantize.execute(source, "auto")
        assert engine_of(output.result[0]).describe()["format"] in formats
        assert "does not fit" in output.ui["dyno_status"][0]


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4"])
@pytest.mark.newest
def test_model_save_writes_a_small_file_that_both_loaders_open(tmp_path, format):
    model = quantised(dense_model(), format)
    path = saved(model, tmp_path)
    assert path.stat().st_size < 1.05 * model.model_size()
    assert torch.equal(sample(load(path)), sample(model))
    stock = comfy.sd.load_diffusion_model(str(path))
    for name, layer in engine_of(model).layers.items():
        ours, theirs = (
            w.to(torch.float32).dequantize().cpu() for w in (layer.weight, stock.model.get_submodule(name).weight)
        )
        assert relative_error(theirs, ours) < 1e-5


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [0.003, 0.3])
def test_model_save_keeps_a_lora(tmp_path, format, size):
    base = load(write(tmp_path, format)[0])
    model = with_lora(base, lora(weights_of("flux2"), size))
    without, expected = sample(base), sample(model)
    path = saved(model, tmp_path)
    assert relative_error(sample(load(path)) - without, expected - without) < (0.5 if size > 0.1 else 0.02)
    stock = sample(comfy.sd.load_diffusion_model(str(path)))
    assert relative_error(stock, expected) < relative_error(stock, without)
    assert torch.equal(sample(base), without)
