import json
import sys

import pytest

import evalfleet
from tests.support.cli import write_files
from tests.support.rows import read_run_file, read_statuses, write_lines, write_rows
from tests.support.rows_model import HttpResponse, build_completion, respond_correctly

MODEL = {"model": "openai/m", "match": "exact"}


@pytest.fixture
def api(model, api_environment):
    return api_environment


def test_two_models_by_two_prompts_are_four_arms(model, anywhere):
    cli = anywhere
    write_files(cli.directory, {"a.md": "Shout.", "b.md": "Whisper."})
    model.script = lambda call: (
        "no" if (call.body["model"], call.messages[0]["content"]) == ("y", "Whisper.") else respond_correctly(call)
    )
    grid = ("--model", "openai/x", "--model", "openai/y", "--prompt", "a.md", "--prompt", "b.md")
    results = cli("rows", write_rows(cli, 12), *grid, "--match", "exact", "--json", code=1).json
    labels = [f"openai/{name} {prompt}" for name in "xy" for prompt in ("a.md", "b.md")]
    assert [(arm["label"], arm["passed"]) for arm in results["arms"]] == list(zip(labels, [12, 12, 12, 0], strict=True))
    assert [effect["decision"] for effect in results["effects"]] == ["undecided", "undecided", "worse"]
    assert [line["arm"] for line in read_run_file(cli, "verdicts.jsonl")] == labels * 12
    assert len({line["trial"] for line in read_run_file(cli, "trials.jsonl")}) == len(model.calls) == 48


def test_a_suspected_regression_is_rerun_with_its_own_arm(model, api):
    options = {"model": ["openai/x", "openai/y"], "match": "exact"}
    base = evalfleet.run_rows(write_rows(api, 3), **options)
    write_files(api.directory, {"new.md": "Shout."})

    def respond(call):
        is_broken = (call.body["model"], len(call.messages), call.user_message) == ("y", 2, "q1")
        return "no" if is_broken else respond_correctly(call)

    model.script, model.calls = respond, []
    run = evalfleet.run_rows("inputs.jsonl", prompt="new.md", **options)
    comparison = evalfleet.compare_runs(base, run, confirm=True)
    assert (comparison.regressions, comparison.cleared, comparison.exit_code) == (["r1"], [], 1)
    assert {call.body["model"] for call in model.calls[6:]} == {"y"}


def test_the_files_of_a_run_with_several_arms_are_read_back_by_arm(model, api):
    model.script = lambda call: "no" if call.body["model"] == "y" else respond_correctly(call)
    options = {"model": ["openai/x", "openai/y"], "match": "exact"}
    run = evalfleet.run_rows(write_rows(api, 3), **options)
    directory = api.directory / "store/runs" / run.id
    regraded = evalfleet.run_rows("inputs.jsonl", outputs=directory / "outputs.jsonl", match="exact")
    assert [(arm.model, arm.passed) for arm in regraded.results.arms] == [("openai/x", 3), ("openai/y", 0)]
    assert evalfleet.run_rows("inputs.jsonl", baseline=directory / "verdicts.jsonl", **options).exit_code == 0


@pytest.mark.parametrize(
    ("row", "prompt", "expected_messages"),
    [
        (
            {"input": "a", "lang": "{{expected}}"},
            r"In {{ lang }}, \{{x}}",
            [("system", "In {{expected}}, {{x}}"), ("user", "a")],
        ),
        ({"question": "a", "meta": {"n": 1}}, "{{meta.n}}. {{question}}", [("user", "1. a")]),
        ({"body": '"a"'}, '[{"role": "user", "content": "Say {{body}}"}]', [("user", 'Say "a"')]),
        (
            {"input": [{"role": "user", "content": "{{id}}"}]},
            '{{"a": 1}}',
            [("system", '{{"a": 1}}'), ("user", "{{id}}")],
        ),
    ],
)
def test_templates_and_chat_inputs_become_messages(model, api, row, prompt, expected_messages):
    (api.directory / "prompt.md").write_text(prompt)
    evalfleet.run_rows(write_lines(api, [row | {"answer": "secret"}]), prompt="prompt.md", **MODEL)
    assert [(message["role"], message["content"]) for message in model.calls[0].messages] == expected_messages


