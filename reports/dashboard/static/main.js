// The entry point, which renders the view for the URL. It runs on load, so it is bundled last.
import { h, setChildren } from "./common/dom.js";
import { getStorage } from "./common/preferences.js";
import { buildUrl, getRoute, renderError, renderHeading } from "./common/route.js";
import { NotFoundError, resolveRun, settings } from "./common/source.js";
import { renderComparison } from "./runs/compare.js";
import { renderRun } from "./runs/run.js";
import { renderRuns } from "./runs/runs.js";
import { renderSideBySide } from "./trial/side-by-side.js";
import { renderTrial } from "./trial/trial.js";

const main = document.querySelector("main");
// For each path pattern, the indices of its run names, and its view.
const VIEWS = {
  "run/*": [[1], (root, [, run]) => renderRun(root, run)],
  "run/*/trial/*": [[1], (root, [, run, , trial]) => renderTrial(root, run, trial)],
  "compare/*/*": [[1, 2], (root, [, base, next]) => renderComparison(root, base, next)],
  "trials/*/*/*/*": [[1, 3], (root, parts) => renderSideBySide(root, parts.slice(1, 3), parts.slice(3))],
};

/** Replace the run names at `indices` of the URL's path with their ids, and return the path. */
async function resolveRoute(root, ...indices) {
  const { parts, parameters } = getRoute();
  await Promise.all(indices.map(async (index) => (parts[index] = await resolveRun(parts[index]))));
  if (root.isConnected) history.replaceState(history.state, "", buildUrl(parts, parameters));
  return parts;
}

async function renderView(root) {
  const { parts } = getRoute();
  const pattern = parts
    .map((part, index) => (index === 0 || (index === 2 && parts[0] === "run") ? part : "*"))
    .join("/");
  if (!pattern) return settings.run ? renderRun(root, settings.run) : renderRuns(root);
  if (!Object.hasOwn(VIEWS, pattern)) throw new NotFoundError("There is no such view.");
  const [runIndices, render] = VIEWS[pattern];
  const resolved = await resolveRoute(root, ...runIndices);
  return root.isConnected && render(root, resolved);
}

function navigate() {
  const root = h("div", h("p.loading", "Loading…"));
  setChildren(main, root).focus({ preventScroll: true });
  // On Back, restore the scroll position. The view is still empty, so its previous height is reserved.
  const { top = 0, height = 0 } = history.state ?? {};
  if (top) Object.assign(root.style, { minHeight: `${height}px`, overflowAnchor: "none" });
  scrollTo(0, top);
  renderView(root).catch((error) => {
    const title = error instanceof NotFoundError ? "Not found" : "This cannot be shown";
    if (root.isConnected) setChildren(root, renderHeading([], title), renderError(error));
  });
}

function saveScrollPosition() {
  history.replaceState({ top: scrollY, height: main.firstChild.offsetHeight }, "");
}

function toggleTheme() {
  const page = document.documentElement;
  const dark = page.dataset.theme ? page.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  page.dataset.theme = dark ? "light" : "dark";
  getStorage()?.setItem("evalfleet-theme", page.dataset.theme);
}

function focusSearch(event) {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  main.querySelector("input[type=search]")?.focus();
}

document.documentElement.dataset.theme = getStorage()?.getItem("evalfleet-theme") ?? "";
setChildren(
  document.getElementById("bar"),
  h("a.brand", { href: "#/" }, "evalfleet"),
  h("button", { onclick: toggleTheme, "aria-label": "Switch between light and dark" }, "◐ Theme"),
);
history.scrollRestoration = "manual";
addEventListener("click", (event) => event.target.closest("a") && saveScrollPosition());
addEventListener("hashchange", navigate);
addEventListener("keydown", focusSearch);
navigate();
