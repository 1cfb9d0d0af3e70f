// An estimate of a step's memory: its peak against the limit, its parts, and what each layer keeps.
import { h } from "./dom.js";
import { bytes, percent, whole } from "./format.js";
import { FARTHEST_LIMIT } from "./memory.js";
import { badge, banner, heading, stat, swatch, taken } from "./parts.js";
import { KEPT_NOTE, keptBar } from "./recompute.js";
import { firstRows, nest, opener } from "./tree.js";

const PARTS = [
  ["weights", "Weights", "#12a3a8"], ["optimizer", "Optimizer", "#e0559a"],
  ["gradients", "Gradients", "#a868e0"], ["rest", "Activations and the rest", "#5aa843"],
];

function figures({ peak, limit, limit_name: name, batch_size: batch, largest_batch: largest }) {
  return h("div.wb-stats", null,
    stat("Peak", bytes(peak), `${percent(peak, limit)} of the limit`, { class: peak > limit ? "wb-bad" : null }),
    stat("Limit", bytes(limit), name),
    largest != null && [
      stat("This batch", whole(batch)),
      stat("Largest batch", whole(largest), largest ? "in one pass" : "one sample is too large"),
    ]);
}

function budget(estimate) {
  const { peak, limit } = estimate;
  const near = limit <= FARTHEST_LIMIT * peak;
  const end = near ? Math.max(peak, limit) : peak;
  // Not every gradient need be alive at the peak, so the parts can add up to more than it.
  const sum = PARTS.reduce((sum, [name]) => sum + estimate[name], 0);
  const width = (size) => (100 * size * peak) / (sum * end);
  return [
    h("div.wb-budget", { role: "img", "aria-label": `A peak of ${bytes(peak)}, against a limit of ${bytes(limit)}` },
      PARTS.map(([name, label, color]) => h("i", { title: label, style: `width:${width(estimate[name])}%;background:${color}` })),
      near && h("span.wb-limit", { title: "The limit", style: `left:calc(${(100 * limit) / end}% - 2px)` })),
    h("div.wb-line", null,
      PARTS.map(([name, label, color]) => swatch(color, [`${label} `, h("b", null, bytes(estimate[name]))])),
      near && swatch("var(--wb-ink)", "Limit")),
  ];
}

function layerRows(panel, roots) {
  const visit = (node, depth) => {
    const open = node.children.length ? (panel.ui.opened.get(node.layer) ?? Boolean(node.open)) : null;
    const row = () => h("div.wb-row", { "data-layer": node.layer },
      opener(panel, node, depth, open), node.recompute && node.inside == null && badge("recomputed"), keptBar(node));
    return [row, ...(open ? node.children.flatMap((child) => visit(child, depth + 1)) : [])];
  };
  return firstRows(roots.flatMap((node) => visit(node, 0)), "They are in estimate.layers.");
}

export function estimateView(panel) {
  const { estimate } = panel.state;
  const { roots } = panel.memo("tree", [estimate], () => nest(estimate.layers));
  return h("section.wb-stack.wb-estimate", null,
    heading("Memory of one step, estimated"),
    banner(estimate.peak > estimate.limit ? "warn" : "good", h("span.wb-grow.wb-verdict", null, estimate.verdict)),
    figures(estimate),
    budget(estimate),
    heading("Layers", h("span.wb-note", null, KEPT_NOTE)),
    h("div.wb-tree", { role: "group", "aria-label": "Layers. The arrow keys move, open and close", tabindex: -1 }, layerRows(panel, roots)),
    taken(estimate));
}
