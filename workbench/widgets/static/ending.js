// Why a run ended early, and what its owner can do next.
import { h } from "./dom.js";
import { banner } from "./parts.js";

const STACK = /^(Python's stack|Traceback) \(most recent call last\):$/m;

const hint = (name, ...text) => h(`div.wb-hint.${name}`, null, text);
const code = (text) => h("code.wb-select", null, text);

export function errorBanner(error) {
  const start = error.search(STACK);
  if (start < 0) return banner("bad", error);
  return banner("bad", h("div.wb-error.wb-grow", null, start > 0 && h("span", null, error.slice(0, start).trimEnd()), h("pre", null, error.slice(start))));
}

function resumeHint({ folder, resume }, status) {
  if (!folder) return status === "kernel gone" && h("div.wb-hint", null, "The run was not stored.");
  return hint("wb-resume", "The run is stored in ", h("code", null, folder), ".",
    status === "kernel gone" && [" If the kernel crashed, ", h("code", null, "wb.load_run"), " of that folder shows where."],
    resume && [" To go on from its latest checkpoint, with the same data and callbacks: ", code(resume)]);
}

const supervisorHint = () => hint("wb-supervise",
  "A supervised run outlives its kernel, and after a crash it finds the op at fault and goes on. Put the training in a function and call ",
  code("wb.launch(train)"), ", or run a script with ", code("workbench run train.py"), ".");

/** `status` is the one on show, which allows for a kernel that has gone. */
export function endingHints({ state: { progress, link } }, status) {
  if (!progress || progress.is_lost) return null;
  if (link === "gone" && status.startsWith("was ")) {
    return hint("wb-reopen", "Another process may still be training this run. To see it again: ", code(`wb.load_run(${JSON.stringify(progress.folder)})`));
  }
  const hasDied = ["kernel gone", "crashed"].includes(status);
  return [(hasDied || status === "interrupted") && resumeHint(progress, status), hasDied && !progress.is_supervised && supervisorHint()];
}
