import itertools
import json
import math
import re
from io import BytesIO

import comfy.model_management
import folder_paths
import pytest
import torch
from architectures import TINY
from PIL import Image

from comfyui_dyno.nodes.host import outputs
from comfyui_dyno.nodes.levers import presets
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.measuring.compare import sheet, tuning, variants
from comfyui_dyno.nodes.measuring.compare.nodes import DynoCompare, DynoPreset, DynoTune
from comfyui_dyno.profiling.quality import psnr, ssim
from comfyui_dyno.tuning.levers import compute
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import before_each_call, findings, lever, profile, strict

APPLIED = presets.applied  # before `invented` replaces it


class ThreeChannels:
    """A VAE that shows a latent's first channels."""

    def decode(self, latent):
        return torch.sigmoid(latent[:, :3].movedim(1, -1).float() / 4)


def setup_of(family="flux", steps=4):
    return {
        "positive": TINY[family].conditioning(),
        "latent_image": {"samples": TINY[family].latent()},
        "steps": steps,
        "vae": ThreeChannels(),
    }


def compare(models, family="flux", **inputs):
    picture, text = DynoCompare.execute(
        {f"model{i}": m for i, m in enumerate(models)}, **setup_of(family), **{"repeats": 3} | inputs
    ).result
    return picture, strict(text)["comparison"]


@pytest.fixture
def clock(monkeypatch):
    """A computed step costs what its label says, give or take 1%. Each run takes `drift` times as long as the last."""
    costs, sample, made = {}, variants.Variant.sample, []

    def on_this_clock(trial, *args, **kwargs):
        done = len(trial.runs)
        sample(trial, *args, **kwargs)
        made.append(trial)
        each = math.prod(cost for word, cost in costs.items() if word in trial.label)
        each *= 100 * (1 + (done % 3 - 1) / 100) * costs.get("drift", 1) ** len(made)
        for run in trial.runs[done:]:
            for step in run["steps"]:
                step["ms"] = 0.0 if step["cached"] else each
            run["timing"]["sampling_ms"] = sum(step["ms"] for step in run["steps"])

    monkeypatch.setattr(variants.Variant, "sample", on_this_clock)
    return costs


def test_quality_measures_match_scikit_image():
    from skimage import metrics

    a = torch.rand(1, 40, 50, 3, generator=torch.manual_seed(0))
    b = (a + torch.randn_like(a) / 10).clamp(0, 1)
    pair = a[0].double().numpy(), b[0].double().numpy()
    assert psnr(a.half(), a.half() + 1) == pytest.approx(0, abs=0.01)
    assert psnr(a, b) == pytest.approx(metrics.peak_signal_noise_ratio(*pair, data_range=1))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 2}
    assert ssim(a, b) == pytest.approx(metrics.structural_similarity(*pair, **options))


def test_variants_share_their_noise_and_keep_their_levers_to_themselves(clock):
    clock["slow"] = 1.1
    base = dense_model("flux")
    cached = lever(DynoCache, base, method="first_block", threshold=10.0)
    picture, result = compare([base, cached, base, base], labels="plain, cached, , slow")
    rows = {row["label"]: row for row in result["rows"]}
    verdicts = {
        "plain": "baseline",
        "cached": "faster",
        "model2": "no difference",
        "slow": "slower",
        "plain, 2 steps": "faster",
    }
    assert {label: row["verdict"] for label, row in rows.items()} == verdicts
    assert rows["model2"]["identical"] and rows["model2"]["psnr"] is None and result["interleaved"]
    expected = psnr(*(ThreeChannels().decode(TINY["flux"].sample(model, steps=4)) for model in (cached, base)))
    assert rows["cached"]["psnr"] == pytest.approx(expected, rel=1e-5)
    assert rows["slow"]["speedup_interval"][0] < 1 / 1.1 < rows["slow"]["speedup_interval"][1]
    assert picture.shape == (1, 16, 40, 3) and not picture[0, 8:, :8].any() and picture[0, 8:, 8:16].any()


