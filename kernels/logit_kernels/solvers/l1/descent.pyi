from collections.abc import Callable
from typing import Any

from ...backends.contract import Array
from ...model.penalty import Penalty

class Quadratic:
    predicted_decrease: float
    sweep_count: int
    def set_parameters(self, indices: Array, penalty: Penalty, means: Array) -> None: ...

class Gram(Quadratic):
    factor_size: int
    def __init__(
        self,
        matrix: Array,
        ridge: Array,
        gradient: Array,
        objective: float,
        sweep_order: Array,
        try_cholesky: Callable[[Array], Array | None],
    ) -> None: ...
    def minimize(
        self,
        point: Array,
        gradient: Array,
        l1: float,
        l2: float,
        relative_tolerance: float,
        absolute_tolerance: float,
        is_exact: bool,
    ) -> bool: ...

class Columns(Quadratic):
    @property
    def is_finite(self) -> bool: ...
    def minimize(
        self,
        point: Array,
        gradient: Array,
        l1: float,
        l2: float,
        relative_tolerance: float,
        absolute_tolerance: float,
        objective: float,
        max_sweeps: int,
    ) -> bool: ...

class DenseColumns(Columns):
    def __init__(
        self, columns: Array, slots: Array, scales: Array, curvatures: Array, has_intercept: bool
    ) -> None: ...

class BinaryColumns(Columns):
    def __init__(
        self, matrix: Any, slots: Array, curvatures: Array, has_intercept: bool
    ) -> None: ...

class GroupedColumns(BinaryColumns):
    def __init__(self, matrix: Any, slots: Array, curvatures: Array, groups: Array) -> None: ...

class SoftmaxColumns(Columns):
    def __init__(
        self, matrix: Any, slots: Array, classes: Array, probabilities: Array, weight_roots: Array
    ) -> None: ...

def scale_columns(values: Array, origins: Array, out: Array) -> Array: ...
def find_first_entries(starts: Array, rows: Array, min_row: int) -> Array: ...
