// The grid: a row per case, a column per arm and a mark per trial.
import { h, renderTable } from "../common/dom.js";
import { formatValue, truncateText } from "../common/format.js";
import { createList, createPageSource } from "../common/list.js";
import { renderLegend, renderMarks, renderSymbol } from "../common/marks.js";
import { buildTrialUrl } from "../common/route.js";
import { highlightText, renderExcerpt } from "../common/text.js";
import { buildSideBySideUrl } from "../trial/side-by-side.js";
import { formatFields, renderFieldList } from "./groups.js";

const MAX_MARKS_PER_PAGE = 2000;
const MAX_MARKS_PER_ROW = 28;

const getMarks = (line) => line.cells.flat().filter(Boolean);

const hasStatus = (status) => (line) => getMarks(line).some((mark) => mark[1] === status);

const isFlaky = (marks) => ["pass", "fail"].every((status) => marks.some((mark) => mark?.[1] === status));

/** Render a link to the first trial that did not pass, preferring one that matches `query`. */
export function renderReason(run, marks, query) {
  const unsuccessful = marks
    .filter((mark) => mark[1] !== "pass")
    .sort((a, b) => (a[1] === "error") - (b[1] === "error"));
  const mark = unsuccessful.find((mark) => mark[2].toLowerCase().includes(query.toLowerCase())) ?? unsuccessful[0];
  return mark && h("a.reason", { href: buildTrialUrl(run, mark[0]) }, renderExcerpt(mark[2] || mark[1], query));
}

/** Return the grid line of `trial`, and the first trial of the next line that did not pass. */
export async function findGridLine(run, trial) {
  let line;
  for await (const page of createPageSource("run", run, "cases")()) {
    for (const candidate of page.items) {
      if (line) return { line, next: getMarks(candidate).find((mark) => mark[1] !== "pass") };
      if (getMarks(candidate).some((mark) => mark[0] === trial)) line = candidate;
    }
  }
  return { line };
}

/** Render the marks of the case `line` by arm, unless `trial` is its only one. */
export function renderCaseMarks({ run, arms }, line, trial, buildHref) {
  const renderArm = (marks, index) =>
    marks.length > 0 &&
    h(
      "div",
      arms.length > 1 && h("small", arms[index].label),
      h("div.marks", renderMarks(run, marks, trial, buildHref)),
    );
  return line && getMarks(line).length > 1 && line.cells.map(renderArm);
}

/** Render links to the other trials of the same case, and to the next case that did not pass. */
export async function renderSiblings(card, trial, status) {
  const { line, next } = await findGridLine(card.run, trial);
  const others = line ? getMarks(line).filter((mark) => mark[0] !== trial) : [];
  const counterpart = others.find((mark) => ![status, "error"].includes(mark[1])) ?? others[0];
  return [
    renderCaseMarks(card, line, trial),
    counterpart &&
      h("a.button", { href: buildSideBySideUrl([card.run, trial], [card.run, counterpart[0]]) }, "Side by side"),
    next && h("a.button", { href: buildTrialUrl(card.run, next[0]) }, "Next case that went wrong"),
  ];
}

export function renderSignals(run) {
  const render = (lines, query) => {
    const names = [...new Set(lines.flatMap((line) => Object.keys(line.signals)))];
    const cells = ({ mark: [trial, status], signals }) => [
      h("a.named", { href: buildTrialUrl(run, trial) }, renderSymbol(status), h("span", highlightText(trial, query))),
      ...names.map((name) => Object.hasOwn(signals, name) && truncateText(formatValue(signals[name]), 40)),
    ];
    return renderTable(["Trial", ...names.map((name) => `#${name}`)], lines.map(cells));
  };
  const getText = (line) => [line.mark[0], ...Object.values(line.signals)].join("\n");
  return createList({ pages: createPageSource("run", run, "signals"), render, text: getText, noun: "trials" }).ready;
}

export async function renderGrid(run, arms, repeats, scope) {
  // Marks wrap in multiples of five, so that the last arm and the reason remain visible.
  const marksPerRow = Math.max(5, Math.min(20, 5 * Math.floor(MAX_MARKS_PER_ROW / arms.length / 5)));
  const renderCells = (line, query) => [
    [h("span.case", highlightText(line.id, query)), renderFieldList(line.fields, query)],
    ...line.cells.map((marks) => h("div.marks", { "--marks-per-row": marksPerRow }, renderMarks(run, marks))),
    renderReason(run, getMarks(line), query),
  ];
  const list = createList({
    pages: createPageSource("run", run, "cases"),
    // The leading space prevents a label that starts with "#" from marking a numeric column.
    columns: ["Case", ...arms.map((arm) => ` ${arm.label}`), "Why"],
    renderCells,
    style: "stacked.grid",
    text: (line) =>
      [line.id, ...formatFields(line.fields), ...getMarks(line).map(([trial, , reason]) => `${trial}\n${reason}`)].join(
        "\n",
      ),
    noun: "cases",
    scope,
    size: Math.max(5, Math.min(50, Math.floor(MAX_MARKS_PER_PAGE / (arms.length * Math.min(repeats, 100))))),
    filters: {
      Failures: hasStatus("fail"),
      Errors: hasStatus("error"),
      ...(repeats > 1 && { Flappy: (line) => line.cells.some(isFlaky) }),
    },
  });
  return [await list.ready, renderLegend()];
}
