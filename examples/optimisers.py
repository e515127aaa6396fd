"""Compare five optimisers on two losses and two data sets, then two models of three classes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import Array, create_parser, run_gradient_descent, save_figure
from matplotlib.axes import Axes
from scipy.optimize import approx_fprime, minimize
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import scale

import logit_kernels as lk

START = np.array([-1.0, 1.0, 0.5])  # A point holds two weights, then the intercept.
STEP_COUNT = 300
LEARNING_RATE = 2.0


def predict_probability(X: Array, theta: Array) -> Array:
    """Return the probabilities of the binary model whose weights and intercept are `theta`."""
    return lk.score(X, theta[:-1], intercept=theta[-1])


@dataclass
class SquaredLoss:
    """The mean squared error of the probabilities, with `loss` and `gradient` as in `Objective`."""

    X: Array
    y: Array

    def loss(self, theta: Array) -> float:
        return float(np.mean((predict_probability(self.X, theta) - self.y) ** 2))

    def gradient(self, theta: Array) -> Array:
        p = predict_probability(self.X, theta)
        slope = 2 * (p - self.y) * p * (1 - p) / len(p)
        return np.append(slope @ self.X, slope.sum())


@dataclass
class CallCounter:
    """A wrapper that counts the calls of an objective's `loss` and `gradient`."""

    wrapped: lk.Objective | SquaredLoss
    loss_call_count: int = 0
    gradient_call_count: int = 0

    def loss(self, theta: Array) -> float:
        self.loss_call_count += 1
        return self.wrapped.loss(theta)

    def gradient(self, theta: Array) -> Array:
        self.gradient_call_count += 1
        return self.wrapped.gradient(theta)


# Each optimiser returns its iterates as rows: START, then the point after each step.


def run_coordinate_descent(objective: CallCounter) -> Array:
    """Step along one coordinate at a time, and halve its step if neither sign lowers the loss."""
    path = [START]
    best_loss = objective.loss(START)
    coordinate_steps = np.eye(len(START))
    for iteration in range(STEP_COUNT):
        theta = path[-1]
        step = coordinate_steps[iteration % len(START)]
        for trial in (theta + step, theta - step):
            if (loss := objective.loss(trial)) < best_loss:
                theta = trial
                best_loss = loss
                break
        else:
            step /= 2  # This updates the row of coordinate_steps in place.
        path.append(theta)
    return np.array(path)


def run_finite_difference_descent(objective: CallCounter) -> Array:
    """Run gradient descent with a forward-difference approximation of the gradient."""
    return run_gradient_descent(
        lambda theta: approx_fprime(theta, objective.loss), START, LEARNING_RATE, STEP_COUNT
    )


def run_random_search(objective: CallCounter) -> Array:
    """Take a random step, and accept it if the loss decreases."""
    path = [START]
    best_loss = objective.loss(START)
    for step in np.random.default_rng(0).normal(scale=0.3, size=(STEP_COUNT, len(START))):
        loss = objective.loss(path[-1] + step)
        path.append(path[-1] + step if loss < best_loss else path[-1])
        best_loss = min(best_loss, loss)
    return np.array(path)


def run_exact_gradient_descent(objective: CallCounter) -> Array:
    """Run gradient descent with the analytic gradient."""
    return run_gradient_descent(objective.gradient, START, LEARNING_RATE, STEP_COUNT)


def run_scipy_minimize(objective: CallCounter) -> Array:
    """Run SciPy's default method, BFGS."""
    path = [START]
    minimize(
        objective.loss,
        START,
        jac=objective.gradient,
        callback=lambda theta: path.append(theta.copy()),
    )
    return np.array(path)


OPTIMISERS = {
    "coordinate descent": run_coordinate_descent,
    "finite differences": run_finite_difference_descent,
    "random search": run_random_search,
    "exact gradient": run_exact_gradient_descent,
    "scipy minimize": run_scipy_minimize,
}


def create_grid(X: Array) -> tuple[Array, Array, Array]:
    """Return the two coordinate arrays of a grid that covers `X`, and its points as rows."""
    grid_x, grid_y = np.meshgrid(*np.linspace(X.min(axis=0) - 0.3, X.max(axis=0) + 0.3, 150).T)
    return grid_x, grid_y, np.column_stack([grid_x.ravel(), grid_y.ravel()])


def plot_boundaries(axes: Axes, X: Array, y: Array, path: Array) -> None:
    """Plot the decision boundary along `path`: first dashed, then ever darker, finally green."""
    grid_x, grid_y, points = create_grid(X)
    axes.scatter(X[:, 0], X[:, 1], c=y, cmap="coolwarm", s=8)
    steps = np.unique(np.geomspace(1, len(path), 10).round().astype(int)) - 1
    for step, alpha in zip(steps, np.linspace(0.25, 1, len(steps)), strict=True):
        p = predict_probability(points, path[step]).reshape(grid_x.shape)
        axes.contour(
            grid_x,
            grid_y,
            p,
            [0.5],
            colors="k",
            alpha=alpha,
            linewidths=1,
            linestyles="-" if step else "--",
        )
    axes.contour(grid_x, grid_y, p, [0.5], colors="green", linewidths=3)
    axes.set(xticks=[], yticks=[])


