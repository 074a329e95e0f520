import json

import pytest

import evalfleet
from evalfleet.graders.rubric.judge import parse_judgements
from tests.support.cli import build_shell_agent_flags
from tests.support.rows_model import API_KEY, HttpResponse

TASK = """
    prompt: Rename the function.
    graders:
      - {type: command, run: "true"}
      - type: rubric
        model: %s
        max_chars: 1000
        criteria:
          - {id: minimal, text: The change is minimal., weight: 3}
          - It ran the tests.
"""
REPLY = json.dumps({"minimal": {"why": "one line", "met": True}, "c2": {"why": "no test ran", "met": False}})


def create_suite(cli, model="openai/judge", task=TASK):
    return cli.suite({"a/task.yaml": task % model, "a/repo/lib.py": "def old(): pass\n"})


@pytest.mark.long
def test_the_judge_sees_the_masked_work_and_its_weighted_criteria_give_the_score(model, anywhere):
    model.script = lambda call: REPLY if len(model.calls) > 1 else "Looks good to me."
    script = f"sed -i s/old/new/ lib.py; seq 5000 > big; echo {API_KEY[:9]}''{API_KEY[9:]} > key; echo Renamed"
    suite = create_suite(anywhere, "anthropic/judge")
    results = anywhere("run", suite, *build_shell_agent_flags(script), "--json").json
    assert (results["passed"], results["arms"][0]["mean_score"]) == (1, 0.75)
    (grade,) = anywhere.grades().values()
    rubric = grade["grades"][1]
    assert (rubric["status"], rubric["gating"]) == ("fail", False)
    assert rubric["signals"] == {"rubric.minimal": True, "rubric.c2": False}
    assert "no test ran" in rubric["detail"]
    assert "only part of the diff" in rubric["detail"]
    _, call = model.calls
    submission = json.loads(call.user_message)
    assert (submission["task"], submission["final_answer"].strip()) == ("Rename the function.", "Renamed")
    assert submission["diff"]["lib.py"].endswith("-def old(): pass\n+def new(): pass")
    assert len(submission["diff"]["big"]) < 1000
    assert API_KEY not in call.user_message
    assert API_KEY in (call.headers.get("x-api-key"), call.headers.get("authorization", "").removeprefix("Bearer "))


@pytest.mark.parametrize(
    ("reply", "gating", "status"),
    [("I cannot tell.", "false", "pass"), (HttpResponse(401, {"error": {"message": "bad key"}}), "true", "error")],
)
@pytest.mark.long
def test_a_judge_without_a_usable_answer_is_an_error_and_never_a_fail(model, api_environment, reply, gating, status):
    model.script = lambda call: reply
    suite = create_suite(api_environment, task=f"{TASK}        gating: {gating}\n")
    run = evalfleet.run_suite(suite, agent="noop")
    (trial,) = run.iter_trials()
    assert (trial["status"], trial["score"], run.results.arms[0].mean_score) == (status, None, None)
    assert "judge" in trial["detail"] + "".join(run.results.red_flags)


def test_no_agent_runs_on_a_machine_without_the_judges_key(api_environment):
    run = evalfleet.run_suite(create_suite(api_environment), agent="command", agent_cmd=["true"])
    (trial,) = run.iter_trials()
    assert (trial["status"], trial["ending"]) == ("error", None)
    assert "OPENAI_API_KEY" in trial["detail"]


@pytest.mark.parametrize(
    ("reply", "is_usable"),
    [
        (f"```json\n{REPLY}\n```", True),
        (f"<think>{{}}</think>{REPLY}", True),
        (f"The agent wrote {REPLY}, which is false.", False),
        (REPLY.replace("true", '"yes"'), False),
        (REPLY.replace("c2", "c3"), False),
        ("[]", False),
    ],
)
def test_only_a_complete_json_object_is_a_usable_reply(reply, is_usable):
    assert (parse_judgements(reply, ["minimal", "c2"]) is not None) == is_usable
