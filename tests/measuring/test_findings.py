"""Each cause is planted in a real run. Those of the levers are in their own tests."""

import itertools
import time
from dataclasses import replace

import comfy.ldm.flux.layers
import comfy.sd
import comfy_kitchen
import pytest
import torch
from architectures import TINY

from comfyui_dyno.command import text
from comfyui_dyno.nodes.host.facts import SPEED_UP_OPTION
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind, regional, speedup
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling import environment
from comfyui_dyno.profiling.findings import diagnose
from comfyui_dyno.profiling.kernel_capture import ceilings
from comfyui_dyno.profiling.report import new_report
from comfyui_dyno.profiling.timers import now_ms
from support.models import FLUX2, dense_model, load, lora, weights_of, with_lora, write
from support.profiles import before_each_call, delayed, findings, lever, profile

ON_GPU = torch.cuda.is_available()
LOKR = {
    f"diffusion_model.double_blocks.0.img_attn.qkv.lokr_w{i}": torch.ones(shape) / 64
    for i, shape in ((1, (12, 4)), (2, (64, 64)))
}


def found(model, kernels=False, architecture=FLUX2):
    """Whatever else this machine is doing must not count as the run's noise."""
    architecture.sample(model, steps=1)
    _, run = profile(architecture, model, kernels, steps=5)
    steps = [step | {"ms": run["statistics"]["median_ms"]} for step in run["steps"]]
    return findings({"findings": diagnose(run | {"steps": steps}, [])})


def with_attention(model, attend):
    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = attend
    return model


@pytest.fixture
def generated(monkeypatch):
    """Stands in for Inductor, with code that takes a known time longer."""
    torch._dynamo.reset()
    monkeypatch.setattr(regional, "_kinds", {})

    def use(seconds):
        monkeypatch.setattr(
            compiled_kind, "generate_code", lambda graph, *_: lambda *a: (time.sleep(seconds), graph(*a))[1]
        )

    return use


def test_a_healthy_run_has_no_findings():
    model = lever(DynoAttention, with_lora(dense_model(), lora(weights_of("flux2"), 0.1)))
    assert found(lever(DynoCache, model, threshold=10.0, max_skips=1)) == {}
    assert found(model, kernels=True).keys() <= ({"waiting_for_python"} if ON_GPU else set())


@pytest.mark.newest
def test_a_stock_format_that_is_emulated(tmp_path):
    if ON_GPU and torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("Blackwell multiplies NVFP4 itself")
    finding = found(comfy.sd.load_diffusion_model(str(write(tmp_path, "nvfp4")[0])), kernels=True)["emulated_format"]
    assert "nvfp4" in finding["title"] and finding["cost_ms"] > 0 and "Dyno Load Model" in finding["remedy"]


@pytest.mark.gpu
def test_comfy_kitchens_cuda_back_end_is_off(tmp_path):
    model = comfy.sd.load_diffusion_model(str(write(tmp_path, "int8_rotated")[0]))
    assert "kitchen_cuda_off" not in found(model)
    comfy_kitchen.disable_backend("cuda")
    try:
        assert "kitchen_cuda_off" in found(model)
    finally:
        comfy_kitchen.enable_backend("cuda")


@pytest.mark.skipif(ON_GPU, reason="there, a tiny model's unpacking is hidden behind Python")
def test_evenly_slower_is_told_from_erratic(tmp_path):
    even = found(load(write(tmp_path, "gguf")[0]), kernels=True)
    assert even["evenly_slower"]["cost_ms"] > 0 and "erratic_steps" not in even


def test_a_format_is_charged_for_the_quicker_product_that_it_forgoes(tmp_path, monkeypatch):
    monkeypatch.setattr(ceilings, "matmul_ceiling", lambda *_: 100.0)
    monkeypatch.setattr(ceilings, "fast_ceiling", lambda _: 400.0)
    _, run = profile(FLUX2, comfy.sd.load_diffusion_model(str(write(tmp_path, "nvfp4")[0])), kernels=True)
    spent = run["kernels"]["categories"]
    expected = 3 * (spent["unpacking"] + spent["activation_quantising"] + 0.75 * spent["matmul"])
    assert findings(run)["emulated_format"]["cost_ms"] == pytest.approx(expected, rel=0.01)


