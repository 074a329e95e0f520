import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalfleet
from evalfleet.errors import UsageError
from evalfleet.filesystem.trees import walk_tree
from evalfleet.producer.bundles.fingerprints import fingerprint_tasks
from evalfleet.producer.planning.suite_plan import read_suite, select_tasks
from evalfleet.records.harbor import Template
from evalfleet.records.task import Task
from tests.support.cli import ROOT, write_files
from tests.support.harbor import build_task_files, query_harbor_models

COMPOSE = "environment/docker-compose.yaml"
STEP_FILES = {f"steps/{name}/instruction.md": f"Do {name}." for name in "ab"}


def load_task(directory, toml="", **files):
    (task,) = read_suite(write_files(directory, build_task_files(toml, **files))).tasks
    return Task.model_validate_json(task.model_dump_json())


def test_general_keys_are_mapped(tmp_path):
    toml = """
        unknown = 1
        task = {name = "org/name", keywords = ["k"]}
        metadata = {difficulty = "hard", tags = ["a", 3], notes = {any = 1979-05-27}}
        agent = {timeout_sec = 90}
        environment = {workdir = "/w", env = {A = "x${B}", C = "${D:-e}"}}
    """
    task = load_task(tmp_path, toml, **{"instruction.md": "<!-- CANARY 1 -->\n# canary 2\n\n# Title\n# canary\n"})
    assert (task.name, task.prompt, task.tags) == ("org/name", "# Title\n# canary\n", ["k", "a", "hard"])
    assert (task.dockerfile, task.image, task.workdir, task.timeout) == ("environment/Dockerfile", None, "/w", 90)
    assert (task.env, task.solutions, [grader.id for grader in task.graders]) == (
        {"A": "x${B}"},
        ["reference"],
        ["reward"],
    )
    assert [task.harbor.container.env["C"].expand(granted) for granted in ({}, {"D": "f"})] == ["e", "f"]


def test_a_task_directory_is_a_suite_with_the_same_digests(tmp_path):
    write_files(tmp_path, build_task_files(**{"environment/task.yaml": "a file of the image"}))
    (alone,), (in_suite,) = (read_suite(directory).tasks for directory in (tmp_path / "t", tmp_path))
    assert (alone.name, alone.dockerfile) == (in_suite.name, "environment/Dockerfile")
    assert compute_digests(tmp_path / "t") == compute_digests(tmp_path)


def test_the_environment_directory_is_copied_only_without_a_dockerfile(tmp_path):
    toml = 'environment.docker_image = "i"'
    with_dockerfile = load_task(tmp_path / "a", toml)
    without = load_task(tmp_path / "b", toml, **{"environment/Dockerfile": None, "environment/data": ""})
    assert (with_dockerfile.image, with_dockerfile.dockerfile) == ("i", None)
    assert not (tmp_path / "a" / with_dockerfile.starting_files_path).is_dir()
    assert without.starting_files_path == "t/environment"


def test_suite_defaults_apply_beside_task_yaml_tasks(tmp_path):
    files = {"suite.yaml": "defaults: {shims: git, timeout: 1m, prompt: p}", "u/task.yaml": "", "u/verify.sh": ""}
    tasks = read_suite(write_files(tmp_path, build_task_files() | files)).tasks
    assert [(task.prompt, task.shims, task.timeout) for task in tasks] == [
        ("Do it.\n", ["git"], 60),
        ("p", ["git"], 60),
    ]


def test_windows_text_files_give_the_same_task(tmp_path):
    texts = {"task.toml": "[agent]\ntimeout_sec = 5\n", "instruction.md": "# canary\n\nDo é.\nNow.\n"}
    saved = {name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in texts.items()}
    assert load_task(tmp_path / "a", **saved) == load_task(tmp_path / "b", **texts)


