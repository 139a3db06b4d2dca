"""Opens a raster with GDAL, restricted to that file and its known sidecars.

GDAL may open any `.ovr`, `.aux` or `.msk` file beside a raster, and any overview file that the raster's metadata
names, with any driver. These can name further files and URLs. So GDAL never gets the real directory: it gets one in
memory, with a link to each permitted file.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from html import escape, unescape
from itertools import pairwise, product
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from PIL import Image

from snn_torch.io.checks import InvalidInputError, import_extra
from snn_torch.io.contents import Array

Sidecars = dict[Path, str]  # each path at which a sidecar may exist, and the name under which GDAL looks for it
DatasetContext = AbstractContextManager[Any]
_CACHE_BYTES = 1 << 24  # of decoded blocks; GDAL's default is 5% of the memory
_CHUNK_BYTES = 1 << 22  # decoded at once, so that GDAL finds the blocks in its cache when it computes their masks
_PROJ_FILE_PARAMETER = re.compile(r'(grids|\binit)\s*=\s*("[^"]*|[^\s<"]*)[/\\]|proj\s*=\s*"?(tinshift|defmodel)', re.I)


def list_sidecars(path: Path) -> Sidecars:
    """The sidecars that can give any raster its georeferencing or no-data value."""
    extension = path.suffix.lower()
    world_suffixes = [f".{extension[1]}{extension[-1]}w", f"{extension}w", ".wld"]
    return _list_variants(path, path.name, [".aux.xml"]) | _list_variants(path, path.stem, world_suffixes)


def list_tiff_sidecars(path: Path) -> Sidecars:
    """Also a mask, a MapInfo registration, and RPCs in the files of the satellite vendors."""
    sidecars = list_sidecars(path) | _list_variants(path, path.name, [".msk"])
    sidecars |= _list_variants(path, path.stem, [".tab", ".RPB", ".RPC", "_RPC.TXT"])
    sidecars[path.with_name(f"{path.stem}_RPC.txt")] = f"{path.stem}_RPC.TXT"
    if product := re.fullmatch(r"IMG_(.+?)(_R\d+C\d+)?", path.stem):  # Pleiades and SPOT
        for prefix in ("DIM", "RPC"):
            sidecars |= _list_variants(path, f"{prefix}_{product[1]}", [".XML"])
    return sidecars


def list_metadata_files(path: Path) -> Sidecars:
    """Files that can add a CRS or RPCs to a GeoTIFF. Their names are too common to show that a TIFF is one."""
    return _list_variants(path, path.stem, [".xml", ".IMD", ".txt"]) | _list_variants(path, path.name, [".xml"])


def _list_variants(path: Path, base: str, suffixes: list[str]) -> Sidecars:
    """Each suffix in upper and lower case."""
    return {
        path.with_name(base + case(suffix)): base + suffix for suffix in suffixes for case in (str.upper, str.lower)
    }


def import_rasterio() -> Any:
    os.environ["PROJ_NETWORK"] = "OFF"  # otherwise PROJ may download the grids that a CRS needs or names
    return import_extra("rasterio", "geo")


def check_crs_text(text: str) -> None:
    """PROJ opens the files that a PROJ string names while GDAL parses it."""
    if match := _PROJ_FILE_PARAMETER.search(text):
        raise InvalidInputError(
            f"its CRS names another file ({match[0]}), which is not opened: give it a CRS without that path"
        )


def create_memory_file(stack: ExitStack, directory: str, name: str, content: bytes) -> str:
    """The GDAL name of a file in memory, which exists until `stack` is closed."""
    safe_name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)  # some drivers parse a name as a dataset
    return stack.enter_context(import_rasterio().MemoryFile(content, dirname=directory, filename=safe_name)).name


def mount_file(stack: ExitStack, path: Path, sidecars: Sidecars, header: bytes = b"") -> str:
    """The GDAL name of a link to `path`, in a new directory in memory. `header` replaces the file's first bytes."""
    links, directory = {}, uuid4().hex
    for sidecar in filter(Path.is_file, sidecars):
        links[sidecars[sidecar]] = _create_link_xml(sidecar)
        if sidecar.suffix.lower() in (".xml", ".hdr"):
            check_crs_text(unescape(sidecar.read_text("latin-1")))
    links[path.name] = _create_link_xml(path, header)
    # GDAL follows OVERVIEW_FILE only if it finds no `.ovr`. Reads at full resolution never use this one.
    links[f"{path.name}.ovr"] = _create_empty_overview_xml()
    names = {name: f"/vsisparse/{create_memory_file(stack, directory, name, link)}" for name, link in links.items()}
    if mask_name := names.get(f"{path.name}.msk"):
        with open_by_name(mask_name, "GTiff", georef_sources="NONE"):
            pass  # GDAL would open it with any driver
    return names[path.name]


