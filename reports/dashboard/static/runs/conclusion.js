// The conclusion of a run or a comparison. Every sentence and decision comes from its document.
import { h, renderFields, renderNotice, renderSection } from "../common/dom.js";
import { formatCount, pluralize } from "../common/format.js";
import { buildCompareUrl, buildTrialUrl } from "../common/route.js";
import { canCompare } from "../common/source.js";

const DECISION_BADGES = { better: ["pass", "▲ Better"], worse: ["fail", "▼ Worse"], undecided: ["plain", "Undecided"] };

export const getGateVariant = (exitCode) => ["pass", "fail"][exitCode] ?? "error";

export function renderGate({ exit_code, headline, reasons, rule }) {
  return h(
    `div.gate.${getGateVariant(exit_code)}`,
    h("strong", headline),
    reasons.length > 0 &&
      h(
        "ul",
        reasons.map((reason) => h("li", reason)),
      ),
    h("small", `Rule: ${rule}.`),
  );
}

export function renderConclusion(conclusion, link) {
  const [variant, label] = DECISION_BADGES[conclusion.decision];
  return h(
    "div.conclusion",
    h("div.line", h(`span.badge.${variant}`, label), h("strong", conclusion.headline), link && h("span.end", link)),
    conclusion.note && h("p.hint", conclusion.note),
    renderFields([
      ["pass@1", conclusion.pass_rate],
      ["Score", conclusion.score],
      ["Cost per trial", conclusion.cost],
      ["Time per trial", conclusion.time],
    ]),
  );
}

export function renderRunConclusion({ results, conclusions, is_baseline_stored }) {
  const { run, gate, effects } = results;
  const renderEffect = ({ against, arm, cases }, index) => {
    const pair = `${against}-${arm}`;
    const link =
      cases > 0 &&
      canCompare(run, run, pair) &&
      h("a", { href: buildCompareUrl(run, run, pair) }, pluralize(cases, "case"));
    return renderConclusion(conclusions[index], link);
  };
  const renderBaselineLink = () =>
    is_baseline_stored && canCompare(gate.baseline, run)
      ? h("a", { href: buildCompareUrl(gate.baseline, run) }, "Compare with the baseline")
      : h("small.id", gate.baseline);
  const items = [
    ...gate.conclusions.map((item) => renderConclusion(item, renderBaselineLink())),
    ...effects.map(renderEffect),
  ];
  const intervals =
    items.length > 1 || conclusions[0]?.score ? "intervals, widened for the number of comparisons" : "the 95% interval";
  return renderSection(
    results.state === "running" ? "Conclusion so far" : "Conclusion",
    h("div.panel.conclusions", renderGate(gate), items),
    items.length > 0 && h("p.hint", `Each arm minus its control, paired by case. In brackets: ${intervals}.`),
  );
}

export function renderCalibration({ run, trials, passed, failed }, mismatches) {
  const lines = mismatches.map(([trial, problem]) =>
    h("p", h("a", { href: buildTrialUrl(run, trial) }, trial), `: ${problem}`),
  );
  const ungraded = trials - passed - failed;
  const [variant, verdict] = lines.length
    ? ["fail", `${pluralize(lines.length, "solution")} did not fare as the task says.`]
    : ungraded
      ? ["error", `Not proven: ${formatCount(ungraded)} of ${pluralize(trials, "solution")} went ungraded.`]
      : ["plain", "Every solution fared as its task says."];
  return renderNotice(
    variant,
    h("strong", verdict),
    " In a calibration, noop and the shortcuts are meant to fail.",
    lines,
  );
}
