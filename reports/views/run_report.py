"""The sections of a run's report, for the terminal and RESULTS.md."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from evalfleet.durations import format_duration
from evalfleet.records.results import ArmResult, CaseResult, Outcome, Results
from evalfleet.reports.analysis.gate import get_gated_indices
from evalfleet.reports.analysis.reused_bases import describe_reused_bases
from evalfleet.reports.formats.document import (
    MAX_ROWS,
    Block,
    BulletList,
    Heading,
    Table,
    build_truncated_table,
    format_names,
    truncate_text,
)
from evalfleet.reports.formats.numbers import (
    ENDING_DESCRIPTIONS,
    UNKNOWN,
    format_case_counts,
    format_dollars,
    format_number,
    format_rate,
    format_total_cost,
    prefix_ending,
)
from evalfleet.reports.views.conclusions import ConclusionView, build_conclusions
from evalfleet.runs.arms import SCRIPTED_AGENTS
from evalfleet.text import pluralize

_MAX_SIGNAL_COLUMNS = 8
_MAX_SIGNAL_ROWS = 40
_ALL_TRIALS_HINT = "`evalfleet report --csv` lists every trial"


class Highlights:
    """The example trials and per-arm counts that a report shows, collected in one pass over the outcomes."""

    def __init__(self, results: Results, outcomes: Iterable[Outcome], priority: Iterable[tuple[int, str]] = ()) -> None:
        """`priority` holds the arm index and id of each case to list first."""
        self.arms = [ArmCounts() for _ in results.arms]
        self.failing_case_count = sum(bool(case.failed) for arm in results.arms for case in arm.cases)
        self.worst_cases = _find_worst_cases(results, set(priority))
        self.failure_examples: dict[tuple[int, str], Outcome] = {}
        """One failed trial for each of `worst_cases`."""
        self.errors: dict[str, Outcome] = {}
        """One trial for each of the most frequent error messages."""
        self.with_signals, self.misses = _OutcomeSample(_MAX_SIGNAL_ROWS), _OutcomeSample(MAX_ROWS)
        worst_keys = {(index, case.id) for index, case in self.worst_cases}
        for outcome in outcomes:
            self.arms[outcome.arm].add(outcome)
            if outcome.status == "error":
                if outcome.detail in results.error_messages:
                    self.errors.setdefault(outcome.detail, outcome)
                continue
            if outcome.status == "fail" and (outcome.arm, outcome.case) in worst_keys:
                self.failure_examples.setdefault((outcome.arm, outcome.case), outcome)
            if outcome.signals:
                self.with_signals.add(outcome)
            if outcome.signals.get("recall@1", 1) != 1:
                self.misses.add(outcome)


class _OutcomeSample:
    """The first `max_size` outcomes, failures before passes, and the total count."""

    def __init__(self, max_size: int) -> None:
        self.total, self._max_size = 0, max_size
        self._by_status: dict[str, list[Outcome]] = {"fail": [], "pass": []}

    def add(self, outcome: Outcome) -> None:
        self.total += 1
        if len(bucket := self._by_status[outcome.status]) < self._max_size:
            bucket.append(outcome)

    @property
    def outcomes(self) -> list[Outcome]:
        return (self._by_status["fail"] + self._by_status["pass"])[: self._max_size]


def _find_worst_cases(results: Results, priority: set[tuple[int, str]]) -> list[tuple[int, CaseResult]]:
    gated_indices = get_gated_indices(results.arms)

    def get_sort_key(entry: tuple[int, CaseResult]) -> tuple[bool, bool, float]:
        index, case = entry
        return index not in gated_indices, (index, case.id) not in priority, case.passed / case.graded

    failing = ((index, case) for index, arm in enumerate(results.arms) for case in arm.cases if case.failed)
    return heapq.nsmallest(MAX_ROWS, failing, key=get_sort_key)


@dataclass
class ArmCounts:
    endings: dict[str, int] = field(default_factory=dict)
    """The number of graded trials with each abnormal termination, by description."""
    flags: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The true count and the total count of each boolean signal."""
    known_cost: float = 0
    uncounted: int = 0
    """The number of graded trials with an unknown token count."""

    def add(self, outcome: Outcome) -> None:
        self.known_cost += outcome.cost or 0
        if outcome.status == "error":
            return
        self.uncounted += outcome.tokens is None
        if ending := ENDING_DESCRIPTIONS.get(outcome.ending):
            self.endings[ending] = self.endings.get(ending, 0) + 1
        for name, value in outcome.signals.items():
            if isinstance(value, bool):
                true_count, total = self.flags.get(name, (0, 0))
                self.flags[name] = true_count + value, total + 1


