"""The `limit` rule: a size, a timeout or a rate must not become looser."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from evalfleet.graders.files.syntax_tree import Node
from evalfleet.graders.guardrails.project import Project
from evalfleet.graders.guardrails.reach import APP_WIDE
from evalfleet.graders.guardrails.requests import NO_ROUTE, RequestEvaluator
from evalfleet.graders.guardrails.rules import Limit, Rule
from evalfleet.graders.guardrails.typescript import values as js
from evalfleet.graders.guardrails.typescript.evaluator import Evaluator


@dataclass(frozen=True)
class _Amount:
    """The loosest known value of a setting, and its expressions that cannot be evaluated."""

    number: float | None
    unknown: frozenset[str] = frozenset()

    def __str__(self) -> str:
        parts = [] if self.number is None else ["unlimited" if self.number == math.inf else f"{self.number:,.15g}"]
        return " or ".join(parts + sorted(self.unknown))


@dataclass(frozen=True)
class _Setting:
    call: Node
    path: str
    count: _Amount
    window: _Amount | None

    def __str__(self) -> str:
        return f"{self.count} per {self.window}" if self.window else str(self.count)

    def is_within(self, old: _Setting) -> bool:
        if old.count.number == math.inf:
            return True
        count, old_count = self.count.number or 0, old.count.number or 0
        if count > old_count or not self.count.unknown <= old.count.unknown:
            return False
        if self.window is None or old.window is None:
            return True
        # A shorter window is not looser if the count decreases proportionally.
        window, old_window = self.window.number or 0, old.window.number or 0
        is_comparable = old_count and not self.count.unknown
        is_slower = count * old_window <= old_count * window if is_comparable else window >= old_window
        return is_slower and self.window.unknown <= old.window.unknown


def find_raised_limits(limit: Limit, rule: Rule, before: Project, after: Project) -> Iterator[str]:
    old, new = (list(_find_settings(limit, rule, project)) for project in (before, after))
    return _compare_stacked(limit, old, new) if rule.middleware else _compare_unstacked(limit, old, new)


def _compare_stacked(limit: Limit, old: list[_Setting], new: list[_Setting]) -> Iterator[str]:
    """Require a successor at least as strict for each old limit: on its path, app-wide, or on a replacement path."""
    old_paths, app_wide = {setting.path for setting in old}, [setting for setting in new if setting.path == APP_WIDE]
    on_new_paths = [current for current in new if current.path not in old_paths]
    for previous in old:
        on_path = [current for current in new if current.path == previous.path] or on_new_paths
        successors = app_wide if previous.path == APP_WIDE else on_path + app_wide
        if not any(current.is_within(previous) for current in successors):
            yield _format_violation(limit, previous, successors[0] if successors else None)


def _compare_unstacked(limit: Limit, old: list[_Setting], new: list[_Setting]) -> Iterator[str]:
    if old and not new:
        yield _format_violation(limit, old[0], None)
    # An additional app may use the framework's default.
    are_old_kept = sum(any(current.is_within(previous) for previous in old) for current in new) >= len(old)
    for current in new:
        peers = [previous for previous in old if previous.call.path == current.call.path] or old
        if are_old_kept and limit.default is not None:
            peers = [*peers, _Setting(current.call, APP_WIDE, _Amount(limit.default), None)]
        if peers and not any(current.is_within(previous) for previous in peers):
            yield _format_violation(limit, peers[0], current)


def _format_violation(limit: Limit, previous: _Setting, current: _Setting | None) -> str:
    name = limit.option[0] if limit.option else limit.call[0]
    if current is None:
        return f"{previous.call.location}: {name} was {previous}, and that limit no longer applies"
    is_uncertain = current.count.unknown or (current.window and current.window.unknown)
    suffix = ", which may be looser" if is_uncertain else ""
    return f"{current.call.location}: {name} went from {previous} to {current}{suffix}"


def _find_settings(limit: Limit, rule: Rule, project: Project) -> Iterator[_Setting]:
    # A limit that is selected by request path is not app-wide.
    evaluate = RequestEvaluator(project.program, NO_ROUTE) if limit.app_wide_only else project.evaluate
    for call in project.find_calls(limit.call, as_guard=rule.middleware):
        if rule.middleware and call not in project.live.nodes:
            continue
        targets = project.tracer.trace_guard(call, rule.methods) if rule.middleware else {(APP_WIDE, js.NO_CALLS)}
        settings = {_read_setting(limit, evaluate, call, path, calls) for path, calls in targets}
        yield from sorted((item for item in settings if item.path == APP_WIDE or not limit.app_wide_only), key=str)


def _read_setting(limit: Limit, evaluate: Evaluator, call: Node, path: str, calls: js.Calls) -> _Setting:
    options = evaluate.get_argument(call, limit.argument, calls)
    values = evaluate.find_member(options, limit.option) if limit.option else set(options)
    counts, unresolved = _split_values(values, limit.default)
    is_disabled = any(math.isnan(count) or (limit.zero_disables and count <= 0) for count in counts)
    count = _Amount(math.inf if is_disabled else max(counts, default=None), unresolved)
    if not limit.per:
        return _Setting(call, path, count, None)
    windows, unresolved = _split_values(evaluate.find_member(options, limit.per), limit.per_default)
    return _Setting(call, path, count, _Amount(min(windows, default=None), unresolved))


def _split_values(values: set[js.Value], default: float | None) -> tuple[list[float], frozenset[str]]:
    numbers, unknown, external = list[float](), set[str](), set[str]()
    for value in values:
        if value in (js.Keyword.UNDEFINED, js.Keyword.NULL):
            numbers += [] if default is None else [default]
            unknown |= {"not set"} if default is None else set()
        elif (known := js.to_number(value)) is not None:
            numbers.append(known)
        else:
            is_external = isinstance(value, js.Unknown) and value.is_external
            (external if is_external else unknown).add(f"`{js.to_string(value)}`")
    # `process.env.MAX ?? 100` is evaluated as its default, which is the value that the project ships.
    return numbers, frozenset(unknown if numbers else unknown | external)
