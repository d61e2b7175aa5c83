// The table of launches: sorted by a click on a heading, filtered by text, and walked with the arrow keys.
class LaunchTable {
  constructor(choose) {
    const costliest = largest(data.launches.map((launch) => launch.cost)) || 1;
    const figure = (title, value, text, fill) => ({ title, value, text, fill, style: "number" });
    this.columns = [
      { title: "Launch", value: (l) => l.handle, text: (l) => l.key, style: "key dot" },
      data.timed && figure("Time", (l) => l.cost, (l) => (l.calls ? duration(l.cost) : "not run")),
      figure("Share", (l) => l.cost, (l) => percent(l.cost), (l) => l.cost / costliest),
      data.ceilings && figure("Of ceiling", (l) => l.ceiling_share ?? 0, ofCeiling),
      data.ceilings && figure("To gain", (l) => l.gain_us ?? 0, (l) => (l.gain_us ? duration(l.gain_us) : "")),
      figure("Work", (l) => l.flops, (l) => metric(l.flops, "FLOP")),
      figure("Moved", (l) => l.bytes, (l) => size(l.bytes)),
      { title: "Line", value: (l) => place(l.line), text: (l) => place(l.line) },
      { title: "Module", value: (l) => l.module ?? "", text: (l) => moduleName(l.module), style: "path" },
    ].filter(Boolean);
    this.marked = [];
    this.rows = new Map(data.launches.map((launch) => [launch, link(this.row(launch), () => choose(launch))]));

    const head = add(byId("launch-head"), "tr");
    for (const column of this.columns) {
      column.heading = add(head, "th", "", column.style === "number" ? "number" : "");
      add(column.heading, "button", column.title);
      link(column.heading, () => this.sort(column));
    }
    this.sort(this.columns[data.timed ? 1 : 0]);
    this.filter("");
    byId("filter").addEventListener("input", ({ target }) => this.filter(target.value.trim().toLowerCase()));
    byId("table").addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      const visible = this.order.filter((launch) => !this.rows.get(launch).hidden);
      const next = step && visible[visible.indexOf(this.marked[0]) + step];
      if (step) event.preventDefault();
      if (next) choose(next);
    });
  }

  row(launch) {
    const row = colour(add(byId("launches"), "tr"), launch.kind);
    for (const column of this.columns) {
      const cell = add(row, "td", "", column.fill ? "number bar" : column.style);
      add(cell, "bdi", column.text(launch));
      if (column.fill) cell.style.setProperty("--fill", `${100 * column.fill(launch)}%`);
    }
    return row;
  }

  sort(column) {
    const [first, second] = column.style === "number" ? ["descending", "ascending"] : ["ascending", "descending"];
    const direction = column.heading.getAttribute("aria-sort") === first ? second : first;
    for (const other of this.columns) other.heading.removeAttribute("aria-sort");
    column.heading.setAttribute("aria-sort", direction);
    const words = new Intl.Collator("en", { numeric: true });
    const compare = (a, b) => (typeof a === "string" ? words.compare(a, b) : a - b);
    const sign = direction === "ascending" ? 1 : -1;
    this.order = [...data.launches].sort((a, b) => sign * compare(column.value(a), column.value(b)));
    for (const launch of this.order) byId("launches").append(this.rows.get(launch));
    byId("table").scrollTop = 0;
  }

  filter(text) {
    let count = 0, sum = 0;
    for (const [launch, row] of this.rows) {
      row.hidden = ![launch.key, ...launch.modules, place(launch.line)].join(" ").toLowerCase().includes(text);
      count += !row.hidden;
      sum += row.hidden ? 0 : launch.cost;
    }
    byId("count").textContent = text ? `${count} of ${this.rows.size}, ${costText(sum)}, ${percent(sum)}` : "";
  }

  mark(launches) {
    for (const launch of this.marked) this.rows.get(launch).classList.remove("selected");
    this.marked = launches;
    for (const launch of launches) this.rows.get(launch).classList.add("selected");
    const row = this.rows.get(this.order.find((launch) => this.rows.get(launch).classList.contains("selected")));
    const panel = byId("table");
    if (!row || row.hidden) return;
    const [above, below] = [row.offsetTop - row.offsetHeight - 2, row.offsetTop + row.offsetHeight - panel.clientHeight];
    panel.scrollTop = Math.min(Math.max(panel.scrollTop, below), above);
  }
}
