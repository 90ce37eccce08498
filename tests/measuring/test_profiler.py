import mmap
import time

import comfy.model_management
import numpy as np
import pytest
import torch
from architectures import TINY
from comfy_execution.graph import DynamicPrompt
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode

from comfyui_dyno.nodes.measuring.compare.nodes import DynoCompare, DynoTune
from comfyui_dyno.nodes.measuring.inspect.nodes import DynoCapture, DynoLayerBench
from comfyui_dyno.nodes.measuring.profiler.node_clock import NodeClock
from comfyui_dyno.nodes.measuring.profiler.nodes import DynoProfiler
from comfyui_dyno.profiling import memory
from comfyui_dyno.profiling.report import file_stem, to_json
from support.models import dense_model, load, write
from support.profiles import before_each_call, delayed, findings, profile, profiler

FLUX = TINY["flux"]


@pytest.fixture
def model():
    return dense_model("flux")


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("family", ["flux", "minimax_h3", "sdxl"])
def test_the_picture_is_unchanged(family, kernels):
    model, settings = dense_model(family), {"sampler_name": "euler_ancestral", "cfg": 2.0}
    assert torch.equal(profile(TINY[family], model, kernels, **settings)[0], TINY[family].sample(model, **settings))


def test_known_delays_land_in_their_steps_and_previews_in_none(model):
    start = time.perf_counter()
    _, run = profile(FLUX, delayed(model, lambda call: 400 * (call == 3)), steps=6, callback=lambda *_: time.sleep(0.1))
    outside = (time.perf_counter() - start) * 1e3
    times, timing = [step["ms"] for step in run["steps"]], run["timing"]
    assert times[3] >= run["steps"][3]["calls_ms"][0] >= 400
    assert timing["between_steps_ms"] >= 590
    assert sum(times) + timing["between_steps_ms"] == pytest.approx(timing["sampling_ms"], rel=0.02)
    assert timing["sampling_ms"] + timing["load_ms"] <= outside
    assert [step["first"] for step in run["steps"]] == [True] + [False] * 5
    expected = dict(zip(("p10_ms", "median_ms", "p90_ms"), np.percentile(times[1:], [10, 50, 90]), strict=True))
    assert {key: run["statistics"][key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert run["statistics"]["slow_steps"] >= 1


@pytest.mark.gpu
@pytest.mark.alone
def test_asynchronous_work_is_counted_in_the_step_that_queued_it(model):
    cycles = 400_000_000
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()
    start = time.perf_counter()
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    known = (time.perf_counter() - start) * 1e3
    _, run = profile(FLUX, before_each_call(model, lambda call: call == 2 and torch.cuda._sleep(cycles)), steps=5)
    assert max(run["steps"][1:], key=lambda step: step["ms"]) is run["steps"][2]
    assert run["steps"][2]["ms"] > 0.9 * known
    assert run["memory"]["peak"]["device_bytes"] > run["memory"]["peak"]["torch_bytes"] > model.model_size()


@pytest.mark.parametrize(("sampler", "calls"), [("euler", [1, 1, 1]), ("heun", [1, 2, 2]), ("dpm_fast", [1, 2])])
def test_steps_and_model_calls_are_counted_apart(model, sampler, calls):
    made = []
    _, run = profile(FLUX, before_each_call(model, made.append), sampler_name=sampler)
    assert [step["model_calls"] for step in run["steps"]] == calls
    assert sum(calls) == len(made) and run["settings"]["steps"] == 3


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("kernels", [False, True])
def test_too_few_steps_give_nulls(model, steps, kernels):
    _, run = profile(FLUX, model, kernels, sigmas=torch.linspace(1, 0, steps + 1))
    assert len(run["steps"]) == steps
    assert run["statistics"]["median_ms"] is None and run["timing"]["steps_per_second"] is None
    assert (run["kernels"] or {}).get("status") == (("unavailable", "partial")[steps] if kernels else None)


@pytest.mark.parametrize(
    ("fault", "status"), [(ValueError, "failed"), (comfy.model_management.InterruptProcessingException, "cancelled")]
)
@pytest.mark.parametrize("at", [2, 3], ids=["timed step", "captured step"])
def test_a_run_that_stops_keeps_its_steps_and_the_next_one_works(model, fault, status, at):
    def stop(call):
        if call == at:
            raise fault

    profiled, runs = profiler(before_each_call(model, stop), kernels=True)
    with pytest.raises(fault):
        FLUX.sample(profiled, steps=4)
    FLUX.sample(profiled, steps=4)
    stopped, whole = runs()
    assert (stopped["status"], len(stopped["steps"]), stopped["kernels"]["status"]) == (status, at, "unavailable")
    assert (whole["status"], whole["kernels"]["status"]) == ("success", "complete")
    assert [step["captured"] for step in whole["steps"]] == [False, False, False, True]
    assert whole["statistics"]["count"] == 2
    assert profile(FLUX, model)[1]["settings"]["after_capture"]


@pytest.mark.parametrize("cache", [EasyCacheNode, LazyCacheNode])
@pytest.mark.parametrize("profiler_first", [False, True])
def test_the_stock_caches_skips_are_marked_and_kernels_come_from_a_computed_step(model, cache, profiler_first):
    def cached(model):
        return cache.execute(model, 1e9, 0.0, 1.0, False).result[0]

    def count(*_):
        computed[-1] = True

    profiled, runs = profiler(model if profiler_first else cached(model), kernels=True)
    computed = [False]
    with model.model.diffusion_model.img_in.register_forward_pre_hook(count):
        picture = FLUX.sample(
            cached(profiled) if profiler_first else profiled, steps=6, callback=lambda *_: computed.append(False)
        )
    (run,) = runs()
    assert [not step["cached"] for step in run["steps"]] == computed[:6] == [True] * 2 + [False] * 4
    assert [step["captured"] for step in run["steps"]] == [False, True] + [False] * 4
    assert run["kernels"]["status"] == "complete" and run["kernels"]["categories"]["matmul"] > 0
    assert torch.equal(picture, FLUX.sample(cached(model), steps=6))


@pytest.mark.parametrize("node", [DynoProfiler, DynoCapture, DynoLayerBench, DynoCompare, DynoTune])
def test_an_output_folder_that_cannot_be_written_is_named_before_sampling(model, tmp_path, node):
    calls = []
    model = before_each_call(model, calls.append)
    setup = {"positive": FLUX.conditioning(), "latent_image": {"samples": FLUX.latent()}}
    inputs = {
        DynoLayerBench: {"model": model, **setup},
        DynoCompare: {"models": {"model0": model}, "vae": None, **setup},
        DynoTune: {"model": model, "vae": None, **setup},
    }
    (tmp_path / "output").write_text("a file where the folder should be")
    with pytest.raises(OSError, match="cannot write in .*output.*Make room"):
        node.execute(**inputs.get(node, {"model": model}))
    assert not calls


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch tracks a GPU's peak itself")
def test_memory_that_is_freed_again_counts_in_the_peak():
    peak = memory.Peak(torch.device("cpu"))
    before = peak.result()["process_bytes"]
    # Pages of its own: malloc may hand out some that earlier tests left resident.
    with peak.watching(), mmap.mmap(-1, 200 << 20) as held:
        held[:: mmap.PAGESIZE], deadline = b"x" * (len(held) // mmap.PAGESIZE), time.monotonic() + 30
        while peak.highest["process_bytes"] < before + (190 << 20) and time.monotonic() < deadline:
            time.sleep(0.01)
    assert peak.result()["process_bytes"] - before >= 190 << 20


def test_the_prompts_time_leaves_out_a_capture_and_its_peak_covers_the_samplers(model, monkeypatch):
    graph = DynamicPrompt({"3": {"class_type": "KSampler", "inputs": {}}})
    monkeypatch.setattr(NodeClock, "current", clock := NodeClock("p", graph, start := time.perf_counter() * 1e3))
    clock.while_running.close()  # as on a GPU, where it reads memory only between nodes
    held = []
    model = before_each_call(
        delayed(model, lambda call: 1500 * (call == 3)),
        lambda call: held.append(torch.ones(25 << 20, device=model.load_device)) if call == 1 else held.clear(),
    )
    profiled, runs = profiler(model, kernels=True)
    FLUX.sample(profiled, steps=4)
    (finish,) = clock.on_end
    finish()
    outside, (run,) = time.perf_counter() * 1e3 - start, runs()
    timing, peaks = run["timing"], run["memory"]
    usual = (run["steps"][1]["ms"] + run["steps"][2]["ms"]) / 2
    assert timing["capture_slowdown_ms"] == pytest.approx(run["steps"][3]["ms"] - usual, rel=1e-4)
    assert timing["end_to_end_ms"] <= outside - timing["capture_ms"] - 1500 + usual
    assert all(peaks["prompt_peak"][source] >= count for source, count in peaks["peak"].items() if count)


def test_two_profilers(model):
    first, first_runs = profiler(model, kernels=True)
    second, second_runs = profiler(first, kernels=True)
    FLUX.sample(second)
    (a,), (b,) = first_runs(), second_runs()
    assert len(a["steps"]) == len(b["steps"]) == 3
    assert sorted(run["kernels"]["status"] for run in (a, b)) == ["complete", "unavailable"]


def test_unknown_keywords_reach_the_network(model):
    seen = []
    model.set_model_unet_function_wrapper(
        lambda apply, call: apply(call["input"], call["timestep"], novel=7, **call["c"])
    )
    model.add_wrapper("diffusion_model", lambda executor, *a, **k: (seen.append(k["novel"]), executor(*a, **k))[1])
    profile(FLUX, model, kernels=True)
    assert seen == [7, 7, 7]


def test_the_report_says_what_the_loader_did(tmp_path):
    _, run = profile(FLUX, load(write(tmp_path, "nvfp4", "flux")[0], "fast"))
    assert run["settings"]["loader"]["format"] == "nvfp4" and run["settings"]["file"] == "flux-nvfp4.safetensors"
    if not torch.cuda.is_available():
        assert {"reference_path", "fast_unavailable"} <= findings(run).keys()
        assert run["memory"]["peak"]["device_bytes"] is None and run["memory"]["peak"]["process_bytes"] > 0


def test_what_json_lacks_becomes_null():
    assert (
        to_json({"a": [float("nan"), float("-inf"), 1.5, True, 2**40]})
        == '{"a": [null, null, 1.5, true, 1099511627776]}'
    )


@pytest.mark.parametrize("label", ["../../x", "C:\\evil", "a/b\0<c>", "é" * 5000, "CON"])
def test_a_label_cannot_steer_a_file_name(label):
    stem = file_stem(label)
    assert len(stem) < 70 and all(
        character.isascii() and (character.isalnum() or character in "-_") for character in stem
    )
