// Filters, links to findings, copying and CSV. Without it the page still reads in full.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// A filter named `x` keeps the elements whose `data-x` lists its value. Search reads whole items.
function applyFilters(form) {
  const list = document.getElementById(form.dataset.filters);
  const { search, ...chosen } = Object.fromEntries(new FormData(form));
  const words = search.toLowerCase().split(/\s+/);
  const fits = (element) =>
    Object.entries(chosen).every(
      ([name, value]) => !value || (element.dataset[name]?.split(" ").includes(value) ?? true),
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
  form.querySelector("output").value = shown < items.length ? `${shown} of ${items.length}` : "";
  list.querySelector(".empty").hidden = shown > 0;
}

// The address holds the filters, as in ?case-list.outcome=fail, so that a reload or a link keeps them.
function storeFilters() {
  const chosen = all("[data-filters]").flatMap((form) =>
    [...new FormData(form)].map(([name, value]) => [`${form.dataset.filters}.${name}`, value]),
  );
  const address = new URL(location);
  address.search = new URLSearchParams(chosen.filter(([, value]) => value));
  history.replaceState(null, "", address);
}

function restoreFilters(form) {
  const prefix = `${form.dataset.filters}.`;
  const own = [...new URLSearchParams(location.search)].filter(([name]) => name.startsWith(prefix));
  if (own.length) setFilters(form.dataset.filters, own.map(([name, value]) => [name.slice(prefix.length), value]));
}

// A matrix is one stop for the Tab key, and the arrow keys move within it.
function useArrowKeys(table) {
  const links = all("td a", table);
  const enter = (chosen) => links.forEach((link) => (link.tabIndex = link === chosen ? 0 : -1));
  enter(links[0]);
  table.addEventListener("focusin", ({ target }) => enter(target));
  table.addEventListener("keydown", (event) => {
    const width = table.rows[0].cells.length - 1;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -width, ArrowDown: width }[event.key];
    if (!step) return;
    event.preventDefault();
    links[links.indexOf(event.target) + step]?.focus();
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
  const isFormula = /^[=+\-@＝＋－＠]/.test(text) && !/^-?\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

// A cell stands for its text, or for the columns listed in its `data-csv`.
function cellValues(cell) {
  const values = cell.dataset.csv ? JSON.parse(cell.dataset.csv) : [cell.textContent];
  return values.map((value) => String(value ?? "").replace(/\s+/g, " ").trim());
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

for (const form of all("[data-filters]")) {
  restoreFilters(form);
  form.addEventListener("input", () => {
    applyFilters(form);
    storeFilters();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
}

all("#features table").forEach(useArrowKeys);

document.addEventListener("click", (event) => {
  const control = event.target.closest("a, button");
  if (!control) return;
  const { show, query, download } = control.dataset;
  if (show) {
    setFilters(show, query);
    storeFilters();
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
