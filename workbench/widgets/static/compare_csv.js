// A comparison's table as a file, in which a spreadsheet takes no text for a formula or a number.

const FORMULA = /^(\s*[=+\-@]|[\t\r])/;
const LIKE_A_NUMBER = /^\s*\.?\d[\d\s.,:/%e+-]*$/i;
const LIKE_A_DATE = /^\s*(\d+[\s-]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s-]?\d*\s*$/i;
const isConverted = (text) => LIKE_A_NUMBER.test(text) || (LIKE_A_DATE.test(text) && /\d/.test(text));

function field(cell, isDate = false) {
  if (typeof cell !== "string") return cell ?? "";
  const mark = FORMULA.test(cell) || (isConverted(cell) && !isDate) ? "'" : "";
  return `"${mark}${cell.replaceAll('"', '""')}"`;
}

export function downloadCsv({ columns }, runs) {
  const header = columns.map(({ name }) => field(name));
  const rows = runs.map((run) => columns.map(({ cells, kind }) => field(cells[run], kind === "date")));
  // Without the byte order mark, Excel does not read UTF-8.
  const text = `\ufeff${[header, ...rows].map((row) => `${row.join(",")}\r\n`).join("")}`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "comparison.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
