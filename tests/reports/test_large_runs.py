"""Results with enough cases to be compressed in memory."""

import json
import tracemalloc
from random import Random

import pytest

from evalfleet.errors import CorruptDataError, UsageError
from evalfleet.records.base import decode_record
from evalfleet.records.plan import Arm
from evalfleet.records.results import Results
from evalfleet.reports.analysis.comparable import read_comparable
from evalfleet.reports.analysis.diff import compare_arms
from evalfleet.runs.lookup import find_run
from evalfleet.runs.outcomes import read_outcomes
from evalfleet.store import open_store
from evalfleet.workers.aggregate import compute_results
from tests.support.results import make_run, write_verdicts
from tests.support.rows import write_lines, write_rows

JSON_LIKE_IDS = ['","cases":[', ',"input_digests":{', "\t]", "\\", "cases", "input_digests"]
CASES = {name: "pf" if index % 3 else "pp" for index, name in enumerate([*JSON_LIKE_IDS, *map(str, range(2100))])}


@pytest.fixture(scope="module")
def large_run():
    plan, results, outcomes = make_run(CASES, (Arm(agent="codex"), dict.fromkeys(CASES, "fe")))
    results.red_flags = ["x" * (1 << 20)]  # Exceeds the size above which results.json is parsed incrementally.
    return plan, results, outcomes


def test_large_results_are_plain_json_and_round_trip(large_run, tmp_path):
    _, results, _ = large_run
    data = results.encode()
    assert data.count(b"\n") == 1
    assert json.loads(data) == json.loads(results.model_dump_json())
    for content in (data, json.dumps(json.loads(data), indent="\t").encode()):
        (tmp_path / "results.json").write_bytes(content)
        assert decode_record(Results, content, "it") == read_comparable(tmp_path / "results.json") == results
    for corrupt in (data[: len(data) // 2], data.replace(b'{"id":"2000"', b'{"id:"2000"')):
        with pytest.raises(CorruptDataError):
            decode_record(Results, corrupt, "it")


def test_edited_large_results_are_parsed_or_rejected(large_run, tmp_path):
    data, path = large_run[1].encode(), tmp_path / "results.json"
    for content in (b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), data.replace(b"},{", b"},\n\t{")):
        path.write_bytes(content)
        assert read_comparable(path) == large_run[1]
    for content, message in (data * 2, "second document"), (data.replace(b'{"id":"5"', b'{"id":"6"'), "listed twice"):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=message):
            read_comparable(path)


def test_known_outcomes_are_deduplicated_and_sorted_in_plan_order(large_run, tmp_path):
    plan, _, outcomes = large_run
    known = Random(1).sample(outcomes * 2, len(outcomes) * 2)
    assert list(read_outcomes(open_store(str(tmp_path)), plan, known)) == [
        outcome for outcome in outcomes if outcome.status != "error"
    ]


def test_comparison_is_independent_of_case_order(large_run, tmp_path):
    new_cases = dict(reversed((CASES | {"0": "ff", "added": "f"}).items()))
    del new_cases["2099"], new_cases["\t]"]
    comparison = compare_arms(large_run[1], read_comparable(write_verdicts(tmp_path / "new", new_cases)), (0, 0))
    assert (comparison.regressions, comparison.added, comparison.removed) == (["0"], ["added"], ["\t]", "2099"])


def test_a_summary_holds_no_failing_row_in_memory(cli):
    row_count = 4100
    write_lines(cli, ({"id": f"r{n}", "output": "wrong " * 20} for n in range(row_count)), "out.jsonl")
    cli("rows", write_rows(cli, row_count), "--outputs", "out.jsonl", "--match", "exact", code=1)
    store = open_store(cli.env["EVALFLEET_STORE"])
    plan = find_run(store, "latest")
    compute_results(store, plan)  # Excludes imports from the measurement.
    tracemalloc.start()
    results, outcomes = compute_results(store, plan)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert results.failed == len(outcomes) == row_count
    assert retained_bytes < 150 * row_count
