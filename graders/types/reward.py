"""`reward`: a Harbor task's tests/test.sh. Its reward is the score, and 1 or more passes."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

from pydantic import PrivateAttr, ValidationInfo, model_validator

from evalfleet.errors import HarnessError
from evalfleet.graders.base import Grader, GradingContext, get_suite_directory, get_task_directory
from evalfleet.graders.harbor.rewards import average_rewards, compute_score
from evalfleet.graders.harbor.verifier import Verification, VerifierRunner
from evalfleet.records.base import Signals
from evalfleet.records.harbor import HarborTask, StepResult, get_verifier_log_name
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import ImageSandbox


class RewardGrader(Grader):
    runs_command = True

    _suite: Path = PrivateAttr()

    @model_validator(mode="after")
    def _locate_suite(self, info: ValidationInfo) -> RewardGrader:
        if (get_task_directory(info) / "task.yaml").exists():
            raise ValueError("only a Harbor task, which has task.toml, has this grader; use `verify` or `command`")
        self._suite = get_suite_directory(info)
        return self

    def grade(self, context: GradingContext) -> Verdict:
        harbor = context.task.harbor
        assert harbor
        runner = VerifierRunner(
            context.task,
            harbor,
            self._suite,
            context.plan.get_options(context.arm),
            context.masker,
            open_shared_sandbox=context.open_live_sandbox,
            # The stored files, so that a regrade gives a separate verifier the same artifacts.
            open_agent_files=lambda: cast(AbstractContextManager[ImageSandbox], context.open_sandbox()),
            open_image_sandbox=context.open_image_sandbox,
            open_gateway=context.open_gateway,
            run_tests=context.run_grader_command,
        )
        results = context.evidence.steps or [StepResult(name="", prompt=context.evidence.prompt)]
        if [result.name for result in results] != [step.name for step in harbor.steps[: len(results)]]:
            raise HarnessError("this trial cannot be regraded: the task's steps have changed")
        verifications = [_get_verification(context, runner, results, index) for index in range(len(results))]
        _check_complete(harbor, results, verifications)
        return _build_verdict(harbor, results, verifications)


def _get_verification(
    context: GradingContext, runner: VerifierRunner, results: list[StepResult], index: int
) -> Verification:
    result, verifier = results[index], runner.harbor.steps[index].verifier
    if result.rewards is not None and result.verifier_digest == runner.compute_digest(verifier):
        log = context.get_file(get_verifier_log_name(index))
        return Verification(result.rewards, log.read_text(encoding="utf-8", errors="replace") if log else "")
    if index < len(results) - 1 or result.next_step_error:
        raise HarnessError(
            f"this trial cannot be regraded: the verifier of the step '{result.name}' has changed, "
            "and only the files after the last step are stored"
        )
    return runner.verify_step(verifier)


def _check_complete(harbor: HarborTask, results: list[StepResult], verifications: list[Verification]) -> None:
    """Raise `HarnessError` if a step did not run for a reason other than the agent's results."""
    last = len(results) - 1
    if last == len(harbor.steps) - 1 or not harbor.steps[last].allows_next_step(verifications[last].rewards):
        return
    name, error = harbor.steps[last + 1].name, results[last].next_step_error
    if not error:
        raise HarnessError(f"this trial cannot be regraded: the step '{name}' never ran, but now would")
    # A step's setup may rely on the work of an earlier step, and so fail with it.
    if compute_score(verifications[last].rewards) >= 1:
        raise HarnessError(f"the step '{name}' did not run: {error}")


def _build_verdict(harbor: HarborTask, results: list[StepResult], verifications: list[Verification]) -> Verdict:
    step_rewards = [verification.rewards for verification in verifications]
    rewards = average_rewards(step_rewards) if harbor.reward_strategy == "mean" else step_rewards[-1]
    signals: Signals = dict(rewards)
    summary, sections = ", ".join(f"{name} {value:g}" for name, value in rewards.items()), []
    if len(results) < len(harbor.steps):
        summary += f"; stopped after the step '{results[-1].name}'"
    for result, verification in zip(results, verifications, strict=True):
        if result.name:
            signals |= {f"{result.name}/{name}": value for name, value in verification.rewards.items()}
            sections.append(f"step '{result.name}':")
        sections += [verification.output, result.next_step_error]
    score = compute_score(rewards)
    return Verdict(score >= 1, "\n".join(filter(None, [summary, *sections])), signals, score=score)
