// What differs between two runs, other than their times: a port of profiling/fairness.py. A test holds the two together.

const NOT_SETTINGS = ["self_check", "races", "measured", "types", "bytes", "choices"];
const WATCHERS = ["DynoProfiler", "DynoReport"];
const SEEDS = ["seed", "noise_seed"];
// How much of a model is streamed follows the memory that was free at the time.
const VARYING = /^(seed:|weights\.streamed_bytes: [1-9]\d* → [1-9])/;

const keysOf = (before, after) => [...new Set([...before.keys(), ...after.keys()])];
const nodeName = (node) => `${node.title} #${node.id}`;

function flatten(values, prefix = "") {
  return Object.entries(values ?? {}).flatMap(([key, value]) => {
    if (NOT_SETTINGS.includes(key)) return [];
    const nested = value && typeof value === "object" && !Array.isArray(value);
    return nested ? flatten(value, `${prefix}${key}.`) : [[prefix + key, value]];
  });
}

function inputChanges(old, now, inOneOnly) {
  const [before, after] = [old, now].map((node) => new Map(Object.entries(node.inputs ?? {})));
  return keysOf(before, after).flatMap((label) => {
    const values = [before.get(label) ?? null, after.get(label) ?? null];
    const sources = values.filter(Array.isArray).map((link) => link[0]);
    if (JSON.stringify(values[0]) === JSON.stringify(values[1]) || sources.some((source) => inOneOnly.includes(source))) return [];
    const isText = values.some((value) => String(value).startsWith("text #"));
    const what = sources.length ? "another link" : isText ? "changed" : values.map((value) => value ?? "none").join(" → ");
    return { text: `${nodeName(now)}, ${label}: ${what}`, label, values: JSON.stringify(values), varies: SEEDS.includes(label) };
  });
}

export const hasInputs = (nodes) => nodes.some((node) => node.inputs);

export function workflowChanges(old, now) {
  if (!hasInputs(old) || !hasInputs(now)) return [];
  const [before, after] = [old, now].map((nodes) => new Map(nodes.filter((node) => !WATCHERS.includes(node.type)).map((node) => [node.id, node])));
  const inOneOnly = keysOf(before, after).filter((id) => before.has(id) !== after.has(id));
  const inBoth = [...before.values()].filter(({ id }) => after.has(id)).map((node) => [node, after.get(node.id)]);
  return [
    ...inOneOnly.map((id) => ({ text: `${nodeName(after.get(id) ?? before.get(id))}: ${after.has(id) ? "added" : "removed"}` })),
    ...inBoth.flatMap(([a, b]) => [...(a.type === b.type ? [] : [{ text: `${nodeName(b)}: ${a.type} → ${b.type}` }]), ...inputChanges(a, b, inOneOnly)]),
  ];
}

// Each is { text, varies }. One that `varies` also sets repeats of one run apart.
export function changes(baseline, item) {
  const widgets = workflowChanges(baseline.nodes, item.nodes);
  const [before, after] = [baseline, item].map(({ run, environment }) => new Map([...flatten(run.settings), ...flatten(environment)]));
  const settings = keysOf(before, after).flatMap((key) => {
    const values = [before.get(key) ?? null, after.get(key) ?? null];
    const [was, now] = values.map((value) => (value === null ? "none" : JSON.stringify(value)));
    const text = `${key}: ${was} → ${now}`;
    const standsFor = (change) => change.values === JSON.stringify(values) && change.label.replaceAll(" ", "_").includes(key.split(".").at(-1));
    return was === now || widgets.some(standsFor) ? [] : { text, varies: VARYING.test(text) };
  });
  return [...widgets, ...settings];
}
