"""Whose charts and status boxes a workflow shows, and what they say of its last run."""

import json
import re
import uuid

import pytest
from playwright.sync_api import expect

from support.browser import SPY_ON_TEXT, assert_readable, example
from support.server import demo_prompt, node, with_model

pytestmark = pytest.mark.browser

PRESET = {
    "dyno_preset": 1,
    "made_for": {},
    "levers": {"compute": None, "attention": False, "compile": False, "cache": None, "threshold": 0},
}


@pytest.fixture(scope="module", autouse=True)
def preset(server):
    (server.base / "input" / "MINE.PRESET (1).JSON").write_text(json.dumps(PRESET))


def open_demo(editor, name):
    """Always with the template's own id, as users get it. A Preset, which has a status box, feeds the Profiler."""
    editor.open(example("Demo"), name)
    editor.set("KSampler", steps=1)
    editor.insert("DynoPreset", before="DynoProfiler")
    editor.set("DynoPreset", preset="MINE.PRESET (1).JSON")


def panels(editor):
    return editor.panel("DynoProfiler"), editor.panel("DynoPreset")


def expect_runs(editor, count):
    chart, box = panels(editor)
    expect(box).to_contain_text("Applied: baseline." if count else "Not run yet.")
    expect(chart.locator(".dyno-run")).to_have_count(count)
    expect(chart.locator(".dyno-notice")).to_have_count(0)


def bottom(element):
    return element.evaluate("element => element.getBoundingClientRect().bottom")


def blocked(server):
    """Holds the queue up until the function that it gives is called."""
    ahead = server.queue(with_model(demo_prompt(1000), node("SlowSteps", seconds=0.2)))
    server.until(lambda: any(item[1] == ahead for item in server.get("/queue")["queue_running"]))
    return lambda: server.get("/interrupt", {"prompt_id": ahead})


@pytest.mark.newest
def test_history_follows_save_as_and_stays_out_of_a_copy_of_the_template(editor, server):
    first, second = (f"saved {uuid.uuid4().hex[:6]}" for _ in range(2))
    open_demo(editor, "original")
    release = blocked(server)
    ours = editor.queue()
    open_demo(editor, "twin")
    release()
    server.history(ours)
    editor.switch_to("original")
    expect_runs(editor, 1)
    editor.switch_to("twin")
    editor.settle()
    expect_runs(editor, 0)
    editor.run()  # its Preset comes from the host's cache
    expect_runs(editor, 1)

    editor.save_as(first)  # renames an unsaved workflow
    editor.save_as(second)  # copies a saved one, under a new id
    expect_runs(editor, 1)
    editor.run()
    expect_runs(editor, 2)
    editor.switch_to(first)
    expect_runs(editor, 1)


def test_a_page_that_was_closed_has_its_runs_with_their_marks_and_those_that_ended_meanwhile(editor, server):
    open_demo(editor, "overnight")
    for count in (1, 2):
        editor.run()
        expect_runs(editor, count)
    editor.find("input").first.fill("renamed")
    editor.find("input").first.press("Enter")
    editor.find("button", has_text="hide").last.click()
    release = blocked(server)
    forgotten, withdrawn, last = (editor.queue() for _ in range(3))
    with editor.closed():
        server.get("/queue", {"delete": [withdrawn]})
        release()
        server.history(last)
        server.get("/history", {"delete": [forgotten]})  # as a restart does
    expect_runs(editor, 4)
    assert editor.find("input").first.input_value() == "renamed" and editor.find(".dyno-series").count() == 3


def test_an_earlier_result_never_passes_for_that_of_a_run_that_went_wrong(editor, server):
    open_demo(editor, "faults")
    chart, box = panels(editor)
    editor.run()
    expect_runs(editor, 1)

    def expect_notice(panel, text):
        expect(panel.locator(".dyno-notice")).to_have_text(f"{text}Below is an earlier run.")

    for before in ("KSampler", "DynoProfiler"):  # after the Profiler has begun its report, and before
        editor.insert("Fail", before=before)
        server.history(editor.queue())
        expect_notice(chart, "The last run failed in Fail: planted fault")

    editor.node("DynoPreset", "void (node.mode = 4)")  # bypassed
    editor.js("() => app.rootGraph.findNodesByType('Fail').forEach(node => node.mode = 4)")
    editor.run()
    expect_notice(box, "This node took no part in the last run.")
    expect(chart.locator(".dyno-notice")).to_have_count(0)

    editor.insert("SlowSteps", before="KSampler", seconds=0.2)
    editor.set("KSampler", steps=1000)
    running = editor.queue()
    expect_notice(chart, "Measuring…")
    server.get("/interrupt", {"prompt_id": running})
    expect(chart.locator(".dyno-notice")).to_contain_text("The last run was cancelled.")

    editor.node("DynoPreset", "void (node.mode = 0)")
    editor.set("DynoPreset", preset="deleted.preset.json")
    with pytest.raises(AssertionError, match="deleted.preset.json.* is in neither output/dyno nor the input folder"):
        editor.queue()
    expect_notice(chart, "The last run was refused before it started.")


