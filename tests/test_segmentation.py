import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from snn_torch import SpikingClusterer, segment


def test_segment_without_context_gives_the_labels_of_its_estimator(photo):
    result = segment(photo, 5, random_state=1, context=0)
    model, pixels = result.model, photo.reshape(-1, 3)
    assert np.array_equal(result.labels, model.predict(pixels).reshape(photo.shape[:2]))
    assert np.mean(model.network_.winners(torch.tensor(pixels[::97])).numpy() == result.labels.ravel()[::97]) > 0.995
    refitted = SpikingClusterer(5, colour="lab", scale="shared", random_state=1).fit(pixels)
    assert np.mean(refitted.labels_ == result.labels.ravel()) > 0.9
    assert np.array_equal(result.memberships, model.memberships(pixels).reshape(*photo.shape[:2], 5))
    assert (np.diff(result.model.cluster_centers_.sum(1)) > 0).all()


@pytest.mark.parametrize("context", [0, "auto"])
def test_result_model_is_fitted_estimator_with_same_options(photo, context):
    result = segment(photo, 4, random_state=1, context=context, head="possibilistic")
    expected = SpikingClusterer(4, head="possibilistic", binding=False, colour="lab", scale="shared", random_state=1)
    model = result.model
    assert type(model) is SpikingClusterer
    assert not any(part.is_inference() for part in model.network_.state_dict().values() if torch.is_tensor(part))
    assert model.get_params() == expected.get_params()
    assert np.array_equal(model.labels_, result.labels.ravel())
    assert result.model is model is segment(photo, model=model).model
    memberships = segment(photo, model=model).memberships
    model.fit(photo[:9].reshape(-1, 3))
    assert np.array_equal(result.memberships, memberships)  # refitting does not change an earlier result


@pytest.mark.parametrize("mask_kind", ["mask", "nan", "masked array", "tensor"])
def test_masked_pixels_are_excluded_from_learning(photo, mask_kind):
    image, valid = photo.astype(np.float32), np.ones(photo.shape[:2], bool)
    valid[:50], image[:50, :, 1] = False, np.nan if mask_kind == "nan" else -9999
    data = {"masked array": np.ma.masked_equal(image, -9999), "tensor": torch.tensor(image)}.get(mask_kind, image)
    result = segment(data, 4, mask=valid if mask_kind in ("mask", "tensor") else None, random_state=0, context=0)
    assert isinstance(result.labels, torch.Tensor) == (mask_kind == "tensor")
    assert (result.labels[:50] == -1).all()
    assert not result.memberships[:50].any()
    assert np.array_equal(result.labels[50:], segment(photo[50:], 4, random_state=0, colour="none", context=0).labels)


def test_convergence_warning_points_to_caller():
    with pytest.warns(ConvergenceWarning) as caught:
        segment(np.eye(2).repeat(20, 0).repeat(20, 1), 8, random_state=0, context=1)
    assert [warning.filename for warning in caught] == [__file__]


def test_channel_axis_selects_bands(photo):
    bands_first = photo.transpose(2, 0, 1)
    expected = segment(photo, 3, random_state=0).labels
    assert np.array_equal(segment(bands_first, 3, random_state=0, channel_axis=0).labels, expected)
    slices = segment(bands_first, 3, random_state=0, channel_axis=None)
    assert slices.labels.shape == bands_first.shape
    assert slices.model.n_features_in_ == 1


def test_fitted_model_is_reused_unchanged(photo):
    first = segment(photo, 4, random_state=0, context=0)
    assert np.array_equal(segment(photo[::-1], model=first.model).labels, first.labels[::-1])
    fully_masked = segment(photo, mask=np.zeros(photo.shape[:2]), model=first.model)
    assert (fully_masked.labels == -1).all()
    assert fully_masked.memberships.shape == (*photo.shape[:2], 4)
    with pytest.raises(ValueError, match="leave out n_clusters"):
        segment(photo, 9, model=first.model)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((9,), {}, "at least 2 axes"),
        ((0, 4, 3), {}, "none of them empty"),
        ((4, 5), {"mask": np.ones((5, 4))}, "mask has shape"),
        ((4, 5), {"mask": np.zeros((4, 5))}, "all are masked"),
        ((4, 5, 3), {"channel_axis": 3}, "channel_axis 3"),
    ],
)
def test_invalid_image_raises(shape, options, message):
    with pytest.raises(ValueError, match=message):
        segment(np.ones(shape), 2, **options)
