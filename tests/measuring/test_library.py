import importlib.metadata
import json
import subprocess
import sys
import time

import host
import numpy as np
import pytest
import torch

from comfyui_dyno.profiling import environment
from comfyui_dyno.profiling.library import profile
from comfyui_dyno.profiling.report import to_json
from support.command import dyno
from support.profiles import strict


@pytest.fixture(scope="module")
def pipeline():
    from diffusers import DDPMPipeline

    return DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")


def picture(pipeline):
    return pipeline(num_inference_steps=5, generator=torch.Generator().manual_seed(0), output_type="np").images


@pytest.mark.download
def test_a_diffusers_pipeline_gives_the_same_report_and_the_same_picture(pipeline, tmp_path):
    expected = picture(pipeline)
    delay = pipeline.unet.register_forward_pre_hook(lambda *_: time.sleep(0.1))
    with delay, profile(pipeline, "cifar", kernels=True, path=tmp_path / "r.json"):
        assert np.array_equal(picture(pipeline), expected)
    (run,) = strict((tmp_path / "r.json").read_text())["runs"]
    assert [(step["model_calls"], step["captured"]) for step in run["steps"]] == [(1, False)] * 4 + [(1, True)]
    assert all(step["ms"] >= 100 for step in run["steps"][1:])
    assert run["kernels"]["categories"]["matmul"] > 0 < run["kernels"]["categories"]["attention"]
    assert "forward" not in vars(pipeline.unet) and "step" not in vars(pipeline.scheduler)
    assert "+0.0%" in dyno("compare", tmp_path / "r.json", tmp_path / "r.json")


@pytest.mark.download
def test_each_call_is_a_run_and_one_that_fails_leaves_the_others(pipeline):
    kind = type(pipeline)
    with pytest.raises(ZeroDivisionError), profile(pipeline) as report:
        for steps in (3, 2):
            time.sleep(1)  # the user's own code, which is in no run
            pipeline(num_inference_steps=steps)
        with pipeline.unet.register_forward_hook(lambda *_: 1 / 0):
            picture(pipeline)
    runs = strict(to_json(report))["runs"]
    assert [(run["status"], len(run["steps"])) for run in runs] == [("success", 3), ("success", 2), ("failed", 0)]
    assert all(run["timing"]["end_to_end_ms"] - run["timing"]["sampling_ms"] < 1000 for run in runs)
    assert report["status"] == "failed" and type(pipeline) is kind and "forward" not in vars(pipeline.unet)


@pytest.mark.download
def test_loops_of_the_users_own_are_runs_too(pipeline):
    with profile(pipeline) as report:
        for _ in range(2):
            pipeline.scheduler.set_timesteps(2)
            for t in pipeline.scheduler.timesteps:
                pipeline.scheduler.step(pipeline.unet(x := torch.zeros(1, 3, 32, 32), t).sample, t, x)
    assert [[step["model_calls"] for step in run["steps"]] for run in report["runs"]] == [[1, 1], [1, 1]]


@pytest.mark.parametrize("first", [True, False], ids=["both", "only the second"])
def test_wans_second_network_is_timed_and_shown_apart(tmp_path, first):
    from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

    def network(seconds):
        made = WanTransformer3DModel((1, 2, 2), 2, 12, 16, 16, 32, 32, 32, 1, rope_max_seq_len=32)
        made.register_forward_hook(lambda *_: time.sleep(seconds))
        return made

    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    networks = {"transformer": network(0) if first else None, "transformer_2": network(0.05)}
    wan = WanPipeline(None, None, None, scheduler, boundary_ratio=0.6 if first else 1.0, **networks)
    with profile(wan, path=tmp_path / "r.json"):
        size = {"height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 8}
        wan(prompt_embeds=torch.ones(1, 4, 32), guidance_scale=1.0, output_type="latent", **size)
    (run,) = strict((tmp_path / "r.json").read_text())["runs"]
    assert [step["model_calls"] for step in run["steps"]] == [1] * 8
    if first:
        early = int((scheduler.timesteps >= 600).sum())
        assert [(n["name"], n["steps"]) for n in run["networks"]] == [
            ("transformer", early),
            ("transformer_2", 8 - early),
        ]
        assert [i for i, step in enumerate(run["steps"]) if step["first"]] == [0, early]
        assert run["networks"][1]["median_ms"] >= 50 and "forward" not in vars(wan.transformer_2)


def test_the_library_never_imports_comfyui():
    script = (
        "import host, json, sys; host.import_pack(); import comfyui_dyno.profiling.library; "
        "print(json.dumps([*sys.modules]))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=host.ROOT / "scripts"))
    assert "torch" in modules and not {"comfy", "comfy_kitchen", "comfyui_dyno.nodes"} & set(modules)


@pytest.mark.parametrize("real", [False, True], ids=["namesake", "wheel for another torch"])
def test_nunchaku_is_recognised_and_never_imported(tmp_path, monkeypatch, real):
    (tmp_path / "nunchaku" / ("models" if real else "data")).mkdir(parents=True)
    (tmp_path / "nunchaku" / "__init__.py").write_text("raise SystemExit('undefined symbol')")
    (tmp_path / "nunchaku-1.0.dist-info").mkdir()
    (tmp_path / "nunchaku-1.0.dist-info" / "METADATA").write_text("Name: nunchaku\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    said = environment.describe(torch.device("cpu"))["nunchaku"]
    assert said.startswith(importlib.metadata.version("nunchaku")) and ("unrelated" in said) != real
