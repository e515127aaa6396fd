"""The cases in which two builds are compared, and the smallest slowdown reported in each."""

from dataclasses import dataclass, replace

from .. import cases
from ..cases import BACKENDS, ESTIMATORS, Case, expand_operations

# Each tolerance is half of the slowdown that must be detected: 5% in cache, and 15% otherwise.
IN_CACHE_TOLERANCE = 0.025
LARGE_TOLERANCE = 0.075
IN_CACHE_VALUES = 200_000
CORE_OPERATIONS = ("score", "log_loss", "gradient", "loss_and_gradient")
COMPILED_BACKENDS = ("numba", "cython")


@dataclass(frozen=True)
class BuildCase:
    """A case with its backend. It runs pinned to one CPU unless `is_threaded`."""

    case: Case
    backend: str
    is_threaded: bool = False

    @property
    def id(self) -> str:
        return f"{self.case.id}-{self.backend}{'-threaded' if self.is_threaded else ''}"

    @property
    def is_fit(self) -> bool:
        return self.case.operation in cases.L1_RATIOS

    @property
    def is_in_cache(self) -> bool:
        is_kernel = self.case.operation not in ESTIMATORS
        return is_kernel and not self.is_threaded and self.case.value_count <= IN_CACHE_VALUES

    @property
    def tolerance(self) -> float:
        return IN_CACHE_TOLERANCE if self.is_in_cache else LARGE_TOLERANCE


def _combine_with_backends(table: list[Case], backends: tuple[str, ...]) -> list[BuildCase]:
    return [BuildCase(case, backend) for case in table for backend in backends]


CORE_CASES = _combine_with_backends(
    [replace(cases.SMALL, operation=name) for name in CORE_OPERATIONS], BACKENDS
)
# These inputs are generated, since loading a real one costs each process an import of scikit-learn.
_DENSE = replace(cases.CANCER, source="normal")
_LAYOUTS = [
    _DENSE,
    replace(_DENSE, precision="float32", layout="F"),
    cases.MESSAGES,
    replace(cases.MESSAGES, layout="csc"),
    replace(cases.DIGITS, source="normal"),
    Case("packed", 5000, 20, source="counts"),
]
_IN_CACHE_CASES = [
    *_combine_with_backends([cases.TINY, *_LAYOUTS], COMPILED_BACKENDS),
    *_combine_with_backends([cases.MESSAGES], ("numpy",)),
    *_combine_with_backends([Case("sigmoid", 1000, 1)], COMPILED_BACKENDS),
    *_combine_with_backends(expand_operations("objective", cases.TINY), ("cython",)),
    *_combine_with_backends(expand_operations("hessian", _DENSE), ("cython",)),
]
# Cases on the same data are adjacent, because a worker keeps only the last inputs.
_LARGE_CASES = [
    *_combine_with_backends([cases.TALL], ("numpy", *COMPILED_BACKENDS)),
    *_combine_with_backends(expand_operations("score", cases.TALL), ("cython",)),
    BuildCase(cases.TALL, "cython", is_threaded=True),
    BuildCase(replace(cases.TALL, operation="fit"), "auto"),
    *_combine_with_backends([replace(cases.TALL, precision="float32", layout="F")], ("cython",)),
    *_combine_with_backends(
        [cases.ARTICLES, *expand_operations("packed", cases.COUNTS)], ("cython",)
    ),
]
_FIT_CASES = _combine_with_backends(
    [
        *expand_operations("fit", cases.CANCER, cases.WINE, cases.MESSAGES),
        *expand_operations("fit_l1", cases.MESSAGES, cases.TABLE),
    ],
    ("auto",),
)
GATE_CASES = [*CORE_CASES, *_IN_CACHE_CASES, *_LARGE_CASES, *_FIT_CASES]


def get_suite_cases(suite_name: str) -> list[BuildCase]:
    """Return each case of one of logit-bench's suites, with the default backend."""
    return [BuildCase(case, case.get_backends()[-1]) for case in cases.get_suite(suite_name)]
