"""The first cluster to fire in each cell of a grid over the levels, so that most rows take one lookup."""

import torch
from torch import Tensor

from snn_torch.kernels.torch_backend import Kernel, get_chunk_rows
from snn_torch.nn.chunks import fill_in_chunks, map_chunks
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.spaces import LinearSpace
from snn_torch.shapes import LEVELS, Labels, Levels, Patterns

_CELLS_PER_FEATURE = {2: LEVELS, 3: 32, 4: 16}  # by feature count
_MIN_ROWS, _MIN_COARSE_ROWS = LEVELS**2, 4 * LEVELS**2  # they repay building a grid of single levels, or of ranges
_MIN_COARSE_NEURONS = 9  # fewer are ranked as fast as a coarse grid is read
_ROUNDING_ERROR = 2e-6  # of the difference between two crossings, in steps


def benefits_from_grid(encoder: PopulationEncoder, assemblies: Tensor | None, row_count: int) -> bool:
    """For many rows, and bound clusters in up to four features or elliptical ones in two."""
    feature_count = len(encoder.ranges.knots)
    if encoder.space is not None or assemblies is None:
        return isinstance(encoder.space, LinearSpace) and feature_count == 2 and row_count >= _MIN_ROWS
    if feature_count == 2:
        return row_count >= _MIN_ROWS
    is_large = row_count >= _MIN_COARSE_ROWS and len(assemblies) >= _MIN_COARSE_NEURONS
    return is_large and feature_count in _CELLS_PER_FEATURE and assemblies.is_cpu


class LabelGrid:
    """A cell has the label -1 unless all its rows have the same cluster. The table labels the rows of such cells."""

    def __init__(self, encoder: PopulationEncoder, kernel: Kernel, assemblies: Tensor | None) -> None:
        self._encoder, self._kernel = encoder, kernel
        feature_count, device = len(encoder.ranges.knots), encoder.knots.device
        self._clusters = (torch.arange(kernel.neuron_count, device=device) if assemblies is None else assemblies).int()
        size = _CELLS_PER_FEATURE[feature_count]
        cells = torch.cartesian_prod(*[torch.arange(size, device=device).byte()] * feature_count)
        labels = self._label_levels(cells) if size == LEVELS else self._label_ranges(cells, size)
        self._labels = labels.view([size] * feature_count)

    def fill_labels(self, x: Patterns, labels: Labels) -> Labels:
        device = self._labels.device
        return fill_in_chunks(self._write_labels, x, labels, device, get_chunk_rows(device, 2))

    def _write_labels(self, x: Patterns, out: Labels) -> None:
        levels = self._kernel.quantise_values(x, self._encoder.ranges)
        self._kernel.look_up_cells(levels, self._labels, out)
        if len(self._labels) < LEVELS:
            rows = self._kernel.find_unlabelled_rows(out)
            out.index_copy_(0, rows, self._label_levels(levels.index_select(0, rows)))

    def _label_levels(self, levels: Levels) -> Labels:
        kernel, space = self._kernel, self._encoder.space
        if isinstance(space, LinearSpace):
            levels = kernel.quantise_values(space.project_levels(levels, type(kernel)), self._encoder.scale)
        winners = levels.new_empty(len(levels), dtype=torch.int32)
        kernel.write_winners(levels, winners)
        return self._clusters.index_select(0, winners)

    def _label_ranges(self, cells: Levels, size: int) -> Labels:
        """A crossing rises as any margin falls, so the extreme margins of a cell bound the crossings of its rows."""
        margins = self._kernel.margins.unflatten(1, (size, -1))
        latest, earliest = type(self._kernel)(margins.amin(2)), type(self._kernel)(margins.amax(2))
        exclusions = torch.where(self._clusters[:, None] == self._clusters, torch.inf, 0)

        def label_cells(chunk: Levels) -> Labels:
            crossings, winners = (tensor[:, 0] for tensor in latest.find_first_spikes(chunk, 1))
            competitors = exclusions.index_select(0, winners.clamp_(min=0)).add_(earliest.compute_crossings(chunk))
            return self._clusters[winners].where(crossings + _ROUNDING_ERROR < competitors.amin(1), -1)

        return map_chunks(label_cells, cells, get_chunk_rows(cells.device, len(exclusions)))
