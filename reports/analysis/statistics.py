"""Pass rates and confidence intervals. The sampling unit is the case, because its repeats are not independent."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import comb, copysign, fsum, log, sqrt
from statistics import NormalDist, fmean
from typing import cast

from evalfleet.records.results import Range
from evalfleet.text import pluralize

TrialCounts = tuple[int, int]
"""The graded trial count and the passed trial count of a case."""
ScoreTotals = tuple[int, float]
"""The scored trial count of a case, and the sum of their scores. `TrialCounts` are a special case."""
_PairHistogram = Mapping[tuple[ScoreTotals, ScoreTotals], int]
"""The number of cases with each pair of base counts and new counts."""

ALPHA = 0.05
"""The two-sided error rate of an interval, or of all the intervals of a run's effects together."""
# The observed cases count as changed only at this fraction of the error rate.
_OBSERVED_ALPHA_RATIO = 0.2
# Bounds the time of an interval over many distinct values, and absorbs floating-point error in differences.
_BIN_COUNT, _DIFFERENCE_DIGITS = 1000, 9
# An interval within this distance of zero excludes a difference of practical significance.
_EQUIVALENCE_MARGIN = 0.1
# With a lower value, two cases would suffice for a significant result.
_MIN_REVERSAL = 1 / 3


def estimate_pass_at_k(graded: int, passed: int, k: int) -> float | None:
    """Estimate P(any of `k` trials passes), or None if `graded` < `k` (Chen et al. 2021, arXiv:2107.03374)."""
    return None if graded < k else 1 - comb(graded - passed, k) / comb(graded, k)


def estimate_pass_all_k(graded: int, passed: int, k: int) -> float | None:
    """Estimate P(all `k` trials pass), or None if `graded` < `k` (Yao et al. 2024, arXiv:2406.12045)."""
    return None if graded < k else comb(passed, k) / comb(graded, k)


def compute_mean_bounds(rates: Sequence[float | None]) -> Range:
    """Return the minimum and maximum of the mean of `rates` over all values of those that are None."""
    known_sum = fsum(rate for rate in rates if rate is not None)
    return known_sum / len(rates), (known_sum + rates.count(None)) / len(rates)


def compute_rate_interval(rates: Sequence[float]) -> Range:
    """Return the 95% interval of the mean of per-case `rates`. For binary rates it is the Clopper-Pearson interval."""
    histogram = Counter(rates)
    return _compute_bound(histogram, 0), _compute_bound(histogram, 1)


def estimate_mean(histogram: Counter[float | None]) -> tuple[float | None, Range]:
    """Return the mean of per-case values and its 95% interval, or None and its bounds if any value is None."""
    values = list(histogram.elements())
    bounds = compute_mean_bounds(values)
    return (None, bounds) if None in histogram else (bounds[0], compute_rate_interval(cast(list[float], values)))


@dataclass
class RateDifference:
    """The new pass rate minus the base pass rate, over the cases that both graded."""

    cases: int
    difference: float | None
    interval: Range | None
    reading: str
    """The interpretation of `interval`, as a sentence."""

    @property
    def is_drop(self) -> bool:
        return self.interval is not None and self.interval[1] < 0


def compute_paired_difference(
    base: Iterable[ScoreTotals], new: Iterable[ScoreTotals], alpha: float = ALPHA, *, is_score: bool = False
) -> RateDifference:
    """Compare `base` and `new`, which list the same cases in order, excluding cases that either did not grade.

    Scores can vary far less than passes do, so with `is_score` a small but consistent change is significant too.
    """
    pairs = Counter((before, after) for before, after in zip(base, new, strict=True) if before[0] and after[0])
    if not pairs:
        return RateDifference(0, None, None, "Too few trials to tell: no case was graded on both sides.")
    changes: dict[float, int] = defaultdict(int)
    for (before, after), cases in pairs.items():
        changes[after[1] / after[0] - before[1] / before[0]] += cases
    z_score = _compute_z_score(pairs)
    direction = copysign(1, z_score) if abs(z_score) > _get_critical_value(alpha * _OBSERVED_ALPHA_RATIO) else 0
    lowest = -_compute_reversal(pairs, {-change: cases for change, cases in changes.items()}) if direction > 0 else -1
    highest = _compute_reversal(pairs, changes) if direction < 0 else 1
    low, high = _compute_bound(changes, lowest, alpha), _compute_bound(changes, highest, alpha)
    if is_score and low <= 0 <= high:
        scaled_low, scaled_high = compute_difference_interval(list(Counter(changes).elements()), alpha)
        low, high = scaled_low if scaled_low > 0 else low, scaled_high if scaled_high < 0 else high
    mean = fmean(changes, changes.values())
    return RateDifference(pairs.total(), mean, (low, high), _interpret_interval(pairs.total(), (low, high), direction))


