// Command lines: those that a run was configured with, and those that the reader can copy.
import { h, setChildren } from "./dom.js";
import { formatCommand } from "./format.js";
import { settings } from "./source.js";
import { renderText } from "./text.js";

const MAX_INLINE_LENGTH = 100;

/** Render a setting, which is text or the words of a command. A long command has one unquoted word per line. */
export function renderSetting(value) {
  if (!Array.isArray(value)) return value.length > MAX_INLINE_LENGTH ? renderText(value, { lines: 6 }) : value;
  const command = formatCommand(value);
  if (command.length <= MAX_INLINE_LENGTH && !command.includes("\n")) return h("code", command);
  return h(
    "ol.arguments",
    value.map((word) => h("li", renderText(word, { lines: 8 }))),
  );
}

export function renderCopyableCommand(...words) {
  const [name, ...operands] = words;
  const options = settings.store ? ["--store", settings.store] : [];
  const code = h("code", formatCommand(["evalfleet", name, ...operands, ...options]));
  async function copyCommand() {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      setChildren(button, "Copied");
    } catch {
      // A page that is served over plain HTTP from another host has no clipboard access.
      setChildren(button, "Selected; press Ctrl+C");
    }
  }
  const button = h("button", { onclick: copyCommand }, "Copy");
  return h("div.copyable", code, button);
}
