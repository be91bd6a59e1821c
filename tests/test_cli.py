import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import wmmd
from wmmd._audit.report import leave_one_group_out
from wmmd._inputs.backbones import Backbone
from wmmd._inputs.labels import Labels
from wmmd.cli import main

ROLES = "--label", "diagnosis", "--aux", "site"
SMALL = "--image", "file", "--encoder", "resnet18.a1_in1k", "--size", 32


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path, brief):
    monkeypatch.chdir(tmp_path)


def metrics(folder):
    with open(f"{folder}/metrics.json") as file:
        return json.load(file)


@pytest.fixture
def scans(tmp_path, patients):
    """Pictures that are red if ill, and bright at the city site."""
    table, rng = patients[:240].copy(), np.random.default_rng(0)
    (tmp_path / "scans").mkdir()
    for row in table.itertuples():
        pixels = rng.integers(60, size=(32, 32, 3)) + 80 * (row.site == "city")
        pixels[8:24, 8:24, 0] += 100 * (row.diagnosis == "ill")
        Image.fromarray(pixels.astype(np.uint8)).save(f"scans/{row.Index}.png")
    table["file"] = [f"scans\\{k}.png" for k in table.index]
    table.to_csv("scans.csv", index=False)
    return table


def test_a_messy_file_gives_the_same_model(cli, patients):
    patients.to_csv("clean.csv", index=False)
    messy = patients.rename(columns=str.upper)
    messy.loc[::7, "SITE"] = " " + messy["SITE"].str.title()
    with open("messy.csv", "w", encoding="utf-16") as file:
        file.write("Study export\n\n" + messy.to_csv(index=False, sep=";", decimal=","))
    for name in ("clean", "messy"):
        cli("fit", f"{name}.csv", *ROLES, "--out", name)
    clean, messy = (json.dumps(metrics(name)["models"]) for name in ("clean", "messy"))
    assert clean == messy.replace("SITE", "site").replace("DIAGNOSIS", "diagnosis")


def test_hostile_labels_stay_text(cli, patients, tmp_path):
    names = {"ill": "=HYPERLINK(1)", "well": "<img src=x onerror=alert(1)>"}
    patients.replace({"diagnosis": names}).to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--out", "m")
    cli("predict", "m", "t.csv", "--out", "p.csv")
    assert "<img src=x" not in (tmp_path / "m/report.html").read_text()
    predicted = pd.read_csv("p.csv")
    assert set(predicted["prediction"]) == {"'=HYPERLINK(1)", names["well"]}
    assert predicted["marker"].tolist() == patients["marker"].tolist()


def test_outputs_are_not_overwritten_unasked(cli, patients):
    patients.to_csv("t.csv", index=False)
    arguments = "audit", "t.csv", *ROLES, "--score", "reading", "--out", "a"
    assert "The scores depend heavily on site" in cli(*arguments)
    assert "--overwrite" in cli(*arguments, status=1)
    cli(*arguments, "--overwrite")
    assert "t.csv exists" in cli("predict", "m", "t.csv", "--out", "t.csv", status=1)


def test_a_label_that_the_terminal_cannot_show(patients, monkeypatch):
    patients.replace({"city": "東京", "village": "東村"}).to_csv("t.csv", index=False)
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["audit", "t.csv", *ROLES, "--score", "marker", "--positive", "ill"]) == 0
    assert rb"\u6771" in terminal.buffer.getvalue()


def test_an_audit_with_an_empty_cell_is_no_pass(cli, patients):
    patients.query("diagnosis == 'well' or site == 'city'").to_csv("t.csv", index=False)
    cli("audit", "t.csv", *ROLES, "--score", "marker", "--positive", "ill")
    found = metrics("runs/audit")["models"]["model"]
    assert found["verdict"] == "unclear" and found["worst_shift_auroc"] is None
    assert {cell["note"] for cell in found["cells"]} == {
        "",
        "no rows",
        "only one class in this group",
    }


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--label", "diagnosys", "--aux", "site"], "did you mean 'diagnosis'"),
        (
            ["--label", "diagnosis", "--aux", "reading", "--bins", "0"],
            "merge the values into a few bins",
        ),
        (
            ["--label", "marker", "--aux", "site", "--task", "classification"],
            "over the limit of 1,000 combinations",
        ),
        ([*ROLES, "--split", "ward"], "is not train, val or test"),
        ([*ROLES, "--method", "magic"], "method must be one of"),
        ([*ROLES, "--finetune"], "need --image"),
        ([*ROLES, "--strength", "1.5"], "strength must be a number from 0 to 1"),
        ([*ROLES, "--strength", "0.5", "--method", "dfr"], "strength needs method 'auto'"),
        ([*ROLES, "--class-prior", "ill=1,healthy=9"], "for ['ill', 'well']"),
        ([*ROLES, "--image", "ward", "--encoder", "nonesuch"], "unknown backbone"),
    ],
)
def test_errors_are_one_line(cli, patients, arguments, message):
    patients.to_csv("t.csv", index=False)
    printed = cli("fit", "t.csv", *arguments, "--out", "m", status=1)
    assert message in printed and printed.count("\n") == 1


