"""Has the released code write tests/released/files. It shows how they were made; a failing test is no reason to run it.

git worktree add ../released e19bf4c
COMFYUI_DIR=.dev/ComfyUI .venv/bin/python tests/released/record.py ../released
"""

import importlib
import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT / "scripts"), str(CHECKOUT / "tests"), str(Path(__file__).parent.parent / "support")]
importlib.import_module("host").enter(["--cpu", "--use-pytorch-cross-attention"])

import folder_paths  # noqa: E402
import released  # noqa: E402
import safetensors.torch  # noqa: E402
import torch  # noqa: E402
from architectures import TINY  # noqa: E402
from comfy_extras.nodes_model_merging import ModelSave  # noqa: E402
from released import FILES, dyno, run, sample  # noqa: E402

from comfyui_dyno.nodes.levers import presets  # noqa: E402
from support.browser import Editor, chromium, example  # noqa: E402
from support.server import Server, node, with_model  # noqa: E402

# Gives every widget a value of its own, so that one which slips to its neighbour shows.
EVERY_NODE = """types => types.forEach((type, at) => {
  const node = LiteGraph.createNode(type);
  node.pos = [1800 + 750 * (at % 5), 950 * Math.floor(at / 5)];
  app.rootGraph.add(node);
  (node.widgets ?? []).forEach((widget, i) => {
    const { values, min, max } = widget.options;
    if (widget.type === "combo") widget.value = values[(i + 1) % values.length] ?? `${widget.name}.file`;
    if (widget.type === "toggle") widget.value = i % 2 === 0;
    if (widget.type === "text") widget.value = `${widget.name} é`;
    if (widget.type === "number") widget.value = max <= 1 ? (i + 1) / 20 : Math.ceil(min) + i + 1;
  });
})"""


def write(name, content):
    (FILES / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def pack(name, path):
    (FILES / f"{name}.xz").write_bytes(lzma.compress(path.read_bytes()))


def record_surface():
    nodes = {name: released.describe_node(node) for name, node in released.node_classes().items()}
    commands = {command: released.usage(command) for command in ("run", "compare", "demo")}
    library = released.parameters(released.library_profile())
    write("surface.json", {"nodes": nodes, "commands": commands, "profile": library})


def record_saved_models(scratch):
    network = TINY["flux2"].changed(((1, 128, 2, 2),), (1, 8, 256), depth=1, depth_single_blocks=1)
    # Rows repeat with a prime period, so that the file compresses and a row out of place still shows.
    weights = {name: w[torch.arange(len(w)) % 11] if w.ndim == 2 else w for name, w in network.weights()}
    latents = {}
    for format in released.SAVED_FORMATS:
        ModelSave().save(run("DynoQuantize", network.patcher(weights), format).result[0], format)
        (path,) = scratch.glob(f"{format}_*.safetensors")
        pack(f"saved-{format}.safetensors", path)
        (model,) = run("DynoLoadModel", path.name, "exact").result
        latents[format] = sample(model)
    (FILES / "saved-latents.safetensors").write_bytes(safetensors.torch.save(latents))
    return model


def record_capture_and_presets(scratch):
    model = run("DynoDemoModel").result[0]
    sample(run("DynoCapture", model, call=2).result[0], side=4, steps=3)
    pack("demo.call.safetensors", next(scratch.glob("dyno/*.call.safetensors")))
    # Dyno Tune's own writer. What the search itself would choose depends on the machine.
    presets.save(FILES / "cache.preset.json", presets.Levers(None, True, False, "forecast", 0.32), model)
    presets.save(FILES / "every-lever.preset.json", presets.Levers("fast", True, True, "first_block", 0.08), model)
    shutil.copy(FILES / "cache.preset.json", scratch / "dyno")
    cached, plain = (sample(each, 4, 8) for each in (run("DynoPreset", model, "cache.preset.json").result[0], model))
    assert (cached - plain).norm() > 0.01 * plain.norm(), "the cache must show in the latent"
    (FILES / "preset-latent.safetensors").write_bytes(safetensors.torch.save({"latent": cached}))


def record_workflows_and_reports(scratch):
    with Server(scratch / "server") as server, chromium() as browser, Editor(browser, server) as editor:
        editor.open(example("Demo"))
        editor.set("DynoDemoModel", prompt="sailboat")
        editor.set("KSampler", steps=4)
        (saved,) = (output["images"][0] for output in editor.run()["outputs"].values() if "images" in output)
        (FILES / "picture.png").write_bytes(server.view(saved))
        editor.js(EVERY_NODE, list(released.node_classes()))
        write("workflow.json", editor.js("async () => (await app.graphToPrompt()).workflow"))
        write("workflow-exported.json", editor.exported())

        slower = with_model(
            json.loads((CHECKOUT / "profiling/cli/demo_prompt.json").read_text()), node("SlowSteps", seconds=5)
        )
        slower["3"]["inputs"]["steps"] = 4
        (scratch / "slower.json").write_text(json.dumps(slower))
        for workflow, name, *flags in (
            (scratch / "slower.json", "report-slower.json"),
            (FILES / "picture.png", "report.json", "--kernels"),
        ):
            done = dyno("run", workflow, "--server", server.url, "--runs", 3, "--json", FILES / name, *flags)
            assert done.returncode == 0, done.stderr
    (FILES / "compared.txt").write_text(dyno("compare", FILES / "report.json", FILES / "report-slower.json").stdout)


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        folder_paths.set_output_directory(folder)
        record_surface()
        folder_paths.add_model_folder_path("diffusion_models", folder)
        saved_model = record_saved_models(Path(folder))
        record_capture_and_presets(Path(folder))
        for name, report in released.reports_of_nodes(saved_model).items():
            write(name, report)
        record_workflows_and_reports(Path(folder))
