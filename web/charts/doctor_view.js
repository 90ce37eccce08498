import { el, note } from "./dom.js";
import { ending, progressOrResult } from "./notice.js";
import { panel } from "./style.js";

const cells = (line) => line.split("|").slice(1, -1).map((cell) => cell.trim());

function table([titles, , ...rows]) {
  const row = (tag) => (line) => el("tr", { "data-verdict": cells(line)[1] }, cells(line).map((cell) => el(tag, {}, cell)));
  return el("table", { class: "dyno-doctor" }, el("thead", {}, row("th")(titles)), el("tbody", {}, rows.map(row("td"))));
}

function part(text) {
  const lines = text.trim().split("\n");
  if (lines[0].startsWith("|")) return table(lines);
  return lines.map((line) => (line.startsWith("- ") ? el("p", { class: "dyno-finding" }, line.slice(2)) : note(line)));
}

// A page that is served over plain HTTP from another machine has no clipboard, so there the text is shown to select.
function copyButton(text) {
  const copy = ({ target }) =>
    Promise.resolve()
      .then(() => navigator.clipboard.writeText(text))
      .then(
        () => (target.textContent = "Copied"),
        () => target.replaceWith(el("textarea", { readonly: "", rows: 6, style: "width:100%" }, text)),
      );
  return el("div", { class: "dyno-line" }, el("button", { onclick: copy }, "Copy for a bug report"));
}

function report(text) {
  const [summary, ...rest] = text.split("\n\n");
  const [verdict, remedy] = summary.split("\n");
  // What an earlier release left in the browser begins with its table.
  const top = verdict.startsWith("|") ? part(summary) : [el("p", { class: "dyno-verdict" }, el("b", {}, verdict)), el("p", {}, remedy)];
  return [top, copyButton(text), rest.map(part)];
}

// Dyno Doctor's Markdown, which is tables and lines with an empty line between them.
export class DoctorView {
  constructor() {
    this.root = panel();
    this.show([]);
  }

  show(entries, _, news = {}) {
    const text = entries.at(-1)?.lines?.join("\n");
    const status = news.state && !news.fresh && (news.state === "running" ? "Checking, for about a minute…" : ending(news));
    const parts = text ? report(text) : !status && note("Run the workflow to check this machine.");
    this.root.replaceChildren(progressOrResult(news, status, Boolean(text), parts));
  }
}
