"""The charts by themselves, on reports whose figures are known. These need a browser and no server."""

import json
import random
import statistics
from pathlib import Path

import host
import pytest
from PIL import Image, ImageColor
from playwright.sync_api import expect

from comfyui_dyno.command import html, sweep_table, text
from comfyui_dyno.profiling.difference import judge, judge_steps
from comfyui_dyno.profiling.fairness import workflow_changes
from comfyui_dyno.profiling.report import new_report
from comfyui_dyno.profiling.summary_stats import step_statistics
from support.browser import SPY_ON_TEXT, assert_readable
from support.profiles import strict

pytestmark = pytest.mark.browser

MACHINE = {"device": "cpu", "device_name": "cpu", "torch": "2", "python": "3"}
GIB = 2**30


@pytest.fixture(scope="module")
def shared_page(browser):
    with browser.new_page(viewport={"width": 700, "height": 900}) as page:
        yield page


@pytest.fixture
def page(shared_page):
    errors = []
    shared_page.on("pageerror", lambda error: errors.append(error.stack))
    yield shared_page
    assert not errors


def run_of(label, times, cached=(), outside_ms=100.0, **more):
    """`times` are of the steps after the first, and `cached` counts in them."""
    steps = [
        {"ms": ms, "model_calls": 1, "calls_ms": [ms], "first": i < 0, "captured": False, "cached": i in cached}
        | {"compile_ms": 0, "cache": []}
        for i, ms in enumerate([300.0, *times] if times else [], -1)
    ]
    sampling = sum(step["ms"] for step in steps)
    timing = dict.fromkeys(["load_ms", "between_steps_ms", "capture_ms", "steps_per_second", "images_per_second"])
    return {
        "label": label,
        "started_at": "2026-01-01T00:00:00Z",
        "status": "success",
        "settings": {},
        "steps": steps,
        "statistics": step_statistics(steps),
        "timing": timing | {"sampling_ms": sampling, "end_to_end_ms": sampling + outside_ms},
        "nodes": [],
        "memory": {"after_load": None, "peak": None},
        "compile": None,
        "findings": [],
        "kernels": None,
    } | more


def show(page, *runs, report=None, **more):
    page.goto("about:blank")
    page.set_content(html.page(report or new_report(MACHINE, list(runs), "success", **more)))
    return page.locator(".dyno")


def verdicts_against_the_first(page):
    page.get_by_role("button", name="pin").first.click()
    return [run.locator(".dyno-difference").all_inner_texts() for run in page.locator(".dyno-run").all()]


def test_attentions_density_and_error_are_drawn_by_layer_and_step(page):
    layers = [
        {"name": "blocks.0", "kernel": ["exact", "exact", None], "density": [1, 1, None], "error": [None] * 3},
        {
            "name": "blocks.1",
            "kernel": ["int8+fp8 (Triton)"] * 3,
            "density": [0.5, 0.3, 0.2],
            "error": [0.03, 0.041, 0.02],
        },
    ]
    measured = {"layers": layers, "misses": 1, "kernels": []}
    settings = {"attention": {"backend": "sparse", "max_error": 0.05, "density": None, "measured": measured}}
    report = new_report(MACHINE, [run_of("video", [100, 100], settings=settings)], "success")
    panel = show(page, report=strict(json.dumps(report)))
    for part in ("sparse, 60% of the blocks", "error is 4.1%. The limit is 5.0%", "computed again: 1"):
        assert part in panel.inner_text()
    densities, errors = (each.locator("rect") for each in page.locator(".dyno-maps svg").all())
    assert densities.count() == errors.count() == 5 and page.locator(".dyno-exact").count() == 4
    shades = [[float(cell.get_attribute("fill-opacity")) for cell in cells.all()[2:]] for cells in (densities, errors)]
    assert shades[0] == sorted(shades[0], reverse=True) and shades[1][2] < shades[1][0] < shades[1][1]
    errors.nth(3).hover()
    expect(panel).to_contain_text("blocks.1, step 2: 30% of the blocks, 4.1% off, int8+fp8 (Triton)")
    assert_readable(panel, 220)


