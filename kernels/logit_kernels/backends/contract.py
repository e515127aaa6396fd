"""The interface of a backend: named operations on checked shapes, which return raw sums.

A row's linear predictor is z = x·coef + intercept + offset. A link turns z into that row's
probabilities, loss, residual or curvature, which are then returned, or summed over the rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

Array = np.ndarray
type Intercept = float | Array | None

# These are the quantities that a link computes, numbered as in cython/task.pxd. Those from ROW_LOSS
# on are multiplied by the row's weight.
LINEAR_PREDICTOR = 0
PROBABILITY = 1
ROW_LOSS = 2
CURVATURE = 3  # This is the loss's second derivative in z, times the change of z if one is given.
LOSS = 4  # This is the sum of the rows' losses.
RESIDUAL = 5  # This is the loss's derivative in z.
LOSS_AND_RESIDUAL = 6
QUANTITIES = {"log_loss": LOSS, "gradient": RESIDUAL, "loss_and_gradient": LOSS_AND_RESIDUAL}


class InvalidValueError(Exception):
    """A label, weight or sparse index was out of range. The caller determines which."""


class SparseRows(NamedTuple):
    """A CSR matrix as plain arrays. Row i has the entries from starts[i] up to starts[i + 1]."""

    values: Array
    columns: Array
    starts: Array
    shape: tuple[int, int]


class Matrix:
    """A backend's interface to a design matrix. `centre` is subtracted from its stored entries."""

    def __init__(self, values: Any, shape: tuple[int, ...], is_dense: bool, centre: Array | None):
        self.values = values
        self.shape = shape
        self.is_dense = is_dense
        self.centre = centre

    @property
    def entry_count(self) -> int:
        raise NotImplementedError

    @property
    def is_column_major(self) -> bool:
        """Whether the matrix is in Fortran order or CSC."""
        raise NotImplementedError

    def to_transposed(self) -> Matrix:
        raise NotImplementedError

    def to_row_major(self) -> Matrix:
        """Return an equal matrix whose rows are cheap to read. Only CSC is converted, to CSR."""
        raise NotImplementedError

    def split_rows(self, part_count: int) -> list[int]:
        """Return the `part_count + 1` row indices that bound parts of about equal work."""
        return [self.shape[0] * part // part_count for part in range(part_count + 1)]

    def take_rows(self, index: slice | Array) -> Matrix:
        raise NotImplementedError

    def can_read_without_copy(self, dtype: np.dtype) -> bool:
        """Return whether `read_block` needs no copy to give `dtype`."""
        raise NotImplementedError

    def read_block(self, start: int, stop: int, dtype: np.dtype) -> Array | SparseRows:
        """Return the centred rows as aligned arrays, with adjacent values along one axis."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Rows:
    """X with its labels, weights and offset, each of any real type, or None.

    `index` restricts a sum to the rows that it selects. It must be contiguous int64, and in range.
    """

    X: Matrix
    y: Array | None = None
    weights: Array | None = None
    offset: Array | None = None
    index: Array | None = None


class Model:
    """A linear model, whose `coef` has the shape (d,), or (k, d) for k outputs.

    The dtype of `coef` is the precision of a dense pass. A gradient has the shape of `coef`, with
    one more entry at the end of each row if there is an intercept. For the loss and the gradient,
    the rows of `coef` may be those of `stack_size` models. A `stack_size` of 0 means no stack.
    """

    def __init__(
        self, coef: Array, intercept: Intercept, is_softmax: bool, stack_size: int = 0
    ) -> None:
        self.coef = coef
        self.intercept = intercept
        self.is_softmax = is_softmax
        self.stack_size = stack_size

    def split_stack(self) -> list[Model]:
        shape: tuple[int, ...] = (self.stack_size,)
        if self.is_softmax:
            shape += (len(self.coef) // self.stack_size,)
        coefs = self.coef.reshape(*shape, self.coef.shape[1])
        if self.intercept is None:
            return [Model(coef, None, self.is_softmax) for coef in coefs]
        pairs = zip(coefs, np.reshape(self.intercept, shape), strict=True)
        return [Model(coef, intercept, self.is_softmax) for coef, intercept in pairs]


class Sums:
    """The summed loss (for a stack, each model's), the weight, and any float64 gradient."""

    def __init__(self, loss: Any, weight: float, gradient: Array | None = None) -> None:
        self.loss = loss
        self.weight = weight
        self.gradient: Any = gradient  # It is None if the operation computes no gradient.

    def __add__(self, other: Sums) -> Sums:
        gradient = None if other.gradient is None else self.gradient + other.gradient
        return Sums(self.loss + other.loss, self.weight + other.weight, gradient)


class LinkResult(NamedTuple):
    """Each row's result (empty for LOSS), any summed loss, and the summed weight."""

    values: Array
    loss: float
    weight: float


class Passes(Protocol):
    """The operations that multiply X by a model."""

    def compute_linear_predictor(self, rows: Rows, model: Model) -> Array: ...
    def score(self, rows: Rows, model: Model) -> Array: ...
    def compute_row_losses(self, rows: Rows, model: Model) -> Array: ...
    def log_loss(self, rows: Rows, model: Model) -> Sums: ...
    def gradient(self, rows: Rows, model: Model) -> Sums: ...
    def loss_and_gradient(self, rows: Rows, model: Model) -> Sums: ...
    def hessp(self, rows: Rows, model: Model, direction: Model, z: Array | None = None) -> Sums:
        """Return the Hessian times `direction` as the gradient. `z` is the linear predictor."""


class Backend(Passes, Protocol):
    @property
    def is_compiled(self) -> bool:
        """Whether the backend raises InvalidValueError itself, and takes the routes of routes.py.

        The caller of any other backend must validate the values first.
        """

    def compute_scalar_sigmoid(self, z: float) -> float: ...

    def sigmoid(self, z: Array, out: Array | None = None) -> Array:
        """Return the sigmoid of a 1-D `z`. `out` is contiguous, and float32 only if `z` is."""

    def apply_link(
        self,
        quantity: int,
        is_softmax: bool,
        z: Array,
        *,
        y: Array | None = None,
        weights: Array | None = None,
        change: Array | None = None,
        out: Array | None = None,
    ) -> LinkResult: ...

    def rmatvec(self, X: Matrix, factors: Array, with_intercept: bool) -> Array:
        """Return factorsᵀ X in float64. `with_intercept` gives X a last column of ones."""

    def sandwich(self, X: Matrix, factors: Array, with_intercept: bool) -> Array:
        """Return Xᵀ diag(factors) X. `factors` must not be negative, and X must not be CSC."""

    def compute_sandwich_diagonal(self, X: Matrix, factors: Array, with_intercept: bool) -> Array:
        """Return the diagonal of `sandwich`, for each column of `factors`."""
