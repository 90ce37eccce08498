import { app } from "../../scripts/app.js";

// Every node of the open workflow by the id that it runs under, with the subgraphs' nodes that lead to it.
// A subgraph that is used twice gives its nodes two ids.
export function nodesById(graph = app.rootGraph, hosts = [], found = new Map()) {
  for (const node of graph?.nodes ?? []) {
    found.set([...hosts, node].map(({ id }) => id).join(":"), { node, hosts });
    if (node.subgraph) nodesById(node.subgraph, [...hosts, node], found);
  }
  return found;
}
