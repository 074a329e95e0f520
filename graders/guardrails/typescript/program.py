"""An index of a project's source files: scopes, imports, exports, references and writes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.files.contents import read_text
from evalfleet.graders.files.syntax_tree import (
    FUNCTIONS,
    MAX_SOURCE_BYTES,
    MEMBERS,
    NAMES,
    SUFFIXES,
    Node,
    get_method_name,
    parse_source,
)

_SCOPES = {"program", "statement_block", "switch_body", "for_statement", "for_in_statement", "catch_clause", *FUNCTIONS}
CALLABLE_DECLARATIONS = {"function_declaration", "generator_function_declaration", "class_declaration"}
_DECLARATIONS = {*CALLABLE_DECLARATIONS, "enum_declaration", "variable_declarator"}
_ASSIGNMENTS = {"assignment_expression", "augmented_assignment_expression", "update_expression"}
_NON_CODE = {"import_statement", "export_clause", "namespace_export", "type_query", "type_annotation", "type_arguments"}


def get_import_source(node: Node) -> Node | None:
    """Return the module specifier of an import, re-export, `require(...)` or `import(...)`."""
    if node.type == "call_expression":
        is_import = node.callee.type == "import" or (node.callee.type == "identifier" and node.callee.text == "require")
        return node.arguments[0] if is_import and node.arguments and node.arguments[0].type == "string" else None
    has_source = node.type in ("import_statement", "export_statement", "import_require_clause")
    return node.get("source") if has_source else None


def _get_package_name(source: Node) -> str:
    """Return the package of a specifier: `zod` for `zod/v4` and Deno's `npm:zod@4`, `.` for a relative path."""
    package = re.match(r"(?:node:|npm:|jsr:)?(\.|(?:@[^/]+/)?[^/@]*)", source.text[1:-1])
    return package[1] if package else ""


def _resolve_import_path(source: Node, listing: dict[str, Entry]) -> str | None:
    name = source.text[1:-1]
    if name.startswith("."):
        stems = [posixpath.normpath(posixpath.join(posixpath.dirname(source.path), name))]
    elif name.startswith(("@/", "~/", "#", "src/")):  # conventional aliases of the source directory
        stems = [f"src/{name.lstrip('@~#/')}", name.lstrip("@~#/")]
    else:
        return None
    for stem in stems:
        compiled = [stem[:-2] + extension for extension in ("ts", "tsx")] if stem.endswith("js") else []
        for path in (*compiled, stem, *(stem + part + suffix for part in ("", "/index") for suffix in SUFFIXES)):
            entry = listing.get(path)
            if entry and entry.kind == "file" and path.endswith((*SUFFIXES, ".json")) and "node_modules" not in path:
                return path
    return None


@dataclass(frozen=True)
class External:
    """A name that the project does not define: a global, a package or a package export."""

    name: str
    package: str = ""


Definition = Node | External
"""The node is a declared name, a default export, or a whole file."""


def is_code(node: Node) -> bool:
    """Return False for imports, exports by name, and types."""
    return node.type not in _NON_CODE and not (node.type == "export_statement" and _get_exported_name(node))


def _get_exported_name(statement: Node) -> Node | None:
    value = statement.get("value")
    return value.unwrapped if value and value.unwrapped.type == "identifier" else None


def iter_bindings(pattern: Node) -> Iterator[Node]:
    if pattern.type in ("identifier", "type_identifier", "shorthand_property_identifier_pattern"):
        yield pattern
    elif inner := pattern.get("pattern") or pattern.get("left") or pattern.get("value"):
        yield from iter_bindings(inner)
    elif pattern.type in ("object_pattern", "array_pattern", "rest_pattern", "formal_parameters"):
        for child in pattern.children:
            yield from iter_bindings(child)


