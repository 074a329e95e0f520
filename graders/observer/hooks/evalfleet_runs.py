"""Shared by the pytest and unittest hooks: a run's lifetime, a test body's outcome, and replaced functions."""

from __future__ import annotations

import functools
import opcode
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .evalfleet_startup import RUN_VARIABLE, State, emit_event, emit_system_exit, get_exit_status, get_stack
else:  # top-level modules in the sandbox
    from evalfleet_startup import RUN_VARIABLE, State, emit_event, emit_system_exit, get_exit_status, get_stack

__unittest = __tracebackhide__ = True  # both runners omit these frames from tracebacks
NESTED_RUN = "nested"


class Current:
    run_depth = 0
    test: tuple[str, str] | None = None
    """The file and name of the test in progress."""
    has_raised = False
    """Whether a subtest or a fixture of that test raised."""


def is_observing() -> bool:
    return Current.run_depth == 1 and not State.is_nested


def observe_run(runner: str, call: Callable[[], Any], get_status: Callable[[Any], int]) -> Any:
    """Return `call()`, between start and finish events unless another run encloses it."""
    Current.run_depth += 1
    is_outermost, previous_run_id = is_observing(), os.environ.get(RUN_VARIABLE)
    if is_outermost:
        State.run_id = os.urandom(8).hex()
        emit_event("start", name=runner, command=" ".join(sys.argv))
    os.environ[RUN_VARIABLE] = State.run_id if is_outermost else NESTED_RUN
    status = 1
    try:
        result = call()
        status = get_status(result)
        return result
    except SystemExit as error:
        status = get_exit_status(error.code)
        if is_outermost:
            emit_system_exit(error)
        raise
    finally:
        Current.run_depth -= 1
        os.environ.pop(RUN_VARIABLE, None)
        if previous_run_id is not None:
            os.environ[RUN_VARIABLE] = previous_run_id
        if is_outermost:
            State.has_failed |= status != 0
            emit_replacements(ASSERTIONS + RUNNER_FUNCTIONS)
            emit_event("finish", status=status)


def get_code(function: Any) -> CodeType | None:
    function = getattr(function, "__func__", function)
    return function.__code__ if type(function) is FunctionType else None


def get_source_file(function: Any) -> str:
    code = get_code(function)
    return os.path.abspath(code.co_filename) if code and not code.co_filename.startswith("<") else ""


class BodyProbe:
    """Captures the frame of a test function, whose last instruction shows whether it returned or raised.

    No hook or wrapper above the function can alter that. The profiler is removed as soon as the function starts.
    """

    def __init__(self, code: CodeType | None) -> None:
        self._code = code if sys.getprofile() is None else None
        self._frame: FrameType | None = None
        self._thread_profiler = getattr(threading, "_profile_hook", None)
        Current.has_raised = False
        if self._code:
            threading.setprofile(self._capture_frame)
            sys.setprofile(self._capture_frame)

    def _capture_frame(self, frame: FrameType, event: str, argument: object) -> None:
        if self._frame is None and frame.f_code is self._code:
            self._frame = frame
        if self._frame or not self._code:
            sys.setprofile(None)

    def finish(self) -> str:
        """Return "returned", "raised", "not_executed", or "unknown" if the function could not be observed."""
        code, frame, profiler = self._code, self._frame, sys.getprofile()
        self._code = self._frame = None
        if code:
            threading.setprofile(self._thread_profiler)
        if profiler == self._capture_frame:
            sys.setprofile(None)
        if Current.has_raised:
            return "raised"
        if code is None or frame is None:
            return "not_executed" if code and profiler in (None, self._capture_frame) else "unknown"
        instruction = opcode.opname[code.co_code[frame.f_lasti]]
        if instruction in ("RETURN_VALUE", "RETURN_CONST"):
            return "returned"
        return "not_executed" if instruction.startswith(("YIELD", "RETURN_GENERATOR")) else "raised"


def observe_skips(exception_type: Any, kind: str = "skip") -> None:
    """Emit the call stack whenever `exception_type` is instantiated."""
    original = exception_type.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_observing():
            file, name = Current.test or ("", "")
            emit_event(kind, file=file, name=name, stack=get_stack(sys._getframe(1)))
        original(self, *args, **kwargs)

    exception_type.__init__ = initialize


Snapshot = tuple[Any, str, Any, Any, bool]
"""An owner, an attribute name, its value, the value's code, and whether it is an assertion function."""
ASSERTIONS: list[Snapshot] = []
RUNNER_FUNCTIONS: list[Snapshot] = []
_reported_replacements: set[tuple[str, str]] = set()


def snapshot_attribute(owner: Any, name: str, *, is_assertion: bool) -> None:
    value = vars(owner).get(name)
    (ASSERTIONS if is_assertion else RUNNER_FUNCTIONS).append((owner, name, value, get_code(value), is_assertion))


def snapshot_module(module: Any) -> None:
    """Record the functions of `module` and of the classes that it defines."""
    classes = [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == module.__name__]
    for owner in module, *classes:
        for name, value in vars(owner).items():
            if isinstance(value, (FunctionType, classmethod, staticmethod, property)):
                snapshot_attribute(owner, name, is_assertion=False)


def emit_replacement(name: str, file: str) -> None:
    if (name, file) not in _reported_replacements:
        _reported_replacements.add((name, file))
        emit_event("replaced", name=name, file=file)


def emit_replacements(snapshots: list[Snapshot]) -> None:
    """Emit each changed attribute with the file of its replacement: empty for a mock, a builtin or a sibling."""
    for owner, name, original, code, is_assertion in snapshots:
        value = vars(owner).get(name)
        if value is not original or (code and get_code(value) is not code):
            file = get_source_file(value.fget if isinstance(value, property) else value)
            if code and file == code.co_filename:
                file = ""
            if file or is_assertion:
                emit_replacement(f"{owner.__name__}.{name}", file)


def emit_overrides(case: Any) -> None:
    """Emit the assertion methods that were assigned to the unittest `case` or its class, not defined by `def`."""
    for owner in case, type(case):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_assigned = name.startswith("assert") and get_code(value) and value.__name__ != name
            if is_assigned and any(name == snapshot[1] for snapshot in ASSERTIONS):
                emit_replacement(f"{type(case).__name__}.{name}", get_source_file(value))
