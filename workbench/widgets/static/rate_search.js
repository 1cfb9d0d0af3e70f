// The loss against the learning rate, with the rate that it suggests.
import { h } from "./dom.js";
import { number } from "./format.js";
import { banner, heading } from "./parts.js";
import { COLORS, layout, translucent } from "./plots.js";

/** The last losses have run away, and would flatten all the rest. */
function lossRange({ losses, smoothed }) {
  const early = losses.slice(0, 15);
  const [low, level] = [Math.min(...losses), Math.max(...early)];
  const high = Math.min(Math.max(...smoothed, level), level + Math.max(level - low, Math.abs(level) / 4) / 2);
  return high > low ? { range: [low - (high - low) / 20, high + (high - low) / 20] } : {};
}

function figure(search) {
  const { rates: x, losses, smoothed, suggestion } = search;
  const line = { type: "scatter", mode: "lines", x };
  const marks = suggestion == null ? [] : [suggestion];
  return {
    data: [
      { ...line, y: losses, hoverinfo: "skip", line: { width: 1, color: translucent(COLORS.train, 0.35) } },
      { ...line, y: smoothed, name: "loss", hovertemplate: "%{y:.4~g} smoothed", line: { width: 1.8, color: COLORS.train } },
    ],
    layout: layout({
      xaxis: { type: "log", dtick: 1, showgrid: false, hoverformat: ".2~e", title: { text: "learning rate", standoff: 4 } },
      yaxis: { nticks: 6, ...lossRange(search) },
      hovermode: "x unified",
      shapes: marks.map((at) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color: COLORS.validation, width: 1.5, dash: "4px,3px" } })),
      annotations: marks.map((at) => ({ x: Math.log10(at), y: 0, yref: "paper", xanchor: "right", yanchor: "bottom", showarrow: false, text: `suggested ${number(at)}` })),
    }),
  };
}

export function rateSearchView(panel) {
  const search = panel.state.rate_search;
  return [
    heading("Learning rate"),
    banner(search.suggestion == null ? "warn" : "good", search.verdict),
    search.rates.length > 0 && h("div.wb-chart.wb-main", { "data-chart": "rate search" },
      h("div.wb-caption", null, h("span.wb-name", null, "loss")),
      panel.plot("rate search", [search], () => figure(search))),
  ];
}
