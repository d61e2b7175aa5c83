// The three charts. Each is drawn again when its panel changes size, and has `mark` to show the selection.

function shape(parent, tag, attributes, text) {
  const element = document.createElementNS(byId("roofline").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text) element.textContent = text;
  return parent.appendChild(element);
}

class LaunchPlot {
  constructor(id, draw, choose) {
    this.svg = byId(id);
    this.choose = choose;
    this.launches = [];
    this.shapes = new Map();
    new ResizeObserver(() => {
      this.svg.replaceChildren();
      this.box = { left: 52, right: this.svg.clientWidth - 12, top: 10, bottom: this.svg.clientHeight - 20 };
      draw(this);
      this.mark(this.launches);
    }).observe(this.svg.parentElement);
  }

  plot(launch, tag, attributes, tip) {
    const element = colour(shape(this.svg, tag, attributes), launch.kind);
    shape(element, "title", {}, `${launch.key}\n${moduleName(launch.module)}\n${tip}`);
    this.shapes.set(launch, link(element, () => this.choose(launch)));
  }

  label(x, y, text, anchor = "end") {
    shape(this.svg, "text", { x, y, "text-anchor": anchor }, text);
  }

  level(y, text) {
    shape(this.svg, "line", { class: "grid", x1: this.box.left, x2: this.box.right, y1: y, y2: y });
    this.label(this.box.left - 5, y + 3, text);
  }

  say(text) {
    this.label(this.svg.clientWidth / 2, this.svg.clientHeight / 2, text, "middle");
  }

  mark(launches) {
    for (const launch of this.launches) this.shapes.get(launch)?.classList.remove("selected");
    this.launches = launches;
    for (const element of launches.map((launch) => this.shapes.get(launch)).filter(Boolean)) {
      element.classList.add("selected");
      this.svg.append(element);
    }
  }
}

// Maps values to pixels on a logarithmic scale, and has about `count` powers of ten as its ticks.
function logScale(values, from, to, count) {
  const low = Math.log10(smallest(values)) - 0.25;
  const high = Math.log10(largest(values)) + 0.3;
  const scale = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  scale.ticks = [];
  for (let power = Math.ceil(low); power <= high; power += Math.ceil((high - low) / count)) scale.ticks.push(10 ** power);
  return Object.assign(scale, { low: 10 ** low, high: 10 ** high });
}

