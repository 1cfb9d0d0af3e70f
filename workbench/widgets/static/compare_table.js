// A comparison's table, with one row for each run.
import { cellText, shortened } from "./compare_rows.js";
import { h } from "./dom.js";
import { whole } from "./format.js";
import { badge, button } from "./parts.js";

const PAGE_ROWS = 100;
const TONES = { finished: "good", running: "good", failed: "bad", crashed: "bad", paused: "warn", interrupted: "warn" };

/** A click sorts upwards, a second downwards, and a third goes back to the ranking. */
function head(panel, column, props) {
  const { sort, descending } = panel.ui;
  const active = sort === column;
  const onclick = () => panel.set({ sort: active && descending ? null : column, descending: active && !descending });
  return h("th", { ...props, scope: "col", "aria-sort": active ? (descending ? "descending" : "ascending") : null },
    h("button", { type: "button", title: column.title, onclick }, shortened(column.title)));
}

/** On the board, each run has a page. */
function openLink(panel, run) {
  const { folders, labels } = panel.state.comparison;
  const onclick = (event) => event.stopPropagation();
  return folders && h("a.wb-open", { href: `?run=${encodeURIComponent(folders[run])}`, "aria-label": `Open ${labels[run]}`, onclick }, "Open");
}

function nameCell(panel, { labels, winner }, run, color) {
  return h("th", { scope: "row" }, h("div.wb-named", null,
    h("button.wb-pick", { type: "button", role: "checkbox", "aria-checked": Boolean(color), "aria-label": labels[run], title: labels[run] },
      h("i", { style: color && `background:${color};border-color:${color}` }),
      h("span", null, shortened(labels[run])),
      run === winner && badge("★ winner", "good")),
    openLink(panel, run)));
}

function valueCell(column, run, props) {
  const cell = column.cells[run];
  const text = shortened(cellText(column, cell));
  const title = cell != null && text !== String(cell) ? String(cell) : null;
  return h("td", { ...props, title }, column.name === "status" ? badge(text, TONES[text]) : text);
}

export function runsTable(panel, table, runs, toggle) {
  const { picked, pages = 1 } = panel.ui;
  const [names, ...columns] = table.columns;
  const groupOf = (column) => (column?.kind === "best" ? "last" : column?.kind);
  const looks = columns.map((column, index) => ({
    class: [column.numeric && "wb-number", column === table.result && "wb-result", groupOf(column) !== groupOf(columns[index - 1]) && "wb-group"].filter(Boolean).join(" "),
  }));
  // A drag that selects text to copy is no click.
  const onclick = (run) => ({ target }) => (target.closest("button") || getSelection().isCollapsed) && toggle(run);
  const shown = runs.slice(0, pages * PAGE_ROWS);
  return h("div.wb-scroll.wb-runs", null,
    h("table.wb-table", null,
      h("thead.wb-keys", null, h("tr", null, head(panel, names), columns.map((column, index) => head(panel, column, looks[index])))),
      h("tbody.wb-keys", null, shown.map((run) => h("tr", { class: run === table.winner && "wb-winner", onclick: onclick(run) },
        nameCell(panel, table, run, picked.get(run)), columns.map((column, index) => valueCell(column, run, looks[index])))))),
    runs.length > shown.length && h("div.wb-more", null,
      button("Show more", () => panel.set({ pages: pages + 1 })),
      h("span.wb-muted", null, ` ${whole(shown.length)} of ${whole(runs.length)} rows. Sorting and filtering take in them all.`)));
}
