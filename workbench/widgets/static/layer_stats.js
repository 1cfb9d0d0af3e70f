// Each layer's figures and faults, unpacked from Python's "health" section, and the choice of figure.
import { h } from "./dom.js";

export const FIGURES = {
  output_std: { label: "Output std", note: "The standard deviation of the layer's output" },
  output_mean: { label: "Output mean", note: "The mean of the layer's output", signed: true },
  zero_share: { label: "Zero share", note: "The share of the layer's outputs that are zero", share: true },
  grad_norm: { label: "Gradient norm", note: "The norm of the gradient of the layer's weights" },
  update_ratio: { label: "Update ratio", note: "The norm of the step's update, over that of the weights" },
  weight_norm: { label: "Weight norm", note: "The norm of the layer's weights" },
};

// The worst first. The first few can end a run, and a code that is not listed comes last.
const FAULTS = {
  "non-finite": "A value is not finite",
  "near-overflow": "Its output is close to overflow",
  exploding: "Its output explodes",
  "large-updates": "Its updates are too large",
  "unscaled-input": "Its input is not scaled",
  vanishing: "Its output vanishes",
  "dead-relu": "Its ReLUs are dead",
  saturated: "It is saturated",
  "small-updates": "Its updates are too small",
};
const CODES = Object.keys(FAULTS);
const GRAVE = CODES.indexOf("large-updates");

const rankOf = (code) => (CODES.includes(code) ? CODES.indexOf(code) : CODES.length);
export const toneOf = (code) => (rankOf(code) <= GRAVE ? "bad" : "warn");
export const faultText = (code) => (CODES.includes(code) ? FAULTS[code] : "It is unhealthy");

const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const floatsOf = (text) => new Float32Array(bytesOf(text).buffer);

class LayerStats {
  constructor(health) {
    Object.assign(this, { health, layers: health.layers, steps: health.steps, unpacked: {} });
    this.rows = new Map(health.layers.map((layer, row) => [layer, row]));
    this.pastFaults = bytesOf(health.past_faults);
  }

  /** Unpacked on first use, since most views need one figure. */
  all(figure) {
    return (this.unpacked[figure] ??= floatsOf(this.health.figures[figure]));
  }

  rowOf(cells, layer) {
    const [row, width] = [this.rows.get(layer), this.steps.length];
    return row == null ? cells.subarray(0, 0) : cells.subarray(row * width, (row + 1) * width);
  }

  /** A value for each step, or null if the layer never has that figure. */
  values(figure, layer) {
    const values = this.rowOf(this.all(figure), layer);
    return values.every(Number.isNaN) ? null : values;
  }

  has(figure) {
    return !this.all(figure).every(Number.isNaN);
  }

  /** For each step, the code of the layer's fault, if it had one. */
  faults(layer) {
    return Array.from(this.rowOf(this.pastFaults, layer), (number) => this.health.codes[number - 1]);
  }

  /** The layer's output at the latest step, or null. */
  histogram(layer) {
    const [ranges, bins, row] = [floatsOf(this.health.ranges), bytesOf(this.health.histograms), this.rows.get(layer)];
    const [low, high, width] = [ranges[2 * row], ranges[2 * row + 1], (2 * bins.length) / ranges.length];
    return Number.isFinite(high - low) ? { low, high, heights: [...bins.subarray(row * width, (row + 1) * width)] } : null;
  }
}

/** The run's `LayerStats`, or null while it has none. */
export function statsOf(panel) {
  const { health } = panel.state;
  return panel.memo("stats", [health], () => (health?.layers ? new LayerStats(health) : null));
}

/** The code of each layer that is unhealthy now. A step that was not finite has left no reading. */
export function faultsOf(panel) {
  const { health, log, progress } = panel.state;
  const failed = progress?.status === "failed";
  return panel.memo("faults", [health, log, failed], () => {
    const fatal = (log?.findings ?? []).filter(({ code, layer }) => failed && code === "non-finite" && layer);
    return new Map([...(health?.faults ?? []), ...fatal.map(({ layer, code }) => [layer, code])]);
  });
}

/** Each unhealthy layer with its code: the worst first, and among equals the first to run. */
export function faultsByRank(panel) {
  const order = (layer) => statsOf(panel)?.rows.get(layer) ?? 0;
  return [...faultsOf(panel)].sort((one, other) => rankOf(one[1]) - rankOf(other[1]) || order(one[0]) - order(other[0]));
}

/** The viewer's figure, or else the first that the run has. */
export function figureOf(panel) {
  const stats = statsOf(panel);
  return panel.ui.figure ?? panel.memo("figure", [stats], () => Object.keys(FIGURES).find((name) => stats?.has(name)) ?? "output_std");
}

export function figureChoice(panel) {
  const chosen = figureOf(panel);
  return h("select.wb-figure-choice", {
    "aria-label": "Figure", title: FIGURES[chosen].note, onchange: (event) => panel.set({ figure: event.target.value }),
  }, Object.entries(FIGURES).map(([value, { label }]) => h("option", { value, selected: value === chosen }, label)));
}
