import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from wmmd.cli import main
from wmmd.data.backbones import Backbone
from wmmd.method import search

ROLES = "--label", "diagnosis", "--aux", "site"
SMALL = "--image", "file", "--backbone", "resnet18.a1_in1k", "--size", 32


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    monkeypatch.setattr(search, "_LEAST_STEPS", 30)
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
    assert "The scores depend on site" in cli(*arguments)
    assert "--overwrite" in cli(*arguments, status=1)
    cli(*arguments, "--overwrite")
    assert "t.csv exists" in cli("predict", "m", "t.csv", "--out", "t.csv", status=1)


def test_a_label_that_the_terminal_cannot_show(patients, monkeypatch):
    patients.replace({"city": "東京"}).to_csv("t.csv", index=False)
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
        (["--label", "diagnosis", "--aux", "reading", "--bins", "0"], "looks continuous"),
        (["--label", "marker", "--aux", "site"], "over the limit of 1,000 cells"),
        ([*ROLES, "--split", "ward"], "is not train, val or test"),
        ([*ROLES, "--method", "magic"], "method must be one of"),
        ([*ROLES, "--finetune"], "need --image"),
        ([*ROLES, "--image", "ward", "--backbone", "nonesuch"], "unknown backbone"),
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


def test_smoke_profile(cli):
    printed = cli("reproduce", "--profile", "smoke", "--workers", 1)
    assert "wMMD-reg-T" in printed and "INCOMPLETE" not in printed
    assert pd.read_csv("runs/smoke/candidates.csv")["auroc_0.1"].notna().sum() == 168
