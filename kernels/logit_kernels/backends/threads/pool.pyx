# cython: cdivision=True
"""The pool of worker threads that share a caller's chunks.

An OpenMP region ends at a barrier that every thread must reach, so one thread without a core
stalls the call for a whole time slice, and libgomp hangs after fork. Here the caller waits only
for chunks that a worker has begun.

A worker increments `active_workers` and then reads `is_open`. The caller clears `is_open` and then
reads `active_workers`. Each must see the other's write, so every atomic is sequentially consistent,
on Arm too. A job's other fields are written only once it is closed and that count has been 0.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "threads.h" nogil:
    int count_allowed_cpus()
    void reserve_cpu(int cpu)
    void bind_to_reserved_cpus()
    void cpu_relax()
    int atomic_read(int *target)
    void atomic_write(int *target, int value)
    int64_t atomic_read_time "atomic_read"(int64_t *target)
    void atomic_write_time "atomic_write"(int64_t *target, int64_t value)
    int atomic_add(int *target, int amount)  # This and `atomic_swap` return the old value.
    int atomic_swap(int *target, int value)
    int thread_limit "this_thread_limit"

    ctypedef struct pthread_t: pass
    ctypedef struct pthread_mutex_t: pass
    ctypedef struct pthread_cond_t: pass
    ctypedef unsigned long pthread_key_t
    int pthread_key_create(pthread_key_t *, void (*)(void *) noexcept nogil)
    void *pthread_getspecific(pthread_key_t)
    int pthread_setspecific(pthread_key_t, void *)
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_detach(pthread_t)
    int pthread_atfork(void *, void *, void (*)() noexcept nogil)
    int pthread_mutex_init(pthread_mutex_t *, void *)
    int pthread_mutex_lock(pthread_mutex_t *)
    int pthread_mutex_unlock(pthread_mutex_t *)
    int pthread_cond_init(pthread_cond_t *, void *)
    int pthread_cond_wait(pthread_cond_t *, pthread_mutex_t *)
    int pthread_cond_broadcast(pthread_cond_t *)
    int sched_yield()

cdef extern from *:
    enum: SPIN_NS, STALL_NS  # setup.py defines these from tuning.py.

cdef enum:
    FLAG_SPACING = 16  # Each flag has its own cache line of 16 ints.
    SPINS_PER_YIELD = 200  # A waiting worker polls so many times between calls of `sched_yield`.
    STALL_BACKOFF = 8  # After a stall, calls run serially for this multiple of its duration.

cdef struct Pool:
    int job_id  # Each parallel call increments it.
    int is_open, thread_count, chunk_count
    ChunkFunction run
    void *context
    int padding[FLAG_SPACING]
    int active_workers  # This counts the workers that may be reading the job.
    int claimed[(MAX_CHUNKS + 1) * FLAG_SPACING]  # The first cache line is only padding.
    int is_in_use, worker_count, sleeping_workers
    int64_t serial_until_ns
    pthread_mutex_t mutex
    pthread_cond_t job_posted

cdef Pool pool
cdef int default_limit = 1, process_limit = 1, max_thread_count = 1
cdef bint may_oversubscribe = False

# threadpoolctl saves and restores a limit in each thread, so one shared value would be restored
# out of order. Each thread has its own request, and `process_limit` is the smallest of them.
cdef pthread_key_t request_key  # Its value is the thread's requested limit, or 0 for none.
cdef int request_counts[MAX_CHUNKS + 1]  # The number of threads that request each limit.
cdef pthread_mutex_t request_mutex


cdef int64_t read_clock_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec


cdef int count_threads() noexcept nogil:
    cdef int threads = min(atomic_read(&process_limit), max_thread_count)
    if thread_limit:
        threads = min(threads, thread_limit)
    if threads == 1 or may_oversubscribe:
        return threads
    return min(threads, count_allowed_cpus())


cdef void take_chunks(int worker) noexcept nogil:
    """Run each unclaimed chunk, beginning with the worker's share, which its cache may still hold.

    The other chunks follow in reverse order, because their own workers take them in forward order.
    """
    cdef int i, chunk
    cdef int chunk_count = pool.chunk_count
    cdef int share_start = worker * chunk_count // pool.thread_count
    cdef int share_size = (worker + 1) * chunk_count // pool.thread_count - share_start
    for i in range(chunk_count):
        if i < share_size:
            chunk = share_start + i
        else:
            chunk = (share_start + share_size - 1 - i + chunk_count) % chunk_count
        if atomic_swap(&pool.claimed[(chunk + 1) * FLAG_SPACING], 1) == 0:
            pool.run(pool.context, chunk, worker)


cdef void await_job(int last_job) noexcept nogil:
    """Spin for SPIN_NS and then sleep, until a job after `last_job` is posted."""
    cdef int64_t deadline = read_clock_ns() + SPIN_NS
    cdef int spin
    while read_clock_ns() < deadline:
        for spin in range(SPINS_PER_YIELD):
            if atomic_read(&pool.job_id) != last_job:
                return
            cpu_relax()
        sched_yield()
    pthread_mutex_lock(&pool.mutex)
    atomic_add(&pool.sleeping_workers, 1)
    while atomic_read(&pool.job_id) == last_job:
        pthread_cond_wait(&pool.job_posted, &pool.mutex)
    atomic_add(&pool.sleeping_workers, -1)
    pthread_mutex_unlock(&pool.mutex)


cdef void *run_worker(void *argument) noexcept nogil:
    cdef int worker = <size_t>argument
    cdef int job
    bind_to_reserved_cpus()
    while True:
        job = atomic_read(&pool.job_id)
        atomic_add(&pool.active_workers, 1)
        if atomic_read(&pool.is_open) and worker < pool.thread_count:
            take_chunks(worker)
        atomic_add(&pool.active_workers, -1)
        await_job(job)


cdef void start_workers(int count) noexcept nogil:
    cdef pthread_t thread
    while pool.worker_count < count:
        if pthread_create(&thread, NULL, run_worker, <void *><size_t>(pool.worker_count + 1)) != 0:
            return  # The existing threads take the missing workers' chunks.
        pthread_detach(thread)
        pool.worker_count += 1


cdef void run_parallel(ChunkFunction run, void *context, int chunk_count, int thread_count) noexcept nogil:
    """Run every chunk once. The call is serial after a stall, or if another caller has the pool."""
    cdef int chunk
    cdef int64_t start_ns = read_clock_ns() if thread_count > 1 else 0
    cdef int64_t finish_ns
    cdef int64_t wait_ns = 0
    if (
        thread_count == 1
        or start_ns < atomic_read_time(&pool.serial_until_ns)
        or atomic_swap(&pool.is_in_use, 1)  # This acquires the pool if it is free.
    ):
        for chunk in range(chunk_count):
            run(context, chunk, 0)
        return
    start_workers(thread_count - 1)
    pool.run = run
    pool.context = context
    pool.chunk_count = chunk_count
    pool.thread_count = thread_count
    for chunk in range(chunk_count):
        pool.claimed[(chunk + 1) * FLAG_SPACING] = 0
    atomic_write(&pool.is_open, 1)
    atomic_add(&pool.job_id, 1)
    if atomic_read(&pool.sleeping_workers):
        # A worker holds the mutex from its last read of `job_id` until it sleeps.
        pthread_mutex_lock(&pool.mutex)
        pthread_mutex_unlock(&pool.mutex)
        pthread_cond_broadcast(&pool.job_posted)
    take_chunks(0)
    atomic_write(&pool.is_open, 0)
    finish_ns = read_clock_ns()
    while atomic_read(&pool.active_workers):
        cpu_relax()
        wait_ns = read_clock_ns() - finish_ns
        if wait_ns > SPIN_NS:
            sched_yield()
    if wait_ns > STALL_NS + finish_ns - start_ns:
        # A worker lost its core, so the machine is busy, and workers would only add waits.
        atomic_write_time(&pool.serial_until_ns, finish_ns + STALL_BACKOFF * wait_ns)
    atomic_write(&pool.is_in_use, 0)


cdef void replace_request(size_t old_limit, size_t new_limit) noexcept nogil:
    """Update `process_limit` for a change of one thread's request. A limit of 0 means none."""
    cdef int limit = 1
    pthread_mutex_lock(&request_mutex)
    if old_limit:
        request_counts[min(old_limit, <size_t>MAX_CHUNKS)] -= 1
    if new_limit:
        request_counts[min(new_limit, <size_t>MAX_CHUNKS)] += 1
    while limit <= MAX_CHUNKS and request_counts[limit] == 0:
        limit += 1
    atomic_write(&process_limit, limit if limit <= MAX_CHUNKS else default_limit)
    pthread_mutex_unlock(&request_mutex)


