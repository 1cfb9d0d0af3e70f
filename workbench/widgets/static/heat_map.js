// One figure of every layer at every measured step, with the layers in the order in which they run.
import { h } from "./dom.js";
import { count, layerName, number, whole } from "./format.js";
import { FIGURES, faultsOf, toneOf } from "./layer_stats.js";

// It grows lighter all the way, and both of its ends stand out from a white and a black page.
const RAMP = [[58, 46, 122], [49, 104, 150], [33, 150, 143], [110, 200, 110], [240, 226, 96]];
const NOT_FINITE = [255, 92, 214];
const FAULT_COLORS = { bad: "#ff3b41", warn: "#ff9d1c" };
const [FULL_HEIGHT, TALLEST_ROW, LABEL_HEIGHT] = [440, 20, 13];
const MOST_DECADES = 12;
const TICKS = 6;

/** From a value to its place on the ramp. It is logarithmic where the values span over a decade. */
function scaleOf(rows, { share }) {
  if (share) return { low: 0, high: 1, place: (value) => value };
  let [leastAboveZero, high] = [Infinity, 0];
  for (const { values } of rows) {
    for (const size of values?.map(Math.abs).filter(Number.isFinite) ?? []) {
      high = Math.max(high, size);
      if (size) leastAboveZero = Math.min(leastAboveZero, size);
    }
  }
  const log = high > 10 * leastAboveZero;
  // From zero, or else a difference of a hundredth would take the whole ramp.
  const low = log ? Math.max(leastAboveZero, high / 10 ** MOST_DECADES) : 0;
  return { low, high, log, place: (size) => (log ? Math.log(size / low) / Math.log(high / low) : size / (high || 1)) };
}

function colorAt(place) {
  const at = Math.min(Math.max(place, 0), 1) * (RAMP.length - 1);
  const index = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[index].map((from, channel) => from + (RAMP[index + 1][channel] - from) * (at - index));
}

/** A pixel for each cell, which the page stretches. */
function paint(canvas, rows, columns, scale) {
  const image = new ImageData(columns, rows.length);
  rows.forEach(({ values }, row) => values?.forEach((value, column) => {
    if (Number.isNaN(value)) return;
    image.data.set([...(Number.isFinite(value) ? colorAt(scale.place(Math.abs(value))) : NOT_FINITE), 255], 4 * (row * columns + column));
  }));
  Object.assign(canvas, { width: columns, height: rows.length }).getContext("2d").putImageData(image, 0, 0);
}

/** A line along the steps at which a layer was unhealthy. One path serves each colour, as there may be thousands. */
function faultLines(rows, columns) {
  const paths = { warn: "", bad: "" };
  rows.forEach(({ faults }, row) => faults.forEach((code, column) => {
    if (code) paths[toneOf(code)] += code === faults[column - 1] ? "h1" : `M${column} ${row + 0.5}h1`;
  }));
  return h("svg", { viewBox: `0 0 ${columns} ${rows.length}`, preserveAspectRatio: "none", "aria-hidden": true },
    h("path.wb-halo", { d: paths.warn + paths.bad }),
    Object.entries(paths).map(([tone, d]) => h("path", { d, stroke: FAULT_COLORS[tone] })));
}

/** As many names as fit: the chosen layer's, then the unhealthy ones', then the others'. */
function labels(panel, rows, rowHeight, chosen) {
  const [faults, reach, taken] = [faultsOf(panel), Math.ceil(LABEL_HEIGHT / rowHeight), new Set()];
  const rank = (row) => (row === chosen ? 0 : faults.has(rows[row].layer) ? 1 : 2);
  const fits = (row) => {
    if (taken.has(row)) return false;
    for (let near = row - reach + 1; near < row + reach; near++) taken.add(near);
    return true;
  };
  return [...rows.keys()].sort((one, other) => rank(one) - rank(other)).filter(fits).sort((one, other) => one - other).map((row) => {
    const { layer } = rows[row];
    const top = Math.min(Math.max((row + 0.5) * rowHeight - LABEL_HEIGHT / 2, 0), Math.max(rows.length * rowHeight - LABEL_HEIGHT, 0));
    return h("code", {
      class: [row === chosen && "wb-chosen", faults.has(layer) && `wb-${toneOf(faults.get(layer))}`].filter(Boolean).join(" "),
      style: `top:${top}px`, title: layerName(layer), onclick: () => panel.set({ inspected: layer }),
    }, h("bdi", null, layerName(layer)));
  });
}

function ticks(steps) {
  const spread = Array.from({ length: TICKS }, (_, tick) => Math.round((tick * (steps.length - 1)) / (TICKS - 1)));
  return h("div.wb-heat-steps", null, h("span", null, "Step"), h("div", null, [...new Set(spread)].map((column) =>
    h("span", { style: `left:${(100 * (column + 0.5)) / steps.length}%` }, steps[column] < 1e4 ? whole(steps[column]) : count(steps[column])))));
}

