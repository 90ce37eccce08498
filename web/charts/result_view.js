import { comparison } from "./comparison_view.js";
import { column, duration, el, jsonButton, known, note, number, section, sortableTable } from "./dom.js";
import { kernelTable } from "./kernel_view.js";
import { ending, progressOrResult } from "./notice.js";
import { redraw } from "./redraw.js";
import { panel } from "./style.js";

const small = (value) => (known(value) ? value.toExponential(1) : "–");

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

// Of a report, or of one of the results that `dyno run` has gathered.
export const results = (source, fileUrl, ...buttons) => [
  source.comparison ? comparison(source.comparison, fileUrl, buttons) : buttons.length > 0 && el("div", { class: "dyno-line" }, buttons),
  source.layer_bench && layerBench(source.layer_bench),
];

// The latest result of Compare, Tune or Layer Bench.
export class ResultView {
  constructor({ fileUrl }) {
    Object.assign(this, { fileUrl, root: panel() });
    this.show([]);
  }

  show(entries, _, news = {}) {
    const { report, problem } = entries.at(-1) ?? {};
    const edited = report && news.edited && "The workflow has been edited since. Run it again.";
    const status = (news.state && !news.fresh && (news.state === "running" ? "Running…" : ending(news))) || edited;
    const parts = report ? results(report, this.fileUrl, jsonButton(report)) : !status && note(problem ?? "Run the workflow to see the result.");
    redraw(this.root, () => progressOrResult(news, status, Boolean(report), parts));
  }
}
