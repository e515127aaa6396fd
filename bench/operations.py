"""Each operation's call of logit_kernels, and its expected result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import logit_kernels as lk

from . import reference
from .cases import L1_RATIOS, Case
from .data import Inputs

Call = Callable[[], Any]


class Skipped(Exception):
    """An implementation does not run in this case. The message gives the reason."""


class UnsupportedCase(NotImplementedError):
    """The installed build cannot run a case. asv skips a benchmark whose setup raises this."""


def set_fitted_attributes(model: Any, inputs: Inputs) -> Any:
    """Give `model` the attributes of a fit that ended at `inputs.w`, and return it."""
    model.coef_ = np.atleast_2d(inputs.w)
    model.intercept_ = np.zeros(len(model.coef_), inputs.w.dtype)
    model.classes_ = np.arange(max(2, len(model.coef_)))
    model.n_features_in_ = inputs.X.shape[1]
    return model


def _fit_and_summarise(model: Any, X: Any, y: np.ndarray) -> Any:
    model.fit(X, y).summary(X, y)
    return model


def prepare_fit(case: Case, inputs: Inputs, backend: str = "auto", **settings: Any) -> Call:
    """Return a call that fits `case` and returns the model or the path."""
    data = inputs.table, inputs.y
    name = case.operation
    if name == "path":
        return partial(lk.logistic_path, *data, inputs.path_Cs, **settings)
    if name == "fit_cv":
        return partial(lk.LogisticRegressionCV(**settings).fit, *data)
    if name == "fit_summary":
        return partial(_fit_and_summarise, lk.LogisticRegression(None, **settings), *data)
    if name == "fit_firth":
        return partial(lk.LogisticRegression("firth", **settings).fit, *data)
    return partial(lk.LogisticRegression(C=case.C, l1_ratio=L1_RATIOS[name], **settings).fit, *data)


def _prepare_function(case: Case, inputs: Inputs, **options: object) -> Call:
    return partial(getattr(lk, case.operation), *inputs.get_arguments(case.operation), **options)


def _create_objective(case: Case, inputs: Inputs, options: dict[str, Any]) -> Any:
    classes = case.classes if case.classes > 2 else None
    return lk.Objective(inputs.X, inputs.y, n_classes=classes, **options)


def _prepare_objective(method: str, case: Case, inputs: Inputs, **options: Any) -> Call:
    objective = _create_objective(case, inputs, options)
    arguments = [inputs.w.reshape(-1)]
    if method == "hessp":
        arguments.append(inputs.direction)
    return partial(getattr(objective, method), *arguments)


def _prepare_packed(case: Case, inputs: Inputs, **options: Any) -> Call:
    return partial(lk.loss_and_gradient, lk.pack(inputs.table), inputs.y, inputs.w, **options)


def _prepare_stack(case: Case, inputs: Inputs, **options: Any) -> Call:
    return partial(
        _create_objective(case, inputs, options).loss_and_gradient,
        inputs.create_model_stack(case.batch_size),
    )


def _prepare_minibatch(case: Case, inputs: Inputs, **options: Any) -> Call:
    objective = _create_objective(case, inputs, options)
    rows = inputs.draw_row_indices(case.batch_size)
    theta = inputs.w.reshape(-1)
    return lambda: objective.loss_and_gradient(theta, rows=rows)


def _reshape_gradient(result: Any, inputs: Inputs) -> Any:
    return result[0], np.reshape(result[1], inputs.w.shape)


def _select_end_models(result: Any, inputs: Inputs) -> Any:
    """Return the losses and gradients of the first and last models of a stack."""
    return tuple(np.asarray(part)[[0, -1]] for part in result)


def _compute_end_model_references(inputs: Inputs) -> Any:
    pairs = [reference.loss_and_gradient(replace(inputs, w=w)) for w in (-inputs.w, inputs.w)]
    return np.array([loss for loss, _ in pairs]), np.array(
        [gradient.ravel() for _, gradient in pairs]
    )


def _prepare_prediction(case: Case, inputs: Inputs, **_: object) -> Call:
    return partial(set_fitted_attributes(lk.LogisticRegression(), inputs).predict_proba, inputs.X)


def _multiply_direction(hessian: np.ndarray, inputs: Inputs) -> Any:
    return hessian @ inputs.direction.astype(float)


@dataclass(frozen=True)
class Operation:
    """How to call an operation, and how to check its result."""

    prepare: Callable[..., Call]
    # This is None for a fit, which FitValidator checks by its objective.
    compute_expected: Callable[[Inputs], Any] | None = None
    # Each probability's error is relative to that probability, however small it is.
    returns_probabilities: bool = False
    convert_result: Callable[[Any, Inputs], Any] = lambda result, inputs: result

    def compute_error(self, result: object, inputs: Inputs, allowance: float = 0.0) -> float:
        assert self.compute_expected is not None
        actual = self.convert_result(result, inputs)
        expected = self.compute_expected(inputs)
        return reference.compute_relative_error(
            actual, expected, self.returns_probabilities, allowance
        )


OPERATIONS = {
    "sigmoid": Operation(
        _prepare_function,
        lambda inputs: reference.sigmoid(*inputs.get_arguments("sigmoid")),
        returns_probabilities=True,
    ),
    "score": Operation(_prepare_function, reference.score, returns_probabilities=True),
    "log_loss": Operation(_prepare_function, reference.log_loss),
    "gradient": Operation(_prepare_function, reference.gradient),
    "loss_and_gradient": Operation(_prepare_function, reference.loss_and_gradient),
    "packed": Operation(_prepare_packed, reference.loss_and_gradient),
    "stack": Operation(
        _prepare_stack, _compute_end_model_references, convert_result=_select_end_models
    ),
    "minibatch": Operation(
        _prepare_minibatch, reference.loss_and_gradient, convert_result=_reshape_gradient
    ),
    "objective": Operation(
        partial(_prepare_objective, "loss_and_gradient"),
        reference.loss_and_gradient,
        convert_result=_reshape_gradient,
    ),
    "hessian": Operation(
        partial(_prepare_objective, "hessian"), reference.hessp, convert_result=_multiply_direction
    ),
    "hessp": Operation(partial(_prepare_objective, "hessp"), reference.hessp),
    **dict.fromkeys(L1_RATIOS, Operation(prepare_fit)),
    "predict_proba": Operation(
        _prepare_prediction, reference.predict_proba, returns_probabilities=True
    ),
}


def compute_error(case: Case, inputs: Inputs, result: object) -> float:
    if case.operation == "minibatch":
        inputs = inputs.select_rows(inputs.draw_row_indices(case.batch_size))
    return OPERATIONS[case.operation].compute_error(result, inputs)


def prepare_packing(inputs: Inputs) -> Call:
    return partial(lk.pack, inputs.table)


def create_call(case: Case, inputs: Inputs, backend: str) -> Call:
    """Return our call of `case` through the public interface, which includes its validation."""
    weights = {} if inputs.weights is None else {"sample_weight": inputs.weights}
    return OPERATIONS[case.operation].prepare(case, inputs, backend=backend, **weights)


def prepare_call(case: Case, inputs: Inputs, backend: str) -> Call:
    """Return our call after running it once. The build may be of an older commit."""
    if backend not in case.get_backends():
        raise UnsupportedCase(f"{case.id} is too large for the {backend} backend")
    try:
        call = create_call(case, inputs, backend)
        call()
    except AttributeError as error:
        # A skipped case counts as unchanged, so only a public name that the build does not
        # declare is a reason to skip. Any other error is a failure.
        if error.obj is lk and error.name not in lk.__all__:
            raise UnsupportedCase(f"this commit has no {error.name}") from None
        raise
    return call
