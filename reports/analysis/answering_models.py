"""The red flag for an arm whose requests for one model were answered by several."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from evalfleet.records.plan import Arm
from evalfleet.records.results import Outcome
from evalfleet.text import sanitize_text


def iter_model_change_flags(arms: Sequence[Arm], outcomes: Iterable[Outcome]) -> Iterator[str]:
    answering: dict[tuple[int, str], set[str]] = defaultdict(set)
    for outcome in outcomes:
        for requested, models in (outcome.models or {}).items():
            answering[outcome.arm, requested].update(models)
    for (arm, requested), names in sorted(answering.items()):
        if len(names) > 1:
            change = f"requests for {requested or 'it'} were answered by {' and '.join(sorted(names)[:5])}"
            yield sanitize_text(f"The model changed within the arm {arms[arm].label}: {change}.")
