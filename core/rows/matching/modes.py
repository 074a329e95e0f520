"""The modes of --match, applied to a row's expected value or its assertions."""

import json
import re
import time
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

lazy import regex

from evalfleet.records.plan import Match
from evalfleet.records.verdict import NoVerdictError, Verdict
from evalfleet.rows.batch import Assertion, Row
from evalfleet.rows.reasoning import REASONING_TAG, extract_answer
lazy from evalfleet.rows.matching import numbers
lazy from evalfleet.rows.matching.ranking import parse_literal, parse_relevance, verify_ranking

_CODE_FENCE = re.compile(r"```[A-Za-z]*(.*)```", re.DOTALL)
_REGEX_TIMEOUT_SECONDS = 2
_MAX_JSON_CANDIDATES, _MAX_LISTED_ALTERNATIVES = 1000, 5


def _list_alternatives(match: Match, row: Row) -> list[str]:
    """Return the expected values of which any one passes."""
    if match in ("json", "rank") or row.is_list is False or not row.expected.lstrip().startswith("["):
        return [row.expected]
    items = parse_literal(row.expected)  # pandas writes a list to a table as Python, not JSON
    # In a table, [1, 2] may be the literal answer, an interval or a character class.
    is_text_list = isinstance(items, list) and bool(items) and all(isinstance(item, str) for item in items)
    if isinstance(items, list) and (row.is_list or is_text_list or match == "number"):
        return [
            item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str)
            for item in items
            if item is not None
        ]
    return [row.expected]


def get_expected_value_error(match: Match, row: Row) -> str | None:
    """Return a message if `row` would match no output or every output, or cannot be graded by `match`."""
    if row.assertions:
        errors = (_get_assertion_error(match, assertion) for assertion in row.assertions)
    elif alternatives := _list_alternatives(match, row):
        errors = (_get_value_error(match, expected) for expected in alternatives)
    else:
        return "`expected` is an empty list, which no output can match"
    return next(filter(None, errors), None)


def _get_value_error(match: Match, expected: str) -> str | None:
    expected = expected.strip()
    if match != "exact" and not expected:
        return f"`expected` is empty, which --match {match} cannot use"
    if match == "rank" and not parse_relevance(expected):
        return f"`expected` is {_quote_text(expected)}, which is not a name, a JSON list of names or {{name: grade}}"
    if match == "number" and numbers.extract_expected_number(expected) is None:
        return f"`expected` is {_quote_text(expected)}, which is not a number such as 1234.5; see also --match math"
    if match == "math" and numbers.extract_expected_expression(expected) is None:
        return f"`expected` is {_quote_text(expected)}, which is not one expression and has no \\boxed{{}} answer"
    if match == "json" and expected[0] in "{[" and isinstance(_parse_json(expected), str):
        return "`expected` is not valid JSON"
    if match == "regex":
        try:
            regex.compile(expected)
        except regex.error as error:
            return f"`expected` is not a regular expression: {error}"
    return None


def _get_assertion_error(match: Match, assertion: Assertion) -> str | None:
    kind = assertion.type.removeprefix("not-")
    if not kind:
        return _get_value_error(match, assertion.values[0])
    # The value of `is-json` is a schema, which is not checked.
    if kind not in _ASSERTIONS or bool(assertion.values) == (kind in ("is-json", "contains-json")):
        return f"--match cannot evaluate the assertion {_quote_text(str(assertion))}; use --verifier-model"
    return _get_value_error("regex", assertion.values[0]) if kind == "regex" else None


def _normalize_text(text: str) -> str:
    # Composed and decomposed accents must compare equal.
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def match_output(match: Match, row: Row, output: str) -> Verdict:
    """Grade the final answer in `output`. Raise `NoVerdictError` if the comparison cannot finish."""
    # An expected value that contains a reasoning tag tests the reasoning's format.
    answer = output if REASONING_TAG.search(row.expected) else extract_answer(output)
    if match == "rank":
        return verify_ranking(*(unicodedata.normalize("NFC", text) for text in (row.expected, answer)))
    answer = _normalize_text(answer)
    if row.assertions:
        failed = "; ".join(str(item) for item in row.assertions if not _evaluate_assertion(match, item, answer))
        return Verdict(not failed, failed and f"expected {_quote_text(failed)}, got {_quote_text(answer)}")
    is_match, description = _MATCHERS[match]
    alternatives = list(map(_normalize_text, _list_alternatives(match, row)))
    if any(is_match(expected, answer) for expected in alternatives):
        return Verdict(True)
    listed, actual = alternatives[:_MAX_LISTED_ALTERNATIVES], _quote_text(answer)
    if match in ("number", "math") and listed:
        pairs = [_extract_values(match, expected, answer) for expected in listed]
        listed, actual = (
            [numbers.format_value(pair[0]) for pair in pairs],
            f"{numbers.format_value(pairs[0][1])} in {actual}",
        )
    else:
        listed = list(map(_quote_text, listed))
    expectation = " or ".join([*listed, "..."] if len(alternatives) > len(listed) else listed)
    actual = "only reasoning" if output.strip() and not answer else actual
    return Verdict(False, f"expected {description}{expectation}, got {actual}")


