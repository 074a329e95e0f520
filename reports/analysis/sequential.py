"""A test of the mean of paired differences that stays valid when it is evaluated after every observation.

Each bet stakes a fixed fraction of its wealth on the next difference exceeding a hypothesized mean. If that is the
true mean, the average wealth of the bets is a nonnegative martingale (an e-process), which by Ville's inequality ever
reaches 1 / alpha with probability at most alpha (Waudby-Smith and Ramdas 2020, arXiv:2010.09686).
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import exp, fsum, log, log1p, sqrt
from typing import Literal

from evalfleet.records.decisions import EvidencePoint
from evalfleet.records.results import Range

NEGLIGIBLE_DIFFERENCE = 0.05
"""A test ends without a direction once its interval lies within this distance of zero."""
WORSE_SHARE = 0.8
"""The share of the error rate that "worse" gets. The rest is for "better", which therefore takes longer."""
_MAX_BET, _BET_RATIO = 0.8, 0.7
_MAX_TRAJECTORY_POINTS = 100


def list_bets(max_count: int) -> list[float]:
    """Return the fractions to stake, down to the smallest that can decide a test of `max_count` observations."""
    bets = [_MAX_BET]
    while bets[-1] * _BET_RATIO > 5 / sqrt(max_count):
        bets.append(bets[-1] * _BET_RATIO)
    return bets


def compute_log_evidence(histogram: Mapping[float, int], mean: float, bets: Sequence[float]) -> float:
    """Return the log of the e-value for a mean above `mean`, given the count of each difference in [-1, 1]."""
    return _compute_log_mean(
        fsum(count * _compute_log_gain(difference, mean, bet) for difference, count in histogram.items())
        for bet in bets
    )


def compute_lower_bound(histogram: Mapping[float, int], bets: Sequence[float], threshold: float) -> float:
    """Return the lowest mean whose e-value is below `threshold`. The e-value decreases with the mean."""
    low, high = -1.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        is_rejected = compute_log_evidence(histogram, middle, bets) >= log(threshold)
        low, high = (middle, high) if is_rejected else (low, middle)
    return low


def _compute_log_gain(difference: float, mean: float, bet: float) -> float:
    # The lowest difference, -1, loses exactly the stake.
    return log1p(bet * (difference - mean) / (1 + mean))


def _compute_log_mean(logs: Iterable[float]) -> float:
    largest = max(values := list(logs))
    return largest + log(sum(exp(value - largest) for value in values) / len(values))


class _EProcess:
    """`compute_log_evidence` for `sign` times the differences, updated in constant time."""

    def __init__(self, sign: int, mean: float, bets: Sequence[float]) -> None:
        self._sign, self._mean, self._bets = sign, mean, bets
        self._log_wealths = [0.0] * len(bets)
        self.value = 1.0

    def add_difference(self, difference: float) -> None:
        if (signed := self._sign * difference) != self._mean:
            for index, bet in enumerate(self._bets):
                self._log_wealths[index] += _compute_log_gain(signed, self._mean, bet)
            self.value = exp(min(_compute_log_mean(self._log_wealths), 100))


class SequentialTest:
    """A two-sided test at level `alpha`. The caller may lower `alpha` between observations."""

    def __init__(self, max_count: int, alpha: float) -> None:
        self.alpha, self.count = alpha, 0
        self._bets, self._sum = list_bets(max_count), 0.0
        self._histogram: Counter[float] = Counter()
        self._better, self._worse = (_EProcess(sign, 0, self._bets) for sign in (1, -1))
        self._above_margin, self._below_margin = (
            _EProcess(sign, -NEGLIGIBLE_DIFFERENCE, self._bets) for sign in (1, -1)
        )
        self._points: list[EvidencePoint] = []
        self._stride = 1

    @property
    def worse_threshold(self) -> float:
        return 1 / (self.alpha * WORSE_SHARE)

    @property
    def better_threshold(self) -> float:
        return 1 / (self.alpha * (1 - WORSE_SHARE))

    @property
    def decision(self) -> Literal["better", "worse", "undecided"]:
        if self._worse.value >= self.worse_threshold:
            return "worse"
        return "better" if self._better.value >= self.better_threshold else "undecided"

    @property
    def is_negligible(self) -> bool:
        return self._above_margin.value >= self.better_threshold and self._below_margin.value >= self.worse_threshold

    @property
    def mean(self) -> float | None:
        return self._sum / self.count if self.count else None

    def add_difference(self, difference: float) -> None:
        self.count, self._sum = self.count + 1, self._sum + difference
        self._histogram[difference] += 1
        for process in (self._better, self._worse, self._above_margin, self._below_margin):
            process.add_difference(difference)
        if self.count % self._stride == 0:
            self._points.append(self._get_point())
            if len(self._points) == _MAX_TRAJECTORY_POINTS:
                self._points, self._stride = self._points[1::2], 2 * self._stride

    def compute_interval(self) -> Range | None:
        """Return the current interval of the confidence sequence."""
        if not self.count:
            return None
        negated = {-difference: count for difference, count in self._histogram.items()}
        low = compute_lower_bound(self._histogram, self._bets, self.better_threshold)
        return low, -compute_lower_bound(negated, self._bets, self.worse_threshold)

    def list_trajectory(self) -> list[EvidencePoint]:
        """Return evenly spaced points, and the latest."""
        return [*self._points, self._get_point()] if self.count % self._stride else self._points

    def _get_point(self) -> EvidencePoint:
        return EvidencePoint(self.count, self._sum / self.count, self._better.value, self._worse.value)
