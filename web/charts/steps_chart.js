import { duration, number, svg } from "./dom.js";
import { across, at, line, plot, underAxis, valueAxis } from "./plot.js";

export const STEP_KEY = ["○ first or captured, not in the statistics", "■ cached", "◆ compiling", "▲ off the scale"];

const isSteady = (step) => !step.first && !step.captured;

function mark(step, offScale, colour, size) {
  const paint = { fill: isSteady(step) ? colour : "transparent", stroke: colour, "stroke-width": 1.3 };
  if (offScale) return svg("path", { d: "M0,-4 l4,8 h-8 z", ...paint });
  if (step.compile_ms > 0) return svg("path", { d: "M0,-5 l5,5 l-5,5 l-5,-5 z", class: "dyno-compiling", ...paint });
  if (step.cached) return svg("rect", { x: -3, y: -3, width: 6, height: 6, class: "dyno-cached", ...paint });
  return svg("circle", { r: isSteady(step) ? size : 3.2, ...paint });
}

function describe(name, step, index) {
  const flags = ["first", "captured", "cached"].filter((flag) => step[flag]);
  const distances = (step.cache ?? []).filter((d) => typeof d.distance === "number").map((d) => `distance ${d.distance.toPrecision(3)}`);
  const compiling = step.compile_ms > 0 ? [`${duration(step.compile_ms)} compiling`] : [];
  return [`${name}, step ${index + 1}: ${duration(step.ms)}`, `${number(step.model_calls, 0)} model calls`, step.network, ...flags, ...compiling, ...distances].filter(Boolean).join(", ");
}

export function stepsChart(items, onHover) {
  const longest = Math.max(1, ...items.map((item) => item.run.steps.length));
  const every = items.flatMap((item) => item.run.steps);
  // A first step can be a thousand times the others, and would flatten them.
  const scaled = every.some(isSteady) ? every.filter(isSteady) : every;
  const axis = valueAxis(scaled.reduce((top, step) => Math.max(top, step.ms), 0) * 1.15, "ms a step");
  const x = (index) => across(longest === 1 ? 0.5 : index / (longest - 1));
  const numbers = Array.from({ length: longest }, (_, i) => i).filter((i) => i === 0 || (i + 1) % Math.ceil(longest / 6) === 0);

  const lines = items.map(({ run, name, colour, dashed }) => {
    const paint = { stroke: colour, "stroke-width": 1.6, "stroke-dasharray": dashed && "4 3" };
    const pointsOf = (network) => run.steps.flatMap((step, i) => (isSteady(step) && step.network === network ? `${x(i)},${axis.y(step.ms)}` : []));
    const stretches = [...new Set(run.steps.map((step) => step.network))].map((network) => line(pointsOf(network), paint));
    const marks = run.steps.map((step, i) => {
      const text = describe(name, step, i);
      const shapes = at(x(i), axis.y(step.ms), mark(step, step.ms > axis.top, colour, longest > 60 ? 1 : 2.2), svg("circle", { r: 7, fill: "transparent" }));
      return svg("g", { class: "dyno-step", onpointerenter: () => onHover(text) }, svg("title", {}, text), shapes);
    });
    return svg("g", { class: "dyno-series" }, stretches, marks);
  });
  return plot("Time of each step", axis.parts, numbers.map((i) => underAxis(x(i), String(i + 1))), underAxis(across(0.5), "step", 1), lines);
}
