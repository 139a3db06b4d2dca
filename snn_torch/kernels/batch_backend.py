"""The operations on a batch of images, each with its own network, in plain torch. Other back ends are subclasses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int32
from torch import Tensor

from snn_torch.functional import codes, ranges, spaces, table
from snn_torch.functional.codes import CodeNeighbourhood, CodeStatistics, LevelCodes, MeanCodes
from snn_torch.functional.firing import first_crossing
from snn_torch.functional.ranges import Scale
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.shapes import LEVELS, ImageLevels, ImageRows, RowCounts

ImageLabels = Int32[Tensor, "images rows"]
ImageMargins = Float[Tensor, "images features levels steps neurons"]
ImageCrossings = Float[Tensor, "images rows neurons"]

_MAX_TEMPORARY_SIZE = 1 << 26  # elements


class ImageEncoder(NamedTuple):
    """For each image, the parameters that turn its pixels into levels."""

    colour: str
    ranges: Scale  # of the raw values
    scale: Scale  # of the features
    axes: Float[Tensor, "images bands features"] | None = None  # this and `centre` are those of a spectral space
    centre: Float[Tensor, "images features"] | None = None
    white: float = 255.0  # for Lab


class Competition(NamedTuple):
    """The rows that the neurons of every restart compete for."""

    levels: ImageLevels
    row_counts: RowCounts
    codes: LevelCodes


def map_tensors(function: Callable[..., Tensor], *records: Any) -> Any:
    """Apply `function` to the corresponding tensors of nested named tuples. Other fields are those of the first."""
    if isinstance(first := records[0], Tensor):
        return function(*records)
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        return type(first)(*(map_tensors(function, *fields) for fields in zip(*records, strict=True)))
    return first


def select_images[Record](record: Record, index: slice | Tensor) -> Record:
    """For a record whose tensors all start with the image axis."""
    return map_tensors(
        lambda tensor: tensor[index] if isinstance(index, slice) else ranges.take_rows(tensor, index), record
    )


class BatchKernel:
    """One single-step lookup table per image. Values must be finite."""

    single: type[Kernel] = Kernel  # the same back end for one table

    def __init__(self, margins: ImageMargins) -> None:
        self.margins = margins

    # From values to levels.

    @staticmethod
    def quantise_values(x: ImageRows, scale: Scale) -> ImageLevels:
        return ranges.quantise_values(x, scale)

    @classmethod
    def compute_features(cls, x: ImageRows, encoder: ImageEncoder) -> ImageRows:
        if encoder.colour == "lab":
            return cls.single.convert_to_lab(x.flatten(0, 1), encoder.white).view(x.shape)
        if encoder.axes is None or encoder.centre is None:
            return x
        return spaces.project_spectra(cls.quantise_values(x, encoder.ranges), encoder.axes).sub_(
            encoder.centre[:, None]
        )

    @classmethod
    def encode_values(cls, x: ImageRows, encoder: ImageEncoder) -> ImageLevels:
        return cls.quantise_values(cls.compute_features(x, encoder), encoder.scale)

    # From levels to labels.

    def compute_crossings(self, levels: ImageLevels) -> ImageCrossings:
        return first_crossing(table.look_up_margins(levels, self.margins))

    def write_winners(self, levels: ImageLevels, delays: SpatialDelays | None, out: ImageLabels) -> None:
        """Each row's first neuron, after any `delays`."""
        for images in _split_images(len(levels), levels.shape[1] * self.margins[0, 0, 0].numel()):
            crossings = BatchKernel(self.margins[images]).compute_crossings(levels[images])
            if delays is not None:
                crossings += select_images(delays, images).interpolate_pixels(levels.shape[1])
            out[images] = crossings.argmin(2)

    def write_labels(self, x: ImageRows, encoder: ImageEncoder, delays: SpatialDelays | None, out: ImageLabels) -> None:
        """`write_winners` of raw values."""
        self.write_winners(self.encode_values(x, encoder), delays, out)

    # Learning.

    @staticmethod
    def compete(
        competition: Competition,
        means: MeanCodes,
        neighbourhood: CodeNeighbourhood | None,
        is_active: Bool[Tensor, "images restarts"],
        winners: ImageLabels | None = None,
    ) -> CodeStatistics:
        """One epoch's sums, for integer `means`. Without a `neighbourhood`, only the winners learn.

        With a single restart, `winners` receives each row's neuron.
        """
        _, restart_count, neuron_count, component_count = means.shape
        size = competition.levels.shape[1] * max(restart_count * neuron_count, component_count)
        results = []
        for images in _split_images(len(means), size):
            part = competition._replace(levels=competition.levels[images], row_counts=competition.row_counts[images])
            arguments = select_images(neighbourhood, images), is_active[images], select_images(winners, images)
            results.append(_compete_densely(part, means[images], *arguments))
        return map_tensors(lambda *parts: torch.cat(parts), *results)

    @staticmethod
    def count_levels(
        levels: ImageLevels, row_counts: RowCounts, winners: ImageLabels, neuron_count: int
    ) -> Float[Tensor, "images neurons features levels"]:
        """How many of the rows that each neuron wins have each level."""
        image_count, row_count, feature_count = levels.shape
        counts = levels.new_zeros(image_count, feature_count, neuron_count * LEVELS, dtype=torch.float32)
        indices = torch.add(levels.mT, winners.long()[:, None], alpha=LEVELS)
        counts.scatter_add_(2, indices, ranges.find_rows(row_counts, row_count).float()[:, None].expand_as(indices))
        return counts.unflatten(2, (-1, LEVELS)).transpose(1, 2).contiguous()

    def sum_clusters(
        self, x: ImageRows, levels: ImageLevels, row_counts: RowCounts, scale: Scale
    ) -> tuple[Float[Tensor, "images neurons"], Float[Tensor, "images neurons features"]]:
        """`Kernel.sum_clusters` of each image's rows `x`, whose `levels` decide their clusters."""
        self.write_winners(levels, None, winners := levels.new_empty(levels.shape[:2], dtype=torch.int32))
        is_row = ranges.find_rows(row_counts, x.shape[1])
        members = winners.where(is_row, -1)[:, None] == torch.arange(self.margins.shape[4], device=x.device)[:, None]
        return members.sum(2).double(), members.double() @ ranges.clip_values(x, scale)


