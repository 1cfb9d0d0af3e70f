// What the trees of layers share: their nesting, and the button that opens a row.
import { h } from "./dom.js";
import { layerName, plural, shape } from "./format.js";
import { empty } from "./parts.js";

const ROWS_OPEN_AT_FIRST = 20;
const MAX_ROWS = 2000;

/**
 * Rows as nodes with `children`. `share` is what a node keeps against the one that keeps most,
 * `inside` is the layer above that it is recomputed with, if any, and `partly` says that one below it is recomputed.
 */
export function nest(rows) {
  const most = rows.reduce((most, row) => Math.max(most, row.kept ?? 0), 1);
  const nodes = new Map(rows.map((row) => [row.layer, { ...row, children: [], share: row.kept / most }]));
  const roots = [];
  for (const node of nodes.values()) (nodes.get(node.parent)?.children ?? roots).push(node);
  const mark = (node, inside) => {
    for (const child of node.children) mark(child, node.recompute && child.recompute === node.recompute ? (inside ?? node.layer) : null);
    Object.assign(node, { inside, partly: node.children.some((child) => child.recompute || child.partly) });
  };
  for (const root of roots) mark(root, null);

  // Whole levels are open at first, as many as fit. The model's own level always is.
  let [level, count] = [roots, roots.length];
  while (level.length) {
    const next = level.flatMap((node) => node.children);
    count += next.length;
    if (level !== roots && count > ROWS_OPEN_AT_FIRST) break;
    for (const node of level) node.open = node.children.length > 0;
    level = next;
  }
  return { nodes, roots };
}

/** A layer's name and type. `open` is null for one with nothing to show. */
export function opener(panel, { layer, parent, type, shape: output }, depth, open) {
  const short = parent && layer.startsWith(`${parent}.`) ? layer.slice(parent.length + 1) : layerName(layer);
  return h("button.wb-opener", {
    type: "button", style: `padding-left:${4 + 12 * Math.min(depth, 8)}px`, title: `${layerName(layer)} (${type})${output ? `, output ${shape(output)}` : ""}`,
    "aria-expanded": open,
    onclick: () => panel.set({ opened: new Map(panel.ui.opened).set(layer, !open), selected: null }),
  }, h("code", null, short), h("span.wb-muted", null, layer === `<${type}>` ? "" : type));
}

/** Calls as many of `rows` as are drawn. `advice` says how to reach the others. */
export function firstRows(rows, advice) {
  const more = rows.length > MAX_ROWS && empty(`${plural(rows.length - MAX_ROWS, "more row")}. ${advice}`);
  return [rows.slice(0, MAX_ROWS).map((row) => row()), more];
}
