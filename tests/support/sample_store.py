"""The runs of the dashboard's sample store, other than the two of sample_runs.py."""

import hashlib
import json
from dataclasses import replace

import evalfleet
from evalfleet.records.plan import Arm, Gate
from evalfleet.store import layout
from evalfleet.workers.aggregate import aggregate_run
from tests.support.model_server import ErrorStep, ModelServer, TextStep
from tests.support.results import make_run
from tests.support.transcripts import TRANSCRIPTS, build_claude_message, to_jsonl

LONG_RESULT = "\n".join(f"needle {number}" if number % 1000 == 500 else f"row {number}" for number in range(3000))
AGENT_SCRIPT = """\
# Prints a recorded session, and changes the line endings of a file.
cat "$0.jsonl"
printf 'one\\ntwo\\n' > notes.txt
echo 'a long script must stay readable'"""
_MODEL_CALL = """curl -sSf -H "Authorization: Bearer $OPENAI_API_KEY" \
-d '{"model": "gpt-4.1", "messages": []}' $OPENAI_BASE_URL/chat/completions >/dev/null"""


def _build_call(call_id, tool, arguments, **fields):
    return build_claude_message(
        call_id, {"type": "tool_use", "id": call_id, "name": tool, "input": arguments}, **fields
    )[0]


def _build_result(call_id, text, is_error=False, **fields):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": is_error}
    return {"type": "user", "message": {"content": [block]}, **fields}


# The results of two parallel calls are in reverse order, and a subagent's events follow the result of its call.
_NESTED_TRANSCRIPT = [
    _build_call("a", "Bash", {"command": "make check"}),
    _build_call("b", "Read", {"file_path": "notes.txt"}),
    _build_result("b", "one two"),
    _build_result("a", LONG_RESULT, is_error=True),
    _build_call("c", "Agent", {"prompt": "Find the cause."}),
    _build_result("c", "Started in the background."),
    *build_claude_message(1, {"type": "text", "text": "Waiting."}),
    _build_call("d", "Bash", {"command": "git log"}, parent_tool_use_id="c"),
    _build_result("d", "one commit", parent_tool_use_id="c"),
    *build_claude_message(2, {"type": "text", "text": "Found it."}, parent_tool_use_id="c"),
]


def run_formats_suite(cli):
    """Run one task with an arm for each kind of evidence. The arm `bare` is ablated."""
    files = {
        "notes/task.yaml": "prompt: Tidy the notes.\ntags: [text]\ngraders: [{type: python, file: grade.py}]",
        "notes/grade.py": "def grade(trial):\n    return {'passed': True, 'score': 0.75}",
        "notes/repo/notes.txt": b"one\r\ntwo\r\n",
        "notes/repo/AGENTS.md": "Be brief.\n",
        "notes/repo/claude.jsonl": to_jsonl(_NESTED_TRANSCRIPT),
        "notes/repo/opencode.jsonl": to_jsonl(TRANSCRIPTS["opencode"]),
    }
    arms = [
        {"name": name, "agent_cmd": ["sh", "-c", AGENT_SCRIPT, name], "transcript_format": name}
        for name in ("claude", "opencode")
    ]
    arms.append(
        {"name": "bare", "ablation": "bare", "agent_cmd": ["sh", "-c", _MODEL_CALL], "pass_env": ["OPENAI_API_KEY"]}
    )
    (cli.directory / "formats.yaml").write_text(json.dumps({"agent": "command", "arms": arms}))
    steps = iter([ErrorStep(429, headers={"Retry-After": "0.2"})])
    with ModelServer(lambda body, index: next(steps, TextStep("Hello."))) as server:
        arguments = cli.suite(files, name="formats"), "--config", "formats.yaml", "--sandbox-ack", "--json"
        return cli("run", *arguments, env=server.build_env("command")).json["run"]


def run_ranked_rows(cli, ranking):
    """Run rows that all miss at rank 1. `ranking` is every row's output, and they expect "b"."""
    rows = [{"id": f"q{level}", "input": "query", "expected": "b", "level": level} for level in (1, 10)]
    outputs = [{"id": row["id"], "output": json.dumps(ranking)} for row in rows]
    directory = cli.suite({"queries.jsonl": to_jsonl(rows), "ranked.jsonl": to_jsonl(outputs)}, name="search")
    return evalfleet.run_rows(directory / "queries.jsonl", outputs=directory / "ranked.jsonl", match="rank").id


def store_scripted_run(store, name, *arms, changed_input=None, baseline=None, set_fields=None, **plan_fields):
    """Store and aggregate a run that has outcomes but no trial files. `arms` are those of `make_run`."""
    plan, _, outcomes = make_run(*arms)
    tasks = [
        task.model_copy(
            update={"tags": [task.name[0]], "digests": task.digests | {"input": str(task.name == changed_input)}}
        )
        for task in plan.tasks
    ]
    plan = plan.replace(name=name, tasks=tasks, **plan_fields)
    if baseline:
        data = store.get(layout.get_run_key(baseline, layout.RESULTS))
        store.put(layout.get_blob_key(digest := hashlib.sha256(data).hexdigest()), data)
        plan = plan.replace(gate=Gate(baseline=digest))
    store.put(layout.get_run_key(plan.run, layout.PLAN), plan.encode())
    aggregate_run(
        store, plan, [replace(outcome, **set_fields(outcome)) for outcome in outcomes] if set_fields else outcomes
    )
    return plan.run


def store_scripted_runs(store):
    """Return the id of each run by a name. The suite `s` is a substring of every other run's text."""
    small, large = Arm(agent="claude", model="small"), Arm(agent="claude", model="large")
    before = {"a-same": "ppppf", "a-fell": "ppppf", "b-rose": "pffff", "b-edited": "ppppp"}
    after = before | {"a-fell": "pffff", "b-rose": "ppfff"}
    cases = [f"{tag}{number}" for tag in "ab" for number in range(6)]

    def measure_outcome(outcome):
        return {"cost": (0.5, 0.1)[outcome.arm], "score": 1.0 if outcome.status == "pass" else 0.25}

    runs = {
        "full": store_scripted_run(store, "s", (small, before), gate=Gate(fail_under=0.6)),
        "subset": store_scripted_run(store, "s", (large, {"a-same": "p"})),
        "dropped": store_scripted_run(store, "s", (small, after), changed_input="b-edited", gate=Gate(fail_under=0.65)),
        "steady": store_scripted_run(store, "noise", {"a": "p", "b": "p", "c": "f"}),
    }
    runs["suspect"] = store_scripted_run(store, "noise", {"a": "f", "b": "p", "c": "p"}, baseline=runs["steady"])
    arms = (large, dict.fromkeys(cases, "p")), (small, dict.fromkeys(cases, "f") | {"a0": "p"})
    runs["arms"] = store_scripted_run(store, "models", *arms, set_fields=measure_outcome)
    return runs


def run_early_stop(cli):
    task = {"task.yaml": "prompt: p", "verify.sh": "test -f done", "solutions/reference.sh": "touch done"}
    suite = cli.suite({f"t{number}/{name}": text for number in range(4) for name, text in task.items()}, name="stop")
    return cli(
        "run", suite, "--agent", "reference,noop", "--trials", 3, "--early-stop", "-j", 1, "--json", code=1
    ).json["run"]
