"""The two products of a dense block, which consists of *lines* of adjacent values.

Lines are rows in C order and columns in Fortran order, so each order uses one product for the
linear predictor and the other for the gradient. The tile sizes are constants after inlining, so
that the arrays from `allocate_registers` stay in registers.
"""

from typing import NamedTuple

from .internals import inline_subroutine, subroutine
from .sums import get_run_length
from .vectors import (
    REGISTER_COUNT,
    VECTOR_BYTES,
    Pointer,
    Vector,
    allocate_registers,
    define_column_store,
    get_lane_count,
    load,
    load_first,
    minimum,
    prefetch,
    splat,
    store,
    sum_lanes,
    take_even_lanes,
    take_odd_lanes,
)

MAX_NARROW_COLUMNS = 4  # Rows of at most this length are transposed before the products.
# A tile has TILE_VECTORS accumulators for each of its outputs. AVX-512 has twice the registers.
TILE_VECTORS = 4
TILE_OUTPUTS = 4 if VECTOR_BYTES == 64 else 2
# With one output, `rmatvec` adds this many lines before it stores their sums. A precision whose
# run length is greater needs no second accumulator in either product.
SINGLE_OUTPUT_RUN = 16

store_2_columns = define_column_store(2)
store_3_columns = define_column_store(3)
store_4_columns = define_column_store(4)

# These are the last six arguments of `rmatvec`, for one tile of outputs. A plain tuple takes less
# time to compile than a named one.
type RmatvecOperands = tuple[Pointer, int, int, int, Pointer, int]


class DenseBlock(NamedTuple):
    """A block whose value j of line i is `values[i * stride + j]`.

    Reading that value prefetches `prefetch_address + i * prefetch_line_step + j * prefetch_step`,
    unless `prefetch_address` is 0.
    """

    values: Pointer
    line_count: int
    line_length: int
    stride: int
    prefetch_address: int
    prefetch_line_step: int
    prefetch_step: int


@inline_subroutine
def _add_adjacent_lanes(left: Vector, right: Vector) -> Vector:
    """Return the sums of the adjacent pairs of lanes in `left`, followed by those in `right`."""
    return take_even_lanes(left, right) + take_odd_lanes(left, right)


@inline_subroutine
def _accumulate_products(
    block: DenseBlock,
    first_line: int,
    j: int,
    tail_length: int,
    factors: Pointer,
    factor_stride: int,
    output_count: int,
    sums: Pointer,
) -> None:
    """Add the products of one vector at index `j`, for a group of lines and each output.

    A `tail_length` other than 0 is the number of lanes to read.
    """
    x = allocate_registers(factors)
    group_size = minimum(TILE_VECTORS, get_lane_count(factors))
    for t in range(group_size):
        i = minimum(first_line + t, block.line_count - 1)
        source = block.values + (i * block.stride + j)
        x[t] = load_first(source, tail_length) if tail_length else load(source)
        if block.prefetch_address:
            line_address = block.prefetch_address + i * block.prefetch_line_step
            prefetch(line_address + j * block.prefetch_step)
    for c in range(output_count):
        source = factors + (c * factor_stride + j)
        factor = load_first(source, tail_length) if tail_length else load(source)
        for t in range(group_size):
            sums[TILE_VECTORS * c + t] = sums[TILE_VECTORS * c + t] + x[t] * factor


