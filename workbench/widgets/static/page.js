// The entry point of a report, which carries its state and plotly inside the page.
import { Panel } from "./panel.js";
import { loadPlotly } from "./plots.js";
import { VIEWS } from "./views.js";

export function start() {
  const embedded = (id) => document.getElementById(id).textContent;
  const plotly = () => loadPlotly(() => Uint8Array.from(atob(embedded("plotly")), (letter) => letter.charCodeAt(0)));
  const main = document.querySelector("main");
  new Panel(main, VIEWS[main.dataset.view], JSON.parse(embedded("state")), { plotly });
}
