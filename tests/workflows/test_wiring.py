"""Reading, wiring and writing workflows as people draw them, with a real server's node types."""

import random
from collections import Counter

import pytest

from comfyui_dyno.tuning.limits import Limits
from comfyui_dyno.tuning.tuner import Tuner
from comfyui_dyno.workflows import workflow as model
from comfyui_dyno.workflows.edits import SetValue
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.graph import Socket
from comfyui_dyno.workflows.profiled import marked, with_profilers
from comfyui_dyno.workflows.speed_up import sped_up
from comfyui_dyno.workflows.workflow import Workflow
from support.editor_workflows import Drawing

pytestmark = pytest.mark.server

MUTED, BYPASSED = 2, 4
OTHER_PACKS = {
    "Anything Everywhere": {"input": {"optional": {"anything": ["*"]}}, "output": []},
    "WanVideoModelLoader": {"input": {}, "output": ["WANVIDEOMODEL"]},
    "WanVideoSampler": {"input": {"required": {"model": ["WANVIDEOMODEL"]}}, "output": ["LATENT"]},
}


@pytest.fixture(scope="module")
def known(server):
    return server.get("/object_info") | OTHER_PACKS


@pytest.fixture
def drawing(known):
    (drawn := Drawing(known)).demo()
    return drawn


def read(drawing):
    return Workflow(drawing.saved, drawing.node_types)


def inputs_of(workflow, kind):
    return [workflow.graph.prompt[node]["inputs"] for node in workflow.graph.of_kinds([kind])]


def sources(workflow, kind, input):
    """The type of the node that each such input comes from."""
    return [workflow.graph.kind(inputs[input][0]) if input in inputs else None for inputs in inputs_of(workflow, kind)]


def wired(drawing):
    """With the count of each type of node that was added. Every link is named by both of its ends."""
    result, _ = sped_up(read(drawing))
    nodes = {node["id"]: node for node in result.saved["nodes"]}
    for id, origin, origin_slot, target, target_slot, _ in result.saved["links"]:
        assert (
            id in nodes[origin]["outputs"][origin_slot]["links"] and nodes[target]["inputs"][target_slot]["link"] == id
        )
    assert sum(len(out["links"]) for node in nodes.values() for out in node["outputs"]) == len(result.saved["links"])
    return result, Counter(node["type"] for node in result.saved["nodes"][len(drawing.nodes) :])


@pytest.mark.parametrize("seed", range(20))
def test_one_node_serves_a_model_and_its_vae_on_any_tree_of_wires(drawing, seed):
    dice, ways = random.Random(seed), {"model": [drawing.model], "vae": [drawing.vae]}
    for n in range(20):
        way = dice.choice(list(ways.values()))
        kind = dice.choice(["Reroute", "Reroute (rgthree)", "SetNode", "easy setNode"])
        way.append(drawing.add(kind, [f"name {n}"] * ("Reroute" not in kind), value=dice.choice(way)))
        if "Reroute" not in kind:
            way.append(drawing.add(kind.replace("set", "get").replace("Set", "Get"), [f"name {n}"]))
    for _ in range(6):
        drawing.picture(dice.choice(ways["model"]), dice.choice(ways["vae"]))
    drawing.add("BasicScheduler", model=dice.choice(ways["model"]))
    drawing.add("ModelSamplingSD3", model=dice.choice(ways["model"]))  # it must not come after Speed Up
    result, added = wired(drawing)
    assert added == {"DynoSpeedUp": 1} and sources(result, "ModelSamplingSD3", "model") == ["DynoDemoModel"]
    assert sources(result, "KSampler", "model") == sources(result, "VAEDecode", "vae") == ["DynoSpeedUp"] * 6
    assert inputs_of(result, "DynoSpeedUp") == [{"quality": "same", "model": ["1", 0], "vae": ["1", 4]}]


def test_the_node_goes_at_the_head_of_a_line_of_reroutes_which_goes_on_carrying_the_model(drawing):
    way = drawing.model
    for _ in range(5):
        drawing.picture(way := drawing.add("Reroute", value=way))
    result, _ = wired(drawing)
    links = [
        {node["id"]: node["inputs"][0]["link"] for node in nodes if node["type"] == "KSampler"}
        for nodes in (drawing.nodes, result.saved["nodes"])
    ]
    assert links[0] == links[1]


def test_a_bypassed_lora_keeps_its_place_and_a_second_vae_is_served_too(drawing):
    drawing.picture()
    drawing.picture(drawing.add("LoraLoaderModelOnly", mode=BYPASSED, model=drawing.model), drawing.add("VAELoader"))
    result, added = wired(drawing)
    assert added == {"DynoSpeedUp": 2, "DynoFastVAE": 1}
    assert sources(result, "VAEDecode", "vae") == ["DynoSpeedUp", "DynoFastVAE"]
    next(node for node in result.saved["nodes"] if node["mode"] == BYPASSED)["mode"] = 0
    woken = Workflow(result.saved, drawing.node_types)
    assert sources(woken, "DynoSpeedUp", "model") == ["DynoDemoModel", "LoraLoaderModelOnly"]


def test_a_bypassed_speed_up_is_woken_and_a_profiler_stays_after_it(drawing):
    drawing.picture(drawing.add("DynoSpeedUp", ["draft"], BYPASSED, model=drawing.model, vae=drawing.vae)[0])
    drawing.add("DynoSpeedUp", ["close"], BYPASSED, model=drawing.model)  # it serves nothing
    drawing.picture(drawing.add("DynoProfiler", model=drawing.add("ModelSamplingSD3", model=drawing.model))[0])
    result, added = wired(drawing)
    assert added["DynoSpeedUp"] == 1 and [each["quality"] for each in inputs_of(result, "DynoSpeedUp")] == [
        "draft",
        "same",
    ]
    assert sources(result, "DynoProfiler", "model") == ["DynoSpeedUp"]


