// How a run differs from the pinned one, in its settings and in its time.

import { ENOUGH_RUNS, judge, judgeSteps, timedSteps } from "./difference.js";
import { el, note } from "./dom.js";

// As in profiling/fairness.py: results that sit among a run's settings.
const NOT_SETTINGS = ["self_check", "races", "measured", "types", "bytes"];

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

// How much of a model is streamed follows the memory that was free at the time.
const VARYING = /^(seed:|weights\.streamed_bytes: [1-9]\d* → [1-9])/;

const isWhole = ({ run }) => run.status === "success";
const sameSampler = (a, b) => a.part === b.part && a.place === b.place;

const isRepeat = (a, b) =>
  ["label", "variant", "cold"].every((key) => a.run[key] === b.run[key]) && sameSampler(a, b) && changes(a, b).every((change) => VARYING.test(change));

// Where a prompt has two samplers, each is held against its like in the pinned prompt.
function counterpart(pinned, item) {
  if (pinned.siblings.includes(item)) return null;
  return pinned.siblings.length === 1 && item.siblings.length === 1 ? pinned : pinned.siblings.find((other) => sameSampler(other, item));
}

function verdictOn(what, { ratio, verdict, text }) {
  const change = `${ratio < 1 ? "−" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
  return el("p", { class: "dyno-difference", "data-verdict": verdict }, `${what}: `, verdict === "slower" || verdict === "faster" ? el("b", {}, `${change}, ${text}`) : text);
}

export function againstPinned(pinned, item, items) {
  const baseline = counterpart(pinned, item);
  if (!baseline) return null;
  const changed = changes(baseline, item).join("; ");
  if (!isWhole(baseline) || !isWhole(item)) return [note("A run that did not finish cannot be compared."), note(changed)];
  const repeats = [baseline, item].map((one) => items.filter((other) => isWhole(other) && isRepeat(one, other) && (other === one || !other.hidden)));
  const byRuns = !isRepeat(baseline, item) && repeats.every((side) => side.length >= ENOUGH_RUNS);
  const [before, after] = (byRuns ? repeats : [[baseline], [item]]).map((side) => side.map(({ run }) => run));
  const hasSteps = [...before, ...after].every((run) => timedSteps(run).length > 0);
  const prompts = [before, after].map((runs) => runs.map((run) => run.timing.end_to_end_ms));
  const basis = byRuns ? `By ${after.length} runs against ${before.length}.` : hasSteps && "By the steps of single runs, which cannot show the machine's own drift.";
  return [
    hasSteps && verdictOn("Steps", judgeSteps(before, after)),
    (byRuns || !hasSteps) && prompts.flat().every(Boolean) && verdictOn("Whole prompt", judge(...prompts)),
    note([basis, changed || "No recorded setting differs."].filter(Boolean).join(" ")),
  ];
}
