"""Rivals that need an older Python or scikit-learn, each in a worker process of its own.

`make rivals` installs them. Each worker times its own fits, so data transfers are not counted.
"""

import atexit
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ..workers import isolated_fits
from ..workers.client import Worker, WorkerError
from .common import FittedModel

ENVIRONMENT = Path(sys.prefix, "lagging")
TIMEOUT = 1800.0  # This is for rivals that run at their defaults. Tuning sets shorter deadlines.


class LibraryWorker(Worker):
    """A worker process for one library.

    adelie pins its threads, which would slow any other library in the same process.
    """

    def __init__(self, library: str) -> None:
        python = ENVIRONMENT / "bin/python"
        if not python.exists():
            raise ModuleNotFoundError(name=library)
        host_directory = str(Path(isolated_fits.__file__).parent)
        command = [str(python), "-I"]
        super().__init__("isolated_fits:IsolatedFitHost", [host_directory], TIMEOUT, command)
        self.loaded_fits = WeakSet[IsolatedFit]()


_workers: dict[str, LibraryWorker] = {}
_transfer_seconds = 0.0


class IsolatedFit:
    """A Fitter. `library` is a key of SOLVER_FACTORIES, whose function receives `arguments`."""

    def __init__(self, library: str, thread_count: int, *arguments: Any) -> None:
        self.library = library
        self.thread_count = thread_count
        self.arguments = arguments
        self._prepare_worker()

    def _prepare_worker(self) -> Worker:
        """Return the library's worker with this fit loaded. A deadline may have terminated it."""
        worker = _workers.get(self.library)
        if worker is None or not worker.is_running:
            worker = _workers[self.library] = LibraryWorker(self.library)
        if self not in worker.loaded_fits:
            worker.call("retain_solvers", [id(fit) for fit in worker.loaded_fits])
            try:
                worker.call(
                    "load_solver", id(self), self.library, self.thread_count, *self.arguments
                )
            except WorkerError as error:
                if "ModuleNotFoundError" in error.exception_types:
                    raise ModuleNotFoundError(name=self.library) from error
                raise
            worker.loaded_fits.add(self)
        return worker

    def __call__(self, tol: float | None) -> FittedModel:
        global _transfer_seconds
        start_time = time.perf_counter()
        seconds, coef, intercept = self._prepare_worker().call("fit", id(self), tol)
        _transfer_seconds += time.perf_counter() - start_time - seconds
        return FittedModel(coef, intercept)


def read_clock() -> float:
    """Return time.perf_counter, less the time spent in transfers to and from the workers."""
    return time.perf_counter() - _transfer_seconds


def get_process_ids() -> list[int]:
    return [worker.process.pid for worker in _workers.values() if worker.is_running]


def get_versions(*packages: str) -> dict[str, str]:
    directories = [str(path) for path in ENVIRONMENT.glob("lib/*/site-packages")]
    return {
        distribution.name.replace("_", "-"): distribution.version
        for package in packages
        for distribution in metadata.distributions(name=package, path=directories)
    }


@atexit.register
def stop_workers() -> None:
    while _workers:
        _workers.popitem()[1].close()
