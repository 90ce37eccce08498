"""The Profiler's charts, in the real frontend."""

import json
import re
import uuid

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browser import assert_readable, example
from support.command import dyno, saved
from support.profiles import strict
from support.server import demo_prompt, node, with_model

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="window.planted=1"></script>'
CONTRAST = """panel => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => (v / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const paper = light(getComputedStyle(panel).backgroundColor);
  const texts = panel.querySelectorAll("b, p, h4, button:not([aria-pressed=true])");
  const inks = [...texts].map((e) => light(getComputedStyle(e).color));
  return Math.min(...inks.map((ink) => Math.max(ink / paper, paper / ink)));
}"""


def open_demo(editor, steps=3):
    editor.open(example("Demo") | {"id": (id := str(uuid.uuid4()))}, id)
    editor.set("KSampler", steps=steps)


def names(editor):
    return editor.find(".dyno-run input").evaluate_all("inputs => inputs.map(input => input.value.split(' · ')[0])")


def check_the_wheel(editor, panel):
    """After a click it scrolls the panel, and where that has nowhere to go it zooms the canvas."""
    scale = editor.js("app.canvas.ds.scale")
    panel.evaluate("panel => panel.scrollTop = 0")
    editor.find(".dyno-tiles").click()
    editor.page.mouse.wheel(0, -100)
    editor.page.wait_for_function("scale => app.canvas.ds.scale > scale", arg=scale)
    scale = editor.js("app.canvas.ds.scale")
    editor.page.mouse.wheel(0, 100)
    editor.page.wait_for_function("document.querySelector('.dyno').scrollTop > 0")
    assert editor.js("app.canvas.ds.scale") == scale


def check_undo(editor):
    for steps in (2, 7):
        editor.set("KSampler", steps=steps)
        editor.set("DynoProfiler", kernels=False)
        editor.note_changes()
    editor.command("Comfy.Undo")
    editor.page.wait_for_function("app.rootGraph.findNodesByType('KSampler')[0]?.widgets.some(w => w.value === 2)")
    editor.run()
    expect(editor.find(".dyno-step")).to_have_count(3 + 2)
    editor.find("button", has_text="details").first.click()
    expect(editor.find(".dyno-bar")).to_have_count(2)


