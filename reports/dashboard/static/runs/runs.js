// The list of runs.
import { h, renderNotice, setChildren, sleep, updateChildren, waitForPointerRelease } from "../common/dom.js";
import { formatCardCost, formatPoints, formatRate, formatTime, pluralize } from "../common/format.js";
import { createList } from "../common/list.js";
import { renderBadges, renderProgress } from "../common/marks.js";
import { buildCompareUrl, buildUrl, getRoute, renderError } from "../common/route.js";
import { POLL_SECONDS, canCompare, iterRunPages, loadDocument, settings } from "../common/source.js";
import { highlightText } from "../common/text.js";
import { renderCharts } from "./chart.js";
import { getGateVariant } from "./conclusion.js";

const MAX_LISTED_ARMS = 4;

const GATE_LABELS = ["✓ gate passed", "✕ gate failed"];

/** Without `case_set`, as in an unfinished run, the number of trials per arm is the only evidence. */
export const hasSameCases = (card, other) =>
  card.case_set && other.case_set
    ? card.case_set.ids === other.case_set.ids
    : card.trials / card.arms.length === other.trials / other.arms.length;

/** Select the regrade's source, or else the latest of the suite's finished runs that are the most comparable. */
export function findPreviousRun(card, older) {
  const candidates = older.filter(
    (old) =>
      old.name === card.name && old.kind === card.kind && old.state === "finished" && canCompare(old.run, card.run),
  );
  const sharesAnArm = (old) => old.arms.some(({ label }) => card.arms.some((arm) => arm.label === label));
  const getCountDifference = (old) => Math.abs((old.case_set?.count ?? 0) - (card.case_set?.count ?? 0));
  // Each preference in turn narrows the candidates, unless none of them satisfies it.
  const preferences = [
    (old) => old.run === card.regrade_of,
    (old) => hasSameCases(card, old),
    (old) => old.case_set?.contents === card.case_set?.contents,
    (old) => getCountDifference(old) <= card.case_set?.count / 2,
    sharesAnArm,
  ];
  return preferences.reduce(
    (remaining, test) => (remaining.some(test) ? remaining.filter(test) : remaining),
    candidates,
  )[0];
}

/** Return the smallest change in pass@1 that the bounds allow, so that one errored case does not hide a drop. */
function getMinimumChange(old, arm) {
  const [baseBounds, newBounds] = [old, arm].map((side) => side.bounds ?? [side.pass_at_1, side.pass_at_1]);
  if (baseBounds[0] == null || newBounds[0] == null) return 0;
  return Math.min(newBounds[1] - baseBounds[0], 0) + Math.max(newBounds[0] - baseBounds[1], 0);
}

function renderChange(card, index, previous) {
  const arm = card.arms[index];
  const isSingleArm = card.arms.length === 1 && previous.arms.length === 1;
  const old = previous.arms.find(({ label }) => isSingleArm || label === arm.label);
  const change = old ? getMinimumChange(old, arm) : 0;
  if (Math.abs(change) < 0.0005) return null;
  const pair = `${previous.arms.indexOf(old)}-${index}`;
  return h(
    `a.badge.${change < 0 ? "fail" : "pass"}`,
    {
      href: buildCompareUrl(previous.run, card.run, !isSingleArm && canCompare(previous.run, card.run, pair) && pair),
      title: `In the last comparable run, ${old.label} had ${formatRate(old)}. Compare them.`,
    },
    `${change < 0 ? "▼" : "▲"} ${formatPoints(change)}${old.bounds || arm.bounds ? " or more" : ""}`,
  );
}

function renderArmRate(card, index, previous) {
  const arm = card.arms[index];
  const badge =
    previous && card.kind !== "calibration" && hasSameCases(card, previous) && renderChange(card, index, previous);
  return h("div.arm", h("strong", formatRate(arm) ?? "…"), h("span", arm.label), badge);
}

