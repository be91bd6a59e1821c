"""What has names is matched by name, and a name comes back as it was given."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import wmmd
from wmmd._inputs.tables import read_table, write_table

pytestmark = pytest.mark.usefixtures("brief")
NUMBERS = ["marker", "reading"]


@pytest.mark.parametrize(
    "classes, prior",
    [
        (["ill", "well"], pd.Series({"well": 0.9, "ill": 0.1})),
        (["ill", "well"], pd.Series([0.1, 0.9])),
        ([0, 1], pd.Series({1: 0.9, 0: 0.1})),
        ([False, True], pd.Series({True: 9, False: 1})),
    ],
)
def test_class_shares_in_a_series(patients, classes, prior):
    y = np.where(patients.diagnosis == "ill", *classes)
    model = wmmd.InvariantClassifier("plain", class_prior=prior).fit(patients[NUMBERS], y)
    np.testing.assert_allclose(model.class_prior_, [0.1, 0.9])
    with pytest.raises(ValueError, match="class_prior must be"):
        model.set_params(class_prior=pd.Series({"a": 1, "b": 9})).fit(patients[NUMBERS], y)


@pytest.mark.parametrize("table", [pl.from_pandas, pa.Table.from_pandas, pd.DataFrame])
@pytest.mark.parametrize(
    "options",
    [{}, {"estimator": LogisticRegression()}, {"encoder": torch.nn.Identity()}],
    ids=["ours", "estimator", "encoder"],
)
@pytest.mark.grid(5)
def test_a_frame_of_any_library_in_any_order(patients, table, options):
    given = table(patients)
    X = table(patients[NUMBERS])
    ours, theirs = (wmmd.InvariantClassifier("reweighted", **options) for _ in range(2))
    held = np.arange(1000) % 5 == 0
    ours.fit(patients[NUMBERS], patients.diagnosis, patients.site, held)
    theirs.fit(X, given["diagnosis"], given["site"], held)
    found = theirs.predict_proba(table(patients[NUMBERS[::-1]]))
    np.testing.assert_allclose(found, ours.predict_proba(patients[NUMBERS]), atol=1e-6)
    with pytest.raises(ValueError, match="marker"):
        theirs.predict(table(patients[NUMBERS].rename(columns={"marker": "other"})))


@pytest.mark.parametrize("lazy", [pl.LazyFrame, dd.from_pandas])
@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_a_lazy_frame_in_any_order(patients, lazy, estimator):
    def fitted(table):
        train, held = patients[:800], patients[800:]
        validation = table(held[NUMBERS[::-1]]), held.diagnosis, held.site
        model = wmmd.InvariantClassifier("reweighted", estimator=estimator)
        return model.fit(table(train[NUMBERS]), train.diagnosis, train.site, validation)

    found = fitted(lazy).predict_proba(lazy(patients[NUMBERS[::-1]]))
    expected = fitted(pd.DataFrame).predict_proba(patients[NUMBERS])
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_scores_in_reversed_columns(patients):
    ill = 1 / (1 + np.exp(-patients.marker))
    scores = pd.DataFrame(np.c_[ill, 1 - ill], columns=["ill", "well"])
    found, expected = (
        wmmd.audit(frame, patients.diagnosis, patients.site)
        for frame in (scores[["well", "ill"]], scores)
    )
    pd.testing.assert_frame_equal(found.cells, expected.cells)


@pytest.mark.parametrize("encoder", [None, torch.nn.Identity()])
def test_arrays_that_run_backwards_in_memory(patients, encoder):
    """NumPy reverses an axis with a negative stride, which torch doesn't take."""
    given = patients[NUMBERS], (patients.diagnosis == "ill") * 1, patients.site, [0.3, 0.7]
    views = [np.flip(np.array(values)) for values in given]
    logits = torch.linspace(-1, 1, 2000).view(-1, 2)

    def results(X, y, aux, prior):
        model = wmmd.InvariantClassifier("reweighted", encoder=encoder, class_prior=prior)
        return model.fit(X, y, aux).predict_proba(X), wmmd.InvariantLoss(y, aux)(logits, y, aux)

    torch.testing.assert_close(results(*views), results(*(view.copy() for view in views)))


