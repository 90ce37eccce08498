"""ComfyUI's real frontend in Chromium."""

import json
import shutil
from contextlib import contextmanager

import host
from check_templates import CHROMIUM_FLAGS
from playwright.sync_api import expect, sync_playwright

EXAMPLES = host.ROOT / "example_workflows"
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Workflow.Persist": True}
SETTINGS["Comfy.RightSidePanel.IsOpen"] = False  # the server remembers it from one test to the next
SETTINGS["LiteGraph.Canvas.MaximumFps"] = 5  # without a GPU, drawing starves the server

expect.set_options(timeout=90_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=next(filter(None, map(shutil.which, BROWSERS)), None), args=CHROMIUM_FLAGS
        )
        yield browser
        browser.close()


def example(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text(encoding="utf-8"))


_FAULTS = """(panel, width) => {
  const before = panel.style.width;
  if (width) panel.style.width = `${width}px`;
  const edge = panel.getBoundingClientRect(), zoom = edge.width / panel.offsetWidth, faults = [];
  for (const element of panel.querySelectorAll("text, td, b, p, button, input, figcaption, .dyno-step")) {
    const box = element.getBoundingClientRect();
    if (!box.width || !element.checkVisibility()) continue;
    const says = element.value || element.textContent;
    if (box.left < edge.left - 1 || box.right > edge.right + 1) faults.push(`cut off: ${says}`);
    if (element.matches("text") && box.height / zoom < 10) faults.push(`tiny: ${says}`);
    if (element.matches("input") && box.width / zoom < 100) faults.push(`squeezed: ${says}`);
  }
  panel.style.width = before;
  return faults;
}"""


# Gathers in `written` what is printed on a canvas that is not in the page.
SPY_ON_TEXT = """() => {
  const kind = CanvasRenderingContext2D.prototype, { fillText } = kind;
  const written = (window.written = []);
  kind.fillText = function (text, ...place) {
    if (!this.canvas.isConnected && this.canvas !== window.app?.canvas.bgcanvas) written.push(text);
    fillText.call(this, text, ...place);
  };
}"""
_BOUNDS = """() => Object.fromEntries(app.canvas.graph.nodes.map((node) => {
  const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
  const box = drawn ? [node.pos[0], node.pos[1] - 30, drawn.offsetWidth, drawn.offsetHeight] : node.getBounding();
  return [node.id, [...box]];
}))"""


def assert_readable(panel, width=None):
    """Nothing is cut off at the sides, and no text has shrunk."""
    assert panel.evaluate(_FAULTS, width) == []


class Editor:
    def __init__(self, browser, server, vue=False, theme="dark"):
        self.server, self.errors = server, []
        self.settings = SETTINGS | {"Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme}
        self.page = browser.new_page(viewport={"width": 1600, "height": 1000}, reduced_motion="reduce")
        self.page.set_default_timeout(90_000)
        self.page.on("pageerror", lambda error: "ComfyUI-Dyno" in error.stack and self.errors.append(error.stack))
        self.js = self.page.evaluate
        self._load()

    def _load(self):
        self.server.get("/api/settings", self.settings)
        self.page.goto(self.server.url)
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
        )

    def open(self, workflow, name="test"):
        self.note_changes()
        self.js(
            "([workflow, name]) => app.loadGraphData(workflow, true, true, name).then(() => null)", [workflow, name]
        )

    def switch_to(self, name):
        self.note_changes()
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

    def insert(self, type, before, **values):
        """A new node, in the link to another's first input."""
        self.node(
            before,
            f"""(() => {{
              const added = LiteGraph.createNode("{type}"), link = node.getInputLink(0);
              added.pos = [0, 450 + 20 * node.graph.nodes.length];
              node.graph.add(added);
              node.getInputNode(0).connect(link.origin_slot, added, 0);
              added.connect(0, node, 0);
              Object.entries({json.dumps(values)}).forEach(([k, v]) => added.widgets.find(w => w.name === k).value = v);
            }})()""",
        )

    def panel(self, type):
        """On the node itself. While a node reports its progress, the frontend has a widget of its own after ours."""
        self.node(type, f"void (node.widgets.find(w => w.name === 'dyno_view').element.dataset.of = '{type}')")
        return self.page.locator(f"[data-of={type}] > .dyno")

    def command(self, name):
        self.js("name => void app.extensionManager.command.execute(name)", name)

    def speed_up(self):
        self.js("() => app.extensionManager.command.execute('Dyno.SpeedUp')")
        self.settle()
        self.note_changes()

    def bounds(self):
        """Of each node that is showing, with its title bar, by id. Nodes 2.0 lays them out itself."""
        return self.js(_BOUNDS)

    def note_changes(self):
        """As the frontend does after a click or a key."""
        self.js("() => app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")

    def save_as(self, name):
        self.note_changes()
        self.command("Comfy.SaveWorkflowAs")
        field = self.page.get_by_role("dialog").locator("input")
        field.fill(name)
        field.press("Enter")
        self.page.wait_for_function(
            "name => (w => w.filename === name && w.isPersisted)(app.extensionManager.workflow.activeWorkflow)",
            arg=name,
        )
        field.wait_for(state="detached")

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

    @contextmanager
    def closed(self):
        self.note_changes()
        self.page.wait_for_timeout(1500)  # the frontend saves its draft after a pause
        self.page.goto("about:blank")
        yield
        self._load()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.close()
        assert not self.errors
