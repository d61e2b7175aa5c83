// The columns of the table of launches, and its filter.
function launchTable(currentScope, choose) {
  const most = costliest(data.launches)?.cost || 1;
  const ifRun = (text) => (launch) => (launch.calls ? text(launch) : "");
  const cost = (launch) => (launch.calls ? launch.cost : -1);
  const part = (launch) => partOf(launch, currentScope().nodes);
  const key = textColumn("Launch", (l) => l.key, { value: (l) => l.handle, style: "key dot" });
  const time = numberColumn("Time", cost, (l) => (l.calls ? duration(l.cost) : NOT_RUN), { help: "Of the whole launch, in one run of the model" });
  const columns = [
    key,
    data.timed && time,
    numberColumn(data.cost === "estimate" ? "Est. share" : "Share", cost, ifRun((l) => percent(l.cost)), { fill: (l) => l.cost / most, help: `Of the ${COST} in all launches` }),
    numberColumn("Its part", part, ifRun((l) => costText(part(l))), {
      isShown: () => Boolean(currentScope()?.noun),
      help: "The chosen line's, module's or node's part of the launch",
    }),
    data.launches.some((l) => l.calls > 1) && numberColumn("Calls", (l) => l.calls, ifRun((l) => `${l.calls}`)),
    data.ceilings && numberColumn("Of ceiling", (l) => l.ceiling_share ?? 0, ofCeiling, { help: "The least time that the machine allows, over the time" }),
    data.ceilings && numberColumn("To gain", (l) => l.gain_us ?? 0, (l) => (l.gain_us ? duration(l.gain_us) : ""), { help: "The time, less that least time" }),
    !isForeign && numberColumn("Work", (l) => l.flops, (l) => flops(l.flops), { help: "In one call" }),
    !isForeign && numberColumn("Moved", (l) => l.bytes, (l) => size(l.bytes), { help: "In one call" }),
    textColumn("Line", (l) => place(l.line), { group: "where", help: "That of the launch's costliest node" }),
    !isForeign && textColumn("Module", (l) => moduleName(l.module), { group: "where", style: "path" }),
  ];
  const decorate = (row, launch) => colour(row, launch.kind).classList.toggle("idle", !launch.calls);
  return new Table("launches", { columns: columns.filter(Boolean), choose, decorate, follows: true, sortBy: data.timed ? time : key });
}

// A launch passes by its key, or by any of its modules, nodes and lines. A line has a place and a text.
function matchingLaunches(query) {
  const matches = matcher(query);
  const found = new Set([...lines].filter(([id, line]) => matches(id) || matches(line.frame.text)).flatMap(([, line]) => line.launches));
  const isNamed = (node) => matches(node.name);
  return (launch) =>
    found.has(launch) || matches(launch.key) || launch.modules.map(moduleName).some(matches) || launch.pres.some(isNamed) || launch.nodes.some(isNamed);
}