@pytest.fixture
def invented(monkeypatch):
    """Runs that take the time that `invented.ms(label)` gives, and sample nothing. All pictures are the same."""
    model = dense_model("flux")
    template, picture = profile(TINY["flux"], model, steps=1)[1], torch.zeros(1, 4, 4, 3)

    def sample(trial, vae, seed=None, timed=True):
        ms = sample.ms(trial.label)
        steps = [template["steps"][0] | {"ms": ms}]
        run = template | {"steps": steps, "timing": template["timing"] | {"sampling_ms": ms}}
        trial.warm_up = run
        trial.runs += [run] * timed
        if vae:
            trial.pictures[seed or 0] = picture + sample.error(trial.label)

    sample.model, sample.error = model, lambda _: 0
    monkeypatch.setattr(variants.Variant, "sample", sample)
    monkeypatch.setattr(presets, "applied", lambda _, model: model)
    return sample


def test_compare_finds_a_large_change_through_noise_and_says_when_it_cannot_tell(invented):
    times = {"old": [2000, 2290, 2600], "slow": [3600, 4150, 4800], "wild": [1500, 2300, 3600]}
    turns = {label: iter([1, *each]) for label, each in times.items()}
    invented.ms = lambda label: next(turns[label])
    old, slow, wild = compare([invented.model] * 3, labels="old, slow, wild", fewer_steps=0)[1]["rows"]
    assert slow["verdict"] == "slower" and slow["speedup"] == pytest.approx(old["ms"] / slow["ms"])
    assert wild["verdict"] == "too noisy" and "the machine is too busy" in wild["verdict_text"]


def test_a_label_stays_with_its_socket_when_another_model_is_muted(invented):
    invented.ms = lambda _: 1
    models = {"model0": invented.model, "model2": invented.model, "model3": invented.model}
    text = DynoCompare.execute(models, **setup_of(), labels="dense, muted, int8", fewer_steps=0).result[1]
    assert [row["label"] for row in strict(text)["comparison"]["rows"]] == ["dense", "int8", "model3"]


def test_the_saved_sheet_has_each_name_under_its_own_picture():
    def columns(*names):
        png, tile = sheet.with_names(torch.zeros(1, 256, 256, 3), names)
        page = Image.open(BytesIO(png))
        assert tile == (128, 256) and page.crop((0, 0, 256, 256)).getbbox() is None
        return [page.crop((left, 256, left + 128, page.height)).tobytes() for left in (0, 128)]

    first, second = columns("dense", "int8"), columns("dense", "nvfp4")
    assert first[0] == second[0] and first[1] != second[1]


def test_repeats_are_interleaved_unless_that_would_reload(clock):
    order, base = [], dense_model("flux")
    a, b = (before_each_call(base, lambda call, name=name: call % 4 or order.append(name)) for name in "ab")
    compare([a, b], fewer_steps=0)
    assert "".join(order) == "abbaabba"
    order.clear()
    _, result = compare([a, with_lora(b, lora(weights_of("flux"), 0.1))], fewer_steps=0)
    assert "".join(order) == "aaaabbbb" and "one after another" in result["conclusion"]


def test_a_failing_variant_is_a_row_and_a_cancel_is_not():
    def raising(fault):
        return before_each_call(dense_model("flux"), lambda _: (_ for _ in ()).throw(fault))

    _, result = compare(
        [raising(torch.OutOfMemoryError()), dense_model("flux"), raising(KeyError("odd"))], fewer_steps=0
    )
    assert [row["problem"] for row in result["rows"]] == ["It ran out of memory.", None, "KeyError: 'odd'"]
    assert result["rows"][0]["ms"] is None and "model1 is the baseline" in result["conclusion"]
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        compare(
            [
                dense_model("flux"),
                before_each_call(dense_model("flux"), lambda _: comfy.model_management.interrupt_current_processing()),
            ]
        )


def test_video_names_its_worst_frame():
    spoilt = dense_model("wan")

    def spoil(executor, *args, **kwargs):
        out = executor(*args, **kwargs)
        out[:, :, 1] *= -1
        return out

    spoilt.add_wrapper("diffusion_model", spoil)
    row = compare([dense_model("wan"), spoilt], "wan", fewer_steps=0)[1]["rows"][1]
    assert row["worst_frame"]["index"] == 1 and row["worst_frame"]["psnr"] < row["psnr"]


