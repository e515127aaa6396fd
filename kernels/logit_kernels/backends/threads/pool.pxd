ctypedef void (*ChunkFunction)(void *context, int chunk, int worker) noexcept nogil

cdef enum:
    MAX_CHUNKS = 64

cdef int count_threads() noexcept nogil
cdef void run_parallel(ChunkFunction run, void *context, int chunk_count, int thread_count) noexcept nogil
