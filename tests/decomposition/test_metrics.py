import numpy as np
import pytest
import tensorly as tl
from scipy.optimize import nnls
from tlviz.factor_tools import factor_match_score as tlviz_score

from rankpick import factor_match_score
from rankpick.decomposition.metrics import (
    HeldOutScorer,
    compute_residual_moments,
    compute_squared_errors,
    compute_within_feature_covariance,
)


def make_random_model(shape, rank, rng):
    return np.ones(rank), [rng.standard_normal((length, rank)) for length in shape]


@pytest.mark.parametrize("skip", [None, 1])
@pytest.mark.parametrize("seed", range(5))
def test_factor_match_score_equals_tlviz(seed, skip):
    rng = np.random.default_rng(seed)
    first, second = (make_random_model((9, 6, 5, 4)[: 3 + seed % 2], 1 + seed, rng) for _ in range(2))
    expected = tlviz_score(first, second, consider_weights=False, skip_mode=skip)
    assert factor_match_score(first, second, skip) == pytest.approx(expected, rel=1e-12)


def test_factor_match_score_counts_zero_component_as_zero():
    cp = make_random_model((9, 6, 5), 4, np.random.default_rng(0))
    cp[1][0][:, 2] = 0
    assert factor_match_score(cp, cp) == pytest.approx(0.75)


def test_squared_errors_match_direct_sums():
    rng = np.random.default_rng(0)
    cp, tensor, means = make_random_model((30, 6, 5), 3, rng), rng.standard_normal((30, 6, 5)), rng.random(30)
    tensor[rng.random(tensor.shape) < 0.2] = np.nan
    expected = [np.nansum((tensor - prediction) ** 2) for prediction in (tl.cp_to_tensor(cp), 0, means[:, None, None])]
    assert compute_squared_errors(compute_residual_moments(tensor, cp[1]), means) == pytest.approx(expected)


@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.parametrize("features", [12, 70])
def test_held_out_scorer_matches_ridge_regression_on_other_folds(features, nonneg):
    rng = np.random.default_rng(features)
    factors, tensor = make_random_model((features, 3, 5), 2, rng)[1], rng.standard_normal((features, 4, 5))
    tensor[rng.random(tensor.shape) < 0.1] = np.nan
    tensor[:, 1, 2] = np.nan
    design, expected = tl.tenalg.khatri_rao([factors[0], factors[2]]), 0.0
    prior = np.diag(3 / np.sqrt((factors[1] ** 2).mean(axis=0)))
    units = np.arange(features * 5) // (5 if features >= 50 else 1)
    for fold in np.array_split(np.random.default_rng(1).permutation(units.max() + 1), 5):
        for sample in range(4):
            cells = tensor[:, sample].ravel()
            scored, observed = np.isin(units, fold), ~np.isnan(cells)
            left, right = np.vstack([design[observed & ~scored], prior]), np.append(cells[observed & ~scored], [0, 0])
            loadings = nnls(left, right)[0] if nonneg else np.linalg.lstsq(left, right)[0]
            expected += ((cells - design @ loadings)[observed & scored] ** 2).sum()
    held_out = HeldOutScorer(tensor, features < 50, np.random.default_rng(1))
    assert held_out.compute_moments(factors, 3, nonneg).squared_errors.sum() == pytest.approx(expected)


def test_within_feature_covariance_has_permutation_variance():
    rng = np.random.default_rng(0)
    factors, rows = make_random_model((20, 3, 2), 2, rng)[1], 5 + rng.gamma(1, np.arange(1, 21)[:, None], (20, 6))
    draws = np.array(
        [
            compute_within_feature_covariance(
                compute_residual_moments(rng.permuted(rows, axis=1).reshape(20, 3, 2), factors)
            )
            for _ in range(3000)
        ]
    )
    z = draws[:, 0] / np.sqrt(draws[:, 1])
    assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.06)
