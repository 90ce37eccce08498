import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { el, note } from "./charts/dom.js";
import { ProfileView } from "./charts/profile_view.js";
import { ResultView } from "./charts/result_view.js";
import { panel } from "./charts/style.js";
import { drop, recordOf, remember, update } from "./run_store.js";

const CHARTS = {
  DynoProfiler: { View: ProfileView, size: [520, 640] },
  DynoCompare: { View: ResultView, size: [700, 900] },
  DynoTune: { View: ResultView, size: [700, 900] },
  DynoLayerBench: { View: ResultView, size: [640, 760] },
};
const STATUS_LINES = ["DynoLoadModel", "DynoQuantize", "DynoPreset", "DynoCapture", "DynoReplay"];

const fileUrl = (filename) => api.apiURL(`/view?${new URLSearchParams({ filename, subfolder: "dyno", type: "output" })}`);
const views = new WeakMap();
let finished = new Map(); // by file name; they never change again

async function fetchReport(filename) {
  try {
    const reply = await fetch(fileUrl(filename), { cache: "no-store" });
    if (reply.ok) return { report: await reply.json() };
    return { problem: `The report ${filename} is no longer in the output folder.` };
  } catch {
    return { problem: "The server does not answer." };
  }
}

// Each chart node, with the id that it runs under. A subgraph that is used twice gives its nodes two.
function places(graph, prefix = "", found = new Map()) {
  for (const node of graph?.nodes ?? []) {
    if (views.has(node)) found.set(node, [...(found.get(node) ?? []), `${prefix}${node.id}`]);
    if (node.subgraph) places(node.subgraph, `${prefix}${node.id}:`, found);
  }
  return found;
}

let latest = 0;
let retry;

// A report is finished just after the server announces the end of its prompt, hence the retries.
async function refresh(retries = 0) {
  const [turn, workflow, kept] = [++latest, app.rootGraph?.id, new Map()];
  let running = false;
  for (const [node, ids] of places(app.rootGraph)) {
    const files = ids.flatMap((id) => recordOf(workflow, id).files.map((key) => ({ key, place: id.includes(":") && `node ${id}` })));
    const entries = await Promise.all(files.map(async (file) => ({ ...file, ...(finished.get(file.key) ?? (await fetchReport(file.key))) })));
    if (turn !== latest) return;
    for (const { key, report } of entries) if (report && report.status !== "running") kept.set(key, { report });
    running ||= entries.at(-1)?.report?.status === "running";
    if (ids.length > 1) entries.sort((a, b) => a.key.localeCompare(b.key));
    views.get(node).show(entries, recordOf(workflow, ids[0]).state);
  }
  finished = kept;
  clearTimeout(retry);
  if (running && retries > 0) retry = setTimeout(() => refresh(retries - 1), 300);
}

function addPanel(node, content, height, fixed) {
  // The Vue renderer ignores getMinHeight, so the frame has a CSS height too. Its content scrolls and never pushes.
  const frame = el("div", { class: "dyno-frame", style: `--dyno-height:${height - 24}px`, "data-capture-wheel": "true" }, content);
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height, getMaxHeight: fixed ? () => height : undefined };
  node.addDOMWidget("dyno_view", "dyno_view", frame, options).serialize = false;
}

function addCharts(node, { View, size }) {
  const edit = (change) => places(app.rootGraph).get(node)?.forEach((id) => update(app.rootGraph.id, id, change));
  const view = new View({
    fileUrl,
    onChange: (state) => edit((record) => (record.state = state)),
    onClear: () => (edit((record) => drop(record, record.files)), refresh()),
  });
  views.set(node, view);
  addPanel(node, view.root, 320);
  node.setSize(size);
}

function addStatusLines(node) {
  const lines = panel();
  lines.append(note("Not run yet."));
  addPanel(node, lines, 84, true);
  node.setSize([340, node.computeSize()[1]]);
  const { onExecuted } = node;
  node.onExecuted = function (output, ...rest) {
    if (output?.dyno_status) lines.replaceChildren(...output.dyno_status.map((line) => el("p", {}, line)));
    return onExecuted?.call(this, output, ...rest);
  };
}

app.registerExtension({
  name: "Dyno",
  setup() {
    api.addEventListener("executed", ({ detail }) => {
      remember(detail.output);
      if (detail.output?.dyno_report) refresh();
    });
    for (const end of ["execution_success", "execution_error", "execution_interrupted"]) api.addEventListener(end, () => refresh(30));
  },
  nodeCreated(node) {
    if (node.comfyClass in CHARTS) addCharts(node, CHARTS[node.comfyClass]);
    if (STATUS_LINES.includes(node.comfyClass)) addStatusLines(node);
  },
  afterConfigureGraph: () => void refresh(),
  onNodeOutputsUpdated(outputs) {
    Object.values(outputs ?? {}).forEach(remember);
    refresh();
  },
});
