"""A microscope's metadata in OME or ImageJ form: the size of a pixel, the time step and the channels' names."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from snn_torch.io.raster import PixelSize

_OME_KEYS = [
    f"{name}{unit}"
    for name in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
]
_IMAGEJ_KEYS = ["spacing", "unit", "yunit", "zunit", "finterval", "tunit", "fps", "xorigin", "yorigin", "zorigin"]
_METRES = {"pm": 1e-12, "Å": 1e-10, "nm": 1e-9, "µm": 1e-6, "mm": 1e-3, "cm": 1e-2, "in": 0.0254, "dm": 0.1, "m": 1.0}
_UNIT_SPELLINGS = {
    **dict.fromkeys(["um", "\u03bcm", "\\u00b5m", "\\u03bcm", "micron", "micrometer", "micrometre"], "µm"),
    **dict.fromkeys(["nanometer", "nanometre"], "nm"),
    **dict.fromkeys(["millimeter", "millimetre"], "mm"),
    **dict.fromkeys(["å", "\\u00c5", "angstrom"], "Å"),
    "inch": "in",
}


class Calibration(NamedTuple):
    metadata_format: str | None  # "ome" or "imagej"
    metadata: dict[str, Any]  # as tifffile writes it
    pixel_sides: dict[str, tuple[float, str]]  # the length and its unit, by axis
    channel_names: list[str]


def read_calibrations(tiff: Any, selected_series: Sequence[Any]) -> list[Calibration]:
    if tiff.is_ome and (images := ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")):
        by_series = dict(zip(map(id, tiff.series), images, strict=True)) if len(images) == len(tiff.series) else {}
        return [_read_ome(by_series.get(id(series), images[0])) for series in selected_series]
    if tiff.is_imagej:
        return [_read_imagej(tiff.imagej_metadata, series.keyframe) for series in selected_series]
    return [Calibration(None, {}, {}, [])] * len(selected_series)


def compute_pixel_size(calibrations: Sequence[Calibration], axes: str) -> PixelSize | None:
    """The area or volume of a pixel at each position, in the largest of the units."""
    spatial_axes = [letter for letter in axes if letter in "ZYX"]
    if any(letter not in calibration.pixel_sides for calibration in calibrations for letter in spatial_axes):
        return None
    positions = [[calibration.pixel_sides[letter] for letter in spatial_axes] for calibration in calibrations]
    units = {unit for sides in positions for _, unit in sides}
    if len(units) > 1 and not units <= _METRES.keys():
        return None
    scales = {unit: _METRES.get(unit, 1.0) for unit in units}
    common_unit = max(units, key=scales.__getitem__)
    sizes = tuple(
        math.prod(length * (scales[unit] / scales[common_unit]) for length, unit in sides) for sides in positions
    )
    return PixelSize(common_unit + "²³"[len(spatial_axes) - 2], sizes if len(set(sizes)) > 1 else sizes[0])


def _read_ome(pixels: ElementTree.Element) -> Calibration:
    metadata = {key: pixels.attrib[key] for key in _OME_KEYS if key in pixels.attrib}
    sides = {}
    for letter in "ZYX":
        if (key := f"PhysicalSize{letter}") in metadata:
            metadata[key] = metadata[key].removeprefix("-")
            sides[letter] = (float(metadata[key]), normalise_unit(metadata.get(f"{key}Unit", "µm")))
    return Calibration("ome", metadata, sides, [channel.get("Name", "") for channel in pixels.findall("{*}Channel")])


def _read_imagej(description: dict[str, Any], page: Any) -> Calibration:
    metadata = {key: description[key] for key in _IMAGEJ_KEYS if key in description}
    if "spacing" in metadata:  # as in ImageJ: the sign is only the direction of the scan, and 0 is no value
        metadata["spacing"] = abs(float(metadata["spacing"])) or 1.0
    x_resolution, y_resolution = page.resolution
    sides, unit = {}, metadata.get("unit", "pixel")
    if unit not in ("pixel", "pixels") and x_resolution and y_resolution:
        lengths = (metadata.get("spacing", 1.0), 1 / y_resolution, 1 / x_resolution)
        for letter, length in zip("ZYX", lengths, strict=True):
            sides[letter] = (length, normalise_unit(str(metadata.get(f"{letter.lower()}unit", unit))))
    return Calibration("imagej", metadata, sides, [])


def normalise_unit(unit: str) -> str:
    return _UNIT_SPELLINGS.get(unit.lower().removesuffix("s"), unit)
