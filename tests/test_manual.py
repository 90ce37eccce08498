"""What the pages name exists. tests/server runs their `dyno` commands."""

import os
import re
from importlib.resources import files

import host
import pytest

from comfyui_dyno.nodes.host import remedies
from support.manual import PAGES


def anchors(text):
    titles = re.findall(r"^#+ (.+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_script_of_a_page_exists(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = os.path.normpath((host.ROOT / page).parent / target) if target else host.ROOT / page
        with open(path, "rb") as linked:
            assert not anchor or anchor in anchors(linked.read().decode()), (target, anchor)
    assert [
        name
        for name in re.findall(r"\b(?:scripts|benchmarks|tests)/[\w/]+\.py", PAGES[page])
        if not (host.ROOT / name).exists()
    ] == []


def test_a_script_knows_the_flags_and_parts_that_the_pages_give_it():
    """Most need a GPU or many minutes, so they are read and not run."""
    lines = [
        line.split() for text in PAGES.values() for line in re.findall(r"python (?:scripts|benchmarks)/[^`#\n]+", text)
    ]
    assert len(lines) > 5
    for _, script, *words in lines:
        source = (host.ROOT / script).read_text(encoding="utf-8")
        named = [word for before, word in zip(["", *words], words, strict=False) if word.startswith("--") or not before]
        assert [word for word in named if f'"{word}"' not in source and word != "--help"] == [], script


def test_the_readmes_triton_is_the_one_that_the_doctor_names_for_those_torches():
    (triton,), torches = (
        re.findall(r"triton-windows==([\d.]+)\.\*", text := PAGES["README.md"]),
        re.search(r"for torch ([\d.]+) and ([\d.]+)\.", text).groups(),
    )
    assert {remedies._TRITON_FOR[torch] for torch in torches} == {triton}


def test_the_templates_that_the_models_page_names_exist():
    cells = re.findall(r"^\|.*\| ([^|]+) \|$", PAGES["docs/models.md"].partition("## What you gain")[0], re.MULTILINE)[
        1:
    ]
    index = (files("comfyui_workflow_templates_json") / "templates" / "index.json").read_text(encoding="utf-8")
    assert len(cells) == 8
    for name in (name for cell in cells for name in cell.split(", or ")):
        assert f'"title": {name}' in index or (host.ROOT / "example_workflows" / f"{name}.json").exists(), name


def test_every_finding_is_in_the_profiles_page():
    sources = (
        path.read_text(encoding="utf-8") for name in ("nodes", "profiling") for path in (host.ROOT / name).rglob("*.py")
    )
    ids = {id for source in sources for id in re.findall(r'\bFinding\(\s*"(\w+)"', source)}
    assert len(ids) > 20 and [id for id in ids if f"`{id}`" not in PAGES["docs/profile.md"]] == []
