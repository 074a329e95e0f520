"""Harbor tasks on a real image. The tests share one run of `reference`, which has a task for each behaviour."""

import json

import pytest

import evalfleet
from tests.support.cli import Cli, write_files
from tests.support.harbor import build_task_files

SECRET = "granted-0123456789-ABCDEFGHIJ"
REWARD_FILE = "/logs/verifier/reward.txt"


def build_test_script(*conditions):
    """Return a script whose reward is 1 if all `conditions` hold. Its trace shows the one that does not."""
    body = "\n".join(f"{{ {condition}; }} || exit 1" for condition in conditions)
    return f"echo 0 >{REWARD_FILE}\nset -x\n{body}\necho 1 >{REWARD_FILE}\n"


def build_step_files(**scripts):
    """Each step's solution appends its name to /steps, and its tests are the given script."""
    files = {}
    for name, script in scripts.items():
        files |= {
            f"steps/{name}/instruction.md": f"Do {name}.",
            f"steps/{name}/solution/solve.sh": f"ls /tests >>/seen; echo {name} | tee -a /steps",
            f"steps/{name}/tests/test.sh": script,
        }
    return files


TWO_STEPS = 'steps = [{name = "a"}, {name = "b"}]\n'
HALF, FULL = f"echo 0.5 >{REWARD_FILE}", f"echo 1 >{REWARD_FILE}"
TASKS = {
    "copied-files": (
        'environment.workdir = "/w"',
        {
            "environment/data": "x",
            "solution/solve.sh": "#!/usr/bin/perl\nopen F, '>', 'solved';",
            "tests/test.sh": build_test_script("test -f /w/data", "test -f /w/solved", "touch /tests/new") + "exit 3",
        },
    ),
    "users": (
        'agent.user = "daemon"',
        {
            "solution/solve.sh": "id -un >/logs/agent/user",
            "tests/test.sh": build_test_script("grep -x daemon /logs/agent/user", 'test "$UID $HOME" = "0 /root"'),
        },
    ),
    "verifier-user": ('verifier.user = "bin"', {"tests/test.sh": build_test_script('test "$(id -un)" = bin')}),
    "variables": (
        """
        environment.env = {LITERAL = "a", SHARED = "${FOR_AGENT}", DEFAULTED = "${UNGRANTED:-b}"}
        solution.env = {OWN = "c"}
        verifier.env = {JUDGE = "${FOR_VERIFIER}"}
        """,
        {
            "solution/solve.sh": 'echo "$LITERAL ${#SHARED} $DEFAULTED $OWN ${#JUDGE}" >/seen; echo "$SHARED"',
            "tests/test.sh": build_test_script(
                f'grep -x "a {len(SECRET)} b c 0" /seen', 'test "$JUDGE" = "judge-$SHARED"', 'test -z "$OWN"'
            ),
        },
    ),
    "hidden-from-daemon": (
        "",
        {
            "solution/solve.sh": f"""
                (while :; do ls /tests/* >>/seen; echo 1 >{REWARD_FILE}; echo >>/ticks; sleep 0.02; done) &>/dev/null &
            """,
            "tests/test.sh": f"""
                echo 0.5 >{REWARD_FILE}; : >/ticks
                until [ "$(wc -l </ticks)" -ge 2 ]; do sleep 0.02; done
                test ! -s /seen || echo 0 >{REWARD_FILE}
            """,
        },
    ),
    "agent-timeout": (
        "agent.timeout_sec = 1",
        {"solution/solve.sh": "touch /early; sleep 600", "tests/test.sh": FULL},
    ),
    "no-reward": ("", {"solution/solve.sh": FULL, "tests/test.sh": "echo diagnostic"}),
    "verifier-timeout": ("verifier.timeout_sec = 0.3", {"tests/test.sh": f"{FULL}; sleep 600"}),
    "healthy-later": (
        'environment.healthcheck = {command = "echo >>/tries; test $(wc -l </tries) = 3", interval_sec = 0}',
        {"tests/test.sh": build_test_script("test $(wc -l </tries) = 3")},
    ),
    "unhealthy": ('environment.healthcheck = {command = "false", interval_sec = 0}', {}),
    "memory-limit": ("environment.memory_mb = 20", {"solution/solve.sh": "perl -e '$a = 1 x 8e7; sleep 600'"}),
    "network-modes": (
        'verifier.network_mode = "no-network"',
        {
            "solution/solve.sh": 'echo "$https_proxy" >/proxy',
            "tests/test.sh": build_test_script("grep http /proxy", 'test -z "$https_proxy"'),
        },
    ),
    "separate": (
        """
        artifacts = [{source = "/out", exclude = ["*.tmp"]}, "/collected", "/absent"]
        verifier = {environment_mode = "separate", collect = [{command = "echo state >/collected"}]}
        """,
        {
            "solution/solve.sh": """
                mkdir -p /out/d; touch /out/d/{a,b.tmp} /undeclared /logs/artifacts/implicit
                ln -s d/a /out/inside; ln -s /tests/test.sh /out/absolute; ln -s ../../tests /out/d/relative
            """,
            "tests/test.sh": build_test_script(
                'test "$(cd /out; find . | sort | xargs)" = ". ./d ./d/a ./inside"',
                "grep state /collected",
                "test -f /logs/artifacts/implicit",
                "test ! -e /undeclared",
            ),
        },
    ),
    "steps-mean": (
        'steps = [{name = "a", agent.user = "root"}, {name = "b"}]',
        build_step_files(a=HALF, b=build_test_script('test "$(xargs </steps)" = "a setup b"', "test ! -s /seen"))
        | {"steps/b/workdir/setup.sh": "echo setup >>/steps"},
    ),
    "steps-users": (
        'steps = [{name = "a"}, {name = "b", agent.user = "daemon"}]',
        build_step_files(a=FULL, b=build_test_script('grep -x "daemon /usr/sbin" /tmp/user', "test $HOME = /root"))
        | {"steps/b/solution/solve.sh": 'echo "$(id -un) $HOME" >/tmp/user'},
    ),
    "steps-final": (f'{TWO_STEPS}multi_step_reward_strategy = "final"', build_step_files(a=HALF, b=FULL)),
    "steps-stopped": ('steps = [{name = "a", min_reward = 1}, {name = "b"}]', build_step_files(a=HALF, b=FULL)),
    "steps-no-reward": (TWO_STEPS, build_step_files(a="true", b=FULL)),
    "steps-broken-setup": (TWO_STEPS, build_step_files(a=FULL, b=FULL) | {"steps/b/workdir/setup.sh": "exit 4"}),
}
GRANTS = "--pass-env", "FOR_AGENT", "--grader-env", "FOR_VERIFIER"


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory, base_image):
    cli = Cli(tmp_path_factory.mktemp("harbor"))
    cli.env |= {"FOR_AGENT": SECRET, "FOR_VERIFIER": f"judge-{SECRET}", "UNGRANTED": "leaked"}
    for name, (toml, files) in TASKS.items():
        toml = f'environment.docker_image = "{base_image}"\n{toml}'
        cli.suite(build_task_files(toml, name=name, **{"environment/Dockerfile": None} | files))
    cli.run_id = cli("run", "suite", "--agent", "reference", *GRANTS, "-j", 2, "--json", code=3).json["run"]
    yield cli
    cli.close()


