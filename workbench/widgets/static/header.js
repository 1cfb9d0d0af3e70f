// The run's name, status and figures, with the buttons that control it.
import { h } from "./dom.js";
import { duration, milliseconds, number, whole } from "./format.js";
import { endingHints, errorBanner } from "./ending.js";
import { rest } from "./keys.js";
import { memoryFigure } from "./memory.js";
import { badge, banner, button, stat } from "./parts.js";

const TONES = { running: "good", finished: "good", paused: "warn", interrupted: "warn", failed: "bad", crashed: "bad", "kernel gone": "bad", disconnected: "warn" };
const LIVE = ["running", "paused"];
const LINKS = {
  gone: "The kernel has gone, so this panel no longer changes.",
  offline: "The connection to the kernel is lost, so this panel may be out of date.",
  unreachable: "The board does not answer, so this page may be out of date. The runs do not depend on it.",
  failed: "The board could not read this.",
  refused: "The board no longer knows this page. Open the address that `workbench board` printed.",
};

export function hardwareBadge({ gpu, cpu, simulated, note }) {
  if (simulated) return badge("GPU simulated", "warn", note);
  return gpu ? badge(gpu, "gpu", `CPU: ${cpu}`) : badge("CPU only", "cpu", cpu);
}

export function hardwareNote(panel) {
  const note = panel.state.hardware?.note;
  return note && h("div.wb-note", null, note);
}

function runButtons(panel) {
  const { progress, controls } = panel.state;
  const control = (label, ...statuses) => button(label, () => panel.send({ action: label.toLowerCase() }), {
    disabled: !(controls.run || (label === "Stop" && controls.stop)) || !statuses.includes(progress?.status),
  });
  return h("span.wb-buttons", null, control("Pause", "running"), control("Resume", "paused"), control("Stop", "running", "paused"));
}

function learningRate(panel) {
  const { controls, progress } = panel.state;
  const value = controls?.learning_rate ?? progress?.learning_rate;
  if (value == null) return null;
  if (controls?.learning_rate == null) return stat("Learning rate", number(value));
  const onkeydown = (event) => {
    if (event.key === "Enter") panel.send({ action: "learning_rate", value: event.target.value });
    if (event.key === "Enter" || event.key === "Escape") rest(event.target.parentElement);
  };
  // The box always goes back to what the optimizer really has.
  const onblur = (event) => (event.target.value = number(panel.state.controls.learning_rate ?? value));
  const title = "Type a number and press Enter. It applies from the next step.";
  return h("label.wb-stat", null,
    h("span.wb-label", null, "Learning rate"),
    h("input.wb-rate", { type: "text", value: number(value), disabled: !controls.place, title, onkeydown, onblur }));
}

function figures(panel) {
  const progress = panel.state.progress ?? {};
  const outOf = (total) => total && `/ ${whole(total)}`;
  return h("div.wb-stats", null,
    stat("Step", whole(progress.step), outOf(progress.total_steps)),
    progress.epoch === null ? null : progress.validations == null ? stat("Epoch", whole(progress.epoch), outOf(progress.epochs)) : stat("Validations", whole(progress.validations)),
    stat("Samples/s", progress.rate >= 100 ? whole(progress.rate) : number(progress.rate || null, 3)),
    stat("Step time", milliseconds(progress.step_ms), progress.step_ms != null && "ms"),
    progress.left == null || statusOf(panel) !== progress.status ? stat("Time", duration(progress.seconds)) : stat("Time left", duration(progress.left)),
    memoryFigure(progress),
    learningRate(panel));
}

/** The run's status, unless the kernel can no longer vouch for it. */
function statusOf({ state: { progress, link } }) {
  const status = progress?.status ?? "ready";
  if (progress?.taken && LIVE.includes(status)) return `was ${status}`;
  // A run in another process does not end with this kernel.
  if (link === "gone" && LIVE.includes(status) && progress.is_followed) return `was ${status}`;
  if (link === "gone" && (LIVE.includes(status) || !progress)) return "kernel gone";
  return LINKS[link] && LIVE.includes(status) ? "disconnected" : status;
}

/** The kernel's other live runs, which a cell that is run again leaves behind. */
function otherRuns(panel) {
  const { others, progress, controls, link } = panel.state;
  if (!others?.length || link === "gone") return null;
  const slows = LIVE.includes(progress?.status) && others.some((run) => run.status === "running");
  const one = others.length === 1;
  const lead = `This kernel has ${one ? "another run" : `${others.length} other runs`} under way${slows ? `, which slow${one ? "s" : ""} this one` : ""}.`;
  const line = (run) => h("div.wb-line", null,
    h("span.wb-grow", null, h("b", null, run.name), ` began at ${run.began}${run.status === "paused" ? ", and is paused" : ""}`),
    button("Stop", () => panel.send({ action: "stop", run: run.id }), {
      "aria-label": `Stop ${run.name}, begun at ${run.began}`, disabled: !run.can_stop || !controls?.place,
    }));
  return banner("warn", h("div.wb-stack.wb-grow.wb-others", null, lead, others.map(line)));
}

/** What Python had to say about the latest click, or that it can say nothing. */
export function notice(panel) {
  const { notice: message, link, problem, progress } = panel.state;
  // The cell of a run from elsewhere may be the one that launched it, and would launch another.
  const more = link === "gone" && !progress?.is_followed ? "Run its cell again." : problem;
  if (LINKS[link]) return h("div.wb-hint.wb-link-lost", null, LINKS[link], more && ` ${more}`);
  if (!message || panel.ui.dismissed === message.id) return null;
  return banner(message.tone, h("span.wb-grow", null, message.text),
    button("Dismiss", () => panel.set({ dismissed: message.id })));
}

export function header(panel) {
  const { progress, controls, hardware, title, log } = panel.state;
  const status = statusOf(panel);
  // A finding that ended the run says the same as the error, and links to its layer.
  const error = !log?.findings.some((finding) => progress?.error.includes(finding.message)) && progress?.error;
  // A supervised run has its folder before its process has started.
  const hasLookedAtDevices = !progress?.is_supervised || Boolean(panel.state.plan || progress.step);
  const done = progress?.total_steps ? Math.min(progress.step / progress.total_steps, 1) : 0;
  return h("header", null,
    h("div.wb-top", null,
      h("span.wb-status", { class: TONES[status] && `wb-${TONES[status]}`, "data-status": status }, status),
      h("span.wb-run", { title: progress?.name }, progress?.name ?? title),
      hasLookedAtDevices && hardwareBadge(hardware),
      log?.fallbacks.filter((row) => row.cure && !row.outside).map((row) => badge(row.cure, "warn", row.message)),
      h("span.wb-grow"),
      progress?.taken && h("span.wb-note.wb-taken", null, `As of ${progress.taken}`),
      controls?.has_buttons && runButtons(panel)),
    figures(panel),
    h("div.wb-progress", { role: "progressbar", "aria-label": "Steps done", "aria-valuenow": Math.round(100 * done) },
      h("i", { style: `width:${100 * done}%` })),
    controls?.hint && h("div.wb-hint", null, controls.hint),
    progress?.limits && h("div.wb-hint.wb-limits", null, progress.limits),
    error && errorBanner(error),
    notice(panel),
    endingHints(panel, status),
    otherRuns(panel));
}
