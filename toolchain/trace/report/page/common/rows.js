// A scrolling list with a keyboard cursor. Only the rows in view exist, so a list of any length is quick.
// A subclass gives `rowHeight`, `makeRow(number)` and `choose(number, isStep)`.
class RowList {
  constructor(element, role) {
    this.element = element;
    element.tabIndex = 0;
    element.setAttribute("role", role);
    this.sheet = add(element, "div", "", "sheet");
    this.rows = [];
    this.marked = new Set();
    this.shown = new Map();
    this.cursor = -1;
    element.addEventListener("scroll", () => this.draw());
    element.addEventListener("keydown", (event) => event.target === element && this.press(event));
    element.addEventListener("focus", () => element.matches(":focus-visible") && this.enter());
    new ResizeObserver(() => this.draw()).observe(element);
  }

  get viewHeight() {
    return this.element.clientHeight - this.sheet.offsetTop;
  }

  canChoose() {
    return true;
  }

  fill(rows) {
    this.rows = rows;
    this.cursor = -1;
    this.marked = new Set();
    this.erase();
    this.element.scrollTo(0, 0);
    this.draw();
  }

  erase() {
    this.shown.clear();
    this.sheet.replaceChildren();
  }

  draw() {
    const height = this.rowHeight;
    if (!height) return;
    if (height !== this.drawnHeight) this.erase();
    this.drawnHeight = height;
    this.sheet.style.height = `${this.rows.length * height}px`;
    const first = Math.max(Math.floor(this.element.scrollTop / height) - 4, 0);
    const end = Math.min(first + Math.ceil(this.element.clientHeight / height) + 10, this.rows.length);
    for (const [number, row] of this.shown) {
      if (number < first || number >= end) {
        row.remove();
        this.shown.delete(number);
      }
    }
    for (let number = end - 1; number >= first; number--) {
      if (!this.shown.has(number)) this.shown.set(number, this.sheet.insertBefore(this.placedRow(number), this.shown.get(number + 1) ?? null));
      const row = this.shown.get(number);
      row.classList.toggle("selected", this.marked.has(number));
      row.classList.toggle("cursor", number === this.cursor);
      row.setAttribute("aria-selected", this.marked.has(number));
    }
    this.element.setAttribute("aria-activedescendant", this.shown.get(this.cursor)?.id ?? "");
  }

  placedRow(number) {
    const row = this.makeRow(number);
    row.id = `${this.element.id}-${number}`;
    row.style.top = `${number * this.drawnHeight}px`;
    if (!this.canChoose(number)) return row;
    return link(row, () => {
      // Dragging over text to copy it is no click.
      if (!getSelection().isCollapsed && getSelection().containsNode(row, true)) return;
      this.cursor = number;
      this.choose(number, false);
      this.draw();
    });
  }

  // Scrolls no further than it takes to show the row.
  reveal(number) {
    const top = number * this.rowHeight;
    this.element.scrollTop = Math.min(Math.max(this.element.scrollTop, top + this.rowHeight - this.viewHeight), top);
  }

  // The first row that can be chosen, from `start` on in the given direction.
  seek(start, direction) {
    for (let number = start; number >= 0 && number < this.rows.length; number += direction) {
      if (this.canChoose(number)) return number;
    }
  }

  enter() {
    if (this.cursor < 0) this.cursor = this.seek(Math.ceil(this.element.scrollTop / this.rowHeight), 1) ?? -1;
    this.draw();
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const last = this.rows.length - 1;
    const page = Math.max(Math.floor(this.viewHeight / this.rowHeight) - 1, 1);
    const move = {
      ArrowDown: [this.cursor + 1, 1],
      ArrowUp: [this.cursor - 1, -1],
      PageDown: [Math.min(this.cursor + page, last), 1],
      PageUp: [Math.max(this.cursor - page, 0), -1],
      Home: [0, -1],
      End: [last, 1],
    }[event.key];
    if (move) this.moveTo(this.seek(...move) ?? move[0]); // past the last row that can be chosen, the rest can be read
    else if (event.key !== "Enter" && event.key !== " ") return;
    else if (this.cursor >= 0 && this.canChoose(this.cursor)) this.choose(this.cursor, false);
    event.preventDefault();
  }

  moveTo(number) {
    if (number < 0 || number >= this.rows.length) return;
    this.cursor = number;
    this.reveal(number);
    this.draw();
  }
}
