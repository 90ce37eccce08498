import copy
import json
import math
import random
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
from comfyui_dyno.nodes.measuring.compare import sheet, trials, tuning
from comfyui_dyno.nodes.measuring.compare.nodes import DynoCompare, DynoPreset, DynoTune
from comfyui_dyno.nodes.measuring.sampling_setup import Setup
from comfyui_dyno.profiling.quality import psnr, ssim
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import before_each_call, findings, lever, profile, strict

APPLIED_TO = presets.Levers.applied_to  # before `invented` replaces it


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
    costs, sample, made = {}, trials.Trial.sample, []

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

    monkeypatch.setattr(trials.Trial, "sample", on_this_clock)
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
            trial.pictures[seed or 0] = picture

    sample.model = model
    monkeypatch.setattr(trials.Trial, "sample", sample)
    monkeypatch.setattr(presets.Levers, "applied_to", lambda _, model: model)
    return sample


def test_compare_finds_a_large_change_through_noise_and_says_when_it_cannot_tell(invented):
    times = {"old": [2000, 2290, 2600], "slow": [3600, 4150, 4800], "wild": [1500, 2300, 3600]}
    turns = {label: iter([1, *each]) for label, each in times.items()}
    invented.ms = lambda label: next(turns[label])
    old, slow, wild = compare([invented.model] * 3, labels="old, slow, wild", fewer_steps=0)[1]["rows"]
    assert slow["verdict"] == "slower" and slow["speedup"] == pytest.approx(old["ms"] / slow["ms"])
    assert wild["verdict"] == "too noisy" and wild["verdict_text"].endswith("runs of each would settle it")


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


@pytest.fixture
def smooth(monkeypatch):
    """A model whose answers change slowly, as a trained one's do. Compiling it is left to other tests."""
    monkeypatch.setattr(presets.DynoCompile, "execute", lambda model: presets.DynoAttention.execute(model))
    return dense_model(
        "flux",
        {name: weight * (0.02 if name.startswith("time_in.in") else 1) for name, weight in weights_of("flux").items()},
    )


_SAMPLED = {}


@pytest.fixture
def remembered(monkeypatch):
    """For tests of the search's order: `smooth` is sampled once for each cache and seed. Name it before `clock`."""
    sample = trials.Trial.sample

    def once(trial, vae, seed=None, timed=True):
        key = *re.findall(r"(?:forecast|first_block) [\d.]+", trial.label), (seed := seed or 0)
        if key not in _SAMPLED:
            sample(first := trials.Trial(trial.label, trial.model, trial.setup), ThreeChannels(), seed)
            _SAMPLED[key] = first.runs[0], first.pictures[seed]
        trial.warm_up, pictures = copy.deepcopy(_SAMPLED[key])
        trial.runs += [trial.warm_up] * timed
        if vae:
            threshold = float(key[0].split()[1]) if len(key) > 1 else 0
            trial.pictures[seed] = pictures + 5 * once.is_spoilt(threshold, seed)

    once.is_spoilt = lambda threshold, seed: False
    monkeypatch.setattr(trials.Trial, "sample", once)
    return once


def tune(model, **inputs):
    tuned, text = DynoTune.execute(model, **setup_of(steps=10), **inputs).result
    return tuned, strict(text)["comparison"]


def test_the_tuner_keeps_what_helps_and_its_preset_repeats_it(clock, smooth):
    clock.update(attention=0.8, compile=1.1)
    tuned, result = tune(smooth, min_psnr=45.0)
    assert result["winner"].startswith("attention + f") and len(result["rows"]) <= 9
    winner = next(row for row in result["rows"] if row["label"] == result["winner"])
    assert len(winner["samples_ms"]) == 6 and winner["psnr"] >= 45
    assert winner["ms"] == min(row["ms"] for row in result["rows"] if not row["problem"])
    assert any("under the floor" in (row["problem"] or "") for row in result["rows"])

    output = DynoPreset.execute(smooth, result["preset"])
    assert output.ui["dyno_status"] == [f"Applied: {result['winner']}."]
    assert torch.equal(TINY["flux"].sample(output.result[0], steps=10), TINY["flux"].sample(tuned, steps=10))
    _, run = profile(TINY["wan"], lever(DynoPreset, dense_model("wan"), preset=result["preset"]))
    assert "Tuned for the model Flux" in findings(run)["preset_mismatch"]["evidence"]


def test_the_tuners_headline_agrees_with_its_table_on_any_machine(invented):
    outcomes = set()
    for seed in range(80):
        dice, speed = random.Random(seed), [100.0]
        costs = {
            word: dice.choice([0.6, 0.9, 1, 1, 1.1]) for word in ("attention", "compile", "forecast", "first_block")
        }
        noise, drift = dice.choice([0.002, 0.03, 0.3]), dice.choice([0.99, 1, 1.01])

        def ms(label, dice=dice, speed=speed, costs=costs, noise=noise, drift=drift):
            speed[0] *= drift
            return (
                speed[0]
                * math.prod(cost for word, cost in costs.items() if word in label)
                * dice.lognormvariate(0, noise)
            )

        invented.ms = ms
        tuner = tuning.Tuner(invented.model, Setup(None, {}), True, tuning.Limits())
        winner = tuner.run()
        headline, rows = tuner.conclusion(winner), {row["label"]: row for row in tuner.table(winner)}
        best = rows.pop(str(winner))
        rivals = [row for row in rows.values() if not row["problem"] and row["verdict"] != "baseline"]
        assert all(row["speedup"] <= best["speedup"] and row["ms"] >= best["ms"] for row in rivals), seed
        assert not any(row["verdict"] == "faster" and 0.97 * row["speedup"] > best["speedup"] for row in rows.values())
        if best["verdict"] == "baseline":
            assert headline.startswith("Nothing beat the baseline")
        else:
            assert best["verdict"] == "faster" and f"Best: {winner}, {best['speedup']:.2f} times" in headline
        outcomes |= {
            best["verdict"],
            "too noisy" in headline and "unsettled",
            len(best["samples_ms"]) > 6 and winner.attention and "more runs",
        }
    assert outcomes >= {"baseline", "faster", "unsettled", "more runs"}


