"""Finds the input files, names their outputs, and dispatches each to its reader."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from snn_torch.io import array, bands, combine, mask_paths
from snn_torch.io.contents import ReadOptions
from snn_torch.io.gis import envi_files, sentinel2
from snn_torch.io.medical import dicom
from snn_torch.io.raster import OUTPUT_KINDS, Raster
from snn_torch.io.tables.source import TableSource

# Import paths, so that a format's libraries are imported only when such a file is read.
_READERS = {
    **dict.fromkeys([".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"], "photo:read_photo"),
    **dict.fromkeys([".tif", ".tiff", ".btf"], "tiff.reading:read_tiff"),
    **dict.fromkeys([".jp2", ".j2k"], "gis.jpeg2000:read_jpeg2000"),
    ".hdr": "gis.envi:read_envi",
    **dict.fromkeys([".nc", ".nc4"], "gis.netcdf:read_netcdf"),
    ".vrt": "gis.vrt:read_vrt",
    **dict.fromkeys([".zarr", ".ome.zarr"], "ome_zarr:read_ome_zarr"),
    **dict.fromkeys(dicom.SUFFIXES, "medical.dicom:read_dicom"),
    **dict.fromkeys([".nrrd", ".nhdr", ".mha", ".mhd"], "medical.volume:read_volume"),
    **dict.fromkeys([".nii", ".nii.gz"], "nifti:read_nifti"),
    **dict.fromkeys([".csv", ".tsv", ".txt"], "tables.delimited:read_delimited"),
    ".parquet": "tables.parquet:read_parquet",
    **dict.fromkeys([".xlsx", ".xlsm"], "tables.workbook:read_workbook"),
    ".npy": "array:read_npy",
    ".npz": "array:read_npz",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm")
_OUTPUT_SUFFIXES = tuple(f".{kind}" for kind in (*OUTPUT_KINDS, "objects", "legend"))


class Input(NamedTuple):
    path: Path  # for merged files or a series, their directory and common name
    name: Path  # the path of its outputs in the output directory, without suffixes
    resolved_files: tuple[str, ...]  # these identify it between runs
    band_paths: tuple[Path, ...] = ()  # the merged files
    slice_paths: tuple[Path, ...] = ()  # the files of a DICOM series

    @property
    def files(self) -> tuple[Path, ...]:
        return self.band_paths or self.slice_paths or (self.path,)

    @property
    def stem(self) -> str:
        """The name by which its own mask is found."""
        return self.path.resolve().name if self.band_paths or self.slice_paths else _get_output_stem(self.path)


class FoundInputs(NamedTuple):
    inputs: list[Input]
    skipped: list[Path]  # other files in the input directories


def get_suffix(path: Path) -> str:
    return path.name[len(combine.get_stem(path)) :].lower()


def resolve_parent(path: Path) -> str:
    """An absolute path. Two symbolic links to one file stay two inputs."""
    return str(path.parent.resolve() / path.name)


def _find_reader(path: Path) -> str | None:
    """DICOM files and ENVI data files often have no suffix, or one that other formats use too."""
    if reader := _READERS.get(get_suffix(path)):
        return reader
    if envi_files.find_header(path):
        return _READERS[".hdr"]
    return _READERS[".dcm"] if dicom.has_signature(path) else None


def read_file(path: Path, options: ReadOptions) -> Raster | TableSource:
    if (reader := _find_reader(path)) is None:
        raise ValueError(f"unsupported kind of file; the supported suffixes are {' '.join(_READERS)}")
    source = resolve_name(f"snn_torch.io.{reader}")(path, options)
    return bands.select_bands(source, options) if isinstance(source, Raster) else source


def read_input(item: Input, options: ReadOptions) -> Raster | TableSource:
    if item.band_paths:
        return combine.merge_bands(item.band_paths, options, _read_band)
    if item.slice_paths:
        return bands.select_bands(dicom.read_series(item.slice_paths, options), options)
    return read_file(item.path, options)


def _read_band(path: Path, options: ReadOptions) -> Raster:
    try:
        raster = read_file(path, options)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error
    assert isinstance(raster, Raster)
    return raster


def find_inputs(
    paths: Sequence[Path], output_directory: Path, merge: bool = False, mask: Path | None = None
) -> FoundInputs:
    """The files in `paths`, and the supported files in its directories, except `mask`."""
    inputs_by_file: dict[str, Input] = {}
    skipped, listed_paths = [], set()
    for root in paths:
        if root.is_dir() and not _is_store(root):
            found = list(_walk_directory(root, output_directory.resolve()))
            redundant = sentinel2.find_redundant_files(found) if merge else set()
            names = {path: path.relative_to(root) for path in found if path not in redundant and _is_input(path, mask)}
            skipped += [path for path in found if path not in names and not envi_files.is_header(path)]
        else:
            path = (envi_files.is_header(root) and envi_files.find_data_file(root)) or root
            names = {path: Path(path.name)}
            listed_paths.add(path)
        for path, name in names.items():
            file = resolve_parent(path)
            inputs_by_file.setdefault(file, Input(path, name, (file,)))
    if not inputs_by_file:
        raise ValueError(f"{', '.join(map(str, paths))}: no files that end in {' '.join(_READERS)}")
    inputs = _group_dicom_series(list(inputs_by_file.values()))
    if merge:
        scenes: dict[Path | None, list[Input]] = defaultdict(list)  # by directory; None for files that `paths` lists
        unmerged: list[Input] = []
        for item in inputs:
            directory = None if item.path in listed_paths else sentinel2.get_scene_directory(item.path)
            is_mergeable = get_suffix(item.path) not in _TABLE_SUFFIXES and not item.slice_paths
            (scenes[directory] if is_mergeable else unmerged).append(item)
        inputs = [*map(_merge_inputs, scenes.values()), *unmerged]
    return FoundInputs(_assign_output_names(inputs), skipped)


def _merge_inputs(items: list[Input]) -> Input:
    """One input with the files in natural order: B2 before B10."""
    if len(items) == 1:
        return items[0]
    paths = sorted((item.path for item in items), key=_get_natural_key)
    directory = sentinel2.get_scene_directory(paths[0])
    name = combine.find_common_name(paths) or directory.resolve().name or "scene"
    output_name = Path(name) if sentinel2.get_band_stem(paths[0]) else items[0].name.with_name(name)  # it is unique
    return Input(directory / name, output_name, tuple(map(resolve_parent, paths)), tuple(paths))


def _get_natural_key(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), sentinel2.get_band_stem(path) or path.name)


def _group_dicom_series(inputs: list[Input]) -> list[Input]:
    """One input for each series of several files. It is named after their directory."""
    slices = {item.path: item for item in inputs if _find_reader(item.path) == _READERS[".dcm"]}
    grouped = [item for item in inputs if item.path not in slices]
    for paths, label in dicom.group_series(list(slices)):
        first, directory = slices[paths[0]], paths[0].parent
        if len(paths) == 1:
            grouped.append(first)
            continue
        name = "_".join(filter(None, [directory.resolve().name or "series", label]))
        output_name = first.name.parent.with_name(name) if first.name.parent.name else Path(name)
        path = directory / name if label else directory
        grouped.append(Input(path, output_name, tuple(map(resolve_parent, paths)), slice_paths=tuple(paths)))
    return grouped


def _is_store(path: Path) -> bool:
    """Whether a directory is one input."""
    return path.suffix.lower() == ".zarr"


def _walk_directory(directory: Path, output_directory: Path) -> Iterator[Path]:
    for entry in sorted(os.scandir(directory), key=lambda entry: os.path.normcase(entry.name)):
        if entry.name.startswith("."):
            continue
        path = directory / entry.name
        if not entry.is_dir(follow_symlinks=False) or _is_store(path):  # a symbolic link could form a cycle
            yield path
        elif path.resolve() != output_directory:
            yield from _walk_directory(path, output_directory)


def _is_input(path: Path, mask: Path | None) -> bool:
    """For a file found in a directory. There, a .txt is usually a note, and an .npz often annotates an image.

    An ENVI image is found by its data file. Excel's lock files start with ~$.
    """
    suffix = get_suffix(path)
    if suffix in (".txt", ".hdr") or path.name.startswith("~$") or _find_reader(path) is None:
        return False
    if combine.get_stem(path).endswith(_OUTPUT_SUFFIXES):
        return False
    if mask and mask_paths.is_mask_file(path, mask):
        return False
    return suffix != ".npz" or array.has_default_array(path)


def _get_output_stem(name: Path) -> str:
    """A DICOM file is often named by a UID, whose last number is not a suffix."""
    return name.name if name.suffix[1:].isdecimal() else combine.get_stem(name)


def _assign_output_names(inputs: list[Input]) -> list[Input]:
    """Names are stems. Collisions are resolved by adding the suffix, then parent directories, then a number."""
    names = [
        item.name if item.band_paths or item.slice_paths else item.name.with_name(_get_output_stem(item.name))
        for item in inputs
    ]
    for indices in _find_collisions(names):
        for index in indices:
            names[index] = inputs[index].name
    for indices in _find_collisions(names):
        paths = [Path(os.path.normpath(inputs[index].path.absolute())) for index in indices]
        for index, path in zip(indices, paths, strict=True):
            names[index] = path.relative_to(os.path.commonpath([path.parent for path in paths]))
    while collisions := _find_collisions(names):
        for indices in collisions:
            for index in indices[1:]:
                names[index] = Path(f"{names[index]}.{index + 1}")
    return [item._replace(name=name) for item, name in zip(inputs, names, strict=True)]


def _find_collisions(names: list[Path]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[str(name).casefold()].append(index)  # many file systems ignore case
    return [group for group in groups.values() if len(group) > 1]
