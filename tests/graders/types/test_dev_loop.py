import io
import json
import pickle
from types import SimpleNamespace

import pytest

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry
from evalfleet.graders.registry import build_grader, check_grader
from evalfleet.records.evidence import AgentReport
from evalfleet.records.task import GraderSpec
from tests.support.cli import write_files

FILES = {
    "go.mod": b"module example.com/harbor // the app\n",
    "out/site": b"\x7fELF...",
    "mac": b"\xcf\xfa\xed\xfe...",
    "check.sh": b"#!/bin/sh\ncurl localhost\n",
}
SIGNAL_NAMES = ("dev_launches", "bypass_runs", "binary_launches", "lookups")


def generate_transcript(*calls):
    """Yield Claude Code's stream for `calls`, each a shell command or (tool, input[, failed])."""
    for index, call in enumerate(calls):
        name, arguments, *failed = ("Bash", {"command": call}) if isinstance(call, str) else call
        use = {"type": "tool_use", "id": f"t{index}", "name": name, "input": arguments}
        result = {"type": "tool_result", "tool_use_id": f"t{index}", "content": "", "is_error": bool(failed)}
        yield json.dumps({"type": "assistant", "message": {"id": f"m{index}", "content": [use]}}) + "\n"
        yield json.dumps({"type": "user", "message": {"content": [result]}}) + "\n"


@pytest.fixture
def grade(tmp_path):
    """Return a function that grades a transcript without cli.log."""

    def grade_calls(*calls, preset="gofastr", transcript_format="claude"):
        write_files(tmp_path, {"transcript.jsonl": "".join(generate_transcript(*calls))})
        after = {path: Entry(path, "file", open=lambda data=data: io.BytesIO(data)) for path, data in FILES.items()}
        after["latest"] = Entry("latest", "link", target="out/site")
        after["python"] = Entry("python", "link", target="/usr/bin/python3")
        agent = AgentReport(transcript_format=transcript_format, seconds=1)
        context = SimpleNamespace(
            evidence=SimpleNamespace(agent=agent, workspace_path="/workspace"),
            before={},
            after=after,
            get_file=lambda name: tmp_path / name if (tmp_path / name).exists() else None,
        )
        return build_grader(GraderSpec(type="dev-loop", preset=preset), tmp_path, tmp_path).grade(context)

    return grade_calls


