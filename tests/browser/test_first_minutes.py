"""What a newcomer sees and types, in both renderers, on a laptop's screen."""

import re

import host
import pytest
import tune_templates
from playwright.sync_api import expect

from comfyui_dyno.workflows.editor_layout import size_of
from support.browser import example
from support.editor_workflows import overlap
from support.server import demo_prompt, node, with_model

pytestmark = pytest.mark.browser

TEMPLATES = ["image_z_image_turbo", "video_wan2_2_14B_t2v", "sdxl_simple_example", "flux_schnell"]


def only(*kinds):
    nodes = [{"id": id, "type": kind, "pos": [500 * id, 200], "size": [400, 50]} for id, kind in enumerate(kinds, 1)]
    return {"nodes": nodes, "links": [], "version": 0.4}


def is_whole(panel):
    return panel.evaluate("panel => panel.scrollHeight <= panel.clientHeight")


@pytest.mark.parametrize("name", ["Demo", pytest.param(TEMPLATES[0], marks=pytest.mark.newest), *TEMPLATES[1:]])
def test_speed_up_is_put_clear_of_nodes_and_groups_and_is_shown(laptop, name):
    laptop.open(example(name) if name == "Demo" else tune_templates.read(name))
    laptop.speed_up()
    bounds, groups = laptop.bounds(), laptop.js("app.canvas.graph.groups.map(group => [...group.pos, ...group.size])")
    ours = laptop.js("app.canvas.graph.findNodesByType('DynoSpeedUp').map(node => String(node.id))")
    for new in ours:
        others = [*groups, *(box for id, box in bounds.items() if id != new)]
        assert not [box for box in others if overlap(bounds[new], box)]
    scale, (left, top) = laptop.js("[app.canvas.ds.scale, [...app.canvas.ds.offset]]")
    x, y, width, height = bounds[ours[0]]
    assert (
        scale >= 0.6
        and 60 < (x + left) * scale < 1366 - width * scale
        and 40 < (y + top) * scale < 768 - height * scale
    )


def test_no_node_that_an_edit_adds_outgrows_its_place(laptop):
    kinds = ["DynoSpeedUp", "DynoFastVAE", "DynoAttention", "DynoCompile", "DynoCache"]
    laptop.open(only(*kinds))
    laptop.settle()
    for kind, (*_, height) in zip(kinds, laptop.bounds().values(), strict=True):
        assert height <= size_of(kind)[1] + 30, kind


def test_speed_up_says_what_it_gained_once_it_can_know(editor):
    def run():
        editor.set("KSampler", seed=next(seeds))
        stamps = {kind: facts["timestamp"] for kind, facts in editor.run()["status"]["messages"]}
        return stamps["execution_success"] - stamps["execution_start"]

    seeds = iter(range(100, 200))
    editor.open(example("Demo"), "gain")
    editor.set("KSampler", steps=2, denoise=0.93)  # a job that no earlier test has got ready
    editor.speed_up()
    gain = editor.panel("DynoSpeedUp").locator(".dyno-gain")
    for said in ("included getting ready", "bypass this node"):
        earlier = run()
        expect(gain).to_contain_text(said)
    assert is_whole(editor.panel("DynoSpeedUp"))

    times = {}
    for mode in (4, 0):
        editor.node("DynoSpeedUp", f"void (node.mode = {mode})")
        _, times[mode] = run(), run()
    expect(gain).to_contain_text("without Speed Up")
    shown = [
        float(value) * {"s": 1000, "ms": 1}[unit] for value, unit in re.findall(r"([\d.]+) (m?s)\b", gain.inner_text())
    ]
    assert shown == pytest.approx([min(earlier, times[0]), times[4]], abs=6)  # of two, the median is the lower


# Plays prompts of known lengths to the page's record, and gives what it then says of the last.
PLAY = """async (runs) => {
  const { followTimes, gainOf, noteQueued } = await import("/extensions/ComfyUI-Dyno/gains.js");
  const [server, workflow] = [new EventTarget(), { id: crypto.randomUUID() }];
  followTimes(server, () => {});
  runs.forEach(({ prompt, ms, cached }, i) => {
    noteQueued(workflow, workflow.id + i, prompt);
    const events = { start: { timestamp: 1 }, cached: { nodes: cached }, success: { timestamp: 1 + ms } };
    for (const [name, facts] of Object.entries(events)) {
      server.dispatchEvent(new CustomEvent(`execution_${name}`, { detail: { prompt_id: workflow.id + i, ...facts } }));
    }
  });
  return gainOf(workflow, workflow.id + (runs.length - 1));
}"""


