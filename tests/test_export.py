"""An ONNX file predicts as its model does."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import wmmd
from wmmd._search import search
from wmmd._search.learners import HeadLearner
from wmmd._search.trees import TreeLearner

pytestmark = pytest.mark.usefixtures("brief")
HERE = Path(__file__).parent


def awkward(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "marker": rng.normal(size=rows).round(2),
            "dose (mg)": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(5, 1, rows).round(1)),
            "coded": np.r_[99999, -999, rng.normal(100, 9, rows - 2)],
            "größe": rng.choice(["klein", "Groß", "", "1"], rows),
            "seen": (
                pd.Timestamp("1965") + pd.to_timedelta(rng.integers(20_000, size=rows), "D")
            ).strftime("%Y-%m-%d"),
            "smokes": rng.random(rows) < 0.3,
        }
    )
    X.loc[5:9, "seen"] = ""
    site = rng.integers(3, size=rows)
    signal = X.marker**2 + (X["größe"] == "Groß") + (X.seen > "1990") + rng.normal(site / 2, 0.5)
    return X.assign(reading=rng.normal(site)), signal, site


def run(path, X):
    session = onnxruntime.InferenceSession(path)
    if not isinstance(X, pd.DataFrame):
        return session.run(None, {"X": X})
    assert [given.name for given in session.get_inputs()] == list(X)
    kinds = {
        given.name: object if "string" in given.type else float for given in session.get_inputs()
    }
    return session.run(None, {name: X[[name]].to_numpy(kind) for name, kind in kinds.items()})


def assert_agrees(model, path, X, given=None):
    model.export(path)
    prediction, *probabilities = run(path, X if given is None else given)
    if not probabilities:
        return np.testing.assert_allclose(prediction, model.predict(X), atol=1e-4, rtol=1e-6)
    expected = model.predict_proba(X)
    np.testing.assert_allclose(
        probabilities[0], np.hstack(expected) if isinstance(expected, list) else expected, atol=1e-4
    )
    assert np.mean(prediction.astype(str) == model.predict(X).astype(str)) > 0.995


LABELS = {
    "words": lambda s: np.where(s > 2, "ill", "well"),
    "flags": lambda s: s > 2,
    "three": lambda s: np.digitize(s, [1.5, 3]) * 10,
    "several": lambda s: pd.DataFrame({"a": s > 1.5, "b": s > 3}).astype(int),
    "mixed": lambda s: pd.DataFrame({"a": 1 * (s > 2), "b": pd.qcut(s, 3, [*"xyz"])}),
}


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("learner", [HeadLearner, TreeLearner])
@pytest.mark.parametrize("is_frame", [True, False])
@pytest.mark.grid(6)
def test_classes(tmp_path, monkeypatch, label, learner, is_frame):
    monkeypatch.setattr(search, "LEARNERS", [learner])
    (X, signal, site), (new, later, _) = awkward(500, 0), awkward(1000, 1)
    new.loc[10:13, "größe"] = ["GROSS", "neu", "1.0", "NA"]
    new.loc[14, "marker"] = np.nan
    if not is_frame:
        X, new = (own.select_dtypes("number").fillna(0).to_numpy() for own in (X, new))
    model = wmmd.InvariantClassifier().fit(X, LABELS[label](signal), site)
    assert_agrees(model, tmp_path / "m.onnx", new)
    assert_agrees(
        model.adapt(new[:100], LABELS[label](later)[:100]), tmp_path / "m.onnx", new[100:]
    )


@pytest.mark.parametrize(
    "label",
    [lambda s: s, lambda s: np.exp(s.clip(upper=5)), lambda s: pd.DataFrame({"a": s, "b": -s})],
    ids=["plain", "skewed", "several"],
)
@pytest.mark.parametrize("method", ["auto", "plain"])
@pytest.mark.grid(3)
def test_quantities(tmp_path, label, method):
    X, signal, site = awkward(600, 0)
    model = wmmd.InvariantRegressor(method).fit(X, label(signal), site, missing=[])
    assert_agrees(model, tmp_path / "m.onnx", awkward(500, 1)[0])


def pictures(count, seed):
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    pixels = rng.normal(100 + 10 * y[:, None, None, None], 40, (count, 40, 50, 3)).clip(0, 255)
    return [Image.fromarray(own.astype(np.uint8)) for own in pixels], y


def as_documented(images, size):
    resized = [own.convert("RGB").resize((size, size), Image.Resampling.BICUBIC) for own in images]
    return np.array(resized, np.float32).transpose(0, 3, 1, 2)


SMALL = torch.nn.Sequential(
    torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.AdaptiveAvgPool2d(2)
)


@pytest.mark.parametrize(
    "options",
    [
        {"encoder": SMALL, "finetune": True, "epochs": 2},
        pytest.param({"encoder": "resnet18.a1_in1k"}, marks=pytest.mark.exhaustive),
        pytest.param({"encoder": "facebook/dinov2-small"}, marks=pytest.mark.exhaustive),
    ],
)
def test_pictures(tmp_path, options):
    model = wmmd.InvariantClassifier(image_size=28, **options).fit(
        *pictures(80, 0), np.arange(80) // 40
    )
    new, _ = pictures(7, 1)
    assert_agrees(model, tmp_path / "m.onnx", new, as_documented(new, 28))
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(
    "name", ["model_format_1", "trees_format_2", "model_format_4", "several_format_4"]
)
def test_older_models(cli, tmp_path, name):
    export = "export", HERE / name, "--out", tmp_path / "m.onnx"
    assert "agreed with the model" in cli(*export)
    assert "--overwrite" in cli(*export, status=1)


def test_refusals(tmp_path, patients, cli, monkeypatch):
    X, y = patients[["marker", "reading"]], patients.diagnosis
    for model, message in [
        (wmmd.InvariantClassifier("plain", encoder=torch.nn.Identity()).fit(X, y), "own encoder"),
        (
            wmmd.InvariantClassifier("plain").fit(X.set_axis(["a", "prediction"], axis=1), y),
            "'prediction'",
        ),
        (wmmd.load(HERE / "encoder_models_format_1/text"), "model of text"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.export(tmp_path / "m.onnx")
    monkeypatch.setattr("wmmd._estimators.base.find_spec", lambda name: None)
    assert "`onnx` extra" in cli(
        "export", HERE / "model_format_4", "--out", tmp_path / "m.onnx", status=1
    )
    assert not list(tmp_path.glob("*.onnx"))


@pytest.mark.exhaustive
def test_a_server_needs_only_onnx_runtime(tmp_path):
    (X, signal, site), new = awkward(500, 0), awkward(50, 1)[0].astype({"smokes": float})
    model = wmmd.InvariantClassifier().fit(X, signal > 2, site)
    model.export(tmp_path / "m.onnx")
    install = [sys.executable, "-m", "pip", "--quiet", "install", "--target", tmp_path / "site"]
    subprocess.run([*install, "onnxruntime"], check=True)
    script = """
import importlib.util, json, sys
sys.path.append("site")
import numpy, onnxruntime
assert not any(map(importlib.util.find_spec, ["wmmd", "torch", "onnx"]))
feeds = {name: numpy.array(values)[:, None] for name, values in json.load(sys.stdin).items()}
print(onnxruntime.InferenceSession("m.onnx").run(["probabilities"], feeds)[0].tolist())
"""
    given = json.dumps(new.to_dict("list"))
    printed = subprocess.check_output(
        [sys.executable, "-IS", "-c", script], input=given, text=True, cwd=tmp_path
    )
    np.testing.assert_allclose(json.loads(printed), model.predict_proba(new), atol=1e-4)
