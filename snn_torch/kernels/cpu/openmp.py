"""Runs a compiled loop on OpenMP threads.

A loop takes a `Span` as its first argument and calls `fork_range(span)`. If the span has several chunks, that call
re-enters the loop once per chunk on the thread team, and returns an empty range to the caller. No thread enters Python,
so the overhead is a tenth of that of tasks that wait for the GIL.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Chunk index, start, stop, chunk count, thread count, and the address of `GOMP_parallel`.
Span = tuple[int, int, int, int, int, int]

_INT32, _INT64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_WORKER_TYPE = ir.FunctionType(ir.VoidType(), [_POINTER])
_GOMP_PARALLEL_TYPE = ir.FunctionType(ir.VoidType(), [_WORKER_TYPE.as_pointer(), _POINTER, _INT32, _INT32])
_SPAN_TYPE = types.UniTuple(types.int64, 6)


def _generate_fork(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    _, start, stop, chunk_count, thread_count, address = cgutils.unpack_tuple(builder, arguments[0])
    # Shared by the threads: the next chunk index, the sum of the results, the maximum status, and the arguments.
    values = cgutils.make_anonymous_struct(builder, [_INT64(0), _INT64(0), _INT32(0), *builder.function.args])
    frame = cgutils.alloca_once_value(builder, values)
    with builder.if_then(is_parallel := builder.icmp_signed(">", chunk_count, _INT64(1))):
        worker = _generate_worker(builder.function, values.type)
        parallel = builder.inttoptr(address, _GOMP_PARALLEL_TYPE.as_pointer())
        team_size = builder.trunc(thread_count, _INT32)
        builder.call(parallel, [worker, builder.bitcast(frame, _POINTER), team_size, _INT32(0)])
        status = builder.load(cgutils.gep_inbounds(builder, frame, 0, 2))
        with builder.if_then(builder.icmp_signed(">", status, _INT32(0))):  # a chunk raised MemoryError
            builder.ret(status)
    results = start, builder.select(is_parallel, start, stop), builder.load(cgutils.gep_inbounds(builder, frame, 0, 1))
    return context.make_tuple(builder, signature.return_type, results[: len(signature.return_type)])


@intrinsic
def fork_range(_: Any, span: Any) -> Any:
    """The start and stop of the rows that this invocation of the loop must process."""
    return types.UniTuple(types.int64, 2)(_SPAN_TYPE), _generate_fork


@intrinsic
def fork_counted_range(_: Any, span: Any) -> Any:
    """`fork_range` for a loop that returns a count. The third result is the sum of the chunks' counts."""
    return types.UniTuple(types.int64, 3)(_SPAN_TYPE), _generate_fork


def _generate_worker(loop: Any, layout: Any) -> Any:
    """The function that each thread runs: it claims chunks until none remains."""
    worker = ir.Function(loop.module, _WORKER_TYPE, f"{loop.name}.worker")
    worker.linkage = "internal"
    entry_block, claim_block, run_block, exit_block = (worker.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry_block)
    frame = builder.bitcast(worker.args[0], layout.as_pointer())
    fields = [cgutils.gep_inbounds(builder, frame, 0, index) for index in range(len(layout))]
    next_chunk, total, status, *pointers = fields
    # Numba's calling convention passes the result pointer and the exception pointer first.
    result, exception, _, start, stop, chunk_count, *arguments = (builder.load(pointer) for pointer in pointers)
    result = builder.alloca(result.type.pointee)
    builder.branch(claim_block)

    builder.position_at_end(claim_block)
    chunk = builder.atomic_rmw("add", next_chunk, _INT64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", chunk, chunk_count), run_block, exit_block)

    builder.position_at_end(run_block)
    row_count, indices = builder.sub(stop, start), (chunk, builder.add(chunk, _INT64(1)))
    bounds = [builder.add(start, builder.sdiv(builder.mul(row_count, index), chunk_count)) for index in indices]
    chunk_status = builder.call(loop, [result, exception, chunk, *bounds, _INT64(1), *arguments])
    builder.atomic_rmw("max", status, chunk_status, "monotonic")
    if result.type.pointee == _INT64:
        builder.atomic_rmw("add", total, builder.load(result), "monotonic")
    builder.branch(claim_block)

    builder.position_at_end(exit_block)
    builder.ret_void()
    return worker
