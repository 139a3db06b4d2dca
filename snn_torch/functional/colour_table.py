"""A table with an entry for each 8-bit RGB colour. Blocks of 4 x 4 x 4 similar colours share a cache line."""

import torch
from jaxtyping import Int32, UInt8
from torch import Tensor

COLOUR_COUNT = 1 << 24

Colours = UInt8[Tensor, "rows 3"]


def list_colours(device: torch.device) -> Colours:
    """In the order of the table."""
    values = torch.arange(256, device=device).byte().view(64, 4)
    bands = values.view(64, 1, 1, 4, 1, 1), values.view(64, 1, 1, 4, 1), values.view(64, 1, 1, 4)
    return torch.stack(torch.broadcast_tensors(*bands), -1).view(-1, 3)


def index_colours(rgb: Colours) -> Int32[Tensor, "rows"]:
    red, green, blue = (
        ((band >> 2).int() << 6 * (3 - i)) | ((band & 3) << 2 * (2 - i)) for i, band in enumerate(rgb.T)
    )
    return red | green | blue
