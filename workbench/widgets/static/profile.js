// The profiler's panel: one profile, or the latest two side by side.
import { h } from "./dom.js";
import { bytes, layerName, milliseconds, whole } from "./format.js";
import { badge, banner, choice, empty, heading, stat, task } from "./parts.js";
import { icicle, memoryChart, timeline } from "./profile_charts.js";
import { overheadsTable, pairTable, timesTable } from "./profile_tables.js";

const lengthOf = ({ timeline: spans }) => (spans.length ? spans.at(-1).start_ms + spans.at(-1).ms : 1);

function figures(profile) {
  return h("div.wb-stats", null,
    stat(profile.compiled ? "Compiled step" : "Uncompiled step", milliseconds(profile.step_ms), `± ${milliseconds(profile.spread_ms)} ms`),
    stat("Rows, unfused", milliseconds(profile.rows_ms), "ms"),
    stat("Batch", whole(profile.batch_size)),
    stat("Peak memory", bytes(profile.memory.peak)));
}

const sentences = (texts) => h("ul.wb-sentences", null, texts.map((text) => h("li", null, text)));

function single(panel, profile, ofOps, picker) {
  return [
    h("div.wb-lead", null, sentences(profile.summary), figures(profile)),
    picker,
    timesTable(panel, profile, ofOps),
    timeline(panel, "latest", profile, lengthOf(profile)),
    h("div.wb-columns", null, icicle(panel, "latest", profile), memoryChart(profile)),
    overheadsTable(profile),
  ];
}

function pair(panel, profiles, picker) {
  const until = Math.max(...profiles.map(lengthOf));
  const sides = (draw) => h("div.wb-details", null, profiles.map((profile, index) =>
    h("div.wb-stack", null, draw(profile, index ? "After" : "Before"))));
  return [
    panel.state.summary && sentences(panel.state.summary),
    sides((profile, name) => [h("span.wb-title", null, name), figures(profile)]),
    picker,
    pairTable(panel, ...profiles),
    sides((profile, name) => [timeline(panel, name, profile, until), icicle(panel, name, profile), memoryChart(profile, profiles)]),
  ];
}

function results(panel, profiles) {
  const options = { layers: "Layers", ops: "Ops", ...(profiles.length > 1 && { pair: "Before and after" }) };
  const picker = h("div.wb-line", null, choice(panel, "rows", options));
  const { rows } = panel.ui;
  return rows === "pair" && profiles.length > 1 ? pair(panel, profiles, picker) : single(panel, profiles.at(-1), rows === "ops", picker);
}

function trialsTable({ trials }) {
  const most = Math.max(...trials.map((trial) => trial.step_ms ?? 0), 1e-9);
  return h("table.wb-table", null, h("tbody", null, trials.map((trial) => h("tr", null,
    h("th", { scope: "row" }, trial.placement),
    h("td.wb-trial", null, trial.step_ms != null && h("div.wb-meter", { title: `± ${milliseconds(trial.spread_ms)} ms` },
      h("span.wb-track", null, h("i", { class: trial.kept ? "wb-good" : "wb-neutral", style: `width:${(100 * trial.step_ms) / most}%` })),
      h("span.wb-figure", null, `${milliseconds(trial.step_ms)} ms`))),
    h("td.wb-muted", null, trial.kept && [badge("kept", "good"), " "], trial.remark)))));
}

export function autoplaceView(panel) {
  const { autoplace } = panel.state;
  if (!autoplace) return null;
  const inForce = autoplace.changed && !autoplace.undone;
  const rules = autoplace.rules.map((rule) => badge(`${layerName(rule.layers)} on ${rule.device}`, rule.device));
  return h("div.wb-stack.wb-autoplace", null,
    banner(inForce ? "good" : "neutral",
      h("span.wb-grow", null, autoplace.undone ? "The automatic placement has been undone." : autoplace.summary.join(" ")),
      inForce && task(panel, "undo", "Undo", { title: "Take these rules back" })),
    inForce && rules.length > 0 && h("div.wb-line.wb-rules", null, h("span.wb-label", null, "Rules"), rules),
    !autoplace.undone && trialsTable(autoplace));
}

export function profileView(panel) {
  const { profiles, autoplace, controls, plan, hardware } = panel.state;
  const { rows, sort, descending, busy } = panel.ui;
  const inputs = [profiles, autoplace, plan, controls?.place, controls?.measures, rows, sort, descending, busy];
  const buttons = () => h("span.wb-buttons", null,
    task(panel, "profile", "Profile", { class: profiles?.length ? null : "wb-primary" }),
    hardware.gpu && task(panel, "autoplace", "Autoplace", { title: "Measure each layer on each device, and keep the fastest placement" }));
  return panel.memo("profile", inputs, () => h("section.wb-stack", null,
    heading("Profile", controls?.measures && buttons()),
    autoplaceView(panel),
    profiles?.length ? results(panel, profiles)
      : empty("Profile times every layer and op on the latest batch, between two steps. It changes nothing.")));
}
