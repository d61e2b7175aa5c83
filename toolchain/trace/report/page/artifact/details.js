// The panel that describes the selected launch, or else the scope.
function showDetails(scope, launch, selector) {
  byId("selection").textContent = launch?.key ?? scope?.name ?? "Nothing is selected";
  fillFields(byId("details"), launch ? launchFields(launch, selector) : scope ? scopeFields(scope, selector) : []);
}

function launchFields(launch, selector) {
  const spread = launch.median_us ? `, spread ${Math.round((100 * launch.spread_us) / launch.median_us)}%` : "";
  const calls = launch.calls > 1 ? `, in ${launch.calls} calls` : "";
  const time = launch.calls ? costAndShare(launch.cost, [launch]) + calls + spread : `${NOT_RUN} with the profiled inputs`;
  const split = launchSplit(launch);
  return [
    ["time", data.timed && time],
    ["ceiling", launch.bound && `${ofCeiling(launch)}; ${duration(launch.floor_us)} at best`],
    ["work", !isForeign && `${flops(launch.flops)}, ${size(launch.bytes)} moved${launch.calls > 1 ? ", in each call" : ""}`],
    ["precision", launch.precision],
    ["module", launch.module !== null && ((field) => addLink(field, moduleName(launch.module), () => selector.chooseScope("module", moduleName(launch.module))))],
    [split.length > 1 ? "lines" : "line", split.length && ((field) => addSplit(field, launch, split, selector))],
    ...findingFields(data.findings.filter((finding) => finding.keys.includes(launch.key)), selector),
    ["resources", launch.resources],
    ...nodeFields(launch.pres),
    ...launch.refusals.map((reason) => ["not fused", reason]),
  ];
}

// The launch's lines, each with its share, costliest first.
function launchSplit(launch) {
  const parts = new Map();
  for (const [node, part] of launch.shares) {
    const line = node.line && lines.get(lineId(node.line));
    if (line) parts.set(line, (parts.get(line) ?? 0) + part);
  }
  return [...parts].sort(([, a], [, b]) => b - a);
}

function addSplit(field, launch, split, selector) {
  const isSplit = split.length > 1 && launch.calls > 0;
  for (const [{ frame }, part] of split) {
    const row = add(field, "div", "", "part");
    addLink(row, place(frame), () => selector.chooseScope("line", lineId(frame))).title = frame.text;
    if (isSplit) row.append(` ${share(part)}`);
  }
  if (isSplit) add(field, "small", `of this launch, ${splitOf([launch])}`);
}

function scopeFields(scope, selector) {
  const { line, finding, pres, launches } = scope;
  const whole = costAndShare(sum(launches, (launch) => launch.cost), launches);
  const parts = launches.length && !noneRan(launches) ? partFields(scope) : [];
  const wholeLaunches = counted(launches.length, "whole launch") + (parts.length ? ", with all else that is fused in" : "");
  const isLine = (one) => line && one.line && lineId(one.line) === lineId(line.frame);
  const frame = scope.frame ?? (pres.length === 1 ? pres[0].line : null);
  return [
    ["source", frame?.text && ((field) => add(field, "code", frame.text))],
    ["finding", messageField(finding?.message)],
    ["advice", messageField(finding?.advice)],
    ["costs", finding && `${findingCost(finding)}: on its line and on those that it affects`],
    ...parts,
    ["launches", launches.length ? whole + (noneRan(launches) ? "" : `: ${wholeLaunches}`) : "none"],
    ...findingFields(data.findings.filter(isLine), selector),
    ["fate", (pres.length === 1 || !launches.length) && unique(pres.map((node) => data.fates[node.fate])).join("; ")],
    ["module", pres.length === 1 && scope.noun !== "module" && moduleName(pres[0].module)],
    ["type", scope.module?.name === scope.path && scope.module?.type],
    ...(pres.length === 1 && scope.noun === "node" ? nodeFields(pres).slice(1) : nodeFields(pres)),
  ];
}

// What the scope itself costs, as opposed to the launches into which it is fused.
function partFields({ noun, line, module, nodes, launches }) {
  const part = (cost, words) => `${costAndShare(cost, launches)}: ${words}`;
  const own = `this ${noun}'s part of its launches, ${splitOf(launches)}`;
  if (line) {
    return [
      ["own", line.isOwn && part(line.own, own)],
      ["total", line.calls && part(line.total, line.isOwn ? "with the lines that it calls" : `the part of the lines that it calls, ${splitOf(launches)}`)],
    ];
  }
  return noun ? [[data.cost === "work" ? "work" : "time", part(module?.time_us ?? sum(launches, (launch) => partOf(launch, nodes)), own)]] : [];
}

function findingCost({ keys, time_us: time, share: part }) {
  if (noneRan(keys.map((key) => launchByKey.get(key)))) return NOT_RUN;
  return data.timed ? `${duration(time)}, ${share(part)}` : `about ${share(part)}`;
}

function findingFields(findings, selector) {
  const choose = (finding) => selector.chooseScope("finding", data.findings.indexOf(finding) + 1);
  return findings.map((finding) => ["finding", (field) => addMessage(addLink(field, "", () => choose(finding)), finding.message)]);
}

function nodeFields(pres) {
  return [
    ["nodes", few(pres.filter((node) => node.fate === "computed").map((node) => node.name))],
    ["passes", unique(pres.flatMap((node) => node.passes)).join(", ")],
  ];
}
