"""Every size and cost that was chosen for speed, with its reason. None affects what is promised.

setup.py passes some of them to the compiler, so run `make build` after an edit.
"""

KB, MB = 2**10, 2**20

# A block is the rows that a compiled pass holds in cache at a time.

# A row-major block has at most so many rows, so that its per-row arrays stay in L1.
BLOCK_ROWS = 256
BLOCK_BYTES = 16 * KB  # Two blocks of this size, the current and the prefetched, fit in L1.
# A block whose values are each used many times needs only to fit in L2.
WIDE_BLOCK_BYTES = 256 * KB
# A column-major block reads so much of each column, which lets memory stream.
COLUMN_RUN_BYTES = 2 * KB
TILE_BYTES = 4 * MB  # A converted column-major block takes at most this much memory.
# The CPU's prefetcher runs about this far ahead of rows that are read in order.
STREAMED_BYTES = 8 * KB
# A longer row is a stream of its own to that prefetcher, and its coefficients leave L1.
IN_ORDER_BYTES = 12 * KB
STREAM_ROW_BYTES = 6 * KB  # Longer rows are streams that the CPU prefetches better than software.
# Each quarter of a block of this size is long enough for that prefetcher to reach its speed.
QUARTERED_BLOCK_BYTES = 128 * KB
QUARTERED_BLOCK_ROWS = 2048  # The scores of so many rows stay in L1.
# A sparse block of this size has as many bytes as a dense one.
BLOCK_ENTRIES = 2048
VALUE_PREFETCH_ENTRIES = 512  # Prefetching further would take the L1 cache from the coefficients.
COLUMN_PREFETCH_ENTRIES = 2 * BLOCK_ENTRIES  # A block's check reads all its columns at once.
CACHED_BYTES = 10 * MB  # Smaller inputs stay in cache, and gain nothing from prefetching.
PANEL_BLOCK_BYTES = 64 * KB  # Two packed blocks of this size fit easily in L2.
# With so many outputs, copying a block into strips is faster than reading it in place.
MANY_CLASSES = 12
# With so many columns, a tiled block has more rows, to reuse the coefficients.
WIDE_TILE_COLUMNS = 1024
# A smaller workspace goes on the stack, since malloc would slow a small call.
STACK_BYTES = 16 * KB

# A chunk is the rows that a thread takes at a time. The unit of work is about one byte read.

CHUNK_WORK = 40 * KB  # Less work does not repay waking a thread.
LINK_WORK = 12  # An exponential and a division cost as much as reading so many values.
# This limits the sums of all chunks together, unless each thread needs its own.
SUMS_BYTES = 8 * MB
MIN_NOGIL_VALUES = 2048  # A pass over fewer values takes less time than releasing the GIL.
# A worker spins for about the interval between a solver's passes before it sleeps.
SPIN_NS = 200_000
STALL_NS = 500_000  # A longer wait means that a worker has been preempted.

# These choose a pass's route.

SHORT_COLUMN_LENGTH = 1024  # Shorter column-major columns do not stream from memory.
# Fewer rows cannot be shared among threads, so very wide data is read as its transpose.
FEW_ROWS = 16
# With so many classes, reading X twice is faster than reading the scores three times.
FUSED_CLASSES = 8
BLAS_COLUMNS = 1000  # With so many columns, a Hessian exceeds the cache and BLAS is faster.
BLAS_TILE = 384  # Tiles of so many columns reach nearly BLAS's full speed, and are enough to share.

# A slab is the rows that Python code holds at a time, so that memory does not grow with the rows.

PYTHON_CHUNK_WORK = 512 * KB  # A chunk that starts in Python must also outweigh acquiring the GIL.
MIN_SPLIT_WORK = 4 * PYTHON_CHUNK_WORK  # A smaller pass that starts in Python is one chunk.
MIN_SPARSE_SPLIT_WORK = 4 * MIN_SPLIT_WORK  # Cutting sparse rows takes tens of microseconds.
SLAB_ROWS = 32768  # The per-row temporaries of so many rows stay in L2.
# A converted slab of this size stays in cache, and outweighs the calls around it.
SLAB_VALUES = 2**18
SPARSE_SLAB_VALUES = 2**22  # Slicing sparse rows copies them, so their slabs are longer.
BLAS_SLAB_VALUES = 2**21  # BLAS needs a few hundred rows to reach its full speed.
# Converting fewer values is faster than asking pandas whether they are sparse.
SMALL_FRAME_VALUES = 1024
# With more blocks, Dask's workers add groups of this size before they send their sums.
MERGED_BLOCKS = 64

