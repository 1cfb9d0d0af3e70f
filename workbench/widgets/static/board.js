// The entry point of the board, which asks its server for the state that a kernel would send.
import { comparisonView, renewComparison } from "./compare.js";
import { h } from "./dom.js";
import { notice } from "./header.js";
import { Panel } from "./panel.js";
import { banner, empty } from "./parts.js";
import { loadPlotly } from "./plots.js";
import { takeSamples } from "./samples.js";
import { VIEWS } from "./views.js";

const [ANSWER_MS, RUN_MS, IDLE_MS, PATIENCE_MS] = [150, 700, 2000, 30_000];
const main = document.querySelector("main");

/** A failure has the `link` that the panel is to show. */
async function ask(path, query = {}, command = null) {
  const post = command && { method: "POST", body: JSON.stringify(command), headers: { "X-XSRFToken": main.dataset.xsrf } };
  const response = await fetch(`/board/${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(PATIENCE_MS), ...post });
  if (response.ok) return response;
  const { message } = await response.json();
  throw Object.assign(new Error(message), response.status === 403 ? { link: "refused" } : { link: "failed", problem: message });
}

const plotly = () => loadPlotly(async () => (await ask("plotly")).arrayBuffer());
const lost = ({ link = "unreachable", problem = null }) => ({ link, problem });

/** Calls `read` again and again, never twice at once. It gives the time to wait. The result calls it now. */
function poll(read) {
  let [timer, isReading, isWanted] = [null, false, false];
  const now = async () => {
    clearTimeout(timer);
    if ((isWanted = isReading)) return;
    isReading = true;
    let [wait, began] = [IDLE_MS, performance.now()];
    try {
      // However many runs there are, the board rests for most of the time.
      wait = Math.max(await read(), 3 * (performance.now() - began));
    } finally {
      isReading = false;
      // A tab that nobody sees must not take time from the training.
      if (isWanted || !document.hidden) timer = setTimeout(now, isWanted ? 0 : wait);
    }
  };
  document.addEventListener("visibilitychange", now);
  now();
  return now;
}

function tableView(panel) {
  const { comparison, notices, link } = panel.state;
  if (comparison) return [notice(panel), comparisonView(panel)];
  return [notice(panel), notices?.length > 0 && h("div.wb-body", null, banner("warn", notices.join("\n"))),
    (link ?? "live") === "live" && empty(link ? "There are no runs here yet. Each appears when it begins." : "Loading…")];
}

function showTable() {
  const panel = new Panel(main, tableView, {}, { send: () => again(), plotly, host: "board" });
  let shown = null;
  const again = poll(async () => {
    const { ui, state } = panel;
    const drawn = ui.hasPicked && state.comparison ? [...ui.picked.keys()].map((run) => ["draw", state.comparison.folders[run]]) : [];
    const text = await ask("table", drawn).then((response) => response.text()).catch((error) => panel.update(lost(error)));
    if (!text || (text === shown && state.link === "live")) return IDLE_MS;
    const answer = JSON.parse((shown = text));
    Object.assign(state, { link: "live", problem: null });
    if (answer.comparison && state.comparison) renewComparison(panel, answer.comparison);
    else {
      Object.assign(ui, { picked: null, hasPicked: false, sort: null, curves: undefined });
      panel.update(answer);
    }
    return IDLE_MS;
  });
}

const runView = (panel) => (panel.state.progress ? VIEWS.dashboard(panel) : notice(panel) || empty("Loading…"));

function showRun(run) {
  const panel = new Panel(main, runView, {}, { send, plotly, host: "board" });
  let since = {};
  let isAnswered = false; // Whether the board has taken the latest click, so that its state tells of it.
  const lose = (error) => {
    since = {};
    panel.ui.busy = null;
    panel.update({ ...lost(error), controls: { has_buttons: panel.state.controls?.has_buttons } });
  };

  async function send(command) {
    try {
      if (command.action === "samples") return takeSamples(panel, await (await ask("samples", { run, moment: command.moment })).json());
      await ask("run", { run }, command);
      isAnswered = true;
      again();
    } catch (error) {
      lose(error);
    }
  }

  const again = poll(async () => {
    const isFree = isAnswered;
    const answer = await ask("run", { run, ...since }).then((response) => response.json()).catch(lose);
    if (!answer) return IDLE_MS;
    const { sections, edition, version } = answer;
    if (edition !== since.edition) panel.state = {}; // The answer then has every section.
    since = { edition, version };
    if (isFree) [panel.ui.busy, isAnswered] = [null, false];
    panel.update({ ...sections, link: "live", problem: null });
    const { controls, progress } = panel.state;
    document.title = `${progress.name}: ${progress.status}`;
    return controls.pending?.length ? ANSWER_MS : controls.has_buttons ? RUN_MS : IDLE_MS;
  });
}

export function start() {
  const address = new URL(location);
  address.searchParams.delete("token"); // Jupyter has set its cookie, so the address can be shown to others.
  history.replaceState(null, "", address);
  const run = address.searchParams.get("run");
  if (run == null) showTable();
  else showRun(run);
}
