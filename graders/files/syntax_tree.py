"""TypeScript and JavaScript syntax trees, without comments."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

import tree_sitter
import tree_sitter_typescript

from evalfleet.graders.files.contents import UnreadableError

SUFFIXES = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")
MAX_SOURCE_BYTES = 4 << 20
_MAX_DEPTH = 1000
_IMPORTED_TYPE = re.compile(
    rb"""(?<=typeof )import\(["'][^"'\n]+["']\)|import\(["'][^"'\n]+["']\)(?=\.[A-Z][\w.]*[<\[])"""
)
_EXPORT_ATTRIBUTES = re.compile(rb"""(\bfrom *["'][^"'\n]+["'])( *with *\{[^{}\n]*\})""")
FUNCTIONS = {
    "function_declaration",
    "generator_function_declaration",
    "function_expression",
    "generator_function",
    "arrow_function",
    "method_definition",
}
CALLS = {"call_expression", "new_expression"}
MEMBERS = {"member_expression", "subscript_expression"}
NAMES = {"identifier", "shorthand_property_identifier"}
# Node types that do not change a value, mapped to the index of the child that holds it.
WRAPPERS = {
    "parenthesized_expression": 0,
    "as_expression": 0,
    "satisfies_expression": 0,
    "non_null_expression": 0,
    "await_expression": 0,
    "type_assertion": -1,
    "sequence_expression": -1,
}


@dataclass(slots=True, eq=False, repr=False)
class Node:
    raw: tree_sitter.Node
    type: str
    path: str
    parent: Node | None = None
    field_name: str | None = None
    """The name of the parent's field that holds this node."""
    children: list[Node] = field(default_factory=list)

    def get(self, role: str) -> Node | None:
        for child in self.children:
            if child.field_name == role:
                return child
        return None

    def __getitem__(self, role: str) -> Node:
        child = self.get(role)
        if child is None:
            raise UnreadableError(f"{self.location}: does not parse")
        return child

    @property
    def parent_or_self(self) -> Node:
        """The parent, or this node if it is the root."""
        return self.parent or self

    @property
    def text(self) -> str:
        return (self.raw.text or b"").decode(errors="replace")

    @property
    def excerpt(self) -> str:
        text = " ".join((self.raw.text or b"")[:200].decode(errors="replace").split())
        return text if len(text) <= 70 else f"{text[:67]}..."

    @property
    def location(self) -> str:
        return f"{self.path}:{self.raw.start_point[0] + 1}"

    @property
    def operator(self) -> str:
        token = self.raw.child_by_field_name("operator")
        return token.type if token else ""

    @property
    def arguments(self) -> list[Node]:
        argument_list = self.get("arguments")
        return argument_list.children if argument_list and argument_list.type == "arguments" else []

    @property
    def callee(self) -> Node:
        return (self.get("constructor") or self["function"]).unwrapped

    @property
    def unwrapped(self) -> Node:
        """This node without parentheses, `await` or type assertions."""
        node = self
        while node.type in WRAPPERS and node.children:
            node = node.children[WRAPPERS[node.type]]
        return node

    @property
    def outermost_wrapper(self) -> Node:
        """The outermost wrapper of this node, or the node itself."""
        node = self
        while (parent := node.parent) and parent.type in WRAPPERS and parent.children[WRAPPERS[parent.type]] is node:
            node = parent
        return node

    def iter_ancestors(self) -> Iterator[Node]:
        node = self
        while node.parent:
            node = node.parent
            yield node

    def walk(self, enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
        """Yield this node and its descendants in source order, pruning the subtrees for which `enter` is false."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += filter(enter, reversed(node.children))


def get_method_name(call: Node) -> str:
    name = call.callee.get("property")
    return name.text if name else ""


@cache
def _load_language(jsx: bool) -> tree_sitter.Language:
    grammar = tree_sitter_typescript
    return tree_sitter.Language(grammar.language_tsx() if jsx else grammar.language_typescript())


def parse_raw_tree(path: str, source: bytes) -> tree_sitter.Tree:
    if len(source) > MAX_SOURCE_BYTES:
        raise UnreadableError(
            f"{path} is too large to parse: {len(source):,} bytes, and the limit is {MAX_SOURCE_BYTES:,}"
        )
    parser = tree_sitter.Parser(_load_language(not path.endswith("ts")))
    tree = parser.parse(source)
    return parser.parse(_rewrite_unsupported_syntax(source)) if tree.root_node.has_error else tree


def _rewrite_unsupported_syntax(source: bytes) -> bytes:
    """Rewrite valid TypeScript that the grammar lacks. None of it executes, and byte offsets are preserved."""
    source = _IMPORTED_TYPE.sub(lambda match: b"_" * len(match[0]), source)
    source = _EXPORT_ATTRIBUTES.sub(lambda match: match[1] + b" " * len(match[2]), source)
    return re.sub(rb"\babstract(?=\??:)", b"Abstract", source)


def parse_source(path: str, text: str) -> Node:
    """Return the tree of `text`, even if it is invalid. `find_syntax_errors` reports the errors."""
    tree = parse_raw_tree(path, text.encode())
    root, cursor = Node(tree.root_node, "program", path), tree.walk()
    stack = [root]
    has_next = cursor.goto_first_child()
    while has_next:
        raw = cursor.node
        if raw and raw.is_named and raw.type != "comment":
            node = Node(raw, raw.type, path, stack[-1], cursor.field_name)
            stack[-1].children.append(node)
            if cursor.goto_first_child():
                stack.append(node)
                if len(stack) > _MAX_DEPTH:
                    raise UnreadableError(f"{node.location}: nested too deeply to check (over {_MAX_DEPTH:,} levels)")
                continue
        while not (has_next := cursor.goto_next_sibling()) and cursor.goto_parent():
            stack.pop()
    return root


def find_syntax_errors(root: Node) -> list[str]:
    errors, pending = [], [root.raw]
    while pending:
        raw = pending.pop()
        if (raw.is_error or raw.is_missing) and _is_newer_than_grammar(raw):
            continue
        if raw.is_error or raw.is_missing:
            excerpt = " ".join((raw.text or b"")[:60].decode(errors="replace").split())
            cause = f"missing `{raw.type}`" if raw.is_missing else f"syntax error at `{excerpt}`"
            errors.append(f"{root.path}:{raw.start_point[0] + 1}: does not parse: {cause}")
        elif raw.has_error:
            pending += reversed(raw.children)
    return errors


def _is_newer_than_grammar(error: tree_sitter.Node) -> bool:
    """`export type * from`, `<in out T>`, and the type argument of a template's tag, none of which runs."""
    if error.is_missing:
        return error.type == "!"
    parent = error.parent.type if error.parent else ""
    return parent in ("type_parameters", "type_parameter") or (parent, error.text) == ("export_statement", b"type")


def get_tokens(node: Node) -> tuple[bytes, ...]:
    """Return the tokens of `node`, ignoring whitespace, comments, separators and quote style."""
    result, pending = [], [node.raw]
    while pending:
        raw = pending.pop()
        if raw.child_count:
            # Record the structure, which a line break alone can change (after `return`).
            result.append(b"(%d" % raw.kind_id)
            pending += reversed(raw.children)
        elif raw.type not in ("comment", ";", ",", '"', "'"):
            result.append(raw.text or b"")
    return tuple(result)