def test_the_rule_in_the_charts_is_the_commands_rule(page):
    dice, cases = random.Random(0), []

    def side(count, level, noise, steps):
        cached = range(1, steps, 2) if dice.random() < 0.3 else ()
        lucks = [level * dice.lognormvariate(0, noise) for _ in range(count)]
        times = [
            [luck * dice.lognormvariate(0, noise) / (40 if i in cached else 1) for i in range(steps)] for luck in lucks
        ]
        return [run_of("", each, cached) for each in times]

    for _ in range(200):
        noise, steps = dice.choice([0, 0.003, 0.03, 0.1, 0.5]), dice.choice([1, 2, 4])
        levels = 100, dice.choice([50, 90, 99.5, 100, 103, 110, 200])
        count = dice.choice([1, 2, 3, 4, 5, 6, 8, 11, 16, 31])
        cases.append(
            [
                [{"steps": run["steps"]} for run in side(count + dice.randrange(2), level, noise, steps)]
                for level in levels
            ]
        )
    source = (host.ROOT / "web" / "charts" / "difference.js").read_text().replace("export ", "")
    script = f"""text => {{ {source}
      const last = (runs) => runs.map((run) => run.steps.at(-1).ms);
      return JSON.stringify(JSON.parse(text).flatMap(([a, b]) => [judgeSteps(a, b), judge(last(a), last(b))])); }}"""
    expected = [
        each
        for pair in cases
        for each in (judge_steps(*pair), judge(*([run["steps"][-1]["ms"] for run in runs] for runs in pair)))
    ]
    assert {each.verdict for each in expected} == {"slower", "faster", "same", "noisy"}
    assert json.loads(page.evaluate(script, json.dumps(cases))) == [
        {"ratio": pytest.approx(each.ratio), "verdict": each.verdict, "text": str(each), "bySteps": each.by_steps}
        for each in expected
    ]


def test_against_a_pinned_run_twice_as_slow_is_found_and_one_spike_is_not_a_difference(page):
    busy = [100, 104, 98, 260, 101, 99, 240, 103, 97, 102, 100, 105]
    show(page, run_of("a", busy), run_of("b", [2 * ms for ms in busy]), run_of("c", [*busy[:-1], 950]))
    _, (doubled,), (spiked,) = verdicts_against_the_first(page)
    assert doubled == "Steps: 125.8 ms → 251.5 ms, +100%, slower"
    assert spiked == "Steps: 125.8 ms → 196.2 ms, too noisy to tell: 5 runs of each would settle it"


def test_a_percentage_is_that_of_the_two_figures_beside_it(page):
    show(page, run_of("a", [100] * 20), run_of("b", [*[200] * 19, 1200]))  # by their logarithms, +119%
    assert verdicts_against_the_first(page)[1] == ["Steps: 100.0 ms → 250.0 ms, +150%, slower"]
    assert page.locator(".dyno-actions > span").all_inner_texts() == ["100.0 ms", "250.0 ms"]


def test_the_click_that_ends_a_rename_counts(page):
    show(page, run_of("a", [100] * 3), run_of("b", [200] * 3))
    first, second = page.locator("input").all()
    first.fill("one")
    second.click()
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.type("two", delay=5)
    page.get_by_role("button", name="hide").first.click()
    expect(page.locator(".dyno-series")).to_have_count(1)
    assert [first.input_value(), second.input_value()] == ["one", "two"]


def test_repeats_are_compared_as_whole_runs_and_as_whole_prompts(page):
    def varying(luck):
        return {"seed": luck, "weights": {"streamed_bytes": int(luck * GIB)}}

    lucks = [0.98, 1.0, 1.02]  # steps alone would call any two of these different
    show(
        page,
        *(run_of("a", [100 * luck] * 4, settings=varying(luck)) for luck in lucks),
        *(run_of("b", [100 * luck] * 4, outside_ms=900, settings=varying(2 * luck)) for luck in lucks),
    )
    assert verdicts_against_the_first(page)[-1] == [
        "Steps: 100.0 ms → 100.0 ms, the same within 10%",
        "Whole prompt: 800.0 ms → 1.60 s, +100%, slower",
    ]


