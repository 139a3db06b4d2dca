"""Elliptical clusters: one neuron each, with its own norm matrix A (equation 33).

Each neuron has its own pools, on the principal axes of its cluster, in units of the cluster's standard deviations. It
is tuned to their middle, so its lateness grows as |x - v|_A^2. Its threshold delays it by the logarithm of its
cluster's volume per row.
"""

from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.fitting.finalisation import Clusters, sort_clusters, sum_clusters
from snn_torch.fitting.projection import Basis
from snn_torch.functional.ranges import Scale, create_linear_scale
from snn_torch.functional.table import LookupTable
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.model import ClusterSums, Model
from snn_torch.nn import MultipleSynapse, PopulationEncoder, SpikingLayer, SpikingNetwork, TableNetwork
from snn_torch.nn.heads import create_head
from snn_torch.nn.network import TunedNeuron
from snn_torch.nn.spaces import EllipticalSpace
from snn_torch.nn.tuning import BASE_THRESHOLD, CLOCK_RISE, create_clock, get_tuning
from snn_torch.settings import Averaging, FitConfig
from snn_torch.shapes import LEVELS, Patterns

Points = Float[Tensor, "rows components"]  # float64, in levels along a basis
Products = Float[Tensor, "terms terms rows"]
Activity = Float[Tensor, "neurons rows"]  # reductions over a few neurons are fastest in this layout

_POOL_UNIT = 13.0  # standard deviations per unit of an `EllipticalSpace`, which gives each about 10 levels
_MIN_VARIANCE = 0.5  # in squared levels
_PRIOR_ROWS = 1.0  # per component; they have the pooled covariance, and keep a small cluster from collapsing
_MAX_EPOCHS, _TOLERANCE = 30, 1e-3  # of the mean log-likelihood
_TOLERANCE_PER_PARAMETER = 0.02  # of the total log-likelihood, to which a parameter adds 0.5 by chance
_MAX_DELAY = 0.25  # in steps, so that every neuron fires in the clock's step


def compute_products(points: Points) -> Products:
    """Of each pair of a constant 1 and the components."""
    terms = torch.cat([points.new_ones(1, len(points)), points.T])
    return terms[:, None] * terms


