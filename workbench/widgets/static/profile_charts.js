// A profile's pictures: the timeline, the icicle of the layer tree, and memory.
import { h } from "./dom.js";
import { bytes, layerName, milliseconds, number } from "./format.js";
import { DEVICES, swatch } from "./parts.js";
import { COLORS, layout, literal, translucent } from "./plots.js";

const MEMORY = [
  ["weights", "Weights", "#12a3a8"], ["optimizer", "Optimizer", "#e0559a"], ["activations", "Activations", "#5aa843"],
  ["other", "Other arrays", "#a868e0"], ["cache", "MLX's cache", "#b4bac4"],
];

const colorOf = (device) => COLORS[device] ?? COLORS.other;
const caption = (title, ...rest) => h("div.wb-caption", null, h("span.wb-name", null, title), rest);

function timelineFigure(profile, until) {
  const spans = profile.timeline;
  const lanes = profile.hardware.gpu ? DEVICES : ["cpu"];
  return {
    data: [{
      type: "bar",
      orientation: "h",
      base: spans.map((span) => span.start_ms),
      x: spans.map((span) => span.ms),
      y: spans.map((span) => lanes.indexOf(span.device)),
      width: 0.78,
      text: spans.map((span) => (span.ms > 0.06 * until ? literal(layerName(span.layer)) : "")),
      textposition: "inside",
      insidetextanchor: "middle",
      textangle: 0,
      textfont: { color: "#14161a" },
      hovertext: spans.map((span) => `${literal(layerName(span.layer))}: ${literal(span.op)}<br>${literal(span.phase)}, ${milliseconds(span.ms)} ms`),
      hoverinfo: "text",
      marker: { color: spans.map((span) => translucent(span.device === "gpu" ? "#8892f5" : colorOf(span.device), span.phase === "backward" ? 0.7 : 1)) },
    }],
    layout: layout({
      barmode: "overlay",
      uniformtext: { minsize: 10, mode: "hide" },
      xaxis: { range: [0, until], ticksuffix: " ms", nticks: 8 },
      yaxis: {
        range: [lanes.length - 0.5, -0.5], fixedrange: true, showgrid: false,
        tickvals: lanes.map((_, index) => index), ticktext: lanes.map((lane) => lane.toUpperCase()),
      },
    }),
  };
}

/** `until` is the end of the time axis, which two profiles share. */
export function timeline(panel, key, profile, until) {
  const phases = [swatch("#8892f5", "forward"), swatch(translucent("#8892f5", 0.55), "backward")];
  return h("div.wb-timeline", { "data-chart": "timeline" },
    caption("Timeline", phases),
    panel.plot(`timeline ${key}`, [profile, until], () => timelineFigure(profile, until)));
}

function icicleFigure(profile) {
  const layers = profile.layers.filter((row) => row.total_ms > 0);
  const ids = new Map(layers.map((row, index) => [row.layer, `layer ${index}`]));
  const short = ({ layer, parent }) => (parent && layer.startsWith(`${parent}.`) ? layer.slice(parent.length + 1) : layerName(layer));
  const describe = (row) =>
    `${literal(layerName(row.layer))} (${literal(row.type)})<br>${milliseconds(row.total_ms)} ms, of which its own ${milliseconds(row.self_ms)} ms`;
  return {
    data: [{
      type: "icicle",
      ids: ["step", ...ids.values()],
      parents: ["", ...layers.map((row) => ids.get(row.parent) ?? "step")],
      labels: ["step", ...layers.map((row) => literal(short(row)))],
      values: [0, ...layers.map((row) => Math.max(row.self_ms, 0))],
      branchvalues: "remainder",
      hovertext: [`${milliseconds(profile.rows_ms)} ms`, ...layers.map(describe)],
      hoverinfo: "text",
      marker: { colors: ["#6b7280", ...layers.map((row) => colorOf(row.device))], line: { width: 2 } },
      textfont: { color: ["#fff", ...layers.map((row) => (row.device === "cpu" ? "#241500" : "#fff"))] },
      leaf: { opacity: 1 },
      tiling: { orientation: "v" },
      textposition: "middle center",
      pathbar: { visible: false },
      sort: false,
      maxdepth: 5,
    }],
    layout: layout({ margin: { l: 0, r: 0, t: 4, b: 0 }, uniformtext: { minsize: 10, mode: "hide" } }),
  };
}

export function icicle(panel, key, profile) {
  return h("div.wb-icicle", { "data-chart": "icicle" },
    caption("Layer tree", h("span.wb-muted", null, "Click to zoom")),
    panel.plot(`icicle ${key}`, [profile], () => icicleFigure(profile)));
}

/** The bars share one scale with those of the profiles `beside` it. */
export function memoryChart({ memory }, beside = []) {
  const most = Math.max(...[memory, ...beside.map((other) => other.memory)].flatMap((sizes) => MEMORY.map(([name]) => sizes[name])), 1);
  const share = (size) => `width:${Math.min((100 * size) / memory.limit, 100)}%`;
  const row = (label, bars, size) =>
    [h("span.wb-muted", null, label), h("span.wb-track", null, bars), h("span.wb-figure", null, bytes(size))];
  return h("div", { "data-chart": "memory" },
    caption("Memory"),
    h("div.wb-memory", null,
      MEMORY.map(([name, label, color]) =>
        row(label, h("i", { style: `width:${(100 * memory[name]) / most}%;background:${color}` }), memory[name])),
      h("hr"),
      row("Peak", h("i", { class: memory.peak > 0.9 * memory.limit ? "wb-bad" : "wb-good", style: share(memory.peak) }), memory.peak)),
    h("div.wb-note", null, `${number((100 * memory.peak) / memory.limit, 2)}% of ${memory.limit_name}, ${bytes(memory.limit)}`));
}
