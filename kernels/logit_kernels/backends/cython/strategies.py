"""How a pass brings the rows of a C-order matrix from memory, and which way suits each CPU.

The choice comes from this table and never from timing, so a machine's results do not vary.
"""

from typing import NamedTuple

from ... import tuning


class Strategy(NamedTuple):
    """The fields of `Strategy` in task.pxd.

    Past the cache, a pass prefetches the next block in software if its rows have at most the limit
    for that kind of pass. It leaves longer rows to the hardware prefetcher, which needs them to be
    read in order, or as four streams from the quarters of a long block.
    """

    max_scored_row_bytes: int  # This limit is for a pass with one product.
    max_summed_row_bytes: int  # This one is for a pass with both.
    reads_in_order: bool
    reads_quarters: bool


STRATEGIES = {
    "software": Strategy(tuning.STREAM_ROW_BYTES, tuning.STREAM_ROW_BYTES, False, False),
    "hardware": Strategy(0, 0, reads_in_order=True, reads_quarters=False),
    "quarters": Strategy(0, tuning.STREAM_ROW_BYTES, reads_in_order=False, reads_quarters=True),
}

# The keys are CPUID's vendor and family, and whether the CPU has AVX-512.
MEASURED_CPUS = {
    ("AuthenticAMD", 0x19, False): "quarters",  # Zen 3
    ("AuthenticAMD", 0x19, True): "hardware",  # Zen 4
    ("AuthenticAMD", 0x1A, True): "software",  # Zen 5
}


def choose_strategy(vendor: str, family: int, has_avx512: bool) -> str:
    """Return the name of the CPU's strategy. An unmeasured one gets that of Zen 3 or Zen 4."""
    default = "hardware" if has_avx512 else "quarters"
    return MEASURED_CPUS.get((vendor, family, has_avx512), default)