def played(times, quality=None, cached=("1",), **sampler):
    """Each has a new seed and a new text, and each quality a label of its own."""
    for seed, ms in enumerate(times):
        prompt = demo_prompt(label=str(quality)) | {"t": node("CLIPTextEncode", text=f"{quality} {seed}")}
        prompt["3"]["inputs"] |= {"seed": seed, **sampler}
        if quality:
            prompt = with_model(prompt, node("DynoSpeedUp", quality=quality))
            prompt["5"]["class_type"] = "DynoSaveImage"
        yield {"prompt": prompt, "ms": ms, "cached": [*cached, "m0"]}


@pytest.mark.parametrize(
    ("runs", "said"),
    [
        (
            [*played([9000, 4000, 4010]), *played([30000, 2000, 2010], "same")],
            "4.00 s without Speed Up: 2.00× as fast.",
        ),
        ([*played([9000, 4000]), *played([30000, 2000], "same")], "2.00× as fast. That is from few runs."),
        ([*played([9000, 4000]), *played([30000, 3700], "same")], "too close to tell."),
        ([*played([9, 4000, 4010]), *played([9, 5000, 5010], "same")], "slower. Bypass this node."),
        ([*played([9, 4000, 4010]), *played([9, 7000], "same")], "a few runs to settle."),
        (
            [*played([9, 4000]), *played([9, 3000], "same"), *played([9, 1000], "draft")],
            "4.00× as fast. That is from few runs.",
        ),
        ([*played([9000]), *played([9, 2000], "same")], "use it for two."),
        ([*played([9, 4000], steps=40), *played([9, 2000], "same")], "use it for two."),
        ([*played([9, 4000], cached=()), *played([9, 2000], "same")], "use it for two."),
    ],
)
def test_a_gain_is_only_of_like_runs_that_had_nothing_to_get_ready(editor, runs, said):
    assert editor.js(PLAY, runs).endswith(said)


def type_into(editor, kind, name, text):
    if editor.settings["Comfy.VueNodes.Enabled"]:
        field = editor.page.locator(".lg-node").get_by_label(name).locator("input").first
        field.click(force=True)  # through the layer that listens for a drag
    else:
        place = f"[node.pos[0] + node.size[0] / 2, node.pos[1] + node.widgets.find(w => w.name === '{name}').y + 10]"
        editor.page.mouse.click(*editor.node(kind, f"app.canvasPosToClientPos({place})"))
        field = editor.page.locator(".graphdialog input")
    field.fill(text)
    field.press("Enter")


def test_a_typed_size_is_kept_and_the_file_that_is_made_is_named_and_listed(laptop):
    laptop.open(only("DynoDemoModel", "DynoQuantize", "DynoSaveModel", "DynoLoadModel"), "making")
    laptop.js("() => [1, 2].forEach(id => app.rootGraph.getNodeById(id).connect(0, id + 1, 'model'))")
    laptop.js("() => { app.canvas.ds.scale = 0.7; app.canvas.ds.offset = [-700, 100] }")
    laptop.settle()
    for typed in ("7.75", "0.009"):
        type_into(laptop, "DynoQuantize", "size_gib", typed)
        assert laptop.exported()["2"]["inputs"]["size_gib"] == float(typed)
    laptop.set("DynoSaveModel", filename_prefix="by hand/small")
    laptop.run()
    made, saved = laptop.panel("DynoQuantize"), laptop.panel("DynoSaveModel")
    expect(made).to_contain_text("GiB as a file")
    expect(saved).to_contain_text("in Dyno Load Model")
    assert is_whole(made) and is_whole(saved)
    name = re.search('"(.+)"', saved.inner_text())[1]
    laptop.page.wait_for_function(
        "name => app.rootGraph.getNodeById(4).widgets[0].options.values.includes(name)", arg=name
    )


@pytest.mark.parametrize("either_editor", ["shared_editor"], indirect=True)
def test_no_help_page_is_cut_off_and_its_picture_shows(laptop):
    pages = {path.stem: path.read_text(encoding="utf-8") for path in (host.ROOT / "web" / "docs").glob("*.md")}
    laptop.open(only(*pages), "help")
    laptop.js("() => app.canvas.selectItems([app.rootGraph.nodes[0]])")
    laptop.page.get_by_role("button", name="Toggle properties panel").click()
    try:
        laptop.page.get_by_role("tab", name="Info").click()
        shown = laptop.page.locator(".markdown-content")
        for kind, text in pages.items():
            laptop.node(kind, "void app.canvas.selectItems([node])")
            expect(shown.locator("h1")).to_have_text(text.splitlines()[0].removeprefix("# "))
            assert shown.evaluate(
                "page => [page, ...page.querySelectorAll('*')].every(part => part.scrollWidth <= part.clientWidth + 1)"
            ), kind
            if "psnr.png" in text:
                expect(shown.locator("img")).to_have_js_property("naturalWidth", 1024)
    finally:
        laptop.js("() => app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")
