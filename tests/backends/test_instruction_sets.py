"""The Cython builds that this CPU can run but that this process did not load."""

import pytest
from support.helpers import TESTS_DIRECTORY, run_code, run_python

import logit_kernels as lk

CONFIG = lk.get_config()
TEST_FILES = (
    "backends/test_accuracy.py",
    "backends/test_equivalence.py",
    "api/test_packed.py",
    "api/test_stacks.py",
)
OTHER_BUILDS = [name for name in CONFIG["instruction_sets"] if name != CONFIG["instruction_set"]]
if "avx512" not in CONFIG["instruction_sets"]:
    OTHER_BUILDS.append("avx512_emulated")  # `make dev` compiles it.
PRINT_INSTRUCTION_SET = "import logit_kernels as lk; print(lk.get_config()['instruction_set'])"


@pytest.mark.parametrize("name", OTHER_BUILDS)
def test_other_builds_are_as_accurate(name):
    assert run_code(PRINT_INSTRUCTION_SET, LOGIT_KERNELS_ISA=name) == name.removesuffix("_emulated")
    files = [str(TESTS_DIRECTORY / file) for file in TEST_FILES]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-k", "cython"]
    result = run_python(
        "-m", "pytest", *options, *files, LOGIT_KERNELS_ISA=name, PYTEST_ADDOPTS=None
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


@pytest.mark.parametrize("name", sorted({"baseline", "avx512"} - {CONFIG["instruction_set"]}))
def test_numba_at_other_vector_widths(name):
    """LLVM splits vectors that are too wide for this CPU, so any width can run."""
    code = f"""
        from support.helpers import LAYOUTS, assert_matches_reference, lk, generate_arrays

        lk.backends.cython.INSTRUCTION_SET = {name!r}
        for dtype, classes in [("float32", None), ("float64", 5)]:
            for shape in [(37, 3), (531, 21), (67, 70)]:
                X, y, w, b, weights = generate_arrays(*shape, classes, dtype)
                for layout in ["C", "F", "csr"] if classes else ["C", "F"]:
                    arguments = LAYOUTS[layout](X), y, w, weights
                    assert_matches_reference("numba", X, y, w, b, weights, arguments)
        print(lk.backends.numba.vectors.VECTOR_BYTES)
    """
    assert run_code(code) == {"baseline": "16", "avx512": "64"}[name]


def test_the_widest_build_is_the_default():
    assert run_code(PRINT_INSTRUCTION_SET, LOGIT_KERNELS_ISA=None) == CONFIG["instruction_sets"][-1]


def test_an_unknown_instruction_set_raises_at_import():
    result = run_python("-c", PRINT_INSTRUCTION_SET, LOGIT_KERNELS_ISA="mmx")
    assert result.returncode == 1
    assert "ValueError: LOGIT_KERNELS_ISA is 'mmx'" in result.stderr