@contextmanager
def open_by_name(name: str, driver: str, **options: str) -> Iterator[Any]:
    """A rasterio dataset. Closing frees its cached blocks."""
    rasterio = import_rasterio()
    # GDAL_ONE_BIG_READ makes raw formats such as ENVI bypass the block cache.
    with rasterio.Env(GTIFF_IGNORE_READ_ERRORS=False, GDAL_CACHEMAX=_CACHE_BYTES, GDAL_ONE_BIG_READ=True):
        try:
            with rasterio.open(name, driver=driver, **options) as dataset:
                yield dataset
        except rasterio.errors.RasterioIOError as error:
            reason = re.sub(r"(vrt://)?(/vsisparse/)?/vsimem/[0-9a-f]{32}/", "", str(error.__cause__ or error))
            raise InvalidInputError(f"damaged, or not readable by GDAL ({reason})") from error


@contextmanager
def open_dataset(
    path: Path, sidecars: Sidecars, driver: str = "GTiff", header: bytes = b"", **options: str
) -> Iterator[Any]:
    """A rasterio dataset of a file that `mount_file` has linked."""
    with ExitStack() as stack:
        name = mount_file(stack, path, sidecars, header)
        dataset = stack.enter_context(open_by_name(name, driver, **options))
        if any(sidecar.suffix.lower() == ".msk" and sidecar.is_file() for sidecar in sidecars):
            with open_by_name(f"{name}.msk", "GTiff", georef_sources="NONE") as mask:
                if mask.shape != dataset.shape:
                    raise InvalidInputError(f"its .msk file has shape {mask.shape}; expected {dataset.shape}")
        yield dataset


def _create_link_xml(path: Path, header: bytes = b"") -> bytes:
    start, size = len(header), path.stat().st_size
    region = (
        f'<SubfileRegion><Filename relative="0">{escape(str(path.absolute()))}</Filename>'
        f"<DestinationOffset>{start}</DestinationOffset><SourceOffset>{start}</SourceOffset>"
        f"<RegionLength>{size - start}</RegionLength></SubfileRegion>"
    )
    return _create_sparse_file_xml(size, header, region)


@cache
def _create_empty_overview_xml() -> bytes:
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "TIFF")
    return _create_sparse_file_xml(len(file.getvalue()), file.getvalue())


def _create_sparse_file_xml(size: int, header: bytes, region: str = "") -> bytes:
    """The XML from which GDAL's /vsisparse/ file system assembles a file: the bytes of `header`, then `region`."""
    constants = "".join(
        f"<ConstantRegion><DestinationOffset>{offset}</DestinationOffset>"
        f"<RegionLength>1</RegionLength><Value>{value}</Value></ConstantRegion>"
        for offset, value in enumerate(header)
    )
    return os.fsencode(f"<VSISparseFile><Length>{size}</Length>{region}{constants}</VSISparseFile>")


def read_masks(dataset: Any, band_numbers: list[int], window: Any, use_nodata: bool) -> Array | None:
    """GDAL's masks as [bands or 1, rows, columns], with 0 for no data. `bands.select_bands` applies alpha."""
    band_flags = [{flag.name for flag in flags} for flags in dataset.mask_flag_enums]
    ignored_flags = {"all_valid", "alpha"} if use_nodata else {"all_valid", "alpha", "nodata"}
    if all(flags & ignored_flags for flags in band_flags):
        return None
    return dataset.read_masks([1] if "per_dataset" in band_flags[0] else band_numbers, window=window)


def read_window(
    dataset: Any, band_numbers: list[int], rows: range, columns: range, use_nodata: bool, dtype: Any
) -> Array:
    """[rows, columns, bands]; a masked array if GDAL masks any of its values."""
    # Both are [bands, rows, columns]. In memory, values are interleaved and masks are planar.
    values, invalid = np.moveaxis(np.empty((len(rows), len(columns), len(band_numbers)), dtype), 2, 0), None
    for window, window_slices in _split_window(dataset, rows, columns):
        target: tuple[Any, ...] = (slice(None), *window_slices)
        dataset.read(band_numbers, window=window, out=values[target])
        masks = read_masks(dataset, band_numbers, window, use_nodata)
        if masks is not None and masks.min() == 0:
            invalid = np.zeros(values.shape, bool) if invalid is None else invalid
            np.equal(masks, 0, out=invalid[target])
    return (values if invalid is None else np.ma.masked_array(values, invalid)).transpose(1, 2, 0)


def _split_window(dataset: Any, rows: range, columns: range) -> Iterator[tuple[Any, tuple[slice, ...]]]:
    """Chunks that are aligned with the file's blocks, each as a rasterio window and as slices of the whole window."""
    block_height, block_width = dataset.block_shapes[0]
    block_bytes = block_height * block_width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    block_count = max(1, _CHUNK_BYTES // block_bytes)
    blocks_across = min(block_count, -(-dataset.width // block_width))
    steps = (block_height * (block_count // blocks_across), block_width * blocks_across)
    bounds = [
        pairwise([span.start, *range(span.start - span.start % step + step, span.stop, step), span.stop])
        for span, step in zip((rows, columns), steps, strict=True)
    ]
    for window in product(*bounds):
        (top, bottom), (left, right) = np.subtract(window, [[rows.start], [columns.start]])
        yield window, (slice(top, bottom), slice(left, right))
