"""The complete report of a run: statistics, baseline comparison, gate result and suggested commands."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.analysis.gate import GateResult
from evalfleet.reports.formats.document import MAX_ROWS, Block, Heading, Verbatim, truncate_text
from evalfleet.reports.views.diff_report import build_diff_report
from evalfleet.reports.views.evaluation import evaluate_run
from evalfleet.reports.views.run_report import Highlights, build_header, build_sections
from evalfleet.store import Store


@dataclass
class RunReport:
    header: list[Block]
    body: list[Block]
    gate_result: GateResult
    commands: list[list[str]]
    """The arguments of each suggested command."""

    def to_terminal_blocks(self, store: str | None) -> list[Block]:
        """Return the blocks with the gate result last. `store` is the --store value that commands need, if any."""
        return [*self.header, *self.body, *self._suggest_commands(store), *self.gate_result.to_blocks()]

    def to_page_blocks(self, store: str) -> list[Block]:
        """Return the blocks with the gate result first. Commands omit `store` if it is a local directory."""
        commands = self._suggest_commands(store if "://" in store else None)
        return [*self.header, *self.gate_result.to_blocks(), *self.body, *commands]

    def _suggest_commands(self, store: str | None) -> list[Block]:
        flags = ["--store", store] if store else []
        lines = []
        for name, *args in self.commands:
            is_flag_like = name == "show" and args[-1].startswith("-")  # A row id may start with a hyphen.
            lines.append(shlex.join(["evalfleet", name, *([*flags, "--", *args] if is_flag_like else args + flags)]))
        return [Heading("Next"), Verbatim("\n".join(lines))]


def build_full_report(
    store: Store, plan: Plan, results: Results, outcomes: Iterable[Outcome], changes: Iterable[Block] = ()
) -> RunReport:
    evaluation, regressions = evaluate_run(store, plan, results), []
    baseline_blocks: list[Block] = []
    if base := evaluation.base:
        baseline_blocks = [
            Heading(f"Against the baseline, {truncate_text(base.run)}"),
            *build_diff_report(base, results, list(evaluation.comparisons.values())),
        ]
        for (_, index), diff in evaluation.comparisons.items():
            regressions += [(index, case) for case in (diff.regressions + diff.unconfirmed)[:MAX_ROWS]]
    highlights = Highlights(results, outcomes, regressions)
    body = [*build_sections(results, highlights), *baseline_blocks, *changes]
    return RunReport(build_header(results), body, evaluation.gate_result, _build_commands(results, highlights))


def _build_commands(results: Results, highlights: Highlights) -> list[list[str]]:
    failures = (highlights.failure_examples.get((index, case.id)) for index, case in highlights.worst_cases)
    examples = [next(filter(None, failures), None), next(iter(highlights.errors.values()), None)]
    commands = [["show", results.run, example.trial] for example in examples if example and len(example.trial) < 300]
    if results.state == "running":
        commands.append(["status", results.run, "--wait"])
    elif (results.errors and not results.stopped_early) or results.state != "finished":
        commands.append(["resume", results.run])
    return [*commands, ["view"]]
