// The comparison view: the conclusion, then the cases by their change.
import { renderSetting } from "../common/commands.js";
import { h, renderNotice, renderSection, renderTable, setChildren } from "../common/dom.js";
import {
  formatCommand,
  formatCount,
  formatPoints,
  formatRate,
  formatScore,
  formatTime,
  pluralize,
  truncateAtDifference,
} from "../common/format.js";
import { createList, createPageSource } from "../common/list.js";
import { renderLegend, renderMarks } from "../common/marks.js";
import { buildCompareUrl, buildUrl, getRoute, renderAsync, renderError, renderHeading } from "../common/route.js";
import { canCompare, iterRunPages, loadDocument } from "../common/source.js";
import { highlightText } from "../common/text.js";
import { buildSideBySideUrl } from "../trial/side-by-side.js";
import { renderConclusion, renderGate } from "./conclusion.js";
import { renderReason } from "./grid.js";

// The label, CSS class and plural label of each kind of change.
const KINDS = {
  regressions: ["▼ Regression", "fail", "Regressions"],
  unconfirmed: ["Unconfirmed regression", "error", "Unconfirmed"],
  undecided: ["Failing, no baseline", "fail", "Failing, no baseline"],
  cleared: ["Cleared by reruns", "plain", "Cleared"],
  new_passes: ["▲ New pass", "pass", "New passes"],
  changed_inputs: ["Input changed", "error", "Changed inputs"],
  changed_graders: ["Graders changed", "error", "Changed graders"],
  flappy: ["Flappy", "plain", "Flappy"],
  errored: ["Errored", "error", "Errored"],
  not_run: ["Not run", "plain", "Not run"],
  added: ["Added", "plain", "Added"],
  removed: ["Removed", "plain", "Removed"],
};
const MAX_ARMS_PER_OPTION = 3;
const MAX_DIFFERENCE_LENGTH = 80;

const formatPair = ({ base, new: next }, [baseIndex, newIndex]) =>
  [...new Set([base.arms[baseIndex].label, next.arms[newIndex].label])].join(" → ");

function formatRunOption({ run, name, created, arms }) {
  const formatArm = (arm) =>
    [arm.label, !arm.label.includes(arm.model ?? "") && arm.model, formatRate(arm)].filter(Boolean).join(" ");
  const rates =
    arms.slice(0, MAX_ARMS_PER_OPTION).map(formatArm).join(", ") + (arms.length > MAX_ARMS_PER_OPTION ? ", …" : "");
  return [rates, formatTime(created), name, run.slice(-4)].join(" · ");
}

/** Set the options of `select`, which are [group, value, label]. It keeps its focus, and its order if they are equal. */
function setOptions(select, options, selected) {
  const renderGroup = ([label, members]) => {
    const nodes = members.map(([, value, text]) => h("option", { value }, text));
    return label ? h("optgroup", { label }, nodes) : nodes;
  };
  const key = JSON.stringify(options);
  // Replacing the options would close an open list.
  if (select.optionsKey !== key) setChildren(select, [...Map.groupBy(options, ([group]) => group)].map(renderGroup));
  Object.assign(select, { optionsKey: key, value: selected });
}

