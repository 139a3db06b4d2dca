"""Chunked processing of any number of rows, with overlapped transfers to and from a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from snn_torch.shapes import Patterns

ChunkWriter = Callable[[Patterns, Tensor], object]  # writes the results for some rows to a tensor on their device

_TRANSFER_BYTES = (
    1 << 24
)  # bytes of rows and results in one chunk; copying them takes far longer than launching the copy
_SLOT_COUNT = 3  # one chunk each is being uploaded, processed and downloaded


def allocate_result(x: Patterns, dtype: type, *columns: int) -> Tensor:
    """A result for each row of `x`. NumPy asks the system for huge pages, which makes the first write much faster."""
    if x.is_cpu:
        return torch.from_numpy(np.empty((x.shape[0], *columns), dtype))
    return torch.empty(x.shape[0], *columns, dtype=getattr(torch, dtype.__name__), device=x.device)


def map_chunks(compute: Callable[[Tensor], Tensor], x: Tensor, chunk_rows: int) -> Tensor:
    """`compute(x)`, for at most `chunk_rows` at once."""
    return compute(x) if x.shape[0] <= chunk_rows else torch.cat([compute(chunk) for chunk in x.split(chunk_rows)])


def fill_in_chunks(write: ChunkWriter, x: Patterns, result: Tensor, device: torch.device, chunk_rows: int) -> Tensor:
    """Fill `result`, which is on the device of `x`, by computing on `device` with at most `chunk_rows` at once."""
    is_resident = x.device == device
    if is_resident and x.shape[0] <= chunk_rows:
        write(x, result)
        return result
    if x.is_cpu and device.type == "cuda":
        chunk_rows = max(1, min(chunk_rows, _TRANSFER_BYTES * len(x) // max(1, x.nbytes + result.nbytes)))
        if len(x) > chunk_rows:
            return _stream_chunks(write, x, result, device, chunk_rows)
    for chunk, out in zip(x.split(chunk_rows), result.split(chunk_rows), strict=True):
        write(chunk.to(device), results := out if is_resident else torch.empty_like(out, device=device))
        if not is_resident:
            out.copy_(results)
    return result


class _Slot:
    """One chunk's buffers. Only pinned memory can be copied while the host and the GPU do other work."""

    def __init__(self, x: Patterns, result: Tensor, device: torch.device) -> None:
        self.host_rows, self.host_results = (_allocate_buffer(chunk, torch.device("cpu")) for chunk in (x, result))
        self.rows, self.results = (_allocate_buffer(chunk, device) for chunk in (x, result))
        self.pending: tuple[torch.cuda.Event, Tensor] | None = None

    def collect_results(self) -> None:
        """Wait for the pending chunk's results and copy them to their destination. Every buffer is then free."""
        if self.pending is not None:
            (event, out), self.pending = self.pending, None
            event.synchronize()
            out.copy_(self.host_results[: len(out)])


def _allocate_buffer(template: Tensor, device: torch.device) -> Tensor:
    return torch.empty(template.shape, dtype=template.dtype, device=device, pin_memory=device.type == "cpu")


def _stream_chunks(write: ChunkWriter, x: Patterns, result: Tensor, device: torch.device, chunk_rows: int) -> Tensor:
    """Values keep their type in transfer. Only copies leave the current stream, so `write` may allocate freely."""
    main, upload, download = torch.cuda.current_stream(device), torch.cuda.Stream(device), torch.cuda.Stream(device)
    slots = [_Slot(x[:chunk_rows], result[:chunk_rows], device) for _ in range(_SLOT_COUNT)]
    pinned = x.is_contiguous() and x.is_pinned()
    upload.wait_stream(main)  # earlier kernels may still use the memory that the slots were given
    try:
        for index, start in enumerate(range(0, len(x), chunk_rows)):
            slot, chunk = slots[index % _SLOT_COUNT], x[start : start + chunk_rows]
            slot.collect_results()
            host_rows = chunk if pinned else slot.host_rows[: len(chunk)].copy_(chunk)
            with torch.cuda.stream(upload):
                device_rows = slot.rows[: len(chunk)].copy_(host_rows, non_blocking=True)
            main.wait_stream(upload)
            write(device_rows, results := slot.results[: len(chunk)])
            download.wait_stream(main)
            with torch.cuda.stream(download):
                slot.host_results[: len(chunk)].copy_(results, non_blocking=True)
            slot.pending = download.record_event(), result[start : start + chunk_rows]
        for slot in slots:
            slot.collect_results()
    finally:  # after an error too, no copy may outlive its buffers
        upload.synchronize()
        download.synchronize()
    return result
