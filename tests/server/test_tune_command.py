"""`dyno tune` and its wiring, against a real server."""

import asyncio
import json
import math
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import tune_templates
from check_templates import to_prompt
from PIL import Image

from comfyui_dyno.command.client import Client, new_session
from comfyui_dyno.tuning.levers import LEVERS
from comfyui_dyno.tuning.limits import Limits
from comfyui_dyno.tuning.setting import ORIGINAL
from comfyui_dyno.tuning.tuner import Tuner
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.workflow import Workflow
from support.command import finish, in_process, saved, start
from support.proxy import Proxy
from support.server import demo_prompt, node, unsampled_prompt, with_more_samplers

pytestmark = pytest.mark.server

ONLY_STEPS = ("--without", "attention,compile,vae,cache,products")


@pytest.fixture(scope="module")
def known(server):
    paid = {"input": {"required": {"image": ["IMAGE"]}}, "output": ["IMAGE"], "api_node": True}
    return server.get("/object_info") | {"Paid": paid}


def files_of(server):
    return {path for name in ("output", "temp") for path in (server.base / name).rglob("*") if path.is_file()}


def test_it_is_stopped_resumes_on_two_servers_and_writes_a_workflow_as_good_as_it_says(server, tmp_path, capsys):
    workflow = demo_prompt(3)
    workflow["3"]["inputs"]["denoise"] = 0.05  # every seed is then well clear of the floor, so few are needed
    workflow["3"]["_meta"] = {"title": "Échantillon 采样"}
    path, before, history = saved(tmp_path / "<img src=x> é.json", workflow), files_of(server), server.get("/history")
    progress, arguments = tmp_path / f"{path.stem}.tuned.progress", ("tune", path, "--min-psnr", 1, *ONLY_STEPS)

    process = start(*arguments, "--server", server.url)
    server.until(lambda: progress.exists() and len(json.loads(progress.read_bytes())["runs"]) >= 2)
    process.send_signal(signal.SIGINT)
    assert finish(process, 2).startswith("Cancelled")

    with Proxy(server) as second:
        url = f"http://me:hunter2@{second.address}"
        out, errors = in_process(capsys, *arguments, "--server", server.url, "--server", url)
    assert "Resuming with" in errors and "Best: 1 step." in out and not progress.exists()
    assert any(request[:2] == ("POST", "/prompt") for request in second.seen)
    assert files_of(server) == before and len(server.get("/history")) <= len(history) + 1  # the one that was stopped

    tuned, page = (
        json.loads((tmp_path / f"{path.stem}.tuned.json").read_bytes()),
        (tmp_path / f"{path.stem}.tuned.html").read_text("utf-8"),
    )
    assert tuned == workflow | {"3": workflow["3"] | {"inputs": workflow["3"]["inputs"] | {"steps": 1}}}
    assert "<img src=x>" not in page and "hunter2" not in page + out + errors
    found = json.loads(re.search(r'id="report">(.*?)</script>', page)[1])
    (row,) = (row for row in found["rows"] if row["winner"])

    def psnr(seed):
        pictures = []
        for prompt in (workflow, tuned):
            prompt["3"]["inputs"]["seed"] = seed
            pictures.append(np.frombuffer(server.pixels(server.run(prompt)), np.uint8).astype(float))
        return 10 * math.log10(255**2 / np.mean((pictures[0] - pictures[1]) ** 2))

    assert row["psnr"] <= psnr(1) + 1e-3 < row["psnr"] + 10  # the worst of its seeds, of which this is one
    assert len(found["outputs"]) == 1 and found["outputs"][0]["original"] != found["outputs"][0]["tuned"]


def picture_to_picture(server, name):
    """Its one run takes a tenth of a second."""
    Image.new("RGB", (32, 32), "red").save(server.base / "input" / name)
    prompt = demo_prompt(4) | {
        "l": node("LoadImage", image=name),
        "e": node("VAEEncode", pixels=["l", 0], vae=["1", 4]),
    }
    prompt["3"]["inputs"] |= {"latent_image": ["e", 0], "denoise": 0.05}
    return prompt


def test_a_script_can_tell_the_three_ends_apart_and_no_file_of_the_users_is_lost(server, tmp_path, capsys):
    path = saved(tmp_path / "b.progress", picture_to_picture(server, "ends.png"))
    given = path.read_bytes()

    def tune(*options, code=0):
        arguments = "tune", path, "--out", tmp_path / "b.json", "--server", server.url, "--json", "-"
        return json.loads(in_process(capsys, *arguments, *options, code=code)[0])

    found = tune("--budget", 0.01, code=3)
    assert (found["status"], found["prompts"]) == ("unfinished", 1) and found["useful_budget_s"] > 1
    assert torch.cuda.is_available() or any("compile: that needs an NVIDIA" in line for line in found["left_out"])
    assert tune("--min-psnr", 200, *ONLY_STEPS)["status"] == "nothing_helps" and not (tmp_path / "b.json").exists()
    assert path.read_bytes() == given and {file.name for file in tmp_path.iterdir()} == {"b.progress", "b.html"}


