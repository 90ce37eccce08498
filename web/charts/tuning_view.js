// What a tuning has tried, for the editor's dialog and the page of `dyno tune`.

import { COLOURS, column, duration, el, gibibytes, known, note, number, section, sortableTable, svg, swatch, ticks } from "./dom.js";
import { PLOT, across, at, plot, underAxis, valueAxis } from "./plot.js";
import { panel } from "./style.js";

const TUNING_CSS = `
.dyno-tuning { font-size: 13px; }
.dyno-tuning .dyno-conclusion { font-size: 15px; font-weight: 600; margin: 6px 0; }
.dyno-tuning .dyno-pair { display: grid; grid-template-columns: 1fr 1fr; gap: 4px 8px; margin-bottom: 8px; }
.dyno-tuning .dyno-variants td[data-title="speed-up"] { white-space: nowrap; }
.dyno-tuning audio { width: 100%; }
`;
const MARKS = { winner: [COLOURS[2], "the winner"], kept: [COLOURS[0], "within the limits"], dropped: [COLOURS[7], "dropped"] };
const ABOVE_FLOOR = 30; // dB. The axis ends there, and closer outputs are drawn at its end

const markOf = (row) => MARKS[row.winner ? "winner" : row.problem ? "dropped" : "kept"];
const quality = (row) => (row.identical ? "identical" : number(row.psnr, 1, " dB"));

function speedAgainstQuality({ rows, min_psnr }) {
  const placed = rows.filter((row) => known(row.speedup) && known(row.psnr)).sort((a, b) => a.winner - b.winner);
  if (placed.length < 2) return null;
  const floor = Math.min(min_psnr ?? Infinity, 100);
  const decibels = ticks(floor + ABOVE_FLOOR);
  const x = (psnr) => across(Math.max(0, Math.min(1, psnr / decibels.at(-1))));
  const { y, parts } = valueAxis(Math.max(...placed.map((row) => row.speedup)), "times as fast");
  const dot = (row) => svg("circle", { r: row.winner ? 7 : 4.5, fill: markOf(row)[0], opacity: 0.9 }, svg("title", {}, `${row.label}: ${number(row.speedup, 2, "×")}, ${quality(row)}`));
  const chart = plot(
    "Speed against quality",
    parts,
    decibels.map((value) => underAxis(x(value), value === decibels.at(-1) ? `${value}+` : String(value))),
    underAxis(50, "PSNR of the worst seed, dB", 1),
    svg("line", { x1: `${x(floor)}%`, x2: `${x(floor)}%`, y1: PLOT.top, y2: PLOT.bottom, stroke: COLOURS[5], "stroke-dasharray": "4 3" }),
    placed.map((row) => at(x(row.psnr), y(row.speedup), dot(row))),
  );
  const key = [...Object.values(MARKS).map(([colour, name]) => el("span", {}, swatch(colour), name)), el("span", {}, swatch(COLOURS[5], true), "the floor")];
  return section("Speed against quality", chart, el("div", { class: "dyno-key" }, key));
}

function settingsTable({ rows }) {
  const range = (row) => (row.winner && row.speedup_interval ? ` (${row.speedup_interval.map((end) => number(end)).join("–")})` : "");
  const columns = [
    column("setting", "label", (label, row) => (row.winner ? `★ ${label}` : label), true),
    column("time", "ms", duration),
    column("speed-up", "speedup", (value, row) => number(value, 2, "×") + range(row)),
    column("worst PSNR", "psnr", (_, row) => quality(row)),
    rows.some((row) => known(row.lpips)) && column("LPIPS", "lpips", (value) => number(value, 4)),
    column("peak", "peak_bytes", gibibytes),
    column("seeds", "seeds"),
    column("dropped because", "problem", (problem) => problem ?? "", true),
  ];
  return rows.length > 0 && section("Settings", el("div", { class: "dyno-variants" }, sortableTable(columns.filter(Boolean), rows, (row) => row.winner && "dyno-winner")));
}

function sample({ picture, sound, caption }, label) {
  const says = [label, caption].filter(Boolean).join(", ");
  return el("figure", {}, picture ? el("img", { src: picture, alt: says }) : el("audio", { src: sound, controls: "" }), el("figcaption", {}, says));
}

function sideBySide({ outputs = [] }) {
  const pairs = outputs.map(({ label, original, tuned }) => el("div", { class: "dyno-pair" }, sample(original, "original"), sample(tuned, label)));
  return pairs.length > 0 && section("Outputs on one seed", pairs);
}

export function tuningPanel() {
  const root = panel();
  root.classList.add("dyno-tuning");
  if (!document.getElementById("dyno-tuning-style")) document.head.append(el("style", { id: "dyno-tuning-style" }, TUNING_CSS));
  return root;
}

// Also for a search that is still running, which has rows alone.
export function tuningResults(outcome) {
  const cost = known(outcome.prompts) && `Tuning took ${outcome.prompts} runs and ${Math.round(outcome.seconds)} s. Times are of what a new seed runs again, without saving.`;
  const conclusion = outcome.conclusion && el("p", { class: "dyno-conclusion" }, outcome.conclusion);
  return el("div", {}, conclusion, (outcome.left_out ?? []).map(note), note(cost), speedAgainstQuality(outcome), settingsTable(outcome), note(outcome.caveat), sideBySide(outcome));
}

export function tuningPage(outcome) {
  const root = tuningPanel();
  root.append(el("h2", {}, (document.title = `Tuning of ${outcome.name}`)), tuningResults(outcome));
  return root;
}
