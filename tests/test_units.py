"""Patients and copies stay on one side of every split, and no identifier leaves in an output."""

import json
import pickle
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import wmmd
from wmmd._commands.table import assign_splits
from wmmd._inputs.sheet import with_answers

pytestmark = pytest.mark.usefixtures("brief")
ROLES = "--label", "diagnosis", "--aux", "site"
PERSON = np.arange(720) // 6
NAMES = np.array([f"Given{k % 10} Family{k // 10}" for k in PERSON])
IDS = {
    "patient_id": [f"P{k:04}" for k in PERSON],
    "SubjectID": 7 * PERSON,
    "lesion_id": 1000 + PERSON,
    "nhs_number": 4_000_000_000 + 7919 * PERSON,
    "hospital_number": [f"H{k}" for k in PERSON],
    "who": NAMES,
    "nr": PERSON,
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def units_of(data):
    return len(data.each[0].unit_or_row.unique())


@pytest.mark.parametrize("name", IDS)
def test_a_repeated_identifier_is_the_unit_and_no_feature(read, visits, name):
    table = visits.assign(**{name: IDS[name]}).sample(frac=1, random_state=0)
    data, X = read(table)
    assert units_of(data) == 120 and name not in X
    assert pd.Series(assign_splits(data)).groupby(table[name].to_numpy()).nunique().max() == 1
    assert units_of(read(table, ignore=(name,))[0]) == 120
    assert units_of(read(table, no_unit=True, ignore=(name,))[0]) == 720


def test_what_merely_repeats_is_no_unit(read, patients):
    rng = np.random.default_rng(0)
    table = patients.assign(
        scanner_id=rng.integers(30, size=1000),
        country=np.char.add("land ", rng.integers(40, size=1000).astype(str)),
        cholesterol=rng.integers(120, 400, 1000),
        seen=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(400, size=1000), "D"),
        patient_id=range(1000),
    )
    data, X = read(table)
    assert units_of(data) == 1000 and {"country", "cholesterol", "seen"} < set(X)


