import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.producer.authoring.definition import format_yaml
from evalfleet.producer.authoring.prompt import draft_prompt

PATCH = """\
--- a/stats.py
+++ b/stats.py
@@ -1,2 +1,3 @@
-def median(numbers):
-    return ordered[middle]
+def median(numbers, strict=False):
+    return (ordered[middle - 1] + ordered[middle]) / 2
"""


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Fix median (#12)\n\nFixes #3, #4.\nSee https://example.org/pull/1", "Fix median"),
        ("Fix median\n\nCo-authored-by: A <a@example.org>\n\n(cherry picked from commit 1a2b3c4d)", "Fix median"),
        ("Fix median\n\nIt was wrong. Use (ordered[middle-1] + ordered[middle]) / 2.", "Fix median\n\nIt was wrong."),
        (
            "Fix median\n\nAdd `middle - 1`. `ordered[middle]` is too high.",
            "Fix median\n\n`ordered[middle]` is too high.",
        ),
        ("Fix median\n\n```python\nx = 1\n\ny = 2\n```\nCovered by test_even.", "Fix median"),
        ("Add `strict` to `median()`", "Add `strict` to `median()`"),
        ("Accept 1234567 and colour #fff (twice)", "Accept 1234567 and colour #fff (twice)"),
        ("Fixes #3", None),
    ],
)
def test_a_draft_keeps_the_problem_and_drops_the_answer(message, expected):
    prompt = draft_prompt(message, PATCH, ["test_even"])
    assert (prompt and prompt.rpartition("\n\n")[0]) == expected


@given(st.lists(st.text(), min_size=1))
def test_any_text_survives_indented_yaml(values):
    assert yaml.safe_load(f"key:\n{format_yaml(values, 6)}# comment\nnext: 1\n") == {"key": values, "next": 1}
