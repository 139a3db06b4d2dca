"""Pairs ENVI headers with their data files."""

from pathlib import Path

DATA_SUFFIXES = (".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")


def find_header(path: Path) -> Path | None:
    """The ENVI header of a data file."""
    if path.suffix.lower() not in ("", *DATA_SUFFIXES):
        return None
    candidates = (path.with_name(base + suffix) for base in (path.name, path.stem) for suffix in (".hdr", ".HDR"))
    return next(filter(is_header, candidates), None)


def find_data_file(header: Path) -> Path | None:
    suffixes = ["", *DATA_SUFFIXES, *map(str.upper, DATA_SUFFIXES)]
    candidates = (header.with_name(header.stem + suffix) for suffix in suffixes)
    return next((path for path in candidates if path.is_file() and find_header(path)), None)


def is_header(path: Path) -> bool:
    if path.suffix.lower() != ".hdr" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"ENVI"
