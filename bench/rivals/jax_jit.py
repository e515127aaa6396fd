"""JAX, compiled ahead of time. Its thread count cannot be set."""

import numpy as np

from ..cases import Case
from ..data import Inputs, Matrix
from ..operations import Call
from .common import convert_inputs, create_evaluator, encode_one_hot


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    import jax
    from jax.experimental import sparse

    jnp = jax.numpy

    def evaluate_kernel(
        X: Matrix, w: np.ndarray, y: np.ndarray | None = None, row_weights: np.ndarray | None = None
    ) -> np.ndarray:
        z = X @ w.T
        if y is None:
            return jax.nn.sigmoid(z) if case.classes == 2 else jax.nn.softmax(z)
        if case.classes == 2:  # The loss and the residual share one exponential.
            exponentials = jnp.exp(-jnp.abs(z))
            p = jnp.where(z < 0, exponentials, 1) / (1 + exponentials)
            losses = jnp.maximum(z, 0) - y * z + jnp.log1p(exponentials)
        else:
            shifted_scores = z - z.max(axis=1, keepdims=True)
            exponentials = jnp.exp(shifted_scores)
            totals = exponentials.sum(axis=1)
            p = exponentials / totals[:, None]
            losses = jnp.log(totals) - (shifted_scores * y).sum(axis=1)
        evaluate = create_evaluator(case.operation, lambda _: p, lambda *_: losses, case.rows)
        return evaluate(z, y, row_weights, lambda r: r.T @ X)

    X, y, w, row_weights = convert_inputs(inputs)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        if case.operation == "sigmoid":
            host_arguments = inputs.get_arguments("sigmoid")
        else:
            if case.operation == "score" and inputs.get_arguments("score")[0].ndim == 1:
                X = X[0]
            X = sparse.BCOO.from_scipy_sparse(X) if case.is_sparse else X
            host_arguments = (
                (X, w) if case.operation == "score" else (X, w, encode_one_hot(y, w), row_weights)
            )
        if case.operation == "stack":
            host_arguments = X, inputs.create_model_stack(case.batch_size), y
            evaluate_kernel = jax.vmap(evaluate_kernel, (None, 0, None))
        arguments = jax.tree.map(jax.numpy.asarray, host_arguments)
        traced = jax.jit(jax.nn.sigmoid if case.operation == "sigmoid" else evaluate_kernel)
        compiled = traced.lower(*arguments).compile()
    if case.operation in ("loss_and_gradient", "stack"):
        return lambda: [part.block_until_ready() for part in compiled(*arguments)]
    return lambda: compiled(*arguments).block_until_ready()
