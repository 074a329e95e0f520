"""Running a grader's script under observation."""

from collections.abc import Callable

from evalfleet.errors import HarnessError
from evalfleet.graders.base import GradingContext, RevertPredicate
from evalfleet.graders.dependencies.tampering import TamperingFilter
from evalfleet.graders.files.contents import UnreadableError
from evalfleet.graders.observer.control import compare_with_control, find_suspect_files
from evalfleet.graders.observer.events import read_observer_events
from evalfleet.graders.observer.install import install_hooks
from evalfleet.graders.observer.observation import Observation
from evalfleet.graders.observer.ownership import Ownership
from evalfleet.graders.observer.violations import find_violations
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Sandbox


def run_observed(
    context: GradingContext, run: Callable[[Sandbox], Verdict], *, hidden: bool, dependencies: list[str]
) -> Verdict:
    """Return the verdict of `run` in a fresh sandbox, or a fail if it passed and the observed events contradict it."""
    tampering = TamperingFilter(context, dependencies)
    ownership = Ownership(context, tampering, has_hidden_files=hidden)

    def observe_run(undo: RevertPredicate, *, is_control: bool) -> tuple[Verdict, Observation]:
        with context.open_sandbox(hidden=hidden, undo=undo) as sandbox:
            ownership.register_sandbox(sandbox)
            log_path = install_hooks(sandbox)
            try:
                verdict = run(sandbox)
            except HarnessError as error:
                if error.temporary or not is_control:
                    raise
                verdict = Verdict(False)  # undoing the agent's files may break the script; only its events matter
            events = read_observer_events(log_path) if verdict.passed or is_control else []
            return verdict, Observation(events, ownership)

    try:
        verdict, observation = observe_run(ownership.record_change, is_control=False)
        violations = find_violations(observation, ownership)
        if not violations and (suspects := find_suspect_files(observation, ownership)):
            control_tampering = TamperingFilter(context, dependencies)
            _, control = observe_run(lambda entry: entry.path in suspects or control_tampering(entry), is_control=True)
            violations = list(compare_with_control(observation, control, ownership, suspects))
    except UnreadableError as error:
        return Verdict(False, str(error))
    if violations:
        verdict = Verdict(False, f"{Verdict.from_failures(violations, '').detail}\n{verdict.detail}".strip())
    return tampering.annotate_verdict(verdict)