def test_unfair_comparisons_are_flagged():
    narrow, restless = dense_model("flux"), dense_model("flux")
    narrow.set_model_compute_dtype(torch.float16)
    noise = torch.Generator().manual_seed(0)
    restless.add_wrapper(
        "diffusion_model", lambda call, *a, **k: call(*a, **k) * (1 + float(torch.rand((), generator=noise)) / 100)
    )
    _, result = compare([dense_model("flux"), dense_model("flux"), narrow, restless], fewer_steps=0)
    _, fair, first, second = (" ".join(row["unfair"]) for row in result["rows"])
    assert not fair and "dtype is float16" in first and "differs from itself" in second


def tune(model, **inputs):
    tuned, text = DynoTune.execute(model, **setup_of(steps=10), **inputs).result
    return tuned, strict(text)["comparison"]


def test_the_tuner_keeps_what_helps_and_its_preset_repeats_it(clock, monkeypatch):
    """The search itself is tested in tests/tuning. This model's answers change slowly, as a trained one's do."""
    monkeypatch.setattr(tuning.obstacles, "of_model", lambda _: dict.fromkeys(("compile", "first_block"), "not here"))
    weights = {name: weight * (0.02 if "time_in.in" in name else 1) for name, weight in weights_of("flux").items()}
    smooth, clock["attention"] = dense_model("flux", weights), 0.8
    tuned, result = tune(smooth, min_psnr=25.0)
    assert result["winner"].startswith("attention + forecast") and f"Best: {result['winner']}." in result["conclusion"]
    winner = next(row for row in result["rows"] if row["label"] == result["winner"])
    assert winner["psnr"] >= 25 and f"{winner['speedup']:.2f} times" in result["conclusion"]
    assert winner["ms"] == min(row["ms"] for row in result["rows"] if row["ms"] and not row["problem"])
    assert winner["ms"] * winner["speedup"] == pytest.approx(result["rows"][0]["ms"]) and winner["verdict"] == "faster"

    output = DynoPreset.execute(smooth, result["preset"])
    assert output.ui["dyno_status"] == [f"Applied: {result['winner']}."]
    assert torch.equal(TINY["flux"].sample(output.result[0], steps=10), TINY["flux"].sample(tuned, steps=10))
    _, run = profile(TINY["wan"], lever(DynoPreset, dense_model("wan"), preset=result["preset"]))
    assert "Tuned for the model Flux" in findings(run)["preset_mismatch"]["evidence"]


@pytest.mark.parametrize("seed", [0, 3], ids=["searching", "checking"])
def test_a_baseline_that_fails_ends_the_tuning_with_its_reason(invented, monkeypatch, seed):
    def sample(variant, vae, own_seed):
        invented(variant, vae, own_seed)
        variant.problem = "It ran out of memory." if (variant.label, own_seed) == ("baseline", seed) else None

    invented.ms, invented.error = lambda label: 100 if label == "baseline" else 50, lambda label: len(label) / 1e4
    monkeypatch.setattr(variants.Variant, "sample", sample)
    with pytest.raises(ValueError, match="The model fails with no lever. It ran out of memory"):
        tune(invented.model)


@pytest.fixture
def on_a_gpu(invented, monkeypatch):
    """Every lever can act, and each changes the pictures by another step of 255."""
    monkeypatch.setattr(tuning.obstacles, "of_model", lambda _: {})
    invented.error = lambda label: (len(re.findall(r"fast|-bit|sparse|forecast|first", label)) + 0.5) / 255
    return invented


def test_a_product_that_gains_only_under_compile_is_found(on_a_gpu, monkeypatch):
    monkeypatch.setattr(tuning, "_other_compute", lambda model: compute("fast"))
    on_a_gpu.ms = lambda label: 50 if label == "fast + attention + compile" else 120 if "fast" in label else 100
    assert tune(on_a_gpu.model)[1]["winner"] == "fast + attention + compile"


def test_a_winner_whose_gain_is_large_but_uneven_is_not_called_too_noisy(on_a_gpu):
    uneven = itertools.cycle([5, 70])
    on_a_gpu.ms = lambda label: next(uneven) if label == "attention + compile" else 100
    result = tune(on_a_gpu.model)[1]
    winner = next(row for row in result["rows"] if row["label"] == result["winner"])
    assert winner["label"] == "attention + compile" and winner["verdict"] == "faster"


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ({"time_budget_s": 0.0}, "Not finished: the time budget"),
        ({"max_memory_gib": 1e-4}, "Nothing beat the baseline"),
    ],
)
def test_when_nothing_beats_the_baseline_it_says_why(on_a_gpu, limit, said):
    on_a_gpu.ms = lambda label: 100 if label == "baseline" else 50
    result = tune(on_a_gpu.model, **limit)[1]
    assert result["winner"] == "baseline" and said in result["conclusion"]
    assert all("memory is over the limit" in row["problem"] for row in result["rows"][1:] if row["ms"])