def _report_signals(results: Results, highlights: Highlights) -> Iterator[Block]:
    if results.kind == "rows" or not highlights.with_signals.total:
        return
    sampled = [name for outcome in highlights.with_signals.outcomes for name in outcome.signals]
    names = list(dict.fromkeys(sampled + [name for arm in results.arms for name in arm.signals]))
    shown = names[:_MAX_SIGNAL_COLUMNS]
    yield Heading("Signals")
    columns = [truncate_text(name, 40) for name in shown]
    medians = [
        [arm.label, "median", *(_format_median(arm, arm_counts, name) for name in shown)]
        for arm, arm_counts in zip(results.arms, highlights.arms, strict=True)
    ]
    trials = sorted(highlights.with_signals.outcomes, key=lambda outcome: (outcome.arm, outcome.case, outcome.repeat))
    rows = medians + [[trial.trial, trial.status, *(_format_signal(trial, name) for name in shown)] for trial in trials]
    total, max_rows = len(medians) + highlights.with_signals.total, len(medians) + _MAX_SIGNAL_ROWS
    yield from build_truncated_table(["Arm or trial", "Result", *columns], rows, total, _ALL_TRIALS_HINT, max_rows)
    if omitted := names[_MAX_SIGNAL_COLUMNS:]:
        yield f"`evalfleet report --csv` also has {format_names(omitted)}."


def _format_median(arm: ArmResult, arm_counts: ArmCounts, name: str) -> str:
    if flags := arm_counts.flags.get(name):
        return f"{flags[0]:,} of {flags[1]:,}"
    return format_number(arm.signals[name]) if name in arm.signals else "-"


def _format_signal(outcome: Outcome, name: str) -> str:
    value = outcome.signals.get(name)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format_number(value) if isinstance(value, int | float) else truncate_text(value or "-", 40)


def _report_costs(results: Results, highlights: Highlights) -> Iterator[Block]:
    if all(arm.agent.partition(":")[0] in SCRIPTED_AGENTS for arm in results.arms):
        return
    rows = []
    for arm, arm_counts in zip(results.arms, highlights.arms, strict=True):
        tokens = UNKNOWN if arm.tokens is None else f"{'at least ' * bool(arm_counts.uncounted)}{arm.tokens:,}"
        cost = format_total_cost(arm.cost, arm_counts.known_cost)
        per_success = format_dollars(arm.cost_per_success) if arm.passed else "no success"
        seconds = UNKNOWN if arm.median_seconds is None else format_duration(round(arm.median_seconds, 3))
        rows.append([arm.label, tokens, cost, per_success, seconds])
    yield Heading("Cost")
    yield Table(["Arm", "Tokens", "Cost", "Cost per success", "Median time"], rows)
    if len(rows) > 1 and results.cost is not None:
        yield f"In all: {format_dollars(results.cost)}."


def build_summary_report(results: Results) -> list[Block]:
    """Build the sections that need only results.json."""
    return [*build_header(results), *build_sections(results, Highlights(results, ()))]


def build_sections(results: Results, highlights: Highlights) -> Iterator[Block]:
    yield from _report_conclusions(results)
    yield from _report_rates(results)
    if results.red_flags:
        yield Heading("Red flags")
        yield BulletList([truncate_text(flag, 600) for flag in results.red_flags])
    yield from _report_cases(results)
    yield from _report_retrieval(results, highlights)
    yield from _report_failures(results, highlights)
    yield from _report_errors(results, highlights)
    yield from _report_signals(results, highlights)
    yield from _report_costs(results, highlights)
    yield from describe_reused_bases(results)


