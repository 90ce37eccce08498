// The runs that the chart shows, with its names and colours, as a file.

import { leadingFigure, stepSpread } from "./breakdown.js";
import { svg } from "./dom.js";
import { PLOT } from "./plot.js";
import { STEP_KEY, stepsChart } from "./steps_chart.js";

const PNG = { width: 560, scale: 3, row: 30 };

// They may come from several reports, and so from before and after an update.
export function asReport(items) {
  const { report, environment } = items.at(-1);
  const runs = items.map((item) => ({
    ...item.run,
    nodes: item.nodes,
    display: { name: item.name, pen: item.pen, colour: item.colour },
    ...(JSON.stringify(item.environment) === JSON.stringify(environment) ? {} : { environment: item.environment }),
  }));
  return { ...report, environment, prompt_id: items.every((item) => item.report === report) ? report.prompt_id : null, runs };
}

function shortened(pen, text, width) {
  let kept = [...text].slice(0, 200);
  while (kept.length && pen.measureText(`${kept.join("")}…`).width > width) kept.pop();
  return kept.join("") === text ? text : `${kept.join("")}…`;
}

export async function asPng(items, { color, backgroundColor }) {
  const chart = stepsChart(items);
  chart.removeAttribute("style");
  Object.entries({ x: PLOT.left, width: PNG.width - PLOT.left - PLOT.right, overflow: "visible" }).forEach((pair) => chart.setAttribute(...pair));
  const whole = svg("svg", { viewBox: `0 0 ${PNG.width} ${PLOT.height}`, width: PNG.width, height: PLOT.height, style: `color:${color}` }, chart);
  const picture = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(whole).toWellFormed())}` });
  await picture.decode();
  const height = PLOT.height + 30 + PNG.row * items.length;
  const canvas = Object.assign(document.createElement("canvas"), { width: PNG.scale * PNG.width, height: PNG.scale * height });
  const pen = canvas.getContext("2d");
  pen.scale(PNG.scale, PNG.scale);
  pen.fillStyle = backgroundColor;
  pen.fillRect(0, 0, PNG.width, height);
  pen.drawImage(picture, 0, 4, PNG.width, PLOT.height);
  const write = (text, x, y, font) => {
    Object.assign(pen, { font: `${font} sans-serif`, fillStyle: color });
    pen.fillText(shortened(pen, text, PNG.width - x - PLOT.right), x, y);
  };
  write(STEP_KEY.join("    "), PLOT.left, PLOT.height + 16, "10px");
  items.forEach(({ name, colour, dashed, run }, i) => {
    const y = PLOT.height + 36 + PNG.row * i;
    const [figure, meaning] = leadingFigure(run);
    pen.fillStyle = colour;
    for (const [x, width] of dashed ? [[0, 4], [6, 4]] : [[0, 10]]) pen.fillRect(PLOT.left + x, y - 9, width, 10);
    write(name, PLOT.left + 16, y, "bold 11px");
    write(`${run.status === "success" ? "" : `${run.status}; `}${meaning} ${figure}; ${stepSpread(run.statistics)}`, PLOT.left + 16, y + 13, "10px");
  });
  return new Promise((resolve) => canvas.toBlob(resolve));
}
