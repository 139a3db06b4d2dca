"""The options that readers take, and the types that they return."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
Cells = list[list[str]]  # the rows of a table as text
Box = tuple[range, ...]  # a rectangular region: a range for each axis


class ReadOptions(NamedTuple):
    """The reader infers each option that is None."""

    columns: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    label: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    array: str | None = None
    bands: Sequence[str] | None = None
    axes: str | None = None
    series: str | None = None
    nodata: float | None = None
    is_mask: bool = False  # return the stored values, without a palette or inversion
    omits_empty_bands: bool = False  # scan for bands that have no valid value, and leave them out
    feature_count: int | None = None  # the feature count of the model to apply, if any
    feature_names: Sequence[str] | None = None  # the feature names of that model
    categories: dict[int, list[str]] | None = None  # its categories, by feature index

    def resolve_selection(self, selected: Sequence[str] | None) -> Sequence[str] | None:
        """The features to read: `selected`, unless it is only a permutation of the model's features."""
        is_permutation = sorted(map(str.casefold, selected or [])) == sorted(
            map(str.casefold, self.feature_names or [])
        )
        return selected if selected and not is_permutation else self.feature_names


@dataclass(kw_only=True)
class Features:
    """Metadata of the columns or bands."""

    names: list[str]
    has_names: bool = False  # whether the names come from the file or the user, so that a model should keep them
    white: float | None = None  # the value of white, if the bands are grey or RGB
    is_photo: bool = False  # whether the file is in a photo format
    is_georeferenced: bool = False
    categories: dict[int, list[str]] = field(default_factory=dict)  # by feature index; the values index these lists


@dataclass(kw_only=True)
class Contents(Features):
    """Rows or pixels in memory. An image has one time point and position, so only spatial axes and bands."""

    values: Array  # [rows, features], or an image with its bands last
    mask: Array | None = None
    classes: Array | None = None  # known classes as text, which is empty where there is none
    axes: str = "YX"  # the spatial axes of an image
    box: Box = ()  # the region of the full image
    frame: tuple[int, ...] = ()  # the indices of the time point and position

    @property
    def is_image(self) -> bool:
        return self.values.ndim > 2


@dataclass(kw_only=True)
class Source(Features):
    """An opened file, whose values are read a part at a time."""

    notes: list[str] = field(default_factory=list)  # how the file was read, for the user to check
    warning_messages: list[str] = field(default_factory=list)  # the `warnings` module is not thread-safe
    sidecar_paths: list[Path] = field(default_factory=list)  # other files that change its reading if they exist

    def create_contents(self, **data: Any) -> Contents:
        return Contents(**{item.name: getattr(self, item.name) for item in fields(Features)}, **data)
