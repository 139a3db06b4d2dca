"""The automatic choices for an image: its colour space, its ranges, and whether it gets spatial context."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from snn_torch.sampling.patches import PatchSample
from snn_torch.settings import FitConfig
from snn_torch.settings.checks import check_choice, check_count
from snn_torch.settings.config import COLOURS

_MIN_CELLS_PER_CLUSTER = 16


def resolve_image_options(band_count: int, is_photo: bool, options: dict[str, Any]) -> dict[str, Any]:
    """The estimator's options, with an image's defaults for `colour`, `scale` and `binding`."""
    check_choice("colour", colour := options.get("colour", "auto"), ("auto", *COLOURS))
    if colour == "auto":
        # Terms, given ranges and per-band pool sizes all refer to the raw bands.
        pool_sizes = [getattr(options.get("encoder"), name, 0) for name in ("narrow_fields", "wide_fields")]
        if options.get("terms") or options.get("feature_range") is not None or tuple in map(type, pool_sizes):
            colour = "none"
        else:
            colour = "lab" if is_photo and band_count == 3 else "spectral" if band_count > 3 else "none"
    # One range preserves distances between colours. The bands of a scene differ too much in spread to share one.
    defaults = {"scale": "shared" if band_count <= 3 else "feature"}
    binding = options.get("binding", "auto")
    return defaults | options | {"colour": colour, "binding": False if binding == "auto" else binding}


def check_context(context: object) -> None:
    if context != "auto":
        check_count("context", context, 0, other="auto")


def find_context_users(parts: Sequence[PatchSample], config: FitConfig, context: int | str) -> Bool[Tensor, "images"]:
    """Which images of a batch have enough cells for context. Several `parts` have one image each, and form one fit."""
    cell_counts = torch.stack([part.is_core.flatten(1).sum(1) for part in parts]).sum(0)
    if context == "auto":
        return cell_counts >= _MIN_CELLS_PER_CLUSTER * config.max_cluster_count  # not so under a small mask
    pixel_counts, min_cell_count = (
        torch.stack([part.pixel_counts for part in parts]).sum(0),
        max(2, config.min_cluster_count),
    )
    if (has_too_few := (cell_counts < min_cell_count) & (min_cell_count <= pixel_counts)).any():
        raise ValueError(
            f"context={context} gives {int(cell_counts[has_too_few][0])} cells; "
            f"expected at least {min_cell_count}: reduce context"
        )
    return cell_counts >= min_cell_count
