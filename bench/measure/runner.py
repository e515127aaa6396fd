"""Running a case: check every implementation, then time them in alternation."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from threading import Timer
from typing import Any

import numpy as np

import logit_kernels as lk

from .. import operations, reference, rivals
from ..cases import BACKENDS, FUNCTIONS, Case
from ..data import Inputs
from ..operations import OPERATIONS, Call, Skipped, create_call
from ..results import MIN_READ_BYTES, Entry, Result
from ..rivals import Rival
from . import checking, sampling, stages, timing
from .fits import FitValidator
from .user_kernels import KernelFault, UserKernel

PROGRESS_DELAY_SECONDS = 1.0  # A preparation that takes longer prints a progress message.
SINGLE_SAMPLE_SECONDS = 3.0  # A rival that takes longer is timed once.
CONVERSION_ROUNDS = 3  # Packing, and a rival's conversion, are timed so many times.
IDLE_TIMING_FACTOR = 3  # A rival within this factor of the best is also timed from idle.


@dataclass
class Settings:
    """The options that apply to every case of a run."""

    backends: Sequence[str] = BACKENDS
    kernels: Sequence[UserKernel] = ()
    rounds: int = 3
    threads: int | None = None
    includes_rivals: bool = True
    rival_names: Sequence[str] = ()  # If it is empty, every rival runs.
    report_progress: Callable[[str], None] = field(default=lambda text: None)

    @property
    def max_threads(self) -> int:
        return min(self.threads or 64, lk.get_config()["threads"])


@dataclass
class Implementation:
    """An entry and the function that returns its call.

    `prepare` may set `entry.threads` and `entry.note`.
    """

    entry: Entry
    prepare: Callable[[], Call]
    needs_compilation: bool = False
    is_isolated: bool = False
    call: Call = field(init=False)
    is_slow: bool = False

    @cached_property
    def _sampler(self) -> sampling.CallSampler:
        return sampling.CallSampler(self.call)

    def take_sample(self) -> float | None:
        if self.is_slow:
            return None
        with sampling.set_affinity(), timing.limit_threads(self.entry.threads):
            seconds = self._sampler()
        self.is_slow = self.entry.kind == "rival" and seconds > SINGLE_SAMPLE_SECONDS
        return seconds


def _create_backend_implementations(
    case: Case, inputs: Inputs, settings: Settings
) -> Iterator[Implementation]:
    def prepare_backend(backend: str) -> Call:
        if backend not in (*case.get_backends(), "auto"):
            raise Skipped("too large for pure Python")
        return create_call(case, inputs, backend)

    for backend in settings.backends if case.get_backends() != ("auto",) else ("auto",):
        entry = Entry(backend, "ours", threads=settings.threads)
        yield Implementation(entry, partial(prepare_backend, backend), backend == "numba")


@cache
def _find_tail_fault(name: str, operation: str) -> str:
    rival = next(rival for rival in rivals.KERNELS if rival.name == name)
    probes = checking.generate_score_probes(checking.TAIL_SCORES)
    return checking.find_wrong_answer(
        operation, lambda probe: rival.prepare_call(Case(operation, 2, 1), probe, 1)(), probes
    )


def _time_conversion(convert: Call) -> float:
    (seconds,) = sampling.sample_alternately([sampling.CallSampler(convert)], CONVERSION_ROUNDS)
    return statistics.median(seconds)


def _prepare_rival(
    rival: Rival,
    entry: Entry,
    case: Case,
    inputs: Inputs,
    max_threads: int,
    validator: FitValidator | None,
) -> Call:
    """Return the rival's call on 1 thread or on `max_threads`, whichever is faster."""
    calls: dict[int, Any] = {}
    for threads in sorted({1, max_threads} if rival.has_threads else {max_threads}):
        try:
            calls[threads] = rival.prepare_call(case, inputs, threads)
        except Skipped:
            if not calls:
                raise
    if validator is not None:
        validator.require_size(rival)
        entry.note = "" if rival.is_tuned else "at its defaults"
        tolerance = validator.tune_tolerance(entry, calls) if rival.is_tuned else None
        calls = {threads: partial(fit, tolerance) for threads, fit in calls.items()}
    entry.threads = timing.choose_thread_count(
        calls, may_compile=validator is None and rival.needs_compilation
    )
    operation = case.rival_case.operation
    if (
        operation in FUNCTIONS
        and case.classes == 2
        and (fault := _find_tail_fault(rival.name, operation))
    ):
        entry.status = "flagged"
        entry.note = fault
    if rival.convert is not None:
        entry.conversion_seconds = _time_conversion(partial(rival.convert, inputs.X))
    call = calls[entry.threads]
    if not rival.has_threads:
        entry.threads = None
    return call


def _create_rival_implementations(
    case: Case, inputs: Inputs, max_threads: int, validator: FitValidator | None
) -> Iterator[Implementation]:
    for rival in rivals.FITS if validator else rivals.KERNELS:
        if rival.supports(case):
            entry = Entry(rival.name, "rival")
            yield Implementation(
                entry,
                partial(_prepare_rival, rival, entry, case, inputs, max_threads, validator),
                rival.needs_compilation,
                rival.is_isolated,
            )


