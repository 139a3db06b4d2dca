"""The deficit sums of a `CandidateFilter` for few neurons, with one row per vector lane.

One neuron's deficits for one feature are 256 bytes, which fit four AVX-512 registers. A byte permutation across
registers (VBMI) then looks up 64 rows in about the time of two loads. The rows are first transposed into columns.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from snn_torch.kernels.cpu.compilation import CACHE_LINE_BYTES, Array, inline_helper
from snn_torch.kernels.cpu.simd import (
    Vector,
    broadcast_scalar,
    define_intrinsic,
    emit_concatenation,
    emit_load,
    emit_shuffle,
    emit_store,
    join_vectors,
    load_vector,
    prefetch_line,
    reinterpret_lanes,
    store_vector,
)
from snn_torch.kernels.cpu.threshold_crossing import MAX_STATIC_FEATURES
from snn_torch.shapes import LEVELS

TILE_ROWS = 256  # so that one neuron's sums stay in registers
TILE_COLUMNS = 16  # features per transposition; the last one reads up to this many bytes beyond the tile

_REGISTER_BYTES, _HALF_TILE = 64, TILE_ROWS // 2


def is_permutation_faster(neuron_count: int, feature_count: int) -> bool:
    """Each neuron costs a pass, and 8-bit deficits leave more rows ambiguous. Both matter less for wider rows."""
    if feature_count <= MAX_STATIC_FEATURES or neuron_count > min(6 + feature_count // 3, 24):
        return False
    return "+avx512vbmi" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@intrinsic
def _transpose_levels(_: Any, levels: Any, first: Any, feature_count: Any, columns: Any, offset: Any) -> Any:
    """Transpose the levels of 64 rows and 16 features, from the flat index `first`, into `columns`.

    Even lanes get 32 consecutive rows, and odd lanes get the rows half a tile later.
    """

    def build_ir(builder: Any, levels: Any, first: Any, feature_count: Any, columns: Any, offset: Any) -> Any:
        def load_row(lane: int) -> Any:
            row = feature_count.type(lane // 2 + lane % 2 * _HALF_TILE)
            start = builder.add(first, builder.mul(feature_count, row))
            return emit_load(builder, levels, start, Vector(types.uint8, TILE_COLUMNS))

        def interleave_bytes(left: Any, right: Any, half: int) -> Any:
            lanes = (i // 16 * 16 + 8 * half + i % 16 // 2 + i % 2 * _REGISTER_BYTES for i in range(_REGISTER_BYTES))
            return emit_shuffle(builder, left, right, lanes)

        vectors = []
        for first_lane in range(TILE_COLUMNS):
            rows = [load_row(lane) for lane in range(first_lane, _REGISTER_BYTES, TILE_COLUMNS)]
            vectors.append(emit_concatenation(builder, rows))
        for _ in range(4):  # each round swaps a bit of the vector index with a bit of the index in a 128-bit lane
            vectors = [interleave_bytes(vectors[i // 2], vectors[i // 2 + 8], i % 2) for i in range(TILE_COLUMNS)]
        for column, vector in enumerate(vectors):
            emit_store(builder, columns, builder.add(offset, offset.type(column * TILE_ROWS)), vector)
        return offset

    return define_intrinsic(types.intp(levels, types.intp, types.intp, columns, types.intp), build_ir)


@intrinsic
def _look_up_bytes(_: Any, table: Any, levels: Any) -> Any:
    """`table[levels]`, where `table` is a vector of 256 bytes."""

    def build_ir(builder: Any, table: Any, levels: Any) -> Any:
        def split_registers(vector: Any) -> list[Any]:
            starts = range(0, LEVELS, _REGISTER_BYTES)
            return [emit_shuffle(builder, vector, vector, range(start, start + _REGISTER_BYTES)) for start in starts]

        quarters, results = split_registers(table), []
        register_type = quarters[0].type
        function_type = ir.FunctionType(register_type, [register_type] * 3)
        permute = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx512.vpermi2var.qi.512")
        for indices in split_registers(levels):
            low, high = (builder.call(permute, [quarters[first], indices, quarters[first + 1]]) for first in (0, 2))
            results.append(builder.select(builder.icmp_signed("<", indices, register_type(None)), high, low))
        return emit_concatenation(builder, results)

    return define_intrinsic(levels(table, levels), build_ir)


@inline_helper
def sum_by_permutation(levels: Array, deficits: Array, columns: Array, sums: Array, next_rows: Array) -> None:
    """Write a tile's [neurons, TILE_ROWS] sums of [neurons, features, levels] deficits, and prefetch `next_rows`."""
    (neuron_count, feature_count), zero = deficits.shape[:2], broadcast_scalar(0, load_vector(sums, 0, _HALF_TILE))
    prefetch_offset, prefetch_count = 0, -(-TILE_ROWS * next_rows.itemsize // (CACHE_LINE_BYTES * neuron_count))
    for group in range(0, feature_count, TILE_COLUMNS):
        for first_row in range(0, TILE_ROWS, _REGISTER_BYTES):
            _transpose_levels(levels, first_row // 2 * feature_count + group, feature_count, columns, first_row)
        for neuron in range(neuron_count):
            # Byte pairs are summed as uint16. Subtracting the sum of the high bytes gives that of the low bytes.
            pair_sums = high_sums = zero
            for column in range(min(TILE_COLUMNS, feature_count - group)):
                for _ in range(prefetch_count):
                    prefetch_offset = prefetch_line(next_rows, prefetch_offset) + CACHE_LINE_BYTES
                table = load_vector(deficits, (neuron * feature_count + group + column) * LEVELS, LEVELS)
                column_levels = load_vector(columns, column * TILE_ROWS, TILE_ROWS)
                byte_pairs = reinterpret_lanes(_look_up_bytes(table, column_levels), np.uint16)
                pair_sums, high_sums = pair_sums + byte_pairs, high_sums + (byte_pairs >> broadcast_scalar(8, zero))
            row_sums = join_vectors(pair_sums - high_sums * broadcast_scalar(256, zero), high_sums)
            offset = neuron * TILE_ROWS
            store_vector(sums, offset, row_sums + load_vector(sums, offset, TILE_ROWS) if group else row_sums)
