// The curves of one run, or of several laid over each other.
import { h } from "./dom.js";
import { number } from "./format.js";
import { PEAK_NOTE, peakCaption, peakFigure } from "./memory.js";
import { choice, empty, heading, swatch } from "./parts.js";
import { COLORS, layout, literal, translucent } from "./plots.js";

const PEAK = Symbol("peak memory"); // No name of the user's can be taken for it.

function unpack(text, Type = Float32Array) {
  return Array.from(new Type(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer));
}

/** The time at each of `steps`, from the times known at the ends of the run's buckets. */
function secondsAt(steps, ends, seconds) {
  let index = 0;
  return steps.map((step) => {
    while (index < ends.length - 1 && ends[index] < step) index++;
    const [from, start] = index ? [ends[index - 1], seconds[index - 1]] : [0, 0];
    return start + ((seconds[index] - start) * (step - from)) / (ends[index] - from);
  });
}

function peakLine({ peaks, limit }, ends, seconds) {
  const all = unpack(peaks);
  const present = (values) => values.filter((_, index) => Number.isFinite(all[index]));
  return { name: PEAK.description, chart: PEAK, limit, step: present(ends), time: present(seconds), mean: present(all) };
}

/** Python's curves as lines of finite points. A validation line shares its training line's chart. */
export function readLines(curves) {
  const [ends, seconds] = [unpack(curves.steps, Float64Array), unpack(curves.seconds)];
  const labels = curves.labels && unpack(curves.labels, Float64Array); // A watched loop's own steps.
  const lines = curves.lines.map((line) => {
    const mean = unpack(line.mean);
    const present = (values) => values.filter((_, index) => Number.isFinite(mean[index]));
    const counts = present(line.steps ? unpack(line.steps, Float64Array) : ends);
    const ownLabels = line.labels ? unpack(line.labels, Float64Array) : labels;
    const validation = line.name.startsWith("val_");
    return {
      name: line.name,
      chart: validation ? line.name.slice(4) : line.name,
      validation,
      sparse: validation || (Boolean(line.steps) && !line.dense),
      monitor: line.monitor,
      width: line.width,
      last: line.last == null ? null : Number(line.last),
      step: ownLabels ? present(ownLabels) : counts,
      time: secondsAt(counts, ends, seconds),
      mean: present(mean),
      low: line.low && present(unpack(line.low)),
      high: line.high && present(unpack(line.high)),
    };
  });
  const memory = curves.memory ? [peakLine(curves.memory, ends, seconds)] : [];
  return [...lines.filter((line) => line.last != null), ...memory];
}

/** An exponential moving average, corrected so that it starts at the first value. */
function smooth(values, weight) {
  let [sum, mass] = [0, 0];
  return values.map((value) => {
    [sum, mass] = [sum * weight + value, mass * weight + 1];
    return sum / mass;
  });
}

/** The smoothed line, over a faint one that keeps every spike. */
function traces(line, ui) {
  const x = line[ui.axis];
  const exact = line.sparse || line.monitor?.is_rate;
  const faint = { type: "scatter", mode: "lines", hoverinfo: "skip", line: { width: 1, color: translucent(line.color, 0.3) } };
  const main = {
    type: "scatter",
    x,
    y: exact ? line.mean : smooth(line.mean, ui.smoothing),
    name: literal(line.label),
    meta: literal(line.name),
    mode: (line.sparse && x.length <= 12) || x.length === 1 ? "lines+markers" : "lines",
    line: { color: line.color, width: line.thickness ?? 1.8, dash: line.validation ? "dot" : "solid" },
    marker: { size: 6 },
    hovertemplate: `%{y:.4~g}${!exact && ui.smoothing ? " smoothed" : line.width > 1 ? " on average" : ""}`,
  };
  if (!line.low) return exact ? [main] : [{ ...faint, x, y: line.mean }, main];
  const band = { ...faint, x, y: line.high, fill: "tonexty", fillcolor: translucent(line.color, 0.14) };
  return [{ ...faint, x, y: line.low }, band, main];
}

/** Plotly pads a flat line by 1 each way, which would draw a learning rate of 0.001 as zero. */
function flatRange(lines, type) {
  const level = lines[0].mean[0];
  const flat = lines.every((line) => [line.low ?? line.mean, line.high ?? []].flat().every((value) => value === level));
  if (!flat || !level || type === "log") return {};
  return { range: [level - Math.abs(level), level + Math.abs(level)], tickvals: [level], ticktext: [number(level, 3)] };
}

