"""Reading a verifier's reward files, and combining the rewards of several steps."""

import json
import math
import os
from fractions import Fraction
from pathlib import Path
from statistics import fmean

from evalfleet.filesystem.trees import read_entry
from evalfleet.records.harbor import MAIN_REWARD, Rewards

_MAX_FILE_BYTES = 1 << 16


def read_rewards(directory: Path) -> Rewards:
    """Return the rewards in `directory`. Raise `ValueError` if they are missing or malformed."""
    for name, parse_text in (("reward.json", _parse_json), ("reward.txt", _parse_number)):
        if not os.path.lexists(directory / name):
            continue
        # A symlink would be resolved on the worker, and a FIFO would block it.
        entry = read_entry(f"{directory}/{name}", name, unlock=True)
        if entry is None or entry.kind != "file" or entry.size > _MAX_FILE_BYTES:
            raise ValueError(f"{name} is not a regular file of at most {_MAX_FILE_BYTES:,} bytes")
        with open(os.open(directory / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            text = (file.read(_MAX_FILE_BYTES) or b"").decode("utf-8-sig", errors="replace")
        try:
            rewards = parse_text(text)
        except ValueError, OverflowError, RecursionError:
            rewards = {}
        if not rewards or not all(map(math.isfinite, rewards.values())):
            expected = "one finite number" if parse_text is _parse_number else "an object of finite numbers"
            raise ValueError(f"{name} holds {text[:200]!r}, not {expected}")
        return rewards
    raise ValueError("it wrote neither reward.txt nor reward.json to /logs/verifier")


def _parse_number(text: str) -> Rewards:
    return {MAIN_REWARD: float(text)}


def _parse_json(text: str) -> Rewards:
    document = json.loads(text)
    if not isinstance(document, dict) or not all(isinstance(value, int | float) for value in document.values()):
        return {}
    return {name: float(value) for name, value in document.items()}


def average_rewards(step_rewards: list[Rewards]) -> Rewards:
    """Return the mean of each reward. A step that lacks one counts as 0."""
    names = dict.fromkeys(name for rewards in step_rewards for name in rewards)
    count = len(step_rewards)
    return {name: float(sum(Fraction(rewards.get(name, 0)) for rewards in step_rewards) / count) for name in names}


def compute_score(rewards: Rewards) -> float:
    """Return `reward`, or without one the mean of the others, each limited to the range 0 to 1."""
    values = [rewards[MAIN_REWARD]] if MAIN_REWARD in rewards else rewards.values()
    return fmean(min(max(value, 0.0), 1.0) for value in values)
