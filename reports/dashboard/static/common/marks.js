// Status indicators. Each status has a distinct symbol and shape as well as a colour.
import { h } from "./dom.js";
import { formatCount, formatDuration, formatPercent, formatScore } from "./format.js";
import { buildTrialUrl } from "./route.js";

const SYMBOLS = { pass: "✓", fail: "✕", error: "!", pending: "" };
const STATUS_LABELS = { pass: "Passed", fail: "Failed", error: "Error", pending: "Not done" };

const toStatus = (status) => (Object.hasOwn(SYMBOLS, status) ? status : "pending");

export function renderSymbol(value) {
  const status = toStatus(value);
  return h(`span.mark.${status}`, { role: "img", "aria-label": STATUS_LABELS[status] }, SYMBOLS[status]);
}

export const renderStatus = (status) =>
  status === "running"
    ? h("span.badge.live", "Running")
    : h(`span.badge.${toStatus(status)}`, `${SYMBOLS[toStatus(status)]} ${STATUS_LABELS[toStatus(status)]}`.trim());

export const renderMarks = (run, marks, current, buildHref = (trial) => buildTrialUrl(run, trial)) =>
  marks.map((mark) => renderMark(mark, mark?.[0] === current, buildHref));

function renderMark(mark, isCurrent, buildHref) {
  if (!mark) return renderSymbol("pending");
  const [trial, status, reason, score] = mark;
  const title = `${STATUS_LABELS[status]}: ${trial}${score == null ? "" : `, score ${formatScore(score)}`}${reason && `\n${reason}`}`;
  const aria = { "aria-label": title, "aria-current": isCurrent ? "page" : null };
  return h(`a.mark.${status}`, { href: buildHref(trial), title, ...aria }, SYMBOLS[status]);
}

export const renderLegend = () =>
  h(
    "p.legend",
    Object.keys(SYMBOLS).map((status) => h("span", renderSymbol(status), STATUS_LABELS[status])),
  );

export const isUnfinished = ({ state }) => state === "running" || state === "incomplete";

export function renderBadges(card) {
  const variant = { running: "live", damaged: "fail", finished: null }[card.state];
  return [
    card.state !== "finished" && h(`span.badge.${variant ?? "error"}`, card.state),
    card.kind === "calibration" && h("span.badge", "calibration"),
    card.regrade_of && h("span.badge", "regrade"),
    card.stopped_early && h("span.badge", "stopped early"),
  ];
}

export function renderProgress(card) {
  const done = card.passed + card.failed + card.errors;
  const parts = { pass: card.passed, fail: card.failed, error: card.errors };
  const slices = Object.entries(parts).map(([status, trials]) =>
    h(`i.${status}`, { "--share": trials / (card.trials || 1) }),
  );
  const labels = [
    `${formatCount(card.passed)} passed`,
    `${formatCount(card.failed)} failed`,
    card.errors && `${formatCount(card.errors)} errored`,
  ];
  if (done < card.trials) labels.unshift(`${formatCount(done)} of ${formatCount(card.trials)} done`);
  if (card.seconds_left) labels.push(`about ${formatDuration(card.seconds_left)} left`);
  const phrases = labels.filter(Boolean).map((phrase, index) => [index > 0 && " · ", h("span", phrase)]);
  const aria = {
    role: "progressbar",
    "aria-label": "Trials done",
    "aria-valuenow": done,
    "aria-valuemax": card.trials,
  };
  return h("div.progress", h("div.bar", aria, slices), h("small", phrases));
}

/** Render `rate` with its 95% `interval`, or with its `bounds` if it is unknown. */
export function renderRate(rate, interval, bounds) {
  const range = interval ?? bounds;
  const gauge = h(
    "div.gauge",
    range && h("i.range", { "--low": range[0], "--high": range[1] }),
    rate != null && h("i.point", { "--value": rate }),
  );
  const labels = range && `${rate == null ? "within " : ""}${range.map(formatPercent).join(" to ")}`;
  return h("div.rate", h("strong", rate == null ? "unknown" : formatPercent(rate)), gauge, h("small", labels));
}