def test_a_polars_pipeline_gets_polars(patients):
    doubled = FunctionTransformer(lambda frame: frame.with_columns(pl.col("marker") * 2))
    one_hot = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    model = wmmd.InvariantClassifier(
        estimator=make_pipeline(doubled, one_hot, LogisticRegression())
    )
    X = pl.from_pandas(patients[["marker", "ward"]])
    assert model.fit(X, patients.diagnosis, patients.site).score(X, patients.diagnosis) > 0.8


def test_a_saved_encoder_remembers_its_columns(patients, tmp_path):
    model = wmmd.InvariantClassifier("plain", encoder=torch.nn.Identity())
    model.fit(patients[NUMBERS], patients.diagnosis).save(tmp_path)
    found = wmmd.load(tmp_path, encoder=torch.nn.Identity()).predict(patients[NUMBERS[::-1]])
    assert (found == model.predict(patients[NUMBERS])).all()


def test_validation_aux_in_another_order(patients):
    def fitted(names):
        a, b = patients[:700], patients[700:]
        validation = b[NUMBERS], b.diagnosis, b[names]
        model = wmmd.InvariantClassifier("reweighted")
        return model.fit(a[NUMBERS], a.diagnosis, a[["site", "ward"]], validation)

    first, second = fitted(["site", "ward"]), fitted(["ward", "site"])
    pd.testing.assert_frame_equal(first.candidates_, second.candidates_)


@pytest.fixture
def genes(patients):
    rng = np.random.default_rng(0)
    gene = np.where(patients.diagnosis == "ill", "aa", rng.choice(["AA", "Aa"], 1000))
    return patients[["diagnosis", "site"]].assign(gene=gene, noise=rng.normal(size=1000))


def test_case_is_kept_in_python(genes):
    X = genes[["gene", "noise"]]
    with pytest.warns(UserWarning, match="(?s)differ only in case.*'gene'"):
        model = wmmd.InvariantClassifier("reweighted").fit(X, genes.diagnosis, genes.site)
    assert model.score(X.assign(gene=" " + X.gene), genes.diagnosis) == 1


def test_case_is_merged_in_a_file_unless_kept(genes, cli, tmp_path):
    genes.assign(gene=genes.gene.mask(genes.index % 3 == 0, "B")).to_csv(
        tmp_path / "t.csv", index=False
    )
    fit = "fit", tmp_path / "t.csv", "--label", "diagnosis", "--aux", "site", "--method", "plain"
    assert "--keep gene" in cli(*fit, "--out", tmp_path / "merged")
    cli(*fit, "--keep", "gene", "--out", tmp_path / "kept")
    merged, kept = (
        wmmd.load(tmp_path / name).featuriser_.columns[0] for name in ("merged", "kept")
    )
    assert merged.categories == ["aa", "B"] and sorted(kept.categories) == ["AA", "Aa", "B", "aa"]


@pytest.mark.parametrize("flag", ["--unit", "--split", "--image", "--text"])
def test_a_flag_for_one_column_refuses_a_second(flag, capsys):
    from wmmd.cli import main

    with pytest.raises(SystemExit):
        main(["fit", "t.csv", "--aux", "site", flag, "a", flag, "b", "--label", "a", "--out", "m"])
    assert flag in capsys.readouterr().err.splitlines()[-1]


def test_text_that_was_defused_reads_back(tmp_path):
    texts = ["+ve", "-ve", "=1+1", "@home", "'+ve", "''=x", "'tis", "-", "-1.5", "'-1"]
    write_table(pd.DataFrame({"=name": texts}), tmp_path / "t.csv")
    assert "\n'=1+1\n" in (tmp_path / "t.csv").read_text()
    assert read_table(tmp_path / "t.csv")["=name"].tolist() == texts


def test_a_frame_with_other_names_is_not_read_by_position():
    rng = np.random.default_rng(0)
    y, aux = rng.integers(0, 2, (2, 300))
    X = pd.DataFrame({2019: y + rng.normal(size=300), 2020: rng.normal(size=300)})
    model = wmmd.InvariantClassifier().fit(X, y, aux=aux)
    assert np.array_equal(model.predict_proba(X.to_numpy()), model.predict_proba(X[[2020, 2019]]))
    with pytest.raises(ValueError, match=r"2019.*X\.to_numpy\(\)"):
        model.predict(X.set_axis([2021, 2022], axis=1))
