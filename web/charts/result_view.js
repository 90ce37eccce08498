import { COLOURS, duration, el, gibibytes, jsonButton, note, number, section, sortableTable, svg, swatch } from "./dom.js";
import { kernelTable } from "./kernel_view.js";
import { across, plot, underAxis, valueAxis } from "./steps_chart.js";
import { panel } from "./style.js";

const column = (title, key, show, wide) => ({ title, value: (row) => row[key], show, wide });
const small = (value) => (typeof value === "number" ? value.toExponential(1) : "–");

function speedAgainstQuality(rows) {
  const measured = rows.filter((row) => row.status === "success");
  const axis = valueAxis(60, "PSNR, dB (60 and more at the top)");
  const fastest = Math.ceil(2.1 * Math.max(1, ...measured.map((row) => row.speedup))) / 2;
  const x = (speedup) => across(Math.min(1, speedup / fastest));
  const points = measured.map((row) => {
    const [y, colour] = [axis.y(row.identical ? Infinity : (row.psnr ?? 0)), COLOURS[rows.indexOf(row) % COLOURS.length]];
    const [low, high] = row.speedup_interval ?? [row.speedup, row.speedup];
    return svg(
      "g",
      { class: "dyno-point" },
      svg("title", {}, row.label),
      svg("line", { x1: x(low), x2: x(high), y1: y, y2: y, stroke: colour }),
      svg("circle", { cx: x(row.speedup), cy: y, r: 4, fill: colour }),
      svg("text", { x: x(row.speedup) + 5, y: y + 12, fill: "currentColor", "font-size": 9 }, String(rows.indexOf(row) + 1)),
    );
  });
  const labels = [0, 0.25, 0.5, 0.75, 1].map((share) => underAxis(across(share), `${(share * fastest).toFixed(2)}×`));
  return plot("Speed against quality", axis.parts, labels, underAxis(across(0.5), "speed-up", 1), points);
}

function comparison({ rows, conclusion, sheet }, fileUrl) {
  const interval = (row) => (row.speedup_interval ? ` (${row.speedup_interval.map((v) => v.toFixed(2)).join("–")})` : "");
  const columns = [
    column("variant", "label", (label, row) => `${rows.indexOf(row) + 1}. ${label}`, true),
    column("time", "ms", (ms, row) => (row.status === "success" ? `${duration(ms)} ± ${duration(row.spread_ms)}` : "failed")),
    column("speed-up", "speedup", (value, row) => (row.verdict === "no difference" ? row.verdict : number(value, 2, "×") + interval(row))),
    column("first run", "first_run_ms", duration),
    column("peak", "peak_bytes", gibibytes),
    column("PSNR", "psnr", (value, row) => (row.identical ? "same" : number(value, 1))),
    column("SSIM", "ssim", (value) => number(value, 3)),
  ];
  const remarks = rows.map((row, i) => {
    const worst = row.worst_frame && `Its worst frame is ${row.worst_frame.index + 1}, at ${number(row.worst_frame.psnr, 1)} dB.`;
    const text = [row.problem, worst, row.unfair?.length && `Not like for like: ${row.unfair.join("; ")}.`].filter(Boolean).join(" ");
    return text && el("p", {}, swatch(COLOURS[i % COLOURS.length]), `${i + 1}. ${row.label}: ${text}`);
  });
  return [
    conclusion && el("p", {}, el("b", {}, conclusion)),
    el("div", { class: "dyno-variants" }, sortableTable(columns, rows)),
    remarks,
    section("Speed against quality", speedAgainstQuality(rows)),
    sheet && section("Pictures, and their difference from the first (× 4)", el("img", { src: fileUrl(sheet), alt: "The variants side by side" })),
  ];
}

function layerBench({ block, step, layers }) {
  const statistics = ["mean", "p50", "p90", "p95", "p99", "min", "max"].map((name) => column(name, name, (ms) => number(ms, 3)));
  const paths = [
    column("path", "name", null, true),
    column("time", "ms", duration),
    column("gain", "gain_percent", (value) => number(value, 0, "%")),
    column("bit-equal", "bit_equal", (same) => (same === null ? "–" : same ? "yes" : "no")),
    column("max error", "max_error", small),
    column("mean error", "mean_error", small),
    column("ran as", "proof", (proof, row) => row.problem ?? proof.join(", "), true),
  ];
  return [
    note(`Block ${block}, with its real inputs from step ${step}. Stage times are in ms.`),
    layers.map((layer) =>
      section(
        `${layer.name}: ${layer.tokens} × ${layer.in_features} → ${layer.out_features}, ${layer.path}`,
        sortableTable([column("stage", "name", null, true), ...statistics], [...layer.stages, { name: "all, unstaged", ...layer.total }]),
        sortableTable(paths, layer.paths),
        layer.quantisers && sortableTable([column("NVFP4 activation quantiser", "name", null, true), ...paths.slice(1, 4)], layer.quantisers),
        el("details", {}, el("summary", {}, "Kernels"), layer.kernels.rows.length ? kernelTable(layer.kernels.rows) : note(layer.kernels.reason)),
      ),
    ),
  ];
}

// The latest result of Compare, Tune or Layer Bench.
export class ResultView {
  constructor({ fileUrl }) {
    Object.assign(this, { fileUrl, root: panel() });
    this.show([]);
  }

  show(entries) {
    const { report, problem } = entries.at(-1) ?? {};
    const parts = report && [
      report.comparison && comparison(report.comparison, this.fileUrl),
      report.layer_bench && layerBench(report.layer_bench),
      el("div", { class: "dyno-line" }, jsonButton(report)),
    ];
    this.root.replaceChildren(el("div", {}, parts ?? note(problem ?? "Run the workflow to see the result.")));
  }
}
