"""`wmmd.scan` and `wmmd scan`."""

import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.model_selection import GroupKFold, cross_val_predict

import wmmd
from wmmd._audit import shortcuts as scanning
from wmmd._commands.request import Request
from wmmd._commands.scan import scan_table
from wmmd._studies.simulations import ScanDesign, scan_study

SMALL = "--encoder", "resnet18.a1_in1k", "--size", 32


def study(shift=0.6, seed=0, **design):
    return scan_study(ScanDesign(**design), shift, np.random.default_rng(seed))


@pytest.mark.parametrize("label", ["two classes", "a rare class", "five classes", "a quantity"])
@pytest.mark.parametrize("sites", [3, 40])
def test_the_site_is_named_and_its_copy_is_a_proxy(label, sites):
    found = wmmd.scan(**study(1, label=label, sites=sites, visits=3))
    assert found.shortcuts == ["site"]
    assert found.table.loc["copy", ["verdict", "proxy_of"]].tolist() == ["proxy", "site"]
    assert ("Regressor" in found.command) == (label == "a quantity")


def test_the_form_of_the_scores_does_not_matter():
    given = study()
    p = given.pop("scores")
    logit = np.log(p / (1 - p))
    first, *rest = (
        wmmd.scan(s, **given).table for s in (p, logit, np.c_[1 - p, p], np.c_[0 * p, logit])
    )
    for table in rest:
        pd.testing.assert_frame_equal(table, first)


def test_intervals_cover_the_true_share():
    rng = np.random.default_rng(0)
    patient = np.arange(300).repeat(4)
    site, y = (patient % 10).astype(str), patient // 10 % 2
    offset = 0.5 * (2 * (patient % 2) - 1)
    covered = []
    for _ in range(100):
        noise = (rng.normal(size=300)[patient] + rng.normal(size=1200)) / 2**0.5
        row = wmmd.scan(y + offset + noise, y, {"site": site}, units=patient).table.iloc[0]
        covered.append(row["effect_low"] <= 0.2 <= row["effect_high"])
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize(
    "form",
    [
        lambda days: days,
        lambda days: days.dt.date,
        lambda days: days.dt.tz_localize("Asia/Tokyo"),
        lambda days: days.dt.strftime("%d/%m/%Y"),
        lambda days: days.dt.strftime("%m/%d/%Y %H:%M"),
        lambda days: days.dt.strftime("%d %b %Y"),
        lambda days: days.dt.strftime("%Y%m%d"),
        lambda days: days - days.min(),
    ],
)
def test_a_step_in_time_is_found_however_dates_are_written(form):
    rng = np.random.default_rng(0)
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=800), "D"))
    y = rng.integers(2, size=800)
    scores = rng.normal(y + (days > "2021-03-01"))
    found, clean = (wmmd.scan(scores, y, column.rename("day")) for column in (form(days), days))
    assert found.shortcuts == ["day"]
    assert found.table["effect"].item() == pytest.approx(clean.table["effect"].item())


def test_missingness_a_hump_and_a_tiny_site_are_found():
    rng = np.random.default_rng(0)
    y, dose, is_missing = rng.integers(2, size=2000), rng.normal(size=2000), rng.random(2000) < 0.3
    table = pd.DataFrame(
        {"dose": dose, "chol": np.where(is_missing, np.nan, rng.normal(size=2000))}
    )
    table["site"] = np.where(np.arange(2000) < 8, "tiny", "large")
    scores = rng.normal(y + 0.5 * dose**2 + is_missing + 4 * (table["site"] == "tiny"))
    assert wmmd.scan(scores, y, table).shortcuts == ["dose", "chol", "site"]


