"""The Numba `BatchKernel`. A CPU has no launches to save, so it applies each image's table in turn."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.codes import CodeNeighbourhood, CodeStatistics, MeanCodes
from snn_torch.functional.ranges import Scale, select_scale
from snn_torch.kernels.batch_backend import (
    BatchKernel,
    Competition,
    ImageCrossings,
    ImageEncoder,
    ImageLabels,
    select_images,
)
from snn_torch.kernels.cpu.code_competition import compile_competition_loop, count_levels_loop
from snn_torch.kernels.cpu.kernel import NumbaKernel
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.shapes import LEVELS, ImageLevels, ImageRows, Levels, Patterns, RowCounts

_MAX_STATIC_FEATURES = 4  # each static size costs a compilation


class NumbaBatchKernel(BatchKernel):
    single = NumbaKernel

    @cached_property
    def kernels(self) -> list[NumbaKernel]:
        return [NumbaKernel(margins) for margins in self.margins]

    @staticmethod
    def quantise_values(x: ImageRows, scale: Scale) -> ImageLevels:
        return _stack_images([NumbaKernel.quantise_values(rows, select_scale(scale, i)) for i, rows in enumerate(x)])

    @classmethod
    def compute_features(cls, x: ImageRows, encoder: ImageEncoder) -> ImageRows:
        if encoder.axes is None or encoder.centre is None:
            return super().compute_features(x, encoder)
        levels = cls.quantise_values(x, encoder.ranges)
        return _stack_images([*map(NumbaKernel.project_spectra, levels, encoder.axes, encoder.centre)])

    def compute_crossings(self, levels: ImageLevels) -> ImageCrossings:
        return _stack_images([*map(NumbaKernel.compute_crossings, self.kernels, levels)])

    def write_winners(self, levels: ImageLevels, delays: SpatialDelays | None, out: ImageLabels) -> None:
        self._write_each_image(levels, None, delays, out)

    def write_labels(self, x: ImageRows, encoder: ImageEncoder, delays: SpatialDelays | None, out: ImageLabels) -> None:
        self._write_each_image(x, encoder, delays, out)

    @staticmethod
    def compete(
        competition: Competition,
        means: MeanCodes,
        neighbourhood: CodeNeighbourhood | None,
        is_active: Tensor,
        winners: ImageLabels | None = None,
    ) -> CodeStatistics:
        levels, row_counts, codes = (tensor.contiguous().numpy() for tensor in competition)
        (_, row_count, feature_count), neuron_count = levels.shape, means.shape[2]
        out = tuple(np.zeros(means.shape[:axis_count], np.int64) for axis_count in (4, 3, 2, 2, 2))
        jobs = np.argwhere(is_active.numpy()).copy()
        loop = compile_competition_loop(
            feature_count if feature_count <= _MAX_STATIC_FEATURES else 0,
            int(neuron_count <= LANES),
            -1 if neighbourhood is None else neighbourhood.squaring_count,
        )
        arguments = (
            (levels, row_counts, np.column_stack([codes, np.square(codes).sum(1)]).astype(np.int32)),
            means.contiguous().numpy(),
            np.empty((0, 0), np.float32) if neighbourhood is None else neighbourhood.scales.contiguous().numpy(),
            np.empty((0, 0), np.int32) if winners is None else winners.numpy(),
        )
        run_parallel(loop, len(jobs), row_count * feature_count * (2 + neuron_count // LANES), jobs, *arguments, out)
        return CodeStatistics(*map(torch.from_numpy, out))

    @staticmethod
    def count_levels(levels: ImageLevels, row_counts: RowCounts, winners: ImageLabels, neuron_count: int) -> Tensor:
        counts = np.zeros((len(levels), neuron_count, levels.shape[2], LEVELS), np.int32)
        arguments = (tensor.contiguous().numpy() for tensor in (levels, row_counts, winners))
        run_parallel(count_levels_loop, len(levels), levels[0].numel(), *arguments, counts)
        return torch.from_numpy(counts).float()

    def sum_clusters(
        self, x: ImageRows, levels: ImageLevels, row_counts: RowCounts, scale: Scale
    ) -> tuple[Tensor, Tensor]:
        images = zip(self.kernels, x, levels, row_counts.tolist(), map(Scale, *scale), strict=True)
        sums = [
            kernel.sum_clusters(rows[:count], kernel.compute_crossings(image_levels[:count]), image_scale)
            for kernel, rows, image_levels, count, image_scale in images
        ]
        cluster_sizes, value_sums = map(torch.stack, zip(*sums, strict=True))
        return cluster_sizes, value_sums

    def _write_each_image(
        self, x: ImageRows, encoder: ImageEncoder | None, delays: SpatialDelays | None, out: ImageLabels
    ) -> None:
        for index, (kernel, rows, labels) in enumerate(zip(self.kernels, x, out, strict=True)):
            encode = partial(self._encode_image, encoder and select_images(encoder, slice(index, index + 1)))
            if delays is None:
                kernel.write_winners(encode(rows), labels)
            else:
                kernel.write_delayed_winners(rows, encode, delays._replace(steps=delays.steps[index]), labels)

    def _encode_image(self, encoder: ImageEncoder | None, x: Patterns) -> Levels:
        return x if encoder is None else self.encode_values(x[None], encoder)[0]


def _stack_images(results: list[Tensor]) -> Tensor:
    """Without a copy of a single large image."""
    return results[0][None] if len(results) == 1 else torch.stack(results)
