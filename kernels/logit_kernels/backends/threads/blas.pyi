from collections.abc import Callable

def with_serial_blas[Result](
    function: Callable[..., Result], *arguments: object, **options: object
) -> Result: ...
