// The Health tab: the heat map, and one layer's findings, curves and histogram.
import { h } from "./dom.js";
import { layerName, number, whole } from "./format.js";
import { freezeToggle } from "./freeze.js";
import { heatMap } from "./heat_map.js";
import { FIGURES, faultText, faultsByRank, faultsOf, figureChoice, figureOf, statsOf, toneOf } from "./layer_stats.js";
import { findingBanner } from "./log.js";
import { banner, empty, heading, layerLink } from "./parts.js";
import { COLORS, layout } from "./plots.js";

/** The layers that match the filter, and have the figure or have had a fault. */
function rowsOf(panel, stats, figure) {
  const { state: { plan }, ui: { healthFilter } } = panel;
  return panel.memo("health rows", [stats, figure, healthFilter, plan], () => {
    const types = new Map(plan?.layers.map((row) => [row.layer, row.type]));
    const words = healthFilter.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = ({ layer, faults }) => {
      const text = [layerName(layer), types.get(layer), ...new Set(faults)].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    return stats.layers
      .map((layer) => ({ layer, values: stats.values(figure, layer), faults: stats.faults(layer) }))
      .filter((row) => (row.values || row.faults.some(Boolean)) && matches(row));
  });
}

/** The viewer's layer, or else the one with the worst fault, or else the model. */
function inspectedOf(panel, stats) {
  const isKnown = (layer) => stats.rows.has(layer) || panel.state.plan?.layers.some((row) => row.layer === layer);
  if (isKnown(panel.ui.inspected)) return panel.ui.inspected;
  // It stays on show once it is cured.
  panel.ui.worst = faultsByRank(panel)[0]?.[0] ?? panel.ui.worst;
  return isKnown(panel.ui.worst) ? panel.ui.worst : (stats.layers[0] ?? "");
}

function curve(steps, values, markers, { share }) {
  const y = Array.from(values, (value) => (Number.isFinite(value) ? value : null));
  const finite = y.filter((value) => value != null);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const log = low > 0 && high > 100 * low;
  const yaxis = share ? { range: [-0.05, 1.05], tickformat: ".0%" } : log ? { type: "log", dtick: Math.ceil(Math.log10(high / low) / 3) } : { rangemode: "tozero" };
  const line = ({ step }) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: COLORS.other, width: 1, dash: "3px,3px" } });
  return {
    data: [{
      type: "scatter", x: steps, y, mode: finite.length > 12 ? "lines" : "lines+markers", name: "",
      line: { color: COLORS.train, width: 1.6 }, marker: { size: 4 }, hovertemplate: "%{y:.4~g}",
    }],
    layout: layout({
      xaxis: { nticks: 4, tickangle: 0, showgrid: false, exponentformat: "SI" }, yaxis: { nticks: 4, ...yaxis },
      hovermode: "x unified", shapes: markers.map(line),
    }),
  };
}

function histogram(stats, layer) {
  const found = stats.histogram(layer);
  if (!found) return null;
  const { low, high, heights } = found;
  const edge = (bin) => number(low + ((high - low) * bin) / heights.length, 3);
  const step = whole(stats.steps.at(-1));
  return h("div.wb-chart.wb-main", { "data-chart": "histogram" },
    h("div.wb-caption", null, h("span.wb-name", null, "Histogram of the output"), h("span.wb-muted", null, `step ${step}`)),
    low === high ? h("div.wb-note", null, `Every value is ${number(low)}.`) : [
      h("div.wb-histogram", { role: "img", "aria-label": `The output at step ${step}, from ${edge(0)} to ${edge(heights.length)}` },
        heights.map((height, bin) => h("i", { title: `${edge(bin)} to ${edge(bin + 1)}`, style: `height:${height ? Math.max(height / 2.55, 2) : 0}%` }))),
      h("div.wb-histogram-axis.wb-note", null, [0, 0.5, 1].map((part) => h("span", null, edge(part * heights.length)))),
    ]);
}

function layerView(panel, stats, layer) {
  const { plan, log, curves } = panel.state;
  const row = plan?.layers.find((each) => each.layer === layer);
  const fault = faultsOf(panel).get(layer);
  // A finding about no layer in particular has the model's path too.
  const findings = (log?.findings ?? []).filter((each) => each.layer === layer && (layer || stats.faults(layer).includes(each.code)));
  const markers = curves?.markers ?? [];
  const charts = Object.entries(FIGURES).map(([name, figure]) => {
    const values = stats.values(name, layer);
    return values && h("div.wb-chart", { "data-chart": name },
      h("div.wb-caption", { title: figure.note }, h("span.wb-name", null, figure.label),
        h("span.wb-muted", null, Number.isNaN(values.at(-1)) ? "–" : number(values.at(-1), 3))),
      panel.plot(`health ${name}`, [stats, layer, JSON.stringify(markers)], () => curve(stats.steps, values, markers, figure)));
  });
  return h("section.wb-inspected.wb-stack", { "data-inspected": layer },
    h("div.wb-line", null, layerLink(panel, layer), h("span.wb-muted.wb-grow", null, row?.type),
      row?.parameters > 0 && h("label.wb-field", null, "Freeze", freezeToggle(panel, row))),
    findings.map((finding) => findingBanner(panel, finding)),
    fault && !findings.some(({ code }) => code === fault) && banner(toneOf(fault), h("span", null, h("b", null, fault), `: ${faultText(fault)}.`)),
    charts.some(Boolean) ? h("div.wb-charts", null, histogram(stats, layer), charts) : empty("This layer has no figures."));
}

export function healthView(panel) {
  const stats = statsOf(panel);
  if (!stats) return h("section.wb-health", null, heading("Health"), empty(panel.state.health?.absent ?? "Each layer's figures appear here once a run begins."));
  const figure = figureOf(panel);
  const [rows, inspected] = [rowsOf(panel, stats, figure), inspectedOf(panel, stats)];
  const search = h("input.wb-filter", {
    type: "search", placeholder: "Filter", "aria-label": "Filter the heat map", value: panel.ui.healthFilter,
    title: "By path, type or fault", oninput: (event) => panel.set({ healthFilter: event.target.value }),
  });
  const { readings } = stats.health;
  return h("div.wb-health", null,
    h("section", null,
      heading("Health", figureChoice(panel), search),
      !stats.has(figure) ? empty("This figure was not measured in this run.")
        : rows.length ? heatMap(panel, rows, stats.steps, figure, inspected) : empty("No layer with this figure matches the filter."),
      readings > stats.steps.length && h("div.wb-note", null, `${whole(stats.steps.length)} of the ${whole(readings)} measured steps are drawn. run.layer_stats has them all.`)),
    layerView(panel, stats, inspected));
}
