"""The published rule and linguistic terms through both commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

from snn_torch import Published, SpikingClusterer


def test_a_resumed_published_run_matches_the_estimator(run_command):
    options = ("dataset=iris", "learning=published", "batch_size=25")
    assert not run_command("train", *options, "trainer.max_epochs=2", "output=a").has_failed
    assert not run_command(
        "train", *options, "trainer.max_epochs=4", "resume=a/checkpoints/last.ckpt", "output=b"
    ).has_failed
    expected = SpikingClusterer(3, learning="published", batch_size=25, max_epochs=4, random_state=0).fit(
        load_iris().data
    )
    resumed = SpikingClusterer.load("b/model.pt")
    assert resumed.create_config().learning == Published()
    torch.testing.assert_close(resumed.network_.state_dict(), expected.network_.state_dict(), rtol=0, atol=0)


def test_the_iris_experiment_is_the_sequential_rule(run_command):
    assert not run_command("train", "experiment=bohte_iris", "trainer.max_epochs=1", "output=o").has_failed
    config = SpikingClusterer.load("o/model.pt").create_config()
    assert (config.learning.kind, config.neighbourhood.kind, config.batch_size) == ("published", "winner", 1)


@pytest.mark.parametrize("learning", ["averaging", "published"])
def test_both_commands_find_terms_by_column_name(run_command, learning):
    Path("t.csv").write_text("size,heat\n" + "".join(f"{i % 2}.5,{heat}\n" for i, heat in enumerate([1, 2, 8, 9] * 5)))
    Path("my terms=1.yaml").write_text("heat: {cold: {gaussian: [0, 3]}, hot: {gaussian: [10, 3]}}")
    options = ("t.csv", "columns=heat", "clusters=2", f"learning={learning}", "terms=my terms=1.yaml")
    assert not run_command("train", *options, "trainer.max_epochs=3", "output=o").has_failed
    assert SpikingClusterer.load("o/model.pt").explain() == ["heat is cold", "heat is hot"]
    assert not run_command("cluster", *options, "output=o").has_failed
    assert np.loadtxt("o/t.labels.csv", delimiter=",", skiprows=1)[:, 2].tolist() == [1, 1, 2, 2] * 5
    result = run_command("cluster", "t.csv", "model=o/model.pt", options[-1], "output=p")
    assert result.has_failed
    assert "leave out terms" in result.errors[-1]
    result = run_command("train", "dataset=iris", options[-1], "output=p")
    assert result.has_failed
    assert "terms: there is no column named 'heat'" in result.errors[-1]
