"""The modules behave as torch modules do."""

import pytest
import torch
from sklearn.datasets import load_iris

from snn_torch import Coding, Head, SpikingClusterer, Synapses
from snn_torch.nn import TableNetwork

IRIS = torch.from_numpy(load_iris().data[:, :3] / 8)


@pytest.mark.parametrize(
    "options",
    [
        {"binding": False},
        {"binding": False, "learning": "published", "max_epochs": 3},
        {"binding": True, "colour": "spectral"},
        {"binding": False, "colour": "lab"},
    ],
    ids=["averaging", "published", "assemblies", "lab"],
)
def test_an_exported_network_gives_the_same_firing_times_for_any_row_count(options, tmp_path):
    model = SpikingClusterer(3, random_state=0, **options).fit(IRIS)
    program = torch.export.export(model.network_, (IRIS[:5].clone(),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, tmp_path / "network.pt2")
    exported = torch.export.load(tmp_path / "network.pt2").module()
    for rows in (IRIS[::2], IRIS[:1]):
        torch.testing.assert_close(exported(rows), model.network_(rows), rtol=0, atol=1e-12)
        torch.testing.assert_close(exported(rows), model.transform(rows), rtol=0, atol=1e-4)
    for value in (torch.nan, torch.inf):
        with pytest.raises(RuntimeError, match="NaN or an infinity"):
            exported(torch.full_like(IRIS[:2], value))


def test_reprs_show_the_settings():
    coding, synapses = Coding(narrow_fields=7), Synapses(tau=2.5)
    options = {"head": Head("possibilistic", 1.5, 0.1), "encoder": coding, "synapses": synapses, "colour": "lab"}
    network = SpikingClusterer(3, binding=True, random_state=0, **options).fit(IRIS).network_
    for expected in (
        f"features=3, settings={coding}",
        f"features=3, fields=9, settings={synapses}",
        "LabSpace(in_features=3, out_features=3)",
        "clock=Clock(delay=10,",
        "assemblies=3",
        "PossibilisticHead(clusters=3, fuzzifier=1.5, reject=0.1)",
    ):
        assert expected in repr(network)
    assert "clusters=3, margins=[3, 256, 2," in repr(TableNetwork(network))
