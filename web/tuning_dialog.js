// "Tune this workflow". The search runs in the server, so the dialog can be closed, and the page loaded again.

import { app } from "../../scripts/app.js";
import { el, note } from "./charts/dom.js";
import { tuningPanel, tuningResults } from "./charts/tuning_view.js";
import { Refusal, askDyno, exportPrompt, replaceWorkflow, snapshot } from "./workflow_edits.js";

const JOB_KEY = "Dyno.tuning";
const POLL_MS = 1000;
const USUAL_RUNS = 100;
const LIMITS = [
  { name: "min_psnr", label: "Lowest PSNR, dB", value: 35, hint: "how alike the pictures must stay. 35 is hard to tell from the original; at 25 details differ" },
  { name: "max_lpips", label: "Highest LPIPS", hint: "another measure of likeness, where 0 is the same. It needs the lpips package" },
  { name: "max_memory_gib", label: "Peak memory, GiB" },
  { name: "budget_s", label: "Time budget, seconds" },
];
const CSS = `
.dyno-dialog { width: min(900px, 92vw); max-height: 88vh; margin: auto; padding: 0; border: 1px solid var(--border-color, gray); border-radius: 8px; background: var(--comfy-menu-bg, Canvas); }
.dyno-dialog::backdrop { background: #0008; }
.dyno-dialog > .dyno { padding: 14px 18px; }
.dyno-dialog h2 { font-size: 17px; margin: 0 auto 0 0; }
.dyno-dialog header { position: sticky; top: 0; padding: 6px 0; background: var(--paper); }
.dyno-dialog .dyno button { padding: 4px 14px; }
.dyno-dialog label { display: grid; grid-template-columns: 12em 7em 1fr; gap: 8px; align-items: center; margin: 6px 0; }
.dyno-dialog .dyno input { width: 100%; box-sizing: border-box; padding: 3px 6px; border: 1px solid var(--rule); border-radius: 4px; }
`;

let dialog, tuned; // `tuned` is the snapshot that the job began with, unless the page was loaded since
let limits = {};

const button = (name, onclick) => el("button", { type: "button", onclick }, name);
const close = () => button("Close", () => dialog.close());
const notice = (text) => text && el("p", { class: "dyno-notice", role: "alert" }, text);

// Buttons that stay the same are kept, or a click would be lost when the progress is drawn again.
function draw(buttons, ...content) {
  const [header, body] = dialog.firstChild.children;
  const fresh = el("header", { class: "dyno-actions" }, el("h2", {}, "Tune this workflow"), buttons);
  if (header.textContent !== fresh.textContent || content.some((part) => part?.matches?.("form"))) header.replaceWith(fresh);
  body.replaceChildren(...content.filter(Boolean));
}

async function start(form) {
  const given = [...new FormData(form)].filter(([, value]) => value !== "");
  limits = Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
  draw([close()], note("Starting"));
  try {
    const prompt = await exportPrompt();
    tuned = snapshot();
    const { id } = await askDyno("tuning", { workflow: tuned.workflow, prompt, limits });
    sessionStorage.setItem(JOB_KEY, id);
    follow(id);
  } catch (fault) {
    askForLimits(fault.message);
  }
}

function askForLimits(message) {
  sessionStorage.removeItem(JOB_KEY);
  const field = ({ name, label, value, hint }) =>
    el("label", {}, label, el("input", { name, type: "number", min: 0, step: "any", value: limits[name] ?? value, placeholder: "no limit", required: value && "" }), el("span", { class: "dyno-note" }, hint));
  const form = el("form", { id: "dyno-limits", onsubmit: (event) => (event.preventDefault(), start(form)) }, LIMITS.map(field));
  const about = `Dyno runs this workflow with different speed settings, and finds the quickest whose pictures stay close to yours. A whole search takes about ${USUAL_RUNS} runs. For less, give a time budget of ten runs or more. It saves no pictures, and changes nothing until you apply the result.`;
  draw([el("button", { type: "submit", form: form.id }, "Start"), close()], notice(message), el("p", {}, about), form);
  form.elements[0].focus();
}

async function apply(workflow) {
  dialog.close();
  sessionStorage.removeItem(JOB_KEY);
  if (tuned?.isShowing()) return replaceWorkflow(workflow);
  await app.loadGraphData({ ...workflow, id: undefined }, true, true, `${tuned?.name ?? "Workflow"} (tuned)`);
}

function showEnd({ state, problem, outcome, workflow }) {
  if (state !== "done") return askForLimits(problem ?? "Cancelled. Start goes on from the runs that were finished.");
  const why = tuned ? "This result is old: the workflow has been edited since, or another is open." : "This result is from before the page was loaded.";
  const old = !tuned?.isShowing() && notice(workflow ? `${why} Apply opens the one that was tuned in a new tab.` : why);
  draw([workflow && button("Apply", () => apply(workflow)), button("Tune again", () => askForLimits()), close()], old, tuningResults(outcome));
}

// A search ends with its runs or with its time, so the bar shows whichever is further on.
function progressOf({ doing, runs, seconds, budget_s }) {
  const time = `${Math.round(seconds)} s`;
  const text = budget_s ? `${time} of at most ${budget_s} s, and ${runs} runs` : `${runs} of about ${USUAL_RUNS} runs, in ${time}`;
  const value = Math.min(0.99, Math.max(runs / USUAL_RUNS, budget_s ? seconds / budget_s : 0));
  return [el("p", { role: "status" }, `${doing} (${text})`), el("progress", { value })];
}

let following = 0;

async function follow(id) {
  const cancel = () => askDyno(`tuning/${id}/cancel`, {}).catch(() => null); // the next answer tells how it went
  for (const turn = ++following; turn === following && dialog.open; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    try {
      const job = await askDyno(`tuning/${id}`);
      if (job.state !== "running") return showEnd(job);
      draw([button("Cancel", cancel), close()], ...progressOf(job), note("Closing this leaves it running."), tuningResults(job));
    } catch (fault) {
      if (fault instanceof Refusal) return askForLimits(fault.message);
      draw([close()], notice(fault.message));
    }
  }
}

export function tuneWorkflow() {
  if (!dialog) {
    const content = tuningPanel();
    content.append(el("header"), el("div"));
    // Keys must not reach the canvas, where Delete removes nodes.
    dialog = el("dialog", { class: "dyno-dialog", "aria-label": "Tune this workflow", onkeydown: (event) => event.stopPropagation() }, content);
    document.body.append(el("style", {}, CSS), dialog);
  }
  if (!dialog.open) dialog.showModal();
  const id = sessionStorage.getItem(JOB_KEY);
  id ? follow(id) : askForLimits();
}
