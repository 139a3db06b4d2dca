"""Batches of images, the axis of their bands, and photos as floats."""

import dask.array as da
import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from snn_torch import SpikingClusterer, segment, segment_batch
from snn_torch.sampling.axes import move_bands_last
from snn_torch.segmentation import stacks


@pytest.fixture
def batch(photo):
    return np.stack([photo[:80, :120], photo[60:140, 100:220], photo[130:210, 200:320]])


@pytest.mark.parametrize("layout", ["channels last", "channels first", "float tensor", "list"])
def test_each_image_gets_what_segment_gives_it_alone(batch, layout):
    channels_first = batch.transpose(0, 3, 1, 2)
    images = {"channels first": channels_first, "float tensor": torch.tensor(channels_first) / 255, "list": list(batch)}
    result = segment_batch(images.get(layout, batch), 4, random_state=0)
    assert type(result.labels) is type(result.memberships) is type(images.get(layout, batch))
    for index, image in enumerate(batch):
        expected = segment(image, 4, random_state=0)
        assert np.mean(np.asarray(result.labels[index]) == expected.labels) > 0.999
        assert np.abs(np.asarray(result.memberships[index]) - expected.memberships).mean() < 1e-3
        unit = 255 if layout == "float tensor" else 1
        np.testing.assert_allclose(unit * result.models[index].cluster_centers_, expected.model.cluster_centers_)


def test_a_model_labels_each_image_independently_of_its_neighbours(batch):
    model, channels_first = segment(batch[0], 4, random_state=0).model, batch.transpose(0, 3, 1, 2)
    result = segment_batch(channels_first, model=model, channel_axis=1)
    assert np.array_equal(result.labels, [segment(image, model=model).labels for image in batch])
    assert result.models == [model] * 3
    for options in ({}, {"channel_axis": 1}):
        with pytest.raises(ValueError, match="segment_batch"):
            segment(channels_first, model=model, **options)
    assert segment(channels_first, model=model, channel_axis=1, context=1).labels.shape == batch.shape[:3]


def test_a_joint_fit_numbers_the_clusters_of_unequal_images_alike(rng):
    images = [
        np.resize(levels, shape) + rng.normal(0, 0.01, shape)
        for levels, shape in (([0, 1], (9, 20)), ([1, 2], (30, 8)))
    ]
    result = segment_batch(images, 3, joint=True, random_state=0)
    assert all(np.array_equal(labels, image.round()) for labels, image in zip(result.labels, images, strict=True))
    assert result.models[0] is result.models[1]


@pytest.mark.parametrize("shape", [(3, 80, 120), (3, 1, 80, 120), (3, 80, 120, 1)])
def test_masks_may_have_a_channel_axis(batch, shape):
    mask = batch[..., 0] % 3 > 0
    result = segment_batch(torch.tensor(batch).permute(0, 3, 1, 2), 2, mask=torch.tensor(mask).view(shape))
    assert np.array_equal(result.labels >= 0, mask)


def test_an_image_with_fewer_clusters_has_zero_memberships_of_the_rest(batch):
    batch[1] = 7
    with pytest.warns(UserWarning, match="1 of 3 clusters"):
        memberships = segment_batch(batch, 3, random_state=0).memberships
    assert memberships.shape == (3, 80, 120, 3)
    assert (memberships[1] == [1, 0, 0]).all()


@pytest.mark.parametrize(
    ("shape", "alone", "in_batch"),
    [
        ((321, 481, 3), 3, 3),
        ((3, 321, 481), 3, 3),
        ((1, 240, 250), 1, 1),
        ((3, 700, 3), 3, 3),
        ((1, 4000, 60), 60, 60),
        ((95, 95, 156), 156, 156),
        ((512, 217, 204), 204, 204),
        ((5, 60, 70, 2), 2, 2),
        ((12, 237, 234), None, 12),
        ((384, 14, 18), None, 384),
        ((64, 32, 32), None, 64),
        ((103, 610, 340), None, None),
        ((4, 3, 321, 481), None, None),
    ],
)
def test_the_band_axis_is_inferred_or_refused(shape, alone, in_batch):
    for is_in_batch, expected in (False, alone), (True, in_batch):
        image = np.broadcast_to(0, shape)
        if expected is None:
            with pytest.raises(ValueError, match="set channel_axis" + ("" if is_in_batch else ".*segment_batch")):
                move_bands_last(image, "auto", is_in_batch=is_in_batch)
        else:
            assert move_bands_last(image, "auto", is_in_batch=is_in_batch).shape[-1] == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_photo_gets_the_clusters_of_its_8_bit_form(photo, dtype, tmp_path):
    floats, mask = (photo / 255).astype(dtype), np.arange(320) + np.zeros((214, 1)) > 9
    floats[~mask] = np.nan
    expected, result = segment(photo, 5, mask, 0), segment(floats, 5, random_state=0)
    assert np.mean(result.labels == expected.labels) > 0.999
    result.model.save(tmp_path / "model.pt")
    model = SpikingClusterer.load(tmp_path / "model.pt")
    assert np.array_equal(segment(floats, model=model).labels, result.labels)
    assert np.mean(segment(photo, mask=mask, model=model).labels == result.labels) > 0.999
    assert model.predict(model.cluster_centers_).tolist() == [0, 1, 2, 3, 4]
    assert segment(da.from_array(floats, 100), 5, random_state=0).model.colour == "lab"


