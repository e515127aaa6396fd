"""The one thread pool, and the limits that it obeys."""

from . import limits
from .pool import get_thread_count, limit_this_thread

__all__ = ["get_thread_count", "limit_this_thread"]

limits.apply_limits()
