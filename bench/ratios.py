"""The ratio of two times, with a confidence interval, from paired measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE_LEVEL = 0.95
TRIMMED_FRACTION = 0.2  # This share of each tail is discarded, since interruptions cause outliers.
MIN_TRIMMED_COUNT = 6  # With fewer ratios, trimming would make the interval too narrow.


@dataclass(frozen=True)
class Ratio:
    """An estimate. The true ratio is within a factor of `1 + uncertainty` of `value`."""

    value: float
    uncertainty: float

    @property
    def lower_bound(self) -> float:
        return self.value / (1 + self.uncertainty)

    @property
    def upper_bound(self) -> float:
        return self.value * (1 + self.uncertainty)

    def __contains__(self, value: float) -> bool:
        return self.lower_bound <= value <= self.upper_bound


def estimate_ratio(ratios: Sequence[float] | np.ndarray) -> Ratio:
    """Return the trimmed geometric mean of independent `ratios`, with its confidence interval.

    The interval is Tukey and McLaughlin's: Student's t with the winsorised variance of the
    logarithms. A single ratio has infinite uncertainty.
    """
    from scipy.special import stdtrit

    logarithms = np.sort(np.log(ratios))
    count = len(logarithms)
    trimmed_count = int(TRIMMED_FRACTION * count) if count >= MIN_TRIMMED_COUNT else 0
    retained = logarithms[trimmed_count : count - trimmed_count]
    value = math.exp(retained.mean())
    if count == 1:
        return Ratio(value, math.inf)
    winsorised = np.clip(logarithms, retained[0], retained[-1])
    degrees_of_freedom = len(retained) - 1
    variance = count * winsorised.var() / (len(retained) * degrees_of_freedom)
    quantile = stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2)
    return Ratio(value, math.expm1(quantile * math.sqrt(variance)))
