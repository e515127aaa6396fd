"""The memory strategies of the Cython backend, which differ only on large C-order input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support.helpers import run_code, run_python

import logit_kernels as lk
from logit_kernels import tuning
from logit_kernels.backends import register_variants
from logit_kernels.backends.cython.strategies import choose_strategy

PRINT_STRATEGY = "import logit_kernels as lk; print(lk.get_config()['strategy'])"


@pytest.mark.parametrize("column_count", [3, 7, 13, 21, 30, 130, 900, 2100])
def test_every_variant_is_accurate_past_the_cache(column_count, dtype):
    rng = np.random.default_rng(column_count)
    row_count = tuning.CACHED_BYTES // (column_count * np.dtype(dtype).itemsize) + 37
    X = rng.random((row_count, column_count), dtype) - 0.5
    w = rng.normal(size=column_count).astype(dtype) / column_count**0.5
    y = rng.random(row_count) < 0.5
    probabilities = expit(X.astype(float) @ w)
    gradient = (probabilities - y) @ X / row_count
    tolerance = 1e-6 if X.itemsize == 4 else 1e-13
    for variant in register_variants():
        options = {"backend": variant.backend_name}
        assert_allclose(lk.score(X, w, **options), probabilities, rtol=0, atol=tolerance)
        assert_allclose(lk.gradient(X, y, w, **options), gradient, rtol=0, atol=tolerance / 8)


def test_exactly_one_variant_is_the_default():
    (default,) = [variant for variant in register_variants() if variant.is_default]
    config = lk.get_config()
    assert default.instruction_set == config["instruction_set"]
    assert default.strategy == config["strategy"]


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        (("AuthenticAMD", 0x19, False), "quarters"),
        (("AuthenticAMD", 0x19, True), "hardware"),
        (("AuthenticAMD", 0x1A, True), "software"),
        (("GenuineIntel", 6, True), "hardware"),
        (("", 0, False), "quarters"),
    ],
)
def test_each_cpu_gets_its_strategy(cpu, expected):
    assert choose_strategy(*cpu) == expected


def test_the_environment_forces_a_strategy():
    assert run_code(PRINT_STRATEGY, LOGIT_KERNELS_STRATEGY="software") == "software"
    result = run_python("-c", PRINT_STRATEGY, LOGIT_KERNELS_STRATEGY="fast")
    assert "ValueError: LOGIT_KERNELS_STRATEGY is 'fast'" in result.stderr