def test_a_winner_that_fails_on_new_seeds_is_dropped(remembered, clock, smooth):
    assert tune(smooth, min_psnr=30.0)[1]["winner"] != "baseline"
    remembered.is_spoilt = lambda threshold, seed: seed >= 3 and threshold > 0
    assert tune(smooth, min_psnr=30.0)[1]["winner"] == "baseline"


def test_a_lower_threshold_is_tried_when_the_winner_fails_on_new_seeds(remembered, clock, smooth):
    remembered.is_spoilt = lambda threshold, seed: seed >= 3 and threshold > 0.04
    assert tune(smooth, min_psnr=20.0)[1]["winner"].endswith(" 0.04")


@pytest.mark.parametrize(
    ("scores", "rejection"),
    [([36, 37, 36], ""), ([60, math.inf, 90], ""), ([36, 45, 50], "may miss the floor"), ([32, 50, 50], "is under")],
)
def test_seeds_must_clear_the_floor_by_more_than_they_vary(monkeypatch, scores, rejection):
    tuner = tuning.Tuner(None, None, None, tuning.Limits(33.0))
    trial = tuner.trials[presets.Levers()] = trials.Trial("", None, None)
    monkeypatch.setattr(trial, "psnrs", lambda _: scores)
    said = tuner.rejection(trial) or ""
    assert rejection in said and bool(said) == bool(rejection)


@pytest.mark.parametrize("seed", [0, 4], ids=["searching", "confirming"])
def test_a_baseline_that_fails_ends_the_tuning_with_its_reason(clock, smooth, seed):
    def fail(executor, guider, sigmas, extra_args, *args):
        if extra_args["seed"] == seed and "dyno_block_cache" not in guider.model_options:
            raise torch.OutOfMemoryError
        return executor(guider, sigmas, extra_args, *args)

    smooth.add_wrapper("sampler_sample", fail)
    with pytest.raises(ValueError, match="fails without any lever.*ran out of memory"):
        tune(smooth, min_psnr=20.0)


def test_a_machine_that_slows_down_does_not_change_the_winner(remembered, clock, smooth):
    clock.update(attention=0.85, compile=0.85)
    steady = tune(smooth, min_psnr=45.0)[1]["winner"]
    clock["drift"] = 1.05
    assert tune(smooth, min_psnr=45.0)[1]["winner"] == steady and steady.startswith("attention + compile + f")


def test_a_product_that_gains_only_under_compile_is_found(remembered, clock, smooth, monkeypatch):
    monkeypatch.setattr(tuning, "other_compute", lambda model: "fast")
    clock.update({"compile": 0.9, "fast": 1.2, "fast + attention + compile": 0.5})
    assert tune(smooth, min_psnr=100.0)[1]["winner"].startswith("fast + attention + compile")


def test_compile_is_tried_alone_when_attention_costs_time(remembered, clock, smooth):
    clock.update(attention=1.2, compile=0.8)
    assert tune(smooth, min_psnr=100.0)[1]["winner"].startswith("compile")


@pytest.mark.parametrize(
    ("limit", "said"),
    [({"time_budget_s": 0.0}, "time budget ran out"), ({"max_memory_gib": 1e-4}, "over the memory limit")],
)
def test_when_nothing_beats_the_baseline_it_says_so(remembered, clock, smooth, limit, said):
    result = tune(smooth, **limit)[1]
    assert "Nothing beat the baseline" in result["conclusion"] and said in result["conclusion"]


def test_lossy_attention_is_tried_only_when_asked_and_loosened_until_the_pictures_suffer(invented, monkeypatch):
    def sample(trial, *args, **kwargs):
        invented(trial, *args, **kwargs)
        if "attention 0.2" in trial.label:
            trial.pictures = {seed: picture + 0.5 for seed, picture in trial.pictures.items()}

    costs = {"8bit": 90, "sparse attention 0.05": 70, "sparse attention 0.1": 50, "sparse attention 0.2": 30}
    invented.ms = lambda label: next((ms for word, ms in costs.items() if word in label), 100)
    monkeypatch.setattr(trials.Trial, "sample", sample)
    assert tune(invented.model)[1]["winner"] == "baseline"
    result = tune(invented.model, lossy_attention=True)[1]
    assert result["winner"] == "sparse attention 0.1"
    monkeypatch.setattr(presets.Levers, "applied_to", APPLIED_TO)
    model = DynoPreset.execute(invented.model, result["preset"]).result[0]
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
