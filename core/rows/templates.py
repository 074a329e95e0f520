"""Prompts: `{{field}}` placeholders, and the chat messages that a subject receives for a row."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalfleet.records.plan import Columns, Prompt
from evalfleet.rows.batch import Row
from evalfleet.rows.columns import MISSING, get_value
from evalfleet.rows.formats.base import format_columns, normalize_column, to_text

type Message = dict[str, Any]

# A name starts with a word character, so that JSON such as {{"a": 1}} is not a placeholder.
_PLACEHOLDER = re.compile(r"\\(?=\{\{)(?P<escaped>\{\{)|\{\{\s*(?P<name>\w[^{}\n]*)\}\}")


def is_message_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and isinstance(item.get("role"), str) and "content" in item for item in value)
    )


def parse_messages(text: str) -> list[Message] | None:
    """Return the chat messages of which `text` is the JSON, or None."""
    if text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return messages if is_message_list(messages := json.loads(text)) else None
    return None


def is_template(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text) or parse_messages(text))


def list_placeholders(prompt: Prompt | None) -> list[str]:
    names = (match["name"] for match in _PLACEHOLDER.finditer(prompt.text)) if prompt and prompt.is_template else ()
    return list(dict.fromkeys(name.strip() for name in names if name))


def _fill_placeholders(value: Any, get_text: Callable[[str], str]) -> Any:
    """Fill each string in `value` in one pass, so that a field's text is never read as a template."""
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda match: match["escaped"] or get_text(match["name"].strip()), value)
    if isinstance(value, dict):
        return {key: _fill_placeholders(item, get_text) for key, item in value.items()}
    return [_fill_placeholders(item, get_text) for item in value] if isinstance(value, list) else value


def _is_column(name: str, role: str, column: str | None) -> bool:
    return normalize_column(name) in (role, normalize_column(column or role))


def _get_field_text(row: Row, columns: Columns, name: str, *, is_verifier: bool) -> str:
    """Raise `ValueError` if `row` has no field `name`, or if it would show a subject the expected value."""
    if (value := get_value(row.fields, name)) is not MISSING:
        return to_text(value)
    if _is_column(name, "input", columns.input):
        return row.input
    if _is_column(name, "id", columns.id):
        return row.id
    is_expected = _is_column(name, "expected", columns.expected)
    if is_expected and is_verifier:
        return row.expected
    if is_expected or (columns.expected or "").startswith(f"{name}."):
        raise ValueError(f"{{{{{name}}}}} is the expected value, which is never sent to the subject")
    names = format_columns([*filter(None, [columns.input]), *row.fields])
    raise ValueError(f"{{{{{name}}}}} is not a field of this row, which has {names}; write \\{{{{ for literal braces")


class SubjectTemplate:
    def __init__(self, prompt: Prompt | None, columns: Columns) -> None:
        self._prompt, self._columns, self.names = prompt, columns, list_placeholders(prompt)
        self._messages = parse_messages(prompt.text) if prompt and prompt.is_template else None

    def check_row(self, row: Row) -> None:
        for name in self.names:
            _get_field_text(row, self._columns, name, is_verifier=False)

    def build_messages(self, row: Row) -> list[Message]:
        """A prompt that includes the input is the whole request. Any other precedes it, as the system prompt."""
        row_messages: list[Message] = json.loads(row.input) if row.is_chat else [{"role": "user", "content": row.input}]
        if self._prompt is None:
            return row_messages
        has_input = self._columns.input is None or any(
            _is_column(name, "input", self._columns.input) and name not in row.fields for name in self.names
        )
        messages = self._messages or [{"role": "user" if has_input else "system", "content": self._prompt.text}]
        if self._prompt.is_template:
            messages = _fill_placeholders(
                messages, lambda name: _get_field_text(row, self._columns, name, is_verifier=False)
            )
        return messages if has_input else [*messages, *row_messages]


def render_verifier_prompt(prompt: Prompt, columns: Columns, row: Row, answer: str) -> str:
    def get_text(name: str) -> str:
        return answer if name == "output" else _get_field_text(row, columns, name, is_verifier=True)

    return str(_fill_placeholders(prompt.text, get_text)) if prompt.is_template else prompt.text
