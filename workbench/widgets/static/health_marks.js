// A layer's health on its row of the tree: a sparkline, and a mark for a fault in it or below it.
import { h } from "./dom.js";
import { layerName, number, plural, whole } from "./format.js";
import { showChosenRow } from "./heat_map.js";
import { FIGURES, faultText, faultsByRank, faultsOf, figureOf, statsOf, toneOf } from "./layer_stats.js";

const [WIDTH, HEIGHT] = [44, 14];
const LEAST_DECADES = 1; // A line's height stands for at least this, so that noise looks flat.

/** Shows `layer` in the Health tab, and opens the tree at it for the way back. */
export function inspect(panel, layer) {
  const opened = panel.openedTo(panel.state.plan?.layers.find((row) => row.layer === layer)?.parent);
  panel.set({ tab: "health", inspected: layer, healthFilter: "", opened, selected: { layer, op: null } });
  showChosenRow(panel);
  panel.root.querySelector(".wb-inspected")?.scrollIntoView({ block: "nearest" });
  panel.root.querySelector(".wb-heat")?.focus({ preventScroll: true });
}

/** Each value's height from 0 to 1. Zero is at the foot of a log scale, and infinity at its top. */
function heights(values, { share, signed }) {
  if (share) return [...values];
  const levels = Array.from(values, signed ? Math.asinh : Math.log10);
  const finite = levels.filter(Number.isFinite);
  const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
  const span = Math.max(high - low, LEAST_DECADES);
  return levels.map((level) => Math.min(Math.max(0.5 + (level - (low + high) / 2) / span, 0), 1));
}

function outline(levels) {
  const x = (index) => (1 + ((WIDTH - 2) * index) / Math.max(levels.length - 1, 1)).toFixed(1);
  return levels.map((level, index) => {
    if (Number.isNaN(level)) return "";
    const point = `${x(index)} ${(HEIGHT - 1 - (HEIGHT - 2) * level).toFixed(1)}`;
    return Number.isNaN(levels[index - 1] ?? NaN) ? `M${point}h0` : `L${point}`;
  }).join("");
}

export function sparkline(panel, layer) {
  const [stats, figure] = [statsOf(panel), figureOf(panel)];
  const values = stats.values(figure, layer);
  if (!values) return h("span.wb-spark");
  const [fault, { label }] = [faultsOf(panel).get(layer), FIGURES[figure]];
  const at = (index) => `${number(values[index], 3)} at step ${whole(stats.steps[index])}`;
  const known = [values.findIndex((value) => !Number.isNaN(value)), values.findLastIndex((value) => !Number.isNaN(value))];
  return h("button.wb-spark", {
    type: "button", class: fault && `wb-${toneOf(fault)}`, "aria-label": `${layerName(layer)} health`,
    title: `${label}: ${[...new Set(known)].map(at).join(", ")}. Click for its curves.`,
    onclick: () => inspect(panel, layer),
  }, h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": true }, h("path", { d: outline(heights(values, FIGURES[figure])) })));
}

/** For each layer with a fault in it or below it: the worst, and how many there are. */
function worstBelow(panel) {
  const [{ plan }, faults] = [panel.state, faultsOf(panel)];
  return panel.memo("worst", [plan, faults], () => {
    const parents = new Map(plan.layers.map((row) => [row.layer, row.parent]));
    const worst = new Map();
    for (const [layer, code] of faultsByRank(panel)) {
      for (let path = layer; path != null; path = parents.get(path)) {
        if (!worst.has(path)) worst.set(path, { layer, code, count: 0 });
        worst.get(path).count++;
      }
    }
    return worst;
  });
}

export function faultMark(panel, path) {
  const worst = worstBelow(panel).get(path);
  if (!worst) return null;
  const { layer, code, count } = worst;
  const finding = panel.state.log?.findings.find((row) => row.layer === layer && row.code === code);
  const what = `${code} in ${layerName(layer)}${count > 1 ? `, and ${plural(count - 1, "more fault")}` : ""}`;
  return h("button.wb-mark", {
    type: "button", class: `wb-${toneOf(code)}${layer === path ? "" : " wb-below"}`,
    "aria-label": `${layerName(path)} fault: ${what}`, title: `${what}\n${finding?.message ?? `${faultText(code)}.`}`,
    onclick: () => (statsOf(panel) ? inspect(panel, layer) : panel.reveal(layer)),
  }, "!");
}
