import json
import secrets
import subprocess
import sys

import pytest

from tests.support.cli import ROOT, find_processes, write_files
from tests.support.rows import MODEL_FLAGS, read_run_file, read_statuses, write_lines, write_rows
from tests.support.servers import reserve_port, wait_until

SEARCH_DIRECTORY = ROOT / "tasks/docs-search"
RANK_ARGUMENTS = ("rows", SEARCH_DIRECTORY / "queries.csv", "--match", "rank", "--json")


def test_a_command_that_exits_non_zero_or_is_killed_is_an_error_and_leaves_no_process(anywhere):
    cli, marker = anywhere, f"9{secrets.randbelow(10**8):08}"
    script = f"""
        #!/bin/sh
        read -r question
        case $question in
          q1) echo broke >&2; exit 4 ;;
          hang) setsid sleep {marker} & wait ;;
          q2) yes ;;
          q3) exec no-such-tool ;;
          q4) sleep {marker} & ;;
        esac
        echo $question | tr q "$(cat "$(dirname "$0")/data/letter")"
    """
    write_files(cli.directory, {"upper.sh": script, "data/letter": "Q"})
    flags = ("--cmd", '["./upper.sh"]', "--include", "data", "--match", "exact")
    cli("rows", write_rows(cli, 5), *flags, code=3)
    verdicts = read_run_file(cli, "verdicts.jsonl")
    assert [verdict["status"] for verdict in verdicts] == ["pass", "error", "fail", "error", "pass"]
    for verdict, fragment in zip(verdicts[1:], ["exit 4: broke", "MAX_ROW", "no-such-tool"], strict=False):
        assert fragment in verdict["why"]
    cli("rows", write_lines(cli, [{"id": 1, "input": "hang", "expected": "x"}]), *flags, "--timeout", "1s", code=3)
    assert "timed out" in read_run_file(cli, "verdicts.jsonl")[0]["why"]
    wait_until(lambda: not find_processes(marker))


def test_a_fleet_command_sees_only_passed_variables_and_they_are_masked(fleet):
    fleet.worker(env={"GIVEN": "a-key-of-20-letters!"})
    write_files(fleet.directory, {"private": "mine"})
    command = json.dumps(["sh", "-c", f"echo $GIVEN$AWS_SECRET_ACCESS_KEY; cat {fleet.directory}/private; true"])
    inputs = write_lines(fleet, [{"id": 1, "input": "", "expected": "*" * 20}])
    fleet("rows", inputs, "--cmd", command, "--pass-env", "GIVEN", "--match", "exact")
    assert "--broker" in fleet("resume", "latest", env={"EVALFLEET_BROKER": ""}, code=2).err


def test_a_fleet_command_reaches_only_allowed_hosts(model, fleet):
    fleet.worker()
    url = model.env["OPENAI_BASE_URL"]
    client_script = f"""
        import sys, urllib.request
        body = b'{{"messages": [{{"content": "%s"}}]}}' % sys.stdin.buffer.read()
        print(urllib.request.urlopen("{url}/chat/completions", body).read())
    """
    write_files(fleet.directory, {"client.py": client_script})
    flags = ("rows", write_rows(fleet, 2), "--cmd", '["python3", "client.py"]', "--match", "contains")
    fleet(*flags, code=3)
    assert model.calls == []
    fleet(*flags, "--allow-host", url.split("/")[2])
    assert sorted(model.subject_inputs) == ["q0", "q1"]


def test_a_repeated_id_in_outputs_is_a_repeated_trial_and_a_missing_one_is_an_error(cli):
    outputs = [{"id": "r1", "output": "Q1"}, {"id": "r0", "output": "Q0"}, {"id": "r1", "output": "no"}]
    flags = ("--outputs", write_lines(cli, outputs, "out.jsonl"), "--match", "exact", "--k", 1, "--json")
    results = cli("rows", write_rows(cli, 3), *flags, code=3).json
    assert read_statuses(cli) == ["pass", "pass", "fail", "error"]
    assert results["arms"][0]["pass_at_1"] is None

    stored_outputs = cli.directory / "store/runs" / results["run"] / "outputs.jsonl"
    results = cli("rows", write_rows(cli, 2), "--outputs", stored_outputs, *flags[2:], code=1).json
    assert results["arms"][0]["pass_at_1"] == 0.75
    assert "line 3" in cli("rows", write_rows(cli, 1), "--outputs", stored_outputs, *flags[2:], code=2).err


