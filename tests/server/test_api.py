"""The nodes in a real server, through its HTTP API."""

import json
import re
import shutil
from contextlib import nullcontext

import pytest
import torch

from comfyui_dyno.nodes.demo.nodes import WEIGHTS, DynoDemoModel
from support import encoders
from support.models import lora, weights_of, write
from support.profiles import findings, strict
from support.server import Server, demo_prompt, node, with_model, with_more_samplers

pytestmark = pytest.mark.server


def install(server, folder, name, source=WEIGHTS):
    (server.base / folder / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, server.base / folder / name)


def loading(name, *more, **inputs):
    return with_model(demo_prompt(2), node("DynoLoadModel", model_name=name, **inputs), *more)


def choices(server, kind, input):
    return server.get(f"/object_info/{kind}")[kind]["input"]["required"][input][1]["options"]


def test_every_node_has_help_and_tooltips_and_only_the_fixed_inputs_are_required(server):
    ours = {name: info for name, info in server.get("/object_info").items() if name.startswith("Dyno")}
    fixed = {
        "DynoLoadModel": ["model_name"],
        "DynoLoadTextEncoder": ["clip_name", "type"],
        "DynoQuantize": ["model", "format"],
        "DynoCompile": ["model"],
        "DynoAttention": ["model"],
        "DynoCache": ["model"],
        "DynoProfiler": ["model"],
        "DynoReport": ["profile", "after"],
        "DynoDemoModel": [],
    }
    assert {name: list(ours[name]["input"].get("required", {})) for name in fixed} == fixed
    for name, info in ours.items():
        page = server.raw(f"/extensions/ComfyUI-Dyno/docs/{name}.md").decode()
        assert page.startswith("# ")
        for input, (_, options) in (info["input"].get("required", {}) | info["input"].get("optional", {})).items():
            assert options.get("tooltip") and f"`{input}`" in page, (name, input)


@pytest.mark.newest
def test_the_main_job(server):
    prompt = demo_prompt(4, label="main")
    prompt["w"] = node("Wait", value=["1", 3], seconds=0.3)
    prompt["3"]["inputs"]["latent_image"] = ["w", 0]
    prompt["r"] = node("DynoReport", profile=["2", 1], after=["4", 0])
    server.get("/free", {"free_memory": True})
    history = server.run(prompt)
    report = server.report(history)
    (run,) = report["runs"]
    nodes = {row["id"]: row for row in run["nodes"]}
    assert (report["status"], run["label"], len(run["steps"])) == ("success", "main", 4)
    as_text = strict(history["outputs"]["r"]["text"][0])
    assert as_text["status"] == "success" and "unfinished" not in {n["status"] for n in as_text["runs"][0]["nodes"]}
    assert nodes.keys() == prompt.keys() and nodes["w"]["ms"] >= 300
    assert [nodes[i]["kind"] for i in "134"] == ["loading", "sampling", "vae_decode"]
    assert nodes["3"]["ms"] >= sum(step["ms"] for step in run["steps"])
    assert run["timing"]["end_to_end_ms"] >= sum(row["ms"] or 0 for row in run["nodes"])
    assert strict(history["outputs"]["r"]["text"][0])["runs"][0]["steps"] == run["steps"]

    del prompt["2"], prompt["r"]
    prompt["3"]["inputs"]["model"] = ["1", 0]
    assert server.pixels(server.run(prompt)) == server.pixels(history)


@pytest.mark.parametrize(
    ("kind", "more", "place", "finding"),
    [
        ("SlowLoader", "file", ("2", "model"), "loading"),
        ("SlowEncode", "clip", ("3", "positive"), "text_encoding"),
        ("SlowDecode", "vae", ("5", "images"), "vae_decode"),
    ],
)
def test_a_node_that_outweighs_sampling_leads_the_findings(server, kind, more, place, finding):
    prompt = demo_prompt(1)
    healthy = [
        server.report(server.run(with_model(demo_prompt(1), node("SlowSteps", seconds=0.5))))["runs"][0] for _ in "ab"
    ][1]
    assert not [id for id in findings(healthy) if id.endswith("_dominates")]
    seconds, inputs = 3 * healthy["timing"]["sampling_ms"] / 1e3, prompt[place[0]]["inputs"]
    prompt["slow"], inputs[place[1]] = (
        node(kind, value=inputs[place[1]], seconds=seconds, **{more: ["1", 4]}),
        ["slow", 0],
    )
    leading = server.report(server.run(prompt))["runs"][0]["findings"][0]
    assert leading["id"] == f"{finding}_dominates" and leading["cost_ms"] >= 1e3 * seconds