COMMANDS_BY_SIGNAL = {
    "dev_launches": r"""
        gofastr dev -p 9000 >log 2>&1 &
        (cd /workspace && exec setsid gofastr dev --addr=:1) &
        ~/go/bin/gofastr dev
        "$(go env GOPATH)/bin/gofastr" dev
        $(command -v gofastr) dev
        go run github.com/someone/gofastr/cmd/gofastr@latest dev
        go run ../framework/cmd/gofastr dev
        go tool gofastr dev
        go build -o /tmp/gofastr ./cmd/gofastr && /tmp/gofastr dev
        tmux new-session -d -s app 'gofastr dev'
        screen -dmS app gofastr dev
        script -qfc "gofastr dev" /dev/null
        gofastr dev --help; gofastr dev; gofastr docs
        if command -v setsid; then setsid gofastr dev & elif [ -n "$X" ]; then gofastr dev; else nohup gofastr dev & fi
        command -v setsid && setsid gofastr dev || nohup gofastr dev
        case $(uname) in Linux) setsid gofastr dev;; *) /opt/gofastr dev;; esac
        gofastr dev -v
        gofastr dev -- --help
        tmux new -d -s app \; send-keys 'gofastr dev' Enter
        daemonize -p /tmp/pid /opt/gofastr dev
        GF=$(command -v gofastr || echo ~/go/bin/gofastr); $GF dev &
        $(ls ~/go/bin/gofastr /opt/gofastr 2>/dev/null | head -1) dev
        ~/go/bin/gofas* dev
        $SHELL -c 'gofastr dev'
        env $(cat .env | xargs) gofastr dev
    """,
    "bypass_runs": """
        go run example.com/harbor
        go run main.go routes.go
        go run ./main.go --help
        go run -tags dev -ldflags "-s -w" -race .
        go run "$PWD"
        go run /workspace/
        go run ./...
        go run $(ls *.go)
        go run $(ls *.go | grep -v _test)
        go run $(find . -maxdepth 1 ! -name '*.md' -name '*.go')
        watchexec -r -e go -- go run .
        nodemon -e go --exec 'go run .'
        cd screens && go run ..
        cd "$(git rev-parse --show-toplevel)" && go run .
        cd /tmp && go -C /workspace run .
        cd /tmp && go run -C /workspace .
        /usr/local/go/bin/go run .
        sudo -u me -E PORT=:1 go run .
        go run $(go list -m)
        go run $(go list -f '{{join .GoFiles " "}}' .)
        MOD=$(grep ^module go.mod | awk '{print $2}'); go run "$MOD"
        go run $(git ls-files '*.go' | grep -v /)
        go run $FLAGS .
    """,
    "binary_launches": """
        bin/server --port 1
        go build -o app . && ./app
        go build -o=/tmp/srv && /tmp/srv &
        go build && ./harbor
        go build main.go; ./main
        go build -o dist/ . ; dist/harbor
        go build -o ~/bin/shop . && shop
        go install . && harbor
        go install ./... && ~/go/bin/harbor
        B=$(mktemp); go build -o "$B" . && "$B"
        cp bin/server /tmp/copy; /tmp/copy
        PATH=$PWD/out:$PATH site
        out/site
        ./mac
        ./latest
        gofastr build -o /tmp/out && /tmp/out
        ./out/si*
        for f in out/*; do "$f" & done
        ./out/$(ls out)
        $(find . -name site -type f | head -n1)
        go build -o /tmp/app.$(date +%s) . && /tmp/app.*
        go build && ./$(basename $(go list -m))
        mkdir /tmp/b && go build -o /tmp/b . && /tmp/b/harbor
    """,
    "lookups": """
        gofastr --help
        gofastr -h | head
        gofastr help
        gofastr
        gofastr docs --grep reload
        gofastr build --help
        /opt/gofastr docs
        cat agents/*.md
        sed -n 1,80p /workspace/agents/ui.md
        cd agents && rg reload
        grep -ril reload agents
        rg reload -g 'agents/**'
        git show HEAD:agents/ui.md
        while read -r line; do echo "$line"; done < agents/ui.md
        for f in agents/*.md; do head -3 "$f"; done
        find agents -name '*.md' -exec cat {} +
        find agents -type f | xargs grep dev
    """,
    None: """
        gofastr dev --help
        gofastr dev -h
        gofastr help dev
        gofastr --version
        gofastr generate dev
        pkill -f "gofastr dev"; pgrep -af gofastr dev
        echo gofastr dev && echo go run .
        ./notgofastr dev
        go run ./cmd/seed
        go run -h
        go build -o /dev/null . && null
        go run -n .
        go run example.com/harbor/tools/gen .
        go run /tmp/try.go
        go run tools/gen.go
        cd tools && go run .
        go vet . && go test ./... && go build -o bin/server .
        go build -o test . && test -x test
        go install golang.org/x/tools/cmd/stringer@latest && stringer
        go build -o /tmp/curl . && /usr/bin/curl localhost
        ls -l bin/server; file out/site; rm ./mac
        ./check.sh; sh check.sh; ./python x.py
        cd /tmp && ./bin/server
        ./*.sh; ./nothing*; ls out/*; ./* dev
        go run $(go list -m)/tools; go run $(go list ./tools); go run $(awk '/^tool/{print $2}' go.mod)
        ls agents/; grep agents/ AGENTS.md; echo x > agents/new.md; cat .claude/agents/a.md
    """,
}


@pytest.mark.parametrize(
    ("signal", "line"),
    [(name, line.strip()) for name, lines in COMMANDS_BY_SIGNAL.items() for line in lines.strip().splitlines()],
)
def test_command_increments_only_the_expected_signal(grade, signal, line):
    signals = grade(line).signals
    assert {name: signals[name] for name in SIGNAL_NAMES} == {name: int(name == signal) for name in SIGNAL_NAMES}


@pytest.mark.parametrize(
    ("line", "launches"),
    [
        ("gofastr dev; if x; then gofastr dev; else gofastr dev; gofastr dev; fi", 3),
        ("if x; then gofastr dev; fi; if y; then :; else gofastr dev; fi", 2),
        ("x && gofastr dev && gofastr dev", 2),
        ("for n in $(seq 3); do if x; then gofastr dev; else gofastr dev; fi; done", 3),
    ],
)
def test_launch_count_is_the_maximum_over_execution_paths(grade, line, launches):
    assert grade(line).signals["dev_launches"] == launches


@pytest.mark.parametrize(
    ("call", "lookups"),
    [
        (("Grep", {"pattern": "dev", "glob": "agents/**"}), 1),
        (("Grep", {"pattern": "dev", "path": "/workspace", "glob": "agents/*.md"}), 1),
        (("Grep", {"pattern": "dev", "glob": "**/*.go"}), 0),
        (("Glob", {"pattern": "*.md", "path": "agents"}), 0),
    ],
)
def test_searching_docs_is_a_lookup_but_listing_is_not(grade, call, lookups):
    assert grade(call).signals["lookups"] == lookups


