// What a panel needs from the notebook around it: its saved view, and whether its kernel lives.
// JupyterLab and Notebook 7 give the widget manager a `context`. Other hosts go without these.

const WIDGET = "application/vnd.jupyter.widget-view+json";
const ENDED = ["restarting", "autorestarting", "terminating", "dead"];
const savedView = (key) => `[data-wb-saved="${key}"]`;

/** Each place in the notebook's model that has this panel's saved view: the outputs and an index. */
function* savedOutputs(manager, key) {
  for (const { outputs } of manager.context?.model.cells ?? []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      if (String(outputs.get(index).data["text/html"]).includes(`data-wb-saved="${key}"`)) yield [outputs, index];
    }
  }
}

/** Keeps the saved view up to date, which the kernel cannot do once the page has been reloaded. */
export function writeSavedView(manager, key, data) {
  for (const [outputs, index] of data ? savedOutputs(manager, key) : []) {
    if (outputs.get(index).data["text/html"] !== data["text/html"]) outputs.set(index, { output_type: "display_data", data, metadata: {} });
  }
}

/** The manager shows an error for good if a widget's state arrives just as its wait for it ends. */
export function recoverLostView(manager, key) {
  const attempt = () => {
    const before = `.jp-OutputArea-child:has(+ .jp-OutputArea-child ${savedView(key)})`;
    if (![...document.querySelectorAll(before)].some((output) => /^Error displaying widget/.test(output.textContent))) return;
    for (const [outputs, index] of savedOutputs(manager, key)) {
      if (outputs.get(index - 1)?.data[WIDGET]) outputs.set(index - 1, outputs.get(index - 1).toJSON());
    }
  };
  for (const seconds of [0.5, 2, 5, 15]) setTimeout(attempt, 1000 * seconds);
}

/** The saved view is for when this code cannot run. */
export function hideSavedView(parent, root, key) {
  root.dataset.wbKey = key;
  const style = document.createElement("style");
  style.textContent = `.jp-OutputArea:has([data-wb-key="${key}"]) .jp-OutputArea-child:has(${savedView(key)}),
    ${savedView(key)}:not(.jp-OutputArea *) { display: none !important; }`;
  parent.append(style);
}

/** Tells `onChange` when the kernel is "live", "offline" for now, or "gone". Returns a function that ends that. */
export function watchKernel(manager, model, onChange) {
  const session = manager.context?.sessionContext;
  const id = session?.session?.kernel?.id;
  let [link, isGone] = ["live", false];
  const look = () => {
    const kernel = session?.session?.kernel;
    isGone ||= !model.comm_live || (Boolean(session) && (kernel?.id !== id || ENDED.includes(kernel?.status)));
    const now = isGone ? "gone" : kernel && kernel.connectionStatus !== "connected" ? "offline" : "live";
    if (now !== link) onChange((link = now));
  };
  const signals = session ? [session.statusChanged, session.kernelChanged, session.connectionStatusChanged] : [];
  for (const signal of signals) signal.connect(look);
  model.on("comm_live_update", look);
  look();
  return () => {
    for (const signal of signals) signal.disconnect(look);
    model.off("comm_live_update", look);
  };
}