def test_bad_images_are_listed_together(cli, scans, tmp_path):
    (tmp_path / "scans/3.png").unlink()
    (tmp_path / "scans/200.png").write_text("junk")
    printed = cli("fit", "scans.csv", *ROLES, *SMALL, "--out", "m", status=1)
    assert "2 of 240" in printed and "3.png" in printed and "200.png" in printed


@pytest.mark.exhaustive
def test_features_survive_an_interrupt(cli, scans, monkeypatch):
    embed, seen = Backbone.embed, []

    def interrupted_once(self, pixels):
        seen.append(len(pixels))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return embed(self, pixels)

    monkeypatch.setattr(Backbone, "embed", interrupted_once)
    cli("fit", "scans.csv", *ROLES, *SMALL, "--out", "m", status=130)
    cli("fit", "scans.csv", *ROLES, *SMALL, "--out", "m")
    cli("predict", "m", "scans.csv", "--out", "p.csv")
    assert sum(seen) == 240 + seen[2]
    assert (pd.read_csv("p.csv")["prediction"] == scans["diagnosis"]).mean() > 0.8


@pytest.mark.exhaustive
def test_a_fine_tuned_model_predicts_what_its_report_says(cli, scans):
    scans.assign(part=np.resize(["train", "val", "test"], 240)).to_csv("scans.csv", index=False)
    cli(
        "fit",
        "scans.csv",
        *ROLES,
        *SMALL,
        "--split",
        "part",
        "--finetune",
        "--epochs",
        1,
        "--out",
        "m",
    )
    cli("predict", "m", "scans.csv", "--out", "p.csv")
    test = pd.read_csv("p.csv").query("part == 'test'")
    right = (
        (test["prediction"] == test["diagnosis"]).groupby([test["diagnosis"], test["site"]]).mean()
    )
    assert right.tolist() == [cell["accuracy"] for cell in metrics("m")["models"]["auto"]["cells"]]


def test_text(cli, patients):
    pytest.importorskip("transformers")
    complaint = patients["diagnosis"].map({"ill": "Has a high fever", "well": "Feels fine"})
    table = patients.assign(note=complaint + ", seen at the " + patients["site"] + " clinic")
    table.to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--text", "note", "--out", "m")
    cli("predict", "m", "t.csv", "--out", "p.csv")
    assert (pd.read_csv("p.csv")["prediction"] == table["diagnosis"]).all()


def test_strength_and_class_prior(cli, patients, tmp_path):
    patients.to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--out", "full")
    cli("fit", "t.csv", *ROLES, "--strength", 0, "--class-prior", "WELL=9,ill=1", "--out", "none")
    full, none = (metrics(name)["models"]["auto"] for name in ("full", "none"))
    assert none["auroc"] > full["auroc"] and none["worst_shift_auroc"] < full["worst_shift_auroc"]
    assert [row["strength"] for row in metrics("full")["tradeoff"]] == [k / 10 for k in range(11)]
    assert "Removing only part of the shortcut" in (tmp_path / "full/report.html").read_text()
    assert wmmd.load("none").class_prior_.tolist() == [0.1, 0.9]


@pytest.mark.exhaustive
def test_the_report_is_of_the_predictions_whatever_the_prior(cli, patients):
    patients.to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--out", "usual")
    cli("fit", "t.csv", *ROLES, "--class-prior", "0.01,0.99", "--out", "rare")
    usual, rare = (metrics(n)["models"]["auto"]["worst_group_accuracy"] for n in ("usual", "rare"))
    assert usual == rare


@pytest.fixture
def four_sites(patients):
    """The hospice has only ill patients."""
    k = np.arange(len(patients))
    site = patients["site"].mask(k % 4 == 0, "port")
    return patients.assign(
        site=site.mask((k % 10 == 1) & (patients["diagnosis"] == "ill"), "hospice")
    )


def test_leave_one_out(cli, four_sites, tmp_path):
    four_sites.to_csv("t.csv", index=False)
    printed = cli("fit", "t.csv", *ROLES, "--leave-one-out", "--out", "m")
    table = pd.DataFrame(metrics("m")["leave_one_out"]).set_index(["unseen", "model"])
    assert len(table) == 4 * 3 and "left out of training, the model averaged AUROC" in printed
    assert "mean of the sites" in (tmp_path / "m/report.html").read_text(encoding="utf-8")
    assert table["auroc"].xs("auto", level="model").drop("hospice").min() > 0.8
    assert table.loc["hospice", "auroc"].isna().all()
    assert table.loc["hospice", "balanced_accuracy"].min() > 0.5
    assert "need every label" in table.loc[("city", "reweighted"), "note"]
    assert "There is no reweighted baseline" in " ".join(metrics("m")["notes"])
    assert "that training never saw" in (tmp_path / "m/report.html").read_text()


