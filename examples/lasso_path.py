"""Plot a lasso path on the breast cancer data, and choose C by cross-validation."""

import matplotlib.pyplot as plt
import numpy as np
from common import create_parser, save_figure
from sklearn.datasets import load_breast_cancer

import logit_kernels as lk

HIGHLIGHTED_COLUMN_COUNT = 5  # Only the largest coefficients get a colour and a legend entry.


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    X = (X - X.mean()) / X.std()  # Standardise, so that all columns are penalised equally.
    path = lk.logistic_path(X, y, Cs=np.geomspace(0.004, 30, 80))
    search = lk.LogisticRegressionCV(Cs=path.Cs, l1_ratios=[1]).fit(X, y)
    fold_losses = -search.scores_[:, 0]
    print(f"Best C {search.C_:.3g}")
    print(f"Columns kept {np.count_nonzero(search.coef_)} of {X.shape[1]}")
    print(f"Held-out log-loss {fold_losses.mean(axis=0).min():.3f}")

    figure, (path_axes, loss_axes) = plt.subplots(2, sharex=True, figsize=(8, 7))
    coef = path.coef[:, 0]
    path_axes.semilogx(path.Cs, coef, color="lightgrey")
    for column in np.argsort(-np.abs(search.coef_[0]))[:HIGHLIGHTED_COLUMN_COUNT]:
        path_axes.semilogx(path.Cs, coef[:, column], label=search.coef_names_[column])
    path_axes.set(ylabel="coefficient", title="The lasso path")
    path_axes.legend()
    standard_errors = fold_losses.std(axis=0, ddof=1) / np.sqrt(len(fold_losses))
    loss_axes.errorbar(path.Cs, fold_losses.mean(axis=0), standard_errors, ecolor="lightgrey")
    loss_axes.set(
        xlabel="C", ylabel="held-out log-loss", title="Five folds: mean and standard error"
    )
    for axes in (path_axes, loss_axes):
        axes.axvline(search.C_, color="black", linestyle=":")
    save_figure(figure, arguments.plots, "lasso_path")


if __name__ == "__main__":
    main()
