// An icicle chart: a module is as wide as its time, and its submodules lie under it.
// A path is a list of modules, from the root down.
const HUES = [217, 275, 168, 28, 198, 335, 245, 140];

class ModuleChart {
  constructor(choose) {
    this.element = byId("modules");
    this.choose = (path) => choose(path.at(-1).name);
    this.zoom = this.cursor = [data.modules];
    this.hues = new Map();
    this.marked = new Set();
    byId("module-title").textContent = `${COST[0].toUpperCase()}${COST.slice(1)} by module`;
    this.element.addEventListener("keydown", (event) => this.press(event));
    for (const type of ["focus", "blur"]) this.element.addEventListener(type, () => this.describe());
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  // Marks the modules and all above them, and zooms in on the chosen one.
  mark(modules, chosen) {
    this.marked = new Set(modules.flatMap((path) => path.split(".").map((_, end, parts) => parts.slice(0, end + 1).join("."))));
    const path = (chosen !== undefined && modulePath(chosen)) || [data.modules];
    this.zoom = path.length > 1 && !path.at(-1).children.length ? path.slice(0, -1) : path;
    this.cursor = path;
    this.draw();
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const [here, above] = [this.cursor.at(-1), this.cursor.slice(0, -1)];
    const siblings = above.at(-1)?.children ?? [];
    const beside = (position) => siblings[position] && [...above, siblings[position]];
    const moves = {
      ArrowLeft: beside(siblings.indexOf(here) - 1),
      ArrowRight: beside(siblings.indexOf(here) + 1),
      Home: beside(0),
      End: beside(siblings.length - 1),
      ArrowUp: above.length && above,
      ArrowDown: here.children.length && [...this.cursor, here.children[0]],
    };
    if (event.key === "Enter" || event.key === " ") this.choose(this.cursor);
    else if (!Object.hasOwn(moves, event.key)) return;
    else if (moves[event.key]) {
      this.cursor = moves[event.key];
      // The cursor stays in sight: leaving the part that is zoomed in on zooms out.
      this.zoom = this.zoom.filter((module, depth) => module === this.cursor[depth]);
      this.draw();
      byId("module-cursor").scrollIntoView({ block: "nearest" });
    }
    event.preventDefault();
  }

  describe() {
    const note = this.element.matches(":focus-visible") ? moduleLabel(this.cursor.at(-1)) : `the split of fused launches is ${data.attribution}`;
    Object.assign(byId("module-note"), { textContent: note, title: note });
  }

  draw() {
    this.pixels = this.element.clientWidth;
    this.element.replaceChildren();
    this.zoom.slice(0, -1).forEach((_, depth) => this.block(this.zoom.slice(0, depth + 1), 0, 1));
    this.branch(this.zoom, 0, 1);
    this.element.setAttribute("aria-activedescendant", "module-cursor");
    this.describe();
  }

  branch(path, left, width) {
    const module = path.at(-1);
    if (width * this.pixels < 1.5 && !this.cursor.includes(module)) return;
    this.block(path, left, width);
    for (const child of module.children) {
      const part = module.time_us ? (width * child.time_us) / module.time_us : width / module.children.length;
      this.branch([...path, child], left, part);
      left += part;
    }
  }

  block(path, left, width) {
    const module = path.at(-1);
    const name = path.length > 2 ? module.name.slice(path.at(-2).name.length + 1) : module.name;
    const pixels = width * this.pixels;
    const fits = (text) => pixels > 6.5 * text.length + 6;
    const label = [`${name} · ${isIdle(module) ? NOT_RUN : percent(module.time_us)}`, name].find(fits) ?? (pixels > 34 ? name : "");
    const element = add(this.element, "div", label, "module");
    Object.assign(element, { title: moduleLabel(module), role: "treeitem", ariaLevel: path.length, ariaLabel: moduleLabel(module) });
    Object.assign(element.style, { left: `min(${100 * left}%, 100% - 4px)`, width: `${100 * width}%`, top: `${21 * (path.length - 1)}px` });
    // The same part of every layer has the same colour. Containers and numbered layers have none.
    const word = name.replace(/[\d.]/g, "");
    if (!word || width > 0.9) element.classList.add("plain");
    else if (!this.hues.has(word)) this.hues.set(word, HUES[this.hues.size % HUES.length]);
    element.style.setProperty("--hue", this.hues.get(word));
    element.classList.toggle("selected", this.marked.has(module.name));
    if (module === this.cursor.at(-1)) Object.assign(element, { id: "module-cursor" }).classList.add("cursor");
    link(element, () => this.choose(path));
  }
}

const isIdle = (module) => !module.time_us && noneRan(data.launches.filter((launch) => launch.modules.some((path) => isWithin(path, module.name))));
const moduleLabel = (module) => `${module.name} ${module.type} · ${isIdle(module) ? NOT_RUN : costAndShare(module.time_us, [])}`;
