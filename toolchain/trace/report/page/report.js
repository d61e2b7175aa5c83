// Links the panels. Whatever is clicked is followed towards the source and towards the code.
const unique = (items) => [...new Set(items)];
const lineId = (frame) => `${frame.line} ${frame.file}`;
const few = (items) => items.slice(0, 6).join(", ") + (items.length > 6 ? ` and ${items.length - 6} more` : "");

// Nodes and launches come as positions, and here get references in both directions.
for (const node of data.pre) Object.assign(node, { posts: [], stack: data.stacks[node.stack].map((k) => data.frames[k]) });
for (const node of data.post) {
  Object.assign(node, { launches: [], origins: node.origins.map((k) => data.pre[k]) });
  for (const origin of node.origins) origin.posts.push(node);
}
for (const launch of data.launches) {
  Object.assign(launch, { nodes: launch.nodes.map((k) => data.post[k]), costliest: data.pre[launch.costliest] });
  for (const node of launch.nodes) node.launches.push(launch);
}

const presOf = (posts) => unique(posts.flatMap((node) => node.origins));
const launchesOf = (posts) => unique(posts.flatMap((node) => node.launches)).sort((a, b) => a.handle - b.handle);
const rowsOf = (nodes) => nodes.map((node) => node.row).filter((row) => row !== null).sort((a, b) => a - b);

function chooseLaunches(launches, title, origin) {
  const posts = unique(launches.flatMap((launch) => launch.nodes));
  show({ title, pres: presOf(posts), posts, launches, lead: launches[0].costliest, origin });
}

function chooseLaunch(launch, origin) {
  chooseLaunches([launch], launch.key, origin);
  history.replaceState(null, "", `#${launch.key}`);
}

function choosePres(pres, title, origin) {
  const posts = unique(pres.flatMap((node) => node.posts));
  show({ title, pres, posts, launches: launchesOf(posts), origin });
}

function show(choice) {
  const { pres, posts, launches, origin, lead = pres.find((node) => node.fate === "computed") ?? pres[0] } = choice;
  const frames = unique(pres.flatMap((node) => node.stack));
  const sourceRow = (frame) => sourceRows.get(lineId(frame));
  const innermost = [...(lead?.stack ?? [])].reverse().map(sourceRow).find((row) => row !== undefined);
  panes.source.mark(frames.map(sourceRow), origin, innermost);
  panes.pre.mark(rowsOf(pres), origin, lead?.row ?? undefined);
  panes.post.mark(rowsOf(posts), origin, posts.find((node) => node.launches[0]?.nodes[0] === node)?.row);
  for (const panel of [table, ...plots]) panel.mark(launches);
  modules.mark(unique(pres.filter((node) => node.fate !== "view").map((node) => node.module)));
  code.launches = launches;
  showCode(code.isWrapper, origin);
  showDetails(choice);
}

function showDetails({ title, pres, launches }) {
  const sum = (value) => launches.reduce((total, launch) => total + value(launch), 0);
  const one = launches.length === 1 ? launches[0] : null;
  const node = pres.length === 1 ? pres[0] : null;
  const spread = one?.median_us ? `, spread ${Math.round((100 * one.spread_us) / one.median_us)}%` : "";
  const time = sum((launch) => launch.cost);
  const fields = [
    ["fate", node || !launches.length ? unique(pres.map((pre) => data.fates[pre.fate])).join("; ") : ""],
    ["launches", one?.key === title ? "" : one ? one.key : few(launches.map((launch) => launch.handle)) || "none"],
    ["module", moduleName(node ? node.module : one?.module)],
    ["time", data.timed && launches.length ? `${duration(time)}, ${percent(time)}${spread}${one?.calls > 1 ? `, ${one.calls} calls` : ""}` : ""],
    ["work", launches.length ? `${metric(sum((launch) => launch.flops), "FLOP")}, ${size(sum((launch) => launch.bytes))} moved` : ""],
    ["ceiling", one?.bound ? `${ofCeiling(one)}; ${duration(one.floor_us)} at best` : ""],
    ["resources", one?.resources],
    ["computes", node ? "" : few(pres.filter((pre) => pre.fate === "computed").map((pre) => pre.name))],
    ["passes", unique(pres.flatMap((pre) => pre.passes)).join(", ")],
    ...(one?.refusals ?? []).map((reason) => ["not fused", reason]),
  ];
  byId("selection").textContent = byId("selection").title = title;
  byId("details").replaceChildren();
  for (const [label, text] of fields.filter(([, text]) => text)) {
    add(byId("details"), "dt", label);
    add(byId("details"), "dd", text);
  }
}

function showCode(isWrapper, origin) {
  code.isWrapper = isWrapper;
  byId("show-wrapper").setAttribute("aria-pressed", isWrapper);
  byId("show-kernel").setAttribute("aria-pressed", !isWrapper);
  panes.code.fill(isWrapper ? code.wrapper : kernelRows(code.launches[0]?.name));
  panes.code.mark(isWrapper ? code.launches.flatMap((launch) => launch.wrapperRows ?? []) : [], origin);
}