def test_the_same_prompt_is_measured_again(server):
    first = server.run(demo_prompt(1))
    replayed = first["prompt"][2]  # as it is stored in a PNG, with the host's change markers
    json.dumps(replayed, allow_nan=False)
    histories = [first, server.run(demo_prompt(1), client_id="someone"), server.run(replayed), server.run(replayed)]
    runs = [server.report(history)["runs"] for history in histories]
    assert [len(each) for each in runs] == [1] * 4 and len({run["started_at"] for (run,) in runs}) == 4
    assert [(row["status"], row["ms"]) for row in runs[1][0]["nodes"] if row["id"] == "1"] == [("cached", None)]


def test_two_samplers_give_two_runs_in_order(server):
    prompt = demo_prompt(2)
    prompt["6"] = node("KSampler", **prompt["3"]["inputs"] | {"latent_image": ["3", 0], "steps": 3, "denoise": 0.5})
    prompt["4"]["inputs"]["samples"] = ["6", 0]
    history = server.run(prompt)
    runs = [(run["prompt_id"], run["sampler_node"]["id"], len(run["steps"])) for run in server.report(history)["runs"]]
    assert runs == [(history["prompt"][1], "3", 2), (history["prompt"][1], "6", 3)]


def test_many_samplers_do_not_each_repeat_every_node(server):
    prompt = with_more_samplers(demo_prompt(1), 5)
    assert [len(run["nodes"]) for run in server.report(server.run(prompt))["runs"]] == [0, 0, 0, 0, 10, 10]


def test_the_report_is_finished_when_a_later_node_fails(server):
    prompt = demo_prompt(2) | {"f": node("Fail", value=["3", 0], seconds=0)}
    prompt["4"]["inputs"]["samples"] = ["f", 0]
    report = server.report(server.history(server.queue(prompt)))
    assert report["status"] == "stopped" and len(report["runs"][0]["steps"]) == 2
    assert [row["status"] for row in report["runs"][0]["nodes"] if row["id"] == "f"] == ["unfinished"]


def test_the_report_is_finished_when_the_run_is_cancelled(server):
    seen = server.log.stat().st_size
    prompt_id = server.queue(with_model(demo_prompt(500), node("SlowSteps", seconds=0.05)))
    server.until(lambda: b"/500" in server.log.read_bytes()[seen:].partition(b" 0/500")[2])
    server.get("/interrupt", {"prompt_id": prompt_id})
    report = server.report(server.history(prompt_id))
    assert report["status"] == "cancelled" and 0 < len(report["runs"][0]["steps"]) < 500
    assert server.get("/api/jobs")["jobs"]


def test_files_are_found_wherever_they_are_and_the_stock_list_is_unchanged(server):
    places = {"models/unet": "a.gguf", "models/diffusion_models": "sub/Modèle à moi.GGUF", "elsewhere": "c.gguf"}
    for folder, name in places.items():
        install(server, folder, name)
    expected = server.pixels(server.run(demo_prompt(2)))
    assert all(server.pixels(server.run(loading(name))) == expected for name in places.values())
    assert "gguf" not in json.dumps(server.get("/object_info/UNETLoader")).lower()


def test_a_bad_file_is_named_and_a_repaired_one_loads(server):
    install(server, "models/unet", "broken.gguf")
    (server.base / "models/unet/broken.gguf").write_bytes(WEIGHTS.read_bytes()[:100_000])
    message = server.history(server.queue(loading("broken.gguf")))["status"]["messages"][-1][1]["exception_message"]
    assert message.startswith('"broken.gguf" is truncated')
    install(server, "models/unet", "broken.gguf")
    server.run(loading("broken.gguf"))


@pytest.mark.newest
def test_quantise_save_and_load_with_every_lever(server, tmp_path):
    install(server, "models/unet", "dense.safetensors", encoders.save(tmp_path / "d", weights_of("flux2")))
    prompt = loading("dense.safetensors", node("DynoQuantize", format="int8"), node("DynoAttention"), node("DynoCache"))
    prompt["s"] = node("ModelSave", model=["m1", 0], filename_prefix="saved/int8")
    history = server.run(prompt)
    assert {"loader", "attention", "cache"} <= server.report(history)["runs"][0]["settings"].keys()
    assert any(line.startswith("int8: 20 layers") for line in history["outputs"]["m1"]["dyno_status"])
    install(server, "models/unet", "int8.safetensors", next((server.base / "output/saved").iterdir()))
    assert server.pixels(server.run(loading("int8.safetensors", node("DynoAttention")))) == server.pixels(history)


