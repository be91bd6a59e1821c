"""An edited tree is refused before LightGBM sees it, even under a checksum that fits."""

import re

import numpy as np
import pytest
import torch

import wmmd
from wmmd._estimators.base import read_model, write_model
from wmmd._plumbing.storage import DamagedFile
from wmmd._search.trees import checked_trees


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1500, 2))
    y = (X[:, 0] * 8).astype(int) % 2
    folder = tmp_path_factory.mktemp("trees")
    wmmd.InvariantClassifier("reweighted").fit(X, y, rng.integers(2, size=1500)).save(folder)
    about, tensors = read_model(folder)
    assert wmmd.load(folder).score(X, y) > 0.95 and "trees/label/0" in tensors
    return {k: v for k, v in about.items() if k not in ("sha256", "format", "version")}, tensors


def with_sizes_mended(text):
    trees = re.split("(?m)^(?=Tree=)", text.partition("end of trees")[0])[1:]
    return re.sub("tree_sizes=.*", "tree_sizes=" + " ".join(str(len(t)) for t in trees), text)


EDITS = {
    "a child far away": (r"left_child=\S+", "left_child=9999999"),
    "a leaf far away": (r"right_child=\S+", "right_child=-9999999"),
    "a loop": (r"left_child=\S+", "left_child=0"),
    "a feature far away": (r"split_feature=\S+", "split_feature=9999999"),
    "a negative feature": (r"split_feature=\S+", "split_feature=-1"),
    "more leaves": (r"num_leaves=\d+", "num_leaves=500"),
    "no leaves": (r"num_leaves=\d+", "num_leaves=0"),
    "a short list": (r"threshold=\S+ ", "threshold="),
    "a missing key": (r"leaf_value=.*\n", ""),
    "a key twice": (r"is_linear=0", "is_linear=0\nnum_leaves=9"),
    "a word": (r"leaf_value=\S+", "leaf_value=x"),
    "NaN": (r"leaf_value=\S+", "leaf_value=nan"),
    "a categorical split": (r"decision_type=\d+", "decision_type=1"),
    "categories": (r"num_cat=0", "num_cat=3"),
    "a linear tree": (r"is_linear=0", "is_linear=1"),
    "no classes": (r"num_tree_per_iteration=1", "num_tree_per_iteration=0"),
    "more classes": (r"num_class=1", "num_class=7"),
    "fewer features": (r"max_feature_idx=1", "max_feature_idx=0"),
    "more features": (r"(?s)=1\n(objective.*?_1)\n(.*?)\n", r"=2\n\1 Column_2\n\2 none\n"),
    "cut short": (r"(?s)Tree=3.*", ""),
    "no text": (r"^tree", "\xff\0"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.grid(8)
def test_an_edited_tree_is_a_damaged_file(stored, edit, tmp_path):
    about, tensors = stored
    text = tensors["trees/label/0"].numpy().tobytes().decode()
    edited = bytearray(with_sizes_mended(re.sub(*edit, text, count=1)), "latin-1")
    write_model(tmp_path, about, tensors | {"trees/label/0": torch.tensor(edited).byte()})
    with pytest.raises(DamagedFile):
        wmmd.load(tmp_path)


@pytest.mark.exhaustive
def test_any_one_edit_is_refused_or_is_safe_to_predict_with(stored):
    import lightgbm

    text = stored[1]["trees/label/0"].numpy().tobytes()
    rng, kept = np.random.default_rng(0), 0
    for at in rng.integers(text.index(b"Tree=2"), size=400):
        edited = text[:at] + bytes([rng.choice(list(b"019-e. =\n"))]) + text[at + 1 :]
        try:
            booster = lightgbm.Booster(model_str=checked_trees(edited))
        except DamagedFile:
            continue
        kept += booster.predict(rng.uniform(size=(50, 2))).shape == (50,)
    assert 0 < kept < 200