def test_identifiers_that_cross_are_a_question(read, visits):
    table = visits.assign(patient_id=PERSON, family_id=PERSON // 2, sample_id=np.arange(720) // 2)
    assert units_of(read(table)[0]) == 60
    table = visits.assign(user_id=PERSON, item_id=np.arange(720) % 49)
    with pytest.raises(ValueError, match="user_id and item_id .* --unit user_id"):
        read(table)
    assert units_of(read(table, unit="user_id")[0]) == 120


@pytest.mark.parametrize("flags, is_flattered", [((), False), (("--no-unit",), True)])
def test_noise_is_not_learnt_by_heart(cli, visits, flags, is_flattered, tmp_path):
    visits.assign(patient_id=IDS["patient_id"]).to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--method", "plain", "--folds", 3, *flags, "--out", "m")
    auroc = json.loads((tmp_path / "m/metrics.json").read_text())["models"]["plain"]["auroc"]
    assert auroc > 0.8 if is_flattered else auroc < 0.65


def test_python_finds_the_unit_too(visits):
    X, y, site = visits.filter(like="x").assign(who=NAMES), visits.diagnosis, visits.site
    model = wmmd.InvariantClassifier("reweighted")
    found = model.fit(X, y, site).candidates_
    assert "who" not in model.feature_names_in_ and "120 units" in " ".join(model.notes_)
    pd.testing.assert_frame_equal(found, model.fit(X, y, site, units=PERSON).candidates_)
    assert wmmd.evaluate(model, X, y, site, folds=2).subject.cells["units"].sum() == 120


def test_the_audit_and_the_scan_count_patients_and_never_blame_them(cli, visits, tmp_path):
    table = visits[["diagnosis", "site", "x0"]].assign(patient_id=PERSON)
    table.to_csv("t.csv", index=False)
    audit = "audit", "t.csv", *ROLES, "--score", "x0", "--positive", "ill"
    assert "720 rows of 120 patients" in cli(*audit)
    cli("scan", "t.csv", "--label", "diagnosis", "--score", "x0")
    found = json.loads((tmp_path / "runs/scan/scan.json").read_text())
    assert [column["column"] for column in found["columns"]] == ["site"] and not found["shortcuts"]
    found = wmmd.scan(table.x0, table.diagnosis, table[["site", "patient_id"]])
    assert list(found.table.index) == ["site"] and "120 units" in found.notes[0]


def test_copies_are_one_unit_and_chance_twins_are_not(read, patients):
    twice = pd.concat([patients[:200]] * 2, ignore_index=True)
    assert units_of(read(twice)[0]) == 200
    assert units_of(read(twice.assign(id=range(400)))[0]) == 200
    assert wmmd.audit(twice.marker, twice.diagnosis, twice.site).cells["units"].sum() == 200
    rng = np.random.default_rng(0)
    few = pd.DataFrame(rng.integers(4, size=(1000, 4))).add_prefix("c")
    ruled = few.assign(diagnosis=few.c0 + few.c1 > 3, site=few.c2 > 1)  # so that twins share a cell
    for table in few.join(patients[["diagnosis", "site"]]), ruled, patients.round():
        assert units_of(read(table)[0]) == 1000


def test_a_split_of_the_users_own(read, visits, patients):
    table = visits.assign(patient_id=PERSON, part=np.resize(["train", "test"], 720))
    data, _ = read(table, split="part")
    assign_splits(data)
    with pytest.raises(ValueError, match="720 rows, first row 1, share their patient_id"):
        data.reading.finish()
    copied = pd.concat([patients, patients[:100]]).assign(part=["train"] * 1000 + ["test"] * 100)
    part = assign_splits(read(copied, split="part")[0])
    assert np.flatnonzero(part).tolist() == [*range(100), *range(1000, 1100)]


@pytest.mark.parametrize(
    "copy",
    [
        lambda ill, k: np.where(ill ^ (k % 100 == 0), "treated", "no"),
        lambda ill, k: 3 * ill,
        lambda ill, k: 100 + 2 * (k % 15) + ill,
        lambda ill, k: np.where(ill, k / 7, np.nan),
    ],
    ids=["words", "numbers", "finer codes", "gaps"],
)
def test_a_column_that_gives_the_label_away_is_a_question(read, patients, copy):
    table = patients.assign(outcome=copy(patients.diagnosis == "ill", patients.index))
    with pytest.raises(ValueError, match="--ignore outcome.*--keep outcome"):
        read(table)
    assert "outcome" in read(table, keep=("outcome",))[1]
    assert "outcome" not in read(table, ignore=("outcome",))[1]


def test_a_quantity_in_other_units_is_one_too_and_python_only_warns(read, patients):
    with pytest.raises(ValueError, match="--ignore doubled"):
        read(patients.assign(doubled=2 * patients.marker), label="marker")
    with pytest.warns(UserWarning, match="read from column 'diagnosis'"):
        wmmd.InvariantClassifier("plain").fit(patients, patients.diagnosis)


@pytest.mark.parametrize(
    "more, expected",
    [
        ({"path": "images/{}.jpg"}, "--image path"),
        ({"note": "The patient came in on day {} with a cough."}, "--text note"),
        ({"marker": "0.{}1"}, "--ignore dx --ignore p_ill"),
        ({}, None),
    ],
)
def test_a_printed_command_never_trains_on_a_copy(cli, patients, more, expected):
    ill, k = patients.diagnosis == "ill", np.random.default_rng(0).permutation(1000)
    table = patients[["diagnosis", "site"]].assign(
        dx=np.where(ill, np.resize(["mel", "bcc"], 1000), "nv"),
        p_ill=patients.marker + patients.reading,
        **{name: list(map(form.format, k)) for name, form in more.items()},
    )
    table.to_csv("t.csv", index=False)
    command = cli("scan", "t.csv", "--label", "diagnosis", "--score", "p_ill").partition(
        "wmmd fit"
    )[2]
    assert expected in command if expected else not command


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir() if path.is_file())


