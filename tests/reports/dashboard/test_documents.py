import json

from hypothesis import given
from hypothesis import strategies as st

from evalfleet.records.decisions import Confirmation, ObservedChanges, Rerun
from evalfleet.records.plan import Arm, Plan, Source
from evalfleet.records.results import Outcome
from evalfleet.records.task import Task
from evalfleet.reports.dashboard.documents import DocumentSource
from evalfleet.reports.dashboard.pagination import PageSpool, encode_document, paginate
from evalfleet.reports.dashboard.run_documents import iter_grid_lines
from evalfleet.runs.lookup import load_results
from evalfleet.store.directory import DirectoryStore
from evalfleet.workers.aggregate import aggregate_run, compute_results
from tests.support.sample_store import store_scripted_run


class RecordingStore(DirectoryStore):
    def __init__(self, root):
        super().__init__(root)
        self.accessed_keys = []

    def get(self, key):
        self.accessed_keys.append(key)
        return super().get(key)

    def keys(self, prefix):
        self.accessed_keys.append(prefix)
        return super().keys(prefix)


def make_plan(tasks, repeats=1, arms=None):
    digests = dict.fromkeys(["input", "graders", "instructions"], "0")
    cases = [Task(name=f"task-{index}", directory="x", digests=digests) for index in range(tasks)]
    source = Source(path="suite", digest="0")
    plan = Plan(name="suite", source=source, arms=arms or [Arm(agent="noop")], tasks=cases, repeats=repeats)
    trials = map(plan.get_trial, range(plan.trial_count))
    return plan, [
        Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, "fail", ["verify"], "why " * 70) for trial in trials
    ]


def store_run(store, tasks, repeats=1):
    plan, outcomes = make_plan(tasks, repeats)
    store.put(f"runs/{plan.run}/run.json", plan.encode())
    aggregate_run(store, plan, outcomes)
    return plan.run


def test_listing_reads_no_trials_and_only_small_files_of_a_large_run(tmp_path):
    store = RecordingStore(tmp_path)
    small, large = store_run(store, 3), store_run(store, 500)
    store.accessed_keys.clear()
    cards = json.loads(DocumentSource(store, compute_results).get(["runs"]))["cards"]
    assert [(card["run"], card["failed"]) for card in cards] == [(large, 500), (small, 3)]
    assert not [key for key in store.accessed_keys if "trials" in key]
    assert sum((tmp_path / key).stat().st_size for key in store.accessed_keys if large in key) < 3000


def test_statistics_of_a_large_run_are_read_without_its_trials(tmp_path):
    store = RecordingStore(tmp_path)
    run = store_run(store, 500)
    (tmp_path / f"runs/{run}/trials.jsonl").write_text("corrupt")
    assert (
        json.loads(DocumentSource(store, compute_results).get(["run", run]))["results"]["tallies"][0]["uncounted"]
        == 500
    )


def test_report_html_size_and_trial_reads_are_bounded(tmp_path):
    store = RecordingStore(tmp_path)
    run = store_run(store, 20, repeats=1000)
    page = (tmp_path / f"runs/{run}/report.html").read_text()
    assert len(page) < 700_000 and '"cut":true' in page
    assert len([key for key in store.accessed_keys if key.endswith("evidence.json")]) == 20


def test_grid_has_exactly_one_cell_per_planned_trial():
    plan, outcomes = make_plan(2, repeats=150, arms=[Arm(agent="noop"), Arm(agent="reference", only=["task-1"])])
    lines = list(iter_grid_lines(plan, outcomes[:-1]))
    assert [(line["id"], *map(len, line["cells"])) for line in lines] == [
        ("task-1", 100, 100),
        ("task-1", 50, 50),
        ("task-0", 100, 0),
        ("task-0", 50, 0),
    ]
    marks = [mark for line in lines for cell in line["cells"] for mark in cell]
    assert marks.count(None) == 1
    assert sorted(mark[0] for mark in marks if mark) == sorted(outcome.trial for outcome in outcomes[:-1])


@given(st.lists(st.tuples(st.integers(0, 300_000), st.integers(1, 3)), max_size=6), st.integers(0, 2100))
def test_pages_read_in_any_order_contain_every_item_once(sizes, small_item_count):
    items = ["x" * size for size, repeat_count in sizes for _ in range(repeat_count)] + list(range(small_item_count))
    count, spooled = len(list(paginate(items))), PageSpool(paginate(items))
    pages = [json.loads(spooled.get_page(number)) for number in reversed(range(count))][::-1]
    assert [item for page in pages for item in page["items"]] == items
    assert [page["more"] for page in pages] == [True] * (count - 1) + [False]
    assert spooled.get_page(count) is None


@given(st.text(st.characters() | st.sampled_from("<!-/script>\\\ud800")))
def test_encoded_text_cannot_close_a_script_element(text):
    encoded = encode_document([text])
    assert encoded.isascii() and "<" not in encoded
    assert json.loads(encoded) == json.loads(json.dumps([text]))


def test_non_finite_signal_is_encoded_as_null():
    assert (
        encode_document({"speed": float("nan"), "size": float("inf"), "calls": 2})
        == '{"speed":null,"size":null,"calls":2}'
    )


def load_document(store, *name):
    return json.loads(DocumentSource(store, compute_results).get(name))


def test_an_overview_that_was_stored_without_a_gate_is_rebuilt(tmp_path):
    store = DirectoryStore(tmp_path)
    run = store_run(store, 201)
    expected, path = load_document(store, "run", run), tmp_path / f"runs/{run}/overview.json"
    added_keys = ("gate", "case_set", "score_counts")
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in added_keys})
    )
    assert load_document(store, "run", run) == expected
    assert expected["results"]["gate"]["exit_code"] == 1


def test_reruns_confirm_one_suspect_and_clear_another(tmp_path):
    store = DirectoryStore(tmp_path)
    base = store_scripted_run(store, "suite", {"noisy": "p", "broken": "p"})
    new = store_scripted_run(store, "suite", {"noisy": "f", "broken": "f"})
    statuses = {
        ("broken", "base"): "pass",
        ("broken", "new"): "fail",
        ("noisy", "base"): "pass",
        ("noisy", "new"): "pass",
    }
    reruns = [Rerun(*key, number, status) for key, status in statuses.items() for number in range(1, 9)]
    confirmation = Confirmation(
        base=base,
        base_arm=0,
        new_arm=0,
        base_source="stored",
        changes=ObservedChanges(alpha=0.025),
        budget=40,
        reruns=reruns,
    )
    results = load_results(store, new).model_copy(update={"confirmations": [confirmation]})
    store.put(f"runs/{new}/results.json", results.encode())
    cases = load_document(store, "compare", base, new, "paired", "0")["items"]
    assert [(case["id"], case["kinds"], case["reruns"]) for case in cases] == [
        ("broken", ["regressions"], "base passed 8 of 8, new passed 0 of 8"),
        ("noisy", ["cleared"], "base passed 8 of 8, new passed 8 of 8"),
    ]
    assert load_document(store, "compare", base, new, "paired")["gate"]["exit_code"] == 1


def test_a_missing_baseline_affects_only_the_gate(tmp_path):
    store = DirectoryStore(tmp_path)
    run = store_scripted_run(store, "suite", {"a": "p"}, baseline=store_scripted_run(store, "suite", {"a": "p"}))
    store.delete_prefix("blobs/")
    results = load_document(store, "run", run)["results"]
    assert (results["passed"], results["gate"]["exit_code"]) == (1, 3)
