import hashlib
import http.server
import io
import os
import tarfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from wmmd._inputs.values import TRAIN
from wmmd.data.generator import (
    CLEAN_VARIANTS,
    Archive,
    Recipe,
    Simulation,
    digit_sources,
    fetch,
    find_birds,
    find_scenes,
)

DATA = Path(os.environ.get("WMMD_DATA", "data"))


@pytest.fixture(scope="module", params=["digits", "birds"])
def sources(request):
    if request.param == "digits":
        return digit_sources()
    if not (DATA / "cub").is_dir():
        pytest.skip("WMMD_DATA names no folder with cub/")
    return find_birds(DATA / "cub"), find_scenes(DATA / "scenes")


@pytest.mark.parametrize("variants", [None, CLEAN_VARIANTS])
@pytest.mark.parametrize("seed", range(3))
def test_no_object_or_scene_is_in_two_splits(sources, variants, seed):
    simulation = Simulation(*sources, Recipe(seed, variants=variants))
    splits = {}
    for source, scenes, split in zip(
        simulation.objects, simulation.scene, simulation.split, strict=True
    ):
        for name in (source.name, *(simulation.scenes[k].name for k in scenes)):
            splits.setdefault(name, set()).add(split)
    assert {len(found) for found in splits.values()} == {1}
    np.testing.assert_allclose(
        np.bincount(simulation.split) / len(sources[0]), [0.6, 0.2, 0.2], atol=0.01
    )


@pytest.mark.parametrize("agreement", [0, 0.3, 0.9, 1])
def test_agreement_and_balance(sources, agreement):
    simulation = Simulation(*sources, Recipe(flip=0, positive_share=0.5))
    y, aux = (v[simulation.split == TRAIN] for v in (simulation.y, simulation.aux(agreement)))
    assert y.mean() == pytest.approx(0.5, abs=0.01)
    assert y[aux == 1].mean() == pytest.approx(agreement, abs=0.01)


def test_a_seed_repeats_and_another_differs(sources):
    first, again, other = (
        Simulation(*sources, Recipe(s, variants=CLEAN_VARIANTS)) for s in (0, 0, 1)
    )
    assert first.render(5, 1) == again.render(5, 1) != other.render(5, 1)
    assert (first.split != other.split).mean() > 0.4


@pytest.fixture
def served(tmp_path):
    """An archive in CUB's layout, on a loopback server."""
    picture = io.BytesIO()
    Image.new("L", (9, 9), 128).save(picture, "png")
    with tarfile.open(tmp_path / "cub.tgz", "w:gz") as tar:
        for species in ("059.California_Gull", "158.Bay_breasted_Warbler", "001.Albatross"):
            for part in ("images", "segmentations"):
                member = tarfile.TarInfo(f"CUB_200_2011/{part}/{species}/a.png")
                member.size = len(picture.getvalue())
                tar.addfile(member, io.BytesIO(picture.getvalue()))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        md5 = hashlib.md5((tmp_path / "cub.tgz").read_bytes()).hexdigest()
        yield Archive(f"http://127.0.0.1:{server.server_port}/cub.tgz", "CUB_200_2011", md5)
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_download_once(served, tmp_path):
    folder = fetch(served, tmp_path / "data")
    assert [bird.load().getpixel((0, 0)) for bird in find_birds(folder)] == [(128,) * 4] * 2
    (tmp_path / "cub.tgz").unlink()
    assert fetch(served, tmp_path / "data") == folder


def test_download_keeps_only_what_is_asked(served, tmp_path):
    folder = fetch(replace(served, keep=("images/",)), tmp_path / "data")
    assert [path.name for path in folder.iterdir()] == ["images"]


def test_a_failed_download_leaves_nothing(served, tmp_path):
    with pytest.raises(ValueError, match="MD5 hash .*cub.tgz.* does not match"):
        fetch(replace(served, md5="0" * 32), tmp_path / "data")
    with pytest.raises(OSError, match="cannot download .*404"):
        fetch(replace(served, url=served.url + ".gone"), tmp_path / "data")
    assert not list((tmp_path / "data").iterdir())


def test_links_are_refused(served, tmp_path):
    with tarfile.open(tmp_path / "cub.tgz", "w:gz") as tar:
        link = tarfile.TarInfo("CUB_200_2011/images")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
    with pytest.raises(ValueError, match="unsafe entry"):
        fetch(replace(served, md5=None), tmp_path / "data")
