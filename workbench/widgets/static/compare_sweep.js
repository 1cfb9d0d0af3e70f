// Each setting that differs, plotted against the result.
import { cellText, compareCells, shortened } from "./compare_rows.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { button, heading } from "./parts.js";
import { COLORS, layout, literal } from "./plots.js";

const LEAST_RUNS = 3;
const PAGE_PLOTS = 12;
const MOST_TICKS = 12;

/** Logarithmic from 50-fold on, as a sample of two decades never quite spans them, unless evenly spread. */
function scaleOf(values) {
  const rising = [...new Set(values)].sort(compareCells);
  const [low, median, high] = [rising[0], rising[(rising.length - 1) >> 1], rising.at(-1)];
  if (!(low > 0 && high >= 50 * low && median < high / 3)) return { type: "linear", exponentformat: high >= 1000 ? "SI" : "e" };
  return { type: "log", dtick: Math.ceil(Math.log10(high / low) / 5) };
}

/** Where each run goes across the plot. A setting that is not a number has a place for each value. */
function across(column, runs) {
  const values = [...new Set(runs.map((run) => column.cells[run]))].sort(compareCells);
  const numbers = values.filter(Number.isFinite);
  const few = values.length <= MOST_TICKS;
  const labels = (cells) => cells.map((cell) => literal(shortened(cellText(column, cell), cells.length > 2 ? 13 : 17)));
  if (column.numeric && (numbers.length === values.length || !few)) return { place: (cell) => cell, axis: scaleOf(numbers) };
  const places = new Map(values.map((cell, index) => [cell, index]));
  const ticked = values.filter((_, index) => index % Math.ceil(values.length / MOST_TICKS) === 0);
  const axis = { type: "linear", range: [-0.5, values.length - 0.5], tickvals: ticked.map((cell) => places.get(cell)), ticktext: labels(ticked) };
  return { place: (cell) => places.get(cell), axis };
}

function figure({ labels, result, winner, unranked }, column, runs, { place, axis }) {
  const points = (name, wanted, marker) => {
    const own = runs.filter(wanted);
    const line = (one, run) => `${literal(shortened(one.title))}: ${literal(shortened(cellText(one, one.cells[run])))}`;
    return {
      type: "scatter", mode: "markers", name, marker, hoverinfo: "text",
      x: own.map((run) => place(column.cells[run])),
      y: own.map((run) => result.cells[run]),
      hovertext: own.map((run) => [literal(shortened(labels[run])), line(column, run), line(result, run)].join("<br>")),
    };
  };
  const size = runs.length > 200 ? 4 : 7;
  return {
    data: [
      points("ranked", (run) => run !== winner && !unranked.has(run), { size, color: COLORS.train, opacity: 0.7 }),
      points("not ranked", (run) => unranked.has(run), { size, color: COLORS.other, symbol: "x" }),
      points("winner", (run) => run === winner, { size: 13, color: COLORS.validation, symbol: "star" }),
    ],
    layout: layout({
      xaxis: { nticks: 5, showgrid: false, ticklabeloverflow: "allow", ...axis },
      yaxis: { nticks: 5, ...scaleOf(runs.map((run) => result.cells[run])) },
      hovermode: "closest",
    }),
  };
}

function chart(panel, table, column, runs) {
  const scale = across(column, runs);
  const placed = runs.filter((run) => Number.isFinite(scale.place(column.cells[run])));
  return h("div.wb-chart", { "data-chart": `setting ${column.name}` },
    h("div.wb-caption", null,
      h("span.wb-name", { title: column.title }, column.title),
      placed.length < runs.length && h("span.wb-muted", null, `no value in ${plural(runs.length - placed.length, "run")}`)),
    panel.plot(`setting ${column.name}`, [runs], () => figure(table, column, placed, scale)));
}

function sweep(panel, table, matching, most) {
  const { result, columns, winner, unranked } = table;
  const runs = matching.filter((run) => Number.isFinite(result.cells[run]));
  const settings = columns.filter(({ kind, cells }) => kind === "setting" && new Set(runs.map((run) => cells[run])).size > 1);
  if (!settings.length) return null;
  const key = [
    runs.includes(winner) && "★ is the winner.",
    runs.some((run) => unranked.has(run)) && "✕ is not ranked.",
    runs.length < matching.length && `No result in ${plural(matching.length - runs.length, "run")}.`,
  ];
  return h("section.wb-sweep", null,
    heading(`Settings against ${shortened(result.title)}`, h("span.wb-muted", null, key.filter(Boolean).join(" "))),
    h("div.wb-charts", null, settings.slice(0, most).map((column) => chart(panel, table, column, runs))),
    settings.length > most && button(`Show more (${plural(settings.length - most, "setting")})`, () => panel.set({ plots: most + PAGE_PLOTS })));
}

/** It follows the filter, so that a filter can hold one setting still. */
export function sweepView(panel, table, matching) {
  const { plots = PAGE_PLOTS } = panel.ui;
  return table.result && table.order.length >= LEAST_RUNS && panel.memo("sweep", [matching, plots], () => sweep(panel, table, matching, plots));
}
