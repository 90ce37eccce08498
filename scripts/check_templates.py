"""Holds the command's reading of editor workflows to the newest frontend's export, on ComfyUI's official templates.

    python scripts/check_templates.py [--exports FOLDER]

It starts a server and Chromium, and takes a few minutes. With --exports it keeps the frontend's answers,
and a second run takes seconds. It exits with 1 if a template is read otherwise than by the frontend,
unless the server would refuse the frontend's value."""

from __future__ import annotations

import argparse
import hashlib
import json
import re
import shutil
import sys
import tempfile
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import comfyui_workflow_templates_json
import host
from bootstrap import get_newest

host.import_pack()

from comfyui_dyno.command.local_server import LocalServer  # noqa: E402
from comfyui_dyno.workflows.editor_widgets import fits  # noqa: E402
from comfyui_dyno.workflows.errors import UserError  # noqa: E402
from comfyui_dyno.workflows.node_inputs import DYNAMIC_COMBO, declared_inputs  # noqa: E402
from comfyui_dyno.workflows.workflow import Workflow  # noqa: E402

TEMPLATES = Path(comfyui_workflow_templates_json.__file__).with_name("templates")
CHROMIUM_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # the page reaches its server alone
CHROMIUM_FLAGS += ["--disable-gpu", "--disable-software-rasterizer"]  # an emulated GPU is slower than none
_PAGE_LIFE = 60  # templates. The frontend slows down as they pile up
_UNREAD = re.compile(r"(SaveGLB|Preview3D)\.image|CustomCombo\.option\d+|ImageCompare\.compare_view")
_EXPORT = """async (text) => {
    app.canvas.pause_rendering = true;
    await app.loadGraphData(JSON.parse(text), true, false, "template", { deferWarnings: true, skipAssetScans: true });
    const random = Math.random;
    Math.random = () => 0;  // the first of each {a|b}
    return JSON.stringify(await app.graphToPrompt().finally(() => (Math.random = random)));
}"""


def to_prompt(workflow: dict[str, Any], node_types: dict[str, Any]) -> dict[str, Any]:
    return Workflow(workflow, node_types).graph.prompt


def export(page: Any, workflow: dict[str, Any]) -> dict[str, Any]:
    return json.loads(page.evaluate(_EXPORT, json.dumps(workflow)))["output"]


def what_runs(prompt: dict[str, Any], node_types: dict[str, Any]) -> Counter[str]:
    """Each node that leads to an output, by its type and its inputs.

    Not by its id, which the frontend changes where two subgraphs share one, nor by widgets that no node reads."""
    seen: Counter[str] = Counter()

    @cache
    def digest(node_id: str) -> str:
        kind, inputs = prompt[node_id]["class_type"], prompt[node_id]["inputs"]
        described = {
            name: [digest(value[0]), value[1]] if isinstance(value, list) else value
            for name, value in inputs.items()
            if not _UNREAD.fullmatch(f"{kind}.{name}")
        }
        text = json.dumps([kind, json.loads(json.dumps(described), parse_int=float)], sort_keys=True)
        seen[text] += 1
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    for node_id, node in prompt.items():
        if node_types[node["class_type"]].get("output_node"):
            digest(node_id)
    return seen


def _untag_curves(prompt: dict[str, Any]) -> None:
    """The frontend tags a curve unless a subgraph's node shows it. The server takes the tag off."""
    for inputs in (node["inputs"] for node in prompt.values()):
        inputs |= {name: v["__value__"] for name, v in inputs.items() if isinstance(v, dict) and "__type__" in v}


def _outcome(workflow: dict[str, Any], exported: dict[str, Any], node_types: dict[str, Any]) -> str:
    if any(node.get("class_type") not in node_types for node in exported.values()):
        return "needs a node that this ComfyUI lacks"
    values = [
        (node_id, input, node["inputs"][name])
        for node_id, node in exported.items()
        for name, input in declared_inputs(node_types[node["class_type"]], node["inputs"]).items()
        if not isinstance(node["inputs"].get(name, []), list)
    ]
    try:
        ours = to_prompt(workflow, node_types)
    except UserError:
        unfit = not all(fits(input, value) for _, input, value in values)
        return "refused, and the frontend's export has a value of the wrong type" if unfit else "refused"
    _untag_curves(ours)
    _untag_curves(exported)
    if what_runs(ours, node_types) == what_runs(exported, node_types):
        return "agrees"
    # Such a choice brings inputs of its own, and without them the frontend's links slip. Every other node must agree.
    for node_id, input, value in values:
        if input.kind == DYNAMIC_COMBO and value not in input.choices and node_id in ours:
            exported[node_id] = ours[node_id]
    mended = what_runs(ours, node_types) == what_runs(exported, node_types)
    return "differs only in a node with a choice that this ComfyUI lacks" if mended else "DIFFERS"


def _templates() -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(TEMPLATES.glob("*.json")):
        if isinstance(workflow := json.loads(path.read_bytes()), dict) and isinstance(workflow.get("nodes"), list):
            yield path.name, workflow


def _export_all(folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    missing = [(name, workflow) for name, workflow in _templates() if not (folder / name).exists()]
    if not missing:
        return
    with (
        tempfile.TemporaryDirectory() as base,
        LocalServer(Path(base), ["--cpu"], {"PYTHONPATH": str(get_newest())}, api_nodes=True) as server,
        sync_playwright() as playwright,
    ):
        (folder / "object_info").write_bytes(urllib.request.urlopen(f"{server.url}/object_info").read())
        urllib.request.urlopen(f"{server.url}/api/settings", b'{"Comfy.TutorialCompleted": true}')
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        for start in range(0, len(missing), _PAGE_LIFE):
            page = browser.new_page(viewport={"width": 400, "height": 300})
            page.set_default_timeout(120_000)
            page.goto(server.url)
            page.wait_for_function(
                "window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
            )
            for name, workflow in missing[start : start + _PAGE_LIFE]:
                (folder / name).write_text(json.dumps(export(page, workflow)))
            page.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().exports or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        _export_all(folder)
        node_types, outcomes = json.loads((folder / "object_info").read_bytes()), defaultdict(list)
        for name, workflow in _templates():
            outcomes[_outcome(workflow, json.loads((folder / name).read_bytes()), node_types)].append(name)
    for outcome, names in outcomes.items():
        print(f"{len(names):4} {outcome}", *(names if len(names) < 10 or outcome == "DIFFERS" else ()), sep="\n       ")
    return int("DIFFERS" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
