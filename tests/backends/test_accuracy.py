"""The documented error bounds of single rows and of long sums, and non-finite values."""

import mpmath
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.double_double import as_double_double
from support.helpers import (
    LAYOUTS,
    SUM_TOLERANCE,
    assert_matches_reference,
    assert_within,
    compute_exact_link,
    compute_reference,
    generate_arrays,
)

import logit_kernels as lk


def generate_scores(dtype, count):
    """Return scores of all magnitudes, mostly near 0, underflow and exp's reduction boundaries."""
    rng = np.random.default_rng(0)
    info = np.finfo(dtype)
    underflow_score = -np.log(float(info.tiny))
    reduction_boundaries = (np.arange(0, 2 * underflow_score / np.log(2)) * np.log(2) / 2).astype(
        dtype
    )
    magnitudes = [
        rng.uniform(0, 4, count),
        rng.uniform(0, 40, count),
        rng.uniform(0, underflow_score + 40, count),
        rng.uniform(underflow_score - 1, underflow_score + 1, count // 10),
        np.exp(rng.uniform(-underflow_score, underflow_score, count // 4)),
        reduction_boundaries,
        np.nextafter(reduction_boundaries, inf),
        [0, info.smallest_subnormal, info.tiny, info.eps, info.max / 2, info.max],
    ]
    magnitudes = np.concatenate(magnitudes).astype(dtype)
    return rng.permutation(np.concatenate([magnitudes, -magnitudes]))


def assert_within_ulps(actual, exact, limit, dtype):
    info = np.finfo(dtype)
    assert actual.shape == exact.shape
    exponent = np.frexp(np.maximum(abs(exact.high), info.tiny))[1]
    ulps = abs((actual - exact).high) / np.ldexp(float(info.eps), exponent - 1)
    ulps[(abs(exact.high) < info.tiny) & (actual == 0)] = 0
    worst_index = np.argmax(ulps - limit)
    is_within_limit = bool(np.all(ulps <= limit))
    assert is_within_limit, (
        f"{ulps.flat[worst_index]:.2f} ULP at a result of {exact.high.flat[worst_index]}"
    )


@pytest.fixture(params=["dense", "sparse"])
def compute_row_results(request, backend):
    """A function that returns each row's probabilities, loss and residuals at the scores `z`.

    X is an identity matrix and the coefficients are `z`, so the gradient lists the residuals.
    """

    def call_functions(X, z, y, weights):
        options = {"sample_weight": weights, "backend": backend}
        return (
            lk.score(X, z.T, backend=backend),
            lk.log_loss(X, y, z.T, reduction="none", **options),
            lk.gradient(X, y, z.T, reduction="sum", **options).T,
        )

    def compute_results(z, y, weights=None):
        if request.param == "sparse":
            return call_functions(
                sparse.eye_array(len(z), dtype=z.dtype, format="csr"), z, y, weights
            )
        # With an infinite score, 0 * inf would make the other rows of its batch NaN.
        batch_size = 1 if backend == "python" or not np.isfinite(z).all() else 67
        parts = []
        for start in range(0, len(z), batch_size):
            rows = slice(start, start + batch_size)
            X = np.eye(len(z[rows]), dtype=z.dtype)
            parts.append(
                call_functions(X, z[rows], y[rows], None if weights is None else weights[rows])
            )
        return tuple(np.concatenate(values) for values in zip(*parts, strict=True))

    return compute_results


def convert_to_mpmath(value):
    return mpmath.mpf(float(value.high)) + float(value.low)


def test_the_reference_is_more_precise_than_float64():
    z = generate_scores("float64", 40)
    z = z[abs(z) < 700][::10]
    with mpmath.workdps(50):
        for value, *results in zip(z, *compute_exact_link(z, np.ones(len(z)))[:3], strict=True):
            e = mpmath.exp(-mpmath.mpf(value))
            for actual, expected in zip(
                results, (1 / (1 + e), mpmath.log1p(e), -e / (1 + e)), strict=True
            ):
                assert abs(convert_to_mpmath(actual) / expected - 1) < 1e-18


def test_the_softmax_reference_is_more_precise_than_float64():
    z = np.random.default_rng(0).normal(size=(40, 5)) * np.geomspace(0.01, 100, 40)[:, None]
    p, losses, residuals, _ = compute_exact_link(z, np.zeros(40))
    with mpmath.workdps(300):
        for row, scores in enumerate(z):
            terms = [mpmath.exp(score) for score in scores]
            expected = terms[0] / sum(terms)
            assert abs(convert_to_mpmath(p[row, 0]) / expected - 1) < 1e-18
            assert abs(convert_to_mpmath(losses[row]) / -mpmath.log(expected) - 1) < 1e-18
            assert abs(convert_to_mpmath(residuals[row, 0]) / (expected - 1) - 1) < 1e-18


def test_the_reference_product_is_more_precise_than_float64():
    rng = np.random.default_rng(0)
    scales = 10 ** rng.uniform(-30, 30, 500)
    X, w = rng.normal(size=(6, 500)) * scales, rng.normal(size=(500, 2)) / scales[:, None]
    product = as_double_double(X) @ w
    with mpmath.workdps(50):
        for row, column in np.ndindex(product.shape):
            error = convert_to_mpmath(product[row, column]) - mpmath.fdot(X[row], w[:, column])
            assert abs(error) < 1e-19 * abs(X[row] * w[:, column]).max()


def test_sigmoid_is_within_4_ulp(backend, dtype):
    z = generate_scores(dtype, 5_000 if backend == "python" else 60_000)
    exact = compute_exact_link(z, 0)[0]
    assert_within_ulps(lk.sigmoid(z, backend=backend), exact, 4, dtype)
    assert_within_ulps(lk.score(z[:, None], np.ones(1, dtype), backend=backend), exact, 4, dtype)
    scalars = [lk.sigmoid(value, backend=backend) for value in z[:2000]]
    assert_within_ulps(np.array(scalars), exact[:2000], 4, dtype)


@pytest.mark.parametrize("weighted", [False, True])
def test_binary_rows_are_within_8_ulp(backend, compute_row_results, dtype, weighted):
    z = generate_scores(dtype, 300 if backend == "python" else 20_000)
    rng = np.random.default_rng(1)
    y = rng.integers(2, size=len(z))
    weights = rng.uniform(0.1, 1, len(z)).astype(dtype) if weighted else None
    p, loss, residual, _ = compute_exact_link(z, y)
    if weighted:
        loss = loss * weights
        residual = residual * weights
    actual = compute_row_results(z, y, weights)
    for values, exact, limit in zip(actual, (p, loss, residual), (4, 8, 8), strict=True):
        assert_within_ulps(values, exact, limit, dtype)

    # reduction="sum" uses other code than "none", so test it on one row at a time.
    one = np.ones(1, dtype)
    sums = []
    options = {"intercept": 0, "reduction": "sum", "backend": backend}
    for i in range(600):
        weight = weights[[i]] if weighted else None
        sums.append(
            lk.loss_and_gradient(z[[i], None], y[[i]], one, sample_weight=weight, **options)
        )
    assert_within_ulps(np.array([value for value, _ in sums]), loss[:600], 8, dtype)
    assert_within_ulps(np.array([gradient[1] for _, gradient in sums]), residual[:600], 8, dtype)


@pytest.mark.parametrize("classes", [2, 3, 10, 17])
@pytest.mark.parametrize("weighted", [False, True])
def test_softmax_rows_are_within_their_ulp_limits(
    backend, compute_row_results, dtype, classes, weighted
):
    rng = np.random.default_rng(2)
    row_count = 200 if backend == "python" else 4000
    scale = rng.choice([0.01, 1, 5, 30, 300], (row_count, 1))
    centre = rng.choice([0, -900], (row_count, 1))
    z = (rng.normal(size=(row_count, classes)) * scale + centre).astype(dtype)
    y = np.where(
        rng.random(row_count) < 0.5, z.argmax(axis=1), rng.integers(classes, size=row_count)
    )
    weights = rng.uniform(0.1, 1, row_count).astype(dtype) if weighted else None
    p, loss, residual, _ = compute_exact_link(z, y)
    if weighted:
        loss = loss * weights
        residual = residual * weights[:, None]
    gaps = z.max(axis=1, keepdims=True) - z.astype(float)
    # The most probable class's loss and residual are sums of the other classes' terms.
    second_gaps = np.sort(gaps, axis=1)[:, 1:2]
    actual = compute_row_results(z, y, weights)
    assert_within_ulps(actual[0], p, 4 + gaps, dtype)
    assert_within_ulps(actual[1], loss, 8 + second_gaps[:, 0], dtype)
    assert_within_ulps(actual[2], residual, 8 + np.maximum(gaps, second_gaps), dtype)


@pytest.mark.parametrize("classes", [17, 100, 1000])
def test_softmax_is_within_its_ulp_limit_with_many_equal_classes(backend, dtype, classes):
    z = np.zeros((50, classes), dtype)
    z[:, 0] = np.linspace(-2, 2, 50)
    w = np.zeros((classes, 1), dtype)
    w[0] = 1
    gaps = z.max(axis=1, keepdims=True) - z
    assert_within_ulps(
        lk.score(z[:, :1], w, backend=backend), compute_exact_link(z, [0] * 50)[0], 4 + gaps, dtype
    )


@pytest.mark.filterwarnings("error")
def test_known_values(backend):
    objective = lk.Objective([[1.0]], [1], backend=backend)
    assert (objective.loss([-800]), objective.gradient([-800]), objective.hessian([-800])) == (
        800,
        -1,
        0,
    )
    assert objective.hessp([-800], [1]) == 0
    assert_allclose(
        [objective.loss([40]), *objective.gradient([40])], [4.248354e-18, -4.248354e-18], rtol=2e-7
    )
    loss = lk.log_loss(np.float32([[30]]), [1], np.float32([1]), backend=backend)
    assert_allclose(loss, 9.357623e-14, rtol=1e-6)
    assert_allclose(lk.sigmoid(np.float32(-17), backend=backend), 4.139938e-8, rtol=5e-7)
    p = lk.score([1], [[-900], [-901], [-902]], backend=backend)
    assert_allclose(p, [0.665241, 0.244728, 0.090031], atol=5e-7)


@pytest.mark.parametrize("weighted", [False, True])
def test_infinite_scores_give_the_limits(backend, compute_row_results, dtype, weighted):
    z = np.array([-inf, inf, -inf, inf], dtype)
    y = np.array([0, 1, 1, 0])
    weights = np.ones(4, dtype) if weighted else None
    assert_array_equal(lk.sigmoid(z, backend=backend), [0, 1, 0, 1])
    limits = [[0, 1, 0, 1], [0, 0, inf, inf], [0, 0, -1, 1]]
    assert_array_equal(compute_row_results(z, y, weights), limits)
    options = {"sample_weight": weights[:2] if weighted else None, "backend": backend}
    assert lk.log_loss(z[:2, None], y[:2], np.ones(1, dtype), **options) == 0
    assert lk.log_loss(z[2:, None], y[2:], np.ones(1, dtype), **options) == inf

    z = np.array([[inf, 0, 1], [inf, 0, -inf], [0, -inf, 0], [0, -inf, 0]], dtype)
    p, losses, residuals = compute_row_results(z, [0, 1, 0, 1], weights)
    assert_array_equal(p, [[1, 0, 0], [1, 0, 0], [0.5, 0, 0.5], [0.5, 0, 0.5]])
    assert_allclose(losses, [0, inf, np.log(2), inf], rtol=SUM_TOLERANCE[dtype])
    assert_array_equal(residuals, [[0, 0, 0], [1, -1, 0], [-0.5, 0, 0.5], [0.5, -1, 0.5]])


def test_nan_scores_affect_only_their_own_rows(backend, compute_row_results, dtype):
    for position in range(35):
        z = np.zeros(35, dtype)
        z[position] = -nan if position % 2 else nan
        for values in (lk.sigmoid(z, backend=backend), *compute_row_results(z, np.arange(35) % 2)):
            assert_array_equal(np.isnan(values), np.isnan(z))
    assert np.isnan(lk.sigmoid(nan, backend=backend))
    z = np.array([[nan, 0, 1], [0, nan, 1], [0, 1, nan], [inf, nan, 0], [0, 1, 2]], dtype)
    for label in range(3):
        for values in compute_row_results(z, np.full(5, label)):
            assert np.isnan(values[:4]).all() and np.isfinite(values[4]).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("nan_argument", ["X", "w"])
def test_nan_gives_nan(backend, dtype, layout, classes, nan_argument):
    for column_count, weighted in [(1, False), (3, True), (5, False), (21, True)]:
        X, y, w, b, weights = generate_arrays(37, column_count, classes, dtype)
        if nan_argument == "X":
            X[17, 0] = X[30, -1] = nan
        else:
            w.flat[-1] = nan
        is_nan_row = np.isnan(X).any(axis=1) | (nan_argument == "w")
        X = LAYOUTS[layout](X)
        options = {"sample_weight": weights if weighted else None, "backend": backend}
        p = lk.score(X, w, backend=backend).reshape(37, -1)
        assert (np.isnan(p) == is_nan_row[:, None]).all()
        assert_array_equal(np.isnan(lk.log_loss(X, y, w, reduction="none", **options)), is_nan_row)
        loss, gradient = lk.loss_and_gradient(X, y, w, intercept=b, **options)
        assert np.isnan([loss, lk.log_loss(X, y, w, **options), *gradient.flat]).all()
        objective = lk.Objective(X, y, n_classes=classes, **options)
        assert np.isnan(objective.hessian(w.ravel())).all()
        assert np.isnan(objective.hessp(w.ravel(), np.ones(w.size, dtype))).all()


@pytest.mark.parametrize("layout", ["C", "F", "csr"])
@pytest.mark.parametrize("column_count", [1, 2, 3, 5, 7, 9, 17])
def test_an_infinite_value_does_not_affect_other_rows(backend, dtype, layout, column_count):
    X, _, w, _, _ = generate_arrays(41, column_count, dtype=dtype)
    expected = lk.score(X, w, backend=backend)
    X[11, 0] = inf
    X[30, -1] = -inf
    expected[11] = w[0] > 0
    expected[30] = w[-1] < 0
    actual = lk.score(LAYOUTS[layout](X), w, backend=backend)
    assert_allclose(actual, expected, rtol=10 * SUM_TOLERANCE[dtype])


def assert_constant_sums(
    backend, dtype, to_layout, row_count, column_count, classes, weighted, seed=0
):
    """Equal terms round the same way at each addition, so a naive sum's errors accumulate."""
    rng = np.random.default_rng(seed)
    row = rng.uniform(0.1, 1, (1, column_count)).astype(dtype)
    weight = np.full(1, 0.1, dtype)
    w = np.zeros((classes, column_count) if classes else column_count, dtype)
    b = rng.uniform(-1, 1, w.shape[:-1]).astype(dtype)
    y = np.ones(1, dtype)
    exact = compute_reference(row, y, w, b, weight if weighted else None)
    X = to_layout(np.broadcast_to(row, (row_count, column_count)))
    y = np.broadcast_to(y, row_count)
    weights = np.broadcast_to(weight, row_count) if weighted else None
    reduction = "mean" if weighted else "sum"
    scale = 1 / exact.weight if weighted else row_count
    loss, gradient = lk.loss_and_gradient(
        X, y, w, intercept=b, sample_weight=weights, reduction=reduction, backend=backend
    )
    tolerance = SUM_TOLERANCE[dtype] * scale
    label = f"{row_count} x {column_count}, seed {seed}"
    assert_within(loss, scale * exact.loss, tolerance * exact.loss, f"loss, {label}")
    gradient_tolerance = tolerance * exact.gradient_size
    assert_within(gradient, scale * exact.gradient, gradient_tolerance, f"gradient, {label}")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("classes", "weighted"), [(None, False), (None, True), (3, True)])
def test_sums_of_millions_of_equal_terms(backend, dtype, layout, classes, weighted):
    row_count = {"python": 10_000, "numpy": 1_000_003}.get(backend, 2_000_003)
    assert_constant_sums(backend, dtype, LAYOUTS[layout], row_count, 2, classes, weighted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("classes", [None, 3])
def test_sums_of_equal_terms_in_any_shape(backend, dtype, layout, classes):
    shapes = [(32, 70), (255, 33), (1024, 7), (1000, 70), (5000, 1), (4096, 20), (20_000, 40)]
    for seed, shape in enumerate(shapes[:3] if backend == "python" else shapes):
        assert_constant_sums(backend, dtype, LAYOUTS[layout], *shape, classes, seed % 2, seed)


@pytest.mark.parametrize("shape", [(70_000, 40), (14_000, 200), (2000, 1500)])
def test_sums_of_equal_terms_in_data_larger_than_the_cache(compiled, dtype, shape):
    assert_constant_sums(compiled, dtype, np.ascontiguousarray, *shape, None, True)


@pytest.mark.parametrize("weighted", [False, True])
def test_sums_of_a_hundred_million_equal_terms(compiled, dtype, weighted):
    assert_constant_sums(compiled, dtype, np.asarray, 10**8, 1, None, weighted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_terms_after_a_large_one_are_kept(backend, dtype, layout):
    """Each small term is under half an ULP of the first, so a naive sum drops them all."""
    shapes = [(1024, 1), (64, 70), (1024, 70), (20_000, 2), (5000, 20)]
    for shape in shapes[:2] if backend == "python" else shapes:
        X = np.full(shape, 0.49 * np.finfo(dtype).eps, dtype)
        X[0] = 1
        y = np.zeros(len(X))
        w = np.zeros_like(X[0])
        exact = as_double_double(X).sum(axis=0).high / 2
        actual = lk.gradient(LAYOUTS[layout](X), y, w, reduction="sum", backend=backend)
        assert_within(actual, exact, SUM_TOLERANCE[dtype] * exact, shape)


@pytest.mark.parametrize("classes", [None, 3])
def test_sparse_sums_with_long_short_and_empty_columns(backend, classes):
    densities = np.array([0, 1, 0.01, 0.5, 0.15, 0.9, 0])
    X, y, w, b, weights = generate_arrays(3 * 1024 + 1, 7, classes, density=densities)
    X[1024:1536] = 0
    assert_matches_reference(backend, X, y, w, b, weights, (sparse.csr_array(X), y, w, weights))


@pytest.mark.parametrize("scale", [1e-300, 1e-44, 1e-20, 1e30, 1e300])
def test_a_mean_ignores_the_scale_of_the_weights(backend, dtype, scale):
    X, y, w, _, weights = generate_arrays(50, 3, dtype=dtype)
    exact = compute_reference(X, y, w, None, weights)
    tolerance = SUM_TOLERANCE[dtype]
    scaled = weights.astype(float) * scale
    loss, gradient = lk.loss_and_gradient(X, y, w, sample_weight=scaled, backend=backend)
    assert_within(loss * exact.weight, exact.loss, tolerance * exact.loss)
    assert_within(gradient * exact.weight, exact.gradient, tolerance * exact.gradient_size)
