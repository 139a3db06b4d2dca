"""xarray's DataArray in and out of `segment`."""

import dask
import numpy as np
import pytest
import xarray

from snn_torch import segment
from snn_torch.sampling.labelled_arrays import unwrap_data_array, wrap_result

CLASSES = np.arange(12)[:, None] // 4 + np.zeros(16, int)


@pytest.fixture
def scene(rng):
    values = 1000 * (1 + CLASSES) + rng.integers(0, 50, (20, 12, 16))
    coordinates = {"band": np.arange(20), "y": -10.0 * np.arange(12), "x": 10.0 * np.arange(16), "spatial_ref": 0}
    attributes = {"crs": "EPSG:32633", "scale_factor": 1e-4, "_FillValue": -1}
    return xarray.DataArray(values, coordinates, ("band", "y", "x"), attrs=attributes)


@pytest.mark.parametrize("dimensions", [("band", "y", "x"), ("x", "band", "y")])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_results_keep_dimensions_coordinates_and_attributes(scene, dimensions, is_lazy):
    scene[3, 0] = -1
    image = scene.transpose(*dimensions)
    result = segment(image.chunk(y=5) if is_lazy else image, 3, mask=scene.x > 20, random_state=0)
    assert dask.is_dask_collection(result.labels) == dask.is_dask_collection(result.memberships) == is_lazy
    assert result.labels.dims == tuple(name for name in dimensions if name != "band")
    assert result.labels.attrs == {"crs": "EPSG:32633"}
    assert result.labels.coords.equals(scene.isel(band=0, drop=True).coords)
    expected = CLASSES.copy()
    expected[0], expected[:, :3] = -1, -1
    assert np.array_equal(result.labels.transpose("y", "x"), expected)
    assert np.array_equal(result.memberships.idxmax("cluster").transpose("y", "x")[1:, 3:], expected[1:, 3:])
    assert np.array_equal(segment(scene, model=result.model).labels[1:], CLASSES[1:])


def test_unwrapping_and_wrapping_compute_nothing(scene):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("a Dask array was computed")):
        image = unwrap_data_array(scene.chunk(), scene[0].chunk() > 0, "auto", "auto")
        assert wrap_result(image.values, image.template).dims == ("y", "x", "cluster")


def test_dimension_names_decide_the_axes(scene):
    assert unwrap_data_array(scene.rename(band="z"), None, "auto", "auto").values.shape == (20, 12, 16, 1)
    dates = scene.rename(band="time")
    with pytest.raises(ValueError, match="set channel_axis"):
        unwrap_data_array(dates, None, "auto", "auto")
    assert unwrap_data_array(dates, None, "time", "auto").values.shape == (12, 16, 20)
    assert unwrap_data_array(dates, None, None, "auto").context == 0
    with pytest.raises(ValueError, match="align"):
        unwrap_data_array(scene, scene[0].assign_coords(x=scene.x + 5), "auto", "auto")
