// Several runs: the winner, a table of them all, the curves of those picked, and a sweep's plots.
import { downloadCsv } from "./compare_csv.js";
import { filtered, readTable, shortened, sorted } from "./compare_rows.js";
import { sweepView } from "./compare_sweep.js";
import { runsTable } from "./compare_table.js";
import { charts, curveControls, readLines } from "./curves.js";
import { h } from "./dom.js";
import { plural, whole } from "./format.js";
import { banner, button, choice, empty, heading, swatch } from "./parts.js";
import { PALETTE } from "./plots.js";

const RUN_COLORS = [...PALETTE, "#a0693c", "#c4bb1f", "#3f9be8", "#f09a80", "#2e7d5b", "#d04fd8", "#8ccf9f", "#56708f"];
const FILTER_HINT = "Every word must be in the row, or be a test such as width>=64 or status=finished";

/** The picked runs, each with a colour that it keeps while others come and go. */
function pickedWith(picked, run) {
  const uses = (color) => [...picked.values()].filter((other) => other === color).length;
  return new Map(picked).set(run, RUN_COLORS.reduce((rarest, color) => (uses(color) < uses(rarest) ? color : rarest)));
}

const pickedOf = (runs) => runs.reduce(pickedWith, new Map());

function toggle(panel, run) {
  const picked = new Map(panel.ui.picked);
  const refused = !picked.has(run) && picked.size >= panel.state.comparison.max_drawn;
  panel.set({ refused, hasPicked: true, picked: refused || picked.delete(run) ? picked : pickedWith(picked, run) });
}

/** The curves that have arrived so far. The kernel is asked for those that are picked and have not. */
function curvesOf(panel) {
  const { comparison, curves: reply, link = "live" } = panel.state;
  const { picked, curves: earlier = comparison.curves } = panel.ui;
  const curves = (panel.ui.curves = panel.memo("curves", [reply, comparison], () => ({ ...earlier, ...reply })));
  const runs = [...picked.keys()].filter((run) => !curves[run]);
  panel.memo("request", [picked, link], () => runs.length && link === "live" && panel.send?.({ action: "curves", runs }));
  return curves;
}

function whyAbsent(panel) {
  if (!panel.send) return "This page had no room for the curves of";
  return (panel.state.link ?? "live") === "live" ? `Waiting for the ${panel.host} to send the curves of` : `There is no ${panel.host} to send the curves of`;
}

function pickedCurves(panel, { labels }) {
  const { picked } = panel.ui;
  const curves = curvesOf(panel);
  const name = (run) => shortened(labels[run]);
  const drawn = [...picked].filter(([run]) => curves[run]?.lines);
  // One seed on two devices gives the same curve twice, so the one underneath is drawn wider.
  const thickness = (place) => (drawn.length === 2 ? [3.6, 1.4][place] : 1.8);
  const lines = panel.memo("lines", [curves, ...drawn.flat()], () => drawn.flatMap(([run, color], place) =>
    readLines(curves[run]).map((line) =>
      ({ ...line, color, thickness: thickness(place), label: line.validation ? `${name(run)} (validation)` : name(run) }))));
  const absent = [...picked.keys()].filter((run) => !curves[run]);
  const problems = [...picked.keys()].map((run) => curves[run]?.problem).filter(Boolean);
  if (absent.length) problems.unshift(`${whyAbsent(panel)} ${absent.map(name).join(", ")}.`);
  return h("section.wb-picked", null,
    heading("Curves", curveControls(panel), choice(panel, "axis", { step: "By step", time: "By time" })),
    h("div.wb-line", null,
      h("span.wb-line", null, [...picked].map(([run, color]) => h("span", { title: labels[run] }, swatch(color, name(run))))),
      lines.some((line) => line.validation) && h("span.wb-muted", null, "Dotted lines are validation.")),
    problems.length > 0 && h("div.wb-note", { role: "status" }, problems.join(" ")),
    lines.length ? charts(panel, lines) : empty(picked.size ? "There is no curve to show." : "Select rows to draw their curves."));
}

const tableOf = (panel, comparison) => panel.memo("table", [comparison], () => readTable(comparison));

/** Shows the board's next `comparison`. A run's index may change, so the viewer's choices go by its folder. */
export function renewComparison(panel, comparison) {
  const { ui, state } = panel;
  const indices = new Map(comparison.folders.map((folder, run) => [folder, run]));
  const kept = [...ui.picked].map(([run, color]) => [indices.get(state.comparison.folders[run]), color]).filter(([run]) => run != null);
  // Until the viewer picks, the first rows are drawn, so a new run's curves come by themselves.
  const wanted = ui.hasPicked ? kept.map(([run]) => run) : comparison.listed.slice(0, comparison.first_drawn);
  ui.picked = wanted.reduce((picked, run) => (picked.has(run) ? picked : pickedWith(picked, run)), new Map(kept.filter(([run]) => wanted.includes(run))));
  ui.sort = tableOf(panel, comparison).columns.find(({ name, kind }) => name === ui.sort?.name && kind === ui.sort.kind) ?? null;
  ui.curves = undefined;
  panel.update({ comparison });
}

export function comparisonView(panel) {
  const { ui, state: { comparison } } = panel;
  const { verdict, notices, footnotes, ranked, order, first_drawn, max_drawn } = comparison;
  const table = tableOf(panel, comparison);
  ui.picked ??= pickedOf(table.order.slice(0, first_drawn));
  const { runs: matching, problem } = panel.memo("filtered", [table, ui.filter], () => filtered(table, ui.filter));
  const runs = panel.memo("sorted", [matching, ui.sort, ui.descending], () => sorted(matching, ui.sort, ui.descending));
  const pick = (some) => () => panel.set({ picked: pickedOf(some), hasPicked: true, refused: false });
  const count = runs.length < order.length ? `${whole(runs.length)} of ${plural(order.length, "run")}` : plural(order.length, "run");
  return h("div.wb-body.wb-comparison", null,
    heading([comparison.folders ? "Runs " : "Comparison ", h("span.wb-muted.wb-total", { role: "status" }, count)],
      h("input.wb-filter", {
        type: "search", placeholder: "Filter: adam width>=64", "aria-label": "Filter runs", title: FILTER_HINT, value: ui.filter,
        oninput: (event) => panel.set({ filter: event.target.value, pages: 1 }),
      }),
      h("span.wb-buttons", null,
        button(order.length > first_drawn ? `Select first ${first_drawn}` : "Select all", pick(runs.slice(0, first_drawn))),
        button("Select none", pick([])),
        button("CSV", () => downloadCsv(table, runs), { title: "Download the rows that match, in this order" }))),
    verdict && banner(ranked ? "good" : "warn", verdict),
    notices.length > 0 && banner("warn", notices.join("\n")),
    panel.memo("rows", [runs, ui.picked, ui.pages], () => runsTable(panel, table, runs, (run) => toggle(panel, run))),
    !runs.length && empty(problem ?? "No run matches the filter."),
    ui.refused && banner("warn", `At most ${max_drawn} runs are drawn at once. Deselect one first.`),
    pickedCurves(panel, table),
    sweepView(panel, table, matching),
    h("div.wb-note", null, footnotes.map((line) => h("div", null, line))));
}
