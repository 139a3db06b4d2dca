"""Nearest-neighbour resampling of a raster onto another's grid, window by window. Values are never changed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from snn_torch.io import gdal
from snn_torch.io.boxes import get_box_shape, split_box
from snn_torch.io.contents import Array, Box
from snn_torch.io.raster import Georeference, Pixels, Raster, intersect_masks

# From target indices to fractional source indices, one array for each of X, Y and Z. The arrays broadcast.
IndexMap = Callable[[list[Array]], list[Array]]
_MAX_SOURCE_BYTES = 1 << 26  # read at once, which matters if the source is finer than the target
_MAX_INDEXED_PIXELS = 1 << 21  # with an index for each pixel, as a rotation or another CRS needs
_LATTICE_STEP = 16  # pixels between exact transformations to another CRS


def can_resample(source: Raster, target: Raster) -> bool:
    """Whether both have a transform of the same kind, and the same frames if `source` has any."""
    first, second = source.georeference, target.georeference
    if first is None or second is None or first.affine.shape != second.affine.shape:
        return False
    frames = [
        [item for item in zip(raster.axes, raster.shape, strict=True) if item[0] not in _get_letters(first)]
        for raster in (source, target)
    ]
    return frames[0] in ([], frames[1]) and ("Z" in source.axes) == ("Z" in target.axes)


def compute_pixel_side(raster: Raster, reference: Raster) -> float:
    """The mean side of a pixel of `raster`, in pixels of `reference`, at the centre of `raster`."""
    letters = [letter for letter in "XYZ" if letter in raster.axes]
    centre = np.array([raster.shape[raster.axes.index(letter)] // 2 for letter in letters])
    points = np.array(
        _create_index_map(reference, raster)(list((centre + np.eye(len(letters) + 1, len(letters), -1)).T))
    )
    return float(abs(np.linalg.det(points[:, 1:] - points[:, :1])) ** (1 / len(letters)))


def compute_coverage(source: Raster, target: Raster) -> float:
    """The fraction of `target` that lies within `source`, on a lattice of points."""
    letters = [letter for letter in "XYZ" if letter in target.axes]
    lattice = np.meshgrid(*(np.linspace(0, target.shape[target.axes.index(letter)] - 1, 24) for letter in letters))
    positions = _create_index_map(source, target)([points.ravel() for points in lattice])
    sizes = [source.shape[source.axes.index(letter)] for letter in letters]
    return float(np.all([(p >= -0.5) & (p < size - 0.5) for p, size in zip(positions, sizes, strict=True)], 0).mean())


def resample_raster(source: Raster, target: Raster) -> Raster:
    """`source` with the spatial axes of `target`. Pixels outside `source` are masked."""
    axes = "".join(letter for letter in target.axes if letter in source.axes)
    shape = tuple(target.shape[target.axes.index(letter)] for letter in axes)
    read = partial(_read_resampled, source, axes, _create_index_map(source, target), _is_separable(source, target))
    grid = {"georeference": target.georeference, "pixel_size": target.pixel_size, "writers": target.writers}
    return replace(source, axes=axes, shape=shape, read=read, **grid)  # type: ignore[arg-type]


def _get_letters(georeference: Georeference) -> str:
    return "XYZ"[: len(georeference.affine) - 1]


def _get_centre_affine(raster: Raster) -> Array:
    """From indices to the coordinates of a pixel's centre."""
    assert raster.georeference is not None
    affine = raster.georeference.affine
    return affine @ [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]] if len(affine) == 3 else affine


def _has_other_crs(source: Raster, target: Raster) -> bool:
    assert source.georeference is not None and target.georeference is not None
    first, second = source.georeference.crs, target.georeference.crs
    return bool(first and second and first != second)


def _compute_index_matrix(source: Raster, target: Raster) -> Array:
    matrix = np.linalg.solve(_get_centre_affine(source), _get_centre_affine(target))
    return np.where(np.abs(matrix) < 1e-7, 0, matrix)  # NIfTI stores its transform as float32


def _is_separable(source: Raster, target: Raster) -> bool:
    """Whether each source index depends on only the same index of the target."""
    linear = _compute_index_matrix(source, target)[:-1, :-1]
    return not _has_other_crs(source, target) and np.array_equal(linear, np.diag(np.diag(linear)))


def _apply_affine(matrix: Array, points: list[Array]) -> list[Array]:
    """Terms with a zero factor are skipped, so that a result has only the axes that it depends on."""
    return [
        sum(
            (factor * values for factor, values in zip(row, points, strict=False) if factor),
            np.full([1] * points[0].ndim, row[-1]),
        )
        for row in matrix[: len(points)]
    ]


