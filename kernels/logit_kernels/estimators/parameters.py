"""Validation of the estimators' parameters, and their resolution to C and l1_ratio."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Final, Literal, NamedTuple, NoReturn, get_args

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator

from ..backends.contract import Array

# scikit-learn uses this default for the parameters that it has deprecated.
UNSET: Final = "deprecated"
# The default of C equals 1, and its type tells it from an explicit C=1.0. scikit-learn accepts no
# subclass as a default, and its own "deprecated" would break programs that read `model.C`.
DEFAULT_C: Any = np.float64(1)
# These parameters also accept UNSET, so that scikit-learn's get_params() can be passed in.
DEPRECATED_PARAMETERS = ("C", "Cs", "dual", "intercept_scaling", "use_legacy_attributes")
type SolverName = Literal[
    "auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky",
    "sag", "saga",
]  # fmt: skip
type PenaltyName = Literal["deprecated", "l1", "l2", "elasticnet", "firth"]
type ClassWeight = dict[Any, float] | Literal["balanced"] | None
type HandleUnknown = Literal["ignore", "error"]
SOLVERS = get_args(SolverName.__value__)
PENALTIES = (*get_args(PenaltyName.__value__), None)
DEFAULT_TOLERANCE = 1e-6
# By default, a grid has this many penalties from 1e-4 to 1e4, as in scikit-learn.
DEFAULT_GRID_SIZE = 10
MAX_GRID_EXPONENT = 4


class Constraint(NamedTuple):
    """A test of a parameter's value, and the words that follow "must be" when it fails."""

    is_valid: Callable[[Any], bool]
    description: str


def _is_real(value: object) -> bool:
    return isinstance(value, (float, int, Real))


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral))


def _is_positive(value: Any) -> bool:
    return _is_real(value) and value > 0


def _is_finite_non_negative(value: Any) -> bool:
    return _is_real(value) and 0 <= value < math.inf


def _is_unset(value: object, default: float | None = None) -> bool:
    return isinstance(value, (str, Real)) and value in (UNSET, default)


def _is_ratio(value: Any) -> bool:
    return _is_real(value) and 0 <= value <= 1


def _is_list_of(is_valid: Callable[[Any], bool], values: Any) -> bool:
    is_sequence = isinstance(values, (list, tuple, range)) or np.ndim(values) == 1
    return is_sequence and len(values) > 0 and all(map(is_valid, values))


def _is_option(value: object, options: tuple[str | None, ...]) -> bool:
    # The type is tested first, because `in` would compare an array element by element.
    return (value is None or isinstance(value, str)) and value in options


BOOLEAN = Constraint(lambda value: isinstance(value, (bool, np.bool_)), "True or False")
COUNT = Constraint(lambda value: _is_integer(value) and value >= 0, "an integer of at least 0")
CONSTRAINTS = {
    "C": Constraint(_is_positive, "above 0 (np.inf for no penalty)"),
    "Cs": Constraint(
        lambda value: value > 0 if _is_integer(value) else _is_list_of(_is_positive, value),
        "a count, or a list of values above 0",
    ),
    "alpha": Constraint(_is_finite_non_negative, "finite and at least 0 (0 for no penalty)"),
    "alphas": Constraint(
        lambda value: (
            value > 0 if _is_integer(value) else _is_list_of(_is_finite_non_negative, value)
        ),
        "a count, or a list of values of at least 0",
    ),
    "l1_ratio": Constraint(lambda value: value is None or _is_ratio(value), "from 0 to 1"),
    "l1_ratios": Constraint(
        lambda value: value is None or _is_list_of(_is_ratio, value), "a list of 0 to 1"
    ),
    "penalty": Constraint(
        lambda value: _is_option(value, PENALTIES), "'l1', 'l2', 'elasticnet', 'firth' or None"
    ),
    "tol": Constraint(_is_finite_non_negative, "at least 0"),
    "max_iter": COUNT,
    "class_weight": Constraint(
        lambda value: isinstance(value, dict) or _is_option(value, (None, "balanced")),
        "a dict, 'balanced' or None",
    ),
    "solver": Constraint(lambda value: _is_option(value, SOLVERS), f"one of {SOLVERS}"),
    "handle_unknown": Constraint(
        lambda value: _is_option(value, ("ignore", "error")), "'ignore' or 'error'"
    ),
    "intercept_scaling": Constraint(_is_positive, "above 0"),
    "n_jobs": Constraint(lambda value: value is None or _is_integer(value), "an integer or None"),
    "verbose": COUNT,
    "random_state": Constraint(
        lambda value: (
            value is None or _is_integer(value) or isinstance(value, np.random.RandomState)
        ),
        "an integer, a RandomState or None",
    ),
    "use_legacy_attributes": Constraint(lambda value: value is False, "False"),
    "fit_intercept": BOOLEAN,
    "warm_start": BOOLEAN,
    "dual": BOOLEAN,
    "refit": BOOLEAN,
}


