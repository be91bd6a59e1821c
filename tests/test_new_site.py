"""At a new site, a model warns, can be checked on a few labelled rows, and adapts to them."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

import wmmd
from wmmd._estimators.sites import summarise_sites
from wmmd._inputs.labels import prepare_labels
from wmmd.datasets import brain_table

pytestmark = pytest.mark.usefixtures("brief")
MEASURES = [f"measure_{k}" for k in range(12)]


def brains(seed):
    """Three known sites, and a fourth whose scanner also makes brains look older."""
    table = brain_table(1600, seed=seed).assign(old=lambda t: np.where(t.age > 55, "yes", "no"))
    is_new = table.site == "site 4"
    table.loc[is_new, MEASURES] += 0.8 * np.random.default_rng(0).normal(size=12)
    return table[~is_new], table[is_new]


@pytest.fixture(scope="module")
def known():
    return brains(0)[0]


@pytest.fixture(scope="module")
def later():
    return brains(1)[0]


@pytest.fixture(scope="module")
def new():
    return brains(1)[1]


def said(model, X):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.predict(X)
    return " ".join(str(one.message) for one in caught)


def fitted(known, label="old", **options):
    is_quantity = "age" in np.ravel(label)
    model = (wmmd.InvariantRegressor if is_quantity else wmmd.InvariantClassifier)(**options)
    return model.fit(known[MEASURES], known[label], known.site)


def linear(width):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Linear(12, width)


MODELS = {
    "classes": {},
    "quantity": {"label": "age"},
    "own classifier": {"estimator": LogisticRegression()},
    "own regressor": {"label": "age", "estimator": Ridge()},
    "module": {"encoder": torch.nn.Identity()},
    "fine-tune": {"encoder": linear(12), "finetune": True, "epochs": 2},
}


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_every_model_notices_and_adapts(known, later, new, options):
    model, label = fitted(known, **options), options.get("label", "old")
    assert "look like a new site" in said(model, new[MEASURES][:25])
    batches = [rows for _, rows in later.groupby("site")] + [later, later[later.old == "yes"]]
    assert {said(model, rows[MEASURES][:n]) for rows in batches for n in (25, 999)} == {""}

    before = pickle.dumps(model._state())
    adapted = pickle.loads(pickle.dumps(model.adapt(new[MEASURES][:60], new[label][:60])))
    assert pickle.dumps(model._state()[0]) == pickle.dumps(pickle.loads(before)[0])
    X, y = new[MEASURES][60:], new[label][60:]
    assert "new site" not in said(adapted, X) and "new site" in said(adapted, later[MEASURES])
    if label == "age":
        old, ours = (abs(own.predict(X) - y).mean() for own in (model, adapted))
    else:
        old, ours = (
            ((own.predict_proba(X)[:, 1] - (y == "yes")) ** 2).mean() for own in (model, adapted)
        )
        assert (
            (adapted.predict_proba(X)[:, 1] > adapted.threshold_) == (adapted.predict(X) == "yes")
        ).all()
    assert ours < 1.02 * old


def test_a_tuned_encoder_is_summarised_on_rows_that_it_never_saw(known, later):
    model = fitted(known, method="plain", encoder=linear(3), finetune=True, learning_rate=0.05)
    assert model.n_features_in_ == 9 and abs(model._sites.sizes.sum() - len(known) / 3) < 5
    assert {said(model, rows[MEASURES]) for _, rows in later.groupby("site")} == {""}


def test_pictures_from_a_new_camera(tmp_path):
    rng = np.random.default_rng(0)

    def pictures(n, cast):
        y = np.arange(n) % 2
        pixels = rng.normal(120 + 20 * y[:, None, None, None] + np.array(cast), 25, (n, 4, 4, 3))
        return [Image.fromarray(own.clip(0, 255).astype(np.uint8)) for own in pixels], y

    (first, y), (second, _) = pictures(100, [8, 0, 0]), pictures(100, [0, 8, 0])
    model = wmmd.InvariantClassifier(encoder=torch.nn.Flatten(), image_size=4)
    model.fit(first + second, np.r_[y, y], [0] * 100 + [1] * 100)
    assert said(model, pictures(25, [8, 0, 0])[0]) == ""
    assert "new site" in said(model, pictures(25, [-10, -10, 20])[0])
    assert "new site" not in said(
        model.adapt(*pictures(40, [-10, -10, 20])), pictures(25, [-10, -10, 20])[0]
    )


def test_what_one_site_always_lacks_is_no_news(known, later):
    def as_recorded(rows):
        X, at = rows[MEASURES].copy(), rows.site == "site 1"
        return X.assign(lab=X.measure_0.mask(at) ** 2, level=(200 + X.measure_1**2).mask(at, 0))

    model = wmmd.InvariantClassifier().fit(as_recorded(known), known.old, known.site)
    X = as_recorded(later)
    assert said(model, X[later.site == "site 1"]) == ""
    assert "column 'level'" in said(model, X.assign(level=X.level / 40))
    assert "column 'measure_3'" in said(model, X := X.assign(measure_3=np.nan))
    with pytest.warns(UserWarning, match="column 'measure_3'"):
        adapted = model.adapt(X[:100], later.old[:100])
    assert said(adapted, X[100:]) == ""


def test_a_later_date_or_an_unread_column_is_no_new_site(known, later):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(known)), "D")
    model = wmmd.InvariantClassifier().fit(known[MEASURES].assign(seen=days), known.old, known.site)
    assert said(model, later[MEASURES][:100].assign(seen=days[-100:])) == ""

    pipeline = make_pipeline(
        make_column_transformer(("passthrough", MEASURES)), LogisticRegression()
    )
    model = wmmd.InvariantClassifier(estimator=pipeline)
    model.fit(known[MEASURES].assign(batch=np.linspace(0, 1, len(known))), known.old, known.site)
    assert said(model, later[MEASURES].assign(batch=0.99)) == said(model, later[MEASURES]) == ""


def test_repeated_rows_and_patients_raise_no_alarm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 20)).repeat(5, 0) + rng.normal(0, 0.2, (2000, 20))
    unit, (y, site) = np.arange(2000) // 5, rng.integers(2, size=(2, 400)).repeat(5, 1)
    model = wmmd.InvariantClassifier("plain").fit(
        X[:1000], y[:1000], site[:1000], units=unit[:1000]
    )
    assert np.mean(["new site" in said(model, rows) for rows in np.split(X[1000:], 20)]) <= 0.05
    assert "new site" not in said(model, X[[1500] * 50])


def test_a_batch_that_lacks_a_rare_value_raises_no_alarm():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=6000)
    X = np.c_[rng.normal(2 * y), rng.random(6000) < 0.05]
    model = wmmd.InvariantClassifier("plain").fit(X[:1000], y[:1000])
    assert np.mean(["new site" in said(model, rows) for rows in np.split(X[1000:], 200)]) <= 0.05


def test_no_person_can_be_read_from_the_summary():
    """The first is alone in their class, and the second alone at their site."""
    x = torch.randn(200, 500, generator=torch.Generator().manual_seed(0))
    labels = prepare_labels(np.r_[2, np.arange(199) % 2], np.r_[0, 3, np.arange(198) % 3])
    sites = summarise_sites(x, [labels])
    stored = np.r_[sites.axes, sites.means]
    likeness = np.corrcoef(x, stored)[:200, 200:]
    assert abs(likeness).max() < 0.45 and sites.sizes.min() >= 5 and sites.sizes.sum() == 200


def test_a_target_is_met_again(known, new):
    model = fitted(known, sensitivity=0.9)
    found = []
    for seed in range(30):
        given = new.sample(100, random_state=seed)
        rest = new.drop(given.index).query("old == 'yes'")
        found.append(model.adapt(given[MEASURES], given.old).score(rest[MEASURES], rest.old))
    assert 0.87 < np.mean(found) < 0.95

    few = pd.concat([new[new.old == "yes"][:4], new[new.old == "no"][:26]])
    with pytest.raises(ValueError, match="at least 9 rows with old = yes.* have 4.* about 68"):
        model.adapt(few[MEASURES], few.old)
    thrice = pd.concat([few] * 3).reset_index(names="patient")
    with pytest.raises(ValueError, match="at least 9 patients"):
        model.adapt(thrice[MEASURES], thrice.old, thrice.patient)


def test_adapting_refuses_what_it_cannot_use(known, new):
    model, X = fitted(known), new[MEASURES][:30]
    for y, message in [
        (["no"] * 30, "at least 2 rows with old = yes|y = yes"),
        (["no", "maybe"] * 15, "'maybe', and the model knows only no and yes"),
        (["no", "yes"] * 4 + [None] * 22, "at least 10 labelled rows, and got 8"),
        (["no", "yes"], "30 rows and 2 labels"),
        (new[["old", "site"]][:30], "2 labels, and the model has 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.adapt(X, y)


def test_a_class_prior_outweighs_the_labelled_rows(known, new):
    cases = pd.concat([new[new.old == "yes"][:50], new[new.old == "no"][:50]])
    as_given, rare = (
        fitted(known, class_prior=prior).adapt(cases[MEASURES], cases.old)
        for prior in (None, {"yes": 0.1, "no": 0.9})
    )
    assert abs(as_given.class_prior_[1] - 0.5) < 0.1 and rare.class_prior_[1] == 0.1
    risks = rare.predict_proba(cases[MEASURES])[:, 1]
    assert abs(0.1 * risks[:50].mean() + 0.9 * risks[50:].mean() - 0.1) < 0.05


def test_several_labels_are_matched_by_name(known, new):
    known, new = (
        t.assign(band=pd.cut(t.age, [0, 50, 62, 200], labels=[*"abc"])) for t in (known, new)
    )
    model = fitted(known, ["old", "band"])
    first, second = (
        model.adapt(new[MEASURES], new[names]) for names in (["old", "band"], ["band", "old"])
    )
    assert (first.predict(new[MEASURES]) == second.predict(new[MEASURES])).all()
    assert "adapted" in str(first.notes_) and "adapted" not in str(model.estimators_[0].notes_)


def test_a_pipeline_of_texts_adapts():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    texts = [
        " ".join(rng.choice(["good", "bad", "film"], 6, p=[0.2 + 0.3 * k, 0.5 - 0.3 * k, 0.3]))
        + f" n{j}"
        for j, k in enumerate(y)
    ]
    model = wmmd.InvariantClassifier(
        "plain", estimator=make_pipeline(CountVectorizer(), LogisticRegression())
    )
    rows = np.r_[np.flatnonzero(y)[:45], np.flatnonzero(1 - y)[:5]]
    adapted = model.fit(texts, y).adapt([texts[k] for k in rows], y[rows])
    assert adapted.predict_proba(texts)[:, 1].mean() > model.predict_proba(texts)[:, 1].mean()


@pytest.mark.parametrize(
    "roles",
    [
        "--label age",
        "--label old --sensitivity 0.9",
        "--label band --positive b",
        "--label old --label band --positive old=no --positive band=b",
    ],
)
def test_the_commands_take_a_model_to_a_new_site(known, new, cli, tmp_path, monkeypatch, roles):
    monkeypatch.chdir(tmp_path)
    labels = [word for word in roles.split() if word in ("age", "old", "band")]
    for name, rows in (("known", known), ("new", new), ("few", new[:80])):
        rows = rows.assign(band=pd.cut(rows.age, [0, 50, 62, 200], labels=[*"abc"]))
        rows[[*MEASURES, "site", *labels]].to_csv(f"{name}.csv", index=False)
    cli("fit", "known.csv", *roles.split(), "--aux", "site", "--out", "m")
    assert "wmmd adapt" in cli("predict", "m", "new.csv", "--out", "before.csv")
    assert "80 labelled rows" in cli("adapt", "m", "few.csv", "--out", "a")
    assert "new site" not in cli("predict", "a", "new.csv", "--out", "after.csv")
    before, after = (pd.read_csv(f"{name}.csv") for name in ("before", "after"))
    assert list(before) == list(after) and not before.equals(after)
    if "p_old_no" in after:
        assert abs(after.p_old_no.mean() - (after.old == "no").mean()) < 0.1
    for out in ("m", "a"):
        cli("adapt", "m", "few.csv", "--out", out, status=1)
    assert "original model" in cli("adapt", "m", "few.csv", "--out", "m", "--overwrite", status=1)


def test_a_folder_of_pictures_adapts(cli, tmp_path):
    rng = np.random.default_rng(0)
    for k in range(100):
        site, label = ("old/a", "old/b", "new")[k % 3], ("ill", "well")[k % 2]
        (tmp_path / site / label).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100 + 50 * (k % 2), size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / site / label / f"{k}.png")
    wmmd.InvariantClassifier("plain", encoder="resnet18.a1_in1k", image_size=32).fit(
        tmp_path / "old"
    ).save(tmp_path / "m")
    assert "33 labelled rows" in cli(
        "adapt", tmp_path / "m", tmp_path / "new", "--out", tmp_path / "a"
    )


def test_an_old_model_adapts(cli, tmp_path):
    folder = Path(__file__).parent / "model_format_1"
    model, rows = wmmd.load(folder), pd.read_csv(folder / "expected.csv")
    rows = pd.concat([rows] * 3).assign(truth=lambda t: np.resize(model.classes_, len(t)))
    rows.to_csv(tmp_path / "t.csv", index=False)
    adapt = "adapt", folder, tmp_path / "t.csv", "--no-unit", "--out", tmp_path / "a"
    assert "give --label" in cli(*adapt, status=1)
    cli(*adapt, "--label", "truth")
    assert "adapted" in wmmd.load(tmp_path / "a").notes_[-1]


def test_intervals_at_one_site_count_units_and_hold():
    rng, held = np.random.default_rng(0), []
    for _ in range(60):
        age = rng.normal(50, 10, 30).repeat(4)
        predicted = age + rng.normal(0, 5, 30).repeat(4) + rng.normal(0, 0.01, 120)
        figures = wmmd.audit(predicted, age, units=np.arange(120) // 4).overall
        truth = pd.Series([5 * (2 / np.pi) ** 0.5, 0, 0.8], figures.index)
        held.append(truth.between(figures.low, figures.high))
    assert np.mean(held, 0).min() > 0.88


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("aux", [None, ["here"] * 90])
def test_one_site_has_a_page(tmp_path, classes, aux):
    y = np.arange(90) % classes
    scores = torch.tensor(np.random.default_rng(0).normal(np.eye(classes)[y])).softmax(1)
    found = wmmd.audit(scores, y, aux)
    assert found.verdict == "unclear" and {"AUROC", "calibration slope"} < set(found.overall.index)
    assert found.overall.loc["accuracy", "estimate"] == (scores.argmax(1).numpy() == y).mean()
    found.save(tmp_path / "page.html")
    for page in (found._repr_html_(), (tmp_path / "page.html").read_text("utf-8")):
        assert "Is it calibrated?" in page and "lean" not in page
    assert found.plot().axes


def test_targets(patients):
    risk, y = expit(2 * patients.marker - 2), patients.diagnosis

    def summary(rows, **targets):
        return wmmd.audit(risk[:rows], y[:rows], positive="ill", **targets).summary

    assert "at least 70%, is met" in summary(1000, sensitivity=0.7)
    assert "at least 95%, is missed" in summary(1000, specificity=0.95)
    assert "more labelled rows would" in summary(30, sensitivity=0.75)
    assert "is met" in wmmd.audit(risk, y, patients.site, positive="ill", sensitivity=0.7).summary
    errors = {
        aim: wmmd.audit(patients.marker + risk, patients.marker, max_error=aim).summary
        for aim in (0.1, 1)
    }
    assert "is missed" in errors[0.1] and "is met" in errors[1]
    for targets, message in (
        ({"sensitivity": 90}, "between 0 and 1"),
        ({"max_error": 1}, "a quantity"),
    ):
        with pytest.raises(ValueError, match=message):
            summary(30, **targets)


def test_an_audit_keeps_a_threshold_that_no_row_reached(cli, tmp_path):
    table = pd.DataFrame(
        {"y": ["ill", "well"] * 15, "p_ill": np.tile([0.04, 0.01], 15) + np.arange(30) / 1e4}
    )
    table.assign(prediction="well").to_csv(tmp_path / "t.csv", index=False)
    audit = "audit", tmp_path / "t.csv", "--label", "y", "--score", "p_ill", "--sensitivity", 0.9
    assert "is missed: it is 0%" in cli(*audit, "--out", tmp_path / "r")
    figures = json.loads((tmp_path / "r/metrics.json").read_text())["models"]["model"]["overall"]
    assert {own["measure"]: own["estimate"] for own in figures}["specificity"] == 1


def test_several_labels_at_one_site(patients, tmp_path):
    y = pd.DataFrame({"a": patients.marker > 1, "b": patients.reading > 2})
    found = wmmd.audit(expit(patients[["marker", "reading"]].to_numpy() - 1), y)
    assert found.overall.loc[("b", "AUROC"), "estimate"] == 1 and "For b:" in found.summary
    found.save(tmp_path / "page.html")


@pytest.mark.parametrize("label, folds", [("age", []), ("old", ["--folds", 2])])
def test_a_fit_says_what_to_expect_and_keeps_its_predictions(known, cli, tmp_path, label, folds):
    table = known[[*MEASURES, label, "site"]][:400].assign(
        patient=[f"P{k // 2}" for k in range(400)]
    )
    table.loc[table.index[:3], label] = None
    table.to_csv(tmp_path / "t.csv", index=False)
    fit = "fit", tmp_path / "t.csv", "--label", label, "--aux", "site", "--leave-one-out", *folds
    cli(*fit, "--out", tmp_path / "m")
    metrics = json.loads((tmp_path / "m/metrics.json").read_text())
    assert (
        "Adapting with up to 100 labelled patients"
        in metrics["answers"]["What to expect at a new site?"][-1]
    )

    tested = pd.read_csv(tmp_path / "m/test_predictions.csv")
    assert "P1" not in tested.to_csv() and (len(tested) == 397) == bool(folds)
    theirs = table.iloc[tested.row - 1].reset_index(drop=True)
    pd.testing.assert_frame_equal(tested[[label, "site"]], theirs[[label, "site"]])
    assert theirs.patient.groupby(tested.unit).nunique().max() == 1
    scores, figure = ("prediction", "mean_absolute_error") if label == "age" else ("p_yes", "auroc")
    again = wmmd.audit(tested[scores], tested[label])
    assert getattr(again, figure) == pytest.approx(metrics["models"]["auto"][figure])
