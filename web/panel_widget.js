// Puts a view on a node, in either renderer, and in the properties panel.

import { app } from "../../scripts/app.js";
import { el } from "./charts/dom.js";

const panels = new WeakMap(); // by node

export const hasPanel = (node) => panels.has(node);

export function viewsOf(node) {
  const { view, beside } = panels.get(node);
  return beside?.frame.isConnected ? [view, beside.view] : [view];
}

// The wheel scrolls the panel for as far as that goes. Beyond it, and as a pinch or a swipe, it is the canvas's.
function passWheelOn(event, content) {
  const { clientX, clientY, deltaX, deltaY, ctrlKey, metaKey, shiftKey } = event;
  const room = deltaY < 0 ? content.scrollTop : content.scrollHeight - content.clientHeight - content.scrollTop;
  const scrolls = room >= 1 && !ctrlKey && !metaKey && Math.abs(deltaY) >= Math.abs(deltaX);
  event.stopPropagation();
  // Reaching the end in the middle of a turn of the wheel must not zoom the canvas.
  if (scrolls || (!ctrlKey && event.timeStamp - content.scrolledAt < 250)) return void (content.scrolledAt = event.timeStamp);
  event.preventDefault();
  app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", { clientX, clientY, deltaX, deltaY, ctrlKey, metaKey, shiftKey }));
}

// The Vue renderer ignores getMinHeight, so the frame has a CSS height too. Its content scrolls and never pushes.
const frameOf = (view, height, more) => el("div", { class: "dyno-frame", style: `--dyno-height:${height - 24}px`, ...more }, view.root);

// The properties panel cannot show a DOM widget. It has the widget draw on a canvas of its own, and leaves that
// canvas's width on it, which would shrink the view on the node. A second view takes that canvas's place.
function alsoBeside(widget, panel, makeView, changed) {
  Object.defineProperty(widget, "width", { get: () => undefined, set() {}, configurable: true });
  const { draw } = widget;
  widget.draw = function (context, ...rest) {
    const { canvas } = context;
    if (canvas === app.canvas.canvas || !canvas.isConnected) return draw.call(this, context, ...rest);
    if (panel.beside?.frame.parentElement === canvas.parentElement) return;
    const view = makeView();
    panel.beside = { view, frame: el("div", { class: "dyno-beside" }, view.root) };
    canvas.parentElement.querySelector(".dyno-beside")?.remove();
    canvas.style.display = "none";
    canvas.after(panel.beside.frame);
    changed();
  };
}

export function addPanel(node, { makeView, label, height, changed }) {
  const view = makeView();
  // Under Nodes 2.0 the wheel is the canvas's until something in here has the focus.
  const frame = frameOf(view, height, { tabindex: "-1", "data-capture-wheel": "true", onwheel: (event) => passWheelOn(event, view.root) });
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height };
  const widget = Object.assign(node.addDOMWidget("dyno_view", "dyno_view", frame, options), { serialize: false, label });
  panels.set(node, { view, frame });
  alsoBeside(widget, panels.get(node), makeView, changed);
}

// Undo and a tab switch make every node anew. Nodes 2.0 keeps what it had mounted for the old node with that id.
export function replaceOldFrames() {
  for (const mounted of document.querySelectorAll("[data-node-id] .dyno-frame")) {
    const { frame } = panels.get(app.canvas.graph?.getNodeById(mounted.closest("[data-node-id]").dataset.nodeId)) ?? {};
    if (frame && frame !== mounted) mounted.replaceWith(frame);
  }
}
