"""NIfTI volumes. The standard gives the first three axes to space, the fourth to time and the fifth to channels."""

import gzip
import math
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from snn_torch.io.boxes import Canvas, to_slices
from snn_torch.io.checks import InvalidInputError, check_bytes, check_extent, import_extra, wrap_decoder_errors
from snn_torch.io.contents import Array, ReadOptions
from snn_torch.io.raster import BAND_AXES, Georeference, PixelSize, Raster, Writer, choose_axes, create_raster

_UNITS = {"meter": "m", "mm": "mm", "micron": "µm"}


def read_nifti(path: Path, options: ReadOptions) -> Raster:
    nibabel = import_extra("nibabel", "mri")
    with wrap_decoder_errors("a NIfTI image"):
        image = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Image) or image.ndim < 2:
            raise InvalidInputError("this NIfTI file holds no image or volume")
        check_extent(image.shape, 1)
        stored_dtype = image.get_data_dtype()
        is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
        dtype = np.result_type(stored_dtype, np.float32) if is_scaled else stored_dtype.newbyteorder("=")
        check_bytes(math.prod(image.shape) * dtype.itemsize, "the volume", "split it, or save it as a TIFF stack")
        axes = choose_axes("XYZTCCC"[: image.ndim], image.shape, options.axes)
        values = np.asarray(image.dataobj, dtype)
        image.header.get_xyzt_units()  # raises for an invalid code
    if dtype.names:
        values, axes = _unpack_colours(values), axes + "C"
    raster = create_raster(lambda box: values[to_slices(box)], axes, values.shape, values.dtype)
    apply_nifti_geometry(raster, axes, image, has_user_axes=options.axes is not None)
    return raster


def apply_nifti_geometry(raster: Raster, axes: str, image: Any, has_user_axes: bool) -> None:
    """Give `raster` the transform and voxel size of a nibabel `image` with `axes`, and NIfTI outputs."""
    unit, zooms = _UNITS.get(image.header.get_xyzt_units()[0]), image.header.get_zooms()
    sides = [float(zoom) for zoom, letter in zip(zooms, axes, strict=False) if letter in "XYZ"]
    output_zooms = [zoom for zoom, letter in zip(zooms, axes, strict=False) if letter not in BAND_AXES]
    raster.set_writer(
        Writer(".nii.gz", partial(_write_image, type(image), image.header, output_zooms), is_streaming=False)
    )
    raster.georeference = Georeference(image.affine)
    if unit:
        raster.pixel_size = PixelSize(unit + "²³"[len(sides) - 2], math.prod(sides))
    if not has_user_axes and image.shape[3:4] > (1,):
        raster.notes.append("the fourth axis is read as time; to cluster along it, add axes=XYZC")


def _unpack_colours(voxels: Array) -> Array:
    """RGB on a new last axis. Transparent RGBA voxels are masked."""
    channels = structured_to_unstructured(voxels)
    if channels.shape[-1] == 3:
        return channels
    return np.ma.masked_array(channels[..., :3], np.repeat(channels[..., 3:] == 0, 3, -1))


def _write_image(
    image_class: Any, input_header: Any, zooms: list[float], file: BinaryIO, canvas: Canvas, colours: Array
) -> None:
    """Only the input's geometry is copied: its scaling, display range and extensions do not apply to labels."""
    values = canvas.read_box()
    if values.ndim > len(zooms) == 2:
        values = values[:, :, None]  # the third axis is spatial, so clusters go on the fourth
    image = image_class(values, None)
    image.header.set_qform(*input_header.get_qform(coded=True))
    image.header.set_sform(*input_header.get_sform(coded=True))
    image.header.set_zooms([*zooms, 1, 1][: values.ndim])
    image.header["xyzt_units"] = input_header["xyzt_units"]
    image.header["toffset"] = input_header["toffset"]
    if values.dtype.kind == "u":
        image.header.set_intent("label")
    with gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
        image.to_stream(stream)
