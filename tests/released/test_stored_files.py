"""Files that the released code wrote (record.py) open whole, and give what they gave then.
The stored workflow is opened in tests/browser/test_workflows.py, which has a page loaded."""

import json
import re
import shutil

import folder_paths
import host
import jsonschema
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from support.command import in_process, saved
from support.released import FILES, SAVED_FORMATS, dyno, key_paths, reports_of_nodes, run, sample, stored, unpack
from support.server import demo_prompt

pytestmark = pytest.mark.real_padding

REPORT, SLOWER, PICTURE = FILES / "report.json", FILES / "report-slower.json", FILES / "picture.png"
GPU = torch.cuda.is_available()
ROUNDING = 2e-3 if GPU else 1e-4  # of float32 sums in another order


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The input folder, and that of diffusion models."""
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    extensions = folder_paths.folder_names_and_paths["diffusion_models"][1]
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], extensions))
    return tmp_path


def saved_model(format, folder):
    return run("DynoLoadModel", unpack(f"saved-{format}.safetensors", folder), "exact")


def lost_keys(old, new):
    """What a script could read in the old report, and not in the new. Which findings a run has is chance."""
    return sorted(path for path in key_paths(old) - key_paths(new) if "findings[]" not in path)


@pytest.mark.parametrize("format", SAVED_FORMATS)
def test_a_saved_model_stays_packed_and_samples_what_it_did(folder, format):
    loaded = saved_model(format, folder)
    expected = safetensors.torch.load_file(FILES / "saved-latents.safetensors")[format]
    assert (sample(loaded.result[0]) - expected).norm() < ROUNDING * expected.norm()
    assert "10 layers" in loaded.ui["dyno_status"][0]


def test_a_capture_replays_to_the_answer_that_it_holds(folder):
    name = unpack("demo.call.safetensors", folder)
    result = json.loads(run("DynoReplay", run("DynoDemoModel").result[0], name, 1).result[0])
    assert result["relative_error"] < ROUNDING
    assert result.keys() >= {"capture", "ms", "samples_ms", "first_ms", "relative_error", "max_error"}


def test_a_preset_names_all_its_levers_and_knows_its_model(folder):
    shutil.copy(FILES / "every-lever.preset.json", folder)
    applied, *notes = run("DynoPreset", run("DynoDemoModel").result[0], "every-lever.preset.json").ui["dyno_status"]
    assert "fast + attention + compile + first_block 0.08" in applied
    assert [note for note in notes if "Tuned for" in note and "Tuned for the GPU x86_64" not in note] == []


def test_a_preset_with_a_cache_samples_what_it_did(folder):
    shutil.copy(FILES / "cache.preset.json", folder)
    (model,) = run("DynoPreset", run("DynoDemoModel").result[0], "cache.preset.json").result
    expected = safetensors.torch.load_file(FILES / "preset-latent.safetensors")["latent"]
    assert (sample(model, side=4, steps=8) - expected).norm() < ROUNDING * expected.norm()


@pytest.mark.parametrize("name", ["report.json", "report-slower.json", "comparison.json", "layer-bench.json"])
def test_the_schema_is_where_it_was_and_accepts_a_report(name):
    schema = json.loads((host.ROOT / "profiling" / "report.schema.json").read_text(encoding="utf-8"))
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(stored(name))
    assert not validator.is_valid(stored(name) | {"schema": 2})


@pytest.mark.skipif(GPU, reason="the stored reports are a CPU's, and a GPU's measure other things")
def test_compare_and_the_layer_bench_write_every_key_that_they_did(folder):
    for name, report in reports_of_nodes(saved_model("nvfp4", folder).result[0]).items():
        assert lost_keys(stored(name), report) == []


def test_two_reports_compare_as_they_did():
    then = next(line for line in (FILES / "compared.txt").read_text().splitlines() if line.startswith("demo "))
    figures = re.findall(r"[\d.]+ m?s|\+[\d.]+%", then)[:3]  # both steps and the change
    done = dyno("compare", REPORT, SLOWER)
    assert done.returncode == 0 and len(figures) == 3
    assert any(all(word in line for word in (*figures, "slower")) for line in done.stdout.splitlines()), done.stdout


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([REPORT, SLOWER, "--fail-slower", "5%"], 1),
        ([REPORT, SLOWER, "--fail-slower", "10000"], 0),
        ([SLOWER, REPORT, "--fail-slower", "5%"], 0),
        ([REPORT, REPORT, "--fail-slower", "5%", "--no-fail-noisy"], 0),  # with the changelog's step
        ([REPORT, SLOWER, "--fail-slower", "0.05"], 2),
        ([REPORT, FILES / "workflow.json"], 2),
    ],
    ids=["slower", "within the limit", "faster", "the same", "an unclear limit", "no report"],
)
def test_compare_exits_as_it_did(arguments, code):
    done = dyno("compare", *arguments)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr


@pytest.mark.server
def test_a_saved_picture_runs_again_to_the_same_picture_and_a_report_with_every_key(server, tmp_path):
    flags = ["--runs", 1, "--kernels", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    done = dyno("run", PICTURE, "--server", server.url, "--set", "SaveImage.filename_prefix=released", *flags)
    assert done.returncode == 0 and "<script" in (tmp_path / "r.html").read_text(encoding="utf-8"), done.stderr
    now, then = (
        np.asarray(Image.open(path), float) for path in (max(server.base.glob("output/released_*.png")), PICTURE)
    )
    if GPU:  # the server samples in 16 bits there
        assert np.abs(now - then).mean() < 3
    else:
        assert np.abs(now - then).max() <= 1
        assert lost_keys(stored("report.json"), json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))) == []


@pytest.mark.server
@pytest.mark.parametrize(
    "arguments",
    [[FILES / "absent.json"], [PICTURE, "--runs", "0"], [FILES / "workflow-exported.json"]],
    ids=["no file", "a bad flag", "a workflow that the server refuses"],
)
def test_run_exits_with_2_for(server, arguments):
    done = dyno("run", *arguments, "--server", server.url)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stdout + done.stderr


@pytest.mark.server
@pytest.mark.skipif(GPU, reason="the stored runs are a CPU's")
def test_a_tuning_that_was_stopped_goes_on_from_all_its_runs(server, tmp_path, capsys):
    """bc6f97b wrote the file, with these options, until its second unseen seed."""
    prompt = demo_prompt(3)
    prompt["3"]["inputs"]["denoise"] = 0.05
    progress = tmp_path / unpack("demo.tuned.progress", tmp_path)
    then = json.loads(progress.read_bytes())["runs"]
    options = "--min-psnr", 1, "--without", "attention,compile,vae,cache,products", "--json", "-"
    out, said = in_process(capsys, "tune", saved(tmp_path / "demo.json", prompt), "--server", server.url, *options)
    assert f"Resuming with {len(then)} earlier runs" in said and not progress.exists()
    winner = json.loads(out)["rows"][-1]
    assert winner["winner"] and winner["psnr"] <= min(run["psnr"] for run in then.values())
    assert then["1 step, seed 3, run 1"]["previews"][0]["picture"] in (tmp_path / "demo.tuned.html").read_text("utf-8")