def test_a_finer_column_is_no_better_than_the_one_that_acts():
    rng = np.random.default_rng(0)
    y, scanner = rng.integers(2, size=3000), rng.integers(20, size=3000)
    found = wmmd.scan(rng.normal(y + scanner // 10), y, {"scanner": scanner, "site": scanner // 10})
    assert found.shortcuts == ["site"]


def test_limits_are_told_when_they_act(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = pd.DataFrame(rng.normal(size=(3000, 12))), rng.integers(2, size=3000)
    monkeypatch.setattr(scanning, "MAX_SCANNED", 2000)
    found = wmmd.scan(x.sum(axis=1), y, x.assign(site=np.arange(3000) // 20))
    assert set(found.shortcuts) == set(range(12)) and len(found.candidates) == 3000
    notes = " ".join(found.notes)
    assert "a sample of the 3,000" in notes and "10 suspects" in notes and "100 commonest" in notes


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"scores": np.ones(600)}, "the same score"),
        ({"scores": np.full(600, np.nan)}, "missing or infinite"),
        ({"scores": np.eye(600, 3)}, "3 score columns"),
        ({"y": np.zeros(600)}, "one class"),
        ({"y": np.eye(600, 2)}, "2 labels and 1 score columns"),
        ({"candidates": []}, "is empty"),
        ({"candidates": np.zeros((600, 1001))}, "over the limit of 1,000"),
        ({"units": np.arange(5)}, "600 labels and 5 units"),
        ({"task": "ranking"}, "task must be"),
    ],
)
def test_bad_input_is_refused(change, said):
    with pytest.raises(ValueError, match=said):
        wmmd.scan(**study() | change)


def test_other_containers_give_the_same_scan():
    polars = pytest.importorskip("polars")
    given = study()
    found = wmmd.scan(**given | {"candidates": polars.from_pandas(given["candidates"])})
    assert np.allclose(found.table["effect"], wmmd.scan(**given).table["effect"])


def printed_command(printed):
    return shlex.split(printed.strip().splitlines()[-1].partition(": wmmd ")[2])


def test_a_table_is_scanned_and_the_printed_command_runs(
    cli, patients, tmp_path, monkeypatch, brief
):
    monkeypatch.chdir(tmp_path)
    patients.rename(columns={"site": "<b>the site"}).to_csv("t.csv", index=False)
    printed = cli("scan", "t.csv", "--label", "diagnosis", "--out", "s")
    assert json.loads((tmp_path / "s/scan.json").read_text())["shortcuts"] == ["<b>the site"]
    assert "<b>" not in (tmp_path / "s/scan.html").read_text(encoding="utf-8")
    assert "real cause" in printed and "Saved the model" in cli(*printed_command(printed))
    assert "exists" in cli("scan", "t.csv", "--label", "diagnosis", "--out", "s", status=1)

    cli("predict", "model", "t.csv", "--out", "p.csv")
    cli("scan", "p.csv", "--label", "diagnosis", "--score", "p_ill", "--out", "again")
    columns = json.loads((tmp_path / "again/scan.json").read_text())["columns"]
    assert {row["column"] for row in columns} == {"marker", "reading", "ward", "<b>the site"}


def test_test_rows_have_no_part_in_the_scan(cli, patients, tmp_path, monkeypatch, brief):
    monkeypatch.chdir(tmp_path)
    is_test = patients.index % 4 == 0
    patients.assign(part=np.where(is_test, "test", "train")).to_csv("all.csv", index=False)
    patients[~is_test].to_csv("training.csv", index=False)
    printed = cli("scan", "all.csv", "--label", "diagnosis", "--split", "part", "--out", "a")
    cli("scan", "training.csv", "--label", "diagnosis", "--out", "b")
    a, b = (json.loads(Path(folder, "scan.json").read_text()) for folder in "ab")
    assert a["columns"] == b["columns"] and "250 test rows" in printed
    assert "--split part" in a["command"]


def test_a_date_can_be_removed(cli, patients, tmp_path, monkeypatch, brief):
    monkeypatch.chdir(tmp_path)
    patients = patients.copy()
    days = pd.to_timedelta(300 * (patients.pop("site") == "city") + patients.index % 300, "D")
    patients.assign(seen=(pd.Timestamp("2020-01-01") + days).dt.strftime("%d.%m.%Y")).to_csv(
        "t.csv", index=False
    )
    command = printed_command(cli("scan", "t.csv", "--label", "diagnosis"))
    assert "seen is read as a quantity" in cli(*command) and "--bins" in command


def test_a_colour_cast_is_found_in_a_folder_and_removed(cli, tmp_path, monkeypatch, brief):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for k in range(200):
        tint = rng.normal(25 * (k % 2), 20)
        pixels = rng.normal([120 + tint, 120 - tint / 2, 120 + tint / 4], 3, (16, 16, 3))
        (folder := tmp_path / "scans" / ("ill" if k % 2 else "well")).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{k}.png")
    command = printed_command(cli("scan", "scans", *SMALL))
    assert command[command.index("--aux") + 1] == "colour_cast_red"
    assert "colour_cast_red is read as a quantity" in cli(*command)


def test_a_text_s_length_is_found():
    rng = np.random.default_rng(0)
    words, y = rng.integers(3, 80, 500), rng.integers(2, size=500)
    texts = [f"Note {k}:" + " all well" * count for k, count in enumerate(words)]
    assert wmmd.scan(rng.normal(y + words / 40), y, texts).shortcuts == ["text_length"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--candidate", "diagnosis"], "two roles"),
        (["--candidate", "wrad"], "did you mean 'ward'"),
        (["--score", "ward"], "not a number"),
        (["--score", "marker", "--split", "ward"], "takes no --split"),
        (["--ignore", "ward", "--ignore", "site"], "Name the columns to suspect"),
    ],
)
def test_the_command_refuses(cli, patients, tmp_path, options, said):
    patients.to_csv(path := tmp_path / "t.csv", index=False)
    assert said in cli(
        "scan", path, "--label", "diagnosis", *options, "--out", tmp_path / "s", status=1
    )
    assert not (tmp_path / "s").exists()


