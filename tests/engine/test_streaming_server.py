"""Streaming under the real pager, in servers with default flags. One reserves the whole card, so nothing fits."""

import pytest
import torch

from support import encoders
from support.models import FORMATS, lora, weights_of, write
from support.profiles import findings
from support.server import Server, demo_prompt, node, with_model

pytestmark = pytest.mark.gpu

LORA = node("LoraLoaderModelOnly", lora_name="l.safetensors", strength_model=1.0)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    base, files = tmp_path_factory.mktemp("cards"), {}
    for folder in ("unet", "loras"):
        (base / "models" / folder).mkdir(parents=True)
    with torch.inference_mode():
        files = {format: write(base / "models" / "unet", format)[0].name for format in FORMATS}
        files["dense"] = encoders.save(base / "models" / "unet" / "dense.safetensors", weights_of("flux2")).name
        encoders.save(base / "models" / "loras" / "l.safetensors", lora(weights_of("flux2"), 0.5))
    for name in ("whole", "small"):
        (base / name).mkdir()
        (base / name / "models").symlink_to(base / "models")
    whole, small = Server(base / "whole"), Server(base / "small", "--reserve-vram", "10000")
    with whole, small:
        yield whole, small, files


def prompt(file, *chain, steps=3):
    return with_model(demo_prompt(steps), node("DynoLoadModel", model_name=file, compute="fast"), *chain)


@pytest.mark.parametrize("format", [*FORMATS, "dense"])
def test_a_streamed_model_gives_the_resident_picture(servers, format):
    whole, small, files = servers
    pictures = []
    for chain in ([], [LORA], []):
        history = small.run(prompt(files[format], *chain))
        run = small.report(history)["runs"][0]
        assert run["memory"]["streaming"]["streamed_blocks"] == 4 and run["memory"]["streaming"]["pinned"]
        pictures.append(small.pixels(history))
        assert pictures[-1] == whole.pixels(whole.run(prompt(files[format], *chain)))
    assert pictures[0] == pictures[2] != pictures[1]


def test_compile_keeps_dynamic_vram_and_its_graphs_through_an_offload(servers):
    whole, small, files = servers
    compiled, pictures = prompt(files["gguf"], LORA, node("DynoCompile")), []
    for server in (whole, small):
        first = server.run(compiled)
        server.get("/free", {"unload_models": True})
        again = server.run(compiled)
        run = server.report(again)["runs"][0]
        assert run["settings"]["memory_mode"] == "dynamic" and run["compile"]["graphs"] == 0
        assert not run["compile"]["graph_breaks"] and not run["compile"]["fallbacks"]
        assert bool(run["compile"]["replayed_blocks"]) == (server is whole), run["findings"]
        assert ("cuda_graphs_no_room" in findings(run)) == (server is small)
        pictures += [server.pixels(first), server.pixels(again)]
    assert pictures[0] == pictures[1] and pictures[2] == pictures[3]
    resident, streamed = (torch.tensor(list(pixels)).float() for pixels in pictures[1:3])
    assert (resident - streamed).abs().mean() < 1  # each server races its own kernels


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_compile_on_a_stock_model_with_a_lora(servers, scope):
    whole, _, files = servers

    def picture(*chain):
        stock = with_model(demo_prompt(2), *chain) if chain else demo_prompt(2)
        stock["stock"] = node("UNETLoader", unet_name=files["dense"], weight_dtype="default")
        stock["m0" if chain else "2"]["inputs"]["model"] = ["stock", 0]
        history = whole.run(stock)
        return torch.tensor(list(whole.pixels(history))).float(), whole.report(history)["runs"][0]

    (plain, _), (patched, _), (compiled, run) = (
        picture(),
        picture(LORA),
        picture(LORA, node("DynoCompile", scope=scope)),
    )
    assert (compiled - patched).norm() < 0.1 * (plain - patched).norm() and torch.equal(picture(LORA)[0], patched)
    assert not run["compile"]["graph_breaks"] and run["settings"]["compile"]["scope"] == scope


def test_a_cancel_while_blocks_are_on_their_way(servers):
    _, small, files = servers
    expected = small.pixels(small.run(prompt(files["gguf"])))
    long = small.queue(prompt(files["gguf"], steps=5000))
    small.until(lambda: b"/5000" in small.log.read_bytes() and b" 0/5000" not in small.log.read_bytes()[-80:])
    small.get("/interrupt", {})
    assert small.history(long)["status"]["status_str"] == "error"
    assert small.pixels(small.run(prompt(files["gguf"]))) == expected
