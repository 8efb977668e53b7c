"""SIMD vectors, raw pointers, prefetches and atomics for Numba, as LLVM instructions.

LLVM maps a vector of any width to the instructions that the CPU has: AVX, SSE or NEON. Vectors
support `+`, `-`, `*` and `/`. A `buffer` argument is a contiguous array or a pointer, and `index`
counts its elements in memory order.

Numba supplies the first parameter of an `@intrinsic`, `typing_context`. Callers omit it.
"""

import ctypes
import operator
import sys
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from fieldwise.kernels.base.jit import INLINE_OPTIONS

# For annotations. These values exist only in compiled code.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLOAT32 = ir.FloatType()
_FLOAT32_ALIGNMENT = 4  # Bytes. A vector may start at any float, not only at a multiple of lanes.
_INT64_ALIGNMENT = 8  # Bytes. An atomic access must be naturally aligned.
_ARITHMETIC_FLAGS = ["contract"]  # Allows fused multiply-add, but no reordering.
_DATA_CACHE = 1  # The cache type argument of `llvm.prefetch`; 0 is the instruction cache.
_L2_LOCALITY = 2  # The locality argument of `llvm.prefetch` that fills the L2 cache.
_L1_LOCALITY = 3  # The locality argument of `llvm.prefetch` that also fills the L1 cache.


