"""promptfoo's test files: `vars` with `assert`, and the `__expected` columns of a table."""

import csv
import re
from typing import Any

from evalfleet.rows.batch import Assertion
from evalfleet.rows.formats.base import to_text

EXPECTED_COLUMN = re.compile(r"__expected\d*")
_VARIABLE = re.compile(r"\{\{\s*(\w[^{}\n]*)\}\}")
# A cell that starts with none of these types is a plain expected value.
_CELL = re.compile(
    r"(?P<type>(?:not-)?(?:equals|regex|starts-with|i?contains(?:-\w+)?|is-[a-z-]+|fn|eval|javascript|python|ruby|file"
    r"|grade|llm-rubric|g-eval|similar|factuality|model-graded-[a-z]+|answer-relevance|context-[a-z]+|classifier"
    r"|moderation|levenshtein|rouge-n|bleu|gleu|meteor|perplexity(?:-score)?|cost|latency|webhook|word-count"
    r"|finish-reason|select-best))(?:\([\d.]+\))?(?::(?P<value>.*)|(?<=-json)|(?<=-xml)|(?<=-sql)|(?<=-html)"
    r"|(?<=-refusal)|(?<=-call)|(?<=\)))",
    re.DOTALL,
)


def is_test_case(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("vars"), dict) and "input" not in fields


def flatten_test_case(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that a table would have for this test case. Raise `ValueError` for unsupported features."""
    for name, value in fields["vars"].items():
        if isinstance(value, str) and value.startswith("file://"):
            raise ValueError(f"`vars.{name}` refers to {value}; put that file's text in the value")
    metadata = {f"__{name}": value for name, value in fields.items() if name not in ("vars", "assert")}
    return {**fields["vars"], **metadata, **({"__expected": fields["assert"]} if fields.get("assert") else {})}


def parse_assertions(fields: dict[str, Any]) -> list[Assertion]:
    """Raise `ValueError` if the test has an option that would change the prompt or the output."""
    if options := [name for name in ("__prefix", "__suffix", "__options", "__providerOutput") if fields.get(name)]:
        raise ValueError(f"promptfoo's `{options[0].removeprefix('__')}` is not supported; remove it")
    cells = (cell for name, cell in fields.items() if EXPECTED_COLUMN.fullmatch(name))
    items = (item for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
    assertions = [_fill_variables(_parse_assertion(item), fields) for item in items if to_text(item).strip()]
    if threshold := to_text(fields.get("__threshold")).strip():
        assertions.append(Assertion("minimum share of these assertions that must hold", [threshold]))
    return assertions


def _fill_variables(assertion: Assertion, fields: dict[str, Any]) -> Assertion:
    def get_text(match: re.Match[str]) -> str:
        if (name := match[1].strip()) not in fields:
            raise ValueError(f"{match[0]} in an assertion is not a variable of this test")
        return to_text(fields[name])

    return Assertion(assertion.type, [_VARIABLE.sub(get_text, value) for value in assertion.values])


def _parse_assertion(item: Any) -> Assertion:
    if isinstance(item, dict):
        kind, value = to_text(item.get("type")), item.get("value")
        if not kind or "transform" in item or "assert" in item:
            return Assertion("custom", [to_text(item)])
        if kind.endswith("equals") and isinstance(value, list | dict):
            return Assertion(kind.replace("equals", "equals-json"), [to_text(value)])
        values = [] if value is None else list(map(to_text, value if isinstance(value, list) else [value]))
        return Assertion(kind, values)
    if not (match := _CELL.fullmatch(to_text(item).strip())):
        return Assertion("", [to_text(item)])
    kind, text = match["type"], (match["value"] or "").strip()
    parts = (
        next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True, escapechar="\\"))
        if kind.endswith(("-any", "-all"))
        else [text]
    )
    return Assertion(kind, [part.strip() for part in parts if part.strip()])
