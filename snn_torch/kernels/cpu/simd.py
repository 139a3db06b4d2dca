"""SIMD vectors as Numba types.

Numba does not vectorise across neurons by itself. These are generic LLVM vectors, which become AVX registers on x86 and
NEON registers on Arm. Lanes are float32 or integers, and their number is a compile-time constant. An argument named
`like` supplies only its vector type. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from snn_torch.kernels.cpu.compilation import inline_helper

_NON_INTEGER_TYPES = {types.float32: ir.FloatType(), types.boolean: ir.IntType(1)}
_literal_intrinsic = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, lane_type: Any, lane_count: int) -> None:
        super().__init__(f"snn_torch.Vector({lane_type}, {lane_count})")
        self.lane_type, self.lane_count = lane_type, lane_count

    @property
    def llvm_type(self) -> Any:
        element = _NON_INTEGER_TYPES.get(self.lane_type) or ir.IntType(self.lane_type.bitwidth)
        return ir.VectorType(element, self.lane_count)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


def define_intrinsic(signature: Any, build_ir: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic's signature and code generator. `build_ir(builder, *arguments)` gets arrays as data pointers."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [
            context.make_array(type_)(context, builder, value).data if isinstance(type_, types.Array) else value
            for type_, value in zip(signature.args, arguments, strict=True)
        ]
        return build_ir(builder, *values)

    return signature, generate_code


def emit_shuffle(builder: Any, left: Any, right: Any, indices: Iterable[int]) -> Any:
    """The lanes at `indices` in the concatenation of `left` and `right`."""
    order = list(indices)
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(order))(order))


def emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    """Concatenate vectors of one type. Their number is padded to a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [emit_shuffle(builder, left, right, range(2 * left.type.count)) for left, right in pairs]
    return parts[0]


def emit_load(builder: Any, data: Any, index: Any, vector: Vector) -> Any:
    pointer = builder.bitcast(builder.gep(data, [index]), vector.llvm_type.as_pointer())
    return builder.load(pointer, align=1, typ=vector.llvm_type)


def emit_store(builder: Any, data: Any, index: Any, value: Any) -> Any:
    builder.store(value, builder.bitcast(builder.gep(data, [index]), value.type.as_pointer()), align=1)
    return value


@_literal_intrinsic
def load_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """The `lane_count` elements at a flat index of a contiguous array."""
    vector = Vector(array.dtype, lane_count.literal_value)
    return define_intrinsic(
        vector(array, types.intp, lane_count), lambda builder, data, index, _: emit_load(builder, data, index, vector)
    )


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    return define_intrinsic(vector(array, types.intp, vector), emit_store)


@intrinsic
def load_like(_: Any, array: Any, index: Any, like: Any) -> Any:
    """`load_vector` with the type of `like`."""
    return define_intrinsic(
        like(array, types.intp, like), lambda builder, data, index, _: emit_load(builder, data, index, like)
    )


