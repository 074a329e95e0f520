"""--match rank: parsing a ranked list and finding the ranks of the expected items."""

import ast
import json
import re
import warnings
from contextlib import suppress
from math import inf
from typing import Any

from evalfleet.records.base import Signals
from evalfleet.records.verdict import NoVerdictError, Verdict
from evalfleet.rows.journal import RANK_SIGNAL_PREFIX

# Lower case without underscores, so that `doc_id`, `docId` and `_id` all match.
_NAME_KEYS = (
    *("id", "docid", "documentid", "path", "filepath", "slug", "href", "url", "uri", "link", "route"),
    *("file", "filename", "page", "source", "doc", "document", "key", "name", "title"),
)
_CONTAINER_KEYS = ("document", "doc", "page", "item", "metadata", "payload", "source")
_LIST_KEYS = ("results", "result", "hits", "ranking", "ranked", "ids", "items", "documents", "docs", "matches", "pages")
_CODE_FENCE = re.compile(r"^```[A-Za-z]*[ \t]*\r?\n(.*)^```", re.DOTALL | re.MULTILINE)
_NUMBERED = re.compile(r"(?:#+ |\*\*)?(?:#?\d+[.):]|\[\d+\]|#\d+)\s+")
_BULLET = re.compile(r"[-*\u2022]\s+")
_LABELLED = re.compile(rf"\W*({'|'.join(_NAME_KEYS)}|doc_id)\W{{0,2}}:\W{{0,2}}\s(.+)", re.IGNORECASE)
_LINK = re.compile(r"(?<![^\s(<`])(?:https?:/)?/[^\s)>`]+|(?<=\]\()[^\s)]+")
_URL_PATH = re.compile(r"(?:https?://[^/]+)?(/[^?#]*)")
_HEADING = re.compile(r"#+ ")
_JSON_START = re.compile(r"""^(\{|\[\s*(["'{\[(\]]|[\d.]+\s*[,\]]))""", re.MULTILINE)
_SCORE = r"[(\[]?(?:score[:= ]{1,2})?-?\d+\.\d+[)\]]?"
_SCORED = re.compile(rf"{_SCORE}[\s,:]{{1,20}}(.+)|(.+?)[\s,:]{{1,20}}{_SCORE}")
# A path or slug followed by a description. A plain word is excluded: it may start a title, as in "Routing: basics".
_DESCRIBED = re.compile(r"(?=\S*\w[-_/.]\w)(\S+?)(?::| [-\u2013\u2014|]) .*")
_MAX_LINE_LENGTH, _MAX_LITERAL_LENGTH = 2000, 200_000


def parse_literal(text: str) -> Any:
    """Parse `text` as a JSON or Python list or dict. Return any other text stripped."""
    if (text := text.strip()).startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)
            if len(text) <= _MAX_LITERAL_LENGTH and isinstance(value := ast.literal_eval(text), list | dict):
                return value
    return text


def _parse_ranking(output: str) -> list[list[str]]:
    """Return the names of each item in `output`, in rank order. An item's preferred name is first."""
    parsed = parse_literal(output)
    parsed = _extract_list(parsed) if isinstance(parsed, str) else parsed
    for _ in range(3):  # as in {"data": {"hits": {"hits": [...]}}}
        parsed = _find_list(parsed) if isinstance(parsed, dict) else parsed
        parsed = parse_literal(parsed) if isinstance(parsed, str) else parsed
    if not isinstance(parsed, str | list):
        return []
    items = _split_items(parsed) if isinstance(parsed, str) else _drop_heading(parsed)
    if len(items) == 1 and isinstance(items[0], list) and all(isinstance(item, str | dict) for item in items[0]):
        items = items[0]  # the results of a one-query batch
    # A trailing number may be a version, as in "Python 3.12". It is a score only if every item has one.
    has_scores = all(isinstance(item, str) and _SCORED.fullmatch(_split_lines(item)[0]) for item in items)
    return [_get_item_names(item, has_scores and isinstance(parsed, str)) for item in items]


