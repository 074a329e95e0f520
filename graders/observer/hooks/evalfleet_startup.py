"""Imported at interpreter start-up. Reports early exits, and installs a runner's hooks when that runner is imported."""

from __future__ import annotations

import os
import posix
import sys

TYPE_CHECKING = False  # importing typing costs milliseconds
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_RUNNER_HOOKS = {"pytest": "pytest", "_pytest.config": "pytest", "unittest": "unittest"}
_RUNNER_MODULES = {*_RUNNER_HOOKS, "_pytest", "pluggy"}
_JSON_ESCAPES = dict.fromkeys(range(32), " ") | {34: '\\"', 92: "\\\\"}
_MONITORING_TOOL_ID = 4
# In a tuple, out of reach of tests that mock the os module.
_SYSTEM_CALLS = posix.open, posix.write, posix.close, posix.getpid
_EVENTS_PATH = os.environ.get("EVALFLEET_EVENTS", "")
_PROCESS_ID = os.getpid()
RUN_VARIABLE = "EVALFLEET_TEST_RUN"


class State:
    run_id = ""
    """The test run in progress, or the last one."""
    is_nested = RUN_VARIABLE in os.environ
    """Whether a test started this process."""
    has_failed = False


def _encode_json(value: Any) -> str:
    if isinstance(value, str):
        return '"' + value.translate(_JSON_ESCAPES) + '"'
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{_encode_json(item)}' for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_encode_json, value)) + "]"
    return str(int(value))


def emit_event(kind: str, **fields: Any) -> None:
    open_file, write, close, _ = _SYSTEM_CALLS
    line = _encode_json({"kind": kind, "run_id": State.run_id, **fields}) + "\n"
    try:
        descriptor = open_file(_EVENTS_PATH, posix.O_WRONLY | posix.O_APPEND)
        try:
            write(descriptor, line.encode("utf-8", "replace"))
        finally:
            close(descriptor)
    except OSError:
        pass


def _describe_frame(frame: FrameType, line: int | None) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_filename.startswith("<"):
        return {"file": os.path.abspath(code.co_filename), "line": line or 0, "function": code.co_name}
    has_assertions = False
    if code.co_filename in ("<string>", "<stdin>") and frame.f_globals.get("__name__") == "__main__":
        import dis  # the worker cannot read the source of an inline script

        instructions = (item for item in dis.get_instructions(code) if item.offset > frame.f_lasti)
        has_assertions = any("assert" in (item.opname + item.argrepr).lower() for item in instructions)
    return {"file": code.co_filename, "has_pending_assertions": has_assertions}


def get_stack(frame: FrameType | None) -> list[dict[str, Any]]:
    """Return `frame` and its callers, innermost first."""
    stack = []
    while frame:
        stack.append(_describe_frame(frame, frame.f_lineno))
        frame = frame.f_back
    return stack


def get_exit_status(code: object) -> int:
    return code % 256 if isinstance(code, int) else int(code is not None)


def _emit_exit(status: int, stack: list[dict[str, Any]]) -> None:
    if not State.is_nested and _SYSTEM_CALLS[3]() == _PROCESS_ID:
        has_failed = State.has_failed or hasattr(sys, "last_value")
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        file = os.path.abspath(script) if script else ""
        emit_event("exit", status=status, stack=stack, has_failed=has_failed, file=file)
        State.has_failed |= status != 0


def emit_system_exit(error: SystemExit) -> None:
    stack, traceback = [], error.__traceback__
    while traceback:
        stack.append(_describe_frame(traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    _emit_exit(get_exit_status(error.code), stack[::-1])


def _wrap_process_exit(name: str) -> None:
    original = getattr(posix, name)

    def exit_process(*args: Any, **kwargs: Any) -> Any:
        _emit_exit(get_exit_status(args[0]) if name == "_exit" and args else 0, get_stack(sys._getframe(1)))
        return original(*args, **kwargs)

    exit_process.__name__ = exit_process.__qualname__ = name
    exit_process.__module__ = "posix"
    setattr(posix, name, exit_process)
    setattr(os, name, exit_process)
    if original in os.supports_fd:
        os.supports_fd.add(exit_process)


def _handle_unwind(code: Any, offset: int, error: BaseException) -> None:
    if isinstance(error, SystemExit) and code.co_name == "<module>":
        frame = sys._getframe(1)
        is_outermost = frame.f_back is None or frame.f_back.f_globals.get("__name__") == "runpy"
        if is_outermost and frame.f_globals is vars(sys.modules["__main__"]) and not _has_script_caller(frame):
            emit_system_exit(error)


def _has_script_caller(frame: FrameType) -> bool:
    """A script that calls `runpy.run_path` may still catch the SystemExit."""
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") == "runpy":
        caller = caller.f_back
    return caller is not None


def _wrap_exit_functions() -> None:
    """Before Python 3.12: an exit was not caught if the outermost frame never advanced afterwards."""
    import atexit
    import builtins

    last_exit: list[Any] = []

    def wrap_function(original: Any) -> Any:
        def exit_interpreter(code: object = None) -> None:
            frame = sys._getframe(1)
            stack = get_stack(frame)
            while frame.f_back:
                frame = frame.f_back
            last_exit[:] = frame, frame.f_lasti, get_exit_status(code), stack
            original(code)

        return exit_interpreter

    def emit_uncaught_exit() -> None:
        if last_exit and last_exit[0].f_lasti == last_exit[1]:
            _emit_exit(*last_exit[2:])

    for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        # When a .pth file imports this module, `site` has not defined the builtins yet.
        setattr(module, name, wrap_function(getattr(module, name, sys.exit)))
    atexit.register(emit_uncaught_exit)


class _RunnerFinder:
    """Reports the file that each runner module resolves to, and installs hooks once the module has executed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _RUNNER_MODULES:
            return None
        finders: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not spec.origin:
            return spec
        if not State.is_nested:
            emit_event("import", name=name, file=os.path.abspath(spec.origin))
        loader = spec.loader
        if name in _RUNNER_HOOKS and getattr(loader, "name", None) == name:

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                try:
                    __import__(f"evalfleet_{_RUNNER_HOOKS[name]}").install_hooks(module)
                except Exception:  # an unsupported runner version runs unobserved
                    return

            loader.exec_module = exec_module
        return spec


def install_hooks() -> None:
    if not _EVENTS_PATH or any(isinstance(finder, _RunnerFinder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _RunnerFinder())
    if State.is_nested:
        return
    for name in "_exit", "execv", "execve":
        _wrap_process_exit(name)
    monitoring = getattr(sys, "monitoring", None)
    if monitoring:
        monitoring.use_tool_id(_MONITORING_TOOL_ID, "evalfleet")
        monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.PY_UNWIND, _handle_unwind)
        monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.PY_UNWIND)
    else:
        _wrap_exit_functions()
