"""Dyno Load Checkpoint, against the stock loader on the dense weights."""

import json

import comfy.sd
import comfy.taesd.taesd
import folder_paths
import pytest
import torch
from architectures import TINY, is_block_matrix
from comfy.patcher_extension import WrappersMP
from zoo import ZOO

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.engine.streaming import run as streaming
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.loading.loader_nodes import DynoLoadCheckpoint
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, tiny_clip
from support.llama_cpp import random_like
from support.models import assert_stands_for, load, weights_of
from support.server import demo_prompt, node

FLUX, NETWORK, T5 = TINY["flux"], "model.diffusion_model.", "text_encoders.t5xxl.transformer."


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.fixture
def open_ours(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "checkpoints", ([str(tmp_path)], {".safetensors"}))
    return lambda path: DynoLoadCheckpoint.execute(path.name, "exact").result


def all_in_one():
    vae = random_like(comfy.taesd.taesd.TAESD(latent_channels=16))
    t5 = random_like(comfy.text_encoders.sd3_clip.T5XXLModel().transformer)
    return prefixed(NETWORK, weights_of("flux")) | prefixed(T5, t5) | prefixed("vae.", vae)


def write(path, format, weights):
    def packs(name, shape):
        return is_block_matrix(name, shape) or (name.startswith(T5) and "DenseReluDense" in name)

    if format == "gguf":
        return encoders.write_gguf(path, weights, lambda name, w: "Q8_0" if packs(name, w.shape) else "F32", None)
    tensors, markers, dense = encoders.native(weights, "fp8", packs)
    if format == "header":
        encoders.save(path, tensors, {"_quantization_metadata": json.dumps({"layers": markers})})
    else:
        legacy = {name.replace(".weight_scale", ".scale_weight"): tensor for name, tensor in tensors.items()}
        encoders.save(
            path, legacy | {f"{p}scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn) for p in (NETWORK, T5)}
        )
    return dense


@pytest.mark.parametrize("format", ["header", "legacy", "gguf"])
def test_all_three_parts_are_the_stock_loaders(tmp_path, monkeypatch, open_ours, format):
    tiny_clip.shrink(monkeypatch)
    path = tmp_path / f"all.{'gguf' if format == 'gguf' else 'safetensors'}"
    stock = comfy.sd.load_state_dict_guess_config(write(path, format, all_in_one()))
    model, clip, vae = open_ours(path)
    assert len(engine_of(model).layers) == 26
    latent = FLUX.sample(stock[0], steps=1)
    assert relative_error(FLUX.sample(model, steps=1), latent) < 2e-4
    assert relative_error(clip.encode("a red sailboat"), stock[1].encode("a red sailboat")) < 2e-3
    assert torch.equal(vae.decode(latent), stock[2].decode(latent))
    if format == "header":  # as Dyno Compile and the nodes that choose a device ask for
        assert relative_error(FLUX.sample(model.clone(force_deepcopy=True), steps=1), latent) < 2e-4
        again = clip.patcher.clone(force_deepcopy=True).model
        assert again is not clip.cond_stage_model and again.state_dict().keys() == clip.get_sd().keys()


@pytest.mark.server
def test_in_a_server_the_picture_is_the_stock_loaders(server):
    """Without a text encoder, which a server builds at true size only."""
    folder = server.base / "models" / "checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    vae = prefixed("vae.", random_like(comfy.taesd.taesd.TAESD(latent_channels=16)))
    dense = write(folder / "packed.gguf", "gguf", prefixed(NETWORK, weights_of("flux2")) | vae)
    encoders.save(folder / "dense.safetensors", dense)

    def pictures(loader):
        """What its model samples, and what its VAE makes of a plain colour."""
        prompt = demo_prompt(2) | {
            "c": loader,
            "i": node("EmptyImage", width=32, height=32, batch_size=1, color=0x406080),
            "e": node("VAEEncode", pixels=["i", 0], vae=["c", 2]),
            "d": node("VAEDecode", samples=["e", 0], vae=["c", 2]),
            "p": node("PreviewImage", images=["d", 0]),
        }
        prompt["2"]["inputs"]["model"] = ["c", 0]
        history = server.run(prompt)
        return torch.tensor(list(server.pixels(history))).float(), server.pixels(history, "p")

    sampled, decoded = pictures(node("DynoLoadCheckpoint", ckpt_name="packed.gguf", compute="exact"))
    stock_sampled, stock_decoded = pictures(node("CheckpointLoaderSimple", ckpt_name="dense.safetensors"))
    assert relative_error(sampled, stock_sampled) < (0.05 if torch.cuda.is_available() else 1e-3)  # 16 bits on a GPU
    assert decoded == stock_decoded and len(set(decoded)) > 3


def test_a_bare_diffusion_model_gives_no_clip_and_a_vae_that_says_so(tmp_path, open_ours):
    tensors, markers, dense = encoders.native(weights_of("flux"), "int8_rotated")
    model, clip, vae = open_ours(encoders.save(tmp_path / "bare.safetensors", encoders.with_markers(tensors, markers)))
    assert_stands_for(model, dense, "flux")
    assert clip is None and model.get_wrappers(WrappersMP.SAMPLER_SAMPLE, streaming.KEY)
    with pytest.raises(RuntimeError, match="VAE is invalid"):
        vae.throw_exception_if_invalid()


def test_a_checkpoint_whose_vae_does_not_fit_is_named(tmp_path, open_ours):
    vae = comfy.taesd.taesd.TAESD(latent_channels=16).state_dict() | {"taesd_decoder.3.conv.0.weight": torch.ones(1)}
    path = encoders.save(tmp_path / "all.safetensors", prefixed(NETWORK, weights_of("flux")) | prefixed("vae.", vae))
    with pytest.raises(ModelFileError, match='"all.safetensors" has a text encoder or a VAE .* size mismatch'):
        open_ours(path)


def test_a_truncated_checkpoint_is_named(tmp_path, open_ours):
    path = encoders.save(tmp_path / "cut.safetensors", prefixed(NETWORK, weights_of("flux")))
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ModelFileError, match='"cut.safetensors" is truncated'):
        open_ours(path)


@pytest.mark.parametrize("network", ["hidream_o1", "stable_audio", "ace_step15", "void", "triposplat", "hunyuan3d21"])
def test_networks_that_need_more_than_their_layers(tmp_path, detect_as, network):
    """One looks like a text encoder, one has weights beside it, one cannot be built on the meta device, and three
    cast their input to a weight's type."""
    architecture = ZOO[network]
    fp8 = {name: w.to(torch.float8_e4m3fn) if w.ndim == 2 else w for name, w in architecture.weights()}
    expected = architecture.sample(architecture.patcher({name: w.float() for name, w in fp8.items()}), steps=2)
    path = encoders.save(tmp_path / "fp8.safetensors", prefixed("model.", fp8) | architecture.beside())
    detect_as(architecture)
    assert relative_error(architecture.sample(load(path), steps=2), expected) < 1e-4


def test_a_checkpoint_says_how_it_predicts(tmp_path, open_ours, detect_as):
    detect_as(TINY["sdxl"])
    path = encoders.save(tmp_path / "v.safetensors", prefixed(NETWORK, weights_of("sdxl")) | {"v_pred": torch.zeros(0)})
    model = open_ours(path)[0]
    assert model.model.model_type.name == model.clone(force_deepcopy=True).model.model_type.name == "V_PREDICTION"
