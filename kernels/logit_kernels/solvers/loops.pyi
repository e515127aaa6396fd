from ..backends.contract import Array

def dot(a: Array, b: Array) -> float: ...
def add_scaled(target: Array, scale: float, source: Array) -> None: ...
def centre_gradients(gradients: Array, means: Array) -> None: ...
def centre_matrix(matrix: Array, means: Array) -> None: ...
def coordinate_descent(
    hessian: Array, penalties: Array, point: Array, gradient: Array, sweeps: int, enough: float
) -> tuple[float, float]: ...
def column_descent(
    rows: Array,
    starts: Array,
    entries: Array,
    means: Array,
    diagonal: Array,
    l1: float,
    l2: float,
    point: Array,
    gradient: Array,
    row_count: int,
    sweeps: int,
    enough: float,
) -> tuple[float, float]: ...