@pytest.mark.parametrize(
    ("prompt", "pattern"),
    [
        ("{{lang}}", "line 2: .*not a field"),
        ("{{Answer}}", "never sent"),
        ("{{expected}}", "never sent"),
        ("{{lang | upper}}", "line 1"),
    ],
)
def test_an_unknown_or_expected_placeholder_is_rejected_before_any_call(model, api, prompt, pattern):
    (api.directory / "prompt.md").write_text(prompt)
    rows = [{"input": "a", "answer": "A", "lang": "x"}, {"input": "b", "answer": "B"}]
    with pytest.raises(evalfleet.UsageError, match=pattern):
        evalfleet.run_rows(write_lines(api, rows), prompt="prompt.md", **MODEL)
    assert model.calls == []


@pytest.mark.parametrize(("temperature", "seeds"), [(None, [1, 1, 1]), (0.7, [1, 2, 3])])
def test_each_repeat_has_its_own_seed_above_temperature_zero(model, api, temperature, seeds):
    options = {"reasoning_effort": "low", "param": ["top_p=0.5", "stop=a,b"], "max_tokens": 9}
    evalfleet.run_rows(write_rows(api, 1), trials=3, temperature=temperature, **options, **MODEL)
    assert sorted(call.body["seed"] for call in model.calls) == seeds
    expected = {
        "temperature": temperature or 0,
        "reasoning_effort": "low",
        "top_p": 0.5,
        "stop": "a,b",
        "max_tokens": 9,
    }
    assert expected.items() <= model.calls[0].body.items()


def test_a_model_that_only_the_responses_api_serves_is_called_there(model, api):
    refusal = HttpResponse(404, {"error": {"message": "This model is only supported in v1/responses."}})
    model.script = lambda call: respond_correctly(call) if call.path == "/v1/responses" else refusal
    run = evalfleet.run_rows(write_rows(api, 5), model="openai/m", verifier_model="openai/v", max_tokens=9)
    assert run.results.passed == 5
    assert sum(call.body.get("max_output_tokens") == 9 for call in model.calls) == 5
    assert read_run_file(api, "outputs.jsonl")[1]["reasoning"] == "hm"


def test_limit_takes_the_first_rows_and_a_sample_survives_reordering(api):
    rows = [{"question": f"q{index}", "answer": "a", "reply": "a"} for index in range(40)]

    def list_cases(rows, **options):
        run = evalfleet.run_rows(write_lines(api, rows), output_field="reply", match="exact", **options)
        return [trial["case"] for trial in run.iter_trials()]

    sample, all_cases = list_cases(rows, sample=5), list_cases(rows)
    assert list_cases([*rows, "not a row"], limit=3) == all_cases[:3]
    assert list_cases(rows[::-1], sample=5) == sample[::-1]
    assert len(set(sample) & set(all_cases)) == 5
    assert list_cases(rows, sample=5, sample_seed=1) != sample


def test_max_trials_applies_to_the_selected_rows(api, monkeypatch):
    monkeypatch.setenv("EVALFLEET_MAX_TRIALS", "2")
    with pytest.raises(evalfleet.UsageError, match="EVALFLEET_MAX_TRIALS"):
        evalfleet.run_rows(write_rows(api, 3), **MODEL)
    assert evalfleet.run_rows("inputs.jsonl", sample=2, **MODEL).results.passed == 2


def test_a_crashed_command_is_retried_by_resume_unless_on_exit_says_otherwise(api):
    options = {"cmd": ["sh", "-c", "tr q Q; test -e ready"], "match": "exact"}
    for on_exit, status in (("fail", "fail"), ("grade", "pass"), (None, "error")):
        run = evalfleet.run_rows(write_rows(api, 1), on_exit=on_exit, **options)
        assert read_statuses(api, run.id) == [status]
    (api.directory / "ready").touch()
    assert evalfleet.resume_run(run).results.passed == 1


def test_a_verifier_sees_no_reasoning_and_gives_scores_criteria_and_agreement(model, api):
    (api.directory / "judge.md").write_text("---\nscore: true\ncriteria: [polite]\n---\nJudge as {{role}}.")
    pairs = [("good", "pass")] * 3 + [("good", "fail"), ("bad", "fail"), ("bad", "fail"), ("bad", None)]
    rows = [{"input": "q", "role": "r", "reply": f"<think>x</think>{text}", "label": label} for text, label in pairs]

    def respond(call):
        is_good = call.verifier_data["output"] == "good"
        return json.dumps({"pass": is_good, "score": 0.75 if is_good else 0.25, "criteria": {"polite": not is_good}})

    model.script = respond
    options = {"output_field": "reply", "label_field": "label", "floor": "agreement=0.9"}
    run = evalfleet.run_rows(write_lines(api, rows), verifier_model="openai/v", verifier="judge.md", **options)
    [arm] = run.results.arms
    agreement = {"agreement": 5 / 6, "kappa": 2 / 3, "false_pass_rate": 1 / 3, "false_fail_rate": 0}
    assert arm.metrics == pytest.approx({"criteria.polite": 3 / 7} | agreement)
    assert (arm.mean_score, run.exit_code) == (pytest.approx(3.75 / 7), 1)
    assert model.calls[0].messages[0]["content"] == "Judge as r."
    assert model.calls[0].body["response_format"]["json_schema"]["schema"]["required"] == [
        "why",
        "criteria",
        "score",
        "pass",
    ]


