"""What macOS and Windows need, imitated here."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import wmmd
from wmmd._plumbing import storage
from wmmd._search import trees
from wmmd.datasets import patients

X, Y, AUX = patients(300)


def test_only_trees_import_lightgbm():
    script = """
import sys, numpy as np, wmmd, wmmd._commands.fit, wmmd._commands.demo, wmmd._studies.compare
x, y, aux = wmmd.datasets.patients(300)
wmmd.InvariantClassifier("wMMD-reg-S").fit(x, y, aux).predict(x)
assert "lightgbm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_mac_without_libomp_is_told_the_remedy(monkeypatch, tmp_path, brief):
    (tmp_path / "lightgbm.py").write_text("raise OSError('Library not loaded: libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    monkeypatch.setattr(trees, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(ImportError, match=r"libomp\.dylib.*brew install libomp"):
        wmmd.InvariantClassifier().fit(X, Y, AUX)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.exhaustive
def test_on_a_mac_trees_start_no_thread():
    script = """
import os, sys, types, torch
from wmmd._search import methods, trees
from wmmd.datasets import patients
from wmmd._inputs.labels import Labels
from wmmd.method.weights import seeded
torch.set_num_threads(1)
torch.get_num_threads = lambda: 4
trees.sys = types.SimpleNamespace(platform=sys.argv[1])
x, y, aux = patients(300)
method = methods.METHODS["auto"]
trees.load_lightgbm()
before = len(os.listdir("/proc/self/task"))
training = methods.whole_training_set(method, x, Labels(y, aux), seeded(0))
model = trees.TreeLearner(method.balancings()).fit(training, seeded(0))
trees.TreeEnsemble.from_tensors(model.state())(x)
print(len(os.listdir("/proc/self/task")) - before)
"""
    options = {"env": os.environ | {"OMP_WAIT_POLICY": "passive"}, "text": True}
    started = [
        int(subprocess.check_output([sys.executable, "-c", script, platform], **options))
        for platform in ("darwin", "linux")
    ]
    assert started[0] == 0 < started[1]


def publish(folder, run):
    with storage.atomic_folder(folder) as staging:
        for name in "abc":
            (staging / name).write_text(run)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def test_windows_gets_no_links(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="win32"))
    for name in ("link", "symlink"):
        monkeypatch.setattr(os, name, lambda *_: pytest.fail("a link was made"))
    publish(tmp_path, "old")
    publish(tmp_path, "new")
    assert contents(tmp_path) == dict.fromkeys("abc", "new") and len(os.listdir(tmp_path)) == 3


def test_a_file_that_windows_holds_open_leaves_the_old_run(monkeypatch, tmp_path):
    def refusing(source, target):
        if Path(source) == tmp_path / "b":
            raise PermissionError(13, "being used by another process", str(source))
        replace(source, target)

    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="win32"))
    publish(tmp_path, "old")
    replace = os.replace
    monkeypatch.setattr(os, "replace", refusing)
    with pytest.raises(PermissionError):
        publish(tmp_path, "new")
    assert contents(tmp_path) == dict.fromkeys("abc", "old")


def test_links_that_lead_nowhere_lose_nothing(monkeypatch, tmp_path):
    publish(tmp_path, "old")
    symlink = os.symlink
    monkeypatch.setattr(os, "symlink", lambda to, link, *_: symlink(Path("nowhere", to), link))
    publish(tmp_path, "new")
    assert contents(tmp_path) == dict.fromkeys("abc", "new")
