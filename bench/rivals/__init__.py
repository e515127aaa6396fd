"""The registry of rival implementations.

Each is timed after compilation, on the thread count at which it is faster.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from ..cases import FUNCTIONS, SINGLE_FITS, Case
from ..data import Inputs


@dataclass(frozen=True)
class Rival:
    """A competing implementation, which is imported only when a case uses it."""

    name: str
    source: str  # This is `module:function`. The function takes `case`, `inputs` and `threads`.
    supports: Callable[[Case], bool]
    has_threads: bool = True  # It is False if the thread count cannot be set.
    needs_compilation: bool = False
    forms_hessian: bool = False
    is_tuned: bool = True  # If False, it runs at its default tolerance and is ranked at any gap.
    is_isolated: bool = False  # It runs in another process, whose memory is not measured.
    options: dict[str, Any] = field(default_factory=dict)
    # This makes the copy of a sparse X that the rival reads. Its only opponent is `pack`.
    convert: Callable[[Any], Any] | None = None

    def prepare_call(self, case: Case, inputs: Inputs, threads: int) -> Any:
        """Import the rival, and return a kernel's call or a Fitter."""
        module, function = self.source.split(":")
        prepare = getattr(import_module(f".{module}", __name__), function)
        return prepare(case=case.rival_case, inputs=inputs, threads=threads, **self.options)


def _select_operations(*operations: str) -> Callable[[Case], bool]:
    return lambda case: case.operation in operations


def _select_binary(*operations: str) -> Callable[[Case], bool]:
    return lambda case: case.operation in operations and case.classes == 2


def _select_common_kernels_and(*operations: str) -> Callable[[Case], bool]:
    """Return a predicate for the common kernels, and for `operations` on dense binary data."""
    return lambda case: (
        case.operation in _COMMON_KERNELS
        or (_select_binary(*operations)(case) and not case.is_sparse)
    )


def _create_solver_rival(
    solver: str, supports: Callable[[Case], bool], forms_hessian: bool = False
) -> Rival:
    return Rival(
        solver,
        "scikit_learn:create_fitter",
        supports,
        forms_hessian=forms_hessian,
        options={"solver": solver},
    )


def _create_adelie_rival(
    name: str, function: str, supports: Callable[[Case], bool], **fields: Any
) -> Rival:
    return Rival(name, f"adelie_fit:{function}", supports, is_isolated=True, **fields)


_COMMON_KERNELS = (*FUNCTIONS, "objective", "packed")
_LOSSES = ("log_loss", "gradient", "loss_and_gradient", "objective", "packed")
_L1_FITS = SINGLE_FITS[1:]

KERNELS = [
    Rival(
        "NumPy by hand",
        "numpy_by_hand:prepare_kernel",
        _select_common_kernels_and("stack", "minibatch"),
    ),
    Rival("SciPy", "scipy_special:prepare_kernel", _select_common_kernels_and("minibatch")),
    Rival(
        "Numba loop",
        "numba_loop:prepare_kernel",
        _select_operations(*_COMMON_KERNELS),
        needs_compilation=True,
    ),
    Rival(
        "Cython loop",
        "cython_loop:prepare_kernel",
        _select_operations(*_COMMON_KERNELS[1:]),
        has_threads=False,
        needs_compilation=True,
    ),
    Rival(
        "scikit-learn",
        "scikit_learn:prepare_kernel",
        _select_operations(*_LOSSES, "hessian", "hessp", "predict_proba"),
    ),
    Rival(
        "JAX",
        "jax_jit:prepare_kernel",
        _select_common_kernels_and("stack"),
        has_threads=False,
        needs_compilation=True,
    ),
    Rival("PyTorch", "pytorch:prepare_kernel", _select_common_kernels_and("stack")),
    Rival(
        "PyTorch, transposed copy",
        "pytorch:prepare_kernel",
        lambda case: case.operation == "packed" and case.is_sparse,
        options={"has_both_formats": True},
        convert=lambda X: X.tocsr() if X.format == "csc" else X.tocsc(),
    ),
    Rival(
        "Numba loop, CSR copy",
        "numba_loop:prepare_converted_kernel",
        lambda case: case.operation == "packed" and case.layout == "csc",
        needs_compilation=True,
        convert=lambda X: X.tocsr(),
    ),
    Rival(
        "tabmat",
        "tabmat_split:prepare_kernel",
        lambda case: case.operation == "packed" and case.layout == "frame",
    ),
]
# The rivals that are most often fastest come first, so that tuning can abandon slow ones early.
FITS = [
    _create_solver_rival(
        "newton-cholesky", _select_operations("fit", "fit_cv"), forms_hessian=True
    ),
    _create_solver_rival("newton-cd-gram", _select_operations(*SINGLE_FITS), forms_hessian=True),
    Rival("LIBLINEAR", "liblinear_fit:create_fitter", _select_binary("fit", "fit_l1")),
    _create_solver_rival("newton-cg", _select_operations("fit", "fit_cv")),
    _create_solver_rival("lbfgs", _select_operations("fit", "fit_cv")),
    Rival(
        "scikit-learn-intelex",
        "scikit_learn:create_intelex_fitter",
        _select_operations("fit"),
        is_isolated=True,
    ),
    _create_adelie_rival(
        "adelie, by a path", "create_fitter", _select_binary(*_L1_FITS), options={"steps": 8}
    ),
    _create_adelie_rival(
        "adelie", "create_fitter", _select_binary(*SINGLE_FITS), options={"steps": 1}
    ),
    Rival("skglm", "skglm_fit:create_fitter", _select_binary(*_L1_FITS), needs_compilation=True),
    Rival("glum", "glum_fit:create_fitter", _select_binary(*SINGLE_FITS), forms_hessian=True),
    _create_solver_rival("newton-cd", _select_operations(*SINGLE_FITS)),
    # scikit-learn's liblinear penalises the intercept. A larger `intercept_scaling` reduces that
    # bias, but slows convergence.
    *(
        Rival(
            f"liblinear, scaling {scaling}",
            "scikit_learn:create_fitter",
            _select_binary("fit", "fit_l1"),
            has_threads=False,
            options={"solver": "liblinear", "intercept_scaling": scaling, "max_iter": 300},
        )
        for scaling in (10, 100)
    ),
    _create_solver_rival("saga", _select_operations(*_L1_FITS)),
    # These three run at their defaults, because no tolerance reaches the optimum in a practical
    # time.
    Rival(
        "saga, defaults",
        "scikit_learn:create_default_saga_fitter",
        lambda case: case.operation == "fit_l1" and case.is_sparse and case.classes > 2,
        has_threads=False,
        is_tuned=False,
    ),
    Rival(
        "LIBLINEAR dual, defaults",
        "liblinear_fit:create_dual_fitter",
        lambda case: case.operation == "fit" and case.source == "hashed",
        has_threads=False,
        is_tuned=False,
    ),
    _create_adelie_rival(
        "adelie, defaults", "create_default_path_fitter", _select_binary("path"), is_tuned=False
    ),
    Rival(
        "statsmodels",
        "statsmodels_fit:create_fitter",
        _select_binary("fit_summary"),
        forms_hessian=True,
    ),
    Rival(
        "firthmodels",
        "firthmodels_fit:create_fitter",
        _select_binary("fit_firth"),
        needs_compilation=True,
    ),
]
