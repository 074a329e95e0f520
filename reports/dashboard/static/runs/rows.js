// The row list of a rows run, and the view of one row.
import { renderSetting } from "../common/commands.js";
import { h, renderFields, renderNotice, renderSection, renderTable, setChildren } from "../common/dom.js";
import { formatCount, formatScore, toText } from "../common/format.js";
import { createList, createPageSource } from "../common/list.js";
import { renderStatus, renderSymbol } from "../common/marks.js";
import { buildTrialUrl, buildUrl, renderHeading } from "../common/route.js";
import { settings } from "../common/source.js";
import { highlightText, renderExcerpt, renderText } from "../common/text.js";
import { formatFields, getGroupScope, renderFieldList } from "./groups.js";

const ROW_FIELDS = { input: "Input", expected: "Expected", output: "Output", why: "Reason" };

const MAX_OTHER_TRIALS = 50;

let rowCache = { run: null };

const getField = (row, name) => (row[name] == null ? "" : toText(row[name]));

export function renderRows(run, total) {
  rowCache = { run, pages: createPageSource("run", run, "rows") };
  const renderCells = (row, query) => [
    [
      h(
        "a.named",
        { href: buildTrialUrl(run, row.trial) },
        renderSymbol(row.status),
        h("span", renderExcerpt(row.id, query, 60), row.repeat > 1 && ` (${row.repeat})`),
      ),
      row.arm && h("small.subtitle", h("strong", highlightText(row.arm, query))),
      row.score != null && h("small.subtitle", `score ${formatScore(row.score)}`),
      renderFieldList(row.fields, query),
    ],
    ...Object.keys(ROW_FIELDS).map((name) => renderExcerpt(getField(row, name), query)),
  ];
  return createList({
    pages: rowCache.pages,
    columns: ["Row", ...Object.values(ROW_FIELDS)],
    renderCells,
    style: "stacked.rows",
    text: (row) =>
      [
        row.id,
        row.arm,
        ...formatFields(row.fields),
        ...Object.keys(ROW_FIELDS).map((name) => getField(row, name)),
      ].join("\n"),
    noun: "rows",
    total,
    scope: getGroupScope(),
    filters: { Failures: (row) => row.status === "fail", Errors: (row) => row.status === "error" },
  }).ready;
}

/** Return the trials of the row that `trial` belongs to. They are adjacent in the list. */
async function findRowTrials(run, trial) {
  const pages = rowCache.run === run ? rowCache.pages : createPageSource("run", run, "rows");
  let [trials, isFound] = [[], false];
  for await (const page of pages()) {
    for (const row of page.items) {
      if (row.id !== trials[0]?.id && isFound) return trials;
      if (row.id !== trials[0]?.id) trials = [];
      trials.push(row);
      isFound ||= row.trial === trial;
    }
    if (page.damage && !isFound) throw new Error(page.damage);
  }
  return isFound ? trials : [];
}

function renderOtherTrials(run, rows) {
  const renderCells = (row) => [
    h("a.named", { href: buildTrialUrl(run, row.trial) }, renderSymbol(row.status), h("span", row.trial)),
    renderText(getField(row, "output"), { lines: 6 }),
    renderExcerpt(row.why, ""),
  ];
  const table = renderTable(
    ["Trial", "Output", "Reason"],
    rows.slice(0, MAX_OTHER_TRIALS).map(renderCells),
    "stacked.rows",
  );
  const omittedCount = rows.length - MAX_OTHER_TRIALS;
  return (
    rows.length > 0 &&
    renderSection(
      "Other trials of this row",
      table,
      omittedCount > 0 && h("p.hint", `And ${formatCount(omittedCount)} more.`),
    )
  );
}

export async function renderRow(root, card, trial) {
  const trials = await findRowTrials(card.run, trial);
  const row = trials.find((candidate) => candidate.trial === trial);
  const crumbs = [[`${card.name} · ${card.run}`, buildUrl(["run", card.run])]];
  if (!row) {
    const message =
      settings.source === "report"
        ? "report.html holds only some rows. `evalfleet show` has every one."
        : "This run has no such row.";
    return setChildren(root, renderHeading(crumbs, trial), renderNotice("plain", message));
  }
  const fields = Object.entries(row.fields).map(([name, values]) => [name, renderSetting(values.join(", "))]);
  function renderField(name, title) {
    const text = getField(row, name);
    if (!text && (name !== "output" || row.output == null)) return null;
    const body = text.trim() ? renderText(text, { lines: 40 }) : h("small", "empty");
    return renderSection(title, h("div.panel.padded", body));
  }
  return setChildren(
    root,
    renderHeading(crumbs, `Row ${row.id}`, renderStatus(row.status)),
    renderFields([
      ["Arm", row.arm || card.arms[0]?.label],
      ["Trial", h("span.id", row.trial)],
      ["Score", row.score != null && formatScore(row.score)],
    ]),
    renderField("why", row.status === "error" ? "Error" : "The verifier's reason"),
    fields.length > 0 && renderSection("Fields", h("div.panel.padded.settings", renderFields(fields))),
    renderField("input", "Input"),
    renderField("reasoning", "Reasoning"),
    h("div.columns", renderField("expected", "Expected"), renderField("output", "Output")),
    renderOtherTrials(
      card.run,
      trials.filter((other) => other !== row),
    ),
  );
}
