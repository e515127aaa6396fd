"""Sample a posterior by Hamiltonian Monte Carlo, whose run time is dominated by small calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from common import Array, create_parser, measure_seconds, plot_times, save_figure
from numba import njit
from scipy.optimize import minimize
from scipy.stats import norm

import logit_kernels as lk

TRUE_PARAMETERS = {"intercept": -0.5, "w1": 1.0, "w2": -1.5}
PRIOR_SD = 2.5
LEAPFROG_STEP_COUNT = 10
DRAW_COUNT = 4000
TIMED_DRAW_COUNT = 100


def simulate_data() -> tuple[Array, Array]:
    """Return X and y. The intercept is a column of ones, so that the prior also applies to it."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 2))])
    return X, (rng.random(200) < lk.score(X, list(TRUE_PARAMETERS.values()))).astype(float)


def create_objective(X: Array, y: Array, backend: Any = "auto") -> lk.Objective:
    """Return the negative log posterior: the summed loss plus the Gaussian prior's penalty."""
    return lk.Objective(X, y, l2=PRIOR_SD**-2, reduction="sum", backend=backend)


@njit
def evaluate_posterior(theta: Array, X: Array, y: Array) -> tuple[float, Array]:
    """Return the negative log posterior and its gradient at `theta`, in compiled code."""
    loss, gradient = lk.loss_and_gradient(X, y, theta, reduction="sum")
    return loss + (theta**2).sum() / (2 * PRIOR_SD**2), gradient + theta / PRIOR_SD**2


@njit
def sample_posterior(
    evaluate: Callable,
    data: tuple,
    theta: Array,
    mean_step_size: float,
    draw_count: int,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """Return the draws and the acceptance rate of a chain that starts at `theta`.

    `evaluate(theta, *data)` returns the negative log posterior and its gradient. Each draw calls
    it LEAPFROG_STEP_COUNT times.
    """
    draws = np.empty((draw_count, len(theta)))
    accepted_count = 0
    loss, gradient = evaluate(theta, *data)
    for index in range(draw_count):
        momentum = rng.normal(size=len(theta))
        energy = loss + (momentum**2).sum() / 2
        # Randomise the step size, because a fixed trajectory length can be periodic.
        step_size = mean_step_size * rng.uniform(0.5, 1.5)
        trial, trial_loss, trial_gradient = theta, loss, gradient
        for _ in range(LEAPFROG_STEP_COUNT):
            momentum -= step_size / 2 * trial_gradient
            trial = trial + step_size * momentum
            trial_loss, trial_gradient = evaluate(trial, *data)
            momentum -= step_size / 2 * trial_gradient
        # The Metropolis test accepts with probability min(1, exp(energy - trial_energy)).
        trial_energy = trial_loss + (momentum**2).sum() / 2
        if rng.exponential() > trial_energy - energy:
            theta, loss, gradient = trial, trial_loss, trial_gradient
            accepted_count += 1
        draws[index] = theta
    return draws, accepted_count / draw_count


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    data = simulate_data()
    objective = create_objective(*data)
    mode = minimize(objective.loss_and_gradient, np.zeros(objective.n_parameters), jac=True).x
    standard_errors = np.sqrt(np.diag(np.linalg.inv(objective.hessian(mode))))
    mean_step_size = standard_errors.min() / 3

    def run_chain(
        draw_count: int, sampler: Callable, evaluate: Callable, data: tuple
    ) -> tuple[Array, float]:
        """Run `sampler` with a fixed seed. It starts at the mode, so it needs no warm-up."""
        return sampler(evaluate, data, mode, mean_step_size, draw_count, np.random.default_rng(1))

    draws, acceptance = run_chain(DRAW_COUNT, sample_posterior, evaluate_posterior, data)
    print(f"{DRAW_COUNT} draws, acceptance rate {acceptance:.2f}")

    print("\n95% intervals  truth         sampled  inverse Hessian")
    figure, (*panels, time_axes) = plt.subplots(1, 4, figsize=(15, 4))
    for index, (name, true_value) in enumerate(TRUE_PARAMETERS.items()):
        normal = norm(mode[index], standard_errors[index])
        interval_bounds = *np.quantile(draws[:, index], [0.025, 0.975]), *normal.interval(0.95)
        print(
            "  {:<11}{:7.2f}{:9.2f}{:7.2f}{:10.2f}{:7.2f}".format(
                name, true_value, *interval_bounds
            )
        )
        grid = mode[index] + standard_errors[index] * np.linspace(-4, 4, 200)
        panels[index].hist(draws[:, index], bins=40, density=True, label="draws")
        panels[index].plot(grid, normal.pdf(grid), label="normal from the inverse Hessian")
        panels[index].axvline(true_value, color="black", linestyle="--", label="truth")
        panels[index].set(title=name, ylabel="posterior density")
        panels[index].locator_params(nbins=5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)

    print(f"\nThe first {TIMED_DRAW_COUNT} draws, from Python with each backend, and all compiled")
    variants: dict[str, tuple] = {
        backend: (sample_posterior.py_func, create_objective(*data, backend).loss_and_gradient, ())
        for backend in lk.available_backends()
    }
    variants["@njit"] = (sample_posterior, evaluate_posterior, data)
    milliseconds = {}
    for name, variant in variants.items():
        run_timed_chain = partial(run_chain, TIMED_DRAW_COUNT, *variant)
        difference = np.abs(run_timed_chain()[0] - draws[:TIMED_DRAW_COUNT]).max()
        milliseconds[name] = 1e3 * measure_seconds(run_timed_chain)
        step_microseconds = 1e3 * milliseconds[name] / TIMED_DRAW_COUNT / LEAPFROG_STEP_COUNT
        print(
            f"  {name:<8}{milliseconds[name]:8.1f} ms "
            f"{step_microseconds:7.1f} us per leapfrog step, draws differ by {difference:.1e}"
        )
    plot_times(time_axes, milliseconds, "ms", f"Time for {TIMED_DRAW_COUNT} draws")
    save_figure(figure, arguments.plots, "sampler")


if __name__ == "__main__":
    main()
