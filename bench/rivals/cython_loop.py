"""The loops of typed_loops.pyx, compiled for this CPU on first use."""

import importlib.util
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path
from types import ModuleType

from ..cases import Case
from ..data import Inputs
from ..operations import Call, Skipped
from .common import convert_inputs

SOURCE_PATH = Path(__file__).with_name("typed_loops.pyx")


def _build_extension(extension_path: Path) -> None:
    if not all(map(importlib.util.find_spec, ("Cython", "setuptools"))):
        raise ModuleNotFoundError(name="Cython")
    extension_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=extension_path.parent) as directory:
        Path(directory, SOURCE_PATH.name).write_bytes(SOURCE_PATH.read_bytes())
        command = [sys.executable, "-m", "Cython.Build.Cythonize", "-i", SOURCE_PATH.name]
        if subprocess.run(command, cwd=directory, capture_output=True).returncode:
            raise Skipped("could not be compiled: it needs a C compiler")
        Path(directory, extension_path.name).replace(extension_path)


@cache
def load_extension() -> ModuleType:
    import llvmlite.binding

    machine = f"{platform.machine()}-{llvmlite.binding.get_host_cpu_name()}"
    cache_directory = Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "logit-bench"
    )
    name = SOURCE_PATH.stem + sysconfig.get_config_var("EXT_SUFFIX")
    extension_path = cache_directory / f"{machine}-{zlib.crc32(SOURCE_PATH.read_bytes()):x}" / name
    if not extension_path.exists():
        _build_extension(extension_path)
    specification = importlib.util.spec_from_file_location(SOURCE_PATH.stem, extension_path)
    assert specification is not None and specification.loader is not None
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def prepare_kernel(case: Case, inputs: Inputs, threads: int) -> Call:
    if case.layout != "C" or case.classes > 2 or inputs.weights is not None:
        raise Skipped("takes dense binary rows in C order")
    X, y, w, _ = convert_inputs(inputs)
    function = getattr(load_extension(), case.operation)
    # Selecting the specialisation here keeps the fused-type dispatch out of the timing.
    function = function["double" if w.itemsize == 8 else "float"]
    call = partial(function, *((X, w) if case.operation == "score" else (X, y, w)))
    return (lambda: call()[0]) if inputs.get_arguments(case.operation)[0].ndim == 1 else call
