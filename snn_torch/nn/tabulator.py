"""From weights and thresholds to a lookup table."""

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.synapse import spike_response
from snn_torch.functional.table import (
    LookupTable,
    add_baseline,
    compute_arrival_times,
    find_crossing_span,
    tabulate_drives,
)
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.layer import Clock
from snn_torch.nn.synapse import compute_delay_times, compute_step_times
from snn_torch.settings import Synapses
from snn_torch.settings.checks import check_on_grid
from snn_torch.shapes import Levels, Weights

_MAX_RESPONSE_SIZE = 1 << 26  # elements; above it, distinct pools are tabulated one at a time


class Tabulator:
    """Keeps what does not depend on the weights, since the published rule builds a table for every batch."""

    def __init__(
        self, encoder: PopulationEncoder, settings: Synapses, clock: Clock, step_count: int | None = None
    ) -> None:
        """With `step_count`, tables cover only the start of the simulation."""
        check_on_grid("the encoder's tick", encoder.settings.tick, "the synapses' tick", settings.tick)
        device = encoder.knots.device
        self.settings, self._is_active = settings, encoder.is_active
        self.arrivals = compute_arrival_times(encoder.pool_spikes, compute_delay_times(settings, device))
        self._clock_potential = clock.compute_potential(settings, device)[:step_count].float()
        self._responses_by_span: dict[tuple[int, int], Tensor] = {}  # holds only the latest span

    def build_table(self, weights: Weights, thresholds: Tensor, rows: Levels | None = None) -> LookupTable:
        """With `rows`, the table covers only their levels: its entry r is that of row r."""
        baseline = self._clock_potential[:, None] - thresholds
        first, last = span = find_crossing_span(weights, baseline)
        has_one_pool = len(self.arrivals) == 1
        if rows is None and not has_one_pool and self.arrivals.numel() * (1 + last - first) > _MAX_RESPONSE_SIZE:
            pools = zip(weights.split(1, 1), self.arrivals.split(1), strict=True)
            drives = torch.cat([tabulate_drives(part, self._compute_responses(pool, span)) for part, pool in pools])
        elif rows is None:
            drives = tabulate_drives(weights, self._get_responses(span))
        elif has_one_pool:
            drives = tabulate_drives(weights, self._get_responses(span)[0, rows.T.long()])
        else:
            drives = tabulate_drives(weights, self._compute_responses(self.get_arrivals(rows).transpose(0, 1), span))
        return LookupTable(add_baseline(drives, baseline[first : last + 1], self._is_active), first)

    def get_arrivals(self, rows: Levels) -> Float[Tensor, "rows features synapses"]:
        features = torch.arange(len(self._is_active), device=rows.device)
        return self.arrivals.expand(len(features), -1, -1)[features, rows.long()]

    def _get_responses(self, span: tuple[int, int]) -> Tensor:
        if span not in self._responses_by_span:
            self._responses_by_span = {span: self._compute_responses(self.arrivals, span)}
        return self._responses_by_span[span]

    def _compute_responses(self, arrivals: Tensor, span: tuple[int, int]) -> Tensor:
        """eps(t - t_li - d_p) as [pools, levels, steps, synapses]. Step-major memory saves a copy for each table."""
        times = compute_step_times(self.settings, arrivals.device)[span[0] : span[1] + 1, None, None]
        return spike_response((times - arrivals[:, None]).float(), self.settings.tau).transpose(1, 2)
