"""The benchmark suite of logit-kernels: `compare` in Python, `logit-bench` in a shell."""

from .api import Run, compare

__all__ = ["Run", "compare"]
