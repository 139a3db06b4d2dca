"""Finds each input's own mask, where `mask` is a directory or a pattern with * in place of the input's name."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path

from snn_torch.io.combine import get_stem

_MASK_SUFFIX = re.compile(
    r"\.(tiff?|png|bmp|gif|jpe?g|webp|jp2|vrt|nc|hdr|npy|npz|nii|nii\.gz|nrrd|nhdr|mha|mhd|(ome\.)?zarr"
    r"|csv|parquet|geojson|gpkg|shp)",
    re.IGNORECASE,
)


def is_per_file(mask: Path) -> bool:
    return mask.is_dir() and mask.suffix.lower() != ".zarr" if mask.exists() else "*" in str(mask)


def is_mask_file(path: Path, mask: Path) -> bool:
    """Whether `mask` is, contains or matches `path`."""
    if not is_per_file(mask):
        return path.exists() and path.samefile(mask)
    path = path.parent.resolve() / path.name
    if mask.is_dir():
        return path.parent == mask.resolve()
    return fnmatchcase(str(path), "*".join(map(glob.escape, str(mask.resolve()).split("*"))))


def find_mask_file(mask: Path, stem: str) -> Path:
    if not mask.is_dir():
        if not (path := Path(str(mask).replace("*", stem))).exists():
            raise ValueError(f"its mask {path} does not exist")
        return path
    paths = [
        path
        for path in sorted(mask.glob(f"{glob.escape(stem)}*"))
        if get_stem(path) in (stem, f"{stem}_mask") and _MASK_SUFFIX.fullmatch(path.name[len(get_stem(path)) :])
    ]
    if len(paths) != 1:
        found = ", ".join(path.name for path in paths) or "none"
        raise ValueError(f"expected one mask named {stem} or {stem}_mask in {mask}; found {found}")
    return paths[0]
