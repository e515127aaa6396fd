"""The benchmarks that asv runs against each commit.

Wall time follows the machine's speed. `Relative`, `Instructions` and `Passes` change only when the
code does. A benchmark's name, parameters and `version` identify its saved results.
"""

import math
import os
import time
from functools import cache
from pathlib import Path

from . import data
from .builds import instructions, storage
from .builds.cases import CORE_CASES, CORE_OPERATIONS, GATE_CASES, BuildCase
from .builds.comparison import compare_builds
from .cases import BACKENDS, ESTIMATORS, QUICK, TRACKED, Case
from .measure.studies import FIRST_CALL_TEMPLATE
from .operations import Call, UnsupportedCase, compute_error, prepare_call

REFERENCE_COMMIT = "febecff97d51c7b9fdeeefac0d0322c24b1a4fa8"  # This is release 0.2.0.
SETUP_TIMEOUT = 3600  # The seconds for compiling the reference and measuring a whole series.
CASES = {case.id: case for case in TRACKED}
KERNELS = [case for case in TRACKED if case.operation not in ESTIMATORS]
CORE_CASE_IDS = {
    (build_case.case.operation, build_case.backend): build_case.id for build_case in CORE_CASES
}
OTHER_CASES = [build_case for build_case in GATE_CASES if build_case not in CORE_CASES]
FIT_CASES = {build_case.case.id: build_case.case for build_case in GATE_CASES if build_case.is_fit}


@cache
def _get_call(case: Case, backend: str) -> Call:
    """asv sets up before every sample, so the call is prepared once for each process."""
    return prepare_call(case, data.generate_inputs(case), backend)


class _WallTime:
    """The wall time of one call.

    asv would time a single call, which is too short. So `time_call` makes many, and `timer` divides
    the clock by their number.
    """

    param_names = ("case", "backend")
    version = f"{data.VERSION}, per call"
    number = 1
    warmup_time = 0.05
    rounds = 2
    repeat = (10, 100, 0.3)

    def setup(self, case_id: str, backend: str) -> None:
        self.case = CASES[case_id]
        self.call = _get_call(self.case, backend)
        is_slow = backend == "python" or self.case.operation in ESTIMATORS
        self.calls = range(1 if is_slow else max(1, min(1000, 2_000_000 // self.case.value_count)))

    def timer(self) -> float:
        return time.perf_counter() / len(self.calls)

    def time_call(self, *_: str) -> None:
        for _call in self.calls:
            self.call()


class Gate(_WallTime):
    """The default backend on a few inputs that stay in cache, for a quick `asv continuous`."""

    params = ([case.id for case in QUICK], ["cython"])
    rounds = 4


class Kernels(_WallTime):
    params = ([case.id for case in KERNELS], list(BACKENDS))

    def track_error(self, *_: str) -> float:
        return compute_error(self.case, data.generate_inputs(self.case), self.call())

    track_error.unit = "relative error"  # type: ignore[attr-defined]


class Fits(_WallTime):
    params = ([case.id for case in TRACKED if case.operation in ESTIMATORS], ["auto"])


class _RelativeTime:
    """The time of one call over that of REFERENCE_COMMIT, by paired timing."""

    version = f"{data.VERSION}, {REFERENCE_COMMIT}"
    unit = f"time relative to {REFERENCE_COMMIT[:7]}"

    def setup_cache(self) -> dict[str, float | str]:
        """Return each case's ratio, NaN if it is skipped, or the cause of its failure."""
        repository = Path(os.environ["ASV_CONF_DIR"])
        # asv's environment pins the compiler's inputs, so the reference is cached inside it.
        cache_directory = Path(os.environ.get("ASV_ENV_DIR", repository / ".benchmarks"), "builds")
        reference = storage.build_commit(repository, REFERENCE_COMMIT, cache_directory)
        results: dict[str, float | str] = {}
        for comparison in compare_builds(reference, storage.get_installed_build(), GATE_CASES):
            ratio = comparison.ratio.value if comparison.is_timed else math.nan
            failure = comparison.describe_problems() if comparison.errors else None
            results[comparison.build_case.id] = failure or ratio
        return results

    setup_cache.timeout = SETUP_TIMEOUT  # type: ignore[attr-defined]


def _get_ratio(results: dict[str, float | str], case_id: str) -> float:
    result = results[case_id]
    if isinstance(result, str):
        raise RuntimeError(f"In {case_id}, {result}")
    return result


class RelativeKernels(_RelativeTime):
    params = (list(CORE_OPERATIONS), list(BACKENDS))
    param_names = ("operation", "backend")

    def track_ratio(self, results: dict[str, float | str], operation: str, backend: str) -> float:
        return _get_ratio(results, CORE_CASE_IDS[operation, backend])


class RelativeInputs(_RelativeTime):
    """The relative times of the other layouts and of large inputs."""

    params = ([build_case.id for build_case in OTHER_CASES if not build_case.is_fit],)
    param_names = ("case",)

    def track_ratio(self, results: dict[str, float | str], case_id: str) -> float:
        return _get_ratio(results, case_id)


class RelativeFits(_RelativeTime):
    params = (list(FIT_CASES),)
    param_names = ("case",)

    def track_ratio(self, results: dict[str, float | str], case_id: str) -> float:
        return _get_ratio(results, BuildCase(FIT_CASES[case_id], "auto").id)


class Instructions:
    """The instructions of one call, on one thread and a pinned instruction set."""

    params = RelativeKernels.params
    param_names = RelativeKernels.param_names
    version = data.VERSION
    unit = "instructions"

    def setup_cache(self) -> dict[str, float]:
        if instructions.get_skip_reason():
            return {}
        return instructions.count_instructions(storage.get_installed_build(), CORE_CASES)

    setup_cache.timeout = SETUP_TIMEOUT  # type: ignore[attr-defined]

    def setup(self, counts: dict[str, float], operation: str, backend: str) -> None:
        if CORE_CASE_IDS[operation, backend] not in counts:
            raise UnsupportedCase(instructions.get_skip_reason() or f"no {operation} here")

    def track_count(self, counts: dict[str, float], operation: str, backend: str) -> float:
        return counts[CORE_CASE_IDS[operation, backend]]


class Passes:
    """The passes over the data that a fit makes."""

    params = (list(FIT_CASES),)
    param_names = ("case",)
    version = data.VERSION
    unit = "passes"

    def setup(self, case_id: str) -> None:
        self.call = _get_call(FIT_CASES[case_id], "auto")

    def track_count(self, case_id: str) -> int:
        return int(self.call().n_passes_)


class Memory:
    """The peak memory of the whole process, on inputs that are large enough to dominate it."""

    params = ([case.id for case in TRACKED if case.value_count >= 10**7],)
    param_names = ("case",)
    version = data.VERSION

    def setup(self, case_id: str) -> None:
        self.call = _get_call(CASES[case_id], CASES[case_id].get_backends()[-1])

    def peakmem_call(self, case_id: str) -> None:
        self.call()


class ColdStart:
    """The time of the import and the first call in a new process."""

    params = (["cython", "numba"],)
    param_names = ("backend",)
    version = data.VERSION
    rounds = 1
    repeat = 5

    def setup(self, backend: str) -> None:
        _get_call(QUICK[0], backend)  # This fills Numba's cache.

    def timeraw_import_and_first_call(self, backend: str) -> str:
        return FIRST_CALL_TEMPLATE.format(backend)
