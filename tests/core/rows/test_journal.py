from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet.records.verdict import Verdict
from evalfleet.rows.journal import Journal, JournalEntry, Output, RowGrade
from evalfleet.store import open_store

STEP = st.tuples(st.integers(0, 1), st.integers(0, 1), st.sampled_from(["output", "pass", "fail", "error", "compact"]))


@settings(max_examples=40)
@given(st.lists(STEP, max_size=10))
def test_the_first_output_and_first_grade_win_across_writers(tmp_path_factory, steps):
    store = open_store(str(tmp_path_factory.mktemp("store")))
    writers, outputs, grades = [Journal(store, "r", 0), Journal(store, "r", 0)], {}, {}
    for index, (writer, trial, step) in enumerate(steps):
        if step == "compact":
            writers[writer].compact()
        elif step == "output":
            writers[writer].append([JournalEntry(trial, Output(str(index) * 3000**trial))])
            assert writers[writer].read_output(trial) == outputs.setdefault(trial, Output(str(index) * 3000**trial))
        else:
            writers[writer].append([JournalEntry(trial, verdict=RowGrade(step, str(index)))])
            if trial not in grades or grades[trial].status == "error":
                grades[trial] = RowGrade(step, str(index))
    reader = Journal(store, "r", 0)
    assert reader.grades == grades
    assert [reader.read_output(trial) for trial in (0, 1)] == [outputs.get(trial) for trial in (0, 1)]


def test_a_verdict_is_stored_in_the_format_1_layout(tmp_path):
    store = open_store(str(tmp_path))
    grade = RowGrade.from_verdict(Verdict(False, "second", {"rank:a": 2, "rank:b": None}))
    with Journal(store, "r", 0) as journal:
        journal.append([JournalEntry(3, verdict=grade)])
    assert store.get("runs/r/batches/0/0.jsonl").splitlines() == [
        b'{"format":1,"segments":1}',
        b'{"trial":3,"verdict":{"status":"fail","why":"second","ranks":[2,null]}}',
    ]