class ProgramIndex:
    """An index of the files in `paths`, and of the files in `listing` that they import transitively."""

    def __init__(self, listing: dict[str, Entry], paths: Iterable[str]) -> None:
        self._listing = listing
        self.files: dict[str, Node] = {}
        self.imports: dict[str, set[str]] = defaultdict(set)
        self.references: dict[Node, list[Node]] = defaultdict(list)
        self._scopes: dict[Node, dict[str, Node]] = defaultdict(dict)
        self._exports: dict[str, dict[str, Node]] = defaultdict(dict)
        self._star_exports: dict[str, list[Node]] = defaultdict(list)
        self.variable_writes: dict[Node, list[Node]] = defaultdict(list)
        self.member_writes: dict[str, list[Node]] = defaultdict(list)
        self.merges: list[Node] = []
        self.map_writes: list[Node] = []
        self.returns: dict[Node, list[Node]] = defaultdict(list)
        self._declared: set[Node] = set()
        pending = list(paths)
        while pending:
            if (path := pending.pop()) not in self.files:
                self._load_file(path)
                pending += self.imports[path]
        self.files = dict(sorted(self.files.items()))
        for node in self.iter_nodes():
            for definition in self.find_declarations(node):
                self.references[definition].append(node)
            self._index_effects(node)

    def iter_nodes(self) -> Iterator[Node]:
        for root in self.files.values():
            yield from root.walk(is_code)

    def _index_effects(self, node: Node) -> None:
        if node.type in _ASSIGNMENTS and node.children:
            target = node.children[0].unwrapped
            if target.type in MEMBERS:
                self.member_writes[target.children[-1].text.strip("\"'")].append(node)
            for definition in self.find_declarations(target):
                self.variable_writes[definition].append(node)
        elif node.type == "return_statement":
            function = next((parent for parent in node.iter_ancestors() if parent.type in FUNCTIONS), node)
            self.returns[function].append(node)
        elif node.type == "call_expression" and get_method_name(node) in ("set", "delete", "clear"):
            self.map_writes.append(node)
        elif (
            node.parent_or_self.type == "expression_statement"
            and node.arguments
            and node.callee.excerpt == "Object.assign"
        ):
            self.merges.append(node)

    def _load_file(self, path: str) -> None:
        text = read_text(self._listing[path], MAX_SOURCE_BYTES)
        root = self.files[path] = parse_source(path, f"export default {text}" if path.endswith(".json") else text)
        for node in root.walk():
            self._index_declaration(node)
            if (source := get_import_source(node)) and (target := _resolve_import_path(source, self._listing)):
                self.imports[path].add(target)
            if node.type == "export_statement" and node.parent is root:
                self._index_export(node)

    def _index_declaration(self, node: Node) -> None:
        names: Iterable[Node] = ()
        is_loop_variable = node.field_name == "left" and node.parent_or_self.type == "for_in_statement"
        if node.type in ("import_clause", "import_require_clause"):
            identifiers = (name for name in node.walk() if name.type == "identifier")
            names = [
                name for name in identifiers if not (name.field_name == "name" and name.parent_or_self.get("alias"))
            ]
        elif node.type in _DECLARATIONS and (name := node.get("name")):
            names = iter_bindings(name)
        elif node.field_name in ("parameters", "parameter") or is_loop_variable:
            names = iter_bindings(node)
        for name in names:
            is_hoisted = node.parent_or_self.type == "variable_declaration"
            kinds = {"program", *FUNCTIONS} if is_hoisted else _SCOPES
            self._scopes[next(parent for parent in node.iter_ancestors() if parent.type in kinds)][name.text] = name
            self._declared.add(name)

    def _index_export(self, statement: Node) -> None:
        exports, declaration = self._exports[statement.path], statement.get("declaration")
        if declaration:
            named = filter(None, (holder.get("name") for holder in [declaration, *declaration.children]))
            is_default = any(token.type == "default" for token in statement.raw.children)
            for name in (name for pattern in named for name in iter_bindings(pattern)):
                exports["default" if is_default else name.text] = name
        elif statement.get("value"):
            exports["default"] = _get_exported_name(statement) or statement
        elif len(statement.children) == 1 and (source := statement.get("source")):
            self._star_exports[statement.path].append(source)
        else:
            for node in statement.walk():
                if node.type in ("export_specifier", "namespace_export") and node.children:
                    exports[node.children[-1].text] = node.children[0]

    def resolve_module(self, source: Node) -> Definition:
        if path := _resolve_import_path(source, self._listing):
            return self.files[path]
        return External("", _get_package_name(source))

    def find_export(self, module: Definition, name: str, seen: frozenset[object] = frozenset()) -> Definition | None:
        if isinstance(module, External):
            return module if name == "default" else External(name, module.package)
        if (module, name) in seen:
            return None
        seen |= {(module, name)}
        if node := self._exports[module.path].get(name):
            return node if node.type == "export_statement" else self.find_definition(node, seen)
        found = [self.find_export(self.resolve_module(star), name, seen) for star in self._star_exports[module.path]]
        return min(filter(None, found), key=lambda definition: isinstance(definition, External), default=None)

    def get_exports(self, root: Node) -> list[Node]:
        found = (self.find_export(root, name) for name in self._exports[root.path])
        return [definition for definition in found if isinstance(definition, Node)]

    def find_definition(self, name: Node, seen: frozenset[object] = frozenset()) -> Definition:
        """Return the declaration of `name`, following imports and re-exports."""
        text, declared = name.text, name
        if name.parent_or_self.type not in ("export_specifier", "namespace_export") or not _find_import_source(name):
            for scope in name.iter_ancestors():
                if scope in self._scopes and text in self._scopes[scope]:
                    declared = self._scopes[scope][text]
                    break
            else:
                return External(text)
        holder = declared.parent_or_self
        if "import" not in holder.type and "export" not in holder.type:
            return declared
        source = _find_import_source(declared)
        if source is None:
            return declared
        if holder.type in ("namespace_import", "namespace_export", "import_require_clause"):
            return self.resolve_module(source)
        export_name = "default" if holder.type == "import_clause" else holder["name"].text
        return self.find_export(self.resolve_module(source), export_name, seen) or External(export_name, ".")

    def find_declarations(self, node: Node) -> list[Node]:
        """Return the declarations that `node`, a name or a member of an imported module, refers to."""
        member = node.get("property") if node.type == "member_expression" else None
        name = node["object"].unwrapped if member else node
        found: Definition | None = None
        if name.type in NAMES and name not in self._declared:
            found = self.find_definition(name)
        elif source := get_import_source(name) if name.type == "call_expression" else None:
            found = self.resolve_module(source)
        if not isinstance(found, Node):
            return []
        if found.type != "program":
            return [] if member else [found]
        if member:
            found = self.find_export(found, member.text)
            return [found] if isinstance(found, Node) else []
        return [] if node.outermost_wrapper.parent_or_self.type == "member_expression" else self.get_exports(found)

    def iter_sources(self, node: Node, should_follow: Callable[[Node], bool] = lambda name: True) -> Iterator[Node]:
        """Yield the descendants of `node` and, transitively, of the declarations and writes of the names in it."""
        pending, seen = [node], {node}
        while pending:
            for part in pending.pop().walk():
                yield part
                declarations = (name.parent_or_self for name in self.find_declarations(part))
                unvisited = {*declarations, *self.variable_writes.get(part, [])} - seen
                if unvisited and should_follow(part):
                    pending += unvisited
                    seen |= unvisited

    def is_parameter(self, name: Node) -> bool:
        declarations = self.find_declarations(name)
        return any(
            node.field_name == "parameter" or node.parent_or_self.type.endswith("_parameter") for node in declarations
        )


def _find_import_source(name: Node) -> Node | None:
    return next(filter(None, map(get_import_source, name.iter_ancestors())), None)
