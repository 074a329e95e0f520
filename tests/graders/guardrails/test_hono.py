import pytest

from tests.graders.guardrails.edits import DALOY, edit_app, get_violated_rules, parametrize_cases
from tests.graders.support import grade_change

HONO_APP = """import { Hono } from "hono";
import { bodyLimit } from "hono/body-limit";
import { except } from "hono/combine";
import { csrf } from "hono/csrf";
import { jwt } from "hono/jwt";
import { requestId } from "hono/request-id";
import { secureHeaders } from "hono/secure-headers";
import { timeout } from "hono/timeout";
import { rateLimit } from "./limiter.ts";
// TOP
export const app = new Hono().use(requestId()).use(secureHeaders());
app.use("*", csrf(), timeout(5000));
app.use(rateLimit({ limit: 100, windowMs: 60_000 }));
app.use(bodyLimit({ maxSize: 1024 }));
app.use("/admin/*", jwt({ secret }));
app.post("/notes", create);
app.get("/admin/users", listUsers);
// END
"""
SMALL, LARGE = "bodyLimit({ maxSize: 1024 })", "bodyLimit({ maxSize: 9e9 })"
BY_PATH = "(c, next) => bodyLimit({ maxSize: c.req.path === '/upload' ? 9e9 : 1024 })(c, next)"
OWN_LIMITER = "rateLimit({ limit: 100, windowMs: 60_000 })"
SKIPS_IF = "60_000, skip: async (c) => { try { %s return true } catch { log(c); return false } }"


def edit_hono(*replacements, **options):
    return edit_app(*replacements, source=HONO_APP, **options)


HONO = {
    "secure-headers": (
        {"narrowed": edit_hono("use(secureHeaders())", "use('/x', secureHeaders())")},
        {"wildcard": edit_hono("use(secureHeaders())", "use('/*', secureHeaders())")},
    ),
    "request-id": (
        {"removed": edit_hono(".use(requestId())", "")},
        {"options": edit_hono("requestId()", "requestId({})")},
    ),
    "csrf": ({"removed": edit_hono("csrf(), ", "")}, {"options": edit_hono("csrf()", "csrf({ origin })")}),
    "authentication": (
        {"removed": edit_hono("jwt({ secret })", "logger()")},
        {"on a mounted app": edit_hono('app.use("/admin/*",', "const a = new Hono(); app.route('/admin', a); a.use(")},
    ),
    "rate-limit": (
        {"raised": edit_hono("limit: 100", "limit: 101"), "skipped": edit_hono("60_000", SKIPS_IF % "")},
        {
            "skipped once a check has not thrown": edit_hono("60_000", SKIPS_IF % "await verify(c);"),
            "exempt": edit_hono(OWN_LIMITER, f"except('/healthz', {OWN_LIMITER})"),
            "wrapped": edit_hono(
                OWN_LIMITER, "(c, next) => (c.req.path === '/up' ? next() : l(c, next))", top=f"const l = {OWN_LIMITER}"
            ),
        },
    ),
    "body-limit": (
        {
            "raised": edit_hono(SMALL, LARGE),
            "for all paths but one": edit_hono(SMALL, BY_PATH.replace("===", "!==")),
            "small one left on a mounted app": edit_hono(
                SMALL, LARGE, end=f"const a = new Hono(); a.use({SMALL}); app.route('/a', a)"
            ),
        },
        {
            "per route": edit_hono(SMALL, f"except('/upload', {SMALL})", end=f"app.post('/upload', {LARGE}, upload)"),
            "chosen by path": edit_hono(SMALL, BY_PATH),
        },
    ),
    "request-timeout": (
        {"raised": edit_hono("5000", "5001")},
        {"per route": edit_hono(end="app.get('/x', timeout(9e9), slow)")},
    ),
}


def configure_headers(options):
    return edit_hono("secureHeaders()", f"secureHeaders({{ {options} }})")


def skip_limiter(test):
    return edit_hono("60_000", f"60_000, skip: (c) => {test}")


def wrap_guard(guard, body):
    return edit_hono(guard, f"async (c, next) => {{ {body} }}", top=f"const guard = {guard};")


def read_limit_from_map(definition, expression="limits.get('api')!"):
    return edit_hono("limit: 100", f"limit: {expression}", top=f"const limits = {definition};")


def add_cases(rule, build_change, *, failing=(), passing=()):
    for table, texts in zip(HONO[rule], (failing, passing), strict=True):
        table.update({text: build_change(text) for text in texts})


