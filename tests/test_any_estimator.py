import pickle

import imblearn.pipeline
import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from imblearn.over_sampling import SMOTE
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, StackingClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

import wmmd

FEATURES = ["marker", "reading", "ward"]
BY_NAME = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")


@pytest.mark.parametrize(
    "estimator",
    [
        LGBMClassifier(num_leaves=4, n_estimators=50, n_jobs=1, verbose=-1),
        HistGradientBoostingClassifier(max_iter=30, max_depth=2),
        LogisticRegression(class_weight={"ill": 2, "well": 1}),
        make_pipeline(BY_NAME, LogisticRegression()),
        make_pipeline(StandardScaler(), SVC()),
        GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2),
        KNeighborsClassifier(25),
        GaussianNB(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.grid(4)
def test_any_classifier_survives_a_reversal_and_a_pickle(patients, reversed_patients, estimator):
    X = patients[FEATURES]
    model = clone(wmmd.InvariantClassifier(estimator=estimator))
    model.fit(X, patients.diagnosis, patients.site)
    plain = clone(model).set_params(method="plain").fit(X, patients.diagnosis, patients.site)
    new = reversed_patients[FEATURES], reversed_patients.diagnosis
    assert plain.score(*new) < 0.7 and model.score(*new) > 0.76
    assert (pickle.loads(pickle.dumps(model)).predict_proba(X) == model.predict_proba(X)).all()
    assert not hasattr(model.estimator, "classes_")


def test_a_text_pipeline_gets_the_texts(patients):
    rng = np.random.default_rng(0)
    sign = np.where((patients.diagnosis == "ill") ^ (rng.random(1000) < 0.15), "fever", "fine")
    notes = (sign + " at " + patients.site).tolist()
    model = wmmd.InvariantClassifier(
        estimator=make_pipeline(TfidfVectorizer(), LogisticRegression())
    )
    held = notes[800:], patients.diagnosis[800:], patients.site[800:]
    model.fit(notes[:800], patients.diagnosis[:800], patients.site[:800], held)
    assert model.predict(["fever at village", "fine at city"]).tolist() == ["ill", "well"]


def test_sparse_rows_and_three_sites_for_a_model_of_two_classes(patients):
    X, site = (
        sparse.coo_array(patients[FEATURES[:2]]),
        patients.site + patients.index.map(lambda k: " ab"[k % 3 > 1]),
    )
    model = wmmd.InvariantClassifier(estimator=LogisticRegression(solver="liblinear"))
    assert model.fit(X, patients.diagnosis, site).score(X, patients.diagnosis) > 0.78


def test_categories_stay_categories_when_validation_rows_are_pooled(patients):
    X = patients[FEATURES].astype({"ward": "category"})
    other = X[800:].assign(ward=pd.Categorical(["north"] * 200))
    model = wmmd.InvariantClassifier(
        estimator=LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1)
    )
    held = other, patients.diagnosis[800:], patients.site[800:]
    model.fit(X[:800], patients.diagnosis[:800], patients.site[:800], held)
    assert model.score(X, patients.diagnosis) > 0.75


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"estimator": LinearRegression()}, "must be a scikit-learn classifier"),
        ({"estimator": LogisticRegression}, "must be a scikit-learn classifier"),
        ({"estimator": GaussianNB(), "method": "groupdro"}, "takes no estimator"),
        ({"estimator": LogisticRegression(C=-1)}, "'C' parameter"),
        ({"finetune": True}, "needs an encoder"),
    ],
)
def test_what_cannot_work_is_refused(patients, settings, message):
    with pytest.raises(ValueError, match=message):
        wmmd.InvariantClassifier(**settings).fit(
            patients[FEATURES[:2]], patients.diagnosis, patients.site
        )


def lightgbm(**options):
    return LGBMClassifier(verbose=-1, n_jobs=1, n_estimators=30, num_leaves=4, **options)


def xgboost(**options):
    return XGBClassifier(n_estimators=20, max_depth=2, n_jobs=1, **options)


def catboost(**options):
    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    return CatBoostClassifier(20, depth=2, **quiet, **options)


