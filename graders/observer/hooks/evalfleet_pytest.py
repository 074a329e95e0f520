"""Hooks for pytest."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import evalfleet_runs as runs
    from .evalfleet_runs import Current
    from .evalfleet_startup import RUN_VARIABLE, State, emit_event, get_exit_status
else:  # top-level modules in the sandbox
    import evalfleet_runs as runs
    from evalfleet_runs import Current
    from evalfleet_startup import RUN_VARIABLE, State, emit_event, get_exit_status

__tracebackhide__ = True
_RUNNER_MODULES = "assertion.rewrite main nodes outcomes python python_api raises reports runner skipping unittest"
_Wrapper = Generator[None, Any, None]


def _wrap_hook(function: Callable[..., _Wrapper]) -> Callable[..., _Wrapper]:
    """Equivalent to `pytest.hookimpl(hookwrapper=True)`, which cannot be imported yet."""
    vars(function)["pytest_impl"] = {"hookwrapper": True}
    return function


def _get_path(node: Any) -> str:
    return str(getattr(node, "path", None) or node.fspath)


def _identify_test(item: Any) -> tuple[str, str]:
    """A node ID starts with a path relative to the rootdir, which a configuration file can move."""
    return _get_path(item), item.nodeid.partition("::")[2]


def _list_declared_tests(module: Any) -> Iterator[str]:
    """Yield the names that pytest's default configuration would collect from `module`."""
    for name, value in list(vars(module).items()):
        if type(value) is FunctionType and name.startswith("test"):
            yield name
        elif issubclass(type(value), type) and value.__module__ == module.__name__:
            yield from (f"{name}::{method}" for method in vars(value) if method.startswith("test"))


class _Plugin:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._functions: dict[int, Any] = {}
        self._outcomes: set[str] = set()
        self._plugin_files: set[str] = set()

    def pytest_plugin_registered(self, plugin: Any, manager: Any) -> None:
        files = {getattr(plugin, "__file__", None) if type(plugin) is type(sys) else None}
        for caller in manager.get_hookcallers(plugin) or ():
            files |= {runs.get_source_file(hook.function) for hook in caller.get_hookimpls() if hook.plugin is plugin}
        self._plugin_files |= {file for file in files if file and "/_pytest/" not in file}

    def emit_config(self) -> None:
        config = self._config
        for plugin in config.pluginmanager.get_plugins():
            self.pytest_plugin_registered(plugin, config.pluginmanager)
        files = [*self._plugin_files, str(getattr(config, "inipath", None) or "")]
        filters = [str(getattr(config.option, name, None) or "") for name in ("keyword", "markexpr", "deselect")]
        emit_event("config", files=files, selection="|".join(filters) if any(filters) else "")

    @_wrap_hook
    def pytest_make_collect_report(self, collector: Any) -> _Wrapper:
        if not isinstance(collector, sys.modules["_pytest.python"].Module):
            yield
            return
        file = _get_path(collector)
        previous_test, Current.test = Current.test, (file, "")
        result = yield
        Current.test = previous_test
        emit_event("report", file=file, outcome="failed" if result.excinfo else result.get_result().outcome)
        if module := getattr(collector, "_obj", None):
            for name in _list_declared_tests(module):
                emit_event("collected", file=file, name=name)

    def pytest_itemcollected(self, item: Any) -> None:
        if isinstance(item, sys.modules["_pytest.python"].Function):
            self._functions[id(item)] = getattr(item.obj, "__func__", item.obj)
        file, name = _identify_test(item)
        emit_event("collected", file=file, name=name)

    @_wrap_hook
    def pytest_runtest_protocol(self, item: Any) -> _Wrapper:
        file, name = Current.test = _identify_test(item)
        self._outcomes = set()
        yield
        Current.test = None
        for outcome in "failed", "passed", "skipped":
            if outcome in self._outcomes:
                emit_event("report", file=file, name=name, outcome=outcome)
                break

    @_wrap_hook
    def pytest_runtest_call(self, item: Any) -> _Wrapper:
        function = self._functions.get(id(item))
        probe = runs.BodyProbe(runs.get_code(function))
        yield
        outcome = probe.finish()
        file, name = _identify_test(item)
        emit_event("body", file=file, name=name, outcome=outcome, files=[runs.get_source_file(function)])
        runs.emit_replacements(runs.ASSERTIONS)
        if case := getattr(item, "_testcase", None):
            runs.emit_overrides(case)

    def pytest_runtest_logreport(self, report: Any) -> None:
        is_subtest = hasattr(report, "context")
        if report.failed or (not is_subtest and (report.when == "call" or report.skipped)):
            self._outcomes.add(report.outcome)


def _wrap_config_module(module: Any) -> None:
    main_name = "_main" if hasattr(module, "_main") else "main"
    original_main, original_get_config = getattr(module, main_name), module.get_config
    plugins: list[_Plugin] = []

    @functools.wraps(original_get_config)
    def get_config(*args: Any, **kwargs: Any) -> Any:
        config = original_get_config(*args, **kwargs)
        parent_run_id = os.environ.get(RUN_VARIABLE, runs.NESTED_RUN)
        is_xdist_worker = Current.run_depth == 0 and "PYTEST_XDIST_WORKER" in os.environ and _is_called_by_execnet()
        if is_xdist_worker and parent_run_id != runs.NESTED_RUN:
            State.run_id, State.is_nested, Current.run_depth = parent_run_id, False, 1
            os.environ[RUN_VARIABLE] = runs.NESTED_RUN
            config.add_cleanup(lambda: runs.emit_replacements(runs.RUNNER_FUNCTIONS))
            config.add_cleanup(lambda: plugins[0].emit_config())
        if runs.is_observing() and not plugins:
            plugins.append(_Plugin(config))
            config.pluginmanager.register(plugins[0], "evalfleet")
        return config

    @functools.wraps(original_main)
    def main(*args: Any, **kwargs: Any) -> Any:
        def call_main() -> Any:
            try:
                return original_main(*args, **kwargs)
            finally:
                if runs.is_observing() and plugins:
                    plugins.pop().emit_config()

        return runs.observe_run("pytest", call_main, get_exit_status)

    module.get_config = get_config
    setattr(module, main_name, main)


def _is_called_by_execnet() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != "__channelexec__":
        frame = frame.f_back
    return frame.f_back is not None


def _wrap_subtests(manager_type: Any) -> None:
    original = manager_type.__exit__

    def exit_subtest(self: Any, error_type: Any, error: Any, traceback: Any) -> Any:
        outcomes = sys.modules["_pytest.outcomes"]
        if error_type and runs.is_observing() and not issubclass(error_type, (outcomes.Skipped, outcomes.XFailed)):
            Current.has_raised = True
        return original(self, error_type, error, traceback)

    manager_type.__exit__ = exit_subtest


def install_hooks(module: Any) -> None:
    """`module` is `_pytest.config`, and later `pytest`."""
    if module.__name__ != "pytest":
        _wrap_config_module(module)
        return
    outcomes = sys.modules["_pytest.outcomes"]
    runs.observe_skips(outcomes.Skipped)
    runs.observe_skips(outcomes.XFailed)
    runs.observe_skips(outcomes.Exit, "interrupt")
    if manager_type := getattr(sys.modules.get("_pytest.subtests"), "_SubTestContextManager", None):
        _wrap_subtests(manager_type)
    for name in "approx", "fail", "raises", "warns":
        runs.snapshot_attribute(module, name, is_assertion=True)
    for name in _RUNNER_MODULES.split():
        if runner_module := sys.modules.get(f"_pytest.{name}"):
            runs.snapshot_module(runner_module)
