// The plots of one run: pass rate against cost, the distribution of scores, and the evidence of an early stop.
import { h, renderSection } from "../common/dom.js";
import {
  formatCount,
  formatDollars,
  formatPercent,
  formatRate,
  formatScore,
  formatValue,
  pluralize,
} from "../common/format.js";
import { getArmStyles } from "../common/preferences.js";
import { createCanvas, renderFigure, renderPlotArea } from "./chart.js";

const SCORE_BIN_COUNT = 10;
// Leaves room to the right of the most expensive arm.
const COST_AXIS_MARGIN = 1.1;

const renderAxis = (start, title, end) => h("div.dates", h("small", start), h("small", title), h("small", end));

export function renderCostPlot(arms) {
  const getCost = (arm) => (arm.cost == null ? null : arm.cost / (arm.passed + arm.failed + arm.errors));
  const isPlotted = (arm) => getCost(arm) != null && arm.pass_at_1 != null;
  const maxCost = COST_AXIS_MARGIN * Math.max(...arms.filter(isPlotted).map(getCost));
  if (arms.length < 2 || !(maxCost > 0)) return null;
  const styles = getArmStyles(arms.map((arm) => arm.label));
  const describeArm = (arm) =>
    `${arm.label}: ${formatRate(arm) ?? "unknown rate"}, ${formatDollars(getCost(arm)) ?? "unknown cost"}`;
  const canvas = createCanvas();
  const dots = arms.map((arm, index) => {
    if (!isPlotted(arm)) return null;
    const [x, { color }] = [(100 * getCost(arm)) / maxCost, styles[index]];
    const [y1, y2] = (arm.intervals.pass_at_1 ?? [arm.pass_at_1, arm.pass_at_1]).map((rate) => 100 - 100 * rate);
    canvas.append(h(`line.bounds.${color}`, { x1: x, x2: x, y1, y2 }));
    return h(`span.dot.${color}`, { title: describeArm(arm), "--x": `${x}%`, "--y": `${100 - 100 * arm.pass_at_1}%` });
  });
  return renderFigure(
    ["Pass rate against cost", "pass@1, with its 95% interval"],
    renderPlotArea("rates", "0%", "100%", canvas, dots),
    renderAxis(formatDollars(0), "Cost per trial", formatDollars(maxCost)),
    h(
      "p.legend",
      arms.map((arm, index) => h("span", h(`i.swatch.${styles[index].color}`), describeArm(arm))),
    ),
  );
}

export function renderScoreHistogram(arms, scoreCounts) {
  if (!arms.some((arm) => arm.has_partial_credit)) return null;
  const styles = getArmStyles(arms.map((arm) => arm.label));
  const shares = scoreCounts.map((counts) =>
    counts.map((count) => count && count / counts.reduce((sum, n) => sum + n)),
  );
  const maxShare = Math.max(...shares.flat());
  const bins = scoreCounts[0].map((_, bin) => {
    const [low, high] = [bin, bin + 1].map((edge) => edge / SCORE_BIN_COUNT);
    const range = bin === SCORE_BIN_COUNT ? "1" : `${low} to under ${high}`;
    const bars = arms.map((arm, index) => {
      const title = `${arm.label}: ${pluralize(scoreCounts[index][bin], "trial")} scored ${range}`;
      return h(`i.${styles[index].color}`, { role: "img", title, "--share": shares[index][bin] / maxShare });
    });
    return h("div.bin", bars, h("small", low));
  });
  const describeArm = (arm) => `${arm.label}: mean ${formatScore(arm.mean_score)}`;
  return renderFigure(
    ["Scores", "Share of each arm's trials"],
    renderPlotArea("rates.histogram", "0%", formatPercent(maxShare), bins),
    h(
      "p.legend",
      arms.map((arm, index) => h("span", h(`i.swatch.${styles[index].color}`), describeArm(arm))),
    ),
  );
}

/** Plot the e-values of `test` on a logarithmic axis, with the thresholds that decide it. */
function renderEvidencePlot(test, arms) {
  const sides = { better: "pass", worse: "fail" };
  const points = [{ pairs: 0, better: 1, worse: 1 }, ...test.trajectory];
  const thresholds = Object.keys(sides)
    .map((side) => test[`${side}_threshold`])
    .filter(Boolean);
  const [minValue, maxValue] = [0.1, 10 ** Math.ceil(Math.log10(1.2 * Math.max(1, ...thresholds)))];
  const toY = (value) =>
    (100 * Math.log(maxValue / Math.min(Math.max(value ?? maxValue, minValue), maxValue))) /
    Math.log(maxValue / minValue);
  const [canvas, maxPairs] = [createCanvas(), Math.max(points.at(-1).pairs, 1)];
  const legend = Object.entries(sides).map(([side, variant]) => {
    const threshold = test[`${side}_threshold`];
    const path = points.map((point) => `${(100 * point.pairs) / maxPairs},${toY(point[side])}`).join(" ");
    canvas.append(h(`polyline.evidence.${variant}`, { points: path }));
    if (threshold)
      canvas.append(h(`line.evidence.threshold.${variant}`, { x2: 100, y1: toY(threshold), y2: toY(threshold) }));
    const text = `${side}: ${formatValue(points.at(-1)[side])}${threshold ? `, decides at ${formatValue(threshold)}` : ""}`;
    return h("span", h(`i.swatch.evidence.${variant}`), text);
  });
  const control = test.baseline ? "the baseline" : arms[test.against].label;
  return renderFigure(
    [`${arms[test.arm].label} against ${control}: ${test.decision}`, "e-value, log scale"],
    renderPlotArea("rates", minValue, formatCount(maxValue), canvas),
    renderAxis(0, `Pairs of trials, by ${test.measure.replace("_", " ")}`, formatCount(maxPairs)),
    h("p.legend", legend),
    h("p.hint", test.reading),
  );
}

export function renderEarlyStop({ sequential_tests, stopped_early, arms, trials }, plannedTrials) {
  if (!sequential_tests.length) return null;
  const summary = stopped_early
    ? `Stopped after ${formatCount(trials)} of ${pluralize(plannedTrials, "planned trial")}.`
    : "No planned trial was left out.";
  return renderSection(
    "Early stop",
    h(
      "div.charts",
      sequential_tests.map((test) => renderEvidencePlot(test, arms)),
    ),
    h("p.hint", `${summary} A comparison is decided when the evidence for one side reaches its dashed line.`),
  );
}
