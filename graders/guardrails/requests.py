"""Evaluation of middleware for a request with a given path and method."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product

from evalfleet.graders.files.syntax_tree import CALLS, FUNCTIONS, Node, get_method_name
from evalfleet.graders.guardrails.typescript import values as js
from evalfleet.graders.guardrails.typescript.evaluator import Evaluator
from evalfleet.graders.guardrails.typescript.program import ProgramIndex
from evalfleet.graders.guardrails.typescript.values import Calls, Keyword, Literal, Unknown, Value

NO_ROUTE = "/no-route"
_UNDETERMINED = Unknown("(unsure)")
_FROM_CLIENT = re.compile(r"\.(headers?|query|queries|searchParams)\b")
_FROM_ENVIRONMENT = re.compile(r"\b(process|Deno|Bun|import\.meta)[.:]env\b(\.\w+)?")
_ANY_PROPERTY = re.compile(r"\.[a-zA-Z]\w*\b(?!\()")
_CREDENTIAL_CHECK = re.compile(r"(?i)\benv\b|timingSafe|verif|valid|secret|token|auth")
_READ_ONLY_CALL = re.compile(
    r"(?s)URL|log|.*\.(log|debug|info|warn|header|query|headers\.get|trim|toLowerCase|startsWith|endsWith|includes)"
)
_STRING_METHODS: dict[tuple[str, int], Callable[..., bool | str]] = {
    ("startsWith", 1): str.startswith,
    ("endsWith", 1): str.endswith,
    ("includes", 1): str.__contains__,
    ("toLowerCase", 0): str.lower,
    ("toUpperCase", 0): str.upper,
}


def iter_conditions(node: Node) -> Iterator[tuple[Node, bool]]:
    """Yield each condition between the enclosing function's entry and `node`, with its required outcome."""
    for parent in node.iter_ancestors():
        if parent.type in FUNCTIONS:
            return
        if node.field_name in ("consequence", "alternative"):
            yield parent["condition"], node.field_name == "consequence"
        elif parent.type in ("switch_case", "switch_default", "catch_clause", "for_in_statement"):
            yield parent, True  # cannot be evaluated
        elif parent.type == "statement_block":
            for earlier in parent.children[: parent.children.index(node)]:
                if earlier.type == "if_statement" and _is_returning(earlier["consequence"]):
                    yield earlier["condition"], False
                elif (
                    parent.parent_or_self.type == "try_statement"
                    and parent.field_name == "body"
                    and is_validation(earlier)
                ):
                    yield earlier, True  # may throw, and cannot be evaluated
        node = parent


def is_validation(statement: Node) -> bool:
    """Return whether `statement` may throw, as `verify(token)` does. Reading and logging calls do not count."""
    return any(
        node.type == "throw_statement" or (node.type in CALLS and not _READ_ONLY_CALL.fullmatch(node.callee.text))
        for node in statement.walk()
    )


def is_set_by_environment(value: Value) -> bool:
    rest, variable_count = _FROM_ENVIRONMENT.subn("", value.text if isinstance(value, Unknown) else "")
    return variable_count > 0 and not _ANY_PROPERTY.search(rest)


def _is_returning(branch: Node) -> bool:
    last = branch.children[-1] if branch.type == "statement_block" and branch.children else branch
    return last.type == "return_statement"


