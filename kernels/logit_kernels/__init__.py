"""Fast, accurate logistic-regression kernels for the CPU."""

from typing import TYPE_CHECKING

# CPython imports NumPy much more slowly from deep in a chain of imports, so it comes first.
import numpy  # noqa: F401

from ._config import __version__, get_config
from ._functions import gradient, log_loss, loss_and_gradient, score, sigmoid
from ._objective import Objective
from ._packed import Packed, pack
from .backends import available_backends

if TYPE_CHECKING:
    from .estimators import (
        LogisticPath,
        LogisticRegression,
        LogisticRegressionCV,
        Summary,
        logistic_path,
    )

__all__ = [
    "LogisticPath",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Objective",
    "Packed",
    "Summary",
    "__version__",
    "available_backends",
    "get_config",
    "gradient",
    "log_loss",
    "logistic_path",
    "loss_and_gradient",
    "pack",
    "score",
    "sigmoid",
]


def _load_attribute(name: str) -> object:
    # The estimators load on first use, because importing scikit-learn takes longer than the rest
    # of the package.
    if name in __all__:
        from . import estimators

        globals()[name] = getattr(estimators, name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this supplies.
    __getattr__ = _load_attribute


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
