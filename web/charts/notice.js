// What a view says above its content about the workflow's last prompt, so that an old result never passes for a new one.

import { el, note } from "./dom.js";

const ENDINGS = {
  silent: "The server does not answer.",
  failed: "The last run failed",
  cancelled: "The last run was cancelled.",
  refused: "The last run was refused before it started.",
  lost: "The server stopped during the last run, or no longer knows of it.",
  success: "This node took no part in the last run.",
};

export const ending = ({ state, reason }) => (state === "failed" ? `${ENDINGS.failed}${reason ? ` in ${reason}` : "."}` : ENDINGS[state]);

export const notice = (text, showsEarlier) =>
  text && el("div", { class: "dyno-notice", role: "status" }, el("p", {}, text), showsEarlier && el("p", {}, el("b", {}, "Below is an earlier run.")));

const progressOf = ({ text, share, tried }) =>
  el(
    "div",
    { class: "dyno-progress", role: "status" },
    el("p", {}, el("b", {}, text)),
    el("progress", { value: share }),
    tried.map((text) => note(text)),
  );

// For a node that works for long: how far it has come, or else its result under a notice.
export const progressOrResult = ({ progress, fresh }, status, showsEarlier, result) =>
  el("div", {}, progress && !fresh ? progressOf(progress) : [notice(status, showsEarlier), result]);
