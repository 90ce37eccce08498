import copy
import random

import pytest

from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.files import checked_workflow
from comfyui_dyno.workflows.workflow import Workflow

TYPES = {
    "Load": {"input": {"required": {"seed": ["INT", {}], "name": [["a", "b"]]}}},
    "Patch": {
        "input": {"required": {"model": ["MODEL"]}, "optional": {"strength": ["FLOAT", {"default": 1.0}]}},
        "python_module": "custom_nodes.pack",
    },
}


def node(id, type, values=None, link=None, **more):
    inputs = [{"name": "model", "type": "MODEL", "link": link}]
    return {"id": id, "type": type, "widgets_values": values, "inputs": inputs, "outputs": [{"type": "MODEL"}], **more}


def workflow(*between, values=(0.5,)):
    """A chain from node 0, a loader, to a patch. A link has the id of the node that it leaves."""
    chain = [("Load", [7, "fixed", "b"], {}), *between, ("Patch", values, {})]
    nodes = [node(i, kind, saved, i - 1 if i else None, **more) for i, (kind, saved, more) in enumerate(chain)]
    return {"nodes": nodes, "links": [[i, i, 0, i + 1, 0, "MODEL"] for i in range(len(chain) - 1)]}


def subgraph(id, type):
    ends = [("-10", 1), (1, "-20")]
    links = [
        {"id": i, "origin_id": a, "origin_slot": 0, "target_id": b, "target_slot": 0} for i, (a, b) in enumerate(ends)
    ]
    return {
        "id": id,
        "nodes": [node(1, type, [0.25], 0)],
        "links": links,
        "inputs": [{"name": "model", "type": "MODEL"}],
    }


NESTED = workflow(("outer", [], {}), ("Patch", [2], {"mode": 4}), ("Reroute", [], {})) | {
    "definitions": {"subgraphs": [subgraph("outer", "inner"), subgraph("inner", "Patch")]}
}


def inputs(saved):
    return {
        node_id: made["inputs"] for node_id, made in Workflow(checked_workflow(saved, "it"), TYPES).graph.prompt.items()
    }


def test_links_are_followed_through_subgraphs_bypassed_nodes_and_reroutes():
    assert inputs(NESTED) == {
        "0": {"seed": 7, "name": "b"},
        "1:1:1": {"strength": 0.25, "model": ["0", 0]},
        "4": {"strength": 0.5, "model": ["1:1:1", 0]},
    }


def test_what_other_packs_add_to_the_editor():
    saved = workflow(
        ("SetNode", ["m"], {}), ("GetNode", ["m"], {"inputs": []}), values={"strength": 0.75, "preview": {}}
    )
    saved["nodes"].append({"id": 9, "type": "Label (rgthree)"})
    assert inputs(saved) == {"0": {"seed": 7, "name": "b"}, "3": {"strength": 0.75, "model": ["0", 0]}}


def test_values_that_only_a_packs_script_understands_are_not_dropped_in_silence():
    (warning,) = Workflow(workflow(values=[0.5, "more"]), TYPES).warnings
    assert "Node 1 (Patch) was saved with more values than it has inputs: value 2." in warning
    for values in ([0.5, {"lora": "a"}], ["slipped", 0.5]):
        with pytest.raises(UserError, match=r"Node 1 \(Patch\).*Export \(API\)"):
            inputs(workflow(values=values))


def test_a_circle_of_links_or_of_subgraphs():
    circle = workflow(("Reroute", [], {}))
    circle["links"][0][1] = 1
    endless = workflow(("outer", [], {})) | {"definitions": {"subgraphs": [subgraph("outer", "outer")]}}
    for saved, said in ((circle, "round in a circle"), (endless, "subgraphs over 32 deep")):
        with pytest.raises(UserError, match=said):
            inputs(saved)


def test_damage_anywhere_gives_a_prompt_or_a_message():
    chance, refused = random.Random(0), 0
    for _ in range(500):
        holder = saved = copy.deepcopy(NESTED)
        while True:
            key = chance.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], (dict, list)) or not holder[key] or chance.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = chance.choice([None, -1, 1e400, "x", [], {}, [None]])
        try:
            inputs(saved)
        except UserError:
            refused += 1
    assert 100 < refused < 450
