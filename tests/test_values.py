"""No number is made up: each entry is the number that a person would read, or it is none."""

import numpy as np
import pandas as pd
import pytest

import wmmd
from wmmd._inputs.columns import Column, Entries

pytestmark = pytest.mark.usefixtures("brief")


@pytest.mark.parametrize(
    "entries, expected",
    [
        (["5'11", "6'0", "5'9"], None),
        (["5'11\"", "6'", "5’9"], None),
        (["120 80", "140 100", "160 110"], None),
        (["120/80", "140/100"], None),
        (["1$2", "3%4"], None),
        (["1'200", "12 000", "1 234 567.5"], [1200, 12000, 1234567.5]),
        (["6.5%", "6.5", "7.1"], [6.5, 6.5, 7.1]),
        (["6.5%", "7 %", "6.1"], [6.5, 7, 6.1]),
        (["65%", "0.7", "0.2"], [0.65, 0.7, 0.2]),
        (["6.5%", "0", "50%"], [0.065, 0, 0.5]),
        (["(43.4+0j)", "(-2-1e-07j)", "0j", "1e-05j"], [43.4, -2, 0, 0]),
    ],
)
def test_what_a_column_holds(entries, expected):
    read = Entries.of(pd.Series(entries))
    assert (read.values.tolist() if read.names is None else None) == expected


def test_a_truly_complex_number_is_refused():
    assert Entries.of(pd.Series([3 + 0j, 4 + 1e-9j])).values.tolist() == [3, 4]
    with pytest.raises(ValueError, match="row 1: .* is a complex number"):
        Entries.of(pd.Series([3 + 0j, 4 + 2j]))


def test_new_percentages_take_the_scale_of_training():
    plain, signed = pd.Series(["5.5", "6.5", "8"]), pd.Series(["5.5%", "6.5%", "8%"])
    assert Column.of("HbA1c", Entries.of(plain)).read(signed).values.tolist() == [5.5, 6.5, 8]
    assert Column.of("HbA1c", Entries.of(signed)).read(signed).values.tolist() == [
        0.055,
        0.065,
        0.08,
    ]


def test_a_dash_is_a_group(read, patients):
    table = patients.assign(site=np.resize(["+", "-", "+/-", "?"], 1000))
    (data,) = read(table)[0].each
    assert sorted(data.group_names) == ["+", "+/-", "-"] and (data.aux < 0).sum() == 250


@pytest.fixture(scope="module")
def births():
    rng = np.random.default_rng(0)
    born = pd.Series(
        pd.Timestamp("1935-01-01") + pd.to_timedelta(rng.integers(22000, size=600), "D")
    )
    return born, rng.normal(born.dt.year, 6) < 1965


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d-%b-%y"])
@pytest.mark.grid(2)
def test_dates_are_numbers_however_they_are_written(births, form, tmp_path):
    born, y = births
    typed, written = born.to_frame("born"), born.dt.strftime(form).to_frame("born")
    expected = wmmd.InvariantClassifier("plain").fit(typed, y)
    wmmd.InvariantClassifier("plain").fit(written, y).save(tmp_path)
    model = wmmd.load(tmp_path)
    assert model.score(typed, y) > 0.85 and model.featuriser_.columns[0].categories is None
    doubtful = born.dt.day <= 12  # these take the order of training
    for rows in written, written[doubtful], written[doubtful][:1]:
        np.testing.assert_allclose(
            model.predict_proba(rows), expected.predict_proba(typed)[rows.index]
        )


def test_the_order_of_day_and_month_is_asked_when_nothing_settles_it(cli, read, patients, tmp_path):
    days = pd.Series(pd.to_datetime([f"2020-{1 + k % 12}-{1 + k % 11}" for k in range(1000)]))
    table = patients.assign(seen=days.dt.strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match="--date-order dmy"):
        read(table)
    with pytest.raises(ValueError, match="pandas.to_datetime"):
        wmmd.InvariantClassifier("plain").fit(table[["seen"]], table.diagnosis)
    assert read(table.assign(left="25/12/2021"))[0].reading.date_order == "dmy"

    model = wmmd.InvariantClassifier("plain").fit(days.to_frame("seen"), patients.diagnosis)
    model.save(tmp_path / "m")
    predict = "predict", tmp_path / "m", tmp_path / "t.csv", "--out", tmp_path / "p.csv"
    table.to_csv(tmp_path / "t.csv", index=False)
    assert "--date-order" in cli(*predict, status=1)
    cli(*predict, "--date-order", "dmy")
    expected = model.predict_proba(days.to_frame("seen"))[:, 0]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["p_ill"], expected, rtol=1e-6)


def test_a_wide_table_gets_a_screen_of_notes(tmp_path, capsys):
    from wmmd.cli import main

    rng = np.random.default_rng(0)
    shares = rng.lognormal(0, 3, (300, 300)) * (rng.random((300, 300)) < 0.2)
    table = pd.DataFrame(shares).add_prefix("species ").assign(y=np.arange(300) % 2, site="A")
    table.assign(site=np.arange(300) // 150).to_csv(tmp_path / "t.csv", index=False)
    roles = ["--label", "y", "--aux", "site", "--method", "plain"]
    assert main(["fit", str(tmp_path / "t.csv"), *roles, "--out", str(tmp_path / "m")]) == 0
    assert len("".join(capsys.readouterr()).splitlines()) < 50
