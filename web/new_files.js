// Once a prompt has saved a model, a calibration, a preset or a capture, the nodes that open those list it.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const OUTPUTS = ["dyno_saved", "dyno_calibration", "dyno_preset", "dyno_capture"];

export function listNewFiles() {
  const seen = new Set(); // a node that comes from the server's cache names its file again
  let listed = 0;
  api.addEventListener("executed", ({ detail: { output } }) => {
    for (const { subfolder, filename } of OUTPUTS.flatMap((key) => output?.[key] ?? [])) seen.add(`${subfolder}/${filename}`);
  });
  const atTheEnd = () => {
    if (seen.size > listed) (app.reloadNodeDefs ?? app.refreshComboInNodes).call(app).catch(reportError);
    listed = seen.size;
  };
  for (const event of ["execution_success", "execution_error", "execution_interrupted"]) api.addEventListener(event, atTheEnd);
}
