# The constants of logit_kernels/tuning.py that the builds use. setup.py defines them as macros.

cdef extern from *:
    enum:
        BLOCK_ROWS, BLOCK_BYTES, WIDE_BLOCK_BYTES, COLUMN_RUN_BYTES, TILE_BYTES
        BLOCK_ENTRIES, CACHED_BYTES, CHUNK_WORK, LINK_WORK, SUMS_BYTES
        STACK_BYTES, MANY_CLASSES, PANEL_BLOCK_BYTES, STREAMED_BYTES, IN_ORDER_BYTES, WIDE_TILE_COLUMNS
        QUARTERED_BLOCK_BYTES, QUARTERED_BLOCK_ROWS, VALUE_PREFETCH_ENTRIES, COLUMN_PREFETCH_ENTRIES

cdef enum:
    CACHE_LINE = 64
    MAX_CHUNKS = 64  # This equals the limit in threads/pool.pxd.
