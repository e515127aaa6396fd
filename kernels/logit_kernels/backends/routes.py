"""The choice of how a compiled backend traverses X, and the routes that take several passes."""

import numpy as np

from .. import tuning
from . import BACKENDS, load_backend
from .contract import (
    CURVATURE,
    LOSS,
    LOSS_AND_RESIDUAL,
    PROBABILITY,
    RESIDUAL,
    ROW_LOSS,
    Array,
    Backend,
    LinkResult,
    Matrix,
    Model,
    Rows,
    Sums,
)

FUSED = "fused"  # One read of each block serves both products and the link.
TRANSPOSED = "transposed"  # X is read twice, along its columns.
EACH_CLASS = "each class"  # X is read twice for each class.

SHORT_COLUMN_LENGTH = tuning.SHORT_COLUMN_LENGTH
# With few rows and more columns than this, threads gain from sharing the columns instead.
VERY_WIDE_COLUMNS = 32 * SHORT_COLUMN_LENGTH


def get_backend(name: str) -> Backend:
    return BACKENDS[name] if isinstance(name, str) and name in BACKENDS else load_backend(name)


def plan_pass(X: Matrix, model: Model) -> str:
    """Return the route, which depends only on the shapes and the layout."""
    row_count, column_count = X.shape
    if model.stack_size or (X.is_dense and column_count <= SHORT_COLUMN_LENGTH):
        return FUSED
    if X.is_dense:
        has_short_columns = 1 < row_count < SHORT_COLUMN_LENGTH and X.is_column_major
        has_few_rows = row_count < tuning.FEW_ROWS and column_count > VERY_WIDE_COLUMNS
        return TRANSPOSED if has_short_columns or has_few_rows else FUSED
    if X.is_column_major:
        return TRANSPOSED
    # A table of all classes' coefficients would take longer to fill than the entries to read.
    return EACH_CLASS if model.coef.ndim == 2 and X.entry_count < column_count else FUSED


def sandwich(backend: Backend, X: Matrix, factors: Array, with_intercept: bool) -> Array:
    if backend.is_compiled and X.is_dense and X.shape[1] >= tuning.BLAS_COLUMNS:
        from . import tiled

        return tiled.sandwich(X, factors, with_intercept)
    return backend.sandwich(X, factors, with_intercept)


class StagedPasses:
    """The contract's `Passes`, as separate calls of a backend's two products and its link."""

    def __init__(self, backend: Backend, route: str) -> None:
        self.backend = backend
        self.route = route

    def _matvec(self, X: Matrix, coef: Array) -> Array:
        return self.backend.compute_linear_predictor(Rows(X), Model(coef, None, is_softmax=False))

    @np.errstate(invalid="ignore", over="ignore")
    def compute_linear_predictor(self, rows: Rows, model: Model) -> Array:
        if self.route == TRANSPOSED:
            z = self.backend.rmatvec(rows.X.to_transposed(), model.coef.T, False).T
        else:
            z = np.array([self._matvec(rows.X, coef) for coef in model.coef]).T
        for term in (model.intercept, rows.offset):
            if term is not None:
                z += term
        return z

    def _apply_link(self, quantity: int, rows: Rows, model: Model) -> LinkResult:
        z = self.compute_linear_predictor(rows, model)
        return self.backend.apply_link(
            quantity, model.is_softmax, z, y=rows.y, weights=rows.weights
        )

    # If the weights overflow float32, the caller detects it and repeats the pass in float64.
    @np.errstate(invalid="ignore", over="ignore")
    def _compute_sums(self, link_result: LinkResult, X: Matrix, model: Model) -> Sums:
        factors = np.ascontiguousarray(link_result.values.T)
        if self.route == TRANSPOSED:
            precision = model.coef.dtype if X.is_dense else factors.dtype
            sums = self._matvec(X.to_transposed(), factors.astype(precision, copy=False)).T
        else:
            sums = np.array([self.backend.rmatvec(X, row, False) for row in factors])
        if model.intercept is not None:
            sums = np.concatenate((sums, factors.sum(axis=-1, keepdims=True)), -1)
        return Sums(link_result.loss, link_result.weight, np.ascontiguousarray(sums, np.float64))

    def score(self, rows: Rows, model: Model) -> Array:
        return self._apply_link(PROBABILITY, rows, model).values

    def compute_row_losses(self, rows: Rows, model: Model) -> Array:
        return self._apply_link(ROW_LOSS, rows, model).values

    def log_loss(self, rows: Rows, model: Model) -> Sums:
        link_result = self._apply_link(LOSS, rows, model)
        return Sums(link_result.loss, link_result.weight)

    def gradient(self, rows: Rows, model: Model) -> Sums:
        return self._compute_sums(self._apply_link(RESIDUAL, rows, model), rows.X, model)

    def loss_and_gradient(self, rows: Rows, model: Model) -> Sums:
        return self._compute_sums(self._apply_link(LOSS_AND_RESIDUAL, rows, model), rows.X, model)

    def hessp(self, rows: Rows, model: Model, direction: Model, z: Array | None = None) -> Sums:
        z = self.compute_linear_predictor(rows, model) if z is None else z
        change = self.compute_linear_predictor(Rows(rows.X), direction)
        link_result = self.backend.apply_link(
            CURVATURE, model.is_softmax, z, weights=rows.weights, change=change
        )
        return self._compute_sums(link_result, rows.X, model)
