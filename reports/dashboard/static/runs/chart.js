// Charts of each suite's pass rate and cost across runs, and the parts that all plots share.
import { h } from "../common/dom.js";
import { formatCost, formatDollars, formatPercent, formatRate, formatTime, pluralize } from "../common/format.js";
import { getArmStyles } from "../common/preferences.js";
import { buildUrl } from "../common/route.js";

const MAX_SUITES = 6;
const MAX_ARMS = 5;
const MAX_DOTS = 60;
// The line passes through an unknown rate if its bounds are at most this wide. Wider bounds render only as a bar.
const MAX_BOUNDS_WIDTH = 0.1;

/** Coordinates are percentages, so that a plot scales to any width without scaling its text. */
export const createCanvas = () =>
  h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" });

export const renderPlotArea = (style, minLabel, maxLabel, ...content) =>
  h(`div.plot.${style}`, h("div.axis", h("span", maxLabel), h("span", minLabel)), h("div.area", content));

export const renderFigure = ([title, subtitle], ...content) =>
  h("figure.panel", h("figcaption", h("strong", title), h("small", subtitle)), content);

function renderPlot(style, cards, series, maxValue, format) {
  const toX = (index) => (cards.length > 1 ? (100 * index) / (cards.length - 1) : 50);
  const toY = (value) => 100 - (100 * value) / maxValue;
  const lines = createCanvas();
  const getPoints = (values) => values.map((value, index) => [index, value]).filter(([, value]) => value != null);
  const toPath = (points) => points.map(([index, value]) => `${toX(index)},${toY(value)}`).join(" ");
  // If each run has one arm, a faint line connects the runs across a change of agent or model.
  const byRun = cards.map((_, index) => series.map(({ values }) => values[index]).filter((value) => value != null));
  if (byRun.every((values) => values.length < 2))
    lines.append(h("polyline.trend", { points: toPath(getPoints(byRun.map(([value]) => value))) }));
  const dots = series.map(({ label, values, labels, bounds = [], color, dashes }) => {
    for (const [index, [low, high]] of getPoints(bounds))
      lines.append(h(`line.bounds.${color}`, { x1: toX(index), x2: toX(index), y1: toY(low), y2: toY(high) }));
    const points = getPoints(values);
    lines.append(h(`polyline.${color}`, { points: toPath(points), "stroke-dasharray": dashes }));
    return points.slice(points.length > MAX_DOTS ? -1 : 0).map(([index, value]) => {
      const title = `${label}: ${labels[index]}\n${formatTime(cards[index].created)}`;
      const position = { "--x": `${toX(index)}%`, "--y": `${toY(value)}%` };
      const href = buildUrl(["run", cards[index].run]);
      return h(`a.dot.${color}`, { href, title, "aria-label": title, tabindex: -1, ...position });
    });
  });
  return renderPlotArea(style, format(0), format(maxValue), lines, dots);
}

const getMidpoint = ([low, high]) => (high - low <= MAX_BOUNDS_WIDTH ? (low + high) / 2 : null);

function renderChart(name, newestFirst) {
  const cards = newestFirst.toReversed();
  const labels = [...new Set(newestFirst.flatMap((card) => card.arms.map((arm) => arm.label)))];
  const styles = getArmStyles(labels.slice(0, MAX_ARMS));
  const rates = labels.slice(0, MAX_ARMS).map((label, index) => {
    const arms = cards.map((card) => card.arms.find((arm) => arm.label === label));
    const values = arms.map((arm) => arm?.pass_at_1 ?? (arm?.bounds && getMidpoint(arm.bounds)));
    return {
      ...styles[index],
      label,
      values,
      labels: arms.map((arm) => arm && formatRate(arm)),
      bounds: arms.map((arm) => arm?.bounds),
    };
  });
  const costs = cards.map((card) => card.cost ?? (card.known_cost || null));
  const isPartial = cards.some((card) => card.cost == null && card.known_cost);
  const costSeries = { label: "Cost", color: "neutral", values: costs, labels: cards.map(formatCost) };
  const maxCost = costs.reduce((maximum, cost) => Math.max(maximum, cost ?? 0), 0);
  const renderSwatch = ({ color, dashes }) =>
    h("svg", { width: 20, height: 8 }, h(`line.${color}`, { x2: 20, y1: 4, y2: 4, "stroke-dasharray": dashes }));
  return renderFigure(
    [h("a", { href: buildUrl([], { suite: name }) }, name), `pass@1 over ${pluralize(cards.length, "run")}`],
    renderPlot("rates", cards, rates, 1, formatPercent),
    maxCost > 0 && [
      h("small.caption", isPartial ? "Cost of a run, as far as it is known" : "Cost of a run"),
      renderPlot("costs", cards, [costSeries], maxCost, formatDollars),
    ],
    h("div.dates", h("small", formatTime(cards[0].created)), h("small", formatTime(cards.at(-1).created))),
    h(
      "p.legend",
      rates.map((series) => h("span", renderSwatch(series), series.label)),
      labels.length > MAX_ARMS && `and ${labels.length - MAX_ARMS} more`,
    ),
  );
}

export function renderCharts(cards) {
  const finished = cards.filter((card) => card.state === "finished" && card.kind !== "calibration");
  const charted = [...Map.groupBy(finished, (card) => card.name)].filter(([, runs]) => runs.length > 1);
  return [
    h(
      "div.charts",
      charted.slice(0, MAX_SUITES).map(([name, runs]) => renderChart(name, runs)),
    ),
    charted.length > MAX_SUITES &&
      h("p.hint", `Search for a suite to see its chart; ${charted.length - MAX_SUITES} more have one.`),
  ];
}
