import json
import random

import pytest
from PIL import Image, PngImagePlugin

from comfyui_dyno.command.settings import parse_setting, variants_of
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.files import read_workflow
from comfyui_dyno.workflows.profiled import marked, with_profilers
from support.server import demo_prompt, node

PROMPT = demo_prompt(label="café 猫")
TEXT = json.dumps(PROMPT, ensure_ascii=False, indent=2)


def png(path, **texts):
    info = PngImagePlugin.PngInfo()
    for key, (text, zipped) in texts.items():
        info.add_text(key, text, zip=zipped)
    Image.new("RGB", (8, 8)).save(path, "PNG", pnginfo=info)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("wrapping", ["%s", '{"client_id": "x", "prompt": %s}\r\n'])
def test_workflows_as_people_save_them(tmp_path, encoding, wrapping):
    (tmp_path / "w").write_bytes((wrapping % TEXT).encode(encoding))
    assert read_workflow(tmp_path / "w") == PROMPT


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("text", [TEXT, json.dumps(PROMPT)], ids=["iTXt", "tEXt"])
def test_each_kind_of_text_in_a_png(tmp_path, text, zipped):
    assert read_workflow(png(tmp_path / "w", workflow=('{"nodes": []}', False), prompt=(text, zipped))) == PROMPT


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b'{"nodes": [], "links": []}', "has no nodes"),
        (b"[1, 2]", "not a ComfyUI workflow"),
        (b'{"1": {"inputs": {}}}', "has no type"),
        (b"<html>", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        ('{"é": 1}'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_named(tmp_path, content, said):
    (tmp_path / "mine.json").write_bytes(content)
    with pytest.raises(UserError, match=f"mine.json.*{said}"):
        read_workflow(tmp_path / "mine.json")


def test_a_png_without_a_workflow(tmp_path):
    with pytest.raises(UserError, match="holds no workflow"):
        read_workflow(png(tmp_path / "w"))


def test_damage_anywhere_gives_a_workflow_or_a_message(tmp_path):
    chance, refused = random.Random(0), 0
    for whole in (TEXT.encode(), png(tmp_path / "w", prompt=(TEXT, True)).read_bytes()):
        for _ in range(300):
            data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
            data[chance.randrange(len(data))] = chance.randrange(256)
            (tmp_path / "w").write_bytes(data)
            try:
                with_profilers(read_workflow(tmp_path / "w"), {"KSampler": {"output": ["LATENT"]}})
            except UserError:
                refused += 1
    assert 300 < refused < 600


def test_a_sweep_is_every_combination_and_text_stays_text():
    workflow = demo_prompt() | {"7:2": node("Text", text="a") | {"_meta": {"title": "v1.5"}}}
    types = {"Text": {"input": {"required": {"text": ["STRING", {}]}}}}
    texts = ["KSampler.steps=4", "3.steps=8", "3.cfg=1.5", "v1.5.text=12", "7:2.text=a=b"]
    variants = dict(variants_of(workflow, [parse_setting(text, workflow, types) for text in texts]))
    found = [
        (v["3"]["inputs"]["steps"], v["3"]["inputs"]["cfg"], v["7:2"]["inputs"]["text"]) for v in variants.values()
    ]
    assert found == [(4, 1.5, "12"), (4, 1.5, "a=b"), (8, 1.5, "12"), (8, 1.5, "a=b")]
    assert next(iter(variants)) == "3.steps=4, 7:2.text=12"


@pytest.mark.parametrize(
    ("text", "said"), [("steps=3", "NODE.INPUT"), ("9.steps=3", "no node 9"), ("3.step=3", "no input step")]
)
def test_a_bad_setting(text, said):
    with pytest.raises(UserError, match=said):
        parse_setting(text, demo_prompt(), {})


INPUTS = {
    "lossy": ["BOOLEAN", {"label_on": "enabled", "label_off": "disabled"}],
    "steps": ["INT", {}],
    "cfg": ["FLOAT"],
    "size": [["512", "true", 8]],
    "mode": ["COMFY_DYNAMICCOMBO_V3", {"options": [{"key": "a", "inputs": {"required": {"fast": ["BOOLEAN", {}]}}}]}],
    "api_key": ["STRING", {}],
}


def setting(text):
    return parse_setting(f"m.{text}", {"m": node("Any")}, {"Any": {"input": {"required": INPUTS}}})


def test_a_value_takes_its_inputs_type():
    expected = {f"lossy={word}": False for word in ("off", "OFF", "false", "False", "no", "0", "disabled")}
    expected |= {"lossy=on": True, "mode.fast=off": False, "steps=08": 8, "steps=1e1": 10, "cfg=.5": 0.5}
    expected |= {"steps=18446744073709551615": 2**64 - 1, "size=512": "512", "size=true": "true", "size=8": 8}
    expected |= {'steps=["4", 0]': ["4", 0]}
    assert {text: repr(setting(text).value) for text in expected} == {k: repr(v) for k, v in expected.items()}


@pytest.mark.parametrize("text", ["lossy=of", "lossy=", "lossy=2", "steps=8.7", "steps=true", "cfg=1,5", "cfg=NaN"])
def test_a_value_that_the_server_would_misread_is_refused(text):
    with pytest.raises(UserError, match="the value must be"):
        setting(text)


def test_a_swept_secret_is_not_in_the_label():
    variants = dict(variants_of({"m": node("Any")}, [setting("api_key=first"), setting("api_key=second")]))
    assert {name: v["m"]["inputs"]["api_key"] for name, v in variants.items()} == {
        "m.api_key=#1": "first",
        "m.api_key=#2": "second",
    }


def test_what_is_run_again():
    def again(workflow, cold=False):
        types = {"Load": {"output": ["UPSCALE_MODEL"]}}
        return {i for i, marks in marked(workflow, types, cold).items() if marks["inputs"] != workflow[i]["inputs"]}

    upscaling = {"name": node("Text"), "load": node("Load", name=["name", 0]), "up": node("Up", model=["load", 0])}
    assert again(upscaling) == {"up"} and again(upscaling, cold=True) == upscaling.keys()
    assert again(demo_prompt()) == {"2"}
