import numpy as np
import pytest
import torch
from skimage.color import rgb2lab
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score as ari
from torch.testing import assert_close

from snn_torch import SpikingClusterer, Term, pictures, segment
from snn_torch.functional.spaces import LIGHTNESS, compute_principal_axes, project_spectra
from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn import TableNetwork


@pytest.mark.parametrize("kernel", [NumbaKernel, Kernel])
def test_lab_matches_scikit_image(rng, kernel):
    rgb = np.vstack([rng.integers(256, size=(5000, 3)), np.arange(256).repeat(3).reshape(-1, 3)]).astype(np.uint8)
    np.testing.assert_allclose(kernel.convert_to_lab(torch.tensor(rgb)), rgb2lab(rgb) * [LIGHTNESS, 1, 1], atol=0.02)
    assert torch.equal(kernel.convert_to_lab(torch.tensor(rgb)), Kernel.convert_to_lab(torch.tensor(rgb)))


def test_principal_axes_match_scikit_learn_and_projection_is_exact(rng):
    levels = torch.tensor(128 + rng.normal(size=(2000, 3)) * [9, 5, 2] @ rng.normal(size=(3, 12))).clamp(0, 255).byte()
    axes = compute_principal_axes(levels, 3)
    cosines = (axes / axes.norm(dim=0)).numpy().T @ PCA(3).fit(levels).components_.T
    np.testing.assert_allclose(np.abs(cosines), np.eye(3), atol=2e-3)
    assert torch.equal(project_spectra(levels, axes).long(), levels.long() @ axes.long())


def test_hyperspectral_clusters_are_robust_to_brightness(rng):
    classes, bands = rng.integers(3, size=4000), np.linspace(0, 1, 60)
    spectra = 0.3 + np.exp(-np.square(bands - np.array([[0.3], [0.45], [0.6]])) / 0.1)
    x = spectra[classes] * rng.uniform(0.3, 1, (4000, 1)) + rng.normal(0, 0.01, (4000, 60))
    raw, result = (segment(x[None], 3, random_state=0, colour=colour) for colour in ("none", "auto"))
    assert result.model.colour == "spectral"
    assert ari(classes, result.labels[0]) > ari(classes, raw.labels[0]) + 0.3


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("colour", "bands"), [("lab", 3), ("spectral", 7), ("spectral", 40)])
def test_model_with_colour_space_takes_raw_values(blobs, rng, tmp_path, backend, colour, bands):
    centres = np.sort(rng.uniform(30, 220, (3, bands)), 0)
    x, classes = blobs(centres, spread=2)
    x = x.round().astype(np.uint8)
    model = SpikingClusterer(3, colour=colour, random_state=0).fit(x)
    model.save(tmp_path / "model.pt")
    np.testing.assert_allclose(model.cluster_centers_, centres, atol=1)
    assert np.array_equal(model.predict(x.astype(float)), classes)
    assert np.array_equal(SpikingClusterer.load(tmp_path / "model.pt").memberships(x), model.memberships(x))
    rows = torch.tensor(x[::40])
    assert_close(TableNetwork(model.network_, backend)(rows), model.network_(rows), rtol=0, atol=1e-6)
    with pytest.warns(UserWarning, match="outside the range"):
        assert model.predict(np.full((1, bands), 1e4)).tolist() == [2]
    with pytest.raises(ValueError, match="column 1 contains infinity"):
        model.predict(np.where(np.arange(bands) == 1, np.inf, x[:99]))


def test_lab_clusters_are_independent_of_bit_depth(photo):
    expected = segment(photo, 4, random_state=0).labels.ravel()
    for image in (photo.astype(np.uint16) * 257, photo / 255, photo.astype(np.float32)):
        assert ari(expected, segment(image, 4, random_state=0, colour="lab").labels.ravel()) > 0.99


def test_auto_selects_lab_only_for_photos_without_band_options(photo):
    terms = {0: {"dark": Term("gaussian", (0, 120)), "bright": Term("gaussian", (255, 120))}}
    cases = [
        (photo, {}),
        (photo * 1.0, {}),
        (photo[..., 0], {}),
        (photo, {"feature_range": (0, 255)}),
        (photo, {"terms": terms}),
    ]
    assert [segment(image, 2, **options).model.colour for image, options in cases] == ["lab", *["none"] * 4]
    with pytest.raises(ValueError, match="terms describe raw values"):
        segment(photo, 2, colour="lab", terms=terms)
    with pytest.raises(ValueError, match="red, green and blue; got 1"):
        segment(photo[..., 0], 2, colour="lab")
    with pytest.raises(ValueError, match="takes values from 0"):
        segment(photo - 200.0, 2, colour="lab")


def test_receptive_fields_are_labelled_with_lab_axes(photo):
    figure = pictures.receptive_fields(segment(photo, 3, random_state=0).model, photo[0, 0])
    assert [axes.get_xlabel() for axes in figure.axes] == ["L", "a", "b"]
