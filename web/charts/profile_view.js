import { findingList, headline, stepSpread, whereTimeWent } from "./breakdown.js";
import { COLOURS, download, el, jsonButton, note, section } from "./dom.js";
import { kernelView } from "./kernel_view.js";
import { runList } from "./run_list.js";
import { STEP_KEY, chartAsPng, stepsChart } from "./steps_chart.js";
import { panel } from "./style.js";

// The Profiler's charts. The node and the HTML report both show this view.
export class ProfileView {
  constructor({ onChange, onClear, fileUrl }) {
    Object.assign(this, { onChange, onClear, fileUrl, root: panel(), state: {}, entries: [] });
    this.show([]);
  }

  // Entries are { key, report, place, colour }, oldest first; a report that could not be fetched has a `problem`.
  show(entries, state = this.state) {
    Object.assign(this, { entries, state });
    const items = this.items();
    const last = entries.at(-1);
    const unfinished = { running: "Measuring…", stopped: "The prompt stopped before it finished." }[last?.report?.status];
    const status = last?.problem ?? unfinished ?? (items.length ? null : last ? "Nothing was sampled with this model." : "Run the workflow to see what each step costs.");
    const scrolled = this.root.scrollTop;
    this.root.replaceChildren(el("div", {}, note(status), items.length > 0 && this.charts(items)));
    this.root.scrollTop = scrolled;
  }

  items() {
    const runs = this.entries.flatMap((entry) => (entry.report?.runs ?? []).map((run, i) => ({ entry, run, key: `${entry.key}#${i}` })));
    return runs.map(({ entry, run, key }, i) => {
      const time = new Date(run.started_at).toLocaleTimeString([], { hour12: false });
      const machines = entry.report.machines ?? {};
      const where = Object.keys(machines).length > 1 ? run.machine : entry.place;
      const name = this.state.names?.[key] || [run.label, where, time].filter(Boolean).join(" · ");
      const environment = machines[run.machine] ?? entry.report.environment;
      return { key, run, name, environment, colour: COLOURS[i % COLOURS.length], hidden: this.state.hidden?.[key] };
    });
  }

  charts(items) {
    const visible = items.filter((item) => !item.hidden);
    const selected = items.find((item) => item.key === this.state.selected) ?? items.at(-1);
    const { run } = selected;
    const readout = note(stepSpread(run.statistics));
    const chart = stepsChart(visible, (text) => (readout.textContent = text));
    const change = (edit) => {
      edit(this.state);
      this.onChange?.(this.state);
      this.show(this.entries);
    };
    const everything = { ...this.entries.findLast((entry) => entry.report).report, runs: items.map((item) => item.run) };
    const buttons = [
      jsonButton(everything),
      el("button", { onclick: async () => download("dyno-steps.png", await chartAsPng(chart, visible)) }, "PNG"),
      this.onClear && el("button", { onclick: this.onClear }, "Clear"),
    ];
    return [
      headline(run),
      section("Steps", chart, el("p", { class: "dyno-note", style: "white-space:pre-wrap;font-size:10px" }, STEP_KEY), readout),
      runList(items, selected, this.state, change),
      el("div", { class: "dyno-line" }, buttons),
      whereTimeWent(run),
      findingList(run),
      kernelView(run, this.fileUrl),
    ];
  }
}
