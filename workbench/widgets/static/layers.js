// The step as a strip of device segments, and the layer tree with its toggles.
import { h } from "./dom.js";
import { count, layerName, plural, shape, whole } from "./format.js";
import { freezeToggle } from "./freeze.js";
import { faultMark, sparkline } from "./health_marks.js";
import { FIGURES, faultsOf, figureChoice, figureOf, statsOf } from "./layer_stats.js";
import { badge, deviceToggle, empty, heading } from "./parts.js";
import { CHOSEN_NOTE, KEPT_NOTE, keptBar, recomputeRules, recomputeToggle } from "./recompute.js";
import { firstRows, nest, opener } from "./tree.js";

const REASONS = {
  default: "On the default device",
  rule: "Placed by a rule",
  code: "Placed by the model's own code",
  fallback: "The other device refused it. The fallback log says why",
};

/** The layers as nodes, each with its children, its ops, and the devices in use below it. */
function buildTree(plan) {
  const { nodes, roots } = nest(plan.layers.map((row) => ({ ...row, ops: [], devices: new Set([row.device]), fallback: false })));
  for (const op of plan.ops) nodes.get(op.layer)?.ops.push(op);
  const gather = (node) => {
    node.children.forEach(gather);
    for (const op of node.ops) node.devices.add(op.device);
    for (const child of node.children) child.devices.forEach((device) => node.devices.add(device));
    node.fallback = node.ops.some((op) => op.reason === "fallback") || node.children.some((child) => child.fallback);
  };
  roots.forEach(gather);
  return roots;
}

function ruleButton(panel, { layer, op }, text) {
  const name = op ? `${layerName(layer)} ${op}` : layerName(layer);
  return h("button.wb-badge", {
    type: "button", title: "Remove this rule", "aria-label": `Remove the rule for ${name}`,
    disabled: !panel.state.controls?.place,
    onclick: () => panel.send({ action: "place", layer, op, device: "auto" }),
  }, `${text} ×`);
}

function reasonBadges(panel, { layer, op = null, reason }) {
  const rule = panel.state.rules?.find((rule) => rule.layer === layer && rule.op === op);
  const worthSaying = reason === "rule" ? !rule : op || reason !== "default";
  return [worthSaying && badge(reason, reason === "fallback" ? "warn" : "", REASONS[reason]), rule && ruleButton(panel, rule, "rule")];
}

/** The rules that belong to no one row: globs, classes, and ops named for a whole branch. */
function otherRules(panel, plan) {
  const key = ({ layer, op }) => JSON.stringify([layer, op ?? null]);
  const rows = new Set([...plan.layers, ...plan.ops].map(key));
  const rules = (panel.state.rules ?? []).filter((rule) => !rows.has(key(rule)));
  const text = ({ layer, op, device }) => `${op ? `${op} in ` : ""}${layerName(layer)} on ${device}`;
  const buttons = [...rules.map((rule) => ruleButton(panel, rule, text(rule))), ...recomputeRules(panel)];
  return buttons.length > 0 && h("div.wb-line.wb-rules", null, h("span.wb-label", null, "Other rules"), buttons);
}

/** A watched loop, and a run of an early release, knows nothing of what its layers keep. */
function showsMemory(panel) {
  const { plan, controls } = panel.state;
  return Boolean(controls?.recomputes) || panel.memo("kept", [plan], () => plan.layers.some((row) => row.kept != null || row.recompute));
}

function titles(panel) {
  return h("div.wb-titles", { "aria-hidden": true },
    h("span.wb-grow"), h("span.wb-shape", null, "Output"),
    statsOf(panel) && h("span.wb-spark", { title: FIGURES[figureOf(panel)].note }, "Trend"),
    h("span.wb-trains", null, "Params"),
    showsMemory(panel) && h("span.wb-keeps", { title: KEPT_NOTE }, "Kept · recompute"),
    h("span.wb-device", null, "Device"));
}

function selectedClass({ ui: { selected } }, layer, op) {
  return selected?.layer === layer && selected.op === op ? "wb-selected" : null;
}

function layerRow(panel, node, depth, open) {
  const { layer } = node;
  const opens = node.children.length + node.ops.length > 0;
  const other = [...node.devices].find((device) => device !== node.device);
  const frozen = node.parameters > 0 && node.trainable === 0;
  return h("div.wb-row", { class: selectedClass(panel, layer, null), "data-layer": layer },
    opener(panel, node, depth, opens ? open : null),
    h("span.wb-flags", null,
      node.fallback && !open ? badge("fallback", "warn", "An op in this layer was refused. Open it to see which")
        : other && !open && badge(`+${other.toUpperCase()}`, other, `Part of this layer runs on the ${other.toUpperCase()}`),
      node.recompute === "fallback" && node.inside == null && badge("to fit", "warn", CHOSEN_NOTE),
      reasonBadges(panel, node),
      faultMark(panel, layer)),
    h("span.wb-shape", { title: `Output shape ${shape(node.shape)}` }, shape(node.shape)),
    statsOf(panel) && sparkline(panel, layer),
    h("span.wb-trains", null,
      h("span.wb-count", {
        class: frozen ? "wb-frozen" : null,
        title: `${plural(node.parameters, "parameter")}, ${whole(node.trainable)} trainable`,
      }, node.parameters ? count(node.parameters) : ""),
      freezeToggle(panel, node)),
    showsMemory(panel) && h("span.wb-keeps", null, keptBar(node), recomputeToggle(panel, node)),
    deviceToggle(panel, node));
}

