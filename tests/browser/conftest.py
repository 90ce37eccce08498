"""One browser and one page for this folder: loading the frontend takes longer than most tests."""

import pytest

from support.browser import Editor, chromium


@pytest.fixture(scope="package")
def browser():
    """Closed before the next folder's tests, since its event loop would be in the way of theirs."""
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def shared_editor(browser, server):
    with Editor(browser, server) as editor:
        yield editor


@pytest.fixture
def editor(shared_editor):
    yield shared_editor
    errors, shared_editor.errors[:] = shared_editor.errors.copy(), []
    assert not errors
