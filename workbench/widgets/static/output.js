// The end of what a supervised run has printed.
import { h } from "./dom.js";
import { empty } from "./parts.js";

export function outputView({ state: { output } }) {
  if (!output.text) return empty("Nothing has been printed.");
  return h("section", null,
    h("div.wb-output", { role: "log", "aria-label": "Output", "aria-live": "off", tabindex: 0 }, h("pre", null, output.text)),
    h("div.wb-note", null, output.is_cut ? "These are the last lines of " : "From ", h("code", null, output.file), "."));
}
