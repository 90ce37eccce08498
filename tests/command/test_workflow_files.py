import json
import random

import pytest
from PIL import Image, PngImagePlugin

from comfyui_dyno.profiling.cli.errors import UserError
from comfyui_dyno.profiling.cli.workflow import parse_setting, read_workflow, sweep, with_profilers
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
        (b'{"nodes": [], "links": []}', r"Export \(API\)"),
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
    variants = dict(sweep(workflow, [parse_setting(text, workflow, types) for text in texts]))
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
