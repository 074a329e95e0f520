// The transcript timeline. An entry is an event, or a tool call with its result. Each event has a permalink.
import { h } from "../common/dom.js";
import { createList, createPageSource } from "../common/list.js";
import { buildTrialUrl, getRoute } from "../common/route.js";
import { renderText } from "../common/text.js";

const EVENT_LABELS = {
  message: "Agent",
  answer: "Answer",
  thinking: "Thinking",
  tool_result: "Result",
  error: "Error",
};
const PROSE_KINDS = new Set(["message", "answer", "thinking"]);
const MAX_INDENT_DEPTH = 4;

const listEvents = (entry) => (entry.result ? [entry, entry.result] : [entry]);

const isFailure = (entry) => listEvents(entry).some((event) => event.failed);

export const getEntryText = (entry) => [entry.tool ?? "", ...listEvents(entry).map((event) => event.text)].join("\n");

function getEventLabel({ kind, tool, failed, depth }) {
  if (kind === "tool_call") return tool || "Tool";
  if (kind === "tool_result" && failed) return "✕ Failed";
  return kind === "message" && depth ? "Subagent" : EVENT_LABELS[kind];
}

function renderEventText(event, query, isRepeat) {
  if (isRepeat) return h("small", "the message above");
  if (!event.text.trim() && event.kind !== "text") return h("small", "no output");
  const spec = PROSE_KINDS.has(event.kind) ? "p.prose" : event.is_command ? "pre.command" : "pre";
  return renderText(event.text, { query, spec, lines: event.kind === "tool_result" ? 8 : 14, hasTail: event.failed });
}

/** `onSelect(click, index)` handles a click on an event's number. `isRepeat` marks an answer that repeats a message. */
export function renderEntry(run, trial, entry, { query, isRepeat, onSelect }) {
  const renderEvent = (event) => {
    const { index, lines, kind, failed } = event;
    const [href, label] = [buildTrialUrl(run, trial, { event: index }), getEventLabel(event)];
    const link = { href, title: `Transcript line ${lines[1]}`, "aria-label": `Event ${index}` };
    return h(
      `div.event.${kind}${failed ? ".failed" : ""}`,
      { "data-index": index },
      h("a.number", { ...link, onclick: (click) => onSelect?.(click, index) }, index),
      label && h("span.event-label", label),
      h("div", renderEventText(event, query, isRepeat)),
    );
  };
  const nesting = { "aria-level": entry.depth + 1, "--depth": Math.min(entry.depth, MAX_INDENT_DEPTH) };
  return h(entry.depth ? "li.entry.nested" : "li.entry", nesting, listEvents(entry).map(renderEvent));
}

/** Return the event of `entry` that the URL names: by its index, or by the line that a grader cited. */
function findRequestedEvent(entry, { event: index, line }) {
  return listEvents(entry).find((event) =>
    index ? event.index === Number(index) : event.lines[0] <= line && line <= event.lines[1],
  );
}

export async function renderTranscript(run, trial, isRunning) {
  // While a trial runs, an unchanged entry keeps its element, and so its expanded text.
  let elements = new Map();

  function renderEntries(entries, query) {
    const previous = elements;
    elements = new Map();
    for (const [position, entry] of entries.entries()) {
      const key = JSON.stringify([
        query,
        entry.kind,
        listEvents(entry).map((event) => [event.index, event.text.length]),
      ]);
      const isRepeat = entry.kind === "answer" && entry.text === entries[position - 1]?.text;
      elements.set(key, previous.get(key) ?? renderEntry(run, trial, entry, { query, isRepeat, onSelect }));
    }
    const timeline = h("ol.timeline.panel", [...elements.values()]);
    const { parameters } = getRoute();
    const requested = entries.map((entry) => findRequestedEvent(entry, parameters)).find(Boolean);
    timeline.querySelector("[aria-current]")?.removeAttribute("aria-current");
    if (requested) timeline.querySelector(`[data-index="${requested.index}"]`).setAttribute("aria-current", "true");
    return timeline;
  }

  function focusRequestedEvent(block) {
    const event = list.querySelector("[aria-current]");
    event?.querySelector(".number").focus({ preventScroll: true });
    event?.scrollIntoView({ block });
  }

  async function onSelect(click, index) {
    if (click.ctrlKey || click.metaKey || click.shiftKey || click.altKey) return;
    click.preventDefault();
    const { q, show } = getRoute().parameters;
    history.pushState(null, "", buildTrialUrl(run, trial, { event: index }));
    await list.showItem((entry) => findRequestedEvent(entry, { event: index }));
    if (list.querySelector(".number:focus")) focusRequestedEvent(q || show ? "center" : "nearest");
  }

  const { parameters } = getRoute();
  const list = createList({
    pages: createPageSource("trial", run, trial, "transcript"),
    render: renderEntries,
    text: getEntryText,
    noun: "events",
    size: 200,
    initialPosition: isRunning ? "last" : 0,
    empty: isRunning ? "The agent has printed nothing yet." : "The agent printed nothing.",
    target: parameters.event || parameters.line ? (entry) => findRequestedEvent(entry, parameters) : null,
    filters: {
      "Went wrong": isFailure,
      "Tool calls": (entry) => entry.kind === "tool_call",
      Messages: (entry) => PROSE_KINDS.has(entry.kind),
    },
  });
  await list.ready;
  requestAnimationFrame(() => focusRequestedEvent("center"));
  return list;
}
