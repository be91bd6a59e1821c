"""What the manual promises of a default fit: its choice, its risks, its verdict and its weights."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import wmmd
import wmmd.cli
from wmmd.datasets import brain_table, patients
from wmmd.method.selection import invariant_rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("accuracy", ["worst_shift", "auroc"])
@pytest.mark.parametrize(("of_the_clean", "winner"), [(0.775, "clean"), (0.765, "leaky")])
def test_invariance_may_cost_a_tenth_of_the_lead(accuracy, of_the_clean, winner):
    figures = {"auroc": 0.8, "loss": [1.0, 1.2], "leak": [0.3, 0.01], "rows": 1000}
    figures |= {"pvalue": 0.005, "effect_size": 0.2, accuracy: [0.8, of_the_clean]}
    assert invariant_rule(pd.DataFrame(figures, ["leaky", "clean"])).winner == winner


def test_erased_heads_ignore_the_site_and_can_still_read_it(brief):
    X, y, site = patients(3000)
    model = wmmd.InvariantClassifier().fit(X, y, site)
    erased = model.candidates_.query("erased")
    assert len(erased) == 2 and erased["leak"].max() < 0.01 and erased["worst_shift"].min() > 0.9


def test_an_erased_winner_is_saved_and_has_every_strength(brief, monkeypatch, tmp_path):
    def only_erased(x, method, kind, columns):
        return wmmd._search.learners.HeadLearner.propose(x, method, kind, columns)[0][2:], []

    monkeypatch.setattr("wmmd._estimators.classifier.propose_learners", only_erased)
    (X, y, site), (field, truth, _) = patients(3000), patients(3000, 0.1, 1)
    model = wmmd.InvariantClassifier().fit(X, y, site)
    model.save(tmp_path)
    assert wmmd.load(tmp_path).score(field, truth) == model.score(field, truth) > 0.81
    assert model.tradeoff_["auroc_0.9"].iloc[0] > model.tradeoff_["auroc_0.9"].iloc[-1] + 0.03


@pytest.mark.parametrize("method", ["auto", "reweighted", "plain"])
@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
@pytest.mark.grid(2)
def test_probabilities_are_risks(method, estimator):
    X, y, site = patients(6000, 0.7, prevalence=0.05)
    new, ill, _ = patients(30_000, 0.7, 1, prevalence=0.05)
    model = wmmd.InvariantClassifier(method, estimator=estimator).fit(X, y, site)
    risk = pd.Series(model.predict_proba(new)[:, 1])
    bands = pd.DataFrame({"risk": risk, "ill": ill}).groupby(pd.cut(risk, [0, 0.05, 0.2, 0.5, 1]))
    assert risk.mean() == pytest.approx(0.05, abs=0.01)
    assert bands.mean().diff(axis=1)["ill"].abs().max() < 0.08
    called = model.predict(new) == 1
    assert (called == (risk > model.threshold_)).all()
    assert (called == (model.decision_function(new) > 0)).all()
    assert method == "plain" or called[ill == 1].mean() > 0.75


def test_a_report_judges_the_models_own_probabilities():
    X, y, site = patients(2000, 0.7, prevalence=0.1)
    model = wmmd.InvariantClassifier(estimator=LogisticRegression())
    shown = wmmd.evaluate(model, X, y, site).subject.details.calibration
    given = model.fit(X, y, site).predict_proba(X)[:, 1].mean()
    assert np.average(shown["score"], weights=shown["rows"]) == pytest.approx(given, abs=0.01)


def test_the_audit_of_predictions_uses_the_models_threshold(tmp_path):
    table = wmmd.datasets.patient_table(1500, prevalence=0.1)
    risk = 1 / (1 + np.exp(4.2 - 2 * table["marker"]))
    table = table.assign(p_ill=risk, prediction=np.where(risk > 0.1, "ill", "well"))
    table.to_csv(path := tmp_path / "p.csv", index=False)
    roles = "--label", "diagnosis", "--aux", "clinic", "--score", "p_ill"
    assert not wmmd.cli.main(["audit", str(path), *roles, "--out", str(tmp_path / "audit")])
    notes = " ".join(pd.read_json(tmp_path / "audit/metrics.json", typ="series")["notes"])
    assert float(notes.split("A score above ")[1].split()[0]) == pytest.approx(0.1, abs=0.005)


def thirty_sites(n, seed):
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    offsets, ages = 0.7 * fixed.normal(size=(30, 60)), fixed.normal(50, 8, 30)
    site = rng.integers(30, size=n)
    age = rng.normal(ages[site], 10)
    X = rng.normal(np.outer(age - 50, 0.3 * fixed.normal(size=60)) / 12 + offsets[site])
    return X, age, pd.DataFrame({"site": [f"s{k}" for k in site], "sex": rng.choice(["F", "M"], n)})


@pytest.mark.parametrize("seed", [4, 5, 6])
@pytest.mark.grid(1)
def test_a_leak_from_too_few_rows_a_site_is_not_called_invariant(seed):
    (X, age, aux), (new, truth, where) = thirty_sites(900, seed), thirty_sites(9000, 99)
    model = wmmd.InvariantRegressor().fit(X, age, aux["site"])
    assert wmmd.audit(model.predict(new), truth, where["site"]).share > 0.02
    assert model.invariant_ is not True and model.tradeoff_["leak"].iloc[-1] > 0.02


@pytest.mark.parametrize("columns", ["site", ["sex", "site"]])
@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.grid(2)
def test_a_report_on_folds_leads_with_one_models_leak(columns, labels):
    X, age, aux = thirty_sites(900, 5)
    y = pd.DataFrame({"age": age, "months": 12 * age}).iloc[:, :labels].squeeze()
    model = wmmd.InvariantRegressor(estimator=Ridge(30), aux_mode="additive")
    report = wmmd.evaluate(model, X, y, aux[columns])
    answer = " ".join(next(iter(report.answers.values())))
    assert report.subject.verdict != "clear" and report.subject.variance_share.estimate > 0.02
    assert "site, which explains" in answer and "that of one fitted model" in answer


@pytest.mark.parametrize("zeros", [0, 0.3])
def test_a_skewed_label_is_modelled_on_a_log_scale(zeros, tmp_path):
    study, field = brain_table(1500, 0.5), brain_table(4000, 0.5, 5)
    X, new = study.filter(like="measure"), field.filter(like="measure")
    cost, truth = (np.exp(table["age"] / 9) for table in (study, field))
    cost, truth = (own.mask(own < cost.quantile(zeros), 0) for own in (cost, truth))
    model = wmmd.InvariantRegressor().fit(X, cost, study["site"])
    predicted = model.predict(new)
    error = abs(predicted - truth).mean()
    assert predicted.min() >= 0 and error < 0.85 * abs(cost.median() - truth).mean()
    assert model.tradeoff_["mean_absolute_error"].iloc[-1] == pytest.approx(error, rel=0.4)
    model.save(tmp_path)
    for stored in wmmd.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(stored.predict(new), predicted)


def test_a_skewed_label_that_is_linear_in_the_features_keeps_its_scale():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(600, 3))
    y = rng.normal(X[:, 0] - 2, 0.01)
    predicted = wmmd.InvariantRegressor().fit(X, y, np.arange(600) % 2).predict(X)
    assert np.median(abs(predicted - y)) < 0.05 and predicted.min() < -1


def test_the_regressors_candidates_share_their_scores_for_the_aux(monkeypatch):
    from wmmd._search import search

    kept, once = [], search._kept_once
    monkeypatch.setattr(search, "_kept_once", lambda found: kept.append(once(found)) or kept[-1])
    X, age, aux = thirty_sites(900, 0)
    wmmd.InvariantRegressor().fit(X, age, aux["site"])
    assert sum(scores.untyped_storage().nbytes() for _, scores in kept) == 900 * 30 * 4


def contaminated(weight):
    """Patients, of whom two in three have their marker turned round, and get this weight."""
    X, y, site = (values.numpy() for values in patients(3000))
    is_bad = np.arange(3000) % 3 > 0
    X[is_bad, 0] = 2 - X[is_bad, 0]
    return X, y, site, np.where(is_bad, weight, 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "plain"},
        {"method": "wMMD-reg-S"},
        {"estimator": LogisticRegression()},
        {"estimator": KNeighborsClassifier(50)},
    ],
)
@pytest.mark.grid(2)
def test_a_classifier_learns_from_the_rows_that_weigh(options):
    *data, weights = contaminated(0.01)
    model = wmmd.InvariantClassifier(**options).fit(*data, sample_weight=weights)
    assert model.score(*patients(3000, seed=1)[:2]) > 0.8


@pytest.mark.parametrize("estimator", [None, Ridge(), KNeighborsRegressor(20)])
@pytest.mark.grid(1)
def test_a_regressor_learns_from_the_rows_that_weigh(estimator):
    rng = np.random.default_rng(0)
    X, is_bad = rng.normal(size=(1500, 2)), np.arange(1500) % 3 > 0
    y = np.where(is_bad, 5 - X[:, 0], X[:, 0])
    model = wmmd.InvariantRegressor(estimator=estimator)
    model.fit(X, y, np.arange(1500) % 2, sample_weight=np.where(is_bad, 0.001, 1))
    assert model.score(X, X[:, 0]) > 0.95


def test_a_weight_of_zero_leaves_a_row_out_and_ones_change_nothing(brief):
    X, y, site, weights = contaminated(0)
    kept = weights > 0
    weighted = wmmd.InvariantClassifier().fit(X, y, site, sample_weight=7 * weights)
    without = wmmd.InvariantClassifier().fit(X[kept], y[kept], site[kept])
    assert np.allclose(weighted.predict_proba(X), without.predict_proba(X))


def test_weights_for_a_class_move_the_risks():
    X, y, site = patients(3000)
    model = wmmd.InvariantClassifier(estimator=LogisticRegression())
    model.fit(X, y, site, sample_weight=torch.where(y == 1, 1.0, 9.0))
    new, _, _ = patients(10_000, seed=1, prevalence=0.1)
    assert model.predict_proba(new)[:, 1].mean() == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("weights", [[1] * 99, [-1] * 100, [0] * 100, [np.nan] * 100])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight must"):
        wmmd.InvariantClassifier().fit(*patients(100), sample_weight=weights)


def test_pandas_output_changes_nothing(brief):
    X, y, site = (values.numpy() for values in patients(600))
    some = np.where(np.arange(600) < 250, site, np.nan)

    def results():
        model = wmmd.InvariantClassifier().fit(X, y, some)
        removed = wmmd.ShortcutRemover().fit(X, y, site).transform(X)
        return model.predict_proba(X), wmmd.rows_to_label(X, y, some), removed

    usual = results()
    with sklearn.config_context(transform_output="pandas"):
        assert all(np.allclose(*pair) for pair in zip(usual, results(), strict=True))


@pytest.mark.parametrize("labels", [2, 3])
def test_scorers_take_several_labels(labels):
    rng = np.random.default_rng(0)
    y, site = rng.integers(2, size=(400, labels)), rng.integers(2, size=400)
    model = wmmd.InvariantClassifier(estimator=LogisticRegression())
    found = cross_val_score(model, rng.normal(y), y, cv=2, scoring="roc_auc", params={"aux": site})
    assert found == pytest.approx(0.76, abs=0.05)
