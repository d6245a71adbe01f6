"""How far the fast path's log-probabilities may stray.

A checkpoint's `fast_tolerance` is three times the median error that transformers shows when it rounds activations.
The limit on a percentile follows from it by one rule: rounding errors thin out at least exponentially, so each
further multiple of the tolerance halves the share of tokens that may lie beyond it.
"""

import json
import math
import statistics
from pathlib import Path

from serving import CHECKPOINTS


def text_config(folder: Path) -> dict:
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)


def has_experts(folder: Path) -> bool:
    return any(text_config(folder).get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def fast_tolerance(folder: Path) -> float:
    return json.loads((folder / "expected.json").read_text())["fast_tolerance"]


# The loosest tolerances leave room for the FP8 or FP4 activations that a checkpoint permits, which nibble does not
# use. Those of unquantized checkpoints leave room only for bf16 and int8, so the largest of them caps the rest.
MAX_TAIL_TOLERANCE = max(map(fast_tolerance, CHECKPOINTS.glob("plain-*")))


def assert_median(errors: list[float], folder: Path) -> None:
    assert statistics.median(errors) <= fast_tolerance(folder), "the median error is too large"


def assert_tail(errors: list[float], folder: Path) -> None:
    # Rounding picks another expert for a few tokens in a hundred, and their errors can be of any size.
    for percentile in (90,) if has_experts(folder) else (90, 99):
        error = sorted(errors)[math.ceil(len(errors) * percentile / 100) - 1]
        limit = min(fast_tolerance(folder), MAX_TAIL_TOLERANCE) * math.log2(100 / (100 - percentile))
        assert error <= limit, f"the {percentile}th percentile of the errors is too large"
