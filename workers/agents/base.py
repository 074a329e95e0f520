"""The `Agent` interface, and the `Attempt` that an agent runs in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from evalfleet.errors import HarnessError, MachineError
from evalfleet.filesystem.scratch import describe_full_disk
from evalfleet.llm.providers import BASE_URL_VARIABLE, Provider
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.network.hosts import Host, extract_hosts
from evalfleet.records.evidence import AgentReport, BaseSnapshot
from evalfleet.records.harbor import StepResult
from evalfleet.records.plan import Arm, RunOptions
from evalfleet.records.task import Task
from evalfleet.sandbox.base import Command, CommandResult, Sandbox, TruncatingBuffer
from evalfleet.sandbox.process import ProcessBackend
from evalfleet.store import layout
from evalfleet.transcripts import TEXT
from evalfleet.workers.agents.monitor import AgentError, TranscriptMonitor
from evalfleet.workers.gateway.meter import MeterOptions
from evalfleet.workers.gateway.routes import build_routing
from evalfleet.workers.gateway.session import Gateway
from evalfleet.workers.runtime.context import JobContext
lazy from evalfleet.network.availability import check_hosts_available


@dataclass
class ModelAccess:
    network: NetworkAccess | None
    gateway: Gateway | None
    tunnelled_hosts: list[Host]
    """The hosts of passed base URLs that belong to no provider."""
    variable_names: list[str]

    def check_tunnelled_hosts(self, report: AgentReport) -> None:
        """Raise `AgentError` if the agent failed while one of `tunnelled_hosts` was unavailable."""
        if self.network and self.tunnelled_hosts and report.ending in ("exit_code", "timeout"):
            try:
                check_hosts_available(self.network, "", self.tunnelled_hosts)
            except HarnessError as error:
                raise AgentError(str(error).strip(), report, temporary=True, model_api=True) from None


@dataclass
class Attempt:
    context: JobContext
    task: Task
    arm: Arm
    sandbox: Sandbox
    prompt: str
    evidence_directory: Path
    """A directory, hidden from the agent, whose files are stored as evidence."""
    base: BaseSnapshot
    masker: Masker = field(default_factory=Masker)
    machine_error: MachineError | None = None
    on_cost: Callable[[float], object] = lambda cost: None
    """Receives the attempt's cost so far, after each call to a model."""
    step_results: list[StepResult] = field(default_factory=list)

    @property
    def options(self) -> RunOptions:
        return self.context.plan.get_options(self.arm)

    @cached_property
    def prompt_file(self) -> Path:
        path = self.sandbox.spec.scratch / "prompt.txt"
        path.write_text(self.prompt, encoding="utf-8")
        return path

    @property
    def passed_variables(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.options.pass_env}

    def create_network(self, model_hosts: Iterable[Host] = ()) -> NetworkAccess | None:
        hosts = [*map(str, model_hosts), *self.task.allow_hosts]
        if hosts or self.options.allow_net:
            return NetworkAccess(hosts, self.options.allow_net, log_path=self.evidence_directory / layout.NETWORK_LOG)
        return None

    @contextmanager
    def open_model_access(
        self, variables: Mapping[str, str], provider: Provider | None, transcript_format: str
    ) -> Iterator[ModelAccess]:
        """Give the sandbox `variables`, with a placeholder for each key of a provider. The rest are masked."""
        routing, directory = build_routing(variables, provider), self.evidence_directory
        is_isolated = not isinstance(self.context.machine.backend, ProcessBackend)
        secrets = {name: value for name, value in routing.variables.items() if value not in routing.keys}
        self.masker.add(secrets if is_isolated else secrets | dict(variables))
        self.sandbox.env |= routing.variables
        urls = [value for name, value in variables.items() if BASE_URL_VARIABLE.fullmatch(name)]
        tunnelled_hosts = [host for host in extract_hosts(urls) if not routing.list_routes(host)]
        network = self.create_network([*tunnelled_hosts, *(route.host for route in routing.routes)])
        if not network or not routing.routes:
            yield ModelAccess(network, None, tunnelled_hosts, [])
            return
        options = MeterOptions(
            limits=self.context.run_limits,
            has_budget=True,
            max_trial_cost=self.options.max_trial_cost,
            log_path=directory / layout.MODEL_CALLS,
            max_log_bytes=self.context.plan.limits.max_log,
            on_cost=self.on_cost,
        )
        conversation_path = directory / layout.CONVERSATION if transcript_format == TEXT else None
        with Gateway(self.context, routing, options, conversation_path) as gateway:
            gateway.attach(self.sandbox, network)
            yield ModelAccess(network, gateway, tunnelled_hosts, list(routing.variables))

    def run(
        self,
        argv: list[str],
        network: NetworkAccess | None,
        monitor: TranscriptMonitor | None,
        stdin: Path | None = None,
    ) -> AgentReport:
        """Run the agent's program. Its stdout is the transcript, with any lines of stderr that `monitor` adds."""
        stderr_buffer = TruncatingBuffer()
        with (
            (self.evidence_directory / layout.TRANSCRIPT).open("ab") as transcript,
            (self.evidence_directory / layout.STDERR).open("ab") as log,
            self.masker.mask_stream(stderr_buffer) as write_masked,
        ):

            def on_stdout(chunk: bytes) -> None:
                transcript.write(monitor.feed_stdout(chunk) if monitor else chunk)
                transcript.flush()  # for the live transcript

            def on_stderr(chunk: bytes) -> None:
                log.write(chunk)
                write_masked(chunk)
                if monitor:
                    transcript.write(monitor.feed_stderr(chunk))
                    transcript.flush()

            timeout = self.task.timeout or self.options.timeout
            should_stop = monitor.should_stop if monitor else None
            try:
                result = self.sandbox.run(Command(argv, timeout, on_stdout, on_stderr, stdin, network, should_stop))
            except MachineError as error:  # raised after the adapter has recorded the cost
                self.machine_error, result = error, CommandResult(None, "limit", error.seconds, str(error))
            if result.termination == "limit" and describe_full_disk(self.evidence_directory):  # free space for the logs
                self.sandbox.workspace.reset()
                self.sandbox.home.reset()
        report = AgentReport(exit_code=result.code, seconds=round(result.seconds, 3), detail=result.reason)
        if result.termination == "timeout" or result.termination == "limit":
            report.ending = result.termination
        elif result.code:
            report.ending, report.detail = "exit_code", str(stderr_buffer)[-500:]
        if monitor:
            monitor.close(result.code, str(stderr_buffer))
        return report


class Agent(ABC):
    is_live = True
    """Whether the agent runs unreviewed code, and so requires isolation."""
    supported_options: ClassVar[tuple[str, ...]] = ()
    """The agent-specific fields of `Options` that it accepts."""

    def __init__(self, name: str) -> None:
        self.name = name

    def validate_options(self, options: RunOptions, tasks: list[Task]) -> None:  # noqa: B027
        """Raise `UsageError` if this agent does not support `options` or `tasks`."""

    def check_model(self, options: RunOptions, model: str | None) -> None:  # noqa: B027
        """Raise `UsageError` if this agent cannot use `model` or the provider."""

    def get_requirements(self, options: RunOptions, model: str | None = None) -> list[str]:
        """Return the programs and `$VARIABLES` that a worker must have."""
        return []

    def can_report_cost(self, options: RunOptions) -> bool:
        return self.is_live

    @abstractmethod
    def run_attempt(self, attempt: Attempt) -> AgentReport:
        """Run the agent on the task. Raise `HarnessError` for a failure that the agent did not cause."""
