"""Run each example and check the results that it prints. Timings are never checked."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file, load_digits, make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from support.helpers import PROJECT_DIRECTORY

EXAMPLES_DIRECTORY = PROJECT_DIRECTORY / "examples"
BACKENDS = ("python", "numpy", "numba", "cython")
NUMBER_PATTERN = r"-?\d+(?:\.\d+)?(?:e[+-]\d+)?"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs a script in `tmp_path`, counts its plots and returns stdout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)

    def run_script(script, *arguments, plot_count=1, output_directory="plots"):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / script), run_name="__main__")
        assert len(list(Path(output_directory).glob("*.png"))) == plot_count
        return capsys.readouterr().out

    return run_script


def parse_rows(output, label):
    """Return the numbers that follow `label`, one list for each line that starts with it."""
    suffixes = re.findall(rf"^ *{re.escape(label)}(.*)", output, re.MULTILINE)
    assert suffixes, f"no line starts with {label!r}"
    return [[float(number) for number in re.findall(NUMBER_PATTERN, suffix)] for suffix in suffixes]


def test_loops_and_vectors(run_example):
    output = run_example(
        "loops_and_vectors.py", "--plots", "new/directory", output_directory="new/directory"
    )
    assert parse_rows(output, "Variance")[0][0] == pytest.approx(1 / 15, rel=0.05)
    for backend in BACKENDS:
        [difference], _timing = parse_rows(output, backend)
        assert difference < 1e-15


def test_outliers_move_only_the_least_squares_boundary(run_example):
    output = run_example("sigmoid_and_threshold.py")
    assert "sigmoid(-10) = 0.000045\nsigmoid(0) = 0.500000\nsigmoid(10) = 0.999955" in output
    assert parse_rows(output, "logistic boundary") == [[2.5], [2.5]]
    assert parse_rows(output, "least-squares boundary") == [[2.5], [3.18]]
    assert parse_rows(output, "3 ")[0] == [1, 1.337, 0.792, 1]


def test_optimisers(run_example):
    output = run_example("optimisers.py", plot_count=3)
    scipy_results = np.array(parse_rows(output, "scipy minimize"))
    assert scipy_results.shape == (4, 4)  # There is a row for each of two data sets and two losses.
    for name in (
        "coordinate descent",
        "finite differences",
        "random search",
        "exact gradient",
    ):
        loss, loss_calls, gradient_calls, accuracy = np.transpose(parse_rows(output, name))
        np.testing.assert_allclose(loss, scipy_results[:, 0], atol=1e-3)
        assert (loss_calls + gradient_calls > 3 * (scipy_results[:, 1] + scipy_results[:, 2])).all()
        assert (accuracy > 0.8).all()
    assert parse_rows(output, "finite differences")[0][1:3] == [1200, 0]
    assert parse_rows(output, "exact gradient")[0][1:3] == [0, 300]
    for name in ("in order, two sigmoids", "in order, softmax", "out of order, softmax"):
        assert parse_rows(output, name)[0][0] > 0.95
    assert parse_rows(output, "out of order, two sigmoids")[0][0] < 0.9


def test_model_comparison(run_example):
    output = run_example("model_comparison.py", plot_count=2)
    actual = np.array(parse_rows(output, "logit-kernels"))
    expected = np.array(parse_rows(output, "scikit-learn"))
    assert actual[:, 0].tolist() == [0.01, 0.1, 1, 10, 1e16] * 2
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(actual[[4, 9], 2], [0.982675, 0.983553], atol=1e-6)
    descent_results = np.array(parse_rows(output, "gradient descent"))
    np.testing.assert_allclose(descent_results[:, 1:3], actual[[4, 9], 1:3], atol=5e-4)
    assert parse_rows(output, "Test confusion matrix") == [[91, 4, 2, 46], [93, 2, 2, 46]]


def test_model_comparison_on_an_unscaled_file_with_named_classes(run_example):
    X, y = make_classification(300, 3, n_redundant=0, flip_y=0.3, scale=100, random_state=0)
    pd.DataFrame(X).assign(ill=np.where(y, "yes", "no")).to_csv("data.csv", index=False)
    output = run_example("model_comparison.py", "data.csv", "--target", "ill", plot_count=2)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=17)
    model = LogisticRegression(C=1e16, tol=1e-10).fit(X, y)
    expected = roc_auc_score(y_test, model.decision_function(X_test))
    assert "300 rows, 3 features, positive label yes" in output
    for name in ("logit-kernels", "gradient descent"):
        assert parse_rows(output, name)[-1][2] == pytest.approx(expected, abs=1e-6)


def test_text_and_digits(run_example):
    output = run_example("text_and_digits.py", plot_count=2)
    expected = {
        "logistic regression": [0.823, 0.912, 0.857, 0.946],
        "naive Bayes": [0.845, 0.929, 0.885, 0.944],
    }
    for name, metrics in expected.items():
        assert parse_rows(output, name) == [pytest.approx(metrics, abs=0.01)]
    auc_by_sigma = dict(parse_rows(output, "sigma"))
    assert auc_by_sigma[0] == 0.5
    # For rare clicks, the expected AUC is Φ(σ / √2).
    assert auc_by_sigma[1] == pytest.approx(0.76, abs=0.01)
    for name in ("multinomial regression", "random forest"):
        *validation, (chosen, test_accuracy) = parse_rows(output, name)
        assert dict(validation)[chosen] == max(dict(validation).values())
        assert test_accuracy > 0.93


def test_triples_and_libsvm_files_give_the_same_output(run_example):
    rng = np.random.default_rng(0)
    labels = rng.choice([1, 2], 200)
    counts = rng.poisson(rng.random((3, 20))[labels])
    counts[-1] = 0  # The last document has a label but no triples.
    dump_svmlight_file(counts, labels, "text.svm")
    np.savetxt("counts", np.c_[np.argwhere(counts) + 1, counts[counts > 0]], fmt="%d")
    np.savetxt("labels", labels, fmt="%d")
    np.savetxt("digits.csv.gz", np.c_[load_digits(n_class=2, return_X_y=True)], "%d", ",")
    digit_arguments = "--digits", "digits.csv.gz"
    output = run_example(
        "text_and_digits.py", "--libsvm", "text.svm", *digit_arguments, plot_count=2
    )
    assert output == run_example(
        "text_and_digits.py", "--triples", "counts", "labels", *digit_arguments, plot_count=2
    )
    assert "200 documents, 20 words" in output
    assert "360 digits, 64 pixels" in output


def test_sampler(run_example):
    output = run_example("sampler.py")
    assert parse_rows(output, "4000 draws")[0][0] > 0.8
    for name in ("intercept", "w1", "w2"):
        [[true_value, low, high, *hessian_interval]] = parse_rows(output, name)
        assert low < true_value < high
        assert [low, high] == pytest.approx(hessian_interval, abs=0.1)
    for backend in BACKENDS:
        chain_difference = parse_rows(output, backend)[0][-1]
        assert chain_difference < 1e-10


@pytest.mark.parametrize(
    ("command", "text", "cause"),
    [
        ("model_comparison.py absent", "", "No such file"),
        ("model_comparison.py file", "", "No columns"),
        ("model_comparison.py file", "a;target\n1;0\n", "no target column 'target'"),
        ("model_comparison.py file", "a,target\n1,0\nx,1\n", "'a' has a non-numeric value (x)"),
        ("model_comparison.py file", "a,target\n1,0\n,1\n", "missing value (nan) in data row 2"),
        ("model_comparison.py file", "a,target\n1,0\n2,1\n3,2\n", "two values, not 3"),
        ("model_comparison.py file", "a,target\n1,0\n2,1\n3,0\n4,1\n", "too few rows"),
        ("text_and_digits.py --libsvm absent", "", "No such file"),
        ("text_and_digits.py --libsvm file", "1 1:x\n", "could not convert"),
        ("text_and_digits.py --libsvm file", "1 1:nan\n", "missing"),
        ("text_and_digits.py --triples file labels", "1 1\n", "three numbers"),
        ("text_and_digits.py --triples file labels", "0 1 1\n", "from 1 to 4"),
        ("text_and_digits.py --digits file", "a,b\n1,2\n", "column '1' has a non-numeric"),
    ],
)
def test_invalid_file_exits_with_a_one_line_error(run_example, command, text, cause):
    Path("file").write_text(text)
    Path("labels").write_text("0\n1\n0\n1\n")
    with pytest.raises(SystemExit, match=rf"\A(file|absent): .*{re.escape(cause)}.*\Z"):
        run_example(*command.split())


def test_lasso_path(run_example):
    output = run_example("lasso_path.py")
    assert 5 < parse_rows(output, "Columns kept")[0][0] < 25
    assert parse_rows(output, "Held-out log-loss")[0][0] < 0.12


def test_odds_ratios(run_example):
    output = run_example("odds_ratios.py")
    low, high = parse_rows(output, "late_payments")[0][4:6]
    assert low < 0.6 < high
    assert parse_rows(output, "Largest difference")[0][0] < 1e-12
