"""Saved models, legends, regions, reference rasters and matched brightness, through snn-cluster."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import adjusted_rand_score, confusion_matrix

from snn_torch import SpikingClusterer
from snn_torch.cli.reference import summarise_confusion
from snn_torch.cli.report.views import find_natural_colour_bands
from snn_torch.regions import measure_objects, remove_small_regions

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 5_000_000)
SPECTRA = np.array([[900, 700, 400, 200], [500, 800, 500, 3000], [575, 920, 575, 3450], [2000, 2300, 2600, 3000]])
CLASSES = np.arange(140)[:, None] // 35 + np.zeros(150, int)
OPTIONS = ("clusters=4", "context=0", "output=out")
LEGEND = """
- {clusters: [2, 3], name: "=<b>forêt</b>, old", colour: "#008000"}
- {clusters: 1, name: no}
"""
NAMES = ["no", "=<b>forêt</b>, old", ""]


def write_scene(path, image, names=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    bands = np.moveaxis(np.atleast_3d(image), 2, 0)
    options = {"crs": "EPSG:32633", "transform": TRANSFORM} | options
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], dtype=bands.dtype, **options) as scene:
        scene.write(bands)
        scene.descriptions = names or scene.descriptions


def create_image(rng, classes, gain=1.0, offset=0):
    return np.uint16(gain * (SPECTRA[classes] + rng.normal(0, 10, (*classes.shape, 4))) + offset)


def read_entry(directory="out"):
    return json.loads(Path(directory, "report.json").read_text())["files"][0]


def list_outputs(directory="out"):
    return {path.name for path in Path(directory).glob("[!.]*.*.*")}


@pytest.fixture
def scene(run_command, rng):
    """Four stripes with 3% of speckle and a no-data corner. Returns the cluster numbers."""
    classes = np.where(rng.random(CLASSES.shape) < 0.03, rng.integers(0, 4, CLASSES.shape), CLASSES)
    image = create_image(rng, classes)
    image[:10, :10], classes[:10, :10] = 0, -1
    write_scene("scene.tif", image, ["B02", "B03", "B04", "B08"], nodata=0)
    return classes + 1


@pytest.fixture(params=[False, True], ids=["whole", "windows"])
def window_size(request, monkeypatch):
    if request.param:
        for name in ("io.windows.WINDOW_BYTES", "io.boxes.MAX_IN_MEMORY_BYTES", "cli.inputs.MAX_IN_MEMORY_BYTES"):
            monkeypatch.setattr(f"snn_torch.{name}", 0)


def test_the_fitted_model_is_saved_and_survives_being_applied_in_its_directory(run_command, scene):
    assert not run_command("cluster", "scene.tif", *OPTIONS).errors
    content = Path("out/scene.model.pt").read_bytes()
    assert not run_command("cluster", "scene.tif", "model=out/scene.model.pt", "confidence=true", "output=out").errors
    assert np.array_equal(tifffile.imread("out/scene.labels.tif"), scene)
    assert Path("out/scene.model.pt").read_bytes() == content
    run_command("cluster", "scene.tif", *OPTIONS, "save_model=false")
    assert list_outputs() == {"scene.labels.tif", "scene.kept-1.model.pt"}


def test_a_joint_model_replaces_only_one_of_the_same_inputs(run_command, scene, rng):
    write_scene("other.tif", create_image(rng, CLASSES))
    for cluster_count in (2, 4):
        run_command("cluster", "scene.tif", "joint=true", f"clusters={cluster_count}", "output=out")
    assert list_outputs() == {"scene.labels.tif", "joint.model.pt"}
    run_command("cluster", "other.tif", "joint=true", "clusters=3", "output=out")
    assert [SpikingClusterer.load(f"out/joint.{tag}model.pt").n_clusters_ for tag in ("", "kept-1.")] == [3, 4]


def test_an_input_named_like_the_shared_model_does_not_displace_it(run_command, scene):
    Path("scene.tif").rename("joint.tif")
    for arguments in (["joint=true", "clusters=2"], ["joint=true", "clusters=3"], ["model=out/joint.model.pt"]):
        assert not run_command("cluster", "joint.tif", *arguments, "output=out").errors
        assert list_outputs() == {"joint.labels.tif", "joint.model.pt"}


def test_a_legend_reaches_the_model_the_map_and_the_report(run_command, scene):
    run_command("cluster", "scene.tif", *OPTIONS)
    Path("legend.yaml").write_text(LEGEND, "utf-8")
    arguments = ("scene.tif", "memberships=true", "objects=true")
    first = run_command("cluster", *arguments, "model=out/scene.model.pt", "legend=legend.yaml", "output=a")
    assert not first.errors and NAMES[1] in first.stdout
    assert not run_command("cluster", *arguments, "model=a/edited.model.pt", "output=b").errors
    for directory in map(Path, "ab"):
        with rasterio.open(directory / "scene.labels.tif") as labels:
            assert np.array_equal(labels.read(1), np.array([0, 1, 2, 2, 3])[scene])
            assert (labels.colormap(1)[2], labels.transform, labels.nodata) == ((0, 128, 0, 255), TRANSFORM, 0)
            gdal_files = pytest.importorskip("rasterio.shutil")
            gdal_files.copy(labels, "copy.vrt", driver="VRT")  # rasterio has no accessor for category names
        assert re.findall("<Category>(.*?)<", Path("copy.vrt").read_text("utf-8"))[1::2] == ["no", "3"]
        assert tifffile.imread(directory / "scene.memberships.tif").shape[-1] == 3
        for name in ("legend", "objects"):
            assert f'"\'{NAMES[1]}"' in (directory / f"scene.{name}.csv").read_text("utf-8")
        clusters = json.loads((directory / "report.json").read_text())["model"]["clusters"]
        assert ([cluster["name"] for cluster in clusters], clusters[1]["colour"]) == (NAMES, "#008000")
        assert "=&lt;b&gt;forêt" in (directory / "report.html").read_text("utf-8")
    run_command("cluster", "scene.tif", "model=out/scene.model.pt", "output=b")
    assert list_outputs("b") == {"scene.labels.tif"}
    result = run_command("cluster", "scene.tif", "model=b/../a/edited.model.pt", "legend=legend.yaml", "output=a")
    assert "would overwrite" in result.errors[0]


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_a_table_gets_a_column_of_names(run_command, blobs, output_format):
    rows, classes = blobs([[0, 0], [10, 10], [20, 20], [30, 30]], 20)
    pd.DataFrame(rows, columns=["a", "b"]).to_csv("t.csv", index=False)
    Path("legend.yaml").write_text(LEGEND, "utf-8")
    run_command("cluster", "t.csv", "clusters=4", "output=out")
    arguments = ("model=out/t.model.pt", "legend=legend.yaml", f"format={output_format}", "output=out")
    assert not run_command("cluster", "t.csv", *arguments).errors
    table = getattr(pd, f"read_{output_format}")(f"out/t.labels.{output_format}")
    forest = "'" * (output_format == "csv") + NAMES[1]
    assert table["cluster_name"].fillna("").tolist() == np.array(["no", forest, forest, ""])[classes].tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {clusters: 5}", "no cluster 5; the model has clusters 1 to 4"),
        ("- {clusters: 0}", "no cluster 0"),
        ("- {clusters: [1, 2]}\n- {clusters: 2}", "cluster 2 is in more than one entry"),
        ("- {clusters: 1, color: red}", "entry 1 must have clusters"),
        ("- {clusters: 1, colour: #008000}", "needs quotes"),
        ("- clusters: 1\n  colour: #008000", "in quotes"),
        ("water: [1, 2]", "expected a list"),
    ],
)
def test_an_invalid_legend_is_refused(run_command, blobs, text, message):
    SpikingClusterer(4, random_state=0).fit(rows := blobs([0, 10, 20, 30], 9)[0]).save("m.pt")
    np.save("a.npy", rows)
    Path("legend.yaml").write_text(text)
    (error,) = run_command("cluster", "a.npy", "model=m.pt", "legend=legend.yaml", "output=out").errors
    assert error.startswith("error: legend.yaml: ") and message in error


def test_objects_and_polygons_describe_the_sieved_labels(run_command, scene, window_size):
    pyogrio, shapely = pytest.importorskip("pyogrio.raw"), pytest.importorskip("shapely")
    assert not run_command("cluster", "scene.tif", *OPTIONS, "min_region=2", "objects=true", "polygons=true").errors
    labels = remove_small_regions(scene - 1, 2)
    assert np.array_equal(tifffile.imread("out/scene.labels.tif"), labels + 1)
    entry, sizes = read_entry(), np.bincount(labels.ravel() + 1)
    assert ([entry["no_data"], *entry["sizes"]], entry["measures"]) == (sizes.tolist(), (900.0 * sizes[1:]).tolist())

    table, expected = pd.read_csv("out/scene.objects.csv"), measure_objects(labels, tifffile.imread("scene.tif"))
    assert entry["objects"] == len(table) > 4
    assert np.array_equal(table[["cluster", "pixels"]].T, [expected.clusters + 1, expected.sizes])
    np.testing.assert_allclose(table[["centroid_y", "centroid_x"]], expected.centroids, rtol=1e-7)
    np.testing.assert_allclose(table.filter(like="mean_B0"), expected.means, rtol=1e-7)

    metadata, _, geometries, fields = pyogrio.read("out/scene.objects.gpkg")
    layer, polygons = pd.DataFrame(dict(zip(metadata["fields"], fields, strict=True))), shapely.from_wkb(geometries)
    assert metadata["crs"] == "EPSG:32633" and shapely.is_valid(polygons).all()
    np.testing.assert_allclose(layer.sort_values("object"), table, rtol=1e-7)
    np.testing.assert_allclose(shapely.area(polygons), layer["area_m2"])
    centroids = shapely.get_coordinates(shapely.centroid(polygons))
    np.testing.assert_allclose(centroids, layer[["world_x", "world_y"]], rtol=0, atol=1e-3)
    assert not run_command("cluster", "scene.tif", *OPTIONS).errors
    assert list_outputs() == {"scene.labels.tif", "scene.model.pt"}


def test_the_areas_of_objects_in_degrees_sum_to_those_of_their_clusters(run_command, rng):
    write_scene("a.tif", create_image(rng, CLASSES), crs="EPSG:4326", transform=rasterio.Affine(0.5, 0, 0, 0, -0.5, 70))
    run_command("cluster", "a.tif", *OPTIONS, "objects=true", "min_region=9")
    areas = pd.read_csv("out/a.objects.csv")["area_m2"]
    np.testing.assert_allclose(areas, read_entry()["measures"], rtol=1e-7)
    assert areas[3] > 2 * areas[0]


def test_objects_of_a_volume_have_its_coordinates_and_do_not_span_time_points(run_command):
    nibabel = pytest.importorskip("nibabel")
    volume, affine = (
        np.zeros((12, 10, 8, 2), np.int16),
        np.array([[0, -2, 0, 9], [3, 0, 0, 1], [0, 0, 4, 5], [0, 0, 0, 1]]),
    )
    volume[2:5, 1:3, 4:7] = 100
    image = nibabel.Nifti1Image(volume, affine)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, "a.nii")
    assert not run_command("cluster", "a.nii", "clusters=2", "context=0", "objects=true", "output=out").errors
    table = pd.read_csv("out/a.objects.csv").query("cluster == 2")
    assert table[["object", "time", "voxels", "volume_mm3"]].values.tolist() == [[2, 0, 18, 432], [4, 1, 18, 432]]
    assert table.filter(regex="centroid|world").values.tolist() == [[3, 1.5, 5, 6, 10, 25]] * 2


def test_region_options_that_cannot_apply_are_refused_and_write_nothing(run_command, scene, monkeypatch):
    np.save("table.npy", np.arange(200.0).reshape(100, 2))
    Image.fromarray(np.uint8(scene)).save("a.png")
    monkeypatch.setattr("snn_torch.regions.polygons.MAX_CORNERS", 100)
    for arguments, message in {
        ("table.npy", "min_region=3", "objects=true"): "leave out min_region, objects",
        ("a.png", "polygons=true"): "needs a two-dimensional image with a geotransform",
        ("a.png", "min_region=0.5"): "min_region must be a whole number",
        ("a.png", "legend=a.png"): "add model=",
        ("a.png", "scene.tif", "match_brightness=true"): "add joint=true",
        ("scene.tif", "polygons=true", "objects=true"): "corners; the limit is 100",
    }.items():
        assert message in run_command("cluster", *arguments, *OPTIONS).errors[0]
    assert not list(Path("out").iterdir())


def test_a_reference_raster_is_scored_as_scikit_learn_scores_it(run_command, scene, window_size):
    reference = np.uint8([10, 20, 20, 30])[CLASSES]
    reference[:, 100:] = 0
    write_scene("reference.tif", reference)
    result = run_command("cluster", ".", *OPTIONS, "label=reference.tif")
    assert not result.errors and "adjusted Rand index" in result.stdout
    assert list_outputs() == {"scene.labels.tif", "scene.model.pt"}
    scores, is_scored = read_entry()["reference"], (reference > 0) & (scene > 0)
    truth, numbers = reference[is_scored], scene[is_scored]
    assert scores["ari"] == pytest.approx(adjusted_rand_score(truth, numbers))
    assert scores["confusion"] == pd.crosstab(truth, numbers).values.tolist()
    assert (scores["classes"], scores["class_clusters"]) == ([10, 20, 30], [[1], [2, 3], [4]])
    for key, normalisation in (("class_accuracy", "true"), ("class_precision", "pred")):
        matrix = confusion_matrix(truth, np.array([0, 10, 20, 20, 30])[numbers], normalize=normalisation)
        np.testing.assert_allclose(scores[key], matrix.diagonal())
    assert f"<b>{scores['confusion'][1][2]:,}</b>" in Path("out/report.html").read_text("utf-8")
    write_scene("reference.tif", np.uint8(scene))  # a changed reference is scored again
    run_command("cluster", ".", *OPTIONS, "label=reference.tif")
    assert read_entry()["reference"]["ari"] == 1


def test_zero_is_a_class_in_a_binary_reference_or_beside_other_missing_data(run_command, scene):
    write_scene("binary/scene.tif", np.uint8(CLASSES > 0))
    write_scene("declared.tif", np.uint8(CLASSES), nodata=3)
    np.save("plain.npy", CLASSES)
    for arguments, expected in {
        ("label=binary",): [0, 1],
        ("label=declared.tif",): [0, 1, 2],
        ("label=plain.npy",): [1, 2, 3],
        ("label=plain.npy", "label_nodata=-1"): [0, 1, 2, 3],
    }.items():
        assert not run_command("cluster", "scene.tif", *OPTIONS, *arguments).errors
        assert read_entry()["reference"]["classes"] == expected


def test_an_unusable_reference_is_refused(run_command, scene, rng):
    np.save("small.npy", CLASSES[1:])
    np.save("continuous.npy", rng.random(CLASSES.shape))
    np.save("empty.npy", np.full(CLASSES.shape, np.nan))
    write_scene("elsewhere.tif", np.uint8(CLASSES), transform=rasterio.Affine.translation(9000, 0) @ TRANSFORM)
    messages = {"nonsense": "no such file", "small.npy": "has shape", "scene.tif": "one band", "elsewhere.tif": ""}
    for label, message in (messages | {"continuous.npy": "whole numbers", "empty.npy": "no class"}).items():
        (error,) = run_command("cluster", "scene.tif", *OPTIONS, f"label={label}").errors
        assert f"label={label}" in error and message in error
    assert "snn-cluster" in run_command("train", "scene.tif", "label=nonsense").errors[0]


def test_the_adjusted_rand_index_of_a_huge_image_does_not_overflow():
    assert summarise_confusion(np.array([[3, 1], [1, 3]]) * 10**10)["ari"] == pytest.approx(0.25)


@pytest.mark.parametrize(("gain", "offset", "shift"), [(1.15, 0, 0), (0.8, 1000, 20)])
def test_matched_dates_keep_their_classes_despite_real_change(run_command, rng, window_size, gain, offset, shift):
    later_classes = CLASSES.copy()
    later_classes[35:70, :110] = 3  # most of one forest class is cleared
    write_scene("dates/1.tif", create_image(rng, CLASSES))
    later_image = create_image(rng, later_classes[shift:], gain, offset)
    write_scene("dates/2.tif", later_image, transform=TRANSFORM @ rasterio.Affine.translation(0, shift))
    run_command("cluster", "dates/1.tif", *OPTIONS)
    run_command("cluster", "dates/2.tif", "model=out/1.model.pt", "output=unmatched")
    assert np.mean(tifffile.imread("unmatched/2.labels.tif") == later_classes[shift:] + 1) < 0.95
    assert not run_command("cluster", "dates", "joint=true", "match_brightness=true", "objects=true", *OPTIONS).errors
    assert np.array_equal(tifffile.imread("out/1.labels.tif"), CLASSES + 1)
    assert np.array_equal(tifffile.imread("out/2.labels.tif"), later_classes[shift:] + 1)
    assert pd.read_csv("out/2.objects.csv")["mean_band 1"][0] == pytest.approx(gain * 900 + offset, abs=2)
    run_command("cluster", "dates", "model=out/joint.model.pt", "match_brightness=true", "output=again")
    assert np.array_equal(tifffile.imread("again/2.labels.tif"), later_classes[shift:] + 1)


def test_the_frames_of_a_stack_are_matched_although_their_objects_move(run_command, rng):
    is_object = np.kron(rng.random((4, 16, 16)) < 0.1, np.ones((1, 4, 4), bool))
    stack = (100 + 60 * is_object + rng.normal(0, 4, is_object.shape)) * np.array([1, 2, 1.3, 0.6])[:, None, None]
    tifffile.imwrite("a.tif", np.uint16(stack), imagej=True, metadata={"axes": "TYX"})
    assert not run_command("cluster", "a.tif", "clusters=2", "context=0", "match_brightness=true", "output=out").errors
    assert np.array_equal(tifffile.imread("out/a.labels.tif"), is_object + 1)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("B01,B02,B03,B04,B05,B06,B07,B08,B8A,B09,B11,B12", [3, 2, 1]),
        ("B02_10m,B03_10m,B04_10m,B8A_20m", [2, 1, 0]),
        ("SR_B1,SR_B2,SR_B3,SR_B4,SR_B5,SR_B6,SR_B7", [3, 2, 1]),
        ("SR_B1,SR_B2,SR_B3,SR_B4,SR_B5,SR_B7", [2, 1, 0]),
        ("coastal_blue,Blue,Green,Red edge,Red (665 nm)", [4, 2, 1]),
        ("B03,B04,B08", None),
        ("band 1,band 2,band 3,band 4", None),
    ],
)
def test_natural_colour_bands_are_found_by_name(names, expected):
    assert find_natural_colour_bands(names.split(",")) == expected


def test_the_report_shows_water_blue_and_forest_green(run_command, scene):
    run_command("cluster", "scene.tif", *OPTIONS)
    page = Path("out/report.html").read_text("utf-8")
    data = re.search(r'base64,([^"]*)" alt="Input: B04, B03, B02"', page)[1]
    preview = np.asarray(Image.open(io.BytesIO(base64.b64decode(data))))
    assert [np.median(preview[row], 0).argmax() for row in (20, 50)] == [2, 1]