function legend(rows, scale, { signed }) {
  const ramp = `background:linear-gradient(to right,${RAMP.map((color) => `rgb(${color})`)})`;
  const key = (color, text, kind) => h("span.wb-key", null, h("i", { class: kind, style: `background:${color}` }), text);
  const tones = new Set(rows.flatMap((row) => row.faults.filter(Boolean).map(toneOf)));
  return h("div.wb-line.wb-note", null,
    h("span.wb-key", null, `${scale.log ? "≤ " : ""}${number(scale.low, 2)}`, h("i.wb-ramp", { style: ramp }), number(scale.high, 2)),
    [signed && "without its sign", scale.log && "log scale"].filter(Boolean).join(", "),
    rows.some(({ values }) => values?.some((value) => Math.abs(value) === Infinity)) && key(`rgb(${NOT_FINITE})`, "infinite"),
    [...tones].sort().map((tone) => key(FAULT_COLORS[tone], tone === "bad" ? "grave fault" : "fault", "wb-dash")));
}

/** Each of `rows` has a `layer`, its `values` if it has the figure, and its `faults`. */
export function heatMap(panel, rows, steps, figure, inspected) {
  const canvas = panel.memo("heat canvas", [], () => document.createElement("canvas"));
  const [key, lines] = panel.memo("heat", [rows], () => {
    const scale = scaleOf(rows, FIGURES[figure]);
    paint(canvas, rows, steps.length, scale);
    return [legend(rows, scale, FIGURES[figure]), faultLines(rows, steps.length)];
  });
  const rowHeight = Math.min(Math.max(Math.floor(FULL_HEIGHT / rows.length), 1), TALLEST_ROW);
  const chosen = rows.findIndex((row) => row.layer === inspected);
  const cellAt = ({ currentTarget, clientX, clientY }) => {
    const { left, top, width } = currentTarget.getBoundingClientRect();
    const within = (index, length) => Math.min(Math.max(Math.floor(index), 0), length - 1);
    return [rows[within((clientY - top) / rowHeight, rows.length)], within((steps.length * (clientX - left)) / width, steps.length)];
  };
  // Written in place, since a redraw at each move of the pointer would be wasted.
  const readout = panel.memo("heat readout", [], () => Object.assign(document.createElement("div"), { className: "wb-note wb-readout" }));
  const onmousemove = (event) => {
    const [{ layer, values, faults }, column] = cellAt(event);
    const value = Number.isNaN(values?.[column] ?? NaN) ? "no value" : number(values[column], 3);
    readout.textContent = `${layerName(layer)} at step ${whole(steps[column])}: ${value}${faults[column] ? `, ${faults[column]}` : ""}`;
  };
  const onkeydown = (event) => {
    const page = Math.ceil(rows.length / 10);
    const row = { ArrowUp: chosen - 1, ArrowDown: chosen + 1, PageUp: chosen - page, PageDown: chosen + page, Home: 0, End: Infinity }[event.key];
    if (row == null || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    panel.set({ inspected: rows[Math.min(Math.max(row, 0), rows.length - 1)].layer });
    showChosenRow(panel);
  };
  const longest = rows.reduce((most, { layer }) => Math.max(most, layerName(layer).length), 6);
  return h("div.wb-heat-map", { style: `--wb-names:${7 * longest}px` },
    h("div.wb-heat", {
      tabindex: 0, role: "slider", "aria-orientation": "vertical", "aria-label": "Layer in the heat map", onkeydown,
      "aria-valuemin": 0, "aria-valuemax": rows.length - 1, "aria-valuenow": Math.max(chosen, 0), "aria-valuetext": layerName(inspected),
    },
    h("div.wb-heat-names", null, labels(panel, rows, rowHeight, chosen)),
    h("div.wb-heat-cells", {
      style: `height:${rows.length * rowHeight}px`, onmousemove, onmouseleave: () => readout.replaceChildren(),
      onclick: (event) => panel.set({ inspected: cellAt(event)[0].layer }),
    }, canvas, lines, chosen >= 0 && h("i.wb-heat-row", { style: `top:${(chosen + 0.5) * rowHeight}px;height:${rowHeight}px` }))),
    ticks(steps), key, readout);
}

/** Scrolls the map alone, and not the page. */
export function showChosenRow(panel) {
  const [map, row] = [".wb-heat", ".wb-heat-row"].map((selector) => panel.root.querySelector(selector));
  if (row && Math.abs(row.offsetTop - map.scrollTop - map.clientHeight / 2) > map.clientHeight / 2 - TALLEST_ROW) {
    map.scrollTop = row.offsetTop - map.clientHeight / 2;
  }
}
