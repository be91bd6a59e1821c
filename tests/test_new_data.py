"""A model meets an export that is not its training file. It reads it rightly, warns or refuses."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import wmmd
from wmmd._inputs.featurisers import TableFeaturiser

pytestmark = pytest.mark.usefixtures("brief")


@pytest.fixture(scope="module")
def X(patients):
    rng, ill = np.random.default_rng(1), patients.diagnosis == "ill"
    return pd.DataFrame(
        {
            "sex": np.where(rng.random(1000) < 0.3 + 0.4 * ill, "male", "female"),
            "smokes": rng.random(1000) < 0.3 + 0.4 * ill,
            "stage": pd.Categorical(rng.integers(1, 3, 1000) + ill),
            "dose": (rng.uniform(1, 2, 1000) + 0.3 * ill).round(3),
            "cost": rng.integers(1000, 5000, 1000) + 1000 * ill,
        }
    )


@pytest.fixture(scope="module")
def folder(X, patients, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    wmmd.InvariantClassifier("plain").fit(X, patients.diagnosis, patients.site).save(path)
    return path


@pytest.fixture
def model(folder):
    return wmmd.load(folder)


@pytest.fixture
def predict(cli, folder, tmp_path):
    """Predict from the text of a table, and give P(ill) and what was printed."""

    def run(text, *flags, status=0):
        table, out = tmp_path / "new.csv", tmp_path / "p.csv"
        table.write_text(text)
        printed = cli("predict", folder, table, "--out", out, "--overwrite", *flags, status=status)
        return pd.read_csv(out)["p_ill"] if out.exists() else None, printed

    return run


SAME = {
    "shuffled columns": lambda X: X[X.columns[::-1]].rename(columns=str.upper),
    "floats for codes": lambda X: X.astype({"stage": float, "smokes": float}),
    "TRUE for 1": lambda X: X.assign(smokes=X.smokes.map({True: "TRUE", False: "FALSE"})),
    "leading zeros": lambda X: X.assign(stage="0" + X.stage.astype(str)),
    "case and space": lambda X: X.assign(sex=" " + X.sex.str.upper()),
    "decimal commas": lambda X: X.assign(dose=X.dose.map("{:.3f}".format).str.replace(".", ",")),
    "thousands commas": lambda X: X.assign(cost=X.cost.map("{:,}".format)),
    "thousands points": lambda X: X.assign(cost=X.cost.map("{:,}".format).str.replace(",", ".")),
    "a column twice": lambda X: pd.concat([X, X.dose], axis=1),
}


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
@pytest.mark.grid(9)
def test_another_spelling_gives_the_same_answer(X, model, predict, change):
    expected = model.predict_proba(X)[:, 0]
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(model.predict_proba(change(X))[:, 0], expected, atol=1e-6)
    found, printed = predict(change(X).to_csv(index=False))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "warning" not in printed


def test_one_row_is_enough_to_settle_the_decimal_mark(X, model, predict):
    found, _ = predict('sex;smokes;stage;dose;cost\nmale;1;2;"1,234";"1,234"\n')
    row = X[:1].assign(sex="male", smokes=True, stage=2, dose=1.234, cost=1234)
    np.testing.assert_allclose(found, model.predict_proba(row)[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    "column, value, count, said",
    [
        ("sex", "other", 10, "have a category .* such as 'other'"),
        ("sex", None, 10, "are empty, where training had none"),
        ("dose", np.nan, 10, "are empty"),
        ("dose", np.nan, 999, "are empty"),
        ("dose", 999.0, 1, "are far outside .* such as 999"),
        ("dose", "pending", 1, "are not numbers .* such as 'pending'"),
    ],
)
def test_odd_cells_are_reported(X, model, predict, column, value, count, said):
    entries = X[column].astype(object).mask(X.index < count, value).infer_objects()
    new = X.assign(**{column: entries})
    with pytest.warns(UserWarning, match=f"column '{column}': {count} of 1,000 rows {said}"):
        model.predict(new)
    assert f"column '{column}': {count} of 1,000 rows" in predict(new.to_csv(index=False))[1]


def test_odd_cells_that_chance_explains_are_only_logged(X, model, caplog):
    with warnings.catch_warnings(action="error"), caplog.at_level("INFO", "wmmd"):
        model.predict(X.assign(dose=X.dose.mask(X.index < 2)))
    assert "column 'dose': 2 of 1,000 rows are empty" in caplog.text


UNUSABLE = {
    "sex": lambda X: X.sex.str[0].str.upper(),
    "stage": lambda X: X.stage.astype(int) + 10,
    "cost": lambda X: np.where(X.cost > 3000, "high", "low"),
}


@pytest.mark.parametrize("column", UNUSABLE)
def test_an_unusable_column_is_refused_unless_allowed(X, model, predict, column):
    new = X.assign(**{column: UNUSABLE[column]})
    with pytest.raises(ValueError, match=f"(?s)column '{column}'.*allow_mismatch"):
        model.predict(new)
    with pytest.warns(UserWarning, match=f"column '{column}'"):
        assert len(model.set_params(allow_mismatch=True).predict(new)) == 1000
    found, printed = predict(new.to_csv(index=False), status=1)
    assert found is None and "--allow-mismatch" in printed
    found, printed = predict(new.to_csv(index=False), "--allow-mismatch")
    assert len(found) == 1000 and f"column '{column}'" in printed


def test_columns_are_matched_whatever_the_type_of_their_names(X, patients):
    numbered = X.set_axis([10, 20, 30, 40, 50], axis=1)
    model = wmmd.InvariantClassifier("plain").fit(numbered, patients.diagnosis, patients.site)
    backwards = numbered[numbered.columns[::-1]]
    for new in (backwards, pd.read_csv(io.StringIO(backwards.to_csv(index=False)))):
        np.testing.assert_allclose(model.predict_proba(new), model.predict_proba(numbered))


def test_an_array_is_held_to_its_range_too(X, patients, tmp_path):
    array = X[["dose", "cost"]].to_numpy()
    wmmd.InvariantClassifier("plain").fit(array, patients.diagnosis, patients.site).save(tmp_path)
    with pytest.warns(UserWarning, match="column '0': 1,000 of 1,000 rows are far outside"):
        wmmd.load(tmp_path).predict(array[:, ::-1])


def test_a_pipeline_that_ignores_unknown_categories_is_watched(X, patients):
    one_hot = OneHotEncoder(handle_unknown="ignore"), ["sex", "stage"]
    steps = make_column_transformer(one_hot, remainder=StandardScaler()), LogisticRegression()
    model = wmmd.InvariantClassifier(estimator=make_pipeline(*steps))
    expected = model.fit(X, patients.diagnosis, patients.site).predict_proba(X)
    respelt = X.assign(sex=X.sex.str.upper(), stage=X.stage.astype(float).astype(str))
    np.testing.assert_array_equal(model.predict_proba(respelt), expected)
    assert respelt.sex.str.isupper().all()
    for column in ("sex", "stage", "cost"):
        with pytest.raises(ValueError, match=f"column '{column}'"):
            model.predict(X.assign(**{column: UNUSABLE[column]}))


@pytest.mark.parametrize(
    "form",
    [
        lambda days: days.strftime("%Y-%m"),
        lambda days: days.strftime("%b %y"),
        lambda days: days.year,
        lambda days: days.to_julian_date(),
        lambda days: days.to_period("Q").astype(str),
    ],
)
def test_later_dates_get_a_warning(X, patients, form):
    old, new = (pd.date_range(start, periods=1000) for start in ("2021-01-01", "2027-01-01"))
    model = wmmd.InvariantClassifier("plain")
    model.fit(X.assign(seen=form(old)), patients.diagnosis, patients.site)
    with pytest.warns(UserWarning, match="column 'seen'"):
        assert len(model.predict(X.assign(seen=form(new)))) == 1000


@pytest.mark.parametrize("width, rows", [(5, 1), (5, 3000), (300, 200)])
@pytest.mark.grid(1)
def test_rows_like_the_training_rows_seldom_get_a_warning(width, rows):
    rng = np.random.default_rng(0)

    def drawn(rows):
        values = rng.standard_t(3, (rows, width))
        return pd.DataFrame(values).mask(rng.random(values.shape) < 0.004)

    tables = (TableFeaturiser.from_frame(drawn(250)) for _ in range(100))
    assert sum(bool(table.check(table.validate(drawn(rows)))) for table in tables) <= 5


def test_a_column_that_is_not_read_is_not_held_to_training(X, patients):
    picked = make_column_transformer((StandardScaler(), ["dose", "cost"]))
    model = wmmd.InvariantClassifier(estimator=make_pipeline(picked, LogisticRegression()))
    expected = model.fit(X, patients.diagnosis, patients.site).predict_proba(X)
    recoded = X.assign(sex=UNUSABLE["sex"], stage=UNUSABLE["stage"], smokes="?", extra=1)
    for new in (recoded, X[["cost", "dose"]]):
        with warnings.catch_warnings(action="error"):
            np.testing.assert_array_equal(model.predict_proba(new), expected)
    with pytest.raises(ValueError, match=r"lacks the columns \['dose'\]"):
        model.predict(X.drop(columns="dose"))


def test_empty_texts_are_counted(patients):
    y, aux = patients.diagnosis[:80], patients.site[:80]
    notes = pd.Series([f"The patient is {label}." for label in y])
    long = "This form is private. " * 80 + notes
    model = wmmd.InvariantClassifier("plain", encoder="sentence-transformers/all-MiniLM-L6-v2")
    with pytest.warns(UserWarning, match="2 of 80 training texts are empty"):
        model.fit(notes.mask(notes.index < 2), y, aux)
    assert "2 of 80 training texts are empty." in model.notes_
    with pytest.warns(UserWarning, match="9 of 12 rows are empty"):
        model.predict([*long[:3], *[" "] * 9])
    with warnings.catch_warnings(action="error"):
        model.predict(["", *notes[:40], *long[:3]])