def build_header(results: Results) -> list[Block]:
    counts = f"{results.passed:,} passed, {results.failed:,} failed, {pluralize(results.errors, 'error')}"
    if remaining := results.trials - results.passed - results.failed - results.errors:
        counts += f", {remaining:,} {'to go' if results.state == 'running' else 'not run'}"
    total = pluralize(results.trials, "trial")
    state = f"{results.state.capitalize()}: {counts}, of {total}. {truncate_text(results.reason)}"
    return [Heading(f"{truncate_text(results.name)}: run {results.run}", 1), state.strip()]


def _report_rates(results: Results) -> Iterator[Block]:
    k = results.arms[0].k
    names = {"pass@1": "pass_at_1"} | ({f"pass@{k}": "pass_at_k", f"pass^{k}": "pass_all_k"} if k > 1 else {})
    rows = [
        [arm.label, *(format_rate(arm, name) for name in names.values()), f"{arm.errors:,}"] for arm in results.arms
    ]
    columns = ["Arm", *names, "Errors"]
    if any(arm.has_partial_credit for arm in results.arms):
        columns.insert(-1, "Mean score")
        for row, arm in zip(rows, results.arms, strict=True):
            row.insert(-1, _format_mean_score(arm))
    yield Table(columns, rows)
    legend = f"pass@{k}: at least one of {k} trials passes. pass^{k}: all do."
    legend = legend if k > 1 else "With k = 1, pass@1 is also pass@k and pass^k."
    if any(arm.intervals for arm in results.arms):
        legend += " In brackets: the 95% interval."
    if any(arm.bounds for arm in results.arms):
        legend += " A rate is unknown when a case has too few graded trials; then the brackets hold its bounds."
    yield legend


def _format_mean_score(arm: ArmResult) -> str:
    limits = arm.bounds.get("mean_score") or arm.intervals.get("mean_score")
    mean = UNKNOWN if arm.mean_score is None else f"{arm.mean_score:.3f}"
    return f"{mean} ({limits[0]:.2f}-{limits[1]:.2f})" if limits else mean


def _format_case(case: CaseResult) -> str:
    return format_case_counts(case) + ("" if case.score is None else f", score {case.score:.2f}")


def _report_conclusions(results: Results) -> Iterator[Block]:
    if not (conclusions := build_conclusions(results)):
        return
    yield Heading("Conclusion so far" if results.state == "running" else "Conclusion")
    yield BulletList([_describe_conclusion(conclusion) for conclusion in conclusions])
    columns = {
        "Arm": [conclusion.arm for conclusion in conclusions],
        "Control": [conclusion.control for conclusion in conclusions],
        "pass@1": [conclusion.pass_rate for conclusion in conclusions],
        "Score": [conclusion.score or "" for conclusion in conclusions],
        "Cost per trial": [conclusion.cost or "" for conclusion in conclusions],
        "Time per trial": [conclusion.time or "" for conclusion in conclusions],
    }
    nonempty = {name: cells for name, cells in columns.items() if any(cells)}
    yield Table(list(nonempty), [list(row) for row in zip(*nonempty.values(), strict=True)])
    is_corrected = len(conclusions) > 1 or conclusions[0].score
    legend = "intervals that hold together at 95%" if is_corrected else "the 95% interval"
    yield f"Each arm minus its control, paired by case. In brackets: {legend}."
    yield Heading("Rates")


def _describe_conclusion(conclusion: ConclusionView) -> str:
    return truncate_text(f"{conclusion.headline} {conclusion.note}".strip(), 600)


