// A trial's diff, cli.log, model calls, requested hosts and stderr.
import { h } from "../common/dom.js";
import { formatCommand, formatCount, formatDollars, formatDuration } from "../common/format.js";
import { createList, createPageSource } from "../common/list.js";
import { highlightText, renderExcerpt, renderText } from "../common/text.js";

const PATCH_TAGS = { "+": "ins", "-": "del", "@": "span.hunk" };
const MAX_EXPANDED_FILES = 12;

const renderPatch = (patch, query) =>
  patch.split("\n").map((line) => h(PATCH_TAGS[line[0]] ?? "span", highlightText(line, query)));

/** Write control characters in caret notation, such as ^M for the CR of a CRLF, since a change may consist of them. */
const revealControls = (patch) =>
  patch.replace(/[\x00-\x08\x0b-\x1f]/g, (character) => `^${String.fromCharCode(0x40 + character.charCodeAt(0))}`);

export function renderFile(file, query, isOpen, prefix) {
  const title = [
    prefix,
    h("code", highlightText(file.path, query)),
    h("span.badge", file.change),
    file.patch && [h("span.plus", `+${formatCount(file.added)}`), h("span.minus", `−${formatCount(file.removed)}`)],
    file.note && h("small", file.note),
  ];
  if (!file.patch) return h("div.file", h("div.summary", title));
  const patch = renderText(revealControls(file.patch), { query, lines: 80, spec: "pre.patch", render: renderPatch });
  return h("details.file", { open: isOpen ? "" : null }, h("summary", title), patch);
}

const renderPart = (run, trial, part, options) =>
  createList({ pages: createPageSource("trial", run, trial, part), ...options }).ready;

export const renderChanges = (run, trial) =>
  renderPart(run, trial, "changes", {
    render: (files, query) =>
      h(
        "div.panel",
        files.map((file, index) => renderFile(file, query, index < MAX_EXPANDED_FILES)),
      ),
    text: (file) => `${file.path}\n${file.patch}`,
    noun: "files",
    empty: "The agent changed no file.",
  });

const formatCall = (call) => formatCommand([call.tool, ...call.args]);

export const renderCalls = (run, trial) =>
  renderPart(run, trial, "calls", {
    columns: ["Command", "Called by", "Directory", "Time (UTC)"],
    renderCells: (call, query) => [
      renderText(formatCall(call), { query, lines: 4 }),
      call.caller,
      h("span.id", call.cwd),
      call.time.slice(11, 19),
    ],
    text: (call) => `${formatCall(call)}\n${call.caller}\n${call.cwd}`,
    noun: "calls",
    size: 100,
  });

const formatCallStatus = (call) => [...call.retried_statuses, call.status ?? "no response"].join(" → ");

const getCallError = (call) => call.error ?? (call.cancelled ? "cancelled" : "");

const formatTokens = (call, name) => (call.usage ? formatCount(call.usage[name]) : "unknown");

export const renderModelCalls = (run, trial) =>
  renderPart(run, trial, "model_calls", {
    columns: [
      "Time (UTC)",
      "Model",
      "Status",
      "#Input",
      "#Cache read",
      "#Cache write",
      "#Output",
      "#Cost",
      "#Duration",
      "#Waited",
    ],
    renderCells: (call, query) => [
      call.started.slice(11, 19),
      [highlightText(call.model ?? "unknown", query), h("small.subtitle", highlightText(call.host + call.path, query))],
      [
        highlightText(formatCallStatus(call), query),
        h("small.subtitle.error-text", renderExcerpt(getCallError(call), query)),
      ],
      ...["input", "cache_read", "cache_write", "output"].map((name) => formatTokens(call, name)),
      formatDollars(call.cost) ?? "unknown",
      formatDuration(call.seconds),
      formatDuration(call.wait_seconds),
    ],
    text: (call) => [call.model, call.host + call.path, formatCallStatus(call), getCallError(call)].join("\n"),
    noun: "calls",
    size: 100,
    filters: {
      Failed: (call) => !(call.status < 400 && call.status) || getCallError(call),
      Waited: (call) => call.wait_seconds > 0,
    },
  });

export const renderHosts = (run, trial) =>
  renderPart(run, trial, "hosts", {
    columns: ["Host", "Outcome", "Why", "#Times"],
    renderCells: (host, query) => [
      h("code", highlightText(`${host.host}:${host.port}`, query)),
      host.allowed ? h("span.badge", "Allowed") : h("span.badge.fail", "✕ Blocked"),
      host.reason,
      formatCount(host.times),
    ],
    text: (host) => `${host.host}:${host.port}\n${host.reason}`,
    noun: "hosts",
  });

export const renderStderr = (run, trial) =>
  renderPart(run, trial, "stderr", {
    render: (lines, query) =>
      h(
        "div.panel.padded",
        lines.map((line) => renderText(line, { query })),
      ),
    text: (line) => line,
    noun: "lines",
    size: 200,
  });
