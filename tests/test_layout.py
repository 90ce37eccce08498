"""Imports run one way, and others' private names lie in one place, as docs/architecture.md has it.

The source is read, not run, so lazy imports count too."""

import ast
import importlib.util
import re

import host
import pytest
import torch

PACK = "comfyui_dyno"
# Each part may import those before it.
FOLDERS = ("host", "kernels", "formats", "blocks", "engine", "loading", "making", "levers", "measuring", "demo")
HEADLESS = ("profiling", "workflows", "tuning", "command")
ORDER = [*HEADLESS, *(f"nodes.{folder}" for folder in FOLDERS), "nodes.extension"]
HOST = {path.stem for path in host.comfyui_dir().iterdir() if path.suffix == ".py" or any(path.rglob("*.py"))}
HOST |= {"comfy_aimdo", "comfy_kitchen"}


@pytest.fixture(scope="module")
def sources():
    files = [
        host.ROOT / "__init__.py",
        *(path for name in (*HEADLESS, "nodes") for path in (host.ROOT / name).rglob("*.py")),
    ]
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


def rank(name):
    return next((i for i, part in enumerate(ORDER) if within(name, f"{PACK}.{part}")), None)


def faults(sources):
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
            elif within(name, f"{PACK}.command") and file.startswith("nodes/"):
                yield f"{file} imports the command: {name}"
            elif within(name, PACK) and (rank(name) is None or rank(name) > own):
                yield f"{file} imports against the order: {name}"
            elif file.startswith(HEADLESS) and name.partition(".")[0] in HOST:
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
        ("workflows/new.py", "from ..tuning import levers", "against the order"),
        ("tuning/new.py", "from ..command.client import Client", "against the order"),
        ("nodes/host/new.py", "from ...command import text", "imports the command"),
        ("nodes/host/new.py", "from unittest.mock import patch", "a test tool"),
        ("profiling/new.py", "from unittest import mock", "a test tool"),
        ("nodes/helpers.py", "", "no place"),
        ("profiling/new.py", "from ..nodes.host import journal", "against the order"),
        ("command/new.py", "import comfy.model_management", "imports ComfyUI"),
        ("profiling/new.py", "import nodes", "imports ComfyUI"),
        ("profiling/new.py", "from folder_paths import models_dir", "imports ComfyUI"),
    ],
)
def test_a_planted_import_is_found(file, source, fault):
    (found,) = faults({file: source})
    assert found.startswith(file) and fault in found


# A named tuple's, and parts of the names in files.
NOT_PRIVATE = {"_replace", "_fields", "_asdict", "_meta", "_bytes", "_quantization_metadata"}


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.AnnAssign(ast.Name(name)):
                yield name
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if not hasattr(torch.nn.Module, name):
                yield name


def private_names(source, ours):
    """As an attribute, a method that is overridden, an import, or text."""
    tree = ast.parse(source)
    pieces = {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.FunctionDef(name) | ast.alias(name) | ast.ImportFrom(str(name)):
                names = name.split(".")
            case ast.Constant(str(name)) if id(node) not in pieces and not name.startswith("_dyno"):
                names = [name]
            case _:
                continue
        yield from (name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in ours)


def test_private_names_lie_in_one_place(sources):
    outside = {file: source for file, source in sources.items() if not file.startswith("nodes/host/")}
    ours = NOT_PRIVATE.union(*map(defined_names, outside.values()))
    found = {file: set(private_names(source, ours)) for file, source in outside.items()}
    assert found.pop("profiling/private_names.py") >= {"_orig_mod", "_int_mm"}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "module._parameters",
        "import torch._inductor",
        "from torch.utils._pytree import x",
        "vars(m)['_v']",
        "def _apply(): 0",
    ],
)
def test_a_planted_private_name_is_found(source):
    assert len(list(private_names(source, set(defined_names(source))))) == 1