# Packing's costs are rough nanoseconds for both products. Only their ratios matter.

# This is the cost of widening one value of a panel.
WIDENING_NS = {"baseline": 0.6, "avx2": 0.19, "avx512": 0.1}
# This is the cost of reading one byte of a panel, which applies if it is the larger.
BYTE_NS = 0.07
# These are the costs of an entry of a slice: first for a 1, then for any other value.
SLICE_NS = 0.7, 1.2
SEGMENT_NS = 2  # This is the cost of a row that has entries in slices.
# If packing keeps more of a dense matrix's bytes, a plain copy is as fast.
MAX_PACKED_FRACTION = 7 / 8
SCALED_VALUES = 2**15  # With fewer values, detecting decimals takes longer than it could save.

# The solver's costs are rough nanoseconds. Only their ratios matter.

CALL_NS = 15e3  # This is the Python overhead of a pass.
DASK_PASS_NS = 5e6  # This is the cost of building and scheduling a Dask graph.
DENSE_READ_NS, SPARSE_READ_NS = 0.07, 0.5  # These are the costs of one stored value in a pass.
# In a Hessian, these are the costs of a value and of a pair of values in one row.
DENSE_SANDWICH_NS = 0.15, 0.01
SPARSE_SANDWICH_NS = 1.0, 0.4
# Factorising a Hessian of size n costs the first of these times n², plus the second times n³.
FACTOR_NS = 3.0, 0.006

# These choose and control the solver's methods.

MAX_MATRIX_SIZE = 6000  # No method forms a larger square matrix. This size takes 288 MB.
MAX_RETAINED_MATRIX_SIZE = 1500
# At these sizes, BLAS's threads save less than their spinning costs afterwards.
SERIAL_LAPACK_SIZES = range(48, 1500)
# Below this value of rows × parameters², full precision costs under a millisecond.
SMALL_PROBLEM_FLOPS = 1e7
MIN_SAMPLED_HESSIAN_NS = 150e3  # A cheaper Hessian costs less than drawing and fitting a sample.
MAX_SAMPLE_VALUES = 2**24  # This keeps a sample small beside the data that needs one.
# With so few values in a row a Hessian is cheap, so doubling the sample saves passes.
NARROW_ROW_VALUES = 32
# A cluster's sample passes through one worker, which may have little memory.
MAX_DISTRIBUTED_SAMPLE_VALUES = 2**21
PROBE_ROWS = 32  # So many rows suffice to detect a column that lies far from zero.
# Conjugate gradients rarely take fewer passes, so a cheaper Hessian is always preferred.
MAX_FACTOR_PASSES = 25
# With at most so many rows, the row space is always preferred to conjugate gradients.
MAX_ROW_SPACE_ROWS = 400
# In larger data, a fold gives its test rows a weight of 0 in place of copying the others.
MAX_FOLD_COPY_VALUES = 2**23
MAX_ROW_SPACE_FRACTION = 0.7  # With more rows for each column, the row space saves too little.
MIN_SAMPLE_ROWS = 1000  # A smaller sample would cost mostly the Python around it.
MIN_ROWS_PER_SAMPLED_ROW = 4  # A larger sample saves too little of a Hessian's cost.
MIN_SAMPLED_ROWS_PER_PARAMETER = 8  # A smaller sample's Hessian converges too slowly.
MAX_SLOW_SAMPLED_STEPS = 3  # So many are tolerated, beyond those that cost an exact Hessian.
FAST_RATE = 0.02  # A Newton step that shrinks the decrement by this factor needs no new Hessian.
CHEAP_HESSIAN_STEPS = 2.5  # A Hessian that costs fewer steps is not reused far from the optimum.
FAR_GAP = 1e-5  # For exact Newton steps, a point with a larger estimated relative gap is far.
PROXIMAL_FAR_GAP = 0.04  # Proximal steps are inexact, so a new Hessian gains them less.
STAGNANT_RATE = 0.5  # A Hessian that converges more slowly is replaced, whatever its cost.
STAGNANT_STEPS = 4  # It first gets so many steps.
# After a solve with more products, the preconditioner's diagonal is measured again.
MAX_STALE_DIAGONAL_PRODUCTS = 4
MAX_SOLVE_PRODUCTS = 2000  # After so many products, a new point gains more than a longer solve.
DIAGONAL_DAMPING = 10  # This multiple of the L2 strength is added to the diagonal preconditioner.
# The interior-point method first factorises so many of a large problem's parameters.
INITIAL_BLOCK_SIZE = 375
# A working set may always have so many parameters, and has all columns if there are no more.
MIN_WORKING_SET = 40
MIN_EMPTY_COLUMNS = 1000  # Fewer empty columns cost a fit less than a copy without them.
CG_PASSES = 100  # Newton-CG takes about so many passes.
MIN_PACKING_PASSES = 30  # Packing costs about ten passes, and saves half of each later one.
MIN_PACKING_VALUES = 2**18  # A pass over fewer values is mostly Python overhead.

