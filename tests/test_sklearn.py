"""The estimators, as scikit-learn's own tools use them."""

import numpy as np
import pandas
import polars
import pytest
from helpers import events
from sklearn.datasets import load_diabetes, load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from tiny_models import texts

import streamcl

EXACT_WEIGHTS = {f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")}


@pytest.mark.parametrize("kind", [streamcl.SklearnClassifier, streamcl.SklearnRegressor])
def test_its_own_checks(kind):
    checks = check_estimator(kind(), on_fail=None, on_skip=None)
    assert len(checks) > 50
    assert {check["check_name"] for check in checks if check["status"] == "failed"} == EXACT_WEIGHTS


def test_small_sorted_tables_in_a_pipeline_and_a_search():
    model = make_pipeline(StandardScaler(), streamcl.SklearnClassifier())
    assert cross_val_score(model, *load_iris(return_X_y=True)).mean() > 0.92
    search = GridSearchCV(streamcl.SklearnRegressor(), {"method": ["default", "kernel"]}, cv=3)
    assert search.fit(*load_diabetes(return_X_y=True, as_frame=True)).best_score_ > 0.4


@pytest.mark.parametrize("form", [pandas.DataFrame, polars.DataFrame, list])
def test_frames_with_strings_and_gaps(form):
    xs, ys = map(list, zip(*events(400), strict=True))
    xs[5]["huge"] = None
    model = streamcl.SklearnClassifier().fit(form(xs[:300]), ys[:300])
    assert model.classes_.tolist() == ["high", "low"]
    assert model.score(form(xs[300:]), ys[300:]) > 0.92
    assert model.predict_proba(form(xs[:7])).sum(1) == pytest.approx(np.ones(7))
    assert set(list(model.learner_.importances())[:2]) == {"tiny", "kind"}


@pytest.mark.parametrize("form", [list, np.array, pandas.Series])
def test_texts(form, text_model):
    xs, ys = zip(*texts(120, np.random.default_rng(0)), strict=True)
    for model in (
        streamcl.SklearnClassifier("kernel", backbone=text_model),
        make_pipeline(TfidfVectorizer(), streamcl.SklearnClassifier()),
    ):
        assert model.fit(form(xs[:80]), ys[:80]).score(form(xs[80:]), ys[80:]) > 0.8


def test_partial_fit_takes_weights_and_new_classes():
    rng, model = np.random.default_rng(0), streamcl.SklearnClassifier()
    for _ in range(20):
        heads = rng.integers(2, size=200)
        model.partial_fit(rng.normal(size=(200, 2)), heads, [0, 1, 2], 1 + 3 * heads)
    found = model.predict_proba(rng.normal(size=(300, 2))).mean(0)
    assert found == pytest.approx([0.2, 0.8, 0], abs=0.03)
    assert model.partial_fit([[0, 0]], [-1]).classes_.tolist() == [-1, 0, 1, 2]
