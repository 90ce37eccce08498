// The table, the chart and the pictures of Dyno Compare and Dyno Tune.

import { COLOURS, column, duration, el, gibibytes, known, note, number, section, sortableTable, svg, swatch } from "./dom.js";
import { sheetButton } from "./downloads.js";
import { across, at, plot, underAxis, valueAxis } from "./plot.js";

function speedAgainstQuality(rows) {
  const measured = rows.filter((row) => row.status === "success" && known(row.speedup) && (row.identical || known(row.psnr)));
  const axis = valueAxis(60, "PSNR, dB (60 and more at the top)");
  const fastest = Math.ceil(2.1 * Math.max(1, ...measured.map((row) => row.speedup))) / 2;
  const x = (speedup) => across(Math.min(1, speedup / fastest));
  const points = measured.map((row) => {
    const y = axis.y(row.identical ? Infinity : row.psnr);
    const [low, high] = row.speedup_interval?.every(known) ? row.speedup_interval : [row.speedup, row.speedup];
    return svg(
      "g",
      { class: "dyno-point" },
      svg("title", {}, row.name),
      svg("line", { x1: `${x(low)}%`, x2: `${x(high)}%`, y1: y, y2: y, stroke: row.colour }),
      at(
        x(row.speedup),
        y,
        row.wins && svg("circle", { r: 7, fill: "none", stroke: "currentColor" }),
        svg("circle", { r: 4, fill: row.colour }),
        svg("text", { x: 6, y: 14, fill: "currentColor", "font-size": 11 }, String(row.place)),
      ),
    );
  });
  const labels = [0, 0.5, 1].map((share) => underAxis(across(share), `${(share * fastest).toFixed(2)}×`));
  return plot("Speed against quality", axis.parts, labels, underAxis(across(0.5), "speed-up", 1), points);
}

// One timing has no spread.
function time(ms, { status, spread_ms, samples_ms }) {
  if (status !== "success") return "failed";
  return samples_ms?.length === 1 ? duration(ms) : `${duration(ms)} ± ${duration(spread_ms)}`;
}

function speedUp(value, { verdict, verdict_text, speedup_interval }) {
  const interval = speedup_interval?.every(known) ? ` (${speedup_interval.map((v) => v.toFixed(2)).join("–")})` : "";
  return { "no difference": verdict_text ?? verdict, "too noisy": "too noisy to tell" }[verdict] ?? number(value, 2, "×") + interval;
}

function remarksOn(row, baseline) {
  const drifted = known(row.baseline_ms) && Math.abs(row.baseline_ms / baseline?.ms - 1) > 0.005;
  const text = [
    row.problem,
    row.verdict === "too noisy" && `It measured ${number(row.speedup, 2, "×")}, but is ${row.verdict_text}.`,
    drifted && `In turns with it, the baseline took ${duration(row.baseline_ms)}.`,
    row.worst_frame && `Its worst frame is ${row.worst_frame.index + 1}, at ${number(row.worst_frame.psnr, 1)} dB.`,
    row.unfair?.length && `Not like for like: ${row.unfair.join("; ")}.`,
  ].filter(Boolean);
  return text.length > 0 && el("p", {}, swatch(row.colour), `${row.name}: ${text.join(" ")}`);
}

// The sheet is one file, with a column for each row. It is cut up here, so that names stay text and pictures can wrap.
function pictures(rows, url, tile) {
  const figures = rows.map((row, i) => {
    const image = el("img", { src: url, alt: row.name, style: `width:${100 * rows.length}%;max-width:none;margin-left:${-100 * i}%` });
    const crop = el("div", { style: `overflow:hidden;aspect-ratio:${tile ? tile.map(Number).join("/") : "auto"}` }, image);
    return el("figure", { class: row.wins && "dyno-winner" }, el("figcaption", {}, swatch(row.colour), row.name), crop);
  });
  return section("Pictures, above their difference from the baseline's (× 4)", el("div", { class: "dyno-pictures" }, figures));
}

export function comparison({ rows: given, conclusion, sheet, tile, winner }, fileUrl, buttons) {
  const rows = given.map((row, i) => {
    const wins = row.label === winner;
    return { ...row, wins, place: i + 1, name: `${i + 1}. ${row.label}${wins ? " ★ winner" : ""}`, colour: COLOURS[i % COLOURS.length] };
  });
  const columns = [
    column("variant", "place", (_, row) => row.name, true),
    column("time", "ms", time),
    column("speed-up", "speedup", speedUp),
    column("first run", "first_run_ms", duration),
    column("peak", "peak_bytes", gibibytes),
    column("PSNR", "psnr", (value, row) => (row.identical ? "same" : number(value, 1))),
    column("SSIM", "ssim", (value) => number(value, 3)),
  ];
  const baseline = rows.find((row) => row.verdict === "baseline");
  const url = sheet && fileUrl?.(sheet);
  return [
    conclusion && el("p", {}, el("b", {}, conclusion)),
    el("div", { class: "dyno-line" }, buttons, url && sheetButton(url, rows, tile)),
    el("div", { class: "dyno-variants" }, sortableTable(columns, rows, (row) => row.wins && "dyno-winner")),
    el("div", { class: "dyno-abreast" }, url && pictures(rows, url, tile), section("Speed against quality", speedAgainstQuality(rows))),
    rows.map((row) => remarksOn(row, baseline)),
    sheet && !url && note(`The pictures are in output/dyno/${sheet}, on the server.`),
  ];
}
