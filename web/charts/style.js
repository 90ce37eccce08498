import { el } from "./dom.js";
import { holdDuringClicks } from "./redraw.js";

// ComfyUI's theme variables where there are any, and the browser's own colours in the HTML report.
const CSS = `
.dyno { --ink: var(--input-text, CanvasText); --paper: var(--comfy-menu-bg, Canvas);
  --faint: color-mix(in srgb, var(--ink) 72%, var(--paper)); --rule: color-mix(in srgb, var(--ink) 18%, var(--paper));
  color: var(--ink); background: var(--paper); font: 12px/1.4 system-ui, sans-serif; box-sizing: border-box;
  padding: 8px 10px; border-radius: 6px; user-select: text; overflow-wrap: anywhere; container-type: inline-size; }
.dyno-frame { position: relative; min-height: var(--dyno-height); height: 100%; width: 100%; flex: 1; outline: none; }
.dyno-frame > .dyno { position: absolute; inset: 0; overflow: hidden auto; }
:has(> .dyno-beside) { min-height: 0 !important; flex-basis: auto !important; }
.dyno-beside > .dyno { padding: 8px 12px; }
.dyno h4 { margin: 10px 0 3px; font-size: 12px; font-weight: 600; }
.dyno p { margin: 2px 0; }
.dyno-note { color: var(--faint); }
.dyno-small { font-size: 11px; }
.dyno-notice { border-left: 3px solid #d55e00; padding-left: 7px; margin-bottom: 6px; }
.dyno img, .dyno progress { display: block; width: 100%; }
.dyno-plot svg { overflow: visible; }
.dyno button, .dyno a.dyno-button { font: inherit; color: inherit; background: none; border: 1px solid var(--rule);
  border-radius: 4px; padding: 0 6px; cursor: pointer; white-space: nowrap; text-decoration: none; }
.dyno button[aria-pressed="true"] { background: var(--ink); color: var(--paper); }
.dyno input { font: inherit; color: inherit; background: none; border: 0; padding: 0; flex: 1 1 130px; width: 0; text-overflow: ellipsis; }
.dyno-tiles { display: flex; flex-wrap: wrap; gap: 2px 18px; color: var(--faint); }
.dyno-tiles b { display: block; font-size: 16px; color: var(--ink); }
.dyno-line { display: flex; flex-wrap: wrap; align-items: center; gap: 2px 5px; margin: 3px 0; }
.dyno-actions { display: flex; flex-wrap: wrap; align-items: center; gap: 5px; white-space: nowrap; }
.dyno-run { border-left: 3px solid transparent; padding-left: 4px; }
.dyno-run[aria-current="true"] { border-color: var(--faint); }
.dyno-swatch { display: inline-block; flex: none; width: 10px; height: 10px; border-radius: 2px; margin-right: 4px; }
.dyno-bar { display: flex; height: 18px; gap: 1px; border-radius: 3px; overflow: hidden; }
.dyno-key { display: flex; flex-wrap: wrap; gap: 0 12px; margin-top: 3px; }
.dyno-maps { display: grid; grid-template-columns: repeat(auto-fit, minmax(190px, 1fr)); gap: 4px 32px; }
.dyno-ramp { display: inline-block; width: 48px; height: 8px; margin: 0 4px; }
.dyno-finding { border-left: 3px solid #e69f00; padding-left: 7px; margin: 6px 0; }
.dyno table { width: 100%; border-collapse: collapse; margin-top: 4px; font-variant-numeric: tabular-nums; }
.dyno th { cursor: pointer; color: var(--faint); font-weight: 400; }
.dyno td, .dyno th { padding: 1px 4px; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--rule); }
.dyno .dyno-wide { text-align: left; max-width: 0; width: 32%; overflow: hidden; text-overflow: ellipsis; }
.dyno .dyno-variants .dyno-wide { white-space: normal; }
.dyno-variants td[data-title="speed-up"] { white-space: normal; overflow-wrap: normal; }
.dyno .dyno-doctor :is(td, th) { text-align: left; white-space: normal; overflow-wrap: normal; cursor: auto; }
.dyno-doctor [data-verdict="unavailable"] { color: var(--faint); }
.dyno-doctor [data-verdict="failed"] { background: color-mix(in srgb, #d55e00 22%, var(--paper)); }
.dyno .dyno-winner { font-weight: 700; background: color-mix(in srgb, #009e73 22%, var(--paper)); }
.dyno-abreast { display: flex; flex-wrap: wrap; gap: 0 16px; }
.dyno-abreast > section { flex: 1 1 210px; min-width: 0; }
.dyno-abreast > section:has(.dyno-pictures) { flex: 3 1 430px; }
.dyno-pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(104px, 1fr)); gap: 6px; }
.dyno-verdict { font-size: 14px; }
.dyno figure { margin: 0; display: grid; grid-row: span 2; grid-template-rows: subgrid; gap: 2px; }
/* Too narrow for columns: each row becomes a few lines, and each figure carries its title. */
@container (width < 480px) {
  .dyno .dyno-columns, .dyno-columns tbody, .dyno-columns thead { display: block; }
  .dyno-columns tr { display: flex; flex-wrap: wrap; padding: 2px 0; border-bottom: 1px solid var(--rule); }
  .dyno .dyno-columns :is(td, th) { border: 0; padding: 0 8px 0 0; text-align: left; white-space: normal; max-width: none; width: auto; }
  .dyno .dyno-columns td:first-child { width: 100%; font-weight: 600; }
  .dyno .dyno-columns td.dyno-wide[title]:not(.dyno-variants *) { white-space: nowrap; }
  .dyno-columns td:empty { display: none; }
  .dyno-columns td:not(:first-child)::before { content: attr(data-title) " "; color: var(--faint); }
  .dyno-columns thead tr::before { content: "sort by"; padding-right: 8px; }
}
.dyno summary { cursor: pointer; margin-top: 4px; }
`;

export function panel() {
  if (!document.getElementById("dyno-style")) document.head.append(el("style", { id: "dyno-style" }, CSS));
  const root = el("div", { class: "dyno" });
  holdDuringClicks(root);
  return root;
}
