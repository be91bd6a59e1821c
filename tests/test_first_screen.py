"""The first screen says how much, at what cost and what next, in a few plain lines."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import wmmd
from wmmd._audit.answers import _auroc_within, _correlation_within
from wmmd.cli import main

pytestmark = pytest.mark.filterwarnings("default::UserWarning")
ROLES = "--label", "diagnosis", "--aux", "site"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def metrics(folder):
    with open(f"{folder}/metrics.json") as file:
        return json.load(file)


@pytest.mark.parametrize(
    ("shift", "size", "word"),
    [(0.3, "slight", "only slightly"), (0.6, "moderate", "moderately"), (1.2, "gross", "heavily")],
)
def test_a_verdict_has_a_size(rng, shift, size, word):
    y, site = rng.integers(2, size=(2, 20_000))
    found = wmmd.audit(rng.normal(2 * y + shift * site), y, site)
    assert (found.verdict, found.size) == ("leaks", size)
    assert found.summary.startswith(f"The scores depend {word} on group, which explains")
    assert abs(found.variance_share.estimate - shift**2 / (4 + shift**2)) < 0.015


def test_a_gross_shortcut_with_a_nearly_empty_cell(rng):
    sizes = {"A": (1054, 2), "B": (243, 176), "C": (328, 126), "D": (62, 9)}
    rows = [(site, y) for site, counts in sizes.items() for y in (0, 1) for _ in range(counts[y])]
    site, y = map(np.array, zip(*rows, strict=True))
    found = wmmd.audit(rng.normal(3 * (site != "A") + 0.5 * y) - 2, y, site)
    assert (found.verdict, found.size, found.kind) == ("leaks", "gross", "shortcut")


def test_a_slight_share_does_not_hide_one_group(rng, cli):
    y, site = rng.integers(2, size=20_000), rng.choice([*"ABC"], 20_000, p=[0.5, 0.49, 0.01])
    score = rng.normal(2 * y - 1 - 1.5 * (site == "C"))
    pd.DataFrame({"diagnosis": y, "site": site, "score": score}).to_csv("t.csv", index=False)
    printed = cli("audit", "t.csv", *ROLES, "--score", "score", "--out", "a")
    assert metrics("a")["size"] == "slight" and "site = C are scored much lower" in printed
    assert "only slightly" not in printed and "No more shortcut removal" not in printed


def test_the_figures_within_groups_and_their_intervals(rng):
    def draw():
        site = rng.integers(3, size=400)
        y = 1 * (rng.random(400) < 0.2 + 0.3 * site)
        age = rng.normal(3 * site)
        return site, y, rng.normal(y + site), age, rng.normal(age + site)

    def measured(of_classes, of_a_quantity, site, y, score, age, guess):
        labels = of_classes.rows.labels
        changes = {"aux": labels.aux.new_tensor(site), "y": labels.y.new_tensor(y)}
        both = of_classes.rows.scores.new_tensor(np.c_[-score, score])
        first = of_classes.rows._replace(scores=both, labels=replace(labels, **changes))
        changes["y"], predicted = both.new_tensor(age), both.new_tensor(guess)
        second = of_a_quantity.rows._replace(predicted=predicted, labels=replace(labels, **changes))
        return (
            _auroc_within(replace(of_classes, rows=first)),
            _correlation_within(replace(of_a_quantity, rows=second)),
        )

    site, y, score, age, guess = first = draw()
    audits = wmmd.audit(score, y, site), wmmd.audit(guess, age, site)
    each = [roc_auc_score(y[site == k], score[site == k]) for k in range(3)]
    weights = [(site == k).sum() * y[site == k].var() for k in range(3)]
    assert measured(*audits, *first)[0].value == pytest.approx(np.average(each, weights=weights))

    truth = 0.7602, 0.5**0.5  # Φ(1/√2), and the correlation of x with x + noise
    trials = [measured(*audits, *draw()) for _ in range(200)]
    for estimates, true in zip(zip(*trials, strict=True), truth, strict=True):
        intervals = [estimate.interval(np.arange(400)) for estimate in estimates]
        assert 0.9 < np.mean([low < true < high for _, low, high in intervals]) < 0.99


@pytest.fixture
def untidy(patients, rng):
    """Four sites, of which one is tiny, and something to note in most columns."""
    site = patients["site"].mask(patients.index % 3 == 0, "town").mask(patients.index < 12, "port")
    table = patients.assign(site=site, id=np.arange(1000), country="NL", dose=rng.random(1000))
    table.loc[5, "dose"], table.loc[:20:3, "diagnosis"] = 99999, None
    table.assign(site=table["site"].mask(table.index > 990)).to_csv("t.csv", index=False)


@pytest.mark.parametrize(
    "command",
    [
        "fit --aux site",
        "fit --aux site --leave-one-out --folds 2 --sensitivity 0.9",
        "fit --aux site --aux ward --aux-mode additive",
        "audit --aux site --score reading --sensitivity 0.9",
        "audit --score marker --sensitivity 0.9",
        "scan --score reading",
    ],
)
@pytest.mark.grid(3)
def test_the_terminal_gets_fifteen_plain_lines(untidy, command, capsys, brief):
    name, *flags = command.split()
    assert main([name, "t.csv", *ROLES[:2], "--positive", "ill", *flags, "--out", "m"]) == 0
    lines = "".join(capsys.readouterr()).splitlines()
    assert 4 <= len(lines) == len(set(lines)) <= 15, lines
    with open(f"m/{'scan' if name == 'scan' else 'report'}.html", encoding="utf-8") as file:
        page = re.sub("<[^>]*>", " ", file.read().partition("<details><summary>The candidate")[0])
    assert not re.search(r"\b(leak\w*|perhaps|mend\w*)\b", " ".join([*lines, page]), re.IGNORECASE)
    assert "--leave-one-out" not in flags or "--leave-one-out tests" not in page
    assert "--folds" not in flags or "Add --folds" not in page


def test_an_audit_of_our_predictions_does_not_advise_the_same_fit(cli, patients, brief):
    patients.to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--strength", 0, "--out", "m")
    cli("predict", "m", "t.csv", "--out", "p.csv")
    ours = cli("audit", "p.csv", *ROLES, "--score", "p_ill", "--out", "a")
    assert "What next? Collect more" in ours and "wmmd fit" not in ours
    patients.assign(risk=patients["marker"] + patients["reading"]).to_csv("t.csv", index=False)
    assert "wmmd fit, naming site" in cli("audit", "t.csv", *ROLES, "--score", "risk", "--out", "b")


def test_what_makes_the_figures_doubtful_is_on_the_first_screen(cli, patients, rng, brief):
    patients.assign(outcome=patients["diagnosis"]).to_csv("t.csv", index=False)
    assert "read from column 'outcome'" in cli(
        "fit", "t.csv", *ROLES, "--keep", "outcome", "--out", "a"
    )
    assert "read from column 'outcome'" in " ".join(metrics("a")["cautions"])

    patients.assign(marker=rng.random(1000)).to_csv("t.csv", index=False)
    printed = cli("fit", "t.csv", *ROLES, "--folds", 2, "--out", "b")
    assert "no better than chance" in printed and "Do not use the model" in printed


@pytest.mark.exhaustive
def test_the_demo_is_short_and_its_last_line_runs(cli, capsys):
    assert main(["demo"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 20 and "plain network depends heavily" in " ".join(lines)
    words = shlex.split(lines[-1])
    assert "down from" in cli(*words[words.index("fit") :])
