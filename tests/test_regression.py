"""A continuous label: the regressor, the remover, the audit and the commands."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVR
from sklearn.utils.estimator_checks import parametrize_with_checks

import wmmd
from wmmd._search import regression
from wmmd.datasets import brain_table, patient_table

pytestmark = pytest.mark.filterwarnings("ignore:The chosen model failed")
STUDY, FIELD = brain_table(900), brain_table(4000, link=-1, seed=1)
X, X_FIELD = STUDY.filter(like="measure"), FIELD.filter(like="measure")


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(regression, "_TREE_SIZES", ((6, 30),))


def share(predicted, people=FIELD):
    return wmmd.audit(predicted, people["age"], people["site"]).share


def alternating(y):
    """An aux, since scikit-learn's checks pass none."""
    if y is None or sparse.issparse(y):
        return None
    return np.asarray(y).reshape(len(np.asarray(y)), -1)[:, 0].astype(str).argsort().argsort() % 2


class RegressorWithAux(wmmd.InvariantRegressor):
    def fit(self, X, y=None):
        return super().fit(X, y, alternating(y))


class RemoverWithAux(wmmd.ShortcutRemover):
    def fit(self, X, y=None):
        return super().fit(X, y, alternating(y))


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [
        wmmd.InvariantRegressor(),
        RegressorWithAux(),
        RegressorWithAux(estimator=Ridge()),
        wmmd.ShortcutRemover(),
        RemoverWithAux(),
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows fall into other folds"
    },
)
@pytest.mark.grid(20)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [None, LinearRegression(), LinearSVR(max_iter=20_000)])
def test_the_site_is_gone_from_new_people(estimator):
    model = wmmd.InvariantRegressor(estimator=estimator).fit(X, STUDY["age"], STUDY["site"])
    predicted = model.predict(X_FIELD)
    assert share(predicted) < 0.02 and abs(predicted - FIELD["age"]).mean() < 7.2
    assert (pickle.loads(pickle.dumps(model)).predict(X_FIELD) == predicted).all()


def test_strength_runs_from_the_plain_model_to_the_invariant_one():
    fits = (
        wmmd.InvariantRegressor(strength=s).fit(X, STUDY["age"], STUDY["site"]) for s in (0, 0.5, 1)
    )
    none, half, whole = (share(model.predict(X_FIELD)) for model in fits)
    assert none > 0.15 and none > 2 * half and half > 2 * whole


@pytest.mark.parametrize(("scale", "origin"), [(1e-6, 0), (1e6, 0), (1, 1e9)])
@pytest.mark.grid(1)
def test_the_label_may_be_in_any_units(scale, origin):
    usual, moved = (
        wmmd.InvariantRegressor().fit(X, y, STUDY["site"]).predict(X_FIELD)
        for y in (STUDY["age"], STUDY["age"] * scale + origin)
    )
    assert abs((moved - origin) / scale - usual).max() < 0.01


def test_with_no_shortcut_it_costs_next_to_nothing():
    aux = np.random.default_rng(0).integers(40, size=len(X))
    later = brain_table(4000, seed=1)
    plain, ours = (
        wmmd.InvariantRegressor(method=method)
        .fit(X, STUDY["age"], aux)
        .score(later[list(X)], later["age"])
        for method in ("plain", "auto")
    )
    assert ours > plain - 0.005


def test_forty_sites_a_site_of_one_and_missing_aux(tmp_path):
    study, field = brain_table(1500, sites=40), brain_table(4000, -1, 1, sites=40)
    site = study["site"].mask(study.index == 1, "tiny").mask(study.index % 5 == 0)
    with pytest.warns(UserWarning, match="aux is missing in 300 rows"):
        model = wmmd.InvariantRegressor().fit(study[list(X)], study["age"], site)
    model.save(tmp_path)
    predicted = wmmd.load(tmp_path).predict(field[list(X)])
    assert (predicted == model.predict(field[list(X)])).all() and share(predicted, field) < 0.02


