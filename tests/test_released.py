"""What was released still holds: names, parameters, flags and pickles.

`released.json` has, for each name, the parameters that go by position and those that go by keyword.
"""

import gzip
import inspect
import json
import pickle
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

import wmmd
from wmmd.cli import main
from wmmd.datasets import patients as draw_patients

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "released.json").read_text(encoding="utf-8"))
PICKLES = sorted(HERE.glob("pickles/*/*.pkl.gz"))
MODELS = [path for path in PICKLES if not path.name.startswith(("unfitted", "loss", "audit"))]


def test_every_released_name_takes_its_parameters():
    for name, (by_position, by_keyword) in RELEASED.items():
        found = pkgutil.resolve_name(name) if ":" in name else None
        if found is not None and (by_position or by_keyword):
            parameters = inspect.signature(found).parameters
            first = [p.name for p in parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
            assert first[: len(by_position)] == by_position, name
            assert set(by_keyword) <= set(parameters), name


@pytest.mark.parametrize("command", [name for name in RELEASED if ":" not in name])
def test_every_released_flag_is_offered(command, capsys):
    with pytest.raises(SystemExit):
        main([command.removeprefix("wmmd "), "--help"])
    _, flags = RELEASED[command]
    assert set(flags) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


def test_a_star_import_gives_the_released_names():
    for module, _, name in (key.partition(":") for key in RELEASED):
        if name and "." not in name:
            namespace = {}
            exec(f"from {module} import *", namespace)
            assert name in namespace, (module, name)


def test_an_old_path_loads_nothing_until_it_is_used():
    script = "import sys, wmmd.app.estimator; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_limit_can_be_set_through_its_old_path():
    usual = tables.MAX_ROWS
    with mock.patch("wmmd.data.tables.MAX_ROWS", 5):
        assert tables.MAX_ROWS == 5
    assert usual == tables.MAX_ROWS


def test_the_old_flags_mean_what_the_new_do(cli, patients, tmp_path):
    patients[:200].assign(patient=np.arange(200) // 2).to_csv(tmp_path / "t.csv")
    audit = (
        "audit",
        tmp_path / "t.csv",
        "--label",
        "diagnosis",
        "--aux",
        "site",
        "--score",
        "marker",
    )
    out = "--out", tmp_path / "a", "--overwrite"
    old, new = (cli(*audit, *out, flag, "patient") for flag in ("--group", "--unit"))
    assert old == new and "100 patients" in new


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
        np.testing.assert_allclose(copy.predict_proba(X), stored["p"], atol=1e-6)
        assert copy.predict(X).tolist() == stored["predicted"]


@pytest.mark.parametrize("release", ["860cb8e", "d262689"])
def test_a_released_pickle_can_be_fitted(release, brief):
    model = unpickled(HERE / "pickles" / release / "unfitted.pkl.gz")
    assert model.get_params() == wmmd.InvariantClassifier("dfr", 7).get_params()
    assert model.fit(*draw_patients(600)).classes_.tolist() == [0, 1]


def test_a_released_criterion_and_audit_open():
    stored = unpickled(HERE / "pickles/d262689/loss.pkl.gz")
    assert float(stored["criterion"](*stored["batch"])) == pytest.approx(stored["loss"], rel=1e-5)
    found = unpickled(HERE / "pickles/d262689/audit.pkl.gz")
    assert found.verdict == "leaks" and "Leaks" in found._repr_html_()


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
    assert set(re.findall(rb"wmmd\.[\w.]+", data)) == {b"wmmd._estimators.classifier"}
    np.testing.assert_array_equal(
        pickle.loads(data).predict_proba(pictures[:4]), model.predict_proba(pictures[:4])
    )


def test_a_pickle_of_a_newer_format_is_refused():
    state = wmmd.InvariantClassifier().__getstate__() | {"wmmd-model": (99, None)}
    with pytest.raises(ValueError, match="this pickle has format version 99.*upgrade"):
        wmmd.InvariantClassifier().__setstate__(state)


def test_the_released_audit_counts_units():
    from wmmd._audit.any_scores import audit
    from wmmd._inputs.labels import Rows

    x, y, aux = (values.repeat_interleave(2, 0) for values in draw_patients(200, 0.5))
    scores = torch.stack([-x[:, 0], x[:, 0]], 1)
    names = ["well", "ill"], ["village", "city"]
    unit = torch.arange(400) // 2
    found = audit(scores, scores.argmax(1), Rows(x, y, aux), torch.arange(2), names, unit=unit)
    assert found.cells["units"].sum() == 200
