import hashlib
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from wmmd._inputs import feature_cache
from wmmd._inputs.backbones import load_backbone
from wmmd._inputs.images import Display


def image_features(files, backbone, cache):
    return feature_cache.image_features(files, [backbone], Display(), cache).features


@pytest.fixture(scope="module")
def backbone():
    return load_backbone("resnet18.a1_in1k", 32)


@pytest.fixture
def files(tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    return sorted(tmp_path.glob("*.png"))


def execute(folder, statement, *values):
    with closing(sqlite3.connect(folder / "features.sqlite")) as database, database:
        return database.execute(statement, values).fetchall()


@pytest.mark.parametrize(
    "damage",
    [
        lambda mine, other: mine[:100] + bytes([mine[100] ^ 1]) + mine[101:],
        lambda mine, other: mine[:-4],
        lambda mine, other: other,
        lambda mine, other: None,
    ],
    ids=["one bit", "cut short", "another image's", "gone"],
)
def test_a_damaged_vector_is_computed_again(tmp_path, files, backbone, damage, caplog):
    expected = image_features(files, backbone, tmp_path)
    (mine,), (other,) = execute(tmp_path, "SELECT vector FROM features ORDER BY rowid")
    execute(tmp_path, "UPDATE features SET vector = ? WHERE rowid = 1", damage(mine, other))
    for _ in range(2):
        torch.testing.assert_close(image_features(files, backbone, tmp_path), expected)
    assert caplog.text.count("A cached vector is damaged") == 1


@pytest.mark.parametrize(("mode", "version"), [("rw", 2), ("ro", 1)])
def test_a_cache_of_version_1_opens_whole(tmp_path, files, backbone, monkeypatch, mode, version):
    columns = "backbone TEXT, image BLOB, vector BLOB, PRIMARY KEY (backbone, image)"
    execute(tmp_path, f"CREATE TABLE features ({columns})")
    execute(tmp_path, "PRAGMA user_version = 1")
    stored = np.arange(1024, dtype="<f4").reshape(2, 512)
    for file, vector in zip(files, stored, strict=True):
        row = backbone.fingerprint, hashlib.sha256(file.read_bytes()).digest(), vector.tobytes()
        execute(tmp_path, "INSERT INTO features VALUES (?, ?, ?)", *row)
    connect = sqlite3.connect  # file permissions would not bind root
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, **_: connect(f"{path.as_uri()}?mode={mode}", uri=True)
    )
    np.testing.assert_array_equal(image_features(files, backbone, tmp_path), stored)
    assert execute(tmp_path, "PRAGMA user_version") == [(version,)]


def test_bad_files_are_all_named_and_the_good_ones_are_kept(tmp_path, backbone, decoded):
    files = [tmp_path / f"{k}.png" for k in range(70)]
    for file in files:
        Image.effect_noise((32, 32), 50).save(file)
    for file in files[3], files[66]:
        file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(ValueError, match=r"(?s)2 of 70 images.*3.png.*66.png"):
        image_features(files, backbone, tmp_path)
    decoded.clear()
    good = files[:3] + files[4:60]
    torch.testing.assert_close(
        image_features(good, backbone, tmp_path),
        image_features(good, backbone, None),
        atol=1e-4,
        rtol=0,
    )
    assert sorted(decoded) == sorted(good)  # for the run with no cache


def test_reading_stays_a_little_ahead_of_the_encoder(tmp_path, backbone, decoded, monkeypatch):
    files, ahead = [tmp_path / f"{k}.png" for k in range(400)], []
    for file in files:
        Image.effect_noise((8, 8), 50).save(file)

    def embed(self, pixels):
        ahead.append(len(decoded) - 64 * len(ahead))
        return torch.zeros(len(pixels), 1)

    monkeypatch.setattr(type(backbone), "embed", embed)
    assert len(image_features(files, backbone, tmp_path)) == 400 and max(ahead) <= 64 + 33
