"""Running the verifier of one step of a Harbor task."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import ROOT_MODE, Entry, extract_entries, read_entry
from evalfleet.graders.base import JudgeAccess
from evalfleet.graders.harbor.artifacts import copy_artifacts
from evalfleet.graders.harbor.containers import (
    create_network,
    describe_result,
    iter_task_files,
    make_executable,
    omit_if_closed,
    run_shell_command,
    select_limits,
    start_container,
)
from evalfleet.graders.harbor.rewards import compute_score, read_rewards
from evalfleet.graders.harbor.variables import expand_keyless_variables, expand_variables, read_granted_variables
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.network.hosts import extract_hosts
from evalfleet.records.harbor import HarborTask, Rewards, SeparateVerifier, StepVerifier
from evalfleet.records.plan import RunOptions
from evalfleet.records.task import Task
from evalfleet.sandbox.base import Command, CommandResult, ImageSandbox, TruncatingBuffer
from evalfleet.store.blobs import hash_stream
lazy from evalfleet.network.availability import check_hosts_available

_SCRIPT = "test.sh"
_MAX_SCRIPT_BYTES = 1 << 20
type OpenSandbox = Callable[[], AbstractContextManager[ImageSandbox]]


@dataclass(frozen=True)
class Verification:
    rewards: Rewards
    output: str


@dataclass
class VerifierRunner:
    task: Task
    harbor: HarborTask
    suite: Path
    """The suite's directory, with its tests."""
    options: RunOptions
    masker: Masker
    open_shared_sandbox: OpenSandbox
    """Opens a verifier beside the agent's processes."""
    open_agent_files: OpenSandbox
    open_image_sandbox: Callable[[Task], AbstractContextManager[ImageSandbox]]
    open_gateway: Callable[[dict[str, str], ImageSandbox, NetworkAccess], AbstractContextManager[JudgeAccess]]
    run_tests: Callable[[ImageSandbox, Command], CommandResult] = lambda sandbox, command: sandbox.run(command)

    def verify_step(self, verifier: StepVerifier) -> Verification:
        """Raise `HarnessError` if `verifier` gives no valid reward."""
        separate = verifier.separate
        with self._open_separate_sandbox(separate) if separate else self._open_shared_sandbox() as sandbox:
            return self._run_tests(sandbox, verifier)

    def compute_digest(self, verifier: StepVerifier) -> str:
        digest = hashlib.sha256(verifier.model_dump_json(exclude_defaults=True).encode())
        for entry in self._iter_files(verifier.source_directories):
            content = hash_stream(entry.open()) if entry.kind == "file" else entry.target
            digest.update(repr((entry.path, content)).encode(errors="backslashreplace"))
        return digest.hexdigest()[:16]

    def _iter_files(self, directories: list[str]) -> Iterator[Entry]:
        for directory in directories:
            yield from iter_task_files(self.suite / self.task.directory / directory, self.suite)

    @contextmanager
    def _open_shared_sandbox(self) -> Iterator[ImageSandbox]:
        with self.open_shared_sandbox() as sandbox:
            sandbox.spec.limits = select_limits(sandbox.spec.limits, self.harbor.container)
            sandbox.env |= expand_keyless_variables(self.harbor.container.env, self.options.pass_env)
            yield sandbox

    @contextmanager
    def _open_separate_sandbox(self, separate: SeparateVerifier) -> Iterator[ImageSandbox]:
        env = expand_keyless_variables(separate.env, [*self.options.pass_env, *self.options.grader_env])
        keys: dict[str, object] = {"workdir": separate.workdir, "env": env, "user": None}
        keys["harbor"] = self.harbor.model_copy(update={"container": separate})
        if separate.image or separate.dockerfile:
            keys |= {"image": separate.image, "dockerfile": separate.dockerfile}
        with self.open_image_sandbox(self.task.model_copy(update=keys)) as sandbox:
            start_container(sandbox, separate)
            with self.open_agent_files() as agent_files:
                copy_artifacts(agent_files, sandbox, separate.artifacts)
            yield sandbox

    def _mount_tests(self, sandbox: ImageSandbox, verifier: StepVerifier, directory: Path) -> set[str]:
        """Give `sandbox` an executable /tests/test.sh. Return the hosts that it names."""
        if not verifier.test_directories:
            run_shell_command(sandbox, f"chmod +x /tests/{_SCRIPT}", verifier.timeout, "0")
            return _list_hosts(next(sandbox.read_entries(f"/tests/{_SCRIPT}"), None))
        directory.mkdir()
        directory.chmod(ROOT_MODE)
        for source in verifier.test_directories:
            extract_entries(make_executable(self._iter_files([source]), _SCRIPT), directory)
        sandbox.mount_path(directory, "/tests", writable=True)
        return _list_hosts(read_entry(f"{directory}/{_SCRIPT}", _SCRIPT))

    @contextmanager
    def _grant_variables(
        self, sandbox: ImageSandbox, verifier: StepVerifier, network: NetworkAccess
    ) -> Iterator[JudgeAccess | None]:
        granted = read_granted_variables(self.options.grader_env)
        container = verifier.separate or self.harbor.container
        templates = {name: item for name, item in container.env.items() if dict(item.references).keys() & granted}
        with self.open_gateway(granted, sandbox, network) if granted else nullcontext() as gateway:
            sandbox.env |= expand_variables(templates | verifier.env, {name: sandbox.env[name] for name in granted})
            yield gateway

    def _run_tests(self, sandbox: ImageSandbox, verifier: StepVerifier) -> Verification:
        scratch = Path(tempfile.mkdtemp(dir=sandbox.spec.scratch))
        script_hosts = self._mount_tests(sandbox, verifier, scratch / "tests")
        (logs := scratch / "logs").mkdir()
        logs.chmod(0o777)
        sandbox.mount_path(logs, "/logs/verifier", writable=True)
        network, buffer = create_network(verifier.network, self.options.grader_hosts), TruncatingBuffer()
        with self._grant_variables(sandbox, verifier, network) as gateway, self.masker.mask_stream(buffer) as sink:
            command = Command(["bash", "-c", f"/tests/{_SCRIPT}"], verifier.timeout, sink)
            command.user, command.network = verifier.user or sandbox.image_user, omit_if_closed(network)
            command.is_finished = (lambda: gateway.should_stop) if gateway else None
            result = self.run_tests(sandbox, command)
            judge_error = gateway.find_error(has_succeeded=result.code == 0) if gateway else None
        output = str(buffer)
        if judge_error:
            raise judge_error
        if result.termination != "exited":
            raise HarnessError(f"{_SCRIPT} was stopped: {result.reason}\n{output}".strip())
        try:
            rewards = read_rewards(logs)
        except ValueError as error:
            _check_dependencies_available(network, script_hosts, output)
            raise HarnessError(f"no valid reward: {error} ({_SCRIPT} {describe_result(result)})\n{output}") from None
        if compute_score(rewards) < 1:
            _check_dependencies_available(network, script_hosts, output)
        return Verification(rewards, output)


def _list_hosts(script: Entry | None) -> set[str]:
    if script is None or script.kind != "file":
        return set()
    with script.open() as file:
        lines = file.read(_MAX_SCRIPT_BYTES).decode(errors="replace").splitlines()
    return {host.name for host in extract_hosts(lines)}


def _check_dependencies_available(network: NetworkAccess, script_hosts: set[str], output: str) -> None:
    """Raise `HarnessError` if the tests could not install what they need, for which most scripts write 0.

    Only package registries and the hosts that the task names count: the agent's code could have chosen any other.
    """
    decisions = {
        key: decision
        for key, decision in network.latest_decisions.items()
        if decision.reason != "public address" or decision.host in script_hosts
    }
    check_hosts_available(replace(network, latest_decisions=decisions), output)
