// Which report files belong to which node of which workflow. Kept in the browser, so that charts survive a
// tab switch and a reload, and never end up in a workflow or a prompt.

const STORAGE_KEY = "dyno.runs";
const KEPT_RUNS = 8; // one for each colour
const KEPT_NODES = 100;

function load() {
  try {
    return new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? []);
  } catch {
    return new Map();
  }
}

let records = load();

export const recordOf = (workflow, node) => records.get(`${workflow}/${node}`) ?? { files: [], dropped: [], state: {} };

export function update(workflow, node, change) {
  const key = `${workflow}/${node}`;
  const record = recordOf(workflow, node);
  change(record);
  records = new Map([...records, ...load()]); // another browser tab may have written since
  records.delete(key);
  records.set(key, record);
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...records].slice(-KEPT_NODES)));
  } catch {
    // Storage is full or forbidden. The charts then last until the page is reloaded.
  }
}

// The frontend offers a node's last result again and again, so what was dropped must be remembered too.
export function drop(record, files) {
  record.files = record.files.filter((file) => !files.includes(file));
  record.dropped = [...record.dropped, ...files].slice(-4 * KEPT_RUNS);
  for (const marks of [record.state.names, record.state.hidden]) {
    for (const key of Object.keys(marks ?? {})) if (files.includes(key.split("#")[0])) delete marks[key];
  }
}

export function remember(output) {
  const [origin] = output?.dyno_origin ?? [];
  for (const { filename } of origin ? output.dyno_report : []) {
    const { files, dropped } = recordOf(origin.workflow, origin.node);
    if (files.includes(filename) || dropped.includes(filename)) continue;
    update(origin.workflow, origin.node, (record) => {
      record.files.push(filename);
      record.state.selected = null;
      const unpinned = record.files.filter((file) => !record.state.pinned?.startsWith(file));
      drop(record, unpinned.slice(0, Math.max(0, record.files.length - KEPT_RUNS)));
    });
  }
}
