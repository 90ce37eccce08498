// Elements are only ever given text as text, so a label or a kernel's name cannot become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Okabe and Ito's colours, which stay apart for colour-blind readers. Grey stands in for their black.
export const COLOURS = ["#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#c7b800", "#8c8c8c"];

// JSON has no NaN, so a figure that went wrong is null, as is one that was not measured.
export const known = (value) => Number.isFinite(value);

export function duration(ms) {
  if (!known(ms)) return "–";
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 0.1 ? 4 : ms < 10 ? 2 : 1)} ms`;
}

export const number = (value, digits = 2, unit = "") => (known(value) ? value.toFixed(digits) + unit : "–");

export const gibibytes = (bytes) => number(known(bytes) ? bytes / 2 ** 30 : null, 2, " GiB");

export const byteSize = (bytes) => (known(bytes) && bytes < 2 ** 30 / 10 ? number(bytes / 2 ** 20, 1, " MiB") : gibibytes(bytes));

export const swatch = (colour, dashed) =>
  el("i", { class: "dyno-swatch", style: `background:${dashed ? `repeating-linear-gradient(90deg, ${colour} 0 4px, transparent 0 6px)` : colour}` });

export const section = (title, ...children) => el("section", {}, el("h4", {}, title), children);

export const note = (text) => text && el("p", { class: "dyno-note" }, text);

// Round numbers from zero to at least `top`.
export function ticks(top) {
  const unit = 10 ** Math.floor(Math.log10((top || 1) / 4));
  const step = [1, 2, 5, 10].map((n) => n * unit).find((n) => n * 4 >= (top || 1));
  return Array.from({ length: Math.ceil((top || 1) / step) + 1 }, (_, i) => Number((i * step).toPrecision(6)));
}

export const column = (title, key, show, wide) => ({ title, value: (row) => row[key], show, wide });

// Columns are { title, value, show, wide }. A click on a title sorts by that column.
export function sortableTable(columns, rows, classOf) {
  const body = el("tbody");
  const cell = (column, row) => {
    const text = column.show ? column.show(column.value(row), row) : String(column.value(row) ?? "–");
    return el("td", { class: column.wide && "dyno-wide", title: column.wide && text, "data-title": column.title }, text);
  };
  const draw = (ordered) => body.replaceChildren(...ordered.map((row) => el("tr", { class: classOf?.(row) }, columns.map((c) => cell(c, row)))));
  let sorted = null;
  const sort = (column) => {
    const sign = sorted === column ? 1 : -1;
    sorted = sorted === column ? null : column;
    draw([...rows].sort((a, b) => sign * ((column.value(a) ?? -Infinity) > (column.value(b) ?? -Infinity) ? 1 : -1)));
  };
  draw(rows);
  const titles = columns.map((column) => el("th", { class: column.wide && "dyno-wide", onclick: () => sort(column) }, column.title));
  return el("table", { class: columns.length > 2 && "dyno-columns" }, el("thead", {}, el("tr", {}, titles)), body);
}

export function download(name, blob) {
  const link = el("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10000);
}

export const jsonButton = (report) =>
  el("button", { onclick: () => download("dyno-report.json", new Blob([JSON.stringify(report)], { type: "application/json" })) }, "JSON");
