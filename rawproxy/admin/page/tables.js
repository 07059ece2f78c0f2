// Formats numbers, and redraws tables in place. Names and messages only ever become text nodes, never markup.
"use strict";

const FIRST_ROWS = 25; // A table shows this many rows until the reader asks for more.
const MORE_ROWS = 100;

const $ = (selector) => document.querySelector(selector);
const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);
const largest = (items, field) => items.reduce((top, item) => Math.max(top, item[field] ?? 0), 0);
const ratio = (part, whole) => (whole ? part / whole : null);

// Numbers.

const count = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const brief = (number) => (number < 1e6 ? count(number) : compact(number));
const plural = (number, noun) => `${brief(number)} ${noun}${number === 1 ? "" : "s"}`;
const seconds = (s) => (s < 0.9995 ? `${Math.round(s * 1000)} ms` : `${Number(s.toPrecision(3))} s`);

// Rounding must not turn "some" into "none", or "most" into "all".
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${Number((share * 100).toFixed(1))}%`;
}

// An amount under a dollar keeps three significant digits, since a request often costs less than a cent.
function dollars(amount, extraDigits = 0) {
  const digits = amount > 0 && amount < 1 ? 2 - Math.floor(Math.log10(amount)) : 2;
  const fraction = { minimumFractionDigits: 2, maximumFractionDigits: Math.min(digits + extraDigits, 20) };
  return amount.toLocaleString("en", { style: "currency", currency: "USD", ...fraction });
}

// Elements.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const chip = (tone, text) => element("span", `chip ${tone}`, text);
const small = (text) => element("small", "", text);
const figure = (text) => element("span", "figure", text);
const cell = (...children) => element("td", "", ...children);

// Text that is selected within one table or notice is held still, so that it can be copied. A wider selection, such
// as "select all", holds nothing: the whole page would stop telling the truth.
function heldRange() {
  const selection = getSelection();
  if (selection.isCollapsed || !selection.rangeCount) return null;
  const range = selection.getRangeAt(0);
  const holders = [...document.querySelectorAll("table, #notices .notice")];
  return holders.some((holder) => holder.contains(range.commonAncestorContainer)) ? range : null;
}

// Makes the children of `parent` like `wanted`, changing only the nodes that differ and are not held.
function patch(parent, wanted, held = heldRange()) {
  const present = [...parent.childNodes];
  wanted.forEach((fresh, index) => {
    const old = present[index];
    if (!old) {
      parent.append(fresh);
    } else if (old.nodeType === Node.ELEMENT_NODE && old.nodeName === fresh.nodeName) {
      if (old.isEqualNode(fresh)) return;
      copyAttributes(fresh, old);
      patch(old, [...fresh.childNodes], held);
    } else if (!old.isEqualNode(fresh) && !held?.intersectsNode(old)) {
      old.replaceWith(fresh);
    }
  });
  for (const old of present.slice(wanted.length)) {
    if (!held?.intersectsNode(old)) old.remove();
  }
}

function copyAttributes(from, to) {
  for (const name of to.getAttributeNames()) {
    if (!from.hasAttribute(name)) to.removeAttribute(name);
  }
  for (const { name, value } of from.attributes) to.setAttribute(name, value);
}

const setText = (target, text) => patch(target, [document.createTextNode(text)]);

// Tables.

const extraRows = new Map(); // By a table's id, how many more rows the reader has asked for.
const searchText = () => $("#filter").value.trim();
const rowLimit = (id, first = FIRST_ROWS) => first + (extraRows.get(id) ?? 0);

function showMore(button) {
  const { id } = button.closest("table");
  extraRows.set(id, (extraRows.get(id) ?? 0) + MORE_ROWS);
}

// Draws the items whose `name` matches the search. Those that matter most must come first. If there are none, the
// section is hidden, unless there is a `whenEmpty` text to show.
function drawItems(id, items, rowOf, whenEmpty) {
  const search = searchText().toLowerCase();
  const matching = items.filter(({ name }) => name.toLowerCase().includes(search));
  const rows = matching.slice(0, rowLimit(id)).map(rowOf);
  drawRows(id, rows, matching.length, search ? "" : whenEmpty);
}

// `total` is the number of rows that there would be with no limit.
function drawRows(id, rows, total, whenEmpty) {
  const table = document.getElementById(id);
  if (heldRange()?.intersectsNode(table)) return; // Rows must not move or change under a selection.

  // On a narrow screen there is no heading row, so each cell carries its column's name.
  const labels = [...table.tHead.rows[0].cells].map((heading) => heading.firstChild.textContent);
  for (const row of rows) {
    [...row.cells].forEach((each, column) => each.setAttribute("data-label", labels[column]));
  }
  const wideRow = (...children) => {
    const only = element("td", "none", ...children);
    only.colSpan = labels.length;
    return element("tr", "", only);
  };
  table.closest("section").hidden = !rows.length && !whenEmpty;
  if (!rows.length) {
    rows.push(wideRow(whenEmpty));
  } else if (total > rows.length) {
    rows.push(wideRow(`${count(rows.length)} of ${count(total)}`, element("button", "", "Show more")));
  }
  patch(table.tBodies[0], rows);
}

// Returns a map from each name to the values that it has in these steps of the history.
function valuesByName(steps) {
  const byName = new Map();
  for (const [name, value] of steps.flatMap(Object.entries)) {
    if (!byName.has(name)) byName.set(name, []);
    byName.get(name).push(value);
  }
  return byName;
}
