"""Replacing comments, imports or strings in source with spaces, preserving line numbers."""

import re
from collections.abc import Collection, Iterator
from typing import Literal

import tree_sitter
from pygments import lexers, token
from pygments.util import ClassNotFound

from evalfleet.graders.files import syntax_tree
from evalfleet.graders.files.contents import UnreadableError

SourcePart = Literal["comments", "imports", "strings"]
_PARTS_BY_NODE_TYPE = {
    "comment": "comments",
    "html_comment": "comments",
    "import_statement": "imports",
    "string_fragment": "strings",
    "escape_sequence": "strings",
    "regex_pattern": "strings",
    "jsx_text": "strings",
}
# Python and Go with their bracketed lists; then Java, Rust, C#, Ruby, PHP and C.
_IMPORT = re.compile(
    r"""(?mx) ^[ \t]*(?:
      (?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^()]*\)|(?:\\\n|[^\n;])+)
    | (?:pub[ \t]+)?(?:use|using)[ \t]+[\w:.\\{}*,\s]+;
    | (?:require(?:_relative)?[ \t]+|\#[ \t]*include[ \t]*)["'<][^\n;]*
    )"""
)


def blank_parts(parts: Collection[SourcePart], path: str, text: str, *, must_parse: bool) -> str:
    if not parts:
        return text
    if path.endswith(syntax_tree.SUFFIXES):
        return _blank_script_parts(parts, path, text, must_parse)
    try:
        lexer = lexers.get_lexer_for_filename(path)
    except ClassNotFound:
        return text
    pieces = (
        _replace_with_spaces(value) if _classify_token(token_type) in parts else value
        for _, token_type, value in lexer.get_tokens_unprocessed(f"{text}\n")
    )
    text = "".join(pieces)[:-1]
    return _IMPORT.sub(lambda match: _replace_with_spaces(match[0]), text) if "imports" in parts else text


def _replace_with_spaces(text: str) -> str:
    return "\n".join(" " * len(line) for line in text.split("\n"))


def _classify_token(token_type: token._TokenType) -> SourcePart | None:
    token_types = set(token_type.split())
    if token_types & {token.Comment.Preproc, token.Comment.PreprocFile}:
        return None
    if token_types & {token.Comment, token.String.Doc}:
        return "comments"
    return "strings" if token.String in token_types else None


def _blank_script_parts(parts: Collection[SourcePart], path: str, text: str, must_parse: bool) -> str:
    source = text.encode()
    root = syntax_tree.parse_raw_tree(path, source).root_node
    if must_parse and (errors := syntax_tree.find_syntax_errors(syntax_tree.Node(root, root.type, path))):
        raise UnreadableError(errors[0])
    pieces, position = [], 0
    for node in _find_part_nodes(parts, root):
        pieces += [source[position : node.start_byte].decode(), _replace_with_spaces((node.text or b"").decode())]
        position = node.end_byte
    return "".join([*pieces, source[position:].decode()])


def _find_part_nodes(parts: Collection[SourcePart], root: tree_sitter.Node) -> Iterator[tree_sitter.Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        if _PARTS_BY_NODE_TYPE.get(node.type) in parts or ("imports" in parts and _is_import(node)):
            yield node
        else:
            pending += reversed(node.named_children)


def _is_import(node: tree_sitter.Node) -> bool:
    """Whether `node` is `export ... from "x"` or `name = require("x")`."""
    if node.type == "export_statement":
        return node.child_by_field_name("source") is not None
    value = node.child_by_field_name("value") if node.type == "variable_declarator" else None
    callee = value.child_by_field_name("function") if value else None
    return callee is not None and callee.type == "identifier" and callee.text == b"require"