/** Return the selectors of the runs and arms. They persist across comparisons, so that they keep the focus. */
function createChoices(onChange) {
  const selects = [h("select"), h("select"), h("select")];
  const [baseSelect, newSelect, armSelect] = selects;
  const links = [h("div"), h("div")];
  const armChoice = h("label", "Arms", armSelect);
  let [cards, content] = [[], null];
  for (const select of selects)
    select.addEventListener("change", () =>
      onChange(baseSelect.value, newSelect.value, select === armSelect ? select.value : "paired"),
    );

  function showRunOptions() {
    const sides = [content.base, content.new];
    const runs = sides.map((card, side) => selects[side].value || card.run);
    sides.forEach((current, side) => {
      const isOffered = (card) =>
        card.run === runs[side] || (card.state !== "damaged" && canCompare(...runs.with(side, card.run)));
      const known = cards.some((card) => card.run === current.run) ? cards : [...cards, current];
      const suite = sides[1 - side].name;
      const offered = known.filter(isOffered).toSorted((a, b) => (b.name === suite) - (a.name === suite));
      const toOption = (card) => [card.name === suite ? "This suite" : "Other suites", card.run, formatRunOption(card)];
      setOptions(selects[side], offered.map(toOption), runs[side]);
    });
  }

  async function loadCards() {
    for await (const page of iterRunPages()) {
      if (!root.isConnected) return;
      cards = cards.concat(page.cards);
      showRunOptions();
    }
  }

  function update(currentContent, arms) {
    if (!content) loadCards().catch(() => {});
    const { base, new: next } = (content = currentContent);
    showRunOptions();
    [base, next].forEach(({ run }, side) => setChildren(links[side], h("a.id", { href: buildUrl(["run", run]) }, run)));
    const pairs = base.arms.flatMap((_, baseIndex) => next.arms.map((_, newIndex) => [baseIndex, newIndex]));
    const options = [
      ["", "paired", "Those that correspond"],
      ...pairs.map((pair) => ["", pair.join("-"), formatPair(content, pair)]),
    ];
    setOptions(
      armSelect,
      options.filter(([, value]) => canCompare(base.run, next.run, value)),
      arms,
    );
    armChoice.hidden = pairs.length < 2 || armSelect.length < 2;
  }
  const root = h(
    "div.choices",
    ["Base", "New"].map((label, side) => h("div", h("label", label, selects[side]), links[side])),
    armChoice,
  );
  return Object.assign(root, { update });
}

/** Render two values of a setting from near their first difference, each with its whole value if that is longer. */
function renderDifference(values) {
  const texts = values.map((value) => (Array.isArray(value) ? formatCommand(value) : (value ?? "none")));
  return truncateAtDifference(texts, MAX_DIFFERENCE_LENGTH).map((excerpt, side) =>
    excerpt === texts[side]
      ? h("code", excerpt)
      : h("details", h("summary", h("code", excerpt)), renderSetting(values[side])),
  );
}

function renderPairDetails(content, pair) {
  const differences = Object.entries(pair.differences).map(([name, values]) => [name, ...renderDifference(values)]);
  const [measure, ...columns] = pair.measures.columns;
  const renderCount = ([kind, count]) =>
    count > 0 && h(`span.badge.${KINDS[kind][1]}`, `${KINDS[kind][2]}: ${formatCount(count)}`);
  const notes = [
    `Paired over the ${pluralize(pair.cases, "case")} that both graded.`,
    ...pair.reruns,
    pair.unverified_count &&
      `Not checked: whether the inputs or graders of ${pluralize(pair.unverified_count, "case")} changed.`,
    !differences.length && "The agent, model and settings are the same.",
  ];
  return h(
    "section.pair",
    h("h2", formatPair(content, pair.arms), !pair.is_gated && " (ablated, so not gated)"),
    renderTable([measure, ...columns.map((column) => `#${column}`)], pair.measures.rows),
    h("p.line", Object.entries(pair.counts).map(renderCount)),
    h("p.hint", notes.filter(Boolean).join(" ")),
    differences.length > 0 && renderTable(["What differs", "Base", "New"], differences, "stacked.differences"),
  );
}

function renderCaseChange({ rate_change, score_change, kinds, reruns }) {
  const renderAmount = (change, text) => change && h(`strong.${change < 0 ? "minus" : "plus"}`, text);
  const scoreText = `score ${score_change < 0 ? "−" : "+"}${formatScore(Math.abs(score_change))}`;
  const amounts = [
    renderAmount(rate_change, `${formatPoints(rate_change)} points`),
    renderAmount(score_change, scoreText),
  ].filter(Boolean);
  return [
    h(
      "div.line",
      kinds.map((kind) => h(`span.badge.${KINDS[kind][1]}`, KINDS[kind][0])),
      amounts,
      !amounts.length && rate_change === 0 && h("small", "same rate"),
    ),
    reruns && h("small.subtitle", `Reruns: ${reruns}`),
  ];
}

