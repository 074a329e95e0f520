"""Detecting unexecuted checks in a script whose callee exited the process."""

import ast
import re
from collections.abc import Iterator

from evalfleet.graders.files import syntax_tree
from evalfleet.graders.files.contents import UnreadableError

_ASSERTION = re.compile(r"\b(assert\w*|raise|throw)\b")
_NO_CHECK = re.compile(r"(print|console\.\w+|(sys\.|process\.)?exit(?=\(0?\)))\(|pass$|return;?$")
_SCRIPT_LOOPS = {"for_statement", "for_in_statement", "while_statement", "do_statement"}


def has_pending_checks(path: str, source: str, line: int, callee: str, *, assertions_only: bool) -> bool:
    """Whether the function of `source` that is calling `callee` at `line` has statements left that check something.

    `line` 0 means that the script has not started. With `assertions_only`, other statements are not checks.
    """
    is_script = path.endswith(syntax_tree.SUFFIXES)
    try:
        statements = list(
            _list_remaining_script(path, source, line) if is_script else _list_remaining_python(source, line, callee)
        )
    except SyntaxError, ValueError, RecursionError, UnreadableError:
        return False
    if assertions_only:
        return any(map(_ASSERTION.search, statements))
    return not all(map(_NO_CHECK.match, statements))


def _list_remaining_python(source: str, line: int, callee: str) -> Iterator[str]:
    """Yield the statements that would still run in the scope at `line`, including one that awaits a value."""
    remaining: list[ast.stmt] = []
    node: ast.AST = ast.parse(source)
    while match := _find_python_statement(node, line):
        statement, following = match
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            remaining = []
        elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
            remaining.append(node)
        elif isinstance(node, ast.Try) and statement in node.body:
            remaining += node.orelse
        remaining += following
        node = statement
    if isinstance(node, ast.stmt) and _uses_python_result(node, callee):
        remaining.append(node)
    return map(ast.unparse, remaining)


def _find_python_statement(node: ast.AST, line: int) -> tuple[ast.stmt, list[ast.stmt]] | None:
    """Return the child statement of `node` that spans `line`, and the statements after it in its block."""
    for owner in node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()):
        for field in "body", "orelse", "finalbody":
            block = getattr(owner, field, [])
            for index, statement in enumerate(block):
                if statement.lineno <= line <= statement.end_lineno:
                    return statement, block[index + 1 :]
    return None


def _uses_python_result(statement: ast.stmt, callee: str) -> bool:
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Return() | ast.Assign():
            return False
        case ast.Expr(ast.Call() as call) | ast.Raise(ast.Call() as call):
            if ast.unparse(call.func).rpartition(".")[2] in ("exit", "SystemExit", "print", "run"):
                return False
            calls = (node for node in ast.walk(call) if isinstance(node, ast.Call) and node is not call)
            return any(ast.unparse(node.func).rpartition(".")[2] == callee for node in calls)
    return True


def _list_remaining_script(path: str, source: str, line: int) -> Iterator[str]:
    root = syntax_tree.parse_source(path, source)
    if not line:
        yield from (child.text for child in root.children if child.type != "import_statement")
        return
    statements = (node for node in root.walk() if node.parent and node.parent.type in ("program", "statement_block"))
    spanning = [node for node in statements if node.raw.start_point[0] < line <= node.raw.end_point[0] + 1]
    if not spanning:
        return
    # Of several statements on one line, assume the first; of nested ones, the innermost.
    current = spanning[0]
    for node in spanning[1:]:
        if current in node.iter_ancestors() and node.raw.start_point[0] > current.raw.start_point[0]:
            current = node
    if current.type == "if_statement" or _ASSERTION.search(current.text):
        yield current.text
    for node in current, *current.iter_ancestors():
        if node.type in syntax_tree.FUNCTIONS:
            return
        if node.type in _SCRIPT_LOOPS:
            yield node.text
        if node.parent and node.parent.type in ("program", "statement_block"):
            yield from (sibling.text for sibling in node.parent.children[node.parent.children.index(node) + 1 :])
