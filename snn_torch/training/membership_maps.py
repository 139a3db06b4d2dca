"""Memberships on a small grid, as [lines, columns, clusters] with NaN where there is no data."""

import math

import numpy as np
import torch

from snn_torch.functional.ranges import compute_positions, learn_scale, take_rows
from snn_torch.io.contents import Array, Contents
from snn_torch.predictor import Predictor
from snn_torch.sampling.masking import MaskedRows
from snn_torch.shapes import Patterns
from snn_torch.training.views import MAX_CLUSTERS

_MAP_SIZE = 220  # pixels on the longer side, at most
_POINT_SIZE = 3  # pixels per side
_MAX_POINT_COUNT = 2000


class ImageMap:
    def __init__(self, image: Contents) -> None:
        self._image = MaskedRows(image.values, image.mask)

    def compute_memberships(self, predictor: Predictor) -> Array:
        image = self._image
        memberships = predictor.compute_image_memberships(image, predictor.model.context)
        stride, zoom = math.ceil(max(image.shape) / _MAP_SIZE), max(1, _MAP_SIZE // max(image.shape))
        grid = memberships[::stride, ::stride, :MAX_CLUSTERS].numpy()
        if image.valid is not None:
            grid[~image.valid[::stride, ::stride].numpy()] = np.nan
        return grid.repeat(zoom, 0).repeat(zoom, 1)


class TableMap:
    """Rows as points: on two features, on the first two principal components of more, or in order against one."""

    def __init__(self, rows: Patterns) -> None:
        self._rows = take_rows(rows, torch.arange(0, len(rows), math.ceil(len(rows) / _MAX_POINT_COUNT))).cpu()
        points = compute_positions(self._rows, learn_scale(self._rows)).numpy()
        if points.shape[1] == 1:
            points = np.column_stack([points, np.arange(len(points))])
        elif points.shape[1] > 2:
            points = np.linalg.svd(points - points.mean(0), full_matrices=False)[0][:, :2]
        self._cell_count = _MAP_SIZE // _POINT_SIZE
        fractions = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
        self._cells = (1 + fractions * (self._cell_count - 3)).round().astype(int)

    def compute_memberships(self, predictor: Predictor) -> Array:
        memberships = predictor.compute_memberships(self._rows).numpy()[:, :MAX_CLUSTERS]
        grid = np.full((self._cell_count, self._cell_count, memberships.shape[1]), np.nan, np.float32)
        grid[self._cells[:, 1], self._cells[:, 0]] = memberships
        return grid[::-1].repeat(_POINT_SIZE, 0).repeat(_POINT_SIZE, 1)
