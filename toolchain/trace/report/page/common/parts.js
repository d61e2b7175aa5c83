// What every panel is made of. Text only ever goes into the page through textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function add(parent, tag, text = "", className = "") {
  const element = document.createElement(tag);
  element.textContent = text;
  if (className) element.className = className;
  return parent.appendChild(element);
}

// The second half of a double click is no click: the first may have moved something else under the pointer.
function link(element, action) {
  element.classList.add("link");
  element.addEventListener("click", (event) => event.detail < 2 && action());
  return element;
}

const addLink = (parent, text, action) => link(add(parent, "button", text, "word"), action);

// Appends one of tc's messages, in which backquotes surround code.
function addMessage(element, message) {
  message.split("`").forEach((part, k) => (k % 2 ? add(element, "code", part) : element.append(part)));
  return element;
}

const messageField = (message) => message && ((field) => addMessage(field, message));

// Fills a list of definitions. A value is a text, or a function that fills its element. Empty ones are left out.
function fillFields(list, fields) {
  const hadFocus = list.contains(document.activeElement);
  list.replaceChildren();
  for (const [label, value] of fields.filter(([, value]) => value)) {
    add(list, "dt", label);
    if (typeof value === "string") add(list, "dd", value);
    else value(add(list, "dd"));
  }
  list.scrollTop = 0;
  if (hadFocus) list.focus({ preventScroll: true });
}

// A figure is a label, a value, and perhaps a change with its style.
function fillHeader(about, figures) {
  byId("title").textContent = document.title;
  byId("about").textContent = about;
  for (const [label, text, change, style] of figures) {
    const item = add(byId("figures"), "div");
    add(item, "dt", label);
    const value = add(item, "dd", text);
    if (change) add(value, "small", ` ${change}`, style);
  }
}

const unique = (items) => [...new Set(items)];
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const isWithin = (path, outer) => outer === "" || `${path}.`.startsWith(`${outer}.`);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

// Tests a text for holding the query, in any case. A number at the end is whole: `net.py:4` is not `net.py:45`.
function matcher(query) {
  const literal = query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(/\d$/.test(literal) ? `${literal}(?!\\d)` : literal, "i");
  return (text) => pattern.test(text);
}
