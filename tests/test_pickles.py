"""What any release pickled or saved still opens, and predicts as it did."""

import gzip
import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

import wmmd
from wmmd.datasets import patients as draw_patients

HERE = Path(__file__).parent
PICKLES = sorted(HERE.glob("pickles/*/*.pkl.gz"))
OTHERS = "unfitted", "loss", "audit", "report", "scan", "remover", "mmd"
MODELS = [path for path in PICKLES if not path.name.startswith(OTHERS)]


def unpickled(path):
    return pickle.loads(gzip.decompress(path.read_bytes()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_released_pickles_predict_as_they_did(path, tmp_path):
    stored = unpickled(path)
    model, X = stored["model"], stored["X"]
    X = pd.DataFrame(X) if isinstance(X, dict) else X
    copies = [model, pickle.loads(pickle.dumps(model))]
    if model.estimator is None:
        model.save(tmp_path)
        module = model.encoder if isinstance(model.encoder, nn.Module) else None
        copies.append(wmmd.load(tmp_path, encoder=module))
    for copy in copies:
        if stored["p"] is None:  # a regressor
            np.testing.assert_allclose(copy.predict(X), stored["predicted"], atol=1e-6)
        else:
            np.testing.assert_allclose(copy.predict_proba(X), stored["p"], atol=1e-6)
            assert copy.predict(X).tolist() == stored["predicted"]


@pytest.mark.parametrize("release", ["860cb8e", "d262689", "90f57a0"])
def test_a_released_pickle_can_be_fitted(release, brief):
    model = unpickled(HERE / "pickles" / release / "unfitted.pkl.gz")
    assert model.get_params() == wmmd.InvariantClassifier("dfr", 7).get_params()
    assert model.fit(*draw_patients(600)).classes_.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["d262689/loss", "90f57a0/loss", "90f57a0/loss_several"])
def test_a_released_criterion_gives_its_loss(name):
    stored = unpickled(HERE / f"pickles/{name}.pkl.gz")
    data = pickle.dumps(stored["criterion"])
    assert b"wmmd." not in data
    logits, y, aux = stored["batch"]
    for criterion in stored["criterion"], pickle.loads(data):
        loss = criterion(logits, y, pd.DataFrame(aux) if isinstance(aux, list) else aux)
        assert float(loss) == pytest.approx(stored["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["d262689/audit", "90f57a0/audit", "90f57a0/audit_quantity"])
def test_a_released_audit_opens(name, tmp_path):
    found = unpickled(HERE / f"pickles/{name}.pkl.gz")
    assert found.verdict == "leaks" and "The scores depend on" in found._repr_html_()
    found.save(tmp_path / "report.html")


@pytest.mark.parametrize("name", ["labels", "additive"])
def test_a_released_audit_keeps_its_parts(name, tmp_path):
    stored = unpickled(HERE / f"pickles/90f57a0/audit_{name}.pkl.gz")
    found = stored["audit"]
    assert {name: part.summary for name, part in found.parts.items()} == stored["summaries"]
    assert any(part.rows is found.rows for part in found.parts.values())
    found.save(tmp_path / "report.html")
    assert pickle.loads(pickle.dumps(found)).as_json().keys() >= set(stored["keys"])


def test_a_released_report_gives_its_answers_again(tmp_path):
    stored = unpickled(HERE / "pickles/90f57a0/report.pkl.gz")
    stored["report"].save(tmp_path / "report.html")
    assert stored["report"].answers == stored["answers"]
    assert replace(stored["report"]).answers.keys() == stored["answers"].keys()  # in today's words
    assert "In one fitted model the aux explains 4.7%" in stored["report"].notes[0]


def test_a_released_scan_remover_and_mmd_open():
    scan, stored, mmd = (
        unpickled(HERE / f"pickles/90f57a0/{name}.pkl.gz") for name in ("scan", "remover", "mmd")
    )
    assert scan.shortcuts == ["clinic"] and "clinic" in scan._repr_html_()
    np.testing.assert_allclose(stored["remover"].transform(stored["X"]), stored["erased"], 1e-5)
    x, _, aux = draw_patients(50)
    assert mmd(x, aux) == wmmd.MMDLoss(sigma=1.0)(x, aux)
    assert b"wmmd." not in pickle.dumps([stored["remover"], mmd])


def test_several_labels_of_format_4_become_an_estimator_each():
    folder = HERE / "several_format_4"
    model, expected = wmmd.load(folder), pd.read_csv(folder / "expected.csv")
    about, x = json.loads((folder / "model.json").read_text()), expected[["x0", "x1"]].to_numpy()
    for name, member in zip(["ill", "frail"], model.estimators_, strict=True):
        np.testing.assert_allclose(member.predict_proba(x)[:, 1], expected[f"p_{name}"], 1e-6)
        assert member.predict(x).tolist() == expected[name].tolist()
    assert (model.threshold_, model.notes_) == (about["threshold"], about["notes"])
    assert model.class_prior_.tolist() == about["class_prior"]
    assert model.candidates_["loss"].tolist() == [row["loss"] for row in about["candidates"]]


def test_an_old_pickle_opens_before_wmmd_is_imported():
    script = "import gzip, pickle, sys; print(pickle.load(gzip.open(sys.argv[1])))"
    path = HERE / "pickles/860cb8e/unfitted.pkl.gz"
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.startswith("InvariantClassifier(method='dfr'")


def test_a_pickle_keeps_all_that_was_learnt(patients, brief):
    X = patients[["marker", "reading", "ward"]]
    model = wmmd.InvariantClassifier(random_state=np.random.RandomState(0))
    model.fit(X, patients.diagnosis, patients.site).remark = "the user's own"
    again = pickle.loads(pickle.dumps(model))
    assert vars(again).keys() == vars(model).keys() and again.notes_ == model.notes_
    pd.testing.assert_frame_equal(again.candidates_, model.candidates_, check_exact=True)
    pd.testing.assert_frame_equal(again.tradeoff_, model.tradeoff_, check_exact=True)
    np.testing.assert_array_equal(again.predict_proba(X), model.predict_proba(X))


def test_a_pickle_holds_no_named_backbone_and_none_of_our_parts():
    y, aux = np.arange(120) % 2, np.arange(120) // 2 % 2
    pictures = [Image.new("L", (8, 8), 100 * label + k) for k, label in enumerate(y.tolist())]
    options = {"encoder": "resnet18.a1_in1k", "image_size": 32}
    model = wmmd.InvariantClassifier("reweighted", estimator=LogisticRegression(), **options)
    data = pickle.dumps(model.fit(pictures, y, aux))
    assert len(data) < 500_000 and b"timm" not in data  # the backbone has 45 MB
    assert set(re.findall(rb"wmmd\.[\w.]+", data)) == set()
    np.testing.assert_array_equal(
        pickle.loads(data).predict_proba(pictures[:4]), model.predict_proba(pictures[:4])
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pickled_results_name_none_of_our_modules(patients, brief):
    X, y, site = patients[["marker", "reading"]], patients.diagnosis, patients.site
    model = wmmd.InvariantClassifier("reweighted", sensitivity=0.9, positive="ill")
    results = [
        wmmd.audit(X.reading, y, patients[["site", "ward"]], positive="ill"),
        wmmd.audit(X.reading, X.marker, site),
        wmmd.scan(X.reading, y, patients[["site"]]),
        wmmd.invariance_test(X.to_numpy(), y, site),
        wmmd.evaluate(model, X, y, site, folds=2),
        wmmd.rows_to_label(X, y),
    ]
    assert results[4].answers  # which it keeps
    data = pickle.dumps(results, protocol=2)  # which writes a class as "c", its module and its name
    assert set(re.findall(rb"c(wmmd[\w.]*)\n", data)) == {b"wmmd"}
    assert repr(pickle.loads(data)) == repr(results)


def test_a_pickle_of_a_newer_format_is_refused():
    state = wmmd.InvariantClassifier().__getstate__() | {"wmmd-model": (99, None)}
    with pytest.raises(ValueError, match="this pickle has format version 99.*upgrade"):
        wmmd.InvariantClassifier().__setstate__(state)
