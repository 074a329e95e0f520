// The trial view: grader results, then evidence.
import { renderCopyableCommand } from "../common/commands.js";
import {
  h,
  renderFields,
  renderNotice,
  renderSection,
  renderTable,
  setChildren,
  sleep,
  updateChildren,
  waitForPointerRelease,
} from "../common/dom.js";
import {
  formatBytes,
  formatCommand,
  formatCount,
  formatDollars,
  formatDuration,
  formatScore,
  formatValue,
} from "../common/format.js";
import { renderStatus, renderSymbol } from "../common/marks.js";
import { buildTrialUrl, buildUrl, copyViewToLinks, createTabs, renderHeading } from "../common/route.js";
import { NotEmbeddedError, POLL_SECONDS, buildDownloadUrl, loadDocument, settings } from "../common/source.js";
import { renderText } from "../common/text.js";
import { renderSiblings } from "../runs/grid.js";
import { renderRow } from "../runs/rows.js";
import { renderCalls, renderChanges, renderHosts, renderModelCalls, renderStderr } from "./logs.js";
import { renderTranscript } from "./transcript.js";

function renderGrade({ run, trial }, grade) {
  const linkCitations = (text) =>
    text
      .split(/(transcript line \d+)/)
      .map((piece, index) =>
        index % 2 ? h("a", { href: buildTrialUrl(run, trial, { line: piece.match(/\d+/)[0] }) }, piece) : piece,
      );
  const signals = Object.entries(grade.signals).map(([name, value]) => [name, formatValue(value)]);
  return h(
    "details.grader",
    { open: grade.status === "pass" ? null : "" },
    h(
      "summary",
      renderSymbol(grade.status),
      h("strong", grade.id),
      !grade.gating && h("span.badge", "not gating"),
      grade.score != null && h("span.badge", `score ${formatScore(grade.score)}`),
      h("span.preview", grade.detail.trim().slice(0, 200).split("\n")[0]),
    ),
    grade.detail.trim()
      ? renderText(grade.detail, { render: linkCitations, hasTail: grade.status !== "pass" })
      : h("p.hint", "It printed nothing."),
    signals.length > 0 && renderFields(signals),
  );
}

function renderDownloads({ run, trial, files, masked }) {
  const lines = Object.entries(files).map(([name, size]) => [
    h("a", { href: buildDownloadUrl(run, trial, name), download: `${trial}.${name}` }, name),
    masked.includes(name) && "A credential was masked in it.",
    size != null && formatBytes(size),
  ]);
  const hint = `workspace.tar.zst holds only the change. \`${formatCommand(["evalfleet", "pull", run, "DIR"])}\` writes whole workspaces.`;
  return [renderTable(["File", "", "#Size"], lines, "compact"), h("p.hint", hint)];
}

function renderEnvironment({ environment: { agent, graders }, worker, sandbox, image }) {
  const names = Object.keys({ ...agent, ...graders });
  const fields = renderFields([
    ["Worker", worker],
    ["Sandbox", sandbox],
    ["Image", image && h("span.id", image)],
  ]);
  const table = renderTable(
    ["Component", "For the agent", "For the graders"],
    names.map((name) => [name, agent[name], graders[name]]),
  );
  return worker
    ? [h("div.panel.padded", fields), names.length > 0 && h("section", table)]
    : h("p.empty.panel", "No environment was recorded.");
}

function listEvidenceTabs(content) {
  const { run, trial, parts, files, has_evidence } = content;
  const isRunning = ["running", "pending"].includes(content.status);
  const renderIfStored = (name, render, placeholder) => () =>
    parts.includes(name) && (has_evidence || name !== "changes")
      ? render(run, trial)
      : h("p.empty.panel", isRunning ? "This is stored when the agent ends." : placeholder);
  const renderLiveTranscript = () => renderTranscript(run, trial, true);
  const renderStoredTranscript = renderIfStored("transcript", renderTranscript, "The agent printed nothing.");
  return {
    transcript: [
      "Transcript",
      isRunning && settings.source === "server" ? renderLiveTranscript : renderStoredTranscript,
    ],
    changes: ["Changes", renderIfStored("changes", renderChanges, "No workspace was stored.")],
    model_calls: [
      "Model calls",
      renderIfStored("model_calls", renderModelCalls, "No call went through the model gateway."),
    ],
    calls: ["cli.log", renderIfStored("calls", renderCalls, "No call to a shimmed program was logged.")],
    hosts: ["Network", renderIfStored("hosts", renderHosts, "No connection was logged, so no host was blocked.")],
    ...(parts.includes("stderr") && { stderr: ["stderr", renderIfStored("stderr", renderStderr)] }),
    environment: ["Environment", () => renderEnvironment(content)],
    ...(settings.source !== "report" &&
      Object.keys(files).length > 0 && { files: ["Downloads", () => renderDownloads(content)] }),
  };
}