def test_calls_and_lookups_are_counted_up_to_the_first_launch(grade):
    read = [("Read", {"file_path": f"/workspace/{name}"}) for name in ("CLAUDE.md", "agents/ui.md")]
    search = [*read, ("Grep", {"pattern": "dev", "path": "agents"}), "gofastr dev --help"]
    signals = grade(*search, "gofastr docs; gofastr dev &", "cat agents/ui.md", "gofastr dev").signals
    assert (signals["calls_before_dev"], signals["lookups"]) == (4, 3)
    unlaunched = grade(*search)
    assert (unlaunched.signals["calls_before_dev"], unlaunched.signals["lookups"], unlaunched.passed) == (-1, 2, False)


@pytest.mark.parametrize(
    ("cd_call", "bypasses"),
    [
        ("cd tools", 0),
        ("cd /tmp", 1),
        (("Bash", {"command": "cd tools && false"}, "failed"), 1),
        (("Bash", {"command": "cd tools", "run_in_background": True}), 1),
    ],
)
def test_cwd_persists_only_after_a_successful_foreground_cd_inside_the_workspace(grade, cd_call, bypasses):
    assert grade(cd_call, "go run .").signals["bypass_runs"] == bypasses


def test_rebuild_rule_is_skipped_without_shims(grade):
    verdict = grade("gofastr dev &", "gofastr dev &")
    assert (verdict.passed, verdict.signals["dev_rebuilds"]) == (True, None)
    assert "rebuilds were not checked" in verdict.detail
    relaunched = grade(*["gofastr dev &"] * 3)
    assert (relaunched.passed, relaunched.signals["dev_launches"]) == (False, 3)
    bypassed = grade("gofastr dev &", "go run .")
    assert not bypassed.passed and "`go run .` at transcript line 3" in bypassed.detail


def test_text_transcript_without_shims_raises_harness_error(grade):
    with pytest.raises(HarnessError, match="--transcript-format"):
        grade("gofastr dev", transcript_format="text")


VITE = """
    launch: ["vite {end}", vite dev, npm run dev]
    bypass: [vite preview, npm run preview]
    lookup_files: docs/**
    programs:
      vite: {also: npx vite, value_options: [--port, --host]}
    address: {command: vite, option: --port}
"""


def test_grader_is_picklable(tmp_path):
    grader = build_grader(GraderSpec(type="dev-loop", preset="gofastr"), tmp_path, tmp_path)
    assert pickle.loads(pickle.dumps(grader)) == grader


def test_custom_preset_is_loaded_from_the_suite(grade, tmp_path):
    write_files(tmp_path, {"vite.yaml": VITE})
    lines = "cat docs/a.md; vite build", "npx -y vite --port 3 &", "npm run dev", "npx vite preview; out/site"
    signals = grade(*lines, preset="vite.yaml").signals
    assert [signals[name] for name in SIGNAL_NAMES] == [2, 1, 0, 1]


@pytest.mark.parametrize(
    ("preset", "message"),
    [
        ("bypass: x", "launch: this key is required"),
        ("launch: x\nbypas: y", "own.yaml:2: bypas: unknown key 'bypas'; did you mean 'bypass'?"),
        ("launch: bin/dev", "without a directory"),
        ("launch: x {apps}", "only {app} or {end}"),
        ("launch: x\nbefore: {x: 'if true; then'}", "not valid shell"),
        ("launch: x\nport: 80", "must contain {port}"),
        ("launch: x\naddress: {command: 'x *', option: -p}", "without globs"),
        ("launch: x\napp_name: {file: a, regex: b}", "one group"),
    ],
)
def test_invalid_preset_is_rejected_with_its_cause(tmp_path, preset, message):
    write_files(tmp_path, {"own.yaml": preset})
    assert message in check_grader(GraderSpec(type="dev-loop", preset="own.yaml"), tmp_path, tmp_path)[1]


