"use strict";
// Draws the report from the embedded record. Text only ever goes into the page through textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const preByName = new Map(data.pre.map((node) => [node.name, node]));
const postByName = new Map(data.post.map((node) => [node.name, node]));
const total = data.launches.reduce((sum, launch) => sum + launch.weight, 0) || 1;

function add(parent, tag, text = "", className = "") {
  const element = document.createElement(tag);
  element.textContent = text;
  element.className = className;
  return parent.appendChild(element);
}

function link(element, action) {
  element.classList.add("link");
  element.addEventListener("click", () => action(element));
  return element;
}

function bar(element, fraction) {
  element.classList.add("bar");
  element.style.setProperty("--fill", `${100 * fraction}%`);
}

function scaled(value, step, units) {
  let rank = 0;
  for (; value >= 999.5 && rank + 1 < units.length; rank++) value /= step;
  return `${Number(value.toPrecision(3))} ${units[rank]}`;
}

const percent = (weight) => `${((100 * weight) / total).toFixed(1)}%`;
const baseName = (file) => file.split(/[\\/]/).pop();
const place = (frame) => (frame ? `${baseName(frame.file)}:${frame.line}` : "");

// Selection: each starting point is followed towards the source and towards the code.

const postsOf = (pres) => {
  const names = new Set(pres.map((node) => node.name));
  return data.post.filter((node) => node.origins.some((name) => names.has(name)));
};
const presOf = (posts) => [...new Set(posts.flatMap((node) => node.origins))].map((name) => preByName.get(name));
const launchesOf = (posts) => {
  const names = new Set(posts.map((node) => node.name));
  return data.launches.filter((launch) => launch.nodes.some((name) => names.has(name)));
};

function selectLaunch(launch, clicked) {
  const posts = launch.nodes.map((name) => postByName.get(name));
  const refusals = launch.refusals.length ? ` Not fused earlier: ${launch.refusals.join("; ")}` : "";
  show(clicked, presOf(posts), posts, [launch], `${launch.key}.${refusals}`);
}

function selectPre(pres, clicked, label) {
  const posts = postsOf(pres);
  const launches = launchesOf(posts);
  const fates = [...new Set(pres.map((node) => node.fate))].join(", ");
  const count = launches.length === 1 ? launches[0].key : `${launches.length || "no"} launches`;
  show(clicked, pres, posts, launches, `${label}: ${fates}; ${count}.`);
}

function show(clicked, pres, posts, launches, status) {
  for (const element of document.querySelectorAll(".selected")) element.classList.remove("selected");
  const innermost = launches.length ? data.frames.filter((frame) => place(frame) === place(launches[0].line)) : [];
  const frames = pres.flatMap((node) => [...node.frames].reverse().map((k) => data.frames[k]));
  const shown = [[...innermost.filter((frame) => frames.includes(frame)), ...frames], pres, posts, launches];
  for (const items of shown) {
    const elements = items.map((item) => item.element).filter(Boolean);
    for (const element of elements) element.classList.add("selected");
    const panel = elements[0]?.closest(".scroll");
    if (panel && !panel.contains(clicked)) panel.scrollTop = elements[0].offsetTop - panel.clientHeight / 3;
  }
  clicked?.classList.add("selected");
  const name = launches[0]?.name;
  byId("kernel").textContent = name ?? "";
  byId("code").textContent = name ? (data.sources[name] ?? "This launch calls back into PyTorch.") : "";
  byId("status").textContent = status;
}

// Panels

function drawSummary() {
  byId("title").textContent = document.title;
  for (const [label, text] of data.summary.filter(([, text]) => text)) {
    const item = add(byId("summary"), "div");
    add(item, "dt", label);
    add(item, "dd", text);
  }
}

