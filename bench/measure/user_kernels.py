"""A user's kernel in a worker process, so that an exception, crash or hang cannot end the run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import reference
from ..cases import FUNCTIONS, Case
from ..data import BenchError, Inputs, generate_inputs
from ..operations import OPERATIONS, Skipped
from ..workers.client import Worker, WorkerError, WorkerTimeout, get_search_path
from . import checking

TIMEOUT = 60.0  # The seconds that one request may take.
MUTATION_MESSAGE = "it changes its arguments, so a second call would not see the same input"


class KernelFault(Exception):
    """The kernel is wrong or has failed. `exception_types` is as in WorkerError."""

    def __init__(self, message: str, exception_types: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.exception_types = exception_types


class UserKernel:
    """A handle on the kernel's worker process.

    Construction loads the kernel and checks it on small inputs.
    """

    def __init__(self, operation: str, name: str, source: bytes | tuple[str, str], timeout: float):
        if operation not in FUNCTIONS:
            raise BenchError(f"a kernel must be one of {', '.join(FUNCTIONS)}, not {operation!r}.")
        self.operation = operation
        self.name = name
        self.fault = ""  # A kernel with a fault is not ranked.
        self.tail_fault = ""  # A kernel with only a tail fault is ranked and flagged.
        self.source_file: str | None = None
        host_name = f"{__package__}.user_kernel_host:UserKernelHost"
        self.worker = Worker(host_name, [os.getcwd(), *get_search_path()], timeout)
        try:
            self._load(source)
        except BaseException:
            self.close()
            raise

    def _load(self, source: bytes | tuple[str, str]) -> None:
        try:
            is_callable, self.source_file = self.call_host("load", source)
            if not is_callable:
                raise BenchError(f"the {self.operation} kernel {self.name} is not a function.")
        except KernelFault as fault:
            raise BenchError(f"cannot load {self.name}: {fault}") from None
        try:
            self.fault = checking.find_wrong_answer(
                self.operation, self.evaluate, checking.generate_ordinary_probes()
            )
        except KernelFault as fault:
            self.fault = str(fault)
        try:
            tail_probes = checking.generate_score_probes(() if self.fault else checking.TAIL_SCORES)
            self.tail_fault = checking.find_wrong_answer(self.operation, self.evaluate, tail_probes)
        except KernelFault as fault:
            is_overflow = bool({"ArithmeticError", "ValueError"} & set(fault.exception_types))
            if is_overflow:
                self.tail_fault = str(fault)
            else:
                self.fault = str(fault)

    def close(self) -> None:
        self.worker.close()

    def call_host(self, method_name: str, *arguments: Any) -> Any:
        """Call a method of UserKernelHost, and raise KernelFault if it fails."""
        try:
            return self.worker.call(method_name, *arguments)
        except WorkerError as error:
            hint = " (see --timeout)" if isinstance(error, WorkerTimeout) else ""
            description = error.describe(self.source_file)
            raise KernelFault(f"it {description}{hint}", error.exception_types) from None

    def evaluate(self, inputs: Inputs, method_name: str = "evaluate_kernel") -> Any:
        result, is_unchanged = self.call_host(method_name, inputs.get_arguments(self.operation))
        if not is_unchanged:
            raise KernelFault(MUTATION_MESSAGE)
        return result

    def _is_correct(self, case: Case, inputs: Inputs, result: object) -> bool:
        return (
            OPERATIONS[self.operation].compute_error(result, inputs)
            <= reference.TOLERANCE[case.precision]
        )

    def _require_supported_input(self, case: Case, inputs: Inputs) -> None:
        """Raise Skipped if the kernel rejects a small input with the layout and classes of `case`.

        The kernel has already passed on dense binary input, so such a failure is not a fault.
        """
        if inputs.weights is not None:
            raise Skipped("takes no weights")
        if case.variant == "saturated" and self.tail_fault:
            raise Skipped("wrong in the tails")
        rows = min(case.rows, 9)
        classes = min(case.classes, 3)
        small_case = replace(case, rows=rows, columns=2, classes=classes, source="normal")
        small_case = replace(small_case, entries=2 if case.is_sparse else 0)
        if small_case == Case(case.operation, 9, 2):
            return
        try:
            probe = generate_inputs(small_case)
            if not self._is_correct(small_case, probe, self.evaluate(probe)) and (
                classes > 2 or rows == 1
            ):
                raise Skipped(
                    "takes only binary problems" if classes > 2 else "takes only many rows"
                )
        except KernelFault as fault:
            if fault.exception_types and ("IndexError" not in fault.exception_types or rows == 1):
                raise Skipped(f"cannot take this input: {fault}") from None
            raise

    def check_answer(self, case: Case, inputs: Inputs) -> Any:
        """Return the kernel's result on `inputs`, or raise KernelFault if it is wrong.

        The worker keeps `inputs` for timing.
        """
        self._require_supported_input(case, inputs)
        result = self.evaluate(inputs)
        if not self._is_correct(case, inputs, result):
            raise KernelFault(checking.describe_wrong_answer(self.operation, inputs, result))
        return result

    def check_in_place_update(self, case: Case, inputs: Inputs) -> None:
        """Check the kernel on new values in the same arrays, which detects a cached result."""
        X = inputs.X.copy(**{"order": "K"} if isinstance(inputs.X, np.ndarray) else {})
        values = X if isinstance(X, np.ndarray) else X.data
        values[...] = values * 0.75
        changed_inputs = Inputs(X, np.roll(inputs.y, 1), -inputs.w)
        if not self._is_correct(
            case, changed_inputs, self.evaluate(changed_inputs, "evaluate_in_place")
        ):
            raise KernelFault("after timing, it did not follow a change of its arguments in place")


def create_from_function(
    operation: str, function: Callable[..., Any], timeout: float
) -> UserKernel:
    """Return a UserKernel for `function`.

    cloudpickle sends a function from a notebook or a script by value, so the worker does not run
    that notebook or script.
    """
    import cloudpickle

    name = getattr(function, "__name__", "kernel")
    try:
        source = cloudpickle.dumps(function)
    except Exception as error:
        raise BenchError(f"cannot send {name} to its own process: {error}") from None
    return UserKernel(operation, name, source, timeout)


def create_from_specification(specification: str, timeout: float) -> UserKernel:
    """Return a UserKernel for `operation=module:function`.

    The module may be in the current directory.
    """
    operation, _, name = specification.partition("=")
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise BenchError(f"--kernel takes operation=module:function, not {specification!r}.")
    return UserKernel(operation, name, (module.removesuffix(".py"), attribute), timeout)
