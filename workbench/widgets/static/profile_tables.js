// A profile's sortable tables: layers, ops, and the layers of two profiles side by side.
import { h } from "./dom.js";
import { bytes, milliseconds, number, plural, shape, whole } from "./format.js";
import { badge, deviceBadge, deviceToggle, empty, layerLink } from "./parts.js";

const MAX_ROWS = 300;

const figure = (key, title, format, hint = null) => ({ key, title, hint, numeric: true, cell: (row) => format(row[key]) });
const blankIfZero = (format) => (value) => (value ? format(value) : "");

/** A time, with a bar in its device's colour. The paler part is the backward pass. */
function timeBar(row, ms, most) {
  if (!row) return h("span.wb-muted", null, "–");
  const part = (value, extra) => h("i", { class: `wb-${row.device} ${extra}`, style: `width:${(100 * value) / most}%` });
  const title = `On the ${row.device.toUpperCase()}, ± ${milliseconds(row.spread_ms)} ms`;
  return h("div.wb-meter", { title },
    h("span.wb-track", null, part(row.forward_ms, ""), part(row.backward_ms, "wb-pale")),
    h("span.wb-figure", null, milliseconds(ms)));
}

function layerColumn(panel) {
  const type = (row) => row.type && row.layer !== `<${row.type}>` && h("span.wb-muted", null, ` ${row.type}`);
  return { key: "layer", title: "Layer", cell: (row) => [layerLink(panel, row.layer, row.op), type(row)] };
}

/** The toggle shows where a row runs now, and its bar where it was measured. */
function deviceColumn(panel) {
  const { plan, rules } = panel.state;
  const key = (row) => JSON.stringify([row.layer, row.op ?? null]);
  const now = new Map(plan && rules ? [...plan.layers, ...plan.ops].map((row) => [key(row), row]) : []);
  const cell = (row) => (now.has(key(row)) ? deviceToggle(panel, now.get(key(row))) : deviceBadge(row.device));
  return { key: "device", title: "Device", cell };
}

function sortable(panel, columns, rows) {
  const { sort, descending } = panel.ui;
  const by = columns.find((column) => column.key === sort) ?? columns.find((column) => column.first);
  const compare = (one, other) => by.numeric
    ? (one[by.key] ?? 0) - (other[by.key] ?? 0)
    : String(one[by.key] ?? "").localeCompare(String(other[by.key] ?? ""), "en", { numeric: true });
  const sorted = [...rows].sort((one, other) => (descending ? compare(other, one) : compare(one, other)));
  const classOf = (column) => (column.bar ? "wb-bar-cell" : column.numeric ? "wb-number" : null);
  const head = (column) => h("th", { class: classOf(column), "aria-sort": column === by ? (descending ? "descending" : "ascending") : null },
    h("button", {
      type: "button", title: column.hint,
      onclick: () => panel.set({ sort: column.key, descending: column === by ? !descending : Boolean(column.numeric) }),
    }, column.title));
  return h("div.wb-scroll.wb-times", null,
    h("table.wb-table", null,
      h("thead", null, h("tr", null, columns.map(head))),
      h("tbody.wb-keys", null, sorted.slice(0, MAX_ROWS).map((row) =>
        h("tr", { "data-row": row.layer }, columns.map((column) => h("td", { class: classOf(column) }, column.cell(row))))))),
    rows.length > MAX_ROWS && empty(`${plural(rows.length - MAX_ROWS, "more row")}. Sort by another column to see them.`));
}

export function timesTable(panel, profile, ofOps) {
  const own = ofOps ? "total_ms" : "self_ms";
  const rows = ofOps ? profile.ops : profile.layers.filter((row) => row.calls > 0 || row.total_ms > 0);
  const most = rows.reduce((most, row) => Math.max(most, row[own]), 1e-9);
  const op = (row) => [h("code", { title: `${row.source} (${row.kernel} kernel)` }, row.op), row.reason === "fallback" && [" ", badge("fallback", "warn")]];
  return sortable(panel, [
    layerColumn(panel),
    ofOps && { key: "op", title: "Op", cell: op },
    deviceColumn(panel),
    {
      key: own, title: ofOps ? "Time, ms" : "Self, ms", hint: ofOps ? null : "Without the layer's children",
      numeric: true, bar: true, first: true, cell: (row) => timeBar(row, row[own], most),
    },
    figure("forward_ms", "Forward", milliseconds),
    figure("backward_ms", "Backward", milliseconds),
    !ofOps && figure("total_ms", "Total", milliseconds, "With the layer's children"),
    figure("calls", "Calls", whole),
    { ...figure("output_bytes", "Output"), cell: (row) => h("span", { title: bytes(row.output_bytes) }, shape(row.shape)) },
    !ofOps && figure("parameter_bytes", "Weights", blankIfZero(bytes)),
    figure("gflops", "GFLOP/s", blankIfZero((value) => number(value, 3))),
  ].filter(Boolean), rows);
}

export function pairTable(panel, before, after) {
  const [old, recent] = [before, after].map((profile) => new Map(profile.layers.map((row) => [row.layer, row])));
  const rows = [...new Map([...old, ...recent]).values()].map((row) => {
    const [before_ms, after_ms] = [old, recent].map((side) => side.get(row.layer)?.self_ms ?? 0);
    return { ...row, before_ms, after_ms, change: after_ms - before_ms };
  }).filter((row) => row.before_ms || row.after_ms);
  const most = rows.reduce((most, row) => Math.max(most, row.before_ms, row.after_ms), 1e-9);
  const side = (key, title, layers) =>
    ({ key, title, numeric: true, bar: true, cell: (row) => timeBar(layers.get(row.layer), row[key], most) });
  return sortable(panel, [
    layerColumn(panel),
    deviceColumn(panel),
    { ...side("before_ms", "Before, ms", old), first: true },
    side("after_ms", "After, ms", recent),
    figure("change", "Change", (value) => `${value < 0 ? "−" : "+"}${milliseconds(Math.abs(value))}`),
  ], rows);
}

export function overheadsTable({ overheads }) {
  return h("table.wb-table", null,
    h("thead", null, h("tr", null, h("th", null, "Outside the layers"), h("th.wb-number", null, "ms"), h("th", null, "Paid"), h("th"))),
    h("tbody", null, overheads.map((row) => h("tr", null,
      h("td", null, row.name), h("td.wb-number", null, milliseconds(row.ms)), h("td", null, row.paid), h("td.wb-muted", null, row.detail)))));
}