def count_parameters(neuron_count: int, component_count: int) -> int:
    """Of the norm matrices and the delays."""
    return neuron_count * (1 + component_count * (component_count + 1) // 2)


def encode_labels(labels: Tensor, count: int) -> Activity:
    return (labels == torch.arange(count, device=labels.device)[:, None]).double()


class Ellipses(NamedTuple):
    mass: Float[Tensor, "neurons"]
    means: Float[Tensor, "neurons components"]
    covariances: Float[Tensor, "neurons components components"]

    @classmethod
    def from_activity(cls, products: Products, activity: Activity) -> Self:
        """The Hebbian sums of `compute_products`, weighted by each neuron's `activity`."""
        sums = (activity @ products.flatten(0, 1).T).unflatten(1, products.shape[:2])
        mass = sums[:, 0, 0].clamp(min=1e-9)
        moments = sums[:, 1:] / mass[:, None, None]
        means = moments[..., 0]
        return cls(mass, means, moments[..., 1:] - means[:, :, None] * means[:, None])

    def regularise_covariances(self) -> "Ellipses":
        mass, component_count = self.mass[:, None, None], self.means.shape[1]
        pooled, prior_rows = (mass * self.covariances).sum(0) / mass.sum(), _PRIOR_ROWS * component_count
        covariances = (mass * self.covariances + prior_rows * pooled) / (mass + prior_rows)
        return self._replace(covariances=covariances + torch.diag(pooled.new_full([component_count], _MIN_VARIANCE)))

    def merge_ellipses(self, other: "Ellipses") -> "Ellipses":
        fractions = (other.mass / (self.mass + other.mass))[:, None]
        shifts = other.means - self.means
        between = (1 - fractions[..., None]) * shifts[:, :, None] * shifts[:, None]
        covariances = self.covariances + fractions[..., None] * (other.covariances - self.covariances + between)
        return Ellipses(self.mass + other.mass, self.means + fractions * shifts, covariances)

    def compute_axes(self) -> tuple[Float[Tensor, "neurons components components"], Float[Tensor, "neurons"]]:
        """W with A = W W^T, and each neuron's delay in squared standard deviations."""
        variances, directions = torch.linalg.eigh(self.covariances)
        return directions * variances.rsqrt()[:, None], variances.log().sum(1) - 2 * (self.mass / self.mass.sum()).log()


class EllipticalRule:
    """All neurons have the same weights, which the averaging rule gives for the middle of a pool."""

    def __init__(self, config: FitConfig, ranges: Scale, basis: Basis) -> None:
        assert isinstance(config.learning, Averaging)
        self._config, self._ranges, self.basis = config, ranges, basis
        self._kernel_type, component_count = choose_kernel(basis.device), basis.shape[1]
        tuning = get_tuning(PopulationEncoder(self._create_scale(1), config.encoder), config.learning, config.synapses)
        middle = slice(LEVELS // 2 - 1, LEVELS // 2 + 1)
        self._weights = tuning.weights[0, middle].mean(0)
        drives = (tuning.drives[0, middle] + 2 * tuning.skew[0, middle, None]).mean(0).view(2, LEVELS).T
        peak_drives = drives[drives.sum(1).argmax()]
        # The gain keeps the lateness of the farthest row below a tenth of a step.
        self._weights, drives, peak_drives = (0.5 * tensor for tensor in (self._weights, drives, peak_drives))
        self._threshold = BASE_THRESHOLD - 0.5 + float(peak_drives.mean())
        baseline = drives.new_tensor([0, CLOCK_RISE]) - self._threshold
        self._tuned_margins = baseline + peak_drives
        self._margins = ((baseline + drives) / component_count).repeat(component_count, 1, 1)
        coordinates = drives.new_tensor([[0.0], [-1.5], [1.5]]) / _POOL_UNIT
        axes = drives.new_ones(1, component_count, 1)
        crossings = self._kernel_type.compute_pool_crossings(coordinates, axes, 0 * axes[..., 0], self._margins)
        self._earliest, *later = crossings[0].tolist()
        self._unit = (sum(later) / 2 - self._earliest) / (1.5**2 * component_count)  # steps per squared deviation

    def learn_ellipses(self, points: Points, labels: Tensor, cluster_count: int) -> tuple[Ellipses, Activity]:
        """From the clusters in `labels`. Also returns the final lateness, which is -2 log-likelihood + a constant.

        The neighbourhood is exponential: a neuron learns a row in proportion to exp(-lateness / 2).
        """
        products, activity, previous_cost = compute_products(points), encode_labels(labels, cluster_count), torch.inf
        parameter_count = count_parameters(cluster_count, points.shape[1])
        tolerance = max(_TOLERANCE, _TOLERANCE_PER_PARAMETER * parameter_count / len(points))
        for _ in range(_MAX_EPOCHS):
            ellipses = Ellipses.from_activity(products, activity).regularise_covariances()
            lateness = self.compute_lateness(ellipses, points)
            activity, log_likelihood = compute_activity(lateness)
            if previous_cost + log_likelihood < tolerance:
                break
            previous_cost = -log_likelihood
        return ellipses, lateness

    def compute_lateness(self, ellipses: Ellipses, points: Points) -> Activity:
        """In squared standard deviations. One table serves all neurons, since only their pools and delays differ."""
        axes, delays = ellipses.compute_axes()
        axes = axes.mT / _POOL_UNIT
        centres = (axes * ellipses.means[:, None]).sum(2).float()
        crossings = self._kernel_type.compute_pool_crossings(points.float(), axes.float(), centres, self._margins)
        return crossings.sub_(self._earliest).div_(self._unit).add_(delays.float()[:, None])

    def build_network(self, ellipses: Ellipses) -> SpikingNetwork:
        config, (neuron_count, component_count) = self._config, ellipses.means.shape
        axes, delays = ellipses.compute_axes()
        axes = axes / _POOL_UNIT
        space = EllipticalSpace.from_axes(
            self._ranges, (self.basis @ axes).transpose(0, 1).flatten(1), (ellipses.means[:, None] @ axes).flatten()
        )
        feature_count = neuron_count * component_count
        encoder = PopulationEncoder(self._create_scale(feature_count), config.encoder, space=space)
        gains = torch.eye(neuron_count, device=axes.device).repeat_interleave(component_count, 1) / component_count
        weights = (gains[..., None] * self._weights).unflatten(2, (-1, config.synapses.delays))
        thresholds = self._threshold + CLOCK_RISE * (self._unit * (delays - delays.min())).clamp(max=_MAX_DELAY)
        clock, clock_step = create_clock(config.encoder, config.synapses)
        layer = SpikingLayer(MultipleSynapse(weights, config.synapses), thresholds.float(), clock)
        tuned_margins = (self._tuned_margins / feature_count)[:, None].repeat(feature_count, LEVELS, 1, 1)
        tuned = TunedNeuron(LookupTable(tuned_margins, clock_step), axes.new_zeros(()))
        return SpikingNetwork(encoder, layer, tuned, create_head(config.head, axes.new_zeros(2, neuron_count)))

    def build_clusters(
        self, ellipses: Ellipses, x: Patterns, weight: float = 1.0, earlier_sums: ClusterSums | None = None
    ) -> Clusters:
        """Each row of `x` counts `weight` times. With `earlier_sums`, the clusters keep their order."""
        head, network = self._config.head, self.build_network(ellipses)
        table = TableNetwork(network, copy=False)
        sums = sum_clusters(x, table.lateness(x), network.encoder, head, weight)
        sums = sums if earlier_sums is None else earlier_sums.add_sums(sums)
        keep_order = earlier_sums is not None
        order, centres, sums = sort_clusters(table.kernel.compute_crossings, network.encoder, sums, x, head, keep_order)
        return Clusters(self.build_network(Ellipses(*(tensor[order] for tensor in ellipses))), centres, None, sums)

    def _create_scale(self, feature_count: int) -> Scale:
        high = self.basis.new_ones(feature_count)
        return create_linear_scale(-high, high)


def compute_activity(lateness: Activity) -> tuple[Activity, float]:
    """exp(-lateness / 2), normalised over the neurons; and the mean log-likelihood, up to a constant."""
    first = lateness.amin(0)
    activity = (first - lateness).mul_(0.5).clamp_(min=-50).exp_()
    totals = activity.sum(0)
    return activity.div_(totals).double(), float(totals.log().sub_(first, alpha=0.5).mean(dtype=torch.float64))


def update_model(model: Model, x: Patterns) -> Model:
    """`partial_fit`: each neuron adds the rows that it wins to its centre and its norm matrix."""
    space, cluster_count = model.network.encoder.space, model.cluster_count
    assert isinstance(space, EllipticalSpace)
    gains = _POOL_UNIT * space.gains.double()
    axes = (space.axes * gains).unflatten(1, (cluster_count, -1)).transpose(0, 1)
    basis = torch.linalg.qr(axes[0]).Q
    inverses = torch.linalg.inv(basis.T @ axes)
    means = ((space.centre * gains).view(cluster_count, 1, -1) @ inverses)[:, 0]
    ellipses, sums = Ellipses(model.sums.row_counts, means, inverses.mT @ inverses), model.sums
    rule = EllipticalRule(model.config, space.ranges, basis)
    for rows in x.split(1 << 14):
        rows = rows.to(basis.device)
        points = choose_kernel(basis.device).quantise_values(rows, space.ranges).double() @ basis
        activity, _ = compute_activity(rule.compute_lateness(ellipses, points))
        learnt = Ellipses.from_activity(compute_products(points), activity)
        ellipses = ellipses.merge_ellipses(learnt.regularise_covariances())
        sums = (clusters := rule.build_clusters(ellipses, rows, earlier_sums=sums)).sums
    return model._replace(**clusters._asdict())