def _extract_list(text: str) -> Any:
    """Return the only fenced block, or the JSON after leading text, unless a list marker precedes it."""
    if text.count("```") == 2 and (match := _CODE_FENCE.search(text)):
        inner = parse_literal(match[1])
    elif not (match := _JSON_START.search(text)) or not _has_items(inner := parse_literal(text[match.start() :])):
        return text
    leading_lines = text[: match.start()].splitlines()
    return text if any(_NUMBERED.match(line) or _BULLET.match(line) for line in leading_lines) else inner


def _has_items(value: Any) -> bool:
    """Return whether `value` can be a ranked list, unlike a trailer such as {"seconds": 0.1}."""
    return any(isinstance(part, list | dict) for part in (value.values() if isinstance(value, dict) else [value]))


def _find_list(fields: dict[Any, Any]) -> Any:
    normalized = _normalize_keys(fields)
    for key in (*_LIST_KEYS, "data"):
        if isinstance(normalized.get(key), list | dict | str):
            return normalized[key]
    if _get_field_names(fields):
        return [fields]
    if fields and all(_is_number(value) for value in fields.values()):
        # {document: score}. Ties are in descending order of name, as in trec_eval.
        return [{"id": str(name)} for name in sorted(fields, key=lambda name: (fields[name], str(name)), reverse=True)]
    if len(lists := [value for value in fields.values() if isinstance(value, list)]) == 1:
        return lists[0]
    return [fields] if lists or any(isinstance(value, float) for value in fields.values()) else []


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -inf < value < inf


def _normalize_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lower().replace("_", ""): value for key, value in fields.items()}


def _get_field_names(fields: dict[Any, Any]) -> list[str]:
    normalized = _normalize_keys(fields)
    return [str(normalized[key]) for key in _NAME_KEYS if isinstance(normalized.get(key), str | int)]


def _split_items(text: str) -> list[str]:
    """Split `text` at list markers if it has any, otherwise into records or lines."""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    marker = next((marker for marker in (_NUMBERED, _BULLET) if any(map(marker.match, lines))), None)
    if marker is None:
        parts = lines[0].split(",") if len(lines) == 1 and not lines[0].startswith(("{", "[")) else []
        if parts and all(len(part.split()) == 1 for part in parts):
            return parts
        return _split_records(lines) or _drop_heading(lines)
    items: list[list[str]] = []
    for line in lines:
        if match := marker.match(line):
            items.append([line[match.end() :]])
        elif items:
            items[-1].append(line)
    return ["\n".join(item) for item in items]


def _split_records(lines: list[str]) -> list[str]:
    """Group labelled lines such as `URL: ...` into items. An item starts at a heading or a repeated label."""
    labels = [(match := _LABELLED.fullmatch(line[:_MAX_LINE_LENGTH])) and match[1].lower() for line in lines]
    if sum(map(bool, labels)) < (1 if any(map(_HEADING.match, lines)) else 2):
        return []
    is_indented = all(line[0].isspace() for line, label in zip(lines, labels, strict=True) if label)
    items: list[tuple[set[str], list[str]]] = []
    for line, field_label in zip(lines, labels, strict=True):
        label = field_label or ("/" if _LINK.fullmatch(line) else None)
        is_heading = _HEADING.match(line) or (is_indented and not line[0].isspace())
        if is_heading or (label and (not items or label in items[-1][0])):
            items.append((set(), []))
        if items:
            items[-1][0].update([label] if label else [])
            items[-1][1].append(line.lstrip("# "))
    return ["\n".join(item_lines) for item_labels, item_lines in items if item_labels]


def _drop_heading(items: list[Any]) -> list[Any]:
    return items[1:] if items and isinstance(items[0], str) and re.fullmatch(r".*:\s*", items[0]) else items


