import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", params=["python", "numpy", "numba", "cython"])
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=["numba", "cython"])
def compiled(request):
    return request.param


@pytest.fixture(scope="session", params=["float64", "float32"])
def dtype(request):
    return request.param
