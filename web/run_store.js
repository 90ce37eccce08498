// What each node of each workflow has to show, and the prompts that are still to report. Kept in the browser, so
// that it survives a tab switch and a reload, and never ends up in a workflow or a prompt.
//
// A workflow is known by its id and its path together. Copies of one template share an id, and unsaved
// workflows take each other's paths.

export const STORAGE_KEY = "dyno.workflows";
const BY_ID_ALONE = "dyno.runs"; // as earlier releases kept them
export const KEPT_RUNS = 10; // five a side settle most comparisons
const KEPT_WORKFLOWS = 100;

let unsaved = null;

function stored(key) {
  try {
    return [...JSON.parse(localStorage.getItem(key))];
  } catch {
    return [];
  }
}

// Read anew each time, since another browser tab may have written.
const load = () => unsaved ?? stored(STORAGE_KEY);

function save(workflows) {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(workflows.slice(-KEPT_WORKFLOWS)));
    unsaved = null;
  } catch {
    unsaved = workflows; // storage is full or forbidden, so they last until the page is reloaded
  }
}

const matches = (workflow, { id, path }) => workflow.id === id && workflow.path === path;

export const recordOf = (workflow, node) => (workflow.nodes[node] ??= { files: [], dropped: [], state: {} });

export const read = (identity) => load().find((workflow) => matches(workflow, identity)) ?? { ...identity, nodes: {}, pending: [] };

export function edit(identity, change) {
  const workflow = read(identity);
  change(workflow);
  save([...load().filter((other) => !matches(other, identity)), workflow]);
}

export const pendingPrompts = () => [...new Set(load().flatMap((workflow) => workflow.pending.map((prompt) => prompt.id)))];

// A prompt has two owners if its workflow was saved under a new name while it waited.
export function editOwners(id, change) {
  for (const owner of load()) {
    if (owner.pending.some((prompt) => prompt.id === id)) edit(owner, (workflow) => change(workflow, workflow.pending.find((prompt) => prompt.id === id)));
  }
}

export const forget = (path) => save(load().filter((workflow) => workflow.path !== path));

export function rename(from, to) {
  if (from !== to) save(load().flatMap((workflow) => (workflow.path === to ? [] : workflow.path === from ? { ...workflow, path: to } : workflow)));
}

export const copy = (from, to) => edit(to, (workflow) => Object.assign(workflow, structuredClone(read(from)), to));

// The first workflow to be opened with that id takes them.
export function adoptOlderRecords(identity) {
  const older = stored(BY_ID_ALONE);
  const ours = older.filter(([key]) => key.startsWith(`${identity.id}/`));
  if (!ours.length) return;
  edit(identity, (workflow) => ours.forEach(([key, record]) => (workflow.nodes[key.split("/").at(-1)] ??= record)));
  localStorage.setItem(BY_ID_ALONE, JSON.stringify(older.filter((item) => !ours.includes(item))));
}

// The frontend offers a node's last result again and again, so what was dropped must be remembered too.
export function drop(record, files) {
  record.files = record.files.filter((file) => !files.includes(file));
  record.dropped = [...record.dropped, ...files].slice(-4 * KEPT_RUNS);
  for (const marks of [record.state.names, record.state.hidden]) {
    for (const key of Object.keys(marks ?? {})) if (files.includes(key.split("#")[0])) delete marks[key];
  }
}

// What was cleared can be brought back, until the next Clear or until new runs have taken all its room.
export function clear(record) {
  record.cleared = structuredClone({ files: record.files, state: record.state });
  drop(record, record.files);
  record.state = {};
}

// Runs that came meanwhile stay, as the newest.
export function unclear(record) {
  if (!record.cleared) return;
  const [{ files, state }, since] = [record.cleared, record.files];
  const marks = ["names", "hidden"].map((key) => [key, { ...state[key], ...record.state[key] }]);
  Object.assign(record, { files, state: { ...state, ...Object.fromEntries(marks) }, dropped: record.dropped.filter((file) => !files.includes(file)), cleared: null });
  for (const file of since) addFile(record, file);
}

export function addFile(record, file) {
  if (!record.files.includes(file)) record.state.selected = null;
  record.files = [...record.files.filter((other) => other !== file), file];
  const unpinned = record.files.filter((other) => !record.state.pinned?.startsWith(other));
  drop(record, unpinned.slice(0, Math.max(0, record.files.length - KEPT_RUNS)));
  if (record.files.length >= KEPT_RUNS) record.cleared = null;
}
