"""`scalar_range`, a `range` for kernels whose loop LLVM neither unrolls nor vectorizes.

Most loops in the kernels are short, or already operate on vectors. Unrolling them slows
compilation, and selecting among the unrolled copies costs more than a short loop does.

`numba.extending` cannot define an iterator, so this module also uses `numba.core.imputils`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model


class _ScalarRangeType(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("ScalarRange", types.intp)


@register_model(_ScalarRangeType)
class _ScalarRangeModel(models.StructModel):
    def __init__(self, model_manager: Any, range_type: _ScalarRangeType) -> None:
        members = [
            ("index_pointer", types.EphemeralPointer(types.intp)),
            ("stop", types.intp),
            ("step", types.intp),
        ]
        super().__init__(model_manager, range_type, members)


@intrinsic
def scalar_range(typing_context: Any, start: Any, stop: Any, step: Any) -> Any:
    """Iterate like `range(start, stop, step)`. `step` is required, and must be positive."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start_value, stop_value, step_value = args
        index_pointer = cgutils.alloca_once_value(builder, start_value)
        return cgutils.make_anonymous_struct(builder, [index_pointer, stop_value, step_value])

    return _ScalarRangeType()(types.intp, types.intp, types.intp), generate_code


@lower_builtin("iternext", _ScalarRangeType)
@iternext_impl(RefType.BORROWED)
def _advance_iterator(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    iterator = context.make_helper(builder, signature.args[0], args[0])
    index = builder.load(iterator.index_pointer)
    result.set_valid(builder.icmp_signed("<", index, iterator.stop))
    result.yield_(index)
    builder.store(builder.add(index, iterator.step), iterator.index_pointer)
    # Empty inline assembly emits no instruction, but LLVM does not duplicate a loop that has it.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
