"""Dask arrays: a fit computes a sample, and results stay lazy."""

import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from snn_torch.nn.spatial_context import Overlap
from snn_torch.sampling.arrays import check_finite, convert_to_patterns
from snn_torch.sampling.masking import MaskedRows
from snn_torch.sampling.sampler import Sampler
from snn_torch.settings import FitConfig


def is_dask_array(data: Any) -> bool:
    """Does not import Dask: if nothing has, `data` cannot be its array."""
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def sample_chunks(values: Any, mask: Any, config: FitConfig, seed: int, context: int | str = 0) -> Sampler:
    """Sample each chunk of [rows, features] or [*space, bands] on its worker, and merge the samplers in pairs."""
    import dask

    chunks, masks = _list_chunks(values, mask)
    sample_chunk = dask.delayed(partial(_sample_chunk, config, seed, context, values.shape[:-1]), traverse=False)
    samplers = list(map(sample_chunk, chunks, masks, range(len(chunks))))
    while len(samplers) > 1:
        samplers = [pair[0].merge_sampler(pair[1]) if pair[1:] else pair[0] for pair in batched(samplers, 2)]
    return samplers[0].compute()


def compute_per_chunk[Result](compute: Callable[[MaskedRows], Result], values: Any, mask: Any) -> tuple[Result, ...]:
    import dask

    parts = map(dask.delayed(MaskedRows), *_list_chunks(values, mask))
    return dask.compute(*map(dask.delayed(compute), parts))


def map_rows(compute: Callable[[np.ndarray], np.ndarray], rows: Any, dtype: type, *columns: int) -> Any:
    """`compute` gives each row one value, or `columns` values."""
    import dask

    rows, _ = _align_chunks(check_dask_rows(rows), None, None)
    meta: np.ndarray = np.empty((0, *columns), dtype)
    shape = {"chunks": (rows.chunks[0], *columns)} if columns else {"drop_axis": 1}
    # One node of the graph holds the model, so that a worker receives it once and not with every chunk.
    return rows.map_blocks(_compute_rows, dask.delayed(compute, traverse=False), meta, meta=meta, **shape)


def map_pixels(
    compute: Callable[[MaskedRows], np.ndarray], image: Any, mask: Any, overlap: Overlap, dtype: type, column_count: int
) -> Any:
    """`compute` gives each pixel `column_count` values, which depend on the pixels within `overlap`."""
    import dask
    import dask.array as da

    space, margin, cell_size = image.shape[:-1], overlap.margin, overlap.cell_size
    sides = [
        min(size, cell_size * math.ceil(max(*sizes, margin) / cell_size))
        for size, sizes in zip(space, image.chunks, strict=False)
    ]
    image, mask = _align_chunks(image, mask, tuple(sides) if margin else None)
    mask = da.ones((*space, 1), bool, chunks=(*image.chunks[:-1], 1)) if mask is None else mask
    # Dask cannot take a margin from a thinner last chunk. Merging it with the one before keeps the cells aligned.
    depth = {axis: margin * (side < size) for axis, (side, size) in enumerate(zip(sides, space, strict=True))}
    chunks = [
        (*sizes[:-2], sum(sizes[-2:])) if sizes[-1] < depth[axis] else sizes
        for axis, sizes in enumerate(image.chunks[:-1])
    ]
    image, mask = (da.overlap.overlap(array.rechunk((*chunks, -1)), depth, "none") for array in (image, mask))
    options = {"chunks": (*image.chunks[:-1], column_count), "meta": np.empty([0] * image.ndim, dtype)}
    padded = da.map_blocks(_compute_pixels, image, mask, dask.delayed(compute, traverse=False), **options)
    return da.overlap.trim_internal(padded, depth, "none")


def check_dask_rows(rows: Any) -> Any:
    if rows.ndim != 2:
        raise ValueError(f"expected [rows, features]; got a Dask array of shape {rows.shape}")
    return rows


def _list_chunks(values: Any, mask: Any) -> tuple[Any, Any]:
    values, mask = _align_chunks(values, mask, None)
    chunks = values.to_delayed().ravel()
    return chunks, [None] * len(chunks) if mask is None else mask[..., 0].to_delayed().ravel()


def _align_chunks(values: Any, mask: Any, chunks: tuple[Any, ...] | None) -> tuple[Any, Any]:
    """Both with the same `chunks` and with whole rows in each. The mask gets a last axis of 1."""
    import dask.array as da

    values = values.rechunk({values.ndim - 1: -1} if chunks is None else (*chunks, -1))
    if mask is not None and (mask := da.asanyarray(mask)).shape != values.shape[:-1]:
        raise ValueError(f"the mask has shape {mask.shape}, but the image has {values.shape[:-1]}")
    return values, None if mask is None else mask[..., None].rechunk((*values.chunks[:-1], -1))


def _sample_chunk(
    config: FitConfig, seed: int, context: int | str, full_shape: tuple[int, ...], values: Any, mask: Any, index: int
) -> Sampler:
    if values.ndim == 2 and len(values):  # as in memory, an infinity in a table is an error
        check_finite(values := convert_to_patterns(values, finite=False), None, allow_nan=True)
    sampler = Sampler(config, seed, context, index)
    sampler.add_part(MaskedRows(values, mask), full_shape=full_shape)
    sampler.release_parts()
    return sampler


def _compute_rows(rows: np.ndarray, compute: Callable[[np.ndarray], np.ndarray], empty: np.ndarray) -> np.ndarray:
    return compute(rows) if len(rows) else empty


def _compute_pixels(pixels: np.ndarray, mask: np.ndarray, compute: Callable[[MaskedRows], np.ndarray]) -> np.ndarray:
    return compute(MaskedRows(pixels, mask[..., 0])).reshape(*pixels.shape[:-1], -1)
