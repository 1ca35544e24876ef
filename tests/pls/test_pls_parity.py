"""PLS against R's pls package and scikit-learn."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold, cross_val_predict

from rankpick import one_se_rule, pls_cv
from rankpick.datasets import make_spectra

TEST_DIRECTORY = Path(__file__).parent
SHARED = TEST_DIRECTORY.parents[2] / "shared" / "data" / "pls"
SEEDED = json.loads((TEST_DIRECTORY / "r_reference.json").read_text())["cases"]  # from r_reference.R


def load_published_cases():
    if not (SHARED / "expected.json").exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="../shared/data/pls is absent"))]
    cases = json.loads((SHARED / "expected.json").read_text())["cases"]
    return [pytest.param(case, id=case["name"]) for case in cases]


def make_seeded_data(n, p, responses):
    """The same draws as r_reference.R."""
    state = 2024

    def draw(rows, columns):
        nonlocal state
        values = [(state := 16807 * state % 2147483647) / 2147483647 - 0.5 for _ in range(rows * columns)]
        return np.reshape(values, (rows, columns))

    latent = draw(n, 4)
    X = latent @ (draw(4, p) * [[8], [4], [2], [1]]) + 0.3 * draw(n, p) + 5
    return X, latent @ draw(4, responses) + 0.1 * draw(n, responses)


@pytest.mark.parametrize("case", SEEDED.values(), ids=SEEDED)
def test_pls_cv_matches_r_on_seeded_data(case):
    X, Y = make_seeded_data(case["n"], case["p"], case["responses"])
    cv = pls_cv(X, Y, 6, case["n_folds"], case["scale"], fold_type=case["fold_type"])
    assert_allclose(cv.rmsep.T, case["rmsep"], rtol=1e-8)
    assert_allclose(cv.fold_rmse, case["fold_rmse"], rtol=1e-8)
    assert cv.n_components == case["one_se"]
    assert (cv.onesigma and cv.onesigma.choice) == case["onesigma"]
    assert_allclose(cv.refit(n_components=4).predict(X[:3]), case["fitted"], rtol=1e-8)


@pytest.mark.parametrize("case", load_published_cases())
def test_pls_cv_matches_r_on_published_data(case):
    with (SHARED / case["file"]).open(newline="") as file:
        values = np.array([list(map(float, row[1:])) for row in list(csv.reader(file))[1:]])
    Y, X = np.hsplit(values, [len(case["responses"])])
    cv = pls_cv(X, Y, case["max_components"], "loo" if case["leave_one_out"] else case["n_folds"], case["scale"])
    assert [held_out.tolist() for held_out in cv.segments] == case["segments"]
    assert_allclose(cv.rmsep[1:].T, case["rmsep_exact"], rtol=1e-10)
    assert_allclose(cv.rmsep.T, case["rmsep"], rtol=1e-8)
    assert_allclose(cv.fold_rmse, case["fold_rmse"], rtol=1e-8)
    assert one_se_rule(cv.fold_rmse) == cv.n_components == case["fold_one_se"]["selected"]
    assert cv.one_se.threshold == pytest.approx(case["fold_one_se"]["threshold"], rel=1e-8)
    assert (cv.onesigma and cv.onesigma.choice) == case["onesigma"]
    if cv.onesigma:
        assert_allclose(cv.residual_se[:, 0], case["residual_se"], rtol=1e-8)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("shape", [(43, 120), (300, 20)])
def test_pls_cv_matches_scikit_learn(shape, scale):
    data = make_spectra(*shape)
    X, y = data.X, data.Y[:, 0]
    cv = pls_cv(X, y, max_components=7, scale=scale)
    for k in (1, 4, 7):
        peer = PLSRegression(k, scale=scale)
        assert_allclose(cv.predictions[k, :, 0], cross_val_predict(peer, X, y, cv=KFold(5)), rtol=1e-9)
        assert_allclose(cv.refit(n_components=k).coefficients.T, peer.fit(X, y).coef_, rtol=1e-7, atol=1e-9)
