import { h } from "./dom.js";
export const formatCount = (number) => number.toLocaleString("en-US");

export const pluralize = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Round the exact value half to even, as the terminal reports do: 1/16 is 6.2% in both. */
function createRounder(digits) {
  const { format } = new Intl.NumberFormat("en-US", { roundingMode: "halfEven", ...digits });
  return (number) => format(number.toFixed(60));
}

const roundTo = (maxDigits, minDigits = maxDigits) =>
  createRounder({ minimumFractionDigits: minDigits, maximumFractionDigits: maxDigits });

const [toWhole, toTenths, toCents, toThousandths, toFourDecimals] = [
  roundTo(0),
  roundTo(1, 0),
  roundTo(2),
  roundTo(3),
  roundTo(4),
];
const toFourDigits = createRounder({ maximumSignificantDigits: 4 });

export function formatValue(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return value ?? "unknown";
  return Math.abs(value) < 1000 ? toFourDigits(value) : toWhole(value);
}

/** Format `rate` as a percentage that rounds to 0% or 100% only if it is exactly that. */
export function formatPercent(rate) {
  if (rate > 0 && rate < 0.0005) return "<0.1%";
  if (rate < 1 && rate >= 0.9995) return ">99.9%";
  return `${toTenths(rate * 100)}%`;
}

/** Format an arm's pass@1, or its bounds if it is unknown. */
export const formatRate = ({ pass_at_1, bounds }) =>
  pass_at_1 != null ? formatPercent(pass_at_1) : bounds?.map(formatPercent).join(" to ");

export const formatPoints = (change) =>
  `${change < 0 ? "−" : change > 0 ? "+" : ""}${toTenths(Math.abs(change) * 100)}`;

export function formatDollars(cost) {
  if (cost == null) return null;
  if (cost > 0 && cost < 0.0001) return "<$0.0001";
  return `$${cost > 0 && cost < 0.1 ? toFourDecimals(cost) : toCents(cost)}`;
}

/** Format `cost`, or the lower bound `known_cost` if some trials reported no cost. */
export const formatCost = ({ cost, known_cost }) =>
  formatDollars(cost) ?? (known_cost ? `≥ ${formatDollars(known_cost)}` : null);

/** Format the cost of a run. It is absent, not unknown, until a trial has ended. */
export const formatCardCost = (card) =>
  formatCost(card) ?? (card.passed + card.failed + card.errors ? "unknown" : null);

export const formatScore = (score) => (score == null ? "unknown" : toThousandths(score));

export function formatDuration(seconds) {
  if (seconds == null) return null;
  if (seconds < 59.5) return `${Number(seconds.toPrecision(2))}s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes}m ${whole % 60}s` : `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

export function formatBytes(size) {
  if (size < 1000) return `${size} B`;
  return size < 1e6 ? `${(size / 1e3).toFixed(1)} kB` : `${(size / 1e6).toFixed(1)} MB`;
}

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const formatTime = (time) => (time ? TIME_FORMAT.format(new Date(time)) : null);

export const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength)}…` : text);

/** Truncate two strings starting near their first difference, so that the results differ. */
export function truncateAtDifference(texts, maxLength) {
  let prefixLength = 0;
  while (prefixLength < texts[0].length && texts[0][prefixLength] === texts[1][prefixLength]) prefixLength++;
  const start = texts.some((text) => text.length > maxLength) ? Math.max(prefixLength - 20, 0) : 0;
  return texts.map((text) => (start ? "…" : "") + truncateText(text.slice(start), maxLength));
}

export const toText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

/** Quote and join `words` as a shell command line. */
export function formatCommand(words) {
  return words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}
