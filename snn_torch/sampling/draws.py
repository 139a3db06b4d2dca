"""Random rows of each image of a batch. An image's rows depend on the seed and on that image alone."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int64
from torch import Tensor

from snn_torch.shapes import RowCounts

Indices = Int64[Tensor, "images drawn"]


class RowPopulation(NamedTuple):
    """The rows that may be drawn: those that `valid_ranks` counts, or else each image's first `counts`."""

    counts: RowCounts
    padded_count: int
    valid_ranks: Tensor | None = None  # [images, rows]: the cumulative number of valid rows

    @classmethod
    def from_mask(cls, rows: Tensor, valid: Bool[Tensor, "images *space"] | None) -> "RowPopulation":
        """`rows` is [images, rows, features]."""
        image_count, row_count, _ = rows.shape
        if valid is None:
            return cls(torch.full((image_count,), row_count, device=rows.device), row_count)
        ranks = valid.flatten(1).cumsum(1, dtype=torch.int32 if row_count < 2**31 else torch.int64)
        return cls(ranks[:, -1].long(), row_count, ranks)

    def draw_stratified(self, size: int | None, rng: np.random.Generator) -> tuple[Indices, RowCounts]:
        """One row from each of `size` equal runs, or all rows if they are fewer; and how many are not padding."""
        size = min(size or self.padded_count, self.padded_count)
        counts = self.counts.clamp(max=size)
        positions = torch.from_numpy(np.arange(size) + rng.random(size)).to(counts.device)
        return self._locate_ranks(positions * (self.counts.double() / counts.clamp(min=1))[:, None]), counts

    def draw_with_replacement(self, size: int, rng: np.random.Generator) -> Indices:
        return self._locate_ranks(torch.from_numpy(rng.random(size)).to(self.counts.device) * self.counts[:, None])

    def _locate_ranks(self, positions: Tensor) -> Indices:
        ranks = positions.long().minimum(self.counts[:, None] - 1).clamp_(min=0)
        if self.valid_ranks is None:
            return ranks
        indices = torch.searchsorted(self.valid_ranks, ranks.to(self.valid_ranks.dtype), right=True)
        return indices.clamp_(max=self.padded_count - 1)  # an image without valid rows gives its last row
