"""Reading the units of durations from the Arrow schema in a Parquet file's metadata.

Parquet has no duration type, so pandas, Polars and Arrow store integers, and DuckDB returns those.
The schema is a FlatBuffers message. Reading it here avoids a dependency on pyarrow. The constants
are those of Arrow's Message.fbs and Schema.fbs.
"""

import base64
import struct

MESSAGE_HEADER_SLOT = 2
SCHEMA_FIELDS_SLOT = 1
FIELD_TYPE_ID_SLOT = 2
FIELD_TYPE_SLOT = 3
DURATION_UNIT_SLOT = 0
DURATION_TYPE_ID = 18
DEFAULT_UNIT = 1  # The units 0 to 3 are s, ms, µs and ns.
CONTINUATION_MARKER = b"\xff" * 4


def _read_integer(buffer: bytes, code: str, position: int) -> int:
    return struct.unpack_from(f"<{code}", buffer, position)[0]


def _resolve_offset(buffer: bytes, position: int) -> int:
    return position + _read_integer(buffer, "I", position)


def _locate_slot(buffer: bytes, table: int, slot: int) -> int:
    """Return the position of a table's slot, or 0 if the slot has its default value."""
    vtable = table - _read_integer(buffer, "i", table)
    entry = 4 + 2 * slot  # Two 16-bit sizes precede the vtable's 16-bit offsets.
    if entry >= _read_integer(buffer, "H", vtable):
        return 0
    offset = _read_integer(buffer, "H", vtable + entry)
    return table + offset if offset else 0


def _resolve_slot(buffer: bytes, table: int, slot: int) -> int:
    return _resolve_offset(buffer, _locate_slot(buffer, table, slot))


def read_ticks_per_second(encoded_schema: bytes) -> dict[int, int]:
    """Return the ticks per second of each duration column, by the column's index."""
    buffer = base64.b64decode(encoded_schema).removeprefix(CONTINUATION_MARKER)[4:]
    schema = _resolve_slot(buffer, _resolve_offset(buffer, 0), MESSAGE_HEADER_SLOT)
    fields = _resolve_slot(buffer, schema, SCHEMA_FIELDS_SLOT)
    ticks_per_second = {}
    for index in range(_read_integer(buffer, "I", fields)):
        field = _resolve_offset(buffer, fields + 4 + 4 * index)
        position = _locate_slot(buffer, field, FIELD_TYPE_ID_SLOT)
        if position and buffer[position] == DURATION_TYPE_ID:
            duration = _resolve_slot(buffer, field, FIELD_TYPE_SLOT)
            position = _locate_slot(buffer, duration, DURATION_UNIT_SLOT)
            unit = _read_integer(buffer, "h", position) if position else DEFAULT_UNIT
            ticks_per_second[index] = 1000**unit
    return ticks_per_second
