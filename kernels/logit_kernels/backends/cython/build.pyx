"""One build of the Cython backend. setup.py compiles it for each instruction set and precision.

All its functions are inline functions in .pxd files. They import only from layers further down:

    sweep.pxd            the loop over chunks and blocks, for any layout
    layouts/, losses/    a table of functions for each way of storing X; the links
    rows.pxd, plan.pxd   the per-row arrays; the types that those layers share
    products/            matrix products on one block, which know nothing of a task
    simd/                vectors, exp and log, conversions and compensated sums
"""

from logit_kernels.backends.cython.layouts.base cimport define_base_layout
from logit_kernels.backends.cython.layouts.dense cimport (
    define_column_major_layout, define_row_major_layout,
)
from logit_kernels.backends.cython.layouts.packed cimport define_packed_layout
from logit_kernels.backends.cython.layouts.sparse cimport define_sparse_layout
from logit_kernels.backends.cython.losses.links cimport apply_binary_run
from logit_kernels.backends.cython.plan cimport Layout
from logit_kernels.backends.cython.simd.level1 cimport define_level1_table
from logit_kernels.backends.cython.simd.vectors cimport IS_FLOAT32, LANES, real, splat, store
from logit_kernels.backends.cython.sweep cimport sweep_rows
from logit_kernels.backends.cython.task cimport (
    COLUMN_MAJOR, LAYOUT_COUNT, NO_MATRIX, PACKED, PROBABILITY, ROW_MAJOR, SPARSE, Task,
)
from logit_kernels.backends.level1 cimport Level1Table

cdef Layout layouts[<int>LAYOUT_COUNT]
define_base_layout(&layouts[<int>NO_MATRIX])
define_row_major_layout(&layouts[<int>ROW_MAJOR])
define_column_major_layout(&layouts[<int>COLUMN_MAJOR])
define_packed_layout(&layouts[<int>PACKED])
if not IS_FLOAT32:
    define_sparse_layout(&layouts[<int>SPARSE])

cdef Level1Table level1_table
define_level1_table(&level1_table)


cdef int run_task(Task *task) noexcept nogil:
    return sweep_rows(task, &layouts[task.layout])


cdef double compute_scalar_sigmoid(double z) noexcept nogil:
    cdef real lanes[16]
    store(lanes, splat(z))
    apply_binary_run(PROBABILITY, 0, LANES, lanes, NULL, NULL, NULL, lanes)
    return lanes[0]


# A build is chosen at run time, so other extensions get its entry points as addresses.
SWEEP = <size_t>&run_task
SCALAR_SIGMOID = <size_t>&compute_scalar_sigmoid
LEVEL1_TABLE = <size_t>&level1_table
