"""The sample data of snn-train."""

from dataclasses import replace

from snn_torch.io import array, photo
from snn_torch.io.contents import Array, ReadOptions
from snn_torch.io.raster import Raster
from snn_torch.settings.checks import check_choice


def load_sample_dataset(name: str) -> tuple[Raster, Array | None]:
    """A dataset and its classes. They ship with scikit-learn, so nothing is downloaded."""
    from sklearn import datasets

    check_choice("dataset.name", name, ("china", "flower", "iris", "wine"))
    if name in ("china", "flower"):
        return photo.create_photo_raster(datasets.load_sample_image(f"{name}.jpg")), None
    data = datasets.load_iris() if name == "iris" else datasets.load_wine()
    table = array.create_array_raster(data.data, ReadOptions(array="table"))
    return replace(table, names=list(data.feature_names), has_names=True, notes=[]), data.target.astype(str)
