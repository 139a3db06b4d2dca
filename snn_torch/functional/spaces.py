"""Feature spaces for images: CIELAB for photos, and principal components for multi-band scenes."""

from collections.abc import Callable
from functools import cache

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from snn_torch.functional.ranges import Scale
from snn_torch.functional.table import multiply_precisely
from snn_torch.shapes import LEVELS, AnyRows

Axes = Float[Tensor, "*images features components"]
Projections = Float[Tensor, "*images rows components"]

# Linear sRGB to XYZ, in units of the D65 white.
TO_XYZ = (
    (0.433950, 0.376210, 0.189840),
    (0.212673, 0.715152, 0.072175),
    (0.017757, 0.109467, 0.872776),
)
SRGB_KNEE, SRGB_TOE, SRGB_LIFT = 0.04045, 12.92, 0.055
LAB_KNEE, LAB_TOE = (6 / 29) ** 3, (29 / 6) ** 2 / 3
ROOT_BITS = float(0x54A21D2A)  # ROOT_BITS - bits(t) / 3 approximates bits(t^(-1/3))
LIGHTNESS = 0.35  # the weight of L against a and b: shading changes it most within one object
LAB_SCALES = (116 * LIGHTNESS, 500.0, 200.0)

MAX_SPECTRA = 4096  # enough to estimate the principal axes
MANY_BANDS = 32  # with this many bands, a spectrum's shape is more informative than its brightness
_BRIGHTNESS_EXPONENT = 0.75  # such a spectrum is divided by its norm to this power


@cache
def get_linear_light_table(device: torch.device) -> Float[Tensor, "levels"]:
    """The linear intensity of each 8-bit sRGB value, as a lookup table for kernels."""
    return linearise_srgb(torch.arange(LEVELS, device=device), LEVELS - 1.0)


def infer_white(dtype: torch.dtype, top: float) -> float:
    """The top of an 8- or 16-bit type; for others, the first of 1, 255 and 65,535 that suits values up to `top`."""
    return {torch.uint8: 255.0, torch.uint16: 65_535.0}.get(dtype, 1.0 if top < 2 else 255.0 if top < 510 else 65_535.0)


def linearise_srgb(values: Shaped[Tensor, "*batch"], white: float) -> Float[Tensor, "*batch"]:
    """sRGB's transfer function."""
    normalised = (values.to(torch.float64, memory_format=torch.contiguous_format) / white).clamp_(0, 1)
    curve = _compute_power((normalised + SRGB_LIFT) / (1 + SRGB_LIFT), 2.4)
    return torch.where(normalised > SRGB_KNEE, curve, normalised / SRGB_TOE).float()


def convert_to_lab(rgb: Shaped[Tensor, "rows 3"], white: float) -> Float[Tensor, "rows 3"]:
    """CIELAB, with L weighted by `LIGHTNESS`. Values are clamped to [0, `white`]."""
    red, green, blue = linearise_srgb(rgb.T, white)
    xyz = torch.stack([red * r + green * g + blue * b for r, g, b in TO_XYZ])
    x, y, z = torch.where(xyz > LAB_KNEE, _compute_cube_root(xyz), xyz * LAB_TOE + 4 / 29)
    return torch.stack([part * scale for part, scale in zip((y - 4 / 29, x - y, y - z), LAB_SCALES, strict=True)], 1)


def learn_weighted_scale(features: AnyRows, lightness: float, learn: Callable[[Tensor], Scale]) -> Scale:
    """A shared scale that weights L by `lightness`. So the conversion to Lab is the same for all images."""
    if lightness == LIGHTNESS:
        return learn(features)
    gains = features.new_tensor([lightness / LIGHTNESS, 1, 1], dtype=torch.float64)
    knots, slopes = learn(features * gains)
    return Scale((knots / gains[:, None]).float().double(), slopes * gains[:, None])  # the ends are features again


def project_spectra(levels: AnyRows, axes: Axes) -> Projections:
    """Project onto `axes`. Spectra of at least `MANY_BANDS` bands are also normalised for brightness."""
    spectra = levels.float()
    return _normalise_if_hyperspectral(multiply_precisely(spectra, axes), spectra)


def _normalise_if_hyperspectral(projections: Projections, spectra: AnyRows) -> Projections:
    if spectra.shape[-1] < MANY_BANDS:
        return projections
    return normalise_brightness(projections, torch.linalg.vector_norm(spectra, dim=-1, dtype=torch.float64).float())


def normalise_brightness(projections: Projections, norms: Float[Tensor, "*images rows"]) -> Projections:
    """Divide `projections` in place by a power of the `norms` of their spectra."""
    return projections.mul_(_compute_power(norms.clamp(min=1), -_BRIGHTNESS_EXPONENT)[..., None])


def compute_principal_axes(levels: AnyRows, component_count: int, is_row: Tensor | None = None) -> Axes:
    """The axes of maximum variance for `project_spectra`, to which Oja's Hebbian rule would converge.

    They are scaled to integers, so that float32 dot products with levels are exact in any order and on any device.
    """
    spectra = levels.float()
    # In float64, the order of the sums, which depends on the number of images, does not reach the integers.
    spectra = _normalise_if_hyperspectral(spectra, spectra).double()  # the projection is the identity
    weights = torch.ones_like(spectra[..., :1]) if is_row is None else is_row[..., None].double()
    spectra = spectra.sub_(weights.mT @ spectra / weights.sum(-2, keepdim=True)).mul_(weights)
    axes = torch.linalg.eigh(spectra.mT @ spectra).eigenvectors[..., -component_count:].flip(-1)
    axes = axes * axes.gather(-2, axes.abs().argmax(-2, keepdim=True)).sign()
    return (axes * (2**24 / LEVELS / axes.abs().sum(-2, keepdim=True).amax(-1, keepdim=True))).trunc().float()


def count_components(cluster_count: int | str) -> int:
    """k clusters span k - 1 dimensions, and a scene seldom has more than a few that are not noise."""
    return 8 if cluster_count == "auto" else min(max(4, int(cluster_count)), 16)


def _compute_cube_root(t: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    """By Newton's method for t^(-1/3). It uses only products and sums, so every back end rounds identically."""
    root, third = (ROOT_BITS - t.view(torch.int32).float() * (1 / 3)).int().view(torch.float32), t * (1 / 3)
    for _ in range(3):
        root = root * (4 / 3 - (third * root) * (root * root))
    return t * root * root


def _compute_power(values: Float[Tensor, "*batch"], exponent: float) -> Float[Tensor, "*batch"]:
    """Unlike `pow`, the rounding is independent of a value's index, so equal pixels stay equal."""
    return values.log().mul_(exponent).exp_()
