// The check: a verdict, its cure, and each layer's error against its tolerance.
import { h } from "./dom.js";
import { number, plural } from "./format.js";
import { badge, banner, choice, deviceBadge, empty, heading, layerLink, obstacles, taken, task } from "./parts.js";

const MAX_ROWS = 600;
const DECADES = 4; // The bars run from this many powers of ten below the tolerance to as many above.
const TONES = { agrees: "good", differs: "bad", avoided: "warn", imprecise: "warn", skipped: "" };

const figure = (value) => (value === "inf" ? Infinity : value);

function ratioOf(row) {
  if (row.error == null) return null;
  return row.error === 0 ? 0 : figure(row.error) / row.tolerance;
}

function errorBar(ratio, title = null) {
  if (ratio == null) return h("td.wb-muted", null, "–");
  const share = Math.min(Math.max((Math.log10(ratio) / DECADES + 1) / 2, 0.01), 1);
  const text = ratio === 0 ? "exact" : ratio === Infinity ? "∞" : ratio < 0.001 ? "< 0.001×" : `${number(ratio, 2)}×`;
  return h("td", { title }, h("div.wb-meter", null,
    h("span.wb-track.wb-tolerance", null, h("i", { class: ratio > 1 ? "wb-bad" : "wb-good", style: `width:${100 * share}%` })),
    h("span.wb-figure", null, text)));
}

function opCell(row) {
  return h("td", { title: [row.source, row.note].filter(Boolean).join("\n") },
    h("code", null, row.op === "*" ? "its own code" : row.op), row.compiled && [" ", badge("compiled")]);
}

function statusCell(row) {
  return h("td.wb-nowrap", { title: row.note || null },
    badge(row.status, TONES[row.status]), row.device && [" ", deviceBadge(row.device), " is wrong"]);
}

function table(panel, check) {
  const byLayer = panel.ui.checkRows === "layers";
  const all = byLayer ? check.layers : panel.ui.checkRows === "ops" ? check.rows : check.rows.filter((row) => row.status === "differs");
  // Past the limit, only the rows that need attention are kept.
  const rows = all.filter((row, index) => index < MAX_ROWS || row.status === "differs").slice(0, 2 * MAX_ROWS);
  const titles = byLayer ? ["Forward", "Backward"] : ["Op", "Phase", "Error"];
  const cells = (row) => byLayer
    ? [errorBar(figure(row.forward)), errorBar(figure(row.backward))]
    : [opCell(row), h("td", null, row.phase),
      errorBar(ratioOf(row), `Error ${number(figure(row.error), 2)}, tolerance ${number(row.tolerance, 2)}`)];
  if (!rows.length) return empty("No op differs.");
  return h("div.wb-scroll", null,
    h("table.wb-table.wb-check", null,
      h("thead", null, h("tr", null, ["Layer", ...titles, "Result"].map((title) => h("th", null, title)))),
      h("tbody.wb-keys", null, rows.map((row) => h("tr", { "data-status": row.status },
        h("td", null, layerLink(panel, row.layer, row.op)), cells(row), statusCell(row))))),
    rows.length < all.length && empty(`${plural(all.length - rows.length, "more row")} in check.rows.`));
}

function result(panel, check) {
  const tone = check.ok ? (check.outdated ? "neutral" : "good") : check.ok == null || check.applied ? "warn" : "bad";
  return [
    banner(tone, h("span.wb-grow.wb-verdict", null, check.outdated && h("b", null, `${check.outdated} `), check.verdict),
      panel.state.controls?.can_apply && task(panel, "apply", "Apply", { class: "wb-primary", title: "Place the faulty parts on the other device" })),
    taken(check),
    check.rows.length > 0 && [
      h("div.wb-line", null,
        choice(panel, "checkRows", { layers: "Layers", ops: "Ops", ...(check.first && { faults: "Faults" }) }),
        h("span.wb-note", null, "Each error as a multiple of its tolerance, on a log scale. The line marks the tolerance.")),
      table(panel, check),
    ],
  ];
}

export function checkView(panel) {
  const { check, controls, plan } = panel.state;
  const { checkRows, busy } = panel.ui;
  const inputs = [check, plan, JSON.stringify({ ...controls, learning_rate: null }), checkRows, busy];
  return panel.memo("check", inputs, () => h("section.wb-stack", null,
    heading("Check", controls?.measures && task(panel, "check", "Check", { class: check ? null : "wb-primary" })),
    obstacles(panel, "check"),
    check ? result(panel, check)
      : empty("Check runs the latest full batch on both devices, and compares every value and gradient. It changes nothing.")));
}
