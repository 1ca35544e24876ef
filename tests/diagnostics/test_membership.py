import numpy as np
import pytest
from diagnostics_helpers import fit_model
from scipy.stats import linregress
from simulators import make_planted

import rankpick
from rankpick.decomposition.blocks import Precision
from rankpick.diagnostics.membership import compute_t_statistics, select_by_mirror_statistic


@pytest.mark.parametrize("seed", range(5))
def test_mirror_selection_uses_lowest_threshold_that_meets_fdr(seed):
    rng = np.random.default_rng(seed)
    products = np.prod(rng.standard_normal((2, 300)) + 3 * (np.arange(300) < 60), axis=0)
    threshold = min(t for t in products[products > 0] if (products <= -t).sum() <= 0.1 * (products >= t).sum())
    np.testing.assert_array_equal(select_by_mirror_statistic(products, 0.1), products >= threshold)


@pytest.mark.parametrize("missing_count", [0, 3])
def test_t_statistics_equal_linregress_on_observed_cells(missing_count):
    rng = np.random.default_rng(0)
    scores, row = rng.standard_normal(20), rng.standard_normal(20)
    row[:missing_count] = np.nan
    expected = linregress(scores[missing_count:], row[missing_count:])
    statistics = compute_t_statistics(row[None], scores[:, None], Precision(np.ones((20, 1))))
    assert statistics[0, 0] == pytest.approx(expected.slope / expected.stderr)


@pytest.mark.parametrize(("sample_count", "lam"), [(16, 0), (16, 1), (4, 0), (3, 0)])
def test_members_control_fdr_for_any_penalty_and_sample_count(sample_count, lam):
    simulation = make_planted((600, sample_count, 8), 2, noise=0.7, seed=sample_count)
    model = fit_model(simulation.dataset, ranks=[2], lambdas=[lam], bootstraps=1, final_lambda=lam)
    expected = simulation.factors[0][:, np.abs(model.factors[0].T @ simulation.factors[0]).argmax(axis=1)] != 0
    assert (model.members & ~expected).sum() <= 0.07 * model.members.sum()
    assert (model.members & expected).sum() >= 0.9 * expected.sum()


def test_members_of_rise_from_common_baseline_form_one_rising_module():
    rng = np.random.default_rng(0)
    module, treated = np.arange(200) < 30, np.arange(16) < 8
    values = 5 + np.einsum("i,j,k", 3.0 * module, treated, [0, 0, 1, 1]) + 0.3 * rng.standard_normal((200, 16, 4))
    model = fit_model(rankpick.load(values, preprocess={"center": True}), bootstraps=4, final_lambda=1)
    assert model.status.tolist() == ["result"]
    assert model.members[module, 0].all()
    assert model.members.sum() <= 33
    assert (model.factors[0][module, 0] > 0).all()
    assert model.factors[2][-1, 0] > model.factors[2][0, 0]


def test_members_survive_three_responders():
    rng = np.random.default_rng(1)
    module, responders = np.arange(120) < 20, np.arange(20) < 3
    values = np.einsum("i,j,k", 2.0 * module, responders, [0, 1, 1, 0.5]) + 0.4 * rng.standard_normal((120, 20, 4))
    model = fit_model(rankpick.load(values, preprocess={"center": True}), ranks=[1], bootstraps=4, final_lambda=1)
    assert model.members[module, 0].all()
    assert model.members.sum() <= 22


def test_t_statistics_survive_collinear_scores():
    rng = np.random.default_rng(2)
    groups = np.eye(3)[np.arange(60) % 3] - 1 / 3  # three contrasts in two dimensions
    scores = groups + 0.01 * rng.standard_normal((60, 3))
    rows = 3 * groups.T + 0.5 * rng.standard_normal((3, 60))
    assert (compute_t_statistics(rows, scores, Precision(np.ones((60, 1)))).diagonal() > 10).all()


@pytest.mark.parametrize("transform", ["log1p", "log2cpm"])
def test_abundant_members_that_raise_totals_are_not_depth(transform):
    rng = np.random.default_rng(3)
    module = np.arange(40) < 12
    logs = 12 + np.einsum("i,j,k", 3.0 * module, np.arange(12) < 6, [0, 1, 1]) + 0.2 * rng.standard_normal((40, 12, 3))
    model = fit_model(
        rankpick.load(np.exp(logs).round(), preprocess={"transform": transform}), ranks=[1], final_lambda=1
    )
    assert model.status.tolist() == ["result"]
    assert model.members[module, 0].all()


@pytest.mark.parametrize("transform", ["log2cpm", "clr"])
def test_members_exclude_features_that_only_normalization_moves(transform):
    rng = np.random.default_rng(0)
    module = np.arange(200) < 20
    logs = np.einsum("i,j,k", 1.0 * module, rng.standard_normal(24), [-1, -0.3, 0.3, 1])
    counts = rng.poisson(np.exp(logs + rng.normal(6, 0.5, (200, 1, 1))))
    model = fit_model(rankpick.load(counts, preprocess={"transform": transform}), ranks=[1], final_lambda=0)
    assert model.members[module, 0].all()
    assert model.members.sum() <= 23
