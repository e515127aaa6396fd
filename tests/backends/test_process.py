"""Threads, fork, memory use, and the effect of an import on the process."""

import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from support.helpers import BACKENDS, LAYOUTS, generate_arrays, run_code
from threadpoolctl import threadpool_limits

import logit_kernels as lk
from logit_kernels.backends.threads.quota import UNLIMITED, read_cpu_quota

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or CPU affinity")


@pytest.mark.parametrize("layout", ["C", "csr"])
@pytest.mark.parametrize("class_count", [None, 3])
def test_four_threads_get_the_serial_results(backend, layout, class_count):
    X, y, w, _, weights = generate_arrays(50 if backend == "python" else 30_000, 9, class_count)
    X = LAYOUTS[layout](X)
    objective = lk.Objective(
        X, y, l2=0.1, sample_weight=weights, n_classes=class_count, backend=backend
    )

    def compute_results(i):
        theta = w.ravel() * i / 8
        p = lk.score(X, w * i, backend=backend)
        return objective.loss_and_gradient(theta), objective.hessian(theta), p

    serial = [compute_results(i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(compute_results, [*range(8)] * 2)), serial * 2)


def test_the_gil_is_released(compiled):
    z = np.zeros(2**23)
    saw_partial_output = False
    with ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            z[:] = 0
            call = pool.submit(lk.sigmoid, z, out=z, backend=compiled)
            while not call.done():
                saw_partial_output |= len(set(z[:: 2**19].tolist())) > 1
            if saw_partial_output:
                break
    assert saw_partial_output


def test_a_forked_child_gets_the_same_result(compiled):
    code = f"""
        import os, signal, threading
        from support.helpers import lk, generate_arrays

        X, y, w, _, _ = generate_arrays(100_000, 10)
        call = lambda: lk.gradient(X, y, w, backend={compiled!r}).tobytes()
        expected = call()
        stop = threading.Event()

        def call_until_stopped():
            while not stop.is_set():
                call()

        background_thread = threading.Thread(target=call_until_stopped, daemon=True)
        for attempt in range(8):
            if attempt == 2:  # The remaining forks occur during a call.
                background_thread.start()
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                os._exit(call() != expected)
            print(os.waitpid(child, 0)[1], call() == expected)
        stop.set()
        background_thread.join()
    """
    assert run_code(code, OMP_NUM_THREADS=4).splitlines() == ["0 True"] * 8


def test_the_same_bits_at_any_thread_count(compiled):
    code = f"""
        from numpy.testing import assert_equal
        from threadpoolctl import ThreadpoolController
        from support.helpers import LAYOUTS, assert_matches_reference, lk, generate_arrays

        print(lk.get_config()["threads"])
        controller = ThreadpoolController()
        for shape, dtype in [((200_003, 3), "d"), ((20_011, 37), "f"), ((301, 2001), "d"),
                             ((569, 30), "d"), ((3000, 300), "d")]:
            X, y, w, _, weights = generate_arrays(*shape, dtype=dtype)
            for data in (X, X.copy("F"), (3 * X).astype("int8")):
                objective = lk.Objective(data, y, sample_weight=weights, backend={compiled!r})
                results = []
                for threads in (1, 2, 3, 5):
                    with controller.limit(limits=threads):
                        assert lk.get_config()["threads"] == threads
                        p = lk.score(data, w, backend={compiled!r})
                        hessian = objective.hessian(w)
                        product = objective.hessp(w, w)
                        results.append((objective.loss_and_gradient(w), product, hessian, p))
                assert_equal(results[1:], results[:-1])

        # Sparse and softmax sums may depend on the count, but must be right at an odd one.
        for layout, class_count in [("csr", None), ("csr", 3), ("C", 3)]:
            X, y, w, b, weights = generate_arrays(20_011, 30, class_count, density=0.5)
            form = LAYOUTS[layout](X), y, w, weights
            assert_matches_reference({compiled!r}, X, y, w, b, weights, form)
            repeats = (lk.gradient(*form[:3], backend={compiled!r}) for _ in range(20))
            assert len(set(gradient.tobytes() for gradient in repeats)) == 1
    """
    assert run_code(code, OMP_NUM_THREADS=5) == "5"


