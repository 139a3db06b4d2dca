"""Linguistic variables, and clusters in words."""

from math import inf

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import Coding, SpikingClusterer, Term
from snn_torch.functional.encoding import spike_times, term_activation
from snn_torch.functional.ranges import compute_level_values, learn_scale, quantise_values
from snn_torch.nn import PopulationEncoder

FEVER = {
    "normal": Term.trapezoidal(-inf, -inf, 37.3, 37.7),
    "raised": Term.triangular(37.3, 38, 38.7),
    "high": Term.trapezoidal(38.3, 38.7, inf, inf),
}
FEVER_YAML = """
Temperature:
  normal: {trapezoidal: [-.inf, -.inf, 37.3, 37.7]}
  raised: {triangular: [37.3, 38, 38.7]}
  high: {trapezoidal: [38.3, 3.87e1, inf, inf]}
"""


@pytest.fixture
def patients(rng):
    temperature = rng.uniform(*np.repeat([[34, 37.8, 38.8], [37.2, 38.2, 42]], 50, 1))
    return pd.DataFrame({"ward": 1.0, "temperature": temperature}), np.repeat([0, 1, 2], 50)


@pytest.mark.parametrize(
    ("term", "curve"),
    [
        (Term.gaussian(2, 0.5), lambda x: norm.pdf(x, 2, 0.5) / norm.pdf(0, 0, 0.5)),
        (Term.triangular(0, 1, 4), lambda x: np.interp(x, [0, 1, 4], [0, 1, 0])),
        (Term.triangular(1, 1, 4), lambda x: np.interp(x, [1, 4], [1, 0], left=0)),
        (Term.trapezoidal(0, 1, 2, 4), lambda x: np.interp(x, [0, 1, 2, 4], [0, 1, 1, 0])),
        (Term.trapezoidal(-inf, -inf, 2, 4), lambda x: np.interp(x, [2, 4], [1, 0])),
        (Term.trapezoidal(0, 1, 2, inf), lambda x: np.interp(x, [0, 1], [0, 1])),
        (Term.trapezoidal(1, 1, 3, 3), lambda x: (x >= 1) & (x <= 3)),
    ],
)
def test_term_activation_matches_its_shape(term, curve):
    x = np.arange(-2, 6, 0.25)
    np.testing.assert_allclose(term_activation(torch.tensor(x), term), curve(x), atol=1e-12)


def test_spikes_match_activations_in_raw_units(rng):
    x = torch.tensor(np.c_[rng.normal(size=99), np.r_[[-9999] * 20, rng.uniform(35, 41, 79)]])
    scale = learn_scale(x)
    values = compute_level_values(scale)
    assert scale.slopes.shape[1] == 3  # the gap is shortened, so levels are not evenly spaced
    assert quantise_values(values, scale).T.tolist() == [list(range(256))] * 2
    encoder = PopulationEncoder(scale, Coding(5, 1), {1: FEVER})
    assert encoder.term_names == ((), ("normal", "raised", "high"))
    psi = encoder.activations(values)
    assert psi.shape == (256, 2, 6) and not psi[:, 1, 3:].any()
    torch.testing.assert_close(encoder(values), spike_times(psi, 10.0, 1 / 32, 0.02), rtol=0, atol=1 / 32)
    assert encoder.activations(torch.tensor([[0, 37.5]]).double())[0, 1, :3].tolist() == pytest.approx([0.5, 2 / 7, 0])


@pytest.mark.parametrize("learning", ["averaging", "published"])
def test_terms_find_classes_on_fast_path_and_are_saved(patients, learning, tmp_path):
    frame, classes = patients
    (tmp_path / "terms.yaml").write_text(FEVER_YAML)
    model = clone(SpikingClusterer(3, learning=learning, terms=tmp_path / "terms.yaml", random_state=0)).fit(frame)
    assert ari(classes, model.labels_) == 1
    x = torch.tensor(frame.to_numpy()[::5])
    torch.testing.assert_close(model.transform(x), model.network_(x), rtol=0, atol=1e-3)

    model.save(tmp_path / "model.pt")
    (tmp_path / "terms.yaml").unlink()
    loaded = SpikingClusterer.load(tmp_path / "model.pt")
    assert loaded.terms == {1: FEVER}
    assert np.array_equal(loaded.memberships(frame), model.memberships(frame))
    assert loaded.partial_fit(frame).explain() == [f"temperature is {name}" for name in FEVER]


