"""Parsing of a generated or handwritten results.json or verdicts.jsonl into `Results` for comparison."""

import codecs
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, TextIO

from pydantic import ValidationError

from evalfleet.compressed_sequence import CompressedSequence, iter_sorted
from evalfleet.errors import CorruptDataError, UsageError
from evalfleet.records.base import FORMAT, Status, decode_record, get_utc_now
from evalfleet.records.plan import Arm
from evalfleet.records.results import CaseDigest, CaseResult, Results
from evalfleet.records.task import FULL
from evalfleet.reports.analysis.diff import VERDICTS_KIND

_FORMAT_HINT = 'pass a results.json, or a verdicts.jsonl with one {"id": ..., "pass": true} per line'
_DIGEST_KEYS = ("input_digest", "grader_digest")
_COUNT_KEYS = ("passed", "failed", "errors")
# Numbers are decoded as strings, so that the ids 7 and "7" are equal and 1.10 differs from 1.1.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
# Concatenated files may contain a byte-order mark at each boundary.
_CONTENT = re.compile(r"[^\s\ufeff]")
# Selects the memory-efficient decoder for a file that evalfleet wrote. Either decoder gives the same results.
_COMPACT_RESULTS_MARKER = b',"cases":['


@dataclass(slots=True)
class _VerdictLine:
    line: int
    id: str
    status: Status
    input_digest: str
    grader_digest: str
    arm: str


@dataclass(slots=True)
class _ParsedCase:
    line: int
    result: CaseResult
    input_digest: str = ""
    grader_digest: str = ""
    arm: str = ""


def _convert_verdicts(path: Path, documents: Iterable[tuple[int, Any]]) -> dict[str, Any]:
    """Convert `documents`, pairs of line number and JSON value, to the keys of a results.json."""
    get_key = attrgetter("id", "arm")
    by_id = groupby(iter_sorted(_VerdictLine, _parse_verdicts(path, documents), get_key), get_key)
    merged = (_merge_verdicts(path, group) for _, group in by_id)
    cases = CompressedSequence(_ParsedCase, iter_sorted(_ParsedCase, merged, attrgetter("line")))
    graders = {"*": next(iter(cases)).grader_digest}
    if any(case.grader_digest != graders["*"] for case in cases):
        graders = {case.result.id: case.grader_digest for case in cases}
    arms: dict[str, CompressedSequence[CaseResult]] = defaultdict(lambda: CompressedSequence(CaseResult))
    for case in cases:
        arms[case.arm].append(case.result)
    first_arm = next(iter(arms))
    return {
        "kind": VERDICTS_KIND,
        "arms": [
            {"label": name or path.name, "name": name or None, "cases": results} for name, results in arms.items()
        ],
        "input_digests": CompressedSequence(
            CaseDigest,
            ((case.result.id, case.input_digest) for case in cases if case.input_digest and case.arm == first_arm),
        ),
        "grader_digests": {case: digest for case, digest in graders.items() if digest},
    }


def _parse_verdicts(path: Path, documents: Iterable[tuple[int, Any]]) -> Iterator[_VerdictLine]:
    has_pass_key = False
    for lineno, parsed in documents:
        fields = {key.strip().lower(): value for key, value in parsed.items()} if isinstance(parsed, dict) else {}
        if not isinstance(fields.get("id"), str) or not fields["id"].strip():
            raise UsageError(f'{path}:{lineno}: no "id"; {_FORMAT_HINT}')
        if fields.get("format", str(FORMAT)) != str(FORMAT):
            raise UsageError(
                f"{path}:{lineno}: this evalfleet reads format {FORMAT}, not {fields['format']}; upgrade it"
            )
        has_pass_key |= "pass" in fields
        passed = None if fields.get("status") == "error" else fields.get("pass")
        status: Status = "pass" if passed is True else "fail" if passed is False else "error"
        name, *digests = (_normalize_text(fields.get(key)) for key in ("id", *_DIGEST_KEYS, "arm"))
        yield _VerdictLine(lineno, name, status, *digests)
    if not has_pass_key:
        raise UsageError(f'{path} holds no verdicts: no line has a "pass"; {_FORMAT_HINT}')


def _normalize_text(value: object) -> str:
    """Return `value` stripped and with lone surrogates escaped, or "" if it is not a string."""
    return value.strip().encode(errors="backslashreplace").decode() if isinstance(value, str) else ""


