"""The loop of `limits.find_level_limits`. A depth counts levels inwards from the lower or the upper end."""

import numpy as np

from snn_torch.functional.limits import TAIL_QUANTILE
from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.shapes import LEVELS


@inline_helper
def _get_level(depth: int, is_upper: int) -> int:
    return LEVELS - 1 - depth if is_upper else depth


@inline_helper
def _find_outermost_neuron(histograms: Array, feature: int, is_upper: int) -> tuple[int, int]:
    """The neuron whose tail is nearest to the end, and the depth of that tail."""
    outermost, min_depth = 0, LEVELS - 1
    for neuron in range(len(histograms)):
        histogram, fraction = histograms[neuron, feature], 0.0
        for depth in range(min_depth):
            fraction += histogram[np.uint64(_get_level(depth, is_upper))]
            if fraction > TAIL_QUANTILE:
                outermost, min_depth = neuron, depth
                break
    return outermost, min_depth


@inline_helper
def _compute_lead(margins: Array, neuron_count: int, neuron: int) -> np.float32:
    """By how much `neuron` exceeds all others in `margins` of [blocks, 2, LANES]."""
    potential, max_other = np.float32(0), np.float32(-np.inf)
    for other in range(neuron_count):
        block, lane = np.uint64(other) // np.uint64(LANES), np.uint64(other) % np.uint64(LANES)
        margin = margins[block, 0, lane] + margins[block, 1, lane]
        if other == neuron:
            potential = margin
        else:
            max_other = max(max_other, margin)
    return potential - max_other


@compile_loop
def level_limits_loop(span: Span, histograms: Array, table: Array, out: Array) -> None:
    for feature in range(*fork_range(span)):
        for is_upper in range(2):
            neuron, tail_depth = _find_outermost_neuron(histograms, feature, is_upper)
            best_lead, halved_depth, limit = np.float32(0), 0, 0
            for depth in range(tail_depth, -1, -1):
                lead = _compute_lead(table[feature, _get_level(depth, is_upper)], len(histograms), neuron)
                best_lead = max(best_lead, lead)
                if best_lead > 0 and lead < best_lead / 2 and not halved_depth:
                    halved_depth = depth + 1
                if best_lead > 0 and lead <= 0:
                    limit = halved_depth
                    break
            out[feature, is_upper] = _get_level(limit, is_upper)
