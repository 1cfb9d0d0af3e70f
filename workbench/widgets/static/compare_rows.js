// A comparison's rows: their text, which of them a filter keeps, and their order. A run is its index.
import { number, whole } from "./format.js";

const TEST = /^(.+?)(<=|>=|!=|=|<|>)(.+)$/;
const collator = new Intl.Collator("en", { numeric: true });

/** The fewest digits with which settings that differ do not look alike. */
function digitsFor(cells) {
  const numbers = [...new Set(cells.filter(Number.isFinite))];
  return [4, 5, 6, 7].find((digits) => new Set(numbers.map((cell) => cell.toPrecision(digits))).size === numbers.length) ?? 8;
}

/** Python's state, with NaN and the infinities as numbers and the names as the first column. */
export function readTable({ labels, columns: sent, result, order, ranked, listed = order }) {
  const revived = ({ cells, ...column }) => ({
    ...column,
    cells: column.numeric ? cells.map((cell) => (cell == null ? null : Number(cell))) : cells,
    digits: column.kind === "setting" && digitsFor(cells),
  });
  const columns = [{ name: "run", title: "run", kind: "name", cells: labels }, ...sent.map(revived)];
  return {
    labels, columns, order: listed,
    result: columns.findLast((column) => column.name === result),
    winner: ranked ? order[0] : null,
    unranked: new Set(order.slice(ranked)),
  };
}

/** The middle goes, as names often differ at the end. */
export function shortened(text, width = 40) {
  const letters = [...text];
  const tail = Math.floor((width - 1) / 2);
  return letters.length <= width ? text : `${letters.slice(0, width - 1 - tail).join("")}…${letters.slice(-tail).join("")}`;
}

export function cellText({ kind, digits }, cell) {
  if (typeof cell === "string") return kind === "folder" ? cell.split("/").at(-1) : cell;
  if (kind === "setting" && cell != null) return String(Number.isInteger(cell) ? cell : Number(cell.toPrecision(digits)));
  return kind === "run" && cell >= 1000 ? whole(cell) : number(cell);
}

/** Numbers, then texts, then NaN, then what is missing. Only the first two turn round. */
export function compareCells(one, other, descending = false) {
  const group = (cell) => (cell == null ? 3 : typeof cell === "string" ? 1 : Number.isNaN(cell) ? 2 : 0);
  if (group(one) !== group(other) || group(one) > 1) return group(one) - group(other);
  const order = group(one) ? collator.compare(one, other) : (one > other) - (one < other);
  return descending ? -order : order;
}

export function sorted(runs, column, descending) {
  return column ? [...runs].sort((one, other) => compareCells(column.cells[one], column.cells[other], descending)) : runs;
}

/** By its name or title with "_" for a space, or else by the end of a dotted name. */
function columnsCalled({ columns }, word) {
  const spelled = (name) => name.toLowerCase().replaceAll(" ", "_");
  const exact = columns.filter(({ name, title }) => [name, title].map(spelled).includes(word));
  return exact.length ? exact.slice(0, 1) : columns.filter(({ name }) => spelled(name).endsWith(`.${word}`));
}

function passes(column, cell, sign, wanted) {
  if (wanted === "none" && cell == null) return sign === "=";
  const isNumber = typeof cell === "number";
  if (cell == null || (isNumber && Number.isNaN(Number(wanted)))) return sign === "!=";
  const order = isNumber ? compareCells(cell, Number(wanted)) : compareCells(cell.toLowerCase().replaceAll(", ", ","), wanted);
  // A number also equals what its cell shows.
  const equal = order === 0 || (isNumber && Number(cellText(column, cell).replaceAll(",", "")) === Number(wanted));
  if (Number.isNaN(cell) || sign === "!=") return sign === "!=" && !equal;
  return sign === "=" ? equal : { "<": order < 0, "<=": order <= 0, ">": order > 0, ">=": order >= 0 }[sign];
}

/** The `runs` that every word of `filter` holds for, and any `problem` with it. */
export function filtered(table, filter) {
  // A figure's digits would match any short number by chance.
  const searched = table.columns.filter(({ kind, numeric }) => kind === "setting" || !numeric);
  let [runs, problem] = [table.order, null];
  for (const word of filter.toLowerCase().replaceAll("==", "=").replace(/\s*(<=|>=|!=|=|<|>)\s*/g, "$1").split(/\s+/).filter(Boolean)) {
    const [, name, sign, wanted] = TEST.exec(word) ?? [];
    const [column, other] = name ? columnsCalled(table, name) : [];
    if (other) return { runs: [], problem: `"${name}" may be ${column.name} or ${other.name}. Write more of its name.` };
    if (column?.numeric && wanted !== "none" && Number.isNaN(Number(wanted))) {
      return { runs: [], problem: `${column.name} holds numbers, and "${wanted}" is not one.` };
    }
    const holds = (run) => searched.some((one) => one.cells[run] != null && cellText(one, one.cells[run]).toLowerCase().includes(word));
    runs = runs.filter(column ? (run) => passes(column, column.cells[run], sign, wanted) : holds);
    if (name && !column && !runs.length) problem ??= `No column is called "${name}". Write a space in a name as "_".`;
  }
  return { runs, problem };
}
