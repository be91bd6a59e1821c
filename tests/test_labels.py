"""A label is read in the one safe way, or it is a question whose answer works."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

import wmmd
from wmmd.datasets import brain_table, patient_table

pytestmark = pytest.mark.usefixtures("brief")
BRAINS = brain_table(400).round()
MEASURES = BRAINS.filter(like="measure")


def test_every_open_question_comes_in_one_message_that_has_its_answers(cli, patients, tmp_path):
    k = patients.index
    table = pd.DataFrame(
        {
            "marker": patients.marker,
            "y": np.where(patients.diagnosis == "ill", 1, 2),
            "where": 11 + k % 25,
            "discharge": np.where(patients.diagnosis == "ill", "I21", "Z00"),
            "seen": [f"0{1 + j % 9}/0{1 + j % 7}/2020" for j in k],
        }
    )
    table.loc[5, "y"] = -9999
    table.to_csv(tmp_path / "t.csv", index=False)
    fit = "fit", tmp_path / "t.csv", "--label", "y", "--aux", "where", "--sensitivity", 0.9
    fit += "--method", "plain", "--out", tmp_path / "m"
    asked = cli(*fit, status=1)
    answers = (
        "--missing -9999",
        "--bins 0",
        "--ignore discharge",
        "--date-order dmy",
        "--positive 1",
    )
    assert asked.startswith("wmmd: 5 questions") and all(answer in asked for answer in answers)
    assert not (tmp_path / "m").exists()
    assert "1 of 1,000 rows have no label" in cli(*fit, *shlex.split(" ".join(answers)))
    model = wmmd.load(tmp_path / "m")
    assert model.positive == "1" and list(model.feature_names_in_) == ["marker", "seen"]


@pytest.mark.parametrize(
    "name, values, expected",
    [
        ("age", range(18, 91), True),
        ("AgeYears", range(30), True),
        ("stay", range(2, 14), True),
        ("v", np.arange(40) / 4, True),
        ("bwt", range(2500, 3500), True),
        ("institution", range(11, 51), False),
        ("site_id", range(101, 141), False),
        ("v", range(11, 51), None),
        ("days_in_hospital", range(2, 32), None),
    ],
)
def test_one_rule_tells_codes_from_a_quantity(read, patients, name, values, expected):
    table = patients.assign(**{name: np.random.default_rng(0).permutation(np.resize(values, 1000))})
    if expected is None:
        with pytest.raises(ValueError, match="--task regression.*--task classification"):
            read(table, label=name)
        with pytest.raises(ValueError, match="--bins 0.*--bins 4"):
            read(table, aux=[name])
        return
    assert read(table, label=name)[0].each[0].is_quantity == expected
    groups = read(table, aux=[name])[0].each[0].group_names
    assert len(groups) == (4 if expected and len(values) > 20 else len(values))


def test_python_asks_the_same_unless_a_type_or_an_estimator_answers(patients):
    X, codes = patients[["marker", "reading"]], 11 + np.arange(1000) % 40
    with pytest.raises(ValueError, match="bins=0"):
        wmmd.audit(X.marker, patients.diagnosis, codes, positive="ill")
    for aux, bins in (codes, 0), (codes.astype(str), None), (codes - 11, None), (codes / 10, 0):
        found = wmmd.audit(X.marker, patients.diagnosis, aux, positive="ill", bins=bins)
        assert found.cells["aux"].nunique() == 40
    with pytest.raises(ValueError, match="task='regression'"):
        wmmd.ShortcutRemover().fit(X, codes, patients.site)
    plain = {"method": "plain", "estimator": LogisticRegression()}
    assert len(wmmd.InvariantClassifier(**plain).fit(X, codes).classes_) == 40


@pytest.mark.parametrize("gap", ["", "n/a", "NA", "null", "?", "-"])
@pytest.mark.parametrize("label", ["words", "codes", "quantity"])
def test_rows_with_no_label_are_left_out_and_counted(read, patients, label, gap):
    y = {"words": patients.diagnosis, "codes": patients.index % 2, "quantity": patients.reading}
    table = patients[["marker", "site"]].assign(y=y[label])
    data, X = read(table.assign(y=table.y.astype(str).mask(table.index % 100 == 3, gap)), label="y")
    clean, clean_X = read(table[table.index % 100 != 3], label="y")
    assert "10 of 1,000 rows have no label, and were left out." in data.reading.notes
    assert data.each[0].y.equal(clean.each[0].y)
    assert data.each[0].class_names == clean.each[0].class_names and np.array_equal(X, clean_X)


def test_python_leaves_them_out_too(patients):
    X, site, known = patients[["marker", "reading"]], patients.site, patients.index % 50 > 0
    y, held = patients.diagnosis.where(known), patients.index % 3 == 0
    model = wmmd.InvariantClassifier("dfr").fit(X, y, site, held)
    clean = wmmd.InvariantClassifier("dfr").fit(X[known], y[known], site[known], held[known])
    assert np.array_equal(model.predict_proba(X), clean.predict_proba(X))
    assert "20 of 1,000 rows have no label, and were left out." in model.notes_
    risk = X.marker.rename("p_ill")
    assert wmmd.audit(risk, y, site).gap == wmmd.audit(risk[known], y[known], site[known]).gap
    assert wmmd.invariance_test(X, y, site) == wmmd.invariance_test(X[known], y[known], site[known])
    found = wmmd.scan(X.reading, y, patients[["site"]])
    assert found.shortcuts == ["site"] and len(found.candidates) == 1000
    assert known[wmmd.rows_to_label(X, y, n=100)].all()


@pytest.mark.parametrize("code", [9999, -9999, 999, -1, 54321, "unknown"])
def test_a_label_far_from_all_others_is_a_question(code):
    age, model = (
        BRAINS.age.mask(BRAINS.index == 3, code),
        wmmd.InvariantRegressor(estimator=Ridge()),
    )
    with pytest.raises(ValueError, match=rf"row 3.*missing=\['?{code}"):
        model.fit(MEASURES, age, BRAINS.site)
    found = model.fit(MEASURES, age, BRAINS.site, missing=[code]).predict(MEASURES)
    clean = model.fit(MEASURES.drop(3), BRAINS.age.drop(3), BRAINS.site.drop(3)).predict(MEASURES)
    assert np.array_equal(found, clean)


def test_what_may_be_a_class_or_none_is_not_guessed(read, patients):
    table = patients.assign(diagnosis=patients.diagnosis.mask(patients.index % 50 == 0, "Unknown"))
    with pytest.raises(ValueError, match="--missing Unknown"):
        read(table)
    assert len(read(table, missing=[])[0].each[0].class_names) == 3
    with pytest.raises(ValueError, match="one value, and is empty in"):
        read(patients.replace({"well": ""}))


def test_far_labels_may_be_real(read, patients):
    table = patients.assign(cost=np.random.default_rng(0).lognormal(size=1000))
    table.loc[0, "cost"] = 5000
    assert read(table, label="cost", missing=[])[0].each[0].y.max() == 5000


@pytest.mark.parametrize(
    "label, last",
    [
        ("diagnosis", {"diagnosis": "Total"}),
        ("diagnosis", {"diagnosis": "All patients"}),
        ("ill", {"ill": "sum"}),
        ("marker", {"ward": "Mean", "marker": 0.8}),
        ("marker", {"marker": "sum"}),
    ],
)
def test_a_last_row_of_totals_is_a_question(read, patients, label, last):
    table = patients.assign(ill=patients.index % 2)
    last = {name: table[name].sum() if value == "sum" else value for name, value in last.items()}
    with_totals = pd.concat([table, pd.DataFrame([last])])
    with pytest.raises(ValueError, match="row 1001 looks like a row of totals") as asked:
        read(with_totals, label=label)
    (answer,) = shlex.split(re.search(r"--missing (.+?)\. If", str(asked.value))[1])
    assert len(read(with_totals, label=label, missing=[answer])[0].rows) >= 999


@pytest.mark.parametrize("joiner", ["|", "; ", ","])
def test_joined_findings(read, patients, joiner):
    findings = np.resize(["Mass", "Edema", f"Edema{joiner}Mass", "No Finding", "Mass effect"], 1000)
    table = patients.assign(diagnosis=findings)
    with pytest.raises(ValueError, match="joins several findings.*--positive"):
        read(table)
    with pytest.raises(ValueError, match="get_dummies"):
        wmmd.InvariantClassifier().fit(patients[["marker"]], findings, patients.site)
    (masses,) = read(table, positive=("mass",))[0].each
    assert masses.class_names == ["not Mass", "Mass"] and masses.y.sum() == 400
    assert len(read(table, task="classification")[0].each[0].class_names) == 5


@pytest.mark.parametrize(
    "well, ill, is_settled",
    [
        ("healthy", "disease", True),
        ("benign", "malignant", True),
        ("absent", "present", True),
        (False, True, True),
        (2, 1, False),
        (1, 2, False),
        ("keep", "exclude", False),
    ],
)
def test_the_positive_class_is_never_the_rarer_by_guess(well, ill, is_settled):
    study = patient_table(600, agreement=0.7, prevalence=0.6)
    X, y = study[["marker", "reading"]], np.where(study.diagnosis == "ill", ill, well)
    model = wmmd.InvariantClassifier(estimator=LogisticRegression(), sensitivity=0.95)
    if not is_settled:
        with pytest.raises(ValueError, match=f"positive={ill!r}"):
            model.fit(X, y, study.clinic)
        with pytest.raises(ValueError, match=f"positive={ill!r}"):
            wmmd.audit(X.marker, y, study.clinic)
        both = np.c_[X.marker, -X.marker] * (1 if ill < well else -1)
        found = wmmd.audit(both, y, study.clinic)  # here no figure needs it, but for the table
        assert found.auroc == pytest.approx(roc_auc_score(y == ill, X.marker))
        assert found.performance is None
        model.set_params(positive=ill)
    assert (model.fit(X, y, study.clinic).predict(X)[y == ill] == ill).mean() > 0.92


def test_only_our_own_form_of_name_gives_a_score_its_class(patients):
    y = (patients.diagnosis == "ill") * 1
    names = "score", "score_fold_0", "0", "p_1", "p_0"
    *same, flipped = (wmmd.audit(patients.marker.rename(n), y, patients.site).auroc for n in names)
    assert len(set(same)) == 1 and same[0] > 0.9 and flipped == pytest.approx(1 - same[0])
    with pytest.raises(ValueError, match="positive='ill' or positive='well'"):
        wmmd.audit(-patients.marker, patients.diagnosis, patients.site)


def test_each_of_several_labels_has_its_own_positive_class(cli, patients, tmp_path):
    table = patients.assign(grade=np.where(patients.reading + patients.index % 3 > 3, 1, 2))
    table.to_csv(path := tmp_path / "t.csv", index=False)
    roles = "--label", "diagnosis", "--label", "grade", "--label", "ward", "--aux", "site"
    fit = "fit", path, *roles, "--method", "plain", "--sensitivity", 0.9, "--out", tmp_path / "m"
    asked = cli(*fit, status=1)
    assert "--positive grade=1" in asked and "--positive ward=east" in asked
    assert "diagnosis" not in asked
    cli(*fit, "--positive", "grade=1", "--positive", "ward=west")
    assert list(wmmd.load(tmp_path / "m").classes_) == ["diagnosis_ill", "grade_1", "ward_west"]
    cli("predict", tmp_path / "m", path, "--out", tmp_path / "p.csv")
    scores = [f"--score=p_{name}" for name in ("ward_west", "grade_1", "diagnosis_ill")]
    cli("audit", tmp_path / "p.csv", *roles, *scores, "--out", tmp_path / "a")
    parts = json.loads((tmp_path / "a/metrics.json").read_text())["models"]["model"]["parts"]
    assert min(parts["diagnosis"]["auroc"], parts["grade"]["auroc"]) > 0.85


CALLS = {
    "classifier": lambda X, y, aux: wmmd.InvariantClassifier().fit(X, y, aux),
    "regressor": lambda X, y, aux: wmmd.InvariantRegressor().fit(X, y, aux),
    "remover": lambda X, y, aux: wmmd.ShortcutRemover().fit(X, y, aux),
    "units": lambda X, y, aux: wmmd.InvariantClassifier().fit(X, y, units=aux),
    "mask": lambda X, y, aux: wmmd.InvariantClassifier().fit(X, y, validation=aux > 0),
    "validation": lambda X, y, aux: wmmd.InvariantClassifier().fit(X, y, y, (X, y, aux)),
    "score": lambda X, y, aux: wmmd.InvariantClassifier().score(X, aux),
    "evaluate": lambda X, y, aux: wmmd.evaluate(wmmd.InvariantClassifier(), X, y, aux),
    "audit": lambda X, y, aux: wmmd.audit(X, y, aux),
    "scan": lambda X, y, aux: wmmd.scan(X, y, aux.to_frame()),
    "rows_to_label": lambda X, y, aux: wmmd.rows_to_label(X, y, aux),
    "invariance_test": lambda X, y, aux: wmmd.invariance_test(X, y, aux),
    "balance_weights": lambda X, y, aux: wmmd.balance_weights(y, aux),
    "InvariantLoss": lambda X, y, aux: wmmd.InvariantLoss(y, aux),
    "mmd2": lambda X, y, aux: wmmd.mmd2(torch.tensor(X.to_numpy()), aux, y + 1.0, sigma=1),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_indexes_that_disagree_are_refused_everywhere(patients, call):
    y, aux = (patients.diagnosis == "ill") * 1, (patients.site == "city") * 1
    with pytest.raises(ValueError, match="the indexes of .* disagree"):
        call(patients[["marker"]], y, aux.sample(frac=1, random_state=0))
