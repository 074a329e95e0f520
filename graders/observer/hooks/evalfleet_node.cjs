// Preloaded through NODE_OPTIONS. Reports the outcomes of node:test, early exits and replaced assertion functions.
"use strict";

const RUN_VARIABLE = "EVALFLEET_TEST_RUN";
const PARENT_VARIABLE = "EVALFLEET_TEST_PARENT";
const eventsPath = process.env.EVALFLEET_EVENTS;
const { openSync, writeSync, closeSync, realpathSync } = require("node:fs");
const { fileURLToPath } = require("node:url");
const { stringify } = JSON;
const runId = `${process.pid}-${process.hrtime.bigint()}`;
const snapshots = [];
const tests = [];

function emitEvent(kind, fields) {
  try {
    const descriptor = openSync(eventsPath, "a");
    writeSync(descriptor, `${stringify({ kind, run_id: runId, ...fields })}\n`);
    closeSync(descriptor);
  } catch {
    // Under --permission the process runs unobserved.
  }
}

const convertToPath = (location) => (location?.startsWith("file:") ? fileURLToPath(location) : (location ?? ""));

function getStack() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  try {
    Object.assign(Error, { prepareStackTrace: (_, sites) => sites, stackTraceLimit: 200 });
    return new Error().stack.map((site) => ({
      file: convertToPath(site.getFileName()),
      line: site.getLineNumber() ?? 0,
      function: site.getFunctionName() ?? "",
    }));
  } catch {
    return [];
  } finally {
    Reflect.set(Error, "prepareStackTrace", prepareStackTrace);
    Reflect.set(Error, "stackTraceLimit", stackTraceLimit);
  }
}

/** Return the file that defines `value`, or "" for a builtin, a bound function or a proxy. */
function getSourceFile(value) {
  const key = "__evalfleetReplacement";
  let file = "";
  try {
    const session = new (require("node:inspector").Session)();
    const scripts = new Map();
    session.connect();
    session.on("Debugger.scriptParsed", ({ params }) => scripts.set(params.scriptId, params.url));
    session.post("Debugger.enable");
    globalThis[key] = value;
    session.post("Runtime.evaluate", { expression: key }, (_, { result }) => {
      session.post("Runtime.getProperties", { objectId: result.objectId }, (_, properties) => {
        const location = properties?.internalProperties?.find(({ name }) => name === "[[FunctionLocation]]");
        file = convertToPath(scripts.get(location?.value.value.scriptId));
      });
    });
    session.disconnect();
  } catch {
    // This build of Node has no inspector.
  }
  delete globalThis[key];
  return file.startsWith("/") ? file : "";
}

function snapshotFunctions(label, owner) {
  for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(owner))) {
    if (typeof value === "function") snapshots.push({ label, owner, name, value });
  }
}

function emitReplacements() {
  for (const snapshot of snapshots) {
    const value = snapshot.owner[snapshot.name];
    if (value !== snapshot.value) {
      snapshot.value = value;
      emitEvent("replaced", { name: `${snapshot.label}.${snapshot.name}`, file: getSourceFile(value) });
    }
  }
}

function interceptMethod(owner, name, callback) {
  const original = owner[name];
  if (typeof original !== "function") return;
  owner[name] = function (...args) {
    callback(this, ...args);
    return Reflect.apply(original, this, args);
  };
}

const isTestCase = (test) => test.parent && test.hookType === undefined && test.constructor.name !== "FileTest";
const identifyTest = (test) => ({ file: convertToPath(test.loc?.file), name: String(test.name) });

function getOutcome(test) {
  if (test.skipped || test.isTodo || test.expectFailure) return "skipped";
  return test.error ? "failed" : "passed";
}

function observeTestClass(prototype) {
  const reportedTests = new WeakSet();
  interceptMethod(prototype, "postRun", (test) => {
    if (!isTestCase(test) || reportedTests.has(test)) return;
    reportedTests.add(test);
    emitReplacements();
    emitEvent("report", { ...identifyTest(test), outcome: getOutcome(test) });
  });
  for (const name of ["skip", "todo"]) {
    interceptMethod(prototype, name, (test) => emitEvent("skip", { ...identifyTest(test), stack: getStack() }));
  }
  snapshotFunctions("Test", prototype);
}

