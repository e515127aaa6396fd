"""Supplementary measurements: start-up times, and the sweeps that the HTML page plots."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import logit_kernels as lk

from ..cases import Case
from ..data import Inputs, generate_inputs
from ..operations import OPERATIONS
from ..rivals import scikit_learn
from .runner import Settings, run_case
from .user_kernels import KernelFault

FIRST_CALL_TEMPLATE = (
    "import logit_kernels as lk; "
    "lk.loss_and_gradient([[1., 2.]] * 2, [0, 1], [1., 1.], backend={!r})"
)
STARTUP_STATEMENTS = {
    "import numpy": "import numpy",
    "import logit_kernels": "import logit_kernels",
    "import and first Numba call, cached": FIRST_CALL_TEMPLATE.format("numba"),
}


def _time_new_process(code: str) -> float:
    script = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def measure_startup(settings: Settings) -> dict[str, float]:
    """Return the median seconds of each start-up statement in a new interpreter.

    The statements alternate. The first round only warms the caches, and is discarded.
    """
    names = [
        name for name in STARTUP_STATEMENTS if "Numba" not in name or "numba" in settings.backends
    ]
    rounds = [
        [_time_new_process(STARTUP_STATEMENTS[name]) for name in names]
        for _ in range(2 * settings.rounds)
    ]
    return dict(zip(names, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def _sample_case(case: Case, settings: Settings) -> dict[str, list[float]]:
    return {
        entry.name: entry.samples
        for entry in run_case(case, generate_inputs(case), settings).get_timed_entries()
    }


def _list_thread_counts(max_threads: int) -> list[int]:
    return sorted({max_threads, *(2**power for power in range(max_threads.bit_length()))})


def measure_tail_errors(settings: Settings) -> dict[str, Any]:
    """Return each implementation's relative error in the loss at y = 1, as a function of z."""
    scores = np.sinh(np.linspace(-7.2, 7.2, 97))
    case = Case("log_loss", 2, 1)
    y = np.ones(2)
    w = np.ones(1)
    functions: dict[str, Callable[[Any], Any]] = {
        "cython": lambda X: lk.log_loss(X, y, w),
        "log(1 / (1 + exp(-z)))": lambda X: -np.log(1 / (1 + np.exp(-X @ w))).mean(),
        "scikit-learn": lambda X: scikit_learn.prepare_kernel(case, Inputs(X, y, w), 1)(),
    }
    for kernel in settings.kernels:
        if kernel.operation == "log_loss" and not kernel.fault:
            functions[kernel.name] = lambda X, evaluate=kernel.evaluate: evaluate(Inputs(X, y, w))  # type: ignore[misc]
    errors: dict[str, list[float]] = {name: [] for name in functions}
    for z in scores:
        X = np.full((2, 1), z)
        for name, function in functions.items():
            try:
                with np.errstate(all="ignore"):
                    errors[name].append(
                        min(1.0, OPERATIONS["log_loss"].compute_error(function(X), Inputs(X, y, w)))
                    )
            except KernelFault:
                errors[name].append(1.0)
    return {"z": scores.tolist(), "errors": errors}


def run_sweeps(
    settings: Settings, is_quick: bool, report_progress: Callable[[str], None]
) -> dict[str, Any]:
    """Return the size, thread and tail sweeps, in the saved format of `Run.studies`."""
    size_samples = {}
    thread_samples = {}
    for rows in (10**power for power in range(2, 5 if is_quick else 7)):
        report_progress(f"time against size: {rows:,} rows")
        size_samples[str(rows)] = _sample_case(
            Case("loss_and_gradient", rows, 20), replace(settings, rounds=2, kernels=())
        )
    case = Case("loss_and_gradient", 20_000 if is_quick else 200_000, 20)
    for thread_count in _list_thread_counts(settings.threads or lk.get_config()["threads"]):
        report_progress(f"thread scaling: {thread_count}")
        thread_settings = Settings(
            ("numpy", "numba", "cython"), threads=thread_count, includes_rivals=False
        )
        thread_samples[str(thread_count)] = _sample_case(case, thread_settings)
    report_progress("error across z")
    return {
        "sizes": size_samples,
        "threads": thread_samples,
        "threads_case": case.label,
        "tails": measure_tail_errors(settings),
    }
