"""LogisticRegressionCV, the estimator that chooses its penalty by cross-validation."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from .. import _migrations
from .._packed import as_input
from ..backends.contract import Array
from ..data import arrays, conversion
from ..data.arrays import MatrixLike
from ..solvers.solver import solve
from ..solvers.state import FitResult, Outcome, SolverOptions
from ..solvers.training_set import TrainingSet
from ..tuning import MAX_FOLD_COPY_VALUES
from .classifier import LinearClassifier
from .estimator import LogisticRegression
from .fit_inputs import FitInputs
from .labels import sum_class_weights
from .outcomes import warn_unless_converged
from .parameters import (
    DEFAULT_GRID_SIZE,
    DEFAULT_TOLERANCE,
    UNSET,
    ClassWeight,
    HandleUnknown,
    PenaltyName,
    SolverName,
    check_parameters,
    compute_reciprocal,
    is_routing_enabled,
    reject_metadata,
    resolve_grid,
    resolve_l1_ratio,
    resolve_solver,
)
from .path import iterate_path_fits
from .records import Records
from .scoring import create_fold_scorer, create_scorer, resolve_scorer, select_best_penalties
from .summary import raise_no_standard_errors


class FoldPath(NamedTuple):
    """The results for one fold and one l1_ratio. Each array has a leading axis over Cs."""

    coefs: Array  # A fitted intercept is the last column.
    scores: Array
    iteration_counts: Array
    gaps: Array
    unconverged_fits: list[FitResult]


def _select_training_rows(data: TrainingSet, class_count: int, rows: Array) -> TrainingSet:
    """Return a fold's training set. Large data is not copied: its other rows get a weight of 0."""
    dataset = data.dataset
    if dataset.X.entry_count <= MAX_FOLD_COPY_VALUES:
        fold = dataset.take_rows(rows)
    else:
        weights = np.bincount(rows, minlength=data.row_count).astype(float)
        if dataset.weights is not None:
            weights = weights * dataset.weights
        fold = dataset.replace(weights=weights)
    totals = sum_class_weights(fold.y, class_count, fold.weights)
    if not totals.any():
        raise ValueError("A training fold has no row with a weight above zero. Use another cv.")
    counts = sum_class_weights(fold.y, class_count, None)
    return TrainingSet(fold, data.family, counts, totals)