def test_a_single_compose_service_gives_its_variables_and_workdir(tmp_path):
    compose = """
        services:
          main:
            build: {context: "${CONTEXT_DIR}"}
            image: ${MAIN_IMAGE_NAME}
            command: [sh, -c, sleep infinity]
            environment: ["TEST_DIR=${TEST_DIR}", A=b=c]
            working_dir: /w
            tty: true
    """
    task = load_task(tmp_path, **{COMPOSE: compose})
    assert (task.env, task.workdir, task.image) == ({"TEST_DIR": "/tests", "A": "b=c"}, "/w", None)
    assert task.harbor.unsupported == []


@pytest.mark.parametrize(
    ("toml", "files", "message"),
    [
        ("[agent", {}, "task.toml: invalid TOML"),
        ('agent.timeout_sec = "5m"', {}, "agent.timeout_sec"),
        ("agent.timeout_sec = inf", {}, "agent.timeout_sec"),
        ('agent.user = "a b"', {}, "agent.user"),
        ('environment.workdir = "app"', {}, "must be an absolute path"),
        ('environment.docker_image = "A B"', {}, "docker_image"),
        ("agent = 1", {}, "agent: expected a table"),
        ('environment.memory = "2GB"', {}, "write a size such as 2G"),
        ('environment.network_mode = "none"', {}, "environment.network_mode"),
        ('agent.allowed_hosts = ["a.example"]', {}, "needs network_mode"),
        ('agent = {network_mode = "allowlist", allowed_hosts = ["localhost:6379"]}', {}, "no scheme or port"),
        ('agent = {network_mode = "allowlist", allowed_hosts = ["http://localhost:1"]}', {}, "no scheme or port"),
        ('environment.mcp_servers = [{name = "s"}]', {}, "mcp_servers[0]: the transport 'sse' needs `url`"),
        ('verifier = {environment_mode = "shared", environment = {}}', {}, "cannot have environment_mode"),
        ('artifacts = ["/a/../b"]', {}, "artifacts[0].source"),
        ('steps = [{name = "../x"}]', {}, "steps[0].name"),
        ('steps = [{name = "a"}, {name = "A"}]', {}, "2 steps have the name 'a'"),
        ('steps = [{name = "a"}]', {}, "steps/a/instruction.md: No such file"),
        ("", {"instruction.md": None}, "instruction.md: No such file"),
        ("", {"instruction.md": "# canary\n"}, "the instruction is empty"),
        ("", {"instruction.md": "é".encode("utf-16")}, "save it as UTF-8"),
        ("", {"environment/Dockerfile": None}, "the task has no image"),
        ("", {"tests/test.sh": None}, "has no tests/test.sh"),
        ("", {"tests/test.sh": b"#!/bin/bash\r\n"}, "Windows line endings"),
        ("", {COMPOSE: "services: [main]"}, "docker-compose.yaml:1: services"),
    ],
)
def test_an_invalid_task_is_refused_with_its_cause(tmp_path, toml, files, message):
    with pytest.raises(UsageError) as error:
        load_task(tmp_path, toml, **files)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("toml", "files", "feature"),
    [
        ("environment.gpus = 1", {}, "GPUs"),
        ("verifier.environment.gpus = 1", {}, "GPUs"),
        ('environment.tpu = {type = "v6e", topology = "2x2"}', {}, "TPUs"),
        ('environment.os = "Windows"', {"tests/test.sh": None, "tests/test.bat": ""}, "Windows"),
        ("", {COMPOSE: "services: {main: {}, db: {image: d}}"}, "several Compose services (main, db)"),
        ("", {COMPOSE: "services: {main: {privileged: true}}"}, "the Compose key `privileged`"),
        ('agent = {network_mode = "allowlist", allowed_hosts = ["192.0.2.0/24"]}', {}, "an address range"),
    ],
)
def test_an_unsupported_feature_is_recorded(tmp_path, toml, files, feature):
    (recorded,) = load_task(tmp_path, toml, **files).harbor.unsupported
    assert recorded.startswith(feature)


