"""Optional transforms from a row's values to the features that the receptive neurons encode."""

from typing import Self

from jaxtyping import Float
from torch import Tensor, nn

from snn_torch.functional.ranges import Scale, learn_scale
from snn_torch.functional.spaces import MANY_BANDS, MAX_SPECTRA, compute_principal_axes, infer_white, project_spectra
from snn_torch.functional.table import multiply_precisely
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.shapes import LEVELS, Levels, Patterns

Features = Float[Tensor, "rows features"]


class Space(nn.Module):
    """Raw values to the features that the fields lie on. It keeps the raw values' ranges."""

    knots: Tensor
    slopes: Tensor

    def __init__(self, ranges: Scale) -> None:
        super().__init__()
        self.register_buffer("knots", ranges.knots)
        self.register_buffer("slopes", ranges.slopes)

    @property
    def ranges(self) -> Scale:
        return Scale(self.knots, self.slopes)

    @property
    def names(self) -> list[str]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_features={len(self.knots)}, out_features={len(self.names)}"


class LabSpace(Space):
    """sRGB to CIELAB, in which equal distances look about equally different."""

    white: Tensor

    def __init__(self, knots: Tensor, slopes: Tensor, white: Tensor) -> None:
        super().__init__(Scale(knots, slopes))
        self.register_buffer("white", white)
        self._white = float(white)  # reading the buffer would synchronise with a GPU

    @classmethod
    def from_data(cls, x: Patterns, kernel: type[Kernel] = Kernel) -> Self:
        if x.shape[1] != 3:
            raise ValueError(f'colour="lab" takes red, green and blue; got {x.shape[1]} bands')
        ranges = learn_scale(x, True, kernel.sort_columns)
        top = float(ranges.knots.max())
        white = infer_white(x.dtype, top)
        if top > 2 * white or ranges.knots.min() < -0.5 * white:
            raise ValueError('colour="lab" takes values from 0 to 1, 255 or 65,535: use colour="none" for these')
        return cls(*ranges, ranges.knots.new_tensor(white))

    @property
    def names(self) -> list[str]:
        return ["L", "a", "b"]

    def forward(self, x: Patterns, kernel: type[Kernel] = Kernel) -> Features:
        return kernel.convert_to_lab(x, self._white)


class SpectralSpace(Space):
    """Correlated bands to a few principal components."""

    axes: Tensor
    centre: Tensor

    def __init__(self, knots: Tensor, slopes: Tensor, axes: Tensor, centre: Tensor) -> None:
        super().__init__(Scale(knots, slopes))
        self.register_buffer("axes", axes)
        self.register_buffer("centre", centre)

    @classmethod
    def from_data(cls, x: Patterns, components: int, shared: bool = False, kernel: type[Kernel] = Kernel) -> Self:
        ranges = learn_scale(x, shared, kernel.sort_columns)
        levels = kernel.quantise_values(x[:: 1 + (len(x) - 1) // MAX_SPECTRA], ranges)
        axes = compute_principal_axes(levels, min(components, x.shape[1]))
        return cls(*ranges, axes, project_spectra(levels, axes).mean(0))

    @property
    def names(self) -> list[str]:
        return [f"component {index + 1}" for index in range(len(self.centre))]

    def forward(self, x: Patterns, kernel: type[Kernel] = Kernel) -> Features:
        return kernel.project_spectra(kernel.quantise_values(x, self.ranges), self.axes, self.centre)


class LinearSpace(Space):
    """A table's levels to their coordinates along `axes`.

    The axes are integers, so that float32 dot products with levels are exact in any order and on any device.
    """

    axes: Tensor
    centre: Tensor
    gains: Tensor

    def __init__(self, knots: Tensor, slopes: Tensor, axes: Tensor, centre: Tensor, gains: Tensor) -> None:
        super().__init__(Scale(knots, slopes))
        self.register_buffer("axes", axes)
        self.register_buffer("centre", centre)
        self.register_buffer("gains", gains)

    @classmethod
    def from_axes(
        cls, ranges: Scale, axes: Float[Tensor, "columns features"], centre: Float[Tensor, "features"]
    ) -> Self:
        """The space of `levels @ axes - centre`."""
        gains = axes.abs().sum(0) * (LEVELS / 2**24)
        return cls(*ranges, (axes / gains).trunc().float().contiguous(), (centre / gains).float(), gains.float())

    @property
    def names(self) -> list[str]:
        return [f"component {index + 1}" for index in range(len(self.centre))]

    def project_levels(self, levels: Levels, kernel: type[Kernel] = Kernel) -> Features:
        if len(self.axes) < MANY_BANDS:  # the kernel would normalise the brightness of more columns
            return kernel.project_spectra(levels, self.axes, self.centre).mul_(self.gains)
        return multiply_precisely(levels.float(), self.axes).sub_(self.centre).mul_(self.gains)

    def forward(self, x: Patterns, kernel: type[Kernel] = Kernel) -> Features:
        return self.project_levels(kernel.quantise_values(x, self.ranges), kernel)


class EllipticalSpace(LinearSpace):
    """Each cluster's principal axes. A coordinate z becomes z / sqrt(1 + z^2): linear near 0, and within (-1, 1)."""

    def project_levels(self, levels: Levels, kernel: type[Kernel] = Kernel) -> Features:
        return self.compress_values(super().project_levels(levels, kernel))

    @staticmethod
    def compress_values(values: Features) -> Features:
        """In place."""
        return values.div_((values * values).add_(1).sqrt_())


SPACES = {"lab": LabSpace, "spectral": SpectralSpace}
