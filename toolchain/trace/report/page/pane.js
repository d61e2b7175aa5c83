// A pane of text. Only the rows in view exist, so a graph of any length is quick.
const ROW_HEIGHT = 18;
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

class Pane {
  constructor(id) {
    this.element = byId(id);
    this.sheet = add(this.element, "div", "", "sheet");
    this.rows = [];
    this.marked = new Set();
    this.shown = new Map();
    this.element.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  // A row has a text, and may have a margin, a style and an action.
  fill(rows) {
    if (rows === this.rows) return;
    this.rows = rows;
    this.shown.clear();
    this.sheet.replaceChildren();
    this.sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.sheet.style.width = `${largest([0, ...rows.map((row) => row.text.length + (row.margin ?? "").length)]) + 3}ch`;
    this.element.scrollTo(0, 0);
  }

  // Brings the first of the rows into view, unless the click that chose them was here.
  mark(numbers, origin, first = numbers[0]) {
    this.marked = new Set(numbers);
    if (first !== undefined && origin !== this) this.element.scrollTop = first * ROW_HEIGHT - this.element.clientHeight / 4;
    this.draw();
  }

  draw() {
    const first = Math.max(Math.floor(this.element.scrollTop / ROW_HEIGHT) - 10, 0);
    const end = Math.min(first + Math.ceil(this.element.clientHeight / ROW_HEIGHT) + 20, this.rows.length);
    for (const [number, element] of this.shown) {
      if (number < first || number >= end) {
        element.remove();
        this.shown.delete(number);
      }
    }
    for (let number = end - 1; number >= first; number--) {
      if (!this.shown.has(number)) this.shown.set(number, this.sheet.insertBefore(this.row(number), this.shown.get(number + 1) ?? null));
      this.shown.get(number).classList.toggle("selected", this.marked.has(number));
    }
  }

  row(number) {
    const { text, margin, style, action } = this.rows[number];
    const element = add(new DocumentFragment(), "div", style ? text : "", `row ${style ?? ""}`);
    element.style.top = `${number * ROW_HEIGHT}px`;
    if (margin) add(element, "span", margin, "faint");
    if (!style) highlight(element, text);
    // Dragging over text to copy it is no click.
    return action ? link(element, () => getSelection().isCollapsed && action(this)) : element;
  }
}
