// Words for numbers, and tables that are redrawn in place. Names only ever become text nodes.
"use strict";

const ROWS = 25; // of a table, until more are asked for
const MORE_ROWS = 100;

const $ = (selector) => document.querySelector(selector);
const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);
const most = (items, field) => items.reduce((top, item) => Math.max(top, item[field] ?? 0), 0);
const ratio = (part, whole) => (whole ? part / whole : null);
const count = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const brief = (number) => (number < 1e6 ? count(number) : compact(number));
const plural = (number, noun) => `${brief(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${+(share * 100).toFixed(1)}%`;
const seconds = (s) => (s < 0.9995 ? `${Math.round(s * 1000)} ms` : `${+s.toPrecision(3)} s`);
const usd = (options) => new Intl.NumberFormat("en", { style: "currency", currency: "USD", ...options }).format;
const [cents, belowACent] = [usd(), usd({ maximumSignificantDigits: 2 })];
const dollars = (amount) => (amount && amount < 0.01 ? belowACent : cents)(amount);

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

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// Makes the children of `parent` like `wanted`. What is the same stays, and so does whatever a person has selected.
function patch(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((fresh, place) => {
    const old = present[place];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.nodeType === Node.ELEMENT_NODE && old.nodeName === fresh.nodeName) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, [...fresh.childNodes]);
    } else if (!isSelected(old)) old.replaceWith(fresh);
  });
  for (const old of present.slice(wanted.length)) if (!isSelected(old)) old.remove();
}

const setText = (target, text) => patch(target, [document.createTextNode(text)]);

const tables = new Map(); // by selector: how many rows it may show, and the names of those that it does

// `items` have a `name`, and those that matter most come first. With nothing to show, the section is hidden.
function fill(selector, items, rowOf, otherwise) {
  const table = $(selector);
  const state = tables.get(selector) ?? tables.set(selector, { limit: ROWS, names: [] }).get(selector);
  const filter = $("#filter").value.trim().toLowerCase();
  const matching = items.filter(({ name }) => name.toLowerCase().includes(filter));
  const frozen = isSelected(table.tBodies[0]); // rows must not move under a selection
  const byName = new Map(items.map((item) => [item.name, item]));
  const shown = frozen ? state.names.map((name) => byName.get(name)) : matching.slice(0, state.limit);
  if (shown.includes(undefined)) return;
  state.names = shown.map(({ name }) => name);

  const labels = [...table.tHead.rows[0].cells].map((heading) => heading.firstChild.textContent);
  const rows = shown.map(rowOf);
  for (const row of rows) [...row.cells].forEach((each, place) => (each.dataset.label = labels[place]));
  const remark = (...children) => {
    const only = Object.assign(element("td", "none", ...children), { colSpan: labels.length });
    rows.push(element("tr", "", only));
  };
  if (!shown.length) remark(items.length ? "No name matches the filter." : otherwise);
  else if (matching.length > shown.length) {
    remark(`${count(shown.length)} of ${count(matching.length)}`, element("button", "", "Show more"));
  }
  table.closest("section").hidden = !items.length && !otherwise;
  patch(table.tBodies[0], rows);
}

function showMore(button) {
  tables.get(`#${button.closest("table").id}`).limit += MORE_ROWS;
}
