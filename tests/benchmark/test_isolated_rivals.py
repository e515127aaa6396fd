"""Rivals in another interpreter. A mock replaces Intel's extension."""

import venv
from pathlib import Path

import pytest
import sklearn

from logit_bench import cases, data
from logit_bench.measure import timing
from logit_bench.measure.runner import Settings, run_case
from logit_bench.operations import Skipped
from logit_bench.rivals import isolated
from logit_bench.workers.client import WorkerError

MOCK_LIBRARY = """
import time
from sklearn import linear_model
print("output from the library")
def LogisticRegression(tol, n_jobs, hang=False, **settings):
    time.sleep(600 if hang else 0)
    return linear_model.LogisticRegression(tol=tol, **settings)
"""
CASE = cases.Case("fit", 150, 6)
INPUTS = data.generate_inputs(CASE)


@pytest.fixture(scope="module", autouse=True)
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=True)
    (packages,) = directory.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(sklearn.__file__).parents[1]))
    (packages / "sklearnex").mkdir()
    (packages / "sklearnex/linear_model.py").write_text(MOCK_LIBRARY)
    (packages / "scikit_learn_intelex-7.dist-info").mkdir()
    Path(packages, "scikit_learn_intelex-7.dist-info/METADATA").write_text(
        "Name: scikit_learn_intelex\nVersion: 7"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isolated, "ENVIRONMENT", directory)
        yield
    isolated.stop_workers()


def create_fit(**settings):
    return isolated.IsolatedFit("sklearnex", 1, INPUTS.X, INPUTS.y, settings)


def test_an_installed_rival_is_ranked_and_a_missing_one_is_absent():
    names = ["scikit-learn-intelex", "adelie"]
    result = run_case(CASE, INPUTS, Settings(rounds=1, rival_names=names))
    _, present, missing = result.entries
    assert (present.status, present.memory) == ("ranked", None)
    assert present.error <= 1e-6
    assert (missing.status, missing.note) == ("absent", "not installed (adelie)")
    assert isolated.get_versions(*names) == {"scikit-learn-intelex": "7"}


def test_only_the_time_that_the_worker_reports_is_counted(monkeypatch):
    fit = create_fit()
    now = [100.0]

    def call_worker(*_):
        now[0] += 5
        return 2.0, None, None

    monkeypatch.setattr(isolated.Worker, "call", call_worker)
    monkeypatch.setattr(isolated, "_transfer_seconds", 0.0)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    assert timing.sample_from_idle(lambda: fit(0.1), 1) == [2.0]


def test_an_error_or_a_deadline_does_not_affect_other_fits():
    fit, hanging_fit = create_fit(), create_fit(hang=True)
    expected = fit(1e-4).coef_
    with pytest.raises(WorkerError, match="InvalidParameterError"):
        create_fit(C=-1)(1e-4)
    with pytest.raises(Skipped, match="did not finish"), timing.set_deadline(0.1):
        hanging_fit(1e-4)
    assert (fit(1e-4).coef_ == expected).all()


def test_a_fit_without_a_deadline_still_times_out(monkeypatch):
    fit = create_fit(hang=True)
    monkeypatch.setattr(isolated._workers["sklearnex"], "timeout", 0.2)
    with pytest.raises(WorkerError, match=r"hung for 0\.2 s"):
        fit(1e-4)
