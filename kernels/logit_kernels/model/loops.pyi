from ..backends.contract import Array

def scale_in_place(array: Array, factor: float) -> None: ...
def add_ridge(
    l2: float,
    factors: Array | None,
    theta: Array,
    gradient: Array | None,
    column_count: int,
    output_count: int,
) -> float: ...
def sum_absolute_changes(weights: Array, before: Array | None, after: Array) -> float: ...
