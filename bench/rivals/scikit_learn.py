"""scikit-learn's loss classes and solvers, and Intel's extension of it."""

from functools import partial

import numpy as np

from ..cases import L1_RATIOS, Case
from ..data import Inputs
from ..operations import Call, set_fitted_attributes
from .common import Fitter, convert_inputs
from .isolated import IsolatedFit

# saga's epochs are limited so that it reads about this many values, which takes several seconds.
MAX_SAGA_VALUES = 2e9


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    """Return a call of the loss classes behind scikit-learn's estimators, without input checks."""
    from sklearn._loss import HalfBinomialLoss, HalfMultinomialLoss
    from sklearn.linear_model import LogisticRegression
    from sklearn.linear_model._linear_loss import LinearModelLoss

    if case.operation == "predict_proba":
        return partial(set_fitted_attributes(LogisticRegression(), inputs).predict_proba, inputs.X)
    X, y, w, _ = convert_inputs(inputs)
    base_loss = HalfBinomialLoss() if w.ndim == 1 else HalfMultinomialLoss(n_classes=len(w))
    model = LinearModelLoss(base_loss, fit_intercept=False)
    w = np.asfortranarray(w)
    options = {"sample_weight": inputs.weights, "n_threads": threads}
    if case.operation == "hessp":  # The curvatures are computed once, outside the timing.
        product = model.gradient_hessian_product(w, X, y, **options)[1]
        direction = np.asfortranarray(inputs.direction.reshape(w.shape))
        return lambda: product(direction).ravel()
    if case.operation == "hessian":
        order = np.arange(w.size).reshape(w.shape, order="F").ravel()
        return lambda: ReorderedHessian(model.gradient_hessian(w, X, y, **options)[1], order)
    methods = {"log_loss": model.loss, "gradient": model.gradient}
    return partial(methods.get(case.operation, model.loss_gradient), w, X, y, **options)


class ReorderedHessian:
    """scikit-learn's feature-major Hessian, presented in class-major order.

    The permutation happens in the product, which is not timed.
    """

    def __init__(self, hessian: np.ndarray, order: np.ndarray) -> None:
        self.hessian = hessian
        self.order = order

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        return self.hessian[np.ix_(self.order, self.order)] @ vector


def create_fitter(
    solver: str, case: Case, inputs: Inputs, threads: int, **settings: object
) -> Fitter:
    from sklearn import linear_model

    if (
        solver.startswith("newton-cd")
        and "alpha" not in linear_model.LogisticRegression().get_params()
    ):
        raise ModuleNotFoundError(name="scikit-learn 1.10")
    settings = {"solver": solver, "max_iter": 100_000, "random_state": 0} | settings
    # These solvers never stop once the tolerance is below the rounding error.
    if solver.startswith("newton-c") and solver != "newton-cg":
        settings["max_iter"] = 200
    if solver == "saga":
        epochs = int(MAX_SAGA_VALUES / (case.value_count * (case.classes - 1) + 50 * case.rows)) + 1
        settings["max_iter"] = min(epochs, 10_000)
    if case.operation == "fit_cv":
        settings |= {"l1_ratios": (0.0,), "scoring": "neg_log_loss", "use_legacy_attributes": False}
        model = partial(linear_model.LogisticRegressionCV, **settings)
    else:
        settings |= {"C": case.C, "l1_ratio": L1_RATIOS[case.operation]}
        model = partial(linear_model.LogisticRegression, **settings)
    X = inputs.X
    if solver == "newton-cd":  # This solver reads X by columns.
        X = X.tocsc() if case.is_sparse else np.asfortranarray(X)
    return lambda tol: model(tol=tol).fit(X, inputs.y)


def create_default_saga_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=case.C, l1_ratio=1, solver="saga", random_state=0)
    return lambda _: model.fit(inputs.X, inputs.y)


def create_intelex_fitter(case: Case, inputs: Inputs, threads: int) -> Fitter:
    settings = {"C": case.C, "max_iter": 100_000}
    return IsolatedFit("sklearnex", threads, inputs.X, inputs.y, settings)
