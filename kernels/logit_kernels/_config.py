"""The package version, and a report of the backend, threads and libraries in use."""

import sys
from functools import cache
from typing import Any

from .backends import AUTO, threads
from .backends.cython import INSTRUCTION_SET, INSTRUCTION_SETS, STRATEGY

__version__ = "0.3.0"


@cache
def _read_versions() -> dict[str, str]:
    from importlib.metadata import version

    versions = {"logit-kernels": __version__, "python": sys.version.split()[0]}
    return versions | {name: version(name) for name in ("numpy", "scipy", "numba", "scikit-learn")}


def get_config() -> dict[str, Any]:
    """Return the default backend, the instruction sets, the thread count and the versions.

    Returns
    -------
    dict
        A new dictionary with these keys:

        - ``"backend"`` (str): the backend that ``backend="auto"`` selects.
        - ``"instruction_set"`` (str): the build of the Cython backend in use, such as
          ``"baseline"``, ``"avx2"`` or ``"avx512"``. The environment variable
          ``LOGIT_KERNELS_ISA`` can force one at import.
        - ``"instruction_sets"`` (tuple of str): all that were built and that this CPU can run.
        - ``"strategy"`` (str): how the Cython backend reads memory on this CPU. The environment
          variable ``LOGIT_KERNELS_STRATEGY`` can force one at import.
        - ``"threads"`` (int): the most threads that a call can use under the current limits.
        - ``"versions"`` (dict of str to str): the versions of logit-kernels, Python, NumPy,
          SciPy, Numba and scikit-learn.

    Raises
    ------
    importlib.metadata.PackageNotFoundError
        If NumPy, SciPy, Numba or scikit-learn, which are all required, is not installed.

    Examples
    --------
    >>> import logit_kernels as lk
    >>> config = lk.get_config()
    >>> sorted(config)
    ['backend', 'instruction_set', 'instruction_sets', 'strategy', 'threads', 'versions']
    >>> config["backend"]
    'cython'
    >>> config["instruction_set"] in config["instruction_sets"]
    True
    """
    return {
        "backend": AUTO,
        "instruction_set": INSTRUCTION_SET,
        "instruction_sets": INSTRUCTION_SETS,
        "strategy": STRATEGY,
        "threads": threads.get_thread_count(),
        "versions": dict(_read_versions()),
    }