def node_row(id, type="KSampler", **inputs):
    return {"id": id, "type": type, "title": type, "kind": "other", "status": "ran", "ms": 1, "inputs": inputs}


def test_unlike_runs_are_not_pooled_and_each_change_is_named(page):
    def run(seed, scheduler="simple"):
        chosen = {"speed_up": {"quality": "close", "choices": [f"On: compile. <b>{seed}</b>"]}, "seed": seed}
        return run_of("a", [100, 101, 99], nodes=[node_row("3", seed=seed, scheduler=scheduler)], settings=chosen)

    panel = show(page, run(1), run(2), run(3), run(4, "karras"), run(5, "karras"), run(6, "karras"))
    page.get_by_role("button", name="pin").first.click()
    said = page.locator(".dyno-run").last.inner_text()
    assert "Means of 3 runs against 3. KSampler #3, seed: 1 → 6; KSampler #3, scheduler: simple → karras" in said
    assert said.count("seed") == 1 and "Dyno Speed Up: close" in panel.inner_text()
    assert "On: compile. <b>6</b>" in panel.text_content()
    assert_readable(panel, 300)


def test_a_setting_is_named_though_another_widget_made_the_same_change(page):
    def run(on):
        settings = {"compile": {"dynamic": on}, "loader": {"keep_unpacked": on}}
        return run_of("a", [100, 101, 99], nodes=[node_row("3", "DynoCompile", dynamic=on)], settings=settings)

    show(page, run(False), run(True))
    page.get_by_role("button", name="pin").first.click()
    said = page.locator(".dyno-run").last.inner_text()
    assert "loader.keep_unpacked: false → true" in said and said.count("dynamic") == 1


def test_the_charts_name_the_changes_that_the_command_names(page):
    dice, values = (
        random.Random(0),
        [None, 2, 0.5, True, False, "euler", "text #00aa", "text #00ab", ["1", 0], ["2", 1]],
    )

    def nodes():
        kinds, labels = ["KSampler"] * 4 + ["Other", "DynoProfiler"], ["seed", "a", "b"]
        inputs = ({label: dice.choice(values[label == "a" :: 2]) for label in dice.sample(labels, 2)} for _ in range(9))
        return [node_row(id, dice.choice(kinds), **next(inputs)) for id in sorted(dice.sample("1234", 3))]

    cases = [[nodes(), nodes()] for _ in range(200)]
    source = (host.ROOT / "web" / "charts" / "changes.js").read_text(encoding="utf-8").replace("export ", "")
    script = f"""text => {{ {source}
      return JSON.parse(text).map((pair) => workflowChanges(...pair).map((c) => [c.text, Boolean(c.varies)])); }}"""
    assert page.evaluate(script, json.dumps(cases)) == [
        [[change.text.replace("->", "→"), change.is_seed] for change in workflow_changes(*pair)] for pair in cases
    ]


def test_two_samplers_are_named_and_compared_apart(page):
    def prompt(name, *levels):
        runs = [
            run_of("wan", [ms, ms + 1, ms - 1], prompt_id=name, sampler_node={"id": str(id), "title": "KSampler"})
            for id, ms in enumerate(levels, 7)
        ]
        whole = sum(run["timing"]["sampling_ms"] for run in runs) + 100
        return [run | {"timing": run["timing"] | {"end_to_end_ms": whole}} for run in runs]

    panel = show(page, *prompt("p", 100, 400), *prompt("q", 100, 800))
    names = [each.input_value().split(" · ")[1] for each in page.locator("input").all()]
    assert names == ["KSampler #7", "KSampler #8"] * 2
    assert verdicts_against_the_first(page) == [
        [],
        [],
        ["Steps: 100.0 ms → 100.0 ms, the same within 10%"],
        ["Steps: 400.0 ms → 800.0 ms, +100%, slower"],
    ]
    expect(panel).to_contain_text("other nodes 100.0 ms (3%)other samplers 600.0 ms (18%)")


