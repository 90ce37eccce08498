"""Imports run one way, as docs/architecture.md draws them. The source is read, not run, so lazy imports count too."""

import ast
import importlib.util

import host
import pytest

from support.released import stored

PACK = "comfyui_dyno"
# Each part may import those before it.
FOLDERS = ("host", "kernels", "formats", "blocks", "engine", "loading", "making", "levers", "measuring", "demo")
ORDER = ["profiling", *(f"nodes.{folder}" for folder in FOLDERS), "nodes.extension"]
RELEASED = {node["module"] for node in stored("surface.json")["nodes"].values()}
HOST = {path.stem for path in host.comfyui_dir().iterdir() if path.suffix == ".py" or any(path.rglob("*.py"))}
HOST |= {"comfy_aimdo", "comfy_kitchen"}


@pytest.fixture(scope="module")
def sources():
    files = [host.ROOT / "__init__.py", *host.ROOT.glob("nodes/**/*.py"), *host.ROOT.glob("profiling/**/*.py")]
    return {path.relative_to(host.ROOT).as_posix(): path.read_text(encoding="utf-8") for path in files}


def module_of(file):
    return f"{PACK}/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def imports(file, source):
    """Absolute names. `from a import b` gives `a.b`, since b may be a module."""
    package = f"{PACK}/{file}".rpartition("/")[0].replace("/", ".")
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                origin = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{origin}.{alias.name}" for alias in names)
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(name)), *_],
            ):
                yield importlib.util.resolve_name(name, package)


def only_reexports(source):
    def passes_on(statement):
        match statement:
            case ast.ImportFrom() | ast.Expr(ast.Constant()) | ast.Assign([ast.Name("__all__")]):
                return True
        return False

    return all(map(passes_on, ast.parse(source).body))


def rank(name):
    return next((i for i, part in enumerate(ORDER) if within(name, f"{PACK}.{part}")), None)


def faults(sources):
    aliases = {
        module_of(file) for file, text in sources.items() if module_of(file) in RELEASED and only_reexports(text)
    }
    for file, source in sources.items():
        module = module_of(file)
        # The pack's entry point comes last, and `nodes` itself runs before any of its folders.
        own = {PACK: len(ORDER), f"{PACK}.nodes": -1}.get(module, rank(module))
        if own is None:
            yield f"{file} has no place in the order"
            continue
        for name in imports(file, source):
            if within(name, "unittest"):
                yield f"{file} imports a test tool: {name}"
            elif any(within(name, alias) for alias in aliases):
                yield f"{file} imports through a module that only re-exports: {name}"
            elif within(name, PACK) and module not in aliases and (rank(name) is None or rank(name) > own):
                yield f"{file} imports against the order: {name}"
            elif within(module, f"{PACK}.profiling") and name.partition(".")[0] in HOST:
                yield f"{file} imports ComfyUI: {name}"


def test_imports_run_one_way(sources):
    assert {rank(module_of(file)) for file in sources} >= set(range(len(ORDER)))
    assert list(faults(sources)) == []


@pytest.mark.parametrize(
    ("file", "source", "fault"),
    [
        ("nodes/kernels/new.py", "from ..engine.layer import Layer", "against the order"),
        ("nodes/kernels/new.py", "def late():\n    from .. import engine", "against the order"),
        ("nodes/levers/cache/__init__.py", "from ...measuring import x", "against the order"),
        ("nodes/host/new.py", "import comfyui_dyno.nodes.demo", "against the order"),
        ("nodes/host/new.py", "importlib.import_module('..levers', __package__)", "against the order"),
        ("nodes/demo/new.py", "from ..extension import NODES", "against the order"),
        ("nodes/__init__.py", "from . import host", "against the order"),
        ("nodes/loading/new.py", "from ..making.nodes import DynoQuantize", "against the order"),  # never released
        ("nodes/loading/nodes.py", "from ..making.nodes import DynoQuantize\nX = 1", "against the order"),
        ("nodes/demo/new.py", "from ..levers.nodes import DynoCache", "only re-exports"),
        ("nodes/demo/new.py", "from ..levers import nodes", "only re-exports"),
        ("nodes/host/new.py", "from unittest.mock import patch", "a test tool"),
        ("profiling/new.py", "from unittest import mock", "a test tool"),
        ("nodes/helpers.py", "", "no place"),
        ("profiling/new.py", "from ..nodes.host import journal", "against the order"),
        ("profiling/cli/new.py", "import comfy.model_management", "imports ComfyUI"),
        ("profiling/new.py", "import nodes", "imports ComfyUI"),
        ("profiling/new.py", "from folder_paths import models_dir", "imports ComfyUI"),
    ],
)
def test_a_planted_import_is_found(file, source, fault):
    (found,) = faults({"nodes/levers/nodes.py": "from .cache.node import DynoCache", file: source})
    assert found.startswith(file) and fault in found
