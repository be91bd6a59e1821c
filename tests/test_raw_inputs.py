import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from torch import nn

import wmmd
from wmmd._estimators.base import read_model, write_model
from wmmd._estimators.migrations import MeanEncoder, upgrade_model
from wmmd._inputs.backbones import load_backbone, to_pixels
from wmmd._inputs.sentences import DEFAULT_ENCODER

RELEASED = Path(__file__).with_name("encoder_models_format_1")
pytestmark = pytest.mark.usefixtures("brief")


@pytest.fixture
def scans(patients):
    """Pictures that are red if ill, and bright at the city site, with their labels."""
    table, rng, pictures = patients[:200], np.random.default_rng(0), []
    for row in table.itertuples():
        pixels = rng.integers(60, size=(16, 16, 3)) + 80 * (row.site == "city")
        pixels[4:12, 4:12, 0] += 100 * (row.diagnosis == "ill")
        pictures.append(Image.fromarray(pixels.astype(np.uint8)))
    return pictures, table.diagnosis, table.site


@pytest.fixture
def notes(patients):
    table = patients[:160]
    complaint = table.diagnosis.map({"ill": "Has a high fever", "well": "Feels fine"})
    return (complaint + ", seen in the " + table.site).rename("note"), table.diagnosis, table.site


def small_network(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.BatchNorm2d(4), nn.ReLU())


@pytest.mark.parametrize("name", ["image", "text", "finetuned"])
def test_released_models_predict_as_they_did(name, cli, tmp_path):
    expected = pd.read_csv(RELEASED / f"{name}.csv")
    raw = expected["note"] if name == "text" else [RELEASED / file for file in expected["file"]]
    wmmd.load(RELEASED / name).save(tmp_path / "again")
    for folder in (RELEASED / name, tmp_path / "again"):
        np.testing.assert_allclose(
            wmmd.load(folder).predict_proba(raw)[:, 0], expected["p_ill"], atol=1e-3
        )
    cli("predict", RELEASED / name, RELEASED / f"{name}.csv", "--out", tmp_path / "p.csv")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "p.csv")["p_ill"], expected["p_ill"], atol=1e-3
    )


def test_a_released_text_model_still_takes_features():
    expected = pd.read_csv(RELEASED / "text.csv")
    found = wmmd.load(RELEASED / "text").predict_proba(
        MeanEncoder(DEFAULT_ENCODER).embed(expected["note"].tolist())
    )
    np.testing.assert_allclose(found[:, 0], expected["p_ill"], atol=1e-3)


