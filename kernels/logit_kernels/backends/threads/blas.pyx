"""Calling BLAS or LAPACK on one thread, without a change that threadpoolctl's users can observe.

This module is compiled because Python handles Ctrl-C only between bytecodes, so no interrupt can
land between the statements here.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from threadpoolctl import LibController, ThreadpoolController

Result = TypeVar("Result")

_call_lock = threading.RLock()  # It is held for the whole of a serial call.
_count_lock = threading.RLock()  # It is held only to read or write a thread count.

# A fork waits for both locks, so no child starts with one held, or with BLAS limited or in
# mid-call. The `before` handlers run in reverse order, which is the order of `with_serial_blas`.
for _lock in (_count_lock, _call_lock):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class ThreadCount:
    """The thread count of one BLAS library. `saved_count` is None except during a serial call."""

    def __init__(self, get_count: Callable[[], int], set_count: Callable[[int], object]) -> None:
        self._get_count = get_count
        self._set_count = set_count
        self.saved_count: int | None = None

    def limit_to_one(self) -> None:
        with _count_lock:
            self.saved_count = self._get_count()
            self._set_count(1)

    def restore_count(self) -> None:
        with _count_lock:
            if self.saved_count is not None:
                self._set_count(self.saved_count)
                self.saved_count = None

    def get_user_count(self) -> int:
        """Return the count that applies outside serial calls."""
        with _count_lock:
            return self._get_count() if self.saved_count is None else self.saved_count

    def set_user_count(self, count: int) -> None:
        """Set the count now, or at the end of the serial call that is in progress."""
        with _count_lock:
            if self.saved_count is None:
                self._set_count(count)
            else:
                self.saved_count = count


def _wrap_shared_openblas(library: LibController) -> ThreadCount:
    """Control an OpenBLAS whose thread count is one variable for the whole process.

    `library.set_num_threads` makes its first caller the owner and ignores all other threads, so
    this uses the C functions. It also wraps them in the ctypes handle that threadpoolctl's
    controllers share. Otherwise a `threadpool_limits` block that another thread enters during a
    serial call would save the temporary count of 1, and restore that permanently.
    """
    handle = library.dynlib
    getter_name = next(name for name in library.check_symbols if hasattr(handle, name))
    setter_name = getter_name.replace("_get_", "_set_")
    thread_count = ThreadCount(handle[getter_name], handle[setter_name])
    setattr(handle, getter_name, thread_count.get_user_count)
    setattr(handle, setter_name, thread_count.set_user_count)
    return thread_count


_thread_counts_by_path: dict[str, ThreadCount] = {}


@cache
def _find_thread_counts(is_scipy_loaded: bool) -> list[ThreadCount]:
    """`is_scipy_loaded` is the cache key, because SciPy can load a second BLAS library later."""
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.filepath in _thread_counts_by_path:
            continue
        if library.internal_api == "openblas" and library.threading_layer != "openmp":
            thread_count = _wrap_shared_openblas(library)
        else:
            thread_count = ThreadCount(library.get_num_threads, library.set_num_threads)
        _thread_counts_by_path[library.filepath] = thread_count
    return list(_thread_counts_by_path.values())


def _restore_counts(thread_counts: list[ThreadCount]) -> None:
    try:
        for thread_count in thread_counts:
            thread_count.restore_count()
    except BaseException:  # A signal handler raised inside threadpoolctl or a wait for the lock.
        _restore_counts(thread_counts)
        raise


def with_serial_blas(
    function: Callable[..., Result], *arguments: object, **options: object
) -> Result:
    """Return `function(*arguments, **options)`, with BLAS on one thread. Calls may be nested."""
    with _call_lock:
        thread_counts = _find_thread_counts("scipy.linalg" in sys.modules)
        unlimited_counts = [count for count in thread_counts if count.saved_count is None]
        try:
            for thread_count in unlimited_counts:
                thread_count.limit_to_one()
            return function(*arguments, **options)
        finally:
            _restore_counts(unlimited_counts)
