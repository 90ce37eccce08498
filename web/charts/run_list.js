import { typicalStep } from "./breakdown.js";
import { el, note, swatch } from "./dom.js";

// As in profiling/fairness.py: results that sit among a run's settings.
const NOT_SETTINGS = ["self_check", "races", "types", "bytes"];

function flatten(values, prefix = "") {
  return Object.entries(values ?? {}).flatMap(([key, value]) => {
    if (NOT_SETTINGS.includes(key)) return [];
    const nested = value && typeof value === "object" && !Array.isArray(value);
    return nested ? flatten(value, `${prefix}${key}.`) : [[prefix + key, JSON.stringify(value)]];
  });
}

function changes(baseline, item) {
  const [before, after] = [baseline, item].map(({ run, environment }) => new Map([...flatten(run.settings), ...flatten(environment)]));
  return [...new Set([...before.keys(), ...after.keys()])]
    .filter((key) => before.get(key) !== after.get(key))
    .map((key) => `${key}: ${before.get(key) ?? "none"} → ${after.get(key) ?? "none"}`);
}

// By the mean, which counts cached steps. Overlapping spreads are no difference.
function difference(baseline, run) {
  const [a, b] = [baseline.statistics, run.statistics];
  if (!a.mean_ms || !b.mean_ms) return "";
  const cached = a.cached_median_ms !== null || b.cached_median_ms !== null;
  const margin = (r) => {
    const times = r.steps.filter((step) => !step.first && !step.captured && !step.cached).map((step) => step.ms);
    return (Math.max(...times) - Math.min(...times)) / 2;
  };
  const overlap = cached ? Math.abs(a.mean_ms - b.mean_ms) <= margin(baseline) + margin(run) : a.p10_ms <= b.p90_ms && b.p10_ms <= a.p90_ms;
  const change = 100 * (b.mean_ms / a.mean_ms - 1);
  return overlap ? "no difference" : `${change > 0 ? "+" : "−"}${Math.abs(change).toFixed(1)}%`;
}

// `change` is given a function that edits the view's state.
export function runList(items, selected, state, change) {
  const baseline = items.find((item) => item.key === state.pinned);
  const toggle = (text, pressed, edit) => el("button", { "aria-pressed": String(pressed), onclick: () => change(edit) }, text);
  return items.map((item) => {
    const { key, run } = item;
    const compared = baseline && baseline !== item;
    const rename = (event) => change((s) => (s.names = { ...s.names, [key]: event.target.value }));
    return el(
      "div",
      { class: "dyno-run", "aria-current": String(item === selected) },
      el(
        "div",
        { class: "dyno-line" },
        swatch(item.colour),
        el("input", { value: item.name, "aria-label": "Name of this run", onchange: rename, onkeydown: (event) => event.stopPropagation() }),
        el("span", {}, run.status === "success" ? typicalStep(run.statistics)[0] : run.status),
        compared && el("span", { class: "dyno-difference" }, difference(baseline.run, run)),
        items.length > 1 && [
          toggle("details", item === selected, (s) => (s.selected = key)),
          toggle("pin", item === baseline, (s) => (s.pinned = item === baseline ? null : key)),
          toggle("hide", Boolean(item.hidden), (s) => (s.hidden = { ...s.hidden, [key]: !item.hidden })),
        ],
      ),
      compared && note(changes(baseline, item).join("; ")),
    );
  });
}
