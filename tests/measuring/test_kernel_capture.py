import json

import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.host import outputs
from comfyui_dyno.profiling.kernel_capture import kernel_table, trace
from comfyui_dyno.profiling.kernel_capture.capture import Capture
from comfyui_dyno.profiling.report import to_json
from support.models import dense_model, load, lora, weights_of, with_lora, write
from support.profiles import profile

FLUX = TINY["flux"]


def span(cat, name, ts, dur, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "ts": ts,
        "dur": dur,
        "tid": int(cat in ("kernel", "gpu_memcpy")),
        "args": args,
    }


def gpu_trace(*kernels, lost=0):
    """Each kernel is (name, start, duration, what it was launched under). The step lasts 10 ms."""
    events = [span("user_annotation", "dyno|step", 0, 10_000)]
    for i, (name, start, duration, *under) in enumerate(kernels):
        at = 1 + i * 0.5
        events += [
            span("user_annotation" if u.startswith("dyno|") else "cpu_op", u, at + n / 100, 0.4 - n / 50)
            for n, u in enumerate(under)
        ]
        events.append(span("cuda_runtime", "cudaLaunchKernel", at + 0.1, 0.1, correlation=i))
        events += (
            []
            if i < lost
            else [span("gpu_memcpy" if "Memcpy" in name else "kernel", name, start, duration, correlation=i)]
        )
    return {"traceEvents": events}


def test_a_known_trace_adds_up():
    layer = "dyno|layer|qkv|1000|1000|500"
    table = kernel_table.summarise(
        gpu_trace(
            ("vectorized_elementwise_kernel", 100, 1000, "dyno|block|layers.0", layer, "aten::bitwise_and"),
            ("nvjet_tst_256x128", 1100, 2000, "dyno|block|layers.0", layer + " ", "aten::mm"),
            ("Memcpy HtoD (Pinned -> Device)", 2100, 1500),
            ("flash_fwd_kernel", 4000, 3000, "dyno|block|layers.1"),
            ("triton_poi_fused__scaled_dot_product_flash_attention_mul_1", 7000, 250),
            ("mystery", 8000, 250),
        ),
        on_gpu=True,
        dense="bfloat16",
    )
    spent = {name: ms for name, ms in table["categories"].items() if ms}
    assert spent == {
        "unpacking": 1.0,
        "matmul": 2.0,
        "transfer": 0.5,
        "attention": 3.0,
        "elementwise": 0.25,
        "other": 0.25,
    }
    assert table["idle_ms"] == 3.0
    assert table["by_block"] == [{"name": "layers.0", "ms": 3.0}, {"name": "layers.1", "ms": 3.0}]
    assert table["products"] == [{"precision": "bfloat16", "operations": 1e9, "ms": 2.0, "tops": 0.5}]


def test_a_prefetch_on_another_stream_is_charged_to_no_block_and_does_not_add_to_the_step():
    block, copy = "dyno|block|layers.0", "Memcpy HtoD (Pinned -> Device)"
    events = gpu_trace(("gemm", 100, 2000, block), (copy, 2100, 500, block), (copy, 2000, 6000, block))
    for event in events["traceEvents"]:
        event["args"]["stream"] = 21 if event["dur"] == 6000 else 7
    table = kernel_table.summarise(events, True, "float16")
    assert (table["categories"]["transfer"], table["prefetch_ms"], table["busy_ms"]) == (0.5, 6.0, 2.5)
    assert table["by_block"] == [{"name": "layers.0", "ms": 2.5}] and table["rows"][0]["ms"] == 6.5


def test_missing_events_are_said_and_never_count_as_zero():
    kernels = [("gemm", 100 * i, 50) for i in range(3)]
    assert kernel_table.summarise(gpu_trace(*kernels, lost=1), True, "float16")["status"] == "partial"
    nothing = kernel_table.summarise(gpu_trace(*kernels, lost=3), True, "float16")
    assert nothing["status"] == "unavailable" and "CUPTI" in nothing["reason"] and "idle_ms" not in nothing


def test_backslashes_and_invalid_bytes():
    assert trace.parse(b'{"a": "C:\\Users\\x\\\\y \\"q\\" \xff\x01"}') == {"a": 'C:\\Users\\x\\y "q" \ufffd\x01'}


@pytest.mark.parametrize("fault", ["start", "trace"])
def test_a_broken_profiler_costs_neither_the_timers_nor_the_picture(monkeypatch, fault):
    if fault == "start":
        monkeypatch.setattr(torch.profiler, "profile", lambda **_: (_ for _ in ()).throw(RuntimeError("no CUPTI")))
    else:
        monkeypatch.setattr(Capture, "_read_trace", lambda _: b'{"traceEvents": [{"ph": "X", ')
    picture, run = profile(FLUX, dense_model("flux"), kernels=True)
    assert torch.equal(picture, FLUX.sample(dense_model("flux")))
    assert run["kernels"]["status"] == "unavailable" and run["statistics"]["median_ms"] > 0


def test_ten_thousand_long_names_stay_small():
    table = kernel_table.summarise(gpu_trace(*((f"k{i}<b>{'x' * 800}", i, 1) for i in range(10_000))), True, "float16")
    assert len(to_json(table)) < 100_000
    assert sum(row["count"] for row in table["rows"]) == 10_000
    assert sum(row["ms"] for row in table["rows"]) == pytest.approx(10.0)


def test_a_real_capture_names_blocks_layers_and_stages(tmp_path):
    model = with_lora(load(write(tmp_path, "nvfp4", "flux")[0], "fast", "int8"), lora(weights_of("flux"), 0.1))
    kernels = profile(FLUX, model, kernels=True)[1]["kernels"]
    assert all(
        kernels["categories"][name] > 0
        for name in ("matmul", "attention", "unpacking", "activation_quantising", "lora")
    )
    assert sum(kernels["categories"].values()) + kernels["idle_ms"] == pytest.approx(kernels["step_ms"], rel=0.15)
    assert [row["name"] for row in kernels["by_block"]] == [
        "double_blocks.0",
        "double_blocks.1",
        "single_blocks.0",
        "single_blocks.1",
    ]
    assert {"img_attn.qkv", "linear2"} <= {row["name"] for row in kernels["by_layer"]}
    assert kernels["attention"][0]["calls"] == 4
    assert json.loads((outputs.folder() / kernels["trace_file"]).read_text())["traceEvents"]


def test_the_operations_of_a_stock_model_match_torchs_own_count():
    from torch.utils.flop_counter import FlopCounterMode

    model = dense_model("flux")
    with FlopCounterMode(display=False) as counter:
        FLUX.sample(model, steps=1)
    linear = sum(
        count for op, count in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm")
    )
    (products,) = profile(FLUX, model, kernels=True)[1]["kernels"]["products"]
    assert products["operations"] == pytest.approx(linear, rel=0.01) and products["ceiling_tops"] > 0
