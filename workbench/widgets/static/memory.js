// A run's peak memory against its limit: the figure in the header, and the curve.
import { h } from "./dom.js";
import { bytes, percent } from "./format.js";
import { stat, swatch } from "./parts.js";
import { literal } from "./plots.js";

export const PEAK_NOTE = "A step's peak is measured when MLX's high-water mark rose in that step. Otherwise it is estimated from the step's graph.";
const LIMIT_COLOR = "#e5484d";
// A limit more than this many times the highest peak would dwarf it, so it is not drawn.
export const FARTHEST_LIMIT = 5;

const highest = (lines) => Math.max(...lines.map((line) => Math.max(...line.mean)));
const isNear = (limit, lines) => Boolean(limit) && limit <= FARTHEST_LIMIT * highest(lines);

export function memoryFigure({ peak, memory, memory_limit: limit, status }) {
  if (peak == null && memory) {
    const title = "What MLX held after the latest step. This run has no record of its peak, which is higher.";
    return stat("Memory between steps", bytes(memory), null, { title });
  }
  const which = ["running", "paused"].includes(status) ? "The peak of the latest full batch" : "The highest peak of any step";
  const title = peak == null ? null : `${which}${limit ? `, ${percent(peak, limit)} of the limit` : ""}. ${PEAK_NOTE}`;
  return stat("Peak memory", bytes(peak), limit && `/ ${bytes(limit)}`, { title, class: limit && peak > limit ? "wb-bad" : null });
}

export function peakCaption(line) {
  const limit = `limit ${bytes(line.limit)}`;
  return [
    h("span.wb-key", null, `highest ${bytes(highest([line]))}`),
    isNear(line.limit, [line]) ? swatch(LIMIT_COLOR, limit) : line.limit && h("span.wb-key", null, `· ${limit}`),
  ];
}

/** The parts of a chart that differ for peaks: never smoothed, from zero, and under their limits. */
export function peakFigure(lines, axis) {
  const limits = [...new Set(lines.map((line) => line.limit))].filter((limit) => isNear(limit, lines));
  return {
    data: lines.map((line) => ({
      type: "scatter",
      x: line[axis],
      y: line.mean,
      name: literal(line.label),
      mode: line.mean.length === 1 ? "markers" : "lines",
      line: { color: line.color, width: line.thickness ?? 1.8, shape: "hvh" },
      hovertemplate: "%{y:.3~s}B",
    })),
    yaxis: { range: [0, 1.1 * Math.max(highest(lines), ...limits)], tickformat: "~s", ticksuffix: "B" },
    shapes: limits.map((limit) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: limit, y1: limit, line: { color: LIMIT_COLOR, width: 1.2 },
    })),
  };
}