def _get_item_names(item: Any, has_scores: bool) -> list[str]:
    item = parse_literal(item) if isinstance(item, str) else item
    if isinstance(item, list | tuple):  # a name and a score, in either order
        item = next((part for part in item if not isinstance(part, float)), "")
    if isinstance(item, dict):
        containers = [value for value in map(_normalize_keys(item).get, _CONTAINER_KEYS) if isinstance(value, dict)]
        names = [name for fields in (item, *containers) for name in _get_field_names(fields)]
        # Keep only the first number: a second, such as a page, could equal another item's id.
        numbers = [name for name in names if name.isdigit()]
        names = [name for name in names if not name.isdigit() or name == numbers[0]]
    else:
        names = _get_text_names(str(item), has_scores)
    names = [name.strip().encode(errors="replace").decode() for name in names]
    return names + [match[1] for name in names if (match := _URL_PATH.match(name))]


def _split_lines(text: str) -> list[str]:
    return [line.strip()[:_MAX_LINE_LENGTH] for line in text.strip().splitlines()] or [""]


def _get_text_names(text: str, has_scores: bool) -> list[str]:
    """Return the names in the first line and the labelled lines. A link in a summary is not a name."""
    first, *rest = _split_lines(text)
    labelled = [match[2] for line in [first, *rest] if (match := _LABELLED.fullmatch(line))]
    links = [line for line in rest if _LINK.fullmatch(line)]
    cells = first.split("\t")
    name = next((cell for cell in cells if not re.fullmatch(r"[\d.]+", cell)), first)
    if has_scores and (match := _SCORED.fullmatch(name)):
        name = match[1] or match[2]
    if described := _DESCRIBED.fullmatch(name):
        name = described[1]
    return [*labelled, *links, cells[0], name.strip("*`\"'"), *_LINK.findall(first)[:1]]


def parse_relevance(expected: str) -> dict[str, float]:
    """Return the grade of each relevant item, or an empty dict if `expected` is invalid.

    `expected` is one name, a list of names, or {name: grade}.
    """
    parsed = parse_literal(expected)
    if isinstance(parsed, dict):
        is_valid = all(map(_is_number, parsed.values()))
        return {str(name).strip(): grade for name, grade in parsed.items() if is_valid and grade > 0}
    if isinstance(parsed, str) and re.match(r"""\[[^\]]*[,"']""", parsed):  # a malformed list, unlike `[slug].tsx`
        return {}
    items = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(item, str | int | float) for item in items):
        return {}
    return dict.fromkeys(filter(None, (str(item).strip() for item in items)), 1)


def verify_ranking(expected: str, output: str) -> Verdict:
    """Pass if an expected item ranks first. Raise `NoVerdictError` if no item in `output` has a name."""
    expected_names, ranking = list(parse_relevance(expected)), _parse_ranking(output)
    if output.strip() in expected_names:  # a single item, in any format
        ranking = [[output.strip()]]
    if ranking and not any(ranking):
        raise NoVerdictError(f"no item of the list has an id, path, url or title: {output.strip()[:200]}")
    ranks = {name: rank for rank, names in reversed(list(enumerate(ranking, 1))) for name in names}
    signals: Signals = {RANK_SIGNAL_PREFIX + item: ranks.get(item) for item in expected_names}
    best_rank = min((ranks[item] for item in expected_names if item in ranks), default=None)
    if best_rank == 1:
        return Verdict(True, signals=signals)
    first_name = (ranking[0] or ["an item with no id, path, url or title"])[0][:120] if ranking else None
    position = f"is ranked {best_rank}" if best_rank else "is not in the list"
    explanation = f"{first_name} came first" if ranking else "the list is empty"
    if not best_rank and any(part.strip() in ranks for item in expected_names for part in re.split("[,;|\n]", item)):
        explanation += "; if `expected` is several items, write it as a JSON list"
    return Verdict(False, f"{' or '.join(expected_names)[:120]} {position}; {explanation}", signals)