def test_the_stamp_follows_each_file_that_a_prompt_names(server):
    prompt = picture_to_picture(server, "stamp.png") | {"t": node("CLIPTextEncode", text="a (embedding:mine:1.2)")}
    prompt |= {"u": node("UNETLoader", unet_name="stamp.bin"), "p": node("Wait", rows={"lora": "sub/stamp.bin"})}
    prompt |= {"own": node("Wait", path=str(server.base / "far.mp4")), "stock": node("LoadImage", image=__file__)}
    names = (
        "input/stamp.png",
        "elsewhere/stamp.bin",
        "models/loras/sub/stamp.bin",
        "models/embeddings/mine.pt",
        "far.mp4",
    )
    paths, stamps = [server.base / name for name in names], []
    for content in (b"one", b"other"):
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            stamps.append(server.get("/dyno/tuning/files", {"prompt": prompt})["stamp"])
    del prompt["stock"]
    assert len(set(stamps)) == 10 and server.get("/dyno/tuning/files", {"prompt": prompt})["stamp"] == stamps[-1]
    for path in paths:
        path.unlink()


def test_the_editor_tunes_a_replaced_node_and_forgets_its_runs_when_a_picture_changes(server):
    prompt = picture_to_picture(server, "editor.png")
    prompt["c"] = node("RenamedWait", seconds=0, value=["1", 1])
    prompt["3"]["inputs"]["positive"] = ["c", 0]

    def labels_of_a_tuning(is_enough, **limits):
        route = "/dyno/tuning/" + server.get("/dyno/tuning", {"workflow": prompt, "limits": limits})["id"]
        server.until(lambda: (now := server.get(route))["state"] != "running" or is_enough(now))
        end = server.get(f"{route}/cancel", {})
        assert end["state"] != "failed", end
        return [row["label"] for row in end.get("outcome", {}).get("rows", ())]

    labels_of_a_tuning(lambda now: len(now["rows"]) > 1)
    assert len(labels_of_a_tuning(lambda _: False, budget_s=0.01)) > 1  # there is time for no new run
    Image.new("RGB", (32, 32), "blue").save(server.base / "input" / "editor.png")
    assert labels_of_a_tuning(lambda _: False, budget_s=0.01) == ["original"]


def test_bad_input_is_refused_before_anything_runs(server, tmp_path, capsys):
    history, path = server.get("/history"), saved(tmp_path / "a.json", unsampled_prompt())
    with Proxy(server) as proxy:
        assert (
            f"{path}: The workflow has no sampler" in in_process(capsys, "tune", path, "--server", proxy.url, code=2)[1]
        )
    assert "would overwrite the workflow" in in_process(capsys, "tune", path, "--out", path, code=2)[1]
    assert server.get("/history") == history and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("more", [{"path": "/tmp/x"}, {"limits": {"server": 1}}, {"limits": {"min_psnr": "high"}}])
def test_the_route_takes_a_workflow_and_limits_only(server, more):
    with pytest.raises(AssertionError, match="nothing but|The limits are|The lowest PSNR must"):
        server.get("/dyno/tuning", {"workflow": demo_prompt()} | more)


def tuner_of(saved, known):
    return Tuner(Workflow(saved, known), Limits())


def tuned_with(tuner, *choices):
    return to_prompt(tuner.workflow.written(tuner.offers.edits(ORIGINAL.plus(*choices))), tuner.workflow.node_types)


def trial_of(prompt, known, seed=0):
    return tuner_of(prompt, known).trial.prompt(seed=seed)


@pytest.mark.parametrize("costly", [node("Paid", image=["4", 0]), node("ImageInvert", image=["4", 0], api_key="k-123")])
def test_a_paid_node_is_never_run(known, costly):
    after = with_more_samplers(demo_prompt(), 1) | {"p": costly, "5": node("SaveImage", images=["p", 0])}
    trial = trial_of(after, known)
    assert trial.keys() == {"1", "3", "s0", "4", "dyno_trial"}  # nor the Profiler, which would write a report
    assert trial["dyno_trial"]["inputs"]["outputs.output0"] == ["4", 0]

    between = after | {"e": node("VAEEncode", pixels=["p", 0], vae=["1", 4]), "5": node("SaveLatent", samples=["t", 0])}
    between["t"] = node("KSampler", **after["3"]["inputs"] | {"latent_image": ["e", 0]})
    with pytest.raises(UserError, match=r"would run node p \(\w+\) again and again") as refusal:
        trial_of(between, known)
    assert "k-123" not in str(refusal.value)


def test_a_saving_node_in_the_middle_saves_nothing_and_only_samplers_get_new_seeds(known):
    prompt = demo_prompt() | {"6": node("ImageInvert", image=["5", 0]), "7": node("PreviewImage", images=["6", 0])}
    prompt["1"]["inputs"]["seed"] = 7
    trial = trial_of(prompt, known, seed=2)
    assert "5" not in trial and trial["6"]["inputs"]["image"] == ["4", 0]
    assert (trial["1"]["inputs"]["seed"], trial["3"]["inputs"]["seed"]) == (7, 3)


