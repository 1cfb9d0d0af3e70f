// The toggle that stops a layer's weights from being trained.
import { h } from "./dom.js";
import { layerName, plural, whole } from "./format.js";

// Drawn, since a Mac would show the character as a coloured emoji.
const SNOWFLAKE = h("svg", { viewBox: "-8 -8 16 16", "aria-hidden": true }, [0, 60, 120].map((angle) =>
  h("path", { d: "M0-7V7M-2-6 0-4 2-6M-2 6 0 4 2 6", transform: `rotate(${angle})` })));

const isFrozen = (row) => row.parameters > 0 && row.trainable === 0;

/** The layers that have a frozen one inside them. */
function partlyFrozen(panel) {
  const { plan } = panel.state;
  return panel.memo("partly frozen", [plan], () => {
    const [parents, above] = [new Map(plan.layers.map((row) => [row.layer, row.parent])), new Set()];
    for (const row of plan.layers.filter(isFrozen)) {
      for (let path = row.parent; path != null; path = parents.get(path)) above.add(path);
    }
    return above;
  });
}

/** `row` is one of the plan's layers. */
export function freezeToggle(panel, row) {
  if (!row?.parameters) return null;
  const { layer, parameters, trainable } = row;
  const { controls } = panel.state;
  const [on, disabled] = [isFrozen(row), !controls?.place || !controls.freezes];
  const state = on ? "Frozen." : `Training ${trainable < parameters ? `${whole(trainable)} of ` : ""}${plural(parameters, "parameter")}.`;
  return h("button.wb-freeze", {
    type: "button", disabled, "aria-label": `${layerName(layer)} freeze`,
    "aria-pressed": on || (partlyFrozen(panel).has(layer) && "mixed"),
    title: disabled ? state : `${state} Click to ${on ? "train it" : "freeze it"}.`,
    onclick: () => panel.send({ action: "freeze", layer, frozen: !on }),
  }, SNOWFLAKE);
}