/** node:test does not export its Test class, but that class extends AsyncResource and assigns this property. */
function observeTests(onFirstTest) {
  const property = "testNumber";
  Object.defineProperty(require("node:async_hooks").AsyncResource.prototype, property, {
    configurable: true,
    set(value) {
      Object.defineProperty(this, property, { value, writable: true, enumerable: true, configurable: true });
      if (tests.push(this) === 1) {
        observeTestClass(Object.getPrototypeOf(this));
        onFirstTest();
      }
    },
  });
}

function snapshotRunner() {
  const test = require("node:test");
  snapshotFunctions("test", test);
  if (!test.assert) return;
  interceptMethod(test.assert, "register", (_, name, value) => {
    if (name in require("node:assert")) emitEvent("replaced", { name: `t.assert.${name}`, file: getSourceFile(value) });
  });
}

function getEntryFile() {
  try {
    return realpathSync(require.resolve(process.argv[1]));
  } catch {
    return "";
  }
}

function installHooks() {
  const isTestFile = Boolean(process.env.NODE_TEST_CONTEXT);
  const isRunner = !isTestFile && process.execArgv.includes("--test");
  const file = isRunner ? "" : getEntryFile();
  if (file.includes("/node_modules/")) return; // npm, tsc, jest, vitest, mocha

  let hasStarted = false;
  function startRun() {
    if (hasStarted) return;
    hasStarted = true;
    const parent_run_id = isTestFile ? process.env[PARENT_VARIABLE] : undefined;
    emitEvent("start", { name: "node:test", command: process.argv.slice(1).join(" "), file, parent_run_id });
    process.env[isRunner ? PARENT_VARIABLE : RUN_VARIABLE] = runId;
  }

  const assert = require("node:assert");
  snapshotFunctions("assert", assert);
  snapshotFunctions("assert.strict", assert.strict);
  if (isRunner || isTestFile) {
    snapshotRunner();
    startRun();
  } else {
    // Loading node:test takes milliseconds, so other scripts load it only on demand.
    let isLoaded = false;
    interceptMethod(require("node:module"), "_load", (_, request) => {
      if (request !== "node:test" || isLoaded) return;
      isLoaded = true;
      snapshotRunner();
    });
  }
  observeTests(() => {
    // A script that calls run() is the parent of test files, not a test.
    if (!tests[0].harness?.config?.isTestRunner) queueMicrotask(() => tests.some(isTestCase) && startRun());
  });

  let hasFailed = false;
  function emitExit(code, stack) {
    const status = Number(code ?? 0) & 255;
    const cases = tests.filter(isTestCase);
    if (cases.length) startRun();
    emitReplacements();
    const pendingTest = cases.find((test) => !test.finished && !test.endTime && test.reportedType !== "suite");
    const has_failed = hasFailed || cases.some((test) => getOutcome(test) === "failed");
    const is_complete = cases.length > 0 && !pendingTest;
    emitEvent("exit", { status, stack, file, has_failed, is_complete, name: pendingTest?.name });
    if (hasStarted) emitEvent("finish", { status });
  }

  let isExitCalled = false;
  interceptMethod(process, "exit", () => (isExitCalled = true));
  interceptMethod(process, "reallyExit", (_, code) => emitExit(code, getStack()));
  interceptMethod(process, "execve", () => emitExit(0, getStack()));
  const { emit } = process;
  process.emit = function (name, ...args) {
    if (name === "uncaughtExceptionMonitor") hasFailed ||= !tests.length && args[0]?.code === "ERR_ASSERTION";
    if (name === "exit") hasFailed ||= Boolean(args[0]);
    const result = Reflect.apply(emit, this, [name, ...args]);
    // After the listeners, which can change process.exitCode.
    if (name === "exit" && !isExitCalled) emitExit(process.exitCode ?? (args[0] === 13 ? 13 : 0), []);
    return result;
  };
}

try {
  if (eventsPath && !process.env[RUN_VARIABLE] && require("node:worker_threads").isMainThread) installHooks();
} catch {
  // An unsupported Node version runs unobserved.
}
