"""Accurate sums over many rows: short runs in working precision, then Kahan totals in float64."""

from functools import partial

import numpy as np

from .internals import inline_subroutine, subroutine
from .vectors import Pointer, define_constant

# A float32 sum keeps its promised accuracy if no term passes through more than this many additions
# on its way to a float64 total.
get_max_sum_depth = define_constant(lambda info: 16 if info.bits == 32 else 64)
# A product adds this many terms in sequence before it starts a new accumulator.
get_run_length = define_constant(lambda info: 8 if info.bits == 32 else 64)


@inline_subroutine
def add_compensated(total: float, term: float) -> tuple[float, float]:
    """Return `total + term` and its rounding error, which is 0 if the sum is not finite."""
    new_total = total + term
    is_finite = new_total - new_total == 0
    return new_total, term - (new_total - total) if is_finite else 0.0


@subroutine
def flush_sums(partial_sums: Pointer, totals: Pointer, count: int) -> None:
    """Move `partial_sums` into `totals`, and leave the rounding errors for the next flush."""
    for j in range(count):
        totals[j], partial_sums[j] = add_compensated(totals[j], np.float64(partial_sums[j]))


@partial(subroutine, fastmath={"reassoc"})
def sum_values(values: Pointer, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += values[i]
    return total
