"""SIMD vectors and raw pointers as Numba types, and the operations that kernels use on them.

The operations can be called only from compiled code. Where one takes a vector, a scalar is
broadcast to every lane, and where one takes a pointer, an array stands for its first value.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin

from ...tuning import STACK_BYTES
from ..cython import INSTRUCTION_SET
from .internals import (
    INTP_TYPE,
    VOID_POINTER_TYPE,
    CodeGenerator,
    Context,
    Emitter,
    Function,
    Signature,
    register_typing,
    register_vector_model,
    remove_literals,
)

type Vector = Any
type Pointer = Any

VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}[INSTRUCTION_SET]
STACK_VECTORS = STACK_BYTES // VECTOR_BYTES
MAX_LANES = 16  # This is float32 under AVX-512. Buffers are padded to a multiple of it.
REGISTER_COUNT = 16  # `allocate_registers` returns this many vectors, which is the largest tile.
INT32 = ir.IntType(32)
MANTISSA_BITS = {32: 23, 64: 52}


class Kind(Enum):
    """An operation's argument or result type, relative to the precision of its arguments."""

    VECTOR = auto()
    MASK = auto()
    VECTOR_POINTER = auto()
    POINTER = auto()
    REAL = auto()
    FLOAT64 = auto()
    INTEGER = auto()
    NONE = auto()


class VectorType(types.Type):
    def __init__(self, dtype: types.Type, lane_count: int | None = None) -> None:
        self.dtype = dtype
        self.lane_count = lane_count or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lane_count})")


register_vector_model(VectorType)


class VectorEmitter(Emitter):
    """An emitter of the instructions of one operation on vectors of one type."""

    def __init__(self, context: Context, builder: ir.IRBuilder, vector_type: VectorType) -> None:
        super().__init__(context, builder)
        self.lane_count = vector_type.lane_count
        self.bit_width = vector_type.dtype.bitwidth
        self.llvm_type = self.get_llvm_type(vector_type)
        self.integer_type = ir.VectorType(ir.IntType(self.bit_width), self.lane_count)
        self.intrinsic_suffix = f"v{self.lane_count}f{self.bit_width}"

    def create_indices(self, values: Iterable[int]) -> ir.Value:
        return ir.Constant(ir.VectorType(INT32, self.lane_count), list(values))

    def broadcast_scalar(self, value: ir.Value) -> ir.Value:
        undefined = ir.Constant(ir.VectorType(value.type, self.lane_count), ir.Undefined)
        first_lane = self.builder.insert_element(undefined, value, INT32(0))
        zeros = self.create_indices([0] * self.lane_count)
        return self.builder.shuffle_vector(first_lane, undefined, zeros)

    def as_vector_pointer(self, pointer: ir.Value) -> ir.Value:
        return self.builder.bitcast(pointer, self.llvm_type.as_pointer())

    def apply_bitwise(self, instruction: str, left: ir.Value, right: ir.Value) -> ir.Value:
        """Apply the builder's integer `instruction` to the bits of two vectors."""
        left = self.builder.bitcast(left, self.integer_type)
        right = self.builder.bitcast(right, self.integer_type)
        return self.builder.bitcast(getattr(self.builder, instruction)(left, right), self.llvm_type)


def _infer_vector_type(argument_types: Sequence[types.Type]) -> VectorType:
    """Return the vector of the first floating-point pointer, array or vector, or of float64."""
    for argument_type in argument_types:
        has_elements = isinstance(argument_type, (types.CPointer, types.Array, VectorType))
        if has_elements and isinstance(argument_type.dtype, types.Float):
            return VectorType(argument_type.dtype)
    return VectorType(types.float64)


