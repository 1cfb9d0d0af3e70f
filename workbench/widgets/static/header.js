// The run's name, status and figures, with the buttons that control it.
import { h } from "./dom.js";
import { bytes, duration, milliseconds, number, whole } from "./format.js";
import { badge, banner, button, stat } from "./parts.js";

const TONES = { running: "good", finished: "good", paused: "warn", interrupted: "warn", failed: "bad", crashed: "bad" };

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
    disabled: !controls.run || !statuses.includes(progress?.status),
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
    if (event.key === "Enter" || event.key === "Escape") event.target.blur();
  };
  // The box always goes back to what the optimizer really has.
  const onblur = (event) => (event.target.value = number(panel.state.controls.learning_rate));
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
    stat("Epoch", whole(progress.epoch), outOf(progress.epochs)),
    stat("Samples/s", progress.rate >= 100 ? whole(progress.rate) : number(progress.rate || null, 3)),
    stat("Step time", milliseconds(progress.step_ms), progress.step_ms != null && "ms"),
    progress.left == null ? stat("Time", duration(progress.seconds)) : stat("Time left", duration(progress.left)),
    stat("Memory", bytes(progress.memory || null)),
    learningRate(panel));
}

/** What Python had to say about the latest click. */
export function notice(panel) {
  const { notice: message } = panel.state;
  if (!message || panel.ui.dismissed === message.id) return null;
  return banner(message.tone, h("span.wb-grow", null, message.text),
    button("Dismiss", () => panel.set({ dismissed: message.id })));
}

export function header(panel) {
  const { progress, controls, hardware, title } = panel.state;
  const status = progress?.status ?? "ready";
  const done = progress?.total_steps ? Math.min(progress.step / progress.total_steps, 1) : 0;
  return h("header", null,
    h("div.wb-top", null,
      h("span.wb-status", { class: TONES[status] && `wb-${TONES[status]}`, "data-status": status }, status),
      h("span.wb-run", { title: progress?.name }, progress?.name ?? title),
      hardwareBadge(hardware),
      h("span.wb-grow"),
      controls?.has_buttons && runButtons(panel)),
    figures(panel),
    h("div.wb-progress", { role: "progressbar", "aria-label": "Steps done", "aria-valuenow": Math.round(100 * done) },
      h("i", { style: `width:${100 * done}%` })),
    controls?.hint && h("div.wb-hint", null, controls.hint),
    progress?.error && banner("bad", progress.error),
    notice(panel));
}