@intrinsic
def load_entry(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Entry `index` of a contiguous array, viewed as an array of vectors of the type of `like`."""

    def build_ir(builder: Any, data: Any, index: Any, _: Any) -> Any:
        return emit_load(builder, data, builder.mul(index, index.type(like.lane_count)), like)

    return define_intrinsic(like(array, types.intp, like), build_ir)


@inline_helper
def store_entry(array: Any, index: int, vector: Any) -> Any:
    """The inverse of `load_entry`. Returns `vector`."""
    return store_vector(array, index * count_lanes(vector), vector)


@intrinsic
def count_lanes(_: Any, vector: Any) -> Any:
    return define_intrinsic(types.intp(vector), lambda builder, _: ir.IntType(64)(vector.lane_count))


@intrinsic
def convert_to_float(_: Any, vector: Any) -> Any:
    """Convert integer lanes to float32. A float32 vector is returned unchanged."""
    result = Vector(types.float32, vector.lane_count)
    if vector == result:
        return define_intrinsic(result(vector), lambda builder, value: value)
    instruction = "sitofp" if vector.lane_type.signed else "uitofp"
    return define_intrinsic(
        result(vector), lambda builder, value: getattr(builder, instruction)(value, result.llvm_type)
    )


@intrinsic
def reinterpret_lanes(_: Any, vector: Any, lane_type: Any) -> Any:
    """The same bits as lanes of another type."""
    result = Vector(lane_type.dtype, vector.lane_count * vector.lane_type.bitwidth // lane_type.dtype.bitwidth)
    return define_intrinsic(
        result(vector, lane_type), lambda builder, value, _: builder.bitcast(value, result.llvm_type)
    )


@intrinsic
def join_vectors(_: Any, low: Any, high: Any) -> Any:
    result = Vector(low.lane_type, 2 * low.lane_count)
    return define_intrinsic(
        result(low, low), lambda builder, left, right: emit_shuffle(builder, left, right, range(result.lane_count))
    )


def _define_expansion(get_source_index: Callable[[int, int, int], int]) -> Any:
    @intrinsic
    def expand_vector(_: Any, vector: Any, like: Any) -> Any:
        indices = [get_source_index(index, vector.lane_count, like.lane_count) for index in range(like.lane_count)]
        return define_intrinsic(
            like(vector, like), lambda builder, value, _: emit_shuffle(builder, value, value, indices)
        )

    return expand_vector


# Like `np.repeat` and `np.tile`, up to the lane count of `like`.
repeat_lanes = _define_expansion(lambda index, old_count, new_count: index * old_count // new_count)
tile_lanes = _define_expansion(lambda index, old_count, _: index % old_count)


def _define_extraction(get_indices: Callable[[int], range]) -> Any:
    @intrinsic
    def extract_half(_: Any, vector: Any) -> Any:
        half = Vector(vector.lane_type, vector.lane_count // 2)
        return define_intrinsic(
            half(vector), lambda builder, value: emit_shuffle(builder, value, value, get_indices(vector.lane_count))
        )

    return extract_half


take_even_lanes = _define_extraction(lambda lane_count: range(0, lane_count, 2))
take_odd_lanes = _define_extraction(lambda lane_count: range(1, lane_count, 2))
take_low_half = _define_extraction(lambda lane_count: range(lane_count // 2))
take_high_half = _define_extraction(lambda lane_count: range(lane_count // 2, lane_count))


@intrinsic
def load_byte(_: Any, array: Any, index: Any) -> Any:
    """One element of a contiguous uint8 array, without Numba's test for a negative index."""

    def build_ir(builder: Any, data: Any, index: Any) -> Any:
        return builder.zext(builder.load(builder.gep(data, [index])), index.type)

    return define_intrinsic(types.intp(array, types.intp), build_ir)


@intrinsic
def prefetch_line(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at a byte `offset` into `array`. An offset beyond its end is harmless."""

    def build_ir(builder: Any, data: Any, offset: Any) -> Any:
        pointer, int32 = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset]), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(prefetch, [pointer, int32(0), int32(2), int32(1)])
        return offset

    return define_intrinsic(types.intp(array, types.intp), build_ir)


@intrinsic
def add_to_element(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Add `value` to the integer at a flat index of a contiguous array."""

    def build_ir(builder: Any, data: Any, index: Any, value: Any) -> Any:
        pointer = builder.gep(data, [index])
        result = builder.add(builder.load(pointer), value)
        builder.store(result, pointer)
        return result

    return define_intrinsic(array.dtype(array, types.intp, array.dtype), build_ir)


@intrinsic
def broadcast_scalar(_: Any, value: Any, like: Any) -> Any:
    """`value` in every lane of a vector of the type of `like`."""

    def build_ir(builder: Any, scalar: Any, _: Any) -> Any:
        first = builder.insert_element(like.llvm_type(None), scalar, ir.IntType(32)(0))
        return emit_shuffle(builder, first, first, [0] * like.lane_count)

    return define_intrinsic(like(like.lane_type, like), build_ir)


@intrinsic
def get_lane_indices(_: Any, like: Any) -> Any:
    return define_intrinsic(like(like), lambda builder, _: like.llvm_type(list(range(like.lane_count))))


@intrinsic
def select_lanes(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return define_intrinsic(if_true(condition, if_true, if_true), lambda builder, *values: builder.select(*values))


@inline_helper
def take_maximum(left: Any, right: Any) -> Any:
    return select_lanes(left < right, right, left)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def build_ir(builder: Any, *values: Any) -> Any:
        function_type = ir.FunctionType(left.llvm_type, [left.llvm_type] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fmuladd.v{left.lane_count}f32")
        return builder.call(function, values)

    return define_intrinsic(left(left, left, left), build_ir)


def _define_reduction(operation: str) -> Any:
    @intrinsic
    def reduce_lanes(_: Any, vector: Any) -> Any:
        """Lanes must be non-negative. Such floats order like their bit patterns, and integers compare faster."""
        bit_count = vector.lane_type.bitwidth
        integers = ir.VectorType(ir.IntType(bit_count), vector.lane_count)

        def build_ir(builder: Any, value: Any) -> Any:
            name = f"llvm.vector.reduce.{operation}.v{vector.lane_count}i{bit_count}"
            function_type = ir.FunctionType(integers.element, [integers])
            reduce = cgutils.get_or_insert_function(builder.module, function_type, name)
            return builder.bitcast(builder.call(reduce, [builder.bitcast(value, integers)]), vector.llvm_type.element)

        return define_intrinsic(vector.lane_type(vector), build_ir)

    return reduce_lanes


reduce_min, reduce_max = _define_reduction("umin"), _define_reduction("umax")


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """The sum of float lanes, in unspecified order."""

    def build_ir(builder: Any, value: Any) -> Any:
        lane_type, name = vector.llvm_type.element, f"llvm.vector.reduce.fadd.v{vector.lane_count}f32"
        reduce = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(lane_type, [lane_type, vector.llvm_type]), name
        )
        return builder.call(reduce, [lane_type(-0.0), value], fastmath=("reassoc",))

    return define_intrinsic(vector.lane_type(vector), build_ir)


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """A comparison result as an integer, with lane 0 in the lowest bit."""
    bit_field, int64 = ir.IntType(mask.lane_count), ir.IntType(64)
    return define_intrinsic(
        types.int64(mask), lambda builder, value: builder.zext(builder.bitcast(value, bit_field), int64)
    )


def _define_operator(python_operator: Any, float_instruction: str, integer_instruction: str, *comparison: str) -> None:
    """Define an operator on vectors, from the names of LLVM instructions."""

    @type_callable(python_operator)
    def create_typer(_: Any) -> Any:
        def infer_type(left: Any, right: Any) -> Any:
            if not isinstance(left, Vector) or left != right:
                return None
            return Vector(types.boolean, left.lane_count) if comparison else left

        return infer_type

    @lower_builtin(python_operator, Vector, Vector)
    def lower_operator(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        instruction = float_instruction if signature.args[0].lane_type == types.float32 else integer_instruction
        return getattr(builder, instruction)(*comparison, *values)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "udiv")
_define_operator(operator.and_, "and_", "and_")
_define_operator(operator.xor, "", "xor")
_define_operator(operator.rshift, "", "lshr")
_define_operator(operator.lt, "fcmp_ordered", "icmp_unsigned", "<")
_define_operator(operator.le, "fcmp_ordered", "icmp_unsigned", "<=")
