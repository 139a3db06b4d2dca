"""Labels of elliptical clusters. The back end's filter decides most rows, and the table decides the rest."""

import torch
from torch import Tensor

from snn_torch.functional.ranges import create_linear_scale
from snn_torch.kernels.torch_backend import Kernel, get_chunk_rows
from snn_torch.nn.chunks import fill_in_chunks
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.spaces import EllipticalSpace
from snn_torch.shapes import Labels, Levels, Patterns

_MIN_ROWS = 1 << 15  # they repay building the filter
_CHUNK_SIZE = 1 << 21  # levels


def benefits_from_filter(encoder: PopulationEncoder, row_count: int) -> bool:
    return isinstance(encoder.space, EllipticalSpace) and encoder.knots.is_cpu and row_count >= _MIN_ROWS


class EllipticalLabeller:
    def __init__(self, encoder: PopulationEncoder, kernel: Kernel) -> None:
        space = encoder.space
        assert isinstance(space, EllipticalSpace)
        self._space, self._scale, self._kernel = space, encoder.scale, kernel
        high = torch.ones_like(space.gains, dtype=torch.float64)
        has_unit_scale = all(map(torch.equal, self._scale, create_linear_scale(-high, high)))
        self._filter = kernel.create_ellipse_filter(space.axes, space.centre, space.gains) if has_unit_scale else None

    def fill_labels(self, x: Patterns, labels: Labels) -> Labels:
        return fill_in_chunks(self._write_labels, x, labels, self._space.axes.device, 1 + _CHUNK_SIZE // x.shape[1])

    def _write_labels(self, x: Patterns, out: Labels) -> None:
        levels = self._kernel.quantise_values(x, self._space.ranges)
        if self._filter is None:
            out.fill_(-1)
        else:
            self._filter(levels, out)
        for rows in self._kernel.find_unlabelled_rows(out).split(get_chunk_rows(x.device, len(self._scale.knots))):
            out.index_copy_(0, rows, self._find_winners(levels.index_select(0, rows)))

    def _find_winners(self, levels: Levels) -> Tensor:
        features = self._space.project_levels(levels, type(self._kernel))
        winners = levels.new_empty(len(levels), dtype=torch.int32)
        self._kernel.write_winners(self._kernel.quantise_values(features, self._scale), winners)
        return winners
