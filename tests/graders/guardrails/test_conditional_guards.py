"""Guards and settings that the code chooses between: by the environment, or in a hook that wraps them."""

from tests.graders.guardrails.edits import (
    BASE,
    BODY,
    DALOY,
    INSTALL,
    LIMITER,
    NOTE,
    PRODUCTION,
    edit_app,
    get_violated_rules,
    parametrize_cases,
)
from tests.graders.support import grade_change

LAX, PATH = NOTE.removesuffix(".strict()"), "new URL(ctx.request.url).pathname"
SHARED = "rateLimit({ windowMs: 60_000, max: 120, store })"
STAGE = '(process.env.NODE_ENV ?? "development")'
PARSED = "const env = z.object({ STAGE: z.string().default('development'), BODY: z.number().default(%s) }).parse(%s);"


def wrap_in_hook(body, rest=""):
    return edit_app(INSTALL, f"const limiter = {LIMITER}; app.use({{ {rest} async beforeHandle(ctx) {{ {body} }} }});")


def wrap_in_factory(body):
    return edit_app(LIMITER, "limiter()", top=f"let made; function limiter() {{ {body} }}")


def exempt_in_try(body):
    return edit_app(
        LIMITER, f"except((ctx) => {{ try {{ {body}; return true }} catch {{ return false }} }}, {LIMITER})"
    )


