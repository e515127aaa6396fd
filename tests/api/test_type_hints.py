"""mypy's verdict on a user's script."""

import re
from pathlib import Path

from mypy import api

import logit_kernels as lk

# The script uses none of these packages, and reading them would take most of the test's time.
CONFIGURATION = """
[mypy]
[mypy-dask.*,distributed.*,numba.*,narwhals.*,polars.*,pyarrow.*,xarray.*,torch.*,jax.*]
follow_imports = skip
"""
# A line that must fail ends with the code of its error.
SCRIPT = """
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import logit_kernels as lk

X = np.zeros((3, 2))
y = np.zeros(3)
w = np.zeros(2)
assert_type(lk.log_loss(X, y, w), float)
assert_type(lk.log_loss(X, y, w, reduction="sum", backend="numba"), float)
assert_type(lk.log_loss(X, y, w, reduction="none"), NDArray[np.float64])
assert_type(lk.score(lk.pack(X), w, offset=0.5), NDArray[np.float64])
assert_type(lk.gradient(X, y, w), NDArray[np.float64])
assert_type(lk.loss_and_gradient(X, y, w)[0], float)
assert_type(lk.sigmoid(0.5), np.float64)
assert_type(lk.sigmoid(np.zeros(2, np.float32)), NDArray[np.float32])
assert_type(lk.sigmoid([0.5]), NDArray[np.float64])
model = lk.LogisticRegression(penalty="firth", handle_unknown="error").fit(X, y)
assert_type(model, lk.LogisticRegression)
model.predict_proba([{"age": 30}])
lk.log_loss(X, y, w, reduction="avg")  # call-overload
lk.gradient(X, y, w, reduction="none")  # arg-type
lk.score(X, w, backend="cuda")  # call-overload
lk.score(X, w, intercpt=1.0)  # call-overload
lk.logloss(X, y, w)  # attr-defined
lk.LogisticRegresion()  # attr-defined
lk.Objective(X, y, reduction="avg")  # arg-type
lk.Objective(X, y).los(w)  # attr-defined
lk.LogisticRegression(penalty="ridge")  # arg-type
lk.LogisticRegressionCV(handle_unknown="raise")  # arg-type
model.summary(X, y, weight_type="survey")  # arg-type
model.predict_probability(X)  # attr-defined
model.coefs_  # attr-defined
"""


def test_mypy_accepts_valid_calls_and_rejects_the_others(tmp_path, monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(Path(lk.__file__).parents[1]))
    (tmp_path / "mypy.ini").write_text(CONFIGURATION)
    options = [
        f"--config-file={tmp_path}/mypy.ini",
        "--follow-imports=silent",
        f"--cache-dir={tmp_path}",
    ]
    report, _, _ = api.run([*options, "-c", SCRIPT])
    errors = re.findall(r"^<string>:(\d+): error: .*\[([a-z-]+)\]$", report, re.MULTILINE)
    lines = enumerate(SCRIPT.splitlines(), 1)
    expected = [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line]
    assert list(dict.fromkeys(errors)) == expected, report