def test_a_pipelines_second_network_has_its_own_line_and_mean(page):
    run = run_of("wan", [100, 100, 400, 400])
    for i, step in enumerate(run["steps"]):
        step["network"] = "transformer" if i < 3 else "transformer_2"
    run["networks"] = [{"name": "transformer_2", "steps": 2, "median_ms": 400, "mean_ms": 400}]
    expect(show(page, run)).to_contain_text("transformer_2: 2 steps, mean 400.0 ms")
    assert [len(line.get_attribute("points").split()) for line in page.locator("polyline").all()] == [2, 2]


def test_a_workflow_without_a_sampler_has_its_nodes(page):
    decode = {"id": "4", "type": "VAEDecode", "title": "Decode", "kind": "vae_decode", "status": "ran", "ms": 750}
    panel = show(page, run_of("upscale", [], outside_ms=1000, nodes=[decode]))
    assert page.locator(".dyno-tiles").inner_text().split("\n") == ["1.00 s", "end to end"]
    expect(panel).to_contain_text("VAE decode 750.0 ms (75%)")
    expect(page.get_by_text("Decode #4")).to_be_visible()
    assert page.locator(".dyno-plot").count() == 0


def test_downloads_hold_what_the_chart_shows_and_lead_with_the_mean(page, tmp_path):
    def colours():
        return [line.get_attribute("stroke") for line in page.locator("polyline").all()]

    skipping = [5, 5, 665, 5, 5, 665]
    show(page, run_of("hidden", [90] * 6), run_of("plain", [700] * 6), run_of("skipping", skipping))
    hidden, *drawn = colours()
    page.get_by_role("button", name="hide").first.click()
    page.locator("input").nth(1).fill("renamed")
    page.locator("input").nth(1).press("Enter")
    names = [each.input_value() for each in page.locator("input").all()][1:]
    page.evaluate(SPY_ON_TEXT)
    for button in ("JSON", "PNG"):
        with page.expect_download() as download:
            page.get_by_role("button", name=button).click()
        download.value.save_as(tmp_path / button)

    legend = page.evaluate("written")[1:]
    assert legend[::2] == names and legend[-1].startswith(f"mean step {statistics.fmean(skipping):.1f} ms; median 5.00")
    assert page.locator(".dyno-tiles b").first.inner_text() == "225.0 ms"
    picture = Image.open(tmp_path / "PNG").convert("RGB")
    chart = {colour for _, colour in picture.crop((0, 0, picture.width, 480)).getcolors(1 << 16)}
    assert [ImageColor.getrgb(colour) in chart for colour in (hidden, *drawn)] == [False, True, True]

    show(page, report=strict((tmp_path / "JSON").read_text()))
    assert colours() == drawn and [each.input_value() for each in page.locator("input").all()] == names


@pytest.mark.parametrize(
    ("wait_ms", "said"), [(250.0, "The GPU waited 250.0 ms for the link, 25% of sampling."), (None, "was not measured")]
)
def test_streamed_weights_are_shown_with_the_wait_for_the_link(page, wait_ms, said):
    run = run_of("small card", [350, 350])
    run["memory"]["streaming"] = {
        "blocks": 40,
        "streamed_blocks": 30,
        "resident_bytes": 2 * GIB,
        "streamed_bytes": 6 * GIB,
        "fetched_bytes": 18 * GIB,
        "pinned": True,
        "link_gib_s": None,
        "wait_ms": wait_ms,
        "activation_bytes": None,
        "feed_forward_chunks": 1,
    }
    shown = show(page, run).inner_text()
    for part in (
        "30 of 40 blocks",
        "resident 2.00 GiB (25%)",
        "streamed 6.00 GiB (75%)",
        "18.00 GiB from pinned",
        said,
    ):
        assert part in shown


