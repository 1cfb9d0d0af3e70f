// The keyboard: whose keys they are, where the focus goes, and arrows inside a tree or a table.

const GRID = ".wb-tree, .wb-keys";
const ROW = ".wb-row, tr";
const STOPS = "button:enabled, .wb-opener";
const SPARSE = [".wb-recompute:enabled", ".wb-freeze:enabled", "button.wb-spark", ".wb-mark"];

/** Keeps plain keys from JupyterLab's shortcuts, and leaves it those with Ctrl or Cmd, such as Save. */
export function claimKeys(root) {
  // JupyterLab matches the focused element before it looks for this attribute on a parent.
  const claim = ({ target, ctrlKey, metaKey }) => {
    if (target instanceof Element && root.contains(target)) target.toggleAttribute("data-lm-suppress-shortcuts", !ctrlKey && !metaKey);
  };
  window.addEventListener("keydown", claim, true);
  root.addEventListener("keydown", moveInGrid);
  root.addEventListener("focusin", ({ target }) => target.matches(STOPS) && target.closest(GRID) && makeTabStop(target));
  return () => window.removeEventListener("keydown", claim, true);
}

/** Calls `draw`. If that removes or disables the focused control, its neighbour gets the focus. */
export function keepingFocus(root, draw) {
  const focused = root.contains(document.activeElement) ? document.activeElement : null;
  const parents = [];
  for (let node = focused?.parentElement; node && root.contains(node); node = node.parentElement) parents.push(node);
  draw();
  for (const grid of root.querySelectorAll(GRID)) {
    for (const added of grid.querySelectorAll(":is(button, .wb-opener):not([tabindex])")) added.tabIndex = -1;
    if (!grid.querySelector('[tabindex="0"]:not(:disabled)')) makeTabStop(grid.querySelector(STOPS));
  }
  if (!focused || (focused.isConnected && !focused.disabled)) return;
  const parent = parents.find((node) => node.isConnected) ?? root;
  const neighbour = parent.closest(ROW)?.querySelector(STOPS) ?? parent.querySelector(".wb-button:enabled");
  neighbour ? neighbour.focus({ preventScroll: true }) : rest(parent);
}

/** Leaves the focus inside the panel, where keys do no harm, but on no control. */
export function rest(element) {
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** A grid is one stop for the Tab key, at the control that was last used. */
function makeTabStop(control) {
  if (!control) return;
  for (const other of control.closest(GRID).querySelectorAll('[tabindex="0"]')) other.tabIndex = -1;
  control.tabIndex = 0;
}

function moveInGrid(event) {
  const { target, key } = event;
  const [grid, row] = [target.closest(GRID), target.closest(ROW)];
  if (!grid || !row || event.ctrlKey || event.metaKey || event.altKey) return;
  const stopsOf = (line) => [...line.querySelectorAll(STOPS)];
  // Not every row has each of these, so from one of them the arrows go to the next of its kind.
  const wanted = SPARSE.find((kind) => target.matches(kind)) ?? STOPS;
  const [rows, stops] = [[...grid.querySelectorAll(ROW)].filter((line) => line.querySelector(wanted)), stopsOf(row)];
  const [index, column] = [rows.indexOf(row), stops.indexOf(target)];
  const line = { ArrowUp: rows[index - 1] ?? row, ArrowDown: rows[index + 1] ?? row, Home: rows[0], End: rows.at(-1) }[key];
  const expanded = target.getAttribute("aria-expanded");
  if (line) {
    // Rows differ in their badges, so the toggles are counted from the end.
    const below = wanted === STOPS && stopsOf(line).at(column && column - stops.length);
    (below || line.querySelector(wanted)).focus();
  } else if (expanded === { ArrowRight: "false", ArrowLeft: "true" }[key]) target.click();
  else if (key === "ArrowRight" || key === "ArrowLeft") stops[column + (key === "ArrowRight" ? 1 : -1)]?.focus();
  else return;
  event.preventDefault();
}
