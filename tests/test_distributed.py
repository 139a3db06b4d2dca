"""Distributed training in two processes on loopback gives the same model as a single process."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_wine

from snn_torch import SpikingClusterer

OPTIONS = {
    "averaging": {"batch_size": 50},
    "single rows": {"batch_size": 1, "max_epochs": 1, "n_init": 1},  # one process gets an empty batch
    "binding": {"binding": True},
    "published": {"learning": "published", "max_epochs": 5},
}
SCRIPT = f"""
import lightning
from sklearn.datasets import load_wine
from snn_torch import SpikingClusterer
from snn_torch.training import ClusteringData, ClusteringModule

class WorldSizeCheckingModule(ClusteringModule):
    def on_train_start(self):
        assert self.learner.distributed.world_size == 2

trainer = None
for name, options in {OPTIONS}.items():
    model = SpikingClusterer(3, random_state=0, **options)
    learner = model.learner(load_wine().data)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=model.max_epochs, logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(WorldSizeCheckingModule(learner), datamodule=ClusteringData(learner))
    model.adopt(learner).save(f"{{name}}.{{trainer.global_rank}}.pt")

learner = SpikingClusterer(3, random_state=trainer.global_rank).learner(load_wine().data)
try:
    trainer.fit(ClusteringModule(learner), datamodule=ClusteringData(learner))
except ValueError as error:
    print(error)
trainer.strategy.barrier()
"""


@pytest.fixture(scope="module")
def distributed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    (directory / "run.py").write_text(f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n{SCRIPT}")
    process = subprocess.run(
        [sys.executable, "run.py"], cwd=directory, capture_output=True, encoding="utf-8", timeout=300
    )
    assert process.returncode == 0, process.stderr
    return directory, process.stdout


@pytest.mark.parametrize("name", OPTIONS)
def test_every_rank_matches_single_process_model(distributed_run, name):
    x = load_wine().data
    expected = SpikingClusterer(3, random_state=0, **OPTIONS[name]).fit(x)
    for rank in (0, 1):
        actual = SpikingClusterer.load(distributed_run[0] / f"{name}.{rank}.pt")
        assert actual.n_iter_ == expected.n_iter_
        assert np.array_equal(actual.predict(x), expected.labels_)
        # Integer counts are exact. The published rule sums floats, so its result depends on their order.
        np.testing.assert_allclose(
            actual.transform(x), expected.transform(x), rtol=0, atol=1e-3 * (name == "published")
        )


def test_different_seeds_across_ranks_raise(distributed_run):
    assert "same data, options and seed" in distributed_run[1]