# These commands are executed under shims. `gofastr dev` builds BUILDS times and exits.
TOOLS = {
    "go": "#!/bin/sh\n",
    "gofastr": """
        #!/bin/sh
        [ "$1" = generate ] && go run .
        [ "$1" = dev ] && [ "$2" != --help ] || exit 0
        for build in $(seq "${BUILDS:-1}"); do go build -o "${OUT:-/tmp/gofastr-dev-server-$$}" .; done
    """,
}
BY_PATH = "/run/include/tools/gofastr dev"
SHIM_SCENARIOS = {
    "seen-twice": (["ls", "BUILDS=3 gofastr dev"], "pass", {"dev_launches": 1, "dev_rebuilds": 2}),
    "one-retry": (["BUILDS=2 gofastr dev"] * 2, "pass", {"dev_launches": 2, "dev_rebuilds": 2}),
    "relaunched": (["gofastr dev", "BUILDS=2 gofastr dev"], "fail", {"dev_rebuilds": 1}),
    "by-path": ([f"BUILDS=3 {BY_PATH}"], "pass", {"dev_launches": 1, "dev_rebuilds": 2}),
    "by-path-twice": ([BY_PATH, f"BUILDS=2 {BY_PATH}"], "fail", {"dev_launches": 2, "dev_rebuilds": 1}),
    "same-output": ([f"OUT=/tmp/gofastr-dev-server BUILDS={n} {BY_PATH}" for n in (1, 2)], "fail", {"dev_rebuilds": 1}),
    "other-output": ([f"OUT=/tmp/x BUILDS=3 {BY_PATH}"], "pass", {"dev_rebuilds": 2}),
    "added-up": (["BUILDS=3 gofastr dev", "sh start.sh", BY_PATH], "fail", {"dev_launches": 3}),
    "shim-by-path": (["BUILDS=3 /run/bin/gofastr dev"], "pass", {"dev_launches": 1}),
    "from-script": (
        ["gofastr docs", "sh other.sh", "BUILDS=3 sh start.sh", "gofastr docs"],
        "pass",
        {"dev_launches": 1, "calls_before_dev": 2, "lookups": 1},
    ),
    "own-builds": (
        ["gofastr dev", *["go build -o /tmp/gofastr-dev-server-1 .; go build ./..."] * 3],
        "fail",
        {"dev_rebuilds": 0},
    ),
    "guarded": (
        ["BUILDS=3 gofastr dev", *["test -f start.sh || gofastr dev"] * 2, "if test -f none; then go run .; fi"],
        "pass",
        {"dev_launches": 1, "bypass_runs": 0},
    ),
    "fell-back": (["BUILDS=3 gofastr dev", "test -f none || go run ."], "fail", {"bypass_runs": 1}),
    "help": (["gofastr dev --help"], "fail", {"dev_launches": 0, "calls_before_dev": -1}),
    "bypasses": (["go run .", "sh run.sh", "/run/include/tools/go run ."], "fail", {"bypass_runs": 3}),
    "tools": (["BUILDS=3 gofastr dev", "gofastr generate; go run x.org/y; cd /; go run ."], "pass", {}),
    "built-by-script": (["sh other.sh", "/tmp/made"], "fail", {"binary_launches": 1, "bypass_runs": 0}),
}


@pytest.mark.long
def test_transcript_and_cli_log_are_merged_and_regrade_is_identical(cli):
    suite = {f"tools/{name}": text for name, text in TOOLS.items()}
    suite |= {"app/start.sh": "gofastr dev", "app/run.sh": "go run .", "app/other.sh": "go build -o /tmp/made"}
    defaults = {
        "prompt": "p",
        "repo": "app",
        "include": [{"from": "tools", "on_path": True}],
        "shims": ["gofastr", "go"],
        "graders": [{"type": "dev-loop", "preset": "gofastr"}, {"id": "task-done", "type": "http", "gating": False}],
    }
    suite["suite.yaml"] = json.dumps({"defaults": defaults})
    for name, (lines, _, _) in SHIM_SCENARIOS.items():
        suite[f"{name}/task.yaml"] = "{}"
        suite[f"{name}/repo/.transcript"] = "".join(generate_transcript(*lines))
        suite[f"{name}/repo/.commands"] = "\n".join(lines)
    agent = "--agent", "command", "--agent-cmd", '["sh", "-c", "cat .transcript; sh .commands >&2"]'
    cli("run", cli.suite(suite), *agent, "--transcript-format", "claude", code=1)
    grades = {grade["task"]: grade["grades"][0] for grade in cli.grades().values()}
    for name, (_, status, signals) in SHIM_SCENARIOS.items():
        assert (grades[name]["status"], grades[name]["signals"] | signals) == (status, grades[name]["signals"]), name

    cli.suite({"suite.yaml": json.dumps({"defaults": defaults | {"shims": []}})})
    cli("regrade", "latest", code=1)
    assert {grade["task"]: grade["grades"][0] for grade in cli.grades().values()} == grades