/** A pointer for each cluster of changes, and on a line of its own the latest change in words. */
function markerLabels(markers, steps) {
  const clusters = [];
  for (const marker of markers) {
    if (marker.step - clusters.at(-1)?.[0].step < 0.03 * steps) clusters.at(-1).push(marker);
    else clusters.push([marker]);
  }
  const label = (x, rest) => ({ x, y: 1, yref: "paper", yanchor: "top", showarrow: false, ...rest });
  const pointers = clusters.map((cluster) =>
    label(cluster[0].step, { text: "▾", hovertext: cluster.map(({ step, text }) => `Step ${step}: ${literal(text)}`).join("<br>") }));
  return [...pointers, ...markers.slice(-1).map(({ step, text }) => label(step, {
    text: literal(text.length > 40 ? `${text.slice(0, 39)}…` : text), yshift: -16, xanchor: step > 0.6 * steps ? "right" : "left",
    bgcolor: "#fff", // The style sheet gives it the theme's colour, to hide the lines behind it.
  }))];
}

function figure(lines, markers, ui, isMain, revision) {
  const positive = lines.every((line) => line.mean.every((value) => value > 0));
  const type = ui.scale === "log" && positive ? "log" : "linear";
  const shapes = markers.map(({ step }) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
    line: { color: COLORS.other, width: 1, dash: "3px,3px" },
  }));
  const own = lines[0].chart === PEAK ? peakFigure(lines, ui.axis)
    : { data: lines.flatMap((line) => traces(line, ui)), yaxis: { type, ...flatRange(lines, type) }, shapes: [] };
  const annotations = isMain ? markerLabels(markers, Math.max(...lines.map((line) => line.step.at(-1) ?? 1))) : [];
  return {
    data: own.data,
    layout: layout({
      xaxis: { nticks: isMain ? 8 : 4, showgrid: false, exponentformat: "SI", ticksuffix: ui.axis === "time" ? " s" : "" },
      yaxis: { nticks: isMain ? 6 : 4, ...own.yaxis },
      hovermode: "x unified",
      uirevision: `${revision} ${type} ${ui.axis}`, // Keeps the viewer's zoom as points arrive.
      shapes: [...shapes, ...own.shapes],
      annotations,
    }),
  };
}

/** A grid with one chart for each name. Every line needs a `color` and a `label`. */
export function charts(panel, lines, { markers = [], revision = "", figures = false } = {}) {
  const { ui } = panel;
  const monitors = new Map(lines.filter((line) => line.monitor).map((line) => [line.chart, line.monitor.caption]));
  const rank = (name) => (name === "loss" ? 0 : name === PEAK ? 3 : monitors.has(name) ? 2 : 1);
  const names = [...new Set(lines.map((line) => line.chart))].sort((one, other) => rank(one) - rank(other));
  return h("div.wb-charts", null, names.map((name, index) => {
    const own = lines.filter((line) => line.chart === name);
    const inputs = [lines, revision, ui.smoothing, ui.scale, ui.axis];
    const plot = (key) => panel.plot(key, inputs, () => figure(own, markers, ui, !index, revision));
    if (name === PEAK) {
      return h("div.wb-chart.wb-peaks", { "data-chart": PEAK.description },
        h("div.wb-caption", { title: PEAK_NOTE }, h("span.wb-name", null, PEAK.description), figures && peakCaption(own[0])),
        plot("peaks"));
    }
    const smoothed = (line) => !index && !line.sparse && !line.monitor?.is_rate && ui.smoothing > 0 && Number.isFinite(line.last) &&
      ` (smoothed ${number(smooth(line.mean, ui.smoothing).at(-1), 3)})`;
    const latest = (line) => h("span", { title: "The latest value" }, number(line.last, 3), smoothed(line));
    const keys = own.map((line) =>
      own.length === 1 ? h("span.wb-muted", null, latest(line))
        : swatch(line.color, [!index && `${line.validation ? "validation" : "training"} `, latest(line)]));
    return h("div.wb-chart", { class: index ? null : "wb-main", "data-chart": name },
      h("div.wb-caption", null, h("span.wb-name", { title: name }, monitors.get(name) ?? name), figures && keys),
      plot(`curve ${name}`));
  }));
}

export function curveControls(panel) {
  const slider = h("input", {
    type: "range", min: 0, max: 0.98, step: 0.02, value: panel.ui.smoothing,
    oninput: (event) => panel.set({ smoothing: Number(event.target.value) }),
  });
  return [h("label.wb-field", null, "Smoothing", slider), choice(panel, "scale", { linear: "Linear", log: "Log" })];
}

export function curvesView(panel) {
  const { curves, progress } = panel.state;
  const lines = panel.memo("lines", [curves], () => (curves ? readLines(curves) : []).map((line) =>
    ({ ...line, label: line.name, color: line.validation ? COLORS.validation : COLORS.train })));
  const waiting = progress
    ? empty("No step has finished.")
    : empty("The curves appear here once ", h("code", null, "trainer.start(x, y)"), " runs.");
  return h("section.wb-curves", null,
    heading("Curves", lines.length > 0 && curveControls(panel)),
    lines.length ? charts(panel, lines, { markers: curves.markers, revision: progress?.id, figures: true }) : waiting,
    curves?.note && h("div.wb-muted", null, curves.note),
    curves?.omitted > 0 && h("div.wb-muted", null, `${curves.omitted} more curves are in run.steps and run.history.`));
}
