// The tables of a diff. A figure is a pair of an `old` and a `new` value, one of which is null if a build lacks the launch.
const FIGURES = [
  { name: "time_us", title: "Time", text: duration },
  { name: "flops", title: "Work", text: flops },
  { name: "bytes", title: "Moved", text: size },
  { name: "launches", title: "Launches", text: String },
];

const growth = (pair) => (pair ? (pair.new ?? 0) - (pair.old ?? 0) : 0);
const signed = (value, text) => (value ? `${value > 0 ? "+" : "−"}${text(Math.abs(value))}` : "");
const trend = (value) => (value > 0 ? "worse" : value < 0 ? "better" : "");
const wasNotRun = (row) => row.key && row.time_us && !row.time_us.old && !row.time_us.new;

function movement(pair, text) {
  if (!pair) return "";
  const [before, after] = [pair.old, pair.new].map((value) => (value === null ? "none" : text(value)));
  return before === after ? after : `${before} → ${after}`;
}

// A column for each figure that moved in some row. The first of them also has one for its growth, and ranks the rows.
function figureColumns(rows) {
  const moved = FIGURES.filter(({ name }) => rows.some((row) => growth(row[name])));
  const columns = moved.map(({ name, title, text }) => numberColumn(title, (row) => growth(row[name]), (row) => (name === "time_us" && wasNotRun(row) ? "not run" : movement(row[name], text))));
  if (!moved.length) return { columns, change: () => 0 };
  const [{ name, text }] = moved;
  const change = (row) => growth(row[name]);
  const sortBy = numberColumn("Change", change, (row) => signed(change(row), text), { style: "number change" });
  return { columns: [sortBy, ...columns], sortBy, change };
}

function changeTable(id, rows, first, last, more) {
  const { columns, sortBy, change } = figureColumns(rows);
  const decorate = (element, row) => change(row) && element.querySelector(".change").classList.add(trend(change(row)));
  return new Table(id, { columns: [...first, ...columns, ...last], sortBy, decorate, ...more });
}

function groupTable(id, rows, column, choose, emptyText) {
  const table = changeTable(id, rows, [], [column], { choose });
  table.measure(rows);
  table.fill(rows, emptyText);
  return table;
}

function launchTable(launches, choose) {
  const first = [
    textColumn("Launch", (launch) => launch.new ?? launch.old, { style: "key", value: (launch) => Number(launch.key.split(":").pop()) }),
    textColumn("Was", (launch) => launch.change, { group: "Launch" }),
  ];
  const last = [
    textColumn("Line", (launch) => place(launch.line), { group: "where" }),
    textColumn("Module", (launch) => moduleName(launch.module), { group: "where", style: "path" }),
  ];
  return changeTable("launches", launches, first, last, { choose, follows: true });
}