def index_by_task(by_trial):
    return {trial.partition(".")[0]: value for trial, value in by_trial.items()}


@pytest.fixture(scope="module")
def grades(shared_cli):
    return index_by_task(shared_cli.grades(shared_cli.run_id))


@pytest.mark.parametrize(
    "name",
    [
        *"copied-files users verifier-user variables agent-timeout healthy-later network-modes separate".split(),
        *"steps-final steps-users".split(),
    ],
)
def test_the_sandbox_is_as_the_task_declares(grades, name):
    assert (grades[name]["status"], grades[name].get("score")) == ("pass", 1), grades[name]


@pytest.mark.parametrize(("name", "score"), [("hidden-from-daemon", 0.5), ("steps-mean", 0.75), ("steps-stopped", 0.5)])
def test_a_reward_below_one_fails_with_that_score(grades, name, score):
    assert (grades[name]["status"], grades[name].get("score")) == ("fail", score), grades[name]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no-reward", "diagnostic"),
        ("verifier-timeout", "test.sh was stopped"),
        ("unhealthy", "health check"),
        ("steps-no-reward", "no valid reward"),
        ("steps-broken-setup", "setup.sh failed: exited with 4"),
    ],
)
def test_a_trial_without_a_valid_reward_is_an_error(grades, name, cause):
    assert grades[name]["status"] == "error" and cause in grades[name]["message"]


def test_declared_timeouts_and_memory_end_the_agent(grades):
    assert [grades[name]["agent"]["ending"] for name in ("agent-timeout", "memory-limit")] == ["timeout", "limit"]


def test_each_step_keeps_its_logs_and_no_granted_value_is_stored(shared_cli, grades):
    trials = index_by_task(shared_cli.pull(shared_cli.run_id))
    steps = json.loads((trials["steps-mean"] / "trajectory.json").read_text())["steps"]
    assert [step["message"] for step in steps] == ["Do a.", "a", "Do b.", "b"]
    assert grades["steps-mean"]["grades"][0]["signals"] == {"reward": 0.75, "a/reward": 0.5, "b/reward": 1}
    assert (trials["steps-broken-setup"] / "transcript.jsonl").read_text() == "a\n"
    files = [path for path in trials["variables"].parents[1].rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_a_regrade_uses_the_current_tests_or_says_why_it_cannot(shared_cli, grades):
    edits = {
        "copied-files/tests/test.sh": f"test -f /w/solved && {HALF}",
        "no-reward/tests/test.sh": FULL,
        "hidden-from-daemon/tests/test.sh": f"echo 0 >{REWARD_FILE}",
        "steps-mean/steps/b/tests/test.sh": HALF,
        "steps-final/steps/a/tests/test.sh": FULL,
        "steps-stopped/steps/a/tests/test.sh": FULL,
    }
    write_files(shared_cli.directory / "suite", edits)
    shared_cli("regrade", shared_cli.run_id, code=3)
    regraded = index_by_task(shared_cli.grades())
    scores = {name: regraded[name].get("score") for name in ("copied-files", "no-reward", "steps-mean", "separate")}
    assert scores == {"copied-files": 0.5, "no-reward": 1, "steps-mean": 0.5, "separate": 1}
    for name in ("hidden-from-daemon", "steps-final", "steps-stopped"):
        assert "cannot be regraded" in regraded[name].get("message", ""), regraded[name]


def test_calibration_accepts_a_solution_that_earns_its_reward_but_exits_with_an_error(api_environment, base_image):
    files = {"solution/solve.sh": "touch /solved; exit 1", "tests/test.sh": build_test_script("test -f /solved")}
    suite = api_environment.suite(build_task_files(f'environment.docker_image = "{base_image}"', **files))
    assert evalfleet.calibrate_suite(suite / "t").exit_code == 0