/** Link to a trial of each side, preferring two whose statuses show the direction of the change. */
function renderSideBySideLink(runs, { marks, rate_change }) {
  const statuses = rate_change > 0 ? ["fail", "pass"] : ["pass", "fail"];
  const sides = marks.map((side, index) => [
    runs[index],
    (side.find((mark) => mark[1] === statuses[index]) ?? side[0])?.[0],
  ]);
  return (
    sides.every(([, trial]) => trial) &&
    h("small.subtitle", h("a", { href: buildSideBySideUrl(...sides) }, "Side by side"))
  );
}

async function renderChangedCases(content, arms) {
  const runs = [content.base.run, content.new.run];
  const renderSide = (line, index) => [
    h("div.marks", renderMarks(runs[index], line.marks[index])),
    h("small.counts", line.summaries[index]),
  ];
  const renderCells = (line, query) => [
    h(
      "div",
      h("span.case", highlightText(line.id, query)),
      content.pairs.length > 1 && h("small.subtitle", formatPair(content, line.arms)),
      content.new.kind !== "rows" && renderSideBySideLink(runs, line),
    ),
    renderCaseChange(line),
    renderSide(line, 0),
    renderSide(line, 1),
    renderReason(runs[1], line.marks[1], query),
  ];
  const present = Object.keys(KINDS).filter((kind) => content.pairs.some((pair) => pair.counts[kind]));
  const list = createList({
    pages: createPageSource("compare", ...runs, arms),
    columns: ["Case", "Change", "Base", "New", "Why it fails now"],
    renderCells,
    style: "stacked.grid.changes",
    text: (line) => [line.id, ...line.marks[1].map((mark) => mark[2])].join("\n"),
    noun: "cases",
    empty: "No case changed its verdict. The measures above may still differ.",
    filters: Object.fromEntries(present.map((kind) => [KINDS[kind][2], (line) => line.kinds.includes(kind)])),
  });
  return [await list.ready, renderLegend()];
}

function renderComparisonBody(content, arms) {
  const { gate, pairs, effect_count } = content;
  if (!pairs.length)
    return renderNotice("plain", "The arms of these runs do not plainly correspond. Choose two under Arms.");
  const unfinished = [content.base, content.new].filter((card) => card.state !== "finished");
  return [
    renderSection(
      "Conclusion",
      h(
        "div.panel.conclusions",
        renderGate(gate),
        pairs.map((pair) => renderConclusion(pair.conclusion)),
      ),
      effect_count > 1 &&
        h("p.hint", `This tests one pair alone. The run's own conclusion allows for its ${effect_count} comparisons.`),
    ),
    unfinished.map((card) =>
      renderNotice("error", `Run ${card.run} is ${card.state}, so some of its trials are missing.`),
    ),
    pairs.map((pair) => renderPairDetails(content, pair)),
    renderSection("Cases, by change", renderAsync(renderChangedCases(content, arms))),
  ];
}

export async function renderComparison(root, base, next) {
  const initialArms = getRoute().parameters.arms ?? "paired";
  if (!canCompare(base, next, initialArms))
    throw new Error(
      "An export compares each run only with the latest earlier runs of its suite. `evalfleet view` compares any two.",
    );
  const [heading, body] = [h("div"), h("div")];
  let latestRequestId = 0;

  async function showComparison(baseRun, newRun, arms) {
    const requestId = ++latestRequestId;
    const content = await loadDocument("compare", baseRun, newRun, arms);
    if (requestId !== latestRequestId || !root.isConnected) return;
    setChildren(heading, renderHeading([], `${content.new.name}: what changed`));
    setChildren(body, renderComparisonBody(content, arms));
    choices.update(content, arms);
  }
  const choices = createChoices((baseRun, newRun, arms) => {
    history.pushState(null, "", buildCompareUrl(baseRun, newRun, arms !== "paired" && arms));
    setChildren(body, h("p.loading", "Loading…"));
    showComparison(baseRun, newRun, arms).catch((error) => setChildren(body, renderError(error)));
  });
  await showComparison(base, next, initialArms);
  setChildren(root, heading, choices, body);
}
