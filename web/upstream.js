// A short stamp of all that a node's result depends on, so that a result can be marked as old after an edit.

import { app } from "../../scripts/app.js";

// A seed may change by itself after each run, and the frontend adds widgets of its own for previews.
const counts = ({ name, serialize, options }) => serialize !== false && options?.serialize !== false && !/seed$/.test(name);

// The node with that id, and the subgraphs' nodes that it lies in.
function along(id) {
  let graph = app.rootGraph;
  return id.split(":").flatMap((part) => {
    const node = graph?.getNodeById(part);
    graph = node?.subgraph;
    return node ?? [];
  });
}

export function stampOf(id) {
  const [nodes, facts] = [new Set(along(id)), []];
  for (const node of nodes) {
    const links = (node.inputs ?? []).flatMap((input, slot) => (input.link == null ? [] : [[input.name, node.getInputNode(slot), node.getInputLink(slot)?.origin_slot]]));
    for (const other of [...links.map(([, origin]) => origin), ...(node.subgraph?.nodes ?? [])]) if (other) nodes.add(other);
    facts.push([node.type, node.mode, (node.widgets ?? []).filter(counts).map(({ value }) => value), links.map(([name, origin, slot]) => [name, origin?.id, slot])]);
  }
  return [...JSON.stringify(facts)].reduce((hash, letter) => (Math.imul(hash, 31) + letter.codePointAt(0)) | 0, 0);
}
