"""Selects the bands of a raster, and masks the pixels that have no data in them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from snn_torch.io.columns import match_columns
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.raster import Pixels, Raster, format_names, intersect_masks
from snn_torch.io.windows import read_windows

_PROBE_SIDE = 16
_NUMBER_RANGE = re.compile(r"(?:band )?(\d{1,9})(?:-(\d{1,9}))?", re.IGNORECASE)
# Quality, cloud, classification, angle and preview layers of Landsat, Sentinel-2, HLS, MODIS and Planet products.
_AUXILIARY_WORDS = (
    "b?qa[0-9]*|qc|scl|msk|c?fmask|udm2?|cld|snw|clm|clp|cldprb|snwprb|aot|wvp|tci|pvi|[sv][az]a|data_?mask"
    "|cloud_?(mask|prob|probability)|scene_classification(_map)?|atmos_opacity|sr_aerosol"
    "|cdist|atran|[dtu]rad|st_emis|emsd"
)
_AUXILIARY_NAME = re.compile(f"(.*_)?({_AUXILIARY_WORDS})(_.*)?|clouds?|quality")


def find_bands(names: Sequence[str], requested: Sequence[str]) -> list[int]:
    """Bands by their names, or by numbers from 1 and ranges such as 4-7."""
    normalised_names = {name.strip().casefold() for name in names}
    indices = []
    for band in requested:
        if band.strip().casefold() in normalised_names:
            indices += match_columns(names, [band])
            continue
        match = _NUMBER_RANGE.fullmatch(band.strip())
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= len(names):
            raise ValueError(f"there is no band {band!r}; the bands are {format_names(names)}: choose with bands=")
        indices += range(int(match[1]) - 1, int(match[2] or match[1]))
    return indices


def omit_auxiliary_bands(names: Sequence[str], feature_count: int | None) -> tuple[list[int], list[str]]:
    """The indices of the bands that are measurements, and a note that names the rest. A model may need all bands."""
    auxiliary = [name for name in names if _AUXILIARY_NAME.fullmatch(re.sub(r"\W+", "_", name.casefold()))]
    if len(auxiliary) in (0, len(names)) or feature_count == len(names):
        return list(range(len(names))), []
    note = f"left out: {', '.join(auxiliary)} (quality or auxiliary layers); to cluster one, list it in bands="
    return [index for index, name in enumerate(names) if name not in auxiliary], [note]


def select_bands(raster: Raster, options: ReadOptions) -> Raster:
    """The bands that the user or a model requests, or else the measurements. Alpha and no-data become the mask."""
    default_bands = [band for band in range(len(raster.names)) if band != raster.alpha_band]
    selected, selection_notes = _choose_bands(raster, default_bands, options)
    alpha = None if raster.alpha_band in selected else raster.alpha_band
    nodata = raster.nodata if options.nodata is None else options.nodata
    if options.omits_empty_bands and raster.is_image:
        empty_bands = _find_empty_bands(raster, selected, nodata)
        raster = replace(raster, empty_band_names=[raster.names[band] for band in empty_bands])
        selected = [band for band in selected if band not in empty_bands] or selected
    selects_all = selected == list(range(len(raster.names)))

    def read_selected(box: Box) -> Pixels:
        values, mask = raster.read(box)
        is_colour = is_colour_image(values.dtype, [raster.names[band] for band in default_bands])
        mask = intersect_masks(
            mask, compute_data_mask(values, default_bands if is_colour else selected, nodata, is_colour)
        )
        values = np.ma.getdata(values)
        if alpha is not None:
            mask = intersect_masks(mask, values[..., alpha] > 0)
        return values if selects_all else np.take(values, selected, -1), mask

    names = [raster.names[band] for band in selected]
    result = replace(raster, read=read_selected, names=names, notes=list(raster.notes), alpha_band=None, nodata=None)
    if selected != default_bands:
        result.has_names, result.white = True, None
    if raster.is_image and not (raster.is_photo and selected == default_bands):
        result.notes += [result.format_summary(), *selection_notes]
    if alpha is not None and not raster.is_photo:
        result.notes.append(f"band {alpha + 1} is marked as alpha, and is the mask; if it is data, list it in bands=")
    return result


def _choose_bands(raster: Raster, default_bands: list[int], options: ReadOptions) -> tuple[list[int], list[str]]:
    requested = options.resolve_selection(options.bands) if raster.is_image else None
    if not requested:
        usable_bands, notes = [band for band in default_bands if band not in raster.bad_bands], []
        if 0 < len(usable_bands) < len(default_bands) != options.feature_count:
            names = format_names([raster.names[band] for band in raster.bad_bands])
            default_bands, notes = usable_bands, [f"left out: {names} (the header marks them as bad)"]
        indices, auxiliary_notes = omit_auxiliary_bands(
            [raster.names[band] for band in default_bands], options.feature_count
        )
        return [default_bands[index] for index in indices], notes + auxiliary_notes
    try:
        return find_bands(raster.names, requested), []
    except ValueError:
        common_names = set(map(str.casefold, requested)) & set(raster.names)
        if options.bands or raster.has_names or common_names or len(default_bands) != options.feature_count:
            raise
        return default_bands, []  # bands with no names can only be matched by their order


def is_colour_image(dtype: np.dtype, band_names: Sequence[str]) -> bool:
    """Whether the bands are RGB or RGB with infrared, in which the no-data value is also a valid intensity."""
    is_named_rgb = dtype.kind == "u" and [name.casefold() for name in band_names] == ["red", "green", "blue"]
    return is_named_rgb or (dtype == np.uint8 and len(band_names) in (3, 4))


def compute_data_mask(values: Array, bands: Sequence[int], nodata: float | None, is_colour: bool) -> Array | None:
    """Where all of `bands` have data; or, for colour, where any has, as in GDAL's dataset mask."""
    invalid = None
    for band in bands:  # several times faster than any(-1) over a few bands
        if (missing := _find_missing_values(values[..., band], nodata)) is None:
            return None
        invalid = missing if invalid is None else invalid & missing if is_colour else invalid | missing
    return None if invalid is None else ~invalid


