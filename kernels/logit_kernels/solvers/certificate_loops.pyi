from ..backends.contract import Array
from ..model.penalty import Penalty

def compute_penalty_gap(
    point: Array, slopes: Array, norms: Array, rounding: float, penalty: Penalty
) -> tuple[float, float]: ...
def sum_divergences(
    probabilities: Array,
    changes: Array,
    end_probabilities: Array,
    end_scores: Array,
    labels: Array | None,
    weights: Array | None,
    scale: float,
    min_fraction: float,
) -> tuple[float, float, bool]: ...
