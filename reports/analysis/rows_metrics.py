"""The metrics of one arm of a rows run: retrieval, a verifier's criteria, and its agreement with reference labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import fsum, log2

from evalfleet.records.plan import Plan
from evalfleet.rows.details import StoredRowTrial
from evalfleet.rows.journal import CRITERION_PREFIX, RowGrade
lazy from evalfleet.rows.matching.ranking import parse_relevance

AGREEMENT_METRICS = ("agreement", "kappa")
_DEFAULT_RANK_METRICS = ("recall@1", "recall@3", "mrr", "ndcg@10")


def is_rank_metric(name: str) -> bool:
    return re.fullmatch(r"mrr|(recall|ndcg)@[1-9]\d{0,5}", name) is not None


def compute_rank_score(metric: str, ranks: Sequence[int | None], grades: Sequence[float]) -> float:
    """`ranks` has the 1-based rank of each relevant item, or None if it is absent, and `grades` has its relevance."""
    found: dict[int, float] = {}  # by rank, since one item of the list can have two expected names
    for rank, grade in zip(ranks, grades, strict=False):
        if rank:
            found[rank] = max(grade, found.get(rank, grade))
    if not found:
        return 0
    if metric == "mrr":
        return 1 / min(found)
    name, _, cutoff = metric.partition("@")
    if name == "recall":
        return sum(rank <= int(cutoff) for rank in ranks if rank) / len(ranks)
    # Linear gain, as in trec_eval's ndcg_cut, which BEIR reports.
    ideal = enumerate(sorted(grades, reverse=True), 1)
    dcg, ideal_dcg = (
        fsum(grade / log2(rank + 1) for rank, grade in items if rank <= int(cutoff)) for items in (found.items(), ideal)
    )
    return dcg / ideal_dcg


def compute_agreement(counts: Counter[tuple[bool, bool]]) -> dict[str, float | None]:
    """`counts` is keyed by the reference label and the verdict. `kappa` is Cohen's (1960)."""
    total = counts.total()
    label_passes, verdict_passes = counts[True, True] + counts[True, False], counts[True, True] + counts[False, True]
    agreeing = counts[True, True] + counts[False, False]
    by_chance = label_passes * verdict_passes + (total - label_passes) * (total - verdict_passes)
    ratios = {
        "agreement": (agreeing, total),
        "kappa": (agreeing * total - by_chance, total**2 - by_chance),
        "false_pass_rate": (counts[False, True], total - label_passes),
        "false_fail_rate": (counts[True, False], label_passes),
    }
    return {name: numerator / denominator if denominator else None for name, (numerator, denominator) in ratios.items()}


class MetricAccumulator:
    def __init__(self, plan: Plan) -> None:
        rows = plan.rows_plan
        names = [*_DEFAULT_RANK_METRICS, *filter(is_rank_metric, plan.gate.floors)]
        self._rank_metrics = list(dict.fromkeys(names)) if rows.verifier.match == "rank" else []
        self._criteria, self._has_labels = rows.verifier.criteria, rows.has_labels
        self._case_means: dict[str, Counter[float]] = defaultdict(Counter)
        self._has_ungraded_case = False
        self._label_counts: Counter[tuple[bool, bool]] = Counter()
        self._case: dict[str, list[float]] = defaultdict(list)
        self._is_case_graded = False

    def add_trial(self, trial: StoredRowTrial, grade: RowGrade) -> None:
        if grade.status == "error":
            return
        self._is_case_graded = True
        if trial.label is not None:
            self._label_counts[trial.label, grade.status == "pass"] += 1
        if self._rank_metrics:
            relevance = list(parse_relevance(trial.row.expected).values())
            for metric in self._rank_metrics:
                self._case[metric].append(compute_rank_score(metric, grade.ranks or (), relevance))
        # A trial that failed before the verifier saw it meets no criterion.
        for name, score in (grade.criteria or dict.fromkeys(self._criteria, 0.0)).items():
            self._case[CRITERION_PREFIX + name].append(score)

    def finish_case(self) -> None:
        for name, scores in self._case.items():
            self._case_means[name][fsum(scores) / len(scores)] += 1
        self._has_ungraded_case |= not self._is_case_graded
        self._case.clear()
        self._is_case_graded = False

    def build_metrics(self) -> dict[str, float | None]:
        """A mean over cases is None while a case has no graded trial, since omitting that case would add bias."""
        metrics: dict[str, float | None] = dict.fromkeys(
            [*self._rank_metrics, *(CRITERION_PREFIX + name for name in self._criteria), *self._case_means]
        )
        if not self._has_ungraded_case:
            metrics |= {name: fsum(means.elements()) / means.total() for name, means in self._case_means.items()}
        return metrics | (compute_agreement(self._label_counts) if self._has_labels else {})