class VectorType(types.Type):
    """The Numba type of a SIMD register of `n_lanes` float32 values."""

    def __init__(self, n_lanes: int) -> None:
        self.n_lanes = n_lanes
        super().__init__(name=f"Vector{n_lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, model_manager: Any, vector_type: VectorType) -> None:
        super().__init__(model_manager, vector_type, ir.VectorType(_FLOAT32, vector_type.n_lanes))


def _emit_element_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a pointer to `buffer[index]`, for an intrinsic whose `args` start with those two."""
    buffer_type = signature.args[0]
    buffer, index = args[:2]
    if isinstance(buffer_type, types.Array):
        buffer = context.make_array(buffer_type)(context, builder, buffer).data
    return builder.gep(buffer, [index])


def _emit_shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    """Emit a vector of these `lanes` of the concatenation of `left` and `right`."""
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    return builder.shuffle_vector(left, right, mask)


@intrinsic
def get_pointer(typing_context: Any, buffer: Any, index: Any) -> Any:
    """Return a pointer to `buffer[index]`. Indexing it skips Numba's negative index handling."""
    return types.CPointer(buffer.dtype)(buffer, types.intp), _emit_element_pointer


@intrinsic
def get_address(typing_context: Any, buffer: Any, index: Any) -> Any:
    """Return the address of `buffer[index]` as an integer, which an array can store."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_pointer = _emit_element_pointer(context, builder, signature, args)
        return builder.ptrtoint(element_pointer, cgutils.intp_t)

    return types.intp(buffer, types.intp), generate_code


@intrinsic
def to_pointer(typing_context: Any, address: Any) -> Any:
    """Cast an integer `address` to a pointer to float32."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.intp), generate_code


def _define_load(n_lanes: int) -> Any:
    @intrinsic
    def load(typing_context: Any, buffer: Any, index: Any) -> Any:
        """Return the vector that starts at `buffer[index]`."""

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            llvm_type = ir.VectorType(_FLOAT32, n_lanes)
            element_pointer = _emit_element_pointer(context, builder, signature, args)
            vector_pointer = builder.bitcast(element_pointer, llvm_type.as_pointer())
            return builder.load(vector_pointer, align=_FLOAT32_ALIGNMENT, typ=llvm_type)

        return VectorType(n_lanes)(buffer, types.intp), generate_code

    return load


load4 = _define_load(4)
load8 = _define_load(8)


def _define_splat(n_lanes: int) -> Any:
    @intrinsic
    def splat(typing_context: Any, value: Any) -> Any:
        """Return a vector with `value` in every lane."""

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            zeros = ir.Constant(ir.VectorType(_FLOAT32, n_lanes), None)
            vector = builder.insert_element(zeros, args[0], _INT32(0))
            return _emit_shuffle(builder, vector, vector, [0] * n_lanes)

        return VectorType(n_lanes)(types.float32), generate_code

    return splat


splat4 = _define_splat(4)
splat8 = _define_splat(8)


@intrinsic
def store(typing_context: Any, buffer: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the elements that start at `buffer[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element_pointer = _emit_element_pointer(context, builder, signature, args)
        vector_pointer = builder.bitcast(element_pointer, args[2].type.as_pointer())
        builder.store(args[2], vector_pointer, align=_FLOAT32_ALIGNMENT)

    return types.void(buffer, types.intp, vector), generate_code


def _overload_operator(python_operator: Any, instruction: str) -> None:
    """Implement `python_operator` for two vectors of one type with an LLVM `instruction`."""

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=_ARITHMETIC_FLAGS)

        return left(left, right), generate_code

    @overload(python_operator, jit_options=INLINE_OPTIONS, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and left == right:
            return lambda left, right: apply_instruction(left, right)
        return None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@intrinsic
def clamp(typing_context: Any, vector: Any, minimum: Any, maximum: Any) -> Any:
    """Limit each lane of `vector` to the range from `minimum` to `maximum`. NaN stays NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, lower, upper = args
        values = builder.select(builder.fcmp_ordered("<", values, lower), lower, values)
        return builder.select(builder.fcmp_ordered(">", values, upper), upper, values)

    return vector(vector, vector, vector), generate_code


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, added in a fixed order."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        n_lanes = vector.n_lanes
        while n_lanes > 1:
            n_lanes //= 2
            low_half = _emit_shuffle(builder, sums, sums, list(range(n_lanes)))
            high_half = _emit_shuffle(builder, sums, sums, list(range(n_lanes, 2 * n_lanes)))
            sums = builder.fadd(low_half, high_half)
        return builder.extract_element(sums, _INT32(0))

    return types.float32(vector), generate_code


@intrinsic
def transpose(typing_context: Any, top: Any, bottom: Any) -> Any:
    """Transpose two 8-lane vectors as a 2 x 2 matrix whose elements are groups of 4 lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low_halves = _emit_shuffle(builder, args[0], args[1], [0, 1, 2, 3, 8, 9, 10, 11])
        high_halves = _emit_shuffle(builder, args[0], args[1], [4, 5, 6, 7, 12, 13, 14, 15])
        return context.make_tuple(builder, signature.return_type, [low_halves, high_halves])

    return types.UniTuple(top, 2)(top, bottom), generate_code


def _define_prefetch(*, for_write: bool, locality: int) -> Any:
    @intrinsic
    def prefetch(typing_context: Any, buffer: Any, index: Any) -> Any:
        """Start fetching the cache line of `buffer[index]`. An index out of bounds is safe."""

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            element_pointer = _emit_element_pointer(context, builder, signature, args)
            byte_pointer = builder.bitcast(element_pointer, cgutils.voidptr_t)
            llvm_type = ir.FunctionType(ir.VoidType(), [byte_pointer.type, _INT32, _INT32, _INT32])
            function = cgutils.get_or_insert_function(builder.module, llvm_type, "llvm.prefetch.p0")
            hints = [_INT32(int(for_write)), _INT32(locality), _INT32(_DATA_CACHE)]
            builder.call(function, [byte_pointer, *hints])

        return types.void(buffer, types.intp), generate_code

    return prefetch


prefetch = _define_prefetch(for_write=False, locality=_L2_LOCALITY)
prefetch_for_write = _define_prefetch(for_write=True, locality=_L1_LOCALITY)


@intrinsic
def store_release(typing_context: Any, buffer: Any, index: Any, value: Any) -> Any:
    """Store an int64 atomically. A thread whose `load_acquire` reads it sees all earlier writes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element_pointer = _emit_element_pointer(context, builder, signature, args)
        builder.store_atomic(args[2], element_pointer, "release", _INT64_ALIGNMENT)

    return types.void(buffer, types.intp, types.int64), generate_code


@intrinsic
def load_acquire(typing_context: Any, buffer: Any, index: Any) -> Any:
    """Load an int64 atomically. See `store_release`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_pointer = _emit_element_pointer(context, builder, signature, args)
        return builder.load_atomic(element_pointer, "acquire", _INT64_ALIGNMENT, typ=_INT64)

    return types.int64(buffer, types.intp), generate_code


# Kernels call this by symbol name: Numba cannot cache code that contains a ctypes pointer.
if sys.platform == "win32":
    _system_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _system_yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("fieldwise_yield", ctypes.cast(_system_yield, ctypes.c_void_p).value)
yield_thread = types.ExternalFunction("fieldwise_yield", types.int32())
