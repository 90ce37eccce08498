import { duration, svg, ticks } from "./dom.js";

const PLOT = { width: 480, height: 160, left: 40, right: 470, top: 16, bottom: 138 };
const FAINT = { fill: "currentColor", opacity: 0.75, "font-size": 10, "font-family": "sans-serif" };

export const STEP_KEY = "○ first or captured, not in the statistics   ■ cached   ◆ compiling   ▲ off the scale";

const isSteady = (step) => !step.first && !step.captured;

// Grid lines and their values, for any chart that starts at zero.
export function valueAxis(top, unit) {
  const values = ticks(top);
  const y = (value) => PLOT.bottom - Math.min(1, value / values.at(-1)) * (PLOT.bottom - PLOT.top);
  const parts = values.map((value) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value), stroke: "currentColor", opacity: 0.15 }),
    svg("text", { x: PLOT.left - 5, y: y(value) + 3, "text-anchor": "end", ...FAINT }, String(value)),
  ]);
  return { y, top: values.at(-1), parts: [parts, svg("text", { x: 2, y: 8, ...FAINT }, unit)] };
}

export const across = (share) => PLOT.left + 8 + share * (PLOT.right - PLOT.left - 16);

export const underAxis = (x, text, row = 0) => svg("text", { x, y: PLOT.bottom + 11 + 10 * row, "text-anchor": "middle", ...FAINT }, text);

export const plot = (label, ...parts) => svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": label }, parts);

function mark(step, x, y, offScale, colour, size) {
  const paint = { fill: isSteady(step) ? colour : "transparent", stroke: colour, "stroke-width": 1.3 };
  if (offScale) return svg("path", { d: `M${x},${y - 4} l4,8 h-8 z`, ...paint });
  if (step.compile_ms > 0) return svg("path", { d: `M${x},${y - 5} l5,5 l-5,5 l-5,-5 z`, class: "dyno-compiling", ...paint });
  if (step.cached) return svg("rect", { x: x - 3, y: y - 3, width: 6, height: 6, class: "dyno-cached", ...paint });
  return svg("circle", { cx: x, cy: y, r: isSteady(step) ? size : 3.2, ...paint });
}

function describe(name, step, index) {
  const flags = ["first", "captured", "cached"].filter((flag) => step[flag]);
  const distances = (step.cache ?? []).filter((d) => d.distance !== null).map((d) => `distance ${d.distance.toPrecision(3)}`);
  const compiling = step.compile_ms > 0 ? [`${duration(step.compile_ms)} compiling`] : [];
  return [`${name}, step ${index + 1}: ${duration(step.ms)}`, `${step.model_calls} model calls`, ...flags, ...compiling, ...distances].join(", ");
}

export function stepsChart(items, onHover) {
  const longest = Math.max(1, ...items.map((item) => item.run.steps.length));
  const every = items.flatMap((item) => item.run.steps);
  // A first step can be a thousand times the others, and would flatten them.
  const scaled = every.some(isSteady) ? every.filter(isSteady) : every;
  const axis = valueAxis(scaled.reduce((top, step) => Math.max(top, step.ms), 0) * 1.15, "ms a step");
  const x = (index) => across(longest === 1 ? 0.5 : index / (longest - 1));
  const numbers = Array.from({ length: longest }, (_, i) => i).filter((i) => i === 0 || (i + 1) % Math.ceil(longest / 10) === 0);

  const lines = items.map(({ run, name, colour }) => {
    const points = run.steps.map((step, i) => (isSteady(step) ? `${x(i)},${axis.y(step.ms)}` : "")).join(" ");
    const marks = run.steps.map((step, i) => {
      const text = describe(name, step, i);
      const shape = mark(step, x(i), axis.y(step.ms), step.ms > axis.top, colour, longest > 60 ? 1 : 2.2);
      const target = svg("circle", { cx: x(i), cy: axis.y(step.ms), r: 7, fill: "transparent" });
      return svg("g", { class: "dyno-step", onpointerenter: () => onHover(text) }, svg("title", {}, text), shape, target);
    });
    return svg("g", { class: "dyno-series" }, svg("polyline", { points, fill: "none", stroke: colour, "stroke-width": 1.6 }), marks);
  });
  return plot("Time of each step", axis.parts, numbers.map((i) => underAxis(x(i), String(i + 1))), underAxis(across(0.5), "step", 1), lines);
}

// The chart with its legend, as it is coloured on the page.
export async function chartAsPng(chart, items) {
  const { color, backgroundColor } = getComputedStyle(chart.closest(".dyno"));
  const copy = chart.cloneNode(true);
  copy.setAttribute("style", `color:${color}`);
  const picture = new Image(PLOT.width * 3, PLOT.height * 3);
  picture.src = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(copy))}`;
  await picture.decode();
  const canvas = Object.assign(document.createElement("canvas"), { width: picture.width, height: picture.height + 40 * items.length + 20 });
  const pen = canvas.getContext("2d");
  pen.fillStyle = backgroundColor;
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(picture, 0, 0, picture.width, picture.height);
  pen.font = "28px sans-serif";
  items.forEach(({ name, colour, run }, i) => {
    pen.fillStyle = colour;
    pen.fillRect(120, picture.height + 40 * i + 10, 24, 24);
    pen.fillStyle = color;
    pen.fillText(`${name}: median ${duration(run.statistics.median_ms)}`, 156, picture.height + 40 * i + 32);
  });
  return new Promise((resolve) => canvas.toBlob(resolve));
}
