// A table that a click on a heading sorts. Columns are as wide as their text. Where they do not fit side by side,
// each row takes several lines, so none is cut off.
const WIDEST_COLUMN = 60; // characters
const NARROWEST = { path: 30, rest: 44 }; // these take the room that is left, and lose their start and their end

// A column has a title, a `text` and a `value` of each row, and the `group` with which it moves to a new line. It may
// have a `style`, a `help` text, a `fill` from 0 to 1 that draws a bar, and `isShown`.
const textColumn = (title, text, more) => ({ title, text, value: text, group: title, ...more });
const numberColumn = (title, value, text, more) => ({ title, value, text, group: "figures", style: "number", ...more });

class Table extends RowList {
  // `choose` is passed a row, and whether the arrow keys led to it, which they do only if the table `follows` them.
  constructor(id, { columns, choose, sortBy, follows = false, decorate = () => {} }) {
    super(byId(id), "grid");
    Object.assign(this, { columns, follows, decorate, chooseRow: choose, chosen: new Set(), given: [] });
    this.head = this.element.insertBefore(add(this.element, "div", "", "cells head"), this.sheet);
    this.head.setAttribute("role", "row");
    this.empty = add(this.element, "p", "", "empty");
    this.order = { column: sortBy, isReversed: false };
  }

  get rowHeight() {
    return this.head.offsetHeight;
  }

  // Sizes the columns for these rows, so that they stay put while a filter hides some.
  measure(rows) {
    this.visible = this.columns.filter((column) => column.isShown?.() ?? true);
    this.widths = new Map(this.visible.map((column) => {
      const longest = largest(rows.map((row) => column.text(row).length)) + (column.style?.includes("dot") ? 2 : 0);
      return [column, Math.max(Math.min(longest, NARROWEST[column.style] ?? WIDEST_COLUMN), column.title.length + 2)];
    }));
    this.head.replaceChildren();
    this.headings = this.cells(this.head, "columnheader");
    for (const [column, heading] of this.headings) {
      heading.title = column.help ?? "";
      add(heading, "button", column.title).addEventListener("click", () => {
        this.order = { column, isReversed: this.order.column === column && !this.order.isReversed };
        this.fill(this.given, this.empty.textContent);
      });
    }
  }

  // Numbers sort downwards at first, and words upwards. With no column to sort by, the rows keep their order.
  fill(rows, emptyText = "") {
    this.given = rows;
    const { column, isReversed } = this.headings.has(this.order.column) ? this.order : {};
    const sign = Boolean(column?.style?.includes("number")) === isReversed ? 1 : -1;
    for (const heading of this.headings.values()) heading.removeAttribute("aria-sort");
    this.headings.get(column)?.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const words = new Intl.Collator("en", { numeric: true });
    const keyed = rows.map((row) => [column?.value(row) ?? 0, row]);
    keyed.sort(([a], [b]) => sign * (typeof a === "string" ? words.compare(a, b) : a - b));
    this.empty.textContent = rows.length ? "" : emptyText;
    this.element.setAttribute("aria-rowcount", rows.length + 1);
    super.fill(keyed.map(([, row]) => row));
    this.mark([...this.chosen], false);
  }

  mark(rows, reveals = true) {
    this.chosen = new Set(rows);
    this.marked = new Set([...this.rows.keys()].filter((number) => this.chosen.has(this.rows[number])));
    if (reveals && this.marked.size) {
      [this.cursor] = this.marked;
      this.reveal(this.cursor);
    }
    this.draw();
  }

  choose(number, isStep) {
    this.chooseRow(this.rows[number], isStep);
  }

  moveTo(number) {
    super.moveTo(number);
    if (this.follows && number === this.cursor && number >= 0) this.choose(number, true);
  }

  cells(row, role) {
    const groups = new Map();
    return new Map(this.visible.map((column) => {
      if (!groups.has(column.group)) groups.set(column.group, add(row, "div", "", "group"));
      const cell = add(groups.get(column.group), "div", "", `cell ${column.style ?? ""}`);
      cell.setAttribute("role", role);
      cell.style.width = `${this.widths.get(column) + 2}ch`;
      return [column, cell];
    }));
  }

  makeRow(number) {
    const item = this.rows[number];
    const row = add(new DocumentFragment(), "div", "", "row cells");
    row.setAttribute("role", "row");
    row.setAttribute("aria-rowindex", number + 2);
    row.classList.toggle("odd", number % 2 === 1);
    for (const [column, cell] of this.cells(row, "gridcell")) {
      const text = column.text(item);
      add(cell, "bdi", text);
      if (text.length > this.widths.get(column)) cell.title = text;
      if (column.fill) cell.style.setProperty("--fill", `${100 * column.fill(item)}%`);
    }
    this.decorate(row, item);
    return row;
  }
}
