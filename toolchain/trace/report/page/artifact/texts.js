// The four panes: the source, both graphs and the generated code.
class TextPanes {
  // `choose` has a function for a `scope` and one for a `launch`.
  constructor(choose) {
    this.choose = choose;
    for (const id of ["source", "pre", "post", "code"]) this[id] = new Pane(id, id !== "code");
    this.sourceRows = new Map();
    this.wrapperRows = new Map();
    this.kernels = new Map();
    this.launches = [];
    this.isWrapper = false;
    this.wrapper = this.makeWrapper();
    this.fillSource();
    this.fillGraph("pre", data.preText.replace(/^# [^:\n]*\//gm, "# ")); // without the folders of its files
    this.fillGraph("post", data.postText);
    byId("show-kernel").addEventListener("click", () => this.showCode(false));
    byId("show-wrapper").addEventListener("click", () => this.showCode(true));
  }

  mark({ pres, posts, launches, frame, lead = pres.find((node) => node.fate === "computed") ?? pres[0] }, origin) {
    const rowsOf = (nodes) => nodes.map((node) => node.row).filter((row) => row !== null).sort((a, b) => a - b);
    const sourceRows = (frames) => frames.map((one) => this.sourceRows.get(lineId(one))).filter((row) => row !== undefined);
    const own = sourceRows(frame ? [frame] : []);
    const passed = sourceRows(unique(unique(pres.map((node) => node.stack)).flat()));
    this.source.mark(own.length ? own : passed, origin, own[0] ?? sourceRows(lead?.stack ?? []).at(-1));
    this.pre.mark(rowsOf(pres), origin, lead?.row ?? undefined);
    this.post.mark(rowsOf(posts), origin, posts.find((node) => node.launches[0]?.nodes[0] === node)?.row ?? undefined);
    this.launches = launches;
    this.showCode(this.isWrapper, origin);
  }

  showCode(isWrapper, origin) {
    this.isWrapper = isWrapper;
    byId("show-wrapper").setAttribute("aria-pressed", isWrapper);
    byId("show-kernel").setAttribute("aria-pressed", !isWrapper);
    this.code.fill(isWrapper ? this.wrapper : this.kernel(costliest(this.launches)?.name));
    this.code.mark(isWrapper ? this.launches.flatMap((launch) => this.wrapperRows.get(launch) ?? []) : [], origin);
  }

  // Only the heading leads anywhere, so that the code can be clicked and copied.
  kernel(name) {
    if (!name) return [{ text: "No launch is selected.", style: "faint" }];
    if (!this.kernels.has(name)) {
      const heading = { text: name, style: "heading", action: (pane) => this.choose.scope("kernel", name, pane) };
      const code = Object.hasOwn(data.kernels, name) && data.kernels[name].split("\n").map((text) => ({ text }));
      this.kernels.set(name, [heading, ...(code || [{ text: "It calls back into PyTorch.", style: "faint" }])]);
    }
    return this.kernels.get(name);
  }

  // A launch is its key's comment and the call below it.
  makeWrapper() {
    const rows = data.wrapper.split("\n").map((text) => ({ text }));
    rows.forEach(({ text }, number) => {
      const launch = launchByKey.get(text.match(/\[Provenance debug handles\] (\S+)/)?.[1]);
      if (!launch) return;
      this.wrapperRows.set(launch, [number, number + 1]);
      for (const row of rows.slice(number, number + 2)) row.action = (pane) => this.choose.launch(launch, pane);
    });
    return rows;
  }

  fillGraph(kind, text) {
    const rows = text.split("\n").map((line) => ({ text: line }));
    for (const node of data[kind]) if (node.row !== null) rows[node.row].action = (pane) => this.choose.scope(kind, node.name, pane);
    this[kind].fill(rows);
  }

  fillSource() {
    const rows = [];
    const hasCalls = data.sources.some(({ file, lines: shown }) => shown.some(([line]) => lines.get(lineId({ file, line }))?.calls));
    const digits = `${largest([0, ...data.sources.map((source) => source.lines.at(-1)?.[0] ?? 0)])}`.length;
    const margin = (own, total, number) => `${(hasCalls ? own.padStart(5) + total.padStart(6) : own.padStart(5))} ${number.padStart(digits)} `;
    for (const { file, lines: shown } of data.sources) {
      rows.push({ text: baseName(file), style: "heading", file });
      shown.forEach(([number, text], k) => {
        if (k && number > shown[k - 1][0] + 1) rows.push({ text: "", margin: margin("", "", "…"), file });
        const id = lineId({ file, line: number });
        const line = lines.get(id);
        this.sourceRows.set(id, rows.length);
        // Half the indentation leaves more room in a narrow pane.
        const halved = text.replace(/^ +/, (spaces) => spaces.slice(spaces.length / 2));
        const action = line && ((pane) => this.choose.scope("line", id, pane));
        rows.push({ text: halved, margin: margin(...lineShares(line), `${number}`), action, file });
      });
      rows.push({ text: "", file });
    }
    this.source.fill(rows);
    byId("margin-title").textContent = margin("own", "total", "");
    byId("margin-title").title = `Shares of the model's ${COST}: the line's own, and its total with the lines that it calls. The split is ${data.attribution}.`;
    const nameFile = () => {
      const { scrollTop, clientHeight } = this.source.element;
      const file = rows[Math.min(Math.round((scrollTop + clientHeight / 4) / this.source.rowHeight), rows.length - 1)]?.file ?? "";
      Object.assign(byId("file"), { textContent: baseName(file), title: file });
    };
    this.source.element.addEventListener("scroll", nameFile);
    nameFile();
  }
}

function lineShares(line) {
  if (!line?.launches.length) return ["", ""];
  const text = (cost) => (noneRan(line.launches) ? "–" : percent(cost));
  return [line.isOwn ? text(line.own) : "", line.calls ? text(line.total) : ""];
}
