// The entry point in a notebook. anywidget calls `initialize` once, and `render` for each view.
import { hideSavedView, recoverLostView, watchKernel, writeSavedView } from "./notebook.js";
import { Panel } from "./panel.js";
import { loadPlotly } from "./plots.js";
import { takeSamples } from "./samples.js";
import { VIEWS } from "./views.js";

/** The manager gives up on a model after 2 s, which is too soon on a busy page. */
async function modelOf(manager, id, attempts = 15) {
  return manager.get_model(id).catch((error) => (attempts > 1 ? modelOf(manager, id, attempts - 1) : Promise.reject(error)));
}

export function initialize({ model: view }) {
  const [manager, key] = [view.widget_manager, view.get("_key")];
  recoverLostView(manager, key);
  // Here rather than in `render`, since a cell that is off screen may have no view.
  modelOf(manager, view.get("_panel")).then((model) => {
    const write = () => writeSavedView(manager, key, model.get("saved"));
    model.on("change:saved", write);
    write();
  }, () => {});
}

export async function render({ model: view, el }) {
  const manager = view.widget_manager;
  const model = await modelOf(manager, view.get("_panel"));
  const read = () => Object.fromEntries(model.get("_sections").map((name) => [name, model.get(name)]));
  const plotly = () => loadPlotly(async () => (await modelOf(manager, model.get("_library"))).get("gzip"));
  const kind = model.get("_kind");
  const send = (command) => model.send(command);
  const panel = new Panel(el, VIEWS[kind], read(), { send, plotly, alone: kind !== "dashboard" });

  let link = "live";
  const draw = () => panel.update({ ...read(), link, ...(link !== "live" && { controls: { has_buttons: model.get("controls")?.has_buttons } }) });
  const unwatch = watchKernel(manager, model, (now) => {
    link = now;
    panel.ui.busy = null;
    draw();
  });
  model.on("change", draw, panel);
  model.on("msg:custom", (reply) => (reply.samples ? takeSamples(panel, reply.samples) : panel.set({ busy: null })), panel);
  if (model.comm_live) send({ action: "attach" });

  hideSavedView(el, panel.root, view.get("_key"));
  return () => {
    model.off(null, null, panel);
    unwatch();
    panel.dispose();
  };
}
