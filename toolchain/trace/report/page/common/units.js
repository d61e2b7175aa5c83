// Numbers and source locations as people read them.
function scaled(value, step, units) {
  if (value === null) return "?"; // another compiler's build states no FLOPs or bytes
  let rank = 0;
  for (; Math.abs(value) >= 999.5 && rank + 1 < units.length; rank++) value /= step;
  return `${Number(value.toPrecision(3))} ${units[rank]}`;
}

const metric = (value, unit) => scaled(value, 1000, ["", "k", "M", "G", "T", "P"].map((prefix) => prefix + unit));
const duration = (microseconds) => scaled(microseconds, 1000, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (count) => metric(count, "FLOP");
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : noun.endsWith("ch") ? "es" : "s"}`;
const few = (items) => items.slice(0, 6).join(", ") + (items.length > 6 ? ` and ${items.length - 6} more` : "");
const baseName = (file) => file.split(/[\\/]/).pop();
const place = (frame) => (frame ? `${baseName(frame.file)}:${frame.line}` : "");
const lineId = (frame) => `${frame.file}:${frame.line}`;
const moduleName = (path) => (path === "" ? "(root)" : (path ?? ""));

function share(fraction) {
  if (fraction > 0 && fraction < 0.0005) return "<0.1%";
  return `${(100 * fraction).toFixed(fraction < 0.9995 ? 1 : 0)}%`;
}