NEIGHBOURS_TOO = [("linear", LogisticRegression()), ("near", KNeighborsClassifier(25))]
# Each estimator, with the numbers of classes and of sites.
FITS_ALONE = {
    "a binary objective": (lightgbm(objective="binary"), 2, 3),
    "a class count": (lightgbm(objective="multiclass", num_class=3), 3, 2),
    "a forest": (lightgbm(boosting_type="rf", subsample=0.7, subsample_freq=1), 2, 2),
    "XGBoost": (xgboost(objective="binary:logistic"), 2, 3),
    "XGBoost's class count": (xgboost(objective="multi:softprob", num_class=3), 3, 2),
    "CatBoost": (catboost(loss_function="Logloss", class_weights=[1, 2]), 2, 3),
    "CatBoost's classes": (catboost(classes_count=3), 3, 2),
    "priors": (GaussianNB(priors=[0.5, 0.5]), 2, 3),
    "stacking": (StackingClassifier(NEIGHBOURS_TOO, cv=2), 2, 2),
    "voting": (VotingClassifier(NEIGHBOURS_TOO, voting="soft"), 2, 2),
    "SMOTE": (imblearn.pipeline.make_pipeline(SMOTE(), LogisticRegression()), 2, 3),
}


def drawn(classes, sites, agreement, rows=1500):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows)
    site = np.where(rng.random(rows) < agreement, y % sites, rng.integers(sites, size=rows))
    return np.c_[rng.normal(2 * y), rng.normal(4 * site)], y, site


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator, classes, sites", FITS_ALONE.values(), ids=FITS_ALONE)
@pytest.mark.grid(5)
def test_what_fits_alone_fits_wrapped(estimator, classes, sites):
    model = wmmd.InvariantClassifier(estimator=estimator).fit(*drawn(classes, sites, 0.75))
    X, y, site = drawn(classes, sites, 0, rows=6000)
    unusual = site != y % sites
    best = 1 - 2 * 0.159 * (classes - 1) / classes  # from the first column alone
    assert model.score(X[unusual], y[unusual]) > best - 0.07


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [xgboost(), lightgbm(), LogisticRegression()])
def test_a_fold_that_lacks_a_rare_class(estimator):
    X, y, site = drawn(3, 2, 0)
    kept = (y != 1) | (np.cumsum(y == 1) <= 4)
    units = np.where(y == 1, -1, np.arange(len(y)))[kept]  # its rows are one patient's
    model = wmmd.InvariantClassifier(estimator=estimator).fit(
        X[kept], y[kept], site[kept], units=units
    )
    assert roc_auc_score(y[y != 1] == 2, model.predict_proba(X[y != 1])[:, 2]) > 0.95


@pytest.mark.parametrize(
    "estimator, message",
    [
        (lightgbm(early_stopping_round=5), "LGBMClassifier needs an eval_set"),
        (xgboost(early_stopping_rounds=5), "XGBClassifier needs an eval_set"),
        (xgboost(objective="binary:logitraw"), "XGBClassifier can't be read as one for each"),
    ],
)
def test_what_cannot_serve_is_refused_by_name(estimator, message):
    with pytest.raises(ValueError, match=message):
        wmmd.InvariantClassifier(estimator=estimator).fit(*drawn(2, 2, 0.5))


def test_an_estimator_that_takes_the_frame_is_fitted_to_a_sample_and_the_folds(
    patients, monkeypatch
):
    sizes, fit = [], LogisticRegression.fit

    def counted(self, X, y, sample_weight=None):
        sizes.append(len(y))
        return fit(self, X, y, sample_weight)

    monkeypatch.setattr(LogisticRegression, "fit", counted)
    model = wmmd.InvariantClassifier(
        "plain", estimator=make_pipeline(BY_NAME, LogisticRegression())
    )
    model.fit(patients[FEATURES], patients.diagnosis)
    assert 500 <= sizes[0] < 510 and sorted(sizes[1:]) == [666, 667, 667]
    assert "our features" not in " ".join(model.notes_)


def test_one_gap_among_many_rows_is_in_the_trial(patients):
    X = patients[["marker", "reading"]].mask(np.c_[patients.index == 777, patients.index < 0])
    model = wmmd.InvariantClassifier("plain", estimator=LogisticRegression())
    assert "got our features" in model.fit(X, patients.diagnosis).notes_[-1]


def test_an_estimator_that_fails_on_our_features_too_gives_its_first_error(patients):
    picked = make_column_transformer((OneHotEncoder(), ["no such column"]))
    model = wmmd.InvariantClassifier(estimator=make_pipeline(picked, LogisticRegression()))
    with pytest.raises(ValueError, match="not a column of the dataframe|no such column"):
        model.fit(patients[FEATURES], patients.diagnosis, patients.site)