def compare_optimisers(name: str, X: Array, y: Array, output_directory: Path) -> None:
    """Run every optimiser on both losses, then print and plot the results."""
    losses: dict[str, lk.Objective | SquaredLoss] = {
        "log-loss": lk.Objective(X, y, fit_intercept=True),
        "squared loss": SquaredLoss(X, y),
    }
    figure, rows = plt.subplots(2, 6, figsize=(17, 6), width_ratios=[1.6, 1, 1, 1, 1, 1])
    figure.suptitle(
        f"{name}: the loss, and the boundary from the start (dashed) to the end (green)"
    )
    for (loss_axes, *panels), (loss_name, objective) in zip(rows, losses.items(), strict=True):
        print(f"\n{name + ', ' + loss_name:<24}    loss  loss calls  gradient calls  accuracy")
        for panel, (label, optimiser) in zip(panels, OPTIMISERS.items(), strict=True):
            counter = CallCounter(objective)
            path = optimiser(counter)
            accuracy = accuracy_score(y, predict_probability(X, path[-1]) >= 0.5)
            print(
                f"  {label:<22}{objective.loss(path[-1]):8.5f}"
                f"{counter.loss_call_count:12}{counter.gradient_call_count:16}{accuracy:10.3f}"
            )
            # The exact gradient's curve is dashed because it overlaps that of finite differences.
            style = "--" if optimiser is run_exact_gradient_descent else "-"
            loss_axes.plot([objective.loss(theta) for theta in path], style, label=label)
            plot_boundaries(panel, X, y, path)
            panel.set_title(label)
        loss_axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        loss_axes.set(xlabel="step", ylabel=loss_name, xlim=(0, STEP_COUNT))
    figure.legend(*loss_axes.get_legend_handles_labels(), loc="outside lower left", ncols=5)
    save_figure(figure, output_directory, f"optimisers_{name}")


def fit_two_sigmoids(X: Array, y: Array) -> Callable[[Array], Array]:
    """Fit a sum of two sigmoids to the labels 0, 1 and 2, and return a function that predicts.

    The fit is by least squares, so it treats the classes as ordered.
    """

    def sum_sigmoids(points: Array, theta: Array) -> Array:
        return predict_probability(points, theta[:3]) + predict_probability(points, theta[3:])

    start = np.array([1.0, 0, 1, 1, 0, -1])
    theta = minimize(lambda theta: np.mean((sum_sigmoids(X, theta) - y) ** 2), start).x
    return lambda points: sum_sigmoids(points, theta).round()


def fit_softmax(X: Array, y: Array) -> Callable[[Array], np.ndarray]:
    """Fit a softmax model, which has no class order, and return a function that predicts."""
    objective = lk.Objective(X, y, fit_intercept=True, n_classes=3)
    result = minimize(objective.loss_and_gradient, np.zeros(objective.n_parameters), jac=True)
    theta = result.x.reshape(3, -1)
    return lambda points: lk.score(points, theta[:, :-1], intercept=theta[:, -1]).argmax(axis=1)


def compare_multiclass_models(output_directory: Path) -> None:
    """Compare both models on clusters whose positions do and do not follow the label order."""
    layouts = {"in order": [(-4, -1), (0, 1), (4, -1)], "out of order": [(-4, -1), (4, -1), (0, 1)]}
    fits = {"two sigmoids": fit_two_sigmoids, "softmax": fit_softmax}
    figure, rows = plt.subplots(2, 2, figsize=(10, 7))
    print("\nAccuracy on three classes")
    for panels, (layout, centres) in zip(rows, layouts.items(), strict=True):
        X, y = make_blobs(300, centers=centres, random_state=0)
        grid_x, grid_y, points = create_grid(X)
        for panel, (name, fit) in zip(panels, fits.items(), strict=True):
            predict = fit(X, y)
            title = f"{layout}, {name}: {accuracy_score(y, predict(X)):.3f}"
            print(f"  {title}")
            panel.pcolormesh(
                grid_x, grid_y, predict(points).reshape(grid_x.shape), alpha=0.25, vmin=0, vmax=2
            )
            markers = panel.scatter(X[:, 0], X[:, 1], c=y, s=16, edgecolors="black", linewidths=0.3)
            panel.legend(*markers.legend_elements(), title="class", loc="upper right")
            panel.set_title(title)
    figure.suptitle("Predicted class (shading) and accuracy")
    save_figure(figure, output_directory, "optimisers_three_classes")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    data = {
        "blobs": make_blobs(200, centers=[(-1, -1), (1, 1)], cluster_std=1.2, random_state=0),
        "moons": make_moons(200, noise=0.2, random_state=0),
    }
    for name, (X, y) in data.items():
        compare_optimisers(name, scale(X), y, arguments.plots)
    compare_multiclass_models(arguments.plots)


if __name__ == "__main__":
    main()
