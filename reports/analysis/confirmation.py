"""The rule that tells a regression from chance, and chooses the next rerun of a suspected case."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil, comb, log
from typing import Literal

from evalfleet.records.decisions import BaseSource, Confirmation, ObservedChanges, Rerun, Side, Suspect

CaseVerdict = Literal["regressions", "cleared", "unconfirmed"]
"""The name of the `Comparison` list that a suspect belongs to."""

MAX_PROBES = 7
# The shares of the error rate for the test that reruns both sides, and for the test that reruns the new side alone.
_PAIRED_SHARE, _UNPAIRED_SHARE = 0.8, 0.2
# A subject counts as deterministic after this many reruns of its suspects, if no case has had two outcomes.
_DETERMINISM_RERUNS = 24
_MAX_UNPAIRED_RERUNS = 24
_PROBE_RERUNS = 2
_MIN_BUDGET, _MAX_BUDGET = 60, 10_000


def compute_default_budget(trial_count: int) -> int:
    """Return the number of reruns allowed to an arm that has `trial_count` planned trials."""
    return min(max(trial_count, _MIN_BUDGET), _MAX_BUDGET)


def compute_exact_p_value(suspect: Suspect) -> float:
    """Return the probability that the base gets all of a case's passes by chance (Fisher's exact test)."""
    if suspect.min_score is not None:  # only the mean scores are known
        return 1
    return 1 / comb(suspect.base_count + suspect.new_count, suspect.base_count)


def count_required_pairs(p_value: float, candidate_count: int, alpha: float) -> int:
    """Return how many times in a row the base must pass while the new side fails, to confirm a suspect.

    If both sides pass with probability p, one such pair has probability p(1 - p), which is at most 1/4. Bonferroni's
    correction need count only the cases that could have been suspects, given their totals (Tarone 1990).
    """
    return max(0, ceil(log(p_value * candidate_count / alpha, 4) - 1e-9)) if p_value else 0


def compute_max_likelihood(pass_count: int, fail_count: int) -> float:
    """Return the highest probability, over all pass rates, of `pass_count` passes and then `fail_count` fails."""
    rate = pass_count / (pass_count + fail_count)
    return rate**pass_count * (1 - rate) ** fail_count


@dataclass
class _SideReruns:
    passes: list[bool] = field(default_factory=list)
    count: int = 0
    """Includes errors."""
    has_error: bool = False


class Assessment:
    """The verdict on each suspect of `changes`, given `reruns`."""

    def __init__(
        self,
        changes: ObservedChanges,
        base_source: BaseSource = "stored",
        reruns: Iterable[Rerun] = (),
        retry_index: int = 0,
    ) -> None:
        self._changes, self._base_source = changes, base_source
        self._reruns: dict[tuple[str, Side], _SideReruns] = defaultdict(_SideReruns)
        for index, rerun in enumerate(reruns):
            side, suspect = self._reruns[rerun.case, rerun.side], changes.suspects.get(rerun.case)
            side.count += 1
            if (passed := _is_pass(rerun, suspect)) is None:
                side.has_error |= index >= retry_index
            else:
                side.passes.append(passed)
        probes = [self._reruns[case, "new"] for case in changes.probes]
        # A base that fails every rerun is no sign of noise: something outside its plan may have changed.
        self._is_noisy = (
            changes.has_flappy_case
            or any(len(set(side.passes)) > 1 for side in self._reruns.values())
            or any(True in self._reruns[case, "new"].passes for case in changes.suspects)
            or any(False in probe.passes for probe in probes)
        )
        self._is_probed = all(len(probe.passes) >= _PROBE_RERUNS for probe in probes)

    @classmethod
    def from_confirmation(cls, confirmation: Confirmation) -> Assessment:
        return cls(confirmation.changes, confirmation.base_source, confirmation.reruns, confirmation.retry_index)

    def get_verdict(self, case: str) -> CaseVerdict:
        suspect, new, base = self._changes.suspects[case], self._reruns[case, "new"], self._reruns[case, "base"]
        if True in new.passes:
            return "cleared"
        pair_count = min(len(new.passes), [*base.passes, False].index(False))
        if pair_count >= self.count_required_pairs(case) or self._is_unpaired_significant(suspect, len(new.passes)):
            return "regressions"
        if not self._is_noisy:
            is_measured = self._is_probed and len(new.passes) >= self._determinism_rerun_count
            return "regressions" if is_measured and not self._can_pair(case) else "unconfirmed"
        has_base_failed = False in base.passes and self._base_source == "stored"
        if has_base_failed and not self._is_unpaired_significant(suspect, _MAX_UNPAIRED_RERUNS):
            return "cleared"
        return "unconfirmed"

    def count_required_pairs(self, case: str) -> int:
        p_value, changes = compute_exact_p_value(self._changes.suspects[case]), self._changes
        return count_required_pairs(p_value, changes.candidate_count, changes.alpha * _PAIRED_SHARE)

    def list_next_reruns(self) -> list[tuple[str, Side, int]]:
        """Return the case, side and number of the next rerun of each case that needs one."""
        unconfirmed = [case for case in self._changes.suspects if self.get_verdict(case) == "unconfirmed"]
        sides = {case: self._choose_side(case) for case in unconfirmed}
        if not self._is_noisy and not all(map(self._can_pair, unconfirmed)):
            probes = (case for case in self._changes.probes if len(self._reruns[case, "new"].passes) < _PROBE_RERUNS)
            sides |= dict.fromkeys(probes, "new")
        return [
            (case, side, reruns.count + 1)
            for case, side in sides.items()
            if side and not (reruns := self._reruns[case, side]).has_error
        ]

    def _choose_side(self, case: str) -> Side | None:
        new_count, base_count = (len(self._reruns[case, side].passes) for side in ("new", "base"))
        if self._can_pair(case):
            return "base" if base_count < new_count else "new"
        return (
            "new" if new_count < (_MAX_UNPAIRED_RERUNS if self._is_noisy else self._determinism_rerun_count) else None
        )

    def _can_pair(self, case: str) -> bool:
        base = self._reruns[case, "base"]
        return self._base_source != "unavailable" and not base.has_error and False not in base.passes

    def _is_unpaired_significant(self, suspect: Suspect, rerun_count: int) -> bool:
        if suspect.min_score is not None:
            return False
        likelihood = compute_max_likelihood(suspect.base_count, suspect.new_count + rerun_count)
        return self._changes.case_count * likelihood <= self._changes.alpha * _UNPAIRED_SHARE

    @property
    def _determinism_rerun_count(self) -> int:
        return ceil(_DETERMINISM_RERUNS / len(self._changes.suspects))


def _is_pass(rerun: Rerun, suspect: Suspect | None) -> bool | None:
    """Return None if `rerun` has no result by the measure that `suspect` is suspected for."""
    if suspect and suspect.min_score is not None:
        return None if rerun.score is None else rerun.score >= suspect.min_score
    return None if rerun.status == "error" else rerun.status == "pass"
