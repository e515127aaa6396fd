"""Conversion of a fit's arguments to the solver's problem, and of its points to coefficients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..backends.contract import Array
from ..data import categories, checks, conversion
from ..data.arrays import MatrixLike
from ..model.penalty import ColumnTerms
from ..solvers.problem import Problem, create_problem
from ..solvers.training_set import TrainingSet
from ..tuning import MIN_EMPTY_COLUMNS
from . import features
from .column_terms import resolve_column_terms
from .labels import build_training_set

# Dropping empty columns copies the matrix, so it needs one empty column per this many entries.
ENTRIES_PER_EMPTY_COLUMN = 30


class FitOptions(Protocol):
    """The estimator's parameters that determine the solver's data."""

    fit_intercept: bool
    class_weight: Any
    penalty_factor: Any
    bounds: Any


class FitInputs:
    """The validated arguments of a fit, and the mapping between X's columns and the solver's.

    The design has one column for each level of a category. The solver does not see the columns
    that are fixed at 0, nor the empty columns of a sparse matrix that has many.

    Attributes
    ----------
    X, y, weights
        The user's arguments, with their rows paired.
    classes : ndarray
        The sorted class labels.
    encoding : Encoding or None
        The names and levels of a frame's columns.
    column_count : int
        The number of columns of the design, and of `coef_`.
    full_data, full_terms : TrainingSet, ColumnTerms
        The data, and the penalty factors and bounds, with all the columns of the design.
    data, terms : TrainingSet, ColumnTerms
        The data, and the penalty factors and bounds, with only `kept_columns`.
    kept_columns : ndarray or None
        The indices of the solver's columns, or None if it has all of them.
    fixed_columns : list of int
        The columns fixed at 0: excluded ones, and unpenalised categories' unused and reference
        levels.
    unknown_levels : list of int
        The levels that have no coefficient, as `features.align_coefficients` takes them.
    unused_levels : list of int
        The columns of the levels that occur in no row of positive weight.
    reference_levels : dict of int to slice
        The column of each reference level, with the columns of its category.
    intercept_category : slice or None
        The columns of the category that keeps all its levels because there is no intercept.
    """

    def __init__(
        self,
        options: FitOptions,
        X: MatrixLike,
        y: ArrayLike,
        weights: ArrayLike | None,
        offset: ArrayLike | None,
        is_penalised: bool = True,
    ) -> None:
        self.X, self.y, self.weights, offset = conversion.pair_rows(X, y, weights, offset)
        design, self.encoding = features.read_design(self.X)
        features.require_rows_and_columns(design)
        self.column_count = design.shape[1]
        self.fit_intercept = bool(options.fit_intercept)

        self.full_terms = ColumnTerms()
        self.fixed_columns: list[int] = []
        if options.penalty_factor is not None or options.bounds is not None:
            self._set_column_terms(options)
        self.full_data, self.classes = build_training_set(
            design, self.y, self.weights, options.class_weight, offset
        )

        self.unknown_levels: list[int] = []
        self.unused_levels: list[int] = []
        self.reference_levels: dict[int, slice] = {}
        self.intercept_category: slice | None = None
        if self.encoding is not None and features.has_levels(self.encoding):
            self._choose_reference_levels(is_penalised)

        self.kept_columns = self._choose_kept_columns()
        self.terms = self.full_terms
        self.data = self.full_data
        if self.kept_columns is not None:
            self.terms = self.full_terms.select_columns(self.kept_columns)
            if self.fixed_columns and not self.fit_intercept and not len(self.kept_columns):
                # The solver needs a parameter, so keep one fixed column with both bounds at 0.
                self.kept_columns = np.array(self.fixed_columns[:1])
                self.terms = ColumnTerms(None, np.zeros(1), np.zeros(1))
            self.data = self.full_data.select_columns(self.kept_columns)

    def _set_column_terms(self, options: FitOptions) -> None:
        encoding = self.encoding
        if encoding is None and (names := features.get_input_names(self.X, None)) is not None:
            encoding = [(name, None) for name in names]
        self.full_terms, is_excluded = resolve_column_terms(
            options.penalty_factor, options.bounds, self.column_count, encoding
        )
        self.fixed_columns = np.flatnonzero(is_excluded).tolist()

    def _choose_reference_levels(self, is_penalised: bool) -> None:
        """Fix the first used level of each unpenalised category at 0, to make the optimum unique.

        Without an intercept, the first such category keeps all its levels and acts as one.
        """
        assert self.encoding is not None
        dataset = self.full_data.dataset
        factors = self.full_terms.factors
        needs_reference = self.fit_intercept
        is_used = features.find_used_levels(dataset.X, dataset.weights)
        for span in categories.get_category_spans(self.encoding):
            self.unused_levels += (span.start + np.flatnonzero(~is_used[span])).tolist()
        is_included = np.ones(self.column_count, bool)
        is_included[self.fixed_columns] = False
        for input_index, span in enumerate(categories.iterate_spans(self.encoding)):
            is_level_included = is_included[span]
            if self.encoding[input_index][1] is None or not is_level_included.any():
                continue
            if is_penalised and (factors is None or factors[span][is_level_included].any()):
                continue
            unused = (span.start + np.flatnonzero(is_level_included & ~is_used[span])).tolist()
            self.unknown_levels += [features.encode_new_level(input_index), *unused]
            self.fixed_columns += unused
            if is_used[span][~is_level_included].any():
                continue  # An excluded level already is the reference.
            if needs_reference:
                reference = span.start + int(is_used[span].argmax())
                self.fixed_columns.append(reference)
                self.reference_levels[reference] = span
            else:
                self.intercept_category = span
                needs_reference = True

    def _choose_kept_columns(self) -> Array | None:
        data = self.full_data
        is_wide_sparse = (
            data.has_column_access
            and not data.local_design.is_dense
            and self.column_count > MIN_EMPTY_COLUMNS
        )
        if not (is_wide_sparse or self.fixed_columns):
            return None
        is_kept = data.column_counts > 0 if is_wide_sparse else np.ones(self.column_count, bool)
        is_kept[self.fixed_columns] = False
        if not self.fixed_columns:
            empty_count = self.column_count - np.count_nonzero(is_kept)
            break_even_count = data.local_design.entry_count // ENTRIES_PER_EMPTY_COLUMN
            if empty_count < max(MIN_EMPTY_COLUMNS, break_even_count):
                return None
        return np.flatnonzero(is_kept)

    def get_coef_names(self) -> list[str]:
        """Return the name of each column of the design."""
        input_names = features.get_input_names(self.X, None)
        return features.make_coef_names(self.encoding, input_names, self.column_count)

    def get_kept_names(self) -> list[str]:
        """Return the names of the solver's columns, distinct from that of a fitted intercept."""
        names = self.get_coef_names()
        if self.fit_intercept:
            names = categories.make_unique([*names, "intercept"])[:-1]
        if self.kept_columns is None:
            return names
        return [names[column] for column in self.kept_columns]

    def create_problem(self, C: float, l1_ratio: float, data: TrainingSet | None = None) -> Problem:
        """Return the solver's problem. `data` replaces `self.data` by a fold of its rows."""
        return create_problem(data or self.data, self.fit_intercept, C, l1_ratio, self.terms)

    def to_coefficients(self, problem: Problem, point: Array) -> tuple[Array, Array]:
        """Return the `coef_` and `intercept_` of the solver's `point`."""
        coefs, intercepts = self.to_stacked_coefficients(problem, point[None])
        return coefs[0], intercepts[0]

    def to_stacked_coefficients(self, problem: Problem, points: Array) -> tuple[Array, Array]:
        """Return the `coef_` and `intercept_` of each row of `points`, along a leading axis."""
        model = problem.layout.to_stacked_model(points)
        shape = (len(points), problem.layout.output_count)
        coef = np.zeros((len(model.coef), self.column_count))
        intercept = np.zeros(shape)
        if self.kept_columns is not None and problem.penalty.is_bounded:
            # The optimum of an empty column is the value nearest to 0 within its bounds.
            coef[:] = np.clip(0, self.full_terms.lower, self.full_terms.upper)
            coef[:, self.fixed_columns] = 0
        coef[:, slice(None) if self.kept_columns is None else self.kept_columns] = model.coef
        if model.intercept is not None:
            intercept.flat[:] = model.intercept
            model.family.remove_shift(intercept.T)
        return coef.reshape(*shape, self.column_count), intercept

    def to_point(self, problem: Problem, coef: Array, intercept: Array) -> Array:
        """Return the solver's point for a `coef_` and an `intercept_`."""
        kept_coef = coef if self.kept_columns is None else coef[:, self.kept_columns]
        point = problem.layout.from_coefficients(kept_coef, intercept)
        return problem.null_space.to_canonical_point(point)

    @contextmanager
    def handle_solver_errors(self) -> Iterator[None]:
        """Silence floating-point warnings, and name the user's column in a NonFiniteError.

        The solver itself checks the values that must be finite.
        """
        try:
            with np.errstate(all="ignore"):
                yield
        except checks.NonFiniteError as error:
            value, column = error.args
            if self.kept_columns is not None:
                column = int(self.kept_columns[column])
            design_error = type(error)(value, column)
            raise features.with_column_name(design_error, self.X, self.encoding) from None
