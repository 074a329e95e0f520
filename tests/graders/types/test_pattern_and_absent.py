from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet.graders.files.blanking import blank_parts
from evalfleet.graders.files.regexes import RegexTimeoutError
from evalfleet.graders.registry import build_grader
from evalfleet.records.task import GraderSpec
from tests.graders.support import build_context, grade_change

CALL = {"type": "pattern", "files": "src/**", "regex": r"timingSafeEqual\s*\("}
WORD = {"files": "src", "regex": "secret"}
ALL_PARTS = ["comments", "imports", "strings"]


def test_pattern_reports_the_match_location_or_the_searched_files(tmp_path):
    passing = grade_change(tmp_path, CALL, {}, {"src/a/b.ts": "let é;\nif (timingSafeEqual (a, b)) go()"})
    assert (passing.passed, passing.detail) == (True, "src/a/b.ts:2: timingSafeEqual (")
    unselected = {"src/a.ts": "", "tests/a.ts": "timingSafeEqual()", "src/node_modules/a.js": "timingSafeEqual()"}
    failing = grade_change(tmp_path, CALL, {}, unselected)
    assert not failing.passed
    assert failing.detail.endswith("was not found outside comments in src/** (1 file)")
    assert grade_change(tmp_path, CALL, {}, {}).detail.startswith("no file matches src/**")


@pytest.mark.parametrize("regex", [r"TODO\(ana\)", r"// see parse\(", r"\(c\) 2020", r"version 2 \(MIT\)"])
def test_a_regex_with_a_comment_marker_or_no_call_searches_comments(tmp_path, regex):
    comments = {"src/a.ts": "// see parse()\n/* TODO(ana): (c) 2020, version 2 (MIT) */"}
    assert grade_change(tmp_path, CALL | {"regex": regex}, {}, comments).passed


def test_a_comment_is_not_a_call_but_can_be_searched(tmp_path):
    comment = {"src/a.ts": "// timingSafeEqual(a, b) secret"}
    assert not grade_change(tmp_path, CALL, {}, comment).passed
    assert grade_change(tmp_path, CALL | {"ignore": []}, {}, comment).passed
    assert grade_change(tmp_path, {"type": "pattern", **WORD}, {}, comment).passed


@pytest.mark.parametrize(
    ("name", "source", "part"),
    [
        ("a.ts", "/* a\n secret */ go()", "comments"),
        ("a.ts", "import {\n  secret,\n} from 'x'", "imports"),
        ("a.js", "const { secret } = require('x')", "imports"),
        ("a.ts", "export { secret } from 'x'", "imports"),
        ("a.tsx", "go(`a ${b} secret`, <p>secret</p>)", "strings"),
        ("a.py", "go()  # secret", "comments"),
        ("a.py", "from x import (\n    secret,\n)", "imports"),
        ("a.go", 'import (\n\t"secret"\n)', "imports"),
        ("a.go", "var a = `secret`", "strings"),
        ("a.sh", "go # secret", "comments"),
    ],
)
def test_each_part_of_source_can_be_ignored(tmp_path, name, source, part):
    others = [other for other in ALL_PARTS if other != part and (part, other) != ("imports", "strings")]
    change = {f"src/{name}": source}
    assert grade_change(tmp_path, {"type": "pattern", "ignore": others, **WORD}, {}, change).passed
    assert not grade_change(tmp_path, {"type": "pattern", "ignore": part, **WORD}, {}, change).passed
    assert grade_change(tmp_path, {"type": "absent", "ignore": part, **WORD}, {}, change).passed


@pytest.mark.parametrize("source", ["go('http://x', secret)", "go(`${secret}`)", "go(/\\/*/, secret) /**/"])
def test_code_that_looks_like_a_comment_or_string_is_still_code(tmp_path, source):
    assert grade_change(tmp_path, {"type": "pattern", "ignore": ALL_PARTS, **WORD}, {}, {"src/a.ts": source}).passed


@settings(max_examples=150)
@given(st.text("ab/*'\"`#\\${}\n é;", max_size=40), st.sampled_from(["a.ts", "a.py", "a.go"]))
def test_blanking_preserves_offsets_and_line_breaks(text, path):
    blanked = blank_parts(ALL_PARTS, path, text, must_parse=False)
    assert all(new in (old, " ") and (old == "\n") == (new == "\n") for old, new in zip(text, blanked, strict=True))


def test_at_least_sums_matches_over_files_that_are_not_excluded(tmp_path):
    grader = {"type": "pattern", "files": "src/*.{ts,js}", "regex": "^secret$", "at_least": 2}
    change = {"src/a.ts": b"\xef\xbb\xbfsecret\r\n", "src/b.js": "secret"}
    assert grade_change(tmp_path, grader, {}, change).passed
    assert "only 1 of 2" in grade_change(tmp_path, grader | {"exclude": "**/*.js"}, {}, change).detail


def test_absent_paths_match_directories_files_and_symlinks(tmp_path):
    grader, before = {"type": "absent", "paths": ["legacy/", "app/[id].ts"]}, {"legacy/a/b.js": "", "legacy2": ""}
    assert grade_change(tmp_path, grader, before, {}).detail == "legacy must not exist"
    assert grade_change(tmp_path, grader, before, {"legacy": None}).passed
    assert not grade_change(tmp_path, grader, before, {"legacy": Path("gone")}).passed
    assert not grade_change(tmp_path, grader, before, {"legacy": None, "app/[id].ts": ""}).passed


def test_symlinks_are_not_followed_and_cannot_hide_a_match(tmp_path):
    (tmp_path / "outside").write_text("secret")
    link = {"src/b.ts": tmp_path / "outside"}
    assert not grade_change(tmp_path, {"type": "pattern", **WORD}, {}, link).passed
    absent, before = {"type": "absent", "files": "src/*.ts", "regex": "secret"}, {"src/a.ts": ""}
    assert "src/b.ts is now a link" in grade_change(tmp_path, absent, before, link).detail
    assert "src is now a link" in grade_change(tmp_path, absent, before, {"src": Path("x"), "x/a.ts": "secret"}).detail
    assert grade_change(tmp_path, absent, before, {"src/b.ts": Path("a.ts")}).passed


@pytest.mark.parametrize("kind", ["pattern", "absent"])
@pytest.mark.parametrize(
    ("keys", "content", "reason"),
    [
        ({"ignore": "comments"}, "secret(((", "src/a.ts:1: does not parse"),
        ({}, b"secret" + bytes(17 << 20), "src/a.ts is too large"),
    ],
    ids=["broken", "huge"],
)
def test_an_unreadable_file_fails_with_the_reason(tmp_path, kind, keys, content, reason):
    verdict = grade_change(tmp_path, {"type": kind, **WORD, **keys}, {}, {"src/a.ts": content})
    assert not verdict.passed
    assert reason in verdict.detail


@pytest.mark.parametrize("kind", ["pattern", "absent"])
def test_catastrophic_backtracking_times_out(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("evalfleet.graders.files.regexes._CPU_TIMEOUT_SECONDS", 0.2)
    grader = build_grader(GraderSpec(type=kind, id=kind, files="src", regex="(a|aa)+$"), tmp_path, tmp_path)
    with pytest.raises(RegexTimeoutError, match=r"src/a\.ts"):
        grader.check(build_context(tmp_path, {}, {"src/a.ts": "a" * 80 + "!"}))


def test_binary_bytes_do_not_hide_a_match(tmp_path):
    assert not grade_change(tmp_path, {"type": "absent", **WORD}, {}, {"src/a.js": b"/*\0\xff*/ secret"}).passed
