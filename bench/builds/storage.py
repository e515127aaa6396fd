"""Creating builds: from a commit, or as a copy of the package that this process imports."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import logit_kernels as lk

from ..data import BenchError

PACKAGE_NAME = lk.__name__


def run_command(*command: str | Path, **environment: str) -> str:
    """Return the command's output, or raise BenchError with the end of its error output."""
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if process.returncode != 0:
        cause = "\n".join(process.stderr.strip().splitlines()[-30:])
        raise BenchError(f"`{' '.join(map(str, command))}` failed: {cause}")
    return process.stdout.strip()


def resolve_commit(repository: Path, revision: str) -> str:
    return run_command("git", "-C", repository, "rev-parse", "--verify", f"{revision}^{{commit}}")


def get_installed_build() -> Path:
    return Path(lk.__file__).parents[1]


@contextmanager
def _replace_directory(directory: Path) -> Iterator[Path]:
    """Yield a path that replaces `directory` on success, so that no partial build is ever used."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        new_directory = Path(temporary_directory, "new")
        yield new_directory
        if directory.exists():
            directory.rename(Path(temporary_directory, "old"))
        new_directory.rename(directory)


def copy_installed_build(directory: Path) -> Path:
    """Replace `directory` with a copy. Modification times are kept, so Numba's cache is valid."""
    with _replace_directory(directory) as new_directory:
        shutil.copytree(get_installed_build() / PACKAGE_NAME, new_directory / PACKAGE_NAME)
    return directory


def build_commit(repository: Path, revision: str, cache_directory: Path) -> Path:
    """Return a build of `revision` for this interpreter and CPU, compiling it only once."""
    commit = resolve_commit(repository, revision)
    platform = f"{sysconfig.get_config_var('SOABI')}-{lk.get_config()['instruction_set']}"
    directory = cache_directory / f"{commit[:12]}-{platform}"
    if directory.exists():
        return directory
    print(f"Compiling {commit[:7]}. It takes a minute or two.", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = Path(temporary_directory, "source.zip")
        run_command("git", "-C", repository, "archive", "--output", archive, commit)
        pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
        # A chosen instruction set need not be the CPU's widest, which is all that "native" builds.
        build_mode = "all" if os.environ.get("LOGIT_KERNELS_ISA") else "native"
        run_command(*pip_wheel, "-w", temporary_directory, archive, LOGIT_KERNELS_BUILD=build_mode)
        (wheel_path,) = Path(temporary_directory).glob("*.whl")
        with zipfile.ZipFile(wheel_path) as wheel, _replace_directory(directory) as new_directory:
            # The wheel's own benchmark is left out, so that both sides run the same benchmark.
            members = [name for name in wheel.namelist() if name.startswith(f"{PACKAGE_NAME}/")]
            wheel.extractall(new_directory, members)
    return directory