cdef void remove_request(void *limit) noexcept nogil:
    """Run when a thread exits with a request, which no other thread could remove."""
    replace_request(<size_t>limit, 0)


cdef void reset_pool() noexcept nogil:
    """Start with no workers and only this thread's request, as a forked child must."""
    memset(&pool, 0, sizeof(Pool))
    pthread_mutex_init(&pool.mutex, NULL)
    pthread_cond_init(&pool.job_posted, NULL)
    memset(request_counts, 0, sizeof(request_counts))
    pthread_mutex_init(&request_mutex, NULL)
    replace_request(0, <size_t>pthread_getspecific(request_key))


if pthread_key_create(&request_key, remove_request) != 0:
    raise OSError("pthread_key_create failed: the process has no thread-specific keys left.")
reset_pool()
pthread_atfork(NULL, NULL, reset_pool)


cdef public int logit_kernels_thread_limit() noexcept:
    """Return this thread's limit. threadpoolctl recognises the pool by this exported symbol."""
    cdef int limit = <size_t>pthread_getspecific(request_key)
    return limit or default_limit


cdef void call_python(void *context, int chunk, int worker) noexcept with gil:
    function, results, errors = <tuple>context
    try:
        if not errors:
            results[chunk] = function(chunk)
    except BaseException as error:
        errors.append(error)


