"""Counting the instructions of one call with Valgrind's Callgrind.

A count is independent of the machine's load, and does not show memory stalls or prefetching.
"""

import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..workers.client import Worker, WorkerError
from .cases import BuildCase
from .comparison import start_workers
from .host import COUNT_END_FUNCTION, COUNT_START_FUNCTION
from .storage import run_command

CALL_COUNTS = {"python": 3, "numpy": 100, "numba": 100, "cython": 100}
REPEATABLE_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
# Valgrind cannot run AVX-512, and presents a Haswell CPU wherever the real one has AVX2.
PINNED_INSTRUCTION_SETS = {
    "x86_64": {
        "LOGIT_KERNELS_ISA": "avx2",
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "",
        "OPENBLAS_CORETYPE": "Haswell",
    },
    "aarch64": {"NUMBA_CPU_NAME": "generic", "OPENBLAS_CORETYPE": "ARMV8"},
}


def get_skip_reason() -> str | None:
    """Return why this machine cannot count instructions, or None if it can."""
    if not (shutil.which("valgrind") and shutil.which("callgrind_control")):
        return "Instruction counts are skipped, because Valgrind is not installed."
    is_x86_without_avx2 = (
        platform.machine() == "x86_64" and "avx2" not in Path("/proc/cpuinfo").read_text()
    )
    if platform.machine() not in PINNED_INSTRUCTION_SETS or is_x86_without_avx2:
        return "Instruction counts are skipped, because they need a CPU with AVX2, or AArch64."
    return None


def _load_cases(worker: Worker, build_cases: Sequence[BuildCase]) -> list[BuildCase]:
    """Run each case once, and return those that the build supports."""
    supported_cases = []
    for build_case in build_cases:
        try:
            worker.call("load_case", build_case, 0)
        except WorkerError as error:
            if "UnsupportedCase" not in error.exception_types:
                raise
        else:
            supported_cases.append(build_case)
    return supported_cases


def count_instructions(build: Path, build_cases: Sequence[BuildCase]) -> dict[str, float]:
    """Return the instructions of one call on one thread, by the id of each supported case."""
    environment = REPEATABLE_ENVIRONMENT | PINNED_INSTRUCTION_SETS[platform.machine()]
    # This fills Numba's cache, because compiling under Valgrind would take many minutes.
    with start_workers([build], environment=environment) as (worker,):
        build_cases = _load_cases(worker, build_cases)
    counts = {}
    with tempfile.TemporaryDirectory() as output_directory:
        command = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            "--instr-atstart=no",  # Imports run several times faster without instrumentation.
            f"--zero-before={COUNT_START_FUNCTION}",
            f"--dump-before={COUNT_END_FUNCTION}",
            f"--callgrind-out-file={output_directory}/counts",
            sys.executable,
        ]
        with start_workers([build], command=command, environment=environment) as (worker,):
            _load_cases(worker, build_cases)
            run_command("callgrind_control", "--instr=on", str(worker.process.pid))
            for dump_number, build_case in enumerate(build_cases, 1):
                call_count = CALL_COUNTS[build_case.backend]
                worker.call("load_case", build_case, 0)
                worker.call("count_instructions", call_count)
                dump = Path(output_directory, f"counts.{dump_number}").read_text(errors="replace")
                (total,) = re.findall(r"^totals: (\d+)", dump, re.MULTILINE)
                counts[build_case.id] = int(total) / call_count
    return counts
