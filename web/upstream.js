// A short stamp of all that a node's result depends on, so that a result can be marked as old after an edit.

import { nodesById } from "./graph_nodes.js";

// A seed may change by itself after each run, and the frontend adds widgets of its own for previews.
const counts = ({ name, serialize, options }) => serialize !== false && options?.serialize !== false && !/seed$/.test(name);

export function stampOf(id) {
  const { node: own, hosts = [] } = nodesById().get(id) ?? {};
  const [nodes, facts] = [new Set(own ? [...hosts, own] : []), []];
  for (const node of nodes) {
    const links = (node.inputs ?? []).flatMap((input, slot) => (input.link == null ? [] : [[input.name, node.getInputNode(slot), node.getInputLink(slot)?.origin_slot]]));
    for (const other of [...links.map(([, origin]) => origin), ...(node.subgraph?.nodes ?? [])]) if (other) nodes.add(other);
    facts.push([node.type, node.mode, (node.widgets ?? []).filter(counts).map(({ value }) => value), links.map(([name, origin, slot]) => [name, origin?.id, slot])]);
  }
  return [...JSON.stringify(facts)].reduce((hash, letter) => (Math.imul(hash, 31) + letter.codePointAt(0)) | 0, 0);
}
