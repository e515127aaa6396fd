"""Every use of a private or undocumented API of Numba, behind functions that the backend calls.

The other modules use only `numba`, `numba.types`, `numba.extending` and `llvmlite.ir`. When a new
Numba breaks something here, tests/backends/test_numba_internals.py names the API that changed.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult, Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

type Function = Callable[..., Any]
type Context = BaseContext
type Signature = Any  # Calling a Numba type, as in `result_type(*argument_types)`, creates one.
type CodeGenerator = Callable[[Context, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]

# Division by zero gives inf or NaN, and a product and a sum may become a fused multiply-add.
COMPILER_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
INTP_TYPE = cgutils.intp_t
VOID_POINTER_TYPE = cgutils.voidptr_t


def is_jit_disabled() -> bool:
    return bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]


def compile_kernel(function: Function, signature: tuple, cache_name: str) -> Function:
    """Compile a copy of `function` that releases the GIL, cached on disk under `cache_name`."""
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = cache_name  # Numba names its cache files after this attribute.
    options = COMPILER_OPTIONS | {"nogil": True, "no_cfunc_wrapper": True}
    try:
        return numba.njit(signature, cache=True, **options)(renamed)
    except RuntimeError, OSError:  # No cache directory is writable.
        return numba.njit(signature, **options)(renamed)


def get_entry_point(dispatcher: Any) -> Function:
    """Return the compiled function of a `dispatcher` with one signature. It checks no types."""
    return dispatcher.get_overload(dispatcher.signatures[0])


def get_constant_value(argument_type: Any) -> Any:
    """Return the value of a literal or omitted argument, or None if it is not a constant."""
    if isinstance(argument_type, str):  # An overload may receive a default as the value itself.
        return argument_type
    return getattr(argument_type, "literal_value", getattr(argument_type, "value", None))


def register_typing(function: Function, infer_signature: Function) -> None:
    """Type each call of `function` with `infer_signature(argument_types)`, which may give None."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, argument_types: Sequence[types.Type], _: object) -> Signature | None:
            return infer_signature(argument_types)

    infer_global(function, types.Function(Template))


def register_vector_model(vector_class: type) -> None:
    """Represent a Numba type that has `dtype` and `lane_count` as an LLVM vector."""

    @register_model(vector_class)
    class VectorModel(models.PrimitiveModel):
        def __init__(self, manager: Any, vector: Any) -> None:
            element_type = manager.lookup(vector.dtype).get_value_type()
            super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


class Emitter:
    """An LLVM instruction builder, with the services of Numba's target context."""

    def __init__(self, context: Context, builder: ir.IRBuilder) -> None:
        self._context = context
        self.builder = builder

    def get_llvm_type(self, numba_type: types.Type) -> ir.Type:
        return self._context.get_value_type(numba_type)

    def get_array_data(self, array: ir.Value, array_type: types.Array) -> ir.Value:
        return self._context.make_array(array_type)(self._context, self.builder, array).data

    def create_none(self) -> ir.Value:
        return self._context.get_dummy_value()

    def create_constant(self, value: object, numba_type: types.Type) -> ir.Value:
        return self._context.get_constant_generic(self.builder, numba_type, value)

    def cast_value(self, value: ir.Value, from_type: types.Type, to_type: types.Type) -> ir.Value:
        return self._context.cast(self.builder, value, from_type, to_type)

    def allocate_stack(self, llvm_type: ir.Type, count: int) -> ir.Value:
        """Reserve `count` values in the function's entry block, so that a loop reuses them."""
        return cgutils.alloca_once(self.builder, llvm_type, count)

    def call_intrinsic(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)


class LinkOnlyLibrary(JITCodeLibrary):
    """A library that holds unoptimised LLVM IR for its callers to link, and no machine code."""

    inlining_attribute: str

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            # The subroutine is the only function that is defined here with external linkage.
            if function.blocks and not function.linkage:
                function.attributes.add(self.inlining_attribute)
        super().add_ir_module(module)

    def _optimize_functions(self, module: ir.Module) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def subroutine(
    function: Function,
    *,
    inline: bool = False,
    allocates: bool = False,
    fastmath: set[str] | None = None,
) -> Function:
    """Register `function` as one that only compiled code calls.

    Under `@njit`, it would be optimised and turned into machine code by itself, again inside each
    caller, and again for each constant argument. A subroutine goes through those steps once, in the
    kernel that links it, which halves the time of a first call.

    `inline` forces inlining, which is otherwise forbidden. `allocates` enables the reference
    counting that creating an array needs. `fastmath` replaces the default floating-point flags.
    """
    options = COMPILER_OPTIONS | {
        "nopython": True,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
        "_nrt": allocates,
    }
    if fastmath is not None:
        options["fastmath"] = fastmath

    @cache
    def compile_to_ir(argument_types: tuple[types.Type, ...]) -> CompileResult:
        flags = Flags()
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        library = LinkOnlyLibrary(cpu_target.target_context.codegen(), function.__name__)
        library.inlining_attribute = "alwaysinline" if inline else "noinline"
        return compile_extra(
            cpu_target.typing_context,
            cpu_target.target_context,
            function,
            argument_types,
            return_type=None,
            flags=flags,
            locals={},
            library=library,
        )

    def infer_signature(argument_types: Sequence[types.Type]) -> Signature:
        return compile_to_ir(remove_literals(argument_types)).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def emit_call(
        context: Context, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        result = compile_to_ir(tuple(signature.args))
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    register_typing(function, infer_signature)
    return function


def inline_subroutine(function: Function) -> Function:
    """Register `function` as a `subroutine` that is always inlined."""
    return subroutine(function, inline=True)


def remove_literals(argument_types: Sequence[types.Type]) -> tuple[types.Type, ...]:
    """Replace the type of each constant by its general type, so that one signature serves all."""
    return tuple(map(types.unliteral, argument_types))
