// The page for a diff: causes, lines and modules narrow the launches, and a launch shows its operators and its code.
const { result } = data;
const { causes } = result;
// A removed launch's key may be that of another launch in the new build.
const launches = data.launches.map(({ change, ...more }) => ({ ...change, ...more, key: change.new ?? `old:${change.old}` }));
for (const launch of launches) if (launch.change === "changed" && !launch.differences.length) launch.change = "unchanged";
const COPIES = "(copies)";
const lineName = ({ line }) => (line ? lineId(line) : COPIES);
const groupName = ({ module }) => (module === null ? COPIES : moduleName(module));
// As in the diff itself, a line is known by its text, because its number shifts with every edit above it.
const isSameLine = (a, b) => baseName(a.file) === baseName(b.file) && (a.text || a.line) === (b.text || b.line);

// A line that is gone and one that is new may have the same place.
const lineNames = new Map();
for (const group of result.lines) {
  const name = lineName(group);
  lineNames.set(group, [...lineNames.values()].includes(name) ? `${name}:${lineNames.size}` : name);
}

const SCOPES = {
  cause(name) {
    const cause = /^\d+$/.test(name) && causes[name - 1];
    if (!cause) return;
    const title = `cause ${name}${cause.line ? `, ${place(cause.line)}` : ""}`;
    return { title, cause, position: Number(name), launches: cause.keys.map((key) => selector.byKey.get(key)) };
  },

  line(name) {
    const group = result.lines.find((one) => lineNames.get(one) === name);
    const has = ({ lines }) => (group.line ? lines.some((line) => isSameLine(line, group.line)) : !lines.length);
    return group && { title: `line ${place(group.line) || COPIES}`, group, launches: launches.filter(has) };
  },

  module(name) {
    const group = result.modules.find((one) => groupName(one) === name);
    const has = ({ modules }) => (group.module === null ? !modules.length : modules.includes(group.module));
    return group && { title: `module ${name}`, group, launches: launches.filter(has) };
  },
};

function matching(query) {
  const matches = matcher(query);
  const words = (launch) => [launch.key, launch.old ?? "", launch.change, ...launch.notes, ...launch.modules.map(moduleName)];
  return (launch) => [...words(launch), ...launch.lines.flatMap((line) => [lineId(line), line.text])].some(matches);
}

const figureFields = (row) => FIGURES.map(({ name, title, text }) => [title.toLowerCase(), movement(row[name], text)]);
const sourceField = (line) => ["source", line && ((field) => add(field, "code", `${place(line)}  ${line.text}`))];

function launchFields(launch) {
  const fusions = result.fusions.filter((fusion) => fusion.new.includes(launch.new) || fusion.old.includes(launch.old));
  const choose = (cause) => selector.chooseScope("cause", causes.indexOf(cause) + 1);
  const causeField = (cause) => ["cause", (field) => addMessage(addLink(field, "", () => choose(cause)), cause.reason)];
  return [
    ["was", launch.change === "changed" ? launch.old !== launch.new && launch.old : launch.change],
    ...causes.filter((cause) => cause.keys.includes(launch.new)).map(causeField),
    ...figureFields(launch),
    ["gained", launch.gained.join(", ")],
    ["lost", launch.lost.join(", ")],
    ["code", launch.differences.includes("code") && "changed"],
    ...fusions.flatMap((fusion) => [
      [fusion.change, `${fusion.old.join(" + ")} → ${fusion.new.join(" + ")}`],
      ...fusion.reasons.map((reason) => ["not fused", reason]),
    ]),
    ["module", moduleName(launch.module)],
    sourceField(launch.line),
  ];
}

function scopeFields({ cause, group }) {
  if (group) return [sourceField(group.line), ...figureFields(group)];
  return [sourceField(cause.line), ["reason", messageField(cause.reason)], ["advice", messageField(cause.advice)], ["costs", `${lostTime(cause)} of the old time`]];
}

function showListing(pane, position, absent) {
  const styles = { "+": "added", "-": "removed" };
  const rows = (data.listings[position] ?? []).map((line) => ({ text: line.slice(1), margin: `${line[0]} `, style: styles[line[0]] }));
  pane.fill(rows.length ? rows : [{ text: absent, style: "faint" }]);
  pane.mark([], undefined, Math.max(rows.findIndex((row) => row.style), 0));
}