def test_on_the_skin_data_the_source_comes_first_and_the_pictures_show_a_colour_cast():
    data = Path(os.environ.get("WMMD_DATA", "data"))
    if not (data / "skin-dinov2.npy").exists():
        pytest.skip("WMMD_DATA names no folder with the skin data")
    table = pd.read_csv(data / "skin/metadata.csv")
    x, y, lesion = (
        np.load(data / "skin-dinov2.npy").astype(float),
        table["label"],
        table["lesion_id"],
    )
    model = wmmd.InvariantClassifier("plain")
    scores = cross_val_predict(model, x, y, groups=lesion, cv=GroupKFold(3), method="predict_proba")
    pictures = wmmd.scan(scores, y, [data / "skin" / name for name in table["path"]], units=lesion)
    assert pictures.shortcuts[0] == "colour_cast_red"
    every = table.drop(columns=["path", "label"]).join(pictures.candidates)
    assert wmmd.scan(scores, y, every, units=lesion).shortcuts[0] == "source"


def test_each_of_several_labels_is_scanned_on_its_own_rows():
    rng = np.random.default_rng(0)
    columns = pd.DataFrame(rng.choice([*"ab"], (3000, 3)), columns=["site", "camera", "day"])
    y = pd.DataFrame({"ill": rng.integers(2, size=3000), "grade": rng.choice([*"xyz"], 3000)})
    scores = pd.get_dummies(y["grade"], prefix="p_grade") + rng.normal(size=(3000, 3))
    scores["p_grade_x"] += columns["camera"] == "a"
    scores["p_ill"] = rng.normal(y["ill"] + (columns["site"] == "a"))
    y["ill"] = y["ill"].mask(y.index < 1000)
    scores.loc[:999, "p_ill"] = 9.0 * (columns["day"] == "a")  # these rows must not count
    found = wmmd.scan(scores, y, columns)
    named = found.table.query("verdict == 'shortcut'")["label"].to_dict()
    assert named == {"site": "ill", "camera": "grade"} and found.shortcuts == ["site", "camera"]
    alone = wmmd.scan(scores["p_ill"][1000:], y["ill"][1000:], columns[1000:]).table
    own = found.table.query("label == 'ill'")
    assert np.allclose(own["effect"], alone["effect"])
    assert np.allclose(own["pvalue"], (2 * alone["pvalue"]).clip(upper=1))
    assert "For grade: The scores depend on camera" in found._repr_html_()


@pytest.mark.parametrize("has_scores", [False, True])
def test_several_labels_in_a_file(patients, tmp_path, brief, has_scores):
    table = patients.assign(frail=np.resize(["yes", "no", "no", None], len(patients)))
    scores = ["p_diagnosis_ill", "p_frail"] * has_scores
    if has_scores:
        table = table.assign(p_diagnosis_ill=table["reading"], p_frail=table["marker"][::-1].array)
        table["prediction_diagnosis_ill"] = 1 * (table["reading"] > 2)
    table.to_csv(tmp_path / "t.csv", index=False)
    request = Request(tmp_path / "t.csv", tmp_path / "s", labels=["diagnosis", "frail"])
    request = replace(request, ignore=("reading", "marker") * has_scores)
    found = scan_table(request, scores, [])
    assert set(found.table.index) == {"site", "ward"} and len(found.table) == 4
    assert found.table.query("label == 'diagnosis'").loc["site", "verdict"] == "shortcut"
    assert "--label diagnosis --label frail --aux site" in found.command
