"""Plot the sigmoid, and show that outliers move a least-squares boundary, not a logistic one."""

import matplotlib.pyplot as plt
import numpy as np
from common import Array, create_parser, save_figure
from matplotlib.axes import Axes

import logit_kernels as lk

C = 10.0  # The classes are separable, so the coefficient would diverge without a penalty.


def compare_boundaries(axes: Axes, size: Array, malignant: Array, title: str) -> None:
    """Fit logistic and linear regression, then print and plot where each prediction is 0.5."""
    X = size.reshape(-1, 1)
    model = lk.LogisticRegression(C=C).fit(X, malignant)
    w = model.coef_.item()
    b = model.intercept_.item()
    slope, line_intercept = np.polyfit(size, malignant, 1)
    boundary = -b / w
    line_boundary = (0.5 - line_intercept) / slope

    print(f"\n{title}, C = {C:g}: z = {w:.3f} * size {b:+.3f}")
    print("  size  label  linear score  probability  predicted")
    z = model.decision_function(X)
    for row in zip(size, malignant, z, lk.sigmoid(z), model.predict(X), strict=True):
        print("  {:4.0f} {:6.0f} {:13.3f} {:12.3f} {:10.0f}".format(*row))
    print(f"  logistic boundary: {boundary:.2f}")
    print(f"  least-squares boundary: {line_boundary:.2f}")

    grid = np.linspace(-1, size.max() + 1, 400)
    axes.plot(grid, lk.sigmoid(w * grid + b), label=f"logistic: boundary {boundary:.2f}")
    axes.plot(
        grid, slope * grid + line_intercept, label=f"least squares: boundary {line_boundary:.2f}"
    )
    axes.vlines([boundary, line_boundary], -0.2, 1.2, colors=["C0", "C1"], linestyles="--")
    axes.axhline(0.5, color="grey", linestyle=":")
    axes.scatter(size, malignant, color="black", zorder=3)
    axes.set(xlabel="tumour size", ylabel="malignant", title=title, ylim=(-0.5, 1.2))
    axes.legend(loc="lower right")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    figure, (sigmoid_axes, original_axes, outlier_axes) = plt.subplots(1, 3, figsize=(14, 4))

    for point in (-10, 0, 10):
        print(f"sigmoid({point}) = {lk.sigmoid(point):.6f}")
    z = np.linspace(-10, 10, 201)
    sigmoid_axes.plot(z, lk.sigmoid(z))
    sigmoid_axes.axhline(0.5, color="grey", linestyle=":")
    sigmoid_axes.set(xlabel="linear score z", ylabel="probability", title="The sigmoid")

    size = np.arange(6.0)
    malignant = np.repeat([0.0, 1.0], 3)
    compare_boundaries(original_axes, size, malignant, "Six tumours")
    compare_boundaries(
        outlier_axes, np.r_[size, 15, 20, 25], np.r_[malignant, 1, 1, 1], "With three outliers"
    )
    save_figure(figure, arguments.plots, "sigmoid_and_threshold")


if __name__ == "__main__":
    main()