def test_an_unsupported_task_is_listed_and_refused_and_can_be_excluded(api_environment):
    suite = api_environment.suite(build_task_files() | build_task_files("environment.gpus = 1", name="cuda"))
    assert api_environment("list", suite).out.splitlines()[-1].split() == ["cuda", "GPUs"]
    with pytest.raises(UsageError, match="cuda: GPUs"):
        evalfleet.run_suite(suite, agent="noop")
    assert not list(api_environment.directory.glob("store/runs/*"))
    assert [task.name for task in select_tasks(read_suite(suite), ["!cuda"], [])] == ["t"]


@pytest.mark.parametrize(
    ("table", "flag"),
    [("environment", "--pass-env"), ("solution", "--pass-env"), ("verifier", "--grader-env")],
)
def test_a_host_variable_without_a_grant_is_refused(api_environment, monkeypatch, table, flag):
    monkeypatch.setenv("PRIVATE", "value")
    suite = api_environment.suite(build_task_files(f'{table}.env.A = "${{PRIVATE}}"'))
    with pytest.raises(UsageError, match=f"{flag} PRIVATE"):
        evalfleet.run_suite(suite, agent="reference")


def compute_digests(directory):
    suite = read_suite(directory)
    return fingerprint_tasks(suite, suite.tasks, list(walk_tree(suite.root)))[0].digests


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        ({"instruction.md": "Other."}, "input"),
        ({"environment/Dockerfile": "FROM other"}, "input"),
        ({"environment/data/a.txt": ""}, "input"),
        ({"environment/CLAUDE.md": "x"}, "instructions"),
        ({"task.toml": 'agent.user = "nobody"'}, "input"),
        ({"task.toml": 'agent.network_mode = "no-network"'}, "input"),
        ({"task.toml": 'environment.docker_image = "i"'}, "input"),
        ({"task.toml": "verifier.timeout_sec = 5"}, "graders"),
        ({"task.toml": 'verifier.env.A = "b"'}, "graders"),
        ({"tests/test.sh": "true"}, "graders"),
        ({"tests/README.md": "x"}, "graders"),
        ({"solution/solve.sh": "x", "task.toml": 'solution.env.A = "b"'}, ""),
        ({"README.md": "x", "tests/__pycache__/a.pyc": "", "task.toml": 'metadata.tags = ["x"]'}, ""),
    ],
)
def test_an_edit_changes_only_the_digests_of_its_role(tmp_path, edit, changed):
    before = compute_digests(write_files(tmp_path / "a", build_task_files()))
    after = compute_digests(write_files(tmp_path / "b", build_task_files(**edit)))
    assert {name for name in before if before[name] != after[name]} == set(changed.split())


@given(st.lists(st.sampled_from(["a", " ", "$", "}", "${A}", "${B:-d}", "${C:-}"])))
def test_a_header_expands_each_reference(pieces):
    values = {"${A}": "${B}", "${B:-d}": "d", "${C:-}": ""}
    expected = "".join(values.get(piece, piece) for piece in pieces)
    assert Template.parse_header("".join(pieces)).expand({"A": "${B}"}) == expected


TOML_KEYS = (
    "task.name metadata metadata.tags agent.user artifacts steps verifier.collect verifier.environment "
    + " ".join(
        f"environment.{key}"
        for key in "os memory env allow_internet healthcheck mcp_servers workdir docker_image".split()
    )
)
TOML_VALUES = ["1", "-1.5", "nan", "true", '""', '"x"', '"1G"', "[]", '["x"]', "{}", "[{}]", '{a = "b"}', "1979-05-27"]


@given(st.dictionaries(st.sampled_from(TOML_KEYS.split()), st.sampled_from(TOML_VALUES), max_size=2))
def test_any_task_toml_loads_or_raises_a_usage_error(tmp_path_factory, values):
    with suppress(UsageError):
        task = load_task(tmp_path_factory.mktemp("task"), "\n".join(map(" = ".join, values.items())))
        assert task.name and task.harbor.steps


