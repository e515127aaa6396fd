from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..backends.contract import Array

def compute_record_scores(
    records: Sequence[Any],
    keys: tuple[Hashable, ...],
    targets: tuple[int | dict[Hashable, int], ...],
    coef: Array,
    intercept: object,
    read_value: Callable[[int, Any], tuple[int, float]],
) -> Array: ...
