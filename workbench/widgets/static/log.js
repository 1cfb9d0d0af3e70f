// The fallback log and the findings.
import { h } from "./dom.js";
import { layerName, plural, whole } from "./format.js";
import { inspect } from "./health_marks.js";
import { faultsOf, statsOf, toneOf } from "./layer_stats.js";
import { badge, banner, button, deviceBadge, heading, layerLink } from "./parts.js";

// A missing gradient or a failed compilation is not cured by a rule.
const PINNABLE = ["unsupported", "dtype"];

export function versionsText(versions) {
  return Object.entries(versions).map(([name, version]) => `${name} ${version}`).join(", ");
}

function reportText({ hardware, log }, row, steps) {
  const gpu = hardware.simulated ? "simulated, not a real GPU" : (hardware.gpu ?? "none");
  const lines = {
    Fallback: row.cure ? `${row.cure} (${row.kind}), on ${row.to_device}`
      : `${row.op} in ${layerName(row.layer)} (${row.kind}), ${row.from_device} -> ${row.to_device}`,
    Message: row.message,
    Remedy: row.remedy,
    Source: row.source,
    Steps: `${steps}, from step ${row.first_step}`,
    Hardware: `GPU: ${gpu}; CPU: ${hardware.cpu}`,
    Versions: versionsText(log.versions),
  };
  return Object.entries(lines).filter(([, text]) => text).map(([name, text]) => `${name}: ${text}`).join("\n");
}

async function copy(panel, index, text) {
  try {
    await navigator.clipboard.writeText(text);
    panel.set({ copied: { index } });
    setTimeout(() => panel.ui.copied?.index === index && panel.set({ copied: null }), 2000);
  } catch {
    // The clipboard is closed to pages served over plain HTTP, so show the text to copy by hand.
    panel.set({ copied: { index, text } });
  }
}

function fallbackRow(panel, row, index) {
  const { controls, counts, rules } = panel.state;
  const { layer, to_device: device } = row;
  const op = row.op === "*" ? null : row.op; // The refusal could be traced only as far as the layer.
  const moved = row.from_device !== device && Boolean(row.from_device && device);
  const pinned = rules?.some((rule) => rule.layer === layer && rule.op === op && rule.device === device);
  const copied = panel.ui.copied?.index === index && panel.ui.copied;
  // A crash that moved nothing happened at one step, and has no effect on the later ones.
  const isEvent = !counts[index] || (row.kind === "crash" && !moved);
  const when = isEvent ? `at step ${whole(row.first_step)}` : `${plural(counts[index], "step")}, from step ${whole(row.first_step)}`;
  return h("div.wb-fallback", null,
    h("div.wb-line", null,
      row.cure ? h("b.wb-cure", null, row.cure) : [
        layer === "*" ? h("span", null, op ? "Any layer" : "The whole step") : layerLink(panel, layer, op),
        op && h("code", null, h("b", null, op)),
      ],
      moved && h("span", null, deviceBadge(row.from_device), " → ", deviceBadge(device)),
      badge(row.kind, row.kind === "crash" ? "bad" : ""),
      h("span.wb-muted.wb-grow", null, row.outside ? "outside any run" : when),
      rules && moved && PINNABLE.includes(row.kind) &&
        button(pinned ? "Pinned" : "Pin as rule", () => panel.send({ action: "place", layer, op, device }), {
          disabled: pinned || !controls.place,
          title: `Place this op on the ${device.toUpperCase()} from the start, so that it is never refused`,
        }),
      button(copied && !copied.text ? "Copied" : "Copy report", () => copy(panel, index, reportText(panel.state, row, counts[index])))),
    h("div.wb-message", { class: row.cure ? "wb-prose" : null }, row.message),
    h("div.wb-line.wb-muted", null, h("span.wb-remedy", null, row.remedy), h("code", null, row.source)),
    copied && copied.text && h("pre.wb-report", null, copied.text));
}

export function fallbacksView(panel) {
  const rows = panel.state.log?.fallbacks ?? [];
  const summary = rows.length ? badge(whole(rows.length), "warn") : h("span.wb-muted", null, "Nothing has left its device.");
  return h("section.wb-log", null,
    h("div.wb-line", null, h("span.wb-title", null, "Fallbacks"), summary),
    h("div.wb-fallbacks", null, rows.map((row, index) => fallbackRow(panel, row, index))));
}

/** If a finding ended the run, what the error says beyond it. The header then shows no error. */
function restOfError({ state: { progress } }, { message }) {
  return progress?.error.includes(message) && progress.error.split(message)[1];
}

/** Whether the layer had this fault, and the latest measured step does not show it. */
function hasCleared(panel, { layer, code }) {
  return Boolean(statsOf(panel)?.faults(layer).includes(code)) && !faultsOf(panel).has(layer);
}

/** One that is shown `withLayer` names its layer, and leads to it. */
export function findingBanner(panel, finding, withLayer = false) {
  const { code, layer, step, message } = finding;
  const [stats, cleared] = [statsOf(panel), hasCleared(panel, finding)];
  const isMeasured = layer ? stats?.rows.has(layer) : stats?.faults(layer).includes(code);
  return banner(cleared ? "neutral" : toneOf(code),
    h("span.wb-grow", null,
      h("b", null, code), ` at step ${whole(step)}`, withLayer && layer && [" in ", layerLink(panel, layer)],
      cleared && [" ", badge("cleared", "good", "The latest measured step does not show this fault")],
      ": ", message, withLayer && restOfError(panel, finding)),
    withLayer && isMeasured && button("Inspect", () => inspect(panel, layer), { "aria-label": `Inspect ${layerName(layer)}`, title: "Show this layer's figures" }));
}

export function findingsView(panel) {
  return h("div.wb-findings", null, (panel.state.log?.findings ?? []).map((finding) => findingBanner(panel, finding, true)));
}

export function detailsView(panel) {
  const { details, log, hardware } = panel.state;
  const table = (rows) => h("dl.wb-pairs", null, rows.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
  const history = (changes) => table(changes.map(([step, summary]) => [`from step ${whole(step)}`, summary]));
  const machine = [["GPU", hardware.gpu ?? "none"], ["CPU", hardware.cpu], ...Object.entries(log.versions)];
  return h("div.wb-details", null,
    h("section", null, heading("Settings"), table(details.settings)),
    h("section", null,
      heading("Placement"), history(details.changes),
      details.freezes.length > 0 && [heading("Freezing"), history(details.freezes)],
      heading("Machine"), table(machine)));
}
