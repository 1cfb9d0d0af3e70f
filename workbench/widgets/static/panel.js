// What every view is given: Python's state, the viewer's own choices, and a way to send commands.
import { patch } from "./dom.js";
import { claimKeys, keepingFocus } from "./keys.js";
import { Plot } from "./plots.js";

const same = (one, other) => one.length === other.length && one.every((item, index) => item === other[index]);

export class Panel {
  /**
   * `view` maps this panel to its elements. `send` carries a command to Python, and `plotly`
   * resolves to the library. A panel that is `alone` has no layer tree to link to.
   * `host` is what runs that Python: a "kernel" or the "board".
   * State flows one way, from Python, so a reload loses only `ui`.
   */
  constructor(parent, view, state, { send, plotly, alone = false, host = "kernel" }) {
    Object.assign(this, { view, state, send, plotly, alone, host });
    this.ui = {
      tab: "training", smoothing: 0.6, scale: "linear", axis: "step",
      filter: "", opened: new Map(), selected: null, figure: null, inspected: null, healthFilter: "",
      rows: alone && state.summary ? "pair" : "layers", sort: null, descending: true, checkRows: "layers", busy: null,
    };
    this.memos = new Map();
    this.plots = new Map();
    this.root = Object.assign(document.createElement("div"), { className: "wb" });
    this.releaseKeys = claimKeys(this.root);
    parent.append(this.root);
    this.draw();
  }

  draw() {
    keepingFocus(this.root, () => patch(this.root, [this.view(this)]));
  }

  update(sections) {
    Object.assign(this.state, sections);
    this.draw();
  }

  set(choices) {
    Object.assign(this.ui, choices);
    this.draw();
  }

  /** The result of `compute`, kept until one of `inputs` is another object. */
  memo(key, inputs, compute) {
    const kept = this.memos.get(key);
    if (kept && same(kept.inputs, inputs)) return kept.value;
    const value = compute();
    this.memos.set(key, { inputs, value });
    return value;
  }

  /** The element of the figure called `key`, drawn again when `inputs` change. */
  plot(key, inputs, build) {
    if (!this.plots.has(key)) this.plots.set(key, new Plot(this.plotly));
    const plot = this.plots.get(key);
    this.memo(`plot ${key}`, inputs, () => plot.show(build));
    return plot.element;
  }

  /** `ui.opened`, with the row of `layer` and all above it open. */
  openedTo(layer) {
    const parents = new Map(this.state.plan?.layers.map((row) => [row.layer, row.parent]));
    const opened = new Map(this.ui.opened);
    for (let path = layer; path != null; path = parents.get(path)) opened.set(path, true);
    return opened;
  }

  /** Opens the layer tree at `layer`, with its ops, and puts the focus on it or on its `op`. */
  reveal(layer, op = null) {
    const hasRow = this.state.plan.ops.some((row) => row.layer === layer && row.op === op);
    this.set({ tab: "training", filter: "", opened: this.openedTo(layer), selected: { layer, op: hasRow ? op : null } });
    const row = this.root.querySelector(".wb-selected");
    row?.scrollIntoView({ block: "nearest" });
    row?.querySelector(".wb-opener")?.focus({ preventScroll: true });
  }

  dispose() {
    for (const plot of this.plots.values()) plot.dispose();
    this.releaseKeys();
    this.root.remove();
  }
}
