"""The Python interface of the benchmark: `compare`, and the `Run` that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .cases import BACKENDS, OPERATIONS, Case
from .data import BenchError, Matrix, convert_user_data, require_memory
from .measure import machine
from .measure.runner import Settings, run_case
from .measure.user_kernels import TIMEOUT, UserKernel, create_from_function
from .report import export, page, table, text
from .results import Measurements

Kernel = Callable[..., Any]


class Run(Measurements):
    """The measurements of one benchmark run, as `compare` and `Run.load` return them.

    A run prints as text tables, and displays as HTML tables in a notebook.

    Parameters
    ----------
    machine : dict
        The CPU, thread count, BLAS, environment settings and package versions.
    results : list of Result, default=[]
        One result for each case. Its `entries` hold each implementation's status, error and
        time samples in seconds.
    startup : dict of str to float, default={}
        The seconds that each start-up statement takes in a new process.
    studies : dict, default={}
        The size, thread and tail sweeps that ``logit-bench --html`` measures.
    ladder : list of Result, default=[]
        The results of ``logit-bench --ladder``.
    remarks : list of str, default=[]
        Notes on the input data, such as which columns were one-hot encoded.

    Examples
    --------
    >>> import numpy as np
    >>> from logit_bench import compare
    >>> run = compare(np.eye(4), [0, 1, 0, 1], operations="score", backends="numpy")
    >>> run.results[0].case.label
    '4 × 4 your data'
    >>> run.faults
    []
    """

    def save_html(self, path: str | Path) -> None:
        """Write the run as one self-contained HTML page with charts.

        Parameters
        ----------
        path : str or pathlib.Path
            The file to write. An existing file is replaced.

        Raises
        ------
        ValueError
            If matplotlib, which the ``plot`` extra installs, is missing.
        OSError
            If `path` cannot be written.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> from logit_bench import compare
        >>> run = compare(np.eye(4), [0, 1, 0, 1], operations="score", backends="numpy")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "run.html")
        ...     run.save_html(path)
        ...     print(path.read_text("utf-8")[:15])
        <!doctype html>
        """
        Path(path).write_text(page.render_page(self), encoding="utf-8")

    def to_csv(self) -> str:
        """Return the measurements as CSV text.

        Returns
        -------
        str
            A header, then one row for each implementation in each case. Times are in seconds,
            and `vs_best_rival` is above 1 for an implementation that is faster than the best rival.

        Examples
        --------
        >>> import numpy as np
        >>> from logit_bench import compare
        >>> run = compare(np.eye(4), [0, 1, 0, 1], operations="score", backends="numpy")
        >>> run.to_csv().split(",")[:3]
        ['table', 'operation', 'data']
        """
        return export.as_csv(export.create_records(self))

    def to_markdown(self) -> str:
        """Return the printed tables as Markdown.

        Returns
        -------
        str
            A bold title and a table for each case, with the fastest implementation first. The
            tables of a ladder are in the order of its rungs.

        Examples
        --------
        >>> import numpy as np
        >>> from logit_bench import compare
        >>> run = compare(np.eye(4), [0, 1, 0, 1], operations="score", backends="numpy")
        >>> run.to_markdown().startswith("**score, 4 × 4 your data")
        True
        """
        return export.as_markdown(table.create_tables(self))

    def __repr__(self) -> str:
        return text.as_text(self)

    def _repr_html_(self) -> str:
        return page.render_fragment(self)


def _validate_names(
    selection: str | Sequence[str], allowed: Sequence[str], description: str
) -> list[str]:
    names = [selection] if isinstance(selection, str) else list(selection)
    for name in names:
        if name not in allowed:
            raise BenchError(f"{name!r} is not {description}. Choose from {', '.join(allowed)}.")
    return names


def create_cases(case: Case, operations: Sequence[str]) -> list[Case]:
    """Return `case` with each distinct operation. Raise BenchError if one exceeds the memory."""
    cases = [replace(case, operation=operation) for operation in dict.fromkeys(operations)]
    for operation_case in cases:
        require_memory(operation_case)
    return cases


def mark_wrong_kernels(run: Run, kernels: Iterable[UserKernel]) -> None:
    """Mark every entry of each faulty kernel as wrong, including those of earlier cases."""
    for kernel in filter(lambda kernel: kernel.fault, kernels):
        for result in (*run.ladder, *run.results):
            if result.case.operation != kernel.operation:
                continue
            for entry in result.entries:
                if entry.kind == "user" and entry.name == kernel.name:
                    entry.mark_wrong(kernel.fault)


def compare(
    X: Matrix,
    y: np.ndarray,
    *,
    operations: str | Sequence[str] | None = None,
    backends: str | Sequence[str] = BACKENDS,
    kernels: Mapping[str, Kernel | Sequence[Kernel]] | None = None,
    threads: int | None = None,
    timeout: float = TIMEOUT,
) -> Run:
    """Check and time each backend and installed rival on your data.

    Each implementation's result is compared with an extended-precision reference before it is
    timed. The implementations are then timed in alternation. The coefficients that the kernels
    receive are generated from a fixed seed.

    Parameters
    ----------
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Finite numeric features. Any dtype other than float32 is converted to float64.
    y : array-like of shape (n_samples,)
        Class labels of any type, with at least two distinct values.
    operations : str or sequence of str, default=None
        The operations to time, such as "score", "gradient" or "fit"; ``logit-bench --help``
        lists them all. The operations of `kernels` are always added. If there are none,
        "loss_and_gradient" is timed.
    backends : str or sequence of str, default=("python", "numpy", "numba", "cython")
        The backends to time; "auto" is also valid. Estimators always use "auto".
    kernels : mapping of str to callable or sequence of callables, default=None
        Your own functions by operation, such as ``{"score": my_score}``. A function receives
        ``(z)`` for "sigmoid", ``(X, w)`` for "score", and ``(X, y, w)`` for "log_loss",
        "gradient" and "loss_and_gradient", which are means over the rows. Each is sent to a
        separate process with cloudpickle.
    threads : int, default=None
        The maximum thread count of each implementation. None keeps the current limits.
    timeout : float, default=60.0
        The seconds after which a request to one of `kernels` counts as hung.

    Returns
    -------
    Run
        One result for each operation. A kernel that is wrong, raises, crashes or hangs is not
        ranked, and is listed in `Run.faults`.

    Raises
    ------
    ValueError
        If `X`, `y` or `threads` is invalid, an operation or a backend is unknown, a kernel
        cannot be loaded, or the run would need more memory than the machine has.

    Examples
    --------
    >>> import numpy as np
    >>> from logit_bench import compare
    >>> def my_score(X, w):
    ...     return 1 / (1 + np.exp(-X @ w))
    >>> run = compare(np.eye(4), [0, 1, 0, 1], kernels={"score": my_score}, backends="numpy")
    >>> run.results[0].find_entry("my_score").status
    'ranked'
    >>> run.faults
    []
    """
    selected_operations = _validate_names(operations or (), OPERATIONS, "an operation")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise BenchError(f"threads must be a positive integer, not {threads!r}.")
    backends = _validate_names(backends, (*BACKENDS, "auto"), "a backend")
    base_case, inputs = convert_user_data(X, y, "your data")
    with ExitStack() as stack:
        user_kernels: list[UserKernel] = []
        for operation, functions in (kernels or {}).items():
            for function in functions if isinstance(functions, Sequence) else [functions]:
                kernel = stack.enter_context(
                    closing(create_from_function(operation, function, timeout))
                )
                duplicate_count = sum(
                    other.operation == operation and other.name.split(" #")[0] == kernel.name
                    for other in user_kernels
                )
                if duplicate_count:
                    kernel.name += f" #{duplicate_count + 1}"
                user_kernels.append(kernel)
        selected_operations += [kernel.operation for kernel in user_kernels]
        cases = create_cases(base_case, selected_operations or ["loss_and_gradient"])
        settings = Settings(backends, user_kernels, threads=threads)
        run = Run(
            machine.describe_machine(threads), [run_case(case, inputs, settings) for case in cases]
        )
    mark_wrong_kernels(run, user_kernels)
    return run