// A scope shows the listings of the launch that grew most, until one is selected.
function show(scope, launch) {
  const listed = launch ?? leading(scope?.launches ?? []);
  showListing(panes.operators, listed?.operators, listed ? "The builds name none for this launch." : "No launch is selected.");
  showListing(panes.code, listed?.code, listed ? "The builds hold no code for this launch." : "No launch is selected.");
  for (const label of document.querySelectorAll(".listed")) label.textContent = listed?.key ?? "";
  for (const table of groups) table.mark(scope?.group ? [scope.group] : []);
  causeList.mark(scope?.position);
  byId("selection").textContent = launch ? (launch.new ?? launch.old) : (scope?.title ?? "Nothing is selected");
  fillFields(byId("details"), launch ? launchFields(launch) : scope ? scopeFields(scope) : []);
}

const { change } = figureColumns(launches);
const leading = (rows) => rows.reduce((a, b) => (change(b) > change(a) ? b : a), rows[0]);
const lostTime = (cause) => (cause.lost_us != null ? `+${duration(cause.lost_us)}, ` : "about ") + `+${share(cause.slowdown)}`;

function totals() {
  const times = result.time ? [[result.time.function ? `latency of ${result.time.function}` : "latency", result.time.latency_us, duration], ["in launches", result.time.launches_us, duration]] : [];
  const others = Object.entries(result.totals).map(([name, pair]) => {
    const text = name.endsWith("bytes") ? size : name === "flops" ? flops : String;
    return [name === "flops" ? "work" : name.replace("_bytes", ""), pair, text];
  });
  const isShown = ([label, pair]) => growth(pair) || ["latency", "launches"].includes(label);
  return [...times, ...others].filter(isShown).map(([label, pair, text]) => {
    const change = pair.old ? signed(growth(pair) / pair.old, share) : "";
    return [label, movement(pair, text), change, trend(growth(pair))];
  });
}

function otherChanges() {
  const lacks = (side) => result.lacks[side].filter((what) => what !== "pass history").join("; ");
  return [
    ["weights", result.weights_differ && "differ"],
    ...result.settings.map((setting) => [setting.name, movement(setting, String)]),
    ["fusions", groupBy(result.fusions, (one) => one.change).map((alike) => `${alike.length} ${alike[0].change}`).join(", ")],
    ["the old build lacks", lacks("old")],
    ["the new build lacks", lacks("new")],
  ];
}

function noCause() {
  const isBlind = [...result.lacks.old, ...result.lacks.new].some((what) => what.includes("module paths"));
  return isBlind ? "Causes need two of tc's own builds, with their provenance." : "No cause of a slowdown was found.";
}

fillHeader(`from ${result.old} to ${result.new}`, totals());
fillFields(byId("other"), otherChanges());
byId("other-panel").hidden = !byId("other").children.length;
byId("filter").placeholder = "Filter by key, module, line or change";
byId("launches-note").textContent = `those that changed; ${result.unchanged_launches} did not`;
byId("causes-note").textContent = result.time ? "costliest first" : "costliest first, by estimate: --profiles or --run adds times";
byId("verdict").textContent = causes.length ? "" : result.identical ? "The builds are identical." : noCause();

const causeNote = (cause) => ({ ...cause, cost: lostTime(cause), text: cause.reason });
const causeList = new NoteList("causes", causes.map(causeNote), (position) => selector.chooseScope("cause", position));
const panes = { operators: new Pane("operators"), code: new Pane("code") };
const lineColumn = textColumn("Line", ({ line }) => (line ? `${place(line)}  ${line.text}` : COPIES), { style: "rest" });
const groups = [
  groupTable("lines", result.lines, lineColumn, (group) => selector.chooseScope("line", lineNames.get(group)), "No line's figures changed."),
  groupTable("modules", result.modules, textColumn("Module", groupName, { style: "path" }), (group) => selector.chooseScope("module", groupName(group)), "No module's figures changed."),
];
const selector = new Selector({
  table: launchTable(launches, (launch, isStep) => selector.chooseLaunch(launch, undefined, isStep)),
  launches,
  first: leading(causes[0]?.keys.length ? launches.filter((launch) => causes[0].keys.includes(launch.new)) : launches),
  scopes: SCOPES,
  matching,
  noun: "launch",
  summary: (rows) => result.time && signed(sum(rows, (row) => growth(row.time_us)), duration),
  noRows: (scope) => (scope ? "None of its launches changed enough to be listed." : "No launch changed."),
  show,
});
selector.start();
