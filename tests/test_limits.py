"""No hidden limit changes the model: it is gone, or the model says that it acted."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score

import wmmd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("sites", [39, pytest.param(200, marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_trees_are_tried_at_any_number_of_sites(rng, sites):
    X = rng.lognormal(0, 2, (6000, 3))
    y = (X[:, 0] > 1) ^ (X[:, 1] > 1)
    model = wmmd.InvariantClassifier().fit(X[:3000], y[:3000], rng.integers(sites, size=3000))
    assert roc_auc_score(y[3000:], model.predict_proba(X[3000:])[:, 1]) > 0.99


@pytest.mark.parametrize(
    "inputs, note",
    [
        (lambda rng: rng.normal(size=(300, 300)), "Trees were not tried"),
        (lambda rng: pd.DataFrame({"drug": np.arange(1500) % 140}).astype("category"), "commonest"),
        (lambda rng: pd.DataFrame({"drug": [*"ab" * 149, "c", "c"]}), "under 5 rows"),
        (
            lambda rng: pd.DataFrame({"dose": [*rng.random(299).astype(str), "lost"]}),
            "Words were read as missing",
        ),
    ],
)
def test_a_limit_that_acts_leaves_a_note(rng, brief, inputs, note):
    X = inputs(rng)
    model = wmmd.InvariantClassifier("reweighted").fit(X, *rng.integers(2, size=(2, len(X))))
    assert note in " ".join(model.notes_)


@pytest.mark.parametrize("classes", [2, 6])
def test_a_class_that_cannot_be_learnt_costs_the_others_little(rng, classes):
    true = rng.integers(classes, size=8000)
    X = rng.normal(2.5 * np.eye(classes)[true])
    y = np.where(rng.random(8000) < 0.08, classes, true)
    model = wmmd.InvariantClassifier(estimator=LogisticRegression())
    model.fit(X[:4000], y[:4000], rng.integers(2, size=4000))
    ours, best = (
        recall_score(y[4000:], predicted, labels=range(classes), average="macro")
        for predicted in (model.predict(X[4000:]), X[4000:].argmax(1))
    )
    assert ours > best - 0.1 and f"Class {classes} is too hard" in " ".join(model.notes_)


def test_fit_warns_when_its_winner_fails_the_test(rng):
    y, site = rng.integers(2, size=(2, 3000))
    X = rng.normal(2 * y - 1, np.where(site, 3, 0.3))[:, None]  # far noisier at one site
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = wmmd.InvariantClassifier(estimator=LogisticRegression()).fit(X, y, site)
    assert model.invariant_ is False and "still depend on aux" in str(caught[-1].message)


def test_an_estimator_learns_from_rows_with_no_aux(patients):
    sizes = []

    class Counting(LogisticRegression):
        def fit(self, X, y, sample_weight=None):
            sizes.append(np.count_nonzero(sample_weight))
            return super().fit(X, y, sample_weight)

    site = patients.site.mask(patients.index % 5 > 0)
    model = wmmd.InvariantClassifier("reweighted", estimator=Counting())
    model.fit(patients[["marker", "reading"]], patients.diagnosis, site)
    assert max(sizes) == 667  # two folds of three, of which 133 rows have an aux


def test_a_fine_tune_learns_from_rows_with_no_aux(rng):
    y = rng.integers(3, size=600)
    X = rng.normal(3 * np.eye(3)[y])[:, None]
    site = np.where(rng.random(600) < np.where(y == 2, 0.75, 0.5), np.nan, np.arange(600) % 2)
    seen = set()

    class Watching(torch.nn.Linear):
        def forward(self, x):
            if self.training:
                seen.update(x[:, 0, 0].tolist())
            return super().forward(x)

    options = {"encoder": Watching(3, 3), "finetune": True, "epochs": 8}
    wmmd.InvariantClassifier("reweighted", **options).fit(X, y, site)
    assert np.isin(X[np.isnan(site), 0, 0].astype("float32"), list(seen)).mean() > 0.7
