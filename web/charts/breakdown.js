import { COLOURS, duration, el, gibibytes, note, number, section, swatch } from "./dom.js";

// Parts are [name, ms]. A part's place in the list fixes its colour, so it is the same in every run.
export function stackedBar(parts, colours = COLOURS) {
  const total = parts.reduce((sum, [, ms]) => sum + (ms ?? 0), 0);
  const shown = parts.map(([name, ms], i) => ({ name, ms, colour: colours[i % colours.length] })).filter(({ ms }) => ms > 0);
  const text = ({ name, ms }) => `${name} ${duration(ms)} (${Math.round((100 * ms) / total)}%)`;
  return [
    el("div", { class: "dyno-bar" }, shown.map((part) => el("span", { title: text(part), style: `flex:${part.ms / total};background:${part.colour}` }))),
    el("div", { class: "dyno-key" }, shown.map((part) => el("span", {}, swatch(part.colour), text(part)))),
  ];
}

// Where a cache skips most steps, the median is a skipped one, and would promise a speed that no run has.
export const typicalStep = ({ cached_median_ms, mean_ms, median_ms }) =>
  cached_median_ms === null ? [duration(median_ms), "median step"] : [duration(mean_ms), "mean step"];

export function stepSpread({ p10_ms, p90_ms, slow_steps, computed_median_ms, cached_median_ms }) {
  if (slow_steps === null) return "Too few steps for statistics.";
  if (cached_median_ms !== null) return `median computed step ${duration(computed_median_ms)}, cached ${duration(cached_median_ms)}`;
  return `p10 ${duration(p10_ms)}, p90 ${duration(p90_ms)}, ${slow_steps} over twice the median`;
}

export function headline({ statistics, timing, memory }) {
  const source = ["device", "torch", "process"].find((name) => typeof memory.peak[`${name}_bytes`] === "number");
  const tiles = [
    typicalStep(statistics),
    [duration(statistics.first_ms), "first step"],
    [number(timing.steps_per_second), "steps a second"],
    [duration(timing.end_to_end_ms), "end to end"],
    [gibibytes(memory.peak[`${source}_bytes`]), `peak, ${source ?? "unknown"}`],
  ];
  return el("div", { class: "dyno-tiles" }, tiles.map(([value, name]) => el("span", {}, el("b", {}, value), name)));
}

export function whereTimeWent({ nodes, timing, steps }) {
  const ofKind = (kind) => nodes.reduce((sum, node) => sum + (node.kind === kind ? (node.ms ?? 0) : 0), 0);
  const [first, ...rest] = steps;
  const parts = [
    ["steps", rest.reduce((sum, step) => sum + step.ms, 0)],
    ["first step", first?.ms ?? 0],
    ["loading", ofKind("loading") + (timing.load_ms ?? 0)],
    ["text encoding", ofKind("text_encoding")],
    ["VAE decode", ofKind("vae_decode")],
    ["previews", timing.between_steps_ms ?? 0],
  ];
  const listed = parts.reduce((sum, [, ms]) => sum + ms, 0);
  const rows = nodes.map((node) => el("tr", {}, el("td", { class: "dyno-wide" }, `${node.title} #${node.id}`), el("td", {}, node.status === "ran" ? duration(node.ms) : node.status)));
  return section(
    "Where the time went",
    stackedBar([...parts, ["other nodes", Math.max(0, (timing.end_to_end_ms ?? 0) - listed)]]),
    rows.length > 0 && el("details", {}, el("summary", {}, "Each node"), el("table", {}, rows)),
  );
}

export function findingList({ findings, compile }) {
  const cost = ({ cost_ms, cost_percent }) => (cost_ms === null ? "" : ` · ${duration(cost_ms)}, ${number(cost_percent, 0, "%")} of the run`);
  const repays = compile?.images_to_repay ? ` It repays itself after ${compile.images_to_repay} pictures.` : "";
  return [
    compile && note(`Compiling took ${duration(compile.ms)} in this run: ${compile.graphs} graphs, ${compile.graph_breaks.length} breaks, ${compile.recompiles.length} recompiles.${repays}`),
    findings.length > 0 && section("Findings", findings.map((f) => el("div", { class: "dyno-finding" }, el("b", {}, f.title), cost(f), note(f.evidence), el("p", {}, f.remedy)))),
  ];
}
