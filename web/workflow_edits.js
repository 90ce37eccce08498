// Sends the open workflow to the server, and puts what comes back in its place.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export class Refusal extends Error {}

export async function askDyno(route, body) {
  const sent = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await api.fetchApi(`/dyno/${route}`, { cache: "no-store", ...sent }).catch(() => null);
  const answer = await reply?.json().catch(() => null);
  if (answer?.problem && !reply.ok) throw new Refusal(answer.problem);
  if (!answer) throw new Error(reply ? `The server answered ${reply.status}. If you have just updated Dyno, restart ComfyUI.` : "The server does not answer.");
  return answer;
}

const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;
const serialised = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));

// Anything Everywhere adds its links only for its own export, which also renews their list in the workflow.
export const exportPrompt = async () => (await (app.ue_modified_prompt?.() ?? app.graphToPrompt())).output;

// `isShowing` tells later whether the user has changed it, or gone to another tab.
export function snapshot() {
  const [open, workflow] = [activeWorkflow(), serialised()];
  return { workflow, name: open.filename, isShowing: () => activeWorkflow() === open && open.changeTracker.constructor.graphEqual(workflow, serialised()) };
}

// As a redo, which keeps the tab and makes one step to undo. Loading it as a file would clear the history.
export async function replaceWorkflow(workflow) {
  const tracker = activeWorkflow().changeTracker;
  tracker.captureCanvasState();
  tracker.redoQueue.splice(0, Infinity, workflow);
  tracker.beforeChange();
  try {
    await tracker.redo();
    // New nodes get their sizes, and a frame later switches get their types, which would count as a second step.
    await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
    if (activeWorkflow().changeTracker === tracker) tracker.activeState = serialised();
  } finally {
    tracker.afterChange();
  }
  app.canvas.draw(true, true); // nodes have no bounds until they are drawn
  await app.extensionManager.command.execute("Comfy.Canvas.FitView"); // the nearest free place may be out of sight
}

export async function speedUpWorkflow() {
  const toast = (severity, detail) => app.extensionManager.toast.add({ severity, summary: "Speed up this workflow", detail, life: 8000 });
  try {
    await app.ue_modified_prompt?.();
    const { workflow, isShowing } = snapshot();
    const answer = await askDyno("speed_up", { workflow });
    if (!isShowing()) return toast("warn", "The workflow changed meanwhile. Choose the command again.");
    await replaceWorkflow(answer.workflow);
    toast("success", ["Each model now passes through Dyno Speed Up, which may be inside a subgraph, and Dyno Save Image stands for Save Image. Undo takes them out.", ...answer.notes].join(" "));
  } catch (fault) {
    toast("warn", fault.message);
  }
}
