"""Each kind of study on which a verdict can go wrong, and each way in which scores arrive."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import wmmd
from wmmd._search import targets

ROLES = "--label", "y", "--aux", "site"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path, brief):
    monkeypatch.chdir(tmp_path)


def study(rng, sizes, positives=0.5):
    """A clean score at sites of these sizes."""
    site = np.repeat([f"S{k}" for k in range(len(sizes))], sizes)
    y = (rng.random(len(site)) < np.repeat(np.resize(positives, len(sizes)), sizes)).astype(int)
    return pd.DataFrame({"score": rng.normal(2 * y - 1), "y": y, "site": site})


def audited(table, **options):
    """The audit, once its words are seen to agree with its numbers."""
    found = wmmd.audit(table["score"], table["y"], table["site"], **options)
    cells, tolerance = found.cells, options.get("tolerance", 0.2)
    inside = (cells["low"] > -tolerance) & (cells["high"] < tolerance)
    assert inside.all() or found.verdict != "clear"
    beyond = (cells["low"] > tolerance) | (cells["high"] < -tolerance)
    assert found.verdict == "leaks" or not beyond.any()
    if said := re.search(
        r"y = (\S+) and site = (\S+) score (\S+) standard deviations (\w+)", found.summary
    ):
        shift = cells.set_index(["label", "aux"]).loc[(said[1], said[2]), "shift"]
        assert f"{shift:+.2f}" == {"higher": "+", "lower": "-"}[said[4]] + said[3]
    return found


def leaking(found):
    return set(found.cells.query("verdict == 'leaks'")[["label", "aux"]].agg("/".join, axis=1))


def metrics(folder):
    with open(f"{folder}/metrics.json") as file:
        return json.load(file)


def test_one_small_site_cannot_hide(rng):
    table = study(rng, [1000] * 8 + [100])
    table["score"] += (table["site"] == "S8") & (table["y"] == 1)
    found = audited(table)
    assert leaking(found) == {"1/S8"} and "site = S8 score" in found.summary


def test_a_rare_class_cannot_hide(rng):
    table = study(rng, [3000, 3000], 0.02)
    table["score"] -= (table["site"] == "S1") & (table["y"] == 1)
    assert leaking(audited(table)) == {"1/S0", "1/S1"}


@pytest.mark.parametrize("shifts", [(0, 0, 2), (0.5, -0.5, 0)])
def test_shifts_do_not_cancel(rng, shifts):
    table = study(rng, [1000] * 3, [0.2, 0.8, 0.5])
    table["score"] += np.repeat(shifts, 1000)
    found = audited(table)
    assert found.verdict == "leaks" and abs(found.gap[0]) > 0.5
    assert re.search("site = (S.) score", found.summary)[1] in {
        f"S{k}" for k in np.flatnonzero(shifts)
    }


def test_opposite_leaks_in_the_two_classes(rng):
    table = study(rng, [1000, 1000])
    table["score"] += 0.5 * (table["site"] == "S1") * (2 * table["y"] - 1)
    assert len(leaking(audited(table))) == 4


def test_many_slight_leaks_add_up(rng):
    table = study(rng, [30] * 60)
    table["score"] += np.repeat(np.resize([0.25, -0.25], 60), 30)
    assert audited(table).verdict == "leaks"


@pytest.mark.parametrize("kind", ["spread", "tails"])
def test_a_difference_in_shape_alone(rng, kind):
    table = study(rng, [4000, 4000])
    other = 1.6 * rng.normal(size=4000) if kind == "spread" else rng.standard_t(3, 4000) / 3**0.5
    table.loc[4000:, "score"] = 2 * table["y"][4000:] - 1 + other
    found = audited(table)
    assert found.verdict == "leaks" and "spread or shape" in found.summary


def test_a_trivial_shift_is_clear_and_the_tolerance_is_the_users(rng):
    table = study(rng, [40_000, 40_000])
    table["score"] += 0.1 * (table["site"] == "S1")
    found = audited(table)
    assert (
        found.verdict == "clear"
        and found.test.pvalue <= 0.05
        and "do not depend on site" in found.summary
    )
    assert audited(table, tolerance=0.05).verdict == "leaks"


def test_unclear_names_the_cells_and_their_needs(rng):
    found = audited(study(rng, [6000, 6000, 60]))
    assert found.verdict == "unclear" and re.search(
        r"site = S2 to rule out a difference \(\d+; about 420 needed\)", found.summary
    )
    assert audited(study(rng, [6000, 6000, 2 * 420 * 2])).verdict == "clear"


@pytest.mark.parametrize(
    "squash", [lambda s: s > 2, np.round, lambda s: np.exp(5 * s), np.zeros_like]
)
@pytest.mark.grid(1)
def test_ties_and_skew_raise_no_false_alarms(rng, squash):
    tables = (study(rng, [400, 200, 60, 30, 20, 12]) for _ in range(20))
    verdicts = [audited(t.assign(score=squash(t["score"]))).verdict for t in tables]
    assert verdicts.count("leaks") <= 3 and "clear" not in verdicts


def test_a_score_that_is_the_site(rng):
    table = study(rng, [50, 50])
    assert audited(table.assign(score=table["site"] == "S1")).verdict == "leaks"


@pytest.mark.exhaustive
def test_repeated_patients_on_the_command_line(cli, rng):
    verdicts = []
    for _ in range(3):
        table = study(rng, [50, 50]).rename_axis("patient_id").reset_index()
        table = table.loc[table.index.repeat(10)]
        table.assign(score=rng.normal(table["score"], 0.3)).to_csv("t.csv", index=False)
        for more in (["--no-unit"], []):
            cli("audit", "t.csv", *ROLES, "--score", "score", *more, "--out", "a", "--overwrite")
            verdicts.append(metrics("a")["verdict"])
    assert verdicts[::2].count("leaks") == 3 and verdicts[1::2].count("leaks") == 0
    assert sum(cell["units"] for cell in metrics("a")["models"]["model"]["cells"]) == 100


def test_a_patient_seen_at_both_sites_is_compared_with_themselves(rng):
    table = study(rng, [80])
    pair = table.assign(site="S1", score=rng.normal(table["score"] + 0.3, 0.1))
    both = pd.concat([table, pair]).rename_axis("patient").reset_index()
    assert audited(both).verdict == "unclear"
    paired = audited(both, units=both["patient"])
    assert paired.verdict == "leaks" and paired.test.pvalue < 0.01


def test_the_search_and_the_report_of_a_fit_get_the_units(cli, patients, monkeypatch):
    test, seen = targets.overall_test, []

    def spy(z, labels, *arguments):
        assert (pd.Series(labels.cell).groupby(labels.unit.numpy()).nunique() == 1).all()
        seen.append((len(labels), len(labels.unit.unique())))
        return test(z, labels, *arguments)

    monkeypatch.setattr(targets, "overall_test", spy)
    patients.loc[patients.index[:200].repeat(3)].to_csv("t.csv", index_label="patient")
    cli("fit", "t.csv", "--label", "diagnosis", "--aux", "site", "--unit", "patient", "--out", "m")
    assert set(seen) == {(480, 160)}
    assert sum(cell["units"] for cell in metrics("m")["models"]["auto"]["cells"]) == 40


def test_a_handful_of_rows_are_the_worst_group_only_if_surely_worse(rng):
    table = study(rng, [1500, 1500, 1500, 12], [0.3, 0.5, 0.6, 0.9])
    tiny = table["site"] == "S3"
    wrong = audited(table.assign(score=table["score"].mask(tiny, -table["score"])))
    right = audited(table)
    assert wrong.worst_group_accuracy == 2 / 9 and right.worst_group_accuracy > 0.75
    assert (wrong.curve - right.curve).abs().max() < 0.01
    assert re.search(r"for the \d{3} rows", right.as_json()["worst_group_rests_on"])
    assert "the 9 rows with y = 1 and site = S3" in wrong.as_json()["worst_group_rests_on"]


def test_a_perfect_small_group_does_no_worse(rng):
    table = study(rng, [200, *range(8, 40, 2)])
    found = wmmd.audit(table["score"] + 10 * (2 * table["y"] - 1), table["y"], table["site"])
    assert (found.cells["accuracy_high"] == 1).all()
    assert found.worst_group_accuracy == 1


@pytest.mark.parametrize(
    "ages", [lambda rng: rng.integers(18, 90, 2000), lambda rng: rng.uniform(18, 90, 2000)]
)
@pytest.mark.grid(1)
def test_a_continuous_aux_is_binned_everywhere(cli, rng, ages):
    table = study(rng, [2000]).assign(site=ages(rng))
    table["score"] += table["site"] / 40
    score, y, age = (table[name].to_numpy() for name in table)
    age = pd.Series(age, name="age")
    found = wmmd.audit(score, y, age)
    assert found.verdict == "leaks" and found.cells["aux"].nunique() == 4
    assert "cut into bins: 18" in " ".join(found.notes)
    assert wmmd.invariance_test(score, y, age).pvalue < 0.01
    model = wmmd.InvariantClassifier("reweighted").fit(score[:, None], y, age)
    assert "cut into bins: 18" in " ".join(model.notes_)

    table.rename(columns={"site": "age"}).to_csv("t.csv", index=False, sep=";", decimal=",")
    for command in (["audit", "--score", "score"], ["fit"]):
        printed = cli(
            *command, "t.csv", "--label", "y", "--aux", "age", "--bins", 3, "--out", command[0]
        )
        assert "cut into bins" in printed
        assert len(list(metrics(command[0])["models"].values())[-1]["cells"]) == 6


def test_thirty_numbered_sites_stay_sites(rng):
    table = study(rng, [20] * 30)
    found = wmmd.audit(table["score"], table["y"], np.arange(600) // 20)
    assert found.cells["aux"][:30].tolist() == [str(k) for k in range(30)]


def test_a_censored_age_is_a_number_and_a_word_is_none(cli, rng):
    table = study(rng, [500]).assign(age=rng.integers(18, 95, 500))
    table.assign(age=table["age"].astype(str).mask(table["age"] > 89, ">89")).to_csv("t.csv")
    arguments = "audit", "t.csv", "--label", "y", "--aux", "age", "--score", "score"
    assert "cut into bins: 18 to 37, 38 to 57, 58 to 77 and 78 to 89.5" in cli(*arguments)
    table.assign(age=table["age"].astype(str).mask(table["age"] > 89, "old")).to_csv("t.csv")
    printed = cli(*arguments)
    assert "'old'" in printed and f"{(table['age'] > 89).sum()} rows have no age" in printed


@pytest.mark.parametrize(
    "scale",
    [lambda s: pd.qcut(s, 10, labels=False) + 1, lambda s: s - 50, lambda s: np.exp(s) / 1e4],
)
def test_a_default_threshold_divides_the_scores(rng, scale):
    table = study(rng, [500, 500])
    found = audited(table.assign(score=scale(table["score"])))
    assert (
        found.cells["accuracy"].between(0.75, 0.92).all() and "would not divide" in found.notes[1]
    )


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("names", [None, "p_{}", "P_{}.0", "{}"])
@pytest.mark.grid(4)
def test_twelve_score_columns_meet_their_classes(rng, names, as_text):
    y = rng.integers(12, size=240)
    scores = rng.normal(size=(240, 12)) + 8 * np.eye(12)[y]
    if names:
        scores = pd.DataFrame(scores, columns=map(names.format, range(12))).sample(
            frac=1, axis=1, random_state=0
        )
    found = wmmd.audit(scores, y.astype(str) if as_text else y, rng.integers(2, size=240))
    assert found.auroc == 1 and ("by name" if names else "in natural order") in found.notes[1]


@pytest.mark.parametrize("names", ["prob_{}", "class{}", "{} score", "P(y={})"])
def test_other_names_decide_no_class(rng, names):
    y, aux = rng.integers(12, size=240), rng.integers(2, size=240)
    scores = pd.DataFrame(8 * np.eye(12)[y], columns=map(names.format, range(12)))
    assert wmmd.audit(scores, y, aux).auroc == 1
    with pytest.raises(ValueError, match="is in the place of 0. Name each score column p_<class>"):
        wmmd.audit(scores[scores.columns[::-1]], y, aux)


def test_columns_in_another_order_are_noticed(rng):
    y = rng.integers(12, size=240).astype(str)
    alphabetical = rng.normal(size=(240, 12)) + 3 * (y[:, None] == np.unique(y))
    with pytest.raises(ValueError, match="another order than the classes"):
        wmmd.audit(alphabetical, y, rng.integers(2, size=240))


def test_every_container_and_scale_gives_one_answer(rng):
    table = study(rng, [300, 300, 100])
    logit, y, site = (table[name].to_numpy() for name in table)
    p, named = 1 / (1 + np.exp(-logit)), np.where(y, "ill", "well")
    offset = rng.normal(size=(700, 1))
    expected = wmmd.audit(logit, y, site)
    for scores, labels in [
        (list(p), list(y)),
        (torch.tensor(logit, requires_grad=True), torch.tensor(y)),
        (np.c_[1 - p, p], y.astype(bool)),
        (np.c_[0 * logit, logit] + offset, y.astype(float)),
        (pd.Series(p, dtype="Float64"), pd.Series(y, dtype="category")),
    ]:
        found = wmmd.audit(scores, labels, site)
        pd.testing.assert_frame_equal(*(f.cells.select_dtypes("number") for f in (found, expected)))
    for scores, options in [(pd.Series(p, name="p_ill"), {}), (p, {"positive": "ILL"})]:
        assert wmmd.audit(scores, named, site, **options).auroc == pytest.approx(expected.auroc)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"scores": [0.1, np.nan, 0.3, 0.4]}, "missing or infinite in 1 rows, first in row 1"),
        ({"scores": list("abcd")}, "scores must be numbers"),
        ({"scores": [0.1, 0.2]}, "2 rows, 4 labels"),
        ({"y": [0, 0, 0, 0]}, "y has one class"),
        ({"units": [1, 2, None, 3]}, "unit is missing in 1 rows, first in row 2"),
        ({"positive": 7}, "positive must be one of 0 and 1"),
        ({"tolerance": 0}, "tolerance must be above zero"),
        ({"bins": 1}, "bins must be"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"scores": [0.1, 0.2, 0.3, 0.4], "y": [0, 0, 1, 1], "aux": [0, 1, 0, 1]}
    with pytest.raises(ValueError, match=message):
        wmmd.audit(**good | change)


@pytest.mark.parametrize("aux", [[0, 1, 0, 1], [0, 0, 1, 1], [0, 1, 2, 3], [0, 1, None, None]])
@pytest.mark.grid(2)
def test_the_smallest_studies_are_unclear_and_still_have_a_report(aux, tmp_path, recwarn):
    found = wmmd.audit([0.1, 0.2, 0.6, 0.7], [0, 0, 1, 1], aux)
    found.save(tmp_path / "report.html")
    assert found.verdict == "unclear" and "nan" not in found.summary
    assert "tell whether the scores depend" in (tmp_path / "report.html").read_text(
        encoding="utf-8"
    )
    assert not [w for w in recwarn if w.category is RuntimeWarning]


def test_the_report_of_a_fit(cli, patients, tmp_path):
    lab = patients["marker"].mask((patients["site"] == "village") & (patients.index % 10 > 0))
    patients.assign(lab=lab).to_csv("t.csv", index=False)
    assert "warning" not in cli(
        "fit", "t.csv", "--label", "diagnosis", "--aux", "site", "--out", "m"
    )
    page, found = (tmp_path / "m/report.html").read_text(encoding="utf-8"), metrics("m")
    order = [
        "plain model",
        "<h2>Sensitivity",
        "The scores, by",
        "Calibration",
        "If the link",
        "Which columns",
        "<details>",
    ]
    places = [page.index(part) for part in order]
    assert places == sorted(places)
    carriers = {row["column"]: row for row in found["carriers"]}
    assert set(carriers) == {"lab", "reading"} and carriers["lab"]["gaps"] > 0.5
    version_1 = "verdict summary gap invariance_test auroc worst_shift_auroc worst_group_accuracy auroc_by_shift cells"
    assert set(version_1.split()) <= set(found["models"]["auto"])


def test_labels_with_gaps_and_many_classes_are_audited_as_if_alone(rng):
    site = rng.choice([*"AB"], 1500)
    y = pd.DataFrame({"ill": rng.integers(2, size=1500), "grade": rng.choice([*"xyz"], 1500)})
    by_grade = pd.get_dummies(y["grade"], prefix="p") + rng.normal(size=(1500, 3))
    risk = pd.Series(rng.normal(y["ill"] + (site == "A")))
    scores = by_grade.iloc[:, ::-1].rename(columns=lambda c: f"p_grade{c[1:]}").assign(p_ill=risk)
    y = y.assign(ill=y["ill"].mask(y.index < 500), grade=y["grade"].mask(y.index >= 1200))
    found = wmmd.audit(scores, y, site)
    alone = {
        "ill": wmmd.audit(risk[500:], y["ill"][500:], site[500:]),
        "grade": wmmd.audit(by_grade[:1200], y["grade"][:1200], site[:1200]),
    }
    for name, own in alone.items():
        part, columns = found.parts[name], ["rows", "accuracy", "auroc"]
        assert part.auroc == pytest.approx(own.auroc) and part.verdict == own.verdict
        pd.testing.assert_frame_equal(part.cells[columns], own.cells[columns])
    assert found.verdict == "leaks" and "grade" in found._repr_html_() and found.plot().axes


def test_several_quantities_hold_only_their_own_figures(rng, tmp_path):
    site = rng.choice([*"AB"], 900)
    y = pd.DataFrame({"age": rng.uniform(20, 80, 900), "weight": rng.normal(70, 9, 900)})
    scores = (y + rng.normal(0, 3, y.shape)).add_prefix("prediction_")
    scores["prediction_weight"] += 4 * (site == "A")
    y.loc[:299, "age"] = np.nan
    found = wmmd.audit(scores, y, site)
    assert found.parts["weight"].verdict == "leaks" != found.parts["age"].verdict
    for name, part in found.parts.items():
        error = (scores[f"prediction_{name}"] - y[name]).abs().mean()
        assert part.mean_absolute_error == pytest.approx(error)
        assert not hasattr(part, "auroc") and part.as_json()["auroc"] is None
    found.save(tmp_path / "audit.html")


def test_an_audit_and_a_scan_draw_nothing_until_asked():
    program = (
        "import sys, numpy as np, wmmd, wmmd._commands.scores\n"
        "s, y, aux = np.random.default_rng(0).integers(2, size=(3, 200))\n"
        "wmmd.audit(s, y, aux).as_json(), repr(wmmd.scan(s, y, aux))\n"
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