def test_a_report_from_a_gpu(page):
    """Qwen-Image in Q4_K, with random weights, on an H100 that had too little memory free for all its blocks."""
    report = strict((Path(__file__).parent / "files" / "streamed-on-a-gpu.json").read_text())
    (run,) = report["runs"]
    panel = show(page, report=report)
    shown = panel.inner_text()
    assert page.locator(".dyno-tiles b").first.inner_text() == "146.6 ms" and page.locator(".dyno-step").count() == 4
    for part in (
        "29 of 60 blocks are streamed",
        "resident 5.60 GiB (52%)",
        "streamed 5.17 GiB (48%)",
        "The GPU waited 23.5 ms for the link",
        "Part of the model is streamed",
        "peak, device",
        "Kernels of the captured step",
        "matmul 51.3 ms",
        "GPU idle 509.1 ms",
        "Capturing slowed this step to 739.2 ms, from 146.6 ms",
    ):
        assert part in shown
    assert not any(word in shown for word in ("NaN", "null", "undefined"))
    names = page.locator("section > table td:first-child").all_text_contents()
    assert names == [row["name"] for row in run["kernels"]["rows"]]
    for width in (700, 220):
        assert_readable(panel, width)

    for printed in (text.summary(report), sweep_table.as_text(report, [""])):
        assert all(figure in printed for figure in ("5.60 GiB", "5.17 GiB", "23.5 ms"))

    run["kernels"]["prefetch_ms"] = 133.1  # which that report does not yet tell from other copies
    expect(show(page, report=report)).to_contain_text("133.1 ms on a stream of their own, beside the kernels")
    assert "copies beside them 133.1 ms" in text.summary(report)


def test_what_a_capture_added_is_in_no_share_of_the_prompt(page):
    run = run_of("", [100, 100, 900], outside_ms=400)
    run["steps"][-1]["captured"] = True
    run["timing"] |= {"end_to_end_ms": 1000, "capture_slowdown_ms": 800}
    expect(show(page, run)).to_contain_text("steps 300.0 ms (30%)first step 300.0 ms (30%)other nodes 400.0 ms (40%)")


def test_a_variant_that_was_timed_once_shows_no_spread(page):
    rows = [
        {"label": "twice", "status": "success", "ms": 20.0, "spread_ms": 1.0, "samples_ms": [19.0, 21.0]},
        {"label": "once", "status": "success", "ms": 10.0, "spread_ms": 0.0, "samples_ms": [10.0]},
    ]
    show(page, results=[{"node": "3", "comparison": {"rows": rows}}])
    assert ["±" in row for row in page.locator("tbody tr").all_inner_texts()] == [True, False]


def test_a_result_with_nan_in_it_is_drawn_and_an_old_one_reads_as_it_did(page):
    figures = ["ms", "spread_ms", "speedup", "first_run_ms", "peak_bytes", "psnr", "ssim"]
    good = {"status": "success", "speedup_interval": [0.9, 1.1]} | dict.fromkeys(figures, 1.0)
    nan = float("nan")
    broken = dict.fromkeys(figures, nan) | {"speedup_interval": [nan, nan], "worst_frame": {"index": 0, "psnr": nan}}
    rows = [
        good | {"label": "old", "verdict": "no difference"},
        good | broken | {"label": "broken", "verdict": "faster"},
    ]
    shown = show(page, results=[{"node": "3", "comparison": {"rows": rows, "winner": "old"}}]).inner_text()
    assert "no difference" in shown and not any(word in shown for word in ("NaN", "null", "undefined", "Nothing was"))
    assert page.locator("tbody tr").last.inner_text().split("\t") == ["2. broken", "– ± –", *"–––––"]
    assert page.locator("tr.dyno-winner td").first.inner_text() == "1. old ★ winner"
    assert page.locator(".dyno-point").count() == 1
    assert_readable(page.locator(".dyno"), width=220)
