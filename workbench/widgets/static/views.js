// The kinds of panel, by the name that Python gives.
import { checkView } from "./check.js";
import { comparisonView } from "./compare.js";
import { curvesView } from "./curves.js";
import { h } from "./dom.js";
import { estimateView } from "./estimate.js";
import { hardwareNote, header, notice } from "./header.js";
import { healthView } from "./health.js";
import { layersView } from "./layers.js";
import { detailsView, fallbacksView, findingsView } from "./log.js";
import { outputView } from "./output.js";
import { autoplaceView, profileView } from "./profile.js";
import { rateSearchView } from "./rate_search.js";
import { samplesView } from "./samples.js";

function trainingView(panel) {
  return [h("div.wb-columns", null, curvesView(panel), layersView(panel)), fallbacksView(panel)];
}

/** The tabs that have something to show, or a button that would give them something. */
function tabsOf({ controls, samples, profiles, autoplace, check, output, details }) {
  return [
    { key: "training", label: "Training", view: trainingView },
    { key: "health", label: "Health", view: healthView },
    samples && { key: "samples", label: "Samples", view: samplesView },
    (controls?.measures || profiles?.length || autoplace) && { key: "profile", label: "Profile", view: profileView },
    (controls?.measures || check) && { key: "check", label: "Check", view: checkView },
    output && { key: "output", label: "Output", view: outputView },
    details && { key: "details", label: "Details", view: detailsView },
  ].filter(Boolean);
}

function dashboard(panel) {
  const tabs = tabsOf(panel.state);
  const current = tabs.find((tab) => tab.key === panel.ui.tab) ?? tabs[0];
  return [
    header(panel),
    findingsView(panel),
    h("div.wb-tabs", { role: "tablist" }, tabs.map((tab) => h("button", {
      type: "button", role: "tab", "aria-selected": tab === current, onclick: () => panel.set({ tab: tab.key }),
    }, tab.label))),
    h("div.wb-body", { role: "tabpanel" }, current.view(panel), hardwareNote(panel)),
  ];
}

/** A report has no tabs, so that it can be searched and printed whole. */
function report(panel) {
  return [header(panel), findingsView(panel), tabsOf(panel.state).map((tab, index) =>
    h("div.wb-body", null, tab.view(panel), !index && hardwareNote(panel)))];
}

const alone = (view) => (panel) => h("div.wb-body", null, notice(panel), view(panel), hardwareNote(panel));

export const VIEWS = {
  dashboard,
  report,
  comparison: comparisonView,
  plan: alone(layersView),
  profile: alone(profileView),
  check: alone(checkView),
  autoplace: alone(autoplaceView),
  estimate: alone(estimateView),
  rate_search: alone(rateSearchView),
};
