"""Kernel launches, the checks of their arguments, and the torch fallback for a kernel that fails."""

import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from snn_torch.functional.ranges import Scale
from snn_torch.kernels.interface import SlowKernelWarning
from snn_torch.shapes import AnyRows

WARP_COUNT = 8


class LaunchError(RuntimeError):
    """A kernel could not be compiled or started."""


def fall_back_to[Method: Callable[..., Any]](reference: Callable[..., Any]) -> Callable[[Method], Method]:
    """After a `LaunchError`, the decorated method warns once and calls `reference` from then on."""

    def decorate(method: Any) -> Any:
        has_failed = False

        @wraps(method)
        def call_method(*arguments: Any, **options: Any) -> Any:
            nonlocal has_failed
            if not has_failed:
                try:
                    return method(*arguments, **options)
                except LaunchError as error:
                    message = f"{method.__qualname__} runs the slower torch back end: {error}"
                    warnings.warn(message, SlowKernelWarning, stacklevel=2)
                    has_failed = True
            return reference(*arguments, **options)

        return call_method

    return decorate


def launch_grid(kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor. Fused multiply-add is disabled, so that results round as on a CPU."""
    device = arguments[0].device
    if other_devices := {argument.device for argument in arguments if isinstance(argument, Tensor)} - {device}:
        raise ValueError(f"x is on {device}, but another kernel argument is on {other_devices.pop()}")
    if not all(grid):
        return
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, wherever the tensors are
        try:
            kernel[grid](*arguments, **{"num_warps": WARP_COUNT, "enable_fp_fusion": False} | constants)
        except Exception as error:  # Triton, its compilers and the driver each raise other types
            reason = str(error).strip().rpartition("\n")[2]
            raise LaunchError(f"a launch failed with {type(error).__name__}: {reason}") from error


def launch_kernel(
    kernel: Any, x: AnyRows, *arguments: Any, tile_rows: int = 32 * WARP_COUNT, grid_width: int = 1, **constants: Any
) -> None:
    """Run `grid_width` programs per tile of rows. The grid's third axis is the image."""
    row_count = x.shape[-2]
    grid = -(-row_count // tile_rows), grid_width, x.shape[:-2].numel()
    launch_grid(kernel, grid, x.contiguous(), row_count, *arguments, ROWS=tile_rows, **constants)


# The kernels check no bounds, so these functions validate their arguments.


def convert_scale(scale: Scale, x: AnyRows) -> tuple[Tensor, Tensor]:
    if scale.knots.shape[:-1] != (*x.shape[:-2], x.shape[-1]):
        raise ValueError(f"x has {x.shape[-1]} features, but scale has {scale.knots.shape[-2]}")
    return scale.knots.double().contiguous(), scale.slopes.double().contiguous()


def check_layout(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous tensor of shape {list(shape)}; got {list(tensor.shape)}")
    return tensor
