from ..backends.contract import Array

def pick_entries(
    indices: Array, starts: Array, renumbered: Array
) -> tuple[Array, Array, Array]: ...
