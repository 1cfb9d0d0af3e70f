// Several runs: their curves laid over each other, and a table of what differs.
import { charts, curveControls, readLines } from "./curves.js";
import { h } from "./dom.js";
import { choice, empty, heading, swatch } from "./parts.js";
import { PALETTE } from "./plots.js";

const colorOf = (index) => PALETTE[index % PALETTE.length];

// One seed on two devices gives the same curve twice, so the one underneath is drawn wider.
const thicknessOf = (index, total) => (total === 2 ? [3.6, 1.4][index] : 1.8);

function runToggle(panel, { label }, index) {
  const onclick = () => {
    const hidden = new Set(panel.ui.hidden);
    if (!hidden.delete(index)) hidden.add(index);
    panel.set({ hidden });
  };
  const props = { type: "button", title: "Show or hide this run", "aria-pressed": !panel.ui.hidden.has(index), onclick };
  return h("button.wb-legend", props, swatch(colorOf(index), label));
}

export function comparisonView(panel) {
  const { runs, columns, basis, note } = panel.state.comparison;
  const { hidden } = panel.ui;
  const lines = panel.memo("lines", [runs, hidden], () => runs.flatMap((run, index) =>
    (hidden.has(index) ? [] : readLines(run.curves)).map((line) =>
      ({ ...line, color: colorOf(index), thickness: thicknessOf(index, runs.length), label: line.validation ? `${run.label} (validation)` : run.label }))));
  const table = h("table.wb-table.wb-comparison", null,
    h("thead", null, h("tr", null, h("th"), runs.map((run, index) => h("th", null, swatch(colorOf(index), run.label))))),
    h("tbody", null, columns.map(({ name, cells }) =>
      h("tr", null, h("th", { scope: "row" }, name), cells.map((cell) => h("td", null, cell))))));
  return h("div.wb-body", null,
    heading("Comparison", curveControls(panel), choice(panel, "axis", { step: "By step", time: "By time" })),
    h("div.wb-line", null,
      runs.map((run, index) => runToggle(panel, run, index)),
      lines.some((line) => line.validation) && h("span.wb-muted", null, "Dotted lines are validation.")),
    lines.length ? charts(panel, lines) : empty("There is no curve to show."),
    h("div.wb-scroll", null, table),
    h("div.wb-note", null, basis),
    note && h("div.wb-note", null, note));
}
