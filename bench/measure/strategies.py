"""A race of the Cython backend's instruction sets and memory strategies against the default."""

import statistics
import warnings
from functools import partial

import numpy as np

from logit_kernels.backends import register_variants

from ..cases import Case
from ..data import Inputs
from ..operations import create_call
from ..results import MIN_DIFFERENCE, Entry, Result
from .runner import Implementation, Settings, run_implementations

OPERATIONS = ("score", "loss_and_gradient")
# The strategies differ only past the L2 cache, and depend on the length of a row.
SHAPES = [(20_000, 20), (2_500_000, 7), (600_000, 30), (100_000, 200), (10_000, 2000)]


@np.errstate(all="ignore")
def run_variants(case: Case, inputs: Inputs, settings: Settings) -> Result:
    """Time every variant by name, so that all of them, the default too, skip the fast path."""
    implementations = []
    for variant in register_variants():
        name = f"lk {variant.instruction_set}, {variant.strategy}"
        note = "the default" if variant.is_default else ""
        entry = Entry(name, "ours", note=note, threads=settings.threads)
        prepare = partial(create_call, case, inputs, variant.backend_name)
        implementations.append(Implementation(entry, prepare))
    with warnings.catch_warnings(action="ignore"):
        return run_implementations(case, inputs, implementations, settings)


def summarise_race(results: list[Result]) -> str:
    """Compare the variant that is fastest over all `results` with the default."""
    speedups: dict[str, list[float]] = {}
    default_name = ""
    for result in results:
        timed = result.get_timed_entries("ours")
        default = next((entry for entry in timed if entry.note), None)
        if default is None:
            continue
        default_name = default.name
        for entry in timed:
            speedup = result.estimate_speedup(entry, default).value
            speedups.setdefault(entry.name, []).append(speedup)
    if not speedups:
        return "The default variant gave no timing."
    best_name = max(speedups, key=lambda name: statistics.geometric_mean(speedups[name]))
    speedup = statistics.geometric_mean(speedups[best_name])
    default_label = default_name.removeprefix("lk ")
    if speedup <= 1 + MIN_DIFFERENCE:
        return f"No variant beats the default ({default_label}) by over {MIN_DIFFERENCE:.0%}."
    instruction_set, strategy = best_name.removeprefix("lk ").split(", ")
    return (
        f"LOGIT_KERNELS_ISA={instruction_set} LOGIT_KERNELS_STRATEGY={strategy} runs at "
        f"{speedup:.2f}× the speed of the default ({default_label}), as a geometric mean."
    )
