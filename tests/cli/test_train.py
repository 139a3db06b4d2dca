from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.datasets import load_iris, load_sample_image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from snn_torch import SpikingClusterer, segment
from snn_torch.cli import CONFIG_DIR


def assert_same_model(path, expected):
    state = SpikingClusterer.load(path).network_.state_dict()
    torch.testing.assert_close(state, expected.network_.state_dict(), rtol=0, atol=0)


def test_a_photo_trains_to_segments_model_and_tensorboard_shows_it(run_command):
    assert not run_command("train", "dataset=images", "neighbourhood=gaussian").has_failed
    (output,) = Path("outputs").iterdir()
    # A given batch size makes `segment` use the stepwise learner, as Lightning does.
    expected = segment(load_sample_image("china.jpg"), 8, random_state=0, batch_size=1 << 18).model
    assert_same_model(output / "model.pt", expected)
    assert yaml.safe_load((output / "config.yaml").read_text())["clusters"] == 8

    events = EventAccumulator(str(output / "tensorboard/version_0"), {"images": 0}).Reload()
    tags = events.Tags()
    assert {"lateness", "rate", "width", "partition_coefficient", "cluster_size/8"} <= set(tags["scalars"])
    assert set(tags["histograms"]) == {"weights", "thresholds"}
    assert set(tags["images"]) == {
        "segmentation",
        "delay_weight_maps",
        "spike_raster",
        "membrane_potentials",
        "membership_maps",
    }
    for name in ("lateness", "rate", "width"):
        assert events.Scalars(name)[-1].value < events.Scalars(name)[0].value
    pictures = events.Images("segmentation")
    assert [picture.step for picture in pictures] == list(range(len(events.Scalars("lateness")) + 1))
    assert pictures[0].encoded_image_string != pictures[-1].encoded_image_string


def test_batches_train_to_the_estimators_model_and_labels_are_scored(run_command):
    result = run_command("train", "dataset=iris", "head=possibilistic", "batch_size=32", "seed=3", "output=2024_01")
    model = SpikingClusterer(3, head="possibilistic", batch_size=32, random_state=3).fit(load_iris().data)
    assert_same_model("2024_01/model.pt", model)
    assert SpikingClusterer.load("2024_01/model.pt").get_params() == model.get_params()
    assert EventAccumulator("2024_01/tensorboard/version_0").Reload().Scalars("ari")[-1].value > 0.6
    assert "Epoch" in result.stdout


def test_a_resumed_run_matches_an_uninterrupted_run(run_command):
    options, resume = ("dataset=iris", "batch_size=50"), "resume=a [1]=é/checkpoints/last.ckpt"
    run_command("train", *options, "trainer.max_epochs=3", "output=a [1]=é")
    assert "differs in seed" in run_command("train", *options, resume, "seed=1").errors[0]
    expected = SpikingClusterer(3, batch_size=50, random_state=0).fit(load_iris().data)
    resumed = run_command("train", *options, resume, "output=b")
    assert "Epoch 3" in resumed.stdout
    assert "Epoch 2:" not in resumed.stdout
    assert_same_model("b/model.pt", expected)
    run_command("train", *options, "resume=b/checkpoints/last.ckpt", "output=c")
    assert_same_model("c/model.pt", expected)


def test_a_sweep_gives_each_job_a_directory(run_command):
    assert not run_command(
        "train", "-m", "dataset=iris", "clusters=2,4", "trainer.max_epochs=2", "output=${x}"
    ).has_failed
    assert [SpikingClusterer.load(f"${{x}}/{job}/model.pt").n_clusters_ for job in (0, 1)] == [2, 4]


@pytest.mark.parametrize(
    "option", sorted(CONFIG_DIR.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_shipped_option_trains(run_command, option):
    dataset = [] if option.parent.name == "dataset" else ["dataset=iris"]
    run_command(
        "train", *dataset, f"{option.parent.name}={option.stem}", "trainer.max_epochs=1", "clusters=2", "output=o"
    )
    assert SpikingClusterer.load("o/model.pt").n_clusters_ == 2


def test_a_directory_is_sampled_uniformly(run_command, photos, photo):
    assert not run_command("train", "photos", "clusters=1", "trainer.max_epochs=1", "output=o").has_failed
    np.testing.assert_allclose(SpikingClusterer.load("o/model.pt").cluster_centers_[0], photo.mean((0, 1)), atol=2)


def test_an_unrelated_config_file_is_not_overwritten(run_command):
    Path("config.yaml").write_text("mine: 1")
    assert "would be overwritten" in run_command("train", "dataset=iris", "output=.").errors[0]
    assert Path("config.yaml").read_text() == "mine: 1"