function opRow(panel, op, depth) {
  const title = [op.dtype, op.kernel !== "stock" && `${op.kernel} kernel`, op.source].filter(Boolean).join(" · ");
  return h("div.wb-row.wb-op", { class: selectedClass(panel, op.layer, op.op), "data-op": op.op },
    h("span.wb-opener", { style: `padding-left:${4 + 12 * Math.min(depth, 9)}px`, title },
      h("code", null, op.op), op.calls > 1 && h("span.wb-muted", null, `×${op.calls}`)),
    h("span.wb-flags", null, reasonBadges(panel, op)),
    h("span.wb-shape", { title: `Output shape ${shape(op.shape)}` }, shape(op.shape)),
    statsOf(panel) && h("span.wb-spark"),
    h("span.wb-trains", null, h("span.wb-count", null, op.dtype.replace("float", "f").replace("complex", "c"))),
    showsMemory(panel) && h("span.wb-keeps"),
    deviceToggle(panel, op));
}

function treeRows(panel, roots) {
  const [{ opened }, faults] = [panel.ui, faultsOf(panel)];
  const words = panel.ui.filter.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (...texts) => words.every((word) => texts.some((text) => text.toLowerCase().includes(word)));
  // Each entry draws one row, so that rows past the limit cost nothing.
  const visit = (node, depth) => {
    const found = matches(layerName(node.layer), node.type, node.device, node.recompute ? `recomputed ${node.recompute}` : "",
      node.parameters && !node.trainable ? "frozen" : "", faults.has(node.layer) ? `fault ${faults.get(node.layer)}` : "");
    const ops = found ? node.ops : node.ops.filter((op) => matches(layerName(node.layer), node.type, op.op, op.device, op.reason));
    const wanted = opened.get(node.layer);
    const below = words.length || (wanted ?? node.open) ? node.children.flatMap((child) => visit(child, depth + 1)) : [];
    if (!found && !ops.length && !below.length) return [];
    const open = wanted ?? (words.length ? !found || below.length > 0 : Boolean(node.open));
    const row = () => layerRow(panel, node, depth, open);
    return open ? [row, ...below, ...ops.map((op) => () => opRow(panel, op, depth + 1))] : [row];
  };
  const rows = roots.flatMap((node) => visit(node, 0));
  if (!rows.length) return empty("No layer or op matches the filter.");
  return [titles(panel), firstRows(rows, "Use the filter to reach them.")];
}

function strip(panel, plan) {
  if (!plan.segments.length) return h("div.wb-strip-text", null, "The ops appear with the first step.");
  const pieces = plan.segments.map(({ device, count: ops, first_layer: first, last_layer: last }) => {
    const span = first === last ? layerName(first) : `${layerName(first)} to ${layerName(last)}`;
    const title = `${device}: ${plural(ops, "op")}, ${span}`;
    // The square root keeps one moved op visible beside the optimizer's hundreds.
    return h("i", { class: `wb-${device}`, style: `flex-grow:${Math.sqrt(ops)}`, title, onclick: () => panel.reveal(first) });
  });
  const total = (device) => plan.ops.reduce((sum, op) => sum + (op.device === device ? op.calls : 0), 0);
  const key = (device) => total(device) > 0 &&
    h("span.wb-key", { class: `wb-${device}` }, h("i"), `${plural(total(device), "op")} on ${device.toUpperCase()}`);
  return h("div", null,
    h("div.wb-strip", { role: "img", "aria-label": "The step's ops in order, coloured by device" }, pieces),
    h("div.wb-strip-text", null, key("gpu"), key("cpu"), h("span.wb-grow"), h("span.wb-crossings", null, plural(plan.crossings, "crossing"))));
}

export function layersView(panel) {
  const { plan, rules, recompute_rules: recomputed, controls } = panel.state;
  const { filter, opened, selected } = panel.ui;
  const health = [faultsOf(panel), figureOf(panel)];
  return panel.memo("layers", [plan, rules, recomputed, controls?.place, controls?.recomputes, filter, opened, selected, ...health], () => {
    if (!plan) return h("section.wb-layers", null, heading("Layers"), empty("This run has recorded no layers."));
    const roots = panel.memo("tree", [plan], () => buildTree(plan));
    const search = h("input.wb-filter", {
      type: "search", placeholder: "Filter", "aria-label": "Filter layers", value: filter,
      title: 'By path, type, op, device, reason, "recomputed", "frozen" or "fault"',
      oninput: (event) => panel.set({ filter: event.target.value, opened: new Map() }),
    });
    return h("section.wb-layers", null,
      heading("Layers", statsOf(panel) && figureChoice(panel), search),
      strip(panel, plan),
      h("div.wb-tree", { role: "group", "aria-label": "Layers. The arrow keys move, open and close", tabindex: -1 }, treeRows(panel, roots)),
      otherRules(panel, plan));
  });
}
