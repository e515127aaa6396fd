"""Dask benchmarks: python -m logit_bench.out_of_core [--json FILE] [--only speed|streaming]."""

import argparse
import json
import statistics
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import logit_kernels as lk

from .data import Matrix
from .measure import machine
from .measure.fits import MAX_GAP
from .measure.sampling import CallSampler, sample_alternately
from .operations import Call

COLUMN_COUNT = 20
WORKER_COUNT = 2
COLUMN_NAMES = [f"x{j}" for j in range(COLUMN_COUNT)]


def _generate_block(seed: int, rows: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, COLUMN_COUNT))
    z = X @ np.cos(np.arange(COLUMN_COUNT)) / 2
    return X, (z + rng.logistic(size=rows) > 0).astype(np.int64)


def _run_lbfgs(*arguments: Any, iprint: int, **options: Any) -> Any:
    """Call SciPy's L-BFGS without `iprint`, which dask-ml passes and SciPy has removed."""
    from scipy.optimize import fmin_l_bfgs_b

    return fmin_l_bfgs_b(*arguments, **options)


def _time_dask_ml(X: Matrix, y: np.ndarray, compute_gap: Any) -> dict[str, float]:
    """Return each solver's seconds at the loosest tolerance that reaches MAX_GAP."""
    try:
        from dask_ml.linear_model import LogisticRegression
    except ImportError:
        print("dask-ml: skipped, not installed")
        return {}
    solver_seconds: dict[str, float] = {}
    for solver in ("lbfgs", "newton", "admm"):
        for tol in (10.0**power for power in range(4, -7, -1)):
            model = LogisticRegression(solver=solver, C=1e12, tol=tol, max_iter=50)
            start_time = time.perf_counter()
            with (
                warnings.catch_warnings(action="ignore"),
                mock.patch("dask_glm.algorithms.fmin_l_bfgs_b", _run_lbfgs),
            ):
                model.fit(X, y)
            seconds = time.perf_counter() - start_time
            gap = compute_gap(model)
            if gap <= MAX_GAP:
                solver_seconds[solver] = seconds
            if gap <= MAX_GAP or seconds > min(solver_seconds.values(), default=60):
                print(
                    f"dask-ml {solver}: {seconds:.2f} s at tol {tol:g}, {gap:.0e} above the optimum"
                )
                break
    return solver_seconds


def measure_speed(rows: int) -> dict[str, Any]:
    """Time an unpenalised fit in memory, on persisted Dask blocks, and with dask-ml."""
    import dask.array as da

    X, y = _generate_block(0, rows)
    dask_arrays: list[Any] = [
        da.from_array(array, (max(1, rows // 20), *array.shape[1:]), name=False).persist()
        for array in (X, y)
    ]
    memory_model = lk.LogisticRegression(C=np.inf)
    dask_model = lk.LogisticRegression(C=np.inf)
    objective = lk.Objective(*dask_arrays, fit_intercept=True)
    calls: list[Call] = [
        partial(memory_model.fit, X, y),
        partial(dask_model.fit, *dask_arrays),
        partial(objective.loss_and_gradient, np.zeros(COLUMN_COUNT + 1)),
    ]
    samples = sample_alternately([CallSampler(call) for call in calls], 5)
    memory_seconds, dask_seconds, pass_seconds = map(statistics.median, samples)

    def compute_loss(model: Any) -> float:
        return lk.log_loss(
            X, y, np.ravel(model.coef_), intercept=float(np.ravel(model.intercept_)[0])
        )

    optimum = compute_loss(lk.LogisticRegression(C=np.inf, tol=1e-12).fit(X, y))
    return {
        "rows": rows,
        "in_memory_seconds": memory_seconds,
        "dask_seconds": dask_seconds,
        "pass_seconds": pass_seconds,
        "passes": dask_model.n_passes_,
        "gap": compute_loss(dask_model) / optimum - 1,
        "dask_ml_seconds": _time_dask_ml(
            dask_arrays[0], dask_arrays[1], lambda model: compute_loss(model) / optimum - 1
        ),
    }


def measure_streaming(worker_bytes: int) -> dict[str, Any]:
    """Measure a fit on Parquet files that are four times the workers' total memory."""
    import dask.dataframe as dd
    import pandas as pd
    import psutil
    from distributed import Client, LocalCluster

    block_rows = 200_000
    file_count = -(-4 * WORKER_COUNT * worker_bytes // (block_rows * COLUMN_COUNT * 8))
    options = {"n_workers": WORKER_COUNT, "threads_per_worker": 1, "memory_limit": worker_bytes}
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(file_count):
            X, y = _generate_block(seed, block_rows)
            frame = pd.DataFrame(X, columns=COLUMN_NAMES).assign(y=y)
            frame.to_parquet(
                Path(directory, f"{seed:05}.parquet"), compression=None, use_dictionary=False
            )
        with (
            LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
            Client(cluster),
        ):
            workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
            resident_bytes: list[int] = []
            has_finished = threading.Event()

            def sample_memory() -> None:
                while not has_finished.wait(0.05):
                    resident_bytes.append(max(worker.memory_info().rss for worker in workers))

            threading.Thread(target=sample_memory, daemon=True).start()
            frame = dd.read_parquet(directory)
            start_time = time.perf_counter()
            model = lk.LogisticRegression(C=np.inf).fit(frame[COLUMN_NAMES], frame["y"])
            seconds = time.perf_counter() - start_time
            has_finished.set()
    return {
        "rows": file_count * block_rows,
        "data_bytes": file_count * block_rows * COLUMN_COUNT * 8,
        "workers": WORKER_COUNT,
        "worker_limit_bytes": worker_bytes,
        "peak_bytes_by_quarter": [
            int(part.max()) for part in np.array_split(np.array(resident_bytes), 4)
        ],
        "seconds": seconds,
        "passes": model.n_passes_,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("speed", "streaming"))
    parser.add_argument("--rows", type=int, default=10_000_000, help="for the speed benchmark")
    parser.add_argument("--worker-memory", type=int, default=600, metavar="MB")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    report: dict[str, Any] = {"format": 1, "machine": machine.describe_machine()}
    if options.only != "streaming":
        report["speed"] = measure_speed(options.rows)
    if options.only != "speed":
        report["streaming"] = measure_streaming(options.worker_memory * 10**6)
    print(json.dumps(report, indent=2))
    if options.json:
        options.json.write_text(json.dumps(report) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
