"""Fits and `threadpool_limits` blocks in several threads restore every limit."""

import os
import textwrap

import pytest
from support.helpers import run_code

pytestmark = pytest.mark.skipif(os.process_cpu_count() < 2, reason="needs two CPUs")

# An executor with one worker is a thread that runs each step in the order that the test gives.
PRELUDE = """
    import os, threading
    from concurrent.futures import ThreadPoolExecutor
    from threadpoolctl import ThreadpoolController, threadpool_limits
    from support.helpers import lk, generate_arrays
    from logit_kernels.backends.threads.blas import with_serial_blas

    def start_thread():
        executor = ThreadPoolExecutor(1)
        return lambda function, *arguments: executor.submit(function, *arguments).result(60)

    def enter_limits(*arguments):
        limits = threadpool_limits(*arguments).__enter__()
        return lambda: limits.__exit__(None, None, None)

    def get_pool_count():
        return lk.get_config()["threads"]

    def get_blas_counts():
        # Indexing the handle gives the C function, which reports the count that is in effect.
        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        return {
            library.dynlib[name]()
            for library in libraries
            for name in library.check_symbols
            if hasattr(library.dynlib, name)
        }

    first_thread, second_thread = start_thread(), start_thread()
"""


def run_with_two_threads(code):
    program = textwrap.dedent(PRELUDE) + textwrap.dedent(code)
    return run_code(program, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=2).splitlines()


@pytest.fixture
def shared_openblas():
    from threadpoolctl import threadpool_info

    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    if {library.get("threading_layer") for library in libraries} != {"pthreads"}:
        pytest.skip("needs an OpenBLAS with one thread count for the process")


@pytest.mark.usefixtures("shared_openblas")
def test_a_fit_does_not_depend_on_which_thread_owns_the_blas_limit():
    code = """
        X, y, *_ = generate_arrays(1500, 150)
        fit = lambda: lk.LogisticRegression().fit(X, y).coef_.tobytes()
        expected = fit()

        exit_limits = first_thread(enter_limits, 1)
        print(get_blas_counts())
        first_thread(exit_limits)
        print(get_blas_counts(), first_thread(fit) == expected)

        with threadpool_limits(2):
            print(first_thread(with_serial_blas, get_blas_counts), first_thread(fit) == expected)
            fit()
            first_thread(threadpool_limits, 1, "blas")  # The main thread is still the owner.
            print(get_blas_counts())
    """
    assert run_with_two_threads(code) == ["{1}", "{2} True", "{1} True", "{2}"]


@pytest.mark.usefixtures("shared_openblas")
def test_a_limits_block_may_overlap_a_serial_blas_call():
    code = """
        exit_limits = with_serial_blas(first_thread, enter_limits, 1)
        print(get_blas_counts())
        first_thread(exit_limits)
        print(get_blas_counts())

        exit_limits = first_thread(enter_limits, 1)
        print(with_serial_blas(lambda: first_thread(exit_limits) or get_blas_counts()))
        print(get_blas_counts())

        # SciPy loads a second library after the first serial call, and calls may be nested.
        import scipy.linalg
        print(with_serial_blas(lambda: with_serial_blas(get_blas_counts) | get_blas_counts()))
        print(get_blas_counts())
    """
    assert run_with_two_threads(code) == ["{1}", "{2}"] * 3


def test_overlapping_limits_blocks_restore_the_pool():
    code = """
        for user_api in ("openmp", None):
            exit_first = first_thread(enter_limits, 1, user_api)
            exit_second = second_thread(enter_limits, 1, user_api)
            first_thread(exit_first)
            print(second_thread(get_pool_count), end=" ")
            second_thread(exit_second)
            print(get_pool_count(), first_thread(get_pool_count), second_thread(get_pool_count))

        # A block for BLAS alone still saves and restores the pool's limit.
        exit_first = first_thread(enter_limits, 1, "openmp")
        exit_second = second_thread(enter_limits, 1, "blas")
        first_thread(exit_first)
        second_thread(exit_second)
        print(get_pool_count())

        with threadpool_limits(4, "openmp"):
            with threadpool_limits(3, "openmp"):
                exit_first = first_thread(enter_limits, 5, "openmp")
                print(get_pool_count(), end=" ")
            print(get_pool_count(), end=" ")
        print(get_pool_count(), end=" ")
        first_thread(exit_first)
        print(get_pool_count())
    """
    assert run_with_two_threads(code) == ["1 2 2 2", "1 2 2 2", "2", "3 4 5 2"]


def test_a_pool_limit_ends_with_its_thread():
    code = """
        def print_count_in_child():
            if (child := os.fork()) == 0:
                os._exit(get_pool_count())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        thread = threading.Thread(target=threadpool_limits, args=(1, "openmp"))
        thread.start()
        thread.join()
        print(get_pool_count())

        with threadpool_limits(1, "openmp"):
            print_count_in_child()
        first_thread(threadpool_limits, 1, "openmp")
        print_count_in_child()
    """
    assert run_with_two_threads(code) == ["2", "1", "2"]