DESCRIBE_TASKS = """
import json, sys
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition

def describe_network(*policies):
    policy = next(filter(None, policies))
    return [policy.network_mode.value, policy.allowed_hosts]

def describe_step(task, step):
    config = task.config
    own, separate = step or config, resolve_verifier_environment_definition(config, task.paths, step)
    agent_policies = own.agent.explicit_phase_policy(), config.agent.explicit_phase_policy()
    verifier_policies = own.verifier.explicit_phase_policy(), config.verifier.explicit_phase_policy()
    verifier_environment = separate.config if separate else config.environment
    return {
        "prompt": task.step_instruction(step.name) if step else task.instruction,
        "timeouts": [own.agent.timeout_sec or config.agent.timeout_sec, own.verifier.timeout_sec],
        "agent_network": describe_network(*agent_policies, config.environment.resolve_baseline()),
        "verifier_network": describe_network(*verifier_policies, verifier_environment.resolve_baseline()),
        "separate": separate and {"has_own_image": separate.bundled_tests},
        "collect": [hook.model_dump() for hook in config.verifier.collect],
    }

def describe_task(directory):
    assert Task.is_valid_dir(directory), directory
    task = Task(directory)
    environment = task.config.environment
    keys = "docker_image build_timeout_sec workdir cpus memory_mb storage_mb skills_dir healthcheck".split()
    return task.name, environment.model_dump(include=set(keys)) | {
        "mcp_transports": [server.transport for server in environment.mcp_servers],
        "steps": [describe_step(task, step) for step in task.config.steps or [None]],
    }

print(json.dumps(dict(map(describe_task, sys.argv[1:]))))
"""
COMPARED_TASKS = {
    "empty": "",
    "legacy": 'version = "1.0"\nenvironment = {memory = "1.5G", storage = "512m", allow_internet = false, cpus = 2}',
    "overridden": 'environment = {allow_internet = false, network_mode = "public", docker_image = "i"}',
    "tables": """
        environment.healthcheck.command = "true"
        environment.mcp_servers = [{name = "a", url = "u"}, {name = "b", url = "u", transport = "http"}]
        verifier.collect = [{command = "true"}]
        agent = {network_mode = "allowlist", allowed_hosts = ["A.example.", "*.b.example"]}
    """,
    "separate": 'environment.network_mode = "no-network"\nverifier.environment = {}',
    "inherited": 'environment.network_mode = "no-network"\nverifier.environment_mode = "separate"',
    "steps": """
        agent.timeout_sec = 7
        verifier = {timeout_sec = 8, network_mode = "no-network", environment.docker_image = "v"}
        steps = [{name = "a"}, {name = "b", agent.timeout_sec = 9, verifier.environment_mode = "shared"}]
    """,
}


def describe_task(task):
    container = json.loads(task.harbor.container.model_dump_json(exclude={"env", "network"}))
    steps = [
        {
            "prompt": step.prompt or task.prompt,
            "timeouts": [step.timeout, step.verifier.timeout],
            "agent_network": [step.network.mode, step.network.hosts],
            "verifier_network": [step.verifier.network.mode, step.verifier.network.hosts],
            "separate": step.verifier.separate and {"has_own_image": not step.verifier.test_directories},
            "collect": [hook.model_dump() for hook in step.collect],
        }
        for step in task.harbor.steps
    ]
    return container | {
        "docker_image": task.image,
        "build_timeout_sec": task.setup_timeout,
        "workdir": task.workdir,
        "skills_dir": task.harbor.skills_directory,
        "mcp_transports": [server.transport for server in task.harbor.mcp_servers],
        "steps": steps,
    }


def test_harbor_accepts_the_shipped_suite_and_agrees_on_defaults(tmp_path):
    for name, toml in COMPARED_TASKS.items():
        write_files(tmp_path, build_task_files(toml, name=name, **STEP_FILES, **{"instruction.md": "# Canary\n\n x\n"}))
    suites = [read_suite(ROOT / "tasks/harbor"), read_suite(tmp_path)]
    directories = [suite.root / task.directory for suite in suites for task in suite.tasks]
    assert len(directories) == len(COMPARED_TASKS) + 4
    expected = query_harbor_models(DESCRIBE_TASKS, *directories)
    assert {task.name: describe_task(task) for suite in suites for task in suite.tasks} == expected
