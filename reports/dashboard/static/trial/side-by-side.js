// Two trials side by side, step by step, opened at the first step that differs.
import { h, renderFields, renderNotice, setChildren } from "../common/dom.js";
import { createList, createPageSource } from "../common/list.js";
import { renderStatus } from "../common/marks.js";
import { buildTrialUrl, buildUrl, getRoute, renderHeading } from "../common/route.js";
import { NotEmbeddedError, loadDocument } from "../common/source.js";
import { renderExcerpt } from "../common/text.js";
import { findGridLine, renderCaseMarks } from "../runs/grid.js";
import { getEntryText, renderEntry } from "./transcript.js";
import { listUsageFields } from "./trial.js";

const MAX_ENTRIES_PER_STEP = 50;
const STEPS_PER_PAGE = 50;

export const buildSideBySideUrl = (left, right) => buildUrl(["trials", ...left, ...right]);

/**
 * Yield the steps of a trial. A step is a tool call with the messages before it, or a line of a plain transcript.
 * Its `key` omits the wording of messages and results, which differs between any two samples of a model.
 */
async function* iterSteps(pages, isPlainText) {
  let entries = [];
  for await (const page of pages()) {
    for (const entry of page.items) {
      entries.push(entry);
      const isAction = entry.kind === "tool_call" || (isPlainText && entry.kind === "text");
      if (!isAction && entries.length < MAX_ENTRIES_PER_STEP) continue;
      yield { entries, key: JSON.stringify([entry.tool, entry.text, entry.result?.failed]) };
      entries = [];
    }
    if (page.damage) throw new Error(page.damage);
    if (page.cut)
      throw new NotEmbeddedError(
        "report.html holds only the start of these transcripts. `evalfleet view` has all of them.",
      );
  }
  if (entries.length) yield { entries, key: entries.at(-1).text };
}

function createPairSource(trials) {
  const sources = trials.map(({ run, trial }) => createPageSource("trial", run, trial, "transcript"));
  const iterNoPages = async function* () {};
  return async function* () {
    const iterators = trials.map(({ parts, transcript_format }, side) =>
      iterSteps(parts.includes("transcript") ? sources[side] : iterNoPages, transcript_format === "text"),
    );
    let [items, hasDiverged] = [[], false];
    for (;;) {
      const steps = (await Promise.all(iterators.map((iterator) => iterator.next()))).map(({ value }) => value);
      if (!steps.some(Boolean)) return yield { items, more: false };
      const isDifferent = steps[0]?.key !== steps[1]?.key;
      items.push({ steps, isDifferent, isDivergence: isDifferent && !hasDiverged });
      hasDiverged ||= isDifferent;
      if (items.length < STEPS_PER_PAGE) continue;
      yield { items, more: true };
      items = [];
    }
  };
}

function renderTrialSummary(content, picker) {
  const { run, trial, status, grades } = content;
  const failure = grades.find((grade) => grade.gating && grade.status === "fail");
  return h(
    "div.panel.padded.side",
    h("div.line", renderStatus(status), h("a.title", { href: buildTrialUrl(run, trial) }, trial)),
    renderFields([["Arm", content.arm], ["Run", h("span.id", run)], ...listUsageFields(content)]),
    failure && h("p.error-text", `${failure.id}: `, renderExcerpt(failure.detail, "", 200)),
    picker,
  );
}

export async function renderSideBySide(root, ...sides) {
  const trials = await Promise.all(sides.map(([run, trial]) => loadDocument("trial", run, trial)));
  const renderPair = ({ steps, isDifferent, isDivergence }, query) => [
    isDivergence && h("p.divergence", "The trials diverge here"),
    h(
      isDifferent ? "div.steps.different" : "div.steps",
      steps.map((step, side) =>
        h(
          "ol.timeline",
          { "data-label": `${side ? "Second" : "First"} trial: ${trials[side].arm}` },
          step?.entries.map((entry) => renderEntry(...sides[side], entry, { query })),
        ),
      ),
    ),
  ];
  const { from, q, show } = getRoute().parameters;
  const list = createList({
    pages: createPairSource(trials),
    render: (pairs, query) =>
      h(
        "div.panel",
        pairs.map((pair) => renderPair(pair, query)),
      ),
    text: ({ steps }) => steps.flatMap((step) => step?.entries.map(getEntryText) ?? []).join("\n"),
    noun: "steps",
    size: STEPS_PER_PAGE,
    target: from || q || show ? null : (pair) => pair.isDivergence,
    filters: { Different: (pair) => pair.isDifferent },
  });
  const pickers = sides.map(([run, trial], side) => {
    const picker = h("nav.others", { "aria-label": side ? "Right trial" : "Left trial" });
    const buildHref = (other) => buildSideBySideUrl(...sides.with(side, [run, other]));
    Promise.all([loadDocument("run", run, "card"), findGridLine(run, trial)]).then(
      ([card, { line }]) => setChildren(picker, renderCaseMarks(card, line, trial, buildHref)),
      () => {},
    );
    return picker;
  });
  await list.ready;
  const [{ run, suite, task }] = trials;
  const isIdentical = !(from || q || show) && list.querySelector(".steps") && !list.querySelector(".divergence");
  setChildren(
    root,
    renderHeading([[`${suite} · ${run}`, buildUrl(["run", run])]], `${task}: side by side`),
    h(
      "div.columns.sides",
      trials.map((content, side) => renderTrialSummary(content, pickers[side])),
    ),
    isIdentical && renderNotice("plain", "Both trials took the same steps."),
    h("section", list),
  );
  if (!history.state?.top) list.querySelector(".divergence")?.scrollIntoView({ block: "center" });
}