def run_chunks(function, int chunk_count):
    """Return `function(chunk)` for each chunk. `function` should release the GIL for its work."""
    results = [None] * chunk_count
    errors = []
    context = function, results, errors
    with nogil:
        run_parallel(call_python, <void *>context, chunk_count, min(chunk_count, count_threads()))
    if errors:
        raise errors[0]
    return results


def get_max_chunks():
    return MAX_CHUNKS


def get_thread_count():
    """Return the number of threads that a large call from this thread would use."""
    return count_threads()


def configure_pool(int requested_count, int max_count, cpus):
    """Use `requested_count` threads by default (0 for one on each CPU), and at most `max_count`.

    If `cpus` is not empty, the workers run on those, whatever their caller's affinity.
    """
    global default_limit, max_thread_count, may_oversubscribe
    for cpu in cpus:
        reserve_cpu(cpu)
    default_limit = requested_count or count_allowed_cpus()
    may_oversubscribe = requested_count > 0
    max_thread_count = min(max_count, MAX_CHUNKS)
    replace_request(0, 0)


def request_process_limit(int limit):
    """Replace this thread's request for a limit on all threads. The default limit removes it."""
    cdef size_t request = max(1, limit)
    if request == <size_t>default_limit:
        request = 0
    replace_request(<size_t>pthread_getspecific(request_key), request)
    pthread_setspecific(request_key, <void *>request)


def limit_this_thread(int limit):
    """Limit the calling thread's calls to `limit` threads (0 for none), and return the old limit."""
    global thread_limit
    previous_limit = thread_limit
    thread_limit = limit
    return previous_limit