def test_repeated_visits_are_held_out_together():
    visits = STUDY[:200].loc[np.arange(200).repeat(5)]
    noise = np.random.default_rng(0).normal(size=(200, 150)).repeat(5, 0)  # names each person
    x, age, site = np.c_[visits[list(X)], noise], visits["age"].array, visits["site"].array
    by_rows, by_units, by_default = (
        wmmd.InvariantRegressor().fit(x, age, site, units=units).tradeoff_["mean_absolute_error"][0]
        for units in (False, visits.index, None)
    )
    assert by_rows < 4 < 5 < min(by_units, by_default)


@pytest.mark.parametrize(
    "call",
    [
        lambda site: wmmd.InvariantRegressor().fit(X, STUDY["age"], site),
        lambda site: wmmd.ShortcutRemover().fit(X, STUDY["age"], site),
        lambda site: wmmd.audit(X["measure_0"], STUDY["age"], site),
    ],
)
def test_a_site_that_shares_no_ages_is_named(call):
    with pytest.warns(UserWarning, match="aux = 'school' does not overlap"):
        call(STUDY["site"].mask(STUDY["age"] < 25, "school"))


def test_a_shortcut_that_can_not_be_parted_from_the_label_is_reported():
    x = (STUDY["age"] + 8 * STUDY["site"].str[-1].astype(int)).to_frame("only")
    x += np.random.default_rng(0).normal(0, 5, x.shape)
    with pytest.warns(UserWarning, match="still depend on aux"):
        model = wmmd.InvariantRegressor().fit(x, STUDY["age"], STUDY["site"])
    assert model.invariant_ is False and model.score(x, STUDY["age"]) > 0.5
    with pytest.warns(UserWarning, match="also removed most of the signal"):
        wmmd.ShortcutRemover().fit(x, STUDY["age"], STUDY["site"])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (STUDY["site"], "y must be a number in every row"),
        (np.nan * STUDY["age"], "missing .* in every row"),
        (STUDY["age"].mask(STUDY.index == 3, np.inf), "infinite"),
        (0 * STUDY["age"], "the one value 0"),
        (STUDY[["age", "site"]], "y must be a number in every row"),
    ],
)
def test_a_bad_label_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        wmmd.InvariantRegressor().fit(X, y, STUDY["site"])


def test_the_classifier_and_the_loss_point_to_the_regressor(brief):
    stay = (STUDY["age"] // 8).clip(0, 11).astype(int)
    assert len(wmmd.InvariantClassifier("plain").fit(X, stay).classes_) == 11
    with pytest.raises(ValueError, match="use wmmd.InvariantRegressor"):
        wmmd.InvariantClassifier().fit(X, STUDY["age"], STUDY["site"])
    with pytest.raises(ValueError, match="InvariantLoss does not support regression"):
        wmmd.InvariantLoss(STUDY["age"], STUDY["site"])


def test_the_remover_keeps_a_frame_and_matches_its_columns_by_name():
    remover = wmmd.ShortcutRemover().fit(X, STUDY["age"], aux=STUDY["site"])
    some = X_FIELD[5:50:3]
    erased = remover.transform(some)
    assert erased.index.equals(some.index) and list(erased) == list(X)
    pd.testing.assert_frame_equal(remover.transform(some.iloc[:, ::-1]), erased)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(remover)).transform(some), erased)
    assert np.allclose(remover.transform(some[:1]), erased[:1])
    in_polars = remover.transform(pl.from_pandas(some))
    assert in_polars.columns == list(X) and np.allclose(in_polars.to_numpy(), erased)


def test_the_remover_takes_classes():
    study, field = patient_table(2000), patient_table(4000, 0.5, seed=1)
    mixed, later = (t[["marker", "reading"]] @ [[1, 0], [0.5, 1]] for t in (study, field))
    erased = wmmd.ShortcutRemover().fit(mixed, study["diagnosis"], study["clinic"]).transform(later)
    assert erased[0].corr(field["marker"]) > 0.995


def test_aux_is_routed_through_a_pipeline_and_its_folds():
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(wmmd.ShortcutRemover(), Ridge())
        predicted = cross_val_predict(model, X, STUDY["age"], params={"aux": STUDY["site"]})
    assert (
        share(predicted, STUDY)
        < 0.01
        < 0.1
        < share(cross_val_predict(Ridge(), X, STUDY["age"]), STUDY)
    )