def test_a_server_that_dies_in_a_run_does_not_leave_it_measuring(editor, server):
    open_demo(editor, "crash")
    chart, _ = panels(editor)
    editor.insert("SlowSteps", before="KSampler", seconds=0.2)
    editor.set("KSampler", steps=1000)
    running = editor.queue()
    expect(chart).to_have_text("Measuring…")
    # The session's server must live on, so this page alone is given the answers of one that has restarted.
    editor.page.route(f"**/history/{running}", lambda route: route.fulfill(json={}))
    editor.page.route("**/jobs?status=pending,in_progress", lambda route: route.fulfill(json={"jobs": []}))
    try:
        editor.js("() => app.api.socket.close()")
        expect(chart).to_contain_text("The server stopped during the last run")
    finally:
        editor.page.unroute("**/jobs?status=pending,in_progress")
        server.get("/interrupt", {"prompt_id": running})


def test_compare_shows_and_names_each_picture_and_a_muted_model_takes_its_label_with_it(laptop):
    editor = laptop
    editor.open(example("Tuner"), "compare")
    editor.js(
        """() => {
          const graph = app.rootGraph, [demo] = graph.findNodesByType("DynoDemoModel");
          graph.nodes.filter((node) => node !== demo).forEach((node) => graph.remove(node));
          const [compare, muted] = ["DynoCompare", "DynoDemoModel"].map((type) => LiteGraph.createNode(type));
          [compare, muted].forEach((node) => graph.add(node));
          [compare.pos, muted.mode] = [[400, 0], 2];
          const join = (from, slot, name) => from.connect(slot, compare, compare.findInputSlot(name));
          [demo, muted, demo].forEach((from, i) => join(from, 0, `models.model${i}`));
          Object.entries({ positive: 1, latent_image: 3, vae: 4 }).forEach(([name, slot]) => join(demo, slot, name));
        }"""
    )
    editor.set("DynoCompare", steps=2, repeats=2, labels="première, muted, <b>third</b>")
    editor.run()
    panel = editor.panel("DynoCompare")
    expect(editor.find("figcaption")).to_have_text(names := ["1. première", "2. <b>third</b>", "3. première, 1 steps"])
    editor.settle()
    for part in panel.locator("button, figure").all():
        assert bottom(part) <= bottom(panel)
    editor.js(SPY_ON_TEXT)
    with editor.page.expect_download():
        panel.get_by_role("button", name="PNG").dispatch_event("click")
    assert " ".join(editor.js("written")) == " ".join(names)
    assert_readable(panel, width=220)

    editor.node("DynoCompare", "void (node.pos = [420, 20])")
    for prompt, notices in (("house", 0), ("tree", 1), ("house", 0)):
        editor.set("DynoDemoModel", prompt=prompt)
        editor.note_changes()
        editor.settle()
        expect(panel.locator(".dyno-notice", has_text="edited since")).to_have_count(notices)


def test_tune_shows_its_progress_and_marks_its_winner(editor):
    editor.open(example("Tuner"), "tune")
    editor.set("DynoTune", steps=1, time_budget_s=0)  # the search has tests of its own
    editor.set("KSampler", steps=1)
    editor.insert("HeldSteps", before="DynoTune", free_calls=0)
    with editor.server.holding_steps():
        running = editor.queue()
        expect(editor.find(".dyno-progress")).to_have_text(re.compile(r"Running the original \(\d+ s of at most 0 s\)"))
    assert editor.server.history(running)["status"]["status_str"] == "success"
    expect(editor.panel("DynoTune")).to_contain_text("the time budget ran out")
    expect(editor.find("tr.dyno-winner")).to_contain_text("1. baseline ★ winner")
    expect(editor.find(".dyno-progress")).to_have_count(0)