def test_erratic_steps_come_with_the_reason_for_compiling():
    torch._dynamo.reset()
    grow = torch.compile(torch.sin, backend="eager", dynamic=False)
    _, run = profile(FLUX2, before_each_call(dense_model(), lambda call: grow(torch.ones(call + 1))), steps=5)
    finding = findings(run)["erratic_steps"]
    assert finding["cost_ms"] == pytest.approx(sum(step["compile_ms"] for step in run["steps"][2:]), rel=1e-4)
    assert "size mismatch" in finding["evidence"] and not {"noisy", "evenly_slower"} & findings(run).keys()


def test_streamed_weights_and_their_lora(offloaded):
    both = found(with_lora(dense_model(), lora(weights_of("flux2"), 0.1)))
    assert {"streamed_weights", "lora_reapplied"} <= both.keys()


def test_moving_a_model_that_does_not_fit_is_not_a_finding_of_its_own(offloaded):
    _, run = profile(FLUX2, dense_model())
    run["timing"]["load_ms"] = 1e6
    assert "loading_dominates" not in findings({"findings": diagnose(run, [])})
    run["settings"]["weights"]["streamed_bytes"] = 0
    assert diagnose(run, [])[0]["id"] == "loading_dominates"


def test_streamed_blocks_are_reported_and_left_to_their_own_findings(offloaded):
    facts = {"blocks": 4, "streamed_blocks": 3, "resident_bytes": 2**30, "streamed_bytes": 3 * 2**30, "pinned": True}
    facts |= {"fetched_bytes": 9 * 2**30, "link_gib_s": 12.5, "wait_ms": 40.0, "activation_bytes": None}
    facts |= {"feed_forward_chunks": 1}
    model = dense_model("flux")
    streamed = before_each_call(model, lambda _: setattr(model.model.dyno_journal, "streaming", facts))
    _, run = profile(TINY["flux"], streamed, steps=2)
    assert run["memory"]["streaming"] == facts and run["settings"]["weights"]["streamed_bytes"] > 0
    run["timing"]["load_ms"] = 1e6
    assert not {"streamed_weights", "loading_dominates"} & findings({"findings": diagnose(run, [])}).keys()
    printed = text.summary(new_report(environment.describe(model.load_device), [run], "success"))
    assert "1.00 GiB resident, 3.00 GiB streamed (3 of 4 blocks)" in printed and "the GPU waited 40.0 ms" in printed
    assert "9.00 GiB fetched from pinned memory at 12.5 GiB/s" in printed


@pytest.mark.parametrize("distance", [float("nan"), float("inf"), 0.0])
def test_a_cache_whose_distance_is_no_positive_number_does_not_cost_the_report(distance):
    def decide(_):
        model.model.dyno_journal.settings["cache"] = {"threshold": 0.1}
        model.model.dyno_journal.events.append({"skipped": False, "distance": distance, "allowed": True})

    model = dense_model("flux")
    _, run = profile(TINY["flux"], before_each_call(model, decide), steps=2)
    assert ("not finite" in findings(run)["cache_never_hit"]["remedy"]) == (distance != 0)


@pytest.mark.gpu
@pytest.mark.alone
def test_the_gpu_waits_for_python():
    assert found(delayed(dense_model(), 100), kernels=True)["waiting_for_python"]["cost_ms"] >= 5 * 100
    busy = before_each_call(dense_model(), lambda _: torch.cuda._sleep(800_000_000))
    assert "waiting_for_python" not in found(busy, kernels=True)


def test_a_slow_attention_back_end():
    def wasteful(default, *args, **kwargs):
        return [default(*args, **kwargs) for _ in range(10)][-1]

    architecture = FLUX2.changed(((1, 128, 64, 64),) if ON_GPU else FLUX2.latents, FLUX2.context)
    assert next(iter(found(with_attention(dense_model(), wasteful), True, architecture))) == "slow_attention"


@pytest.mark.parametrize("backend", ["auto", "flash"])
def test_dyno_attention_on_auto_is_not_recommended_to_a_model_that_has_it(backend):
    _, run = profile(FLUX2, lever(DynoAttention, dense_model(), backend=backend), kernels=True, steps=4)
    for shape in run["kernels"]["attention"]:
        shape |= {"ms": run["statistics"]["computed_median_ms"], "best_ms": 0.0}  # as in a disturbed capture
    assert ("slow_attention" in findings({"findings": diagnose(run, [])})) == (backend != "auto")