def _create_index_map(source: Raster, target: Raster) -> IndexMap:
    if not _has_other_crs(source, target):
        return partial(_apply_affine, _compute_index_matrix(source, target))
    gdal.import_rasterio()
    from rasterio import warp

    assert source.georeference is not None and target.georeference is not None
    source_crs, target_crs = source.georeference.crs, target.georeference.crs

    def transform_indices(indices: list[Array]) -> list[Array]:
        x, y = np.broadcast_arrays(*_apply_affine(_get_centre_affine(target), indices))
        try:
            points = np.reshape(warp.transform(target_crs, source_crs, x.ravel(), y.ravel()), (2, *x.shape))
        except Exception as error:  # GDAL's errors have no public class
            raise ValueError(f"its coordinates cannot be transformed to {source_crs} ({error})") from error
        return _apply_affine(np.linalg.inv(_get_centre_affine(source)), list(points))

    def interpolate_indices(indices: list[Array]) -> list[Array]:
        """The lattice is aligned with the image, so that the result does not depend on the window."""
        if indices[0].ndim == 1:  # separate points
            return transform_indices(indices)
        cells, lattice = [], []
        for values in indices:
            cell, remainder = np.divmod(values, _LATTICE_STEP)
            axis = next((axis for axis, size in enumerate(values.shape) if size > 1), None)
            cells.append((axis, (cell - cell.min()).ravel(), remainder / _LATTICE_STEP))
            nodes = _LATTICE_STEP * np.arange(cell.min(), cell.max() + 2)
            lattice.append(values if axis is None else nodes.reshape([-1 if size > 1 else 1 for size in values.shape]))
        positions = transform_indices(lattice)
        for axis, cell, weight in cells:
            if axis is not None:
                positions = [p.take(cell, axis) + weight * np.diff(p, axis=axis).take(cell, axis) for p in positions]
        return positions

    return interpolate_indices


def _read_resampled(source: Raster, axes: str, index_map: IndexMap, is_separable: bool, box: Box) -> Pixels:
    read_halves = partial(_read_halves, partial(_read_resampled, source, axes, index_map, is_separable), box)
    shape = get_box_shape(box)
    if not is_separable and math.prod(shape) > _MAX_INDEXED_PIXELS:
        return read_halves()
    indices = dict(zip(axes, np.ix_(*(np.arange(span.start, span.stop) for span in box)), strict=True))
    letters, conditions = [letter for letter in "XYZ" if letter in axes], []
    for letter, position in zip(letters, index_map([indices[letter] for letter in letters]), strict=True):
        size = source.shape[source.axes.index(letter)]
        nearest = np.floor(position + (0.5 + 1e-6))  # the tolerance resolves ties alike in every window
        indices[letter] = np.clip(np.nan_to_num(nearest), 0, size - 1).astype(np.intp)
        if not (is_inside := indices[letter] == nearest).all():
            conditions.append(is_inside)
    source_box = tuple(range(indices[letter].min(), indices[letter].max() + 1) for letter in source.axes)
    if math.prod(get_box_shape(source_box)) * source.pixel_bytes > _MAX_SOURCE_BYTES and max(shape) > 1:
        return read_halves()
    offsets = tuple(indices[letter] - span.start for letter, span in zip(source.axes, source_box, strict=True))

    def gather_pixels(values: Array) -> Array:
        if not is_separable or source.axes != axes:
            return np.broadcast_to(values[offsets], shape + values.shape[len(shape) :])
        for axis in reversed(range(len(offsets))):  # several times faster than one index array for all axes
            values = values.take(offsets[axis].ravel(), axis)
        return values

    values, mask = source.read(source_box)
    mask = reduce(intersect_masks, conditions, None if mask is None else gather_pixels(mask))
    return gather_pixels(values), None if mask is None else np.broadcast_to(mask, shape).copy()


def _read_halves(read: Callable[[Box], Pixels], box: Box) -> Pixels:
    steps = list(get_box_shape(box))
    axis = int(np.argmax(steps))
    steps[axis] = -(-steps[axis] // 2)
    values, masks = zip(*map(read, split_box(box, steps)), strict=True)
    if all(mask is None for mask in masks):
        return np.concatenate(values, axis), None
    filled = [
        np.ones(part.shape[:-1], bool) if mask is None else mask for part, mask in zip(values, masks, strict=True)
    ]
    return np.concatenate(values, axis), np.concatenate(filled, axis)
