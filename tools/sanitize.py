"""Build copies of the package with GCC's sanitizers, and run tests on them.

Usage: sanitize.py [address] [thread]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[1]
KERNEL_TESTS = ["backends/test_equivalence.py", "api/test_packed.py", "api/test_stacks.py"]
SOLVER_TESTS = [
    "solvers/test_path.py",
    "estimators/test_categories.py",
    "estimators/test_constraints.py",
]
# Each value is the argument of -fsanitize, and the runtime library to preload.
SANITIZERS = {
    "address": ("address,undefined -fno-sanitize-recover=all", "libasan.so"),
    "thread": ("thread", "libtsan.so"),
}


def read_output(*command: str, **settings: object) -> str:
    return subprocess.check_output(command, text=True, **settings).strip()  # type: ignore[call-overload]


def run_sanitizer(name: str) -> None:
    checks, runtime = SANITIZERS[name]
    build_directory = PROJECT_DIRECTORY / "build" / name
    shutil.copytree(
        PROJECT_DIRECTORY / "kernels",
        build_directory / "kernels",
        ignore=shutil.ignore_patterns("*.so"),
        dirs_exist_ok=True,
    )
    shutil.copytree(PROJECT_DIRECTORY / "bench", build_directory / "bench", dirs_exist_ok=True)
    for file_name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy2(PROJECT_DIRECTORY / file_name, build_directory)
    print(f"Compiling with -fsanitize={checks}. It takes some minutes.", flush=True)
    build_environment = {"CFLAGS": f"-fsanitize={checks}", "CC": "gcc"}
    if name == "thread":
        build_environment["LOGIT_KERNELS_BUILD"] = "native"
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=build_directory, env=os.environ | build_environment, check=True)

    environment = os.environ | {
        "PYTHONPATH": str(build_directory / "kernels"),
        "PYTHONMALLOC": "malloc",
        "LD_PRELOAD": " ".join(
            read_output("gcc", f"-print-file-name={library}")
            for library in (runtime, "libstdc++.so")
        ),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free all of its memory at exit.
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",  # OpenBLAS's threads are not instrumented.
        "OMP_NUM_THREADS": "3",
    }
    # The sanitizers need address randomisation disabled.
    python = ["setarch", "-R", sys.executable]
    script = "import logit_kernels as lk; print(lk.__file__, *lk.get_config()['instruction_sets'])"
    location, *instruction_sets = read_output(*python, "-c", script, env=environment).split()
    assert Path(location).is_relative_to(build_directory)
    if name == "thread":
        subprocess.run(
            [*python, "-m", "support.contention"],
            cwd=PROJECT_DIRECTORY / "tests",
            env=environment,
            check=True,
        )
        return
    pytest = [*python, "-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider"]
    runs = [
        (instruction_set, ["-k", "cython", *KERNEL_TESTS]) for instruction_set in instruction_sets
    ]
    runs.append((instruction_sets[-1], ["-k", "not numba and not dask", *SOLVER_TESTS]))
    for instruction_set, tests in runs:
        test_environment = environment | {"LOGIT_KERNELS_ISA": instruction_set}
        subprocess.run(
            [*pytest, *tests], cwd=PROJECT_DIRECTORY / "tests", env=test_environment, check=True
        )


if __name__ == "__main__":
    try:
        for name in sys.argv[1:] or SANITIZERS:
            run_sanitizer(name)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
