// A pane of program text, with a box to search it: the browser's own search sees only the rows in view.
const KEYWORDS = "def|class|return|if|elif|else|for|while|in|is|not|and|or|with|lambda|import|from|const|static|void|extern|using";
const TOKEN = new RegExp(
  String.raw`(#(?!include).*|(?:^\s*|; +)//.*)|("[^"]*"|'[^']*')|\b(${KEYWORDS})\b|\b(\d[\w.]*)|\b([A-Za-z_]\w*)(?=\()`,
  "g",
);
const TOKEN_STYLES = ["comment", "string", "keyword", "literal", "call"];

function highlight(element, text) {
  let end = 0;
  for (const found of text.matchAll(TOKEN)) {
    element.append(text.slice(end, found.index));
    add(element, "span", found[0], TOKEN_STYLES[found.slice(1).findIndex((group) => group !== undefined)]);
    end = found.index + found[0].length;
  }
  element.append(text.slice(end));
}

// A row has a text. It may have a margin, a style, and an action, which is passed the pane.
class Pane extends RowList {
  rowHeight = 18;
  query = "";
  matches = [];

  // If it `skips`, the arrow keys pass over the rows that lead nowhere.
  constructor(id, skips = false) {
    super(byId(id), "listbox");
    this.skips = skips;
    const heading = this.element.closest("section").querySelector("h2");
    const name = heading.firstElementChild.textContent;
    this.element.setAttribute("aria-label", name);
    const tools = add(heading, "span", "", "tools");
    this.count = add(tools, "small", "", "matches");
    this.count.setAttribute("role", "status");
    this.box = Object.assign(add(tools, "input"), { id: `find-${id}`, type: "search", placeholder: "Find", ariaLabel: `Find in ${name}` });
    this.box.addEventListener("input", () => this.search(true));
    this.box.addEventListener("keydown", (event) => this.pressInBox(event));
    const widen = Object.assign(add(tools, "button", "↔", "widen"), { title: `Widen ${name}`, ariaLabel: `Widen ${name}`, ariaPressed: "false" });
    widen.addEventListener("click", () => (widen.ariaPressed = heading.parentElement.classList.toggle("wide")));
  }

  fill(rows) {
    if (rows === this.rows) return;
    this.sheet.style.width = `${largest([0, ...rows.map((row) => row.text.length + (row.margin ?? "").length)]) + 3}ch`;
    super.fill(rows);
    this.search(false);
  }

  // Brings the first of the rows into view, unless they were chosen here.
  mark(numbers, origin, first = numbers[0]) {
    this.marked = new Set(numbers);
    if (first !== undefined && origin !== this) this.jumpTo(first);
    this.draw();
  }

  jumpTo(number) {
    this.cursor = number;
    this.element.scrollTo(0, number * this.rowHeight - this.element.clientHeight / 4);
  }

  canChoose(number) {
    return Boolean(this.rows[number].action);
  }

  choose(number) {
    this.rows[number].action(this);
  }

  seek(start, direction) {
    return this.skips ? super.seek(start, direction) : undefined;
  }

  makeRow(number) {
    const { text, margin, style } = this.rows[number];
    const row = add(new DocumentFragment(), "div", "", `row ${style ?? ""}`);
    row.setAttribute("role", "option");
    if (margin) add(row, "span", margin, "margin");
    const write = (part) => (style ? row.append(part) : highlight(row, part));
    const at = this.query ? text.toLowerCase().indexOf(this.query) : -1;
    write(at < 0 ? text : text.slice(0, at));
    if (at >= 0) {
      add(row, "mark", text.slice(at, at + this.query.length));
      write(text.slice(at + this.query.length));
    }
    return row;
  }

  search(moves) {
    this.query = this.box.value.toLowerCase();
    this.matches = this.query ? [...this.rows.keys()].filter((number) => this.rows[number].text.toLowerCase().includes(this.query)) : [];
    this.count.textContent = this.query ? `${this.matches.length || "none"} found` : "";
    this.element.classList.toggle("searched", this.query !== "");
    this.erase();
    if (moves) this.showMatch(0);
    this.draw();
  }

  showMatch(position) {
    if (!this.matches.length) return;
    const wrapped = (position + this.matches.length) % this.matches.length;
    this.jumpTo(this.matches[wrapped]);
    this.count.textContent = `${wrapped + 1} of ${this.matches.length}`;
    this.draw();
    const found = this.shown.get(this.cursor)?.querySelector("mark");
    if (found) this.element.scrollLeft = found.offsetLeft + found.offsetWidth + 24 - this.element.clientWidth;
  }

  pressInBox(event) {
    if (event.key === "Enter" && event.shiftKey) this.showMatch(this.matches.findLastIndex((number) => number < this.cursor));
    else if (event.key === "Enter") this.showMatch(Math.max(this.matches.findIndex((number) => number > this.cursor), 0));
    else if (event.key === "ArrowDown" || (event.key === "Escape" && !this.query)) this.element.focus();
    else return;
    event.preventDefault();
  }
}
