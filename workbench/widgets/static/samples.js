// What was logged beside the numbers: texts, images, audio and figures, with a slider over steps.
import { h } from "./dom.js";
import { whole } from "./format.js";
import { button, heading } from "./parts.js";
import { COLORS, PALETTE, translucent } from "./plots.js";

const PLOTLY_PLOT_COLOR = "#E5ECF6"; // That of the template which a figure has unless it chose one.
const IMAGE_SIDE = 280;

const stepText = (step) => `step ${Number.isInteger(step) ? whole(step) : step}`;
const isConnected = ({ state: { link = "live" } }) => link === "live";

/** Asks Python for the chosen stop. One request waits at a time, since a busy kernel queues them. */
function request(panel) {
  const ui = panel.ui.samples;
  if (!isConnected(panel)) ui.asked = false; // The answer may have been lost.
  else if (panel.send && ui.chosen && !ui.asked && ui.answer?.moment !== ui.chosen.moment) {
    ui.asked = true;
    panel.send({ action: "samples", moment: ui.chosen.moment });
  }
}

/** Takes Python's answer. It is this view's alone, so two views of a panel can show two steps. */
export function takeSamples(panel, answer) {
  const ui = panel.ui.samples;
  if (!ui?.asked) return;
  Object.assign(ui, { asked: false, answer });
  panel.draw();
}

/** Plotly's default look gives way to the theme. Any look that the user chose is kept. */
function themed({ data, layout }) {
  const template = layout.template?.layout ?? {};
  const follows = !layout.paper_bgcolor && !layout.plot_bgcolor && [undefined, PLOTLY_PLOT_COLOR].includes(template.plot_bgcolor);
  const [clear, faint] = ["rgba(0,0,0,0)", translucent(COLORS.other, 0.3)];
  const axis = (given) => ({ ...given, automargin: true, gridcolor: faint, linecolor: faint, zerolinecolor: faint, zerolinewidth: 1 });
  const look = follows && {
    paper_bgcolor: clear, plot_bgcolor: clear, font: { size: 11, color: COLORS.other },
    colorway: template.colorway ?? PALETTE, xaxis: axis(template.xaxis), yaxis: axis(template.yaxis),
  };
  const margin = { l: 40, r: 16, t: layout.title?.text || layout.annotations?.length ? 44 : 16, b: 36 };
  return { follows, data, layout: { ...layout, template: { ...layout.template, layout: { ...template, margin, ...look } } } };
}

function figure(panel, item, index) {
  const element = panel.plot(`sample ${index}`, [item.value], () => {
    const { follows, data, layout } = themed(JSON.parse(item.value));
    element.classList.toggle("wb-plot", follows);
    // A zoom lasts from step to step, and not from one name to another.
    return { data, layout: { ...layout, uirevision: item.name } };
  });
  return h("div.wb-sample-plot", null, element);
}

/** A small image grows by a whole factor, so that its pixels stay squares of one size. */
function enlarge({ target: image }) {
  const [width, height] = [image.naturalWidth, image.naturalHeight];
  const factor = Math.max(Math.floor(Math.min(IMAGE_SIDE / Math.min(width, height), (3 * IMAGE_SIDE) / width, (2 * IMAGE_SIDE) / height)), 1);
  image.style.width = `${width * factor}px`;
  image.style.imageRendering = factor > 1 ? "pixelated" : "auto";
}

const BODIES = {
  text: (panel, item) => h("pre.wb-sample-text", { tabindex: 0 }, item.value),
  image: (panel, item) => h("img", { src: item.value, alt: `${item.name} at ${stepText(item.step)}`, onload: enlarge }),
  audio: (panel, item) => h("audio", { src: item.value, controls: true, "aria-label": item.name }),
  figure,
};

function card(panel, item, index) {
  return h("figure.wb-sample", { "data-kind": item.kind, "data-sample": item.name },
    h("figcaption.wb-caption", null,
      h("span.wb-name", { title: item.name }, item.name),
      h("span.wb-key", null, ["image", "audio"].includes(item.kind) && `${item.about} · `, stepText(item.step))),
    item.problem ? h("div.wb-hint", null, item.problem) : BODIES[item.kind](panel, item, index),
    item.note && h("div.wb-note", null, item.note));
}

/** The view of the stop at `index`, or else the nearest thing to it that the browser has. */
function viewAt({ state: { samples }, ui }, index) {
  if (samples.views) return { ...samples.views[index], items: samples.views[index].items.map((item) => samples.items[item]) };
  return (ui.samples.chosen && ui.samples.answer?.items && ui.samples.answer) || samples.latest;
}

function whyNotYet(panel) {
  const { state: { controls, progress }, ui } = panel;
  if (!isConnected(panel)) return `Other steps need the ${panel.host}.`;
  if (ui.samples.answer && !ui.samples.answer.items) return "This run is no longer in memory, and was not stored.";
  return controls?.hint && !progress?.is_followed ? "That step loads when the kernel is free." : "Loading…";
}

export function samplesView(panel) {
  const { samples, progress } = panel.state;
  if (panel.ui.samples?.run !== progress.id) panel.ui.samples = { run: progress.id };
  const [ui, { stops }] = [panel.ui.samples, samples];
  const last = stops.length - 1;
  const index = ui.chosen ? Math.max(stops.findLastIndex(([moment]) => moment <= ui.chosen.moment), 0) : last;
  const choose = (at) => {
    ui.chosen = at < last ? { moment: stops[at][0], step: stops[at][1] } : null;
    if (!ui.chosen) ui.answer = null;
    panel.draw();
  };
  request(panel);
  const view = viewAt(panel, index);
  const waits = ui.chosen && view.moment !== ui.chosen.moment;
  const step = stepText(ui.chosen?.step ?? stops[last][1]);
  return h("section.wb-samples", null,
    heading("Samples",
      h("span.wb-note", { role: "status" }, waits && whyNotYet(panel)),
      h("label.wb-field", null, h("span.wb-step", null, step), h("input", {
        type: "range", min: 0, max: last, value: index, disabled: !last, "aria-label": "Step", "aria-valuetext": step,
        oninput: (event) => choose(Number(event.target.value)),
      })),
      button("Latest", () => choose(last), { disabled: !ui.chosen })),
    h("div.wb-sample-cards", { class: waits ? "wb-waiting" : null }, view.items.map((item, at) => card(panel, item, at))),
    view.omitted > 0 && h("div.wb-note", null, `${whole(view.omitted)} more names are in run.media.`),
    samples.total > stops.length && h("div.wb-note", null, `This report has ${whole(stops.length)} of the ${whole(samples.total)} steps with samples. run.media has them all.`));
}
