"""The Triton `BatchKernel`. Each method is one launch, whose grid has an axis of images."""

from functools import cached_property

import torch
import triton
from torch import Tensor

from snn_torch.functional.codes import CodeNeighbourhood, CodeStatistics, MeanCodes
from snn_torch.functional.ranges import Scale
from snn_torch.kernels.batch_backend import BatchKernel, Competition, ImageCrossings, ImageLabels
from snn_torch.kernels.cuda.code_competition import competition_kernel
from snn_torch.kernels.cuda.kernel import TritonKernel, launch_quantisation
from snn_torch.kernels.cuda.launching import fall_back_to, launch_grid
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.shapes import ImageLevels, ImageRows

_MIN_LANES = 16  # of a product on tensor cores
_TILE_ROWS = 64
_MIN_RUN_LENGTH, _MAX_RUN_LENGTH = 256, 4096  # rows per program
_PROGRAM_COUNT = 1024  # enough to fill a GPU; more would only add atomics


class TritonBatchKernel(BatchKernel):
    single = TritonKernel

    @cached_property
    def tables(self) -> TritonKernel:
        """The images are its restarts."""
        return TritonKernel(self.margins.movedim(0, 3).flatten(3), len(self.margins))

    @staticmethod
    @fall_back_to(BatchKernel.quantise_values)
    def quantise_values(x: ImageRows, scale: Scale) -> ImageLevels:
        return launch_quantisation(x, scale, None)

    @fall_back_to(BatchKernel.compute_crossings)
    def compute_crossings(self, levels: ImageLevels) -> ImageCrossings:
        return self.tables.launch_crossings(levels)

    @fall_back_to(BatchKernel.write_winners)
    def write_winners(self, levels: ImageLevels, delays: SpatialDelays | None, out: ImageLabels) -> None:
        self.tables.launch_winners(levels, delays, out)

    @staticmethod
    @fall_back_to(BatchKernel.compete)
    def compete(
        competition: Competition,
        means: MeanCodes,
        neighbourhood: CodeNeighbourhood | None,
        is_active: Tensor,
        winners: ImageLabels | None = None,
    ) -> CodeStatistics:
        levels, row_counts, codes = competition
        (image_count, row_count, feature_count), (restart_count, neuron_count) = levels.shape, means.shape[1:3]
        shapes = [means.shape[:axis_count] for axis_count in (4, 3, 2, 2, 2)]
        # One fill serves all sums. Each starts at a multiple of 16 bytes, or Triton would compile a variant.
        sizes = [shape.numel() + shape.numel() % 2 for shape in shapes]
        sums = zip(row_counts.new_zeros(sum(sizes)).split(sizes), shapes, strict=True)
        statistics = CodeStatistics(*(part[: shape.numel()].view(shape) for part, shape in sums))
        lane_count, chunk_size = max(_MIN_LANES, triton.next_power_of_2(neuron_count)), 4 if feature_count <= 4 else 8
        grid_width = restart_count * triton.cdiv(feature_count, chunk_size)
        run_length = triton.next_power_of_2(row_count * grid_width * image_count // _PROGRAM_COUNT + 1)
        run_length = min(max(run_length, _MIN_RUN_LENGTH), _MAX_RUN_LENGTH)
        launch_grid(
            competition_kernel,
            (triton.cdiv(row_count, run_length), grid_width, image_count),
            *(levels.contiguous(), row_count, row_counts.contiguous(), run_length),
            *(codes.half(), codes.square().sum(1, dtype=torch.int32)),
            *(
                means.to(torch.float16).contiguous(),
                restart_count,
                neuron_count,
                is_active.contiguous().view(torch.uint8),
            ),
            *(neighbourhood and neighbourhood.scales.contiguous(), winners, *statistics),
            FEATURES=feature_count,
            SQUARINGS=neighbourhood.squaring_count if neighbourhood else 0,
            CHUNK=chunk_size,
            ROWS=_TILE_ROWS,
            LANES=lane_count,
            num_warps=4 if lane_count <= 2 * _MIN_LANES else 8,
            num_stages=1,  # pipelining the gathers would spill registers
        )
        return statistics
