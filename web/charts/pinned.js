// How a run differs from the pinned one, in its settings and in its time.

import { changes, hasInputs } from "./changes.js";
import { ENOUGH_RUNS, judge, judgeSteps, mean, timedSteps } from "./difference.js";
import { duration, el, note } from "./dom.js";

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

// The percentage is that of the two means beside it. The rule weighs a lone slow step less, so the two can disagree.
function verdictOn(what, sides, { verdict, text }) {
  const [before, after] = sides.map(mean);
  const change = `${after < before ? "−" : "+"}${Math.abs(100 * (after / before - 1)).toFixed(0)}%`;
  const differs = verdict === "slower" || verdict === "faster";
  const said = differs ? el("b", {}, `${change}, ${(verdict === "faster") === after < before ? text : `though mostly ${text}`}`) : text;
  return el("p", { class: "dyno-difference", "data-verdict": verdict }, `${what}: ${duration(before)} → ${duration(after)}, `, said);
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
  const basis = byRuns ? `Means of ${after.length} runs against ${before.length}.` : hasSteps && "By the steps of single runs, which cannot show the machine's own drift.";
  return [
    hasSteps && verdictOn("Steps", [before, after].map((runs) => runs.map((run) => run.statistics.mean_ms)), judgeSteps(before, after, mostRuns)),
    (byRuns || !hasSteps) && prompts.flat().every(Boolean) && verdictOn("Whole prompt", prompts, judge(...prompts, false, mostRuns)),
    note([basis, changed || (isKnown ? "The workflow and the settings are the same." : "No recorded setting differs, but a run does not say what its workflow was.")].filter(Boolean).join(" ")),
  ];
}
