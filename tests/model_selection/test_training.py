"""Fixed effects, scales and the within-subject correlation, against least squares and planted truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from search_helpers import make_tensor, run_search

import rankpick
from rankpick.config.settings import CPSettings
from rankpick.decomposition.nuisance import center_values
from rankpick.model_selection.grid_search import plan_search
from rankpick.model_selection.training import TrainingSet
from rankpick.preprocessing.nuisance import find_numeric_effects


def make_context(dataset, **settings):
    return plan_search(dataset, CPSettings(**settings)).fit_context


def add_removed_column(dataset, name, column):
    preprocess = dataset.preprocess.model_copy(update={"remove": [name]})
    return replace(dataset, preprocess=preprocess, covariates=pd.DataFrame({name: np.ravel(column).astype(str)}))


def test_unseen_group_is_projected_out_of_test_set():
    values, groups = make_tensor(shape=(5, 6, 3)) + 10, np.array([0, 0, 1, 1, 2, 2])
    values[0, 0, 0], values[4] = np.nan, 0.1
    dataset = rankpick.load(values, groups=groups, preprocess={"center": "group", "scale": True})
    training = TrainingSet(make_context(dataset, subject_effect=False), np.arange(4))
    result = center_values(training.make_test_set(np.arange(6)).blocks[0]).reshape(values.shape)
    centered = np.hstack([part - np.nanmean(part, axis=(1, 2), keepdims=True) for part in np.split(values, 3, axis=1)])
    sds = np.nanstd(centered[:4, :4], axis=(1, 2), ddof=1, keepdims=True)
    np.testing.assert_allclose(result[:4], centered[:4] / sds)
    np.testing.assert_allclose(result[4], 0, atol=1e-12)


@pytest.mark.parametrize(("center", "axis"), [("across_samples", 2), ("within_sample", 1)])
def test_centering_follows_sample_mode(center, axis):
    values = make_tensor(shape=(5, 3, 6)) + 10
    values[1, 2, 3] = np.nan
    dataset = rankpick.load(values, sample_mode="time", preprocess={"center": center})
    centered = center_values(TrainingSet(make_context(dataset)).blocks[0]).reshape(5, 6, 3).transpose(0, 2, 1)
    np.testing.assert_allclose(centered, values - np.nanmean(values, axis=axis, keepdims=True))


@pytest.mark.parametrize("center", [False, "across_samples"])
@pytest.mark.parametrize("name", ["plate", "rin"])
def test_fixed_effects_equal_least_squares(center, name):
    rng = np.random.default_rng(0)
    values = make_tensor(shape=(5, 12, 3)) + 10
    column = rng.integers(3, size=36) if name == "plate" else rng.uniform(5, 10, 36).round(1)
    dataset = add_removed_column(rankpick.load(values, preprocess={"center": center}), name, column)
    design = np.eye(3)[column] if name == "plate" else np.c_[column, np.ones(36)]
    design = np.hstack([design, np.tile(np.eye(3), (12, 1))]) if center else design
    rows = values.reshape(5, -1).T
    expected = rows - design @ np.linalg.lstsq(design, rows)[0] + (0 if center else rows.mean(axis=0))
    adjusted = TrainingSet(make_context(dataset, subject_effect=False)).blocks[0].matrix
    np.testing.assert_allclose(adjusted.T, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "column", "is_numeric"),
    [("age", [31, 45, 52], True), ("kit", [1, 2, 3], False), ("extraction_batch", [4, 7, 19], False)],
)
def test_removed_numbers_are_slopes_unless_they_are_batch_codes(name, column, is_numeric):
    dataset = add_removed_column(rankpick.load(make_tensor(shape=(5, 3, 3))), name, np.repeat(column, 3))
    assert find_numeric_effects(dataset) == [name] * is_numeric


@pytest.mark.parametrize("correlation", [0, 0.3, 0.8])
@pytest.mark.parametrize("feature_count", [30, 500])
def test_correlation_is_recovered_beside_group_effect(correlation, feature_count):
    rng = np.random.default_rng(0)
    levels = np.sqrt(correlation) * rng.standard_normal((feature_count, 40, 1))
    values = 5 + levels + np.sqrt(1 - correlation) * rng.standard_normal((feature_count, 40, 4))
    values += 2 * rng.standard_normal((feature_count, 1, 1)) * (np.arange(40) < 20)[:, None]
    values[:, :6, 3] = np.nan
    nuisance = TrainingSet(make_context(rankpick.load(values, preprocess={"center": True}))).nuisances[0]
    assert nuisance.correlation == pytest.approx(correlation, abs=0.07)


@pytest.mark.parametrize(
    ("preprocess", "settings", "center"),
    [
        ({"transform": "log2cpm"}, {}, True),
        ({"transform": "log2cpm", "center": False}, {}, False),
        ({"transform": "log2cpm"}, {"nonneg_modes": ["feature"]}, False),
        ({"transform": "none"}, {}, False),
    ],
)
def test_count_transform_gets_intercept_by_default(preprocess, settings, center):
    counts = np.random.default_rng(0).poisson(50, (20, 6, 3))
    plan = plan_search(rankpick.load(counts, preprocess=preprocess), CPSettings(**settings))
    assert plan.dataset.preprocess.center is center
    assert (plan.fit_context.blocks[0].design.correlation is None) is center


def test_batch_across_time_leaves_one_exact_component():
    rng = np.random.default_rng(0)
    loadings, is_treated = rng.standard_normal(60), np.arange(16) < 8
    batch = np.arange(4) >= np.where(is_treated, 1, 3)[:, None]
    scores = rng.normal(1, 0.3, 16)
    values = 8 + np.einsum("i,j,k", loadings, scores, [0, 0.5, 1, 2]) + rng.standard_normal((60, 1, 1)) * batch
    values += 0.01 * rng.standard_normal(values.shape)
    dataset = add_removed_column(rankpick.load(values, preprocess={"center": True}), "batch", batch)
    model = rankpick.refit(run_search(dataset, lambdas=[0]))
    assert model.status.tolist() == ["result"]
    assert abs(np.corrcoef(model.sample_scores[:, 0], scores)[0, 1]) > 0.999


@pytest.mark.parametrize("seed", range(3))
def test_shared_course_is_not_fitted_as_a_batch_effect_plus_an_arm_effect(seed):
    rng = np.random.default_rng(seed)
    batch = np.arange(4) >= np.where(np.arange(20) < 10, 1, 3)[:, None]
    values = np.einsum("i,j,k", 1.5 * (np.arange(60) < 15), rng.normal(1, 0.3, 20), [0, 0.5, 1, 2])
    values += rng.standard_normal((60, 1, 1)) * batch + rng.normal(0, 0.5, values.shape)
    dataset = add_removed_column(rankpick.load(values, preprocess={"center": True}), "batch", batch)
    few, many = (run_search(dataset, ranks=[1], lambdas=[0], bootstraps=10, starts=count).cells for count in (3, 20))
    np.testing.assert_allclose(few.mean_cv_sse, many.mean_cv_sse, rtol=0.005)


@pytest.mark.parametrize("cv", ["split-half", "cells", "groups"])
def test_subject_levels_give_no_held_out_gain(cv):
    rng = np.random.default_rng(0)
    values = 3 * rng.standard_normal((80, 12, 1)) + rng.standard_normal((80, 12, 4))
    values[rng.random(values.shape) < 0.05] = np.nan
    dataset = rankpick.load(values, groups=np.arange(12) % 3, preprocess={"center": True})
    model = rankpick.refit(run_search(dataset, cv=cv, ranks=[1, 2]))
    assert model.subject_correlation > 0.8
    assert (model.search.cells.mean_cv_sse > 0.99 * model.search.cells.baseline_sse).all()
    assert not model.recommended
