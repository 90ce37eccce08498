import { app } from "../../scripts/app.js";
import { DoctorView } from "./charts/doctor_view.js";
import { ProfileView } from "./charts/profile_view.js";
import { ResultView } from "./charts/result_view.js";
import { StatusView } from "./charts/status_view.js";
import { addPanel, hasPanel, replaceOldFrames, viewsOf } from "./panel_widget.js";
import { followPrompts, live, offer, outputUrl, showing } from "./prompts.js";
import { KEPT_RUNS, STORAGE_KEY, adoptOlderRecords, drop, edit, read, recordOf } from "./run_store.js";
import { tuneWorkflow } from "./tuning_dialog.js";
import { speedUpWorkflow } from "./workflow_edits.js";

const CHARTS = {
  DynoProfiler: { View: ProfileView, size: [520, 640] },
  DynoCompare: { View: ResultView, size: [700, 900] },
  DynoTune: { View: ResultView, size: [700, 900] },
  DynoLayerBench: { View: ResultView, size: [640, 760] },
  DynoDoctor: { View: DoctorView, size: [560, 760] },
};
const STATUS_LINES = ["DynoSpeedUp", "DynoLoadModel", "DynoLoadCheckpoint", "DynoLoadTextEncoder", "DynoFastVAE", "DynoQuantize", "DynoCalibrate", "DynoSaveModel", "DynoPreset", "DynoCapture", "DynoReplay"];

let finished = new Map(); // by file name; they never change again

async function fetchReport(filename) {
  try {
    const reply = await fetch(outputUrl(filename), { cache: "no-store" });
    if (reply.ok) return { report: await reply.json() };
    return { problem: `The report ${filename} is no longer in the output folder.` };
  } catch (fault) {
    return { problem: fault instanceof SyntaxError ? `The report ${filename} is damaged.` : "The server does not answer." };
  }
}

// Each node with a panel, and the id that it runs under. A subgraph that is used twice gives its nodes two.
function places(graph = app.rootGraph, prefix = "", found = new Map()) {
  for (const node of graph?.nodes ?? []) {
    if (hasPanel(node)) found.set(node, [...(found.get(node) ?? []), `${prefix}${node.id}`]);
    if (node.subgraph) places(node.subgraph, `${prefix}${node.id}:`, found);
  }
  return found;
}

// How the workflow's last prompt went, and whether this node has anything from it.
function newsFor(workflow, ids) {
  const { id, state, reason, cached } = workflow.latest ?? {};
  const progress = state === "running" && live.progress?.prompt_id === id && ids.includes(live.progress.node) ? live.progress : null;
  const fresh = ids.some((node) => recordOf(workflow, node).prompt === id || cached?.includes(node));
  return { state: state === "running" && live.silent ? "silent" : state, reason, fresh, progress };
}

async function entriesFor(workflow, ids) {
  const entries = ids.flatMap((id) => {
    const { files, lines } = recordOf(workflow, id);
    const place = id.includes(":") && `node ${id}`;
    return lines ? { key: id, place: ids.length > 1 && place, lines } : files.map(async (key) => ({ key, place, ...(finished.get(key) ?? (await fetchReport(key))) }));
  });
  const fetched = await Promise.all(entries);
  return ids.length > 1 ? fetched.sort((a, b) => a.key.localeCompare(b.key)) : fetched;
}

const shown = new WeakMap(); // by view. Drawing the same again would close what is open, and end typing

async function draw() {
  replaceOldFrames();
  const [identity, kept] = [showing(), new Map()];
  adoptOlderRecords(identity);
  for (const [node, ids] of places()) {
    const workflow = read(identity);
    const entries = await entriesFor(workflow, ids);
    if (due) return;
    for (const { key, report } of entries) if (report && report.status !== "running") kept.set(key, { report });
    const [{ state }, news] = [recordOf(read(identity), ids[0]), newsFor(workflow, ids)];
    const summary = JSON.stringify([identity, state, news, entries.map((entry) => ({ ...entry, report: entry.report?.status }))]);
    for (const view of viewsOf(node)) {
      if (shown.get(view) !== summary) view.show(entries, structuredClone(state), news);
      shown.set(view, summary);
    }
  }
  finished = kept;
}

let due = false;
let drawing = Promise.resolve();

// After a pause, since the frontend loads a graph before it says which workflow that is.
function refresh() {
  if (!due) drawing = drawing.then(() => new Promise((resolve) => setTimeout(resolve))).then(() => ((due = false), draw())).catch(reportError);
  due = true;
}

function addCharts(node, { View, size }) {
  const editRecords = (change) => {
    edit(showing(), (workflow) => places().get(node)?.forEach((id) => change(recordOf(workflow, id))));
    refresh();
  };
  const onChange = (state) => editRecords((record) => (record.state = structuredClone(state)));
  const onClear = () => editRecords((record) => (drop(record, record.files), (record.state = {})));
  addPanel(node, { makeView: () => new View({ fileUrl: outputUrl, onChange, onClear, mostRuns: KEPT_RUNS / 2 }), label: "results", height: 320, changed: refresh });
  node.setSize(size);
}

function addStatusLines(node) {
  const height = node.comfyClass === "DynoSpeedUp" ? 260 : 84; // it has a line for each lever
  addPanel(node, { makeView: () => new StatusView(), label: "status", height, fixed: true, changed: refresh });
  node.setSize([340, node.computeSize()[1]]);
}

// The frontend fills in %date:…% and %Node.widget% only for the stock nodes that save.
function fillInPrefix(node) {
  const widget = node.widgets.find(({ name }) => name === "filename_prefix");
  widget.serializeValue = () => (typeof widget.value === "string" ? window.comfyAPI.utils.applyTextReplacements(app, widget.value) : widget.value);
}

const COMMANDS = [
  { id: "Dyno.SpeedUp", label: "Speed up this workflow", icon: "pi pi-bolt", function: speedUpWorkflow },
  { id: "Dyno.Tune", label: "Tune this workflow", icon: "pi pi-sliders-h", function: tuneWorkflow },
];

app.registerExtension({
  name: "Dyno",
  commands: COMMANDS,
  menuCommands: [{ path: ["Dyno"], commands: COMMANDS.map(({ id }) => id) }],
  getCanvasMenuItems: () => [null, ...COMMANDS.map((command) => ({ content: command.label, callback: () => void command.function() }))],
  setup() {
    followPrompts(() => places().size > 0, refresh);
    window.addEventListener("storage", ({ key }) => key === STORAGE_KEY && refresh());
  },
  nodeCreated(node) {
    if (node.comfyClass in CHARTS) addCharts(node, CHARTS[node.comfyClass]);
    if (STATUS_LINES.includes(node.comfyClass)) addStatusLines(node);
    if (node.comfyClass === "DynoSaveImage") fillInPrefix(node);
  },
  afterConfigureGraph: refresh,
  onNodeOutputsUpdated(outputs) {
    offer(outputs);
    refresh();
  },
});
