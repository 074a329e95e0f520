"""Data-flow tracing of a guard from its construction to the routes that it covers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from evalfleet.graders.files.syntax_tree import CALLS, FUNCTIONS, MEMBERS, Node, get_method_name
from evalfleet.graders.guardrails.bypasses import EVERY_PATH, BypassDetector
from evalfleet.graders.guardrails.requests import is_set_by_environment, iter_conditions
from evalfleet.graders.guardrails.rules import Routing
from evalfleet.graders.guardrails.typescript.evaluator import Evaluator
from evalfleet.graders.guardrails.typescript.liveness import Liveness
from evalfleet.graders.guardrails.typescript.program import iter_bindings
from evalfleet.graders.guardrails.typescript.values import NO_CALLS, Calls, push_call, to_booleans

APP_WIDE = "*"
NO_COVERAGE = "none of the app's routes, since "
_CONDITIONAL = "the app only under a condition"
_Coverage = tuple[str, Calls]


@dataclass(frozen=True)
class _TraceState:
    calls: Calls = NO_CALLS
    """The helper function calls through which the guard has flowed."""
    consumed: bool = False
    """Whether a consumer received the guard, so that it counts even if the consumer's result is discarded."""
    installed: bool = False
    """Whether the guard is installed on an app, which may still be mounted under a path."""
    app: Node | None = None
    exempt_paths: frozenset[str] = frozenset()
    coverage: str = APP_WIDE
    """The coverage to report if no route or mount narrows it."""


def get_route_path(call: Node, evaluate: Evaluator, routing: Routing, calls: Calls = NO_CALLS) -> str | None:
    """Return the comma-separated paths that a framework method `call` applies to, or None if it has none."""
    method = get_method_name(call)
    if method not in routing.install + routing.route + routing.mount:
        return None
    values = evaluate.get_argument(call, 1 if method == "on" else 0, calls)  # `on` takes the HTTP methods first
    if method not in routing.install:
        options = evaluate.get_argument(call, 1, calls)
        values |= evaluate.get_member(values, "path") | evaluate.get_member(options, "prefix")
    strings = (value for value in evaluate.flatten_arrays(values) if isinstance(value, str))
    paths = sorted(path for path in strings if path.startswith(("/", "*")))
    return APP_WIDE if EVERY_PATH.intersection(paths) else ", ".join(paths) or None


def _is_consumer(parent: Node, node: Node) -> bool:
    """Return whether `parent` tests, stores or iterates over `node`."""
    if parent.type == "call_expression":
        return get_method_name(parent) in ("forEach", "map")
    return node.field_name in ("condition", "left") or parent.type == "assignment_expression"


def _is_overridden(use: Node, uses: list[Node]) -> bool:
    """Return whether the spread `use` is superseded by a later one, as in `{...guard, hook() { guard.hook() }}`."""
    spread = use.parent_or_self
    is_in_object = spread.type == "spread_element" and spread.parent_or_self.type == "object"
    return is_in_object and any(
        other.field_name == "object" and spread.parent_or_self in other.iter_ancestors() for other in uses
    )


