"""One browser and a page for each renderer: loading the frontend takes longer than most tests."""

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


@pytest.fixture(scope="package")
def shared_vue_editor(browser, server):
    with Editor(browser, server, vue=True, theme="light") as editor:
        yield editor


def without_errors(editor):
    yield editor
    errors, editor.errors[:] = editor.errors.copy(), []
    assert not errors


@pytest.fixture
def editor(shared_editor):
    yield from without_errors(shared_editor)


@pytest.fixture(params=["shared_editor", "shared_vue_editor"], ids=["classic", "nodes 2.0"])
def either_editor(request):
    yield from without_errors(request.getfixturevalue(request.param))


@pytest.fixture
def laptop(either_editor):
    """Either renderer, on a small screen."""
    usual = either_editor.page.viewport_size
    either_editor.page.set_viewport_size({"width": 1366, "height": 768})
    yield either_editor
    either_editor.page.set_viewport_size(usual)
