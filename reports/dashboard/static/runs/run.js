// The run view: its conclusion, its statistics, then its cases.
import {
  h,
  renderFields,
  renderNotice,
  renderSection,
  renderTable,
  setChildren,
  sleep,
  updateChildren,
  waitForPointerRelease,
} from "../common/dom.js";
import { formatCardCost, formatCount, formatTime } from "../common/format.js";
import { isUnfinished, renderBadges, renderProgress } from "../common/marks.js";
import {
  buildCompareUrl,
  buildTrialUrl,
  buildUrl,
  createTabs,
  getRoute,
  renderError,
  renderHeading,
} from "../common/route.js";
import { POLL_SECONDS, iterRunPages, loadDocument, settings } from "../common/source.js";
import { renderAblations } from "./ablations.js";
import { renderCalibration, renderRunConclusion } from "./conclusion.js";
import { renderGrid, renderSignals } from "./grid.js";
import { createGroups, getGroupScope } from "./groups.js";
import { renderCostPlot, renderEarlyStop, renderScoreHistogram } from "./plots.js";
import { renderRows } from "./rows.js";
import { findPreviousRun, hasSameCases } from "./runs.js";
import { renderArms, renderByArm, renderSettings } from "./statistics.js";

const MAX_LISTED_RUNNING = 30;

function mergeArmCounts(results) {
  return results.arms.map((arm, index) => {
    const armCounts = results.tallies[index];
    const flags = Object.entries(armCounts.flags).map(([name, counts]) => [name, counts.map(formatCount).join(" of ")]);
    return { ...arm, ...armCounts, signals: { ...arm.signals, ...Object.fromEntries(flags) } };
  });
}

const hasSignals = (results, arms) => results.kind !== "rows" && arms.some((arm) => Object.keys(arm.signals).length);

function renderSummary(run, content, arms) {
  const { results, mismatches } = content;
  const buildSearchUrl = (parameters) => buildUrl(["run", run], { tab: "grid", ...parameters });
  const errors = Object.entries(results.error_messages).map(([message, trials]) => [
    h("a", { href: buildSearchUrl({ q: message.slice(0, 80), show: "Errors" }) }, message),
    formatCount(trials),
  ]);
  const linkGrader = (id) => h("a", { href: buildSearchUrl({ q: id, show: "Failures" }) }, id);
  const hasGraders = results.kind !== "rows" && !mismatches;
  return [
    mismatches ? renderCalibration(results, mismatches) : renderRunConclusion(content),
    results.red_flags.map((flag) => renderNotice("error", flag)),
    // Calibration rates are meaningless: each solution runs once, and shortcuts are expected to fail.
    !mismatches && [
      renderSection("Rates", renderArms(arms)),
      h("section.charts", renderCostPlot(arms), renderScoreHistogram(arms, results.score_counts)),
    ],
    renderEarlyStop(results, content.planned_trials),
    h(
      "div.flow",
      hasGraders && renderByArm("Failing graders", "Grader", arms, "failing_graders", linkGrader, "0"),
      renderByArm("Agents that did not finish", "The agent", arms, "endings", undefined, "0"),
      errors.length > 0 &&
        renderSection("Errors, which are left out of every rate", renderTable(["Error", "#Trials"], errors, "compact")),
      renderByArm("Metrics", "Mean", arms, "metrics"),
    ),
  ];
}

function listCaseTabs(run, { results, repeats, ablations, planned_trials }, arms) {
  const loadGrid = () => renderGrid(run, arms, repeats, results.kind !== "rows" && getGroupScope());
  if (results.kind === "rows")
    return { rows: ["Rows", () => renderRows(run, planned_trials)], grid: ["Worst first", loadGrid] };
  return {
    grid: ["Cases", loadGrid],
    ...(hasSignals(results, arms) && { signals: ["Signals by trial", () => renderSignals(run)] }),
    ...(Object.keys(ablations).length > 0 && { ablations: ["Ablations", () => renderAblations(run, ablations)] }),
  };
}

