"""A quick part of the solver's fuzzer, and checks that it can fail."""

import pytest
from fuzz_solver import check_seed, format_result

import logit_kernels as lk

# Each of these needs a part of the solver that the first seeds do not reach.
HARD_SEEDS = [
    163,
    248,
    253,
    357,
    572,
    628,
    775,
    1104,
    3399,
    3602,
    4098,
    4110,
    4262,
    4492,
    4528,
    6203,
    6864,
    6999,
]


@pytest.mark.parametrize("seed", [*range(20, 100), *HARD_SEEDS])
def test_a_seeded_problem_passes(seed):
    result = check_seed(seed)
    assert not result.failures, format_result(result)


def test_the_fuzzer_detects_a_wrong_answer(monkeypatch):
    fit = lk.LogisticRegression.fit

    def fit_and_perturb(model, *arguments, **options):
        fit(model, *arguments, **options).coef_ *= 0.9
        return model

    monkeypatch.setattr(lk.LogisticRegression, "fit", fit_and_perturb)
    failures = {failure for seed in range(20, 24) for failure in check_seed(seed).failures}
    assert {"silent_miss", "gap_too_small"} <= failures


def test_a_plateau_behind_an_outliers_tail_is_left():
    """The fit passes a plateau that is 2.4e-4 above the optimum, where the reference also stops."""
    reference = {"optimum": 68.14385897587306, "rounding_error": 5.43e-6, "is_separated": False}
    result = check_seed(1583, {"d92d632b": reference})
    assert list(result.references) == ["d92d632b"]
    assert not result.failures, format_result(result)
