// What a view says above its content about the workflow's last prompt, so that an old result never passes for a new one.

import { el } from "./dom.js";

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