class LogisticRegressionCV(LinearClassifier):
    """Logistic regression that chooses C and l1_ratio by cross-validation.

    Each fold is solved along a warm-started path, as in `logistic_path`. The objective is that of
    `LogisticRegression`.

    Parameters
    ----------
    Cs : int or array-like of shape (n_Cs,), default="deprecated"
        The values of C, or how many to take from 1e-4 to 1e4 on a log scale. By default, `alphas`
        defines the grid.
    alphas : int or array-like of shape (n_Cs,), default=10
        The values of 1 / C, or their count. Set only one of `Cs` and `alphas`.
    l1_ratios : array-like of shape (n_l1_ratios,), default=(0.0,)
        The values of l1_ratio: 0 is L2, 1 is L1, and between them is the elastic net.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalised.
    cv : int, splitter or iterable, default=None
        The number of stratified folds, a scikit-learn splitter, or (train, test) pairs of indices.
        None means five folds.
    dual : bool, default=False
        Accepted for compatibility with scikit-learn, and without effect.
    penalty : {"l1", "l2", "elasticnet"}, default="deprecated"
        If it is "l1" or "l2", it overrides `l1_ratios`.
    scoring : str, callable or None, default="neg_log_loss"
        A scikit-learn scorer or its name. None means accuracy.
    solver : str, default="auto"
        Any of scikit-learn's solver names. It affects only `solver_`.
    tol : float, default=1e-6
        A fit ends when `dual_gap_` is at most this. Values below 1e-12 count as 1e-12.
    max_iter : int, default=200
        The maximum number of Newton and quasi-Newton steps in a fit.
    class_weight : dict or "balanced", default=None
        Multiplies each row's weight by a factor for its class. "balanced" gives every class the
        same total weight.
    n_jobs : int, default=None
        The number of paths that run at once, in threads.
    verbose : int, default=0
        If positive, print each fold's scores and the steps of the refit.
    refit : bool, default=True
        If True, fit all the data at the best penalty. If False, average each fold's best model.
    intercept_scaling : float, default=1.0
        Accepted for compatibility with scikit-learn, and without effect.
    random_state : int or RandomState, default=None
        Accepted for compatibility with scikit-learn, and without effect.
    use_legacy_attributes : bool, default=False
        It must be False. The attributes have the shapes of scikit-learn's newer convention.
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
    C_, alpha_, l1_ratio_ : float
        The chosen values. With `refit=False`, they are averages over the folds.
    Cs_, alphas_ : ndarray of shape (n_Cs,)
        The grid of penalties.
    l1_ratios_ : ndarray of shape (n_l1_ratios,)
        The grid of l1_ratio.
    scores_, n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        The held-out score and the number of steps of each fit.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs, n_outputs, n_parameters)
        The coefficients of each fit, followed by its intercept if there is one.
    dual_gaps_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        A proven bound on each fit's (objective - optimum) / objective.
    dual_gap_ : float
        That bound for the refit. With `refit=False`, it is the largest among the averaged models.

    Examples
    --------
    >>> from logit_kernels import LogisticRegressionCV
    >>> X = [[-2], [-1], [1], [2]] * 5
    >>> y = [0, 0, 1, 1] * 5
    >>> model = LogisticRegressionCV(Cs=[0.01, 1]).fit(X, y)
    >>> model.C_
    1.0
    """

    __module__ = "logit_kernels"  # Pickles then refer only to the public name.
    # Under metadata routing, only the scorer can request the sample_weight of `score`.
    __metadata_request__score: ClassVar = {"sample_weight": UNUSED}

    def __init__(
        self,
        *,
        Cs: int | Sequence[float] | Array | str = UNSET,
        alphas: int | Sequence[float] | Array = DEFAULT_GRID_SIZE,
        l1_ratios: Sequence[float] | None = (0.0,),
        fit_intercept: bool = True,
        cv: object = None,
        dual: bool = False,
        penalty: PenaltyName = UNSET,
        scoring: str | Callable[..., float] | None = "neg_log_loss",
        solver: SolverName = "auto",
        tol: float = DEFAULT_TOLERANCE,
        max_iter: int = 200,
        class_weight: ClassWeight = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        random_state: object = None,
        use_legacy_attributes: bool = False,
        penalty_factor: object = None,
        bounds: tuple[object, object] | None = None,
        handle_unknown: HandleUnknown = "ignore",
    ) -> None:
        self.Cs = Cs
        self.alphas = alphas
        self.l1_ratios = l1_ratios
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.dual = dual
        self.penalty = penalty
        self.scoring = scoring
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.use_legacy_attributes = use_legacy_attributes
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.handle_unknown = handle_unknown

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.migrate_cross_validation(state))

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Choose the penalty by cross-validation, and fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed} of shape (n, d)
            The training data. A frame may have categorical and string columns.
        y : array-like of shape (n,)
            The labels, of any sortable type, with at least two classes.
        sample_weight : float or array-like of shape (n,), default=None
            The non-negative weight of each row. None gives each row a weight of 1.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. Its shape is (n,) for two classes.
        **params : dict
            `groups` for the splitter. With metadata routing, any metadata that the splitter or the
            scorer requests.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, `LogisticRegression.fit` would reject the data, or the score
            is undefined in every fold.
        TypeError
            If the data is a Dask collection.

        Warns
        -----
        ConvergenceWarning
            If the data is separated, `max_iter` is reached, or rounding errors stop the progress.
        UndefinedMetricWarning
            If the score is undefined in some folds. The other folds then choose the penalty.

        Examples
        --------
        >>> from logit_kernels import LogisticRegressionCV
        >>> X = [[-2], [-1], [1], [2]] * 5
        >>> y = [0, 0, 1, 1] * 5
        >>> LogisticRegressionCV(Cs=4, l1_ratios=[0, 1], cv=3).fit(X, y).scores_.shape
        (3, 2, 4)
        """
        check_parameters(self)
        if self.penalty in (None, "firth"):
            raise ValueError(
                f"penalty={self.penalty!r} leaves nothing to choose. Use LogisticRegression."
            )
        if conversion.is_any_lazy(X, y, sample_weight, offset):
            raise TypeError("LogisticRegressionCV needs its data in memory. Call .compute() on it.")
        resolve_scorer(self.scoring)  # An invalid name raises here, before any fit.
        l1_ratios = self._resolve_l1_ratios()
        grid, is_alpha_grid = resolve_grid(self.Cs, self.alphas)
        Cs = compute_reciprocal(grid) if is_alpha_grid else grid
        inputs = FitInputs(self, X, y, sample_weight, offset)
        folds, score_params = self._split_folds(inputs, sample_weight, params)

        with inputs.handle_solver_errors():
            paths = Parallel(self.n_jobs, prefer="threads")(
                delayed(self._fit_fold)(inputs, score_params, fold, float(l1_ratio), Cs)
                for fold in folds
                for l1_ratio in l1_ratios
            )
        shape = (len(folds), len(l1_ratios), len(Cs))
        coefs = np.reshape([path.coefs for path in paths], shape + paths[0].coefs.shape[1:])
        scores = np.reshape([path.scores for path in paths], shape)
        gaps = np.reshape([path.gaps for path in paths], shape)
        # Only the first unconverged fit among the folds gives a warning.
        fits_to_report = [fit for path in paths for fit in path.unconverged_fits][:1]

        best = select_best_penalties(scores, self.refit)
        _, ratio_indices, C_indices = best
        l1_ratio = float(l1_ratios[ratio_indices].mean())
        grid_value = float(grid[C_indices].mean())
        C = float(compute_reciprocal(grid_value)) if is_alpha_grid else grid_value
        mean_coef = coefs[best].mean(axis=0)
        dual_gap = float(gaps[best].max())
        with inputs.handle_solver_errors():
            problem = inputs.create_problem(C, l1_ratio)
            point = inputs.to_point(problem, mean_coef[:, : inputs.column_count], mean_coef[:, -1])
            if self.refit:
                options = SolverOptions(self.tol, self.max_iter, self.verbose)
                result = solve(problem, point, options).to_result()
                point = result.point
                dual_gap = result.relative_gap
                fits_to_report.append(result)

        self._store_solution(inputs, *inputs.to_coefficients(problem, point))
        self.Cs_ = Cs
        self.alphas_ = grid if is_alpha_grid else compute_reciprocal(grid)
        self.l1_ratios_ = l1_ratios
        self.C_ = C
        self.alpha_ = grid_value if is_alpha_grid else float(compute_reciprocal(grid_value))
        self.l1_ratio_ = l1_ratio
        self.solver_ = resolve_solver(
            self.solver, bool(l1_ratios.any()), inputs.full_data.row_count, inputs.column_count
        )
        self.coefs_paths_ = coefs
        self.scores_ = scores
        self.n_iter_ = np.reshape([path.iteration_counts for path in paths], shape)
        self.dual_gap_ = dual_gap
        self.dual_gaps_ = gaps
        for fit in fits_to_report:
            warn_unless_converged(inputs, problem, fit, self.max_iter)
        return self

    def _resolve_l1_ratios(self) -> Array:
        if self.penalty in ("l1", "l2") or self.l1_ratios is None:
            return np.array([resolve_l1_ratio(self.penalty, None)])
        return np.array([resolve_l1_ratio(self.penalty, l1_ratio) for l1_ratio in self.l1_ratios])

    def _split_folds(
        self, inputs: FitInputs, sample_weight: ArrayLike | None, params: dict[str, Any]
    ) -> tuple[list[tuple[Array, Array]], dict[str, Any]]:
        """Return the (train, test) rows of each fold, and the scorer's metadata for all rows."""
        dataset = inputs.full_data.dataset
        if sample_weight is not None:
            weights = arrays.as_real_array(sample_weight, "sample_weight").ravel()
            params["sample_weight"] = np.broadcast_to(weights, inputs.full_data.row_count)
        if dataset.offset is not None and is_routing_enabled():
            params["offset"] = dataset.offset  # A scorer may request it.
        if params.get("groups") is not None:
            params["groups"] = arrays.as_label_array(params["groups"], "groups")
        split_params, score_params = self._route_metadata("fit", params)
        labels = inputs.classes[dataset.y.astype(int)]
        splitter = check_cv(self.cv, labels, classifier=True)
        return list(splitter.split(as_input(dataset.X), labels, **split_params)), score_params

    def _route_metadata(
        self, method: str, params: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the splitter's metadata and the scorer's, for the `method` "fit" or "score"."""
        if is_routing_enabled():
            routed = process_routing(self, method, **params)
            split_params = routed.splitter.split if method == "fit" else {}
            return split_params, routed.scorer.score
        split_params = {"groups": params.pop("groups", None)} if method == "fit" else {}
        if params.keys() - {"sample_weight"}:
            reject_metadata(self, method, params)
        return split_params, params

    def _fit_fold(
        self,
        inputs: FitInputs,
        score_params: dict[str, Any],
        fold: tuple[Array, Array],
        l1_ratio: float,
        Cs: Array,
    ) -> FoldPath:
        """Fit the path on a fold's training rows, and score each model on its test rows."""
        data = inputs.full_data
        column_count = inputs.column_count
        train_rows, test_rows = (np.arange(data.row_count)[rows] for rows in fold)
        training_set = _select_training_rows(inputs.data, len(inputs.classes), train_rows)
        # Scores need only the default tolerance, so a fit iterates beyond `tol` only if the user
        # has asked for more than that.
        options = SolverOptions(
            self.tol, self.max_iter, refines_beyond_tol=self.tol < DEFAULT_TOLERANCE
        )
        parameter_count = column_count + 1 if self.fit_intercept else column_count
        path = FoldPath(
            coefs=np.zeros((len(Cs), data.family.output_count, parameter_count)),
            scores=np.zeros(len(Cs)),
            iteration_counts=np.zeros(len(Cs), np.int32),
            gaps=np.zeros(len(Cs)),
            unconverged_fits=[],
        )
        # The scorer receives this estimator, with each fit's coefficients assigned in turn.
        model = LogisticRegression(l1_ratio=l1_ratio, fit_intercept=self.fit_intercept)
        model.classes_ = inputs.classes
        model.n_features_in_ = column_count
        score_model = create_fold_scorer(
            self.scoring, data.dataset, inputs.classes, score_params, test_rows
        )
        fits = iterate_path_fits(inputs, training_set, Cs, l1_ratio, options)
        with np.errstate(all="ignore"):  # A worker thread does not inherit the caller's setting.
            for index, fit, coef, intercept in fits:
                model.coef_ = coef
                model.intercept_ = intercept
                model.C = float(Cs[index])
                model.alpha = 1 / model.C
                path.coefs[index, :, :column_count] = coef
                if self.fit_intercept:
                    path.coefs[index, :, -1] = intercept
                path.scores[index] = score_model(model)
                path.iteration_counts[index] = fit.iteration_count
                path.gaps[index] = fit.relative_gap
                if fit.outcome not in (Outcome.CONVERGED, Outcome.SEPARATED):
                    path.unconverged_fits.append(fit)
                if self.verbose:
                    print(
                        f"C {Cs[index]:<10.4g} l1_ratio {l1_ratio:<5g} "
                        f"score {path.scores[index]:.6g}",
                        flush=True,
                    )
        return path

    def summary(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise an error, because a penalised fit has no standard errors.

        Parameters
        ----------
        *args : tuple
            Ignored.
        **kwargs : dict
            Ignored.

        Raises
        ------
        ValueError
            Always. Use `LogisticRegression.summary` after an unpenalised or Firth fit.

        Examples
        --------
        >>> from logit_kernels import LogisticRegressionCV
        >>> LogisticRegressionCV().summary()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: A penalised fit has no standard errors...
        """
        raise_no_standard_errors(
            "penalised", "Fit a LogisticRegression with C=np.inf, or with penalty='firth'."
        )

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how `fit` and `score` route metadata to the splitter and the scorer.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
            The routes that scikit-learn follows with `enable_metadata_routing=True`.

        Examples
        --------
        >>> from sklearn.model_selection import GroupKFold
        >>> from logit_kernels import LogisticRegressionCV
        >>> router = LogisticRegressionCV(cv=GroupKFold()).get_metadata_routing()
        >>> router.consumes("fit", ["groups"])
        {'groups'}
        """
        to_splitter = MethodMapping().add(caller="fit", callee="split")
        to_scorer = MethodMapping().add(caller="fit", callee="score")
        to_scorer.add(caller="score", callee="score")
        router = MetadataRouter(owner=self).add_self_request(self)
        router.add(splitter=self.cv, method_mapping=to_splitter)
        return router.add(scorer=resolve_scorer(self.scoring), method_mapping=to_scorer)

    def score(
        self,
        X: MatrixLike | Records,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        **params: Any,
    ) -> float:
        """Evaluate the metric that `scoring` names, over the model's classes.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection} of shape (n, d)
            The rows, with the columns of the fit.
        y : array-like of shape (n,)
            The true labels.
        sample_weight : array-like of shape (n,), default=None
            The weight of each row, which is passed to the scorer.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. A model that was fitted with an offset needs one.
        **params : dict
            Metadata for the scorer. It needs scikit-learn's `enable_metadata_routing=True`.

        Returns
        -------
        float
            The score. A greater one is better.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `predict` rejects `X` or `offset`, or `params` is given without metadata routing.

        Examples
        --------
        >>> from logit_kernels import LogisticRegressionCV
        >>> X = [[-2], [-1], [1], [2]] * 5
        >>> y = [0, 0, 1, 1] * 5
        >>> LogisticRegressionCV(Cs=[1], scoring="accuracy").fit(X, y).score(X, y)
        1.0
        """
        if conversion.is_any_lazy(X, y, sample_weight, offset):
            from dask import compute

            X, y, sample_weight, offset = compute(
                *conversion.pair_rows(X, y, sample_weight, offset)
            )
        if sample_weight is not None:
            params["sample_weight"] = arrays.as_real_array(sample_weight, "sample_weight")
        _, score_params = self._route_metadata("score", params)
        check_is_fitted(self, "coef_")
        model = copy.copy(self)
        model._default_offset = offset
        scorer = create_scorer(self.scoring, self.classes_)
        return scorer(model, X, arrays.as_label_array(y), **score_params)