@pytest.mark.parametrize("options", [{}, {"colour": "none", "context": 0}], ids=str)
def test_a_model_of_8_bit_photos_labels_their_float_form(photo, options):
    expected = segment(photo, 5, random_state=0, **options)
    assert np.array_equal(segment(photo / 255, model=expected.model).labels, expected.labels)
    assert np.mean(segment(da.from_array(photo / 255, 100), model=expected.model).labels == expected.labels) > 0.999


def test_floats_beyond_the_unit_range_are_not_a_photo(rng):
    model = segment(rng.uniform(0, 200, (30, 30, 3)), 2, random_state=0).model
    assert model.colour == "none"
    assert len(np.unique(segment(rng.random((30, 30, 3)), model=model).labels)) == 1


@pytest.fixture
def varied_images(photo, rng):
    """They differ in reach, lightness, number of segments, rare rows and distinct colours."""
    noise = rng.normal(0, 6, (100, 120, 3))
    stripes = np.where(np.arange(120)[:, None] % 8 < 4, 200, 120) + noise
    spot = np.where((np.arange(100)[:, None] < 3) & (np.arange(120) < 3), 250, 40)[..., None] + noise / 3
    images = photo[:100, :120], stripes, spot, 128 + 3 * noise, photo[:100, 100:220].mean(2, keepdims=True) + 0 * noise
    return np.stack([image.clip(0, 255).astype(np.uint8) for image in images])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"colour": "none", "context": 0},
        {"colour": "spectral", "context": 5, "head": "possibilistic"},
        {"binding": True, "n_clusters": 2, "max_epochs": 3},
    ],
    ids=str,
)
def test_an_image_does_not_depend_on_the_others_nor_on_the_chunks(varied_images, monkeypatch, options):
    options = {"n_clusters": 3, "random_state": 0} | options
    masks = np.ones(varied_images.shape[:3], bool)
    masks[0, 8:], masks[4, :, ::7] = False, False
    expected = [segment(image, mask=mask, **options) for image, mask in zip(varied_images, masks, strict=True)]
    for chunk_bytes in 1 << 29, 1 << 24, 1:
        monkeypatch.setattr(stacks, "_CPU_CHUNK_BYTES", chunk_bytes)
        result = segment_batch(varied_images, mask=masks, **options)
        assert np.mean(result.labels == [alone.labels for alone in expected], axis=(1, 2)).min() > 0.999
    for image, mask, model, labels in zip(varied_images, masks, result.models, result.labels, strict=True):
        assert np.array_equal(segment(image, mask=mask, model=model).labels, labels)


def test_a_list_may_mix_sizes_types_and_masks(photo):
    images = [
        photo[:50, :70],
        torch.tensor(photo[:90, :40]),
        photo[:50, 70:140] / 255,
        photo[:30, :30, 0],
        photo[9:59, :70],
    ]
    masks = [None, None, None, photo[:30, :30, 1] > 200, photo[:50, :70, 0] % 2]
    result = segment_batch(images, 3, mask=masks, random_state=0)
    for image, mask, labels in zip(images, masks, result.labels, strict=True):
        assert type(labels) is type(image)
        assert np.array_equal(labels, segment(image, 3, mask, 0).labels)


@pytest.mark.parametrize("colour", ["none", "spectral"])
def test_wide_feature_maps_are_clustered_as_the_dense_network_would(rng, colour):
    classes = rng.integers(5, size=(2, 14, 14))
    maps = torch.tensor(rng.normal(size=(5, 96))[classes] + rng.normal(0, 0.5, (2, 14, 14, 96))).float().movedim(3, 1)
    result = segment_batch(maps, 5, colour=colour, context=0, random_state=0)
    for image, truth, labels, model in zip(maps, classes, result.labels, result.models, strict=True):
        assert adjusted_rand_score(truth.ravel(), labels.ravel()) == 1
        assert torch.equal(model.network_.winners(image.flatten(1).T[:20]), labels.ravel()[:20])


def test_an_image_without_valid_pixels_is_named(batch):
    mask = np.arange(3)[:, None, None] + np.zeros(batch.shape[1:3]) != 1
    with pytest.raises(ValueError, match=r"(?s)all are masked.*image 1 of the batch"):
        segment_batch(batch, 2, mask=mask)
    assert (segment_batch(batch, 2, mask=mask, joint=True).labels[1] == -1).all()


def test_a_model_of_a_batch_saves_only_its_own_tensors(batch, tmp_path):
    segment_batch(np.tile(batch, (5, 1, 1, 1)), 4, random_state=0).models[0].save(tmp_path / "a.pt")
    segment(batch[0], 4, random_state=0).model.save(tmp_path / "b.pt")
    assert (tmp_path / "a.pt").stat().st_size == (tmp_path / "b.pt").stat().st_size


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_a_band_without_data_is_left_out_and_named(rng, convert):
    classes = np.broadcast_to(np.arange(40) // 10, (30, 40))
    scene = rng.normal(size=(4, 5))[classes] + rng.normal(0, 0.05, (30, 40, 5))
    complete_model = segment(scene, 4, random_state=0).model
    scene[..., 3], scene[0, 1] = np.nan, np.nan
    with pytest.warns(UserWarning, match="left out, by index: 3"):
        result = segment_batch(convert(np.stack([scene, scene])), 4, random_state=0)
    assert result.labels[1, 0, 1] == -1
    assert adjusted_rand_score(classes[1:].ravel(), result.labels[1, 1:].ravel()) == 1
    assert np.array_equal(segment(scene, model=result.models[1]).labels, result.labels[1])
    assert (segment(scene, model=complete_model).labels == -1).all()
