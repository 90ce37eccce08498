"""Every `dyno` command that a page shows, as it is written, with small files of those names. docs/deployment.md has a
test of its own."""

import re
import shutil

import pytest
from architectures import TINY

from comfyui_dyno.command.main import main
from support import encoders
from support.command import in_process, saved
from support.manual import PAGES, commands
from support.server import demo_prompt, node

pytestmark = pytest.mark.server

SHOWN = [words[1:] for page in PAGES if page != "docs/deployment.md" for words in commands(page) if words[0] == "dyno"]
NETWORK = TINY["flux2"].changed(TINY["flux2"].latents, TINY["flux2"].context, depth=1, depth_single_blocks=1)


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("manual"), server.base / "models" / "diffusion_models"
    models.mkdir(parents=True, exist_ok=True)
    encoders.save(models / "my-merge.safetensors", dict(NETWORK.weights()))
    prompt = demo_prompt(1) | {"2": node("UNETLoader", unet_name="my-merge.safetensors", weight_dtype="default")}
    prompt["e"] = node("EmptyLatentImage", width=64, height=64, batch_size=1)
    prompt["small"] = node(
        "LatentUpscale", samples=["e", 0], upscale_method="area", width=64, height=64, crop="disabled"
    )
    prompt["3"]["inputs"]["latent_image"] = ["small", 0]
    for name in ("workflow", "text", "edit"):
        saved(folder / f"{name}.json", prompt)
    (folder / "picture.png").write_bytes(server.view(server.run(prompt)["outputs"]["5"]["images"][0]))
    assert (
        main(
            [
                "run",
                str(folder / "text.json"),
                "--server",
                server.url,
                "--runs",
                "3",
                "--json",
                str(folder / "old.json"),
            ]
        )
        == 0
    )
    shutil.copy(folder / "old.json", folder / "new.json")
    return folder


@pytest.mark.parametrize("words", SHOWN, ids=lambda words: "-".join(words[:2]))
def test_a_command_of_the_manual_runs_and_writes_what_it_names(server, folder, capsys, monkeypatch, words):
    monkeypatch.chdir(folder)
    if words == ["--version"]:
        with pytest.raises(SystemExit, match="0"):
            main(words)
    elif words[0] == "compare":  # so few runs of a tiny model may be too noisy for its gate
        assert main(words) in (0, 3) and "identical" in capsys.readouterr().out
    else:
        where = [] if "--server" in words else ["--server", server.url]
        in_process(capsys, *(word.replace("http://127.0.0.1:8188", server.url) for word in words), *where)
        assert all(
            (folder / name).stat().st_size for name in re.findall(r"--(?:out|json|html|csv) (\S+)", " ".join(words))
        )