def _extract_values(match: Match, expected: str, answer: str) -> tuple[numbers.Value | None, numbers.Value | None]:
    if match == "math":
        return numbers.extract_expected_expression(expected), numbers.extract_expression(answer)
    return numbers.extract_value(expected), numbers.extract_value(answer)


def _evaluate_assertion(match: Match, assertion: Assertion, answer: str) -> bool:
    kind, values = assertion.type.removeprefix("not-"), list(map(_normalize_text, assertion.values)) or [""]
    is_match = _ASSERTIONS[kind] if kind else _MATCHERS[match][0]
    holds = (any if kind.endswith("-any") else all)(is_match(value, answer) for value in values)
    return holds != assertion.type.startswith("not-")


def _quote_text(text: str) -> str:
    return json.dumps(text if len(text) <= 100 else f"{text[:60]} ... {text[-35:]}", ensure_ascii=False)


def _has_regex_match(expected: str, output: str) -> bool:
    # The library's timeout is wall-clock time, so retry until the search has had that much CPU time.
    deadline = time.thread_time() + _REGEX_TIMEOUT_SECONDS
    while time.thread_time() < deadline:
        with suppress(TimeoutError):
            return regex.search(expected, output, timeout=_REGEX_TIMEOUT_SECONDS) is not None
    raise NoVerdictError(f"the regex {_quote_text(expected)} timed out after {_REGEX_TIMEOUT_SECONDS}s")


def _parse_json(text: str) -> Any:
    """Return the JSON value of `text`, or `text` itself if it is not JSON."""
    try:
        return json.loads(text, parse_float=Decimal)
    except ValueError, RecursionError, ArithmeticError:
        return text


def _is_same_json(expected: str, output: str) -> bool:
    fence = _CODE_FENCE.fullmatch(output)
    pairs = [(_parse_json(expected), _parse_json(fence[1].strip() if fence else output))]
    for target, actual in pairs:
        if isinstance(target, dict) and isinstance(actual, dict) and target.keys() == actual.keys():
            pairs += [(value, actual[key]) for key, value in target.items()]
        elif isinstance(target, list) and isinstance(actual, list) and len(target) == len(actual):
            pairs += zip(target, actual, strict=True)
        elif target != actual or isinstance(target, bool) != isinstance(actual, bool):  # in Python, True == 1
            return False
    return True


def _is_json(text: str) -> bool:
    return _parse_json(text) is not text


def _contains_json(text: str) -> bool:
    for start in islice(re.finditer(r"[{\[]", text), _MAX_JSON_CANDIDATES):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, start.start()) is not None
    return False


_MATCHERS: dict[str, tuple[Callable[[str, str], bool], str]] = {
    "exact": (lambda expected, answer: expected == answer, ""),
    "contains": (lambda expected, answer: expected in answer, "text that contains "),
    "regex": (_has_regex_match, "a match for "),
    "number": (lambda expected, answer: numbers.are_equal(*_extract_values("number", expected, answer)), ""),
    "math": (lambda expected, answer: numbers.are_equal(*_extract_values("math", expected, answer)), ""),
    "json": (_is_same_json, "the JSON "),
}
_ASSERTIONS: dict[str, Callable[[str, str], bool]] = {
    "equals": _MATCHERS["exact"][0],
    "equals-json": _is_same_json,
    "regex": _has_regex_match,
    "starts-with": lambda value, answer: answer.startswith(value),
    "is-json": lambda _, answer: _is_json(answer),
    "contains-json": lambda _, answer: _contains_json(answer),
    **dict.fromkeys(("contains", "contains-all", "contains-any"), _MATCHERS["contains"][0]),
    **dict.fromkeys(
        ("icontains", "icontains-all", "icontains-any"), lambda value, answer: value.casefold() in answer.casefold()
    ),
}