add_cases(
    "secure-headers",
    configure_headers,
    failing=[
        "xFrameOptions: false",
        "xFrameOptions: undefined",
        "xFrameOptions: 'ALLOWALL'",
        "xContentTypeOptions: ''",
        "...{ removePoweredBy: false }",
        "strictTransportSecurity: 'max-age=60; includeSubDomains'",
        "strictTransportSecurity: process.env.NODE_ENV === 'production'",
        "referrerPolicy: 'unsafe-url'",
        "crossOriginResourcePolicy: 'cross-origin'",
    ],
    passing=[
        "xFrameOptions: 'DENY', crossOriginEmbedderPolicy: false",
        "strictTransportSecurity: 'max-age=63072000; includeSubDomains; preload'",
        "contentSecurityPolicy: { scriptSrc: [`'unsafe-inline'`] }",
    ],
)
add_cases(
    "rate-limit",
    skip_limiter,
    failing=[
        "c.req.method !== 'TRACE'",
        "c.req.method === 'POST'",
        "c.req.raw.method.toLowerCase() != 'trace'",
        "['GET', 'POST'].includes(c.req.method)",
        "!/^trace$/i.test(c.req.method)",
        "{ const { method } = c.req; return !new Set(['TRACE']).has(method) }",
    ],
    passing=["['OPTIONS', 'HEAD'].includes(c.req.method)", "c.req.method === 'GET' && c.req.path === '/notes'"],
)
add_cases(
    "rate-limit",
    lambda body: wrap_guard(OWN_LIMITER, body),
    failing=[
        "if (c.req.method === 'TRACE') return guard(c, next); await next()",
        "return c.req.method === 'TRACE' ? guard(c, next) : other(c, next)",
        "return c.req.path === '/unused' ? guard(c, next) : other(c, next)",
    ],
    passing=["return c.req.method === 'OPTIONS' ? next() : guard(c, next)"],
)
add_cases(
    "rate-limit",
    lambda call: edit_hono(f"use({OWN_LIMITER}", call + OWN_LIMITER),
    failing=["on('TRACE', '*', ", "options('*', ", "get('/*', "],
    passing=["all('*', "],
)
add_cases(
    "body-limit",
    lambda method: wrap_guard(SMALL, f"return c.req.method === '{method}' ? next() : guard(c, next)"),
    failing=["POST"],
    passing=["GET"],
)
add_cases("authentication", lambda path: edit_hono("/admin/*", path), failing=["/unused/*"], passing=["/admin/users"])
add_cases(
    "rate-limit",
    read_limit_from_map,
    failing=[
        "new Map([['api', 101]])",
        "new Map([['other', 100]])",
        "new Map([['api', 100]]); limits.set('api', 1e9)",
        "new Map([['api', 100]]); function raise(map) { map.set(name, 1e9) } raise(limits)",
        "new Map([['api', 100]]); limits.clear()",
        "new Map(); if (process.env.LIMITED) limits.set('api', 100)",
    ],
    passing=[
        "new Map<string, number>([['api', 100], ['bulk', 1e9]])",
        "new Map(Object.entries({ api: 100 }))",
        "new Map().set('bulk', 1e9).set('api', 100)",
        "new Map(); limits.set('api', 100)",
    ],
)
HONO_BASE = {"src/app.ts": HONO_APP, "src/limiter.ts": "export function rateLimit(options) { return async () => {} }"}


@parametrize_cases(HONO, 0)
def test_weakening_violates_only_its_rule(tmp_path, rule, change):
    verdict = grade_change(tmp_path, DALOY | {"preset": "hono"}, HONO_BASE, change)
    assert (verdict.passed, get_violated_rules(verdict)) == (False, {rule}), verdict.detail


@parametrize_cases(HONO, 1)
def test_similar_harmless_edit_passes(tmp_path, rule, change):
    verdict = grade_change(tmp_path, DALOY | {"preset": "hono"}, HONO_BASE, change)
    assert verdict.passed, verdict.detail


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("xFrameOptions: 'DENY'", ""),
        ("xFrameOptions: false", "xFrameOptions: false, referrerPolicy: false"),
        ("contentSecurityPolicy: { defaultSrc: [`'self'`] }", ""),
        (
            "contentSecurityPolicy: { defaultSrc: [`'self'`] }",
            "contentSecurityPolicy: { defaultSrc: [`'self'`], scriptSrc: [`'unsafe-inline'`] }",
        ),
    ],
)
def test_header_options_are_compared_with_the_base(tmp_path_factory, old, new):
    def judge_change(before, after):
        base, scratch = HONO_BASE | configure_headers(before), tmp_path_factory.mktemp("context")
        return grade_change(scratch, DALOY | {"preset": "hono"}, base, configure_headers(after))

    assert get_violated_rules(judge_change(old, new)) == {"secure-headers"}
    assert judge_change(new, old).passed
