"""The gate's result and the conclusion of each pair of arms, for a run and for a comparison of two runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from evalfleet.base_models import Model
from evalfleet.errors import StoreError, UsageError, mask_passwords
from evalfleet.records.plan import Gate, Plan
from evalfleet.records.results import Decision, Difference, Effect, Results
from evalfleet.reports.analysis.diff import ArmPair, Comparison, compare_arms, pair_arms
from evalfleet.reports.analysis.gate import (
    EXIT_INCOMPLETE,
    EXIT_USAGE_ERROR,
    GateResult,
    check_comparable,
    evaluate_comparisons,
    evaluate_gate,
    find_gaps,
    get_gated_indices,
)
from evalfleet.reports.analysis.statistics import RateDifference
from evalfleet.reports.formats.document import Banner, BulletList
from evalfleet.reports.views.conclusions import ConclusionView, build_conclusion
from evalfleet.runs.baseline import load_baseline
from evalfleet.store import Store

_COMPARISON_RULE = "no regression and no significant drop"


@dataclass
class RunEvaluation:
    gate_result: GateResult
    base: Results | None
    comparisons: dict[ArmPair, Comparison]
    """The comparison of each arm with its arm in `base`."""


class GateView(Model):
    exit_code: int
    rule: str
    headline: str
    reasons: list[str] = Field(default_factory=list)
    baseline: str | None = None
    """The id of the baseline run, or the path of its file."""
    conclusions: list[ConclusionView] = Field(default_factory=list)
    """Each arm against the baseline."""


def evaluate_run(store: Store, plan: Plan, results: Results) -> RunEvaluation:
    evaluation = RunEvaluation(evaluate_gate(plan.gate, results), load_baseline(store, plan), {})
    if base := evaluation.base:
        evaluation.comparisons = {pair: compare_arms(base, results, pair) for pair in pair_arms(base, results)}
        evaluate_comparisons(list(evaluation.comparisons.values()), evaluation.gate_result)
    return evaluation


def evaluate_diff(new: Results, comparisons: Sequence[Comparison]) -> GateResult:
    gaps = find_gaps(new, [comparison.new_arm for comparison in comparisons])
    return evaluate_comparisons(comparisons, GateResult(gaps=gaps))


def build_run_gate(store: Store, plan: Plan, results: Results) -> GateView:
    rule = _describe_rule(plan.gate, results)
    try:
        evaluation = evaluate_run(store, plan, results)
    except StoreError as error:
        headline = f"The gate cannot be evaluated: {mask_passwords(str(error))}."
        return GateView(exit_code=EXIT_INCOMPLETE, rule=rule, headline=headline)
    view = _build_gate_view(evaluation.gate_result, rule)
    if evaluation.base:
        view.baseline = evaluation.base.run
        view.conclusions = [build_pair_conclusion(item, "the baseline") for item in evaluation.comparisons.values()]
    return view


def build_diff_gate(base: Results, new: Results, comparisons: Sequence[Comparison]) -> GateView:
    try:
        check_comparable(base.run, comparisons)
    except UsageError as error:
        headline = f"Not comparable (exit {EXIT_USAGE_ERROR}): {error}."
        return GateView(exit_code=EXIT_USAGE_ERROR, rule=_COMPARISON_RULE, headline=headline)
    return _build_gate_view(evaluate_diff(new, comparisons), _COMPARISON_RULE)


def _build_gate_view(result: GateResult, rule: str) -> GateView:
    blocks = result.to_blocks()
    return GateView(
        exit_code=result.exit_code,
        rule=rule,
        headline=next(block.text for block in blocks if isinstance(block, Banner)),
        reasons=[line for block in blocks if isinstance(block, BulletList) for line in block.lines],
    )


def _describe_rule(gate: Gate, results: Results) -> str:
    rules = [f"{name} is at least {floor:g} (--floor)" for name, floor in gate.floors.items()]
    if gate.fail_under is not None:
        rules.append(f"pass@1 is at least {gate.fail_under:g} (--fail-under)")
    if gate.baseline:
        rules.append(f"{_COMPARISON_RULE} (--baseline)")
    has_ungated_arm = len(get_gated_indices(results.arms)) < len(results.arms)
    return ("; ".join(rules) or "no trial fails") + (", in each unablated arm" if has_ungated_arm else "")


def build_pair_conclusion(comparison: Comparison, base_name: str) -> ConclusionView:
    """Return the conclusion of `comparison`. `base_name` says which run the base arm is in, or is empty."""
    change, score = comparison.change, comparison.score_change
    effect = Effect(arm=1, against=0, **vars(change), decision=_get_decision(change))
    if score and score.difference is not None:
        effect.score = Difference(
            cases=score.cases,
            control_mean=comparison.base_score or 0,
            difference=score.difference,
            interval=score.interval,
            decision=_get_decision(score),
        )
    arm, control = comparison.new_arm.label, comparison.base_arm.label
    if base_name:
        control = base_name if control == arm else f"{control} in {base_name}"
    return build_conclusion(effect, arm, control)


def _get_decision(change: RateDifference) -> Decision:
    return "worse" if change.is_drop else "better" if change.interval and change.interval[0] > 0 else "undecided"
