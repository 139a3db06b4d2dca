"""`bias_correction=True` recovers the classes under a smooth gain, and under each frame's gain and offset."""

import dask.array as da
import numpy as np
import pytest
import torch

from snn_torch import segment, segment_batch
from snn_torch.segmentation import bias
from tests.test_devices import CUDA, fake_cuda  # noqa: F401

Y, X = np.meshgrid(np.linspace(-1, 1, 72), np.linspace(-1, 1, 96), indexing="ij")
CLASSES = np.digitize(np.sin(9 * X) * np.sin(7 * Y), [-0.25, 0.25])
RAMP, VIGNETTE = 1 + 0.4 * X, 1.25 - 0.35 * (X**2 + Y**2)
OPTIONS = {"random_state": 0, "context": 0}


@pytest.fixture
def image(rng):
    return np.array([60, 100, 140])[CLASSES] + rng.normal(0, 4, CLASSES.shape)


@pytest.mark.parametrize("gain", [RAMP, VIGNETTE], ids=["ramp", "vignette"])
def test_a_smooth_gain_is_removed(image, gain):
    biased, mask = image * gain, X + Y < 1.2
    biased[~mask], biased[0, 0] = 1e6, np.nan
    original, expected = biased.copy(), np.where(mask & np.isfinite(biased), CLASSES, -1)
    assert np.mean(segment(biased, 3, mask, **OPTIONS).labels == expected) < 0.9
    result = segment(biased, 3, mask, bias_correction=True, **OPTIONS)
    assert np.mean(result.labels == expected) > 0.999
    assert np.array_equal(result.memberships.argmax(-1)[expected >= 0], result.labels[expected >= 0])
    assert np.array_equal(biased, original, equal_nan=True)


def test_a_given_model_also_gets_the_overall_gain_corrected(image):
    model = segment(image, 3, **OPTIONS).model
    batch = np.uint16([1.6 * image * RAMP, 0.7 * image * VIGNETTE])
    assert np.mean(segment_batch(batch, model=model, bias_correction=True).labels == CLASSES) > 0.999


def test_a_joint_fit_has_one_legend(image):
    result = segment_batch(
        [image * RAMP, 1.5 * (image * VIGNETTE)[:60]], 3, joint=True, bias_correction=True, **OPTIONS
    )
    assert all(np.mean(labels == CLASSES[: len(labels)]) > 0.999 for labels in result.labels)


def test_each_frame_has_its_gain_and_offset(image):
    gains, offsets = np.array([[1, 1.5, 0.7, 1], [0, 0, 10, 60]])[..., None, None]
    labels = segment(image * RAMP * gains + offsets, 3, channel_axis=None, bias_correction=True, **OPTIONS).labels
    assert (labels == CLASSES).mean((1, 2)).min() > 0.995


def test_frames_are_matched_although_they_share_no_structure(image):
    shifts, gains = [0, 7, 19, 30], np.array([1, 2, 0.6, 1.4])[:, None, None]
    series, classes = (np.stack([np.roll(x, shift, 1) for shift in shifts]) for x in (image, CLASSES))
    labels = segment(series * RAMP * gains, 3, channel_axis=None, bias_correction=True, **OPTIONS).labels
    assert (labels == classes).mean((1, 2)).min() > 0.995


def test_the_anatomy_of_a_volume_is_not_taken_for_a_gain(rng):
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, 40)] * 3, indexing="ij")
    radius = np.sqrt(x**2 + y**2 + z**2)
    classes, mask = 2 - np.digitize(radius, [0.6, 0.8]), radius < 0.97
    volume = (np.array([60, 110, 150])[classes] + rng.normal(0, 6, classes.shape)) * (1 + 0.3 * z)
    labels = segment(volume, 3, mask, channel_axis=None, bias_correction=True, **OPTIONS).labels
    assert np.mean(labels[mask] == classes[mask]) > 0.99


def test_a_photo_stays_a_photo(rng):
    colours = np.array([[60, 50, 40], [100, 90, 60], [130, 140, 150]])
    photo = np.uint8((colours[CLASSES] + rng.normal(0, 2, (*CLASSES.shape, 3))) * RAMP[..., None])
    for pixels in (photo, photo / 255):
        result = segment(pixels, 3, bias_correction=True, **OPTIONS)
        assert result.model.colour == "lab"
        assert np.mean(result.labels == CLASSES) > 0.999
        for other in (photo, photo / 255):
            assert np.mean(segment(other, model=result.model, bias_correction=True).labels == CLASSES) > 0.999


def test_chunks_give_the_closed_form(rng, monkeypatch):
    monkeypatch.setattr(bias, "_CHUNK_VALUES", 50)
    shape, weights = (3, 8, 12), 0.1 * rng.standard_normal((4, 4))
    values, gains, offsets = rng.random((*shape, 2)), rng.random((3, 2)), rng.random((3, 2))
    q = np.stack([np.ones(shape), *np.meshgrid(*[(2 * np.arange(n) + 1) / n - 1 for n in shape], indexing="ij")], -1)
    smooth_gain = np.exp(np.einsum("...i,ij,...j", q, weights, q))[..., None]
    expected = (values * gains[:, None, None] + offsets[:, None, None]) / smooth_gain
    field = bias.BiasField(shape, *map(torch.from_numpy, (weights, gains, offsets)), (1, 1))
    corrected = field.correct_values(torch.from_numpy(values[1:, 2:7, 3:]), (range(1, 3), range(2, 7), range(3, 12)))
    np.testing.assert_allclose(corrected, expected[1:, 2:7, 3:])


def test_a_resident_image_is_corrected_on_the_gpu(fake_cuda, image):  # noqa: F811
    pixels = torch.tensor(np.uint16(image * RAMP)).to(CUDA)
    labels = segment(pixels, 3, X < 0.9, bias_correction=True, **OPTIONS).labels
    assert labels.device == CUDA
    assert np.mean(labels.cpu().numpy() == np.where(X < 0.9, CLASSES, -1)) > 0.999


@pytest.mark.filterwarnings("ignore:found only")
@pytest.mark.parametrize("value", [0, 7])
def test_a_constant_image_has_one_cluster(value):
    assert not segment(np.full((2, 9, 9), value), 2, channel_axis=None, bias_correction=True).labels.any()


def test_unsupported_input_is_refused(image):
    for values, options, message in [
        (image, {"n_clusters": "auto"}, "needs a number of clusters"),
        (da.from_array(image), {}, "needs an image in memory"),
        (image, {"mask": X > 1}, "nothing is left"),
        (image, {"bias_correction": "yes"}, "must be True or False"),
        (np.zeros((9000, 2, 2)), {"channel_axis": None}, "up to 8,192 frames"),
    ]:
        with pytest.raises(ValueError, match=message):
            segment(values, **{"bias_correction": True} | options)
