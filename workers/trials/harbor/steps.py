"""Running an agent through the steps of a Harbor task, in one sandbox."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, override

from evalfleet.errors import HarnessError
from evalfleet.graders.harbor.containers import (
    create_network,
    iter_task_files,
    make_executable,
    omit_if_closed,
    run_shell_command,
    start_container,
    wait_until_healthy,
)
from evalfleet.graders.harbor.variables import (
    expand_keyless_variables,
    expand_variables,
    is_provider_key,
    read_granted_variables,
)
from evalfleet.graders.harbor.verifier import VerifierRunner
from evalfleet.llm.providers import Provider
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.network.hosts import Host
from evalfleet.records.evidence import AgentReport, Usage
from evalfleet.records.harbor import HarborTask, NetworkRule, Step, StepResult, Template, get_verifier_log_name
from evalfleet.records.plan import RunOptions
from evalfleet.records.task import Task
from evalfleet.runs.arms import apply_prompt_template
from evalfleet.sandbox.base import ImageSandbox
from evalfleet.store import layout
from evalfleet.text import sanitize_text
from evalfleet.transcripts import TEXT
from evalfleet.workers.agents.base import Agent, Attempt, ModelAccess
from evalfleet.workers.agents.monitor import AgentError
from evalfleet.workers.agents.types.solution import Solution
from evalfleet.workers.gateway.judges import open_judge_gateway
from evalfleet.workers.trials.harbor.extensions import install_extensions
from evalfleet.workers.trials.secrets import get_run_variables

_TRANSCRIPT_FILES = (layout.TRANSCRIPT, layout.CONVERSATION)


def add_host_variables(task: Task, options: RunOptions) -> Task:
    """Return `task` with the variables of its `env` that refer to the host's. The result must not be stored."""
    assert task.harbor
    variables = expand_keyless_variables(task.harbor.container.env, options.pass_env)
    return task.model_copy(update={"env": variables | task.env})


def run_steps(attempt: Attempt, agent: Agent) -> AgentReport:
    """Return the total report of the steps that ran, which are recorded in `attempt.step_results`."""
    assert attempt.task.harbor and isinstance(attempt.sandbox, ImageSandbox)
    runner = _StepRunner(attempt, agent, attempt.task.harbor, attempt.sandbox)
    try:
        runner.run_all()
    except AgentError as error:
        error.report = _sum_reports([*runner.reports, error.report])
        raise
    except HarnessError as error:
        error.args = (attempt.masker.mask_text(str(error)),)
        if runner.reports:
            raise AgentError(str(error), _sum_reports(runner.reports), temporary=error.temporary) from None
        raise
    return _sum_reports(runner.reports)


@dataclass(kw_only=True)
class _StepAttempt(Attempt):
    network_rule: NetworkRule
    templates: Mapping[str, Template]
    """Variables that may refer to a provider's key, whose placeholder exists only while the gateway is open."""

    @override
    def create_network(self, model_hosts: Iterable[Host] = ()) -> NetworkAccess | None:
        network = create_network(self.network_rule, [*map(str, model_hosts), *self.task.allow_hosts])
        network.allow_public |= self.options.allow_net
        network.log_path = self.evidence_directory / layout.NETWORK_LOG
        return omit_if_closed(network)

    @override
    @contextmanager
    def open_model_access(
        self, variables: Mapping[str, str], provider: Provider | None, transcript_format: str
    ) -> Iterator[ModelAccess]:
        with super().open_model_access(variables, provider, transcript_format) as access:
            granted = {name: self.sandbox.env[name] for name in self.options.pass_env if name in variables}
            templates = {name: value for name, value in self.templates.items() if name not in variables}
            self.sandbox.env |= expand_variables(templates, granted)
            yield access


