"""Describing the machine, the environment and the package versions of a run."""

import contextlib
import datetime
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

import logit_kernels as lk

from ..rivals import isolated

RIVAL_PACKAGES = ("Cython", "jax", "torch", "glum", "skglm", "liblinear-multicore")
ENVIRONMENT_PREFIXES = (
    "OMP_",
    "GOMP_",
    "OPENBLAS_",
    "MKL_",
    "BLIS_",
    "VECLIB_",
    "NUMBA_",
    "XLA_",
    "LOGIT_KERNELS_",
)


def get_cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _describe_blas() -> list[str]:
    import scipy.linalg  # noqa: F401  # This loads SciPy's own BLAS.

    return sorted(
        {
            f"{info['internal_api']} {info['version']} ({info.get('architecture') or 'its own'} "
            f"kernel, {info['num_threads']} threads)"
            for info in threadpool_info()
            if info["user_api"] == "blas"
        }
    )


def describe_machine(threads: int | None = None) -> dict[str, Any]:
    config = lk.get_config()
    for package in RIVAL_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            config["versions"][package] = metadata.version(package)
    config["versions"] |= isolated.get_versions("adelie", "scikit-learn-intelex")
    return {
        "cpu": get_cpu_name(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "instruction_set": config["instruction_set"],
        "strategy": config.get("strategy"),  # asv also runs this with builds that have none.
        "threads": min(threads or config["threads"], config["threads"]),
        "versions": config["versions"],
        "blas": _describe_blas(),
        "settings": {
            name: os.environ[name]
            for name in sorted(os.environ)
            if name.startswith(ENVIRONMENT_PREFIXES) and "CACHE" not in name
        },
        "load": round(os.getloadavg()[0], 2),
        "date": datetime.date.today().isoformat(),
    }
