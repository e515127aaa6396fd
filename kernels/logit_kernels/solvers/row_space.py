"""An equivalent smaller problem, for dense data with more columns than rows.

Under L2 the optimal coefficients are w = Xᵀa for some a, by the representer theorem. Let
XXᵀ = LLᵀ and v = Lᵀa. Then Xw = Lv and ‖w‖ = ‖v‖, so a fit on the square matrix L has the same
scores and the same penalty.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf

from ..backends import routes
from ..backends.contract import Array
from ..data.design import Dense
from ..model.layout import ParameterLayout
from ..tuning import SLAB_VALUES
from .factor import call_lapack
from .problem import Problem

# A column whose sum of squares exceeds the median column's by this factor would leave the others
# too few digits in XXᵀ, so it stays a separate column.
LARGE_SQUARE_RATIO = 1e6
# About this many evenly spaced rows estimate those sums.
PROBE_ROW_COUNT = 16
# These fractions of XXᵀ's diagonal and of the L2 strength are added to that diagonal, so that
# dependent or empty rows do not make it singular.
DIAGONAL_RIDGE = 1e-13
PENALTY_RIDGE = 1e-14


def _find_large_columns(X: Array, centre: Array, l2: float) -> Array:
    """Return the indices of the columns to leave out of XXᵀ, at most one for each row."""
    probe = X[:: max(1, len(X) // PROBE_ROW_COUNT)] - centre
    squares = np.einsum("ij,ij->j", probe, probe)
    largest = np.argsort(squares)[-len(X) :]
    return largest[squares[largest] > LARGE_SQUARE_RATIO * max(np.median(squares), l2)]


def _compute_row_gram(X: Array, centre: Array | None, excluded_columns: Array) -> Array:
    """Return XXᵀ for X less `centre`, without `excluded_columns`."""
    row_count, column_count = X.shape
    backend = routes.get_backend("auto")
    column_weights = np.ones(column_count)
    column_weights[excluded_columns] = 0
    gram = np.zeros((row_count, row_count))
    # Centring makes a copy, so it takes a slab of columns at a time.
    slab_width = column_count if centre is None else 2 * SLAB_VALUES // row_count
    for start in range(0, column_count, slab_width):
        slab = slice(start, start + slab_width)
        columns = X if centre is None else X[:, slab] - centre[slab]
        gram += routes.sandwich(backend, Dense(columns.T), column_weights[slab], False)
    return gram


class RowSpace:
    """`problem` is equivalent to `original`, unless the factorisation of XXᵀ `has_failed`.

    Its columns are those of L, and then the `large_columns` of X.
    """

    def __init__(self, original: Problem) -> None:
        self.original = original
        data, layout = original.data, original.layout
        X = data.dataset.X.values
        l2 = original.penalty.l2
        centre = np.zeros(data.column_count) if layout.centre is None else layout.centre
        self.large_columns = _find_large_columns(X, centre, l2)

        gram = _compute_row_gram(X, layout.centre, self.large_columns)
        if not np.isfinite(gram).all():
            data.raise_non_finite()
        gram.flat[:: len(gram) + 1] += DIAGONAL_RIDGE * gram.diagonal() + PENALTY_RIDGE * l2
        self.cholesky, status = call_lapack(len(gram), dpotrf, gram, lower=True)
        self.has_failed = status != 0

        large_values = X[:, self.large_columns] - centre[self.large_columns]
        reduced_X = Dense(np.hstack([self.cholesky, large_values]))
        reduced_layout = ParameterLayout(original.family, reduced_X.shape[1], layout.fit_intercept)
        self.problem = Problem(
            data.with_dataset(data.dataset.replace(X=reduced_X)),
            original.penalty.with_layout(reduced_layout),
        )

    def expand_point(self, point: Array) -> Array:
        """Return the point of `original` that has the same scores and penalty as `point`."""
        layout = self.original.layout
        row_count = len(self.cholesky)
        reduced_coef = self.problem.layout.get_coef(point)
        row_coefficients = call_lapack(
            row_count,
            solve_triangular,
            self.cholesky,
            reduced_coef[:, :row_count].T,
            lower=True,
            trans="T",
        )
        X = self.original.data.dataset.X.with_centre(layout.centre)
        expanded = np.zeros(layout.size)
        coef = layout.get_coef(expanded)
        coef[:] = routes.get_backend("auto").rmatvec(X, row_coefficients, False)
        coef[:, self.large_columns] = reduced_coef[:, row_count:]
        if layout.fit_intercept:
            layout.as_table(expanded)[:, -1] = self.problem.layout.as_table(point)[:, -1]
        return expanded