def _report_cases(results: Results) -> Iterator[Block]:
    """Yield a table of tasks by arms, unless there are more than `MAX_ROWS` tasks."""
    if results.kind != "rows" and 1 < len(results.arms[0].cases) <= MAX_ROWS:
        by_arm = [{case.id: _format_case(case) for case in arm.cases} for arm in results.arms]
        rows = [[truncate_text(case), *(counts.get(case, "") for counts in by_arm)] for case in by_arm[0]]
        yield Heading("Tasks")
        yield Table(["Task", *(arm.label for arm in results.arms)], rows)


def _report_retrieval(results: Results, highlights: Highlights) -> Iterator[Block]:
    if names := list(dict.fromkeys(name for arm in results.arms for name in arm.metrics)):
        yield Heading("Retrieval" if "mrr" in names else "Verifier")
        rows = [[arm.label, *(format_number(arm.metrics.get(name)) for name in names)] for arm in results.arms]
        yield Table(["Arm", *names], rows)
    if "mrr" in names and highlights.misses.total:
        yield Heading("Misses at rank 1", 3)
        misses = ([miss.case, miss.status, miss.detail] for miss in highlights.misses.outcomes)
        yield from build_truncated_table(
            ["Case", "Status", "What won"], misses, highlights.misses.total, _ALL_TRIALS_HINT
        )


def _report_failures(results: Results, highlights: Highlights) -> Iterator[Block]:
    if any(arm.failing_graders for arm in results.arms) or any(arm.endings for arm in highlights.arms):
        columns = {
            "Arm": [arm.label for arm in results.arms],
            "Failing graders": [_format_counts(arm.failing_graders) for arm in results.arms],
            "The agent": [_format_counts(arm.endings) for arm in highlights.arms],
        }
        nonempty = {name: cells for name, cells in columns.items() if any(cells)}
        yield Heading("Failures" if results.failed else "How agents ended")
        yield Table(list(nonempty), [list(row) for row in zip(*nonempty.values(), strict=True) if any(row[1:])])
    listed_as_misses = highlights.misses.total and any("mrr" in arm.metrics for arm in results.arms)
    if highlights.worst_cases and not listed_as_misses:
        yield Heading("Why trials failed")
        yield BulletList(
            [_describe_failure(results, highlights, index, case) for index, case in highlights.worst_cases]
        )
        if omitted_count := highlights.failing_case_count - len(highlights.worst_cases):
            yield f"And {omitted_count:,} more; {_ALL_TRIALS_HINT}."


def _format_counts(counts: dict[str, int]) -> str:
    return format_names([f"{name} ({count:,})" for name, count in Counter(counts).most_common()], 10)


def _describe_failure(results: Results, highlights: Highlights, arm_index: int, case: CaseResult) -> str:
    example = highlights.failure_examples.get((arm_index, case.id))
    notes = [f"failed {case.failed:,} of {case.graded:,}"] if case.graded > 1 else []
    # A row's id names no arm, and the trial ids of runs without stored slugs omit the model.
    has_several_models = len({arm.model for arm in results.arms}) > 1
    if example and (has_several_models or (results.kind == "rows" and len(results.arms) > 1)):
        notes.insert(0, results.arms[example.arm].label)
    suffix = f" ({', '.join(notes)})" if notes else ""
    if example is None:
        return f"{truncate_text(case.id, 150)}{suffix}"
    name, grader = (case.id, []) if results.kind == "rows" else (example.trial, example.failing[:1])
    reason = truncate_text(": ".join(filter(None, [*grader, example.detail])), 200)
    return f"{truncate_text(name, 150)}{suffix}: {prefix_ending(example, reason)}"


def _report_errors(results: Results, highlights: Highlights) -> Iterator[Block]:
    if results.error_messages:
        lines = []
        for text, count in results.error_messages.items():
            example = highlights.errors[text].trial if text in highlights.errors else None
            subject = pluralize(count, "trial")
            if example:
                subject = example if count == 1 else f"{subject}, such as {example}"
            lines.append(f"{subject}: {truncate_text(text, 600)}")
        yield Heading("Errors, which are left out of every rate")
        yield BulletList(lines)
        if omitted_count := results.errors - sum(results.error_messages.values()):
            yield f"And {omitted_count:,} more; {_ALL_TRIALS_HINT}."
