"""`dyno quantize`, against a real server."""

import json
import re
import shutil
import signal
from types import SimpleNamespace

import gguf
import pytest
from architectures import TINY

from comfyui_dyno.command import quantize
from comfyui_dyno.nodes.making import plan
from comfyui_dyno.workflows.errors import UserError
from comfyui_dyno.workflows.graph import Graph
from comfyui_dyno.workflows.trial import Trial
from support import encoders
from support.command import finish, in_process, saved, start
from support.server import demo_prompt, node, unsampled_prompt, with_model, with_more_samplers

pytestmark = pytest.mark.server

NETWORK = TINY["flux2"].changed(TINY["flux2"].latents, TINY["flux2"].context, depth=1, depth_single_blocks=1)
SIZE = 2.2 / 1024


@pytest.fixture(scope="module")
def source(server):
    (folder := server.base / "models" / "diffusion_models" / "mine").mkdir(parents=True, exist_ok=True)
    return encoders.save(folder / "fine tune.safetensors", dict(NETWORK.weights()))


@pytest.fixture
def workflow(tmp_path):
    loader = node("UNETLoader", unet_name="mine\\fine tune.safetensors", weight_dtype="default")
    prompt = demo_prompt(2) | {"2": loader, "in1": unsampled_prompt()["1"]}
    # It shows an input, saves in the middle, and ends in a service that fails the prompt if it is called.
    prompt["shown"] = node("PreviewImage", images=["in1", 0])
    prompt["paid"] = node("Fail", value=["5", 0], seconds=0, api_key="k")
    prompt["end"] = node("SaveImage", images=["paid", 0], filename_prefix="paid")
    return saved(tmp_path / "workflow.json", prompt)


def test_it_calibrates_quantises_to_a_size_and_gives_a_file_that_loads(server, source, workflow, tmp_path, capsys):
    before, out = set(server.base.rglob("*.png")), tmp_path / "small.gguf"
    options = "--server", server.url, "--size", SIZE, "--calibrate", workflow, "--out", out
    printed, _ = in_process(capsys, "quantize", source.name, *options)
    assert 0.97 * SIZE <= out.stat().st_size / 2**30 <= SIZE and f"({out.stat().st_size:,} bytes)" in printed
    assert re.search(r"single_blocks\.\*\.linear1 +\d\.\d\d +\d+\.\d% +Q\d_[K0]", printed)
    assert 20 < float(re.search(r"PSNR against the source is ([\d.]+) dB", printed)[1]) < 60
    assert set(server.base.rglob("*.png")) == before and not list(server.base.glob("temp/dyno-tuning-*"))
    shutil.copy(out, source.parent)
    server.run(with_model(demo_prompt(1), node("DynoLoadModel", model_name="mine/small.gguf")))


def test_without_a_workflow_it_says_that_it_is_uncalibrated(server, source, capsys):
    result, printed = in_process(capsys, "quantize", source, "--server", server.url, "--format", "nvfp4", "--json", "-")
    assert (result := json.loads(result))["calibrated"] is False and f"{result['file']['bytes']:,} bytes" in printed
    assert (
        "Uncalibrated" in printed and (server.base / "output" / re.search(r"Saved (.+) in the", printed)[1]).is_file()
    )


def test_bad_jobs_are_refused_before_any_work(server, source, workflow, tmp_path, capsys, monkeypatch):
    def refusal(*arguments):
        _, said = in_process(capsys, "quantize", *arguments, "--server", server.url, "--calibrate", workflow, code=2)
        assert "Calibrating" not in said
        return said

    (tmp_path / "mine").mkdir()
    (namesake := tmp_path / "mine" / source.name).write_bytes(b"another")
    assert "cannot be reached" in refusal(source.name, "--size", "0.0001")
    assert "would replace the model" in refusal(source, "--format", "fp8", "--out", source)
    assert "would replace the model" in refusal(source.name, "--format", "fp8", "--out", source)
    assert "does not end in .gguf" in refusal(source.name, "--out", tmp_path / "a.safetensors")
    assert "has no model nothing.gguf" in refusal("nothing.gguf")
    assert "another file than" in refusal(namesake)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "Make room" in refusal(source.name, "--out", tmp_path / "a.gguf")


def test_a_namesake_of_the_same_size_is_not_taken_for_the_model_and_a_copy_is(server, source, tmp_path, capsys):
    (folder := tmp_path / "v2" / "mine").mkdir(parents=True)
    weights = dict(NETWORK.weights())
    weights["final_layer.linear.weight"][3, 5] += 1
    other = encoders.save(folder / source.name, weights)
    assert other.stat().st_size == source.stat().st_size
    for name in (other, f"v2/mine/{source.name}"):  # the second is no file here
        assert "another file than" in in_process(capsys, "quantize", name, "--server", server.url, code=2)[1]
    options = "--server", server.url, "--format", "Q4_K_M", "--out", tmp_path / "a.gguf"
    in_process(capsys, "quantize", shutil.copy(source, folder), *options)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert [types[f"double_blocks.0.img_attn.{layer}.weight"] for layer in ("qkv", "proj")] == ["Q5_K", "Q4_K"]


def test_save_model_writes_again_only_when_its_file_has_gone(server):
    prompt = {"1": demo_prompt()["1"], "2": node("DynoSaveModel", model=["1", 0], filename_prefix="again/")}

    def files():
        server.run(prompt)
        return list((server.base / "output" / "again").iterdir())

    for _ in range(2):
        (path,) = files()
        assert files() == [path] and path.name == "Dyno_00001_.gguf"
        path.unlink()


def test_ctrl_c_cancels_the_servers_work(server, source, tmp_path):
    prompt = demo_prompt(10000)
    prompt["3"]["inputs"]["model"] = prompt.pop("2")["inputs"]["model"]
    process = start(
        "quantize", source.name, "--server", server.url, "--calibrate", saved(tmp_path / "long.json", prompt)
    )
    server.until(lambda: "DynoCalibrate" in str(server.get("/queue")["queue_running"]))
    process.send_signal(signal.SIGINT)
    assert "Cancelled" in finish(process, 2)
    server.until(lambda: not server.get("/queue")["queue_running"], seconds=30)


def test_the_commands_formats_are_the_nodes():
    assert set(quantize.FORMATS) == {*plan.FORMATS, *plan.GGUF_TYPES}


def test_of_two_experts_the_named_one_is_taken(server):
    prompt = with_more_samplers(demo_prompt(), 1)
    for name, sampler in (("high", "3"), ("low", "s0"), ("unused", None)):
        prompt[name] = node("UNETLoader", unet_name=f"wan/{name}.safetensors")
        prompt.get(sampler, node("None"))["inputs"]["model"] = [name, 0]
    trial = Trial(Graph(prompt, server.get("/object_info")))
    assert quantize._loader_in(trial, "low.safetensors") == ["low", 0]
    with pytest.raises(UserError, match="3 model loaders"):
        quantize._loader_in(trial, "unused.safetensors")
