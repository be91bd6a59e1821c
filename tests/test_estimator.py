import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.estimator_checks import parametrize_with_checks

import wmmd
from wmmd.method import search

FEATURES = ["marker", "reading", "ward"]
FORMAT_1 = Path(__file__).with_name("model_format_1")


@pytest.fixture
def brief(monkeypatch):
    """Fewer steps, for tests of the interface that fit many times."""
    monkeypatch.setattr(search, "_LEAST_STEPS", 15)


@pytest.mark.filterwarnings("ignore:aux was not given")
@parametrize_with_checks([wmmd.InvariantClassifier()])
def test_scikit_learn_checks(estimator, check, brief):
    check(estimator)


@pytest.mark.parametrize("method", [name for name in search.METHODS if name != "plain"])
def test_every_method_survives_a_reversal(patients, method):
    train, held = patients[:700], patients[700:]
    model = wmmd.InvariantClassifier(method).fit(
        train[FEATURES], train.diagnosis, train.site, (held[FEATURES], held.diagnosis, held.site)
    )
    reversed_ = patients.assign(reading=4 - patients.reading)
    assert model.score(reversed_[FEATURES], patients.diagnosis) > 0.72
    assert len(model.candidates_) == 8 and model.candidates_["chosen"].sum() == 1


def test_three_classes_crossed_aux_and_a_nonlinear_signal():
    def draw(n, agreement, seed):
        rng = np.random.default_rng(seed)
        y = rng.integers(3, size=n)
        site = np.where(rng.random(n) < agreement, y, rng.integers(3, size=n))
        ring = (1 + 2 * y)[:, None] * np.exp(2j * np.pi * rng.random((n, 1)))
        x = np.c_[ring.real, ring.imag, 2 * np.eye(3)[site]] + rng.normal(0, 0.5, (n, 5))
        return (
            torch.tensor(x),
            torch.tensor(y),
            pd.DataFrame({"site": site, "shift": rng.random(n) < 0.5}),
        )

    model = wmmd.InvariantClassifier().fit(*draw(3000, 0.8, 0))
    x, y, _ = draw(2000, 0, 1)
    assert (model.predict(x) == y.numpy()).mean() > 0.85


@pytest.mark.parametrize("kind", [bool, "category", str, int])
def test_labels_keep_their_type_through_saving(patients, kind, tmp_path, brief):
    y = (patients.diagnosis == "ill").astype(kind)
    model = wmmd.InvariantClassifier().fit(patients[FEATURES], y, patients.site.astype("category"))
    model.save(tmp_path)
    predicted = wmmd.load(tmp_path).predict(patients)
    assert set(predicted) == set(y) and predicted.dtype == model.classes_.dtype
    assert (predicted == y).mean() > 0.6


def test_rows_without_aux_are_counted_and_teach_no_shortcut(patients):
    site = patients.site.where(np.arange(1000) % 2 == 0)
    with pytest.warns(UserWarning, match="aux is missing in 500 of 1,000 rows"):
        model = wmmd.InvariantClassifier("reweighted").fit(
            patients[FEATURES], patients.diagnosis, site
        )
    assert any("missing in 500" in note for note in model.notes_)
    assert model.score(patients.assign(reading=4 - patients.reading), patients.diagnosis) > 0.72


def test_a_seed_repeats_and_global_state_is_untouched(patients, brief):
    state = torch.get_rng_state()
    first, again, other = (
        wmmd.InvariantClassifier(random_state=seed)
        .fit(patients[FEATURES], patients.diagnosis, patients.site)
        .predict_proba(patients)
        for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()
    assert torch.equal(state, torch.get_rng_state())


def test_a_new_process_predicts_identically(patients, tmp_path, brief):
    model = wmmd.InvariantClassifier().fit(patients[FEATURES], patients.diagnosis, patients.site)
    model.save(tmp_path)
    patients.to_parquet(tmp_path / "x.parquet")
    script = (
        "import numpy, pandas, wmmd;"
        "numpy.save('p.npy', wmmd.load('.').predict_proba(pandas.read_parquet('x.parquet')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (np.load(tmp_path / "p.npy") == model.predict_proba(patients)).all()


def test_format_1_still_opens():
    expected, model = pd.read_csv(FORMAT_1 / "expected.csv"), wmmd.load(FORMAT_1)
    np.testing.assert_allclose(model.predict_proba(expected)[:, 0], expected["p_ill"], rtol=1e-6)
    assert (model.predict(expected) == expected["prediction"]).all()


@pytest.mark.parametrize("pattern", ["model.json", "weights-*"])
def test_a_truncated_file_is_refused_by_name(tmp_path, pattern):
    path = next(shutil.copytree(FORMAT_1, tmp_path / "m").glob(pattern))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        wmmd.load(path.parent)


def test_a_newer_format_is_refused_by_name(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "m") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="model.json has format version 99"):
        wmmd.load(path.parent)