function renderRunLine(card, previous, query) {
  const rest = card.arms.length - MAX_LISTED_ARMS;
  const name = h("a.title", { href: buildUrl(["run", card.run]) }, highlightText(card.name || card.run, query));
  const gate =
    card.gate_exit_code != null &&
    h(`span.badge.${getGateVariant(card.gate_exit_code)}`, GATE_LABELS[card.gate_exit_code] ?? "gate incomplete");
  return [
    h("div", h("div.line", name, renderBadges(card), gate), h("small.id", highlightText(card.run, query))),
    card.state === "damaged"
      ? h("span.error-text", card.reason)
      : [
          card.arms.slice(0, MAX_LISTED_ARMS).map((_, index) => renderArmRate(card, index, previous)),
          rest > 0 && h("small", `and ${pluralize(rest, "more arm")}`),
        ],
    card.is_stale ? h("small", "Counting its grades…") : card.state !== "damaged" && renderProgress(card),
    !card.is_stale && formatCardCost(card),
    card.created && h("span.timestamp", formatTime(card.created)),
    previous &&
      card.state !== "damaged" &&
      h(
        "a",
        { href: buildCompareUrl(previous.run, card.run), "aria-label": `Compare ${card.run} with the previous run` },
        "Compare",
      ),
  ];
}

const getCardText = (card) =>
  [card.run, card.name, card.state, card.kind, ...card.arms.flatMap((arm) => [arm.label, arm.model])].join("\n");

export async function renderRuns(root) {
  document.title = "Runs · evalfleet";
  const pending = iterRunPages();
  let { cards, total } = (await pending.next()).value;
  const [charts, status] = [h("div.trends"), h("div")];
  const isInSuite = (card) => [undefined, card.name].includes(getRoute().parameters.suite);
  const { suite } = getRoute().parameters;
  const list = createList({
    pages: async function* () {
      const query = (getRoute().parameters.q ?? "").toLowerCase();
      const charted = cards.filter((card) => isInSuite(card) && getCardText(card).toLowerCase().includes(query));
      await waitForPointerRelease(charts);
      updateChildren(charts, renderCharts(charted));
      yield { items: cards, more: false };
    },
    columns: ["Run", "pass@1", "Trials", "#Cost", "Started", ""],
    renderCells: (card, query) =>
      renderRunLine(card, findPreviousRun(card, cards.slice(cards.indexOf(card) + 1)), query),
    style: "stacked.runs",
    text: getCardText,
    noun: "runs",
    scope: suite && { label: `Suite: ${suite}`, parameters: ["suite"], test: isInSuite },
    empty: "This store holds no runs yet. Start one with `evalfleet run`, or check --store.",
    filters: {
      Unfinished: (card) => card.state !== "finished",
      "Gate failed": (card) => card.gate_exit_code === 1,
      "With failures": (card) => card.failed > 0,
      "With errors": (card) => card.errors > 0 || card.state === "damaged",
    },
  });
  setChildren(
    root,
    h("div.heading", h("div.line", h("h1", "Runs"), status)),
    h("div.overview", charts, await list.ready),
  );

  async function readOlder() {
    for (let page; root.isConnected && cards.length < total; await list.reload()) {
      setChildren(status, h("small", `Reading older runs: ${cards.length} of ${total}`));
      if (!(page = (await pending.next()).value)) break;
      cards = cards.concat(page.cards);
    }
    setChildren(status);
  }

  /** Reload the card of a killed run, whose own document counts its grades. */
  const recountCard = (card) => (card.is_stale ? loadDocument("run", card.run, "card") : card);

  async function showCards(pendingCards) {
    const updated = await Promise.all(pendingCards);
    if (JSON.stringify(updated) === JSON.stringify(cards)) return;
    cards = updated;
    list.reload();
  }

  async function pollRuns() {
    const newest = (await loadDocument("runs")).cards;
    const fresh = new Set(newest.map((card) => card.run));
    const older = cards.filter((card) => !fresh.has(card.run));
    const reloadCard = (card) => (card.state === "running" ? loadDocument("run", card.run, "card") : card);
    await showCards([...newest.map(recountCard), ...older.map(reloadCard)]);
    setChildren(status);
  }

  const showError = (error) => setChildren(status, renderError(error));
  await showCards(cards.map(recountCard)).catch(showError);
  await readOlder().catch((error) => root.prepend(renderNotice("fail", `Older runs are missing: ${error.message}`)));
  await showCards(cards.map(recountCard)).catch(showError);
  while (settings.source === "server") {
    await sleep(cards.some((card) => card.state === "running") ? POLL_SECONDS : 5 * POLL_SECONDS);
    if (!root.isConnected) return;
    if (!document.hidden) await pollRuns().catch(showError);
  }
}