def check_the_properties_panel(editor):
    on_node, beside = editor.panel("DynoProfiler"), editor.page.locator(".dyno-beside > .dyno")
    width = on_node.evaluate("panel => panel.offsetWidth")
    editor.node("DynoProfiler", "void app.canvas.selectItems([node])")
    editor.page.get_by_role("button", name="Toggle properties panel").click()
    beside.get_by_role("button", name="pin").first.click()
    expect(on_node.locator(".dyno-difference")).to_have_count(1)
    editor.settle()
    assert on_node.evaluate("panel => panel.offsetWidth") == width
    assert_readable(beside)
    editor.js("() => app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


def test_the_charts_are_readable_and_keep_their_size(either_editor, server):
    editor = either_editor
    open_demo(editor)
    panel = editor.page.locator(".dyno")
    expect(panel).to_contain_text("Run the workflow")
    editor.settle()  # until the canvas is drawn, the panel has its least height
    height = pytest.approx(panel.evaluate("panel => panel.offsetHeight"), abs=2)
    editor.set("DynoProfiler", kernels=True)
    (run,) = server.report(editor.run(), str(editor.node("DynoProfiler")))["runs"]
    expect(editor.find(".dyno-step")).to_have_count(3)
    expect(editor.find(".dyno-bar")).to_have_count(2)
    expect(editor.find(".dyno-notice")).to_have_count(0)  # the prompt's end draws the table again, unsorted
    shown, unit = editor.find(".dyno-tiles b").first.inner_text().split()
    assert float(shown) * {"s": 1000, "ms": 1}[unit] == pytest.approx(run["statistics"]["mean_ms"], rel=0.01)

    editor.find("th", has_text="count").dispatch_event("click")
    counts = [int(text) for text in editor.find("section > table td:nth-child(4)").all_inner_texts()]
    assert counts == sorted((row["count"] for row in run["kernels"]["rows"]), reverse=True)
    trace = editor.page.request.get(server.url + editor.find("a").get_attribute("href"))
    assert trace.ok and len(trace.body()) > 1000

    for palette in ("light", "dark"):
        editor.js("name => app.extensionManager.setting.set('Comfy.ColorPalette', name)", palette)
        editor.settle()
        assert panel.evaluate(CONTRAST) > 4.5
    for change in ("node.collapse()", "node.collapse()", "app.canvas.setZoom(0.7, [400, 400])"):
        editor.node("DynoProfiler", f"void {change}")
        editor.settle()
    editor.js("() => app.extensionManager.sidebarTab.toggleSidebarTab('node-library')")
    editor.settle()
    assert panel.evaluate("panel => panel.offsetHeight") == height
    editor.js("() => app.extensionManager.sidebarTab.toggleSidebarTab('node-library')")
    check_the_wheel(editor, panel)
    check_undo(editor)
    check_the_properties_panel(editor)

    editor.node("DynoProfiler", "void node.setSize(node.computeSize())")
    editor.settle()
    width, height = editor.panel("DynoProfiler").evaluate("panel => [panel.offsetWidth, panel.offsetHeight]")
    assert width < 260 and height >= 280
    assert_readable(editor.panel("DynoProfiler"))


@pytest.mark.newest
def test_runs_are_overlaid_and_stay_out_of_the_workflow(editor, tmp_path):
    open_demo(editor)
    for count, (label, steps) in enumerate([("first", 3), (MARKUP, 4)], 1):
        editor.set("DynoProfiler", label=label)
        editor.set("KSampler", steps=steps)
        editor.run()
        expect(editor.find(".dyno-series")).to_have_count(count)
    editor.find(".dyno-step").nth(5).hover()
    expect(editor.find(".dyno-note", has_text=f"{MARKUP} · ")).to_contain_text("step 3: ")
    editor.find("button", has_text="pin").first.click()
    expect(editor.find(".dyno-run").last).to_contain_text("steps: 3 → 4")
    expect(editor.find(".dyno-difference")).to_have_count(1)
    editor.find("input").first.fill("renamed")
    editor.find("input").first.press("Enter")
    editor.find("button", has_text="hide").last.click()

    for button in ("JSON", "PNG"):
        with editor.page.expect_download() as download:
            editor.find("button", has_text=button).click()
        download.value.save_as(tmp_path / button)
    assert [run["label"] for run in strict((tmp_path / "JSON").read_text())["runs"]] == ["first"]
    assert (0x56, 0xB4, 0xE9, 255) in {colour for _, colour in Image.open(tmp_path / "PNG").getcolors(1 << 16)}

    expect(editor.find(".dyno-run")).to_have_count(2)
    assert names(editor) == ["renamed", MARKUP] and editor.find(".dyno-series").count() == 1
    assert editor.js("window.planted") is None
    assert editor.node("DynoProfiler", "node.serialize().widgets_values") == [MARKUP, False]
    assert editor.exported()[str(editor.node("DynoProfiler"))]["inputs"].keys() == {"model", "label", "kernels"}
    editor.find("button", has_text="Clear").click()
    expect(editor.page.locator(".dyno")).to_contain_text("Run the workflow")
    editor.set("DynoProfiler", label="third")
    editor.run()
    expect(editor.find(".dyno-run")).to_have_count(1)
    editor.find("button", has_text="Bring back").click()
    expect(editor.find(".dyno-run")).to_have_count(3)
    assert names(editor) == ["renamed", MARKUP, "third"] and editor.find(".dyno-series").count() == 2


def test_a_subgraph_that_is_used_twice_keeps_its_runs_apart(editor):
    open_demo(editor, steps=1)
    ids = editor.js(
        """() => {
          const graph = app.rootGraph, [sampler] = graph.findNodesByType("KSampler");
          const { node: first } = graph.convertToSubgraph(new Set(graph.findNodesByType("DynoProfiler")));
          const second = LiteGraph.createNode(first.type);
          graph.add(second);
          first.connect(0, second, 0);
          second.connect(0, sampler, 0);
          window.inside = () => app.canvas.openSubgraph(first.subgraph, first);
          return [first, second].map((outer) => `${outer.id}:${first.subgraph.nodes[0].id}`);
        }"""
    )
    assert set(ids) <= editor.run()["outputs"].keys()
    editor.js("() => void inside()")
    expect(editor.find(".dyno-series")).to_have_count(2)
    labels = editor.find(".dyno-run input").evaluate_all("inputs => inputs.map(input => input.value)")
    assert sorted(label.split(" · ")[1] for label in labels) == sorted(f"node {id}" for id in ids)


def test_the_html_report_stands_alone_and_shows_names_as_text(browser, server, tmp_path):
    cache = node("DynoCache", threshold=10.0, max_skips=1)
    workflow = saved(tmp_path / "w", with_model(demo_prompt(6, label=MARKUP), cache))
    printed = dyno(
        "run", workflow, "--server", server.url, "--html", tmp_path / "r.html", "--json", tmp_path / "r.json"
    )
    (run,) = json.loads((tmp_path / "r.json").read_text())["runs"]
    with browser.new_page() as page:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((tmp_path / "r.html").as_uri())
        expect(page.locator(".dyno-step")).to_have_count(6)
        assert page.locator(".dyno-cached").count() == sum(step["cached"] for step in run["steps"]) > 0
        assert page.locator("input").input_value().startswith(MARKUP) and page.evaluate("window.planted") is None
        assert len(asked) == 1
        steady = [step["ms"] for step in run["steps"][1:]]
        for text in (printed, page.locator(".dyno-tiles").inner_text()):  # the median would be a skipped step
            shown, unit = re.search(r"([\d.]+) (m?s)", text.partition("\n  mean step")[2] or text).groups()
            assert "mean step" in text
            assert float(shown) * {"s": 1000, "ms": 1}[unit] == pytest.approx(sum(steady) / len(steady), rel=0.01)