def compute_difference_interval(differences: Sequence[float], alpha: float = ALPHA) -> Range:
    """Return the interval of the mean of paired `differences`, if no unobserved one is larger than the largest.

    Between equal arms each difference is as likely to have either sign, so that assumption causes no false claim.
    """
    largest = round(max(map(abs, differences)), _DIFFERENCE_DIGITS)
    if not largest:
        return 0, 0
    bins = Counter(round(difference / largest * _BIN_COUNT) / _BIN_COUNT for difference in differences)
    rounding_error = fmean(differences) - largest * fmean(bins, bins.values())
    low, high = (largest * _compute_bound(bins, extreme, alpha) + rounding_error for extreme in (-1, 1))
    return low, high


def _get_critical_value(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)


def _compute_reversal(pairs: _PairHistogram, changes: Mapping[float, int]) -> float:
    """Return the maximum increase to assume for an unobserved case, given a significant decrease in `changes`.

    The default extreme is an increase from 0 to 1, which no number of repeats of five cases could outweigh.
    The allowance is the standard error of one case plus the fraction of cases that did not decrease.
    """
    noise = sqrt(fmean([(1 / before[0] + 1 / after[0]) / 2 for before, after in pairs], pairs.values()))
    allowance = max(_MIN_REVERSAL, noise) + fmean([change >= 0 for change in changes], changes.values())
    return min(1, max(allowance, max(changes)))


def _interpret_interval(cases: int, interval: Range, direction: float) -> str:
    low, high = interval
    if high < 0 or low > 0:
        return f"{'Worse' if high < 0 else 'Better'}, by more than chance explains."
    if low >= -_EQUIVALENCE_MARGIN and high <= _EQUIVALENCE_MARGIN:
        return f"No clear difference; any is within {_EQUIVALENCE_MARGIN * 100:.0f} points."
    if direction:
        change = "worse" if direction < 0 else "better"
        return f"Too few cases to tell in general, though {change} on the {pluralize(cases, 'case')} tried; add cases."
    return "Too few trials to tell; add cases or trials."


def _compute_z_score(pairs: _PairHistogram) -> float:
    """Return the z-score of the new pass count if no case changed (Mantel and Haenszel 1959)."""
    excess = variance = 0.0
    for ((old_graded, old_passed), (graded, passed)), cases in pairs.items():
        total = old_graded + graded
        pooled = (old_passed + passed) / total
        excess += cases * (passed - graded * pooled)
        variance += cases * old_graded * graded * pooled * (1 - pooled) / (total - 1)
    return excess / sqrt(variance) if variance > 0 else 0


def _compute_bound(histogram: Mapping[float, int], extreme: float, alpha: float = ALPHA) -> float:
    """Return the limit of the mean's interval on the side of `extreme`, the most extreme possible value.

    Gaffke's bound: add one value at `extreme`, draw weights from a flat Dirichlet distribution, and take the outer
    `alpha` / 2 quantile of the weighted mean, computed with Barndorff-Nielsen's r* saddlepoint approximation.
    """
    distances = [(0.0, 1), *((abs(extreme - value), count) for value, count in histogram.items())]
    if max(distances)[0] < 1e-9:
        return extreme
    total, critical_value = sum(count for _, count in distances), _get_critical_value(alpha)
    # Bisect on `gap`. A saddlepoint weights each value by 1 / (gap + distance), so a smaller gap is more extreme.
    min_gap, max_gap = 1e-15, 1e5
    for _ in range(30):
        gap = sqrt(min_gap * max_gap)
        harmonic = total / fsum(count / (gap + distance) for distance, count in distances)
        weights = [(harmonic / (gap + distance), count) for distance, count in distances]
        r = sqrt(max(0, -2 * fsum(count * log(weight) for weight, count in weights)))
        u = sqrt(fsum(count * (weight - 1) ** 2 for weight, count in weights))
        min_gap, max_gap = (gap, max_gap) if r > 0.1 and r + log(u / r) / r > critical_value else (min_gap, gap)
    return extreme - (harmonic - gap) if extreme > 0 else extreme + (harmonic - gap)
