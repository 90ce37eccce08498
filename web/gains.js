// What Dyno Speed Up gained: whole prompts with it, against like prompts without it, by the server's own clock.
// They are kept only while the page and the server last, since an earlier time could be of another set-up.

import { judge } from "./charts/difference.js";
import { duration } from "./charts/dom.js";

const SPEED_UP = "DynoSpeedUp";
const PASSED_THROUGH = { [SPEED_UP]: ["model", "vae", "clip"], DynoFastVAE: ["vae"] }; // by output
const STANDS_FOR = { DynoSaveImage: "SaveImage" };
const KEPT = 40;
const POOLED = 5;

const queued = new Map(); // by prompt id
const runs = new Map(); // by workflow, oldest first
let last = null; // the run before, of any workflow

const keyOf = ({ id, path }) => `${id} ${path}`;
const isOurs = ({ class_type }) => class_type in PASSED_THROUGH;

// A new seed, text or name is no other job.
function isFree(type, name) {
  const { required, optional } = LiteGraph.registered_node_types[type]?.nodeData?.input ?? {};
  return /seed$|^(filename_prefix|label)$/.test(name) || Boolean((required?.[name] ?? optional?.[name])?.[1]?.multiline);
}

// `job` is the prompt as it would be without Speed Up, and `setUp` is what Speed Up has put in.
function split(prompt) {
  const source = (value) => {
    const node = Array.isArray(value) && prompt[value[0]];
    return node && isOurs(node) ? source(node.inputs[PASSED_THROUGH[node.class_type][value[1]]]) : value;
  };
  const nodes = Object.entries(prompt).sort(([a], [b]) => a.localeCompare(b));
  const inputsOf = ({ class_type, inputs }) => Object.entries(inputs).flatMap(([name, value]) => (isFree(class_type, name) ? [] : [[name, source(value)]]));
  return {
    job: JSON.stringify(nodes.filter(([, node]) => !isOurs(node)).map(([id, node]) => [id, STANDS_FOR[node.class_type] ?? node.class_type, inputsOf(node).sort()])),
    setUp: JSON.stringify(nodes.filter(([, node]) => isOurs(node) || node.class_type in STANDS_FOR).map(([id, node]) => [id, node.class_type, inputsOf(node)])),
    isSpedUp: nodes.some(([, node]) => node.class_type === SPEED_UP),
  };
}

export function noteQueued(identity, id, prompt) {
  queued.set(id, { ...queued.get(id), workflow: keyOf(identity), prompt });
  settle(id);
}

// A short prompt can end before the page has heard its id.
function settle(id) {
  const { workflow, prompt, start, end, cached = [] } = queued.get(id);
  if (!prompt || !start || !end) return;
  queued.delete(id);
  const ran = Object.keys(prompt).filter((node) => !cached.includes(node)).sort();
  if (!ran.some((node) => prompt[node].class_type.includes("Sampler"))) return;
  const run = { id, ...split(prompt), ran: ran.join(), ms: end - start };
  run.isFirst = last?.job !== run.job || last.setUp !== run.setUp; // it has loaded, checked or compiled something
  runs.set(workflow, [...(runs.get(workflow) ?? []), (last = run)].slice(-KEPT));
}

export function followTimes(api, changed) {
  const on = (event, facts) =>
    api.addEventListener(event, ({ detail }) => {
      queued.set(detail.prompt_id, { ...queued.get(detail.prompt_id), ...facts(detail) });
      settle(detail.prompt_id);
    });
  on("execution_start", ({ timestamp }) => ({ start: timestamp }));
  on("execution_cached", ({ nodes }) => ({ cached: nodes }));
  on("execution_success", ({ timestamp }) => ({ end: timestamp }));
  api.addEventListener("execution_success", changed);
  for (const event of ["execution_error", "execution_interrupted"]) api.addEventListener(event, ({ detail }) => (queued.delete(detail.prompt_id), (last = null)));
  api.addEventListener("reconnected", () => (runs.clear(), (last = null)));
}

const median = (times) => [...times].sort((a, b) => a - b)[(times.length - 1) >> 1];

function against(own, plain) {
  const [after, before] = [own, plain].map(median);
  const both = `A run takes ${duration(after)}, and took ${duration(before)} without Speed Up`;
  const { verdict } = judge(plain, own);
  const isSure = verdict === "faster" || verdict === "slower";
  if (!isSure && Math.max(after / before, before / after) < 1.2) return `${both}: ${verdict === "same" ? "about the same" : "too close to tell"}.`;
  if (after < before) return `${both}: ${(before / after).toFixed(2)}× as fast.${isSure ? "" : " That is from few runs."}`;
  return `${both}: slower. ${isSure ? "Bypass this node." : "Run it again, since a full card takes a few runs to settle."}`;
}

// A sentence about that prompt, if it sampled with Speed Up.
export function gainOf(identity, id) {
  const all = runs.get(keyOf(identity)) ?? [];
  const run = all.find((each) => each.id === id);
  if (!run?.isSpedUp) return null;
  if (run.isFirst) return `That run took ${duration(run.ms)}, and included getting ready. Run it again with a new seed.`;
  const like = all.filter((each) => !each.isFirst && each.job === run.job && each.ran === run.ran);
  const timesOf = (setUp) => like.filter((each) => each.setUp === setUp).map((each) => each.ms).slice(-POOLED);
  const plain = like.findLast((each) => !each.isSpedUp);
  if (plain) return against(timesOf(run.setUp), timesOf(plain.setUp));
  return `That run took ${duration(run.ms)}. To see the gain, bypass this node (Ctrl+B) for two runs, and then use it for two.`;
}
