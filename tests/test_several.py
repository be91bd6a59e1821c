"""Several labels, and several aux columns side by side."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import wmmd

LABELS, FEATURES = ["fluid", "nodule"], ["a", "b", "reading"]


def x_rays(n, agreement, seed):
    """Two findings, of which the first goes with the scanner."""
    rng = np.random.default_rng(seed)
    fluid, nodule = rng.random((2, n)) < [[0.4], [0.15]]
    portable = np.where(rng.random(n) < agreement, fluid, ~fluid)
    features = rng.normal(np.c_[2 * fluid, 2 * nodule, 4 * portable])
    table = pd.DataFrame(features, columns=FEATURES).assign(fluid=1 * fluid, nodule=1 * nodule)
    return table.assign(scanner=np.where(portable, "portable", "fixed"))


STUDY, FIELD = x_rays(1500, 0.88, 0), x_rays(3000, 0.1, 1)


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_each_label_gets_the_model_that_it_would_get_alone(estimator, brief, tmp_path):
    def fitted(y):
        return wmmd.InvariantClassifier(estimator=estimator).fit(
            STUDY[FEATURES], y, STUDY["scanner"]
        )

    model = fitted(STUDY[LABELS])
    p, predicted = model.predict_proba(FIELD[FEATURES]), model.predict(FIELD[FEATURES])
    assert (
        list(model.classes_) == LABELS
        and (roc_auc_score(FIELD[LABELS], p, average=None) > 0.88).all()
    )
    for k, label in enumerate(LABELS):
        alone = fitted(STUDY[label])
        assert np.allclose(p[:, k], alone.predict_proba(FIELD[FEATURES])[:, 1])
        assert (predicted[:, k] == alone.predict(FIELD[FEATURES])).all()
    assert (pickle.loads(pickle.dumps(model)).predict_proba(FIELD[FEATURES]) == p).all()
    if estimator is None:
        model.save(tmp_path)
        assert (wmmd.load(tmp_path).predict_proba(FIELD[FEATURES]) == p).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [wmmd.InvariantClassifier, wmmd.InvariantRegressor])
def test_a_label_with_gaps_gets_the_model_of_its_own_rows(kind, brief, tmp_path):
    X, aux = STUDY[FEATURES].to_numpy(), STUDY["scanner"].mask(STUDY.index < 100, "borrowed")
    grade = pd.cut(STUDY["b"], [-9, 0, 1, 9], labels=["low", "mid", "high"]).astype(object)
    y = STUDY[["fluid"]].assign(grade=grade) if kind.task == "classification" else STUDY[["a", "b"]]
    y = y.mask(np.c_[STUDY.index < 300, STUDY.index >= 1400])  # the first lacks a whole scanner
    model = kind().fit(X, y, aux)
    model.save(tmp_path)
    for k, name in enumerate(y):
        known = y[name].notna().to_numpy()
        alone = kind().fit(X[known], y[name][known], aux[known])
        for copy in model, wmmd.load(tmp_path), pickle.loads(pickle.dumps(model)):
            assert copy.predict(X)[:, k].tolist() == alone.predict(X).tolist()
            assert copy.estimators_[k].predict(X).tolist() == alone.predict(X).tolist()
    note = f"{y.columns[0]} is missing in 300 of {len(y):,} rows, which serve the other labels."
    assert note in model.notes_
    if kind.task == "classification":
        assert [p.shape[1] for p in model.predict_proba(X)] == [2, 3]
        is_right = (y == model.predict(X)) | y.isna()
        assert model.score(X, y) == is_right.all(axis=1).mean() > 0.6


def test_each_label_has_its_own_positive_class(brief):
    y = STUDY[LABELS].replace({"fluid": {0: "dry", 1: "wet"}, "nodule": {0: "smooth", 1: "lump"}})
    model = wmmd.InvariantClassifier(sensitivity=0.9, positive={"fluid": "wet", "nodule": "lump"})
    predicted = model.fit(STUDY[FEATURES], y, STUDY["scanner"]).predict(FIELD[FEATURES])
    found = (predicted == ["wet", "lump"]) & (FIELD[LABELS] == 1)
    assert (found.sum() / FIELD[LABELS].sum()).between(0.85, 0.96).all()


def test_the_encoder_runs_once_for_all_labels(brief):
    class Counting(torch.nn.Linear):
        rows = 0

        def forward(self, x):
            Counting.rows += len(x)
            return super().forward(x)

    x = STUDY[FEATURES].to_numpy("float32")
    wmmd.InvariantClassifier(encoder=Counting(3, 8)).fit(x, STUDY[LABELS], STUDY["scanner"])
    assert len(x) <= Counting.rows < 1.2 * len(x)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (STUDY[LABELS].assign(nodule=0), "For label 'nodule'"),
        (STUDY[LABELS].replace({"fluid": {0: np.nan}}), "'fluid' has one value, and is empty in"),
        (STUDY[["fluid", "a"]], "For label 'a'.*continuous"),
    ],
)
def test_a_bad_label_is_named(y, message):
    with pytest.raises(ValueError, match=message):
        wmmd.InvariantClassifier().fit(STUDY[FEATURES], y, STUDY["scanner"])


@pytest.mark.parametrize("on_features", [False, True])
def test_the_loss_takes_several_labels(on_features):
    def tensors(table):
        return (torch.tensor(table[names].to_numpy("float32")) for names in (FEATURES, LABELS))

    (x, y), (x_field, y_field) = tensors(STUDY), tensors(FIELD)
    aux = STUDY["scanner"].to_numpy()
    criterion = wmmd.InvariantLoss(y, aux)
    weights, bias = torch.zeros(3, 2, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.Adam([weights, bias], 0.03)
    for batch in torch.randint(len(x), (200, 128), generator=torch.Generator().manual_seed(0)):
        logits = x[batch] @ weights + bias
        optimiser.zero_grad()
        criterion(logits, y[batch], aux[batch], logits if on_features else None).backward()
        optimiser.step()
    assert roc_auc_score(y_field, (x_field @ weights).detach(), average=None).min() > 0.88


def test_the_loss_of_several_labels_is_the_mean_of_theirs():
    y, aux = torch.tensor(STUDY[LABELS].to_numpy()), STUDY["scanner"].to_numpy()
    logits = torch.tensor(STUDY[["a", "b"]].to_numpy())
    alone = [wmmd.InvariantLoss(y[:, k], aux)(logits[:, k], y[:, k], aux) for k in range(2)]
    assert wmmd.InvariantLoss(y, aux)(logits, y, aux) == pytest.approx(float(sum(alone)) / 2)


@pytest.mark.exhaustive
def test_false_alarms_are_5_per_cent_over_all_labels():
    rng = np.random.default_rng(0)
    alarms = 0
    for _ in range(100):
        site = rng.integers(2, size=300)
        y = (rng.random((300, 8)) < 0.3 + 0.3 * site[:, None]).astype(int)
        alarms += wmmd.audit(rng.normal(2 * y - 1), y, site).verdict == "leaks"
    assert alarms <= 9  # a true 5% passes this 97 times in 100, and eight tests at 5% each give 34


def test_a_repeated_label_on_the_command_line(cli, tmp_path, brief):
    for name, table in {"study": STUDY, "field": FIELD}.items():
        table.assign(fluid=table["fluid"].map({1: "yes", 0: "no"})).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    roles = "--label", "fluid", "--label", "nodule", "--aux", "scanner"
    cli("fit", tmp_path / "study.csv", *roles, "--out", tmp_path / "m")
    assert list(wmmd.load(tmp_path / "m").feature_names_in_) == FEATURES  # no label is a feature
    plain = json.loads((tmp_path / "m/metrics.json").read_text())["models"]["plain"]["parts"]
    assert plain["fluid"]["verdict"] == "leaks" != plain["nodule"]["verdict"]

    cli("predict", tmp_path / "m", tmp_path / "field.csv", "--out", tmp_path / "p.csv")
    scores = "--score", "p_nodule", "--score", "p_fluid"  # matched by name
    cli("audit", tmp_path / "p.csv", *roles, *scores, "--out", tmp_path / "a")
    parts = json.loads((tmp_path / "a/metrics.json").read_text())["models"]["model"]["parts"]
    assert list(parts) == LABELS and min(part["auroc"] for part in parts.values()) > 0.88


def wards(n, link, seed):
    """Three aux columns, of 1,728 combinations. Two go with the label, and each has a reading."""
    rng = np.random.default_rng(seed)
    aux = pd.DataFrame(rng.integers(12, size=(n, 3)), columns=["ward", "scanner", "shift"])
    odd = aux[["ward", "scanner"]] % 2
    y = rng.logistic(link * 2 * (odd.sum(axis=1) - 1)) > 0
    x = pd.DataFrame(rng.normal(np.c_[1.5 * y, 4 * odd]), columns=["marker", "first", "second"])
    return x, y, aux


@pytest.mark.parametrize("method", ["auto", "reweighted"])
@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
@pytest.mark.grid(2)
def test_too_many_crossed_groups_are_taken_side_by_side(method, estimator):
    with pytest.warns(UserWarning, match="Each column is handled separately"):
        model = wmmd.InvariantClassifier(method, estimator=estimator).fit(*wards(3000, 1, 0))
    x, y, _ = wards(6000, -1, 1)
    assert roc_auc_score(y, model.predict_proba(x)[:, 1]) > 0.82  # the marker alone has 0.856


def test_crossing_is_still_refused_when_it_is_asked_for():
    with pytest.raises(ValueError, match="over the limit"):
        wmmd.InvariantClassifier(aux_mode="crossed").fit(*wards(3000, 1, 0))
    with pytest.raises(ValueError, match="'additive' is not supported"):
        wmmd.InvariantClassifier("groupdro", aux_mode="additive").fit(*wards(3000, 1, 0))


def test_thin_crossed_cells_get_advice():
    x, y, aux = wards(3000, 1, 0)
    with pytest.warns(UserWarning, match="label and group with under 10 rows.*aux_mode='additive'"):
        wmmd.audit(x["marker"], y, aux[["ward", "shift"]])


@pytest.mark.parametrize("mode", ["crossed", "additive"])
def test_the_audit_names_the_column(mode):
    x, y, aux = wards(6000, 1, 0)
    found = wmmd.audit(x["marker"] + x["second"] / 4, y, aux % 2, aux_mode=mode)
    assert found.verdict == "leaks" and "A dependence was found for scanner." in found.summary


def test_a_quantity_with_columns_side_by_side():
    def draw(link, seed):
        x, _, aux = wards(3000, 0, seed)
        rng = np.random.default_rng(seed + 10)
        y = rng.normal(link * (aux[["ward", "scanner"]] % 2).sum(axis=1))
        return x.assign(marker=rng.normal(y)), y, aux

    model = wmmd.InvariantRegressor(aux_mode="additive").fit(*draw(1, 0))
    x, y, aux = draw(-1, 1)
    parts = wmmd.audit(model.predict(x), y, aux, aux_mode="additive").parts
    assert len(parts) == 3 and max(part.share for part in parts.values()) < 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_three_aux_columns_on_the_command_line(cli, tmp_path, brief):
    x, y, aux = wards(4000, 1, 0)
    x.join(aux.mask(aux == 11)).assign(ill=y).to_csv(tmp_path / "t.csv", index=False)
    columns = [f"--aux={name}" for name in aux]
    cli("fit", tmp_path / "t.csv", "--label", "ill", *columns, "--out", tmp_path / "m")
    parts = json.loads((tmp_path / "m/metrics.json").read_text())["models"]["plain"]["parts"]
    assert [name for name in parts if parts[name]["verdict"] == "leaks"] == ["ward", "scanner"]