@inline_subroutine
def _run_matvec_tile(
    block: DenseBlock,
    factors: Pointer,
    factor_stride: int,
    output_count: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Compute `matvec` for at most TILE_OUTPUTS outputs, one vector of results at a time."""
    lane_count = get_lane_count(out)
    run_length = get_run_length(out)
    sums = allocate_registers(out)
    group_sums = allocate_registers(out)
    zero = splat(out, 0.0)
    run_sums = allocate_registers(out)
    group_size = minimum(TILE_VECTORS, lane_count)
    tail_start = (block.line_length - 1) // lane_count * lane_count
    tail_length = ((block.line_length - 1) & (lane_count - 1)) + 1
    operands = factors, factor_stride, output_count
    for i in range(0, block.line_count, lane_count):
        for group in range(lane_count // group_size):
            first_line = i + group * group_size
            for t in range(TILE_VECTORS * output_count):
                sums[t] = zero
            if first_line < block.line_count:
                _accumulate_products(block, first_line, tail_start, tail_length, *operands, sums)
                j = 0
                if run_length > SINGLE_OUTPUT_RUN:
                    while j < tail_start:
                        _accumulate_products(block, first_line, j, 0, *operands, sums)
                        j += lane_count
                else:
                    while j < tail_start:
                        for t in range(TILE_VECTORS * output_count):
                            run_sums[t] = zero
                        run_stop = minimum(tail_start, j + run_length * lane_count)
                        while j < run_stop:
                            _accumulate_products(block, first_line, j, 0, *operands, run_sums)
                            j += lane_count
                        for t in range(TILE_VECTORS * output_count):
                            sums[t] = sums[t] + run_sums[t]
            # A tree of pairwise additions reduces each line's vector to one lane of the result.
            for c in range(output_count):
                t = TILE_VECTORS * c
                total = _add_adjacent_lanes(sums[t], sums[t + 1])
                if group_size == 4:
                    second_half = _add_adjacent_lanes(sums[t + 2], sums[t + 3])
                    total = _add_adjacent_lanes(total, second_half)
                group_sums[4 * group + c] = total
        for c in range(output_count):
            total = group_sums[c]
            if lane_count >= 8:
                total = _add_adjacent_lanes(total, group_sums[4 + c])
            if lane_count == 16:
                second_half = _add_adjacent_lanes(group_sums[8 + c], group_sums[12 + c])
                total = _add_adjacent_lanes(total, second_half)
            target = out + (c * out_stride + i)
            store(target, load(target) + total)


@subroutine
def matvec(
    block: DenseBlock,
    factors: Pointer,
    factor_stride: int,
    output_count: int | None,
    out: Pointer,
    out_stride: int,
) -> None:
    """Add the dot product of line i and factors[c] to out[c, i].

    An `output_count` of None means 1, and omits the wider tile from the compilation.
    """
    tiled_count = 0
    if output_count is not None:
        while tiled_count + TILE_OUTPUTS <= output_count:
            tile_factors = factors + tiled_count * factor_stride
            tile_out = out + tiled_count * out_stride
            _run_matvec_tile(block, tile_factors, factor_stride, TILE_OUTPUTS, tile_out, out_stride)
            tiled_count += TILE_OUTPUTS
    for c in range(tiled_count, 1 if output_count is None else output_count):
        tile_factors = factors + c * factor_stride
        _run_matvec_tile(block, tile_factors, factor_stride, 1, out + c * out_stride, out_stride)


@subroutine
def sequential_matvec(block: DenseBlock, factors: Pointer, out: Pointer) -> None:
    """Add the dot product of line i and `factors` to out[i], reading memory strictly in order."""
    lane_count = get_lane_count(out)
    zero = splat(out, 0.0)
    tail_start = (block.line_length - 1) & -lane_count
    tail_length = block.line_length - tail_start
    run_values = get_run_length(out) * lane_count
    for i in range(block.line_count):
        line = block.values + i * block.stride
        total = zero
        for run_start in range(0, tail_start, run_values):
            run_sum = zero
            for j in range(run_start, minimum(tail_start, run_start + run_values), lane_count):
                run_sum = run_sum + load(line + j) * load(factors + j)
            total = total + run_sum
        tail = load_first(line + tail_start, tail_length)
        out[i] += sum_lanes(total + tail * load_first(factors + tail_start, tail_length))


@inline_subroutine
def _accumulate_lines(
    block: DenseBlock,
    first_line: int,
    stop_line: int,
    j: int,
    vector_count: int,
    tail_length: int,
    operands: RmatvecOperands,
) -> None:
    """Add `vector_count` vectors at index `j` of each line, times its factors, to the output.

    With fewer than TILE_VECTORS vectors, the last has only `tail_length` lanes.
    """
    factors, factor_stride, factor_step, output_count, out, out_stride = operands
    lane_count = get_lane_count(out)
    sums = allocate_registers(out)
    x = allocate_registers(out)
    for t in range(REGISTER_COUNT):
        sums[t] = splat(out, 0.0)
    # A single output's first run moves to the second output's accumulators, which are unused.
    has_two_runs = output_count == 1 and get_run_length(out) < SINGLE_OUTPUT_RUN
    for i in range(first_line, stop_line):
        if has_two_runs and i == first_line + get_run_length(out):
            for t in range(vector_count):
                sums[TILE_VECTORS + t] = sums[t]
                sums[t] = splat(out, 0.0)
        line = block.values + (i * block.stride + j)
        for t in range(vector_count):
            is_tail = vector_count < TILE_VECTORS and t == vector_count - 1
            source = line + t * lane_count
            x[t] = load_first(source, tail_length) if is_tail else load(source)
            if block.prefetch_address:
                line_address = block.prefetch_address + i * block.prefetch_line_step
                prefetch(line_address + (j + t * lane_count) * block.prefetch_step)
        for c in range(output_count):
            factor = factors[c * factor_stride + i * factor_step]
            for t in range(vector_count):
                sums[TILE_VECTORS * c + t] = sums[TILE_VECTORS * c + t] + x[t] * factor
    for c in range(output_count):
        for t in range(vector_count):
            target = out + (c * out_stride + j + t * lane_count)
            total = sums[t] + sums[TILE_VECTORS + t] if has_two_runs else sums[TILE_VECTORS * c + t]
            store(target, load(target) + total)


@inline_subroutine
def _run_rmatvec_tile(block: DenseBlock, operands: RmatvecOperands) -> None:
    """Compute `rmatvec` for at most TILE_OUTPUTS outputs, one run of lines at a time."""
    _, _, _, output_count, _, _ = operands
    lane_count = get_lane_count(block.values)
    run_length = SINGLE_OUTPUT_RUN if output_count == 1 else get_run_length(block.values)
    first_line = 0
    while first_line < block.line_count:
        stop_line = minimum(block.line_count, first_line + run_length)
        j = 0
        while j + TILE_VECTORS * lane_count <= block.line_length:
            _accumulate_lines(block, first_line, stop_line, j, TILE_VECTORS, 0, operands)
            j += TILE_VECTORS * lane_count
        while j + lane_count < block.line_length:
            tail_length = minimum(lane_count, block.line_length - j - lane_count)
            _accumulate_lines(block, first_line, stop_line, j, 2, tail_length, operands)
            j += 2 * lane_count
        if j < block.line_length:
            _accumulate_lines(block, first_line, stop_line, j, 1, block.line_length - j, operands)
        first_line = stop_line


@subroutine
def rmatvec(
    block: DenseBlock,
    factors: Pointer,
    factor_stride: int,
    factor_step: int,
    output_count: int | None,
    out: Pointer,
    out_stride: int,
) -> None:
    """Add line i, times `factors[c * factor_stride + i * factor_step]`, to out[c] for every i.

    An `output_count` of None means 1, and omits the wider tile from the compilation.
    """
    tiled_count = 0
    if output_count is not None:
        while tiled_count + TILE_OUTPUTS <= output_count:
            tile_factors = factors + tiled_count * factor_stride
            tile_out = out + tiled_count * out_stride
            operands = tile_factors, factor_stride, factor_step, TILE_OUTPUTS, tile_out, out_stride
            _run_rmatvec_tile(block, operands)
            tiled_count += TILE_OUTPUTS
    for c in range(tiled_count, 1 if output_count is None else output_count):
        tile_factors = factors + c * factor_stride
        operands = tile_factors, factor_stride, factor_step, 1, out + c * out_stride, out_stride
        _run_rmatvec_tile(block, operands)


@subroutine
def transpose_block(block: DenseBlock, buffer: Pointer, stride: int) -> DenseBlock:
    """Copy contiguous rows of 2 to MAX_NARROW_COLUMNS values into columns of `buffer`.

    Such rows would leave most lanes of a vector idle.
    """
    lane_count = get_lane_count(buffer)
    column_count = block.line_length
    value_count = block.line_count * column_count
    tail_start = block.line_count & -lane_count
    for i in range(0, tail_start, lane_count):
        rows = block.values + i * column_count
        prefetch(rows + value_count)
        prefetch(rows + (value_count + 2 * lane_count))
        if column_count == 2:
            store_2_columns(rows, buffer + i, stride)
        elif column_count == 3:
            store_3_columns(rows, buffer + i, stride)
        else:
            store_4_columns(rows, buffer + i, stride)
    for i in range(tail_start * column_count, value_count):
        buffer[i % column_count * stride + i // column_count] = block.values[i]
    return DenseBlock(buffer, column_count, block.line_count, stride, 0, 0, 0)
