"""Validating fits. A rival runs at the loosest tolerance that is within MAX_GAP of the optimum."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import reference
from ..cases import SINGLE_FITS, Case
from ..data import Inputs
from ..operations import Call, Skipped, prepare_fit
from ..results import Entry
from ..rivals import FITS, Rival
from ..rivals.common import Fitter
from ..rivals.isolated import read_clock
from . import timing

MAX_GAP = 1e-6  # A fit's objective may exceed the optimum by this fraction.
# On sparse L1 problems, the last digit multiplies the rivals' time, so they get a looser limit.
MAX_SPARSE_L1_GAP = 1e-5
UNTUNED_RIVALS = {rival.name for rival in FITS if not rival.is_tuned}
TOLERANCES = [10 ** (-half_decades / 2) for half_decades in range(2, 25)]
MAX_TOLERANCE_RETRIES = 4
MAX_HESSIAN_PARAMETERS = 3000  # A rival that forms a larger Hessian is skipped.
DEADLINE_FACTOR = 3  # A fit's deadline is this multiple of the best rival's time, plus 1 s.
# Tuning stops once an inaccurate fit takes this multiple of the best rival's time, plus 20 ms.
ABANDON_FACTOR = 1.5
MAX_SAVED_GAP = 1e300  # This replaces an infinite or NaN gap, which JSON cannot store.
TRACE_ITERATION_LIMITS = (1, 2, 3, 4, 6, 8, 12, 200)


class FitValidator:
    """Compares each fit's objective with the lowest that any implementation has reached."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case = case
        self.inputs = inputs
        start_time = read_clock()
        model = prepare_fit(case, inputs, tol=1e-11)()
        seconds = read_clock() - start_time
        self.optimum = reference.compute_objectives(case, inputs, model)
        # This initial estimate of the best rival's time decreases as rivals are tuned.
        self.best_seconds = min(20, 0.2 + 30 * seconds)
        is_sparse_l1 = case.is_sparse and case.operation == "fit_l1"
        self.rival_gap = MAX_SPARSE_L1_GAP if is_sparse_l1 else MAX_GAP

    def compute_gap(self, model: object) -> float:
        """Return the relative distance of `model` from the optimum, or the largest along a path."""
        objectives = reference.compute_objectives(self.case, self.inputs, model)
        # Cross-validation may choose another C, whose objective is not comparable.
        if self.case.operation != "fit_cv":
            self.optimum = np.fmin(self.optimum, objectives)
        return float(np.abs(objectives / self.optimum - 1).max())

    def get_allowed_gap(self, entry: Entry) -> float:
        if entry.kind != "rival":
            return MAX_GAP
        return math.inf if entry.name in UNTUNED_RIVALS else self.rival_gap

    def _time_fit(self, call: Callable[[], Any]) -> tuple[float, float]:
        start_time = read_clock()
        model = call()
        return read_clock() - start_time, self.compute_gap(model)

    def record_fit_trace(self) -> list[tuple[float, float]]:
        """Return (seconds, gap) for our fits with increasing `max_iter`, until one converges."""
        if self.case.operation not in SINGLE_FITS:
            return []
        trace = []
        for max_iter in TRACE_ITERATION_LIMITS:
            trace.append(self._time_fit(prepare_fit(self.case, self.inputs, max_iter=max_iter)))
            if trace[-1][1] <= MAX_GAP:
                break
        return trace

    def require_size(self, rival: Rival) -> None:
        """Raise Skipped if `rival` would form too large a Hessian."""
        parameter_count = self.case.columns * (self.case.classes if self.case.classes > 2 else 1)
        if rival.forms_hessian and parameter_count > MAX_HESSIAN_PARAMETERS:
            raise Skipped(f"forms a Hessian of {parameter_count:,}²")

    def tune_tolerance(self, entry: Entry, fits: dict[int, Fitter]) -> float:
        """Return the loosest tolerance that reaches `rival_gap`, or raise Skipped.

        `fits` is keyed by thread count. Each trial is appended to `entry.trace`.
        """
        timeout = DEADLINE_FACTOR * self.best_seconds + 1
        with timing.set_deadline(timeout):
            fits[max(fits)](1.0)  # This untimed call does the imports and compilation.
        with timing.set_deadline(2 * timeout):
            loose_fits: dict[int, Call] = {count: partial(fit, 0.1) for count, fit in fits.items()}
            threads = timing.choose_thread_count(loose_fits, may_compile=False)
        for tol in TOLERANCES:
            if tol not in TOLERANCES[::2] and entry.trace[-1][1] > 1000 * MAX_GAP:
                continue  # Half a decade of tolerance cannot close so large a gap.
            with timing.limit_threads(threads), timing.set_deadline(timeout):
                seconds, gap = self._time_fit(partial(fits[threads], tol))
            entry.trace.append((seconds, gap if gap < MAX_SAVED_GAP else MAX_SAVED_GAP))
            if gap <= self.rival_gap:
                entry.note = f"tol {tol:.0e}"
                self.best_seconds = min(self.best_seconds, seconds)
                return tol
            if seconds > ABANDON_FACTOR * self.best_seconds + 0.02:
                break
        raise Skipped(f"still {gap:.0e} above the optimum after {seconds:.2g} s")

    def verify_tolerance(self, entry: Entry, call: Any, model: object) -> tuple[Call, float]:
        """Return the call to time, and its gap.

        A threaded solver is not deterministic, so a tuned rival whose `model` now exceeds
        `rival_gap` is retried with tighter tolerances.
        """
        gap = self.compute_gap(model)
        if entry.kind != "rival" or entry.name in UNTUNED_RIVALS:
            return call, gap
        tighter_tolerances = [tol for tol in TOLERANCES if tol < call.args[-1]]
        for tol in tighter_tolerances[:MAX_TOLERANCE_RETRIES]:
            if gap <= self.rival_gap:
                break
            call = partial(call.func, tol)
            entry.note = f"tol {tol:.0e}"
            with timing.limit_threads(entry.threads):
                gap = self.compute_gap(call())
        return call, gap
