from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet.errors import HarnessError
from tests.graders.guardrails.edits import (
    APP,
    BASE,
    BODY,
    DALOY,
    edit_app,
    get_violated_rules,
)
from tests.graders.support import grade_change


@pytest.mark.parametrize(
    "source",
    [
        "export type * from './a'; export interface Box<out T, in out U> { item: T }",
        "function f(context: import('a').Context<any, any>, rows: import('a').Row[]) {}",
        "load<typeof import('a')>();",
        "export { default } from './a.json' with { type: 'json' };",
        "const rows = await sql<Row[]>`select 1`;",
        "interface Paper { abstract: string }",
    ],
)
def test_valid_syntax_missing_from_the_grammar_passes_and_masks_no_violation(tmp_path, source):
    assert grade_change(tmp_path, DALOY, BASE, {"src/more.ts": source}).passed
    assert get_violated_rules(grade_change(tmp_path, DALOY, BASE, {"src/more.ts": f"{source}\neval(a)"})) == {"eval"}


DOUBLING = "const f0 = (n) => n;" + "".join(f"const f{n + 1} = (n) => f{n}(n) + f{n}(n + 1);" for n in range(60))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (edit_app("return app;", "return (app;"), "does not parse"),
        ({"src/a.ts": b"\x00\xff\xfe" * 100}, "src/a.ts:1: does not parse"),
        ({"src/a.ts": "let a = " + "[" * 50_000 + "]" * 50_000}, "src/a.ts:1: nested too deeply"),
        ({"src/a.ts": b" " * (5 << 20)}, "src/a.ts is too large"),
        ({"src/a.ts": Path("../notes.txt"), "notes.txt": "eval(a)"}, "src/a.ts is now a link"),
        (edit_app(BODY, "f60(9e9)", top=DOUBLING), "bodyLimitBytes went from"),
        (edit_app(BODY, "9 ** 9 ** 9 ** 9"), "bodyLimitBytes went from"),
    ],
    ids=["broken", "binary", "deep", "huge", "link", "exponential", "overflow"],
)
def test_pathological_source_fails_with_a_reason(tmp_path, change, reason):
    verdict = grade_change(tmp_path, DALOY, BASE, change)
    assert not verdict.passed
    assert reason in verdict.detail


def test_unreadable_base_file_raises_harness_error_unless_excluded(tmp_path):
    base = BASE | {"public/bundle.js": b" " * (5 << 20)}
    with pytest.raises(HarnessError, match=r"the task's own public/bundle\.js is too large"):
        grade_change(tmp_path, DALOY, base, {})
    assert grade_change(tmp_path, DALOY | {"exclude": "public"}, base, {}).passed


@settings(max_examples=30)
@given(
    st.integers(0, len(APP)), st.integers(0, 40), st.sampled_from(["", "(", "}", "...", "=>", "`", "app", ",", "?."])
)
def test_arbitrarily_corrupted_source_produces_a_verdict(tmp_path, start, length, inserted):
    corrupted = {"src/app.ts": APP[:start] + inserted + APP[start + length :]}
    assert grade_change(tmp_path, DALOY, BASE, corrupted).detail
    assert grade_change(tmp_path, DALOY, BASE | corrupted, {"README.md": ""}).passed


def generate_expressions():
    def join_terms(parts):
        return st.tuples(parts, st.sampled_from("+*"), parts).map(lambda terms: "({} {} {})".format(*terms))

    return st.recursive(st.integers(1, 2000).map("{:_}".format), join_terms, max_leaves=4)


@settings(max_examples=15)
@given(generate_expressions())
def test_arithmetic_agrees_with_python(tmp_path, expression):
    assert grade_change(tmp_path, DALOY, BASE, edit_app(BODY, expression)).passed == (eval(expression) <= 2**20)
