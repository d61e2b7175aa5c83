// A chart with a shape for each launch. It is drawn again when its panel changes size.

function shape(parent, tag, attributes, text) {
  const element = document.createElementNS(byId("roofline").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text) element.textContent = text;
  return parent.appendChild(element);
}

class LaunchPlot {
  // `choose` is passed a launch, and whether the arrow keys led to it. They go in run order.
  constructor(id, draw, choose) {
    this.svg = byId(id);
    this.choose = choose;
    this.launches = [];
    this.shapes = new Map();
    this.svg.addEventListener("keydown", (event) => this.press(event));
    new ResizeObserver(() => {
      this.svg.replaceChildren();
      this.box = { left: 52, right: this.svg.clientWidth - 12, top: 10, bottom: this.svg.clientHeight - 20 };
      if (this.box.right > this.box.left && this.box.bottom > 2 * this.box.top) draw(this);
      this.mark(this.launches);
    }).observe(this.svg.parentElement);
  }

  // Launches at one spot share a shape, which stands for the first of them. That keeps thousands of them quick.
  plot(launches, tag, attributes, tip) {
    const [launch] = launches;
    const element = colour(shape(this.svg, tag, attributes), launch.kind);
    shape(element, "title", {}, `${launch.key}\n${moduleName(launch.module)}\n${tip}${launches.length > 1 ? `\nand ${launches.length - 1} more` : ""}`);
    link(element, () => this.choose(launch, false));
    for (const one of launches) this.shapes.set(one, element);
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const order = data.launches.filter((launch) => this.shapes.has(launch));
    const here = order.indexOf(this.launches[0]);
    const next = { ArrowRight: here + 1, ArrowLeft: here - 1, Home: 0, End: order.length - 1 }[event.key];
    if (next !== undefined) event.preventDefault();
    if (order[next]) this.choose(order[next], true);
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
    for (const element of unique(launches.map((launch) => this.shapes.get(launch))).filter(Boolean)) {
      element.classList.add("selected");
      this.svg.append(element);
    }
  }
}
