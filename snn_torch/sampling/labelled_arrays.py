"""xarray's DataArray: its dimension names give the axes, and results keep its coordinates and attributes."""

import sys
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io.bands import is_colour_image
from snn_torch.sampling.axes import move_bands_last

_BAND_DIMENSIONS = {"band", "bands", "c", "channel", "channels", "rgb", "variable", "wavelength", "feature"}
_SPATIAL_DIMENSIONS = {
    "x",
    "y",
    "z",
    "lat",
    "lon",
    "latitude",
    "longitude",
    "row",
    "col",
    "column",
    "height",
    "width",
    "depth",
}
_TIME_DIMENSIONS = {"t", "time", "date"}
_NODATA_ATTRIBUTES = ("_FillValue", "nodata", "missing_value")
# These describe the input's values. On labels, they would make a reader scale or mask the cluster numbers.
_VALUE_ATTRIBUTES = {
    *_NODATA_ATTRIBUTES,
    *("scale_factor", "add_offset", "valid_min", "valid_max", "valid_range", "actual_range"),
    *("units", "long_name", "standard_name"),
}


class UnwrappedImage(NamedTuple):
    values: Any  # [*space, bands], as a NumPy or Dask array
    mask: Any
    context: int | str
    template: Any  # a DataArray with the dimensions and coordinates of the labels


def is_data_array(image: Any) -> bool:
    """Does not import xarray: if nothing has, `image` cannot be its array."""
    return isinstance(image, getattr(sys.modules.get("xarray"), "DataArray", ()))


def unwrap_data_array(image: Any, mask: Any, channel_axis: int | str | None, context: int | str) -> UnwrappedImage:
    """`channel_axis` may be the name of a dimension. Nothing is computed for a Dask array."""
    import xarray

    band = _find_band_dimension(image, channel_axis)
    template = image if band is None else image.isel({band: 0}, drop=True)
    if is_data_array(mask):
        if not set(mask.dims) <= set(template.dims):
            raise ValueError(f"the mask has dimensions {mask.dims}, but the image has {template.dims}")
        mask = xarray.align(mask, template, join="exact", copy=False)[0].variable
        mask = (mask.notnull() & (mask != 0)).set_dims(template.sizes).transpose(*template.dims).data
    nodata = next((image.attrs[name] for name in _NODATA_ATTRIBUTES if image.attrs.get(name) is not None), None)
    values = move_bands_last(image.data, None) if band is None else image.transpose(..., band).data
    if nodata is not None and not np.isnan(nodata):
        has_data = values != nodata
        is_colour = is_colour_image(values.dtype, [""] * values.shape[-1])
        has_data = has_data.any(-1) if is_colour else has_data.all(-1)
        mask = has_data if mask is None else np.logical_and(has_data, mask)
    if context == "auto" and any(str(name).lower() in _TIME_DIMENSIONS for name in template.dims):
        context = 0  # it would treat time as depth, and mix the dates
    return UnwrappedImage(values, mask, context, template)


def wrap_result(values: Any, template: Any) -> Any:
    """Labels, or memberships with a last dimension `cluster`, as a DataArray."""
    has_clusters = values.ndim > template.ndim
    result = type(template)(
        values,
        coords=template.coords,
        dims=(*template.dims, "cluster") if has_clusters else template.dims,
        name="memberships" if has_clusters else "labels",
        attrs={name: value for name, value in template.attrs.items() if name not in _VALUE_ATTRIBUTES},
    )
    result.encoding = {name: value for name, value in template.encoding.items() if name == "grid_mapping"}
    return result.assign_coords(cluster=np.arange(values.shape[-1])) if has_clusters else result


def _find_band_dimension(image: Any, channel_axis: int | str | None) -> Any:
    if channel_axis is None or channel_axis in image.dims:
        return channel_axis
    if isinstance(channel_axis, int) and -image.ndim <= channel_axis < image.ndim:
        return image.dims[channel_axis]
    if channel_axis != "auto":
        raise ValueError(f"channel_axis {channel_axis!r} is not one of the dimensions {image.dims}")
    others = [name for name in image.dims if str(name).lower() not in _SPATIAL_DIMENSIONS]
    bands = [name for name in others if str(name).lower() in _BAND_DIMENSIONS]
    if len(bands) == 1:
        return bands[0]
    if not others or image.ndim == 2:
        return None
    if len(others) == 1 and str(others[0]).lower() not in _TIME_DIMENSIONS:
        return others[0]
    raise ValueError(
        f"cannot tell which of the dimensions {image.dims} holds the bands: set channel_axis to its name, or None"
    )
