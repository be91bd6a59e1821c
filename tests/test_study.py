"""Folds, operating points and the report's first screen."""

import contextlib
import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

import wmmd
from wmmd._search import methods, search
from wmmd.datasets import brain_table, patient_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FEATURES = ["marker", "reading"]


def quick(**options):
    return wmmd.InvariantClassifier(estimator=LogisticRegression(), **options)


def test_the_command_and_the_function_give_one_report(cli, tmp_path, brief):
    table = patient_table(300, agreement=0.75).round(4).assign(patient_id=np.arange(300) // 2)
    table["patient_id"] = table["patient_id"].map("p{:03}".format)
    table.to_csv(tmp_path / "t.csv", index=False)
    roles = ["--label", "diagnosis", "--aux", "clinic", "--unit", "patient_id", "--positive", "ill"]
    cli(
        "fit",
        tmp_path / "t.csv",
        *roles,
        "--folds",
        2,
        "--sensitivity",
        0.9,
        "--out",
        tmp_path / "m",
    )
    metrics = json.loads((tmp_path / "m/metrics.json").read_text())

    model = wmmd.InvariantClassifier(sensitivity=0.9, positive="ill")
    arguments = table[FEATURES], table["diagnosis"], table["clinic"]
    report = wmmd.evaluate(model, *arguments, units=table["patient_id"], folds=2)
    assert not hasattr(model, "classes_")
    assert report.answers == metrics["answers"] and report.subject.cells["rows"].sum() == 300
    assert "--folds 2" in metrics["settings"]["command"] and metrics["settings"]["seed"] == "0"
    assert [row["column"] for row in metrics["reliance"]] == FEATURES

    saved, on_all = wmmd.load(tmp_path / "m"), model.fit(*arguments, units=table["patient_id"])
    assert np.allclose(saved.predict_proba(table), on_all.predict_proba(table[FEATURES]), atol=1e-4)
    assert f"{saved.threshold_:.3f} for ill" in metrics["settings"]["threshold"]


class Memory(ClassifierMixin, BaseEstimator):
    """Knows the label of any patient that it has seen, and nothing else."""

    def fit(self, X, y, sample_weight=None):
        self.classes_, self.known_ = np.unique(y), dict(zip(X[:, 0], y, strict=True))
        return self

    def predict_proba(self, X):
        p = np.array([0.1 + 0.8 * self.known_.get(patient, 0.5) for patient in X[:, 0]])
        return np.c_[1 - p, p]

    def predict(self, X):
        return self.predict_proba(X).argmax(1)


def test_no_row_is_tested_by_a_model_that_saw_its_unit():
    rng, patient = np.random.default_rng(0), np.arange(200).repeat(4)
    y, aux = rng.integers(2, size=(2, 200))[:, patient]
    model = wmmd.InvariantClassifier("plain", estimator=Memory())
    by_row = wmmd.evaluate(model, 1.0 * patient[:, None], y, aux)
    by_unit = wmmd.evaluate(model, 1.0 * patient[:, None], y, aux, units=patient)
    assert by_row.subject.auroc > 0.95 and abs(by_unit.subject.auroc - 0.5) < 0.05


@pytest.mark.grid(3)
@pytest.mark.parametrize(
    "case",
    [
        "quantity",
        "several labels",
        "three classes",
        "two columns",
        "missing aux",
        "polars",
        "tensors",
        "forty sites",
    ],
)
def test_evaluate_takes_what_fit_takes(case, tmp_path):
    rng, table = np.random.default_rng(0), patient_table(600, agreement=0.7)
    model, X, y, aux = quick(), table[FEATURES], table["diagnosis"], table["clinic"]
    if case == "quantity":
        people = brain_table(600)
        model = wmmd.InvariantRegressor(estimator=Ridge())
        X, y, aux = people.filter(like="measure"), people["age"], people["site"]
    elif case == "several labels":
        model, y = quick(specificity=0.8), np.c_[y == "ill", X["marker"] > rng.normal(size=600)]
    elif case == "three classes":
        y = y.mask(rng.random(600) < 0.2, "frail")
    elif case == "two columns":
        model = quick(aux_mode="additive")
        aux = pd.DataFrame({"clinic": aux, "age": rng.uniform(20, 80, 600)})
    elif case == "missing aux":
        aux = aux.mask(rng.random(600) < 0.3)
    elif case == "polars":
        import polars

        X, y, aux = map(polars.from_pandas, (X, y, aux))
    elif case == "tensors":
        X, y, aux = wmmd.datasets.patients(600, 0.7)
    else:
        aux = rng.integers(40, size=600).astype(str)
    report = wmmd.evaluate(model, X, y, aux, folds=3)
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(report.answers) == 3 and "What next?" in report._repr_html_()
    assert "nan" not in " ".join(sum(report.answers.values(), [])).split()
    assert ("too few to tell (about" in page) == (case not in ("forty sites",))
    assert "95% interval" in " ".join(report.answers["What did removing it cost?"])


def test_a_small_split_recommends_folds_and_the_two_do_not_mix(cli, patients, tmp_path, brief):
    patients[:400].assign(part="train").to_csv(tmp_path / "t.csv", index=False)
    command = "fit", tmp_path / "t.csv", "--label", "diagnosis", "--aux", "site"
    assert "--folds 5 for a surer result. It tests every row, and 320" in cli(
        *command, "--out", tmp_path / "a"
    )
    refused = {
        "takes no --split": ("--folds", 3, "--split", "part"),
        "from 2 to the 400 units": ("--folds", 401),
        "between 0 and 1": ("--sensitivity", 90),
        "two targets": ("--sensitivity", 0.9, "--specificity", 0.9),
    }
    for said, flags in refused.items():
        assert said in cli(*command, *flags, "--out", tmp_path / "b", status=1)


@pytest.mark.grid(3)
@pytest.mark.parametrize("positive", ["ill", "well"])
@pytest.mark.parametrize("measure", ["sensitivity", "specificity"])
@pytest.mark.parametrize(
    "options", [{}, {"method": "plain"}, {"strength": 0.5, "class_prior": "train"}]
)
def test_the_target_is_met_on_new_rows(measure, positive, options):
    study, new = (
        patient_table(n, 0.8, seed, prevalence=0.3) for seed, n in enumerate((6000, 20_000))
    )
    model = quick(**{measure: 0.9}, positive=positive, **options)
    model.fit(study[FEATURES], study["diagnosis"], study["clinic"])
    counted = (new["diagnosis"] == positive) == (measure == "sensitivity")
    called = model.predict(new[FEATURES])
    assert abs((called == new["diagnosis"])[counted].mean() - 0.9) < 0.02
    p = model.predict_proba(new[FEATURES])[:, list(model.classes_).index(positive)]
    assert ((p > model.threshold_) == (called == positive)).all()


def test_the_target_holds_when_large_cells_are_sampled(monkeypatch):
    for module in (methods, search):
        monkeypatch.setattr(module, "MAX_SCORED", 2000)
    x, y, aux = wmmd.datasets.patients(40_000)
    model = quick(method="plain", sensitivity=0.85).fit(x, y, aux)
    assert abs(model.predict(x[y == 1]).mean() - 0.85) < 0.015


def test_a_threshold_is_saved(tmp_path, brief):
    study = patient_table(500, prevalence=0.3)
    X, y, aux = study[FEATURES], study["diagnosis"], study["clinic"]
    model = wmmd.InvariantClassifier(sensitivity=0.97).fit(X, y, aux)
    model.save(tmp_path)
    for again in (wmmd.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert (again.sensitivity, again.threshold_) == (0.97, model.threshold_)
        assert (again.predict(X) == model.predict(X)).all()
    with pytest.raises(ValueError, match="needs two classes, and y has 3"):
        model.fit(X, y.mask(y.index < 100, "frail"), aux)
    with pytest.raises(ValueError, match="positive must be one of ill and well, not 'sick'"):
        model.set_params(positive="sick").fit(X, y, aux)


def test_a_blend_is_saved_whole(tmp_path, brief, monkeypatch):
    def last(method, table):
        return search.Selection(table, len(table) - 1, "")

    monkeypatch.setattr(methods.Method, "rule", last)
    x, y, aux = wmmd.datasets.patients(600)
    model = wmmd.InvariantClassifier().fit(x, y, aux + 2 * (torch.arange(600) % 2))
    assert model.candidates_.query("chosen")["model"].item() == "blend"
    model.save(tmp_path)
    assert (wmmd.load(tmp_path).predict_proba(x) == model.predict_proba(x)).all()


def test_forty_small_sites_get_one_figure():
    rng = np.random.default_rng(0)
    y, site = rng.integers(2, size=1200), rng.integers(40, size=1200).astype(str)
    found = wmmd.audit(rng.normal(y), y, site)
    assert found.verdict == "unclear" and found.kind is None
    assert "with the same y (95% interval 0.0% to" in found.summary
    assert "needed" not in found.summary and "needed" not in found._repr_html_()


def test_the_plan_is_told_before_training(patients, tmp_path, brief, capsys):
    from wmmd.cli import main

    patients[:200].assign(part="train").to_csv(tmp_path / "t.csv", index=False)
    flags = ["--label", "diagnosis", "--aux", "site", "--split", "part", "--method", "plain"]
    with contextlib.redirect_stderr(sys.stdout):
        assert main(["fit", str(tmp_path / "t.csv"), *flags, "--out", str(tmp_path / "m")]) == 0
    printed = capsys.readouterr().out
    assert printed.index("marks no test rows") < printed.index("Training the model")


def several_labels(kind):
    """Three sites, and labels of which some have gaps."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 3)).round(3), columns=[*"abc"])
    noisy = table + rng.normal(0, 0.3, table.shape)
    y = pd.DataFrame({"age": 50 + 9 * noisy["a"], "weight": 70 + 9 * noisy["b"]}).round(2)
    if kind == "classes":
        grade = pd.cut(noisy["b"], [-9, -0.4, 0.4, 9], labels=["low", "mid", "high"]).astype(str)
        y = pd.DataFrame({"cough": np.where(noisy["a"] > 0, "yes", "no"), "grade": grade})
    y.iloc[::4, 0], y.iloc[1::5, 1] = None, None
    y = y.dropna(how="all")
    return table.loc[y.index], y, pd.Series(rng.choice([*"ABC"], len(y)), y.index, name="site")


@pytest.mark.parametrize("kind", ["classes", "quantities"])
def test_evaluate_tests_each_label_on_the_rows_that_have_it(kind, tmp_path):
    X, y, site = several_labels(kind)
    model = wmmd.InvariantRegressor(estimator=Ridge())
    if kind == "classes":
        model = wmmd.InvariantClassifier(estimator=LogisticRegression())
    report = wmmd.evaluate(model, X, y, site, folds=2)
    for name, part in report.subject.parts.items():
        assert part.cells["rows"].sum() == y[name].count()
        assert part.auroc > 0.9 if kind == "classes" else part.mean_absolute_error < 2.6
    assert list(report.subject.parts) == list(y)
    report.save(tmp_path / "report.html")


@pytest.mark.parametrize(
    ("kind", "added"),
    [
        ("classes", ["p_cough", "p_grade_high", "p_grade_low", "p_grade_mid"]),
        ("quantities", []),
    ],
)
def test_several_labels_from_fit_to_audit(kind, added, cli, tmp_path, monkeypatch, brief):
    monkeypatch.chdir(tmp_path)
    X, y, site = several_labels(kind)
    pd.concat([X, y, site], axis=1).to_csv("t.csv", index=False)
    roles = ["--aux", "site", "--label", y.columns[0], "--label", y.columns[1]]
    cli("fit", "t.csv", *roles, "--method", "plain", "--leave-one-out", "--out", "m")
    unseen = pd.DataFrame(json.loads((tmp_path / "m/metrics.json").read_text())["leave_one_out"])
    rows = unseen.query("model == 'plain'").pivot(index="unseen", columns="label", values="rows")
    assert (rows == y.groupby(site).count()).all(axis=None)
    assert (unseen["auroc"] > 0.85 if added else unseen["mean_absolute_error"] < 3.5).all()

    cli("predict", "m", "t.csv", "--out", "p.csv")
    predicted, predictions = pd.read_csv("p.csv"), [f"prediction_{name}" for name in y]
    assert list(predicted)[6:] == predictions + added
    scores = [word for name in added or predictions for word in ("--score", name)]
    cli("audit", "p.csv", *roles, *scores, "--out", "a")
    parts = json.loads((tmp_path / "a/metrics.json").read_text())["models"]["model"]["parts"]
    if added:
        known = predicted.dropna(subset="cough")
        expected = roc_auc_score(known["cough"] == "yes", known["p_cough"])
        assert parts["cough"]["auroc"] == pytest.approx(expected) and expected > 0.9
        assert (predicted["prediction_grade"] == predicted["grade"]).mean() > 0.55
    else:
        error = (predicted["prediction_age"] - predicted["age"]).abs().mean()
        assert parts["age"]["mean_absolute_error"] == pytest.approx(error) and error < 3