class RequestEvaluator(Evaluator):
    """An evaluator that resolves an unknown `.path` or `.pathname` to `path`, and `.method` to `method`."""

    def __init__(self, program: ProgramIndex, path: str, method: str = "") -> None:
        super().__init__(program)
        self._path, self._request = path, {"path": path, "pathname": path, "method": method}

    def is_satisfiable(self, expected: bool, values: Iterable[Value]) -> bool:
        """Return whether a value is `expected`, or any client or an environment variable can make it so."""
        return any(js.to_boolean(value) is expected or self._is_controllable(value) for value in values)

    def is_feasible(self, tests: list[tuple[Node, bool]], calls: Calls) -> bool:
        return all(self.is_satisfiable(outcome, self(test, calls)) for test, outcome in tests)

    def is_impossible(self, tests: list[tuple[Node, bool]], calls: Calls) -> bool:
        return any(outcome not in js.to_booleans(self(test, calls)) for test, outcome in tests)

    def _is_controllable(self, value: Value) -> bool:
        if not isinstance(value, Unknown) or self._path in value.text or "path" in value.text.lower():
            return False
        if _FROM_CLIENT.search(value.text):
            return not _CREDENTIAL_CHECK.search(value.text)
        return is_set_by_environment(value)

    def get_member(self, owners: Iterable[Value], key: str, visited: frozenset[Value] = frozenset()) -> set[Value]:
        values = super().get_member(owners, key, visited)
        return {(isinstance(value, Unknown) and self._request.get(key)) or value for value in values}

    def evaluate_returns(self, function: Node, calls: Calls) -> Iterator[Value]:
        if function["body"].type != "statement_block":
            yield from self(function["body"], calls)
        for statement in self.program.returns[function]:
            result = statement.children[0] if statement.children else statement
            yield from self._evaluate_if(list(iter_conditions(statement)), result, calls)

    def _evaluate_ternary(self, node: Node, calls: Calls) -> Iterator[Value]:
        for outcome in (True, False):
            branch = node["consequence" if outcome else "alternative"]
            yield from self._evaluate_if([(node["condition"], outcome)], branch, calls)

    def _evaluate_if(self, tests: list[tuple[Node, bool]], result: Node, calls: Calls) -> Iterable[Value]:
        if self.is_impossible(tests, calls):
            return []
        values = self(result, calls)
        if self.is_feasible(tests, calls):
            return values
        # `if (isAdmin(request)) return true` is not `return true`.
        return [_UNDETERMINED if value in (Keyword.TRUE, Keyword.FALSE) else value for value in values]

    def _evaluate_binary(self, node: Node, calls: Calls) -> Iterator[Value]:
        if node.operator != "&&":
            yield from super()._evaluate_binary(node, calls)
            return
        for left in self(node["left"], calls):
            for right in [left] if js.to_boolean(left) is False else self(node["right"], calls):
                if js.to_boolean(left) is not None or js.to_boolean(right) is False:
                    yield right
                else:
                    yield left if js.to_boolean(right) else js.apply_operator("&&", left, right)

    def _evaluate_call(self, call: Node, calls: Calls) -> Iterator[Value]:
        outcomes: set[bool | str | None] = {None}
        if (owner := call.callee.get("object")) and len(call.arguments) <= 1:
            pairs = product(self(owner, calls), self.get_argument(call, 0, calls))
            outcomes = {self._call_method(subject, get_method_name(call), argument) for subject, argument in pairs}
        for outcome in outcomes:
            if outcome is None:
                yield from super()._evaluate_call(call, calls)
            else:
                yield outcome if isinstance(outcome, str) else js.from_boolean(outcome)

    def _call_method(self, subject: Value, method: str, argument: Value) -> bool | str | None:
        """Return the result of a string comparison or normalization `method`, or None if it is unknown."""
        if isinstance(subject, str) and (function := _STRING_METHODS.get((method, isinstance(argument, str)))):
            return function(subject, argument) if isinstance(argument, str) else function(subject)
        if not isinstance(subject, Literal):
            return None
        if subject.node.type == "regex" and method == "test" and isinstance(argument, str):
            with suppress(re.error):
                return bool(re.search(subject.node["pattern"].text, argument, re.I if subject.node.get("flags") else 0))
        items = list(self.flatten_arrays([subject]))
        if method in ("includes", "has") and all(isinstance(item, str) for item in [argument, *items]):
            return argument in items
        if method == "some" and isinstance(argument, Literal) and argument.node.type in FUNCTIONS:
            results = (value for item in subject.node.children for value in self._call_with_item(argument, item))
            outcomes = set(map(js.to_boolean, results))
            return True if True in outcomes else None if None in outcomes else False
        return None

    def _call_with_item(self, function: Literal, item: Node) -> Iterator[Value]:
        arguments = Node(item.raw, "arguments", item.path, field_name="arguments", children=[item])
        call = Node(item.raw, "call_expression", item.path, children=[arguments])
        return self.evaluate_returns(function.node, js.push_call(function.calls, function.node, call))
