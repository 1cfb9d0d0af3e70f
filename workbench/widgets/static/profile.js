// The profiler's panel: one profile, or the latest two side by side.
import { h } from "./dom.js";
import { bytes, layerName, milliseconds, whole } from "./format.js";
import { badge, banner, choice, deviceBadge, empty, heading, layerLink, obstacles, stat, taken, task } from "./parts.js";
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
    taken(profile),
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
    sides((profile, name) => [h("span.wb-title", null, name), figures(profile), taken(profile)]),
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

/** The layers that changed device, each with its time on both and what that says. */
function movedTable(panel, moved) {
  const gain = (row) => ((row.cpu_ms ?? 0) - (row.gpu_ms ?? 0)) * (row.device === "gpu" ? 1 : -1);
  const why = (row) => (gain(row) >= 0.005 ? `${milliseconds(gain(row))} ms faster there` : "Goes with the others, which saves crossings");
  const time = (ms) => h("td.wb-number", null, milliseconds(ms));
  return h("div.wb-scroll.wb-times.wb-moved", null, h("table.wb-table", null,
    h("thead", null, h("tr", null, h("th", null, "Layer"), h("th", null, "Moved to"), h("th.wb-number", null, "GPU, ms"), h("th.wb-number", null, "CPU, ms"), h("th", null, "Why"))),
    h("tbody.wb-keys", null, [...moved].sort((one, other) => gain(other) - gain(one)).map((row) => h("tr", null,
      h("td", null, layerLink(panel, row.layer)), h("td", null, deviceBadge(row.device)), time(row.gpu_ms), time(row.cpu_ms), h("td.wb-muted", null, why(row)))))));
}

export function autoplaceView(panel) {
  const { autoplace, controls } = panel.state;
  if (!autoplace) return null;
  const inForce = autoplace.state === "in force";
  const rules = autoplace.rules.map((rule) => badge(`${layerName(rule.layers)} on ${rule.device}`, rule.device));
  return h("div.wb-stack.wb-autoplace", null,
    banner(inForce ? "good" : "neutral",
      h("span.wb-grow", null, autoplace.summary.join(" "), controls?.can_undo && !inForce && autoplace.state !== "edited" && " An earlier automatic placement is in force."),
      controls?.can_undo && task(panel, "undo", "Undo", { title: "Take back the automatic placement that is in force" })),
    inForce && rules.length > 0 && h("div.wb-line.wb-rules", null, h("span.wb-label", null, "Rules"), rules),
    trialsTable(autoplace),
    inForce && autoplace.moved.length > 0 && movedTable(panel, autoplace.moved),
    taken(autoplace));
}

export function profileView(panel) {
  const { profiles, autoplace, controls, plan, summary } = panel.state;
  const { rows, sort, descending, busy } = panel.ui;
  const inputs = [profiles, autoplace, plan, summary, JSON.stringify({ ...controls, learning_rate: null }), rows, sort, descending, busy];
  const buttons = () => h("span.wb-buttons", null,
    task(panel, "profile", "Profile", { class: profiles?.length ? null : "wb-primary" }),
    task(panel, "autoplace", "Autoplace", { title: "Measure each layer on each device, and keep the fastest placement" }));
  return panel.memo("profile", inputs, () => h("section.wb-stack", null,
    heading("Profile", controls?.measures && buttons()),
    obstacles(panel, "profile", "autoplace"),
    autoplaceView(panel),
    profiles?.length ? results(panel, profiles)
      : empty("Profile times every layer and op on the latest full batch, between two steps. It changes nothing.")));
}
