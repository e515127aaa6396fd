"""Small inputs that test a kernel's correctness. Users' kernels and rivals get the same ones."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .. import reference
from ..data import Inputs
from ..operations import OPERATIONS

TAIL_SCORES = (20, -20, 40, -40, 100, -100, 800, -800)
TERM_ROUNDING_ERROR = 4e-16  # This is about two float64 roundings of a term of magnitude 1.


def _format_value(value: object) -> str:
    if isinstance(value, (tuple, list)) and len(value) <= 3:
        return f"({', '.join(map(_format_value, value))})"
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind == "f":
        text = np.array2string(np.asarray(value, float), threshold=12, precision=12, separator=", ")
        return " ".join(text.split())
    return " ".join(repr(value).split())[:200]


def describe_wrong_answer(operation: str, inputs: Inputs, result: object) -> str:
    names = {"sigmoid": "z", "score": "Xw"}.get(operation, "Xyw")
    pairs = zip(names, inputs.get_arguments(operation), strict=True)
    arguments = ", ".join(f"{name} = {_format_value(value)}" for name, value in pairs)
    expected = OPERATIONS[operation].compute_expected(inputs)  # type: ignore[misc]
    actual = _format_value(result)
    return f"for {arguments} it gives {actual}, and the right answer is {_format_value(expected)}"


def generate_score_probes(scores: Iterable[float]) -> Iterator[Inputs]:
    for z in scores:
        for label in (0.0, 1.0):
            yield Inputs(np.array([[z], [z]], float), np.full(2, label), np.ones(1))


def generate_ordinary_probes() -> Iterator[Inputs]:
    X = np.array([[1.0, -2.0], [0.5, 1.5], [-1.0, 0.25]])
    yield Inputs(X, np.array([0.0, 1.0, 1.0]), np.array([0.75, -0.5]))
    yield from generate_score_probes(np.arange(-10, 10.25, 0.25))
    rng = np.random.default_rng(0)
    # These sizes leave a remainder after a vectorised loop.
    for rows, columns in ((7, 7), (37, 19), (1003, 3)):
        X = rng.uniform(-1, 1, (rows, columns))
        w = rng.uniform(-1, 1, columns)
        yield Inputs(X, rng.integers(0, 2, rows).astype(float), w * 10 / np.abs(X @ w).max())


def find_wrong_answer(
    operation: str, evaluate: Callable[[Inputs], Any], probes: Iterable[Inputs]
) -> str:
    """Describe the first wrong result of `evaluate` on `probes`, or return "" if there is none.

    A loss or a gradient may differ by the rounding error of its terms, as `expit(z) - y` does.
    """
    for inputs in probes:
        result = evaluate(inputs)
        allowance = 0.0
        if not OPERATIONS[operation].returns_probabilities:
            allowance = TERM_ROUNDING_ERROR * max(1, np.abs(inputs.X).max())
        error = OPERATIONS[operation].compute_error(result, inputs, allowance)
        if error > reference.TOLERANCE["float64"]:
            return describe_wrong_answer(operation, inputs, result)
    return ""