def test_a_dense_binary_fit_has_the_same_bits_at_any_thread_count():
    code = """
        from threadpoolctl import threadpool_limits
        from support.helpers import lk, generate_arrays

        for shape in [(569, 30), (3000, 60), (1600, 1600), (200, 3000)]:
            X, y, *_ = generate_arrays(*shape)
            X[:, 1:] += 30 * X[:, :1]
            fits = set()
            for threads in (1, 2, 8):
                with threadpool_limits(threads):
                    fits.add(lk.LogisticRegression().fit(X, y).coef_.tobytes())
            print(len(fits), end="")
    """
    assert run_code(code, OMP_NUM_THREADS=8) == "1111"


def test_a_child_forked_during_a_fit_can_fit():
    code = """
        import os, signal, threading, time
        from threadpoolctl import threadpool_info
        from support.helpers import lk, generate_arrays

        X, y, *_ = generate_arrays(300, 100)
        fit = lambda: lk.LogisticRegression().fit(X, y).coef_.tobytes()
        get_thread_counts = lambda: [library["num_threads"] for library in threadpool_info()]
        expected = fit(), get_thread_counts()
        stop = threading.Event()

        def fit_until_stopped():
            while not stop.is_set():
                fit()

        background_thread = threading.Thread(target=fit_until_stopped)
        background_thread.start()
        for attempt in range(20):
            time.sleep(0.003)
            child = os.fork()
            if child == 0:
                signal.alarm(20)
                os._exit((fit(), get_thread_counts()) != expected)
            print(os.waitpid(child, 0)[1], end="")
        stop.set()
        background_thread.join()
    """
    assert run_code(code, OMP_NUM_THREADS=2) == "0" * 20


def test_an_interrupt_does_not_change_the_blas_thread_count():
    code = """
        import signal
        from threadpoolctl import ThreadpoolController
        from support.helpers import lk, generate_arrays

        X, y, *_ = generate_arrays(500, 60)
        lk.LogisticRegression().fit(X, y)
        blas = ThreadpoolController().select(user_api="blas")
        before = blas.info()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + 2e-6 * attempt)
                for _ in range(20):
                    lk.LogisticRegression().fit(X, y)
            except KeyboardInterrupt:
                pass
            assert blas.info() == before
        print(min(library["num_threads"] for library in before))
    """
    assert int(run_code(code, OMP_NUM_THREADS=2)) == min(2, os.cpu_count())


@requires_linux
@pytest.mark.parametrize("first_import", ["sklearn.linear_model", "logit_kernels"])
@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_openmp_binding_does_not_restrict_the_workers_affinity(setting, first_import):
    code = f"""
        import os, time
        cpus = os.sched_getaffinity(0)
        import {first_import}, sklearn.linear_model
        from support.helpers import lk, np

        before = set(os.listdir("/proc/self/task"))
        lk.gradient(np.ones((10**6, 4)), np.ones(10**6), np.ones(4))
        time.sleep(0.2)
        workers = set(os.listdir("/proc/self/task")) - before
        print(all(os.sched_getaffinity(int(w)) == cpus for w in workers), len(workers) + 1)
    """
    threads = min(len(os.sched_getaffinity(0)), read_cpu_quota(), 2)
    assert run_code(code, OMP_NUM_THREADS=None, OMP_THREAD_LIMIT=2, **setting) == f"True {threads}"


def test_limits_reach_other_threads_and_joblibs_workers():
    code = """
        from joblib import Parallel, delayed, parallel_config
        from threadpoolctl import threadpool_limits
        from support.helpers import lk, generate_arrays

        get_thread_count = lambda *_: lk.get_config()["threads"]
        search = lk.LogisticRegressionCV(Cs=1, n_jobs=2, scoring=get_thread_count)
        for user_api in (None, "openmp"):
            with threadpool_limits(1, user_api):
                print(search.fit(*generate_arrays(50, 2)[:2]).scores_.max())
        with parallel_config("loky", inner_max_num_threads=1):
            print(get_thread_count(), *Parallel(2)(delayed(get_thread_count)() for _ in range(2)))
    """
    assert run_code(code, OMP_NUM_THREADS=3).split() == ["1.0", "1.0", "3", "1", "1"]
    code = "import logit_kernels as lk; print(lk.get_config()['threads'])"
    assert run_code(code, OMP_NUM_THREADS="3,1", OMP_THREAD_LIMIT=2) == "2"


