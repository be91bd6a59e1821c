"""No figure leaves out its worst part, and no verdict hides it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from sklearn.metrics import roc_auc_score
from torch import tensor

import wmmd
from wmmd.method.metrics import auroc


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("sites", [2, 3, 40])
@pytest.mark.parametrize("ill, found", [(18, 0), (18, 9), (3, 0)])
def test_a_rare_class_counts_in_the_worst_group(sites, ill, found):
    y = np.r_[np.ones(ill, int), np.zeros(1200, int)]
    scores = 0.2 + 0.6 * (np.arange(len(y)) < found) + np.arange(len(y)) % 7 / 100
    audit = wmmd.audit(scores, y, np.arange(len(y)) % sites, threshold=0.5)
    assert audit.worst_group_accuracy == pytest.approx(found / ill, abs=0.06 * (sites == 2))


def test_a_tiny_site_that_surely_does_worse_is_the_worst_group(rng):
    site = np.repeat(["a", "b", "c", "tiny"], [500, 500, 500, 24])
    y = np.arange(len(site)) % 2
    scores = rng.normal(4 * y - 2) - 9 * (site == "tiny")
    assert wmmd.audit(scores, y, site, threshold=0).worst_group_accuracy == 0


def test_a_site_that_lacks_a_class_gets_its_auroc(rng):
    y = rng.integers(2, size=600)
    scores = softmax(rng.normal(2 * np.eye(3)[y]), 1)
    expected = np.mean([roc_auc_score(y == k, scores[:, k]) for k in (0, 1)])
    assert auroc(tensor(scores), tensor(y)) == pytest.approx(expected)


def test_leaving_out_a_site_that_lacks_a_class(rng, cli, brief, tmp_path):
    site = np.repeat(list("abc"), 200)
    y = np.where(site == "c", rng.integers(2, size=600), rng.integers(3, size=600))
    table = pd.DataFrame({"x": rng.normal(2 * y), "y": y, "site": site})
    table.to_csv(tmp_path / "t.csv", index=False)
    roles = "--label", "y", "--aux", "site", "--method", "plain", "--leave-one-out"
    cli("fit", tmp_path / "t.csv", *roles, "--out", tmp_path / "m")
    unseen = pd.DataFrame(json.loads((tmp_path / "m/metrics.json").read_text())["leave_one_out"])
    assert unseen.query("unseen == 'c' and model == 'plain'")["auroc"].item() > 0.75


@pytest.mark.parametrize("label, jump, threshold", [(0, 6, 3), (1, -6, 1)])
@pytest.mark.grid(1)
def test_a_leak_in_the_tail_is_not_clear(rng, label, jump, threshold):
    y, site = rng.integers(2, size=(2, 20_000))
    clean = rng.normal(4 * y)
    marked = (y == label) & (site == 1) & (rng.random(20_000) < 0.04)
    assert wmmd.audit(clean, y, site, threshold=threshold).verdict == "clear"
    found = wmmd.audit(clean + jump * marked, y, site, threshold=threshold)
    assert found.verdict == "leaks" and "classed wrongly" in found.summary


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.exhaustive
def test_our_bins_do_not_hide_a_leak(rng, cli, tmp_path):
    y, age = rng.integers(2, size=20_000), rng.uniform(20, 80, 20_000)
    clean = rng.normal(2 * y - 1)
    leaky = clean + 0.7 * np.sin(2 * np.pi * (age - 20) / 15)  # level within each quarter
    assert wmmd.audit(clean, y, age).verdict == "clear"
    assert wmmd.audit(leaky, y, age).verdict == "leaks"
    pd.DataFrame({"score": leaky, "y": y, "age": age}).to_csv(tmp_path / "t.csv", index=False)
    roles = "--label", "y", "--aux", "age", "--score", "score"
    assert "The scores depend" in cli("audit", tmp_path / "t.csv", *roles, "--out", tmp_path / "a")
    assert "bins in the table hide" in (tmp_path / "a/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("leak, verdict", [(0, "clear"), (1, "leaks")])
@pytest.mark.grid(1)
def test_logits_and_their_softmax_get_one_verdict(rng, classes, leak, verdict):
    y, site = rng.integers(classes, size=9000), rng.integers(2, size=9000)
    logits = rng.normal(2 * np.eye(classes)[y]) + site[:, None]
    logits[:, 0] += leak * site
    forms = logits, logits + 50, softmax(logits, 1), log_softmax(logits, 1)
    audits = [wmmd.audit(scores, y, site) for scores in forms]
    assert {audit.verdict for audit in audits} == {verdict}
    for audit in audits:
        np.testing.assert_allclose(audit.cells["shift"], audits[0].cells["shift"], atol=1e-6)
