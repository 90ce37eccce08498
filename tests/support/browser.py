"""ComfyUI's real frontend in Chromium."""

import json
import shutil
from contextlib import contextmanager

import host
from playwright.sync_api import expect, sync_playwright

EXAMPLES = host.ROOT / "example_workflows"
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Workflow.Persist": True}
SETTINGS["LiteGraph.Canvas.MaximumFps"] = 5  # without a GPU, drawing starves the server

expect.set_options(timeout=90_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, BROWSERS)), None))
        yield browser
        browser.close()


def example(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text(encoding="utf-8"))


class Editor:
    def __init__(self, browser, server, vue=False, theme="dark"):
        self.server, self.errors = server, []
        server.get("/api/settings", SETTINGS | {"Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme})
        self.page = browser.new_page(viewport={"width": 1600, "height": 1000})
        self.page.set_default_timeout(90_000)
        self.page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        self.page.on("pageerror", lambda error: "ComfyUI-Dyno" in error.stack and self.errors.append(error.stack))
        self.js = self.page.evaluate
        self.page.goto(server.url)
        self.until_ready()

    def until_ready(self):
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
        )

    def open(self, workflow, name="test"):
        self.js(
            "([workflow, name]) => app.loadGraphData(workflow, true, true, name).then(() => null)", [workflow, name]
        )

    def switch_to(self, name):
        self.page.locator(".workflow-tab", has_text=name).click()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)

    def node(self, type, script="node.id"):
        """Runs a script on the first node of this type in the graph that is showing."""
        return self.js(f"type => {{ const node = app.canvas.graph.findNodesByType(type)[0]; return {script}; }}", type)

    def set(self, type, **values):
        self.node(
            type,
            f"Object.entries({json.dumps(values)}).forEach(([k, v]) => node.widgets.find(w => w.name === k).value = v)",
        )

    def exported(self):
        """What File > Export (API) writes."""
        return self.js("async () => (await app.graphToPrompt()).output")

    def queue(self):
        with self.page.expect_response(
            lambda reply: reply.url.endswith("/prompt") and reply.request.method == "POST"
        ) as reply:
            self.js("() => app.queuePrompt(0)")
        assert reply.value.ok, reply.value.text()
        return reply.value.json()["prompt_id"]

    def run(self):
        history = self.server.history(self.queue())
        assert history["status"]["status_str"] == "success", history["status"]["messages"][-1]
        return history

    def find(self, selector, **filters):
        return self.page.locator(f".dyno {selector}", **filters)

    def settle(self):
        """Until the canvas has been drawn again, and the page has followed it."""
        self.js("() => app.canvas.draw(true, true)")
        self.page.wait_for_timeout(500)

    def reload(self):
        self.js("() => app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
        self.page.wait_for_timeout(1500)  # the frontend saves its draft after a pause
        self.page.reload()
        self.until_ready()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.close()
        assert not self.errors
