import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { DoctorView } from "./charts/doctor_view.js";
import { ProfileView } from "./charts/profile_view.js";
import { ResultView } from "./charts/result_view.js";
import { StatusView } from "./charts/status_view.js";
import { followTimes, gainOf } from "./gains.js";
import { nodesById } from "./graph_nodes.js";
import { listNewFiles } from "./new_files.js";
import { addPanel, hasPanel, replaceOldFrames, viewsOf } from "./panel_widget.js";
import { followPrompts, live, offer, outputUrl, showing } from "./prompts.js";
import { KEPT_RUNS, STORAGE_KEY, adoptOlderRecords, clear, edit, read, recordOf, unclear } from "./run_store.js";
import { tuneWorkflow } from "./tuning_dialog.js";
import { stampOf } from "./upstream.js";
import { speedUpWorkflow } from "./workflow_edits.js";

const CHARTS = {
  DynoProfiler: { View: ProfileView, size: [520, 640] },
  DynoCompare: { View: ResultView, size: [820, 940] },
  DynoTune: { View: ResultView, size: [820, 940] },
  DynoLayerBench: { View: ResultView, size: [640, 760] },
  DynoDoctor: { View: DoctorView, size: [560, 760] },
};
// Each node's width and its status box's height, which hold what it usually says.
const STATUS_LINES = {
  ...Object.fromEntries(["DynoLoadModel", "DynoLoadCheckpoint", "DynoLoadTextEncoder", "DynoFastVAE", "DynoCalibrate", "DynoPreset", "DynoCapture", "DynoReplay"].map((type) => [type, [340, 84]])),
  DynoSaveModel: [400, 150],
  DynoQuantize: [400, 150],
  DynoSpeedUp: [400, 280],
};
const DIGITS = { size_gib: 3, max_memory_gib: 2, threshold: 3, density: 3, start_percent: 3, end_percent: 3, fewer_steps: 3 };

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

// Each node with a panel, and the ids that it runs under.
function places() {
  const found = new Map();
  for (const [id, { node }] of nodesById()) if (hasPanel(node)) found.set(node, [...(found.get(node) ?? []), id]);
  return found;
}

// How the workflow's last prompt went, and whether this node has anything from it.
function newsFor(workflow, { comfyClass }, ids) {
  const { id, state, reason, cached } = workflow.latest ?? {};
  const progress = state === "running" && live.progress?.prompt_id === id && ids.includes(live.progress.node) ? live.progress : null;
  const fresh = ids.some((node) => recordOf(workflow, node).prompt === id || cached?.includes(node));
  const { stamp, cleared } = recordOf(workflow, ids[0]);
  const gain = comfyClass === "DynoSpeedUp" && gainOf(workflow, id);
  const edited = stamp !== undefined && stamp !== stampOf(ids[0]);
  return { state: state === "running" && live.silent ? "silent" : state, reason, fresh, progress, gain, edited, cleared: Boolean(cleared) };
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
    const [{ state }, news] = [recordOf(read(identity), ids[0]), newsFor(workflow, node, ids)];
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
  const [onClear, onUnclear] = [clear, unclear].map((change) => () => editRecords(change));
  addPanel(node, { makeView: () => new View({ fileUrl: outputUrl, onChange, onClear, onUnclear, mostRuns: KEPT_RUNS / 2 }), label: "results", height: 320, changed: refresh });
  node.setSize(size);
}

function addStatusLines(node, [width, height]) {
  addPanel(node, { makeView: () => new StatusView(), label: "status", height, changed: refresh });
  node.setSize([width, node.computeSize()[1]]);
}

// The frontend fills in %date:…% and %Node.widget% only for the stock nodes that save.
function fillInPrefix(node) {
  const widget = node.widgets.find(({ name }) => name === "filename_prefix");
  widget.serializeValue = () => (typeof widget.value === "string" ? window.comfyAPI.utils.applyTextReplacements(app, widget.value) : widget.value);
}

// The frontend rounds what is typed to the digits of the arrows' step.
function keepTypedDigits(node) {
  for (const { name, options } of node.widgets ?? []) {
    if (name in DIGITS) Object.assign(options, { precision: DIGITS[name], round: 10 ** -DIGITS[name] });
  }
}

// The nodes that show one result, which an edit makes old. The Profiler shows many, and says what changed between them.
const idsWithOneResult = () => [...places()].flatMap(([node, ids]) => (CHARTS[node.comfyClass]?.View === ResultView ? ids : []));

const stamps = () => Object.fromEntries(idsWithOneResult().map((id) => [id, stampOf(id)]));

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
    followPrompts(() => places().size > 0 && stamps(), refresh);
    followTimes(api, refresh);
    listNewFiles();
    api.addEventListener("graphChanged", () => idsWithOneResult().length > 0 && refresh());
    window.addEventListener("storage", ({ key }) => key === STORAGE_KEY && refresh());
  },
  nodeCreated(node) {
    if (node.comfyClass in CHARTS) addCharts(node, CHARTS[node.comfyClass]);
    if (node.comfyClass in STATUS_LINES) addStatusLines(node, STATUS_LINES[node.comfyClass]);
    if (node.comfyClass === "DynoSaveImage") fillInPrefix(node);
    if (node.comfyClass?.startsWith("Dyno")) keepTypedDigits(node);
  },
  afterConfigureGraph: refresh,
  onNodeOutputsUpdated(outputs) {
    offer(outputs);
    refresh();
  },
});