def _specialize_operation(
    argument_kinds: Sequence[Kind],
    result_kind: Kind,
    emit: Function,
    argument_types: Sequence[types.Type],
) -> tuple[Signature, CodeGenerator]:
    """Return an operation's signature and code generator for `argument_types`."""
    vector_type = _infer_vector_type(argument_types)
    result_type = {
        Kind.VECTOR: vector_type,
        Kind.MASK: VectorType(types.boolean, vector_type.lane_count),
        Kind.VECTOR_POINTER: types.CPointer(vector_type),
        Kind.POINTER: types.CPointer(vector_type.dtype),
        Kind.REAL: vector_type.dtype,
        Kind.FLOAT64: types.float64,
        Kind.INTEGER: types.intp,
        Kind.NONE: types.none,
    }[result_kind]

    def generate_code(
        context: Context, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        emitter = VectorEmitter(context, builder, vector_type)
        operands = []
        for kind, value_type, value in zip(argument_kinds, signature.args, values, strict=True):
            if isinstance(value_type, types.Array):
                value = emitter.get_array_data(value, value_type)
            elif kind is Kind.VECTOR and value_type != vector_type:
                scalar = emitter.cast_value(value, value_type, vector_type.dtype)
                value = emitter.broadcast_scalar(scalar)
            elif kind is Kind.INTEGER:
                value = emitter.cast_value(value, value_type, types.intp)
            operands.append(value)
        result = emit(emitter, *operands)
        return emitter.create_none() if result_kind is Kind.NONE else result

    return result_type(*remove_literals(argument_types)), generate_code


def define_operation(*argument_kinds: Kind, result: Kind) -> Callable[[Function], Any]:
    """Return a decorator that turns `emit(emitter, *operands)` into a function of the operands."""

    def create_intrinsic(emit: Function) -> Any:
        specialize = partial(_specialize_operation, argument_kinds, result, emit)
        # Numba reads the number of arguments from the definition.
        definitions = {
            1: lambda context, first: specialize((first,)),
            2: lambda context, first, second: specialize((first, second)),
            3: lambda context, first, second, third: specialize((first, second, third)),
        }
        return intrinsic(definitions[len(argument_kinds)])

    return create_intrinsic


def define_constant(compute_value: Callable[[np.finfo], Any]) -> Any:
    """Return a function that gives a constant for the precision of a vector, pointer or array."""

    @intrinsic
    def get_constant(typing_context: object, like: types.Type) -> tuple[Signature, Function]:
        value = compute_value(np.finfo(like.dtype.name))
        value_type = numba.typeof(value)

        def generate_code(context: Context, builder: ir.IRBuilder, *_: object) -> ir.Value:
            return Emitter(context, builder).create_constant(value, value_type)

        return value_type(like), generate_code

    return get_constant


get_lane_count = define_constant(lambda info: VECTOR_BYTES * 8 // info.bits)


# Memory. A parameter named `like` gives only the precision.


@intrinsic
def get_pointer(typing_context: object, array: types.Array) -> tuple[Signature, CodeGenerator]:
    """Return a pointer to the first value of `array`. It does not keep `array` alive."""

    def generate_code(
        context: Context, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return Emitter(context, builder).get_array_data(values[0], array)

    return types.CPointer(array.dtype)(array), generate_code


@define_operation(Kind.POINTER, result=Kind.NONE)
def keep_alive(emitter: VectorEmitter, array: ir.Value) -> None:
    """Count as a use of `array`. Numba frees an array after its last use, despite any pointers."""


@define_operation(Kind.POINTER, result=Kind.INTEGER)
def get_address(emitter: VectorEmitter, pointer: ir.Value) -> ir.Value:
    return emitter.builder.ptrtoint(pointer, INTP_TYPE)


@define_operation(Kind.POINTER, result=Kind.VECTOR_POINTER)
def allocate_registers(emitter: VectorEmitter, like: ir.Value) -> ir.Value:
    """Return an array of vectors, which LLVM keeps in registers if every index is a constant."""
    return emitter.allocate_stack(emitter.llvm_type, REGISTER_COUNT)


@define_operation(Kind.POINTER, result=Kind.POINTER)
def allocate_stack_buffer(emitter: VectorEmitter, like: ir.Value) -> ir.Value:
    vectors = emitter.allocate_stack(emitter.llvm_type, STACK_VECTORS)
    return emitter.builder.bitcast(vectors, emitter.llvm_type.element.as_pointer())


@define_operation(Kind.POINTER, result=Kind.NONE)
def prefetch(emitter: VectorEmitter, address: ir.Value) -> None:
    """Prefetch `address`, which is a pointer or an integer, into every level of the data cache."""
    if isinstance(address.type, ir.IntType):
        pointer = emitter.builder.inttoptr(address, VOID_POINTER_TYPE)
    else:
        pointer = emitter.builder.bitcast(address, VOID_POINTER_TYPE)
    is_write = INT32(0)
    locality = INT32(3)
    is_data = INT32(1)
    emitter.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data)


@define_operation(Kind.POINTER, result=Kind.VECTOR)
def load(emitter: VectorEmitter, pointer: ir.Value) -> ir.Value:
    return emitter.builder.load(emitter.as_vector_pointer(pointer), align=1)


@define_operation(Kind.POINTER, Kind.INTEGER, result=Kind.VECTOR)
def load_first(emitter: VectorEmitter, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Load only the first `count` lanes, and set the others to zero."""
    limit = emitter.broadcast_scalar(emitter.builder.trunc(count, INT32))
    lanes = emitter.create_indices(range(emitter.lane_count))
    mask = emitter.builder.icmp_signed("<", lanes, limit)
    name = f"llvm.masked.load.{emitter.intrinsic_suffix}.p0"
    source = emitter.as_vector_pointer(pointer)
    alignment = INT32(1)
    zeros = emitter.llvm_type(None)
    return emitter.call_intrinsic(name, emitter.llvm_type, source, alignment, mask, zeros)


@define_operation(Kind.POINTER, Kind.VECTOR, result=Kind.NONE)
def store(emitter: VectorEmitter, pointer: ir.Value, vector: ir.Value) -> None:
    emitter.builder.store(vector, emitter.as_vector_pointer(pointer), align=1)


def define_column_store(column_count: int) -> Any:
    """Return an operation that transposes one row of `column_count` values for each lane."""

    @define_operation(Kind.POINTER, Kind.POINTER, Kind.INTEGER, result=Kind.NONE)
    def store_columns(
        emitter: VectorEmitter, rows: ir.Value, out: ir.Value, stride: ir.Value
    ) -> None:
        builder = emitter.builder
        rows_type = ir.VectorType(emitter.llvm_type.element, column_count * emitter.lane_count)
        values = builder.load(builder.bitcast(rows, rows_type.as_pointer()), align=1)
        for j in range(column_count):
            indices = emitter.create_indices(range(j, rows_type.count, column_count))
            column = builder.shuffle_vector(values, values, indices)
            target = builder.gep(out, [builder.mul(stride, stride.type(j))])
            builder.store(column, emitter.as_vector_pointer(target), align=1)

    return store_columns


# Lanes.


@define_operation(Kind.POINTER, Kind.VECTOR, result=Kind.VECTOR)
def splat(emitter: VectorEmitter, like: ir.Value, value: ir.Value) -> ir.Value:
    """Return a vector with the scalar `value` in every lane."""
    return value


@define_operation(Kind.VECTOR, Kind.INTEGER, result=Kind.REAL)
def get_lane(emitter: VectorEmitter, vector: ir.Value, index: ir.Value) -> ir.Value:
    return emitter.builder.extract_element(vector, index)


@define_operation(Kind.VECTOR, Kind.INTEGER, Kind.VECTOR, result=Kind.VECTOR)
def replace_lane(
    emitter: VectorEmitter, vector: ir.Value, index: ir.Value, value: ir.Value
) -> ir.Value:
    scalar = emitter.builder.extract_element(value, INT32(0))
    return emitter.builder.insert_element(vector, scalar, index)


@define_operation(Kind.VECTOR, result=Kind.FLOAT64)
def sum_lanes(emitter: VectorEmitter, vector: ir.Value) -> ir.Value:
    """Return the pairwise sum of the lanes, in float64."""
    builder = emitter.builder
    float64_type = ir.VectorType(ir.DoubleType(), emitter.lane_count)
    if vector.type != float64_type:
        vector = builder.fpext(vector, float64_type)
    distance = emitter.lane_count // 2
    while distance:
        partners = emitter.create_indices(lane ^ distance for lane in range(emitter.lane_count))
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
        distance //= 2
    return builder.extract_element(vector, INT32(0))


@define_operation(Kind.VECTOR, Kind.VECTOR, result=Kind.VECTOR)
def take_even_lanes(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
    indices = emitter.create_indices(range(0, 2 * emitter.lane_count, 2))
    return emitter.builder.shuffle_vector(left, right, indices)


@define_operation(Kind.VECTOR, Kind.VECTOR, result=Kind.VECTOR)
def take_odd_lanes(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
    indices = emitter.create_indices(range(1, 2 * emitter.lane_count, 2))
    return emitter.builder.shuffle_vector(left, right, indices)


@define_operation(Kind.MASK, Kind.VECTOR, Kind.VECTOR, result=Kind.VECTOR)
def where(
    emitter: VectorEmitter, mask: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    return emitter.builder.select(mask, if_true, if_false)


# Arithmetic and bit manipulation.


@define_operation(Kind.INTEGER, Kind.INTEGER, result=Kind.INTEGER)
def minimum(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return the smaller integer. The built-in `min` would be one more function to compile."""
    return emitter.builder.select(emitter.builder.icmp_signed("<", left, right), left, right)


@define_operation(Kind.VECTOR, Kind.VECTOR, result=Kind.MASK)
def is_equal(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
    return emitter.builder.fcmp_ordered("==", left, right)


@define_operation(Kind.VECTOR, result=Kind.VECTOR)
def absolute(emitter: VectorEmitter, vector: ir.Value) -> ir.Value:
    name = f"llvm.fabs.{emitter.intrinsic_suffix}"
    return emitter.call_intrinsic(name, emitter.llvm_type, vector)


@define_operation(Kind.VECTOR, Kind.VECTOR, result=Kind.VECTOR)
def bitwise_and(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
    return emitter.apply_bitwise("and_", left, right)


@define_operation(Kind.VECTOR, Kind.VECTOR, result=Kind.VECTOR)
def bitwise_xor(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
    return emitter.apply_bitwise("xor", left, right)


@define_operation(Kind.VECTOR, result=Kind.VECTOR)
def shift_into_exponent(emitter: VectorEmitter, vector: ir.Value) -> ir.Value:
    """Move each lane's lowest bits into its exponent field."""
    shifts = emitter.integer_type([MANTISSA_BITS[emitter.bit_width]] * emitter.lane_count)
    return emitter.apply_bitwise("shl", vector, shifts)


@define_operation(Kind.VECTOR, result=Kind.VECTOR)
def shift_out_of_exponent(emitter: VectorEmitter, vector: ir.Value) -> ir.Value:
    """Move each lane's exponent field into its lowest bits."""
    shifts = emitter.integer_type([MANTISSA_BITS[emitter.bit_width]] * emitter.lane_count)
    return emitter.apply_bitwise("lshr", vector, shifts)


def _define_operator(symbol: Function, result_kind: Kind, instruction: Function) -> None:
    """Lower `symbol` on vectors to `instruction(builder, left, right)`.

    An `overload` would be one more function to compile for each use.
    """

    def emit_instruction(emitter: VectorEmitter, left: ir.Value, right: ir.Value) -> ir.Value:
        return instruction(emitter.builder, left, right)

    operand_kinds = Kind.VECTOR, Kind.VECTOR
    specialize = partial(_specialize_operation, operand_kinds, result_kind, emit_instruction)

    def infer_signature(argument_types: Sequence[types.Type]) -> Signature | None:
        if not any(isinstance(argument_type, VectorType) for argument_type in argument_types):
            return None
        signature, _ = specialize(argument_types)
        return signature

    def lower_operator(
        context: Context, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        _, generate_code = specialize(signature.args)
        return generate_code(context, builder, signature, values)

    register_typing(symbol, infer_signature)
    lower_builtin(symbol, VectorType, VectorType)(lower_operator)
    lower_builtin(symbol, VectorType, types.Number)(lower_operator)
    lower_builtin(symbol, types.Number, VectorType)(lower_operator)


# The flag "contract" allows fused multiply-adds.
_define_operator(operator.add, Kind.VECTOR, partial(ir.IRBuilder.fadd, flags=["contract"]))
_define_operator(operator.sub, Kind.VECTOR, partial(ir.IRBuilder.fsub, flags=["contract"]))
_define_operator(operator.mul, Kind.VECTOR, partial(ir.IRBuilder.fmul, flags=["contract"]))
_define_operator(operator.truediv, Kind.VECTOR, ir.IRBuilder.fdiv)
_define_operator(operator.lt, Kind.MASK, lambda builder, *pair: builder.fcmp_ordered("<", *pair))


def _infer_pointer_addition(argument_types: Sequence[types.Type]) -> Signature | None:
    pointer_type = argument_types[0]
    if not isinstance(pointer_type, types.CPointer):
        return None
    return pointer_type(pointer_type, types.intp)


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _advance_pointer(
    context: Context, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    pointer, offset = values
    return builder.gep(pointer, [offset])


register_typing(operator.add, _infer_pointer_addition)
