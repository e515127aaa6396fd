"""Compare hand-written gradient descent, this library's estimator and scikit-learn's.

The default data is five features of scikit-learn's breast cancer data set. A CSV file needs a
header, numeric features and a target with two values. The value that sorts last is positive.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import (
    Array,
    create_parser,
    encode_binary_labels,
    exit_on_file_error,
    plot_roc,
    read_csv,
    run_gradient_descent,
    save_figure,
)
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import ConfusionMatrixDisplay, confusion_matrix, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import maxabs_scale

import logit_kernels as lk

STEP_COUNT = 50_000
MAX_LEARNING_RATE = 0.001
NO_PENALTY = 1e16  # At this C, the penalty is negligible.
C_VALUES = (0.01, 0.1, 1.0, 10.0, NO_PENALTY)
MAX_LEGEND_ENTRIES = 20  # A longer legend would cover the plot.

Split = dict[str, tuple[Array, Array]]  # The keys "train" and "test" each map to (X, y).
Weights = tuple[Array, float]  # A model is stored as (coefficients, intercept).


def load_default_data() -> tuple[pd.DataFrame, Array]:
    """Return five centred features and the labels. All 30 features would separate the classes."""
    table, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    names = ("radius", "texture", "smoothness", "concavity", "symmetry")
    table = table[[f"mean {name}" for name in names]]
    return table - table.mean(), 1 - benign.to_numpy()


def scale_and_split(table: pd.DataFrame, labels: Array) -> Split:
    """Scale each column into [−1, 1], which gradient descent needs, and hold out 25% of rows."""
    X, X_test, y, y_test = train_test_split(
        maxabs_scale(table), encode_binary_labels(labels), test_size=0.25, random_state=17
    )
    if np.ptp(y) == 0 or np.ptp(y_test) == 0:
        raise ValueError("too few rows: the training and the test split each need both classes")
    if not X.any():
        raise ValueError("every feature is zero in the training split")
    return {"train": (X, y), "test": (X_test, y_test)}


def fit_by_gradient_descent(X: Array, y: Array, fit_intercept: bool) -> Array:
    """Return the iterates of gradient descent on the summed loss, starting from all ones."""
    objective = lk.Objective(X, y, fit_intercept=fit_intercept, reduction="sum")
    # The Hessian's norm is largest at zero, so its inverse there is a stable learning rate.
    curvature = float(np.linalg.norm(objective.hessian(np.zeros(objective.n_parameters)), 2))
    learning_rate = min(MAX_LEARNING_RATE, 1 / curvature)
    return run_gradient_descent(
        objective.gradient, np.ones(objective.n_parameters), learning_rate, STEP_COUNT
    )


def fit_estimators(X: Array, y: Array, fit_intercept: bool, C: float) -> dict[str, Weights]:
    """Fit the estimators of logit-kernels and scikit-learn, and return their weights."""
    estimators = {"logit-kernels": lk, "scikit-learn": linear_model}
    fitted = {}
    for name, module in estimators.items():
        model = module.LogisticRegression(
            alpha=1 / C, fit_intercept=fit_intercept, tol=1e-10, max_iter=10_000
        )
        model.fit(X, y)
        fitted[name] = model.coef_[0], model.intercept_[0] if fit_intercept else 0.0
    return fitted


def predict_probabilities(X: Array, models: dict[str, Weights]) -> dict[str, Array]:
    """Return each model's probabilities of the positive class."""
    return {name: lk.score(X, w, intercept=b) for name, (w, b) in models.items()}


def print_metrics(data: Split, C: float, models: dict[str, Weights]) -> None:
    """Print each model's AUCs, and the largest difference from scikit-learn's weights."""
    for name, (w, b) in models.items():
        train_auc, test_auc = (
            roc_auc_score(y, lk.score(X, w, intercept=b)) for X, y in data.values()
        )
        weight_gap = np.abs(np.append(w, b) - np.append(*models["scikit-learn"])).max()
        print(f"  {name:<18}{C:>6g}{train_auc:11.6f}{test_auc:10.6f}{weight_gap:12.1e}")


def compare_models(
    data: Split, feature_names: list[str], fit_intercept: bool, output_directory: Path
) -> None:
    """Print the metrics at each C, then plot the three unpenalised models."""
    title = "With intercept" if fit_intercept else "Without intercept"
    print(f"\n{title:<20}     C  train AUC  test AUC  weight gap")
    fits = {C: fit_estimators(*data["train"], fit_intercept, C) for C in C_VALUES}
    history = fit_by_gradient_descent(*data["train"], fit_intercept)
    models = fits[NO_PENALTY]
    intercept = history[-1, -1] if fit_intercept else 0.0
    models["gradient descent"] = history[-1, : len(feature_names)], intercept
    for C in C_VALUES:
        print_metrics(data, C, fits[C])

    X_test, y_test = data["test"]
    matrix = confusion_matrix(y_test, predict_probabilities(X_test, models)["logit-kernels"] >= 0.5)
    print(f"  Test confusion matrix, no penalty, [[TN, FP], [FN, TP]]: {matrix.tolist()}")

    figure, (roc_axes, (weight_axes, confusion_axes)) = plt.subplots(2, 2, figsize=(12, 9))
    figure.suptitle(f"{title}, no penalty")
    for axes, (split_name, (X, y)) in zip(roc_axes, data.items(), strict=True):
        plot_roc(axes, y, predict_probabilities(X, models), f"ROC, {split_name}")
    weight_axes.set_prop_cycle(plt.cycler(linestyle=["-", "--"]) * plt.rcParams["axes.prop_cycle"])
    lines = weight_axes.plot(history)
    weight_axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    weight_axes.set(xlabel="step", ylabel="weight", title="Gradient descent", xlim=(0, STEP_COUNT))
    if len(lines) <= MAX_LEGEND_ENTRIES:
        weight_axes.legend(
            lines, [*feature_names, "intercept"][: len(lines)], fontsize="small", ncols=2
        )
    ConfusionMatrixDisplay(matrix).plot(ax=confusion_axes, cmap="Blues", colorbar=False)
    confusion_axes.set_title("logit-kernels, test, threshold 0.5")
    save_figure(figure, output_directory, "model_comparison_" + title.lower().replace(" ", "_"))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="a CSV file (default: bundled data)")
    parser.add_argument("--target", default="target", help="the label column (default: target)")
    arguments = parser.parse_args()
    with exit_on_file_error(arguments.csv):
        table, labels = (
            read_csv(arguments.csv, arguments.target) if arguments.csv else load_default_data()
        )
        data = scale_and_split(table, np.asarray(labels))
    print(f"{len(table)} rows, {table.shape[1]} features, positive label {labels.max()}")
    print("The weight gap is the largest difference from scikit-learn's weights.")
    for fit_intercept in (False, True):
        compare_models(data, list(table.columns), fit_intercept, arguments.plots)


if __name__ == "__main__":
    main()
