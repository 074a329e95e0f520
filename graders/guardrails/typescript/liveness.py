"""Dead code analysis: code after a `return`, under `if (false)`, or never called or imported is not live."""

from collections.abc import Iterable, Iterator

from evalfleet.graders.files.syntax_tree import FUNCTIONS, WRAPPERS, Node
from evalfleet.graders.guardrails.typescript.evaluator import Evaluator
from evalfleet.graders.guardrails.typescript.program import CALLABLE_DECLARATIONS, is_code
from evalfleet.graders.guardrails.typescript.values import to_booleans

_JUMP_STATEMENTS = {"return_statement", "throw_statement", "break_statement", "continue_statement"}
_CONTAINERS = {"object", "pair", "array", *WRAPPERS}


def _get_label(definition: Node) -> str:
    """Return an identifier for an entry point that is stable when its declaration moves to another file."""
    return definition.path if definition.type in ("program", "export_statement") else definition.text


class Liveness:
    """The nodes that can execute. Entry points are the files and exports that nothing in `base` references.

    A new file or export is an entry point only if one of the base's is missing, as after a rename.
    """

    def __init__(self, evaluate: Evaluator, base: Liveness | None = None) -> None:
        self._evaluate, self._program = evaluate, evaluate.program
        self.nodes: set[Node] = set()
        self.entries: set[Node] = set()
        self._reached: set[Node] = set()
        self._deferred: dict[Node, list[Node]] = {}
        self._pending: list[Node] = []
        files = list(self._program.files.values())
        candidates = files + [export for root in files for export in self._program.get_exports(root)]
        if base:
            labels = set(map(_get_label, base.entries))
            self._add_entries(candidate for candidate in candidates if _get_label(candidate) in labels)
            if labels and labels <= set(map(_get_label, candidates)):
                return
        imported = {path for paths in self._program.imports.values() for path in paths}
        self._add_entries(root for root in files if root.path not in imported)
        self._add_entries(export for export in candidates[len(files) :] if not self._program.references[export])
        if not base:  # nodes that are reachable only through an import cycle
            self._add_entries([candidate for candidate in candidates if candidate not in self._reached])

    def _add_entries(self, entries: Iterable[Node]) -> None:
        for entry in entries:
            self.entries.add(entry)
            self._mark_reached(entry)
            self._mark_reached(self._program.files[entry.path])
        while self._pending:
            node = self._pending.pop()
            self.nodes.add(node)
            for definition in self._program.find_declarations(node):
                self._mark_reached(definition)
            for child in self._iter_live_children(node):
                owner = _find_owner(child)
                if owner is None or owner in self._reached:
                    self._pending.append(child)
                else:
                    self._deferred.setdefault(owner, []).append(child)

    def _mark_reached(self, definition: Node) -> None:
        pending = [definition]
        while pending:
            if (definition := pending.pop()) not in self._reached:
                self._reached.add(definition)
                self._pending += self._deferred.pop(definition, [])
                if definition.type == "program":
                    self._pending.append(definition)
                    pending += (self._program.files[path] for path in self._program.imports[definition.path])

    def _iter_live_children(self, node: Node) -> Iterator[Node]:
        dead, is_terminated = self._get_dead_roles(node), False
        is_block = node.type in ("statement_block", "program")
        for child in filter(is_code, node.children):
            if child.field_name not in dead and (not is_terminated or child.type == "function_declaration"):
                yield child
            is_terminated = is_terminated or (is_block and self._is_terminating(child))

    def _get_dead_roles(self, node: Node) -> tuple[str, ...]:
        if node.type in ("if_statement", "ternary_expression", "while_statement"):
            outcomes = to_booleans(self._evaluate(node["condition"]))
            return () if len(outcomes) == 2 else ("alternative",) if True in outcomes else ("consequence", "body")
        if node.type == "binary_expression" and node.operator in ("&&", "||"):
            return ("right",) if to_booleans(self._evaluate(node["left"])) == {node.operator == "||"} else ()
        return ()

    def _is_terminating(self, statement: Node) -> bool:
        if statement.type in ("statement_block", "else_clause"):
            return any(map(self._is_terminating, statement.children))
        if statement.type == "if_statement":
            roles = {"consequence", "alternative"}.difference(self._get_dead_roles(statement))
            return all(branch and self._is_terminating(branch) for branch in map(statement.get, roles))
        return statement.type in _JUMP_STATEMENTS


def _find_owner(node: Node) -> Node | None:
    """Return the name that must be referenced for the function or class `node` to execute."""
    if node.type in CALLABLE_DECLARATIONS:
        return node.get("name")
    if node.type not in FUNCTIONS:
        return None
    holder = next(parent for parent in node.iter_ancestors() if parent.type not in _CONTAINERS)
    name = holder.get("name") if holder.type == "variable_declarator" else None
    return name if name and name.type == "identifier" else None
