// The one rule for "is it different?": a port of profiling/difference.py, which explains it. A test holds the two together.

const MARGIN = 0.1;
const SMALLEST = 0.01;
const MOST_RUNS = 100;
export const ENOUGH_RUNS = 3;
// From this many samples a side: t for the two-sided 97% interval, and for the one-sided 95% bound.
const STUDENT = [
  [2, 5.643, 2.92],
  [3, 3.298, 2.132],
  [4, 2.829, 1.943],
  [5, 2.634, 1.86],
  [6, 2.527, 1.812],
  [8, 2.415, 1.761],
  [11, 2.336, 1.725],
  [16, 2.278, 1.697],
  [31, 2.223, 1.671],
];

const total = (values) => values.reduce((sum, value) => sum + value, 0);
export const mean = (values) => total(values) / values.length;

function squaredError(values) {
  const centre = mean(values);
  return total(values.map((value) => (value - centre) ** 2)) / (values.length - 1) / values.length;
}

// Each sample is one run's time. The result is { ratio, verdict, text, bySteps }, of `after` against `before`.
export function judge(before, after, bySteps = false, mostRuns = MOST_RUNS) {
  const logs = [before, after].map((side) => side.map((ms) => Math.log(Math.max(ms, 1e-9))));
  const [count, change] = [Math.min(before.length, after.length), mean(logs[1]) - mean(logs[0])];
  const error = count > 1 ? Math.sqrt(total(logs.map(squaredError))) : Infinity;
  const [, interval, bound] = STUDENT.findLast(([since]) => count >= since) ?? STUDENT[0];
  const [apart, margin] = [Math.abs(change), Math.log1p(MARGIN)];
  const answer = (verdict, text = verdict) => ({ ratio: Math.exp(change), verdict, text, bySteps });
  if (apart > Math.max(interval * error, Math.log1p(SMALLEST))) return answer(change > 0 ? "slower" : "faster");
  if (apart + bound * error <= margin) return answer("same", `the same within ${100 * MARGIN}%`);
  const needed = Math.ceil(count * (((interval + bound) * error) / Math.max(margin, apart - error)) ** 2);
  const runs = count < 2 || bySteps ? 5 : Math.max(needed, count + 1);
  const advice = runs > mostRuns ? "the machine is too busy for more runs to settle it. Close other programs" : `${runs} runs of each would settle it`;
  return answer("noisy", `too noisy to tell: ${advice}`);
}

export const timedSteps = (run) => run.steps.filter((step) => !step.first && !step.captured);

function pooledSteps(runs) {
  const steps = runs.flatMap(timedSteps);
  const times = (some) => some.map((step) => Math.max(step.ms, 1e-9));
  const computed = times(steps.some((step) => !step.cached) ? steps.filter((step) => !step.cached) : steps);
  const scale = mean(times(steps)) / mean(computed);
  return computed.map((ms) => ms * scale);
}

// Each run needs a timed step.
export function judgeSteps(before, after, mostRuns = MOST_RUNS) {
  if (Math.min(before.length, after.length) < ENOUGH_RUNS) return judge(pooledSteps(before), pooledSteps(after), true, mostRuns);
  return judge(...[before, after].map((runs) => runs.map((run) => mean(timedSteps(run).map((step) => step.ms)))), false, mostRuns);
}
