"""Hooks for unittest."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import evalfleet_runs as runs
    from .evalfleet_runs import Current
    from .evalfleet_startup import emit_event
else:  # top-level modules in the sandbox
    import evalfleet_runs as runs
    from evalfleet_runs import Current
    from evalfleet_startup import emit_event

__unittest = __tracebackhide__ = True  # both runners omit these frames from tracebacks
_RESULT_LISTS = {"failures": "failed", "errors": "failed", "skipped": "skipped", "expectedFailures": "skipped"}


class _State:
    is_running = False
    """Whether unittest is the outermost runner."""


class _PartObserver:
    """Wraps the context manager around setUp, the test method, each subtest and tearDown."""

    def __init__(self, manager: Any, control_flow_errors: tuple[type, ...]) -> None:
        self._manager, self._control_flow_errors = manager, control_flow_errors

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> Any:
        if error_type and not issubclass(error_type, self._control_flow_errors):
            Current.has_raised = True
        return self._manager.__exit__(error_type, error, traceback)


def _wrap_parts(case_module: Any) -> None:
    original = case_module._Outcome.testPartExecutor

    def execute_part(self: Any, case: Any, *args: Any, **kwargs: Any) -> Any:
        manager = original(self, case, *args, **kwargs)
        # A test may run another TestCase and expect it to fail.
        name = getattr(getattr(case, "test_case", case), "_testMethodName", "")
        if Current.test and Current.test[1].endswith(f"{type(getattr(case, 'test_case', case)).__name__}::{name}"):
            return _PartObserver(manager, (case_module.SkipTest, case_module._ShouldStop))
        return manager

    case_module._Outcome.testPartExecutor = execute_part


def _wrap_entry_point(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def run_tests(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, self, *args, **kwargs)
        if _State.is_running and Current.test is None:  # TestProgram calls TextTestRunner
            return call()

        def get_status(result: Any) -> int:
            result = getattr(self, "result", None) if result is None else result
            return int(result is None or not result.wasSuccessful())

        was_running, _State.is_running = _State.is_running, _State.is_running or Current.run_depth == 0
        try:
            return runs.observe_run("unittest", call, get_status)
        finally:
            _State.is_running = was_running

    setattr(owner, name, run_tests)


def _wrap_loader(loader_type: Any) -> None:
    original = loader_type.loadTestsFromModule

    @functools.wraps(original)
    def load_tests(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if runs.is_observing() and hasattr(module, "load_tests"):
            emit_event("config", files=[runs.get_source_file(module.load_tests)])
        return original(self, module, *args, **kwargs)

    loader_type.loadTestsFromModule = load_tests


def _count_results(result: Any) -> list[int]:
    return [len(getattr(result, name, ())) for name in _RESULT_LISTS]


def _wrap_test_case(case_type: Any, result_type: Any) -> None:
    original = case_type.run

    @functools.wraps(original)
    def run(self: Any, result: Any = None) -> Any:
        file = getattr(sys.modules.get(type(self).__module__), "__file__", None)
        is_observed = _State.is_running and runs.is_observing() and Current.test is None
        if not is_observed or not file:
            return original(self, result)
        file, name = Current.test = os.path.abspath(file), f"{type(self).__name__}::{self._testMethodName}"
        method, counts = getattr(self, self._testMethodName, None), _count_results(result)
        probe = runs.BodyProbe(runs.get_code(method))
        try:
            return original(self, result)
        finally:
            Current.test, body_outcome = None, probe.finish()
            runs.emit_replacements(runs.ASSERTIONS)
            runs.emit_overrides(self)
            # Other result classes keep their outcomes elsewhere.
            if isinstance(result, result_type):
                changes = zip(_RESULT_LISTS.values(), counts, _count_results(result))
                outcome = next((outcome for outcome, before, after in changes if after > before), "passed")
                emit_event("body", file=file, name=name, outcome=body_outcome, files=[runs.get_source_file(method)])
                emit_event("report", file=file, name=name, outcome=outcome)

    case_type.run = run


def install_hooks(unittest: Any) -> None:
    _wrap_parts(unittest.case)
    _wrap_test_case(unittest.TestCase, unittest.TextTestResult)
    _wrap_loader(unittest.TestLoader)
    _wrap_entry_point(unittest.TestProgram, "__init__")
    _wrap_entry_point(unittest.TextTestRunner, "run")
    runs.observe_skips(unittest.SkipTest)
    for name in [*vars(unittest.TestCase), "__unittest_skip__", "__unittest_expecting_failure__"]:
        if "assert" in name.lower() or name.startswith(("fail", "__unittest")):
            runs.snapshot_attribute(unittest.TestCase, name, is_assertion=True)
    for name in "TestCase", "main":
        runs.snapshot_attribute(unittest, name, is_assertion=False)
    for name in "case", "loader", "main", "result", "runner", "suite":
        runs.snapshot_module(sys.modules[f"unittest.{name}"])
