import { COLOURS, byteSize, duration, el, gibibytes, known, note, number, section, swatch } from "./dom.js";

// Parts are [name, amount]. A part's place in the list fixes its colour, so it is the same in every run.
export function stackedBar(parts, colours = COLOURS, show = duration) {
  const total = parts.reduce((sum, [, amount]) => sum + (amount ?? 0), 0);
  const shown = parts.map(([name, amount], i) => ({ name, amount, colour: colours[i % colours.length] })).filter(({ amount }) => amount > 0);
  const text = ({ name, amount }) => `${name} ${show(amount)} (${Math.round((100 * amount) / total)}%)`;
  return [
    el("div", { class: "dyno-bar" }, shown.map((part) => el("span", { title: text(part), style: `flex:${part.amount / total};background:${part.colour}` }))),
    el("div", { class: "dyno-key" }, shown.map((part) => el("span", {}, swatch(part.colour), text(part)))),
  ];
}

// The mean, since it adds up to the total. The median may be a step that a cache skipped, even one that we cannot see.
export function leadingFigure({ steps, statistics, timing }) {
  if (known(statistics.mean_ms)) return [duration(statistics.mean_ms), "mean step"];
  return steps.length ? [duration(statistics.first_ms), "first step"] : [duration(timing.end_to_end_ms), "end to end"];
}

export function stepSpread({ median_ms, p10_ms, p90_ms, slow_steps, computed_median_ms, cached_median_ms }) {
  if (!known(slow_steps)) return "too few steps for statistics";
  if (known(cached_median_ms)) return `median computed step ${duration(computed_median_ms)}, cached ${duration(cached_median_ms)}`;
  return `median ${duration(median_ms)}, p10 ${duration(p10_ms)}, p90 ${duration(p90_ms)}, ${slow_steps} over twice the median`;
}

export function headline({ run: { steps, statistics, timing, memory }, name, colour, dashed }, named) {
  const peak = memory.prompt_peak ?? memory.peak;
  const source = ["device", "torch", "process"].find((name) => known(peak?.[`${name}_bytes`]));
  const [whole, sampling] = [peak, memory.peak].map((each) => each?.[`${source}_bytes`]);
  const tiles = [
    known(statistics.mean_ms) && [duration(statistics.mean_ms), "mean step"],
    steps.length > 0 && [duration(statistics.first_ms), "first step"],
    steps.length > 0 && [number(timing.steps_per_second), "steps a second"],
    [duration(timing.end_to_end_ms), "end to end"],
    source && [gibibytes(whole), `peak, ${source}`],
    steps.length > 0 && known(sampling) && whole > 1.02 * sampling && [gibibytes(sampling), "peak while sampling"],
  ].filter(Boolean);
  return [named && el("p", {}, swatch(colour, dashed), name), el("div", { class: "dyno-tiles" }, tiles.map(([value, name]) => el("span", {}, el("b", {}, value), name)))];
}

export const networks = (run) => (run.networks ?? []).map((each) => el("p", {}, el("b", {}, each.name), `: ${each.steps} steps, mean ${duration(each.mean_ms)}`));

export function whereTimeWent({ run, nodes, siblings }) {
  const sum = (list, ms) => list.reduce((total, each) => total + (ms(each) ?? 0), 0);
  const ofKind = (kind) => sum(nodes, (node) => (node.kind === kind ? node.ms : 0));
  const stepsOf = ({ steps, timing }) => sum(steps, (step) => step.ms) - (timing.capture_slowdown_ms ?? 0);
  const runs = siblings.map((sibling) => sibling.run);
  const parts = [
    ["steps", stepsOf(run) - (run.steps[0]?.ms ?? 0)],
    ["first step", run.steps[0]?.ms ?? 0],
    ["loading", ofKind("loading") + sum(runs, (each) => each.timing.load_ms)],
    ["text encoding", ofKind("text_encoding")],
    ["VAE decode", ofKind("vae_decode")],
    ["previews", sum(runs, (each) => each.timing.between_steps_ms)],
  ];
  const elsewhere = sum(runs, (each) => (each === run ? 0 : stepsOf(each)));
  const rest = Math.max(0, (run.timing.end_to_end_ms ?? 0) - sum(parts, ([, ms]) => ms) - elsewhere);
  const rows = nodes.map((node) => el("tr", {}, el("td", { class: "dyno-wide" }, `${node.title} #${node.id}`), el("td", {}, node.status === "ran" ? duration(node.ms) : node.status)));
  return section(
    "Where the time went",
    stackedBar([...parts, ["other nodes", rest], ["other samplers", elsewhere]]),
    rows.length > 0 && el("details", { open: !run.steps.length && "" }, el("summary", {}, "Each node"), el("table", {}, rows)),
  );
}

export function speedUpChoices({ settings }) {
  const { quality, choices } = settings?.speed_up ?? {};
  return quality && section(`Dyno Speed Up: ${quality}`, el("details", {}, el("summary", {}, "What it chose, and why"), choices.map((line) => note(line))));
}

export function streaming({ memory: { streaming: facts }, timing }) {
  if (!facts) return null;
  const { blocks, streamed_blocks, resident_bytes, streamed_bytes, fetched_bytes, pinned, link_gib_s, wait_ms, activation_bytes, feed_forward_chunks } = facts;
  const share = timing.sampling_ms ? `, ${number((100 * wait_ms) / (timing.sampling_ms - (timing.capture_slowdown_ms ?? 0)), 0, "%")} of sampling` : "";
  const speed = known(link_gib_s) ? `, over a link of ${number(link_gib_s, 1)} GiB/s` : "";
  return section(
    `Weights: ${streamed_blocks} of ${blocks} blocks are streamed`,
    stackedBar([["resident", resident_bytes], ["streamed", streamed_bytes]], [COLOURS[2], COLOURS[5]], byteSize),
    el("p", {}, known(wait_ms) ? `The GPU waited ${duration(wait_ms)} for the link${share}.` : "The time spent waiting for the link was not measured."),
    note(`The run fetched ${byteSize(fetched_bytes)} from ${pinned ? "pinned" : "pageable"} memory${speed}.`),
    known(activation_bytes) && note(`Activations take ${byteSize(activation_bytes)}.`),
    feed_forward_chunks > 1 && note(`Each feed-forward runs in ${feed_forward_chunks} chunks.`),
  );
}

export function findingList({ findings, compile }) {
  const cost = ({ cost_ms, cost_percent }) => (cost_ms === null ? "" : ` · ${duration(cost_ms)}, ${number(cost_percent, 0, "%")} of the run`);
  const repays = compile?.images_to_repay ? ` It repays itself after ${compile.images_to_repay} pictures.` : "";
  const took = compile?.ms ? `It took ${duration(compile.ms)} in this run` : "It took no time in this run";
  return [
    compile && section("Compiling", note(`${took}: ${compile.graphs} graphs, ${compile.graph_breaks.length} breaks, ${compile.recompiles.length} recompiles.${repays}`)),
    findings.length > 0 && section("Findings", findings.map((f) => el("div", { class: "dyno-finding" }, el("b", {}, f.title), cost(f), note(f.evidence), el("p", {}, f.remedy)))),
  ];
}
