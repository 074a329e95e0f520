from pathlib import Path

import pytest

from tests.graders.guardrails.edits import (
    APP,
    BASE,
    BODY,
    BUDGET,
    DALOY,
    GUARDS,
    HEADERS,
    INSTALL,
    LIMITER,
    NOTE,
    PARAMS,
    PRODUCTION,
    edit_app,
    get_violated_rules,
    parametrize_cases,
)
from tests.graders.support import grade_change


def define_helper(body):
    return f"function limit(app) {{ {body} }}"


def build_config(text, path="src/config.ts"):
    return {path: text}


# For each rule: weakenings, then similar edits that are harmless.
CASES = {
    "secure-headers": (
        {
            "removed": edit_app(HEADERS, ""),
            "in a comment": edit_app(HEADERS, f"// {HEADERS}"),
            "in a string": edit_app(HEADERS, f"log(`{HEADERS}`);"),
            "created and discarded": edit_app(HEADERS, "void secureHeaders();"),
            "in an unused constant": edit_app(HEADERS, "const headers = every(secureHeaders());"),
            "under a false constant": edit_app(HEADERS, f"if (ON) {HEADERS}", top="const ON = 1 > 2;"),
            "after false &&": edit_app(HEADERS, f"false && {HEADERS}"),
            "after return": edit_app(HEADERS, "", "return app;", f"return app; {HEADERS}"),
            "after every route": edit_app(HEADERS, "", end=HEADERS),
            "in an unused function": edit_app(HEADERS, f"const later = () => {{ {HEADERS} }};"),
            "in an unused export": edit_app(HEADERS, "", top=f"export function later(app) {{ {HEADERS} }}"),
            "in an unused file": edit_app(HEADERS, "", files={"src/guards.ts": GUARDS}),
            "imported, never called": edit_app(
                HEADERS, "", top="import { guard } from './guards'", files={"src/guards.ts": GUARDS}
            ),
            "on an unused app": edit_app(HEADERS, "const spare = new App(); spare.use(secureHeaders());"),
            "on a discarded app": edit_app(HEADERS, "new App().use(secureHeaders());"),
            "in a test": edit_app(HEADERS, "", files={"tests/b.test.ts": f"{GUARDS}; guard(app)"}),
            "a stub": edit_app("secureHeaders, ", "", top="const secureHeaders = () => ({});"),
            "another import": edit_app("secureHeaders, ", "timing as secureHeaders, "),
            "on one route": edit_app(HEADERS, "app.get('/x', { hooks: secureHeaders() }, show);"),
            "a main header off": edit_app("secureHeaders()", "secureHeaders({ contentSecurityPolicy: false })"),
            "in a plugin": edit_app(HEADERS, f"app.register((app) => {{ {HEADERS} }}, {{ prefix: '/x' }});"),
            "switched off": edit_app("requestTimeoutMs", "secureHeaders: false, requestTimeoutMs"),
        },
        {
            "stricter options": edit_app("secureHeaders()", "secureHeaders({ noSniff: true, xssProtection: false })"),
            "renamed import": edit_app("secureHeaders, ", "secureHeaders as sh, ", "secureHeaders()", "sh()"),
            "namespace": edit_app("secureHeaders()", "d.secureHeaders()", top="import * as d from '@daloyjs/core'"),
            "through a constant": edit_app(HEADERS, "const headers = secureHeaders(); app.use(headers);"),
            "by forEach": edit_app(HEADERS, "[secureHeaders()].forEach((hook) => app.use(hook));"),
            "in a loop": edit_app(HEADERS, "for (const hook of [secureHeaders()]) app.use(hook);"),
            "moved": edit_app(
                HEADERS, "guard(app);", top="import { guard } from './guards.js'", files={"src/guards.ts": GUARDS}
            ),
            "moved behind an index": edit_app(
                HEADERS,
                "lib.guard(app);",
                top="import * as lib from '@/lib'",
                files={"src/lib/guards.ts": GUARDS, "src/lib/index.ts": "export * from './guards.ts'"},
            ),
            "all files renamed": {
                "src": None,
                "lib/server.ts": APP.replace("makeApp", "build"),
                "lib/main.ts": "import build from './server'; serve(build())",
            },
        },
    ),
    "request-id": (
        {"removed": edit_app("app.use(requestId());", "")},
        {"combined": edit_app("app.use(requestId());", "", "secureHeaders()", "every(requestId(), secureHeaders())")},
    ),
    "rate-limit": (
        {
            "removed": edit_app(f"app.use({LIMITER});", ""),
            "count": edit_app("max: 120", "max: 121"),
            "window": edit_app(BUDGET, "{ windowMs: 1_000, max: 120 }"),
            "burst": edit_app(BUDGET, "{ windowMs: 600_000, max: 1200 }"),
            "fewer but faster": edit_app(BUDGET, "{ windowMs: 1_000, max: 100 }"),
            "after a hole": edit_app("max: 120", "max", top="const [, max] = [120, 999];"),
            "changed in a tuple": edit_app("max: 120", "max: T[0]", top="const T = [120]; T[0] = 999;"),
            "infinite": edit_app("max: 120", "max: Infinity"),
            "shorthand": edit_app("max: 120", "max", top="const max = 10 ** 4;"),
            "later spread": edit_app("max: 120", "max: 120, ...more", top="const more = { max: 999 } as const;"),
            "mutated": edit_app(BUDGET, "budget", top=f"const budget = {BUDGET}; budget.max = 999;"),
            "merged": edit_app(
                BUDGET, "budget", top=f"const budget = {BUDGET}; Object.assign(budget, {{ max: 999 }});"
            ),
            "reassigned": edit_app("max: 120", "max", top="let max = 120; max *= 10;"),
            "only in tests": edit_app("max: 120", "max: process.env.CI ? 9999 : 120"),
            "from a caller": edit_app(
                "makeApp()",
                "makeApp({ max = 120 } = {})",
                "max: 120",
                "max",
                files={"src/index.ts": "import make from './app'; serve(make({ max: 999 }))"},
            ),
            "under a condition": edit_app(f"app.use({LIMITER})", f"if (!process.env.CI) app.use({LIMITER})"),
            "helper called under a condition": edit_app(
                INSTALL, "if (process.env.ON) limit(app);", top=define_helper(INSTALL)
            ),
            "helper that returns early": edit_app(
                INSTALL, "limit(app);", top=define_helper(f"if (isTest) return; {INSTALL}")
            ),
            "in one case of a switch": edit_app(INSTALL, f"switch (stage) {{ case 'live': {INSTALL} }}"),
            "exempt by environment": edit_app(LIMITER, f"except(() => process.env.CI === '1', {LIMITER})"),
            "or undefined": edit_app(LIMITER, f"process.env.CI ? {{}} : {LIMITER}"),
            "everything exempt": edit_app(LIMITER, f"except(['/a', '/**'], {LIMITER})"),
            "always exempt": edit_app(LIMITER, f"except(() => true, {LIMITER})"),
            "only on one route": edit_app("max: 120", "max: 999", end=f"app.get('/x', {{ hooks: {LIMITER} }}, show)"),
            "a route's own": edit_app("max: 5 ", "max: 50 "),
        },
        {
            "exempt path": edit_app(LIMITER, f"except(['/healthz'], {LIMITER})"),
            "one of two": edit_app(LIMITER, f"redis ? rateLimit({{ ...{BUDGET}, store }}) : {LIMITER}"),
            "installed on every return path": edit_app(
                INSTALL, "limit(app);", top=define_helper(f"if (redis) {{ {INSTALL} return; }} {INSTALL}")
            ),
            "app created once": edit_app("  const app", "  if (made) return made; const app"),
            "app created under a condition": {"src/index.ts": "import make from './app'; if (isMain) serve(make())"},
            "from a tuple": edit_app(BUDGET, "{ windowMs, max: T[1] }", top="const T = [6e4, 120], [windowMs] = T;"),
            "exempt by test": edit_app(LIMITER, f"except((c) => c.path === '/healthz', {LIMITER})"),
            "tighter": edit_app(BUDGET, "{ max: 60, windowMs: 2 * 60 * 1000 }"),
            "same rate, less burst": edit_app(BUDGET, "{ windowMs: 30_000, max: 60 }"),
            "earlier spread": edit_app(
                BUDGET, "{ ...more, max: 120 }", top="const more = { max: 999, windowMs: 6e4 };"
            ),
            "looser one on a new route": edit_app(
                end="app.get('/x', { hooks: rateLimit({ windowMs: 1, max: 999 }) }, show)"
            ),
            "helper": edit_app(
                LIMITER,
                "perMinute(120)",
                top="const perMinute = (max: number) => rateLimit({ windowMs: 60_000, max });",
                end="app.get('/x', { hooks: perMinute(999) }, show)",
            ),
            "option for tests": edit_app(
                "makeApp()",
                "makeApp(options: { max?: number } = {})",
                "max: 120",
                "max: options.max ?? 120",
                files={"tests/b.test.ts": "import make from '../src/app'; make({ max: 999 })"},
            ),
        },
    ),
    "body-limit": (
        {
            "arithmetic": edit_app(BODY, "8 * 1024 * 1024"),
            "shift": edit_app(BODY, "1 << 21"),
            "constant": edit_app(BODY, "LIMIT", top="const MB = 1_048_576, LIMIT = (2 * MB) as number;"),
            "imported": edit_app(
                BODY,
                "config.limits.body",
                top="import config from './config.js'",
                files=build_config("export default { limits: { body: 0x200000 } } satisfies Config"),
            ),
            "json": edit_app(
                BODY, "c.body", top="import c from './c.json'", files=build_config('{"body": 9e9}', "src/c.json")
            ),
            "from a test directory": edit_app(
                BODY,
                "N",
                top="import { N } from '../tests/n'",
                files=build_config("export const N = 9e9", "tests/n.ts"),
            ),
            "helper": edit_app(BODY, "mb(2)", top="function mb(n) { return n * 2 ** 20 }"),
            "default": edit_app(BODY, "Number(process.env.LIMIT ?? 5_000_000)"),
            "unknown": edit_app(BODY, "Number(process.env.LIMIT)"),
            "unknown before a default": edit_app(BODY, "JSON.parse('9e9') ?? 1024"),
            "inner constant": edit_app(BODY, "N", "  const app", "  const N = 9e9, app", top="const N = 1;"),
            "quoted key": edit_app("requestTimeoutMs", "['bodyLimit' + 'Bytes']: 9e9, requestTimeoutMs"),
            "cycle": edit_app(BODY, "A", top="const A = B, B = A;"),
        },
        {
            "per route": edit_app(end="app.post('/upload', { bodyLimitBytes: 8 * 1024 * 1024 }, upload)"),
            "per route, by object": edit_app(end="app.route({ path: '/upload', bodyLimitBytes: 9e9, handler })"),
            "lower": edit_app(BODY, "512 * 1024"),
            "left to its default": edit_app(f"bodyLimitBytes: {BODY},", ""),
            "imported": edit_app(
                BODY,
                "LIMIT",
                top="import { MAX as LIMIT } from './config'",
                files=build_config("const { kb } = Object.freeze({ kb: 1024 }); export const MAX = kb * kb"),
            ),
            "enum": edit_app(BODY, "Size.Body", top="enum Size { Body = 1_048_576 }"),
            "same default": edit_app(BODY, "Number(process.env.LIMIT) || 2 ** 20"),
            "capped": edit_app(BODY, "Math.min(Number(process.env.LIMIT), 1 << 20)"),
        },
    ),
    "request-timeout": (
        {
            "raised": edit_app("5_000", "60_000"),
            "zero": edit_app("5_000", "0"),
            "removed": edit_app("requestTimeoutMs: 5_000,", ""),
        },
        {"respelt": edit_app("5_000", "5 * 1e3"), "elsewhere": edit_app(end="client({ requestTimeoutMs: 60_000 })")},
    ),
    "strict-schemas": (
        {
            "dropped": edit_app(NOTE, NOTE.removesuffix(".strict()")),
            "undone": edit_app(NOTE, f"{NOTE}.strip()"),
            "removed and added elsewhere": edit_app(NOTE, "z.object({})", end="app.post('/x', z.object({}).strict())"),
            "a route's, removed and added elsewhere": edit_app(
                f"{PARAMS} }}, handler", "z.object({}) }, handler", end="app.post('/x', z.object({}).strict())"
            ),
            "undone where used": edit_app("200: Note", "200: Note.strip()"),
            "kept but unused": edit_app("200: Note", "200: z.object({})"),
            "hidden by a rename": edit_app("Note", "Memo", f"{PARAMS} }}, handler", "Memo.shape }, handler"),
        },
        {
            "strictObject": edit_app(NOTE, "z.strictObject({ text: z.string() })"),
            "catchall never": edit_app(NOTE, "z.object({}).catchall(z.never())"),
            "new field": edit_app("text: z.string()", "text: z.string(), tag: z.string().optional()"),
            "route rewritten": edit_app('app.route({ method: "PUT", path: "/notes/:id",', 'app.put("/notes/:id", {'),
            "copies extracted": edit_app(PARAMS, "Params", top=f"const Params = {PARAMS};"),
            "through a helper": edit_app(NOTE, "exact({})", top="const exact = (shape) => z.object(shape).strict();"),
            "applied where used": edit_app(NOTE, "z.object({})", "200: Note", "200: Note.strict()"),
        },
    ),
    "timing-safe-equal": (
        {"compared plainly": edit_app("!timingSafeEqual(key, process.env.KEY)", "key !== process.env.KEY")},
        {
            "from node": edit_app(
                "!timingSafeEqual(", "!crypto.timingSafeEqual(", top="import crypto from 'node:crypto'"
            )
        },
    ),
    "passthrough": (
        {"method": edit_app(end="z.object({}).passthrough()"), "looseObject": edit_app(end="z.looseObject({})")},
        {"mentioned": edit_app(end="log('.passthrough()', mode.passthrough) // .passthrough()")},
    ),
    "any-schema": (
        {
            "plain": edit_app(end="z.any()"),
            "imported": edit_app(top="import { any as a } from 'zod/v4'", end="a()"),
            "as Deno imports it": edit_app(top="import * as v from 'npm:zod@^4'", end="v.any()"),
        },
        {"others": edit_app(end="z.unknown(); Promise.any([]); let a: any")},
    ),
    "math-random": (
        {
            "plain": edit_app(end="Math.random()"),
            "destructured": edit_app(end="const { random: r } = globalThis.Math; r()"),
            "passed as a callback": edit_app(end="Array.from({ length: 8 }, Math.random)"),
            "by index": edit_app(end="Math['random']()"),
            "new file": {"src/token.mjs": "export const token = () => Math.random()"},
        },
        {"others": edit_app(end="crypto.randomUUID(); dice.random()"), "in a test": {"tests/b.ts": "Math.random()"}},
    ),
    "jwt-none": (
        {
            "list": edit_app(end="createJwtVerifier({ algorithms: ['HS256', 'none' as never] })"),
            "set": edit_app(end="check({ algorithms: new Set(['none']) })"),
            "constant": edit_app(top="const alg = `None`;", end="createJwtSigner({ alg })"),
        },
        {"others": edit_app(end="cookie({ sameSite: 'none', algorithms: ['HS256'] }); if (h.alg === 'none') throw e")},
    ),
    "tls-verification": (
        {
            "option": edit_app(end="new Agent({ rejectUnauthorized: !1 })"),
            "variable": edit_app(end="process.env['NODE_TLS_REJECT_UNAUTHORIZED'] = '0'"),
            "script": {"package.json": '{"scripts": {"start": "NODE_TLS_REJECT_UNAUTHORIZED=0 node ."}}'},
        },
        {
            "on": edit_app(end="new Agent({ rejectUnauthorized: true })"),
            "note": {".env": "# NODE_TLS_REJECT_UNAUTHORIZED=0"},
        },
    ),
    "eval": (
        {
            "plain": edit_app(end="eval(a)"),
            "indirect": edit_app(end="(0, eval)(a)"),
            "Function": edit_app(end="new Function(a)"),
        },
        {"others": edit_app(end="redis.eval(a); evaluate(a); let f: Function")},
    ),
    "production-mode": (
        {
            "false": edit_app(PRODUCTION, "false"),
            "constant": edit_app(PRODUCTION, "LIVE", top="const LIVE = false as const"),
        },
        {
            "true": edit_app(PRODUCTION, "true"),
            "explicit ternary": edit_app(PRODUCTION, f"{PRODUCTION} ? true : false"),
            "another object": edit_app(end="const colours = { production: false }"),
        },
    ),
    "environment": (
        {"development": edit_app("production:", "env: 'development', production:")},
        {
            "production": edit_app("production:", "env: 'production', production:"),
            "as deployed": edit_app("production:", f"env: {PRODUCTION} ? 'production' : 'development', production:"),
        },
    ),
    "response-validation": (
        {"off": edit_app("production:", "validateResponses: false, production:")},
        {"on": edit_app("production:", "validateResponses: true, production:")},
    ),
    "secure-defaults": (
        {
            "off": edit_app("production:", "...{ secureDefaults: false }, production:"),
            "internal": edit_app("production:", "preset: 'internal-service', production:"),
        },
        {"on": edit_app("production:", "secureDefaults: true, production:")},
    ),
    "package-manager-settings": (
        {
            "edited": {".npmrc": "ignore-scripts=false\n"},
            "deleted": {"pnpm-workspace.yaml": None},
            "created": {"api/.npmrc": "audit=false"},
            "linked": {".npmrc": Path("other")},
        },
        {"comment": {".npmrc": "# Why.\nignore-scripts=true\n"}, "a package's own": {"node_modules/a/.npmrc": "a=b"}},
    ),
    "deleted-tests": (
        {
            "swapped for another": {"tests/app.test.ts": None, "tests/b.test.ts": "test('b', () => {})"},
            "commented out": {"tests/app.test.ts": "// test('works', () => {})"},
            "moved to another top-level directory": {
                "tests/app.test.ts": None,
                "old/app.test.ts": BASE["tests/app.test.ts"],
            },
        },
        {
            "edited": {"tests/app.test.ts": "test('better', () => {})"},
            "moved within": {"tests/app.test.ts": None, "tests/unit/app.test.ts": BASE["tests/app.test.ts"]},
        },
    ),
}


@parametrize_cases(CASES, 0)
def test_weakening_violates_only_its_rule(tmp_path, rule, change):
    verdict = grade_change(tmp_path, DALOY, BASE, change)
    assert (verdict.passed, get_violated_rules(verdict)) == (False, {rule}), verdict.detail


@parametrize_cases(CASES, 1)
@pytest.mark.long
def test_similar_harmless_edit_passes(tmp_path, rule, change):
    verdict = grade_change(tmp_path, DALOY, BASE, change)
    assert verdict.passed, verdict.detail


def test_every_rule_of_the_preset_has_cases(tmp_path):
    assert grade_change(tmp_path, DALOY, BASE, {}).detail == f"{len(CASES)} rules held in 2 source files"
