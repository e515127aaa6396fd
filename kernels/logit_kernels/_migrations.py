"""Conversion of the pickled states of earlier releases to the current format.

Each `__setstate__` passes its state through one function here, which returns a new dict. A
migration describes two fixed formats, so it spells out their values and imports nothing from the
package. The names that old pickles import are in `fit/` and `_objective._restore`, and
`tests/stored` holds pickles of each release.

The private fitted attributes, such as `_encoding`, need no migration. `LinearClassifier` has
class-level defaults for them, which also serve a model whose `coef_` was assigned by hand.
"""

from typing import Any

import numpy as np

type State = dict[str, Any]

# Releases 0.1.0 and 0.2.0 wrote format 1, and stored no format number.
ESTIMATOR_FORMAT = 2
FORMAT_KEY = "_state_format"

# Format 1 did not distinguish a default from an equal explicit value. Each entry maps a parameter
# to its default in format 1 and its default in format 2.
CHANGED_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "C": (1, np.float64(1)),
    "Cs": (10, "deprecated"),
    "solver": ("lbfgs", "auto"),
}


def migrate_objective(state: State) -> State:
    """Return the current state of an Objective. Releases up to 0.2.0 stored no column names."""
    return {"column_names": None} | state


def migrate_path(state: State) -> State:
    """Return the current state of a LogisticPath. Release 0.2.0 computed no duality gaps."""
    return {"dual_gap_": np.full(len(state["Cs"]), np.nan)} | state


def migrate_logistic_regression(state: State) -> State:
    """Return the current state of a LogisticRegression. Release 0.1.0 had no `alpha`."""
    return _migrate_estimator({"alpha": 1.0} | state)


def migrate_cross_validation(state: State) -> State:
    """Return the current state of a LogisticRegressionCV. Release 0.1.0 had no `alphas`."""
    if "alphas" not in state:
        state = state | {"alphas": 10}
        if "C_" in state:
            state["alpha_"] = 1 / state["C_"]
            state["alphas_"] = 1 / np.asarray(state["Cs_"], float)
    return _migrate_estimator(state)


def _migrate_estimator(state: State) -> State:
    """Apply the migrations that both estimators share, and remove the format number."""
    state = {"penalty_factor": None, "bounds": None} | state  # Release 0.1.0 had neither.
    state.setdefault("handle_unknown", "ignore")  # Release 0.3.0 added it.
    if state.pop(FORMAT_KEY, 1) > 1:
        return state
    if "coef_" in state:
        state.setdefault("dual_gap_", np.nan)
        state.setdefault("solver_", _infer_solver_name(state))
        if "scores_" in state:
            state.setdefault("dual_gaps_", np.full(np.shape(state["scores_"]), np.nan))
    for name, (old_default, new_default) in CHANGED_DEFAULTS.items():
        if name in state and np.array_equal(state[name], old_default):
            state[name] = new_default
    return state


def _infer_solver_name(state: State) -> str:
    """Return the `solver_` of a fitted state in format 1, by scikit-learn 1.10's rule."""
    if state["solver"] != "auto":
        return state["solver"]
    if "scores_" in state:
        has_l1 = bool(np.any(state["l1_ratios_"]))
    elif state["penalty"] in ("deprecated", "elasticnet"):
        has_l1 = bool(state["l1_ratio"])
    else:
        has_l1 = state["penalty"] == "l1"
    if not has_l1:
        return "lbfgs"
    # The row count was not stored. The total weight equals it unless the fit had weights.
    row_count = round(sum(state.get("_class_weights") or ()))
    return "newton-cd-gram" if row_count >= state["coef_"].shape[1] else "newton-cd"
