"""Our example workflows and ComfyUI's own templates, through the real frontend."""

import copy
import itertools
import json
import os
import urllib.parse
from importlib.resources import files

import folder_paths
import pytest
from check_templates import export, to_prompt, what_runs
from playwright.sync_api import expect

from comfyui_dyno.workflows.edits import SetValue
from comfyui_dyno.workflows.files import read_workflow
from comfyui_dyno.workflows.graph import Socket
from comfyui_dyno.workflows.profiled import with_profilers
from comfyui_dyno.workflows.workflow import Workflow
from support.browser import EXAMPLES, example
from support.command import dyno, saved
from support.editor_workflows import Drawing, overlap
from support.profiles import strict
from support.released import stored as released_file
from support.server import node

pytestmark = pytest.mark.browser

TEMPLATES = """
    image_z_image_turbo image_z_image image_flux2_klein_text_to_image image_flux2_klein_image_edit_9b_distilled
    image_flux2 flux_schnell flux_dev_full_text_to_image flux_kontext_dev_basic image_qwen_image
    image_qwen_image_edit_2511 image_chroma_text_to_image hidream_i1_fast sd3.5_simple_example sdxl_simple_example
    sdxlturbo_example image_omnigen2_t2i video_wan2_2_14B_t2v video_wan2_2_5B_ti2v text_to_video_wan
    hunyuan_video_text_to_video video_hunyuan_video_1.5_720p_t2v ltxv_text_to_video video_ltx2_t2v video_minimax_h3_t2v
""".split()  # noqa: SIM905
SAMPLERS = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced"}


@pytest.fixture(scope="module")
def known(server):
    return server.get("/object_info")


