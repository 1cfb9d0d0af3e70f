// Numbers and names as short text.

const MISSING = "–";
const GROUPED = new Intl.NumberFormat("en-US"); // Several times as quick as toLocaleString.

export function number(value, digits = 4) {
  if (value == null) return MISSING;
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return Number(value.toPrecision(Math.min(digits, 3))).toExponential().replace("e+", "e");
  }
  return String(Number(value.toPrecision(digits)));
}

export function whole(value) {
  return value == null ? MISSING : GROUPED.format(Math.round(value));
}

function scaled(value, base, units) {
  let index = 0;
  while (Math.abs(value) >= 999.5 && index < units.length - 1) [value, index] = [value / base, index + 1];
  return Number(value.toPrecision(3)) + units[index];
}

export function count(value) {
  return value == null ? MISSING : scaled(value, 1000, ["", "k", "M", "B", "T"]);
}

export function bytes(value) {
  return value == null ? MISSING : scaled(value, 1000, [" B", " kB", " MB", " GB", " TB"]);
}

export function percent(part, total) {
  const share = (100 * part) / total;
  return share > 0 && share < 0.1 ? "under 0.1%" : `${share < 10 ? number(share, 2) : whole(share)}%`;
}

export function milliseconds(value) {
  if (value == null) return MISSING;
  return value.toFixed(Math.abs(value) >= 100 ? 0 : Math.abs(value) >= 10 ? 1 : 2);
}

export function duration(seconds) {
  if (seconds == null) return MISSING;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const total = Math.round(seconds);
  if (total < 60) return `${total} s`;
  if (total < 3600) return `${Math.floor(total / 60)} min ${total % 60} s`;
  return `${Math.floor(total / 3600)} h ${Math.floor((total % 3600) / 60)} min`;
}

export function shape(sizes) {
  return sizes == null ? "" : sizes.length ? sizes.join("×") : "scalar";
}

export function plural(amount, noun) {
  return `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** The model's own path is empty. "model" would not do: mlx-lm's models have a layer of that name. */
export function layerName(path) {
  return path === "" ? "<model>" : path;
}
