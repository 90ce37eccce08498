"""The doctor on its node."""

import pytest
from playwright.sync_api import expect

from support.browser import assert_readable

pytestmark = pytest.mark.browser

WORKFLOW = {
    "nodes": [{"id": 1, "type": "DynoDoctor", "pos": [100, 100], "size": [560, 760]}],
    "links": [],
    "version": 0.4,
}


def test_the_node_shows_a_table_and_copies_it_as_text(editor):
    editor.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    editor.open(WORKFLOW, "doctor")
    (text,) = editor.run()["outputs"]["1"]["text"]
    panel = editor.panel("DynoDoctor")
    expect(panel.locator("tr", has_text="dense layer")).to_contain_text("works")
    expect(panel.locator("tr", has_text="comfy-kitchen").last).to_contain_text("0.2.")
    expect(panel.locator("p").first).to_have_text(text.splitlines()[0])
    assert editor.node("DynoDoctor", "node.widgets.map(({ name }) => name)") == ["only", "forget", "dyno_view"]
    assert_readable(panel, 320)
    panel.get_by_role("button", name="Copy").click()
    expect(panel.get_by_role("button")).to_have_text("Copied")
    assert editor.js("() => navigator.clipboard.readText()") == text
