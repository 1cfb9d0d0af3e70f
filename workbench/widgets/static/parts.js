// The small controls that several panels share.
import { h } from "./dom.js";
import { layerName } from "./format.js";

export const DEVICES = ["gpu", "cpu"];
const TASKS = ["profile", "autoplace", "check", "undo", "apply"];

export function button(label, onclick, props = {}) {
  return h("button.wb-button", { type: "button", onclick, ...props }, label);
}

/** A button for work that takes a while. Python's reply frees it again, or that of a run in another process. */
export function task(panel, action, label, props = {}) {
  const { controls } = panel.state;
  const busy = panel.ui.busy ?? controls?.pending?.find((sent) => TASKS.includes(sent));
  const onclick = () => {
    if (busy) return;
    panel.set({ busy: action });
    panel.send({ action });
  };
  const obstacle = controls?.obstacles?.[action];
  // While it is busy it is not really disabled, so that it keeps the focus.
  const state = { disabled: !controls?.place || Boolean(obstacle), "aria-disabled": busy ? true : null, title: obstacle ?? props.title };
  return button(busy === action ? "Working…" : label, onclick, { ...props, ...state });
}

/** Why the buttons for `actions` are disabled. */
export function obstacles(panel, ...actions) {
  const reasons = actions.map((action) => panel.state.controls?.obstacles?.[action]).filter(Boolean);
  return reasons.length > 0 && h("div.wb-note.wb-obstacle", null, [...new Set(reasons)].join(" "));
}

/** The run, step and batch that a result came from. */
export function taken(result) {
  return result.taken && h("div.wb-note.wb-taken", null, result.taken);
}

export function badge(text, tone = "", title = null) {
  return h("span.wb-badge", { class: tone && `wb-${tone}`, title }, text);
}

export function deviceBadge(device) {
  return badge(device.toUpperCase(), DEVICES.includes(device) ? device : "");
}

export function heading(title, ...rest) {
  return h("div.wb-heading", null, h("span.wb-title", null, title), rest);
}

export function empty(...text) {
  return h("div.wb-empty", null, text);
}

export function banner(tone, ...children) {
  return h("div.wb-banner", { class: `wb-${tone}`, role: tone === "bad" ? "alert" : "status" }, children);
}

/** One of several choices, kept in `panel.ui[key]`. `options` maps each value to its label. */
export function choice(panel, key, options) {
  const buttons = Object.entries(options).map(([value, label]) =>
    h("button", {
      type: "button",
      "aria-pressed": panel.ui[key] === value,
      onclick: () => panel.set({ [key]: value }),
    }, label));
  return h("span.wb-choice", { role: "group" }, buttons);
}

/** The two buttons that move a layer, or one of its ops. */
export function deviceToggle(panel, { layer, op = null, device, reason }) {
  const locked = reason === "code" ? "The model's own code names this stream, which beats every rule" : null;
  const name = op ? `${layerName(layer)} ${op}` : layerName(layer);
  const buttons = DEVICES.map((target) => {
    const absent = target === "gpu" && !panel.state.hardware.gpu;
    return h("button", {
      type: "button",
      class: `wb-${target}`,
      "aria-label": `${name} on ${target}`,
      "aria-pressed": device === target,
      disabled: !panel.state.controls?.place || absent || Boolean(locked),
      title: absent ? "There is no GPU here" : locked,
      onclick: () => device !== target && panel.send({ action: "place", layer, op, device: target }),
    }, target.toUpperCase());
  });
  return h("span.wb-choice.wb-toggle", { role: "group" }, buttons);
}

/** A layer's name, which leads to its row, or its `op`'s, where the panel has a layer tree. */
export function layerLink(panel, layer, op = null) {
  const known = panel.memo("paths", [panel.state.plan], () =>
    new Set(panel.state.plan?.layers.map((row) => row.layer)));
  if (!known.has(layer) || panel.alone) return h("code", null, layerName(layer));
  const onclick = () => panel.reveal(layer, op);
  return h("button.wb-link", { type: "button", title: "Show in the layer tree", onclick }, layerName(layer));
}

export function stat(label, value, detail = null, props = {}) {
  return h("div.wb-stat", { "data-stat": label, ...props },
    h("span.wb-label", null, label),
    h("span", null, h("b", null, value), detail && h("span.wb-muted", null, ` ${detail}`)));
}

export function swatch(color, label) {
  return h("span.wb-key", null, h("i", { style: `background:${color}` }), label);
}