@pytest.fixture
def before_attention(monkeypatch):
    """Plants an action in the blocks' own code. Blocks with another node's hook or patch would not be compiled."""

    def plant(action):
        def attention(*args, **kwargs):
            action()
            return own(*args, **kwargs)

        own = comfy.ldm.flux.layers.attention
        monkeypatch.setattr(comfy.ldm.flux.layers, "attention", attention)

    return plant


def test_a_graph_break_is_named_in_every_run(generated, before_attention):
    generated(0)
    assert "graph_breaks" not in found(lever(DynoCompile, dense_model()))
    before_attention(lambda: torch._dynamo.graph_break())
    model = lever(DynoCompile, dense_model())
    profile(FLUX2, model, steps=1)
    assert "graph_break" in found(model)["graph_breaks"]["evidence"]


@pytest.fixture
def slow_unless_compiled(before_attention):
    def model():
        before_attention(lambda: None if torch.compiler.is_compiling() else time.sleep(0.1))
        return dense_model()

    return model


@pytest.mark.parametrize("slower", [False, True])
def test_a_compile_that_will_not_repay_itself(generated, slow_unless_compiled, slower):
    generated(0.1 * slower)
    model = dense_model() if slower else slow_unless_compiled()
    assert ("compile_wont_repay" in found(lever(DynoCompile, model, cuda_graphs=False))) == slower
    if slower:
        model.model_options[SPEED_UP_OPTION] = {"quality": "same", "choices": []}
        remedy = found(lever(DynoCompile, model, cuda_graphs=False))["compile_wont_repay"]["remedy"]
        assert "Dyno Speed Up" in remedy and "Dyno Compile" not in remedy


@pytest.mark.parametrize("quiet_calls", range(1, 6))
def test_another_program_that_starts_while_a_compile_is_timed_does_not_condemn_it(
    generated, slow_unless_compiled, monkeypatch, quiet_calls
):
    def clock(_):
        """Read before and after each call. Once the other program has started, a call takes a second longer."""
        return now_ms(model.load_device) + 1e3 * max(0, next(readings) - 2 * quiet_calls + 1)

    def time_speedup(*arguments):
        nonlocal readings
        readings = itertools.count()
        return speedup.time_speedup(*arguments)

    generated(0)
    model, readings = lever(DynoCompile, slow_unless_compiled(), cuda_graphs=False), None
    monkeypatch.setattr(speedup, "now_ms", clock)
    monkeypatch.setattr(compiled_kind, "time_speedup", time_speedup)
    assert "compile_wont_repay" not in found(model)


def test_timings_that_another_program_slowed_throughout_are_not_reported(generated, slow_unless_compiled, monkeypatch):
    generated(0)
    readings = itertools.count()
    monkeypatch.setattr(speedup, "now_ms", lambda _: 1e3 * next(readings))  # every call takes a second
    _, run = profile(FLUX2, lever(DynoCompile, slow_unless_compiled(), cuda_graphs=False), steps=4)
    assert run["compile"]["saved_ms_per_run"] is None and "compile_wont_repay" not in findings(run)


@pytest.mark.real_padding
def test_what_a_compile_saves_at_one_size_is_not_claimed_for_another(generated):
    generated(0.1)
    model = lever(DynoCompile, dense_model(), cuda_graphs=False)
    assert "compile_wont_repay" in found(model)
    # The host pads the text to 512 tokens, so these have about 1.1 and 3 times as many in all.
    assert "compile_wont_repay" in found(model, architecture=replace(FLUX2, latents=((1, 128, 8, 8),)))
    _, run = profile(replace(FLUX2, latents=((1, 128, 32, 32),)), model)
    assert run["compile"]["saved_ms_per_run"] is None and "compile_wont_repay" not in findings(run)


def test_a_lora_that_matches_nothing_and_one_that_is_merged_each_step(tmp_path):
    model = load(write(tmp_path, "fp8")[0])
    assert "lora_unmatched" in found(with_lora(model, lora(weights_of("wan"), 0.1)))
    assert "1 layers" in found(with_lora(model, LOKR))["lora_reapplied"]["evidence"]
    assert not {"lora_unmatched", "lora_reapplied"} & found(with_lora(model, lora(weights_of("flux2"), 0.1))).keys()


def test_noise():
    _, run = profile(TINY["flux"], delayed(dense_model("flux"), lambda call: 500 * (call % 2)), steps=6)
    assert "noisy" in findings(run)