def _merge_verdicts(path: Path, verdicts: Iterator[_VerdictLine]) -> _ParsedCase:
    first = next(verdicts)
    case = _ParsedCase(first.line, CaseResult(first.id), arm=first.arm)
    for verdict in chain([first], verdicts):
        case.result.add_status(verdict.status)
        for key in _DIGEST_KEYS:
            if digest := getattr(verdict, key):
                if getattr(case, key) not in ("", digest):
                    message = f"'{first.id}' has a different {key} on an earlier line; the file mixes two runs"
                    raise UsageError(f"{path}:{verdict.line}: {message}")
                setattr(case, key, digest)
    return case


def read_comparable(path: Path) -> Results:
    """Read the results or verdicts at `path`. Raise `UsageError` with the location of any invalid content."""
    try:
        with path.open("rb") as data, io.TextIOWrapper(data, "utf-8-sig") as file:
            if _COMPACT_RESULTS_MARKER in data.peek():
                return _recompute_totals(path, _decode_results(path, data.read().removeprefix(codecs.BOM_UTF8)))
            return _recompute_totals(path, _parse_documents(path, _iter_documents(file)))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: broken JSON ({error.msg}); {_FORMAT_HINT}") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply; {_FORMAT_HINT}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def _decode_results(path: Path, data: bytes) -> Results:
    try:
        return decode_record(Results, data, str(path))
    except CorruptDataError:  # The lenient parser accepts an edited file, or reports the location of the error.
        return _parse_documents(path, _iter_multiline_documents(data.decode()))


def _iter_documents(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line number. The file is buffered only if a value spans lines."""
    for lineno, line in enumerate(file, 1):
        try:
            yield lineno, _DECODER.decode(line)
        except json.JSONDecodeError:
            if _CONTENT.search(line):
                yield from _iter_multiline_documents("\n" * (lineno - 1) + line + file.read())


def _iter_multiline_documents(text: str) -> Iterator[tuple[int, Any]]:
    line, scanned_offset, end = 1, 0, 0
    while start := _CONTENT.search(text, end):
        line, scanned_offset = line + text.count("\n", scanned_offset, start.start()), start.start()
        document, end = _DECODER.raw_decode(text, scanned_offset)
        yield line, document


def _parse_documents(path: Path, documents: Iterator[tuple[int, Any]]) -> Results:
    lineno, first = next(documents, (1, []))
    if isinstance(first, dict) and "arms" in first and "id" not in first:
        if extra := next(documents, None):
            raise UsageError(f"{path}:{extra[0]}: a second document follows the results; keep one")
        return _validate_results(path, first)
    verdicts = chain(((lineno, verdict) for verdict in (first if isinstance(first, list) else [first])), documents)
    return _validate_results(path, _convert_verdicts(path, verdicts))


def _validate_results(path: Path, document: dict[str, Any]) -> Results:
    """Validate `document`, supplying a default for every key except each arm's `cases`."""
    arms = document.get("arms")
    if not arms or not isinstance(arms, list) or not all(isinstance(arm, dict) for arm in arms):
        raise UsageError(f"{path} has no list of `arms`; {_FORMAT_HINT}")
    counts = dict.fromkeys(_COUNT_KEYS, 0)
    rates = dict.fromkeys(("pass_at_1", "pass_at_k", "pass_all_k"))
    run_defaults = {"run": str(path), "name": path.name, "kind": "", "state": "finished", "created": get_utc_now()}
    arm_defaults = {"agent": "", "model": None, "ablation": FULL, "label": "", "k": 1}
    complete_arms = [{**arm_defaults, **counts, **rates, "failing_graders": {}, **arm} for arm in arms]
    try:
        return Results.model_validate(run_defaults | counts | {"trials": 0} | document | {"arms": complete_arms})
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise UsageError(f"{path}: {location}: {first_error['msg'].removeprefix('Value error, ')}") from None


def _recompute_totals(path: Path, results: Results) -> Results:
    """Recompute the totals of `results` from its cases, and supply missing arm labels."""
    for arm in results.arms:
        arm.label = arm.label or Arm(agent=arm.agent, model=arm.model, ablation=arm.ablation).label
        passed, failed, errors, previous_id = 0, 0, 0, None
        for case in iter_sorted(CaseResult, arm.cases, attrgetter("id")):
            if case.id == previous_id or min(case.passed, case.failed, case.errors) < 0:
                raise UsageError(f"{path}: case '{case.id}' is listed twice in one arm, or has a negative count")
            passed, failed, errors = passed + case.passed, failed + case.failed, errors + case.errors
            previous_id = case.id
        arm.passed, arm.failed, arm.errors = passed, failed, errors
    for name in _COUNT_KEYS:
        setattr(results, name, sum(getattr(arm, name) for arm in results.arms))
    return results
