"""Builds the extensions. Everything else is in pyproject.toml.

LOGIT_KERNELS_BUILD=native compiles only this CPU's widest instruction set, and =none nothing.
=test adds an emulated AVX-512 build, with which any CPU can test the 64-byte logic.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("kernels/logit_kernels")
BACKENDS = PACKAGE / "backends"
GENERATED = Path("build/cython")
CONSTANTS = runpy.run_path(str(BACKENDS / "polynomials.py"))["CONSTANTS"]
TUNING = runpy.run_path(str(PACKAGE / "tuning.py"))
BUILD = os.environ.get("LOGIT_KERNELS_BUILD", "all")
MEMORYVIEWS = "logit_kernels._memoryviews"  # Cython's own code for them, compiled once

# A sanitizer's checks would take the optimiser many minutes.
IS_CHECKED = "-fsanitize" in os.environ.get("CFLAGS", "")
KERNEL_LEVEL, PLAIN_LEVEL = ("-O1", "-O0") if IS_CHECKED else ("-O3", "-O2")
# No -ffast-math and no -march=native: one changes the whole process, the other ties it to a CPU.
FLAGS = [KERNEL_LEVEL, "-g0", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
# Without these, an edit anywhere moves the short sparse loops, and changes their speed by 10%.
ALIGNMENT_FLAGS = ["-falign-functions=64", "-falign-loops=32"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512"]
INSTRUCTION_SETS = {"baseline": (16, []), "avx2": (32, AVX2), "avx512": (64, AVX512)}
# The emulated build's speed does not matter, and full optimisation would take minutes.
EMULATED_SETS = {"avx512_emulated": (64, ["-O1", "-Wno-psabi"])}


def detect_instruction_sets() -> list[str]:
    """Those that the compiler's target has. Asking also shows whether there is a compiler."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    is_native = BUILD == "native" and sysconfig.get_platform().endswith("x86_64")
    command = [*compiler, *["-march=native"] * is_native, "-dM", "-E", "-x", "c", os.devnull]
    try:
        macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:
        sys.exit(
            f"Building needs GCC or Clang, but {compiler[0]} did not run: install one, or set CC."
        )
    if "__x86_64__" not in macros:
        return ["baseline"]
    if not is_native:
        return list(INSTRUCTION_SETS)
    return [
        "avx512" if "__AVX512VL__" in macros else "avx2" if "__AVX2__" in macros else "baseline"
    ]


def get_tuning_macros(*sources: Path) -> list[tuple[str, str]]:
    """The constants of tuning.py that these sources name, as macros."""
    words = set(re.findall(r"[A-Z_]+", "".join(path.read_text("utf-8") for path in sources)))
    return [(name, str(value)) for name, value in TUNING.items() if name in words]


def create_extension(path: Path, depends: tuple[Path, ...] = (), **options: list[str]) -> Extension:
    macros = get_tuning_macros(path, *(each for each in depends if each.suffix == ".pxd"))
    return Extension(
        ".".join(path.relative_to("kernels").with_suffix("").parts),
        [str(path)],
        include_dirs=[numpy.get_include(), str(path.parent)],
        # setuptools does not notice a change of flags, so this file is a dependency too.
        depends=["setup.py", *map(str, depends), *[str(PACKAGE / "tuning.py")] * bool(macros)],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), *macros],
        extra_compile_args=list(FLAGS),
        **options,
    )


def create_backend_extension(source: Extension, instruction_set: str, dtype: str) -> Extension:
    """The Cython backend's one source, for one vector width and precision."""
    name = f"{instruction_set}_{dtype}"
    wrapper = GENERATED / f"{name}.c"  # each build needs an object file of its own
    if not wrapper.exists():
        wrapper.write_text(f'#define PyInit_build PyInit_{name}\n#include "{source.sources[0]}"\n')
    vector_bytes, flags = (INSTRUCTION_SETS | EMULATED_SETS)[instruction_set]
    macros = {
        "VECTOR_BYTES": vector_bytes,
        "IS_FLOAT32": int(dtype == "float32"),
        "IS_EMULATED": int(instruction_set in EMULATED_SETS),
        "CYTHON_INLINE": "inline __attribute__((always_inline))",
    }
    for constant, values in CONSTANTS[dtype].items():
        macros[f"{constant}_VALUES"] = ",".join(map(repr, values))
    return Extension(
        f"logit_kernels.backends.cython.{name}",
        [str(wrapper)],
        include_dirs=[".", *source.include_dirs],
        depends=[*source.sources, *source.depends],
        define_macros=[(macro, str(value)) for macro, value in macros.items()]
        + source.define_macros,
        # GCC's induction-variable pass spills the products' many pointers. Clang ignores this.
        extra_compile_args=[*FLAGS, *flags, *ALIGNMENT_FLAGS, "-fno-ivopts"],
    )


def remove_shadowing_extensions() -> None:
    """Delete each compiled module that has a .py source, since Python would import it instead.

    A build of another commit can leave such files in the source tree and in build/.
    """
    for root in (Path("kernels"), *Path("build").glob("lib.*")):
        for library in root.rglob("*.so"):
            module_path = library.relative_to(root).with_name(
                library.name.partition(".")[0] + ".py"
            )
            if (Path("kernels") / module_path).exists():
                library.unlink()


def create_extensions() -> list[Extension]:
    remove_shadowing_extensions()
    names = detect_instruction_sets() + (list(EMULATED_SETS) if BUILD == "test" else [])
    GENERATED.mkdir(parents=True, exist_ok=True)
    modules = [
        create_extension(
            BACKENDS / "cython/build.pyx",
            (
                BACKENDS / "cython/simd/vectors.h",
                BACKENDS / "polynomials.py",
                BACKENDS / "cython/tuning.pxd",
            ),
        ),
        create_extension(PACKAGE / "solvers/l1/descent.pyx"),
        create_extension(BACKENDS / "packed.pyx"),
        *map(create_extension, sorted(PACKAGE.glob("*/*loops.pyx"))),
        Extension(
            MEMORYVIEWS,
            [str(GENERATED / "_memoryviews.c")],
            extra_compile_args=[PLAIN_LEVEL, "-g0"],
        ),
        create_extension(BACKENDS / "cython/driver.pyx"),
        create_extension(
            BACKENDS / "threads/pool.pyx",
            (BACKENDS / "threads/threads.h",),
            extra_link_args=["-pthread"],
        ),
        create_extension(BACKENDS / "threads/blas.pyx"),
        create_extension(PACKAGE / "_fastpath.pyx"),
        create_extension(PACKAGE / "_block_fastpath.pyx"),
        create_extension(PACKAGE / "_ufuncs.pyx"),
    ]
    directives = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}
    backend, *others = cythonize(
        modules,
        build_dir=str(GENERATED),
        include_path=["kernels"],
        nthreads=os.cpu_count() if sys.platform == "linux" else 0,
        quiet=True,
        shared_utility_qualified_name=MEMORYVIEWS,
        compiler_directives=directives | {"freethreading_compatible": True},
    )
    return [
        create_backend_extension(backend, name, dtype) for name in names for dtype in CONSTANTS
    ] + others


if __name__ == "__main__":
    setup(
        options={"build_ext": {"parallel": os.cpu_count()}},
        ext_modules=[] if BUILD == "none" else create_extensions(),
    )
