// How a run differs from the pinned one, in its settings and in its time.

import { changes, hasInputs } from "./changes.js";
import { ENOUGH_RUNS, judge, judgeSteps, timedSteps } from "./difference.js";
import { el, note } from "./dom.js";

const MOST_CHANGES = 12;

const isWhole = ({ run }) => run.status === "success";
const sameSampler = (a, b) => a.part === b.part && a.place === b.place;

const isRepeat = (a, b) =>
  ["label", "variant", "cold"].every((key) => a.run[key] === b.run[key]) && sameSampler(a, b) && changes(a, b).every((change) => change.varies);

// Where a prompt has two samplers, each is held against its like in the pinned prompt.
function counterpart(pinned, item) {
  if (pinned.siblings.includes(item)) return null;
  return pinned.siblings.length === 1 && item.siblings.length === 1 ? pinned : pinned.siblings.find((other) => sameSampler(other, item));
}

function verdictOn(what, { ratio, verdict, text }) {
  const change = `${ratio < 1 ? "−" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
  return el("p", { class: "dyno-difference", "data-verdict": verdict }, `${what}: `, verdict === "slower" || verdict === "faster" ? el("b", {}, `${change}, ${text}`) : text);
}

function listed(found) {
  const texts = found.slice(0, MOST_CHANGES).map(({ text }) => text);
  return [...texts, ...(found.length > texts.length ? [`and ${found.length - texts.length} more`] : [])].join("; ");
}

// `mostRuns` is how many of each this view can hold.
export function againstPinned(pinned, item, items, mostRuns) {
  const baseline = counterpart(pinned, item);
  if (!baseline) return null;
  const changed = listed(changes(baseline, item));
  if (!isWhole(baseline) || !isWhole(item)) return [note("A run that did not finish cannot be compared."), note(changed)];
  const repeats = [baseline, item].map((one) => items.filter((other) => isWhole(other) && isRepeat(one, other) && (other === one || !other.hidden)));
  const byRuns = !isRepeat(baseline, item) && repeats.every((side) => side.length >= ENOUGH_RUNS);
  const [before, after] = (byRuns ? repeats : [[baseline], [item]]).map((side) => side.map(({ run }) => run));
  const hasSteps = [...before, ...after].every((run) => timedSteps(run).length > 0);
  const prompts = [before, after].map((runs) => runs.map((run) => run.timing.end_to_end_ms));
  const isKnown = hasInputs(baseline.nodes) && hasInputs(item.nodes);
  const basis = byRuns ? `By ${after.length} runs against ${before.length}.` : hasSteps && "By the steps of single runs, which cannot show the machine's own drift.";
  return [
    hasSteps && verdictOn("Steps", judgeSteps(before, after, mostRuns)),
    (byRuns || !hasSteps) && prompts.flat().every(Boolean) && verdictOn("Whole prompt", judge(...prompts, false, mostRuns)),
    note([basis, changed || (isKnown ? "The workflow and the settings are the same." : "No recorded setting differs, but a run does not say what its workflow was.")].filter(Boolean).join(" ")),
  ];
}
