// What 8bit and sparse attention did: two maps, with a row for each layer and a column for each step.

import { COLOURS, el, known, note, number, section, svg, swatch } from "./dom.js";

const EXACT_COLOUR = COLOURS[7];
const FAINTEST = 0.12;

const asPercent = (share, digits) => number(known(share) ? 100 * share : null, digits, "%");

function attentionCell(layer, step) {
  const what = layer.kernel[step] === "exact" ? "exact attention" : `${asPercent(layer.density[step], 0)} of the blocks, ${asPercent(layer.error[step], 1)} off, ${layer.kernel[step]}`;
  return `${layer.name}, step ${step + 1}: ${what}`;
}

function attentionMap(layers, key, top, colour, onHover) {
  const steps = layers[0].kernel.length;
  const cells = layers.flatMap((layer, row) =>
    layer.kernel.map((kernel, step) => {
      if (!kernel) return null;
      const exact = kernel === "exact";
      const paint = exact ? { fill: EXACT_COLOUR } : { fill: colour, "fill-opacity": FAINTEST + (1 - FAINTEST) * Math.min(1, layer[key][step] / top) };
      return svg("rect", { x: step, y: row, width: 1, height: 1, class: exact && "dyno-exact", onpointerenter: () => onHover(attentionCell(layer, step)), ...paint });
    }),
  );
  const size = { viewBox: `0 0 ${steps} ${layers.length}`, preserveAspectRatio: "none", width: "100%", height: Math.min(160, 12 * layers.length) };
  const ramp = el("i", { class: "dyno-ramp", style: `background:linear-gradient(90deg, color-mix(in srgb, ${colour} ${100 * FAINTEST}%, transparent), ${colour})` });
  return el(
    "div",
    {},
    el("p", { class: "dyno-note dyno-small" }, `${key}: 0`, ramp, asPercent(top, key === "error" ? 1 : 0)),
    svg("svg", { ...size, style: "display:block", "shape-rendering": "crispEdges", role: "img", "aria-label": `Attention's ${key} by layer and step` }, cells),
  );
}

export function attentionChart({ settings }) {
  const { backend, max_error, density, measured } = settings.attention ?? {};
  const layers = measured?.layers ?? [];
  const [densities, errors] = ["density", "error"].map((key) => layers.flatMap((layer) => layer[key].filter(known)));
  if (!errors.length) return null;
  const worst = errors.reduce((a, b) => Math.max(a, b));
  const mean = densities.reduce((a, b) => a + b) / densities.length;
  const limit = known(density) ? "The density is fixed, so no limit holds." : `The limit is ${asPercent(max_error, 1)}.`;
  const again = measured.misses > 0 ? ` Results over it, which were computed again: ${measured.misses}.` : "";
  const readout = note("Point at a cell for its figures.");
  const onHover = (text) => (readout.textContent = text);
  const key = [`down: ${layers[0].name} to ${layers.at(-1).name}`, `across: steps 1 to ${layers[0].kernel.length}`, [swatch(EXACT_COLOUR), "exact"], "blank: not run"];
  return section(
    `Attention: ${backend}, ${asPercent(mean, 0)} of the blocks`,
    el("p", {}, `The largest measured error is ${asPercent(worst, 1)}. ${limit}${again}`),
    el("div", { class: "dyno-maps" }, attentionMap(layers, "density", 1, COLOURS[4], onHover), attentionMap(layers, "error", Math.max(worst, max_error), COLOURS[5], onHover)),
    el("div", { class: "dyno-key dyno-note dyno-small" }, key.map((text) => el("span", {}, text))),
    readout,
  );
}