def _split_images(image_count: int, size_per_image: int) -> list[slice]:
    step = max(1, _MAX_TEMPORARY_SIZE // size_per_image)
    return [slice(start, start + step) for start in range(0, image_count, step)]


def _compete_densely(
    competition: Competition,
    means: MeanCodes,
    neighbourhood: CodeNeighbourhood | None,
    is_active: Tensor,
    winners: Tensor | None,
) -> CodeStatistics:
    row_codes = codes.look_up_codes(competition.levels, competition.codes)
    distances = codes.compute_distances(means.flatten(1, 2), codes.extend_codes(row_codes)).unflatten(
        1, means.shape[1:3]
    )
    nearest, winner = distances.min(2, keepdim=True)
    is_counted = ranges.find_rows(competition.row_counts, row_codes.shape[1])[:, None] & is_active[..., None]
    if neighbourhood is None:
        phi = (winner == torch.arange(means.shape[2], device=means.device)[:, None]).float() * codes.WINNER_PHI
    else:
        scaled_gaps = (distances - nearest) * neighbourhood.scales[..., None, None]
        phi = codes.compute_phi(scaled_gaps, neighbourhood.squaring_count)
    phi *= is_counted[:, :, None]
    if winners is not None:
        winners.copy_(winner[:, 0, 0].where(is_counted[:, 0], winners))
    nearest = nearest[:, :, 0].long() * is_counted
    rows = torch.arange(row_codes.shape[1], device=means.device)
    return CodeStatistics(
        code_sums=(phi.flatten(1, 2).double() @ row_codes.double()).long().view(means.shape),
        mass=phi.sum(3).long(),
        distance_sums=nearest.sum(2),
        costs=(nearest >> codes.COST_SHIFT).square().sum(2),
        farthest=(((nearest << 32) + rows) * is_counted).amax(2),
    )
