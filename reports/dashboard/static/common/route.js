// Routing. The URL fragment holds the view, tab, search query and page.
import { h, renderNotice, setChildren, updateChildren } from "./dom.js";
import { NotEmbeddedError, encodePath, settings } from "./source.js";

export function buildUrl(parts, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return `#/${encodePath(parts)}${query && `?${query}`}`;
}

export const buildTrialUrl = (run, trial, parameters) => buildUrl(["run", run, "trial", trial], parameters);

export const buildCompareUrl = (base, next, arms) => buildUrl(["compare", base, next], { arms });

export function getRoute(hash = location.hash) {
  const [, path, query] = hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return {
    parts: path.split("/").filter(Boolean).map(decodeURIComponent),
    parameters: Object.fromEntries(new URLSearchParams(query)),
  };
}

/** Update URL parameters without re-rendering or adding a history entry. */
export function updateRoute(changes) {
  const { parts, parameters } = getRoute();
  history.replaceState(history.state, "", buildUrl(parts, { ...parameters, ...changes }));
  for (const container of document.querySelectorAll(".keeps-view")) copyViewToLinks(container);
}

/** Make the links of `container` that lead to other trials open the current tab, search and filter. */
export function copyViewToLinks(container) {
  const { tab, q, show } = getRoute().parameters;
  for (const link of container.querySelectorAll('a[href^="#/run/"]'))
    link.setAttribute("href", buildUrl(getRoute(link.hash).parts, { tab, q, show }));
}

export const renderError = (error) => renderNotice(error instanceof NotEmbeddedError ? "plain" : "fail", error.message);

/** Return a placeholder that receives the result of `promise`, so that the rest of the view renders first. */
export function renderAsync(promise) {
  const slot = h("div", { "aria-busy": "true" }, h("p.loading", "Loading…"));
  promise.catch(renderError).then((content) => setChildren(slot, content).removeAttribute("aria-busy"));
  return slot;
}

export function renderHeading(crumbs, title, ...extras) {
  const trail = [...(settings.source === "report" ? [] : [["Runs", "#/"]]), ...crumbs];
  document.title = `${title} · evalfleet`;
  return h(
    "div.heading",
    trail.length > 0 &&
      h(
        "nav.crumbs",
        { "aria-label": "Breadcrumbs" },
        trail.map(([text, href]) => h("a", { href }, text)),
      ),
    h("div.line", h("h1", title), extras),
  );
}

/**
 * Return a tab bar and its body. `update(tabs)` sets the tabs, a map from each id to a label and a render function.
 * If the current tab shows a list, a later `update` reloads that list instead of replacing it.
 */
export function createTabs() {
  const [bar, body] = [h("div.tabs", { role: "group", "aria-label": "Sections" }), h("div.tab")];
  let [tabs, currentId] = [{}, null];
  function renderBar() {
    const renderButton = ([id, [label]]) =>
      h("button", { "data-id": id, "aria-pressed": id === currentId, onclick: () => selectTab(id) }, label);
    updateChildren(bar, Object.entries(tabs).map(renderButton));
  }
  function selectTab(id) {
    updateRoute({ tab: id, q: "", show: "", from: "", line: "", event: "" });
    showTab(id);
  }
  async function showTab(id) {
    currentId = id;
    renderBar();
    const content = Promise.resolve().then(tabs[id][1]).catch(renderError);
    setChildren(body, renderAsync(content));
    await content;
  }
  function update(currentTabs) {
    tabs = currentTabs;
    const [list, requested] = [body.querySelector(".list"), getRoute().parameters.tab];
    const id = Object.hasOwn(tabs, requested) ? requested : Object.keys(tabs)[0];
    if (!list || id !== currentId) return showTab(id);
    renderBar();
    return list.reload();
  }
  return Object.assign(h("section", bar, body), { update });
}
