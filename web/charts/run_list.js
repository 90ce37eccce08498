import { leadingFigure } from "./breakdown.js";
import { el, swatch } from "./dom.js";
import { againstPinned } from "./pinned.js";

// `change` is given a function that edits the view's state.
export function runList(items, selected, state, change, mostRuns) {
  const pinned = items.find((item) => item.key === state.pinned);
  const toggle = (text, pressed, edit) => el("button", { "aria-pressed": String(pressed), onclick: () => change(edit) }, text);
  return items.map((item) => {
    const { key, run } = item;
    const rename = ({ target }) => target.dataset.replaced || target.value === item.name || change((s) => (s.names = { ...s.names, [key]: target.value }));
    const onkeydown = (event) => (event.stopPropagation(), event.key === "Enter" && event.target.blur());
    const [figure, meaning] = leadingFigure(run);
    return el(
      "div",
      { class: "dyno-run", "aria-current": String(item === selected) },
      el(
        "div",
        { class: "dyno-line" },
        swatch(item.colour, item.dashed),
        el("input", { value: item.name, title: item.name, "aria-label": "Name of this run", "data-field": key, onblur: rename, onkeydown }),
        el(
          "span",
          { class: "dyno-actions" },
          el("span", { title: meaning }, run.status === "success" ? figure : run.status),
          items.length > 1 && [
            toggle("details", item === selected, (s) => (s.selected = key)),
            toggle("pin", item === pinned, (s) => (s.pinned = item === pinned ? null : key)),
            toggle("hide", Boolean(item.hidden), (s) => (s.hidden = { ...s.hidden, [key]: !item.hidden })),
          ],
        ),
      ),
      pinned && againstPinned(pinned, item, items, mostRuns),
    );
  });
}
