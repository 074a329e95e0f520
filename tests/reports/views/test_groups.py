import csv
import io
import json

import pytest

import evalfleet
from tests.support.cli import write_files

ROWS = [
    {"id": "1", "input": "a", "expected": "a", "level": 10, "topics": ["x", "y"], "cost": "=1+1", "tags": "p, q"},
    {"id": "2", "input": "a", "expected": "b", "level": 10, "topics": ["x"]},
    {"id": "3", "input": "a", "expected": "a", "level": 9, "topics": []},
    {"id": "4", "input": "a", "expected": "b"},
]


def list_rates(view):
    return [(group.value, group.cases, group.pass_at_1) for group in view.groups]


def test_rows_are_grouped_by_a_field_which_is_also_a_column(api_environment):
    write_files(api_environment.directory, {"rows.jsonl": "\n".join(map(json.dumps, ROWS))})
    run = evalfleet.run_rows("rows.jsonl", cmd=["cat"], match="exact", trials=2)
    assert list_rates(run.compute_groups("level")) == [(9, 1, 1), (10, 2, 0.5), (None, 1, 0)]
    assert list_rates(run.compute_groups("topics")) == [("x", 2, 0.5), ("y", 1, 1), (None, 2, 0.5)]
    assert [group.value for group in run.compute_groups("tag").groups] == ["p", "q", None]
    with pytest.raises(evalfleet.UsageError, match="did you mean 'level'"):
        run.compute_groups("levle")
    records = list(run.iter_trials())
    assert [record["level"] for record in records] == [10] * 4 + [9] * 2 + [None] * 2
    assert (records[0]["tags"], records[0]["field.cost"], records[0]["score"]) == (["p", "q"], "=1+1", 1)
    first = next(csv.DictReader(io.StringIO(api_environment("report", "latest", "--csv").out)))
    assert (first["topics"], first["field.cost"]) == ("x,y", "'=1+1")


@pytest.mark.long
def test_tasks_are_grouped_by_each_of_their_tags_for_each_arm(api_environment):
    files = {
        "a/task.yaml": "prompt: x\ntags: [easy, web]",
        "a/verify.sh": "true",
        "b/task.yaml": "prompt: x\ntags: web",
        "b/verify.sh": "test -e done",
    }
    evalfleet.run_suite(api_environment.suite(files), agent="noop,command", agent_cmd=["touch", "done"])
    groups = api_environment("report", "latest", "--by", "tag", "--json").json["groups"]
    assert [(group["value"], group["arm"], group["cases"], group["pass_at_1"]) for group in groups] == [
        ("easy", "noop", 1, 1),
        ("easy", "command", 1, 1),
        ("web", "noop", 2, 0.5),
        ("web", "command", 2, 1),
    ]
    assert "| web | noop | 2 | 50.0%" in api_environment("report", "latest", "--by", "tag", "--markdown").out
