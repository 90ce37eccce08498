"""GPUs that we do not have. The reference stands in for Triton, and models for the kernels that need such a GPU."""

import functools
import sys
from types import ModuleType, SimpleNamespace

import comfy_kitchen
import torch

from comfyui_dyno.nodes.engine import dispatch
from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats import nunchaku_layers
from comfyui_dyno.nodes.host import cards
from comfyui_dyno.nodes.kernels import attention, dequantise, selfcheck
from comfyui_dyno.nodes.kernels.backends import REFERENCE
from comfyui_dyno.nodes.levers import obstacles
from comfyui_dyno.nodes.levers.attention import lossy
from comfyui_dyno.nodes.making import eight_bit

RIVALS = "fp8 (torch._scaled_mm)", "int8 (comfy-kitchen)"
TIMES = {"exact (PyTorch)": 9.0, "exact (Triton)": 3.0, "fp16 (Triton)": 2.0, "fp8 (Triton)": 2.0, "int8 (Triton)": 2.5}
TIMES |= dict.fromkeys((*RIVALS, "4bit (comfy-kitchen)", "4bit (Nunchaku)"), 2.8)


def _fp4_product(a, b, a_scale, b_scale, a_blocks, b_blocks, bias, dtype):
    assert a_scale.numel() == b_scale.numel() == 1 and a.shape[1] % 16 == 0 and len(a) % 16 == 0  # as cuBLAS demands
    a, b = (comfy_kitchen.dequantize_nvfp4(*side, dtype) for side in ((a, a_scale, a_blocks), (b, b_scale, b_blocks)))
    return torch.nn.functional.linear(a, b, bias)


def _rowwise_product(a, b, a_scale, b_scale, bias, out_dtype, use_fast_accum):
    assert (
        a.is_contiguous() and b.T.is_contiguous() and (a_scale.shape, b_scale.shape) == ((len(a), 1), (1, b.shape[1]))
    )
    out = a.float() @ b.float() * a_scale * b_scale
    return (out if bias is None else out + bias).to(out_dtype)


def pretend(monkeypatch):
    """Gives a function that takes a generation, and gives its kernels and its clock for the test to change."""
    kernels, times = SimpleNamespace(**REFERENCE._asdict() | {"name": "Triton"}), dict(TIMES)
    monkeypatch.setattr(comfy_kitchen, "scaled_mm_nvfp4", _fp4_product)
    monkeypatch.setattr(torch, "_scaled_mm", _rowwise_product)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(dispatch, "runs_triton", lambda device: True)
    monkeypatch.setattr(dispatch, "triton_backend", lambda: kernels)
    monkeypatch.setattr(lossy, "_triton", functools.partial(attention.attend, attention.REFERENCE))
    monkeypatch.setattr(selfcheck, "time_calls", lambda call, device, **_: times[call.args[0].name])

    def be(capability):
        monkeypatch.setattr(cards, "capability", lambda device: capability)
        return SimpleNamespace(kernels=kernels, times=times)

    return be


def pretend_for_speed_up(monkeypatch):
    """The same, with Triton installed, and a clock that also times a stock layer against Dyno's."""
    be, by_path = pretend(monkeypatch), selfcheck.time_calls
    times = be((0, 0)).times
    times |= {"stock": 3.0, "ours": 2.0}

    def clock(call, device, **more):
        function = getattr(call, "func", None)
        if isinstance(function, torch.nn.Module):
            return times["stock"]
        name = getattr(function, "__name__", None)
        return by_path(call, device, **more) if name == "run" else times["ours"]

    monkeypatch.setattr(selfcheck, "time_calls", clock)
    monkeypatch.setattr(eight_bit, "TOKENS", 16)
    monkeypatch.setattr(obstacles, "runs_triton", lambda device: True)
    monkeypatch.setattr(obstacles, "missing_for_triton", lambda: None)
    return be


def outcome(model):
    engine = engine_of(model)
    findings = {finding.id: finding for finding in engine.bind(model).findings}
    return list(engine.describe()["paths"]), findings


def _quantise_as_nunchaku(input, lora_down, smooth, fp4, pad_size=256):
    """Its codes are laid out as only its own product knows, so here they are the rounded values."""
    x = torch.nn.functional.pad(input, (0, 0, 0, -len(input) % pad_size)).float()
    smoothed, unit = x / nunchaku_layers._vector(smooth), torch.ones(())
    if fp4:
        codes, blocks = comfy_kitchen.quantize_nvfp4(smoothed, unit)
        rounded = comfy_kitchen.dequantize_nvfp4(codes, unit, blocks, torch.float32)
    else:
        groups = smoothed.view(len(x), -1, 64)
        steps = groups.abs().amax(2, keepdim=True).clamp(min=1e-9) / 7
        rounded = ((groups / steps).round() * steps).view(x.shape)
    return rounded, None, x @ nunchaku_layers._factors(lora_down, lora_down)[0].float().T


def _multiply_as_nunchaku(act, wgt, out, ascales, wscales, lora_act_in, lora_up, bias, fp4, wcscales):
    assert wgt.dtype == torch.int8 and wscales.dtype == (torch.float8_e4m3fn if fp4 else out.dtype)
    parts = {"qweight": wgt, "wscales": wscales, "smooth_factor": torch.ones(act.shape[1])}
    parts |= {name: part for name, part in (("bias", bias), ("wcscales", wcscales)) if part is not None}
    weight, bias = nunchaku_layers.read_svdquant("layer", parts, False, out.device)
    branch = lora_act_in @ nunchaku_layers._factors(lora_up, lora_up)[1].float().T
    out.copy_((torch.nn.functional.linear(act, dequantise.dense(weight), bias) + branch)[: len(out)])


def install_nunchaku(monkeypatch):
    """Its two functions, which read tensors as its files store them."""
    modules = {
        name: ModuleType(name) for name in ("nunchaku", "nunchaku.ops", "nunchaku.ops.gemm", "nunchaku.ops.quantize")
    }
    modules["nunchaku"].__spec__ = SimpleNamespace()
    modules["nunchaku.ops.gemm"].svdq_gemm_w4a4_cuda = _multiply_as_nunchaku
    modules["nunchaku.ops.quantize"].svdq_quantize_w4a4_act_fuse_lora_cuda = _quantise_as_nunchaku
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return modules["nunchaku.ops.gemm"]
