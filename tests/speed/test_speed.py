"""The benchmark cases under pytest-benchmark, grouped so that a case's backends are adjacent."""

import pytest

from logit_bench import cases, data, operations, reference
from logit_bench.measure import sampling
from logit_bench.measure.fits import MAX_GAP, FitValidator
from logit_bench.operations import create_call


def generate_parameters():
    seen_operations = set()
    table = dict.fromkeys([*cases.get_suite("full"), *cases.TRACKED])
    for case in table:
        is_smallest = case.operation not in seen_operations
        seen_operations.add(case.operation)
        if not (is_smallest or case in cases.TRACKED or case in cases.STANDARD):
            continue
        for backend in case.get_backends():
            marks = [pytest.mark.smallest] if is_smallest else []
            if case in cases.QUICK and backend in ("numba", "cython"):
                marks.append(pytest.mark.gated)
            yield pytest.param(case, backend, id=f"{case.id}-{backend}", marks=marks)


@pytest.mark.benchmark(max_time=0.4, min_time=2e-4, calibration_precision=1)
@pytest.mark.parametrize(("case", "backend"), list(generate_parameters()))
def test_speed(benchmark, case, backend):
    inputs = data.generate_inputs(case)
    call = create_call(case, inputs, backend)
    result = call()  # This call also compiles, which keeps Numba's JIT out of the calibration.
    if case.operation in cases.L1_RATIOS:
        error = FitValidator(case, inputs).compute_gap(result)
        max_error = MAX_GAP
    else:
        error = operations.compute_error(case, inputs, result)
        max_error = reference.TOLERANCE[case.precision]
    assert error <= max_error
    benchmark.group = f"{case.operation}, {case.label}"
    benchmark.extra_info["error"] = float(error)
    sampling.wait_until_threads_sleep()
    benchmark(call)
