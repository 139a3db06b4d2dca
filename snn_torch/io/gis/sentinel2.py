"""The conventions of Sentinel-2 products, whose image files do not state them."""

import re
from collections.abc import Sequence
from pathlib import Path

_IMAGE_NAME = re.compile(r"(T\d\d[A-Z]{3}_\d{8}T\d{6}_(B\d[\dA]|[A-Z]{3}))(?:_\d0m)?\.jp2")
_RESOLUTION_DIRECTORIES = ("R10m", "R20m", "R60m")


def get_nodata(path: Path) -> float | None:
    """0 marks the pixels outside the swath in reflectance bands and previews."""
    match = _IMAGE_NAME.fullmatch(path.name)
    return 0 if match and (match[2].startswith("B") or match[2] == "TCI") else None


def get_band_stem(path: Path) -> str | None:
    """The stem without its resolution, or None for a file that is not a Sentinel-2 image."""
    return match[1] if (match := _IMAGE_NAME.fullmatch(path.name)) else None


def get_scene_directory(path: Path) -> Path:
    """The directory that holds all bands of a file's scene. Level 2A has a subdirectory for each resolution."""
    return path.parent.parent if path.parent.name in _RESOLUTION_DIRECTORIES and get_band_stem(path) else path.parent


def find_redundant_files(paths: Sequence[Path]) -> set[Path]:
    """The coarser copies of a band, and a product's masks, previews and other files."""
    finest: dict[tuple[Path, str], Path] = {}
    for path in sorted(paths, key=lambda path: path.name):
        if stem := get_band_stem(path):
            finest.setdefault((get_scene_directory(path), stem), path)
    products = {parent for path in finest.values() for parent in path.parents if parent.suffix == ".SAFE"}
    products |= {
        directory.parent
        for directory, _ in finest
        if directory.name == "IMG_DATA" and directory.with_name("QI_DATA").is_dir()
    }
    return {path for path in paths if get_band_stem(path) or products.intersection(path.parents)} - {*finest.values()}
