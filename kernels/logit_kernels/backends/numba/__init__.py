"""The Numba backend. operations.py has its operations, and passes.py the kernels behind them.

The kernels are serial, and the shared pool runs them chunk by chunk, because Numba's own threading
layers do not survive fork or concurrent calls.
"""

from ..blockwise import Blockwise
from . import operations
from .internals import is_jit_disabled

if is_jit_disabled():
    raise RuntimeError(
        "The Numba backend is made of vector instructions, which cannot run as Python. "
        "Unset NUMBA_DISABLE_JIT, or use backend='python'."
    )

BACKEND = Blockwise(operations, is_compiled=True)
