"""The pool's limits. It uses no OpenMP, but obeys OpenMP's variables and threadpoolctl."""

import ctypes
import os

from . import pool
from .quota import UNLIMITED, read_cpu_quota

# Importing threadpoolctl sets an environment variable for Intel's OpenMP runtime. This package does
# not load that runtime, and importing it must not change the process.
_original_variables = set(os.environ)
import threadpoolctl  # noqa: E402

for _name in set(os.environ) - _original_variables:
    del os.environ[_name]


class PoolController(threadpoolctl.LibController):
    """The controller through which threadpoolctl treats the pool as an OpenMP runtime."""

    user_api = "openmp"
    internal_api = "logit_kernels"
    filename_prefixes = ("pool.",)
    check_symbols = ("logit_kernels_thread_limit",)

    def get_num_threads(self) -> int:
        return self.dynlib.logit_kernels_thread_limit()

    def set_num_threads(self, num_threads: int) -> None:
        pool.request_process_limit(num_threads)

    def get_version(self) -> None:
        return None


def _read_thread_count(variable: str) -> int:
    """Return the count in an environment variable, or 0 if it is unset or invalid.

    OpenMP allows a list with a count for each nesting level. The first one applies here.
    """
    first = os.environ.get(variable, "").partition(",")[0].strip()
    return min(int(first), UNLIMITED) if first.isdecimal() else 0


def _is_binding_requested() -> bool:
    if "OMP_PROC_BIND" in os.environ:
        return os.environ["OMP_PROC_BIND"].lower() != "false"
    return bool(os.environ.get("OMP_PLACES") or os.environ.get("GOMP_CPU_AFFINITY"))


def _find_cpus_before_binding() -> set[int]:
    """Return the CPUs that the process had before OpenMP bound it, or none without binding.

    With binding, an OpenMP runtime pins the main thread to one CPU as it loads, and the workers
    would inherit that affinity. The runtime's list of *places* still has the original CPUs.
    """
    if not (_is_binding_requested() and hasattr(os, "sched_getaffinity")):
        return set()
    cpus = os.sched_getaffinity(0)
    runtimes = threadpoolctl.ThreadpoolController().select(internal_api="openmp").lib_controllers
    for runtime in runtimes:
        for place_index in range(runtime.dynlib.omp_get_num_places()):
            place_cpus = (ctypes.c_int * runtime.dynlib.omp_get_place_num_procs(place_index))()
            runtime.dynlib.omp_get_place_proc_ids(place_index, place_cpus)
            cpus.update(place_cpus)
    return cpus


def apply_limits() -> None:
    """Configure the pool from the environment. OMP_NUM_THREADS overrides a container's quota."""
    requested_count = _read_thread_count("OMP_NUM_THREADS")
    max_count = _read_thread_count("OMP_THREAD_LIMIT") or UNLIMITED
    if not requested_count:
        max_count = min(max_count, read_cpu_quota())
    pool.configure_pool(requested_count, max_count, _find_cpus_before_binding())
    threadpoolctl.register(PoolController)
