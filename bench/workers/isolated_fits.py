"""The host of the rivals that need an older environment.

It runs on Python 3.12, and imports nothing from this package.
"""

import time
from collections.abc import Callable
from typing import Any

from threadpoolctl import threadpool_limits

# A solver is a fit as a function of the tolerance, and a function that extracts the coefficients
# and intercepts from the fit's result.
type Solver = tuple[Callable[[Any], Any], Callable[[Any], tuple[Any, Any]]]


def create_adelie_solver(thread_count: int, X: Any, y: Any, settings: dict[str, Any]) -> Solver:
    import adelie

    adelie.logger.logger.setLevel("CRITICAL")
    create_matrix = adelie.matrix.sparse if hasattr(X, "indptr") else adelie.matrix.dense
    data = create_matrix(X, n_threads=thread_count), adelie.glm.binomial(y)

    def fit(tol: float | None) -> Any:
        tolerances = {} if tol is None else {"tol": tol, "irls_tol": tol}
        return adelie.grpnet(*data, n_threads=thread_count, **settings, **tolerances)

    return fit, lambda state: (state.betas, state.intercepts)


def create_sklearnex_solver(thread_count: int, X: Any, y: Any, settings: dict[str, Any]) -> Solver:
    from sklearnex.linear_model import LogisticRegression

    return (
        lambda tol: LogisticRegression(tol=tol, n_jobs=thread_count, **settings).fit(X, y),
        lambda model: (model.coef_, model.intercept_),
    )


SOLVER_FACTORIES = {"adelie": create_adelie_solver, "sklearnex": create_sklearnex_solver}


class IsolatedFitHost:
    """Holds solvers with their data, and times their fits."""

    def __init__(self) -> None:
        self.solvers: dict[int, tuple[int, Solver]] = {}
        self.thread_count = 0

    def retain_solvers(self, keys: list[int]) -> None:
        self.solvers = {key: self.solvers[key] for key in keys}

    def load_solver(self, key: int, library: str, thread_count: int, *arguments: Any) -> None:
        self.solvers[key] = thread_count, SOLVER_FACTORIES[library](thread_count, *arguments)

    def fit(self, key: int, tol: float | None) -> tuple[float, Any, Any]:
        """Return the fit's seconds, coefficients and intercepts."""
        thread_count, (fit, extract_coefficients) = self.solvers[key]
        if thread_count != self.thread_count:
            self.thread_count = thread_count
            threadpool_limits(thread_count)
        start_time = time.perf_counter()
        model = fit(tol)
        return time.perf_counter() - start_time, *extract_coefficients(model)
