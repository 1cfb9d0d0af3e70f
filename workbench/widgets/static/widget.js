// The entry point in a notebook: anywidget calls `render` for each view of a panel.
import { Panel } from "./panel.js";
import { loadPlotly } from "./plots.js";
import { VIEWS } from "./views.js";

export function render({ model, el }) {
  const sections = model.get("_sections");
  const read = () => Object.fromEntries(sections.map((name) => [name, model.get(name)]));
  const plotly = () => loadPlotly(async () => (await model.widget_manager.get_model(model.get("_library"))).get("gzip"));
  const kind = model.get("_kind");
  const panel = new Panel(el, VIEWS[kind], read(), { send: (command) => model.send(command), plotly, alone: kind !== "dashboard" });
  model.on("msg:custom", () => panel.set({ busy: null }));
  model.on("change", () => panel.update(read()));

  // The kernel has restarted or died.
  model.on("comm_live_update", () => panel.update({ controls: { hint: "The kernel has gone. Run this cell again." } }));

  // The saved view in the next output is for when this code cannot run.
  const key = (panel.root.dataset.wbKey = model.get("_key"));
  const saved = `[data-wb-saved="${key}"]`;
  const style = document.createElement("style");
  style.textContent = `.jp-OutputArea:has([data-wb-key="${key}"]) .jp-OutputArea-child:has(${saved}),
    ${saved}:not(.jp-OutputArea *) { display: none !important; }`;
  el.append(style);
  return () => panel.dispose();
}