def test_the_header_of_supplied_outputs_is_preserved(cli):
    def grade_outputs(header):
        outputs = write_lines(cli, [header, {"id": "r0", "output": "Q0"}], "out.jsonl")
        return cli("rows", write_rows(cli, 1), "--outputs", outputs, "--match", "exact", "--json").json["run"]

    metadata = {"settings": {"temperature": 0.7}, "prompt_digest": "aaa", "git_sha": "123abc", "git_dirty": False}
    first = grade_outputs(metadata)
    assert metadata.items() <= read_run_file(cli, "outputs.jsonl")[0].items()
    [pair] = cli("diff", first, grade_outputs(metadata | {"prompt_digest": "bbb"}), "--json").json["pairs"]
    assert pair["differences"] == {"prompt": {"base": "aaa", "new": "bbb"}}

    grade_outputs({"model": 4, "settings": {"stop": ["x"], "top_p": float("nan")}, "prompt_digest": [1]})
    assert {"settings": {}, "prompt_digest": None}.items() <= read_run_file(cli, "outputs.jsonl")[0].items()


def test_the_prompt_example_runs(model, cli):
    directory = ROOT / "tasks/support-replies"
    model.script = lambda call: '{"pass": true, "why": "scripted"}' if call.verifier_data else "Hello."
    files = ("--prompt", directory / "prompt.md", "--verifier", directory / "verifier.md")
    assert cli("rows", directory / "inputs.jsonl", *MODEL_FLAGS, *files, "--json").json["passed"] == 12


@pytest.mark.long
def test_the_retrieval_example_gives_equal_metrics_with_cmd_and_mcp(cli):
    search = [sys.executable, str(SEARCH_DIRECTORY / "search.py")]
    by_command = cli(*RANK_ARGUMENTS, "--cmd", json.dumps(search), "--floor", "recall@3=0.8")
    metrics = by_command.json["arms"][0]["metrics"]
    assert 0.5 < metrics["recall@1"] < metrics["mrr"] < metrics["recall@3"] < 1
    assert "came first" in by_command.err
    assert by_command.json["cost"] is None

    server = [sys.executable, str(SEARCH_DIRECTORY / "server.py")]
    over_stdio = cli(*RANK_ARGUMENTS, "--mcp", " ".join(server), "--floor", "recall@3=1", code=1)
    assert over_stdio.json["arms"][0]["metrics"] == metrics

    port = reserve_port()
    with subprocess.Popen(
        [*server, str(port)], env=cli.env, stderr=(log := cli.directory / "log").open("w")
    ) as process:
        try:
            wait_until(lambda: "running on" in log.read_text())
            url = ("--mcp", f"http://127.0.0.1:{port}/mcp")
            assert cli(*RANK_ARGUMENTS, *url, code=1).json["arms"][0]["metrics"] == metrics
            assert "'search_docs'" in cli(*RANK_ARGUMENTS, *url, "--mcp-tool", "search_doc", code=3).err
        finally:
            process.kill()


def test_an_mcp_tool_may_have_only_optional_arguments_and_return_links(cli):
    server = """
        from mcp.server import MCPServer
        from mcp.types import ResourceLink
        server = MCPServer("links")

        @server.tool(structured_output=False)
        def search_docs(limit: int = 3, words: str | None = None):
            return [ResourceLink(type="resource_link", uri=f"docs://{n}", name=n) for n in (words.upper(), "z")]

        @server.tool()
        def ambiguous(language: str = "", words: str = "") -> str:
            return words

        server.run()
    """
    write_files(cli.directory, {"server.py": server})
    flags = ("rows", write_rows(cli, 2), "--mcp", json.dumps([sys.executable, "server.py"]), "--match", "rank")
    cli(*flags)
    assert "--mcp-arg" in cli(*flags, "--mcp-tool", "ambiguous", code=3).text


@pytest.mark.long
def test_a_row_that_crashes_the_mcp_server_does_not_affect_others(cli):
    server = """
        import os
        from mcp.server import MCPServer
        server = MCPServer("fragile")

        @server.tool()
        def search_docs(text: str) -> str:
            return os._exit(1) if text == "q1" else text.upper()

        server.run()
    """
    write_files(cli.directory, {"server.py": server})
    cli("rows", write_rows(cli, 4), "--mcp", json.dumps([sys.executable, "server.py"]), "--match", "exact", code=3)
    assert read_statuses(cli) == ["pass", "error", "pass", "pass"]
