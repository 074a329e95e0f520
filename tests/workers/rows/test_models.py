import json
import subprocess
from collections import Counter

import pytest

from tests.support.cli import write_files
from tests.support.rows import MODEL_FLAGS, read_run_file, read_statuses, write_rows
from tests.support.rows_model import API_KEY, HttpResponse, respond_correctly


def commit_files(cli, files):
    """Write `files`, commit those under p/, and return the commit hash."""
    git = ["git", "-C", write_files(cli.directory, files) / "p", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "x"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_a_run_stores_and_verifies_each_output_without_showing_the_verifier_the_prompt(model, anywhere):
    cli = anywhere
    sha = commit_files(cli, {"p/prompt.md": "Shout, secretly.", "judge.md": "---\nname: front\n---\nBe strict."})
    files = ("--prompt", "p/prompt.md", "--verifier", "judge.md")
    results = cli("rows", write_rows(cli, 30, failing=[7]), *MODEL_FLAGS, *files, "--trials", 2, "--json", code=1).json

    assert (results["passed"], results["failed"], results["errors"]) == (58, 2, 0)
    assert results["arms"][0]["tokens"] == 120 * 110
    assert results["cost"] is None
    assert results["red_flags"] == []
    assert set(Counter(model.subject_inputs).values()) == set(Counter(model.verifier_inputs).values()) == {2}
    for call in model.calls:
        assert call.body["messages"][0]["content"] == ("Be strict." if call.verifier_data else "Shout, secretly.")
        assert not (call.verifier_data and "secretly" in json.dumps(call.body))
    header, *outputs = read_run_file(cli, "outputs.jsonl")
    assert header["git_sha"] == sha
    assert (header["git_dirty"], header["model"]) == (False, "openai/subject")
    assert header["settings"] == {"temperature": 0, "seed": 1}
    assert [line["output"] for line in outputs] == [f"Q{n}" for n in range(30) for _ in range(2)]
    verdicts = read_run_file(cli, "verdicts.jsonl")
    assert [(verdict["id"], verdict["repeat"], verdict["pass"]) for verdict in verdicts] == [
        (f"r{n}", repeat, n != 7) for n in range(30) for repeat in (1, 2)
    ]
    assert {verdict["id"]: verdict["input_digest"] for verdict in verdicts} == results["input_digests"]


def test_git_dirty_is_set_when_any_tracked_file_changed(model, cli):
    sha = commit_files(cli, {"p/prompt.md": "Shout.", "p/app.py": "one"})
    write_files(cli.directory, {"p/app.py": "two"})
    cli("rows", write_rows(cli, 1), *MODEL_FLAGS, "--prompt", "p/prompt.md")
    header = read_run_file(cli, "outputs.jsonl")[0]
    assert (header["git_sha"], header["git_dirty"]) == (sha, True)


def test_cost_counts_both_models_and_cached_tokens_once(model, cli):
    models = ("--model", "openai/gpt-4o", "--verifier-model", "anthropic/claude-haiku-4-5")
    results = cli("rows", write_rows(cli, 2), *models, "--json").json
    usd_per_million = (60 * 2.5 + 40 * 1.25 + 10 * 10) + (60 * 1 + 40 * 0.1 + 10 * 5)
    assert results["cost"] == pytest.approx(2 * usd_per_million / 1e6)


def test_row_errors_are_isolated_and_resume_retries_only_them(model, cli):
    def script(call):
        responses = {
            "q1": HttpResponse(500),
            "q2": HttpResponse(400, {"error": {"message": "no"}}),
            "q3": HttpResponse(200, "<html>"),
        }
        is_unreadable = call.verifier_data and call.verifier_data["input"] == "q4"
        return (
            "I would say it should pass."
            if is_unreadable
            else responses.get(call.user_message) or respond_correctly(call)
        )

    model.script = script
    cli("rows", write_rows(cli, 8, failing=[6]), *MODEL_FLAGS, code=3)
    assert read_statuses(cli) == ["pass", *["error"] * 4, "pass", "fail", "pass"]
    assert [model.subject_inputs.count(f"q{n}") for n in range(8)] == [1, 3, 1, 3, 1, 1, 1, 1]
    assert model.verifier_inputs.count("q4") == 3

    model.script, model.calls = respond_correctly, []
    assert cli("resume", "latest", "--json", code=1).json["passed"] == 7
    assert sorted(model.subject_inputs) == ["q1", "q2", "q3"]
    assert sorted(model.verifier_inputs) == ["q1", "q2", "q3", "q4"]


def test_a_hung_call_is_an_error_after_the_timeout(model, cli):
    model.script = lambda call: model.released.wait() and "late"
    cli("rows", write_rows(cli, 1), *MODEL_FLAGS, "--timeout", "0.1s", code=3)
    assert read_statuses(cli) == ["error"]


def test_retry_after_pauses_every_call(model, cli):
    model.script = lambda call: (
        HttpResponse(429, "", {"Retry-After": "1"}) if len(model.calls) == 1 else respond_correctly(call)
    )
    cli("rows", write_rows(cli, 3), *MODEL_FLAGS, "-j", 1)
    assert model.calls[1].time - model.calls[0].time >= 1


def test_an_invalid_key_halts_the_run_and_is_masked(model, anywhere):
    model.script = lambda call: HttpResponse(401, {"error": {"message": f"Incorrect API key: {API_KEY}"}})
    result = anywhere("rows", write_rows(anywhere, 300), *MODEL_FLAGS, "-j", 4, "--json", code=3)
    assert len(model.calls) <= 4
    assert (result.json["state"], result.json["failed"]) == ("incomplete", 0)
    assert "OPENAI_API_KEY" in result.json["reason"]
    assert API_KEY not in result.text + json.dumps(read_run_file(anywhere, "verdicts.jsonl"))


def test_a_server_outage_halts_a_long_run(model, cli):
    model.script = lambda call: HttpResponse(503)
    results = cli("rows", write_rows(cli, 2000), *MODEL_FLAGS, "--json", code=3).json
    assert results["state"] == "incomplete"
    assert 50 <= results["errors"] < 500


def test_rejected_settings_are_omitted_from_requests_and_the_header(model, cli):
    def script(call):
        if "temperature" in call.body:
            return HttpResponse(400, {"error": {"message": "`temperature` is deprecated for this model."}})
        return (
            HttpResponse(422, "extra fields not permitted")
            if "response_format" in call.body
            else respond_correctly(call)
        )

    model.script = script
    tested = cli("rows", write_rows(cli, 40), *MODEL_FLAGS, "--json").json["tested"]
    assert read_run_file(cli, "outputs.jsonl")[0]["settings"] == {"seed": 1}
    assert (tested["seed"], tested.get("temperature")) == ("1", None)


def test_max_completion_tokens_and_unstructured_output_are_used_as_fallbacks(model, cli):
    def script(call):
        if "max_tokens" in call.body:
            return HttpResponse(400, {"error": {"message": "Unsupported parameter: 'max_tokens'"}})
        return (
            HttpResponse(404, "No endpoints support structured outputs")
            if "response_format" in call.body
            else respond_correctly(call)
        )

    model.script = script
    cli("rows", write_rows(cli, 3), *MODEL_FLAGS, "--max-tokens", 9)
    assert read_run_file(cli, "outputs.jsonl")[0]["settings"] == {
        "temperature": 0,
        "seed": 1,
        "max_completion_tokens": 9,
    }
    assert sum(call.body.get("max_completion_tokens") == 9 for call in model.calls) == 3


def test_a_row_error_does_not_change_settings_or_count_as_a_fail(model, cli):
    message = "This model's maximum context length is 4096 tokens (8 in the messages, 8192 in the completion)."
    responses = {
        "q1": HttpResponse(400, "cannot take 'what temperature suits a seed?'"),
        "q2": HttpResponse(400, message),
    }
    model.script = lambda call: responses.get(call.user_message) or respond_correctly(call)
    cli("rows", write_rows(cli, 4), *MODEL_FLAGS, "-j", 1, code=3)
    assert read_statuses(cli) == ["pass", "error", "error", "pass"]
    assert all({"temperature", "seed"} <= call.body.keys() for call in model.calls)


@pytest.mark.parametrize("message", ["API key not valid. Please pass a valid API key.", "Invalid model: m"])
def test_an_invalid_key_or_model_halts_the_run_on_status_400(model, cli, message):
    model.script = lambda call: HttpResponse(400, [{"error": {"message": message}}])
    assert message in cli("rows", write_rows(cli, 100), *MODEL_FLAGS, "-j", 2, "--json", code=3).json["reason"]
    assert len(model.calls) <= 2


def test_context_overflow_and_oversized_output_are_fails(model, cli):
    overflow = HttpResponse(400, {"error": {"message": "too long", "code": "context_length_exceeded"}})
    model.script = lambda call: {"q0": overflow, "q1": "x" * 2000}.get(call.user_message) or respond_correctly(call)
    cli("rows", write_rows(cli, 3), *MODEL_FLAGS, code=1, env={"EVALFLEET_MAX_ROW": "1000"})
    assert read_statuses(cli) == ["fail", "fail", "pass"]
    assert "EVALFLEET_MAX_ROW" in read_run_file(cli, "verdicts.jsonl")[1]["why"]


def test_regrade_reuses_outputs(model, cli):
    cli("rows", write_rows(cli, 5, failing=[0]), *MODEL_FLAGS, code=1)
    model.script, model.calls = lambda call: '{"pass": true, "why": "lenient"}', []
    assert "1 verdict changed" in cli("regrade", "latest", "--verifier-model", "anthropic/other").text
    assert (model.subject_inputs, len(model.verifier_inputs)) == ([], 5)
    assert "not a number" in cli("regrade", "latest", "--match", "number", code=2).err
    assert cli("regrade", "latest", "--match", "exact", "--json", code=1).json["failed"] == 1
    assert len(model.calls) == 5


def test_red_flags_are_raised_and_a_verdicts_file_is_a_baseline(model, cli):
    same_model_flags = ("--model", "openai/m", "--verifier-model", "openai/m")
    first = cli("rows", write_rows(cli, 3), *same_model_flags, "--json").json
    assert ["same model" in first["red_flags"][0], "Every case passes" in first["red_flags"][1]] == [True, True]
    baseline = cli.directory / "store/runs" / first["run"] / "verdicts.jsonl"

    model.script = lambda call: "wrong" if call.user_message == "q1" else respond_correctly(call)
    second = cli("rows", write_rows(cli, 4), *same_model_flags, "--baseline", baseline, code=1)
    assert f"edited under the same name since run {first['run']}" in second.text

    model.calls = []
    cli("rows", write_rows(cli, 3, failing=[2]), *same_model_flags, "--baseline", baseline, code=2)
    assert model.calls == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "gpt-4o", "--match", "exact"), "openai/NAME"),
        (("--model", "openai/m"), "--verifier-model, --match"),
        (("--model", "openai/m", "--match", "exact"), "OPENAI_API_KEY"),
        (("--cmd", '["cat"]', "--match", "exact", "--floor", "mrr=0.5"), "--match rank"),
        (("--cmd", '["no-such-program"]', "--match", "exact"), "not on PATH"),
    ],
)
def test_invalid_usage_creates_no_run(cli, flags, message):
    assert message in cli("rows", write_rows(cli, 1), *flags, code=2).err
    assert not (cli.directory / "store/runs").exists()