def test_terms_set_boundaries_in_uniform_data():
    x = np.linspace(34, 42, 400)[:, None]
    classes = np.digitize(x[:, 0], [37.5, 38.5])
    with_terms, without_terms = (
        SpikingClusterer(3, terms=terms, random_state=0).fit_predict(x) for terms in ({0: FEVER}, None)
    )
    assert ari(classes, with_terms) > 0.95 and ari(classes, without_terms) < 0.6


def test_features_without_terms_are_low_medium_or_high(blobs):
    x, _ = blobs([[0, 7, 0], [10, 7, 20], [20, 7, 20]])
    x[:, 1] = 7
    model = SpikingClusterer(3, random_state=0).fit(x)
    assert model.explain()[0] == "feature 0 is low and feature 2 is low"
    assert model.explain(["a", "b", "c"])[1:] == ["a is medium and c is high", "a is high and c is high"]
    with pytest.raises(ValueError, match="list the model's 3 features"):
        model.explain(["a"])


def test_explain_selects_discriminative_features(blobs):
    centres = np.zeros((3, 200))
    centres[1, 20:60], centres[2, 150:190] = 10, 10
    model = SpikingClusterer(3, n_init=1, random_state=0).fit(blobs(centres, 30)[0])
    assert [phrase.count(" is ") for phrase in model.explain()] == [3, 3, 3]
    first, second = (int(clause.split()[1]) for clause in model.explain(most=2)[0].split(" and "))
    assert 20 <= first < 60 and 150 <= second < 190


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({1: {"normal": FEVER["normal"], "high": FEVER["high"]}}, r"leave a gap: values from 37\.[67]\d* to 38\.[23]"),
        ({"pulse": FEVER}, "terms: there is no column named 'pulse'"),
        ({2: FEVER}, "index in terms must be a whole number from 0 to 1"),
        ({1: FEVER, "temperature": FEVER}, "twice"),
        ({1: {"only": FEVER["high"]}}, "needs 2 to 256 terms"),
        ({1: FEVER | {"odd": {"bell": [1, 2]}}}, "term 'odd' of feature 1: the shape must be one of"),
        ({1: FEVER | {"odd": {"gaussian": [1, 0]}}}, "the width must be"),
        ({1: FEVER | {"odd": {"triangular": [3, 2, 1]}}}, "must be in ascending order"),
        ({1: FEVER | {"odd": {"triangular": [1, 2]}}}, r"takes the numbers \[a, b, c\]"),
        ({1: FEVER | {"odd": [1, 2]}}, r"expected \{SHAPE: \[NUMBERS\]\}"),
        ([FEVER], "terms must be"),
    ],
)
def test_invalid_terms_raise(patients, terms, message):
    with pytest.raises(ValueError, match=message):
        SpikingClusterer(2, terms=terms).fit(patients[0])


def test_feature_name_without_column_names_raises(patients):
    with pytest.raises(ValueError, match="columns have no names"):
        SpikingClusterer(2, terms={"temperature": FEVER}).fit(patients[0].to_numpy())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not readable as YAML"),
        ("", "must map features"),
        (FEVER_YAML + "  high: {gaussian: [1, 1]}", "repeated"),
        ("a: !!python/object/apply:os.mkdir [ran]", "not readable as YAML"),
    ],
)
def test_invalid_yaml_error_names_file_and_runs_no_code(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"^t.yaml: .*{message}"):
        SpikingClusterer(terms="t.yaml").create_config()
    assert not (tmp_path / "ran").exists()


def test_yaml_off_and_on_are_strings(tmp_path):
    (tmp_path / "t.yaml").write_text("0: {off: {gaussian: [0, 1]}, on: {gaussian: [1, 1]}}")
    assert list(SpikingClusterer(terms=tmp_path / "t.yaml").create_config().terms[0]) == ["off", "on"]


def test_identical_explanations_get_distinguishing_value():
    x = np.repeat([[0.0, 0], [10, 1], [100, 100]], 5, 0)
    assert SpikingClusterer(3, random_state=0).fit(x).explain(["a", "b"]) == [
        "a is low and b is low (a about 0)",
        "a is low and b is low (a about 10)",
        "a is high and b is high",
    ]
