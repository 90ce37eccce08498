// Takes the user to the nodes that a command has just put in, into a subgraph if need be.

import { app } from "../../scripts/app.js";
import { nodesById } from "./graph_nodes.js";

const BYPASSED = 4;
const READABLE = 0.6; // the frontend leaves text out below 0.57
const SHARE = 0.7; // of the canvas

export const frames = async (count) => {
  while (count--) await new Promise(requestAnimationFrame);
};

export const activeNodes = () => new Map([...nodesById()].filter(([, { node, hosts }]) => [node, ...hosts].every(({ mode }) => mode !== BYPASSED)));

function viewOf(nodes) {
  const { clientWidth, clientHeight } = app.canvas.canvas;
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => [Math.min(...nodes.map(({ pos }) => pos[axis])), Math.max(...nodes.map(({ pos, size }) => pos[axis] + size[axis]))]);
  const scale = Math.min(0.9, (SHARE * clientWidth) / (right - left), (SHARE * clientHeight) / (bottom - top));
  return { scale, offset: [clientWidth / 2 / scale - (left + right) / 2, clientHeight / 2 / scale - (top + bottom) / 2] };
}

// `before` is what `activeNodes` gave before the edit. The result tells whether the canvas is now in a subgraph.
export async function revealNew(before) {
  const added = [...activeNodes()].filter(([id]) => !before.has(id)).map(([, place]) => place);
  const first = added.find(({ node }) => node.type === "DynoSpeedUp") ?? added[0];
  if (!first) return false;
  if (app.canvas.graph !== first.node.graph) {
    app.canvas.setGraph(app.rootGraph);
    for (const host of first.hosts) app.canvas.openSubgraph(host.subgraph, host);
    await frames(4); // the frontend fits a subgraph to the screen as it opens it
  }
  const here = [...new Set(added.map(({ node }) => node))].filter(({ graph }) => graph === first.node.graph);
  const shown = viewOf(here).scale >= READABLE ? here : [first.node];
  const { scale, offset } = viewOf(shown);
  app.canvas.ds.scale = scale;
  [app.canvas.ds.offset[0], app.canvas.ds.offset[1]] = offset;
  app.canvas.selectItems(shown);
  // A subgraph's sockets settle only over its first few drawings, and the caller needs their final places.
  for (let drawn = 0; drawn < 4; drawn++) {
    app.canvas.draw(true, true);
    await frames(1);
  }
  return first.hosts.length > 0;
}
