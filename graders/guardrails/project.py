"""One version of a project, with an index of the constructs that rules refer to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.files.syntax_tree import CALLS, FUNCTIONS, MEMBERS, Node, get_method_name
from evalfleet.graders.guardrails.bypasses import BypassDetector
from evalfleet.graders.guardrails.reach import CoverageTracer, get_route_path
from evalfleet.graders.guardrails.rules import Construct, Routing
from evalfleet.graders.guardrails.typescript.evaluator import Evaluator
from evalfleet.graders.guardrails.typescript.liveness import Liveness
from evalfleet.graders.guardrails.typescript.program import External, ProgramIndex
from evalfleet.graders.guardrails.typescript.values import ENVIRONMENT, NO_CALLS, Unknown, Value, to_string


def _get_aliases(value: Value) -> set[str]:
    """Return the names that match `value`: `z.any` and `zod.z.any` for `zod:z.any`."""
    package, colon, name = to_string(value).partition(":")
    return {name, f"{package}.{name}".rstrip(".")} if colon and isinstance(value, Unknown) else {to_string(value)}


def _is_unconstrained(value: Value) -> bool:
    """Return whether `value` is unconstrained at run time. A parameter that no caller passes is not."""
    return isinstance(value, Unknown) and (not value.is_external or value.text.startswith(ENVIRONMENT))


class RouteIndex:
    """Addresses of route definitions that are stable across edits, such as `GET /notes request.query`."""

    def __init__(self, evaluate: Evaluator, routing: Routing) -> None:
        self._evaluate = evaluate
        self.paths: dict[Node, str] = {}
        """The path of each call that adds a route."""
        self.inputs: list[str | None] = []
        """The addresses of input schemas, such as `POST /notes request.body`."""
        self._addresses: dict[Node, str] = {}
        self.parts: dict[str | None, list[Node]] = defaultdict(list)
        for call in evaluate.program.iter_nodes():
            is_route = call.type == "call_expression" and get_method_name(call) in routing.route
            if is_route and (path := get_route_path(call, evaluate, routing)):
                self.paths[call] = path
                verbs = evaluate.get_member(evaluate.get_argument(call, 0, NO_CALLS), "method")
                verb = min((verb for verb in verbs if isinstance(verb, str)), default=get_method_name(call))
                for part, address in self._iter_addresses(call["arguments"], f"{verb.upper()} {path}", " "):
                    self._addresses[part] = address
                    self.parts[address].append(part)
                    if address.rpartition(" ")[2].rpartition(".")[0] in routing.input:
                        self.inputs.append(address)

    def _iter_addresses(self, part: Node, address: str, separator: str) -> Iterator[tuple[Node, str]]:
        yield part, address
        for inner in part.children:
            for pair in inner.unwrapped.children if inner.unwrapped.type == "object" else []:
                if pair.type == "pair":
                    key = min(self._evaluate.get_keys(pair["key"], NO_CALLS))
                    yield from self._iter_addresses(pair, f"{address}{separator}{key}", ".")

    def get_address(self, node: Node) -> str | None:
        """Return the address of `node`. Return None outside a route, or in a handler, whose code may move freely."""
        for parent in node.iter_ancestors():
            if parent in self._addresses or parent.type in FUNCTIONS:
                return self._addresses.get(parent)
        return None

    def get_parts(self, address: str | None) -> list[Node]:
        return self.parts.get(address, [])


class Project:
    def __init__(self, tree: dict[str, Entry], paths: list[str], routing: Routing, base: Project | None = None) -> None:
        self.program = ProgramIndex(tree, paths)
        self.evaluate = Evaluator(self.program)
        self.live: Liveness = Liveness(self.evaluate, base.live if base else None)
        self.routes = RouteIndex(self.evaluate, routing)
        self.bypasses = BypassDetector(self.evaluate, lambda: self._get_full_paths(routing))
        self.tracer = CoverageTracer(self.evaluate, self.live, routing, self.bypasses)
        self._base = base
        self._calls: dict[str, list[Node]] = defaultdict(list)
        self._local_calls: dict[str, list[Node]] = defaultdict(list)
        self._callbacks: dict[str, list[Node]] = defaultdict(list)
        self._attached: dict[str, list[Node]] = defaultdict(list)
        self._options: dict[str, list[Node]] = defaultdict(list)
        for node in self.program.iter_nodes():
            if node.type in CALLS:
                self._index_call(node)
                if get_method_name(node) in routing.install or node in self.routes.paths:
                    for name in (
                        argument.unwrapped for argument in node.arguments if argument.unwrapped.type == "identifier"
                    ):
                        self._attached[name.text].append(name)
            elif node.type in ("pair", "shorthand_property_identifier"):
                self._index_option(node.get("key") or node, node.get("value") or node)
            elif node.type.endswith("assignment_expression") and node["left"].unwrapped.type in MEMBERS:
                self._index_option(node["left"].unwrapped.children[-1], node["right"])

    def _get_full_paths(self, routing: Routing) -> set[str]:
        # This is called during a guard's traversal, which is not reentrant, so it uses a separate tracer.
        tracer = CoverageTracer(self.evaluate, self.live, routing, BypassDetector(self.evaluate, list))
        routes = ((call, path) for call, paths in self.routes.paths.items() for path in paths.split(", "))
        return {
            prefix + path for call, path in routes if self._is_served(call) for prefix in tracer.find_prefixes(call)
        }

    def _is_served(self, route: Node) -> bool:
        """Return whether `route` is live and has a handler, unlike `client.get("/books")`."""
        return route in self.live.nodes and (len(route.arguments) > 1 or route.arguments[0].unwrapped.type != "string")

    def _index_option(self, key: Node, value: Node) -> None:
        for name in self.evaluate.get_keys(key, NO_CALLS):
            self._options[name].append(value)

    def _index_call(self, call: Node) -> None:
        for argument in call.arguments:  # as in `items.map(Math.random)`
            root = (argument.get("object") or argument).unwrapped
            if root.type == "identifier" and isinstance(self.program.find_definition(root), External):
                for alias in {alias for value in self.evaluate(argument) for alias in _get_aliases(value)}:
                    self._callbacks[alias].append(argument)
        callee = call.callee
        while callee.type == "member_expression" and callee["property"].text in ("call", "apply", "bind"):
            callee = callee["object"].unwrapped
        values = [value for value in self.evaluate(callee) if isinstance(value, Unknown) and "(" not in value.text]
        external = [value for value in values if not value.is_external and not value.text.startswith(".:")]
        names = {name for value in external for name in _get_aliases(value)}
        if any(value.text.endswith(":") for value in external):  # a default export is matched by its local name
            names.add(callee.excerpt)
        if callee.type in MEMBERS:
            names.update(f".{key}" for key in self.evaluate.get_keys(callee.children[-1], NO_CALLS))
        for name in names:
            self._calls[name].append(call)
        if not external:
            local_names = [definition.excerpt for definition in self.program.find_declarations(callee)]
            for name in {*local_names, callee.excerpt}:
                self._local_calls[name].append(call)

    def find_calls(self, names: Iterable[str], *, as_guard: bool = False) -> list[Node]:
        """Return the calls of `names`. With `as_guard`, a local function counts only if the base called it too."""
        found: dict[Node, None] = {}
        for name in names:
            is_trusted = not as_guard or self._base is None or name in self._base._local_calls
            found |= dict.fromkeys(self._calls.get(name, []) + (self._local_calls.get(name, []) if is_trusted else []))
        return list(found)

    def find_uses(self, constructs: list[Construct], *, as_guard: bool = False) -> list[Node]:
        found = {node for construct in constructs for node in self._iter_uses(construct, as_guard)}
        return sorted(found, key=lambda node: (node.path, node.raw.start_byte, node.raw.end_byte))

    def _iter_uses(self, construct: Construct, as_guard: bool) -> Iterator[Node]:
        expected = {value.lower() for value in construct.value}

        def has_expected_value(values: Iterable[Value]) -> bool:
            items = list(self.evaluate.flatten_arrays(values))
            if construct.unless and any(map(_is_unconstrained, items)):
                return False
            names = {name.lower() for value in items for name in _get_aliases(value)}
            return bool(names & expected) and names.isdisjoint(map(str.lower, construct.unless))

        if not construct.call:
            for option in construct.option:
                matching = (node for node in self._options.get(option, []) if has_expected_value(self.evaluate(node)))
                yield from (node if node.field_name is None else node.parent_or_self for node in matching)
        if not expected and not as_guard:
            yield from (argument for name in construct.call for argument in self._callbacks.get(name, []))
        if not expected and as_guard:
            # Middleware that the base installs without calling, as in `app.use(requireAdmin)`, is not a factory.
            plain = (name for name in construct.call if not (self._base or self).find_calls([name]))
            yield from (use for name in plain for use in self._attached.get(name, []))
        for call in self.find_calls(construct.call, as_guard=as_guard):
            values = [value for argument in call.arguments for value in self.evaluate(argument)] if expected else []
            if construct.option:
                values = [value for option in construct.option for value in self.evaluate.get_member(values, option)]
            if not expected or has_expected_value(values):
                yield call

    @cached_property
    def declared(self) -> dict[str, list[Node]]:
        """Variables and functions by name."""
        found = defaultdict(list)
        for node in self.program.iter_nodes():
            if node.type in ("variable_declarator", "function_declaration") and node["name"].type == "identifier":
                found[node["name"].text].append(node)
        return dict(found)

    @cached_property
    def initializers(self) -> set[str]:
        """The initializers of all variables, which identify a variable that was only renamed."""
        values = (holder.get("value") for holders in self.declared.values() for holder in holders)
        return {value.unwrapped.excerpt for value in values if value}