// With no profile there are no rates, so the height is a launch's work.
function drawRoofline(plot) {
  const { left, right, top, bottom } = plot.box;
  const launches = data.launches.filter((launch) => launch.flops && launch.bytes && launch.cost);
  if (!launches.length) return plot.say("No launch does arithmetic.");
  const intensity = (launch) => launch.flops / launch.bytes;
  const height = (launch) => (data.timed ? (1e6 * launch.flops * launch.calls) / launch.cost : launch.flops);
  const unit = data.timed ? "FLOP/s" : "FLOP";
  const peaks = Object.entries(data.ceilings?.compute ?? {}).map(([kind, peak]) => [kind, peak.flops_per_s]);
  const peak = largest(peaks.map(([, rate]) => rate));
  const slopes = peaks.length ? [["in cache", data.ceilings.bandwidth[0].bytes_per_s], ["weights", data.ceilings.footprint_bytes_per_s]] : [];
  const x = logScale([...launches.map(intensity), ...slopes.map(([, rate]) => peak / rate)], left, right, 4);
  const y = logScale([...launches.map(height), ...peaks.map(([, rate]) => 1.5 * rate)], bottom, top, 4);
  for (const tick of y.ticks) plot.level(y(tick), metric(tick, ""));
  for (const tick of x.ticks) {
    shape(plot.svg, "line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom });
    if (x(tick) < right - 62) plot.label(x(tick), bottom + 13, `${Number(tick.toPrecision(1))}`, "middle");
  }
  plot.label(right, bottom + 13, "FLOP/byte");
  plot.label(left + 4, top + 8, unit, "start");
  slopes.forEach(([name, rate], k) => {
    const start = Math.max(x.low, y.low / rate);
    const points = `${x(start)},${y(start * rate)} ${x(peak / rate)},${y(peak)}`;
    shape(plot.svg, "polyline", { class: k ? "ceiling dashed" : "ceiling", points });
  });
  for (const [kind, rate] of peaks) {
    const start = Math.max(x(rate / slopes[0][1]), left);
    shape(plot.svg, "line", { class: "ceiling", x1: start, x2: right, y1: y(rate), y2: y(rate) });
  }
  const legend = [
    ...peaks.map(([kind, rate]) => `${metric(rate, unit)} ${kind} —`),
    ...slopes.map(([name, rate], k) => `${metric(rate, "B/s")} ${name} ${k ? "╌" : "—"}`),
    ...(data.timed ? [] : ["tc report --run adds rates and ceilings"]),
  ];
  legend.reverse().forEach((text, k) => plot.label(right - 3, bottom - 5 - 12 * k, text));
  const costliest = largest(launches.map((launch) => launch.cost));
  for (const launch of launches.sort((a, b) => b.cost - a.cost)) {
    const at = { cx: x(intensity(launch)), cy: y(height(launch)), r: 2.5 + 3 * Math.sqrt(launch.cost / costliest) };
    plot.plot(launch, "circle", at, `${metric(height(launch), unit)} ${ofCeiling(launch)}`);
  }
}

function drawMemory(plot) {
  const { left, right, top, bottom } = plot.box;
  if (!data.memory) return plot.say("The artifact is too old to say: build it again.");
  const { timeline, arena_bytes: arena, live_bytes: live } = data.memory;
  if (!live) return plot.say("No intermediate result is stored.");
  const full = Math.max(arena, live);
  const y = (bytes) => bottom + ((top - bottom) * bytes) / full;
  const width = (right - left) / timeline.length;
  for (const part of [0, 0.5, 1]) plot.level(y(part * full), size(part * full));
  shape(plot.svg, "line", { class: "dashed", x1: left, x2: right, y1: y(arena), y2: y(arena) });
  data.launches.forEach((launch, k) => {
    const at = { class: "live", x: left + k * width, y: y(timeline[k]), width: width - (width > 4), height: bottom - y(timeline[k]) };
    plot.plot(launch, "rect", at, `${size(timeline[k])} live`);
  });
  plot.label(left, bottom + 13, "1", "start");
  plot.label((left + right) / 2, bottom + 13, "launch", "middle");
  plot.label(right, bottom + 13, `${timeline.length}`);
}

const HUES = [217, 275, 168, 28, 198, 335, 245, 140];

// An icicle chart: a module is as wide as its time, and its submodules lie under it.
class ModuleChart {
  constructor(choose) {
    this.element = byId("modules");
    this.choose = choose;
    this.path = [data.modules];
    this.hues = new Map();
    this.marked = [];
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  mark(modules) {
    this.marked = modules;
    this.draw();
  }

  draw() {
    this.element.replaceChildren();
    this.pixels = this.element.clientWidth;
    this.path.slice(0, -1).forEach((_, depth) => this.block(this.path.slice(0, depth + 1), 0, 1));
    this.branch(this.path, 0, 1);
  }

  branch(path, left, width) {
    if (width * this.pixels < 1.5) return;
    this.block(path, left, width);
    for (const child of path.at(-1).children) {
      const part = (width * child.time_us) / (path.at(-1).time_us || 1);
      this.branch([...path, child], left, part);
      left += part;
    }
  }

  block(path, left, width) {
    const module = path.at(-1);
    const name = path.length > 2 ? module.name.slice(path.at(-2).name.length + 1) : module.name;
    const pixels = width * this.pixels;
    const fits = (text) => pixels > 6.5 * text.length + 6;
    const label = [`${name} · ${percent(module.time_us)}`, name].find(fits) ?? (pixels > 34 ? name : "");
    const element = add(this.element, "div", label, "module");
    element.title = `${module.name} ${module.type}\n${costText(module.time_us)}, ${percent(module.time_us)}`;
    Object.assign(element.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${21 * (path.length - 1)}px` });
    // The same part of every layer has the same colour. Containers and numbered layers have none.
    const word = name.replace(/[\d.]/g, "");
    if (!word || width > 0.9) element.classList.add("plain");
    else if (!this.hues.has(word)) this.hues.set(word, HUES[this.hues.size % HUES.length]);
    element.style.setProperty("--hue", this.hues.get(word));
    element.classList.toggle("selected", path.length > 1 && this.marked.some((marked) => isWithin(marked, module.name)));
    link(element, () => {
      if (module.children.length) this.path = path;
      this.choose(path.length > 1 ? module.name : "");
    });
  }
}

const isWithin = (path, outer) => outer === "" || `${path}.`.startsWith(`${outer}.`);
