"""A suite's regular expressions: validated on load, and matched under a CPU timeout."""

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Annotated, NoReturn

import regex
from pydantic import AfterValidator

from evalfleet.graders.base import GradingContext
from evalfleet.graders.files.blanking import SourcePart, blank_parts
from evalfleet.graders.files.contents import UnreadableError, is_unchanged, read_text

_CPU_TIMEOUT_SECONDS = 3
_MAX_MATCHES = 100_000


class RegexTimeoutError(UnreadableError):
    """A regex exceeded its CPU timeout."""


def _validate_regex(pattern: str) -> str:
    if not pattern:
        raise ValueError("an empty regex matches everything")
    if "\b" in pattern:
        raise ValueError(r"YAML read \b as a backspace; put the regex in single quotes")
    try:
        regex.compile(pattern, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"bad regex: {error}") from None
    return pattern


Regex = Annotated[str, AfterValidator(_validate_regex)]


@contextmanager
def _limit_cpu_time() -> Iterator[None]:
    """The `regex` library's own timeout uses wall time, with which load would change verdicts."""

    def raise_timeout(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def find_matches(pattern: str, text: str, location: str) -> list[tuple[int, str]]:
    """Return the line number and first 100 characters of each match. `location` names `text` in a timeout error."""
    results, line, position = [], 1, 0
    try:
        with _limit_cpu_time():
            for match in islice(regex.finditer(pattern, text, regex.MULTILINE), _MAX_MATCHES):
                line, position = line + text.count("\n", position, match.start()), match.start()
                results.append((line, " ".join(text[position : min(match.end(), position + 100)].split())))
    except TimeoutError, MemoryError:
        raise RegexTimeoutError(f"{location}: the regex /{pattern}/ timed out after {_CPU_TIMEOUT_SECONDS}s") from None
    return results


def find_first_group(pattern: str, text: str) -> str | None:
    """Return group 1 of the first match, or None if there is no match or the search times out."""
    with suppress(TimeoutError), _limit_cpu_time():
        return match[1] if (match := regex.search(pattern, text, regex.MULTILINE)) else None
    return None


def search_file(context: GradingContext, path: str, pattern: str, ignore: Collection[SourcePart]) -> list[str]:
    """Return each match of `pattern` in the file `path`, as `path:line: text`."""
    entry = context.after[path]
    # A file of the base may use syntax that the grammar lacks, which must not fail the agent.
    is_changed = not is_unchanged(context.before.get(path), entry)
    text = blank_parts(ignore, path, read_text(entry), must_parse=is_changed)
    return [f"{path}:{line}: {excerpt}" for line, excerpt in find_matches(pattern, text, path)]
