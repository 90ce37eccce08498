import { stackedBar } from "./breakdown.js";
import { COLOURS, duration, el, note, number, section, sortableTable } from "./dom.js";

const categoryName = (name) => ({ elementwise: "norms and elementwise", lora: "LoRA" })[name] ?? name.replace("_", " ");
const TIME = { title: "time", value: (row) => row.ms, show: duration };

export const kernelTable = (rows) =>
  sortableTable(
    [
      { title: "name", value: (row) => row.name, wide: true },
      { title: "category", value: (row) => row.category.replace("activation_", "") },
      TIME,
      { title: "count", value: (row) => row.count },
      { title: "shapes", value: (row) => (row.shapes ?? []).join("; "), wide: true },
    ],
    rows,
  );

const folded = (title, rows) =>
  rows && el("details", {}, el("summary", {}, title), sortableTable([{ title: "name", value: (row) => row.name, wide: true }, TIME], rows));

export function kernelView({ kernels, statistics: { computed_median_ms: usual } }, fileUrl) {
  if (!kernels) return null;
  if (!kernels.rows.length) return section("Kernels: unavailable", note(kernels.reason));
  const parts = Object.entries(kernels.categories).map(([name, ms]) => [categoryName(name), ms]);
  const rate = (p) => `${p.precision} products reach ${number(p.tops, p.tops < 10 ? 2 : 0)} TOP/s; this device's ceiling is ${number(p.ceiling_tops, p.tops < 10 ? 2 : 0)}.`;
  const trace = kernels.trace_file && fileUrl?.(kernels.trace_file);
  return section(
    `${kernels.unit === "kernel" ? "Kernels" : "Operators"} of the captured step${kernels.status === "partial" ? " (partial)" : ""}`,
    note(kernels.reason),
    stackedBar([...parts, [kernels.unit === "kernel" ? "GPU idle" : "Python", kernels.idle_ms]], [...COLOURS, "var(--rule)"]),
    kernels.prefetch_ms > 0 && note(`Copies of weights took ${duration(kernels.prefetch_ms)} on a stream of their own, beside the kernels. They are not in the bar.`),
    usual && kernels.step_ms > 1.25 * usual && note(`Capturing slowed this step to ${duration(kernels.step_ms)}, from ${duration(usual)}. A timed step waits less.`),
    kernels.products.map((product) => note(rate(product))),
    trace && el("p", {}, el("a", { class: "dyno-button", href: trace, download: kernels.trace_file }, "Trace"), " opens in ui.perfetto.dev"),
    folded("By block", kernels.by_block),
    folded("By kind of layer", kernels.by_layer),
    kernelTable(kernels.rows),
  );
}
