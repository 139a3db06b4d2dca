"""Every snn-train and snn-cluster command in a shell block of the docs runs, on small generated files."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from sklearn.datasets import load_iris

ROOT = Path(__file__).parents[2]
COMMAND_PATTERN = re.compile(r"(?:snn-|python )(train|cluster)(?:\.py)? ([^&\n]*)")
CLASSES = np.arange(24)[:, None] // 8 + np.zeros(32, int)


def extract_commands(page):
    """As pairs of "train" or "cluster" and its argument string."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return COMMAND_PATTERN.findall("".join(blocks).replace("\\\n", " "))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if extract_commands(page)]


def create_parent(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def create_bands(rng, band_count):
    return np.uint16(1000 * (1 + CLASSES) + rng.integers(0, 300, (band_count, *CLASSES.shape)))


def write_photos_and_tables(photo):
    sample_photo = ".venv/lib/python3/site-packages/sklearn/datasets/images/china.jpg"
    for name in ("photo.jpg", "My Photo (1).jpg", "photos/garden.jpg", "photos/b.jpg", "scans/a.png", sample_photo):
        Image.fromarray(photo[::8, ::8]).save(create_parent(name))
    Image.fromarray(photo[::8, ::8, 0] > 50).save("mask.png")
    iris = load_iris()
    flowers = pd.DataFrame(iris.data, columns=[name.removesuffix(" (cm)") for name in iris.feature_names])
    flowers.assign(species=iris.target_names[iris.target]).to_csv("flowers.csv", index=False)
    pd.read_csv("flowers.csv").to_excel("flowers.xlsx", index=False)
    flowers.iloc[::10, ::-1].to_csv("new.csv", index=False)
    pd.DataFrame(iris.data[:, :3], columns=["height", "weight", "age"]).to_csv("table.csv", index=False)


def write_scenes(rng):
    rasterio = pytest.importorskip("rasterio")
    scenes = {"scene.tif": create_bands(rng, 4), "reference.tif": np.uint8(CLASSES + 1)[None]}
    for band in ("B02", "B03", "B04", "B08", "B11"):
        path = f"S2B_MSIL2A.SAFE/GRANULE/L2A/IMG_DATA/R10m/T33UUP_20240601T100559_{band}_10m.jp2"
        scenes[path] = create_bands(rng, 1)
    ring = [[14.9, 45.1], [15.005, 45.1], [15.005, 45.2], [14.9, 45.2], [14.9, 45.1]]
    Path("district.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    for month in ("may", "june"):
        for band in ("B2", "B3", "B4", "B5", "QA_PIXEL"):
            scenes[f"landsat/{month}/LC08_{month}_{band}.TIF"] = create_bands(rng, 1)
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 5_000_000)}
    for name, bands in scenes.items():
        with rasterio.open(
            create_parent(name), "w", None, *bands.shape[::-1], dtype=bands.dtype, **georeference
        ) as scene:
            scene.write(bands)


def write_stacks(rng):
    nibabel = pytest.importorskip("nibabel")
    for name in ("cells.tif", "stacks/a.tif", "stacks/b.tif"):
        tifffile.imwrite(create_parent(name), create_bands(rng, 5), imagej=True, metadata={"axes": "ZYX"})
    volumes = {"sub-01_T1w": create_bands(rng, 5), "sub-01_T2w": create_bands(rng, 5)}
    volumes["brain"] = np.uint8(volumes["sub-01_T1w"] > 1100)
    volumes["tissues"] = np.uint8(volumes["sub-01_T1w"] // 1000)
    for name, volume in volumes.items():
        nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), f"{name}.nii.gz")


def write_dicom_series(rng):
    itk = pytest.importorskip("SimpleITK")
    writer = itk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index, values in enumerate(create_bands(rng, 5)):
        plane = itk.GetImageFromArray(values)
        tags = {"0008|0060": "MR", "0020|000e": "1.2.3", "0020|0032": rf"0\0\{index}", "0020|0037": r"1\0\0\0\1\0"}
        for key, value in tags.items():
            plane.SetMetaData(key, value)
        writer.SetFileName(create_parent(f"dicom/{index}.dcm"))
        writer.Execute(plane)


def test_commands_are_found_in_the_user_guides():
    assert {ROOT / "README.md", ROOT / "docs/commands.md", *ROOT.glob("docs/howto/*.md")} <= set(PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_commands_of_a_page_run_in_order(run_command, photo, rng, page):
    write_photos_and_tables(photo)
    if page.stem == "scenes":
        write_scenes(rng)
    if page.stem == "stacks":
        write_stacks(rng)
        write_dicom_series(rng)
    for legend in re.findall(r"```yaml\n(- \{clusters.*?)```", page.read_text("utf-8"), re.DOTALL):
        Path("legend.yaml").write_text(legend)
    for name, argument_string in extract_commands(page):
        arguments = []
        for argument in shlex.split(argument_string, comments=True):
            arguments += map(str, Path().glob(argument)) if "*" in argument else [argument]
        if not any(argument.startswith("model=") for argument in arguments):
            arguments.append("trainer.max_epochs=2")  # keeps the test fast
        result = run_command(name, *arguments)
        assert not result.has_failed, (argument_string, result.errors)
        assert "report: " in result.stdout
