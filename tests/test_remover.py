"""What the remover leaves to the model that follows it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import wmmd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_wide_table_keeps_little_of_the_site():
    def rows(n, seed):
        fixed, rng = np.random.default_rng(3), np.random.default_rng(seed)
        offsets, sign = fixed.normal(size=(4, 1000)) / 2, fixed.normal(size=1000) / 10
        site = rng.integers(4, size=n)
        y = 1 * (rng.random(n) < 0.2 + 0.2 * site)
        return rng.normal(offsets[site] + np.outer(y, sign)), y, site

    (X, y, site), (new, truth, where) = rows(300, 0), rows(3000, 1)
    remover = wmmd.ShortcutRemover().fit(X, y, site)
    model = LogisticRegression().fit(remover.transform(X), y)
    found = wmmd.audit(model.decision_function(remover.transform(new)), truth, where)
    assert found.variance_share.estimate < 0.06 and found.auroc > 0.8


def test_trees_cannot_lean_on_a_scanners_spread():
    def rows(n, agreement, seed):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=n)
        site = np.where(rng.random(n) < agreement, y, 1 - y)[:, None]
        return np.c_[rng.normal(2 * y), rng.normal(site, 1 + site / 2, (n, 6))], y, site[:, 0]

    (X, y, site), (new, truth, _) = rows(2000, 0.9, 2), rows(5000, 0.1, 3)
    remover = wmmd.ShortcutRemover().fit(X, y, site)
    trees = LGBMClassifier(verbose=-1, n_jobs=1).fit(remover.transform(X), y)
    assert not remover.flattened_[0] and trees.score(remover.transform(new), truth) > 0.8
    assert np.array_equal(pickle.loads(pickle.dumps(remover)).transform(X), remover.transform(X))


def test_columns_of_mostly_zeros_do_not_give_the_site_away():
    rng = np.random.default_rng(0)
    y, site = rng.integers(2, size=(2, 1200))
    sparse = rng.lognormal(size=(1200, 30)) * (rng.random((1200, 30)) < 0.1)
    X = np.c_[rng.normal(2 * y), rng.normal(site[:, None], size=(1200, 3)), sparse]
    remover = wmmd.ShortcutRemover().fit(X[:600], y[:600], site[:600])
    forest = RandomForestClassifier(50, random_state=0)
    before, after = (
        cross_val_score(forest, x, site[600:]).mean() for x in (X[600:], remover.transform(X[600:]))
    )
    assert before > 0.7 and after < 0.6


def test_it_refuses_where_the_site_cannot_go_without_the_label():
    rng = np.random.default_rng(0)
    y, site = rng.integers(2, size=(2, 900, 1))
    with pytest.raises(ValueError, match="Most of the shortcut would stay"):
        wmmd.ShortcutRemover().fit(rng.normal(3 * y, 1 + 5 * site, (900, 8)), y[:, 0], site[:, 0])


@pytest.mark.parametrize("y", [None, ["control"] * 600, [0] * 600])
def test_offsets_are_learnt_from_controls_alone(y):
    rng = np.random.default_rng(0)
    offsets, site = rng.normal(size=(3, 20)), np.arange(600) % 3
    remover = wmmd.ShortcutRemover().fit(rng.normal(offsets[site]), y, site)
    assert remover.transform(offsets + 0.5).std(0).mean() < 0.1 < offsets.std(0).mean() / 5


@pytest.mark.parametrize("second", ["sex", "age"])
def test_every_covariate_is_kept(second):
    rng = np.random.default_rng(0)
    site, ill = rng.integers(2, size=(2, 2000))
    other = 1 * (rng.random(2000) < 0.2 + 0.6 * site)
    other = other if second == "sex" else rng.normal(other, 0.3)
    X = rng.normal(np.c_[2 * ill, 4 * other, 3 * site])
    y = pd.DataFrame({"ill": ill, second: other})
    y.loc[:9, second] = np.nan
    both, one = (wmmd.ShortcutRemover().fit(X, own, site).transform(X) for own in (y, y["ill"]))
    kept = [np.polyfit(other, x[:, 1], 1)[0] for x in (both, one)]
    assert kept[0] == pytest.approx(4, abs=0.2) and kept[1] < 3.5 and both[:, 2].std() < 0.3