# These control proximal Newton and coordinate descent.

# These are the costs of one value of a column in coordinate descent.
DENSE_SWEEP_NS, SPARSE_SWEEP_NS = 0.08, 1.5
DENSE_COLUMN_NS = 20  # This is the overhead of each dense column in a sweep.
DENSE_MATRIX_SWEEPS = 30  # A matrix serves several steps, so it may cost as much as so many sweeps.
SPARSE_MATRIX_SWEEPS = 8  # This is the same limit for sparse X.
MIN_SWEEP_LIMIT = 50  # Descent gets so many sweeps however cheap a matrix is.
COLUMNS_NS = 300e3  # This is the Python overhead of the descents that one matrix replaces.
STEP_NS = 60e3  # This is the Python overhead of a step on a matrix.
MATRIX_NS = 50e3  # This is the Python overhead of forming that matrix.
# A step that predicts a decrease of up to so many tolerances may be the last.
FINAL_STEP_FACTOR = 100
# The sweeps between two full ones skip the coordinates at a kink or a bound.
FULL_SWEEP_INTERVAL = 4
COLUMN_OVERHEAD_ENTRIES = 10  # Starting a sparse column costs as much as so many entries.
MIN_THREAD_ENTRIES = 8192  # Fewer entries do not repay a thread.
# Shorter columns are swept in order of length, so that their loops' ends are predicted.
MAX_SORTED_ENTRIES = 64
# If a group's working levels cover more of the rows, their shift has little curvature.
MIN_GROUP_COVERAGE = 0.7
SWEEP_PREFETCH_ENTRIES = 512  # A sweep prefetches so many entries ahead.
# A short descent that decreases by more tolerances does not search for collinear pairs.
PAIR_SEARCH_FACTOR = 1e3
# A first sparse working set with fewer rows for each column would make descent slow.
ROWS_PER_WORKING_COLUMN = 4
# A dense array with a smaller fraction of nonzeros is swept as a sparse one.
MAX_SPARSE_DENSITY = 0.05
# With at most so many parameters, an exact solve costs less than descent's retries.
MAX_EXACT_SOLVE_SIZE = 150
MAX_SWEEPS = 1000  # After so many sweeps, a new point gains more than a longer descent.

# These control paths.

PASSES_PER_PATH_FIT = 3  # A fit from an extrapolated start takes about so many.
SHORT_PATH_LENGTH = 12  # A path with at most so many penalties fits each one separately.
# One pass checks so many fits, which is enough for an efficient matrix product.
SEGMENT_LENGTH = 16
# With more fits than one vector holds, the sums of wide sparse data leave the cache.
SPARSE_SEGMENT_LENGTH = 8
# This is the cost, for each entry of the Hessian, of a batched fit's additional solves.
BATCH_SOLVE_NS = 8
MAX_BATCH_HESSIAN_STEPS = 50  # A Hessian that costs more steps is not worth forming for each batch.
MIN_BATCH_SIZE = 4  # Fewer fits do not repay their Hessian.
# A slower rate of convergence shows that the batch's Hessian is from too distant a point.
MAX_BATCH_RATE = 0.3
MAX_BATCH_ITERATIONS = 16  # So many iterations reach full precision at the usual rate.
# After a segment that took at most so many iterations, the next is twice as long.
LINEAR_PATH_ITERATIONS = 2
# With few columns, screening is used only if a pass costs more than this.
MIN_SCREENED_PASS_NS = 60e3
# If the likely columns have more of a pass's cost, copying them saves too little.
MAX_SCREENED_FRACTION = 0.6