function kernelRows(name) {
  if (!code.kernels.has(name)) {
    const action = (pane) => chooseLaunches(data.launches.filter((launch) => launch.name === name), name, pane);
    const absent = name ? "It calls back into PyTorch." : "No launch is selected.";
    const lines = Object.hasOwn(data.kernels, name) ? data.kernels[name].split("\n").map((text) => ({ text, action })) : [{ text: absent, style: "faint" }];
    code.kernels.set(name, name ? [{ text: name, style: "heading", action }, ...lines] : lines);
  }
  return code.kernels.get(name);
}

// A launch is its key's comment and the call below it.
function wrapperRows() {
  const rows = data.wrapper.split("\n").map((text) => ({ text }));
  rows.forEach(({ text }, number) => {
    const launch = byKey.get(text.match(/\[Provenance debug handles\] (\S+)/)?.[1]);
    if (!launch) return;
    launch.wrapperRows = [number, number + 1];
    for (const row of rows.slice(number, number + 2)) row.action = (pane) => chooseLaunch(launch, pane);
  });
  return rows;
}

function graphRows(text, nodes, choose) {
  const rows = text.split("\n").map((line) => ({ text: line }));
  for (const node of nodes.filter((node) => node.row !== null)) rows[node.row].action = (pane) => choose(node, pane);
  return rows;
}

function fillSource() {
  const rows = [];
  const linked = new Set(data.frames.map(lineId));
  for (const { file, lines } of data.sources) {
    rows.push({ text: baseName(file), style: "heading", file });
    const digits = `${lines.at(-1)?.line}`.length;
    lines.forEach(({ line, text, launches, cost: spent }, k) => {
      if (k && line > lines[k - 1].line + 1) rows.push({ text: "", margin: "…".padStart(6 + digits), file });
      const id = lineId({ file, line });
      const nodes = () => data.pre.filter((node) => node.stack.some((frame) => lineId(frame) === id));
      const action = linked.has(id) ? (pane) => choosePres(nodes(), place({ file, line }), pane) : null;
      const share = launches ? percent(spent).replace("100.0", "100") : "";
      sourceRows.set(id, rows.length);
      // Half the indentation leaves more room in a narrow pane.
      const halved = text.replace(/^ +/, (spaces) => spaces.slice(spaces.length / 2));
      rows.push({ text: halved, margin: `${share.padStart(5)} ${`${line}`.padStart(digits)} `, action, file });
    });
    rows.push({ text: "", file });
  }
  panes.source.fill(rows);
  const nameFile = ({ target }) => {
    const file = rows[Math.round((target.scrollTop + target.clientHeight / 4) / ROW_HEIGHT)]?.file ?? "";
    Object.assign(byId("file"), { textContent: baseName(file), title: file });
  };
  panes.source.element.addEventListener("scroll", nameFile);
}

function fillHeader() {
  byId("title").textContent = document.title;
  byId("about").textContent = data.about;
  for (const [label, text] of data.figures) {
    const item = add(byId("figures"), "div");
    add(item, "dt", label);
    add(item, "dd", text);
  }
  byId("module-title").textContent = data.timed ? "Time by module" : "Work by module";
  byId("roofline-title").textContent = data.timed ? "Roofline" : "Intensity";
  byId("memory-note").textContent = data.memory ? `in an arena of ${size(data.memory.arena_bytes)}` : "";
  for (const [kind, word] of KINDS) colour(add(byId("legend"), "span", word, "dot"), kind);
}

function followAddress() {
  const costliest = data.launches.reduce((a, b) => (b.cost > a.cost ? b : a), data.launches[0]);
  const launch = byKey.get(location.hash.slice(1)) ?? costliest;
  if (launch) chooseLaunches([launch], launch.key);
  else choosePres(data.pre, "The model has no launch");
}

const byKey = new Map(data.launches.map((launch) => [launch.key, launch]));
const sourceRows = new Map();
const panes = Object.fromEntries(["source", "pre", "post", "code"].map((id) => [id, new Pane(id)]));
const code = { isWrapper: false, launches: [], kernels: new Map(), wrapper: wrapperRows() };
const table = new LaunchTable(chooseLaunch);
const plots = [new LaunchPlot("roofline", drawRoofline, chooseLaunch), new LaunchPlot("memory", drawMemory, chooseLaunch)];
const modules = new ModuleChart((path) => choosePres(data.pre.filter((node) => isWithin(node.module, path)), moduleName(path)));

fillHeader();
fillSource();
const withoutFolders = (text) => text.replace(/^# [^:\n]*\//gm, "# ");
panes.pre.fill(graphRows(withoutFolders(data.preText), data.pre, (node, pane) => choosePres([node], node.name, pane)));
panes.post.fill(
  graphRows(data.postText, data.post, (node, origin) => show({ title: node.name, pres: node.origins, posts: [node], launches: node.launches, origin })),
);
link(byId("show-kernel"), () => showCode(false));
link(byId("show-wrapper"), () => showCode(true));
for (const button of document.querySelectorAll(".widen")) {
  link(button, () => button.setAttribute("aria-pressed", button.closest("section").classList.toggle("wide")));
}
addEventListener("hashchange", followAddress);
followAddress();
