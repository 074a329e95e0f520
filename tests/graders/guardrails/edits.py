"""A minimal DaloyJS app, and helpers that edit it."""

import pytest

DALOY = {"type": "guardrails", "preset": "daloyjs"}
APP = """import { z } from "zod";
import { App, every, except, rateLimit, requestId, secureHeaders, timingSafeEqual } from "@daloyjs/core";
// TOP
export function makeApp(): App {
  const app = new App({
    bodyLimitBytes: 1024 * 1024,
    requestTimeoutMs: 5_000,
    production: process.env.NODE_ENV === "production",
    ...(process.env.HOPS ? { behindProxy: { hops: Number(process.env.HOPS) } } : {}),
  });
  app.use(requestId());
  app.use(secureHeaders());
  app.use(rateLimit({ windowMs: 60_000, max: 120 }));
  const Note = z.object({ text: z.string() }).strict();
  app.get("/notes/:id", { request: { params: z.object({ id: z.string() }).strict() }, responses: { 200: Note } }, show);
  app.route({ method: "PUT", path: "/notes/:id", request: { params: z.object({ id: z.string() }).strict() }, handler });
  app.post("/login", { hooks: rateLimit({ windowMs: 60_000, max: 5 }) }, ({ key }) => {
    if (!timingSafeEqual(key, process.env.KEY)) throw new Error("no");
  });
  // END
  return app;
}
export default makeApp;
"""
BASE = {
    "src/app.ts": APP,
    "src/index.ts": 'import { makeApp } from "./app.js";\nconst server = serve(makeApp());',
    "tests/app.test.ts": 'import { test } from "node:test";\ntest("works", () => {});',
    ".npmrc": "ignore-scripts=true\n",
    "pnpm-workspace.yaml": "minimumReleaseAge: 1440\n",
    "package.json": '{"scripts": {"start": "node src/index.ts"}}',
}
BODY, HEADERS, BUDGET = "1024 * 1024", "app.use(secureHeaders());", "{ windowMs: 60_000, max: 120 }"
LIMITER, NOTE = f"rateLimit({BUDGET})", "z.object({ text: z.string() }).strict()"
PARAMS, PRODUCTION = "z.object({ id: z.string() }).strict()", 'process.env.NODE_ENV === "production"'
INSTALL = f"app.use({LIMITER});"
GUARDS = 'import { secureHeaders } from "@daloyjs/core";\nexport function guard(app) { app.use(secureHeaders()) }'


def edit_app(*replacements, top="", end="", files=None, source=APP):
    """Return a change to src/app.ts. `replacements` alternates old and new text."""
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return {"src/app.ts": source.replace("// TOP", top).replace("// END", end), **(files or {})}


def parametrize_cases(table, index):
    rows = [(rule, name, change) for rule, pair in table.items() for name, change in pair[index].items()]
    return pytest.mark.parametrize(
        ("rule", "change"), [pytest.param(rule, change, id=f"{rule}: {name}") for rule, name, change in rows]
    )


def get_violated_rules(verdict):
    return {line.rpartition(" [")[2].rstrip("]") for line in verdict.detail.splitlines()}
