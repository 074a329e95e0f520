// A paginated list. A search scans every page.
import { h, keepFocus, renderNotice, renderTable, sanitizeText, setChildren, waitForPointerRelease } from "./dom.js";
import { formatCount } from "./format.js";
import { getRoute, renderError, updateRoute } from "./route.js";
import { loadDocument } from "./source.js";

const MAX_CACHED_PAGES = 128;

/** Return a function that iterates over the pages of the list `name`, with a cache that its `clear()` empties. */
export function createPageSource(...name) {
  const cached = new Map();
  async function* iterPages() {
    for (let number = 0, more = true; more; number++) {
      const pending = cached.get(number) ?? loadDocument(...name, number);
      if (cached.size < MAX_CACHED_PAGES) cached.set(number, pending);
      const page = await pending;
      more = page.more;
      yield page;
    }
  }
  return Object.assign(iterPages, { clear: () => cached.clear() });
}

/**
 * `pages` comes from createPageSource. `text(item)` is searched. `render(items, query)` returns the visible
 * elements; the default is a table with `columns` and `style`, whose cells come from `renderCells(item, query)`.
 * `filters` maps labels to predicates. `scope` is an exact filter from the URL: its `label`, its `test` and the names
 * of its `parameters`. The list opens at the first item that satisfies `target`, or else at `initialPosition`.
 * The returned element has `ready`, a promise that resolves after the first render, `reload()` and `showItem(target)`.
 */
export function createList({ pages, text, noun, filters = {}, size = 50, scope, target, total, empty, ...view }) {
  const toRows = (items, query) => items.map((item) => view.renderCells(item, query));
  const render = view.render ?? ((items, query) => renderTable(view.columns, toRows(items, query), view.style));
  let { q: query = "", show = "", from = view.initialPosition ?? 0 } = getRoute().parameters;
  let latestScanId = 0;
  const [body, notes, pager] = [h("div"), h("div"), h("div.pager")];
  const counter = h("span.counter", { role: "status" });
  const placeholder = `Search ${noun}`;
  const search = h("input", { type: "search", value: query, placeholder, "aria-label": placeholder });
  search.addEventListener("input", () => applyChanges({ q: (query = search.value), from: 0 }));
  const choices = ["", ...Object.keys(filters)].map((label) =>
    h("button", { "data-id": label, onclick: () => applyChanges({ show: (show = label), from: 0 }) }, label || "All"),
  );
  const buttons = ["First", "Previous", "Next", "Last"].map((label) => h("button", label));
  const segments = choices.length > 1 && h("div.segments", { role: "group", "aria-label": "Filter" }, choices);
  const scopeButton =
    scope && h("button.scope", { onclick: clearScope, title: "Remove this filter" }, `${scope.label} ✕`);
  const list = h(
    "div.list",
    h("div.tools", search, scopeButton, segments, counter),
    body,
    notes,
    setChildren(pager, buttons),
  );

  function applyChanges(changes) {
    [from, target] = [changes.from, null];
    updateRoute({ line: "", event: "", ...changes });
    return refresh();
  }

  function clearScope() {
    const cleared = Object.fromEntries(scope.parameters.map((name) => [name, ""]));
    scope = null;
    search.focus();
    scopeButton.remove();
    applyChanges({ ...cleared, from: 0 });
  }

  function showItem(isRequested) {
    [query, search.value, show, target] = ["", "", "", isRequested];
    return refresh();
  }

  function renderItems(items, start, hasNext, isDamaged) {
    // After a read error, an empty list does not mean that there are no items.
    const placeholder =
      !isDamaged && h("p.empty.panel", query || show || scope ? `No ${noun} match.` : (empty ?? `No ${noun}.`));
    keepFocus(body, () => setChildren(body, items.length ? render(items, query) : placeholder));
    const focused = document.activeElement;
    pager.hidden = !start && !hasNext;
    [0, start - size, start + size, "last"].forEach((position, index) => {
      buttons[index].disabled = index < 2 ? !start : !hasNext;
      buttons[index].onclick = () => applyChanges({ from: position }).then(() => list.scrollIntoView());
    });
    if (buttons.includes(focused) && focused.disabled) buttons[start ? 1 : 2].focus({ preventScroll: true });
  }

  async function scanPages(onRender) {
    const scanId = ++latestScanId;
    const needle = query.toLowerCase();
    const filter = Object.hasOwn(filters, show) ? filters[show] : null;
    const isTarget = target ?? ((item, position) => position >= (from === "last" ? Infinity : Number(from) || 0));
    let [items, start, matched, found, rendered] = [[], 0, 0, false, false];
    for (const button of choices) button.setAttribute("aria-pressed", button.dataset.id === (filter ? show : ""));
    for await (const page of pages()) {
      await waitForPointerRelease(body);
      if (scanId !== latestScanId || (rendered && !list.isConnected)) return;
      for (const item of page.items) {
        if (scope && !scope.test(item)) continue;
        if ((filter && !filter(item)) || (needle && !sanitizeText(text(item)).toLowerCase().includes(needle))) continue;
        if (!found && matched % size === 0) [items, start] = [[], matched];
        found ||= isTarget(item, matched);
        if (items.length < size) items.push(item);
        matched++;
      }
      const hasNext = matched > start + size;
      if (!rendered && (!page.more || (found && hasNext))) {
        renderItems(items, start, hasNext, Boolean(page.damage));
        rendered = true;
        onRender();
      }
      const isFiltered = Boolean(filter || needle || scope);
      const knownTotal = page.more ? !isFiltered && total : matched;
      const length = page.more && !knownTotal ? `${formatCount(matched)}+` : formatCount(knownTotal);
      const range = items.length < matched ? `${formatCount(start + 1)}–${formatCount(start + items.length)} of ` : "";
      setChildren(
        counter,
        rendered ? `${range}${length} ${isFiltered ? "found" : range ? "" : "in all"}` : "Searching…",
      );
      counter.hidden = Boolean(page.damage) && !matched;
      setChildren(
        notes,
        page.cut &&
          renderNotice("plain", "report.html holds only the start of this list. `evalfleet view` has all of it."),
        page.damage &&
          renderNotice("fail", `${matched ? "This list ends early" : "This cannot be shown"}: ${page.damage}`),
      );
      if (rendered && !isFiltered) return;
    }
  }

  const refresh = () =>
    new Promise((onRender) =>
      scanPages(onRender)
        .catch((error) => setChildren(notes, renderError(error)))
        .finally(onRender),
    );
  const reload = () => (pages.clear?.(), refresh());
  return Object.assign(list, { reload, showItem, ready: refresh().then(() => list) });
}
