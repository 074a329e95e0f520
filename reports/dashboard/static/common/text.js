// Rendering of long text: collapsed, with search matches highlighted.
import { h, sanitizeText, updateChildren } from "./dom.js";
import { formatCount, pluralize } from "./format.js";

const MAX_HIGHLIGHTS = 2000;
const MAX_MATCH_RANGES = 200;
const CHARACTERS_PER_LINE = 160;
const LINES_PER_EXPANSION = 1000;

const escapeCharacter = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
const toLiteralPattern = (query) => new RegExp(query.replace(/[^\w\s]/gu, escapeCharacter), "giu");

export function highlightText(text, query) {
  if (!query) return text;
  const pieces = [];
  let end = 0;
  for (const found of text.matchAll(toLiteralPattern(query))) {
    pieces.push([text.slice(end, found.index), h("mark", found[0])]);
    end = found.index + found[0].length;
    if (pieces.length === MAX_HIGHLIGHTS) break;
  }
  return [pieces, text.slice(end)];
}

/** Return the offset `lineCount` lines after `start`. A long line counts as several. */
const findRangeEnd = (text, start, lineCount) =>
  start +
  text
    .slice(start, start + lineCount * CHARACTERS_PER_LINE)
    .split("\n", lineCount)
    .join("\n").length;

/** Return the offset `lineCount` lines before `end`. */
const findRangeStart = (text, end, lineCount) =>
  end -
  text
    .slice(Math.max(end - lineCount * CHARACTERS_PER_LINE, 0), end)
    .split("\n")
    .slice(-lineCount)
    .join("\n").length;

/** Return `ranges` in order, joining those that overlap or have only a line break between them. */
function mergeRanges(ranges) {
  const merged = [];
  for (const [start, end] of ranges.toSorted((a, b) => a[0] - b[0])) {
    if (merged.length && start <= merged.at(-1)[1] + 1) merged.at(-1)[1] = Math.max(merged.at(-1)[1], end);
    else merged.push([start, end]);
  }
  return merged;
}

/**
 * Render the first `lines` lines of `raw`, each match of `query`, and with `hasTail` its last `lines` lines.
 * Each omitted part has a button that expands it.
 */
export function renderText(
  raw,
  { query = "", lines = 14, hasTail = false, spec = "pre", render = highlightText } = {},
) {
  const text = sanitizeText(raw).trimEnd();
  const block = h("div.collapsible");
  const iterMatches = (part) => (query ? part.matchAll(toLiteralPattern(query)) : [].values());
  let ranges = [[0, findRangeEnd(text, 0, lines)]];
  if (hasTail) ranges.push([findRangeStart(text, text.length, lines), text.length]);
  for (const { index } of iterMatches(text).take(MAX_MATCH_RANGES))
    ranges.push([findRangeStart(text, index, 2), findRangeEnd(text, index + query.length, 2)]);

  function renderGap(start, end) {
    const matchCount = iterMatches(text.slice(start, end)).reduce((count) => count + 1, 0);
    const matches = matchCount ? `, ${formatCount(matchCount)} more found` : "";
    const onclick = () => {
      ranges.push([start, findRangeEnd(text, start, LINES_PER_EXPANSION)]);
      renderRanges();
    };
    return h(
      "button.more",
      { "data-id": end, onclick },
      `Show more (${pluralize(end - start, "character")}${matches})`,
    );
  }

  function renderRanges() {
    ranges = mergeRanges(ranges);
    const parts = ranges.map(([start, end], index) => [
      h(spec, render(text.slice(start, end), query)),
      end < text.length && renderGap(end, ranges[index + 1]?.[0] ?? text.length),
    ]);
    return updateChildren(block, parts);
  }
  return renderRanges();
}

/** Render a one-line excerpt of `raw` around the match of `query`. */
export function renderExcerpt(raw, query, maxLength = 120) {
  const text = sanitizeText(raw);
  const start = query ? Math.max(text.search(toLiteralPattern(query)) - 40, 0) : 0;
  const end = start + maxLength;
  return [start > 0 && "…", highlightText(text.slice(start, end), query), end < text.length && "…"];
}