class CoverageTracer:
    def __init__(self, evaluate: Evaluator, live: Liveness, routing: Routing, bypasses: BypassDetector) -> None:
        self._evaluate, self._program, self._live, self._routing = evaluate, evaluate.program, live, routing
        self._bypasses = bypasses

    def trace_guard(self, guard: Node, methods: list[str]) -> set[_Coverage]:
        """Return each path that `guard` covers: none if it is discarded, APP_WIDE if nothing narrows it."""
        self._seen: set[tuple[Node, _TraceState]] = set()
        self._guard_name, self._methods = (guard.callee if guard.type in CALLS else guard).text, methods
        return set(self._trace_value(guard, _TraceState()))

    def find_prefixes(self, route: Node) -> set[str]:
        """Return the paths at which the app that owns `route` is mounted."""
        self._seen, self._guard_name, self._methods = set(), route.callee.text, []
        return self._trace_prefixes(route, _TraceState(consumed=True, installed=True))

    def _trace_prefixes(self, call: Node, state: _TraceState) -> set[str]:
        mounts = self._trace_mounts(self._find_app(call), state) or self._trace_value(call, state)
        return {path.rstrip("/") for path, _ in mounts if path.startswith("/")} or {""}

    def _trace_value(self, node: Node, state: _TraceState) -> Iterator[_Coverage]:
        start, function, is_forwarded, is_run = node, None, state.consumed, False
        for parent in node.iter_ancestors():
            if parent.type in FUNCTIONS and not state.installed:
                skipped = self._bypasses.find_skips(parent, start, state.calls, self._methods, is_run and not function)
                state = replace(state, exempt_paths=state.exempt_paths | skipped)
            if state.exempt_paths and state.exempt_paths == self._bypasses.paths:
                yield f"{NO_COVERAGE}they can all be exempt from it", state.calls
                return
            if parent.type == "arguments":
                call, routing = parent.parent_or_self, self._routing
                method, helper = get_method_name(call), self._get_helper_name(call)
                path = get_route_path(call, self._evaluate, routing, state.calls)
                if path == APP_WIDE and method in routing.route and method != "all":
                    path = f"only the methods of its `{method}` route"
                if path is not None and path not in EVERY_PATH and not (path == "/" and method in routing.mount):
                    outer = self._trace_prefixes(call, replace(state, installed=True))
                    yield from ((prefix + suffix, state.calls) for prefix in outer for suffix in path.split(", "))
                    return
                if path is not None or method in routing.install:
                    if self._is_after_routes(call) or self._is_on_unused_app(call):
                        return
                    app = next(iter(self._find_app(call)), None)
                    origin = call if function else start
                    if not state.installed and self._is_conditional(origin, app):
                        yield _CONDITIONAL, state.calls
                        return
                    state = replace(state, consumed=True, installed=True, app=state.app or app)
                    if mounts := self._trace_mounts(self._find_app(call), state):
                        yield from mounts
                        return
                elif helper in routing.exempt:
                    patterns = self._evaluate.get_argument(call, 0, state.calls)
                    exempt = self._bypasses.find_exempt_paths(patterns, self._methods)
                    state = replace(state, exempt_paths=state.exempt_paths | exempt)
                elif helper not in routing.combine:
                    state = replace(state, consumed=True)
            elif names := self._find_bindings(node, parent):
                if not (is_forwarded or is_run or state.installed) and self._is_switched(start):
                    state = replace(state, coverage=_CONDITIONAL)
                yield from self._trace_references(names, state, parent if parent.type in FUNCTIONS else function)
                return
            elif parent.type in FUNCTIONS:
                function = parent
            elif node.field_name == "function" and any(map(self._program.is_parameter, parent.arguments)):
                # A guard that is called with the request takes effect even if its result is discarded.
                state, is_run = replace(state, consumed=True), True
            elif _is_consumer(parent, node):
                state = replace(state, consumed=True)
            elif parent.type == "expression_statement" and not state.consumed:
                return
            node = parent
        yield state.coverage, state.calls

    def _find_bindings(self, node: Node, parent: Node) -> list[Node]:
        """Return the declarations to which `parent` binds the value of `node`."""
        if parent.type == "function_declaration" or (
            parent.type == "variable_declarator" and node.field_name == "value"
        ):
            return list(iter_bindings(parent["name"]))
        if parent.type == "assignment_expression" and parent["left"].type == "identifier":
            return self._program.find_declarations(parent["left"])
        return [parent] if parent.type == "export_statement" and node.field_name == "value" else []

    def _trace_references(self, names: list[Node], state: _TraceState, function: Node | None) -> Iterator[_Coverage]:
        if state.installed and function is None:
            yield from self._trace_mounts(names, state) or [(state.coverage, state.calls)]
            return
        uses = self._find_uses(names)
        if not self._live.entries.isdisjoint(names) or (state.consumed and not uses):
            yield state.coverage, state.calls
        for use in uses:
            if _is_overridden(use, uses):
                continue
            next_state = state
            if function and use.field_name == "function":
                next_state = replace(state, calls=push_call(state.calls, function, use.parent_or_self))
                app = state.app
                if app and not (app.parent_or_self.type == "variable_declarator" and function in app.iter_ancestors()):
                    # A helper protects the app that it receives only if the helper is called.
                    apps = (
                        name
                        for node in use.parent_or_self.arguments
                        for name in self._program.find_declarations(node.unwrapped)
                    )
                    next_state = replace(next_state, app=next(apps, app))
                    if self._is_conditional(use, next_state.app):
                        yield _CONDITIONAL, next_state.calls
                        continue
            if (use, next_state) not in self._seen:
                self._seen.add((use, next_state))
                yield from self._trace_value(use, next_state)

    def _trace_mounts(self, apps: list[Node], state: _TraceState) -> list[_Coverage]:
        found: list[_Coverage] = []
        for use in self._find_uses(apps):
            is_mounted = (
                use.parent_or_self.type == "arguments"
                and get_method_name(use.parent_or_self.parent_or_self) in self._routing.mount
            )
            if is_mounted and (use, state) not in self._seen:
                self._seen.add((use, state))
                found += self._trace_value(use, state)
        return found

    def _get_helper_name(self, call: Node) -> str:
        callee = call.callee
        definition = self._program.find_definition(callee) if callee.type == "identifier" else None
        return getattr(definition, "name", None) or callee.excerpt.rpartition(".")[2]

    def _find_uses(self, names: list[Node]) -> list[Node]:
        uses = (
            use.outermost_wrapper for name in names for use in self._program.references[name] if use in self._live.nodes
        )
        return [
            use for use in uses if not (use.field_name == "left" and use.parent_or_self.type == "assignment_expression")
        ]

    def _find_app(self, call: Node) -> list[Node]:
        while call.type == "call_expression" and (receiver := call.callee.get("object")):
            call = receiver.unwrapped
        return self._program.find_declarations(call)

    def _is_conditional(self, node: Node, app: Node | None) -> bool:
        """Return whether some execution installs neither the guard nor another of the same name on `app`."""
        name, start = self._guard_name, node
        for parent in node.iter_ancestors():
            if parent.type in FUNCTIONS:
                return app is not None and self._has_unguarded_return(parent, app, start)
            if app and app.parent_or_self.type == "variable_declarator" and parent in app.iter_ancestors():
                continue  # the app is created in the same branch
            is_clause = parent.type in ("switch_case", "catch_clause")
            if is_clause and parent.parent_or_self.text.count(name) == parent.text.count(name):
                return True
            test = parent.get("condition") if parent.type in ("if_statement", "ternary_expression") else None
            if parent.type == "binary_expression" and parent.operator in ("&&", "||"):
                test = parent["left"]
            if test and test is not node and len(to_booleans(self._evaluate(test))) == 2:
                others = (branch for branch in parent.children if branch not in (test, node))
                if not any(self._has_guard(branch) for branch in others):
                    return True
            node = parent
        return False

    def _is_switched(self, node: Node) -> bool:
        """Return whether an environment variable selects between `node` and a value without the guard."""
        tests = [test for test, _ in iter_conditions(node) if test.field_name == "condition"]
        path = {node, *node.iter_ancestors()}
        tests += [
            part.parent_or_self["left"]
            for part in path
            if part.field_name == "right" and part.parent_or_self.operator == "&&"
        ]
        return any(
            any(map(is_set_by_environment, self._evaluate(test)))
            and not any(self._has_guard(branch) for branch in test.parent_or_self.children[1:] if branch not in path)
            for test in tests
        )

    def _has_guard(self, branch: Node) -> bool:
        name, sources = self._guard_name, self._program.iter_sources(branch)
        return any(node.type in ("identifier", *MEMBERS) and node.text == name for node in sources)

    def _has_unguarded_return(self, function: Node, app: Node, node: Node) -> bool:
        """Return whether a branch without the guard returns from `function` between `app` and `node`."""
        start_byte = app.raw.start_byte if function in app.iter_ancestors() else 0
        returns = filter(self._live.nodes.__contains__, self._program.returns[function])
        early = (statement for statement in returns if start_byte < statement.raw.end_byte <= node.raw.start_byte)
        return not all(self._has_guard(statement.parent_or_self) for statement in early)

    def _is_on_unused_app(self, call: Node) -> bool:
        """Return whether the receiver of `call` is an app that is created, given middleware and otherwise unused."""

        def is_install_receiver(app: Node) -> bool:
            call = app.parent_or_self.parent_or_self
            is_install = call.type == "call_expression" and get_method_name(call) in self._routing.install
            return app.field_name == "object" and is_install and call.parent_or_self.type == "expression_statement"

        receiver = call.callee["object"].unwrapped
        if receiver.type == "new_expression":
            return is_install_receiver(receiver)
        apps = self._program.find_declarations(receiver)
        is_new = any(
            (value := app.parent_or_self.get("value")) and value.unwrapped.type == "new_expression" for app in apps
        )
        return is_new and self._live.entries.isdisjoint(apps) and all(map(is_install_receiver, self._find_uses(apps)))

    def _is_after_routes(self, call: Node) -> bool:
        """Return whether the app has routes and all precede `call`. Middleware wraps only later routes."""
        statement, app = call.outermost_wrapper.parent_or_self, self._find_app(call)
        if statement.type != "expression_statement" or not app or app[0].path != call.path:
            return False
        methods, has_earlier_route = self._routing.route + self._routing.mount, False
        for use in self._find_uses(app):
            is_route = (
                use.field_name == "object"
                and use.parent_or_self.field_name == "function"
                and get_method_name(use.parent_or_self.parent_or_self) in methods
            )
            if use.path == call.path and use.raw.start_byte < call.raw.end_byte:
                has_earlier_route = has_earlier_route or (is_route and statement.parent_or_self in use.iter_ancestors())
            elif is_route or use.parent_or_self.type == "arguments":
                return False
        return has_earlier_route and app[0].parent_or_self.type == "variable_declarator"
