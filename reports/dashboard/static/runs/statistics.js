// The tables of a run's statistics and settings.
import { renderSetting } from "../common/commands.js";
import { h, renderFields, renderSection, renderTable } from "../common/dom.js";
import { formatCost, formatCount, formatDollars, formatDuration, formatScore, formatValue } from "../common/format.js";
import { renderRate } from "../common/marks.js";

function renderMeanScore({ mean_score, intervals, bounds }) {
  const range = intervals.mean_score ?? bounds.mean_score;
  return [formatScore(mean_score), range && h("small.subtitle", range.map((limit) => limit.toFixed(2)).join(" to "))];
}

export function renderArms(arms) {
  const { k } = arms[0];
  const rates = Object.entries(
    k > 1 ? { pass_at_1: "pass@1", pass_at_k: `pass@${k}`, pass_all_k: `pass^${k}` } : { pass_at_1: "pass@1" },
  );
  const extras = Object.entries({
    "#Mean score": (arm) => arms.some((other) => other.has_partial_credit) && renderMeanScore(arm),
    "#Passed": (arm) => `${formatCount(arm.passed)} of ${formatCount(arm.passed + arm.failed)}`,
    "#Errors": (arm) => formatCount(arm.errors),
    "#Cost": (arm) => formatCost(arm) ?? "unknown",
    "#Per pass": (arm) => (arm.passed || arm.cost == null ? formatDollars(arm.cost_per_success) : "no pass"),
    "#Tokens": (arm) => arm.tokens && `${arm.uncounted ? "≥ " : ""}${formatCount(arm.tokens)}`,
    "#Median time": (arm) => formatDuration(arm.median_seconds),
  }).filter(([, value]) => arms.some(value));
  const lines = arms.map((arm) => [
    h("div", h("strong", arm.label), h("small.subtitle", arm.versions.join(", "))),
    ...rates.map(([name]) => renderRate(arm[name], arm.intervals[name], arm.bounds[name])),
    ...extras.map(([, value]) => value(arm) || "unknown"),
  ]);
  const explanation =
    k > 1 ? `pass@${k} is the chance that any of ${k} trials passes, and pass^${k} that all do. ` : "";
  const hasAny = (field) => arms.some((arm) => Object.keys(arm[field]).length);
  const notes = [
    hasAny("intervals") && "Under each rate is its 95% interval. ",
    hasAny("bounds") && "A rate is unknown when a case has too few graded trials, and then has its bounds instead.",
  ];
  return [
    renderTable(["Arm", ...rates.map(([, label]) => label), ...extras.map(([label]) => label)], lines),
    h("p.hint", explanation, notes),
  ];
}

/** Render `field`, which maps names to numbers, as a table with a column per arm. */
export function renderByArm(title, column, arms, field, name = (text) => text, missing = "") {
  const names = [...new Set(arms.flatMap((arm) => Object.keys(arm[field])))];
  const value = (arm, key) => (Object.hasOwn(arm[field], key) ? formatValue(arm[field][key]) : missing);
  const lines = names.map((key) => [name(key), ...arms.map((arm) => value(arm, key))]);
  return (
    lines.length > 0 &&
    renderSection(title, renderTable([column, ...arms.map((arm) => `#${arm.label}`)], lines, "compact"))
  );
}

export function renderSettings({ results, settings: shared, arm_settings }) {
  const renderEntries = (entries) =>
    renderFields(Object.entries(entries).map(([name, value]) => [name, renderSetting(value)]));
  const arms = arm_settings.map(
    (own, index) => Object.keys(own).length > 0 && [h("h3", results.arms[index].label), renderEntries(own)],
  );
  return renderSection("What was tested", h("div.panel.padded.settings", renderEntries(shared), arms));
}
