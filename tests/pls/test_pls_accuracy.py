"""PLS against exact arithmetic, with every algorithm and on ill-conditioned data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pls_reference import compute_exact_errors, compute_exact_predictions

from rankpick import pls_cv
from rankpick.pls import simpls


def make_graded_data(seed, n, p, responses=1, condition=10.0, noise=0.05, rank=6):
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(n, rank))
    X = latent * np.geomspace(1, 1 / condition, rank) @ np.linalg.qr(rng.normal(size=(p, rank)))[0].T
    X += 3 + 0.1 / condition * rng.normal(size=(n, p))
    return X, latent @ rng.normal(size=(rank, responses)) + noise * rng.normal(size=(n, responses))


def assert_exact(X, Y, cv):
    rmsep, fold_rmse = compute_exact_errors(X, Y, cv.segments, cv.fold_rmse.shape[1], cv.settings.scale)
    assert_allclose(cv.rmsep[1:], rmsep, rtol=1e-8)
    assert_allclose(cv.fold_rmse, fold_rmse, rtol=1e-8)


@pytest.mark.parametrize("responses", [1, 3])
@pytest.mark.parametrize(
    ("algorithm", "n", "p", "folds", "scale"),
    [
        ("rows", 19, 30, 4, False),
        ("rows", 19, 30, 3, True),
        ("gram", 41, 7, 3, True),
        ("gram", 18, 7, "loo", False),
    ],
)
def test_pls_cv_is_exact_with_each_algorithm(monkeypatch, algorithm, n, p, folds, scale, responses):
    monkeypatch.setattr(simpls, "_is_gram_cheaper", lambda *_: algorithm == "gram")
    monkeypatch.setattr(simpls, "_TOLERANCE", np.inf)  # disables the fallback, which would hide a defect
    monkeypatch.setattr(simpls, "_BATCH_CELLS", 1)
    X, Y = make_graded_data(0, n, p, responses)
    assert_exact(X, Y, pls_cv(X, Y, 5, folds, scale, fold_type="random"))


@pytest.mark.parametrize("condition", [1e3, 1e5, 1e7])
@pytest.mark.parametrize(
    ("n", "p", "responses", "scale"),
    [(24, 400, 1, False), (24, 40, 2, True), (90, 8, 1, False), (90, 8, 2, True)],
)
def test_pls_cv_is_exact_on_ill_conditioned_predictors(n, p, responses, scale, condition):
    X, Y = make_graded_data(1, n, p, responses, condition)
    cv = pls_cv(X, Y, 7, 3, scale)
    assert cv.fold_rmse.shape == (3, 7)
    assert_exact(X, Y, cv)
    assert_allclose(cv.refit(n_components=7).predict(X), compute_exact_predictions(X, Y, X, 7, scale)[-1], atol=1e-7)


@pytest.mark.parametrize("seed", range(25))
def test_pls_cv_is_exact_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    n, p, responses = rng.integers(8, 40), rng.integers(3, 30), rng.integers(1, 4)
    X, Y = make_graded_data(seed, n, p, responses, 10 ** rng.uniform(0, 4), 10 ** rng.uniform(-3, 0), rank=3)
    X = X * 10 ** rng.uniform(-3, 3, p)
    assert_exact(X, Y, pls_cv(X, Y, rng.integers(1, 7), rng.integers(2, 7), seed % 2 == 0, fold_type="random"))


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("offset", [0, 1e7])
@pytest.mark.parametrize(("n", "p", "responses"), [(30, 200, 1), (200, 10, 1), (30, 20, 2)])
def test_pls_cv_stops_at_matrix_rank(n, p, responses, offset, scale):
    rng = np.random.default_rng(2)
    latent = rng.normal(size=(n, 3))
    X = latent @ rng.normal(size=(3, p)) + offset
    Y = latent @ rng.normal(size=(3, responses)) + 0.1 * rng.normal(size=(n, responses))
    cv = pls_cv(X, Y, scale=scale)
    assert cv.fold_rmse.shape == (5, 3)
    design = np.column_stack([np.ones(n), latent])
    for held_out in cv.segments:  # at the rank, PLS is least squares
        fit = np.linalg.lstsq(np.delete(design, held_out, 0), np.delete(Y, held_out, 0))[0]
        assert_allclose(cv.predictions[3, held_out], design[held_out] @ fit, atol=1e-7 if offset else 1e-11)


@pytest.mark.parametrize("scale", [False, True])
def test_pls_cv_handles_column_constant_in_training(scale):
    X, Y = make_graded_data(3, 20, 4, rank=3)
    X[:, 2] = 0.1
    X[1, 2] = 7
    cv = pls_cv(X, Y, 4, scale=scale)
    held_out = cv.segments[0]
    expected = compute_exact_predictions(X[4:], Y[4:], X[held_out], 3, scale)
    assert_allclose(cv.predictions[1:, held_out], expected[[0, 1, 2, 2]], rtol=1e-9)
    assert_exact(X, Y, pls_cv(X, Y, 3, scale=scale))


def test_pls_cv_ignores_constant_predictor_when_scaling():
    X, Y = make_graded_data(4, 25, 9)
    padded = np.column_stack([X, np.full(25, 0.1), np.zeros(25)])
    cv = pls_cv(padded, Y, scale=True)
    assert_allclose(cv.rmsep, pls_cv(X, Y, scale=True).rmsep, rtol=1e-9)
    assert not cv.refit().coefficients[-2:].any()


@pytest.mark.parametrize("scale", [False, True])
def test_pls_cv_is_exact_with_held_out_outlier(scale):
    X, Y = make_graded_data(5, 60, 6)
    X[0, 1] = 1e9
    cv = pls_cv(X, Y, 4, scale=scale)
    assert_allclose(cv.predictions[1:, 1:12], compute_exact_predictions(X[12:], Y[12:], X[1:12], 4, scale), rtol=1e-8)


def test_pls_cv_curve_is_flat_after_exact_fit():
    X = np.tile([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], (5, 1))
    y = X @ [1, 2, 3] + np.repeat([0.5, -1, 0, 2, 1], 4)
    cv = pls_cv(X, y)
    assert_allclose(cv.rmsep[1:], cv.rmsep[1, 0], rtol=1e-12)
    assert cv.n_components == 1


def test_pls_cv_converges_to_minimum_norm_solution():
    rng = np.random.default_rng(6)
    X, y = rng.normal(size=(50, 500)), rng.normal(size=50)
    cv = pls_cv(X, y, max_components=100)
    assert cv.fold_rmse.shape == (5, 39)
    mean = X[10:].mean(axis=0)
    fit = np.linalg.lstsq(X[10:] - mean, y[10:] - y[10:].mean())[0]
    assert_allclose(cv.predictions[-1, :10, 0], (X[:10] - mean) @ fit + y[10:].mean(), atol=1e-10)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-60, 1), (1e60, 1e-30), (1e-12, 1e12)])
def test_pls_cv_is_invariant_to_units(x_unit, y_unit):
    X, Y = make_graded_data(7, 30, 50, 2)
    assert_allclose(pls_cv(X * x_unit, Y * y_unit).rmsep / y_unit, pls_cv(X, Y).rmsep, rtol=1e-9)


@pytest.mark.parametrize("scale", [False, True])
def test_pls_cv_rank_ignores_duplicates(scale):
    rng = np.random.default_rng(8)
    for X in (rng.normal(size=(5, 200))[rng.integers(5, size=700)], np.tile(rng.normal(size=(40, 4)), 10)):
        assert pls_cv(X, X[:, 0] + rng.normal(size=len(X)), scale=scale).fold_rmse.shape == (5, 4)
