"""The products of CSR rows, in float64.

The coefficients and the sums are *tables* with one row of `table_width` values for each column of
X. With several classes, that row has a value for each class, and is padded to whole vectors.
"""

from ... import tuning
from .internals import inline_subroutine, subroutine
from .sums import add_compensated, flush_sums
from .vectors import (
    Pointer,
    Vector,
    get_lane,
    get_lane_count,
    is_equal,
    load,
    minimum,
    prefetch,
    replace_lane,
    splat,
    store,
    where,
)

# A row of a transposed CSC matrix is a sum over X's rows, so it is added in pieces of this length.
ROW_PIECE_ENTRIES = 512
FLUSH_INTERVAL = 128  # One entry in so many flushes its column. It must be a power of two.
# Knuth's multiplicative hash chooses that entry, from the top 7 bits of a 32-bit product.
HASH_MULTIPLIER = 2654435761
HASH_SHIFT = 25
VALUE_PREFETCH_ENTRIES = tuning.VALUE_PREFETCH_ENTRIES
COLUMN_PREFETCH_ENTRIES = tuning.COLUMN_PREFETCH_ENTRIES

# These are the matrix's values and column indices, and the starts of the block's rows.
type SparseBlock = tuple[Pointer, Pointer, Pointer]


@inline_subroutine
def has_valid_indices(X: SparseBlock, row_count: int, entry_count: int, column_count: int) -> bool:
    _, columns, starts = X
    is_invalid = (starts[0] < 0) | (starts[row_count] > entry_count)
    for i in range(row_count):
        is_invalid |= starts[i + 1] < starts[i]
    if is_invalid:
        return False
    if starts[0] == starts[row_count]:
        return True
    # The extremes keep the indices' own type, of which a vector holds more than of int64.
    lowest = highest = columns[starts[0]]
    for entry in range(starts[0], starts[row_count]):
        lowest = min(lowest, columns[entry])
        highest = max(highest, columns[entry])
    return lowest >= 0 and highest < column_count


@inline_subroutine
def _multiply_by_vector(X: SparseBlock, entry: int, stop: int, coef: Pointer) -> float:
    """Return the dot product of `coef` with the entries from `entry` up to `stop`."""
    values, columns, _ = X
    first = second = third = fourth = 0.0
    while entry + 4 <= stop:
        prefetch(values + (entry + VALUE_PREFETCH_ENTRIES))
        prefetch(columns + (entry + COLUMN_PREFETCH_ENTRIES))
        first += values[entry] * coef[columns[entry]]
        second += values[entry + 1] * coef[columns[entry + 1]]
        third += values[entry + 2] * coef[columns[entry + 2]]
        fourth += values[entry + 3] * coef[columns[entry + 3]]
        entry += 4
    while entry < stop:
        first += values[entry] * coef[columns[entry]]
        entry += 1
    return (first + second) + (third + fourth)


@inline_subroutine
def _multiply_by_table(
    X: SparseBlock, entry: int, stop: int, table: Pointer, table_width: int
) -> Vector:
    """Return the dot products of the entries from `entry` up to `stop`, with a class in a lane."""
    values, columns, _ = X
    first = second = splat(table, 0.0)
    while entry + 2 <= stop:
        first = first + load(table + columns[entry] * table_width) * values[entry]
        second = second + load(table + columns[entry + 1] * table_width) * values[entry + 1]
        entry += 2
    if entry < stop:
        first = first + load(table + columns[entry] * table_width) * values[entry]
    return first + second


@subroutine
def matvec(
    X: SparseBlock,
    row_count: int,
    table: Pointer,
    table_width: int,
    class_count: int | None,
    out: Pointer,
    out_stride: int,
) -> None:
    """Add the dot product of row i and table[:, c] to out[c, i]."""
    _, _, starts = X
    lane_count = get_lane_count(table)
    for i in range(row_count):
        start, stop = starts[i], starts[i + 1]
        if class_count is None:
            total = 0.0
            term = _multiply_by_vector(X, start, minimum(stop, start + ROW_PIECE_ENTRIES), table)
            while start + ROW_PIECE_ENTRIES < stop:
                start += ROW_PIECE_ENTRIES
                total, term = add_compensated(total, term)
                piece_stop = minimum(stop, start + ROW_PIECE_ENTRIES)
                term += _multiply_by_vector(X, start, piece_stop, table)
            out[i] += total + term
        else:
            for c in range(0, class_count, lane_count):
                totals = terms = splat(table, 0.0)
                for piece_start in range(start, stop, ROW_PIECE_ENTRIES):
                    # These four lines are `add_compensated` on vectors.
                    new_totals = totals + terms
                    is_finite = is_equal(new_totals - new_totals, 0.0)
                    terms = where(is_finite, terms - (new_totals - totals), 0.0)
                    totals = new_totals
                    piece_stop = minimum(stop, piece_start + ROW_PIECE_ENTRIES)
                    piece = _multiply_by_table(X, piece_start, piece_stop, table + c, table_width)
                    terms = terms + piece
                for lane in range(minimum(lane_count, class_count - c)):
                    out[(c + lane) * out_stride + i] += get_lane(totals + terms, lane)


@inline_subroutine
def rmatvec(
    X: SparseBlock,
    row_count: int,
    factors: Pointer,
    factor_stride: int,
    class_count: int | None,
    table: Pointer,
    table_width: int,
) -> None:
    """Add factors[c, i] times row i to table[:, c], for every row."""
    values, columns, starts = X
    for i in range(row_count):
        if class_count is None:
            factor = factors[i]
            for entry in range(starts[i], starts[i + 1]):
                table[columns[entry]] += values[entry] * factor
        else:
            for c in range(0, class_count, get_lane_count(table)):
                row_factors = splat(table, 0.0)
                for lane in range(get_lane_count(table)):
                    index = minimum(c + lane, class_count - 1) * factor_stride + i
                    row_factors = replace_lane(row_factors, lane, factors[index])
                for entry in range(starts[i], starts[i + 1]):
                    target = table + (columns[entry] * table_width + c)
                    store(target, load(target) + row_factors * values[entry])


@inline_subroutine
def flush_sampled_columns(
    X: SparseBlock, row_count: int, partial_sums: Pointer, totals: Pointer, table_width: int
) -> None:
    """Flush the columns of a pseudo-random sample of the block's entries.

    Flushing every column would cost more than the product. The sample flushes a column in
    proportion to its number of entries, which is what its rounding error grows with.
    """
    _, columns, starts = X
    for interval in range(starts[0] // FLUSH_INTERVAL, starts[row_count] // FLUSH_INTERVAL + 1):
        position = ((interval * HASH_MULTIPLIER) >> HASH_SHIFT) & (FLUSH_INTERVAL - 1)
        entry = interval * FLUSH_INTERVAL + position
        if starts[0] <= entry < starts[row_count]:
            index = columns[entry] * table_width
            flush_sums(partial_sums + index, totals + index, table_width)