def _try_prepare_implementation(
    implementation: Implementation, case: Case, inputs: Inputs, validator: FitValidator | None
) -> bool:
    """Prepare `implementation.call`, and return whether its result is correct.

    On failure, the entry's status and note give the reason.
    """
    entry = implementation.entry
    start_time = time.perf_counter()
    try:
        implementation.call = implementation.prepare()
        with timing.limit_threads(entry.threads):
            result = implementation.call()
    except Exception as error:
        if entry.kind == "ours" and not isinstance(error, Skipped):
            raise
        cause = str(error).partition("\n")[0][:120]
        entry.status = "skipped"
        entry.note = (
            cause if isinstance(error, Skipped) else f"raised {type(error).__name__}: {cause}"
        )
        if isinstance(error, ModuleNotFoundError):  # The rival or a dependency is missing.
            entry.status = "absent"
            entry.note = f"not installed ({error.name})"
        return False
    if validator is not None:
        implementation.call, result_error = validator.verify_tolerance(
            entry, implementation.call, result
        )
        max_error = validator.get_allowed_gap(entry)
    else:
        entry.first_call = time.perf_counter() - start_time if entry.kind == "ours" else None
        result_error = operations.compute_error(case, inputs, result)
        max_error = reference.TOLERANCE[case.precision]
    entry.error = result_error if np.isfinite(result_error) else None
    if not result_error <= max_error:
        entry.status = "wrong"
        entry.note = f"off by {result_error:.0e} on {case.label}"
    return result_error <= max_error


class UserKernelRunner:
    """Checks and times a user's kernel in one case.

    A fault excludes the kernel from the ranking of this case and of every later one.
    """

    def __init__(self, kernel: UserKernel, case: Case, inputs: Inputs, threads: int | None) -> None:
        self.kernel = kernel
        self.case = case
        self.inputs = inputs
        status = "flagged" if kernel.tail_fault else "ranked"
        self.entry = Entry(kernel.name, "user", status, kernel.tail_fault, threads=threads)
        self._run_step(self._check_answer)

    def _run_step(self, step: Callable[[], float | None]) -> float | None:
        """Return the result of `step`, or None if the kernel is skipped or has a fault."""
        try:
            if not self.kernel.fault and self.entry.status != "skipped":
                return step()
        except Skipped as reason:
            self.entry.status = "skipped"
            self.entry.note = str(reason)
        except KernelFault as fault:
            self.kernel.fault = f"on {self.case.label}, {fault}"
        if self.kernel.fault:
            self.entry.mark_wrong(self.kernel.fault)
        return None

    def _check_answer(self) -> None:
        result = self.kernel.check_answer(self.case, self.inputs)
        self.entry.error = OPERATIONS[self.case.operation].compute_error(result, self.inputs)

    def take_sample(self) -> float | None:
        arguments = self.entry.threads, sampling.get_current_cpu()
        return self._run_step(partial(self.kernel.call_host, "take_sample", *arguments))

    def check_after_timing(self) -> None:
        def check_kernel() -> None:
            self.entry.memory = self.kernel.call_host("measure_memory")
            self.kernel.check_in_place_update(self.case, self.inputs)

        self._run_step(check_kernel)


def run_implementations(
    case: Case,
    inputs: Inputs,
    implementations: list[Implementation],
    settings: Settings,
    validator: FitValidator | None = None,
) -> Result:
    """Check `implementations` and the user's kernels, then measure the correct ones."""
    verified = []
    for implementation in implementations:
        activity = "compile (JIT)" if implementation.needs_compilation else "load and be checked"
        message = f"waiting for {implementation.entry.label} to {activity}"
        progress_timer = Timer(PROGRESS_DELAY_SECONDS, settings.report_progress, [message])
        progress_timer.start()
        try:
            with sampling.set_affinity():
                if _try_prepare_implementation(implementation, case, inputs, validator):
                    verified.append(implementation)
        finally:
            progress_timer.cancel()
    settings.report_progress("")
    runners = [
        UserKernelRunner(kernel, case, inputs, settings.threads)
        for kernel in settings.kernels
        if kernel.operation == case.operation
    ]
    entries = [implementation.entry for implementation in implementations]
    result = Result(case, entries + [runner.entry for runner in runners], is_paired=True)

    read_calls: list[Call] = []
    if validator is None and case.operation != "minibatch":
        operation = "score" if case.operation == "predict_proba" else case.operation
        result.input_bytes, read_calls = timing.create_read_calls(inputs.get_arguments(operation))
    with timing.limit_threads(settings.threads):
        read_calls = read_calls if result.input_bytes > MIN_READ_BYTES else []
        stages.run_stages(
            result, [*verified, *runners], read_calls, settings.rounds, settings.max_threads
        )
        if case.operation == "packed":
            result.pack_seconds = _time_conversion(operations.prepare_packing(inputs))
    for runner in runners:
        runner.check_after_timing()
    best_rival = result.best_rival
    for implementation in verified:
        if implementation.is_slow:
            continue
        entry = implementation.entry
        is_close = (
            best_rival is None
            or entry.kind == "ours"
            or entry.seconds < IDLE_TIMING_FACTOR * best_rival.seconds
        )
        with sampling.set_affinity(), timing.limit_threads(entry.threads):
            if (validator is None or is_close) and not implementation.is_isolated:
                entry.memory = timing.measure_extra_memory(implementation.call)
            if validator is not None and is_close:
                entry.idle_samples = timing.sample_from_idle(implementation.call, settings.rounds)
    return result


@np.errstate(all="ignore")
def run_case(case: Case, inputs: Inputs, settings: Settings) -> Result:
    with warnings.catch_warnings(action="ignore"):
        validator = (
            None if OPERATIONS[case.operation].compute_expected else FitValidator(case, inputs)
        )
        implementations = list(_create_backend_implementations(case, inputs, settings))
        if settings.includes_rivals:
            names = settings.rival_names
            implementations += [
                rival
                for rival in _create_rival_implementations(
                    case, inputs, settings.max_threads, validator
                )
                if not names or rival.entry.name in names
            ]
        result = run_implementations(case, inputs, implementations, settings, validator)
        if validator is not None:
            with timing.limit_threads(settings.threads):
                result.entries[0].trace = validator.record_fit_trace()
        return result