export const listUsageFields = ({ agent, tokens, score, has_scores }) => [
  ["Score", has_scores && formatScore(score)],
  ["Time", formatDuration(agent?.seconds)],
  ["Tokens", agent && (tokens == null ? "unknown" : formatCount(tokens))],
  ["Cost", agent && (formatDollars(agent.cost) ?? "unknown")],
];

function renderTrialDetails(card, content, crumbs) {
  const { run, trial, agent, error, grades, ablation } = content;
  const others = h("nav.end.others.keeps-view", { "aria-label": "Other trials" });
  renderSiblings(card, trial, content.status).then(
    (links) => copyViewToLinks(setChildren(others, links)),
    () => {},
  );
  const sortedGrades = grades.toSorted((a, b) => (a.status === "pass") - (b.status === "pass") || b.gating - a.gating);
  const ending =
    content.stopped &&
    `The agent ${content.stopped}${agent.ending === "exit_code" ? `, code ${agent.exit_code}` : ""}.`;
  const ablationUrl = buildUrl(["run", run], { tab: "ablations", q: `${ablation} in ${content.task}` });
  return [
    renderHeading(crumbs, content.task, renderStatus(content.status), others),
    renderFields([
      ["Arm", content.arm],
      ["Trial", h("span.id", trial)],
      ["Tags", content.tags.join(", ")],
      ...listUsageFields(content),
      ["Earlier attempts", formatDollars(agent?.cost_of_retries || null)],
      ["Version", agent?.version],
      ["Ablation", ablation && h("a", { href: ablationUrl }, `What ${ablation} removed`)],
    ]),
    error &&
      renderNotice(
        "error",
        h("strong", `The ${error.step} step could not be done, so this trial is left out of every rate.`),
        renderText(error.message, { hasTail: true }),
      ),
    ending &&
      renderNotice("error", h("strong", ending), agent.detail && renderText(agent.detail, { lines: 4, hasTail: true })),
    grades.length > 0 &&
      renderSection(
        "Graders",
        h(
          "div.panel",
          sortedGrades.map((grade) => renderGrade(content, grade)),
        ),
      ),
    content.has_evidence &&
      h("div.shell", h("small", "Open what the graders saw:"), renderCopyableCommand("shell", run, trial)),
    renderSection("Prompt", h("div.panel.padded", renderText(content.prompt, { lines: 4, spec: "p.prose" }))),
  ];
}

export async function renderTrial(root, run, trial) {
  let card = await loadDocument("run", run, "card");
  if (card.kind === "rows") return renderRow(root, card, trial);
  const crumbs = [[`${card.name} · ${run}`, buildUrl(["run", run])]];
  let content = await loadDocument("trial", run, trial).catch((error) => error);
  if (content instanceof Error) {
    const command = renderCopyableCommand("show", run, trial);
    return setChildren(
      root,
      renderHeading(crumbs, trial),
      content instanceof NotEmbeddedError
        ? renderNotice("plain", content.message, command)
        : renderNotice("fail", content.message),
    );
  }
  const [details, tabs] = [h("div", renderTrialDetails(card, content, crumbs)), createTabs()];
  setChildren(root, details, tabs);
  await tabs.update(listEvidenceTabs(content));

  // An error is final only once the run has ended, since the trial may be retried.
  const canChange = ({ status }) =>
    status === "running" || (card.state === "running" && ["pending", "error"].includes(status));
  while (settings.source === "server" && canChange(content)) {
    await sleep(POLL_SECONDS);
    if (!root.isConnected) return;
    const previous = content;
    card = await loadDocument("run", run, "card").catch(() => card);
    content = await loadDocument("trial", run, trial).catch(() => previous);
    await waitForPointerRelease(root);
    if (!root.isConnected) return;
    const hasChanged = JSON.stringify(content) !== JSON.stringify(previous);
    if (hasChanged) updateChildren(details, renderTrialDetails(card, content, crumbs));
    if (hasChanged || (content.status === "running" && tabs.querySelector(".list")))
      await tabs.update(listEvidenceTabs(content));
  }
}
