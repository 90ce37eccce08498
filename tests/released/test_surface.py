"""What scripts and workflows were written against. It may grow at its ends, and change in no other way."""

import copy
import inspect

import pytest

from support import released

SURFACE = released.stored("surface.json")
NODES = SURFACE["nodes"]


def input_breaks(old, new):
    for key in old.keys() | new.keys():
        was, now = old.get(key), new.get(key)
        if key == "options" and isinstance(was, list):
            kept = now[: len(was)] == was
        elif key in ("min", "max") and None not in (was, now):
            kept = now <= was if key == "min" else now >= was
        else:
            kept = now == was
        if not kept:
            yield f"{old['name']}: {key} was {was}, and is {now}"


def node_breaks(old, new):
    """A saved workflow holds its widgets' values by position: first the required inputs', then the optional ones'."""
    for group, inputs in (("required", new["required"]), ("optional", new["optional"][: len(old["optional"])])):
        was, now = ([each["name"] for each in listed] for listed in (old[group], inputs))
        if was != now:
            yield f"{group} inputs were {was}, and are {now}"
        else:
            for pair in zip(old[group], inputs, strict=True):
                yield from input_breaks(*pair)
    yield from (
        f"{key} was {old[key]}, and is {new[key]}" for key in ("outputs", "output_node") if old[key] != new[key]
    )


def call_breaks(old, function, keywords=()):
    """`keywords` are those that a released `**more` took."""
    named, new = [each for each in old if not each.startswith("**")], released.parameters(function)
    if new[: len(named)] != named:
        yield f"parameters were {old}, and are {new}"
    signature = inspect.signature(function)
    for given in ([each for each in named if "=" not in each], named):
        try:
            signature.bind(**dict.fromkeys([*(each.partition("=")[0] for each in given), *keywords]))
        except TypeError as fault:
            yield f"a released call fails: {fault}"


@pytest.mark.parametrize("name", NODES)
def test_a_node_keeps_its_inputs_and_outputs(name):
    node = released.node_classes()[name]
    assert list(node_breaks(NODES[name], released.describe_node(node))) == []
    added = list(node.INPUT_TYPES().get("optional", {}).items())[len(NODES[name]["optional"]) :]
    assert [key for key, (_, settings) in added if not settings.get("tooltip")] == []


def test_the_library_takes_the_same_calls():
    assert list(call_breaks(SURFACE["profile"], released.library_profile())) == []


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_flags(command):
    old, new = SURFACE["commands"][command], released.usage(command)
    assert new["flags"].items() >= old["flags"].items() and new["required"] == old["required"]


NEW = {"name": "new", "type": "INT"}
CHANGES = {
    "an optional input at the end": (lambda node: node["optional"].append(NEW), 0),
    "an option at the end": (lambda node: node["optional"][0]["options"].append("new"), 0),
    "a wider range": (lambda node: node["optional"][1].update(max=99), 0),
    "an optional input in between": (lambda node: node["optional"].insert(1, NEW), 1),
    "a required input": (lambda node: node["required"].append(NEW), 1),
    "an input less": (lambda node: node["optional"].pop(), 1),
    "an option in front": (lambda node: node["optional"][0]["options"].insert(0, "new"), 1),
    "another default": (lambda node: node["optional"][1].update(default=0.2), 1),
    "a narrower range": (lambda node: node["optional"][1].update(max=1), 1),
    "a widget that brings another": (lambda node: node["optional"][4].update(control_after_generate=True), 1),
    "another output": (lambda node: node["outputs"].insert(0, ["STRING", "text", False]), 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_growth_is_told_from_a_break(change):
    (make, breaks), changed = CHANGES[change], copy.deepcopy(NODES["DynoCache"])
    make(changed)
    assert len(list(node_breaks(NODES["DynoCache"], changed))) == breaks


def test_a_new_parameter_must_come_last_and_have_a_default():
    old = ["model", "size=1", "**more"]
    assert not list(call_breaks(old, lambda model, size=1, seed=0, new=0: 0, ["seed"]))
    for broken in (
        lambda model, new=0, size=1, **more: 0,
        lambda model, size=2, **more: 0,
        lambda model, size=1, *, new, **more: 0,
        lambda model, size=1: 0,
    ):
        assert list(call_breaks(old, broken, ["seed"]))
