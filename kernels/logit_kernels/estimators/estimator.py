"""LogisticRegression, the estimator for a single penalty."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.callback import with_callbacks
from sklearn.utils.validation import check_is_fitted

from .. import _migrations
from ..backends.contract import Array
from ..data.arrays import MatrixLike
from ..inference.table import Summary
from ..solvers import firth
from ..solvers.problem import Problem
from ..solvers.solver import solve
from ..solvers.state import SolverOptions, SolverState
from ..tuning import MAX_MATRIX_SIZE
from . import sklearn_internals
from .bases import CallbackSupportMixin
from .callbacks import CallbackRunner
from .classifier import LinearClassifier
from .features import align_coefficients
from .fit_inputs import FitInputs
from .outcomes import warn_unless_converged
from .parameters import (
    DEFAULT_C,
    DEFAULT_TOLERANCE,
    UNSET,
    ClassWeight,
    HandleUnknown,
    PenaltyName,
    SolverName,
    check_parameters,
    is_routing_enabled,
    reject_metadata,
    resolve_C,
    resolve_l1_ratio,
    resolve_solver,
)
from .summary import compute_summary


def _check_firth_problem(problem: Problem) -> None:
    if problem.family.is_softmax:
        raise ValueError(
            f"penalty='firth' is for two classes, but y has {problem.layout.output_count}."
        )
    if problem.penalty.is_bounded or problem.penalty.column_terms.factors is not None:
        raise ValueError("penalty='firth' takes neither bounds nor penalty_factor. Leave them out.")
    if problem.size > MAX_MATRIX_SIZE:
        raise ValueError(
            f"penalty='firth' takes up to {MAX_MATRIX_SIZE:,} coefficients, not {problem.size:,}."
        )


class LogisticRegression(CallbackSupportMixin, LinearClassifier):
    """Logistic regression with scikit-learn's interface, solved to a certified optimum.

    It minimises ``sum(weight * loss) + ((1 - l1_ratio) / 2 * |w|² + l1_ratio * |w|₁) / C``. More
    than two classes give a multinomial (softmax) model. The method is chosen from the shape of the
    problem, and the columns need no scaling.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet", "firth", None}, default="deprecated"
        By default, `l1_ratio` and `C` define the penalty. "l1" and "l2" override `l1_ratio`, and
        "firth" and None override both. Firth's method gives finite estimates for two classes, even
        where they are separated.
    C : float, default=1.0
        The inverse of the penalty's strength. np.inf means no penalty.
    alpha : float, default=1.0
        The penalty's strength, 1 / C. Set only one of the two.
    l1_ratio : float, default=0.0
        The share of the L1 term: 0 is L2, 1 is L1, and between them is the elastic net.
    dual : bool, default=False
        Accepted for compatibility with scikit-learn, and without effect.
    tol : float, default=1e-6
        A fit ends when `dual_gap_` is at most this. Values below 1e-12 count as 1e-12.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalised.
    intercept_scaling : float, default=1
        Accepted for compatibility with scikit-learn, and without effect.
    class_weight : dict or "balanced", default=None
        Multiplies each row's weight by a factor for its class. "balanced" gives every class the
        same total weight.
    random_state : int or RandomState, default=None
        Accepted for compatibility with scikit-learn, and without effect.
    solver : str, default="auto"
        Any of scikit-learn's solver names. It affects only `solver_`.
    max_iter : int, default=200
        The maximum number of Newton and quasi-Newton steps in a fit.
    verbose : int, default=0
        If positive, print the objective and the estimated gap at each step.
    warm_start : bool, default=False
        Whether `fit` starts from the coefficients of the previous fit.
    n_jobs : int, default=None
        Accepted for compatibility with scikit-learn, and without effect.
    penalty_factor : float, array-like of shape (d,) or dict, default=None
        Multiplies each column's penalty. 0 leaves a column unpenalised, and np.inf fixes its
        coefficient at 0. A dict's keys are the names of columns, or of single levels.
    bounds : tuple of (lower, upper), default=None
        Limits on the coefficients of every class. Each is None, or is given like `penalty_factor`.
    handle_unknown : {"ignore", "error"}, default="ignore"
        What a prediction does with a level that the fit did not see. "ignore" gives it a
        coefficient of 0, unless its column is unpenalised, and "error" raises ValueError.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    coef_ : ndarray of shape (n_outputs, n_coefficients)
        The float64 coefficients, with a column for each level of a category. `n_outputs` is 1 for
        two classes, and `n_classes` otherwise.
    intercept_ : ndarray of shape (n_outputs,)
        The intercepts, which are 0 with `fit_intercept=False`.
    coef_names_ : ndarray of shape (n_coefficients,)
        The name of each column of `coef_`.
    n_features_in_ : int
        The number of columns of `X`, where a category counts as one.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those columns. It exists only if they are all strings.
    solver_ : str
        The name that scikit-learn would store. The method is the same for every name.
    n_iter_ : ndarray of shape (1,)
        The number of steps.
    n_passes_ : int
        The number of passes over the data.
    dual_gap_ : float
        A proven bound on (objective - optimum) / objective. It is NaN for Firth's method, and with
        more than 6,000 unpenalised parameters.

    See Also
    --------
    LogisticRegressionCV : Choose the penalty by cross-validation.
    logistic_path : Fit many values of `C`.

    Examples
    --------
    >>> from logit_kernels import LogisticRegression
    >>> model = LogisticRegression().fit([[-1.0], [1.0]], ["no", "yes"])
    >>> model.coef_.round(3)
    array([[0.675]])
    >>> model.predict([[2.0]]).tolist()
    ['yes']
    """

    __module__ = "logit_kernels"  # Pickles then refer only to the public name.

    def __init__(
        self,
        penalty: PenaltyName | None = UNSET,
        *,
        C: float = DEFAULT_C,
        alpha: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = DEFAULT_TOLERANCE,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: ClassWeight = None,
        random_state: object = None,
        solver: SolverName = "auto",
        max_iter: int = 200,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        penalty_factor: object = None,
        bounds: tuple[object, object] | None = None,
        handle_unknown: HandleUnknown = "ignore",
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.handle_unknown = handle_unknown

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.migrate_logistic_regression(state))

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection} of shape (n, d)
            The training data. An in-memory frame may have categorical and string columns.
        y : array-like of shape (n,)
            The labels, of any sortable type, with at least two classes.
        sample_weight : float or array-like of shape (n,), default=None
            The non-negative weight of each row. None gives each row a weight of 1.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. Its shape is (n,) for two classes.
        **params : dict
            Metadata for callbacks. It needs scikit-learn's `enable_metadata_routing=True`.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, the lengths differ, a value is missing or not finite, a
            weight is negative, or fewer than two classes have any weight.
        TypeError
            If `X` is a Dask frame with categorical or string columns.

        Warns
        -----
        ConvergenceWarning
            If the data is separated, `max_iter` is reached, or rounding errors stop the progress.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.coef_.round(3), model.intercept_.round(3)
        (array([[2.197]]), array([-1.099]))
        """
        has_callbacks = sklearn_internals.has_callbacks(self)
        if params and not (is_routing_enabled() and has_callbacks):
            reject_metadata(self, "fit", params)
        check_parameters(self)
        C = resolve_C(self.penalty, self.C, self.alpha)
        inputs = FitInputs(self, X, y, sample_weight, offset, is_penalised=np.inf > C)
        if has_callbacks:
            state = with_callbacks(LogisticRegression._run_solver)(self, inputs, C, params)
        else:
            state = self._run_solver(inputs, C, None)
        warn_unless_converged(inputs, state.problem, state.to_result(), self.max_iter)
        return self

    def _run_solver(
        self, inputs: FitInputs, C: float, callback_params: dict[str, object] | None
    ) -> SolverState:
        """Solve, and store the fitted attributes. `callback_params` is None without callbacks."""
        l1_ratio = resolve_l1_ratio(self.penalty, self.l1_ratio)
        callbacks = None
        if callback_params is not None:
            callbacks = CallbackRunner(self, inputs, callback_params)
        with inputs.handle_solver_errors():
            problem = inputs.create_problem(C, l1_ratio)
            should_stop = None if callbacks is None else callbacks.try_stop
            options = SolverOptions(self.tol, self.max_iter, self.verbose, should_stop=should_stop)
            if self.penalty == "firth":
                _check_firth_problem(problem)
                state = firth.solve_firth(problem, options)
            else:
                state = solve(problem, self._get_warm_start(inputs, problem), options)
        self._store_solution(inputs, *inputs.to_coefficients(problem, state.point))
        self.n_iter_ = np.array([state.iteration_count], np.int32)
        self.dual_gap_ = state.to_result().relative_gap
        has_l1 = l1_ratio > 0 and np.inf > C
        self.solver_ = resolve_solver(
            self.solver, has_l1, inputs.data.row_count, inputs.column_count
        )
        self.n_passes_ = inputs.data.passes.count
        if callbacks is not None:
            callbacks.finish_fit(state)
        return state

    def summary(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        robust: bool = False,
        groups: ArrayLike | None = None,
        confidence: float = 0.95,
        weight_type: Literal["frequency", "sampling"] | None = None,
    ) -> Summary:
        """Compute standard errors, tests and intervals for an unpenalised or Firth fit.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection} of shape (n, d)
            The data of the fit.
        y : array-like of shape (n,)
            The labels of the fit.
        sample_weight : float or array-like of shape (n,), default=None
            The weights of the fit.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            The offset of the fit.
        robust : bool, default=False
            Whether to use sandwich (HC0) errors, which stay valid if the model is misspecified.
        groups : array-like of shape (n,), default=None
            The cluster of each row. If given, the errors are clustered.
        confidence : float, default=0.95
            The level of the confidence intervals, between 0 and 1.
        weight_type : {"frequency", "sampling"}, default=None
            With "frequency", a weight counts repeated rows. With "sampling", it is an inverse
            probability of selection, and the errors must be robust or clustered. None means
            "frequency", but raises for `robust=True` with weights other than 0 and 1.

        Returns
        -------
        Summary
            The table of coefficients.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If the fit is penalised, bounded or class-weighted, has over 6,000 coefficients, or is
            not the optimum for this data; if an option is invalid; or if robust or clustered errors
            are requested for a Firth fit.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> summary = model.summary(X, y)
        >>> summary.names.tolist()
        ['intercept', 'x0']
        >>> summary.std_error.round(3)
        array([1.155, 1.633])
        """
        check_is_fitted(self, "coef_")
        return compute_summary(
            self, X, y, sample_weight, offset, robust, groups, confidence, weight_type
        )

    def _get_warm_start(self, inputs: FitInputs, problem: Problem) -> Array | None:
        """Return the previous fit's solution as a point of `problem`, or None for a cold start."""
        if not self.warm_start or not hasattr(self, "coef_"):
            return None
        coef = self._get_dense_coef()
        if self._encoding is not None and inputs.encoding is not None:
            design = inputs.full_data.dataset.X
            coef = align_coefficients(coef, design, inputs.encoding, self._encoding, ())
        expected_shape = (problem.layout.output_count, inputs.column_count)
        if coef.shape != expected_shape:
            raise ValueError(
                f"warm_start has coefficients of shape {coef.shape}, but this data needs "
                f"{expected_shape}. Fit a new estimator."
            )
        return inputs.to_point(problem, coef, self.intercept_)
