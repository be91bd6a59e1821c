import pickle

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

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
def test_any_classifier_survives_a_reversal_and_a_pickle(patients, estimator):
    X = patients[FEATURES]
    model = clone(wmmd.InvariantClassifier(estimator=estimator))
    model.fit(X, patients.diagnosis, patients.site)
    reversed_ = X.assign(reading=4 - X.reading)
    assert model.score(reversed_, patients.diagnosis) > 0.74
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
