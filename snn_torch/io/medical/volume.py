"""An image in one file, read by SimpleITK and presented with NIfTI's axes and geometry."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io.boxes import MAX_IN_MEMORY_BYTES, to_slices
from snn_torch.io.checks import InvalidInputError, check_bytes, import_extra
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.nifti import apply_nifti_geometry
from snn_torch.io.raster import Raster, choose_axes, create_raster

DICOM_IO = "GDCMImageIO"
_HEADER_BYTES = 1 << 20
_DATA_FILE = re.compile(rb"^\s*(?:ElementDataFile|data ?file)\s*[=:]\s*(.*?)\s*$", re.IGNORECASE | re.MULTILINE)
_IS_UNCOMPRESSED = re.compile(rb"^CompressedData\s*=\s*False", re.MULTILINE)
_LPS_TO_RAS = np.diag([-1, -1, 1, 1])


class Header(NamedTuple):
    size: tuple[int, ...]  # X first
    component_count: int
    dtype: np.dtype
    affine: Array  # 4 x 4, in ITK's LPS coordinates


@contextmanager
def open_reader(path: Path, image_io: str) -> Iterator[Any]:
    """A SimpleITK reader that is restricted to one format."""
    reader = import_extra("SimpleITK", "medical").ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    try:
        yield reader
    except RuntimeError as error:
        reason = re.sub(r".*ERROR: (\w+\(\w+\): )?", "", " ".join(str(error).split()))
        raise InvalidInputError(f"damaged, or not readable by SimpleITK ({reason})") from error


def read_header(reader: Any) -> Header:
    import SimpleITK

    reader.ReadImageInformation()
    rank, type_name = reader.GetDimension(), SimpleITK.GetPixelIDValueAsString(reader.GetPixelID())
    if not (match := re.fullmatch(r"(?:vector of )?(\d+)-bit (unsigned|signed|float).*", type_name)):
        raise InvalidInputError(f"expected real numbers; got {type_name}")
    type_code = {"unsigned": "u", "signed": "i", "float": "f"}[match[2]]
    affine, space = np.eye(4), slice(min(rank, 3))
    affine[space, space] = (np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing())[space, space]
    affine[space, 3] = reader.GetOrigin()[space]
    return Header(
        reader.GetSize(), reader.GetNumberOfComponents(), np.dtype(f"{type_code}{int(match[1]) // 8}"), affine
    )


class _ImageBuffer:
    """Gives NumPy an image's memory without a copy, and keeps the image alive."""

    def __init__(self, image: Any) -> None:
        import SimpleITK

        interface = SimpleITK.GetArrayViewFromImage(image).__array_interface__
        self.image, self.__array_interface__ = image, interface | {"data": (interface["data"][0], False)}


def read_values(reader: Any) -> Array:
    """In storage order, [..., Y, X, components]."""
    image = reader.Execute()
    return np.asarray(_ImageBuffer(image)).reshape(*image.GetSize()[::-1], -1)


def create_volume_raster(
    read_stored: Callable[[Box], Array], header: Header, options: ReadOptions, has_spacing: bool = True
) -> Raster:
    """`read_stored` takes and gives the storage order of `read_values`."""
    nibabel, rank = import_extra("nibabel", "medical"), len(header.size)
    size = header.size[:2] if header.size[2:] == (1,) else header.size  # one slice has an area, not a volume
    order = (*reversed(range(rank)), rank)

    def read_box(box: Box) -> Array:
        full_box = (*box[:-1], *[range(1)] * (rank - len(size)), box[-1])
        values = read_stored(tuple(full_box[axis] for axis in order)).transpose(order)
        return values.reshape(tuple(map(len, box)))

    axes = choose_axes("XYZTC"[: len(size)], size, options.axes) + "C"
    raster = create_raster(read_box, axes, (*size, header.component_count), header.dtype)
    affine = _LPS_TO_RAS @ header.affine
    template = nibabel.Nifti1Image(np.broadcast_to(np.uint8(0), size), affine)
    template.header.set_sform(affine, "scanner")
    template.header.set_qform(affine, "scanner")
    template.header.set_xyzt_units("mm" if has_spacing else "unknown")
    apply_nifti_geometry(raster, axes[:-1], template, has_user_axes=options.axes is not None)
    if raster.pixel_size and axes.startswith("XYZ"):  # with a gantry tilt, this is less than the product of the sides
        raster.pixel_size = raster.pixel_size._replace(size=abs(float(np.linalg.det(affine))))
    return raster


def read_whole_file(
    path: Path, image_io: str, header: Header, options: ReadOptions, has_spacing: bool = True
) -> Raster:
    check_bytes(_count_bytes(header), "the volume", "save it as an uncompressed MetaImage")
    with open_reader(path, image_io) as reader:
        values = read_values(reader)
    return create_volume_raster(lambda box: values[to_slices(box)], header, options, has_spacing)


def _count_bytes(header: Header) -> int:
    return math.prod(header.size) * header.component_count * header.dtype.itemsize


def read_volume(path: Path, options: ReadOptions) -> Raster:
    """NRRD or MetaImage."""
    image_io = "NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO"
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
    data_paths = _find_data_files(path, head)
    with open_reader(path, image_io) as reader:
        header = read_header(reader)

    def read_region(box: Box) -> Array:
        with open_reader(path, image_io) as reader:
            reader.SetExtractIndex([span.start for span in box[-2::-1]])
            reader.SetExtractSize([len(span) for span in box[-2::-1]])
            return read_values(reader)

    # ITK reads a region without the rest only from an uncompressed MetaImage.
    if image_io == "MetaImageIO" and _IS_UNCOMPRESSED.search(head) and _count_bytes(header) > MAX_IN_MEMORY_BYTES:
        raster = create_volume_raster(read_region, header, options)
        raster.is_striped = True
    else:
        raster = read_whole_file(path, image_io, header, options)
    raster.sidecar_paths = data_paths
    return raster


def _find_data_files(path: Path, head: bytes) -> list[Path]:
    """The file that a detached header names. It must be in the header's directory."""
    names = [name.decode(errors="surrogateescape") for name in _DATA_FILE.findall(head) if name.upper() != b"LOCAL"]
    paths = [path.parent / name for name in names]
    for name, data_path in zip(names, paths, strict=True):
        if data_path.parent != path.parent or "%" in name or name.startswith("LIST") or not data_path.is_file():
            raise InvalidInputError(f"its data file {name[:200]!r} is not one file in the same directory")
    return paths