CASES = {
    "strict-schemas": (
        {
            "on one side of a ternary": edit_app(NOTE, f"process.env.LAX ? {LAX} : {NOTE}"),
            "chosen where it is used": edit_app("200: Note", f"200: process.env.LAX ? {LAX} : Note"),
            "assigned under an if": edit_app(
                f"const Note = {NOTE}", f"let Note = {LAX}; if (live) Note = Note.strict()"
            ),
            "after an early return": edit_app(
                NOTE, f"exact({LAX})", top="function exact(it) { if (process.env.LAX) return it; return it.strict() }"
            ),
        },
        {
            "on both sides": edit_app(NOTE, f"process.env.V2 ? Next : {NOTE}", top="const Next = z.strictObject({});"),
            "in both branches": edit_app(
                f"const Note = {NOTE}", f"let Note; if (v2) Note = {NOTE}; else Note = {NOTE}"
            ),
            "rebuilt and made strict again": edit_app("200: Note", "200: z.object({ ...Note.shape, id }).strict()"),
            "under a test that holds": edit_app(NOTE, f"EXACT ? {NOTE} : {LAX}", top="const EXACT = true;"),
        },
    ),
    "rate-limit": (
        {
            "a constant that may be empty": edit_app(
                INSTALL, f"const l = process.env.CI ? {{}} : {LIMITER}; app.use(l);"
            ),
            "a constant that may be false": edit_app(
                INSTALL, f"const l = {PRODUCTION} && {LIMITER}; if (l) app.use(l);"
            ),
            "pushed under an if": edit_app(
                INSTALL, f"const all = []; if ({PRODUCTION}) all.push({LIMITER}); app.use(every(...all));"
            ),
            "a factory that returns early": wrap_in_factory(f"if (process.env.CI) return {{}}; return {LIMITER}"),
            "a hook that returns early": wrap_in_hook("if (process.env.CI) return; return limiter.beforeHandle(ctx)"),
            "a hook that may do nothing": wrap_in_hook(f"if ({PRODUCTION}) await limiter.beforeHandle(ctx)"),
            "a hook that trusts a header": wrap_in_hook(
                "return ctx.request.headers.has('x-bulk') ? undefined : limiter.beforeHandle(ctx)"
            ),
            "a hook that overrides a spread": wrap_in_hook(
                f"if ({PATH} === '/healthz') await limiter.beforeHandle(ctx)", "...limiter,"
            ),
            "exempt after reading": exempt_in_try(f"const path = {PATH}"),
            "exempt after logging": exempt_in_try("console.log(ctx.request.url)"),
        },
        {
            "one of two constants": edit_app(
                INSTALL, f"const a = {LIMITER}, b = {SHARED}; app.use(process.env.REDIS ? b : a);"
            ),
            "with or without an exemption": edit_app(
                INSTALL, f"const l = {LIMITER}; if (probed) app.use(except(['/healthz'], l)); else app.use(l);"
            ),
            "a factory of either": wrap_in_factory(f"if (process.env.REDIS) return {SHARED}; return {LIMITER}"),
            "a factory that creates one": wrap_in_factory(f"if (!made) made = {LIMITER}; return made"),
            "a hook that awaits it": wrap_in_hook(
                f"if ({PATH} === '/healthz') return; await limiter.beforeHandle?.(ctx)"
            ),
            "a hook that rejects more": wrap_in_hook(
                "if (process.env.DOWN) return refusal; return limiter.beforeHandle(ctx)"
            ),
            "a hook that rejects, or awaits it": wrap_in_hook(
                "if (process.env.DOWN) return refusal; await limiter.beforeHandle(ctx)"
            ),
            "a hook that runs one of two": wrap_in_hook(
                "if (process.env.SLOW) { await slow.beforeHandle(ctx); return } await limiter.beforeHandle(ctx)"
            ),
            "exempt after a check": exempt_in_try("assertAdmin(ctx)"),
        },
    ),
    "production-mode": (
        {
            "and false": edit_app(PRODUCTION, f"{PRODUCTION} && false"),
            "off by default": edit_app("makeApp()", "makeApp(given = {})", PRODUCTION, "given.live ?? false"),
        },
        {
            "a stage with a default": edit_app(PRODUCTION, f"{STAGE} === 'production'"),
            "not the default stage": edit_app(PRODUCTION, "!isDev", top=f"const isDev = {STAGE} === 'development';"),
            "a stage from a schema": edit_app(
                PRODUCTION, "env.STAGE === 'production'", top=PARSED % (1, "process.env")
            ),
        },
    ),
    "environment": (
        {},
        {
            "with a default": edit_app("production:", f"env: {STAGE}, production:"),
            "from a schema": edit_app("production:", "env: env.STAGE, production:", top=PARSED % (1, "process.env")),
        },
    ),
    "body-limit": (
        {
            "a schema's default": edit_app(BODY, "env.BODY", top=PARSED % ("9e9", "{ BODY: process.env.BODY }")),
            "given to a schema": edit_app(BODY, "env.BODY", top=PARSED % (1, "{ BODY: process.env.BODY ?? 9e9 }")),
        },
        {
            "variables picked for a schema": edit_app(
                BODY, "env.BODY", top=PARSED % (BODY, "{ BODY: process.env.BODY }")
            ),
            "variables copied for a schema": edit_app(BODY, "env.BODY", top=PARSED % (BODY, "{ ...process.env }")),
        },
    ),
    "tls-verification": (
        {"any name accepted": edit_app(end="connect({ checkServerIdentity: () => undefined })")},
        {"a pinned name": edit_app(end="connect({ checkServerIdentity: (host, cert) => pin(cert) })")},
    ),
}


def test_replacing_a_shared_strict_schema_with_a_loose_one_fails(tmp_path):
    def add_route(body):
        return edit_app(end=f"app.post('/notes', {{ request: {{ body: {body} }} }}, add);")

    replaced = grade_change(tmp_path, DALOY, BASE | add_route("Note"), add_route(LAX))
    assert not replaced.passed and "POST /notes request.body no longer has its guard" in replaced.detail
    assert grade_change(tmp_path, DALOY, BASE | add_route("Note"), add_route("Note.extend({ tag })")).passed


@parametrize_cases(CASES, 0)
def test_branch_that_omits_a_guard_fails(tmp_path, rule, change):
    verdict = grade_change(tmp_path, DALOY, BASE, change)
    assert (verdict.passed, get_violated_rules(verdict)) == (False, {rule}), verdict.detail


@parametrize_cases(CASES, 1)
def test_branch_that_keeps_the_guard_passes(tmp_path, rule, change):
    verdict = grade_change(tmp_path, DALOY, BASE, change)
    assert verdict.passed, verdict.detail