def test_pictures_paths_folders_and_features_agree(scans, tmp_path):
    pictures, y, site = scans
    files = [tmp_path / "root" / site[k] / y[k] / f"{k:03}.png" for k in y.index]
    for picture, file in zip(pictures, files, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        picture.save(file)
    model = wmmd.InvariantClassifier(encoder="resnet18.a1_in1k", image_size=32)
    model.fit(tmp_path / "root").save(tmp_path / "model")
    loaded, expected = wmmd.load(tmp_path / "model"), model.predict_proba(pictures)
    assert model.score(pictures, y) > 0.85 and clone(loaded).get_params() == model.get_params()
    features = load_backbone("resnet18.a1_in1k", 32).embed(to_pixels(pictures, 32))
    names = pd.Series(map(str, files))
    for X in (files, names, names.to_frame(), names.to_numpy(), features, features.tolist()):
        np.testing.assert_allclose(loaded.predict_proba(X), expected, atol=1e-3)
    in_order = expected[np.argsort(files)]
    np.testing.assert_allclose(loaded.predict_proba(tmp_path / "root"), in_order, atol=1e-3)
    with pytest.raises(ValueError, match="has 5 features, but .* expecting 512"):
        loaded.predict(np.zeros((2, 5)))
    with pytest.raises(ValueError, match="must be a list of inputs or a folder"):
        loaded.predict(files[0])


@pytest.mark.parametrize("finetune", [False, True])
def test_a_module_is_left_alone_and_comes_back(scans, tmp_path, finetune):
    (pictures, y, site), network = scans, small_network(0)
    model = wmmd.InvariantClassifier(
        encoder=network, image_size=16, finetune=finetune, epochs=4, learning_rate=0.01
    )
    model.fit(pictures, y, site).save(tmp_path)
    expected = model.predict_proba(pictures)
    assert model.score(pictures, y) > 0.9 and network.training
    assert torch.equal(network[0].weight, small_network(0)[0].weight)
    for again in (wmmd.load(tmp_path, encoder=small_network(1)), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.predict_proba(pictures), expected, atol=1e-6)
    with pytest.raises(ValueError, match="encoder=module"):
        wmmd.load(tmp_path).predict(pictures)
    with pytest.raises(ValueError, match="not the one that was saved"):
        wmmd.load(tmp_path, encoder=nn.Conv2d(3, 1, 1)).predict(pictures)


def test_a_module_gets_a_tensor_as_it_is(scans):
    pictures, y, site = scans
    pixels = to_pixels(pictures, 16) / 64 - 1  # centred, or most of the random units are dead
    model = wmmd.InvariantClassifier(encoder=small_network(0), estimator=LogisticRegression(C=1e4))
    assert model.fit(pixels, y, site).score(pixels.numpy(), y) > 0.85
    expected = small_network(0).eval()(pixels).flatten(1)
    torch.testing.assert_close(model.featuriser_.transform(pixels), expected)


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.grid(2)
def test_texts(notes, tmp_path, cli, finetune):
    texts, y, site = notes
    method = "plain" if finetune else "auto"
    model = wmmd.InvariantClassifier(method, encoder=DEFAULT_ENCODER, finetune=finetune, epochs=1)
    model.fit(texts, y, site).save(tmp_path)
    assert (wmmd.load(tmp_path).predict(texts.tolist()) == y).all()
    pd.concat(notes, axis=1).to_csv(tmp_path / "t.csv", index=False)
    cli("predict", tmp_path, tmp_path / "t.csv", "--out", tmp_path / "p.csv")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "p.csv")["p_ill"], model.predict_proba(texts)[:, 0], atol=1e-4
    )


def test_a_sentence_encoder_is_pooled_as_published(notes, tmp_path):
    from sentence_transformers import SentenceTransformer

    published = SentenceTransformer(DEFAULT_ENCODER)
    published[1] = type(published[1])(384, "cls")
    published.save(str(tmp_path))
    model = wmmd.InvariantClassifier("plain", encoder=tmp_path).fit(*notes)
    texts = ["a dry cough", "a rash"]
    np.testing.assert_allclose(
        model.featuriser_.transform(texts), published.encode(texts), atol=1e-5
    )
    assert not np.allclose(
        published.encode(texts), SentenceTransformer(DEFAULT_ENCODER).encode(texts), atol=1e-2
    )


def test_a_timm_vit_takes_another_size(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    backbone = load_backbone("vit_tiny_patch16_224", 64)
    assert backbone.embed(torch.zeros(2, 3, 64, 64)).shape == (2, 192)


def test_raw_inputs_without_an_encoder_are_refused(scans, notes):
    for X, y, site in (scans, notes):
        with pytest.raises(ValueError, match="give an encoder"):
            wmmd.InvariantClassifier().fit(X, y, site)


@pytest.mark.parametrize("finetune", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_finding_at_the_end_of_a_long_note_is_read(finetune, tmp_path):
    y, ward = np.arange(48) % 2, np.arange(48) // 2 % 2
    history = "The history was reviewed with the family and the chart was checked. " * 22
    findings = "the patient feels well", "the patient has a high fever"
    notes = [f"{history * (k % 3 > 0)}On day {k}, {findings[ill]}." for k, ill in enumerate(y)]
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    model = wmmd.InvariantClassifier("plain", encoder=encoder, finetune=finetune, epochs=3)
    model.set_params(batch_size=8, learning_rate=3e-4).fit(notes[:36], y[:36], ward[:36])
    assert model.score(notes[36:], y[36:]) > 0.9

    model.save(tmp_path)
    about, tensors = read_model(tmp_path)
    about, tensors = upgrade_model((about, tensors), 6)
    write_model(tmp_path, {k: about[k] for k in about.keys() - {"version", "sha256"}}, tensors)
    with pytest.warns(UserWarning, match="too long for this model"):
        assert np.ptp(wmmd.load(tmp_path).predict_proba(notes[1:3]), 0).max() < 1e-5
