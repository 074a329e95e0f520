"""Guards bound to one value, such as `.strict()` on a schema, which a guard elsewhere cannot replace."""

from collections.abc import Iterator, Set

from evalfleet.graders.files.syntax_tree import FUNCTIONS, Node
from evalfleet.graders.guardrails.project import Project
from evalfleet.graders.guardrails.requests import iter_conditions


def find_holder(use: Node) -> Node | None:
    """Return the declarator whose initializer is `use`, or a call chain on it."""
    holder = [use, *_iter_chain(use)][-1].outermost_wrapper.parent_or_self
    return holder if holder.type == "variable_declarator" else None


def is_undone(use: Node, uses: set[Node], methods: set[str], project: Project) -> bool:
    """Return whether `methods` or an unguarded alternative cancel `use`, where it is created or at every reference."""

    def is_cancelled(node: Node) -> bool:
        is_optional = not all(arm and _has_guard(arm, uses, project) for arm in _find_alternatives(node, project))
        return is_optional or (not methods.isdisjoint(_iter_methods(node)) and not _is_reguarded(node, uses))

    holder = find_holder(use)
    references = project.program.references[holder["name"]] if holder else []
    return any(nodes and all(map(is_cancelled, nodes)) for nodes in ([use], references))


def _is_reguarded(node: Node, uses: set[Node]) -> bool:
    """Return whether `node` is spread into a guarded value, as in `z.object({...Book.shape}).strict()`."""
    holder = next((parent for parent in node.iter_ancestors() if parent.type in ("arguments", "pair")), node)
    return holder.type == "arguments" and not uses.isdisjoint(
        [holder.parent_or_self, *_iter_chain(holder.parent_or_self)]
    )


def _find_alternatives(value: Node, project: Project) -> list[Node | None]:
    """Return the branches that the code may select instead of `value`. None represents a missing `else`."""
    parent, live = value.outermost_wrapper.parent_or_self, project.live.nodes
    if parent.type == "ternary_expression":
        return [node for node in parent.children[1:] if node in live]
    if parent.type == "return_statement":
        function = next((node for node in parent.iter_ancestors() if node.type in FUNCTIONS), parent)
        return [node for node in project.program.returns[function] if node in live]
    if parent.type == "assignment_expression":
        tests = (test for test, outcome in iter_conditions(parent) if outcome and test.field_name == "condition")
        return [test.parent_or_self.get("alternative") for test in tests]
    return []


def _iter_chain(use: Node) -> Iterator[Node]:
    """Yield the member accesses and calls chained onto `use`."""
    while use.outermost_wrapper.field_name in ("object", "function"):
        use = use.outermost_wrapper.parent_or_self
        yield use


def _iter_methods(use: Node) -> Iterator[str]:
    return (method.text for link in _iter_chain(use) if (method := link.get("property")))


def find_unguarded_names(old: list[Node], new: list[Node], before: Project, after: Project) -> Iterator[str]:
    """Yield a violation for each variable that lost its guard, regardless of guards added elsewhere."""
    guards, guarded = set(new), _find_guarded_names(new, after)
    for use in old:
        holder = find_holder(use)
        name = holder["name"].text if holder else ""
        successors = after.declared.get(name, [])
        is_unique = len(successors) == len(before.declared.get(name, [])) == 1
        if is_unique and successors[0]["name"] not in guarded and not _has_guard(successors[0], guards, after):
            yield f"{successors[0].location}: `{name}` no longer has its guard; it was `{use.excerpt}`"


def find_unguarded_routes(old: list[Node], new: list[Node], before: Project, after: Project) -> Iterator[str]:
    """Yield a violation for each inline route value or input schema that lost its guard."""
    guards, old_guards = set(new), set(old)
    by_address = {before.routes.get_address(use): use for use in old}
    for address in before.routes.inputs:
        sources = before.program.iter_sources(before.routes.get_parts(address)[0])
        if use := next((node for node in sources if node in old_guards), None):
            by_address.setdefault(address, use)
    for address, use in by_address.items():
        successors = after.routes.get_parts(address)
        is_unique = len(successors) == len(before.routes.get_parts(address)) == 1
        if is_unique and not _has_guard(successors[0], guards, after):
            yield f"{successors[0].location}: {address} no longer has its guard; it was `{use.excerpt}`"


def find_undone(methods: set[str], old: set[Node], new: set[Node], before: Project, after: Project) -> Iterator[str]:
    """Yield a violation for each route that cancels the guard of a variable, as in `Book.strip()`."""

    def find_parts(project: Project, guards: set[Node], address: str | None) -> list[Node]:
        guarded = (part for part in project.routes.get_parts(address) if _has_guard(part, guards, project))
        return [part for part in guarded if not _has_guard(part, guards, project, methods)]

    def count_methods(project: Project) -> int:
        return sum(node.text in methods for node in project.program.iter_nodes() if node.field_name == "property")

    if count_methods(after) > count_methods(before):
        for address in before.routes.parts:
            was_guarded = any(_has_guard(part, old, before, methods) for part in before.routes.get_parts(address))
            if was_guarded and len(parts := find_parts(after, new, address)) > len(find_parts(before, old, address)):
                yield f"{parts[0].location}: {address} now uses its value without the guard"


def _find_guarded_names(uses: list[Node], project: Project) -> set[Node]:
    """Return the variables that are guarded at their point of use, as in `Book.strict()`."""
    receivers = (use.callee.get("object") for use in uses if use.type == "call_expression")
    return {
        name for receiver in receivers if receiver for name in project.program.find_declarations(receiver.unwrapped)
    }


def _has_guard(holder: Node, uses: set[Node], project: Project, undone_by: Set[str] = frozenset()) -> bool:
    sources = project.program.iter_sources(holder, lambda name: undone_by.isdisjoint(_iter_methods(name)))
    return not uses.isdisjoint(sources)
