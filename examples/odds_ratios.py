"""Fit synthetic loan data, print the summary, plot the odds ratios and export the model."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import create_parser, save_figure

import logit_kernels as lk

BRANCH_COUNT = 60


def generate_loans(row_count: int = 5000) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return each loan's features, whether it defaulted, and the index of its bank branch."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "debt_ratio": rng.beta(2, 5, row_count),
            "late_payments": rng.poisson(0.5, row_count),
            "home": rng.choice(["mortgage", "own", "rent"], row_count),
            "grade": pd.Categorical(rng.choice(["A", "B", "C"], row_count)),
        }
    )
    branch = rng.integers(BRANCH_COUNT, size=row_count)
    z = (
        1.5 * X.debt_ratio
        + 0.6 * X.late_payments
        + 0.4 * (X.home == "rent")
        + X.grade.cat.codes / 2
    )
    branch_effects = rng.normal(0, 0.3, BRANCH_COUNT)
    defaulted = z - 3 + branch_effects[branch] > rng.logistic(size=row_count)
    return X, np.asarray(defaulted), branch


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    X, defaulted, branch = generate_loans()
    model = lk.LogisticRegression(C=np.inf).fit(X, defaulted)
    # Loans from one branch are correlated, so cluster the standard errors by branch.
    summary = model.summary(X, defaulted, groups=branch)
    print(summary)

    table = summary.to_pandas().drop("intercept")[::-1]
    figure, axes = plt.subplots(figsize=(7, 3.5))
    axes.hlines(table.index, np.exp(table.ci_low), np.exp(table.ci_high))
    axes.semilogx(table.odds_ratio, table.index, "o")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.set(
        xlabel="odds ratio, with its 95% interval", title="Reference levels: mortgage and grade A"
    )
    save_figure(figure, arguments.plots, "odds_ratios")

    # Loading the exported model requires scikit-learn and pandas, but not logit_kernels.
    model_path = arguments.plots / "model.pickle"
    model_path.write_bytes(pickle.dumps(model.to_sklearn()))
    difference = pickle.loads(model_path.read_bytes()).predict_proba(X) - model.predict_proba(X)
    print(f"Saved {model_path}")
    print(f"Largest difference of the exported model {np.abs(difference).max():.1e}")


if __name__ == "__main__":
    main()