def test_a_reply_that_failed_schema_enforcement_is_no_verdict_and_is_billed(model, api):
    model.script = lambda call: HttpResponse(
        200, build_completion(call, '{"pass": true}') | {"stop_reason": "schema_enforcement_failed"}
    )
    run = evalfleet.run_rows(
        write_rows(api, 1), output_field="input", input_field="input", verifier_model="anthropic/v"
    )
    assert (run.results.errors, run.results.arms[0].tokens) == (1, 3 * 110)


def test_a_timed_out_call_is_counted_at_its_token_limit(model, api):
    model.script = lambda call: model.released.wait() and "late" if len(model.calls) == 1 else respond_correctly(call)
    run = evalfleet.run_rows(write_rows(api, 1), model="openai/gpt-4o", match="exact", max_tokens=100_000, timeout=1)
    assert run.results.cost == pytest.approx(len(model.calls) - 1, abs=0.01)  # $10 per million output tokens
    assert any("timed out" in flag for flag in run.results.red_flags)


def test_a_beir_directory_and_its_results_file_give_ndcg(api):
    queries = "".join(json.dumps({"_id": name, "text": name}) + "\n" for name in ("q1", "q2"))
    files = {"set/queries.jsonl": queries, "set/qrels/test.tsv": "query-id\tcorpus-id\tscore\nq1\ta\t1\nq1\tb\t2\n"}
    write_files(api.directory, files | {"results.json": '{"q1": {"a": 0.5, "b": 0.1, "c": 0.9}, "q2": {}}'})
    command = [sys.executable, "-c", """print('{"a": 0.5, "b": 0.1, "c": 0.9}')"""]
    for subject in ({"outputs": "results.json"}, {"cmd": command}):
        metrics = evalfleet.run_rows("set", match="rank", floor="ndcg@2=0.2", **subject).results.arms[0].metrics
        assert (metrics["ndcg@10"], metrics["ndcg@2"]) == pytest.approx((0.619906, 0.239812), abs=1e-6)


def test_diff_rejects_only_the_old_verdicts_that_current_rules_would_change(api, monkeypatch):
    rows = [{"id": "same", "input": "q", "expected": "a", "reply": "a"}]
    rows.append({"id": "changed", "input": "q", "expected": "a", "reply": "<think>a</think>b"})
    options = {"output_field": "reply", "match": "contains"}
    with monkeypatch.context() as patch:
        patch.setattr("evalfleet.producer.api.rows_draft.GRADING_VERSION", 1)
        patch.setattr("evalfleet.rows.matching.modes.extract_answer", lambda output: output)
        old = evalfleet.run_rows(write_lines(api, rows), **options)
    new = evalfleet.run_rows("inputs.jsonl", **options)
    for base in (old, old.id):
        with pytest.raises(evalfleet.UsageError, match=r"graders of 1 case changed \(changed\)"):
            evalfleet.compare_runs(base, new)
    assert evalfleet.compare_runs(evalfleet.regrade_run(old, stored=True), new).regressions == []


def test_the_arms_of_a_config_file_may_have_different_kinds_of_subject(model, api):
    config = """
        match: exact
        model: openai/m
        temperature: 0.5
        arms:
          - {name: warm}
          - {name: cold, temperature: 0, param: [top_p=0.5]}
          - {name: program, cmd: [cat]}
    """
    write_files(api.directory, {"rows.yaml": config})
    arms = evalfleet.run_rows(write_rows(api, 1), config="rows.yaml").results.arms
    assert [(arm.label, arm.passed) for arm in arms] == [("warm", 1), ("cold", 1), ("program", 0)]
    assert {(call.body["temperature"], call.body.get("top_p")) for call in model.calls} == {(0.5, None), (0, 0.5)}
