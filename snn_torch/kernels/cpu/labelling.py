"""Labels on a CPU. State is prepared once per table, so that a call with few rows has little overhead."""

from collections.abc import Callable

import numpy as np
import torch

from snn_torch.functional.ranges import Scale
from snn_torch.kernels.cpu import quantisation
from snn_torch.kernels.cpu.candidate_filter import CandidateFilter, build_candidate_filter
from snn_torch.kernels.cpu.compilation import Array, specialise_loop
from snn_torch.kernels.cpu.deficit_sums import FEATURE_GROUP
from snn_torch.kernels.cpu.encoder import convert_values
from snn_torch.kernels.cpu.filtered_labels import compile_filtered_loop
from snn_torch.kernels.cpu.quantisation import NO_QUANTISATION, QuantisationParameters, get_parameters
from snn_torch.kernels.cpu.threads import MIN_PARALLEL_COST, count_chunks, run_chunks, run_parallel
from snn_torch.kernels.cpu.threshold_crossing import (
    MAX_STATIC_FEATURES,
    compile_winners_loop,
    get_row_cost,
    get_static_shape,
)
from snn_torch.kernels.interface import ArrayLabeller, NonFiniteError
from snn_torch.shapes import LEVELS, Margins, Patterns

# Building a filter takes about as long as labelling this many rows without one, plus this many lookups.
_FILTER_BUILD_ROWS, _FILTER_BUILD_LOOKUPS = 16 * LEVELS, 1 << 18
_VALUES_PER_THREAD = 1 << 22  # per batch, which bounds the memory for levels and for dtype conversion
_MIN_CHUNK_ROWS = 1 << 15
_MAX_SMALL_ARRAY_SIZE = 1 << 19  # values; for larger arrays the overhead of the tensor path is negligible
_LABEL_DTYPE = np.dtype(np.int32)

_FilteredLabeller = Callable[[Array, Array], int]


class Labeller:
    """Writes each row's winner. It builds a `CandidateFilter` once the number of rows justifies the cost."""

    def __init__(self, margins: Margins, table: Array) -> None:
        self.candidate_filter: CandidateFilter | None = None
        self._margins, self._table = margins, table
        self._row_cost, self._static_shape = get_row_cost(table), get_static_shape(table)
        self._scratch_pool: list[Array] = []
        break_even_rows = _FILTER_BUILD_ROWS + _FILTER_BUILD_LOOKUPS / self._row_cost
        self._rows_until_filter = break_even_rows if margins.shape[1] == LEVELS else np.inf

    def label_rows(self, x: Array, parameters: QuantisationParameters, out: Array, remaining_rows: int = 0) -> int:
        """Returns the count of `quantisation.quantise_rows`. `remaining_rows` will follow in later calls."""
        if self.candidate_filter is None:
            self._rows_until_filter -= len(x)
            if self._rows_until_filter < remaining_rows:
                self._rows_until_filter = np.inf
                self.candidate_filter = build_candidate_filter(self._margins)
        if self.candidate_filter is not None:
            return self._bind_filter(self.candidate_filter, parameters)(x, out)
        levels, count = (x, 0) if parameters is NO_QUANTISATION else quantisation.quantise_array(x, parameters)
        if count >= 0:
            run_parallel(compile_winners_loop(self._static_shape), len(x), self._row_cost, levels, self._table, out)
        return count

    def label_values(self, x: Patterns, scale: Scale, out: Array) -> None:
        batch_size = 1 + torch.get_num_threads() * _VALUES_PER_THREAD // x.shape[1]
        for start in range(0, len(x), batch_size):
            stop = min(start + batch_size, len(x))
            values = convert_values(x[start:stop], scale)
            if self.label_rows(values, get_parameters(scale, values.dtype), out[start:stop], len(x) - stop) < 0:
                raise NonFiniteError

    def create_array_labeller(self, scale: Scale, dtype: np.dtype, max_out_of_range: float) -> ArrayLabeller:
        """See `Kernel.create_array_labeller`."""
        example, is_quantised = np.empty((1, len(scale.knots)), dtype), dtype == np.uint8
        row_shape, max_row_count = example.shape[1:], _MAX_SMALL_ARRAY_SIZE // example.size
        parameters = NO_QUANTISATION if is_quantised else get_parameters(scale, dtype)
        bounds = quantisation.compute_range_bounds(scale.knots.numpy(), is_quantised)
        count_out_of_range = specialise_loop(quantisation.count_out_of_range_rows, example, bounds)
        label_filtered: _FilteredLabeller | None = None

        def label_array(x: Array) -> Array | None:
            nonlocal label_filtered
            if x.shape[1:] != row_shape or not 0 < (row_count := len(x)) <= max_row_count or not x.flags.carray:
                return None
            if label_filtered is None and self.candidate_filter is not None:
                label_filtered = self._bind_filter(self.candidate_filter, parameters, example)
            labels, max_count = np.empty(row_count, _LABEL_DTYPE), max_out_of_range * row_count
            count = label_filtered(x, labels) if label_filtered else self.label_rows(x, parameters, labels)
            # The loop's count is an upper bound on the out-of-range rows. It counts nothing for levels.
            may_exceed = (row_count if is_quantised else count) > max_count
            if count < 0 or (may_exceed and count_out_of_range(x, bounds) > max_count):
                return None
            return labels

        return label_array

    def _bind_filter(
        self, candidate_filter: CandidateFilter, parameters: QuantisationParameters, example: Array | None = None
    ) -> _FilteredLabeller:
        """`label_rows` with a filter. With an `example`, it skips type dispatch and takes only arrays of that type."""
        scale64, scale32, segment_count = parameters
        block_count, feature_count, _, lane_count = candidate_filter.deficits.shape
        static_features = feature_count if feature_count <= MAX_STATIC_FEATURES else 0
        # Byte permutation has one lane, and needs neither specialisation.
        static_blocks = int(lane_count > 1 and block_count == 1)
        is_wide = lane_count > 1 and feature_count >= FEATURE_GROUP
        loop = compile_filtered_loop(segment_count, static_features, static_blocks, lane_count, is_wide)
        fields, row_cost = (*candidate_filter, candidate_filter.tile_rows), candidate_filter.row_cost
        table, scratch_pool = self._table, self._scratch_pool
        if example is not None:
            buffers = candidate_filter.allocate_scratch(1), np.empty(0, _LABEL_DTYPE)
            loop = specialise_loop(loop, (0,) * 6, example, scale64, scale32, table, fields, *buffers)

        def label_filtered(x: Array, out: Array) -> int:
            # A single chunk skips `count_chunks` and `run_chunks`, whose call overhead is measurable at 1,000 pixels.
            row_count = len(x)
            is_small = row_count * row_cost < MIN_PARALLEL_COST
            chunk_count = 1 if is_small else count_chunks(row_count, row_cost, _MIN_CHUNK_ROWS)
            try:
                scratch = scratch_pool.pop()
            except IndexError:
                scratch = None
            if scratch is None or len(scratch) < chunk_count:
                scratch = candidate_filter.allocate_scratch(chunk_count)
            if chunk_count == 1:
                count = loop((0, 0, row_count, 1, 1, 0), x, scale64, scale32, table, fields, scratch, out)
            else:
                count = run_chunks(loop, row_count, chunk_count, x, scale64, scale32, table, fields, scratch, out)
            scratch_pool.append(scratch)
            return count

        return label_filtered
