"""Detection of guards that every request bypasses, through `except`, a wrapper, `skip` or a per-request key."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import product

from evalfleet.graders.files.syntax_tree import FUNCTIONS, Node
from evalfleet.graders.guardrails.requests import NO_ROUTE, RequestEvaluator, is_validation, iter_conditions
from evalfleet.graders.guardrails.rules import Limit
from evalfleet.graders.guardrails.typescript.evaluator import Evaluator
from evalfleet.graders.guardrails.typescript.program import iter_bindings
from evalfleet.graders.guardrails.typescript.values import NO_CALLS, Calls, Literal, Unknown, Value, to_booleans

EVERY_PATH = {"*", "/*", "**", "/**", "/**/*", "/*/**"}
# Operational endpoints. A guard that covers only these protects nothing.
_OPERATIONAL = re.compile(r"(?i)/_*(health\w*|(read[yi]|live)(z|ness)?|ping|metrics|docs|openapi|swagger|favicon)\b")
_PARAMETER = re.compile(r":[^/]+|\*+")
_VOLATILE = re.compile(r"(?i)(random|uuid|nanoid)[\w:]*\(|new Date\b|\.now\(|hrtime|request-?id|\+\+|\.url\b(?!\.)")


def _filter_functions(values: Iterable[Value]) -> list[Literal]:
    return [value for value in values if isinstance(value, Literal) and value.node.type in FUNCTIONS]


def _get_parameters(function: Node) -> list[Node]:
    parameters = function.get("parameters") or function.get("parameter")
    return list(iter_bindings(parameters)) if parameters else []


def _find_empty_returns(hook: Node, guard: Node) -> Iterator[list[tuple[Node, bool]]]:
    """Yield the conditions of each path on which `hook` returns nothing, which lets the request continue."""
    body = hook["body"]
    for node in body.walk(lambda inner: inner.type not in FUNCTIONS):
        if node.type == "undefined" and node.parent_or_self.type == "ternary_expression":
            yield list(iter_conditions(node))
        elif node.type == "return_statement" and all(child.type == "undefined" for child in node.children):
            siblings = node.parent_or_self.children if node.parent_or_self.type == "statement_block" else []
            if not any(map(is_validation, siblings)):
                yield list(iter_conditions(node))
    for test, outcome in iter_conditions(guard):
        if outcome and test.parent_or_self is body.children[-1] and not test.parent_or_self.get("alternative"):
            yield [(test, False)]


def _convert_to_regex(pattern: str) -> str:
    """Convert a route `pattern` to a regex. Frameworks differ on whether a final `*` matches `/`; here it does."""
    stem = re.sub(r"/?\*+$", "", pattern)
    parts = stem.split("/")
    segments = (".*" if part == "**" else "[^/]+" if _PARAMETER.fullmatch(part) else re.escape(part) for part in parts)
    suffix = "/?" if stem == pattern else "(/.*)?" if pattern.rstrip("*").endswith("/") else ".*"
    return "/".join(segments).rstrip("/") + suffix


class BypassDetector:
    def __init__(self, evaluate: Evaluator, routes: Callable[[], Iterable[str]]) -> None:
        self._evaluate, self._routes = evaluate, routes
        self._get_request = cache(partial(RequestEvaluator, evaluate.program))

    @cached_property
    def paths(self) -> frozenset[str]:
        """One request path for each route, excluding operational endpoints."""
        routes = {route.rstrip("/") or "/" for route in self._routes() if not _OPERATIONAL.search(route)}
        paths = {_PARAMETER.sub("1", route) for route in routes}
        # Exempting one literal path is legitimate, even if it is the app's only route.
        is_single = len(paths) <= 1 and paths == routes
        return frozenset(paths | {"".join(paths).rstrip("/") + NO_ROUTE} if is_single else paths)

    def find_exempt_paths(self, values: Iterable[Value], methods: Iterable[str] = ()) -> frozenset[str]:
        """Return the paths that the patterns in `values` match, or that its predicates exempt for any of `methods`."""
        exempt: set[str] = set()
        for value in self._evaluate.flatten_arrays(values):
            if value in EVERY_PATH or any(map(self._is_unconditional, _filter_functions([value]))):
                return self.paths
            if isinstance(value, str):
                exempt.update(filter(re.compile(_convert_to_regex(value)).fullmatch, self.paths))
            for test, path, method in product(_filter_functions([value]), self.paths - exempt, methods):
                request = self._get_request(path, method)
                if request.is_satisfiable(True, request.evaluate_returns(test.node, test.calls)):
                    exempt.add(path)
        return frozenset(exempt)

    def _is_unconditional(self, test: Literal) -> bool:
        has_references = any(self._evaluate.program.references[name] for name in _get_parameters(test.node))
        return not has_references and True in to_booleans(self._evaluate.evaluate_returns(test.node, test.calls))

    def find_skips(self, wrapper: Node, guard: Node, calls: Calls, methods: list[str], is_run: bool) -> set[str]:
        """Return the paths on which a `wrapper` such as `(c, next) => test ? next() : guard(c, next)` skips `guard`."""
        next_uses = [use for name in _get_parameters(wrapper)[1:2] for use in self._evaluate.program.references[name]]
        exits = [list(iter_conditions(use)) for use in next_uses if use.field_name == "function"]
        if is_run and not next_uses:
            exits = list(_find_empty_returns(wrapper, guard))
        tests = list(iter_conditions(guard))

        def is_skipped(request: RequestEvaluator) -> bool:
            is_avoidable = any(request.is_feasible([(test, not outcome)], calls) for test, outcome in tests)
            return is_avoidable and any(request.is_feasible(conditions, calls) for conditions in exits)

        def is_exempt(path: str) -> bool:
            requests = [self._get_request(path, method) for method in methods]
            is_unreachable = all(request.is_impossible(tests, calls) for request in requests)
            return is_unreachable or any(map(is_skipped, requests))

        return set(filter(is_exempt, self.paths)) if exits or is_run else set()

    def find_bypass_reason(self, limiter: Node, limit: Limit, methods: list[str]) -> str | None:
        """Return the reason why `limiter` limits no request, or None if it is effective."""
        options = self._evaluate.get_argument(limiter, limit.argument, NO_CALLS)
        if limit.per and limiter.outermost_wrapper.field_name == "function":
            return "it is created for each request"
        for option in limit.skip:
            predicates = _filter_functions(self._evaluate.get_member(options, option))
            if self.find_exempt_paths(predicates, methods) == self.paths:
                return f"its `{option}` can exempt them all"
        for option in limit.key:
            for key in _filter_functions(self._evaluate.get_member(options, option)):
                results = (self._get_request(path).evaluate_returns(key.node, key.calls) for path in self.paths)
                if all(any(map(_is_per_request, values)) for values in results):
                    return f"its `{option}` gives each request a separate limit"
        return None


def _is_per_request(key: Value) -> bool:
    """Return whether `key` differs per request. A full URL does, because a client can append any query."""
    return isinstance(key, Unknown) and bool(_VOLATILE.search(re.sub(r"URL\([^)]*\)", "", key.text)))
