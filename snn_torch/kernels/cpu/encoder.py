"""The CPU operations from raw values to levels."""

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from snn_torch.functional.ranges import Scale, SortedColumns
from snn_torch.functional.spaces import MANY_BANDS, get_linear_light_table, normalise_brightness
from snn_torch.kernels.cpu import cielab, quantisation, spectral_projection
from snn_torch.kernels.cpu.compilation import Array
from snn_torch.kernels.cpu.threads import run_parallel, run_tasks, split_rows
from snn_torch.kernels.interface import NonFiniteError, check_levels
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.shapes import ImageRows, Levels, Patterns


class NumbaEncoder(Kernel):
    """The `Kernel` methods that need no table."""

    @staticmethod
    def sort_columns(x: ImageRows) -> SortedColumns:
        result = x.mT.clone(memory_format=torch.contiguous_format)
        columns = result.flatten(0, 1).numpy()
        run_tasks([columns[start:stop].sort for start, stop in split_rows(*columns.shape)], columns.size)
        return result

    @staticmethod
    def quantise_values(x: Patterns, scale: Scale) -> Levels:
        values = convert_values(x, scale)
        levels, count = quantisation.quantise_array(values, quantisation.get_parameters(scale, values.dtype))
        if count < 0:
            raise NonFiniteError
        return torch.from_numpy(levels)

    @staticmethod
    def convert_to_lab(rgb: Shaped[Tensor, "rows 3"], white: float = 255.0) -> Float[Tensor, "rows 3"]:
        values, out = _convert_to_array(rgb).reshape(3 * len(rgb)), np.empty((len(rgb), 3), np.float32)
        linear = None
        if rgb.dtype == torch.uint8 and white == 255:
            linear = get_linear_light_table(rgb.device).numpy()
        else:
            light = np.empty(out.size, np.float32)
            if run_parallel(cielab.linearise_loop, out.size, 4, values, float(white), light):
                raise NonFiniteError
            values = light
        run_parallel(cielab.lab_loop, len(rgb), 3, values, linear, out.ravel())
        return torch.from_numpy(out)

    @staticmethod
    def project_spectra(levels: Levels, axes: Float[Tensor, "features components"], centre: Tensor) -> Tensor:
        if axes.shape[1] > spectral_projection.MAX_COMPONENTS:
            return Kernel.project_spectra(levels, axes, centre)
        level_array = check_levels(levels, len(axes)).contiguous().numpy()
        is_normalised = len(axes) >= MANY_BANDS
        offset = 0 if is_normalised else centre.numpy()
        arrays = spectral_projection.project_spectra(level_array, axes.numpy(), offset, is_normalised)
        projections, lengths = map(torch.from_numpy, arrays)
        return normalise_brightness(projections, lengths).sub_(centre) if is_normalised else projections


def convert_values(x: Patterns, scale: Scale) -> Array:
    """`x` as a contiguous array of a dtype that Numba supports. The loops check no bounds, so this checks its width."""
    if x.shape[1] != scale.knots.shape[0]:
        raise ValueError(f"x has {x.shape[1]} features, but scale has {scale.knots.shape[0]}")
    return _convert_to_array(x)


def _convert_to_array(x: Patterns) -> Array:
    return (x.float() if x.dtype in (torch.float16, torch.bfloat16) else x).contiguous().numpy()
