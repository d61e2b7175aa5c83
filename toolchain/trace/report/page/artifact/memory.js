// Live memory: a bar for each launch, with the peak marked, and the buffers that are live during one launch.
class MemoryPanel {
  constructor(choose) {
    this.first = data.launches[0]?.handle;
    this.peak = data.launches[data.memory?.peak_handle - this.first];
    this.plot = new LaunchPlot("memory", (plot) => this.draw(plot), (launch, isStep) => choose.launch(launch, undefined, isStep));
    byId("memory-list").hidden = !this.peak;
    if (!this.peak) return;
    const bytes = numberColumn("Size", (buffer) => buffer.bytes, (buffer) => size(buffer.bytes));
    const columns = [
      bytes,
      textColumn("Shape", ({ dtype, shape }) => `${dtype}[${shape.join(", ")}]`),
      textColumn("Line", (buffer) => place(buffer.line), { style: "path", help: "The line that computes it" }),
    ];
    const decorate = (row, { name, first, last, line }) => (row.title = `${name}, live from launch ${first} to ${last}\n${line?.text ?? ""}`);
    const follow = ({ node, first }) => (SCOPES.post(node) ? choose.scope("post", node, this) : choose.launch(data.launches[first - this.first], this));
    this.table = new Table("buffers", { columns, decorate, choose: follow, sortBy: bytes });
    const { live_bytes: live, arena_bytes: arena, lines: held } = data.memory;
    byId("memory-note").textContent = `in an arena of ${size(arena)}`;
    Object.assign(link(byId("peak"), () => choose.launch(this.peak)), { hidden: false, textContent: `Peak: ${size(live)} at launch ${this.peak.handle}` });
    const [stored, ports] = ["weight_bytes", "port_bytes"].map((field) => size(sum(held, (line) => line[field])));
    byId("memory-rest").textContent = `Besides: weights and state ${stored}, inputs and outputs ${ports}`;
    this.list(this.peak);
  }

  list(launch) {
    if (!this.peak || launch === this.listed) return;
    this.listed = launch;
    const live = data.buffers.filter(({ first, last }) => first <= launch.handle && launch.handle <= last);
    const when = launch === this.peak ? `At the peak, launch ${launch.handle}` : `During launch ${launch.handle}`;
    byId("buffers-title").textContent = `${when}: ${size(sum(live, (buffer) => buffer.bytes))} in ${counted(live.length, "buffer")}`;
    this.table.measure(live);
    this.table.fill(live);
  }

  draw(plot) {
    if (!data.memory) return plot.say(isForeign ? "This build does not say." : "The artifact is too old to say: build it again.");
    if (!this.peak) return plot.say("No intermediate result is stored.");
    const { timeline, arena_bytes: arena, live_bytes: live } = data.memory;
    const { left, right, bottom } = plot.box;
    const [top, full] = [plot.box.top + 8, Math.max(arena, live)];
    const y = (bytes) => bottom + ((top - bottom) * bytes) / full;
    const width = (right - left) / timeline.length;
    for (const part of [0, 0.5, 1]) plot.level(y(part * full), size(part * full));
    shape(plot.svg, "line", { class: "dashed", x1: left, x2: right, y1: y(arena), y2: y(arena) });
    // A bar may be too thin or too low to hit, so the space above it counts too.
    const ground = shape(plot.svg, "path", { class: "ground link", d: `M${left},${top}H${right}V${bottom}H${left}z` });
    ground.addEventListener("click", ({ clientX }) => {
      const launch = data.launches[Math.floor((clientX - ground.getBoundingClientRect().left) / width)];
      if (launch) plot.choose(launch, false);
    });
    const held = (launch) => timeline[launch.handle - this.first];
    for (const group of groupBy(data.launches, (launch) => Math.floor((launch.handle - this.first + 0.5) * width))) {
      const x = left + (group[0].handle - this.first) * width;
      const bytes = held(group.sort((a, b) => held(b) - held(a))[0]);
      const at = { class: "live", x, y: y(bytes), width: group.length * width - (width > 4), height: bottom - y(bytes) };
      plot.plot(group, "rect", at, `${size(bytes)} live`);
    }
    const [x, tip] = [left + (this.peak.handle - this.first + 0.5) * width, y(live) - 2];
    link(shape(plot.svg, "polygon", { class: "peak", points: `${x},${tip} ${x - 6},${tip - 10} ${x + 6},${tip - 10}` }), () => plot.choose(this.peak, false));
    const isLeft = x < (left + right) / 2;
    shape(plot.svg, "text", { class: "peak", x: x + (isLeft ? 9 : -9), y: tip - 3, "text-anchor": isLeft ? "start" : "end" }, "peak");
    plot.label(left, bottom + 13, `${this.first}`, "start");
    plot.label((left + right) / 2, bottom + 13, "launch", "middle");
    plot.label(right, bottom + 13, `${data.launches.at(-1).handle}`);
  }
}
