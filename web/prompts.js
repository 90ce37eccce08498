// Follows each prompt from the workflow that queued it to its end, and files its results under that workflow.
// The frontend itself hands a result to the node with that id in whichever tab is open, if the page is open at all.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { noteQueued } from "./gains.js";
import { addFile, copy, drop, edit, editOwners, forget, pendingPrompts, read, recordOf, rename } from "./run_store.js";

export const showing = () => ({ id: app.rootGraph?.id, path: app.extensionManager?.workflow?.activeWorkflow?.path });

export const outputUrl = (filename, subfolder = "dyno") => api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type: "output" })}`);

// What passes with the page: whether the server answers, and how far a long node has come.
export const live = { silent: false, progress: null };

async function ask(route) {
  const reply = await api.fetchApi(route, { cache: "no-store" });
  if (!reply.ok) throw new Error(`${route} answered ${reply.status}`);
  return reply.json();
}

const claimed = new Set(pendingPrompts());

function claim(identity, id, stamps) {
  claimed.add(id);
  edit(identity, (workflow) => workflow.pending.some((prompt) => prompt.id === id) || workflow.pending.push({ id, stamps }));
}

function begin(workflow, prompt) {
  if (!prompt.started) workflow.latest = { id: prompt.id, state: "running" };
  prompt.started = true;
}

function deliver(workflow, prompt, node, output) {
  if (!output?.dyno_report && !output?.dyno_status) return;
  const record = Object.assign(recordOf(workflow, node), { prompt: prompt.id, lines: output.dyno_status, stamp: prompt.stamps?.[node] });
  for (const { filename } of output.dyno_report ?? []) addFile(record, filename);
}

function fromHistory({ outputs, status }) {
  const said = Object.fromEntries(status?.messages ?? []);
  const { node_type, exception_message } = said.execution_error ?? {};
  const state = said.execution_error ? "failed" : said.execution_interrupted ? "cancelled" : "success";
  const reason = node_type && `${node_type}: ${exception_message.trim().split("\n")[0].slice(0, 200)}`;
  return { outputs, outcome: { state, reason, cached: said.execution_cached?.nodes } };
}

// The server's history goes when it restarts or is cleared. Our nodes also leave a list of their reports on disk.
async function endOf(id) {
  const history = (await ask(`/history/${id}`))[id];
  if (history) return fromHistory(history);
  const listed = await fetch(outputUrl(`${id}.json`, "dyno/prompts"), { cache: "no-store" });
  return { outputs: listed.ok ? await listed.json() : null, outcome: { state: "lost" } };
}

function finish(workflow, prompt, { outputs, outcome }) {
  workflow.pending = workflow.pending.filter((other) => other !== prompt);
  if (!outputs && !prompt.started) return; // it was taken out of the queue
  begin(workflow, prompt);
  for (const [node, output] of Object.entries(outputs ?? {})) deliver(workflow, prompt, node, output);
  if (workflow.latest.id === prompt.id) Object.assign(workflow.latest, outcome);
}

// The server announces every change of its queue to every page, and by then a finished prompt's reports are whole.
async function catchUp() {
  const pending = pendingPrompts();
  if (!pending.length) return;
  const { jobs } = await ask("/jobs?status=pending,in_progress");
  for (const id of pending.filter((id) => !jobs.some((job) => job.id === id))) {
    const end = await endOf(id);
    editOwners(id, (workflow, prompt) => finish(workflow, prompt, end));
  }
  for (const job of jobs) if (job.status === "in_progress") editOwners(job.id, begin);
}

function executed({ prompt_id, node, output }, identity) {
  if (!output?.dyno_report && !output?.dyno_status) return;
  editOwners(prompt_id, (workflow, prompt) => (begin(workflow, prompt), deliver(workflow, prompt, node, output)));
  // A copy of the owner was open, so the frontend will offer it this result as its own.
  const foreign = (output.dyno_report ?? []).map(({ filename }) => filename).filter((file) => !recordOf(read(identity), node).files.includes(file));
  if (foreign.length && output.dyno_origin?.[0]?.workflow === identity.id) edit(identity, (workflow) => drop(recordOf(workflow, node), foreign));
}

// Results that come with a workflow, as when a job is opened from the queue's history.
export function offer(outputs) {
  for (const { dyno_origin: [origin] = [], dyno_report } of Object.values(outputs ?? {}).filter(Boolean)) {
    if (!origin || origin.workflow !== showing().id) continue;
    const { files, dropped } = recordOf(read(showing()), origin.node);
    const fresh = dyno_report.filter(({ filename }) => !files.includes(filename) && !dropped.includes(filename));
    for (const { filename } of fresh) edit(showing(), (workflow) => addFile(recordOf(workflow, origin.node), filename));
  }
}

function followTabs(changed) {
  app.extensionManager.workflow.$onAction(({ name, args: [workflow, newPath], after }) => {
    const path = workflow?.path;
    if (name === "renameWorkflow") after(() => (rename(path, workflow.path), changed()));
    if (name === "saveAs") after((saved) => copy({ id: workflow.activeState.id, path }, { id: JSON.parse(saved.content).id, path: newPath }));
    if (name === "deleteWorkflow" || (name === "closeWorkflow" && workflow.isTemporary)) after(() => forget(path));
    if (name === "openWorkflow") after(changed);
  }, true);
}

// `stampsNow` gives the stamps of the nodes that have one, or nothing if the workflow has no panel.
export function followPrompts(stampsNow, changed) {
  let turn = Promise.resolve();
  const inTurn = (work) => (turn = turn.then(work).catch((fault) => console.warn("Dyno:", fault)).then(changed));
  let due = false;
  const check = () => {
    if (!due) inTurn(() => ((due = false), catchUp()));
    due = true;
  };

  // No event says which prompt a workflow has become.
  const { queuePrompt } = api;
  api.queuePrompt = async function (...given) {
    const [identity, stamps] = [showing(), stampsNow()];
    try {
      const reply = await queuePrompt.apply(this, given);
      if (reply?.prompt_id) noteQueued(identity, reply.prompt_id, given[1]?.output);
      if (stamps && reply?.prompt_id) claim(identity, reply.prompt_id, stamps);
      return reply;
    } catch (fault) {
      if (stamps) edit(identity, (workflow) => workflow.pending.length || (workflow.latest = { id: "none", state: "refused" }));
      throw fault;
    } finally {
      check();
    }
  };

  api.addEventListener("status", ({ detail }) => {
    live.silent = !detail;
    if (detail) check();
    else changed();
  });
  api.addEventListener("executed", ({ detail }) => {
    const identity = showing();
    // Another extension may have queued it by a way of its own.
    if (detail.output?.dyno_origin?.[0]?.workflow === identity.id && !claimed.has(detail.prompt_id)) claim(identity, detail.prompt_id);
    inTurn(() => executed(detail, identity));
  });
  api.addEventListener("dyno_progress", ({ detail }) => ((live.progress = detail), changed()));
  followTabs(changed);
  check();
}
