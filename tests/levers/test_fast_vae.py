"""Each result is held to the stock nodes'. Without a GPU the norms' references stand in for their kernels, which
tests/kernels/test_vae_kernels.py holds to float64."""

import copy
import math
from collections import Counter

import comfy.model_management
import comfy.sd
import nodes
import pytest
import torch
from comfy.ldm.modules.diffusionmodules.model import Upsample
from comfy.ldm.wan.vae import ResidualBlock

from comfyui_dyno.nodes.host.module_hooks import hooked
from comfyui_dyno.nodes.kernels import selfcheck
from comfyui_dyno.nodes.kernels import vae as reference
from comfyui_dyno.nodes.levers import conv_layers as layers
from comfyui_dyno.nodes.levers.vae import fast_vae, probe
from comfyui_dyno.nodes.levers.vae.node import DynoFastVAE
from comfyui_dyno.profiling.quality import relative_error
from support.profiles import lever
from support.vaes import VAES, random_vae

GPU = torch.cuda.is_available()
CLOSE = 5e-3 if GPU else 1e-4  # cuDNN convolves float32 as TF32


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the calls of each quicker operation, and keeps what the node says. It always wins the race."""
    seen, kernels = Counter(), layers._kernels() if GPU else reference

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *inputs: (seen.update([name]), real(*inputs))[1])

    for owner, name in (kernels, "group_norm"), (kernels, "channel_norm"), (reference, "upsampled_conv"):
        count(owner, name)
    count(layers, "_by_triton")
    monkeypatch.setattr(layers, "_kernels", lambda: kernels)
    monkeypatch.setattr(layers, "runs_triton", lambda device: True)
    monkeypatch.setattr(probe, "CPU_PIXELS", 64 * 64)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "time_calls", lambda *_, **__: 1.0)
    monkeypatch.setattr(selfcheck.Verdict, "slower", False)
    seen.said = []
    monkeypatch.setattr(fast_vae, "show_progress", seen.said.append)
    return seen


def latent_for(vae, frames=3, batch=1):
    sides = [max(2, pixels // vae.spacial_compression_decode()) for pixels in (32, 48)]
    shape = batch, vae.latent_channels, *[frames] * (vae.latent_dim == 3), *sides
    return {"samples": torch.randn(shape, generator=torch.Generator().manual_seed(1))}


def decode(vae, latent):
    torch.manual_seed(0)  # LTX draws noise
    return nodes.VAEDecode().decode(vae, latent)[0]


def encode(vae, pixels):
    return nodes.VAEEncode().encode(vae, pixels)[0]["samples"]


@pytest.mark.parametrize("name", VAES)
def test_each_vae_gives_the_stock_result_and_the_one_that_came_in_is_unchanged(calls, name):
    stock = random_vae(name)
    latent, fast = latent_for(stock, batch=2 if stock.latent_dim == 2 else 1), lever(DynoFastVAE, stock)
    pixels = decode(stock, latent)
    assert pixels.std() > 0.05
    assert relative_error(found := decode(fast, latent), pixels) < CLOSE and found.device == pixels.device
    assert relative_error(encode(fast, pixels), encode(stock, pixels)) < CLOSE
    norm = "group_norm" if name in ("sd", "flux", "flux2", "hunyuan_video") else "channel_norm"
    assert not calls.said and set(calls) == {norm} | (set() if name[:3] in ("hun", "ltx") else {"upsampled_conv"})
    calls.clear()
    assert torch.equal(decode(stock, latent), pixels) and not calls and type(stock) is comfy.sd.VAE


def test_a_still_picture_in_a_video_vae_is_channels_last_with_every_silu_fused(calls):
    stock = random_vae("wan")  # as Qwen-Image uses it
    latent, fast = latent_for(stock, frames=1), lever(DynoFastVAE, stock)
    assert relative_error(decode(fast, latent), decode(stock, latent)) < CLOSE
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        conv = torch.nn.functional.conv3d
        patch.setattr(torch.nn.functional, "conv3d", lambda x, *rest: (seen.append(x.stride(1)), conv(x, *rest))[1])
        patch.setattr(torch.nn.SiLU, "forward", None)
        decode(fast, latent)
    assert len(seen) > 20 and set(seen[1:]) == {1}  # the first is outside the decoder


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_tiles_when_asked_for_and_when_memory_runs_out(calls, monkeypatch, name):
    stock = random_vae(name)
    latent, fast = latent_for(stock, frames=2), lever(DynoFastVAE, stock)
    pictures = [nodes.VAEDecodeTiled().decode(vae, latent, 64, 16)[0] for vae in (fast, stock)]
    assert relative_error(*pictures) < CLOSE and calls.pop("upsampled_conv")
    calls.clear()
    latents = [nodes.VAEEncodeTiled().encode(vae, pictures[1], 64, 16)[0]["samples"] for vae in (fast, stock)]
    assert relative_error(*latents) < CLOSE and calls

    def after_running_out(vae):
        def fail_once(_):
            monkeypatch.setattr(stock.first_stage_model, "decode", real)
            raise comfy.model_management.OOM_EXCEPTION("out of memory")

        real = stock.first_stage_model.decode
        monkeypatch.setattr(stock.first_stage_model, "decode", fail_once)
        return decode(vae, latent)

    decode(fast, latent)  # its self-check
    calls.clear()
    assert relative_error(after_running_out(fast), after_running_out(stock)) < CLOSE
    assert calls["upsampled_conv"] and not calls.said


@pytest.mark.parametrize("fault", ["was off by", "it took", "raised ImportError", "another node has hooked"])
def test_it_steps_aside_and_says_why(calls, monkeypatch, fault):
    stock = random_vae("flux")
    if fault == "was off by":
        real = reference.upsampled_conv
        monkeypatch.setattr(reference, "upsampled_conv", lambda x, weight: real(x, weight.flip(3)))
    elif fault == "it took":
        monkeypatch.setattr(selfcheck.Verdict, "slower", True)
    elif fault == "raised ImportError":
        monkeypatch.setattr(layers, "_kernels", lambda: (_ for _ in ()).throw(ImportError("No module named triton")))
    else:
        stock.first_stage_model.decoder.norm_out.register_forward_hook(lambda _, __, out: -out)
    latent = latent_for(stock)
    assert torch.equal(decode(lever(DynoFastVAE, stock), latent), decode(stock, latent))
    assert len(calls.said) == 1 and fault in calls.said[0]


@pytest.mark.parametrize(("allowed_mib", "steps_aside"), [(16, True), (128, False)])
def test_it_may_need_more_memory_than_stock_only_as_far_as_the_host_allows(
    calls, monkeypatch, allowed_mib, steps_aside
):
    def wasteful(x, *weights):
        _scratch = x.new_empty(100 << 20, dtype=torch.uint8)
        return real(x, *weights)

    stock, real = random_vae("flux"), reference.upsampled_conv
    stock.memory_used_decode = lambda *_: allowed_mib << 20
    monkeypatch.setattr(reference, "upsampled_conv", wasteful)
    decode(lever(DynoFastVAE, stock), latent_for(stock))
    assert ["it needed 100 MiB of memory, and the limit is 16" in text for text in calls.said] == [True] * steps_aside


def test_an_upsampler_writes_into_the_buffer_that_a_newer_hosts_fused_decoder_gives_it(calls, monkeypatch):
    def forward(self, x, conv_carry_in=None, conv_carry_out=None, out=None):
        result = plain(self, x, conv_carry_in, conv_carry_out)
        return result if out is None else out.copy_(result)

    plain, decoder = Upsample.forward, random_vae("flux2").first_stage_model.decoder
    monkeypatch.setattr(Upsample, "forward", forward)
    upsample = decoder.up[1].upsample
    x = torch.randn(1, upsample.conv.in_channels, 3, 5, device=upsample.conv.weight.device)
    expected = upsample(x)
    with hooked(layers.hooks_for(list(decoder.modules()), x.device).items(), depth=0):
        assert upsample(x, out=(buffer := torch.empty_like(expected))) is buffer
        assert relative_error(buffer, expected) < CLOSE and not calls
        assert relative_error(upsample(x, None, None), expected) < CLOSE and calls["upsampled_conv"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("flux", (1, 16, 128, 128)), ("wan", (1, 16, 5, 60, 104))])
def test_a_true_size_decode_is_stocks_and_stays_within_what_the_host_sets_aside(calls, name, shape):
    stock, latent = random_vae(name, narrow=False, dtype=torch.bfloat16), {"samples": torch.randn(shape)}
    peaks, results = [], []
    for vae in stock, lever(DynoFastVAE, stock):
        decode(vae, latent)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results.append(decode(vae, latent))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert not calls.said and peaks[1] <= max(peaks[0], stock.memory_used_decode(shape, stock.vae_dtype))
    assert name != "wan" or peaks[1] <= peaks[0]  # or a video could be cut into tiles where stock's is not
    assert relative_error(*results) < 0.02 and bool(calls["_by_triton"]) == (name == "wan")


def test_seamless_padding_and_patched_weights_keep_their_effect(calls):
    stock = random_vae("sd")
    latent = latent_for(stock)
    plain, patched = decode(stock, latent), copy.copy(stock)
    patched.patcher = stock.patcher.clone()
    patched.patcher.add_patches({"decoder.norm_out.bias": (torch.ones(32),)})
    first, second = (stock.first_stage_model.decoder.up[level].upsample.conv for level in (1, 2))
    first.padding_mode = "circular"
    second._conv_forward = lambda x, *weights: torch.conv2d(torch.nn.functional.pad(x, [1] * 4, "circular"), *weights)
    expected = decode(patched, latent)
    assert relative_error(decode(lever(DynoFastVAE, patched), latent), expected) < CLOSE and not calls.said
    assert relative_error(plain, expected) > 0.05 and calls["upsampled_conv"]


@pytest.mark.parametrize(
    ("half", "given", "shape"),
    [
        ("decoder", (1, 16, 21, 60, 104), (1, 16, 3, 60, 104)),
        ("decoder", (1, 16, 21, 40, 40), (1, 16, 3, 40, 40)),
        ("encoder", (81, 480, 832, 3), (9, 480, 832, 3)),
    ],
)
def test_a_video_is_judged_at_its_own_size_and_from_480p_on_only_once(half, given, shape):
    vae = random_vae("wan")
    vae.device = torch.device("cuda")
    assert probe.probe_shape(vae, half, given, None) == shape
    sizes = [(480, 832), (832, 480), (640, 640), (720, 1280), (1088, 1920)]
    others = [(81, h, w, 3) if half == "encoder" else (1, 16, 21, h // 8, w // 8) for h, w in sizes]
    assert len({probe.size_class(half, probe.probe_shape(vae, half, other, None)) for other in others}) == 1


def test_wans_frames_are_carried_from_chunk_to_chunk_without_leaving_channels_last(calls):
    stock, seen, conv = random_vae("wan"), [], torch.nn.functional.conv3d
    latent, fast = latent_for(stock, frames=4), lever(DynoFastVAE, stock)
    assert relative_error(decode(fast, latent), decode(stock, latent)) < CLOSE
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "conv3d", lambda x, *rest: (seen.append(x.stride(1)), conv(x, *rest))[1])
        decode(fast, latent)
    assert len(seen) > 60 and set(seen[1:]) == {1}


@pytest.mark.skipif(GPU, reason="there the true-size decode takes it")
@pytest.mark.parametrize("outcome", ["wins", "loses", "is wrong"])
def test_dynos_own_convolution_runs_only_where_it_is_right_and_wins(calls, monkeypatch, outcome):
    def chunk_by_chunk():
        carried = [None, None]
        return torch.cat([block(chunk, carried, [0]) for chunk in video.split([1, 2, 2], dim=2)], dim=2)

    pytest.importorskip("triton")
    torch.manual_seed(0)
    block, video, real = ResidualBlock(96, 96).half(), torch.randn(1, 96, 5, 3, 4).half(), layers._by_triton
    block.load_state_dict({name: torch.randn(value.shape) / 8 for name, value in block.state_dict().items()})
    monkeypatch.setattr(layers.cards, "capability", lambda _: (8, 6))
    monkeypatch.setattr(layers, "_RACED_SIDE", 2)
    monkeypatch.setattr(selfcheck.Verdict, "slower", outcome == "loses")
    if outcome == "is wrong":
        monkeypatch.setattr(layers, "_by_triton", lambda x, _, *weights: real(x, None, *weights))
    with hooked(layers.hooks_for(list(block.modules()), video.device).items(), depth=0):
        found = chunk_by_chunk()
    assert relative_error(found, chunk_by_chunk()) < 5e-3
    assert calls["_by_triton"] == 1 + 4 * (outcome == "wins")  # the check, and two layers in each later chunk


def test_a_broken_latent_leaves_no_verdict_against_it(calls):
    stock = random_vae("flux")
    decode(lever(DynoFastVAE, stock), {"samples": latent_for(stock)["samples"] * math.nan})
    assert not calls.said


def test_another_vae_passes_through_with_a_message():
    stock = comfy.sd.VAE({"taesd_decoder.1.weight": torch.zeros(64, 4, 3, 3)})
    output = DynoFastVAE.execute(stock)
    assert output.result[0] is stock and "Passed through" in output.ui["dyno_status"][0]


@pytest.mark.parametrize(("frames", "fits"), [(21, True), (61, False)])
def test_only_frames_that_need_less_than_the_network_are_finished_on_the_device(frames, fits):
    latent = torch.empty(1, 16, frames, 60, 104, device="meta")
    assert fast_vae._fits_on_the_device(random_vae("wan", dtype=torch.bfloat16), latent) == fits


@pytest.mark.parametrize("channels", [3, 4])
def test_frames_keep_their_values_and_their_layout_in_the_memory_that_was_made_ready(channels):
    frames, room = (
        torch.randn(2, channels, 5, 4, 6).movedim(1, -1),
        torch.zeros(2 * 3 * 5 * 4 * 6 * 4, dtype=torch.uint8),
    )
    copied = fast_vae._copied_to(room, frames)
    assert torch.equal(copied, frames) and copied.stride() == frames.stride()
    assert (copied.data_ptr() == room.data_ptr()) == (channels == 3)


@pytest.mark.skipif(GPU, reason="there every decode is finished on the device")
def test_frames_that_are_finished_on_the_device_are_stocks_even_after_running_out_of_memory(monkeypatch):
    stock, copies, real = random_vae("wan"), [], fast_vae._copied_to
    stock.output_device = torch.device("cpu", 0)  # which does not equal the VAE's own
    monkeypatch.setattr(fast_vae, "_copied_to", lambda room, frames: copies.append(room) or real(room, frames))
    latent, network = latent_for(stock, frames=2)["samples"], stock.first_stage_model
    found = fast_vae._decode(comfy.sd.VAE.decode, stock, latent)
    assert torch.equal(found, stock.decode(latent)) and found.data_ptr() == copies[0].data_ptr()

    def fail_once(_):
        del network.decode
        raise comfy.model_management.OOM_EXCEPTION("out of memory")

    network.decode = fail_once
    tiled = stock.decode(latent)
    network.decode = fail_once
    assert torch.equal(fast_vae._decode(comfy.sd.VAE.decode, stock, latent), tiled) and "decode" not in vars(network)