def test_the_audit_is_the_same_for_any_rising_function_of_scores_or_label():
    scores = np.random.default_rng(0).normal(FIELD["age"], 5) + (FIELD["site"] == "site 2")
    usual = wmmd.audit(scores, FIELD["age"], FIELD["site"])
    bent = wmmd.audit(np.exp(scores / 10), FIELD["age"] ** 3, FIELD["site"])
    assert usual.verdict == bent.verdict and np.allclose(usual.gap, bent.gap)


@pytest.mark.parametrize("scores", [FIELD["age"], 0 * FIELD["age"], FIELD["age"].round(-1)])
def test_perfect_constant_or_coarse_scores_do_not_leak(scores):
    assert wmmd.audit(scores, FIELD["age"], FIELD["site"]).verdict != "leaks"


def test_fit_predict_and_audit(cli, tmp_path):
    STUDY.round(2).to_csv(tmp_path / "study.csv", sep=";", decimal=",", index=False)
    FIELD.to_csv(tmp_path / "field.csv", index=False)
    roles = "--label", "age", "--aux", "site"
    printed = cli("fit", tmp_path / "study.csv", *roles, "--out", tmp_path / "model")
    assert "age is read as a quantity" in printed
    page = (tmp_path / "model/report.html").read_text(encoding="utf-8")
    assert "Predictions against age" in page and "The error by site" in page

    cli("predict", tmp_path / "model", tmp_path / "field.csv", "--out", tmp_path / "p.csv")
    cli("audit", tmp_path / "p.csv", *roles, "--score", "prediction", "--out", tmp_path / "audit")
    found = json.loads((tmp_path / "audit/metrics.json").read_text())["models"]["model"]
    assert found["share"] < 0.02 and found["mean_absolute_error"] < 7.2 and found["auroc"] is None


@pytest.mark.parametrize("task", [None, "classification", "regression"])
def test_a_length_of_stay(cli, tmp_path, brief, task):
    stays = X.assign(stay=np.arange(len(X)) % 12 + 1, ward=np.arange(len(X)) // 12 % 2)
    stays.to_csv(tmp_path / "t.csv", index=False)
    options = "--label", "stay", "--aux", "ward", "--method", "plain", "--out", tmp_path / "m"
    printed = cli("fit", tmp_path / "t.csv", *options, *(["--task", task] if task else []))
    assert ("stay is read as a quantity" in printed) == (task is None)
    assert isinstance(wmmd.load(tmp_path / "m"), wmmd.InvariantRegressor) == (
        task != "classification"
    )


@pytest.mark.parametrize(
    "option", [["--method", "groupdro"], ["--class-prior", "train"], ["--positive", "3"]]
)
def test_options_for_classes_are_refused_by_name(cli, tmp_path, option):
    STUDY.to_csv(tmp_path / "t.csv", index=False)
    roles = "--label", "age", "--aux", "site", "--task", "regression"
    printed = cli("fit", tmp_path / "t.csv", *roles, *option, "--out", tmp_path / "m", status=1)
    assert "not supported" in printed and "regression" in printed


def test_an_unseen_site(cli, tmp_path):
    STUDY.to_csv(tmp_path / "t.csv", index=False)
    roles = "--label", "age", "--aux", "site", "--leave-one-out"
    cli("fit", tmp_path / "t.csv", *roles, "--out", tmp_path / "m")
    rows = json.loads((tmp_path / "m/metrics.json").read_text())["leave_one_out"]
    errors = pd.DataFrame(rows).groupby("model")["mean_absolute_error"].agg(["mean", "count"])
    assert (errors["count"] == 4).all() and errors["mean"].between(4, 12).all()


@pytest.mark.exhaustive
def test_compare(cli, tmp_path):
    (tmp_path / "tables").mkdir()
    brain_table(600, sites=10).to_csv(tmp_path / "tables/brain_age.csv", index=False)
    options = "--task", "brain_age", "--seeds", 1, "--workers", 1, "--out", tmp_path / "out"
    cli("compare", "--data", tmp_path, *options)
    found = pd.read_csv(tmp_path / "out/comparison.csv").set_index(["task", "method"])["leak"]
    assert found.notna().all() and len(found) == 18
    assert found["brain_age", "auto"] < 0.02 < 0.1 < found["brain_age", "ridge"]
