import random
from fractions import Fraction
from itertools import combinations
from math import comb
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.reports.analysis.statistics import (
    compute_mean_bounds,
    compute_paired_difference,
    compute_rate_interval,
    estimate_pass_all_k,
    estimate_pass_at_k,
)

SIMULATION_COUNT = 300
# The lower limit of observed coverage in 300 simulations when the true coverage is 95%.
MIN_COVERAGE = 0.92
# A sampler of a task's pass probability, and the population mean.
POPULATIONS = {
    "constant": (lambda rng: 0.5, 0.5),
    "uniform": (lambda rng: rng.random(), 0.5),
    "always or never": (lambda rng: float(rng.random() < 0.8), 0.8),
    "nearly always": (lambda rng: rng.betavariate(3.8, 0.2), 0.95),
    "rarely": (lambda rng: rng.betavariate(0.3, 1.7), 0.15),
}
# A sampler of a task's pass probabilities before and after a change, and the mean difference.
CHANGES = {
    "none": (lambda rng: (rng.random(),) * 2, 0),
    "halves every task": (lambda rng: (probability := rng.random(), probability / 2), -0.25),
    "breaks one task in four": (lambda rng: (1, rng.random() > 0.25), -0.25),
    "breaks, fixes or preserves": (lambda rng: rng.choice([(1, 0), (0, 1), (1, 1)]), 0),
    "reshuffles": (lambda rng: (rng.random(), rng.random()), 0),
}
SIZES = [(1, 1), (1, 20), (3, 10), (5, 10), (7, 1), (7, 5), (30, 3)]
counts = st.integers(1, 12).flatmap(lambda graded: st.tuples(st.just(graded), st.integers(0, graded)))


def sample_trials(rng, probability, repeats):
    return repeats, sum(rng.random() < probability for _ in range(repeats))


def simulate_differences(sample, tasks, repeats):
    rng = random.Random(1)
    for _ in range(SIMULATION_COUNT):
        before, after = zip(*(sample(rng) for _ in range(tasks)), strict=True)
        yield compute_paired_difference(
            *([sample_trials(rng, probability, repeats) for probability in side] for side in (before, after))
        )


def test_pass_at_k_and_pass_all_k_match_exhaustive_enumeration():
    for graded in range(1, 10):
        for passed in range(graded + 1):
            for k in range(1, graded + 1):
                draws = list(combinations([True] * passed + [False] * (graded - passed), k))
                assert estimate_pass_at_k(graded, passed, k) == pytest.approx(
                    Fraction(sum(map(any, draws)), len(draws))
                )
                assert estimate_pass_all_k(graded, passed, k) == pytest.approx(
                    Fraction(sum(map(all, draws)), len(draws))
                )


def test_with_fewer_than_k_trials_both_are_unknown_and_the_mean_is_bounded():
    assert (estimate_pass_at_k(2, 2, 3), estimate_pass_all_k(2, 2, 3), estimate_pass_at_k(0, 0, 1)) == (
        None,
        None,
        None,
    )
    assert compute_mean_bounds([1, 0, None, None]) == (0.25, 0.75)


@pytest.mark.parametrize(("cases", "passed"), [(1, 0), (7, 0), (7, 6), (20, 1), (100, 50), (500, 3)])
def test_single_trials_get_the_exact_binomial_bound(cases, passed):
    _, high = compute_rate_interval([1] * passed + [0] * (cases - passed))
    tail = sum(comb(cases, n) * high**n * (1 - high) ** (cases - n) for n in range(passed + 1))
    assert tail == pytest.approx(0.025, abs=0.002)
    assert compute_rate_interval([0] * passed + [1] * (cases - passed))[0] == pytest.approx(1 - high)


def test_a_million_cases_get_the_normal_interval():
    assert compute_rate_interval([0, 1] * 500_000) == pytest.approx((0.5 - 0.00098, 0.5 + 0.00098), abs=2e-6)


@pytest.mark.parametrize("name", POPULATIONS)
def test_a_rates_interval_covers_the_true_rate(name):
    (sample, true_value), rng = POPULATIONS[name], random.Random(1)
    for tasks, repeats in SIZES:
        runs = (
            [sample_trials(rng, sample(rng), repeats)[1] / repeats for _ in range(tasks)]
            for _ in range(SIMULATION_COUNT)
        )
        assert fmean(low <= true_value <= high for low, high in map(compute_rate_interval, runs)) >= MIN_COVERAGE, (
            tasks,
            repeats,
        )


def test_pooling_repeats_as_independent_samples_undercovers():
    (sample, true_value), rng = POPULATIONS["always or never"], random.Random(1)
    pooled = (compute_rate_interval([sample(rng) for _ in range(7)] * 20) for _ in range(SIMULATION_COUNT))
    assert fmean(low <= true_value <= high for low, high in pooled) < 0.7


@pytest.mark.parametrize("name", CHANGES)
def test_a_differences_interval_covers_the_true_difference(name):
    sample, true_value = CHANGES[name]
    for size in SIZES:
        intervals = (change.interval for change in simulate_differences(sample, *size))
        assert fmean(low <= true_value <= high for low, high in intervals) >= MIN_COVERAGE, size


@pytest.mark.parametrize("size", [(3, 20), (7, 5), (30, 3), (200, 1)])
def test_false_positive_rate_of_drops_is_bounded(size):
    assert fmean(change.is_drop for change in simulate_differences(CHANGES["none"][0], *size)) <= 0.035


@pytest.mark.parametrize(("size", "after"), [((4, 10), 0.05), ((7, 10), 0.4), ((30, 5), 0.6), ((200, 1), 0.7)])
def test_large_drop_from_90_percent_is_detected(size, after):
    assert fmean(change.is_drop for change in simulate_differences(lambda rng: (0.9, after), *size)) >= 0.9


@pytest.mark.parametrize(
    ("base", "new", "reading"),
    [
        ([(1, 1)] * 2, [(1, 0)] * 2, "Too few trials to tell"),
        ([(5, 5)] * 7, [(5, 5)] * 7, "Too few trials to tell"),
        ([(50, 50)] * 9, [(50, 0)] + [(50, 50)] * 8, "Too few cases to tell in general, though worse"),
        ([(1, 1)] * 100, [(1, 1)] * 100, "No clear difference"),
        ([(5, 0)] * 4, [(5, 5)] * 4, "Better"),
        ([(0, 0), (1, 1)], [(1, 1), (0, 0)], "Too few trials to tell: no case was graded"),
    ],
)
def test_reading_matches_the_interval(base, new, reading):
    assert compute_paired_difference(base, new).reading.startswith(reading)


@given(st.lists(st.floats(0, 1), min_size=1))
def test_rate_interval_contains_the_mean_and_has_positive_width(rates):
    low, high = compute_rate_interval(rates)
    assert 0 <= low <= fmean(rates) <= high <= 1
    assert high - low > 0.01


@given(st.lists(st.tuples(counts, counts), min_size=1))
def test_swapping_the_sides_mirrors_the_difference(pairs):
    base, new = zip(*pairs, strict=True)
    change, mirrored = compute_paired_difference(base, new), compute_paired_difference(new, base)
    low, high = change.interval
    assert -1 <= low <= change.difference <= high <= 1
    assert high - low > 0.01
    assert mirrored.interval == pytest.approx((-high, -low))