function drawLaunches() {
  const heaviest = Math.max(...data.launches.map((launch) => launch.weight)) || 1;
  const columns = [
    { title: "Launch", value: (l) => l.handle, text: (l) => l.key, style: "key" },
    data.timed && { title: "Time", value: (l) => -l.weight, text: (l) => scaled(l.weight, 1000, ["µs", "ms", "s"]), style: "number" },
    { title: "Share", value: (l) => -l.weight, text: (l) => percent(l.weight), style: "number", fill: (l) => l.weight / heaviest },
    { title: "Work", value: (l) => -l.flops, text: (l) => scaled(l.flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]), style: "number" },
    { title: "Moved", value: (l) => -l.bytes, text: (l) => scaled(l.bytes, 1024, ["B", "KiB", "MiB", "GiB"]), style: "number" },
    { title: "Module", value: (l) => l.module ?? "", text: (l) => (l.module === "" ? "(root)" : (l.module ?? "")) },
    { title: "Line", value: (l) => place(l.line), text: (l) => place(l.line) },
  ].filter(Boolean);

  for (const launch of data.launches) {
    launch.element = link(add(byId("launches"), "tr"), (row) => selectLaunch(launch, row));
    for (const column of columns) {
      const cell = add(launch.element, "td", column.text(launch), column.style);
      if (column.fill) bar(cell, column.fill(launch));
    }
  }
  const head = add(byId("launch-head"), "tr");
  for (const column of columns) {
    const cell = add(head, "th", column.title, column.style === "number" ? "number" : "");
    const [first, second] = column.style === "number" ? ["descending", "ascending"] : ["ascending", "descending"];
    cell.addEventListener("click", () => {
      const sign = cell.getAttribute("aria-sort") === first ? -1 : 1;
      for (const other of head.children) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", sign > 0 ? first : second);
      const order = (a, b) => sign * ((column.value(a) > column.value(b)) - (column.value(a) < column.value(b)));
      byId("launches").append(...[...data.launches].sort(order).map((launch) => launch.element));
    });
  }
  byId("filter").addEventListener("input", ({ target }) => {
    for (const launch of data.launches) {
      const text = [launch.key, ...launch.modules, place(launch.line)].join(" ");
      launch.element.hidden = !text.toLowerCase().includes(target.value.trim().toLowerCase());
    }
  });
}

function drawModules() {
  byId("module-title").textContent = data.timed ? "Time by module" : "FLOPs by module";
  add(byId("module-title"), "small", "fused launches split by estimate");
  for (const module of data.modules) {
    const row = add(byId("modules"), "div");
    add(add(row, "span"), "bdi", module.name);
    add(row, "span", percent(module.weight));
    bar(row, module.weight / (data.modules[0].weight || 1));
    const nodes = () => data.pre.filter((node) => (node.module || "(root)") === module.name);
    link(row, () => selectPre(nodes(), row, module.name));
  }
}

function drawSource() {
  data.frames.forEach((frame, k) => {
    if (frame.file !== data.frames[k - 1]?.file) add(byId("source"), "div", baseName(frame.file), "file").title = frame.file;
    frame.element = add(byId("source"), "div");
    add(frame.element, "span", `${String(frame.line).padStart(4)}  `, "faint");
    add(frame.element, "span", frame.text);
    link(frame.element, (row) => selectPre(data.pre.filter((node) => node.frames.includes(k)), row, place(frame)));
  });
}

function drawGraph(id, text, nodes, select) {
  const rows = text.split("\n").map((line) => add(byId(id), "div", line, line.trimStart().startsWith("#") ? "faint" : ""));
  for (const node of nodes.filter((node) => node.row !== null)) node.element = link(rows[node.row], (row) => select(node, row));
}

drawSummary();
drawLaunches();
drawModules();
drawSource();
drawGraph("pre", data.preText, data.pre, (node, row) => selectPre([node], row, node.name));
drawGraph("post", data.postText, data.post, (node, row) => {
  const launches = launchesOf([node]);
  show(row, presOf([node]), [node], launches, `${node.name}: ${launches.map((launch) => launch.key).join(", ") || "no launch"}.`);
});
if (data.launches.length) selectLaunch(data.launches.reduce((a, b) => (b.weight > a.weight ? b : a)), null);
