"""Labels of wide rows on tensor cores.

A neuron's mid-step margin is smooth in the level, so a short code of each level turns the lookups into a matrix
product. It decides a row only if the best neuron leads by more than a bound on every error. Other rows take the exact
table.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.codes import CODE_SIZE
from snn_torch.functional.table import analyse_single_step
from snn_torch.kernels.cuda.code_competition import look_up_codes
from snn_torch.kernels.cuda.quantisation import INF, locate_tile, quantise_value
from snn_torch.shapes import Margins

UNDECIDED = -2
CHUNK_SIZE = 8  # features per product
_MAX_LANES = 128
_FULL_SCALE = 1024  # of the float16 weights
_ROUNDING_ERROR = 2.0**-22  # of one term of a float32 sum, for two neurons; tensor cores truncate

_CODE_SIZE, _UNDECIDED = tl.constexpr(CODE_SIZE), tl.constexpr(UNDECIDED)


class ProductFilter(NamedTuple):
    """Padding features have zero weights, and padding neurons a bias of -inf."""

    codes: Float[Tensor, "levels code"]
    weights: Float[Tensor, "blocks components lanes"]
    biases: Float[Tensor, "neurons"]
    min_lead: float


def build_product_filter(margins: Margins) -> ProductFilter | None:
    if (step := analyse_single_step(margins)) is None:
        return None
    neuron_count, feature_count, _ = step.mid_margins.shape
    # A term that all neurons share does not change their order, and one that all levels share is a bias.
    terms = step.mid_margins.double() - step.mid_margins.mean(0)
    biases = terms.mean(2, keepdim=True)
    terms = (terms - biases).flatten(0, 1)
    codes = torch.linalg.eigh((terms.T @ terms).cpu()).eigenvectors[:, -CODE_SIZE:].to(terms.device)
    weights = terms @ codes
    gain = _FULL_SCALE / max(float(weights.abs().max()), 1e-20)
    codes, weights = codes.half(), (gain * weights).half()

    # The errors are those of the rounded operands, at the worst level of each feature.
    errors = (weights.double() @ codes.double().T / gain - terms).view(neuron_count, feature_count, -1)
    approximation_error = float((errors.amax(0) - errors.amin(0)).amax(1).sum())
    lowest, highest = (float(extreme(step.mid_margins, (0, 2)).sum()) for extreme in (torch.amin, torch.amax))
    slope_error = step.slope_ratio * max(abs(lowest), abs(highest))
    rounding_error = (CODE_SIZE * feature_count + 8) * _ROUNDING_ERROR * step.min_slope

    lane_count = min(_MAX_LANES, max(16, triton.next_power_of_2(neuron_count)))
    padding = 0, -feature_count % CHUNK_SIZE * CODE_SIZE, 0, -neuron_count % lane_count
    weights = torch.nn.functional.pad(weights.view(neuron_count, -1), padding).unflatten(0, (-1, lane_count)).mT
    biases = torch.nn.functional.pad(gain * biases.sum((1, 2)), padding[2:], value=-torch.inf).float()
    min_lead = gain * (approximation_error + slope_error + rounding_error)
    return ProductFilter(codes.contiguous(), weights.contiguous(), biases, min_lead)


@triton.jit(do_not_specialize=["row_count"])
def product_filter_kernel(
    x: tl.tensor,
    row_count: tl.tensor,
    knots: tl.tensor,
    slopes: tl.tensor,
    level_codes: tl.tensor,  # this and the next three form a `ProductFilter`
    weights: tl.tensor,
    biases: tl.tensor,
    min_lead: tl.tensor,
    block_count: tl.tensor,
    out: tl.tensor,  # int32 [rows]
    FEATURES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A row with a NaN or an infinity is undecided, so that the exact kernel reports it."""
    start, tile_rows = locate_tile(row_count, ROWS)
    row, lane = tl.arange(0, ROWS), tl.arange(0, LANES)
    x += start * FEATURES + tl.minimum(row, tile_rows - 1)[:, None] * FEATURES
    weights += tl.arange(0, CHUNK * _CODE_SIZE)[:, None] * LANES + lane[None, :]
    best, second = tl.full([ROWS], -INF, tl.float32), tl.full([ROWS], -INF, tl.float32)
    winner, is_non_finite = tl.zeros([ROWS], tl.int32), tl.zeros([ROWS, CHUNK], tl.int32)
    for block in range(block_count):
        margins = tl.zeros([ROWS, LANES], tl.float32)
        for first in range(0, FEATURES, CHUNK):
            feature = first + tl.arange(0, CHUNK)[None, :]
            if FEATURES % CHUNK:
                feature = tl.minimum(feature, FEATURES - 1)
            value = tl.load(x + feature)
            if SEGMENTS:
                is_non_finite = tl.where(tl.abs(value.to(tl.float64)) < INF, is_non_finite, 1)
            level = quantise_value(value, feature, (knots, slopes), SEGMENTS)
            margins = tl.dot(look_up_codes(level, None, level_codes, ROWS, CHUNK), tl.load(weights), margins)
            weights += CHUNK * _CODE_SIZE * LANES
        margins += tl.load(biases + block * LANES + lane)[None, :]
        top = tl.max(margins, 1)
        top_lane = tl.min(tl.where(margins == top[:, None], lane[None, :], LANES), 1)
        runner_up = tl.max(tl.where(lane[None, :] == top_lane[:, None], -INF, margins), 1)
        second = tl.maximum(tl.maximum(second, runner_up), tl.minimum(best, top))
        winner = tl.where(top > best, block * LANES + top_lane, winner)
        best = tl.maximum(best, top)
    is_decided = (best - second > min_lead) & (tl.max(is_non_finite, 1) == 0)
    tl.store(out + start + row, tl.where(is_decided, winner, _UNDECIDED), row < tile_rows)
