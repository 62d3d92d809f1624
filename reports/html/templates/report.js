// Filters, links to findings, copying and CSV. Without it the page still reads in full.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// A filter named `x` keeps the elements whose `data-x` lists one of its values. Search reads whole items.
function applyFilters(form) {
  const list = document.getElementById(form.dataset.filters);
  const { search, ...chosen } = Object.fromEntries(new FormData(form));
  const words = search.toLowerCase().split(/\s+/);
  const fits = (element) =>
    Object.entries(chosen).every(
      ([name, values]) => !values || (element.dataset[name]?.split(" ").some((one) => values.split(" ").includes(one)) ?? true),
    );
  const mentions = (item) => {
    const parts = item.matches("details") ? all(":scope > summary, .finding > summary", item) : [item];
    const text = parts.map((part) => part.textContent).join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  for (const element of all("[data-provider]", list)) element.hidden = !fits(element);
  const items = all(".item", list);
  for (const item of items) item.hidden ||= !mentions(item);
  const shown = items.filter((item) => !item.hidden).length;
  const count = shown < items.length ? `${shown} of ${items.length}` : "";
  const choices = all("select, input", form).filter(({ value }) => value).map((one) => one.selectedOptions?.[0].text ?? `“${one.value}”`);
  form.querySelector("output").value = count;
  form.nextElementSibling.textContent = count && `This list is filtered to ${count}: ${choices.join(", ")}.`;
  list.querySelector(".empty").hidden = shown > 0;
  list.scrollTop = 0;
}

// The address holds the filters and the open charts, as in ?case-list.outcome=fail, so that a reload, a link or Back keeps them.
function addressOfState() {
  const chosen = all("[data-filters]").flatMap((form) =>
    [...new FormData(form)].map(([name, value]) => [`${form.dataset.filters}.${name}`, value]),
  );
  const toggled = all(".group").filter((group) => group.open !== openAtFirst.has(group));
  const address = new URL(location);
  address.search = new URLSearchParams([...chosen.filter(([, value]) => value), ...toggled.map(({ id }) => ["toggle", id])]);
  return address;
}

const openAtFirst = new Set(all(".group[open]"));
const storeState = () => history.replaceState(null, "", addressOfState());

function restoreState() {
  const query = new URLSearchParams(location.search);
  for (const { dataset } of all("[data-filters]")) {
    const own = [...query].filter(([name]) => name.startsWith(`${dataset.filters}.`));
    const isSet = document.querySelector(`[data-filters="${dataset.filters}"] output`).value;
    if (own.length || isSet) setFilters(dataset.filters, own.map(([name, value]) => [name.slice(dataset.filters.length + 1), value]));
  }
  for (const group of all(".group")) group.open = openAtFirst.has(group) !== query.getAll("toggle").includes(group.id);
}

// A table of links is one stop for the Tab key, and the arrow keys move within it.
function useArrowKeys(table) {
  let entry = null;
  const enter = (link) => {
    if (entry) entry.tabIndex = -1;
    if ((entry = link)) entry.tabIndex = 0;
  };
  for (const link of all("td a", table)) link.tabIndex = -1;
  const isMatrix = table.matches(".matrix");
  if (isMatrix) enter(table.querySelector("td a"));
  else table.parentElement.addEventListener("focus", () => enter(table.querySelector("tr:not([hidden]) td a")));
  table.addEventListener("focusin", ({ target }) => enter(target));
  table.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const column = isMatrix && /Up|Down/.test(event.key) ? `:nth-child(${event.target.closest("td").cellIndex + 1})` : "";
    const links = all(`tr:not([hidden]) td${column} a`, table);
    const next = links[links.indexOf(event.target) + step];
    next?.focus();
    next?.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

function setFilters(listId, query = "") {
  const form = document.querySelector(`[data-filters="${listId}"]`);
  form.reset();
  for (const [name, value] of new URLSearchParams(query)) {
    if (form.elements[name]) form.elements[name].value = value;
  }
  applyFilters(form);
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1))?.closest(".rule, .finding");
  if (!target) return;
  if (target.closest("[hidden]")) setFilters("rule-list");
  target.open = target.closest(".rule").open = true;
  target.scrollIntoView();
}

// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
function csvCell(text) {
  const isFormula = /^\s*[=+\-@＝＋－＠]/.test(text) && !/^-?\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

// A cell stands for its text, for the columns listed in its `data-csv`, or for a case's rules, findings and reason.
function cellValues(cell) {
  const texts = (selector) => all(selector, cell).map((part) => part.textContent).join(" | ");
  if ("findings" in cell.dataset) return ["small > code", "small > span", ".reason"].map(texts);
  if (cell.dataset.csv) return JSON.parse(cell.dataset.csv).map((value) => String(value ?? "").trim());
  return [cell.textContent.replace(/\s+/g, " ").trim()];
}

function downloadCsv(table) {
  const rows = [...table.rows].filter((row) => !row.hidden);
  const lines = rows.map((row) => [...row.cells].flatMap(cellValues).map(csvCell).join(","));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  link.download = `${table.id.replace("-table", "s")}.csv`;
  link.click();
}

async function copy(button) {
  const text = button.closest(".copyable").querySelector("pre");
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(text); // browsers keep the clipboard from insecure pages
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

restoreState();
addEventListener("popstate", restoreState);
for (const group of all(".group")) group.addEventListener("toggle", storeState);
for (const form of all("[data-filters]")) {
  form.addEventListener("input", () => {
    applyFilters(form);
    storeState();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
}

all("#features table, #case-table").forEach(useArrowKeys);

// A table that is cut at a column's edge would look whole.
const markCut = (box) => box.classList.toggle("cut", box.scrollWidth > box.clientWidth + 1);
const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => markCut(target)));
for (const box of all(".scroll")) resizes.observe(box);

document.addEventListener("click", (event) => {
  const control = event.target.closest("a, button");
  if (!control) return;
  const { show, query, download } = control.dataset;
  if (show) {
    event.preventDefault();
    setFilters(show, query);
    history.pushState(null, "", Object.assign(addressOfState(), { hash: control.hash }));
    document.querySelector(control.hash).scrollIntoView();
    document.querySelector(`#${show}[tabindex], #${show} > .item:not([hidden]) > summary`)?.focus({ preventScroll: true });
  }
  if (download) downloadCsv(document.getElementById(download));
  if (control.matches(".copy")) copy(control);
  if (control.hash && control.hash === location.hash) reveal(control.hash);
});

addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);

// Paper cannot be clicked: show each finding's message, and the evidence that the reader opened.
addEventListener("beforeprint", () => {
  const closed = all(".rule:not([open])");
  const toggled = [...closed, ...closed.flatMap((rule) => all(".finding[open]", rule))];
  const toggle = () => toggled.forEach((details) => (details.open = !details.open));
  toggle();
  addEventListener("afterprint", toggle, { once: true });
});
