// Sends the open workflow to the server, and puts what comes back in its place.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { activeNodes, frames, revealNew } from "./reveal.js";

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
// The result tells whether the new nodes are shown inside a subgraph.
export async function replaceWorkflow(workflow) {
  const [tracker, before] = [activeWorkflow().changeTracker, activeNodes()];
  tracker.captureCanvasState();
  tracker.redoQueue.splice(0, Infinity, workflow);
  tracker.beforeChange();
  try {
    await tracker.redo();
    // New nodes get their sizes, a frame later switches get their types, and a subgraph's sockets move when it is
    // first drawn. Each would count as another step.
    await frames(2);
    const isInside = activeWorkflow().changeTracker === tracker && (await revealNew(before));
    if (activeWorkflow().changeTracker === tracker) tracker.activeState = serialised();
    return isInside;
  } finally {
    tracker.afterChange();
  }
}

export async function speedUpWorkflow() {
  const toast = (severity, detail) => app.extensionManager.toast.add({ severity, summary: "Speed up this workflow", detail, life: 8000 });
  try {
    await app.ue_modified_prompt?.();
    const { workflow, isShowing } = snapshot();
    const answer = await askDyno("speed_up", { workflow });
    if (!isShowing()) return toast("warn", "The workflow changed meanwhile. Choose the command again.");
    const inside = (await replaceWorkflow(answer.workflow)) && "You are now in the subgraph that holds it; Esc goes back.";
    const done = "Dyno Speed Up is in, and Dyno Save Image stands for any Save Image. Run the workflow as usual. Undo takes them out.";
    toast("success", [done, inside, ...answer.notes].filter(Boolean).join(" "));
  } catch (fault) {
    toast("warn", fault.message);
  }
}