def test_a_thread_limit_is_restored():
    before = lk.get_config()["threads"]
    with threadpool_limits(1):
        assert lk.get_config()["threads"] == 1
    assert lk.get_config()["threads"] == before


@requires_linux
@pytest.mark.parametrize(
    ("before_import", "after_import", "omp_num_threads", "worker_count"),
    [
        ("", "", 1, 0),
        ("", "", 3, 2),
        ("", "threadpool_limits(1)", 3, 0),
        ("pin_to_one_cpu()", "", None, 0),
        ("", "pin_to_one_cpu()", None, 0),
    ],
)
def test_limits_decide_how_many_threads_start(
    before_import, after_import, omp_num_threads, worker_count
):
    code = f"""
        import os
        from threadpoolctl import threadpool_limits

        pin_to_one_cpu = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        {before_import}
        import numpy as np
        import logit_kernels as lk
        {after_import}
        count = len(os.listdir("/proc/self/task"))
        lk.gradient(np.ones((10**6, 4)), np.ones(10**6), np.ones(4))
        print(len(os.listdir("/proc/self/task")) - count, lk.get_config()["threads"])
    """
    assert run_code(code, OMP_NUM_THREADS=omp_num_threads) == f"{worker_count} {worker_count + 1}"


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        (None, {}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": ""}, None),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        (None, {"cpu.max": "300000 100000"}, 3),
        ("0::/hidden/from/the/container", {"cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "max 100000", "a/b/cpu.max": "400000 50000"}, 8),
        ("0::/a", {"other/cpu.max": "100000 100000"}, None),
        ("0::/a:b", {"a:b/cpu.max": "100000 100000"}, 1),
        ("0::/my app", {"my app/cpu.max": "200000 100000"}, 2),
        ("4:memory:/m\n0::/a", {"m/cpu.max": "100000 100000", "a/cpu.max": "300000 100000"}, 3),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "20", "cpu,cpuacct/a/cpu.cfs_period_us": "10"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (
            "4:memory:/m\n3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "250000", "cpu/a/cpu.cfs_period_us": "100000"},
            3,
        ),
    ],
)
def test_container_quotas(tmp_path, membership, files, expected_count):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota = read_cpu_quota(str(tmp_path), str(tmp_path / "membership"))
    assert quota == (expected_count or UNLIMITED)


@requires_linux
def test_memory_does_not_grow_with_the_rows(compiled):
    code = f"""
        import re
        from pathlib import Path
        import numpy as np
        from scipy import sparse
        import logit_kernels as lk

        def read_peak_kb():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        # Nothing large is ever freed, so any temporary of one byte a row would raise the peak.
        retained = []
        for rows in (200_000, 4_000_000):
            X = np.ones((rows, 2))
            starts = np.arange(rows + 1, dtype="i")
            csr = sparse.csr_array((np.ones(rows), np.ones(rows, "i"), starts), shape=X.shape)
            forms = [X, np.ones((2, rows), "f").T, X[::-1], np.ones(X.shape, ">i2"), csr]
            y = np.ones(rows, "int8")
            weights = np.ones(rows, "f")
            retained.append((forms, y, weights))
            before = read_peak_kb()
            for data in forms:
                options = dict(sample_weight=weights, backend={compiled!r})
                lk.loss_and_gradient(data, y, np.ones(2), **options)
                lk.loss_and_gradient(data, y, np.ones((3, 2)), **options)
                lk.Objective(data, y, offset=weights, **options).gradient(np.ones(2, "f"))
        print(read_peak_kb() - before)
    """
    assert int(run_code(code, OMP_NUM_THREADS=2)) < 2000


def test_more_than_2_to_the_31_elements(compiled):
    rows, columns = 2**21 + 3, 1024
    values = np.zeros(rows, np.int8)
    values[-1] = 1
    X = np.broadcast_to(values[:, None], (rows, columns))
    y = np.broadcast_to(False, rows)
    loss, gradient = lk.loss_and_gradient(
        X, y, np.zeros(columns), intercept=0, reduction="sum", backend=compiled
    )
    assert_allclose(loss, rows * np.log(2), rtol=1e-13)
    assert gradient.tolist() == [0.5] * columns + [rows / 2]


@requires_linux
@pytest.mark.parametrize("order", "CF")
def test_offsets_past_2_to_the_31(compiled, order, tmp_path):
    """X has a few rows with a huge stride, in a sparse file that uses almost no disk space."""
    shape = (40, 2**26) if order == "C" else (2**26, 40)
    X = np.memmap(tmp_path / "X", np.float32, "w+", shape=shape, order=order)[:40, :40]
    os.unlink(tmp_path / "X")
    X[:], y, w, _, _ = generate_arrays(40, 40, dtype="float32")
    expected = lk.gradient(np.array(X), y, w, backend=compiled)
    assert_allclose(lk.gradient(X, y, w, backend=compiled), expected, atol=1e-6)


@requires_linux
def test_importing_does_not_change_the_process():
    code = """
        import os, sys
        import numpy as np

        def get_process_state():
            return len(os.listdir("/proc/self/task")), np.geterr(), dict(os.environ)

        before = get_process_state()
        import logit_kernels as lk
        assert get_process_state() == before
        lk.Objective([[1.0]], [1]).hessian([1.0]), lk.sigmoid([1.0]), lk.get_config()
        print(sorted({"numba", "scipy", "sklearn", "pandas", "dask"} & set(sys.modules)))
    """
    assert run_code(code) == "[]"


def test_subnormal_numbers_are_not_flushed_to_zero(backend):
    X, y, w, _, _ = generate_arrays(100, 3)
    lk.loss_and_gradient(X, y, w, backend=backend)
    lk.sigmoid(np.float32([-100]), backend=backend)
    small = 1e-308
    assert (small / 100).hex() != "0x0.0p+0"
    assert (np.float32([1e-38]) / 100).view(np.int32) != 0


def test_the_callers_error_state_does_not_matter(backend):
    with np.errstate(all="raise"):
        assert lk.sigmoid([-800, 800], backend=backend).tolist() == [0, 1]
        assert lk.log_loss([[800]], [0], [1], backend=backend) == 800


def test_numba_runs_without_a_writable_cache_directory():
    # The root user ignores permissions, so the read-only file system is simulated.
    code = """
        import errno, os, tempfile
        import logit_kernels as lk

        rejected_calls = []

        def raise_read_only_error(*arguments, **options):
            rejected_calls.append(arguments)
            raise OSError(errno.EROFS, "Read-only file system")

        os.makedirs = tempfile.TemporaryFile = raise_read_only_error
        print(lk.sigmoid([0.0], backend="numba"), bool(rejected_calls))
    """
    assert run_code(code) == "[0.5] True"


def test_get_config():
    config = lk.get_config()
    assert lk.available_backends() == BACKENDS
    assert config["backend"] in BACKENDS
    assert config["instruction_set"] in config["instruction_sets"]
    assert config["threads"] >= 1
    assert "openmp" not in config
    assert config["versions"]["numpy"] == np.__version__
    assert config["versions"]["logit-kernels"] == lk.__version__
    X, y, w, _, _ = generate_arrays(100, 7)
    assert_equal(lk.gradient(X, y, w), lk.gradient(X, y, w, backend=config["backend"]))
    config["versions"].clear()
    assert lk.get_config()["versions"]


def test_several_callers_on_every_kind_of_pass():
    assert run_code("from support import contention; contention.main()") == "24 kinds of call agree"


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_the_gil_stays_off():
    code = """
        import sys, logit_kernels as lk
        lk.LogisticRegression("l1").fit(lk.pack([[0], [1]]), [0, 1])
        print(sys._is_gil_enabled())
    """
    assert run_code(code) == "False"
