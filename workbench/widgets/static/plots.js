// Plotly figures that follow their container's size. base.css gives them the theme's colours.

export const COLORS = { gpu: "#6370f0", cpu: "#e08a1e", other: "#8b93a1", train: "#12a3a8", validation: "#e0559a" };
export const PALETTE = ["#12a3a8", "#e0559a", "#6370f0", "#e08a1e", "#5aa843", "#a868e0", "#d9534f", "#8b93a1"];

const CONFIG = { displayModeBar: false, typesetMath: false, showTips: false, doubleClick: "autosize" };
const LOADED = Symbol.for("mlx-workbench.plotly");

/** Plotly, unpacked once for the whole page from the gzipped bytes that `fetchBytes` gives. */
export function loadPlotly(fetchBytes) {
  globalThis[LOADED] ??= (async () => {
    const stream = new Blob([await fetchBytes()]).stream().pipeThrough(new DecompressionStream("gzip"));
    const run = new Function("module", "define", await new Response(stream).text());
    const [module, theirs] = [{ exports: {} }, globalThis.Plotly];
    run(module);
    globalThis.Plotly = theirs; // The user's own figures keep the copy that they loaded.
    return module.exports;
  })().catch((error) => {
    delete globalThis[LOADED];
    throw error;
  });
  return globalThis[LOADED];
}

/** Plotly reads its own subset of HTML in every label, links included. */
export function literal(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

export function translucent(color, opacity) {
  return color + Math.round(opacity * 255).toString(16).padStart(2, "0");
}

export function layout({ xaxis, yaxis, ...rest } = {}) {
  const axis = { zeroline: false, automargin: true, ticklabelstandoff: 3, exponentformat: "e" };
  return {
    margin: { l: 40, r: 8, t: 6, b: 20 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { size: 10, family: "system-ui, sans-serif" },
    hoverlabel: { font: { size: 11 }, namelength: -1 },
    showlegend: false,
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...rest,
  };
}

/** One figure. It draws only while it can be seen, and never takes most of the browser's time. */
export class Plot {
  constructor(plotly) {
    this.element = Object.assign(document.createElement("div"), { className: "wb-plot" });
    this.plotly = plotly;
    this.observer = new ResizeObserver(() => this.schedule());
    this.observer.observe(this.element);
    this.restUntil = 0;
  }

  /** `build` returns `{ data, layout }`. */
  show(build) {
    this.build = build;
    this.schedule();
  }

  schedule() {
    this.timer ??= setTimeout(() => this.draw(), Math.max(this.restUntil - performance.now(), 0));
  }

  async draw() {
    try {
      this.library ??= await this.plotly();
    } catch (error) {
      this.element.textContent = `The plot could not be loaded: ${error.message}`;
      return;
    } finally {
      this.timer = null;
    }
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!width || !height || !this.build) return;
    const start = performance.now();
    const figure = this.build();
    this.library.react(this.element, figure.data, { ...figure.layout, width, height }, CONFIG);
    this.restUntil = start + Math.min(15 * (performance.now() - start), 1000);
  }

  dispose() {
    this.build = null;
    this.observer.disconnect();
    this.library?.purge(this.element);
  }
}