@pytest.mark.parametrize("prefix", ["diffusion_models/mine", "mine", "my models/é/"])
def test_a_saved_model_is_listed_and_opens_under_the_name_that_its_node_gives(server, prefix):
    save = node("DynoSaveModel", model=["1", 0], filename_prefix=prefix)
    (said,) = server.run({"1": node("DynoDemoModel"), "2": save})["outputs"]["2"]["dyno_status"]
    place, name = re.fullmatch(r'Saved (.+) in ComfyUI.+choose "(.+)" in Dyno Load Model.', said).groups()
    assert server.pixels(server.run(loading(name))) == server.pixels(server.run(demo_prompt(2)))
    (server.base / "output" / place).unlink()
    assert name not in json.dumps(server.get("/object_info/DynoLoadModel"), ensure_ascii=False)


def test_a_call_that_one_prompt_captures_is_replayed_by_the_next(server):
    (capture,) = server.run(with_model(demo_prompt(2), node("DynoCapture")))["outputs"]["m0"]["dyno_capture"]
    (name,) = (name for name in choices(server, "DynoReplay", "capture") if name.endswith(capture["filename"]))
    replay = {"1": node("DynoDemoModel"), "r": node("DynoReplay", model=["1", 0], capture=name, repeats=1)}
    result = json.loads(server.run(replay)["outputs"]["r"]["text"][0])
    assert result["ms"] > 0 and result["relative_error"] < 1e-3


def test_a_preset_that_one_prompt_tunes_is_applied_by_the_next(server):
    inputs = {"model": ["1", 0], "positive": ["1", 1], "latent_image": ["1", 3], "vae": ["1", 4]}
    tuning = {"1": node("DynoDemoModel"), "t": node("DynoTune", **inputs, steps=1, time_budget_s=0)}
    (preset,) = server.run(tuning)["outputs"]["t"]["dyno_preset"]
    (name,) = (name for name in choices(server, "DynoPreset", "preset") if name.endswith(preset["filename"]))
    history = server.run(with_model(demo_prompt(1), node("DynoPreset", preset=name)))
    assert history["outputs"]["m0"]["dyno_status"] == ["Applied: baseline."]


MEMORY_MODES = [["--highvram"], ["--lowvram"], ["--novram"], ["--disable-dynamic-vram"]]


@pytest.mark.parametrize(
    "flags",
    [[], *(pytest.param(flags, marks=[pytest.mark.gpu, pytest.mark.group(flags[0])]) for flags in MEMORY_MODES)],
    ids=str,
)
def test_a_b_a_and_loras_in_every_memory_mode(request, tmp_path, flags):
    with Server(tmp_path / "base", *flags) if flags else nullcontext(request.getfixturevalue("server")) as server:
        install(server, "models/unet", "a.gguf")
        install(server, "models/unet", "b.safetensors", write(tmp_path, "svdquant")[0])
        shapes = {
            name: torch.ones(t.shape) / 16
            for name, t in DynoDemoModel.execute().result[0].model.diffusion_model.state_dict().items()
        }
        install(server, "models/loras", "l.safetensors", encoders.save(tmp_path / "l", lora(shapes, 0.1)))
        add = node("LoraLoaderModelOnly", lora_name="l.safetensors", strength_model=1.0)
        prompts = [loading("a.gguf"), loading("b.safetensors"), loading("a.gguf", add)]
        first = [server.pixels(server.run(prompt)) for prompt in prompts]
        server.get("/free", {"free_memory": True})
        assert [server.pixels(server.run(prompt)) for prompt in reversed(prompts)] == first[::-1]
        assert len(set(first)) == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    "compile", [node("TorchCompileModel", backend="inductor"), node("DynoCompile")], ids=["stock", "dyno"]
)
def test_compile_under_dynamic_vram_keeps_a_lora_on_either_side(server, tmp_path, compile):
    install(server, "models/unet", "tiny.gguf", write(tmp_path, "gguf")[0])
    install(server, "models/loras", "tiny.safetensors", encoders.save(tmp_path / "l", lora(weights_of("flux2"), 0.5)))
    add = node("LoraLoaderModelOnly", lora_name="tiny.safetensors", strength_model=1.0)
    histories = [server.run(loading("tiny.gguf", *chain)) for chain in ([], [add], [add, compile], [compile, add])]
    plain, patched, before, after = (torch.tensor(list(server.pixels(history))).float() for history in histories)
    assert torch.equal(before, after) and (before - patched).norm() < 0.1 * (plain - patched).norm()
    runs = [server.report(history)["runs"][0] for history in histories]
    compiled = "dynamic" if compile["class_type"] == "DynoCompile" else "resident"
    assert [run["settings"]["memory_mode"] for run in runs] == ["dynamic", "dynamic", compiled, compiled]
    assert not runs[2]["compile"]["graph_breaks"]