def test_leave_one_out_drops_a_patient_seen_at_both_sites():
    site, patient = torch.tensor([[0, 0, 1, 1, -1], [7, 8, 8, 9, 5]])
    _, training, unseen = next(leave_one_group_out(Labels(site, site, unit=patient)))
    assert training.tolist() == [0, 0, 0, 1, 0] and unseen.tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("sites", [["city", "village", "port"], ["city", "port"]])
@pytest.mark.grid(1)
def test_test_rows_from_a_new_site(cli, four_sites, sites):
    table = four_sites[four_sites["site"].isin(sites)]
    table.assign(part=np.where(table["site"] == "port", "test", "train")).to_csv(
        "t.csv", index=False
    )
    cli("fit", "t.csv", *ROLES, "--split", "part", "--out", "m")
    found = metrics("m")
    assert found["verdict"] == "unclear" and found["models"]["auto"]["auroc"] > 0.8
    assert "Training has no rows from port" in " ".join(found["cautions"])


def test_folders_of_images(cli, scans, tmp_path):
    for row in scans.itertuples():
        folder = tmp_path / "sorted" / row.site / row.diagnosis
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"scans/{row.Index}.png", folder)
    (tmp_path / "sorted/city/.DS_Store").touch()
    cli("fit", "sorted", *SMALL[2:], "--out", "m")
    cli("predict", "m", "sorted", "--out", "sorted.csv")
    cli("predict", "m", "scans", "--out", "flat.csv")
    scans.rename(columns={"file": "path"}).to_csv("renamed.csv", index=False)
    cli("predict", "m", "renamed.csv", "--column", "path", "--out", "table.csv")
    nested, flat, table = (pd.read_csv(f"{name}.csv") for name in ("sorted", "flat", "table"))
    assert (nested["prediction"] == nested["label"]).mean() > 0.8
    by_name = flat.set_index("file")["p_ill"]
    assert np.allclose(by_name[[f"{k}.png" for k in scans.index]], table["p_ill"])
    assert "not in a folder of the form" in cli("fit", "scans", "--out", "n", status=1)


@pytest.mark.exhaustive
def test_compare_on_a_small_table(cli, patients, tmp_path):
    (tmp_path / "data/tables").mkdir(parents=True)
    table = patients.rename(columns={"diagnosis": "income", "site": "sex"}).assign(fnlwgt=1)
    table.to_csv("data/tables/adult.csv", index=False)
    cli("compare", "--data", "data", "--task", "adult", "--seeds", 1, "--workers", 1)
    found = pd.read_csv("runs/compare/comparison.csv").query("task == 'adult'").set_index("method")
    assert len(found) == 7 + 5 + 18 and found["worst_shift"].notna().all()
    assert found.loc["auto", "worst_shift"] > found.loc["logistic", "worst_shift"] + 0.1
    assert "no task 'heart'" in cli("compare", "--data", "data", "--task", "heart", status=1)


def test_smoke_profile(cli):
    printed = cli("reproduce", "--profile", "smoke", "--workers", 1)
    assert "wMMD-reg-T" in printed and "INCOMPLETE" not in printed
    assert pd.read_csv("runs/smoke/candidates.csv")["auroc_0.1"].notna().sum() == 168


def test_a_run_deletes_only_what_it_wrote(cli, scans, tmp_path):
    theirs = [
        "jobs/mine.sh",
        "jobs/unfinished/a.safetensors",
        ".lock",
        ".current",
        ".publishing-1/a",
    ]
    theirs += ["weights-0123456789ab.safetensors"]
    for name in theirs:
        (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / name).write_text("mine")
    tune = "--finetune", "--epochs", 1, "--method", "plain"
    cli("fit", "scans.csv", *ROLES, *SMALL, *tune, "--out", "m")
    wmmd.load("m").save("m")
    assert {(tmp_path / "m" / name).read_text() for name in theirs} == {"mine"}
    assert len([path for path in (tmp_path / "m/jobs").rglob("*") if path.is_file()]) == 2


def test_audits_that_start_together_get_two_folders(cli, patients, monkeypatch, tmp_path):
    from wmmd._commands import scores

    patients.to_csv("t.csv", index=False)
    audit_table, waiting = scores.audit_table, ["reading"]

    def with_another_run_meanwhile(*arguments, **options):
        if waiting:
            cli("audit", "t.csv", *ROLES, "--score", waiting.pop())
        return audit_table(*arguments, **options)

    monkeypatch.setattr(scores, "audit_table", with_another_run_meanwhile)
    cli("audit", "t.csv", *ROLES, "--score", "marker")
    first, second = (metrics(f"runs/{name}")["models"]["model"] for name in ("audit", "audit-2"))
    assert first["verdict"] != second["verdict"] == "leaks"
