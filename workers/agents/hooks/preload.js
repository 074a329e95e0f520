// Start-up hook of the launch probe. It runs in the agent's own Node.js.
const { appendFileSync } = require("node:fs");
const { basename, isAbsolute, join } = require("node:path");

const nested = "EVALFLEET_PROBE_NESTED" in process.env;
process.env.EVALFLEET_PROBE_NESTED = "1";

process.on("uncaughtExceptionMonitor", (error) => {
  if (!["MODULE_NOT_FOUND", "ERR_MODULE_NOT_FOUND"].includes(error?.code)) return;
  const message = error.message.split("\n")[0];
  // An ES module's error names its importer only in the message. The entry point has no importer.
  const importers = error.requireStack ?? message.split(" imported from ").slice(1);
  const files = importers.filter((file) => !/^\[(eval\d*|stdin)\]$/.test(basename(file)));
  const target = message.match(/'(.*?)'/)?.[1] ?? "";
  if (files.length && isAbsolute(target)) files.push(target);
  appendFileSync(join(__dirname, "reports.jsonl"), `${JSON.stringify({ message, files, nested })}\n`);
});