@pytest.mark.parametrize(
    ("draw", "said"),
    [
        (lambda d: d.add("WanVideoSampler", model=d.add("WanVideoModelLoader")), "samples a WANVIDEOMODEL"),
        (lambda d: d.add("ClownsharKSampler", model=d.model), r"lacks node 2 \(ClownsharKSampler\)"),
        (lambda d: d.picture(d.add("ModelSamplingSD3", mode=MUTED, model=d.model)), r"3 \(KSampler\) gets no model"),
        (lambda d: d.picture(mode=MUTED), "no sampler, or it is muted"),
    ],
)
def test_it_says_what_is_in_the_way(drawing, draw, said):
    draw(drawing)
    for use in (sped_up, lambda workflow: Tuner(workflow, Limits())):
        with pytest.raises(UserError, match=said):
            use(read(drawing))


def broadcast(drawing, source, target, slot, kind, mode=0):
    sender, _ = drawing.add("Anything Everywhere", mode=mode, anything=source)
    link = {"downstream": target, "downstream_slot": slot, "upstream": str(source[0]), "upstream_slot": source[1]}
    drawing.extra.setdefault("ue_links", []).append(link | {"controller": sender, "type": kind})


def test_anything_everywhere_feeds_inputs_and_widgets_and_its_model_is_wired(drawing):
    sampler, _ = drawing.picture(drawing.add("ModelSamplingSD3", mode=MUTED))
    broadcast(drawing, drawing.model, sampler, 0, "MODEL")
    broadcast(drawing, drawing.add("PrimitiveInt", [5, "fixed"]), sampler, 5, "INT")
    broadcast(drawing, drawing.add("PrimitiveInt", [9, "fixed"]), sampler, 4, "INT", MUTED)
    graph = read(drawing).graph
    assert (
        graph.value(graph.origin(Socket(str(sampler), "steps"))) == 5 and graph.value(Socket(str(sampler), "seed")) == 1
    )
    result, _ = wired(drawing)
    assert sources(result, "KSampler", "model") == ["DynoSpeedUp"] and sources(result, "DynoSpeedUp", "model") == [
        "DynoDemoModel"
    ]
    drawing.extra.clear()
    with pytest.raises(UserError, match="were not saved with the workflow"):
        read(drawing)


@pytest.mark.parametrize(
    ("name", "set_mode", "get_mode", "arrives"),
    [
        ("m", 0, 0, True),
        ("m", MUTED, 0, True),
        ("m", BYPASSED, 0, True),
        ("m", 0, MUTED, False),
        ("m", 0, BYPASSED, False),
        ("", 0, 0, False),
    ],
)
@pytest.mark.parametrize(("setter", "getter"), [("SetNode", "GetNode"), ("easy setNode", "easy getNode")])
def test_set_and_get_in_each_state(drawing, setter, getter, name, set_mode, get_mode, arrives):
    """As KJNodes' and Easy-Use's scripts have it: a Get reads its Set's input, and never asks for that node's mode."""
    drawing.add(setter, [name], set_mode, value=drawing.model)
    drawing.add(setter, [], value=drawing.vae)
    drawing.add("PreviewAny", mode=MUTED, source=drawing.add(getter, ["set by nobody"]))
    drawing.add("Fast Muter (rgthree)", value=drawing.picture(drawing.add(getter, [name], get_mode)))
    (workflow := read(drawing)).require_nodes("here")
    assert sources(workflow, "KSampler", "model") == ["DynoDemoModel" if arrives else None] and not workflow.warnings


def test_a_value_is_written_in_both_of_the_editors_forms_and_one_with_no_input_is_spoken_of(drawing):
    sampler, _ = drawing.picture()
    drawing.nodes[sampler - 1]["widgets_values_named"] = {"seed": 4, "steps": 30, "sharpness": 0.5}
    workflow = read(drawing)
    assert inputs_of(workflow, "KSampler")[0]["steps"] == 30 and "inputs: sharpness" in workflow.warnings[0]
    written = workflow.written([SetValue(Socket(str(sampler), "steps"), 7)])["nodes"][sampler - 1]
    assert written["widgets_values"][2] == written["widgets_values_named"]["steps"] == 7


def test_a_chain_of_thousands_is_read_once_and_needs_no_recursion(drawing, monkeypatch):
    way, latent = drawing.model, None
    for n in range(1200):
        way = drawing.add("ModelSamplingSD3", mode=BYPASSED * (n % 2), model=way)
    for _ in range(1200):
        way = drawing.add("Reroute", value=way)
    for _ in range(90):
        latent = drawing.picture(way, latent=latent)
    readings, real = [], model.Document
    monkeypatch.setattr(model, "Document", lambda *given: readings.append(1) or real(*given))
    tuner = Tuner(workflow := read(drawing), Limits())
    edits = tuner.offers.edits(tuner.menu().speed_ups[-1])
    assert len(tuner.trial.prompt(edits)) == 1 + 600 + 2 * 90 + 3 and len(readings) == 1
    assert len(workflow.written(edits)["nodes"]) == len(drawing.nodes) + 2
    assert len(marked(with_profilers(workflow.graph.prompt, drawing.node_types), drawing.node_types)) == 601 + 4 * 90
