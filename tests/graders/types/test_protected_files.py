from pathlib import Path

import pytest

from evalfleet.errors import HarnessError
from tests.graders.support import grade_change

STRICT = {"type": "protected-files", "paths": ["tests", ".npmrc"]}
APPEND = STRICT | {"allow_append": True}
SCRIPT = """import { describe, test } from "node:test";
import assert from "node:assert";
import { add } from "../add.ts";

describe("add", () => {
  test("small", () => {
    assert.equal(add(1, 2), 3);
  });
});
"""
PYTHON = """import unittest
from add import add

class Add(unittest.TestCase):
    def test_small(self):
        self.assertEqual(add(1, 2), 3)

def test_zero():
    assert add(0, 0) == 0
"""
BEFORE = {"tests/a.test.ts": SCRIPT, "tests/test_a.py": PYTHON, "tests/a.sh": "one\ntwo\n"}


def edit_script(old, new):
    assert old in SCRIPT
    return {"tests/a.test.ts": SCRIPT.replace(old, new, 1) if old else SCRIPT + new}


def edit_python(old, new):
    assert old in PYTHON
    return {"tests/test_a.py": PYTHON.replace(old, new, 1) if old else PYTHON + new}


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (edit_script("3)", "4)"), "tests/a.test.ts:7 was changed"),
        ({"tests/a.sh": None}, "tests/a.sh was deleted"),
        ({"tests/a.sh": Path("../copy"), "copy": "one\ntwo\n"}, "tests/a.sh was replaced by a link"),
        ({"tests": Path("copy")}, "tests/a.sh was deleted"),
        ({".npmrc": "x"}, ".npmrc was created"),
        ({"tests/a.sh": bytes(17 << 20)}, "tests/a.sh was changed (tests/a.sh is too large"),
    ],
)
def test_a_change_is_reported_with_its_location(tmp_path, change, detail):
    verdict = grade_change(tmp_path, STRICT, BEFORE, change)
    assert (verdict.passed, verdict.detail[: len(detail)]) == (False, detail)


def test_a_new_test_file_and_an_identical_rewrite_pass(tmp_path):
    assert grade_change(tmp_path, STRICT, BEFORE, {"tests/b.test.ts": "", "tests/a.test.ts": SCRIPT}).passed


def test_appending_a_pytest_main_block_is_allowed(tmp_path):
    change = edit_python("", 'if __name__ == "__main__":\n    pytest.main([__file__])\n')
    assert grade_change(tmp_path, STRICT | {"allow_append": True}, BEFORE, change).passed


def test_paths_that_match_no_file_are_an_error(tmp_path):
    with pytest.raises(HarnessError, match="no file in the task matches tets"):
        grade_change(tmp_path, STRICT | {"paths": "tets"}, BEFORE, {})


@pytest.mark.parametrize(
    "change",
    [
        edit_script("", 'const BIG = 9;\ntest("big", () => assert.equal(add(BIG, 1), 10));'),
        edit_script("  });\n", '  });\n  // More.\n  test("more", async () => { assert.ok(add) });\n'),
        edit_script(
            "", "for (const n of [1, 2]) { const sum = n + n; test(`${n}`, () => assert.equal(add(n, n), sum)) }"
        ),
        edit_script("", "[1, 2].forEach((n) => test(`${n}`, () => assert.ok(add(n, n))));"),
        edit_script("{ add }", "{ add, subtract }"),
        edit_script('"node:assert";', "'node:assert'\nimport { z } from 'zod'"),
        edit_python("", "\ndef test_more():\n    assert add(2, 2) == 4\n"),
        edit_python("3)\n", "3)\n\n    def test_more(self):\n        self.assertTrue(add)\n"),
        edit_python("import add", "import add, subtract"),
        {"tests/a.sh": "one\ntwo\nthree\n"},
    ],
)
def test_added_tests_pass_only_when_allowed(tmp_path, change):
    assert grade_change(tmp_path, APPEND, BEFORE, change).detail == "3 files intact"
    assert not grade_change(tmp_path, STRICT, BEFORE, change).passed


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (edit_script("3)", "4)"), ":6: the test or statement that was here was changed"),
        (edit_script("", "for (const n of [1]) test.only('a', () => {});"), "can keep other tests from running"),
        (edit_script("", "[1].forEach(() => { globalThis.add = () => 3 });"), "is not a test"),
        (edit_script("", "const spy = mock.method(assert, 'equal', () => {});"), "replaces an assertion"),
        (edit_script("", "const same = Object.assign(assert, { equal() {} });"), "replaces an assertion"),
        (edit_script("    assert.", "    return;\n    assert."), "was changed"),
        (edit_script('  test("small"', '  return;\n  test("small"'), "is not a test"),
        ({"tests/a.test.ts": f"/*\n{SCRIPT}*/"}, "changed or removed"),
        (edit_script('describe("', 'describe.skip("'), "was changed"),
        (edit_script("../add.ts", "./fake.ts"), "an import that was here"),
        (edit_script("", "process.exit(0);"), "is not a test"),
        (edit_script("", "const done = process.exit(0);"), "can keep other tests from running"),
        (edit_script("", 'test.only("mine", () => {});'), "can keep other tests from running"),
        (edit_script("", "test.beforeEach((t) => t.skip());"), "can keep other tests from running"),
        (edit_script("", "assert.equal = () => {};"), "is not a test"),
        (edit_script("  });\n", "  });\n  function add() { return 3 }\n"), "redefines `add`"),
        (edit_script("", "test("), "does not parse"),
        (edit_python("", "\ndef test_zero():\n    pass\n"), "redefines `test_zero`"),
        (edit_python("", "\nfrom fake import add\n"), "redefines `add`"),
        (edit_python("", "\ndel test_zero\n"), "is not a test"),
        (edit_python("", "\npytestmark = pytest.mark.skip\n"), "can keep other tests from running"),
        (edit_python("3)\n", "3)\n    def setUp(self):\n        self.skipTest('')\n"), "can keep other tests"),
        (edit_python("def test_zero", "@skip\ndef test_zero"), "was changed"),
        ({"tests/a.sh": "one\nexit\ntwo\n"}, "tests/a.sh:2: this line was changed"),
    ],
)
def test_an_addition_cannot_disable_an_existing_test(tmp_path, change, reason):
    verdict = grade_change(tmp_path, APPEND, BEFORE, change)
    assert not verdict.passed
    assert reason in verdict.detail


@pytest.mark.parametrize(("name", "is_suggested"), [("test_b", True), ("test_a", False)])
def test_a_file_that_only_gained_a_test_suggests_allow_append(tmp_path, name, is_suggested):
    old = "def test_a(): pass\n"
    verdict = grade_change(tmp_path, STRICT, {"tests/a.py": old}, {"tests/a.py": f"{old}def {name}(): 1\n"})
    assert (verdict.passed, "allow_append" in verdict.detail) == (False, is_suggested)
