"""Converts a run of cells between interleaved channels and one plane per channel."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from snn_torch.kernels.cpu.simd import Vector, define_intrinsic, emit_concatenation, emit_load, emit_shuffle, emit_store

RUN_LENGTH = 16  # cells, which fill a vector of floats

_FLOATS, _INTEGERS, _BYTES = (Vector(lane_type, RUN_LENGTH) for lane_type in (types.float32, types.int32, types.uint8))


@intrinsic
def store_planar(_: Any, run: Any, planes: Any, offset: Any, plane_length: Any) -> Any:
    """Store a run's interleaved levels as floats, at `offset` in each plane."""
    channel_count = run.lane_count // RUN_LENGTH

    def build_ir(builder: Any, levels: Any, planes: Any, offset: Any, plane_length: Any) -> Any:
        for channel in range(channel_count):
            channel_levels = emit_shuffle(builder, levels, levels, range(channel, run.lane_count, channel_count))
            start = builder.add(offset, builder.mul(plane_length, plane_length.type(channel)))
            emit_store(builder, planes, start, builder.uitofp(channel_levels, _FLOATS.llvm_type))
        return offset

    return define_intrinsic(types.intp(run, planes, types.intp, types.intp), build_ir)


@intrinsic
def load_interleaved(_: Any, like: Any, planes: Any, offset: Any, plane_length: Any) -> Any:
    """The inverse of `store_planar`, rounded like `context_loops.round_level`."""
    channel_count = like.lane_count // RUN_LENGTH

    def build_ir(builder: Any, _: Any, planes: Any, offset: Any, plane_length: Any) -> Any:
        parts = []
        for channel in range(channel_count):
            start = builder.add(offset, builder.mul(plane_length, plane_length.type(channel)))
            values = emit_load(builder, planes, start, _FLOATS)
            rounded = builder.fadd(values, _FLOATS.llvm_type([2.0**23] * RUN_LENGTH))
            parts.append(builder.trunc(builder.bitcast(rounded, _INTEGERS.llvm_type), _BYTES.llvm_type))
        planar = emit_concatenation(builder, parts)
        indices = (i % channel_count * RUN_LENGTH + i // channel_count for i in range(like.lane_count))
        return emit_shuffle(builder, planar, planar, indices)

    return define_intrinsic(like(like, planes, types.intp, types.intp), build_ir)
