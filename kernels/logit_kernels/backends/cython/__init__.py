"""The Cython backend: the widest build that this CPU can run. driver.pyx has its operations."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ..contract import Backend
from . import driver
from .strategies import STRATEGIES, choose_strategy


def _is_built(name: str) -> bool:
    return find_spec(f"{__name__}.{name}_float64") is not None


INSTRUCTION_SETS = tuple(filter(_is_built, driver.detect_instruction_sets()))
if not INSTRUCTION_SETS:
    raise ImportError("This copy of logit_kernels was built for another CPU. Run `make test`.")
BUILD_NAME = os.environ.get("LOGIT_KERNELS_ISA") or INSTRUCTION_SETS[-1]
# Only `make dev` compiles the emulated build, which has AVX-512's logic and runs on any CPU.
_is_emulated = BUILD_NAME == "avx512_emulated" and _is_built(BUILD_NAME)
if not (_is_emulated or BUILD_NAME in INSTRUCTION_SETS):
    raise ValueError(
        f"LOGIT_KERNELS_ISA is {BUILD_NAME!r}, but this CPU and build have only "
        f"{', '.join(INSTRUCTION_SETS)}. Choose one of those, or unset it."
    )
INSTRUCTION_SET = BUILD_NAME.removesuffix("_emulated")

STRATEGY = os.environ.get("LOGIT_KERNELS_STRATEGY") or choose_strategy(
    *driver.identify_cpu(), has_avx512="avx512" in driver.detect_instruction_sets()
)
if STRATEGY not in STRATEGIES:
    raise ValueError(
        f"LOGIT_KERNELS_STRATEGY is {STRATEGY!r}. Choose one of {', '.join(STRATEGIES)}, "
        "or unset it."
    )


def load_builds(name: str) -> list[ModuleType]:
    """Return the float64 and the float32 build of the instruction set `name`."""
    return [import_module(f"{__name__}.{name}_{dtype}") for dtype in ("float64", "float32")]


def create_backend(build_name: str, strategy: str) -> Backend:
    float64_build, float32_build = load_builds(build_name)
    return driver.Driver(float64_build, float32_build, STRATEGIES[strategy])


BUILDS = load_builds(BUILD_NAME)
BACKEND = create_backend(BUILD_NAME, STRATEGY)