@pytest.mark.parametrize("steps", [20, 20.0, "20"])
def test_fewer_steps_are_offered_however_the_number_is_written(known, steps):
    ladders = tuner_of(demo_prompt(steps), known).menu().ladders
    assert [choice.label for choice in ladders[-1]] == ["17 steps", "14 steps", "11 steps", "8 steps"]


def test_two_experts_hand_over_at_the_same_share_of_fewer_steps(known):
    workflow = tune_templates.read("video_wan2_2_14B_t2v")
    prompt = to_prompt(workflow, known)
    tuner = tuner_of(workflow, known)
    tuned = tuned_with(tuner, next(ladder[-1] for ladder in tuner.menu().ladders if ladder[0].lever == "steps"))
    changes = [
        (value, tuned[i]["inputs"][name])
        for i, old in prompt.items()
        for name, value in old["inputs"].items()
        if value != tuned[i]["inputs"][name]
    ]
    assert sorted(changes) == [(10, 4), (20, 8)]


def test_every_lever_is_offered_and_written_into_an_editors_workflow(known):
    workflow = tune_templates.read("flux_schnell_full_text_to_image")
    loader = next(each for each in workflow["nodes"] if each["type"] == "UNETLoader")
    loader |= {"type": "DynoLoadModel", "widgets_values": ["flux.gguf"]}  # saved before it had its other inputs
    tuner = tuner_of(workflow, known)
    tops = {ladder[-1].label: ladder[-1] for ladder in tuner.menu().ladders}
    assert {choice.lever for choice in tops.values()} == set(LEVERS) and "8-bit attention" in tops
    tuned = tuned_with(tuner, tops["sparse attention 0.2"], tops["first_block 0.32"], tops["int8 products"])
    chain = [next(each for each in tuned.values() if each["class_type"] == "KSampler")["inputs"]]
    while "model" in chain[-1]:
        chain.append(tuned[chain[-1]["model"][0]]["inputs"])
    _, cache, attention, loaded = chain
    assert (cache["method"], cache["threshold"]) == ("first_block", 0.32)
    assert (attention["backend"], attention["max_error"]) == ("sparse", 0.2)
    assert (loaded["model_name"], loaded["compute"], loaded["product"]) == ("flux.gguf", "fast", "int8")


def test_one_of_two_experts_gets_a_setting_of_its_own(known):
    tuner = tuner_of(tune_templates.read("video_wan2_2_14B_t2v"), known)
    menu = tuner.menu()
    forecasts = next(ladder for ladder in menu.ladders if ladder[0].need == "forecast")
    tuned = tuned_with(tuner, *menu.speed_ups[0].choices, forecasts[0], replace(forecasts[-1], model=menu.models[1]))
    speed_ups = [tuned[tuned[sampler]["inputs"]["model"][0]]["inputs"] for sampler in menu.models]
    assert [tuned[inputs["model"][0]]["inputs"]["threshold"] for inputs in speed_ups] == [0.005, 0.32]


def test_a_subgraph_that_is_used_twice_is_wired_once(known):
    workflow = tune_templates.read("image_z_image_turbo")
    (subgraph,) = workflow["definitions"]["subgraphs"]
    use = next(each for each in workflow["nodes"] if each["type"] == subgraph["id"])
    workflow["nodes"].append(use | {"id": 9000})
    wired = tune_templates.wired(workflow, known)
    assert len(wired["definitions"]["subgraphs"][0]["nodes"]) == len(subgraph["nodes"]) + 1
    assert [each["class_type"] for each in to_prompt(wired, known).values()].count("DynoSpeedUp") == 2
    swapped = {each["id"] for each in workflow["nodes"] if each["type"] == "SaveImage"}
    assert [n for n in wired["nodes"] if n["type"] != "DynoSaveImage"] == [
        n for n in workflow["nodes"] if n["id"] not in swapped
    ]


def test_official_templates_are_wired_and_tuned_on_tiny_networks(server, known):
    """Two experts behind switches, and sound. scripts/tune_templates.py does all of them."""

    async def check():
        async with new_session() as session:
            client = Client(server.url, session)
            names = ("video_wan2_2_14B_t2v", "audio_stable_audio_example")
            return [await tune_templates.verdict(client, name, [], known) for name in names]

    server.get("/stand_ins", True)
    try:
        with ThreadPoolExecutor() as thread:  # Playwright may be running a loop in this one
            verdicts = thread.submit(asyncio.run, check()).result()
    finally:
        server.get("/stand_ins", False)
        server.get("/free", {"free_memory": True})  # the cache holds stand-ins' values under real nodes' names
    assert [stage for stage, _ in verdicts] == [tune_templates.PASSED] * 2, verdicts
