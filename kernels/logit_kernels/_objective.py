"""Objective, which applies the reduction and the L2 penalty to a backend's sums over the rows."""

from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from . import _migrations
from ._fastpath import PreparedDataset, PreparedObjective, wrap_hessp, wrap_objective_method
from ._packed import as_input
from ._types import BackendName, SumReduction
from .backends.contract import Array
from .backends.routes import get_backend
from .data import checks
from .data.arrays import MatrixLike
from .data.borrowed import BorrowedDataset
from .data.coefficient_labels import check_parameter_labels, get_column_labels
from .data.conversion import as_dataset
from .data.dataset import Dataset, sum_weights
from .model import linear
from .model.family import Family, get_family
from .model.hessian import compute_hessian
from .model.layout import ParameterLayout
from .model.loops import scale_in_place
from .model.penalty import Penalty

Rows = ArrayLike | slice
# A total weight from here up is near overflow, so it gets the full check, as do 0 and NaN.
MAX_TOTAL_WEIGHT = 1e308


def _restore(state: dict[str, Any]) -> Objective:
    """Unpickle an Objective of release 0.1.0, whose pickles refer to this function by name."""
    return Objective(**state)


def _validate_and_sum_weights(data: Dataset, family: Family) -> float:
    family.validate_dataset(data)
    return sum_weights(data)


