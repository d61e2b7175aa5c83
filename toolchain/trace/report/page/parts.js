// What every panel is made of. Text only ever goes into the page through textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const totalCost = data.launches.reduce((sum, launch) => sum + launch.cost, 0) || 1;
const KINDS = new Map([["contraction", "matrix"], ["attention", "attention"], ["reduction", "reduce"], ["other", "other"]]);

function add(parent, tag, text = "", className = "") {
  const element = document.createElement(tag);
  element.textContent = text;
  if (className) element.className = className;
  return parent.appendChild(element);
}

function link(element, action) {
  element.classList.add("link");
  element.addEventListener("click", action);
  return element;
}

function colour(element, kind) {
  element.style.setProperty("--kind", `var(--${KINDS.has(kind) ? kind : "other"})`);
  return element;
}

function scaled(value, step, units) {
  let rank = 0;
  for (; value >= 999.5 && rank + 1 < units.length; rank++) value /= step;
  return `${Number(value.toPrecision(3))} ${units[rank]}`;
}

const metric = (value, unit) => scaled(value, 1000, ["", "k", "M", "G", "T", "P"].map((prefix) => prefix + unit));
const duration = (microseconds) => scaled(microseconds, 1000, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const costText = (value) => (data.timed ? duration(value) : metric(value, "FLOP"));
const percent = (value) => `${((100 * value) / totalCost).toFixed(1)}%`;
const baseName = (file) => file.split(/[\\/]/).pop();
const place = (frame) => (frame ? `${baseName(frame.file)}:${frame.line}` : "");
const moduleName = (path) => (path === "" ? "(root)" : (path ?? ""));
const ofCeiling = (launch) => (launch.bound ? `${Math.round(100 * launch.ceiling_share)}% ${launch.bound}` : "");
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
