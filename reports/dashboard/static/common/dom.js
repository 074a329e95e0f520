// DOM construction. Strings become only text nodes and attribute values, never markup.

const ESCAPE_SEQUENCE = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const SVG_TAGS = new Set(["svg", "g", "line", "polyline", "circle", "text", "title"]);

export function sanitizeText(text) {
  return String(text)
    .replace(ESCAPE_SEQUENCE, "")
    .replace(/\r+(\n|$)/g, "$1")
    .replace(UNPRINTABLE, "\ufffd");
}

/** Create an element: h("a.chip", {href}, "text", child). Attributes are optional; null, false and "" are skipped. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value != null) node.setAttribute(name, sanitizeText(value));
  }
  return setChildren(node, ...children);
}

export function setChildren(node, ...children) {
  const nodes = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  node.replaceChildren();
  for (const child of nodes) node.append(child instanceof Node ? child : sanitizeText(child));
  return node;
}

/** A "#" prefix marks a numeric column. On narrow screens, a `stacked` table labels each cell instead. */
export function renderTable(columns, rows, style = "stacked") {
  const getSpec = (tag, column) => (column.startsWith("#") ? `${tag}.numeric` : tag);
  const getLabel = (column) => column.replace(/^[# ]/, "");
  const head = h(
    "tr",
    columns.map((column) => h(getSpec("th", column), { scope: "col" }, getLabel(column))),
  );
  const renderCell = (content, index) =>
    h(getSpec("td", columns[index]), { "data-label": getLabel(columns[index]) }, content);
  const body = rows.map((cells) => h("tr", cells.map(renderCell)));
  return h("div.panel.scroll", h(`table.${style}`, h("thead", head), h("tbody", body)));
}

export function renderSection(title, ...children) {
  return h("section", h("h2", title), children);
}

export function renderNotice(variant, ...children) {
  return h(`div.notice.${variant}`, { role: variant === "fail" ? "alert" : "note" }, children);
}

/** Render `pairs` of name and value, omitting empty values. */
export function renderFields(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  return h(
    "dl.fields",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

const getFocusKey = (node) => node.dataset.id ?? node.getAttribute("href") ?? node.textContent;

/** Replace the children of `node`. The focus moves to the new equivalent of its element, or else to `node`. */
export function updateChildren(node, ...children) {
  return keepFocus(node, () => setChildren(node, ...children));
}

/** Call `replaceContent`, which may detach the focused descendant of `node`, and restore the focus. */
export function keepFocus(node, replaceContent) {
  const focused = document.activeElement;
  if (focused === node || !node.contains(focused)) return replaceContent();
  const listEquivalents = () =>
    [...node.querySelectorAll(focused.tagName)].filter((other) => getFocusKey(other) === getFocusKey(focused));
  const index = listEquivalents().indexOf(focused);
  const result = replaceContent();
  const successor = node.contains(focused) ? focused : (listEquivalents()[index] ?? listEquivalents()[0]);
  if (!successor) node.tabIndex = -1;
  (successor ?? node).focus({ preventScroll: true });
  return result;
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Replacing a link or a button between mousedown and mouseup would drop the click. */
export async function waitForPointerRelease(node) {
  while (node.querySelector(":is(a, button, summary):active")) await sleep(0.1);
}
