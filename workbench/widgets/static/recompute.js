// What a layer keeps for the backward pass, and the toggle that recomputes it there instead.
import { h } from "./dom.js";
import { bytes, layerName } from "./format.js";

export const KEPT_NOTE = "What a layer and its children keep for the backward pass";
export const CHOSEN_NOTE = "The trainer chose to recompute this layer, to fit the memory limit.";
const NOT_LAYERS = ["<loss>", "<optimizer>"];

/** `node` is one of `nest`'s. */
export function keptBar({ kept, share, recompute }) {
  if (kept == null) return h("span.wb-kept");
  return h("span.wb-kept", { class: recompute ? "wb-recomputed" : null, title: `${KEPT_NOTE}: ${bytes(kept)}` },
    bytes(kept), h("span.wb-track", null, kept > 0 && h("i", { style: `width:${100 * share}%` })));
}

/** What the toggle shows, and what a click would do. */
function explain({ recompute, inside, partly }, on) {
  if (inside != null) return [`Recomputed as part of ${layerName(inside)}.`, "Click to keep its results instead."];
  if (recompute === "fallback") return [CHOSEN_NOTE, "Click to forbid that."];
  if (on) return ["Recomputed in the backward pass, by a rule.", "Click to keep its results instead."];
  const state = partly ? "Some layers inside this one are recomputed." : "Not recomputed.";
  return [state, "Click to recompute it in the backward pass, which saves memory and takes time."];
}

/** Whether a rule other than the layer's own may have it recomputed: a glob's, a class's or a parent's. */
function isCovered({ plan, recompute_rules: rules }, layer) {
  const isPath = (text) => plan.layers.some((row) => row.layer === text);
  return rules.some((rule) => rule.enabled && rule.layer !== layer &&
    (!rule.layer || layer.startsWith(`${rule.layer}.`) || !isPath(rule.layer)));
}

export function recomputeToggle(panel, node) {
  const { layer, recompute, inside, partly } = node;
  if (NOT_LAYERS.includes(layer)) return null;
  const { controls, recompute_rules: rules } = panel.state;
  const disabled = !controls?.place || !controls.recomputes;
  const hasRule = Boolean(rules?.some((rule) => rule.layer === layer && rule.enabled));
  const on = hasRule || Boolean(recompute);
  const [state, click] = explain(node, on);
  // A second click takes the first one back, so that the trainer is still free to choose the layer.
  const next = () => (hasRule && !isCovered(panel.state, layer) ? null : !on);
  return h("button.wb-recompute", {
    type: "button",
    class: [inside != null && "wb-inside", recompute === "fallback" && "wb-chosen"].filter(Boolean).join(" "),
    "aria-label": `${layerName(layer)} recompute`,
    "aria-pressed": on || (partly && "mixed"),
    disabled,
    title: disabled ? state : `${state} ${click}`,
    onclick: () => panel.send({ action: "recompute", layer, enabled: next() }),
  }, "↻");
}

/** A button that removes each rule, including those that belong to no one row. */
export function recomputeRules(panel) {
  return (panel.state.recompute_rules ?? []).map(({ layer, enabled }) => {
    const text = `${enabled ? "" : "never "}recompute ${layerName(layer)}`;
    return h("button.wb-badge", {
      type: "button", title: "Remove this rule", "aria-label": `Remove the rule ${text}`,
      disabled: !panel.state.controls?.place,
      onclick: () => panel.send({ action: "recompute", layer, enabled: null }),
    }, `${text} ×`);
  });
}