class Objective:
    """The reduced log-loss plus ``l2 / 2 * |w|²``, on data that is validated once.

    The methods suit `scipy.optimize.minimize` and samplers. They take a flat `theta`, which holds
    the coefficients w and then the intercept. With `n_classes=k`, ``theta.reshape(k, -1)`` has one
    such row for each class. An Objective refers to the arrays and does not copy them. It can be
    pickled, and threads may share it.

    Parameters
    ----------
    X : {array-like, sparse matrix, frame, Packed, Dask collection} of shape (n, d)
        The data. A frame with categorical or string columns must be packed first.
    y : array-like of shape (n,)
        The labels: values in [0, 1], or with `n_classes=k`, whole numbers from 0 to k - 1.
    fit_intercept : bool, default=False
        Whether `theta` includes an intercept, which is never penalised.
    l2 : float, default=0.0
        The non-negative strength of the penalty.
    sample_weight : array-like of shape (n,), default=None
        The non-negative weight of each row. None gives each row a weight of 1.
    offset : float or array-like of shape (n,) or (n, n_classes), default=None
        Added to the linear scores.
    n_classes : int, default=None
        The number of classes of a softmax model. None gives a binary model.
    reduction : {"mean", "sum"}, default="mean"
        Whether the loss is the weighted mean or the weighted sum over the rows.
    backend : {"auto", "python", "numpy", "numba", "cython"}, default="auto"
        The implementation. "auto" means "cython".

    Attributes
    ----------
    n_parameters : int
        The length of `theta`.

    Raises
    ------
    ValueError
        If the shapes disagree, or a label, a weight or an option is invalid.

    Examples
    --------
    >>> from scipy.optimize import minimize
    >>> from logit_kernels import Objective
    >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
    >>> y = [0, 0, 0, 1, 0, 1, 1, 1]
    >>> objective = Objective(X, y, fit_intercept=True)
    >>> minimize(objective.loss_and_gradient, [0, 0], jac=True).x.round(2)
    array([ 2.2, -1.1])
    """

    __module__ = "logit_kernels"  # Pickles then refer only to the public name.

    def __init__(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        fit_intercept: bool = False,
        l2: float = 0.0,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        n_classes: int | None = None,
        reduction: SumReduction = "mean",
        backend: BackendName = "auto",
    ) -> None:
        get_backend(backend)  # It raises for an unknown name.
        checks.require_labels(y)
        family = get_family(n_classes)
        self._backend = backend
        self._is_mean = checks.parse_is_mean(reduction)
        l2 = checks.as_penalty_strength(l2)
        data = as_dataset(X, y, sample_weight, offset, family.shape)
        self._is_weighted = sample_weight is not None and data.X.shape[0] != 0
        total_weight = data.sum_blocks(_validate_and_sum_weights, family)
        checks.check_total_weight(total_weight, self._is_weighted, self._is_mean)
        self._borrowed = BorrowedDataset(data.replace(is_checked=True))
        self._layout = ParameterLayout(family, data.X.shape[1], bool(fit_intercept))
        self._column_names = None if type(X) is ndarray else get_column_labels(X)
        self._penalty = Penalty(self._layout, l2)
        self.n_parameters: int = self._layout.size
        self._prepared: PreparedObjective | None = None
        self._has_fast_path = type(data) is Dataset and backend in ("auto", "cython")
        self._get_dataset()  # This prepares the fast path.

    def __getstate__(self) -> dict[str, Any]:
        # Only public arguments and labels are stored, so a pickle outlives changes of internals.
        data = self._borrowed.get_dataset()
        family = self._layout.family
        return {
            "X": as_input(data.X),
            "y": data.y,
            "fit_intercept": self._layout.fit_intercept,
            "l2": self._penalty.l2,
            "sample_weight": data.weights,
            "offset": data.offset,
            "n_classes": family.n_classes if family.is_softmax else None,
            "reduction": "mean" if self._is_mean else "sum",
            "backend": self._backend,
            "column_names": self._column_names,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = _migrations.migrate_objective(state)
        column_names = arguments.pop("column_names")
        Objective.__init__(self, **arguments)
        if column_names is not None:
            self._column_names = column_names

    @wrap_objective_method
    def loss(self, theta: ArrayLike, *, rows: Rows | None = None) -> Any:
        """Compute the objective's value, in one pass over X.

        Parameters
        ----------
        theta : array-like of shape (n_parameters,) or (m, n_parameters)
            The parameters, or a stack of m parameter vectors.
        rows : array-like or slice, default=None
            Indices, a boolean mask or a slice. The result is that of an Objective on only these
            rows, and a repeated index counts each time. None selects all the rows.

        Returns
        -------
        float or ndarray of shape (m,)
            The value, or one value for each row of a stack.

        Raises
        ------
        ValueError
            If `theta` has the wrong shape or labels, or `rows` selects nothing.

        Examples
        --------
        >>> from logit_kernels import Objective
        >>> objective = Objective([[1.0, 0.0], [0.0, 2.0]], [1, 0])
        >>> round(objective.loss([0, 0]), 4)
        0.6931
        """
        return self._evaluate_operation("log_loss", theta, rows)[0]

    @wrap_objective_method
    def gradient(self, theta: ArrayLike, *, rows: Rows | None = None) -> Array:
        """Compute the objective's gradient, in one pass over X.

        Parameters
        ----------
        theta : array-like of shape (n_parameters,) or (m, n_parameters)
            The parameters, or a stack of m parameter vectors.
        rows : array-like or slice, default=None
            Indices, a boolean mask or a slice. The result is that of an Objective on only these
            rows, and a repeated index counts each time. None selects all the rows.

        Returns
        -------
        ndarray of shape (n_parameters,) or (m, n_parameters)
            The float64 gradient, in the shape of `theta`.

        Raises
        ------
        ValueError
            If `theta` has the wrong shape or labels, or `rows` selects nothing.

        Examples
        --------
        >>> from logit_kernels import Objective
        >>> objective = Objective([[1.0, 0.0], [0.0, 2.0]], [1, 0])
        >>> objective.gradient([0, 0]).round(4)
        array([-0.25,  0.5 ])
        """
        return self._evaluate_operation("gradient", theta, rows)[1]

    @wrap_objective_method
    def loss_and_gradient(self, theta: ArrayLike, *, rows: Rows | None = None) -> tuple[Any, Array]:
        """Compute the objective's value and gradient, in one pass over X.

        Parameters
        ----------
        theta : array-like of shape (n_parameters,) or (m, n_parameters)
            The parameters, or a stack of m parameter vectors.
        rows : array-like or slice, default=None
            Indices, a boolean mask or a slice. The result is that of an Objective on only these
            rows, and a repeated index counts each time. None selects all the rows.

        Returns
        -------
        loss : float or ndarray of shape (m,)
            The value, or one value for each row of a stack.
        gradient : ndarray of shape (n_parameters,) or (m, n_parameters)
            The float64 gradient, in the shape of `theta`.

        Raises
        ------
        ValueError
            If `theta` has the wrong shape or labels, or `rows` selects nothing.

        Examples
        --------
        >>> from logit_kernels import Objective
        >>> objective = Objective([[1.0, 0.0], [0.0, 2.0]], [1, 0])
        >>> loss, gradient = objective.loss_and_gradient([0, 0])
        >>> round(loss, 4), gradient.round(4)
        (0.6931, array([-0.25,  0.5 ]))
        """
        return self._evaluate_operation("loss_and_gradient", theta, rows)

    @wrap_hessp
    def hessp(self, theta: ArrayLike, v: ArrayLike) -> Array:
        """Multiply the Hessian at `theta` by `v`, in one pass over X.

        Parameters
        ----------
        theta : array-like of shape (n_parameters,)
            The parameters.
        v : array-like of shape (n_parameters,)
            The vector to multiply.

        Returns
        -------
        ndarray of shape (n_parameters,)
            The float64 product.

        Raises
        ------
        ValueError
            If `theta` or `v` has the wrong shape or labels.

        Examples
        --------
        >>> from logit_kernels import Objective
        >>> objective = Objective([[1.0, 0.0], [0.0, 2.0]], [1, 0])
        >>> objective.hessp([0, 0], [1, 1]).round(4)
        array([0.125, 0.5  ])
        """
        data = self._get_dataset()
        theta = self._check_parameters(data, theta, "theta", may_stack=False)
        v = self._check_parameters(data, v, "v", may_stack=False)
        if theta.dtype is not v.dtype:
            theta = theta.astype(np.float64, copy=False)
            v = v.astype(np.float64, copy=False)
        return self._evaluate_point(data, "hessp", theta, v)[1]

    def hessian(self, theta: ArrayLike) -> Array:
        """Compute the Hessian at `theta`.

        Parameters
        ----------
        theta : array-like of shape (n_parameters,)
            The parameters.

        Returns
        -------
        ndarray of shape (n_parameters, n_parameters)
            The dense, symmetric float64 matrix.

        Raises
        ------
        ValueError
            If `theta` has the wrong shape or labels.

        Examples
        --------
        >>> from logit_kernels import Objective
        >>> objective = Objective([[1.0, 0.0], [0.0, 2.0]], [1, 0])
        >>> objective.hessian([0, 0]).diagonal().round(4)
        array([0.125, 0.5  ])
        """
        data = self._get_dataset()
        matrix = None if self._prepared is None else self._prepared.data.try_hessian(theta)
        if matrix is None:
            theta = self._check_parameters(data, theta, "theta", may_stack=False)
            model = self._layout.to_model(theta)
            matrix = data.sum_blocks(compute_hessian, model, None, self._backend)
        total_weight = data.sum_blocks(sum_weights) if self._is_weighted else data.X.shape[0]
        matrix *= self._get_reduction_factor(total_weight)
        if not self._penalty.is_zero:
            np.einsum("ii->i", matrix)[:] += self._penalty.curvatures
        return matrix

    def _get_dataset(self) -> Dataset:
        """Return the current dataset, and prepare the fast path for it if it is new."""
        data = self._borrowed.get_dataset()
        if self._has_fast_path and (
            self._prepared is None or self._prepared.data.dataset is not data
        ):
            get_dataset = self._borrowed.get_dataset if self._borrowed.can_change else None
            prepared_data = PreparedDataset(data, self._layout)
            self._prepared = PreparedObjective(
                prepared_data, get_dataset, self._penalty.l2, self._is_mean
            )
        return data

    def _check_parameters(
        self, data: Dataset, theta: ArrayLike, name: str, may_stack: bool
    ) -> Array:
        if type(theta) is not ndarray and self._column_names is not None:
            check_parameter_labels(theta, self._column_names, self._layout.output_count, name)
        theta = checks.as_flat_parameters(theta, name, self.n_parameters, may_stack)
        return linear.to_compute_dtype(theta, data.X)

    def _get_reduction_factor(self, total_weight: float) -> float:
        if not 0 < total_weight < MAX_TOTAL_WEIGHT:
            checks.check_total_weight(total_weight, self._is_weighted, self._is_mean)
        return 1 / total_weight if self._is_mean else 1.0

    def _evaluate_operation(
        self, operation: linear.SumOperation, theta: ArrayLike, rows: Rows | None
    ) -> tuple[Any, Array]:
        """Return the value and the gradient for a point or a stack, without the fast path."""
        data = self._get_dataset()
        parameters = self._check_parameters(data, theta, "theta", may_stack=True)
        if rows is not None:
            index = checks.as_row_index(rows, data.X.shape[0])
            if not len(index):
                raise ValueError("rows is empty. Select at least one row.")
            data = self._borrowed.get_row_major_dataset().select_rows(index)
        if parameters.ndim == 1:
            return self._evaluate_point(data, operation, parameters, None)
        if rows is None:
            data = self._borrowed.get_row_major_dataset()
        return self._evaluate_stack(data, operation, parameters)

    def _evaluate_stack(
        self, data: Dataset, operation: linear.SumOperation, thetas: Array
    ) -> tuple[Array, Array]:
        if not len(thetas):
            return np.zeros(0), np.zeros(thetas.shape)
        sums = linear.sum_rows(
            data, self._layout.to_stacked_model(thetas), operation, self._backend
        )
        factor = self._get_reduction_factor(sums.weight)
        gradients = sums.gradient
        if gradients is not None:
            scale_in_place(gradients, factor)
            gradients = gradients.reshape(thetas.shape)
        return sums.loss * factor + self._penalty.add_l2_terms(thetas, gradients), gradients

    def _evaluate_point(
        self, data: Dataset, operation: linear.SumOperation, theta: Array, v: Array | None
    ) -> tuple[float, Array]:
        """Return the value and the gradient. For "hessp", the second is the product with `v`."""
        layout = self._layout
        arguments = () if v is None else (layout.to_model(v),)
        sums = linear.sum_rows(data, layout.to_model(theta), operation, self._backend, arguments)
        factor = self._get_reduction_factor(sums.weight)
        gradient = sums.gradient
        if gradient is not None:
            scale_in_place(gradient, factor)
            gradient = layout.flatten_gradient(gradient)
        l2_value = self._penalty.add_l2_term(theta if v is None else v, gradient)
        return sums.loss * factor + l2_value, gradient
