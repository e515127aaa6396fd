"""logistic_path, which fits a sequence of penalties with warm starts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _migrations
from ..backends.contract import Array
from ..data.arrays import MatrixLike
from ..model.penalty import ColumnTerms
from ..solvers.path import solve_path
from ..solvers.problem import create_problem
from ..solvers.solver import solve
from ..solvers.state import FitResult, Outcome, SolverOptions
from ..solvers.training_set import TrainingSet
from .estimator import LogisticRegression
from .fit_inputs import FitInputs
from .outcomes import warn_unless_converged
from .parameters import (
    DEFAULT_GRID_SIZE,
    DEFAULT_TOLERANCE,
    ClassWeight,
    check_parameters,
    check_value,
    resolve_grid,
)

# With an L1 term, the last C of a generated grid is this many times the first.
GRID_RANGE = 100
# The first C is this fraction below the critical value, so that rounding leaves all zeros exact.
FIRST_C_MARGIN = 1e-9
# The gradient of the null model determines the first C, so that model is solved to full precision.
NULL_MODEL_TOLERANCE = 1e-14
NULL_MODEL_MAX_ITERATIONS = 200


@dataclass(frozen=True)
class LogisticPath:
    """The result of `logistic_path`: one fitted model for each value of C.

    Parameters
    ----------
    Cs : ndarray of shape (n_Cs,)
        The values of C, in the order in which they were given.
    coef : ndarray of shape (n_Cs, n_outputs, n_coefficients)
        The `coef_` of each model. `n_outputs` is 1 for two classes, and `n_classes` otherwise.
    intercept : ndarray of shape (n_Cs, n_outputs)
        The `intercept_` of each model.
    n_iter : ndarray of shape (n_Cs,)
        The number of steps of each fit.
    classes : ndarray of shape (n_classes,)
        The sorted labels.
    coef_names : ndarray of shape (n_coefficients,) or None
        The name of each coefficient, or None if `X` has no column names.
    dual_gap_ : ndarray of shape (n_Cs,)
        A proven bound on each model's (objective - optimum) / objective.

    Examples
    --------
    >>> from logit_kernels import logistic_path
    >>> path = logistic_path([[-1.0], [1.0]], ["no", "yes"], Cs=[1, 10], l1_ratio=0)
    >>> path.coef.shape
    (2, 1, 1)
    >>> path.classes.tolist()
    ['no', 'yes']
    """

    __module__ = "logit_kernels"  # Pickles then refer only to the public name.

    Cs: Array
    coef: Array
    intercept: Array
    n_iter: Array
    classes: Array
    coef_names: Array | None
    dual_gap_: Array

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.migrate_path(state))


def iterate_path_fits(
    inputs: FitInputs, data: TrainingSet, Cs: Array, l1_ratio: float, options: SolverOptions
) -> Iterator[tuple[int, FitResult, Array, Array]]:
    """Yield each index into `Cs` with its result, coef_ and intercept_, strongest penalty first."""
    order = np.argsort(Cs).tolist()
    unit_problem = inputs.create_problem(1.0, l1_ratio, data)
    indices = iter(order)
    for fits in solve_path(unit_problem, Cs[order].tolist(), options):
        points = np.array([fit.point for fit in fits])
        coefs, intercepts = inputs.to_stacked_coefficients(unit_problem, points)
        for fit, coef, intercept in zip(fits, coefs, intercepts, strict=True):
            yield next(indices), fit, coef, intercept


def _compute_first_C(inputs: FitInputs, l1_ratio: float) -> float:
    """Return the C above which the first penalised coefficient becomes non-zero."""
    problem = inputs.create_problem(math.inf, 1)
    point = problem.get_null_point()
    if inputs.data.dataset.offset is not None or any(term is not None for term in inputs.terms):
        # The null model has no closed form. Fit it with each penalised coefficient fixed at the
        # feasible value nearest to 0.
        column_count = inputs.data.column_count
        factors = inputs.terms.factors
        bounds = [bound[:column_count] for bound in problem.penalty.column_bounds]
        is_unpenalised = np.zeros(column_count, bool) if factors is None else factors == 0
        lower, upper = (np.where(is_unpenalised, bound, np.clip(0, *bounds)) for bound in bounds)
        null_problem = create_problem(
            inputs.data, inputs.fit_intercept, math.inf, 1, ColumnTerms(None, lower, upper)
        )
        options = SolverOptions(NULL_MODEL_TOLERANCE, NULL_MODEL_MAX_ITERATIONS)
        point = solve(null_problem, None, options).point
    max_l1 = problem.penalty.compute_max_l1(problem.evaluate_start(point)[1])
    return (1 - FIRST_C_MARGIN) * l1_ratio / max_l1 if max_l1 > 0 else 1.0


def logistic_path(
    X: MatrixLike,
    y: ArrayLike,
    Cs: int | Sequence[float] | Array = 100,
    l1_ratio: float = 1.0,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    class_weight: ClassWeight = None,
    penalty_factor: object = None,
    bounds: tuple[object, object] | None = None,
    tol: float = DEFAULT_TOLERANCE,
    max_iter: int = 200,
    verbose: int = 0,
) -> LogisticPath:
    """Fit LogisticRegression at each of `Cs`, starting each fit from the previous ones.

    Parameters
    ----------
    X : {array-like, sparse matrix, frame, Packed, Dask collection} of shape (n, d)
        The training data. An in-memory frame may have categorical and string columns.
    y : array-like of shape (n,)
        The labels, of any sortable type, with at least two classes.
    Cs : int or array-like of shape (n_Cs,), default=100
        The values of C, or their count. A count runs on a log scale from the C where the first
        coefficient leaves zero to 100 times that. Without an L1 term, it runs from 1e-4 to 1e4.
    l1_ratio : float, default=1.0
        The share of the L1 term: 0 is L2, 1 is L1, and between them is the elastic net.
    sample_weight : float or array-like of shape (n,), default=None
        The non-negative weight of each row. None gives each row a weight of 1.
    offset : array-like of shape (n,) or (n, n_classes), default=None
        Added to the linear scores. Its shape is (n,) for two classes.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalised.
    class_weight : dict or "balanced", default=None
        Multiplies each row's weight by a factor for its class. "balanced" gives every class the
        same total weight.
    penalty_factor : float, array-like of shape (d,) or dict, default=None
        Multiplies each column's penalty. 0 leaves a column unpenalised, and np.inf fixes its
        coefficient at 0. A dict's keys are the names of columns, or of single levels.
    bounds : tuple of (lower, upper), default=None
        Limits on the coefficients of every class. Each is None, or is given like `penalty_factor`.
    tol : float, default=1e-6
        A fit ends when `dual_gap_` is at most this. Values below 1e-12 count as 1e-12.
    max_iter : int, default=200
        The maximum number of Newton and quasi-Newton steps in a fit.
    verbose : int, default=0
        If positive, print a line for each C.

    Returns
    -------
    LogisticPath
        The coefficients, intercepts and duality gaps for each C.

    Raises
    ------
    ValueError
        If a parameter is invalid, or `LogisticRegression.fit` would reject the data.
    TypeError
        If `X` is a Dask frame with categorical or string columns.

    Warns
    -----
    ConvergenceWarning
        If the data is separated, `max_iter` is reached, or rounding errors stop the progress.

    Examples
    --------
    >>> from logit_kernels import logistic_path
    >>> path = logistic_path([[-1.0], [1.0]], [0, 1], Cs=[0.5, 2, 10])
    >>> path.coef[:, 0, 0].round(2)
    array([0.  , 1.1 , 2.94])
    """
    # The estimator validates the parameters, and derives the coefficients' names.
    model = LogisticRegression(
        l1_ratio=l1_ratio,
        tol=tol,
        max_iter=max_iter,
        verbose=verbose,
        fit_intercept=fit_intercept,
        class_weight=class_weight,
        penalty_factor=penalty_factor,
        bounds=bounds,
    )
    check_parameters(model, "logistic_path")
    check_value("Cs", Cs, "logistic_path")
    grid, _ = resolve_grid(Cs, DEFAULT_GRID_SIZE)
    l1_ratio = float(l1_ratio or 0)
    is_penalised = bool(np.isfinite(grid).any())
    inputs = FitInputs(model, X, y, sample_weight, offset, is_penalised=is_penalised)

    shape = (len(grid), inputs.data.family.output_count)
    coefs = np.zeros((*shape, inputs.column_count))
    intercepts = np.zeros(shape)
    iteration_counts = np.zeros(len(grid), np.int32)
    gaps = np.zeros(len(grid))
    # Each outcome gives at most one warning, for the first C that has it.
    first_fits: dict[Outcome, tuple[float, FitResult]] = {}
    with inputs.handle_solver_errors():
        if np.ndim(Cs) == 0 and l1_ratio:
            grid = _compute_first_C(inputs, l1_ratio) * np.geomspace(1, GRID_RANGE, len(grid))
        fits = iterate_path_fits(inputs, inputs.data, grid, l1_ratio, SolverOptions(tol, max_iter))
        for index, fit, coef, intercept in fits:
            C = float(grid[index])
            coefs[index] = coef
            intercepts[index] = intercept
            iteration_counts[index] = fit.iteration_count
            gaps[index] = fit.relative_gap
            first_fits.setdefault(fit.outcome, (C, fit))
            if verbose:
                nonzero_count = np.count_nonzero(coef)
                line = f"C {C:<10.4g} objective {fit.value:<14.8g} non-zero {nonzero_count}"
                print(line, flush=True)
    for C, fit in first_fits.values():
        warn_unless_converged(inputs, inputs.create_problem(C, l1_ratio), fit, max_iter)
    model._store_solution(inputs, coefs[0], intercepts[0])
    has_names = inputs.encoding is not None or hasattr(model, "feature_names_in_")
    names = model.coef_names_ if has_names else None
    return LogisticPath(grid, coefs, intercepts, iteration_counts, inputs.classes, names, gaps)
