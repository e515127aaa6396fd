"""Score one small matrix with each backend, then compare the results and the run times."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from common import Array, create_parser, measure_seconds, plot_times, save_figure
from matplotlib.axes import Axes
from scipy.stats import norm

import logit_kernels as lk

# A uniform draw from [−1, 1] has variance 1/3, so the mean of five draws has variance 1/15.
MEAN_VARIANCE = 1 / 15


def plot_means(axes: Axes, means: Array) -> None:
    """Plot a histogram of `means`, and the normal density that approximates it."""
    grid = np.linspace(-1, 1, 200)
    axes.hist(means, bins=40, density=True, label=f"{len(means):,} weight vectors")
    axes.plot(grid, norm.pdf(grid, scale=MEAN_VARIANCE**0.5), label="normal, variance 1/15")
    axes.set(xlabel="mean of five weights", ylabel="density", title="Uniform weights", ylim=(0, 2))
    axes.legend()


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 5))
    weights = rng.uniform(-1, 1, (10_000, 5))
    means = weights.mean(axis=1)
    print(f"Variance of the weights' means: {means.var():.4f} (1/15 is {MEAN_VARIANCE:.4f})")

    print("\nLargest difference from the Python loops")
    w = weights[0]
    scorers = {name: partial(lk.score, X, w, backend=name) for name in lk.available_backends()}
    reference = scorers["python"]()
    for name, scorer in scorers.items():
        print(f"  {name:<8}{np.abs(scorer() - reference).max():.1e}")

    print("\nTime to score 1,000 x 5")
    microseconds = {
        name: 1e6 * measure_seconds(scorer, call_count=50) for name, scorer in scorers.items()
    }
    for name, time in microseconds.items():
        speedup = microseconds["python"] / time
        print(f"  {name:<8}{time:8.1f} us {speedup:7.1f} times the loops' speed")

    figure, (histogram_axes, time_axes) = plt.subplots(1, 2, figsize=(10, 4))
    plot_means(histogram_axes, means)
    plot_times(time_axes, microseconds, "µs", "Time to score 1,000 × 5")
    save_figure(figure, arguments.plots, "loops_and_vectors")


if __name__ == "__main__":
    main()
