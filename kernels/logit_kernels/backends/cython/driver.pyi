from types import ModuleType
from typing import Any, Protocol

from ..contract import Backend

class WithShortcut(Backend, Protocol):
    def shortcut(
        self, quantity: int, X: object, y: object, w: object, intercept: object, is_mean: bool
    ) -> Any: ...

def Driver(float64_build: ModuleType, float32_build: ModuleType) -> WithShortcut: ...
def instruction_sets() -> tuple[str, ...]: ...
