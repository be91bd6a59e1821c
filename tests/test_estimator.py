import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

import wmmd
from wmmd._inputs.labels import Labels
from wmmd._search.correction import fit_readout
from wmmd._search.methods import METHODS
from wmmd._search.search import OutOfFold, select
from wmmd._search.targets import Classification
from wmmd.method.metrics import auroc
from wmmd.method.weights import even_weights

FEATURES = ["marker", "reading", "ward"]
FORMAT_1 = Path(__file__).with_name("model_format_1")


class WithAux(wmmd.InvariantClassifier):
    """Makes up an aux that alternates within each class, since scikit-learn's checks pass none."""

    def fit(self, X, y=None):
        if y is None or sparse.issparse(y):
            return super().fit(X, y)
        labels = pd.DataFrame(np.asarray(y)).astype(str).sum(axis=1)
        return super().fit(X, y, aux=labels.groupby(labels, dropna=False).cumcount().to_numpy() % 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [wmmd.InvariantClassifier(), WithAux(), WithAux(estimator=LogisticRegression())],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows fall into other folds",
        "check_classifiers_train": "predict has its own threshold, as in TunedThresholdClassifierCV",
    },
)
@pytest.mark.grid(12)
def test_scikit_learn_checks(estimator, check, brief):
    check(estimator)


def test_the_checks_reach_the_default_method(patients, brief):
    candidates = WithAux().fit(patients[FEATURES], patients.diagnosis).candidates_
    assert candidates["offsets"].any() and candidates["pvalue"].notna().all()
    assert set(candidates["model"]) == {"linear", "network", "trees"}


@pytest.mark.parametrize(
    "method",
    [
        "plain",
        "auto",
        *(pytest.param(name, marks=pytest.mark.grid(2)) for name in list(METHODS)[2:]),
    ],
)
def test_every_method_but_plain_survives_a_reversal(patients, reversed_patients, method):
    train, held = patients[:700], patients[700:]
    model = wmmd.InvariantClassifier(method).fit(
        train[FEATURES], train.diagnosis, train.site, (held[FEATURES], held.diagnosis, held.site)
    )
    accuracy = model.score(reversed_patients[FEATURES], reversed_patients.diagnosis)
    assert accuracy < 0.68 if method == "plain" else accuracy > 0.76
    assert model.candidates_["chosen"].sum() == 1


@pytest.mark.exhaustive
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
@pytest.mark.grid(2)
def test_labels_keep_their_type_through_saving(patients, kind, tmp_path, brief):
    y = (patients.diagnosis == "ill").astype(kind)
    model = wmmd.InvariantClassifier().fit(patients[FEATURES], y, patients.site.astype("category"))
    model.save(tmp_path)
    predicted = wmmd.load(tmp_path).predict(patients)
    assert set(predicted) == set(y) and predicted.dtype == model.classes_.dtype
    assert (predicted == y).mean() > 0.6


def test_the_correction_does_no_harm_with_an_aux_score_that_knows_nothing():
    for seed in range(20):
        generator = torch.Generator().manual_seed(seed)
        chances, noise = (draw(2, 6000, generator=generator) for draw in (torch.rand, torch.randn))
        y = (chances[0] < 0.25).long()
        aux = torch.where(chances[1] < 0.85, y, 1 - y)
        s, rows = 2 * y + aux + noise[0], Labels(y, aux)
        scores = torch.stack([-s, s, -noise[1], noise[1]], 1)
        corrected = fit_readout(scores, rows, even_weights(rows))(scores)
        assert auroc(corrected, y) == pytest.approx(auroc(scores[:, :2], y), abs=1e-6)


def test_a_cell_of_eight_rows_does_not_pick_the_winner():
    cell = torch.arange(6).repeat_interleave(torch.tensor([200, 200, 8, 200, 200, 200]))
    rows, settings = Labels(cell // 3, cell % 3, 2, 3), pd.DataFrame({"alpha": [0, 0]})
    mistakes, target = {"auto": 0, "reweighted": 0}, Classification([0, 1])
    no_models = [(mock.Mock(), [], 0)] * 2
    for seed in range(30):
        generator = torch.Generator().manual_seed(seed)
        better, worse = torch.tensor([[2.0], [1.7]]) * rows.y + torch.randn(
            2, 1008, generator=generator
        )
        scores = [torch.stack([-s, s], 1) for s in (better, worse)]
        for name in mistakes:
            held = OutOfFold(
                METHODS[name], target, settings, scores, no_models, rows, rows.counts, []
            )
            mistakes[name] += select(held, generator).selection.winner
    assert mistakes["auto"] <= 1 and mistakes["reweighted"] >= 3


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


@pytest.mark.parametrize(
    "folder",
    [FORMAT_1, *map(FORMAT_1.with_name, ["trees_format_2", "model_format_3", "model_format_4"])],
)
def test_a_stored_model_of_a_table_still_opens(folder, tmp_path):
    expected = pd.read_csv(folder / "expected.csv")
    wmmd.load(folder).save(tmp_path)
    for model in map(wmmd.load, (folder, tmp_path)):
        np.testing.assert_allclose(
            model.predict_proba(expected)[:, 0], expected["p_ill"], rtol=1e-6
        )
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