def test_the_examples_are_in_the_template_browser(server):
    assert sorted(server.get("/api/workflow_templates")["ComfyUI-Dyno"]) == sorted(
        p.stem for p in EXAMPLES.glob("*.json")
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.json")))
def test_an_example_has_a_thumbnail_and_says_where_its_files_are(server, name):
    assert server.raw(f"/api/workflow_templates/ComfyUI-Dyno/{urllib.parse.quote(name)}.jpg").startswith(b"\xff\xd8")
    notes = str([each["widgets_values"] for each in example(name)["nodes"] if each["type"] == "Note"])
    for each in example(name)["nodes"]:
        chosen = [v for v in each.get("widgets_values") or () if str(v).endswith((".safetensors", ".gguf"))]
        models = each["properties"].get("models", [])
        assert [model["name"] for model in models] == chosen
        for model in models:
            assert model["directory"] in folder_paths.folder_names_and_paths and model["name"] in model["url"]
            assert not model["name"].endswith(".gguf") or model["url"] in notes  # the frontend offers none of these


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.json")))
def test_an_example_opens_whole_and_readable_with_no_overlap(laptop, known, name):
    editor = laptop
    editor.js(
        "saved => app.loadGraphData(saved, true, true, 'example', { openSource: 'template' }).then(() => null)",
        example(name),
    )
    editor.settle()
    assert not editor.js("app.canvas.low_quality")  # at which notes are blank
    assert not [pair for pair in itertools.combinations(editor.bounds().values(), 2) if overlap(*pair)]
    exported = editor.exported()
    for stored in (stored for stored in example(name)["nodes"] if stored["type"] != "Note"):
        inputs = exported[str(stored["id"])]["inputs"]
        assert known[stored["type"]]["input"].get("required", {}).keys() <= {name.split(".")[0] for name in inputs}
        values = [value for value in inputs.values() if not isinstance(value, list)]
        assert values == [value for value in stored.get("widgets_values", []) if value != "fixed"]


@pytest.mark.newest
def test_a_released_workflow_with_every_node_opens_with_each_value_and_link_in_its_place(editor):
    editor.open(released_file("workflow.json"))
    now = editor.exported()
    for id, then in released_file("workflow-exported.json").items():
        assert now[id]["class_type"] == then["class_type"]
        assert {name: now[id]["inputs"].get(name) for name in then["inputs"]} == then["inputs"], then["class_type"]


@pytest.mark.parametrize(
    ("name", "type", "values", "selector", "count"),
    [
        ("HunyuanVideo 1.5 int8 against dense", "DynoCompare", {"repeats": 2, "cfg": 1}, ".dyno-point", 3),
        ("H3 NVFP4 on the layer bench", "DynoLayerBench", {"repeats": 2, "block": "0"}, "section", 4),
    ],
)
def test_result_views_with_the_demo_model_swapped_in(editor, name, type, values, selector, count):
    editor.open(example(name))
    editor.set(type, steps=2, **values)
    editor.node(
        type,
        """(() => {
          const demo = LiteGraph.createNode("DynoDemoModel");
          app.rootGraph.add(demo);
          const outputFor = (input) => demo.outputs.findIndex(output => output.type === input.type);
          node.inputs.forEach((input, i) => input.link && demo.connect(outputFor(input), node, i));
          const others = app.rootGraph.nodes.filter(other => other !== node && other !== demo);
          others.forEach(other => app.rootGraph.remove(other));
        })()""",
    )
    editor.run()
    expect(editor.find(selector).nth(count - 1)).to_be_attached()
    for spread in editor.find("td", has_text="±").all_inner_texts():
        assert spread.endswith((" ms", " s"))  # it need not be the time's unit
    editor.page.wait_for_function("[...document.querySelectorAll('.dyno img')].every(image => image.naturalWidth)")


def template(name):
    return json.loads((files("comfyui_workflow_templates_json") / "templates" / f"{name}.json").read_bytes())


def with_modes(workflow, **modes):
    """Gives every node of a type, in any subgraph, that mode."""
    workflow = json.loads(json.dumps(workflow))
    for graph in (workflow, *workflow.get("definitions", {}).get("subgraphs", ())):
        for each in graph["nodes"]:
            each["mode"] = modes.get(each["type"], each["mode"])
    return workflow


@pytest.mark.newest
def test_bypassed_and_muted_nodes_and_dynamic_prompts_are_read_as_the_frontend_reads_them(editor, known):
    z_image, wan = map(template, ("image_z_image_turbo", "wan2.1_fun_inp"))
    written = with_modes(wan)
    for each in written["nodes"]:
        if each["type"] == "CLIPTextEncode":
            each["widgets_values"] = ["a {red|{dark|pale} blue} \\{cat\\} /* or dog */ | sits // no\nstill {open|x"]
    workflows = [with_modes(z_image, ModelSamplingAuraFlow=4, ConditioningZeroOut=2), written]
    theirs = [what_runs(export(editor.page, workflow), known) for workflow in workflows]
    assert [what_runs(to_prompt(workflow, known), known) for workflow in workflows] == theirs
    assert not any(what_runs(to_prompt(unchanged, known), known) in theirs for unchanged in (z_image, wan))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_read_as_the_frontend_exports_it_and_each_sampler_gets_one_profiler(
    editor, known, tmp_path, name
):
    """scripts/check_templates.py does the first for every template."""
    before = read_workflow(saved(tmp_path / "w", export(editor.page, template(name))))
    assert what_runs(to_prompt(template(name), known), known) == what_runs(before, known)
    after = with_profilers(before, known)
    samplers = [each for each in after.values() if each["class_type"] in SAMPLERS]
    guiders = [after[each["inputs"]["guider"][0]] if "guider" in each["inputs"] else each for each in samplers]
    profilers = {each["inputs"]["model"][0] for each in guiders}
    assert samplers and profilers == after.keys() - before.keys()
    assert {after[id]["class_type"] for id in profilers} == {"DynoProfiler"} and with_profilers(after, known) == after
    for each in guiders:  # with the Profilers taken out again, nothing has changed
        if each["inputs"]["model"][0] in profilers:
            each["inputs"]["model"] = after[each["inputs"]["model"][0]]["inputs"]["model"]
    assert {id: after[id] for id in before} == before


def with_demo_model(workflow, known):
    """Keeps the samplers and all that steers them. The demo model stands in for whatever needs a file."""
    swapped, outputs = {"demo": node("DynoDemoModel")}, {"MODEL": 0, "CONDITIONING": 1, "LATENT": 3}

    def keep(id):
        swapped[id] = each = copy.deepcopy(workflow[id])
        for name, value in each["inputs"].items():
            if not isinstance(value, list):
                continue
            source = workflow[value[0]]["class_type"]
            kind = known[source]["output"][value[1]]
            if kind in outputs and source not in SAMPLERS:
                each["inputs"][name] = ["demo", outputs[kind]]
            else:
                keep(value[0])
        few = (
            {"steps": 2, "start_at_step": 1, "end_at_step": 2}
            if each["inputs"].get("add_noise") == "disable"
            else {"steps": 2, "end_at_step": 1}
        )
        each["inputs"] |= {name: value for name, value in few.items() if name in each["inputs"]}

    for id in [id for id, each in workflow.items() if each["class_type"] in SAMPLERS]:
        keep(id)
        swapped[f"decode {id}"] = node("VAEDecode", samples=[id, 0], vae=["demo", 4])
        swapped[f"show {id}"] = node("PreviewImage", images=[f"decode {id}", 0])
    return swapped


@pytest.mark.parametrize(
    ("name", "runs"), [("image_z_image_turbo", 1), ("image_flux2_klein_text_to_image", 1), ("video_wan2_2_14B_t2v", 2)]
)
def test_a_template_runs_headless_with_the_demo_model(server, known, tmp_path, name, runs):
    workflow = saved(tmp_path / "w", with_demo_model(to_prompt(template(name), known), known))
    dyno("run", workflow, "--server", server.url, "--json", tmp_path / "r")
    report = strict((tmp_path / "r").read_text())
    assert [run["status"] for run in report["runs"] if run["steps"]] == ["success"] * runs


@pytest.mark.newest
@pytest.mark.skipif(not os.environ.get("DYNO_NEWEST"), reason="ComfyUI 0.30's own frontend knows none of this")
def test_named_values_rows_and_new_widgets_are_read_and_written_as_the_newest_frontend_does(editor, known):
    rows = {"template": {"required": {"name": [["a", "b"], {}], "seed": ["INT", {"control_after_generate": True}]}}}
    inputs = {"loras": ["COMFY_DYNAMICGROUP_V3", rows | {"min": 0, "max": 9}], "edit": ["VIDEO_EDIT", {}]}
    inputs |= {"layers": ["COMPOSITOR", {}], "lights": ["LIGHT_INFO_PREVIEW", {}], "concat": ["VIDEO_CONCAT", {}]}
    newer = known["PreviewAny"] | {"name": "Newer", "input": {"required": inputs | {"last": ["INT", {}]}}}
    newer["input_order"] = {"required": list(newer["input"]["required"])}
    editor.js("type => app.registerNodeDef('Newer', type).then(() => null)", newer)
    (drawing := Drawing(known := known | {"Newer": newer})).demo()
    sampler, _ = drawing.picture(steps=drawing.add("PrimitiveNode", [20, "fixed"], mode=2))
    drawing.add("Newer")
    editor.open(drawing.saved)
    editor.set("Newer", loras=2)
    editor.set(
        "Newer",
        **{"loras.1.name": "b", "loras.1.seed": 5, "last": 3, "edit": {"trim": {"start_time": 2, "duration": 1}}},
    )
    both = editor.js("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")
    listed, named = copy.deepcopy(both), copy.deepcopy(both)
    for each in listed["nodes"]:
        each.pop("widgets_values_named", None)
    named["nodes"][sampler - 1]["widgets_values_named"]["cfg"] = 4.5
    edits = [SetValue(Socket(str(sampler), name), value) for name, value in (("steps", 7), ("denoise", 0.5))]
    exports = []
    for workflow in (listed, named, Workflow(both, known).written(edits)):
        exports.append(export(editor.page, workflow))
        ours = Workflow(workflow, known)
        assert what_runs(ours.graph.prompt, known) == what_runs(exports[-1], known) and not ours.warnings
    assert exports[0][str(len(drawing.nodes))]["inputs"].items() >= {"loras.1.seed": 5, "last": 3}.items()
    found = [[each[str(sampler)]["inputs"][name] for name in ("cfg", "steps", "denoise")] for each in exports]
    assert found == [[1, 20, 1], [4.5, 20, 1], [1, 7, 0.5]]
