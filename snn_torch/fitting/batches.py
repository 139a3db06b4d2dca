"""The batches of an epoch."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from snn_torch.nn import AveragingRule, PublishedRule
from snn_torch.nn.learning import EncodedBatch
from snn_torch.shapes import Levels

MAX_BATCH_SIZE = 1 << 18  # where no batch size is given


class Batches:
    """Encoded rows, interleaved so that each batch is representative even if the rows were sorted."""

    def __init__(self, rule: AveragingRule | PublishedRule, levels: Levels, batch_size: int | None) -> None:
        self.row_count = len(levels)
        self._batch_count = math.ceil(len(levels) / (batch_size or MAX_BATCH_SIZE))
        self.rows = rule.encode_levels(levels if self._batch_count == 1 else _interleave_rows(levels))

    def __len__(self) -> int:
        return self._batch_count

    def iterate_shuffled(self, rng: np.random.Generator) -> Iterator[EncodedBatch]:
        for index in rng.permutation(len(self)).tolist():
            rows = slice(self.row_count * index // len(self), self.row_count * (index + 1) // len(self))
            yield EncodedBatch(self.rows.levels[rows], self.rows.earliest[rows])


def _interleave_rows(levels: Levels) -> Levels:
    """A stride near the golden ratio scatters the rows evenly, and needs no permutation in memory."""
    row_count, interleaved = len(levels), torch.empty_like(levels)
    candidates = range(int(0.618 * row_count) + 1, 2 * row_count + 1)
    stride = next(candidate for candidate in candidates if math.gcd(candidate, row_count) == 1)
    for start in range(0, row_count, MAX_BATCH_SIZE):
        chunk = levels[start : start + MAX_BATCH_SIZE]
        indices = start * stride % row_count + stride * torch.arange(len(chunk), device=levels.device)
        interleaved[indices % row_count] = chunk
    return interleaved