def test_no_name_is_stored_in_a_model_or_a_report(cli, visits, tmp_path):
    town = np.where(PERSON % 2, "Big", "City").astype(object)
    town[:4] = "Hamlet"
    table = visits.assign(mrn=PERSON + 987_000, who=NAMES, town=town)
    table.loc[7, "x1"] = 99999
    table.to_csv("t.csv", index=False)
    cli("fit", "t.csv", *ROLES, "--method", "plain", "--out", "m")
    X = table.drop(columns=["diagnosis", "site"]).set_axis(NAMES)
    y = table.diagnosis.to_numpy()
    picked = make_pipeline(make_column_transformer(("passthrough", ["x0"])), LogisticRegression())
    with pytest.warns(UserWarning, match="99999"):
        models = [wmmd.InvariantClassifier("plain", estimator=e).fit(X, y) for e in (None, picked)]
    for stored in everything_in(tmp_path / "m"), *map(pickle.dumps, models):
        assert b"City" in stored
        assert not any(word in stored for word in (b"Family", b"Hamlet", b"987119"))


def test_a_sheet_and_a_gallery_name_nobody_and_still_find_their_rows(cli, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    table = pd.DataFrame({"name": [f"Family{k}" for k in range(300)], "y": y, "secret": "Quux"})
    table = table.assign(mrn=900_000 + np.arange(300), grade=rng.integers(3, size=300) + y)
    table.assign(y=table.y.mask(table.index < 5)).to_csv("t.csv", index=False)
    cli("label", "t.csv", "--label", "y", "--unit", "mrn", "--ignore", "secret", "--out", "lab")
    assert not any(
        word in everything_in(tmp_path / "lab") for word in (b"Family", b"Quux", b",900")
    )
    sheet = pd.read_csv("lab/answers.csv")
    assert list(sheet) == ["wmmd_row", "wmmd_class", "your_answer", "grade", "wmmd_key_2"]
    assert all(f">{row}<" in (tmp_path / "lab/rows.html").read_text() for row in sheet.wmmd_row)
    sheet.assign(your_answer=table.name[sheet.wmmd_row - 1].array).to_csv("a.csv", index=False)
    found = with_answers(table[::-1].astype("string"), tmp_path / "a.csv", "said").query(
        "said != ''"
    )
    assert len(found) == 30 and (found.said == found.name).all()
    assert "Family" not in wmmd.rows_to_label(table[["name", "grade"]], y)._repr_html_()


def test_a_sheet_of_the_first_format_still_opens(tmp_path):
    (tmp_path / "a.csv").write_text(
        "wmmd_row,wmmd_class,your_answer,text,shop,wmmd_key_1\n"
        "3,good,phone,Fine.,south,k434ebbd075f79240\n2,bad,food,Awful.,north,k9d1b5c2ed38630c3\n"
    )
    table = pd.DataFrame(
        {"text": ["Fine.", "Awful.", "Fine."], "shop": ["north", "north", "south"]}
    )
    assert with_answers(table, tmp_path / "a.csv", "topic").topic.tolist() == ["", "food", "phone"]


def test_pictures_go_by_their_row_and_their_copies_stay_together(cli, tmp_path):
    rng, files = np.random.default_rng(0), [f"Family{k}_1961-03-02.png" for k in range(120)]
    for k, name in enumerate(files[:80]):
        Image.fromarray(rng.integers(255, size=(16, 16, 3), dtype="uint8")).save(name)
        shutil.copy(name, files[80 + k % 40])
    k = np.r_[:80, 40:80]
    pd.DataFrame({"path": files, "diagnosis": k % 2, "site": k // 2 % 2}).to_csv(
        "t.csv", index=False
    )
    small = "--image", "path", "--encoder", "resnet18.a1_in1k", "--size", 32
    printed = cli("label", "t.csv", *ROLES[:2], *small, "--out", "lab")
    assert "copies of others (40)" in printed
    sheet = pd.read_csv("lab/answers.csv")
    sheet.assign(your_answer=sheet.wmmd_row % 2).to_csv("lab/answers.csv", index=False)
    command = shlex.split(printed.partition("answers: wmmd ")[2])
    cli(*command, "--method", "plain", "--folds", 2)
    assert "90 rows have no " in (tmp_path / "model/metrics.json").read_text()
    assert ". Row " in (tmp_path / "model/report.html").read_text(encoding="utf-8")
    assert b"Family" not in everything_in(tmp_path / "model") + everything_in(tmp_path / "lab")
