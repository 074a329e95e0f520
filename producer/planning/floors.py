"""Parsing --floor."""

from evalfleet.errors import UsageError
from evalfleet.producer.planning.arguments import require_prerequisite
from evalfleet.records.plan import Plan
from evalfleet.reports.analysis.gate import SCORE_FLOORS
from evalfleet.reports.analysis.rows_metrics import AGREEMENT_METRICS, is_rank_metric
from evalfleet.rows.journal import CRITERION_PREFIX


def _list_metrics(plan: Plan) -> list[str]:
    names = ["pass@1", f"pass@{plan.k}", f"pass^{plan.k}", *SCORE_FLOORS]
    if plan.rows:
        names += [CRITERION_PREFIX + name for name in plan.rows.verifier.criteria]
        names += AGREEMENT_METRICS if plan.rows.has_labels else ()
    return list(dict.fromkeys(names))


def is_measured(plan: Plan, metric: str) -> bool:
    has_ranks = plan.rows is not None and plan.rows.verifier.match == "rank"
    return metric in _list_metrics(plan) or (has_ranks and is_rank_metric(metric))


def parse_floors(floors: list[str], plan: Plan) -> dict[str, float]:
    """Return the minimum of each metric."""
    parsed = {}
    for floor in floors:
        name, _, value = (part.strip() for part in floor.partition("="))
        name = name if name.startswith(CRITERION_PREFIX) else name.lower()
        try:
            parsed[name] = float(value)
        except ValueError:
            raise UsageError(f"--floor {floor}: write METRIC=VALUE, such as score=0.8 or recall@3=0.9") from None
        if not 0 <= parsed[name] <= 1:
            raise UsageError(f"--floor {floor}: the value must be from 0 to 1")
        if not is_measured(plan, name):
            require_prerequisite("--match rank", False, {f"--floor {name}": is_rank_metric(name)})
            require_prerequisite("--label-field", False, {f"--floor {name}": name in AGREEMENT_METRICS})
            names = ", ".join(["recall@N", "ndcg@N", "mrr", *_list_metrics(plan)])
            raise UsageError(f"--floor: unknown metric '{name}'; choose from: {names}")
    return parsed