/** Return the view's body. Its `update(content)` keeps the list of cases, with its search and its focus. */
function createRunBody(run) {
  const [summary, groups, tabs, footer] = [h("div"), createGroups(run), createTabs(), h("div")];
  async function update(content) {
    const arms = mergeArmCounts(content.results);
    updateChildren(summary, renderSummary(run, content, arms));
    updateChildren(
      footer,
      hasSignals(content.results, arms) &&
        h("div.flow", renderByArm("Signals", "Median, or trials that said yes", arms, "signals")),
      renderSettings(content),
    );
    await tabs.update(listCaseTabs(run, content, arms));
    // Grouping reads every row, so it must not delay the first page of cases.
    if (!content.mismatches) await groups.update(arms);
  }
  return Object.assign(h("div", summary, groups, h("div.cases", tabs), footer), { update });
}

function renderRunHeader(card, action, runningTrials) {
  const { run, regrade_of: source, reason } = card;
  const sourceLink = source && settings.source !== "report" && h("a", { href: buildUrl(["run", source]) }, source);
  const isDamaged = card.state === "damaged";
  const links = runningTrials
    .slice(0, MAX_LISTED_RUNNING)
    .map((trial) => h("a.badge.live", { href: buildTrialUrl(run, trial) }, trial));
  const omittedCount = runningTrials.length - links.length;
  return [
    renderHeading([], card.name || run, renderBadges(card), action),
    renderFields([
      ["Run", h("span.id", run)],
      ["Started", formatTime(card.created)],
      ["Cost", formatCardCost(card)],
      ["Regrade of", sourceLink || source],
      ["Trials", card.trials > 0 && renderProgress(card)],
      [
        "Running now",
        links.length > 0 && h("div.line.running", links, omittedCount > 0 && `and ${formatCount(omittedCount)} more`),
      ],
    ]),
    reason &&
      renderNotice(
        isDamaged ? "fail" : card.state === "finished" ? "plain" : "error",
        isDamaged && "This run is damaged: ",
        reason,
      ),
  ];
}

async function renderCompareButton(card) {
  let older = [];
  for await (const page of iterRunPages()) {
    older = older.concat(page.cards.filter((other) => new Date(other.created) < new Date(card.created)));
    const previous = findPreviousRun(card, older);
    if (previous && (hasSameCases(card, previous) || !page.next))
      return h("a.button", { href: buildCompareUrl(previous.run, card.run) }, "Compare with previous");
  }
  return null;
}

export async function renderRun(root, run) {
  const loadContent = () => loadDocument("run", run).catch((error) => error);
  const loadRunningTrials = async () =>
    settings.source === "server" && card.state === "running" && card.kind !== "rows"
      ? loadDocument("run", run, "running").then(
          ({ trials }) => trials,
          () => [],
        )
      : [];
  const pendingContent = loadContent();
  let card = await loadDocument("run", run, "card");
  const [header, action, status, body] = [
    h("div"),
    h("div.end"),
    h("div", h("p.loading", "Loading…")),
    createRunBody(run),
  ];
  const getProgress = ({ state, passed, failed, errors }) => [state, passed, failed, errors].join();
  let displayed = null;

  async function showContent(content) {
    await waitForPointerRelease(root);
    setChildren(status, content instanceof Error && renderError(content));
    if (content instanceof Error || (displayed && getProgress(displayed) === getProgress(content.results))) return;
    displayed = content.results;
    if (!body.isConnected) root.append(body);
    await body.update(content);
  }
  async function showHeader() {
    const runningTrials = await loadRunningTrials();
    await waitForPointerRelease(header);
    if (root.isConnected) updateChildren(header, renderRunHeader(card, action, runningTrials));
  }

  setChildren(root, header, status);
  await showHeader();
  await showContent(await pendingContent);
  // A link from a grader, an error or a group filters the cases, which may be off screen.
  const { show, field, tab } = getRoute().parameters;
  if ((show || field || tab === "ablations") && !history.state?.top) root.querySelector(".cases")?.scrollIntoView();
  if (card.state === "damaged") return;
  if (settings.source !== "report")
    renderCompareButton(card).then(
      (button) => setChildren(action, button),
      () => {},
    );

  while (settings.source === "server" && (isUnfinished(card) || (displayed && isUnfinished(displayed)))) {
    await sleep(POLL_SECONDS);
    if (!root.isConnected) return;
    card = await loadDocument("run", run, "card").catch(() => card);
    // The header follows the body, so that it never says "finished" above partial rates.
    if (!displayed || getProgress(displayed) !== getProgress(card)) await showContent(await loadContent());
    await showHeader();
  }
}
