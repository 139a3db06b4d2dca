"""The kernel of `Kernel.look_up_colours`."""

import triton
import triton.language as tl

from snn_torch.kernels.cuda.quantisation import load_column, locate_tile


@triton.jit(do_not_specialize=["row_count"])
def colour_table_kernel(
    rgb: tl.tensor, row_count: tl.tensor, table: tl.tensor, out: tl.tensor, ROWS: tl.constexpr
) -> None:
    start, tile_rows = locate_tile(row_count, ROWS)
    index = tl.zeros([ROWS], tl.int32)
    for band in tl.static_range(3):
        value = load_column(rgb + 3 * start, tile_rows, band, 3, ROWS).to(tl.int32)
        index |= ((value >> 2) << (18 - 6 * band)) | ((value & 3) << (4 - 2 * band))
    row = tl.arange(0, ROWS)
    # The labels are not read again, so they should not displace the table from the cache.
    tl.store(out + start + row, tl.load(table + index).to(tl.int32), row < tile_rows, eviction_policy="evict_first")
