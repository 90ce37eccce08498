// Axes for any chart that starts at zero. Places across are percentages and places down are pixels, so that
// a chart fills any width while its text and its marks keep their size.

import { svg, ticks } from "./dom.js";

export const PLOT = { height: 164, left: 42, right: 12, top: 20, bottom: 136 };
const FAINT = { fill: "currentColor", opacity: 0.8, "font-size": 11, "font-family": "sans-serif" };

export function valueAxis(top, unit) {
  const values = ticks(top);
  const y = (value) => PLOT.bottom - Math.max(0, Math.min(1, value / values.at(-1))) * (PLOT.bottom - PLOT.top);
  const parts = values.map((value) => [
    svg("line", { x1: 0, x2: "100%", y1: y(value), y2: y(value), stroke: "currentColor", opacity: 0.15 }),
    svg("text", { x: -5, y: y(value) + 4, "text-anchor": "end", ...FAINT }, String(value)),
  ]);
  return { y, top: values.at(-1), parts: [parts, svg("text", { x: 2 - PLOT.left, y: 10, ...FAINT }, unit)] };
}

export const across = (share) => 3 + 94 * share;

export const at = (x, y, ...parts) => svg("svg", { x: `${x}%`, y, overflow: "visible" }, parts);

export const underAxis = (x, text, row = 0) => svg("text", { x: `${x}%`, y: PLOT.bottom + 13 + 12 * row, "text-anchor": "middle", ...FAINT }, text);

export const line = (points, paint) =>
  svg(
    "svg",
    { viewBox: `0 0 100 ${PLOT.height}`, preserveAspectRatio: "none", "pointer-events": "none" },
    svg("polyline", { points: points.join(" "), fill: "none", "vector-effect": "non-scaling-stroke", ...paint }),
  );

export function plot(label, ...parts) {
  const style = `display:block;overflow:visible;margin-left:${PLOT.left}px;width:calc(100% - ${PLOT.left + PLOT.right}px)`;
  return svg("svg", { class: "dyno-plot", height: PLOT.height, style, role: "img", "aria-label": label }, parts);
}