class _StepRunner:
    def __init__(self, attempt: Attempt, agent: Agent, harbor: HarborTask, sandbox: ImageSandbox) -> None:
        self.attempt, self.agent, self.harbor, self.sandbox = attempt, agent, harbor, sandbox
        self.suite = attempt.context.suite
        self.task_directory = self.suite / attempt.task.directory
        self.reports: list[AgentReport] = []

    def run_all(self) -> None:
        names = [name for name in self.attempt.options.pass_env if not is_provider_key(name)]
        self.attempt.masker.add(read_granted_variables(names))
        start_container(self.sandbox, self.harbor.container)
        self._prepare_step(self.harbor.steps[0])
        for index, step in enumerate(self.harbor.steps):
            self._run_agent(step)
            if self.reports[-1].ending == "limit" or self.attempt.machine_error:
                return
            self._run_collect_hooks(step)
            # The last step is verified by the grader, after the evidence is committed.
            if step is self.harbor.steps[-1] or not self._advance_from(index):
                return

    def _prepare_step(self, step: Step) -> None:
        network = self.harbor.container.network
        if step.name:
            self.sandbox.set_user(step.user or self.sandbox.image_user)
        if step.files:
            self.sandbox.workspace.apply_entries(iter_task_files(self.task_directory / step.files, self.suite))
            if (self.task_directory / step.files / "setup.sh").is_file():
                script = f"bash {shlex.quote(f'{self.sandbox.workspace_path}/setup.sh')}"
                if failure := run_shell_command(self.sandbox, script, self.attempt.task.setup_timeout, None, network):
                    raise HarnessError(f"{step.files}/setup.sh failed: {failure}")
        if step.healthcheck:
            wait_until_healthy(self.sandbox, step.healthcheck, network, None)

    def _run_agent(self, step: Step) -> None:
        attempt = self._create_step_attempt(step)
        offsets = {name: _finish_lines(attempt.evidence_directory / name) for name in _TRANSCRIPT_FILES}
        is_solution = isinstance(self.agent, Solution)
        self.reports.append(self._run_solution(attempt, step) if is_solution else self.agent.run_attempt(attempt))
        self.attempt.machine_error = attempt.machine_error
        if step.name:
            self.attempt.step_results.append(StepResult(name=step.name, prompt=attempt.prompt, line_offsets=offsets))

    def _create_step_attempt(self, step: Step) -> _StepAttempt:
        task, options = self.attempt.task, self.attempt.options
        earlier_cost = sum(report.cost or 0 for report in self.reports)
        if options.max_trial_cost is not None:
            options = options.replace(max_trial_cost=options.max_trial_cost - earlier_cost)
        if self.agent.is_live:
            arguments = install_extensions(self.attempt, self.harbor, self.sandbox)
            options = options.replace(agent_args=[*options.agent_args, *arguments])
        # An arm's own variables override the task's.
        templates = {name: value for name, value in self.harbor.container.env.items() if name not in options.env}
        own_fields: dict[str, Any] = {
            "task": task.model_copy(update={"timeout": step.timeout or task.timeout}),
            "arm": self.attempt.arm.replace(options=options),
            "prompt": apply_prompt_template(step.prompt, options) if step.prompt else task.prompt,
            "on_cost": lambda cost: self.attempt.on_cost(earlier_cost + cost),
        }
        values = {field.name: getattr(self.attempt, field.name) for field in fields(Attempt)} | own_fields
        return _StepAttempt(**values, network_rule=step.network, templates=templates)

    def _run_solution(self, attempt: _StepAttempt, step: Step) -> AgentReport:
        assert step.solution
        files = iter_task_files(self.task_directory / step.solution, self.suite)
        self.sandbox.write_entries("/solution", make_executable(files, "solve.sh"))
        self.sandbox.env["DEBIAN_FRONTEND"] = "noninteractive"
        attempt.templates = {**attempt.templates, **self.harbor.solution_env}
        names = {name for template in attempt.templates.values() for name, _ in template.references}
        variables = read_granted_variables(names.intersection(attempt.options.pass_env))
        with attempt.open_model_access(variables, None, TEXT) as access:
            return attempt.run(["bash", "-c", "/solution/solve.sh"], access.network, None)

    def _run_collect_hooks(self, step: Step) -> None:
        """A hook's failure is only logged: the verifier decides what a missing artifact means."""
        for hook in step.collect:
            user, network = hook.user or self.sandbox.image_user, self.harbor.container.network
            if failure := run_shell_command(self.sandbox, hook.command, hook.timeout_sec, user, network):
                with (self.attempt.evidence_directory / layout.STDERR).open("a", encoding="utf-8") as log:
                    log.write(f"\nthe collect hook `{hook.command}` failed: {failure}\n")

    def _advance_from(self, index: int) -> bool:
        """Verify the step at `index` and prepare the next. Return whether that one should run.

        No failure is raised, so that the agent's work is committed. The grader then reports it.
        """
        step, result, directory = (
            self.harbor.steps[index],
            self.attempt.step_results[-1],
            self.attempt.evidence_directory,
        )
        runner = self._create_verifier_runner()
        try:
            verification = runner.verify_step(step.verifier)
        except HarnessError as error:
            log = runner.masker.mask_text(str(error))
            (directory / get_verifier_log_name(index)).write_text(sanitize_text(log), encoding="utf-8")
            return False
        result.rewards = {runner.masker.mask_text(name): value for name, value in verification.rewards.items()}
        result.verifier_digest = runner.compute_digest(step.verifier)
        (directory / get_verifier_log_name(index)).write_text(verification.output, encoding="utf-8")
        if not step.allows_next_step(verification.rewards):
            return False
        try:
            self._prepare_step(self.harbor.steps[index + 1])
        except HarnessError as error:
            result.next_step_error = sanitize_text(runner.masker.mask_text(str(error)))
            return False
        return True

    def _create_verifier_runner(self) -> VerifierRunner:
        context = self.attempt.context
        return VerifierRunner(
            self.attempt.task,
            self.harbor,
            self.suite,
            self.attempt.options,
            Masker(get_run_variables(context.plan)),
            open_shared_sandbox=self.sandbox.open_verifier,
            open_agent_files=lambda: nullcontext(self.sandbox),
            open_image_sandbox=context.open_image_sandbox,
            open_gateway=partial(open_judge_gateway, context, missing_keys=(), other_urls=()),
        )


def _finish_lines(path: Path) -> int:
    """End the last line of `path`, if it exists, so that the next step starts a new one. Return its line count."""
    if not path.exists():
        return 0
    with path.open("r+b") as file:
        line_count, last_chunk = 0, b"\n"
        while chunk := file.read(1 << 20):
            line_count, last_chunk = line_count + chunk.count(b"\n"), chunk
        return line_count if last_chunk.endswith(b"\n") else line_count + file.write(b"\n")


def _sum_reports(reports: list[AgentReport]) -> AgentReport:
    """The ending is that of the last step that did not finish."""
    decisive = next((report for report in reversed(reports) if report.ending != "finished"), reports[-1])
    billed = [report for report in reports if report.usage or report.cost]
    models: defaultdict[str, set[str]] = defaultdict(set)
    for requested, answered in (item for report in reports for item in report.models.items()):
        models[requested].update(answered)
    is_priced = bool(billed) and all(report.cost is not None for report in billed)
    totals = {
        "seconds": round(sum(report.seconds for report in reports), 3),
        "usage": sum((report.usage or Usage() for report in billed), Usage()) if billed else None,
        "cost": sum(report.cost or 0 for report in billed) if is_priced else None,
        "models": {requested: sorted(answered) for requested, answered in models.items()},
        "transcript_format": (billed or reports)[-1].transcript_format,
    }
    return decisive.model_copy(update=totals) if len(reports) > 1 else decisive
