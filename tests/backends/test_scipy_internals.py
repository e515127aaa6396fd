"""The private SciPy API that `backends/scipy_internals.py` relies on.

If a test fails with a new SciPy, adapt that module.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import logit_kernels as lk
from logit_kernels.backends.contract import SparseRows

MATRIX = sparse.random_array((9, 5), density=0.5, format="csr", rng=0)
ROWS = SparseRows(MATRIX.data, MATRIX.indices, MATRIX.indptr, MATRIX.shape)


@pytest.mark.parametrize("output_shape", [(), (3,)])
def test_sparsetools_adds_row_products_to_its_output(output_shape):
    from logit_kernels.backends.scipy_internals import add_row_products

    table = np.random.default_rng(0).normal(size=(5, *output_shape))
    out = np.ones((9, *output_shape))
    add_row_products(ROWS, table, out)
    assert_allclose(out, 1 + MATRIX @ table)


@pytest.mark.parametrize("output_shape", [(), (3,)])
def test_sparsetools_accepts_an_indptr_that_starts_above_zero(output_shape):
    from logit_kernels.backends.scipy_internals import add_column_products

    factors = np.random.default_rng(0).normal(size=(9, *output_shape))
    out = np.ones((5, *output_shape))
    add_column_products(ROWS, 2, 7, factors, out)
    assert_allclose(out, 1 + MATRIX[2:7].T @ factors[2:7])


def test_no_other_module_uses_sparsetools():
    paths = Path(lk.__file__).parent.rglob("*.py")
    users = [path.name for path in paths if "_sparsetools" in path.read_text()]
    assert users == ["scipy_internals.py"]
