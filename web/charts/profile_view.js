import { attentionChart } from "./attention_chart.js";
import { findingList, headline, networks, speedUpChoices, stepSpread, streaming, whereTimeWent } from "./breakdown.js";
import { COLOURS, download, el, jsonButton, note, section } from "./dom.js";
import { asPng, asReport } from "./downloads.js";
import { kernelView } from "./kernel_view.js";
import { ending, notice } from "./notice.js";
import { redraw } from "./redraw.js";
import { results } from "./result_view.js";
import { runList } from "./run_list.js";
import { STEP_KEY, stepsChart } from "./steps_chart.js";
import { panel } from "./style.js";

const partOf = (run) => run.sampler_node?.id;
const partName = (run) => run.sampler_node && `${run.sampler_node.title} #${run.sampler_node.id}`;

// The Profiler's charts. The node and the HTML report both show this view.
export class ProfileView {
  constructor({ onChange, onClear, onUnclear, fileUrl, mostRuns }) {
    Object.assign(this, { onChange, onClear, onUnclear, fileUrl, mostRuns, root: panel() });
    this.show([], {});
  }

  // Entries are { key, report, place }, oldest first; a report that could not be fetched has a `problem`.
  // `news` is of the workflow's last prompt, and a page that stands alone has none.
  show(entries, state = this.state, news = {}) {
    Object.assign(this, { entries, state, news });
    const items = this.items();
    const report = entries.at(-1)?.report;
    const others = (report?.results ?? []).map((result) => section([`Node ${result.node}`, result.variant].filter(Boolean).join(" · "), results(result, this.fileUrl)));
    const charts = () => (items.length > 0 ? this.charts(items) : el("p", {}, this.undoButton()));
    redraw(this.root, () => el("div", {}, this.status(items, others.length > 0), charts(), others));
  }

  undoButton() {
    return this.news.cleared && el("button", { onclick: this.onUnclear }, "Bring back the cleared runs");
  }

  status(items, hasResults) {
    const { state, fresh = true } = this.news;
    const { report, problem } = this.entries.at(-1) ?? {};
    const current = (fresh || !state) && report?.runs.length > 0;
    const say = (text) => notice(text, items.length > 0 && !current);
    if (state === "running") return say(fresh ? "Measuring…" : "Running…");
    if (state && !(fresh && (state === "success" || (state === "lost" && report?.status === "success")))) return say(ending(this.news));
    if (problem) return say(problem);
    if (!report) return note("Run the workflow to see what each step costs.");
    if (report.status === "running") return say("The server could not finish the report. Its output folder may be full or read-only.");
    if (report.status !== "success") return say("The prompt stopped before it finished.");
    return !current && !hasResults && say("Nothing was sampled with this model.");
  }

  // A run keeps its pen for as long as it is listed. Beyond the last colour, lines are dashed.
  pens(runs) {
    const pens = (this.state.pens ??= {});
    for (const key of Object.keys(pens)) if (!this.entries.some((entry) => key.startsWith(`${entry.key}#`))) delete pens[key];
    const unassigned = runs.filter(({ key }) => !(key in pens));
    for (const { key, run } of unassigned) {
      const taken = new Set(Object.values(pens));
      let pen = Number.isInteger(run.display?.pen) && run.display.pen > 0 ? run.display.pen : 0;
      while (taken.has(pen)) pen++;
      pens[key] = pen;
    }
    if (unassigned.length) this.onChange?.(this.state);
    return pens;
  }

  items() {
    const runs = this.entries.flatMap((entry) => (entry.report?.runs ?? []).map((run, i) => ({ entry, run, key: `${entry.key}#${i}` })));
    const pens = this.pens(runs);
    const severalParts = new Set(runs.map(({ run }) => partOf(run)).filter(Boolean)).size > 1;
    const items = runs.map(({ entry: { report, place }, run, key }) => {
      const time = new Date(run.started_at).toLocaleTimeString([], { hour12: false });
      const machines = report.machines ?? {};
      const where = Object.keys(machines).length > 1 ? run.machine : place;
      const name = this.state.names?.[key] || run.display?.name || [run.label, run.cold && "cold", severalParts && partName(run), where, time].filter(Boolean).join(" · ");
      const environment = run.environment ?? machines[run.machine] ?? report.environment;
      const pen = { pen: pens[key], colour: COLOURS[pens[key] % COLOURS.length], dashed: pens[key] >= COLOURS.length };
      return { key, run, report, name, place, part: partOf(run), environment, ...pen, hidden: this.state.hidden?.[key] };
    });
    for (const item of items) {
      const { prompt_id, label } = item.run;
      item.siblings = prompt_id ? items.filter((other) => other.run.prompt_id === prompt_id && other.run.label === label && other.report === item.report) : [item];
      item.nodes = item.siblings.findLast(({ run }) => run.nodes.length)?.run.nodes ?? []; // only a prompt's last runs list them
    }
    return items;
  }

  charts(items) {
    const visible = items.filter((item) => !item.hidden);
    const drawn = visible.filter(({ run }) => run.steps.length);
    const selected = items.find((item) => item.key === this.state.selected) ?? items.at(-1);
    const { run } = selected;
    const readout = note(stepSpread(run.statistics));
    const change = (edit) => {
      edit(this.state);
      this.onChange?.(this.state);
      this.show(this.entries, this.state, this.news);
    };
    const key = el("div", { class: "dyno-key dyno-note dyno-small" }, STEP_KEY.map((text) => el("span", {}, text)));
    const buttons = [
      visible.length > 0 && jsonButton(asReport(visible)),
      drawn.length > 0 && el("button", { onclick: async () => download("dyno-steps.png", await asPng(drawn, getComputedStyle(this.root))) }, "PNG"),
      this.onClear && el("button", { onclick: this.onClear }, "Clear"),
      this.undoButton(),
    ];
    return [
      headline(selected, items.length > 1),
      drawn.length > 0 && section("Steps", stepsChart(drawn, (text) => (readout.textContent = text)), key, readout),
      networks(run),
      runList(items, selected, this.state, change, this.mostRuns),
      el("div", { class: "dyno-line" }, buttons),
      whereTimeWent(selected),
      speedUpChoices(run),
      streaming(run),
      attentionChart(run),
      findingList(run),
      kernelView(run, this.fileUrl),
    ];
  }
}
