import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.records.verdict import NoVerdictError
from evalfleet.rows.batch import Row
from evalfleet.rows.matching.modes import get_expected_value_error, match_output
from evalfleet.rows.matching.numbers import extract_value
from evalfleet.rows.reasoning import extract_answer


def create_row(expected):
    is_list = isinstance(expected, list)
    return Row("1", "", json.dumps(expected) if is_list else expected, "", is_list=is_list)


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("<think>Lisbon? No.</think>Porto", "Porto"),
        ("Lisbon? No.\n</think>\n\nPorto", "Porto"),
        ("<think>Lisbon, or", ""),
        ("<think>a</think>Porto\n<think>Lisbon, or", "Porto"),
        ("<Thinking>a</Thinking>Por<think>b</think>to", "Porto"),
        ("<think>End with </think>? Lisbon.</think>Porto", "Porto"),
        ("[THINK]Lisbon?[/THINK]Porto", "Porto"),
        ("<|channel|>analysis<|message|>Lisbon?<|end|><|channel|>final<|message|>Porto", "Porto"),
        ("Use a <think> tag.", "Use a <think> tag."),
        ('{"text": "a</think>b"}', '{"text": "a</think>b"}'),
    ],
)
def test_reasoning_is_separated_from_the_answer(output, answer):
    assert extract_answer(output) == answer


@pytest.mark.parametrize(
    ("match", "expected", "passing", "failing"),
    [
        ("regex", ["Oslo", "Christiania"], ["Christiania"], ["Madrid"]),
        ("exact", ["Oslo", "Christiania"], ["Oslo"], ['["Oslo", "Christiania"]']),
        ("contains", ["Oslo", "Christiania"], ["In Oslo."], ["Madrid"]),
        ("exact", '["a", "b"]', ['["a", "b"]'], ["a"]),
        ("json", ["a", "b"], ['<think>x</think>["a", "b"]'], ['"a"']),
        ("contains", "Lisbon", ["<think>Porto?</think>Lisbon"], ["<think>Lisbon? No.</think>Porto", "<think>Lisbon"]),
        ("regex", "^<think>.*</think>", ["<think>a</think>b"], ["b"]),
        ("number", [1, 2.5], ["5/2", "1"], ["2"]),
        ("number", "2", ["4/2", r"\boxed{2x} or \boxed{2}", "2 m^3"], ["1/2", r"\boxed{\frac{1}{2}}", "1 1/2"]),
        ("number", "5", [r"\$5", "3-5", r"\boxed{x = 5}", "**5**", r"\boxed 5"], [r"-\$5", "$-5", "-**5**", "5/0"]),
        ("number", "0.5", ["1/2", r"$\dfrac12$", "½", r"\boxed{\tfrac{2}{4}}"], ["-1/2", r"-\frac{1}{2}"]),
        ("number", "-1.5", [r"-1\frac{1}{2}", "-1 1/2", "-1½", r"\frac{-3}{2}"], ["1 1/2"]),
        ("number", "48", [r"\boxed{48}\text{ cm}^2", r"\boxed{48 \text{ cm}^2}", "48 cm²", r"48^\circ"], []),
        ("number", "70000", [r"\boxed{70,\!000}", r"\boxed{\$70\,000}", r"7 \times 10^4", "7×10⁴"], ["70,001"]),  # noqa: RUF001
        ("number", "18", [r"\boxed{18} eggs in 7 days", r"\boxed{\textbf{18 eggs}}", r"\boxed{18} in \boxed{}"], []),
        (
            "number",
            "18",
            ["#### 18\nThat took 3 steps.", "#### Step 1\nIt is 18", "#### 2 Totals\nIt is 18"],
            ["#### 3"],
        ),
        ("number", "3 + 2 = <<3+2=5>>5\n#### 5", ["It is 5."], ["It is 2."]),
        ("number", "1937", ["12/25/1937"], []),
    ],
)
def test_only_the_final_answer_is_matched_with_any_expected_item(match, expected, passing, failing):
    row = create_row(expected)
    assert get_expected_value_error(match, row) is None
    assert [output for output in passing + failing if match_output(match, row, output).passed] == passing


def test_expressions_are_compared_symbolically_within_a_cpu_limit(monkeypatch):
    cases = [
        ("number", "1024", ["It is 2^{10}.", r"\boxed{4^5}"], [r"\boxed{1024x}", r"\boxed{3, 1024}", r"\sqrt{1024}"]),
        ("number", "3", [r"\boxed{\sqrt9}"], [r"It is 2\sqrt{3}.", "2^3", r"3\pi", r"\boxed{\text{not } 3}"]),
        ("math", r"\frac{\sqrt2}{2}", [r"So it is \boxed{\frac{1}{\sqrt{2}}}."], ["0.707", "2"]),
        ("math", "x^2 + 1", ["1 + x^2"], ["1", r"\boxed{x^2 - 1}"]),
        ("math", r"\text{Evelyn}", [r"It is \boxed{\text{Evelyn}}"], [r"\boxed{\text{Carla}}"]),
    ]
    for match, expected, passing, failing in cases:
        assert [text for text in passing + failing if match_output(match, create_row(expected), text).passed] == passing
    monkeypatch.setattr("evalfleet.rows.matching.symbolic.CPU_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(NoVerdictError, match="timed out"):
        match_output("number", create_row("1"), r"\boxed{9^{9^{9^9}}}")


@pytest.mark.parametrize(
    ("cell", "passing"), [('["Oslo", "1"]', ["Oslo", "1"]), ("['Oslo']", ["Oslo"]), ("[1, 2]", ["[1, 2]"])]
)
def test_a_table_cell_is_a_list_only_if_its_items_are_strings(cell, passing):
    assert [
        text for text in ("Oslo", "1", cell) if match_output("exact", Row("1", "", cell, ""), text).passed
    ] == passing


@pytest.mark.parametrize(
    ("match", "expected"), [("number", "3,5"), ("number", "3 or 4"), ("exact", []), ("contains", ["a", ""])]
)
def test_an_ambiguous_or_vacuous_expected_value_is_rejected(match, expected):
    assert get_expected_value_error(match, create_row(expected))


@given(
    st.fractions(max_denominator=10**6), st.sampled_from(["So {}.", r"$\boxed{{{}}}$ in 7 days", "2 steps\n#### {}"])
)
def test_any_rational_round_trips(value, template):
    for text in (str(value), rf"\frac{{{value.numerator}}}{{{value.denominator}}}"):
        assert extract_value(template.format(text)) == value


@given(st.lists(st.sampled_from([*"{}^/-., 01e#\n", r"\frac", r"\boxed", r"\text", "####", "²", "½"]), max_size=12))
def test_extraction_accepts_any_text(parts):
    assert isinstance(extract_value("".join(parts)), Fraction | str | None)
