/* Atomics and system queries that Cython cannot express. */
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#define atomic_read(target) __atomic_load_n(target, __ATOMIC_SEQ_CST)
#define atomic_write(target, value) __atomic_store_n(target, value, __ATOMIC_SEQ_CST)
#define atomic_add(target, amount) __atomic_fetch_add(target, amount, __ATOMIC_SEQ_CST)
#define atomic_swap(target, value) __atomic_exchange_n(target, value, __ATOMIC_SEQ_CST)

static __thread int this_thread_limit;

#ifdef __x86_64__
#define cpu_relax() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define cpu_relax() __asm__ volatile("isb") /* `yield` is a no-op on most cores. */
#else
#define cpu_relax() ((void)0)
#endif

#ifdef __linux__
static cpu_set_t reserved_cpus; /* If it is empty, the workers inherit their caller's affinity. */
#define reserve_cpu(cpu) CPU_SET(cpu, &reserved_cpus)

static void bind_to_reserved_cpus(void) {
    if (CPU_COUNT(&reserved_cpus)) sched_setaffinity(0, sizeof reserved_cpus, &reserved_cpus);
}

static int count_allowed_cpus(void) {
    cpu_set_t cpus;
    if (CPU_COUNT(&reserved_cpus)) return CPU_COUNT(&reserved_cpus);
    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}
#else
#define reserve_cpu(cpu) ((void)(cpu))
#define bind_to_reserved_cpus() ((void)0)
#define count_allowed_cpus() ((int)sysconf(_SC_NPROCESSORS_ONLN))
#endif
