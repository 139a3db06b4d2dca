"""The first hidden layer: a pool of receptive neurons for each feature."""

from copy import copy
from functools import lru_cache
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from snn_torch.functional.encoding import field_centres, gaussian_activation, spike_times, term_activation
from snn_torch.functional.limits import Limits, clamp_levels
from snn_torch.functional.ranges import Scale, clip_values, compute_level_values, compute_positions, learn_scale
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn.spaces import Space
from snn_torch.settings import Coding
from snn_torch.settings.terms import Variables, get_categories, index_variables, parse_variables
from snn_torch.shapes import LEVELS, InputSpikes, Levels, Patterns, PoolSpikes

Values = Float[Tensor, "values"]
Activation = Float[Tensor, "values fields"]


class PopulationEncoder(nn.Module):
    """Values to input spike times. It owns all quantisation, of values to levels and of times to ticks.

    A feature whose index is in `terms` has a receptive neuron for each of its terms, instead of evenly spaced fields.
    With a `space`, the fields lie on the features that it gives, and `scale` spans those.
    """

    knots: Tensor
    slopes: Tensor
    limits: Limits  # levels are clamped to these; a learning rule narrows them
    pool_spikes: PoolSpikes

    def __init__(
        self, scale: Scale, settings: Coding = Coding(), terms: Variables | None = None, space: Space | None = None
    ) -> None:
        super().__init__()
        features = len(scale.knots)
        self.settings, self.terms = settings, index_variables(parse_variables(terms), features) or {}
        self.pool_sizes, self.space = _get_pool_sizes(settings, features), space
        self.register_buffer("knots", scale.knots.double())
        self.register_buffer("slopes", scale.slopes.double())
        self.register_buffer("limits", scale.knots.new_tensor([0, LEVELS - 1]).byte().repeat(features, 1))
        self.register_buffer("pool_spikes", self._build_pool_spikes().to(scale.knots.device))

    @classmethod
    def from_data(
        cls, x: Patterns, settings: Coding = Coding(), shared: bool = False, terms: Variables | None = None
    ) -> Self:
        return cls(learn_scale(x, shared), settings, terms)

    @property
    def scale(self) -> Scale:
        return Scale(self.knots, self.slopes)

    @property
    def ranges(self) -> Scale:
        """The ranges of the raw values."""
        return self.scale if self.space is None else self.space.ranges

    @property
    def is_active(self) -> Bool[Tensor, "features"]:
        """False for a constant feature, whose pool is silent."""
        return self.slopes[:, 0] > 0

    @property
    def is_categorical(self) -> Bool[Tensor, "features"]:
        is_categorical = torch.zeros_like(self.is_active)
        is_categorical[list(get_categories(self.terms))] = True
        return is_categorical

    @property
    def term_names(self) -> tuple[tuple[str, ...], ...]:
        """For each feature, the names of its fields; empty where it has no terms."""
        return tuple(tuple(self.terms.get(feature, ())) for feature in range(len(self.knots)))

    def with_limits(self, limits: Limits) -> Self:
        """An encoder that shares all other tensors with this one."""
        other = copy(self)
        other._buffers = self._buffers | {"limits": limits}
        return other

    def compute_features(self, x: Patterns, kernel: type[Kernel] = Kernel) -> Patterns:
        return x if self.space is None else self.space(x, kernel)

    def quantise_values(self, x: Patterns, kernel: type[Kernel] = Kernel) -> Levels:
        """Levels as learning sees them, before they are clamped to the limits."""
        return kernel.quantise_values(self.compute_features(x, kernel), self.scale)

    def compute_level_values(self) -> Float[Tensor, "levels features"]:
        return compute_level_values(self.scale)

    def compute_levels(self, x: Patterns) -> Levels:
        return clamp_levels(self.quantise_values(x), self.limits)

    def activations(self, x: Patterns) -> Float[Tensor, "rows features fields"]:
        """Each field's psi, before any rounding. Values are clipped to their range; padding gives 0."""
        return self.activate_fields(self.compute_features(x))

    def activate_fields(self, features: Patterns) -> Float[Tensor, "rows features fields"]:
        values, positions = (
            clip_values(features, self.scale).T,
            compute_positions(features, self.scale).T / (LEVELS - 1),
        )
        pools = [
            self._activate_terms(feature, values[feature])
            if feature in self.terms
            else _activate_uniform_pool(self.settings, size, position)
            for feature, (size, position) in enumerate(zip(self.pool_sizes, positions, strict=True))
        ]
        return _stack_pools(pools, 0.0).transpose(0, 1) * self.is_active[:, None]

    def forward(self, x: Patterns) -> InputSpikes:
        features = torch.arange(len(self.knots), device=x.device)
        spikes = self.pool_spikes.expand(len(features), -1, -1)[features, self.compute_levels(x).long()]
        return torch.where(self.is_active[:, None], spikes, torch.inf)

    def extra_repr(self) -> str:
        terms = {feature: tuple(variable) for feature, variable in self.terms.items()}
        return f"features={len(self.knots)}, settings={self.settings}" + (f", terms={terms}" if terms else "")

    def _activate_terms(self, feature: int, values: Values) -> Activation:
        return torch.stack([term_activation(values, term) for term in self.terms[feature].values()], 1)

    def _build_pool_spikes(self) -> PoolSpikes:
        if not self.terms and len({*self.pool_sizes}) == 1:
            return get_uniform_spikes(self.settings, self.pool_sizes[0])[None].clone()
        pools = [get_uniform_spikes(self.settings, size) for size in self.pool_sizes]
        if self.terms:
            for feature, (values, is_active) in enumerate(
                zip(self.compute_level_values().T.cpu(), self.is_active, strict=True)
            ):
                if feature in self.terms and is_active:
                    pools[feature] = _compute_spikes(self.settings, self._activate_checked_terms(feature, values))
                elif feature in self.terms:  # its pool is never read, but has the terms' size
                    pools[feature] = values.new_zeros(LEVELS, len(self.terms[feature]))
        return _stack_pools(pools, torch.inf)

    def _activate_checked_terms(self, feature: int, values: Values) -> Activation:
        activation = self._activate_terms(feature, values)
        strongest = activation.amax(1)
        if (is_uncovered := (strongest < self.settings.dead_zone) | (strongest == 0)).any():
            start = int(is_uncovered.byte().argmax())
            end = start + int(is_uncovered[start:].cumprod(0).sum()) - 1
            raise ValueError(
                f"the terms of feature {feature} ({', '.join(self.terms[feature])}) leave a gap: values from "
                f"{values[start]:.4g} to {values[end]:.4g} fire no receptive neuron, and the feature's range is "
                f"{values[0]:.4g} to {values[-1]:.4g}. Widen a term or add one"
            )
        return activation


