import pytest

from evalfleet.errors import UsageError
from evalfleet.graders.registry import check_grader
from evalfleet.suites.loader import load_suite
from tests.support.cli import write_files

FILES = {
    "t/broken.py": "def grade(:",
    "t/other.py": "def other(trial): ...",
    "t/hidden/check.py": "def grade(trial): ...",
    "loop.yaml": "extends: loop.yaml",
    "blank.yaml": "extends:\nrules: {a: {forbid: b}}",
    "bad.yaml": "rules:\n  mine:\n    forbid_text: {files: a, regex: '('}",
}


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        ("{type: pattern, files: src, regex: '('}", ".regex: bad regex: missing )"),
        (r'{type: pattern, files: src, regex: "\bword"}', "single quotes"),
        ("{type: pattern, files: /src, regex: a}", ".files[0]: '/src' must be a relative path"),
        ("{type: pattern, files: '!src', regex: a}", "`exclude`"),
        ("{type: pattern, files: src, regex: a, ignore: comment}", "'comments', 'imports' or 'strings'"),
        ("{type: absent, regex: a}", "both `files` and a `regex`"),
        ("{type: response, not_regex: [a, '[']}", ".not_regex[1]: bad regex"),
        ("{type: response}", "give a `regex`"),
        ("{type: protected-file}", "did you mean 'protected-files'?"),
        ("{type: protected-files, paths: []}", ".paths: "),
        ("{type: command, run: a, must_run: b}", "`must_run` needs `junit`"),
        ("{type: command, run: ' '}", ".run: "),
        ("{type: guardrails, preset: daloy}", ".preset: unknown preset 'daloy'; did you mean 'daloyjs'?"),
        ("{type: guardrails}", "no rules to check"),
        ("{type: guardrails, preset: hono, skip: evil}", "unknown rule 'evil'; did you mean 'eval'?"),
        ("{type: guardrails, preset: blank.yaml}", "blank.yaml:1: extends: "),
        ("{type: guardrails, preset: loop.yaml}", "extends itself"),
        ("{type: guardrails, preset: bad.yaml}", "bad.yaml:3: rules.mine.forbid_text.regex: bad regex"),
        ("{type: guardrails, rules: {a: {forbids: b}}}", ".rules.a.forbids: unknown key 'forbids'; did you mean"),
        ("{type: guardrails, rules: {a: {forbid: 'eval()'}}}", "a name such as"),
        ("{type: python, file: none.py}", "none.py is not a file"),
        ("{type: python, file: broken.py}", "broken.py does not parse"),
        ("{type: python, file: other.py}", "has no `def grade(trial)`"),
        ("{type: python, file: hidden/check.py}", "move hidden/check.py beside task.yaml"),
    ],
)
def test_an_invalid_grader_is_rejected_on_load_with_its_location(tmp_path, grader, message):
    write_files(tmp_path, FILES | {"t/task.yaml": f"prompt: p\ngraders:\n  - {grader}"})
    with pytest.raises(UsageError) as raised:
        load_suite(tmp_path, check_grader)
    assert "task.yaml:3: graders[0]" in str(raised.value)
    assert message in str(raised.value)
