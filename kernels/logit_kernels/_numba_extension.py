"""The entry point that makes the five functions work inside a user's @njit function.

Numba calls `register` before it first compiles anything. `_jitted` is imported only when compiled
code uses one of the functions, because importing it loads the Numba backend.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _functions

if TYPE_CHECKING:
    from numba import types

type ArgumentType = types.Type | str | bool | None  # An omitted argument may arrive as its default.


def register() -> None:
    from numba.extending import overload

    @overload(_functions.sigmoid, strict=False, prefer_literal=True)
    def sigmoid(
        z: ArgumentType,
        out: ArgumentType = None,
        where: ArgumentType = True,
        backend: ArgumentType = "auto",
    ) -> Callable[..., Any]:
        from . import _jitted

        return _jitted.build_sigmoid(z, where, backend)

    @overload(_functions.score, strict=False, prefer_literal=True)
    def score(
        X: ArgumentType,
        w: ArgumentType,
        intercept: ArgumentType = None,
        offset: ArgumentType = None,
        out: ArgumentType = None,
        backend: ArgumentType = "auto",
    ) -> Callable[..., Any]:
        from . import _jitted

        return _jitted.build_score(X, w, intercept, offset, backend)

    for name in ("log_loss", "gradient", "loss_and_gradient"):
        _register_loss_function(name)


def _register_loss_function(name: str) -> None:
    from numba.extending import overload

    @overload(getattr(_functions, name), strict=False, prefer_literal=True)
    def build_implementation(
        X: ArgumentType,
        y: ArgumentType,
        w: ArgumentType,
        intercept: ArgumentType = None,
        sample_weight: ArgumentType = None,
        offset: ArgumentType = None,
        reduction: ArgumentType = "mean",
        backend: ArgumentType = "auto",
    ) -> Callable[..., Any]:
        from . import _jitted

        return _jitted.build_loss_function(
            name, X, y, w, intercept, sample_weight, offset, reduction, backend
        )