@lru_cache(64)
def get_uniform_spikes(settings: Coding, size: tuple[int, int]) -> Float[Tensor, "levels fields"]:
    """The spikes of a pool of narrow and wide fields. The tensor is cached, and read-only."""
    spikes = _compute_spikes(
        settings, _activate_uniform_pool(settings, size, torch.linspace(0, 1, LEVELS, dtype=torch.float64))
    )
    if spikes.isinf().all(1).any():
        raise ValueError("some values fire no receptive neuron: use more or wider fields, or a smaller dead_zone")
    return spikes


def _activate_uniform_pool(settings: Coding, size: tuple[int, int], positions: Values) -> Activation:
    narrow, wide = size
    widths = positions.new_tensor([settings.narrow_width] * narrow + [settings.wide_width] * wide)
    return gaussian_activation(positions, field_centres(narrow, wide).to(positions.device), widths)


def _compute_spikes(settings: Coding, activation: Activation) -> Float[Tensor, "values fields"]:
    return spike_times(activation, settings.t_max, settings.tick, settings.dead_zone)


def _get_pool_sizes(settings: Coding, features: int) -> list[tuple[int, int]]:
    """The narrow and the wide fields of each feature."""
    sizes_by_kind = []
    for name in ("narrow_fields", "wide_fields"):
        sizes = getattr(settings, name)
        if isinstance(sizes, tuple) and len(sizes) != features:
            raise ValueError(f"{name} lists {len(sizes)} pool sizes, but the data has {features} features")
        sizes_by_kind.append(sizes if isinstance(sizes, tuple) else [sizes] * features)
    return list(zip(*sizes_by_kind, strict=True))


def _stack_pools(pools: list[Tensor], padding: float) -> Float[Tensor, "pools values fields"]:
    fields = max(pool.shape[1] for pool in pools)
    return torch.stack([nn.functional.pad(pool, (0, fields - pool.shape[1]), value=padding) for pool in pools])
