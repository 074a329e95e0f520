// The rules of each ablation, and the files that it removed or edited in each task.
import { h, renderTable } from "../common/dom.js";
import { createList, createPageSource } from "../common/list.js";
import { highlightText, renderText } from "../common/text.js";
import { renderFile } from "../trial/logs.js";

const MAX_EXPANDED_ABLATED_FILES = 5;

function renderRules(ablations) {
  const rows = Object.entries(ablations).map(([name, rules]) => [
    h("strong", name),
    rules?.remove.length > 0 && renderText(rules.remove.join("  "), { lines: 2 }),
    Object.entries(rules?.replace ?? {}).map(([path, source]) => h("div", h("code", `${path} ← ${source}`))),
  ]);
  return renderTable(["Ablation", "Removes", "Replaces"], rows, "stacked.rules");
}

export async function renderAblations(run, ablations) {
  const renderItem = ({ task, ablation, file, is_unchanged }, query, isOpen) => {
    const prefix = h("small", highlightText(`${ablation} in ${task}`, query));
    const note = is_unchanged
      ? "Nothing matched, so the ablation is not tested here."
      : "It changed only git history, or files outside the workspace.";
    return file ? renderFile(file, query, isOpen, prefix) : h("div.file", h("div.summary", prefix, note));
  };
  const list = createList({
    pages: createPageSource("run", run, "ablations"),
    render: (items, query) =>
      h(
        "div.panel",
        items.map((item, index) => renderItem(item, query, index < MAX_EXPANDED_ABLATED_FILES)),
      ),
    text: ({ task, ablation, file }) => `${ablation} in ${task}\n${file?.path ?? ""}\n${file?.patch ?? ""}`,
    noun: "files",
    empty: "No ablated trial has stored its evidence.",
  });
  return [renderRules(ablations), h("section", await list.ready)];
}
