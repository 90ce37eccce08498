// What a view shows, with its names and colours, as a file.

import { leadingFigure, stepSpread } from "./breakdown.js";
import { download, el, svg } from "./dom.js";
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

function wrapped(pen, text, width) {
  const lines = [""];
  for (const letter of [...text].slice(0, 400)) {
    const [line, space] = [lines.at(-1), lines.at(-1).lastIndexOf(" ")];
    if (pen.measureText(line + letter).width <= width) lines[lines.length - 1] += letter;
    else lines.splice(-1, 1, ...(space > 2 ? [line.slice(0, space), line.slice(space + 1) + letter] : [line, letter]));
  }
  return lines.slice(0, 4);
}

// A comparison's pictures with their names, which the browser prints since it has a font for every script.
async function namedSheet(url, rows, tile) {
  const picture = Object.assign(new Image(), { src: url });
  await picture.decode();
  const [width, height] = tile ?? [picture.width / rows.length, picture.height];
  const canvas = document.createElement("canvas");
  const [pen, size] = [canvas.getContext("2d"), Math.max(12, Math.floor(width / 24))];
  const font = (pen.font = `${size}px system-ui, sans-serif`);
  const captions = rows.map(({ name }) => wrapped(pen, name, width - 8));
  Object.assign(canvas, { width: picture.width, height: height + 1.3 * size * Math.max(...captions.map((lines) => lines.length)) + 8 });
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(picture, 0, 0, picture.width, height, 0, 0, picture.width, height);
  Object.assign(pen, { font, fillStyle: "black", textBaseline: "top" });
  captions.forEach((lines, column) => lines.forEach((line, row) => pen.fillText(line, column * width + 4, height + 4 + 1.3 * size * row)));
  return new Promise((resolve) => canvas.toBlob(resolve));
}

export const sheetButton = (...sheet) => el("button", { onclick: async () => download("dyno-pictures.png", await namedSheet(...sheet)) }, "PNG");