def check_value(name: str, value: object, owner: str) -> None:
    """Raise unless `value` is valid for the parameter `name` of the class or function `owner`."""
    constraint = CONSTRAINTS[name]
    if not (constraint.is_valid(value) or (name in DEPRECATED_PARAMETERS and _is_unset(value))):
        raise ValueError(
            f"The {name!r} parameter of {owner} must be {constraint.description}. "
            f"Got {value!r} instead."
        )


def check_parameters(estimator: BaseEstimator, owner: str = "") -> None:
    for name, value in vars(estimator).items():
        if name in CONSTRAINTS:
            check_value(name, value, owner or type(estimator).__name__)


def is_routing_enabled() -> bool:
    return get_config()["enable_metadata_routing"]


def reject_metadata(estimator: BaseEstimator, method: str, params: dict[str, Any]) -> NoReturn:
    raise ValueError(
        f"Passing {sorted(params)} to {type(estimator).__name__}.{method} is only supported if "
        "enable_metadata_routing=True (see sklearn.set_config), and something requests it."
    )


def resolve_l1_ratio(penalty: str | None, l1_ratio: float | None) -> float:
    """Return the effective l1_ratio. `penalty` overrides it, so that a grid may vary both."""
    if penalty == "elasticnet" and l1_ratio is None:
        raise ValueError("penalty='elasticnet' needs an l1_ratio from 0 to 1.")
    if penalty in (UNSET, "elasticnet"):
        return float(l1_ratio or 0)
    return 1.0 if penalty == "l1" else 0.0


def resolve_solver(solver: str, has_l1: bool, row_count: int, column_count: int) -> str:
    """Return the name that scikit-learn stores in `solver_`. It has no effect on the fit."""
    if solver != "auto":
        return solver
    if not has_l1:
        return "lbfgs"
    return "newton-cd-gram" if row_count >= column_count else "newton-cd"


@np.errstate(divide="ignore")
def compute_reciprocal(values: object) -> Array:
    """Convert alpha to C, or C to alpha. The reciprocal of 0 is infinity."""
    return 1 / np.asarray(values, float)


def resolve_C(penalty: str | None, C: Any, alpha: float) -> float:
    """Return the effective C, from whichever of `penalty`, `C` and `alpha` is set."""
    if penalty in (None, "firth"):
        return math.inf
    if alpha == 1:
        return 1.0 if C == UNSET else float(C)
    is_default = _is_unset(C) or (type(C) is type(DEFAULT_C) and C == DEFAULT_C)
    if not (is_default or math.isclose(C, compute_reciprocal(alpha))):
        raise ValueError(f"You must set either 'alpha' or 'C', but not both. Got {alpha} and {C}.")
    return float(compute_reciprocal(alpha))


def resolve_grid(Cs: Any, alphas: Any) -> tuple[Array, bool]:
    """Return the grid of penalties, and True if its values are alphas or False if they are Cs.

    A count gives a logarithmic grid with the strongest penalty first.
    """
    if not _is_unset(Cs):
        if not _is_unset(alphas, DEFAULT_GRID_SIZE):
            raise ValueError("You must set either 'alphas' or 'Cs', but not both.")
        if _is_integer(Cs):
            return np.logspace(-MAX_GRID_EXPONENT, MAX_GRID_EXPONENT, Cs), False
        return np.array(Cs, float), False
    if _is_unset(alphas):
        alphas = DEFAULT_GRID_SIZE
    if _is_integer(alphas):
        return np.logspace(MAX_GRID_EXPONENT, -MAX_GRID_EXPONENT, alphas), True
    return np.array(alphas, float), True
