import { el, note } from "./dom.js";
import { ending, notice } from "./notice.js";
import { panel } from "./style.js";

// The few lines in which a loader or a lever says what it did.
export class StatusView {
  constructor() {
    this.root = panel();
    this.show([]);
  }

  show(entries, _, news = {}) {
    const lines = entries.flatMap(({ place, lines }) => lines.map((line) => el("p", {}, place && `${place}: `, line)));
    const stale = !news.fresh && (lines.length > 0 || news.state === "failed") && ending(news);
    this.root.replaceChildren(el("div", {}, notice(stale, lines.length > 0), news.gain && el("p", { class: "dyno-gain" }, el("b", {}, news.gain)), lines.length ? lines : !stale && note("Not run yet.")));
  }
}
