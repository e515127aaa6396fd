"""The summed loss's Hessian on a dataset in memory: as a matrix, as products, or its diagonal."""

import numpy as np

from ..backends import routes
from ..backends.contract import Array, InvalidValueError
from ..data.dataset import Dataset
from ..tuning import SLAB_VALUES
from .linear import LinearModel, map_rows, sum_rows

# A slab has at least this many rows, so that its product outweighs adding it to the total.
MIN_SLAB_ROWS = 1024


def _compute_slab_hessian(
    data: Dataset, model: LinearModel, centre: Array | None, backend_name: str
) -> Array:
    backend = routes.get_backend(backend_name)
    X = data.X.with_centre(centre)
    has_intercept = model.intercept is not None
    z = map_rows(data, model, "compute_linear_predictor", backend_name)
    try:
        return model.family.compute_hessian(
            backend,
            z,
            data.weights,
            lambda factors: routes.sandwich(backend, X, factors, has_intercept),
        )
    except InvalidValueError:
        # Validation raises an error that names the invalid value.
        model.family.validate_dataset(data.replace(is_checked=False))
        raise


def compute_hessian(data: Dataset, model: LinearModel, centre: Array | None, backend: str) -> Array:
    """Return the Hessian at `model`, in the parameters of the columns less `centre`."""
    if data.weights is not None or not data.X.is_dense:
        model = model.to_float64()
    slabs = data.iterate_slabs(max(MIN_SLAB_ROWS, SLAB_VALUES // model.family.output_count))
    total = _compute_slab_hessian(next(slabs), model, centre, backend)
    for slab in slabs:
        total += _compute_slab_hessian(slab, model, centre, backend)
    return total


def compute_reusable_scores(data: Dataset, model: LinearModel) -> Array | None:
    """Return the scores if storing them speeds up repeated Hessian products, or else None."""
    # A cluster would have to store them, and a dense binary pass recomputes them almost for free.
    if type(data) is not Dataset or (data.X.is_dense and not model.is_softmax):
        return None
    return map_rows(data, model, "compute_linear_predictor", "auto")


def multiply_hessian(data: Dataset, model: LinearModel, directions: list[LinearModel]) -> Array:
    """Return the Hessian at `model` times each of `directions`, stacked along the first axis."""
    z = compute_reusable_scores(data, model)
    return np.array([sum_rows(data, model, "hessp", "auto", (v, z)).gradient for v in directions])


def compute_curvatures(data: Dataset, model: LinearModel, z: Array | None = None) -> Array:
    """Return each row's weighted curvatures. `z` holds the scores of `model`, if they are known."""
    z = map_rows(data, model, "compute_linear_predictor", "auto") if z is None else z
    return model.family.compute_curvatures(routes.get_backend("auto"), z, data.weights)


def compute_column_moments(
    data: Dataset, model: LinearModel, centre: Array | None, z: Array | None
) -> Array:
    """Return the curvature-weighted column sums of x − centre, and those of its square.

    The shape is (2, outputs, columns + 1). The last entry of each row is the total curvature.
    """
    backend = routes.get_backend("auto")
    X = data.X.with_centre(centre)
    factors = compute_curvatures(data, model, z)
    moments = backend.rmatvec(X, factors, True), backend.compute_sandwich_diagonal(X, factors, True)
    return np.reshape(moments, (2, model.family.output_count, -1))
