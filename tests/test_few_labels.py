"""`rows_to_label`, `wmmd label`, and fits in which few rows have an aux."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import wmmd
import wmmd.cli
from wmmd._inputs.sheet import sheet_rows, with_answers
from wmmd._inputs.tables import read_table
from wmmd.datasets import patients as draw

pytestmark = pytest.mark.filterwarnings("ignore:aux is missing", "ignore:the training data has")


def arrays(*arguments, **options):
    return [part.numpy() for part in draw(*arguments, irrelevant=20, **options)]


def two_rounds(X, y, truth):
    aux = np.full(len(y), np.nan)
    for _ in range(2):
        rows = wmmd.rows_to_label(X, y, aux)
        aux[rows] = truth[rows]
    return aux


def auroc(model, X, y):
    return roc_auc_score(y, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
@pytest.mark.parametrize("how", ["chosen", "random"])
@pytest.mark.parametrize("prevalence", [0.5, 0.1])
@pytest.mark.grid(2)
def test_few_labels_give_most_of_the_gain(how, estimator, prevalence):
    X, y, truth = arrays(3000, 0.93, prevalence=prevalence)
    few = (
        two_rounds(X, y, truth)
        if how == "chosen"
        else np.where(np.arange(3000) < 100, truth, np.nan)
    )
    plain, ours, best = (
        wmmd.InvariantClassifier(method, estimator=estimator).fit(X, y, aux)
        for method, aux in (("plain", truth), ("auto", few), ("auto", truth))
    )
    field = arrays(4000, 0.1, 1)[:2]
    assert auroc(ours, *field) - auroc(plain, *field) > 0.9 * (
        auroc(best, *field) - auroc(plain, *field)
    )
    assert any("model-labelled in 2,9" in note for note in ours.notes_)
    assert ours.invariant_ is None


def test_an_aux_that_the_features_do_not_show_costs_little():
    X, y, truth = arrays(3000)
    X = np.delete(X, 1, 1)
    with pytest.warns(UserWarning, match="(?i)label more rows"):
        ours = wmmd.InvariantClassifier().fit(X, y, two_rounds(X, y, truth))
    assert ours.invariant_ is None
    assert ours.score(X, y) > wmmd.InvariantClassifier("plain").fit(X, y).score(X, y) - 0.01


def test_a_few_gaps_leave_the_verdict():
    X, y, truth = arrays(2500, 0.8)
    model = wmmd.InvariantClassifier().fit(X, y, np.where(np.arange(2500) % 3, truth, np.nan))
    assert model.invariant_ is True and any("given labels alone" in note for note in model.notes_)


def test_forty_sites_and_a_class_of_three():
    rng = np.random.default_rng(0)
    site = rng.integers(40, size=1500)
    y = np.where(np.arange(1500) < 3, 2, rng.random(1500) < 0.2 + 0.6 * (site % 2))
    X = rng.normal(np.c_[y, 2 * rng.normal(size=(40, 10))[site]])
    aux = two_rounds(X, y, site)
    assert np.isfinite(aux).sum() == 60 and np.isfinite(aux[:3]).all()
    with pytest.warns(UserWarning, match="No training rows have"):
        assert wmmd.InvariantClassifier().fit(X, y, aux).score(X, y) > 0.5


def test_the_rows_are_positions():
    X, y, truth = arrays(500)
    frame = pd.DataFrame(X, np.arange(500)[::-1] + 1000)
    rows = wmmd.rows_to_label(frame, y, n=12)
    assert np.array_equal(rows, wmmd.rows_to_label(X, y, [None] * 500, 12))
    assert np.asarray(rows).dtype.kind == "i" and len(set(rows)) == len(frame.iloc[rows]) == 12
    assert (truth[rows] != y[rows]).sum() >= 6 and isinstance(rows.max(), np.integer)
    assert "Typical" in rows._repr_html_()
    nearly_all = np.where(np.arange(500) < 2, np.nan, truth)
    assert sorted(wmmd.rows_to_label(X, y, nearly_all)) == [0, 1]
    assert len(wmmd.rows_to_label(X, y, truth)) == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"n": 0}, "from 1 to"),
        ({"y": np.zeros(500)}, "one class"),
        ({"X": np.ones((9, 2))}, "9 rows"),
    ],
)
def test_bad_input_is_refused(change, said):
    X, y, _ = arrays(500)
    with pytest.raises(ValueError, match=said):
        wmmd.rows_to_label(**{"X": X, "y": y} | change)


def test_reports_and_audits_notice_chosen_rows(brief):
    X, y, truth = arrays(1500)
    aux = two_rounds(X, y, truth)
    report = wmmd.evaluate(wmmd.InvariantClassifier(), X, y, aux, folds=3)
    assert report.subject.cells["rows"].sum() == 60
    assert "not a random sample" in report.opening.cautions[0]
    with pytest.warns(UserWarning) as caught:
        wmmd.audit(X[:, 1], y, aux)
        wmmd.audit(X[:, 1], y, np.where(np.arange(1500) < 60, truth, np.nan))
    assert sum("not a random sample" in str(warning.message) for warning in caught) == 1


@pytest.fixture
def unlabelled(patients, tmp_path, monkeypatch):
    """The sites, which t.csv lacks."""
    monkeypatch.chdir(tmp_path)
    ward = patients["ward"].map({"east": "=cmd()", "west": "<script>"})
    patients.assign(ward=ward).drop(columns="site").to_csv("t.csv", index=False)
    return patients["site"].map({"city": "+ve"}).fillna("-ve").to_numpy()


LABEL = "label", "t.csv", "--label", "diagnosis", "--out", "lab"


def answer(sites):
    sheet = pd.read_csv("lab/answers.csv")
    return sheet.assign(your_answer=sites[sheet["wmmd_row"] - 1])


def test_two_rounds_and_a_fit(cli, unlabelled, tmp_path, brief):
    cli(*LABEL)
    assert "is empty" in cli(*LABEL, status=1)
    sheet = answer(unlabelled).assign(remark="mine").round(1)[::-1]
    sheet.loc[0, "your_answer"] = "?"
    sheet.to_csv("lab/answers.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    printed = cli(*LABEL)

    again = pd.read_csv("lab/answers.csv")
    assert "Answers so far: +ve (" in printed
    assert (
        again["wmmd_row"].nunique() == 60
        and again["remark"].count() == again["your_answer"].count() == 30
    )
    assert set(again["ward"]) == {"'=cmd()", "<script>"}
    assert set(again["your_answer"].dropna()) == {"'+ve", "'-ve", "?"}
    assert "<script>" not in (tmp_path / "lab/rows.html").read_text(encoding="utf-8")

    answer(unlabelled).to_csv("lab/answers.csv", index=False)
    table = pd.read_csv("t.csv", dtype=str)
    table.sample(frac=1, random_state=0).to_csv("t.csv", index=False)
    assert "came from wmmd label" in cli(
        *shlex.split(printed.partition("answers: wmmd ")[2]), "--folds", 3
    )
    metrics = json.loads((tmp_path / "model/metrics.json").read_text())
    assert sum(cell["rows"] for cell in metrics["models"]["auto"]["cells"]) == 60
    assert any("model-labelled in 940 rows" in note for note in wmmd.load("model").notes_)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda sheet: sheet.drop(columns="wmmd_key_2"), "no column wmmd_key_2"),
        (lambda sheet: sheet.drop(columns="marker"), "match no row"),
        (lambda sheet: sheet[["your_answer", "wmmd_key_2"]], "matches no column of the table"),
        (lambda sheet: sheet.rename(columns={"wmmd_key_2": "wmmd_key_3"}), "upgrade wmmd"),
        (lambda sheet: pd.concat([sheet, sheet[:1]]), "repeats an earlier one"),
    ],
)
def test_a_spoilt_sheet_is_refused_and_kept(cli, unlabelled, tmp_path, spoil, said):
    cli(*LABEL)
    spoil(answer(unlabelled)).to_csv(path := tmp_path / "lab/answers.csv", index=False)
    before = path.read_bytes()
    assert said in cli(*LABEL, status=1) and path.read_bytes() == before


def test_no_test_row_is_asked_about(cli, unlabelled, brief):
    table = pd.read_csv("t.csv")
    table.assign(part=np.where(table.index % 2, "test", "train")).to_csv("t.csv", index=False)
    assert "--split part" in cli(*LABEL, "--split", "part", "--n", 50)
    assert (pd.read_csv("lab/answers.csv")["wmmd_row"] % 2).tolist() == [1] * 50
    answer(unlabelled).to_csv("lab/answers.csv", index=False)
    printed = cli(
        "fit", *LABEL[1:4], "--split", "part", "--aux-file", "lab/answers.csv", "--out", "m"
    )
    assert "not a random sample" in printed
    assert "model-labelled in 450 rows" in Path("m/report.html").read_text(encoding="utf-8")


def test_look_alikes_keep_their_own_answers_when_the_table_is_sorted(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, truth = arrays(300)
    patient = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 20))).add_prefix("at entry ")
    table = patient.iloc[np.arange(300) % 30].assign(marker=X[:, 0], reading=X[:, 1], diagnosis=y)
    table.to_csv("t.csv", index=False)
    cli(*LABEL)
    (sheet := answer(truth)).to_csv("lab/answers.csv", index=False)
    assert "marker" not in sheet and "reading" not in sheet

    backwards = read_table(tmp_path / "t.csv")[::-1]
    found = with_answers(backwards, tmp_path / "lab/answers.csv", "site")["site"]
    found = found[found != ""].astype(int)
    assert sorted(found.index) == sorted(sheet["wmmd_row"])
    assert found.tolist() == truth[found.index - 1].tolist()


def test_a_look_alike_that_came_later_is_not_given_an_answer(tmp_path):
    table = pd.DataFrame({"text": ["Fine.", "Awful."]})
    sheet = sheet_rows(table, ["text"], [], np.array(["bad", "good"]), np.array([1, 0]))
    sheet.assign(your_answer="shop").to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="1 of the 2 rows .* first row 2.* duplicate"):
        with_answers(pd.DataFrame({"text": ["Fine.", "Fine.", "Awful."]}), path, "site")


def test_a_column_named_aux_is_not_taken_for_answers(cli, patients, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients.rename(columns={"ward": "Aux"}).to_csv("t.csv", index=False)
    assert "give --aux aux, or rename it" in cli(*LABEL, status=1)


def test_a_plain_model_does_not_claim_to_infer_the_aux():
    X, y, truth = arrays(300)
    model = wmmd.InvariantClassifier("plain").fit(X, y, np.where(np.arange(300) % 2, truth, np.nan))
    assert not any("infers" in note for note in model.notes_)


def test_a_sheet_of_version_1_finds_its_rows(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "your_answer,text,wmmd_key_1\nshop,Fine.,k1c0d9689d39836a5\n"
    )
    table = pd.DataFrame({"text": ["Fine.", "Awful.", "Fine."]})
    assert with_answers(table, path, "site")["site"].tolist() == ["", "", "shop"]


def test_the_repair_grows_with_the_evidence(monkeypatch):
    X, y, truth = arrays(3000, 0.93)
    few, field, found = two_rounds(X, y, truth), arrays(4000, 0.1, 1)[:2], []
    for evidence in 0.4, 0.6, 1.4, 2.25, 2.4:
        monkeypatch.setattr("wmmd._search.missing_aux._evidence", lambda *_, z=evidence: z)
        model = wmmd.InvariantClassifier(estimator=LogisticRegression()).fit(X, y, few)
        found.append(auroc(model, *field))
    none, barely, half, nearly, full = found
    assert abs(barely - none) < 0.06 and full - nearly < 0.02 and none + 0.1 < half < full - 0.03


@pytest.mark.parametrize(("columns", "is_needed"), [([0, 1], False), ([0, 2], True)])
def test_it_says_whether_another_round_is_needed(columns, is_needed, tmp_path, capsys):
    X, y, truth = (v.numpy() for v in wmmd.datasets.patients(3000, 0.93, irrelevant=1))
    table = pd.DataFrame(X[:, columns], columns=["a", "b"]).assign(ill=y)
    table["site"] = pd.Series(two_rounds(X[:, columns], y, truth)).map({0: "north", 1: "south"})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    roles = "--label", "ill", "--aux", "site", "--out", str(tmp_path / "labels")
    assert not wmmd.cli.main(["label", str(path), *roles])
    assert ("Another round is needed" in capsys.readouterr().out) == is_needed
