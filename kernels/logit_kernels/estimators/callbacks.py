"""Support for scikit-learn's callbacks: one task for the fit, and a subtask for each iteration."""

import copy
from typing import Any

from sklearn.utils.metadata_routing import process_routing

from ..solvers.state import SolverState
from . import sklearn_internals
from .classifier import LinearClassifier
from .fit_inputs import FitInputs
from .parameters import is_routing_enabled

BEGIN_HOOK = "on_fit_task_begin"
END_HOOK = "on_fit_task_end"


class CallbackRunner:
    """Calls the hooks of an estimator's callbacks. Constructing it begins the fit's task."""

    def __init__(self, model: Any, inputs: FitInputs, params: dict[str, Any]) -> None:
        self.model = model
        self.inputs = inputs
        self.metadata_by_hook = _route_metadata(model, inputs.weights, params)
        self.fit_context = sklearn_internals.create_callback_context(model, model.max_iter)
        self.iteration_context: Any = None
        self._call_hook(self.fit_context, BEGIN_HOOK, None)

    def try_stop(self, state: SolverState) -> bool:
        """End the current iteration's task, and return True if a callback asks to stop.

        Otherwise begin the next iteration's task. The solver calls this before each iteration.
        """
        if self._close_iteration(state):
            return True
        self.iteration_context = self.fit_context.subcontext(task_name="iteration")
        self._call_hook(self.iteration_context, BEGIN_HOOK, state)
        return False

    def finish_fit(self, state: SolverState) -> None:
        """End the last iteration's task and the fit's task."""
        self._close_iteration(state)
        self._call_hook(self.fit_context, END_HOOK, state)

    def _close_iteration(self, state: SolverState) -> bool:
        """End the open iteration's task, if any. Return True if a callback asks to stop."""
        context = self.iteration_context
        self.iteration_context = None
        return context is not None and self._call_hook(context, END_HOOK, state)

    def _call_hook(self, context: Any, hook: str, state: SolverState | None) -> bool:
        fitted_attributes = None if state is None else self._compute_fitted_attributes(state)
        return getattr(context, f"call_{hook}")(
            estimator=self.model,
            reconstruction_attributes=fitted_attributes,
            X=self.inputs.X,
            y=self.inputs.y,
            metadata=self.metadata_by_hook[hook],
        )

    def _compute_fitted_attributes(self, state: SolverState) -> dict[str, Any]:
        """Return the attributes that the model would have if the fit ended at `state`."""
        model = copy.copy(self.model)
        model._store_solution(self.inputs, *self.inputs.to_coefficients(state.problem, state.point))
        # The private fitted attributes are those for which LinearClassifier has a default.
        return {
            name: value
            for name, value in vars(model).items()
            if name.endswith("_") or name in vars(LinearClassifier)
        }


def _route_metadata(model: Any, weights: Any, params: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata for each hook, by its name."""
    params = params | {"sample_weight": weights}
    if not sklearn_internals.supports_callback_routing(model):
        return dict.fromkeys((BEGIN_HOOK, END_HOOK), None if weights is None else params)
    if is_routing_enabled():
        return process_routing(model, "fit", **params).callback
    return sklearn_internals.get_unrouted_callback_metadata(model, weights)
