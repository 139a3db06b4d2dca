"""How a report shows the data: an image as embedded pictures, and a table as points in a plane."""

import base64
import io
import re

import numpy as np
from PIL import Image

from snn_torch.cli.report.validity import standardise_rows
from snn_torch.io.contents import Array, Contents

CONFIDENCE_CAPTION = "Confidence: 0 is dark blue, and 1 is yellow"
_CONFIDENCE_GRADIENT = np.array([[20, 10, 50], [70, 50, 140], [30, 145, 150], [250, 215, 60]])
_GAMMA = 0.7  # reflectance is linear, and would leave vegetation nearly black
_COLOURS = ("red", "green", "blue")
_OTHER_BAND_WORDS = {"edge", "coastal", "ultra", "deep", "far", "infra"}
_BAND_NUMBER = re.compile(r"b0?(\d+a?)")
# The surface reflectance of Landsat 4, 5 and 7 lacks band 6. That of Landsat 8 and 9 has all of 1 to 7.
_THEMATIC_MAPPER_BANDS = (set("123457"), set("123"))
_MAX_MULTISPECTRAL_BANDS = 24


def compute_confidence_colours(confidence: Array) -> Array:
    stops = np.linspace(0, 1, len(_CONFIDENCE_GRADIENT))
    return np.stack([np.interp(confidence, stops, channel) for channel in _CONFIDENCE_GRADIENT.T], -1).astype(np.uint8)


def render_pictures(image: Contents, numbers: Array, confidence: Array, colours: Array) -> dict[str, str]:
    """The input, its clusters and their confidence as data URLs, with their captions as keys."""
    rgb, input_caption = _convert_to_rgb(image, numbers > 0)
    confidence_levels = np.where(numbers > 0, 1 + confidence * 254.5, 0).astype(np.uint8)
    confidence_palette = np.vstack([colours[:1], compute_confidence_colours(np.linspace(0, 1, 255))])
    layers = {
        input_caption: (rgb, None),
        "Clusters": (numbers.astype(np.uint8), colours) if len(colours) <= 256 else (colours[numbers], None),
        CONFIDENCE_CAPTION: (confidence_levels, confidence_palette),
    }
    rotations = 1 if image.axes == "XY" else 0  # the second axis of NIfTI points up
    return {name: _encode_data_url(np.rot90(pixels, rotations), palette) for name, (pixels, palette) in layers.items()}


def project_rows(rows: Array, names: list[str]) -> tuple[Array, list[str]]:
    """Two coordinates for each row, and the titles of the two axes."""
    if len(names) == 1:
        return np.column_stack([rows, np.arange(len(rows))]), [*names, "order in the sample"]
    if len(names) == 2:
        return rows, list(names)
    left_vectors, singular_values, _ = np.linalg.svd(standardise_rows(rows), full_matrices=False)
    points = np.pad(left_vectors * singular_values, [(0, 0), (0, 1)])[:, :2]  # a single row has only one component
    variances = np.square(np.append(singular_values, 0))
    fractions = variances / max(variances.sum(), 1e-300)
    return points, [f"principal component {axis + 1} ({fractions[axis]:.0%} of the variance)" for axis in (0, 1)]


def _encode_data_url(pixels: Array, palette: Array | None) -> str:
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    if palette is None:
        image.save(file, image_format := "jpeg", quality=88)
    else:
        image.putpalette(palette.tobytes())
        image.save(file, image_format := "png", transparency=0, compress_level=1)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"


def find_natural_colour_bands(names: list[str]) -> list[int] | None:
    """The indices of red, green and blue: by those words, or by the band numbers of Sentinel-2 and Landsat."""
    words = [re.findall(r"[a-z\d]+", name.casefold()) for name in names]
    colours = [next((i for i, name in enumerate(words) if _is_colour(name, colour)), None) for colour in _COLOURS]
    if None not in colours:
        return [index for index in colours if index is not None]
    matches = (next(filter(None, map(_BAND_NUMBER.fullmatch, name)), None) for name in words)
    bands = {match[1]: index for index, match in enumerate(matches) if match}
    numbers = "321" if set(bands) in _THEMATIC_MAPPER_BANDS else "432"
    is_multispectral = len(names) <= _MAX_MULTISPECTRAL_BANDS
    return [bands[number] for number in numbers] if is_multispectral and set(numbers) <= set(bands) else None


def _is_colour(words: list[str], colour: str) -> bool:
    return colour in words and not _OTHER_BAND_WORDS.intersection(words)


def _convert_to_rgb(image: Contents, valid: Array) -> tuple[Array, str]:
    """Pixels and a caption. An 8-bit photo is unchanged; other images get a contrast stretch of up to three bands."""
    if image.white == 255:
        return np.broadcast_to(image.values, (*valid.shape, 3)).astype(np.uint8), "Input"
    count = len(image.names)
    default_bands = {1: [0, 0, 0], 2: [0, 1, 0], 3: [0, 1, 2]}.get(count, [3 * count // 4, count // 2, count // 4])
    natural_bands = find_natural_colour_bands(image.names)
    bands = natural_bands or default_bands
    values = np.nan_to_num(image.values[..., bands].astype(np.float64), posinf=0, neginf=0)
    valid_values = values[valid] if valid.any() else values.reshape(-1, 3)
    low, high = np.percentile(valid_values[:: 1 + len(valid_values) // 2**15], [0.5, 99.5], 0)
    if natural_bands:  # one range for all three keeps the hues
        low, high = low.min(), high.max()
    rgb = 255 * ((values - low) / np.where(high > low, high - low, 1)).clip(0, 1) ** (_GAMMA if natural_bands else 1)
    return rgb.astype(np.uint8), f"Input: {', '.join(dict.fromkeys(image.names[band] for band in bands))}"
