"""Rendering of report blocks as GitHub Flavored Markdown."""

import html
import re
from collections.abc import Iterable

from evalfleet.reports.formats.document import Banner, Block, BulletList, Heading, Table, Verbatim
from evalfleet.text import sanitize_text

_TOKEN = re.compile(r"(?P<command>`evalfleet [\w ./:=-]+`)|(?P<word>[^\s`|\\<>\[\]()]+)|\S")
# GitHub turns these into links, mentions, references and emoji even when escaped, except in code spans.
_AUTOLINK = re.compile(r"://|www\.|(?<![a-z0-9])@|@[\w-]*\.|(?:#|\bgh-)\d|(?<![a-z0-9]):[\w+-]+:", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_OR_RULE = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+]))")


def render_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_render_block, blocks)) + "\n"


def _render_block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_escape_text(text)}"
        case Table(columns, rows):
            lines = [map(_escape_text, columns), ["---"] * len(columns), *(map(_escape_text, row) for row in rows)]
            return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        case BulletList(items):
            return "\n".join(f"- {_escape_paragraph(item)}" for item in items)
        case Verbatim(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", sanitize_text(text)))])
            return f"{fence}\n{sanitize_text(text)}\n{fence}"
        case Banner(text):
            return f"**{_escape_text(text)}**"
        case _:
            return _escape_paragraph(block)


def _escape_paragraph(text: str) -> str:
    return _LIST_OR_RULE.sub(r"\1\\", _escape_text(text))


def _escape_text(text: str) -> str:
    return _TOKEN.sub(_escape_token, " ".join(sanitize_text(text).split()))


def _escape_token(token: re.Match[str]) -> str:
    if token["command"]:
        return token[0]
    if token["word"] and _AUTOLINK.search(token[0]):
        return f"`{token[0]}`"
    return html.escape(_MARKUP.sub(r"\\\g<0>", token[0]), quote=False)