def test_lossy_attention_is_tried_only_when_asked_and_loosened_until_the_pictures_suffer(on_a_gpu, monkeypatch):
    costs = {"8-bit": 90, "sparse attention 0.05": 70, "sparse attention 0.1": 50, "sparse attention 0.2": 30}
    slight = on_a_gpu.error
    on_a_gpu.ms = lambda label: next((ms for word, ms in costs.items() if word in label), 100) + 20 * ("f" in label)
    on_a_gpu.error = lambda label: 0.5 if "attention 0.2" in label else slight(label) + ("sparse" in label) / 255
    assert tune(on_a_gpu.model)[1]["winner"] == "baseline"
    result = tune(on_a_gpu.model, lossy_attention=True)[1]
    assert result["winner"] == "sparse attention 0.1 + compile"
    monkeypatch.setattr(presets, "applied", lambda setting, model: APPLIED(setting.only(lambda c: c.lossy), model))
    model = DynoPreset.execute(on_a_gpu.model, result["preset"]).result[0]
    settings = profile(TINY["flux"], model, steps=1)[1]["settings"]["attention"]
    assert (settings["backend"], settings["max_error"]) == ("sparse", 0.1)


GOOD = {
    "dyno_preset": 1,
    "made_for": {},
    "levers": {"compute": None, "attention": True, "compile": False, "cache": None, "threshold": 0},
}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "damaged"),
        ("[" * 100000, "damaged"),
        (json.dumps(GOOD | {"dyno_preset": 2}), "newer Dyno"),
        (json.dumps(GOOD).replace('"cache": null', '"cache": "x"'), "damaged"),
        (json.dumps(GOOD).replace('"cache": null', '"cache": null, "backend": "sparse", "max_error": 7.0'), "damaged"),
    ],
    ids=["empty", "deep", "newer", "unknown cache", "error out of range"],
)
def test_a_bad_preset_is_named(content, said):
    outputs.folder().mkdir(parents=True)
    (outputs.folder() / "p.preset.json").write_text(content)
    with pytest.raises(ValueError, match=f'"p.preset.json".*{said}'):
        DynoPreset.execute(dense_model("flux"), "p.preset.json")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "input"))
    for folder in (tmp_path / "input", outputs.folder()):
        folder.mkdir(parents=True)
    return tmp_path / "input", outputs.folder()


def listed_presets():
    return DynoPreset.define_schema().inputs[1].options


def test_presets_are_listed_as_browsers_and_file_managers_name_them(folders):
    names = ["B.PRESET.JSON", "a.preset (1).json", "a.preset - Copy.json", "a.preset copy 2.json", "é [x].preset.json"]
    for name in [*names, "._a.preset.json", "report.json", "a.preset.json.bak"]:
        (folders[0] / name).write_text(json.dumps(GOOD))
    (folders[0] / "folder.preset.json").mkdir()
    assert listed_presets() == names
    assert [outputs.find_saved(name).name for name in names] == names


def test_an_edited_preset_in_the_input_folder_is_used_and_its_namesake_stays_in_reach(folders):
    def status(name):
        return DynoPreset.execute(dense_model("flux"), name).ui["dyno_status"]

    (folders[1] / "p.preset.json").write_text(json.dumps(GOOD))
    before = DynoPreset.fingerprint_inputs("p.preset.json")
    (folders[0] / "p.preset.json").write_text(json.dumps(GOOD).replace("true", "false"))
    assert DynoPreset.fingerprint_inputs("p.preset.json") != before
    assert listed_presets() == ["p.preset.json [output]", "p.preset.json"]
    assert [status(name)[0] for name in listed_presets()] == ["Applied: attention.", "Applied: baseline."]
    assert "the input folder's copy" in status("p.preset.json")[-1]

    (folders[1] / "p.preset.json").unlink()
    assert DynoPreset.validate_inputs("p.preset.json") is True
    assert DynoPreset.validate_inputs("p.preset.json [output]").startswith('"p.preset.json" is not in output/dyno.')
