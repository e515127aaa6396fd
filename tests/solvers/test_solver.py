"""The true distance from the optimum, on hard problems that reach each of the solver's methods."""

import warnings
from fractions import Fraction
from operator import mul
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import linalg, sparse, special
from support.helpers import generate_arrays

import logit_kernels as lk
from logit_kernels.solvers import solver
from logit_kernels.solvers.l1 import proximal_step
from logit_kernels.solvers.solver import Method

# Each shape is the counts of rows, columns and classes, and the density, which is None if dense.
SHAPES = {
    "small": (200, 8, 2, None),
    "small3": (200, 8, 3, None),
    "tall": (30000, 20, 2, None),
    "tall3": (12000, 10, 3, None),
    "tall_sparse": (20000, 30, 2, 0.2),
    "sparse": (1500, 600, 2, 0.02),
    "classes": (800, 40, 10, None),
    "wide": (80, 400, 2, None),
    "wide3": (50, 150, 3, None),
}
FLAWS = (
    *("plain", "scales", "offsets", "correlated", "constant", "repeated", "rare_columns"),
    *("outlier6", "outlier9", "rare_labels", "sorted", "uneven", "zero_weights", "no_intercept"),
)


def generate_hard_problem(shape, flaws, seed=0):
    """Return X, y, the weights and fit_intercept. `flaws` joins names from FLAWS with a plus."""
    row_count, column_count, class_count, density = SHAPES[shape]
    rng = np.random.default_rng(seed)
    flaws = flaws.split("+")
    weights = None
    assert set(flaws) <= set(FLAWS)
    X = rng.normal(size=(row_count, column_count))
    if "correlated" in flaws:
        X = 0.03 * X + rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, column_count))
    if density:
        X *= rng.random(X.shape) < density
        X[:, :2] = rng.normal(size=(row_count, 2))
    scores = X @ rng.normal(size=(column_count, class_count))
    scores = scores / scores.std() + rng.gumbel(size=scores.shape)
    if "rare_labels" in flaws:
        scores[:, -1] -= (
            np.sort(scores[:, -1] - scores[:, :-1].max(axis=1))[-max(4, row_count // 1000)] - 1e-9
        )
    y = scores.argmax(axis=1)
    if "rare_columns" in flaws:
        for column in (5, 6):
            X[:, column] = 0
            for label in np.unique(y):  # Every class has this dummy, so it cannot separate.
                X[rng.choice(np.flatnonzero(y == label), 2), column] = 1
    for flaw, magnitude in (("outlier6", 1e6), ("outlier9", 1e9)):
        if flaw in flaws:
            X[rng.choice(row_count, 3), [0, 1, 7]] = magnitude, -magnitude, magnitude
    if "offsets" in flaws:
        shifted_count = 2 if density else column_count
        X[:, :shifted_count] += 10 ** rng.uniform(
            1, 3 if "no_intercept" in flaws else 7, shifted_count
        )
    if "scales" in flaws:
        X *= 10 ** rng.uniform(-5, 5, column_count)
    if "constant" in flaws:
        X[:, 2] = 1234.5
        X[:, 3] = 0
    if "repeated" in flaws:
        X[:, 4] = X[:, 0]
    if "sorted" in flaws:
        order = np.lexsort((X[:, 0], y))
        X, y = X[order], y[order]
    if "uneven" in flaws:
        weights = np.exp(3 * rng.normal(size=row_count))
    if "zero_weights" in flaws:
        weights = np.where(rng.random(row_count) < 0.5, 1.0 if weights is None else weights, 0.0)
    return sparse.csr_array(X) if density else X, y, weights, "no_intercept" not in flaws


class ReferenceSolver:
    """The objective on centred columns, and damped Newton with a log barrier for the L1 term.

    `mu` is the barrier's weight. With mu = 0 the objective is exact.
    """

    def __init__(self, X, y, weights, fit_intercept, C, l1_ratio):
        X = X.toarray() if sparse.issparse(X) else X
        self.centre = np.median(X, axis=0) if fit_intercept else None
        self.design = np.column_stack([X - self.centre, np.ones(len(X))]) if fit_intercept else X
        labels = np.unique(y)
        self.is_label = y[:, None] == labels
        self.output_count = 1 if len(labels) == 2 else len(labels)
        self.weights = np.ones(len(y)) if weights is None else weights
        is_penalised = np.tile(np.arange(self.design.shape[1]) < X.shape[1], self.output_count)
        self.l1 = np.where(is_penalised, l1_ratio / C, 0)
        self.l2 = np.where(is_penalised, (1 - l1_ratio) / C, 0)

    def to_point(self, model):
        """Return the parameters of `model` on the centred columns, with exact intercepts."""
        if self.centre is None:
            return model.coef_.ravel()
        intercepts = []
        for coef, intercept in zip(model.coef_, model.intercept_, strict=True):
            terms = map(mul, map(Fraction, coef), map(Fraction, self.centre), strict=True)
            intercepts.append(float(sum(terms, Fraction(intercept))))
        return np.column_stack([model.coef_, intercepts]).ravel()

    def compute_log_probabilities(self, point):
        scores = self.design @ point.reshape(self.output_count, -1).T
        if self.output_count == 1:
            return special.log_expit(scores * [-1, 1])
        return special.log_softmax(scores, axis=1)

    def compute_objective(self, point, mu=0):
        loss = -self.weights @ self.compute_log_probabilities(point)[self.is_label]
        smoothed_l1 = np.hypot(mu, self.l1 * point)
        barrier = mu * np.log1p(smoothed_l1 / mu).sum() if mu else 0
        return loss + self.l2 @ point**2 / 2 + smoothed_l1.sum() - barrier

    def compute_newton_step(self, point, mu):
        """Return the step and its Newton decrement."""
        design = self.design
        outputs = slice(-self.output_count, None)
        p = np.exp(self.compute_log_probabilities(point))
        complements = p @ (1 - np.eye(p.shape[1]))
        residuals = np.where(self.is_label, -complements, p)[:, outputs]
        p = p[:, outputs]
        complements = complements[:, outputs]
        gradient = ((self.weights * residuals.T) @ design).ravel() + self.l2 * point
        blocks = [[None] * self.output_count for _ in range(self.output_count)]
        for a, b in zip(*np.triu_indices(self.output_count), strict=True):
            factors = self.weights * p[:, a] * (complements[:, a] if a == b else -p[:, b])
            blocks[a][b] = blocks[b][a] = (design.T * factors) @ design
        hessian = np.block(blocks) + np.diag(self.l2)
        if mu:
            smoothed_l1 = np.hypot(mu, self.l1 * point)
            gradient += self.l1**2 * point / (mu + smoothed_l1)
            hessian += np.diag(self.l1**2 * mu / smoothed_l1 / (mu + smoothed_l1))
        scales = 1 / np.sqrt(hessian.diagonal() + 1e-100)
        hessian = hessian * scales * scales[:, None] + 1e-12 * np.eye(len(point))
        step = -scales * linalg.cho_solve(linalg.cho_factor(hessian), scales * gradient)
        return step, -gradient @ step

    def find_optimum(self, point, barrier_fractions):
        """Return the optimal objective. Each barrier in turn weighs that fraction of it."""
        if not self.l1.any():
            barrier_fractions = [0]
        for fraction in barrier_fractions:
            mu = fraction * self.compute_objective(point) / len(point)
            for _ in range(100):
                step, decrement = self.compute_newton_step(point, mu)
                objective = self.compute_objective(point, mu)
                if decrement < max(1e-14, fraction / 100) * objective:
                    break
                for length in 0.5 ** np.arange(60):
                    if self.compute_objective(point + length * step, mu) < objective:
                        point = point + length * step
                        break
                else:
                    break
        return self.compute_objective(point)


def fit_and_measure_gap(shape, flaws, C, l1_ratio, seed=0):
    X, y, weights, fit_intercept = generate_hard_problem(shape, flaws, seed)
    model = lk.LogisticRegression(C=C, l1_ratio=l1_ratio, fit_intercept=fit_intercept)
    model.fit(X, y, weights)
    reference = ReferenceSolver(X, y, weights, fit_intercept, C, l1_ratio)
    point = reference.to_point(model)
    # The objective is convex, so Newton's method finds the optimum from any start.
    optimum = reference.find_optimum(point, [1e-4, 1e-6, 1e-8])
    return model, reference.compute_objective(point) / optimum - 1


def assert_optimal(*case):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, gap = fit_and_measure_gap(*case)
    assert abs(gap) <= 1e-6
    assert model.dual_gap_ <= 1e-6
    return model


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("shape", ["small", "small3"])
def test_the_reference_finds_the_same_optimum_from_zero(shape, l1_ratio):
    X, y, weights, _ = generate_hard_problem(shape, "scales+offsets+uneven")
    reference = ReferenceSolver(X, y, weights, True, 1, l1_ratio)
    point = reference.to_point(lk.LogisticRegression(l1_ratio=l1_ratio).fit(X, y, weights))
    optimum = reference.find_optimum(np.zeros(len(point)), [1e-2, 1e-4, 1e-6, 1e-8])
    assert reference.compute_objective(point) == pytest.approx(optimum, rel=1e-7)


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("shape", ["small", "small3", "tall", "sparse", "classes", "wide"])
def test_an_l2_fit_is_optimal(shape, flaw):
    assert_optimal(shape, flaw, 1, 0)


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize(("shape", "l1_ratio"), [("small", 1), ("small3", 0.5), ("tall3", 1)])
def test_l1_and_elastic_net_fits_are_optimal(shape, l1_ratio, flaw):
    assert_optimal(shape, flaw, 0.3, l1_ratio)


@pytest.mark.parametrize("C", [1e-4, 1e4, np.inf])
@pytest.mark.parametrize("shape", ["small", "small3", "tall3", "tall_sparse"])
@pytest.mark.parametrize("flaws", ["scales+offsets+sorted", "correlated+constant+repeated"])
def test_a_fit_is_optimal_at_extreme_C(shape, flaws, C):
    assert_optimal(shape, flaws, C, 0)


@pytest.mark.parametrize(
    "case",
    [
        ("wide", "scales+offsets", 1e-4, 0),
        ("wide3", "correlated+uneven", 100, 0),
        ("wide", "correlated+offsets", 1, 1),
        ("wide3", "scales", 1, 0.5),
        ("sparse", "scales+offsets", 1, 1),
        ("sparse", "plain", 1e4, 0),
        ("sparse", "outlier9", 1e4, 1, 36),
        ("sparse", "repeated", 100, 1),
        ("tall_sparse", "outlier6+rare_labels", 0.01, 0, 4),
        ("sparse", "offsets+rare_labels", 1e4, 0, 1),
        ("classes", "repeated+outlier9+outlier6", 1, 1, 2),
        ("tall_sparse", "outlier9+repeated+uneven", 1, 0, 2),
        ("tall3", "outlier9+correlated", 1, 0, 1),
        ("tall_sparse", "outlier9+scales+zero_weights", 1, 0, 3),
        ("classes", "constant+outlier9+outlier6", 1, 1, 1),
        ("classes", "offsets+sorted+zero_weights", 1e-4, 0.5, 4),
        ("wide3", "no_intercept+offsets+repeated", 100, 1, 1),
        ("wide3", "rare_labels+outlier9+constant", 1e4, 1, 4),
        ("classes", "scales+offsets+constant", 1e4, 0.5, 2),
        ("classes", "uneven+correlated+outlier6", 1, 1, 4),
        ("classes", "correlated+outlier6+uneven", 1, 0, 2),
        ("classes", "rare_columns+sorted+outlier9", 1, 0, 3),
        ("tall_sparse", "no_intercept+outlier9", 1e4, 0, 3),
        ("small3", "outlier6+no_intercept+uneven", 1e4, 0.5, 2),
        ("tall3", "offsets+uneven+no_intercept", 1, 1, 4),
        ("wide3", "correlated+scales", 1, 1, 4),
        ("classes", "correlated", 1, 0.5),
        ("tall_sparse", "rare_labels+rare_columns", 1e4, 1),
        ("tall_sparse", "sorted+scales+outlier9", 1, 1, 1),
        ("wide", "outlier6+uneven+rare_columns", 100, 0.5, 3),
        ("wide", "outlier6+rare_columns", 100, 1),
        ("small3", "offsets+correlated+outlier9", 1e4, 0.5, 3),
        ("sparse", "outlier9+rare_labels+sorted", 1e4, 1),
        ("wide", "constant+rare_columns+outlier9", 100, 0.5, 2),
        ("wide3", "correlated+offsets+outlier9", 1e4, 0.5),
        ("wide", "correlated+constant+outlier6", 0.01, 0.5, 3),
        ("sparse", "zero_weights+outlier9", 1e4, 1, 3),
        ("wide3", "zero_weights+outlier9", 100, 0.5, 4),
        ("small", "correlated+offsets+outlier9", 100, 0.5, 249),
        ("wide", "correlated+offsets+outlier9", 100, 1, 304),
        ("small", "correlated+offsets+outlier9", 100, 0, 462),
        ("small", "uneven+offsets+outlier9", 1, 0, 21),
        ("small3", "correlated+offsets+outlier9", 1e4, 0, 398),
        ("small3", "repeated+offsets+outlier9", 1, 0, 224),
        ("wide", "correlated+offsets+outlier9", 1e4, 0.5, 49),
        ("wide3", "no_intercept+uneven+outlier9", 100, 1, 1),
    ],
    ids=str,
)
def test_a_fit_is_optimal_with_several_flaws(case):
    assert_optimal(*case)


@pytest.mark.parametrize(
    ("shape", "l1_ratio", "module", "name"),
    [
        ("tall", 0, solver, "_solve_sample"),
        ("wide", 0, solver, "RowSpace"),
        ("small", 1, proximal_step, "MatrixModel"),
        ("sparse", 0.5, proximal_step, "ColumnModel"),
    ],
)
def test_the_shapes_cover_each_solver_component(shape, l1_ratio, module, name, monkeypatch):
    spy = Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, spy)
    assert_optimal(shape, "plain", 1, l1_ratio)
    spy.assert_called()


@pytest.mark.parametrize(
    ("shape", "density", "l1_ratio", "method"),
    [
        ((200, 8), 1, 0, Method.NEWTON),
        ((1500, 600), 0.02, 0, Method.CG_THEN_NEWTON),
        ((500, 7000), 0.01, 0, Method.CG),
        ((80, 400), 1, 0, Method.ROW_SPACE),
        ((500, 2000), 1, 0, Method.CG_THEN_ROW_SPACE),
        ((200, 8), 1, 0.5, Method.PROXIMAL),
    ],
)
def test_the_shape_chooses_the_method(shape, density, l1_ratio, method, monkeypatch):
    chosen_methods = []
    choose_method = solver.choose_method

    def choose_and_record(*arguments):
        chosen_methods.append(choose_method(*arguments))
        return chosen_methods[-1]

    monkeypatch.setattr(solver, "choose_method", choose_and_record)
    X, y, *_ = generate_arrays(*shape, density=density)
    lk.LogisticRegression(l1_ratio=l1_ratio).fit(X if density == 1 else sparse.csr_array(X), y)
    assert chosen_methods[0] is method


@pytest.mark.parametrize("method", sorted(set(Method) - {Method.PROXIMAL}, key=str))
@pytest.mark.parametrize("flaws", ["plain", "correlated+offsets+uneven"])
def test_any_method_reaches_the_optimum_when_forced(method, flaws, monkeypatch):
    choose_method = solver.choose_method

    def choose_forced_method(problem, *arguments):
        return method if problem.data.column_count == 150 else choose_method(problem, *arguments)

    monkeypatch.setattr(solver, "choose_method", choose_forced_method)
    assert_optimal("wide3", flaws, 1, 0)


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize(("shape", "C"), [("small3", 0.05), ("wide", 0.2), ("sparse", 0.3)])
def test_zeros_are_exact(shape, C, l1_ratio):
    X, y, *_ = generate_hard_problem(shape, "plain")
    model = lk.LogisticRegression(C=C, l1_ratio=l1_ratio).fit(X, y)
    residual = model.predict_proba(X) - (y[:, None] == model.classes_)
    relative_slopes = abs(X.T @ residual).T[-len(model.coef_) :] * C / l1_ratio
    assert (relative_slopes < 0.99).any()
    assert not model.coef_[relative_slopes < 0.99].any()
    assert model.coef_[relative_slopes > 1.01].all()


def test_classes_of_one_row_do_not_slow_conjugate_gradients():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 20))
    y = (0.3 * X @ rng.normal(size=(20, 30)) + rng.gumbel(size=(3000, 30))).argmax(axis=1)
    model = lk.LogisticRegression(C=10)
    pass_count = model.fit(X, y).n_passes_
    y[:10] = 30 + np.arange(10)
    assert model.fit(X, y).n_passes_ < 4 * pass_count
