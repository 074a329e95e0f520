import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.errors import UsageError
from evalfleet.reports.analysis.comparable import read_comparable
from tests.support.results import make_results

VERDICT_LINES = '{"id": "007", "pass": true}\n{"id": "7", "pass": false}\n{"id": "007", "pass": false}\n'
MINIMAL_RESULTS = {
    "format": 1,
    "run": "20270102-131045-ab12",
    "state": "finished",
    **{"trials": 3, "passed": 2, "failed": 1, "errors": 0},
    "arms": [
        {
            **{"agent": "claude", "model": "m", "ablation": "full", "k": 3},
            **{"pass_at_1": 0.6667, "pass_at_k": 1.0, "pass_all_k": 0.0, "failing_graders": {"hidden": 1}},
            "cases": [{"id": "fix-parser", "passed": 2, "failed": 1, "errors": 0}],
        }
    ],
}


def parse_content(directory, content):
    path = directory / "file"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_comparable(path)


def get_counts(results):
    return {case.id: (case.passed, case.failed, case.errors) for case in results.arms[0].cases}


@pytest.mark.parametrize(
    "content",
    [
        VERDICT_LINES,
        "\ufeff" + VERDICT_LINES.replace("\n", "\r\n"),
        "\n \n" + VERDICT_LINES.replace("\n", "\n\n").rstrip(),
        VERDICT_LINES.replace("\n{", "\n\ufeff{"),
        VERDICT_LINES.replace('"7"', "7"),
        VERDICT_LINES.replace('"id"', '"ID"').replace('"pass"', '"Pass"'),
        VERDICT_LINES.replace("}", ', "why": "a \u2028 b", "meta": {"arms": [1]}}'),
        json.dumps([json.loads(line) for line in VERDICT_LINES.splitlines()], indent=2),
    ],
)
def test_equivalent_verdict_encodings_parse_identically_and_a_repeated_id_is_a_repeat(tmp_path, content):
    assert get_counts(parse_content(tmp_path, content)) == {"007": (1, 1, 0), "7": (0, 1, 0)}


@pytest.mark.parametrize(
    "extra_keys", ["", ', "pass": "true"', ', "pass": 1', ', "pass": null', ', "pass": true, "status": "error"']
)
def test_a_verdict_with_no_boolean_pass_is_an_error(tmp_path, extra_keys):
    assert get_counts(parse_content(tmp_path, f'{VERDICT_LINES}{{"id": "x"{extra_keys}}}'))["x"] == (0, 0, 1)


@pytest.mark.parametrize("indent", [None, 2])
def test_results_with_only_the_documented_keys_are_parsed(tmp_path, indent):
    results = parse_content(tmp_path, json.dumps(MINIMAL_RESULTS, indent=indent))
    assert (results.arms[0].label, get_counts(results)) == ("claude m", {"fix-parser": (2, 1, 0)})


def test_generated_results_round_trip(tmp_path):
    results = make_results({"a": "pf", "b": "e-"})
    assert parse_content(tmp_path, results.encode()) == results


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no verdicts"),
        ('{"id": "a", "output": "x"}', "holds no verdicts"),
        (VERDICT_LINES + '{"id": "a", "pa', "file:4: broken JSON"),
        ('{"id": "a", "pa\n' + VERDICT_LINES, "file:1: broken JSON"),
        (VERDICT_LINES + '{"pass": true}', 'file:4: no "id"'),
        (VERDICT_LINES + "[1]", 'file:4: no "id"'),
        (VERDICT_LINES.encode("utf-16"), "not UTF-8"),
        ('{"id": "a", "pass": true, "format": 2}', "not 2; upgrade"),
        ("".join(f'{{"id": "a", "pass": true, "input_digest": "{d}"}}\n' for d in "xy"), "mixes two runs"),
        (json.dumps(MINIMAL_RESULTS | {"format": 2}), "not 2; upgrade"),
        (json.dumps(MINIMAL_RESULTS | {"arms": []}), "no list of `arms`"),
        (json.dumps(MINIMAL_RESULTS)[:-9], "broken JSON"),
        (json.dumps(MINIMAL_RESULTS | {"arms": [{"cases": [{"id": "a"}, {"id": "a"}]}]}), "listed twice"),
        (json.dumps(MINIMAL_RESULTS | {"arms": [{"cases": [{"id": "a", "passed": "x"}]}]}), "arms.0.cases.0.passed"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_invalid_file_raises_usage_error_with_its_location(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        parse_content(tmp_path, content)


keys = st.sampled_from(["id", "pass", "arms", "cases", "format", "agent", "status", "input_digest"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
)


@given(documents=st.lists(values, max_size=3))
def test_arbitrary_json_is_parsed_or_rejected_and_only_true_passes(tmp_path, documents):
    text = "\n".join(map(json.dumps, documents))
    try:
        results = parse_content(tmp_path, text)
    except UsageError as error:
        assert "file" in str(error)
    else:
        assert results.passed <= text.count('"pass": true')
