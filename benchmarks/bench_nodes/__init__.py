"""Nodes that only the benchmarks' servers load."""

from __future__ import annotations

import hashlib
import itertools
import json
import time
from typing import Any
from unittest import mock

import comfy.model_management
import comfy.nested_tensor
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy_api.torch_helpers import set_torch_compile_wrapper


def _node(inputs: dict[str, str], *outputs: str) -> Any:
    def declare(cls: Any) -> Any:
        cls.INPUT_TYPES = classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}})
        cls.RETURN_TYPES, cls.FUNCTION, cls.OUTPUT_NODE = outputs, "run", not outputs
        NODE_CLASS_MAPPINGS[cls.__name__] = cls
        return cls

    return declare


NODE_CLASS_MAPPINGS: dict[str, Any] = {}
_loop_ms: list[float] = []
_python_ms: list[float] = []
_patch_ms: list[float] = []
_kernels_ms: dict[str, float] = {}


@_node({"shapes": "STRING"}, "CONDITIONING", "LATENT")
class BenchInputs:
    def run(self, shapes: str) -> Any:
        context, *latents = json.loads(shapes)
        parts = [torch.zeros(shape) for shape in latents]
        latent = parts[0] if len(parts) == 1 else comfy.nested_tensor.NestedTensor(parts)
        pooled = torch.zeros(1, 1280) if latents[0][1] == 4 else None  # SDXL cannot do without
        text = torch.randn(context, generator=torch.Generator().manual_seed(0))
        is_ltx = latents[0][1] == 128 and len(latents[0]) == 5
        mask = {"attention_mask": torch.ones(context[:2], dtype=torch.long)} if is_ltx else {}
        return [[text, {"pooled_output": pooled} | mask]], {"samples": latent}


@_node({"model": "MODEL", "serial": "INT"}, "MODEL")
class BenchClock:
    """Clocks that owe nothing to the Profiler: around the sampling loop, and around Python's queueing of each call."""

    def run(self, model: Any, serial: int) -> Any:
        def timed(executor: Any, *args: Any, **kwargs: Any) -> Any:
            _python_ms.clear()
            comfy.model_management.synchronize()
            start = time.perf_counter()
            result = executor(*args, **kwargs)
            comfy.model_management.synchronize()
            _loop_ms.append((time.perf_counter() - start) * 1e3)
            return result

        def queued(executor: Any, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = executor(*args, **kwargs)
            _python_ms.append((time.perf_counter() - start) * 1e3)
            return result

        model = model.clone()
        model.add_wrapper("sampler_sample", timed)
        model.add_wrapper("apply_model", queued)
        return (model,)


@_node({"model": "MODEL", "step": "INT"}, "MODEL")
class BenchBusy:
    """Notes what the GPU ran in one step. It hides torch's profiler from Dyno, which would replay no CUDA graph
    under it: the copies around those have to count too."""

    def run(self, model: Any, step: int) -> Any:
        steps = itertools.count(1)

        def traced(executor: Any, *args: Any, **kwargs: Any) -> Any:
            if next(steps) != step or not torch.cuda.is_initialized():
                return executor(*args, **kwargs)
            torch.cuda.synchronize()
            tracer = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            with tracer, mock.patch("torch.autograd._profiler_enabled", bool):
                result = executor(*args, **kwargs)
                torch.cuda.synchronize()
            _kernels_ms.update({event.key: event.self_device_time_total / 1e3 for event in tracer.key_averages()})
            return result

        model = model.clone()
        model.add_wrapper("predict_noise", traced)
        return (model,)


@_node({"latent": "LATENT"})
class BenchKernels:
    def run(self, latent: Any) -> Any:
        found = {name: ms for name, ms in _kernels_ms.items() if ms}
        _kernels_ms.clear()
        return {"ui": {"bench": [found]}}


@_node({"latent": "LATENT"})
class BenchResult:
    def run(self, latent: Any) -> Any:
        samples = latent["samples"].unbind()[0].float().cpu()
        digest = hashlib.sha256(samples.numpy().tobytes()).hexdigest()
        # Only the first call finds the GPU's queue empty. Later ones may wait for room in it.
        clocks = {"loop_ms": _loop_ms.pop(), "python_ms": next(iter(_python_ms), None)}
        return {"ui": {"bench": [clocks | {"finite": bool(samples.isfinite().all()), "digest": digest}]}}


@_node({"model": "MODEL"}, "MODEL")
class BenchCompileBlocks:
    """The host's own compile helper, given each block."""

    def run(self, model: Any) -> Any:
        model = model.clone(disable_dynamic=True)
        lists = [(n, m) for n, m in model.model.diffusion_model.named_children() if isinstance(m, torch.nn.ModuleList)]
        keys = [f"diffusion_model.{name}.{i}" for name, blocks in lists for i in range(len(blocks))]
        options = {"guard_filter_fn": lambda entries: ["transformer_options" not in e.name for e in entries]}
        set_torch_compile_wrapper(model=model, backend="inductor", keys=keys, options=options)
        return (model,)


@_node({"model": "MODEL"}, "MODEL")
class BenchOffloadHalf:
    """What the host does when only half of a model fits."""

    def run(self, model: Any) -> Any:
        def prepare(executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
            result = executor(patcher, *args, **kwargs)
            patcher.partially_unload(torch.device("cpu"), patcher.loaded_size() - patcher.model_size() // 2)
            return result

        model = model.clone()
        model.add_wrapper("prepare_sampling", prepare)
        return (model,)


@_node({"model": "MODEL", "waits": "BOOLEAN"}, "MODEL")
class BenchImagePrompt:
    """As IPAdapter does, it replaces every cross-attention of a UNet, and adds a second one over four tokens. If it
    `waits`, it also reads the noise level back from the GPU in each call, as IPAdapter Plus does."""

    def run(self, model: Any, waits: bool) -> Any:
        def attend(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
            start, heads = time.perf_counter(), options["n_heads"]
            out = optimized_attention(q, k, v, heads)
            if not waits or options["sigmas"][0].item() > 0:
                out = out + 0.1 * optimized_attention(q, k[:, :4], v[:, :4], heads)
            _patch_ms.append((time.perf_counter() - start) * 1e3)
            return out

        model = model.clone()
        for place in itertools.product(("input", "middle", "output"), range(9)):
            model.set_model_attn2_replace(attend, *place)
        return (model,)


@_node({"latent": "LATENT"})
class BenchPatchTime:
    """What a sampler spent inside BenchImagePrompt's patch."""

    def run(self, latent: Any) -> Any:
        total = sum(_patch_ms)
        _patch_ms.clear()
        return {"ui": {"bench": [total]}}


@_node({"images": "IMAGE"})
class BenchDiscard:
    """Ends a prompt without saving."""

    def run(self, images: Any) -> Any:
        return {}


@_node({"vae": "VAE", "shape": "STRING"})
class BenchDecode:
    """Times what the stock decode node calls. The peak is of torch's own memory, the first call's included."""

    def run(self, vae: Any, shape: str) -> Any:
        latent, times = torch.randn(json.loads(shape), generator=torch.Generator().manual_seed(0)), []
        for _ in range(6):
            start = time.perf_counter()
            vae.decode(latent)
            comfy.model_management.synchronize()
            times.append((time.perf_counter() - start) * 1e3)
        peak = torch.cuda.max_memory_allocated() if vae.device.type == "cuda" else 0
        machine = f"{comfy.model_management.get_torch_device_name(vae.device)}, torch {torch.__version__}."
        return {"ui": {"bench": [{"ms": times, "peak_bytes": peak, "machine": machine}]}}
