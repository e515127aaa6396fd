"""A linear model, and running a backend's operations with it on any dataset."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..backends import routes
from ..backends.contract import Array, Intercept, InvalidValueError, Model, Sums
from ..data import checks
from ..data.dataset import Dataset
from ..data.design import Design
from .family import BINARY, Family, Softmax

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FUSED = routes.FUSED
# Outside this range of total weights, a float32 pass would underflow or overflow.
MIN_FLOAT32_WEIGHT = 1e-15
MAX_FLOAT32_WEIGHT = 1e25

RowOperation = Literal["compute_linear_predictor", "score", "compute_row_losses"]
SumOperation = Literal["log_loss", "gradient", "loss_and_gradient", "hessp"]


class LinearModel(Model):
    """The parameters of one model, or of a stack of `stack_size` models if that is not 0."""

    def __init__(
        self, family: Family, coef: Array, intercept: Intercept, stack_size: int = 0
    ) -> None:
        self.family = family
        self.coef = coef
        self.intercept = intercept
        self.stack_size = stack_size
        self.is_softmax = family is not BINARY and family.is_softmax

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearModel, (self.family, self.coef, self.intercept, self.stack_size)

    def to_float64(self) -> LinearModel:
        return LinearModel(
            self.family, self.coef.astype(FLOAT64, copy=False), self.intercept, self.stack_size
        )


def to_compute_dtype(parameters: Array, X: Design) -> Array:
    """Convert `parameters` to float64, unless both they and `X` are float32."""
    if parameters.dtype is FLOAT64:
        return parameters
    is_float32 = parameters.dtype.char == X.values.dtype.char == "f"
    return parameters.astype(FLOAT32 if is_float32 else FLOAT64, copy=False)


def as_model(w: Array, intercept: ArrayLike | None, X: Design) -> LinearModel:
    """Validate a user's `w` and `intercept`. A two-dimensional `w` gives a softmax model."""
    coef = to_compute_dtype(checks.as_coefficients(w, X.shape[1]), X)
    family = BINARY if coef.ndim == 1 else Softmax(len(coef))
    return LinearModel(family, coef, checks.as_intercepts(intercept, coef))


def _try_operation(
    data: Dataset, model: LinearModel, operation: str, backend_name: str, arguments: tuple
) -> Any:
    """Run `operation`, and return its result, or None if the weights overflow float32."""
    passes = backend = routes.get_backend(backend_name)
    if not backend.is_compiled:
        model.family.validate_dataset(data)
    elif data.index is None and (route := routes.plan_pass(data.X, model)) is not FUSED:
        passes = routes.StagedPasses(backend, route)  # type: ignore[assignment]
    try:
        run = getattr(passes, operation)
        return run(data, model, *arguments) if arguments else run(data, model)
    except InvalidValueError:
        pass
    # Validation names any invalid value. If it finds none, the weights have overflowed.
    model.family.validate_dataset(data.replace(is_checked=False))
    if model.coef.dtype is FLOAT64:
        raise ValueError("sample_weight is too large for float64. Scale it down.")
    return None


def map_rows(data: Dataset, model: LinearModel, operation: RowOperation, backend: str) -> Array:
    """Return the result of `operation` for each row, in the precision of `model`."""
    if type(data) is not Dataset:
        return data.concatenate_blocks(map_rows, model, operation, backend)
    results = _try_operation(data, model, operation, backend, ())
    if results is None:
        results = _try_operation(data, model.to_float64(), operation, backend, ())
    precision = model.coef.dtype
    return results if precision is FLOAT64 else results.astype(precision, copy=False)


def sum_rows(
    data: Dataset, model: LinearModel, operation: SumOperation, backend: str, arguments: tuple = ()
) -> Sums:
    """Sum `operation` over the rows. It receives `arguments` after the data and the model."""
    if type(data) is not Dataset:
        return data.sum_blocks(sum_rows, model, operation, backend, arguments)
    sums = _try_operation(data, model, operation, backend, arguments)
    if sums is not None and (data.weights is None or model.coef.dtype is FLOAT64):
        return sums
    if sums is not None and MIN_FLOAT32_WEIGHT < sums.weight < MAX_FLOAT32_WEIGHT:
        return sums
    return sum_rows(data, model.to_float64(), operation, backend, arguments)
