"""junit.xml, with a test suite per arm and a test case per trial. It is streamed to keep memory constant."""

import html
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from evalfleet.records.results import Outcome, Results
from evalfleet.reports.formats.numbers import prefix_ending
from evalfleet.text import sanitize_text


@dataclass
class _SuiteTotals:
    tests: int = 0
    failures: int = 0
    errors: int = 0
    seconds: float = 0

    def add(self, outcome: Outcome) -> None:
        self.tests += 1
        self.failures += outcome.status == "fail"
        self.errors += outcome.status == "error"
        self.seconds += outcome.seconds or 0

    def __str__(self) -> str:
        return f'tests="{self.tests}" failures="{self.failures}" errors="{self.errors}" time="{self.seconds:.3f}"'


def render_junit(results: Results, outcomes: Collection[Outcome]) -> Iterator[bytes]:
    return (f"{line}\n".encode() for line in _iter_lines(results, outcomes))


def _iter_lines(results: Results, outcomes: Collection[Outcome]) -> Iterator[str]:
    unfinished = int(results.state != "finished")
    totals, by_arm, has_repeats = (
        _SuiteTotals(tests=unfinished, errors=unfinished),
        [_SuiteTotals() for _ in results.arms],
        False,
    )
    for outcome in outcomes:
        totals.add(outcome)
        by_arm[outcome.arm].add(outcome)
        has_repeats |= outcome.repeat > 1
    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield f'<testsuites name="{_escape(results.name)}" {totals}>'
    for index, arm in enumerate(results.arms):
        name = _escape(f"{results.name}.{arm.label}")
        yield f'<testsuite name="{name}" {by_arm[index]} timestamp="{results.created:%Y-%m-%dT%H:%M:%S}">'
        for outcome in (outcome for outcome in outcomes if outcome.arm == index):
            case = f"{outcome.case} (trial {outcome.repeat})" if has_repeats else outcome.case
            start = f'<testcase classname="{name}" name="{_escape(case)}" time="{outcome.seconds or 0:.3f}"'
            yield (
                f"{start}/>" if outcome.status == "pass" else f"{start}>{_render_failure(results, outcome)}</testcase>"
            )
        yield "</testsuite>"
    if unfinished:  # Otherwise a run that stopped before its first failure would appear to pass.
        message = _escape(
            f"The run is {results.state}: {len(outcomes):,} of {results.trials:,} trials. {results.reason}"
        )
        yield f'<testsuite name="evalfleet" {_SuiteTotals(tests=1, errors=1)}>'
        yield f'<testcase classname="evalfleet" name="the run finished"><error message="{message.strip()}"/></testcase>'
        yield "</testsuite>"
    yield "</testsuites>"


def _render_failure(results: Results, outcome: Outcome) -> str:
    tag = "failure" if outcome.status == "fail" else "error"
    kind = _escape(", ".join(outcome.failing) or tag)
    body = _escape(f"evalfleet show {results.run} {shlex.quote(outcome.trial)}")
    return f'<{tag} type="{kind}" message="{_escape(prefix_ending(outcome, outcome.detail))}">{body}</{tag}>'


def _escape(text: str) -> str:
    return html.escape(sanitize_text(text))