def _find_missing_values(band: Array, nodata: float | None) -> Array | None:
    is_masked, data = np.ma.getmaskarray(band) if np.ma.isMaskedArray(band) else None, np.ma.getdata(band)
    if nodata is None:
        return is_masked
    is_float_limit = data.dtype.kind == "f" and abs(nodata) > 1e38  # users type float32's lowest with too few digits
    is_nodata = data * np.sign(nodata) > 1e38 if is_float_limit else data == nodata
    return is_nodata if is_masked is None else is_nodata | is_masked


def _find_empty_bands(raster: Raster, bands: list[int], nodata: float | None) -> list[int]:
    def has_valid_value(values: Array) -> bool:
        missing = _find_missing_values(values, nodata)
        return bool((np.isfinite(np.ma.getdata(values)) & (True if missing is None else ~missing)).any())

    for values, _ in _scan_raster(raster):
        if not (bands := [band for band in bands if not has_valid_value(values[..., band])]):
            break
    return bands


def has_valid_pixel(raster: Raster) -> bool:
    """Whether any pixel is unmasked and finite in all bands. For most files, this reads one small box."""
    return any((np.isfinite(values).all(-1) & (mask is None or mask)).any() for values, mask in _scan_raster(raster))


def _scan_raster(raster: Raster) -> Iterator[Pixels]:
    """A small box at the centre, and then every window."""
    sizes = raster.select_spatial(raster.shape)
    centre = tuple(range(size // 2, min(size // 2 + _PROBE_SIDE, size)) for size in sizes)
    yield raster.read(raster.expand_box(next(raster.iterate_frames()), centre))
    for window in read_windows(raster, "scanning"):
        yield window.padded.values, window.padded.mask
