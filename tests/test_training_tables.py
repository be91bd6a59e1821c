"""What a training table can hide: sentinels, identifiers, copies of the label and spellings."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wmmd

pytestmark = pytest.mark.usefixtures("brief")


@pytest.fixture
def fit(cli, tmp_path):
    """Fit a table on the command line, and give the model and what was printed."""

    def run(table, *flags):
        table.to_csv(tmp_path / "t.csv", index=False)
        roles = "--label", "diagnosis", "--aux", "site", "--method", "reweighted"
        out = "--out", tmp_path / "m", "--overwrite"
        printed = cli("fit", tmp_path / "t.csv", *roles, *out, *flags)
        return wmmd.load(tmp_path / "m"), printed

    return run


@pytest.mark.parametrize("sentinel", [99999, -9999])
@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray])
@pytest.mark.grid(3)
def test_a_sentinel_does_not_erase_a_feature(patients, sentinel, form):
    clean = patients[["marker"]]
    spoilt = clean.mask(clean.index.to_frame().to_numpy() == 7, sentinel)
    model = wmmd.InvariantClassifier("plain")
    expected = model.fit(form(clean), patients.diagnosis).score(form(clean), patients.diagnosis)
    with pytest.warns(UserWarning, match=f"such as {sentinel} in column"):
        model.fit(form(spoilt), patients.diagnosis)
    assert expected > 0.8 and model.score(form(clean), patients.diagnosis) > expected - 0.01


def test_measurements_are_told_from_identifiers(fit, patients):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "body_mass_index": rng.integers(15, 50, 300),
            "lipid": rng.integers(100, 300, 300),
            "crp": ["<5" if value < 5 else value for value in rng.exponential(20, 300).round(1)],
            "patient_id": rng.permutation(300) + 1000,
            "Unnamed: 0": range(300),
        }
    ).astype("string")
    columns = fit(table.join(patients[["diagnosis", "site"]]))[0].featuriser_.columns
    assert [column.name for column in columns] == ["body_mass_index", "lipid", "crp"]
    assert {column.kind for column in columns} == {"number"}
    assert not columns[2].has_gaps and columns[2].low == 4.5


def test_keep_overrules_the_guess(fit, patients):
    table = patients.assign(case_number=range(1000))
    assert "case_number" not in fit(table)[0].feature_names_in_
    assert "case_number" in fit(table, "--keep", "Case_Number")[0].feature_names_in_


def test_equal_copies_of_a_column_are_one(fit, patients):
    model, printed = fit(pd.concat([patients, patients[["site", "marker"]]], axis=1))
    assert list(model.feature_names_in_) == ["marker", "reading", "ward"]
    assert "warning" not in printed


def test_one_class_against_the_rest(fit, patients, tmp_path):
    three = patients.diagnosis.mask(
        (patients.diagnosis == "well") & (patients.ward == "east"), "?!"
    )
    model, _ = fit(patients.assign(diagnosis=three), "--positive", "ILL")
    assert sorted(model.classes_) == ["ill", "not ill"]
    assert (model.predict(patients) == "ill").mean() == pytest.approx(0.4, abs=0.1)
    assert "not ill" in (tmp_path / "m/metrics.json").read_text()


def test_labels_and_aux_have_one_spelling(patients):
    y, aux = (patients.diagnosis == "ill").astype(int), (patients.site == "city").astype(int)
    X, odd = patients[["marker", "reading"]], patients.index % 3 == 0
    clean = wmmd.InvariantClassifier("reweighted").fit(X, y.astype(str), aux.astype(str))
    mixed = wmmd.InvariantClassifier("reweighted").fit(
        X,
        y.astype(str).mask(odd, y.astype(bool).astype(str)),
        aux.astype(str).mask(odd, aux.astype(float).astype(str)),
    )
    assert "is read as '0'" in " ".join(mixed.notes_)
    assert mixed.classes_.tolist() == ["0", "1"]
    np.testing.assert_array_equal(mixed.predict_proba(X), clean.predict_proba(X))


def test_the_weights_and_the_test_read_spellings_too(patients):
    y, aux = patients.diagnosis, (patients.site == "city").astype(int)
    mixed = aux.astype(str).mask(patients.index % 3 == 0, aux.astype(float).astype(str))
    assert wmmd.balance_weights(y, mixed).equal(wmmd.balance_weights(y, aux))
    assert wmmd.invariance_test(patients.marker, y, mixed) == wmmd.invariance_test(
        patients.marker, y, aux
    )


@pytest.mark.parametrize("offset", [0, 100])
def test_validation_rows_behind_a_transformer(patients, offset):
    X, y, aux = (
        offset + patients[["marker", "reading"]].to_numpy(),
        patients.diagnosis,
        patients.site,
    )
    pipeline = make_pipeline(StandardScaler(), wmmd.InvariantClassifier("reweighted"))
    apart = {"aux": aux[:700], "validation": (X[700:], y[700:], aux[700:])}
    with pytest.raises(ValueError, match="A Pipeline does not transform"):
        pipeline.fit(X[:700], y[:700], **{f"invariantclassifier__{k}": v for k, v in apart.items()})

    mask = np.arange(1000) >= 700
    pipeline.fit(X, y, invariantclassifier__aux=aux, invariantclassifier__validation=mask)
    Z = pipeline[0].transform(X)
    by_hand = wmmd.InvariantClassifier("reweighted")
    by_hand.fit(Z[:700], y[:700], aux[:700], (Z[700:], y[700:], aux[700:]))
    np.testing.assert_array_equal(pipeline.predict_proba(X), by_hand.predict_proba(Z))


def test_a_table_much_wider_than_it_is_long():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    site = np.where(rng.random(600) < np.repeat([0.85, 0.15], 300), y, 1 - y)
    X = rng.normal(size=(600, 5000))
    X[:, :100] += y[:, None]
    X[:, 100:300] += site[:, None]
    model = wmmd.InvariantClassifier().fit(X[:300], y[:300], site[:300])
    assert model.score(X[300:], y[300:]) > 0.9


def test_units_must_cover_the_validation_rows_too(patients):
    given = patients[["marker"]], patients.diagnosis, patients.site
    with pytest.raises(ValueError, match="2000 rows, .* and 1000 units"):
        wmmd.InvariantClassifier("plain").fit(*given, validation=given, units=range(1000))


def test_a_text_column_in_python_takes_the_decimal_mark_that_its_frame_proves(patients):
    numbers = pd.DataFrame({"dose": (20 + patients.marker).round(3), "weight": patients.reading})
    text = pd.DataFrame({"dose": numbers.dose.map("{:.3f}".format), "weight": patients.reading})
    text = text.astype(str).apply(lambda column: column.str.replace(".", ","))
    models = [wmmd.InvariantClassifier("plain").fit(X, patients.diagnosis) for X in (numbers, text)]
    assert models[1].featuriser_.columns[0].median == pytest.approx(numbers.dose.median())
    np.testing.assert_allclose(*(model.predict_proba(numbers) for model in models), atol=1e-6)
