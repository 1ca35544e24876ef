from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tlviz
from diagnostics_helpers import fit_model, get_messages, make_tensor, run_search

import rankpick
from rankpick.diagnostics.search_findings import collect_selection_findings


@pytest.mark.parametrize("cv", ["split-half", "cells", "groups"])
@pytest.mark.parametrize("baseline", [0, 10])
def test_no_structure_is_first_finding_for_noise(baseline, cv):
    rng = np.random.default_rng(baseline)
    noise = rng.standard_normal((150, 8, 4)) + baseline * rng.random((150, 1, 1))
    model = fit_model(noise, cv=cv, ranks=[1, 2], lambdas="auto")
    assert (model.findings[0].code, model.findings[0].severity) == ("no_structure", "unusable")
    assert not model.has_structure


@pytest.mark.parametrize("transform_first", [True, False])
def test_no_structure_is_reported_for_shuffled_coral_genes(transform_first, shared_data):
    counts = pd.read_csv(shared_data / "coral" / "apul_lncrna_counts.csv", index_col=0).to_numpy().reshape(-1, 10, 4)

    def transform_counts(values):
        return rankpick.load(values, preprocess={"transform": "log2cpm"}).values

    def shuffle_rows(values):
        return np.random.default_rng(0).permuted(values.reshape(-1, 40), axis=1).reshape(values.shape)

    values = shuffle_rows(transform_counts(counts)) if transform_first else transform_counts(shuffle_rows(counts))
    assert "no_structure" in get_messages(fit_model(values, lambdas="auto", bootstraps=4, search="sequential"))


@pytest.mark.parametrize("center", [True, "across_samples", "within_sample"])
@pytest.mark.parametrize("feature_count", [20, 150])
def test_no_structure_is_reported_for_centered_noise(center, feature_count):
    rng = np.random.default_rng(feature_count)
    noise = rng.standard_normal((feature_count, 30, 3)) + rng.gamma(4, 2, (feature_count, 1, 1))
    dataset = rankpick.load(noise, preprocess={"center": center, "scale": True})
    assert "no_structure" in get_messages(fit_model(dataset, bootstraps=4))


@pytest.mark.parametrize("seed", [2, 5, 7])
def test_no_structure_is_reported_for_skewed_noise_centered_across_samples(seed):
    rng = np.random.default_rng(seed)
    means = np.exp(rng.normal(4, 1.3, 200) + rng.normal(0, 0.4, (96, 1)))
    counts = rng.poisson(means * rng.gamma(10, 0.1, means.shape)).T.reshape(200, 16, 6)
    dataset = rankpick.load(counts, preprocess={"transform": "log2cpm", "center": "across_samples", "scale": True})
    assert "no_structure" in get_messages(fit_model(dataset, ranks=[1, 2], lambdas=[2, 4, 8], bootstraps=10))


def test_mean_profile_is_reported_unless_data_are_centered():
    values = make_tensor() + 10 * np.random.default_rng(0).random((60, 1, 1))
    assert get_messages(fit_model(values, ranks=[1, 2, 3, 4]))["mean_profile"].startswith("Component 3 mostly restates")
    assert "mean_profile" not in get_messages(fit_model(rankpick.load(values, preprocess={"center": True})))


def test_surplus_components_are_unstable_or_vanish():
    grid = run_search(bootstraps=4)
    model = rankpick.refit(grid, rank=4, lam=0)
    assert model.robust.tolist() == [True, True, False, False]
    assert {finding.severity for finding in model.findings if finding.code in ("unstable", "one_sample")} == {"note"}
    model = rankpick.refit(grid, rank=4, lam=1e4)
    assert get_messages(model)["dead_components"].startswith("4 of 4 components vanished")


def test_not_converged_counts_fits():
    assert "36 of 36 fits" in get_messages(fit_model(max_iter=2))["not_converged"]


def test_single_score_is_reported_for_one_repeat():
    assert "single_score" in get_messages(fit_model(bootstraps=1))


def test_degenerate_is_reported_for_cancelling_components():
    rng = np.random.default_rng(0)
    (a, x), (b, y), (c, z) = (rng.standard_normal((2, length)) for length in (60, 12, 5))
    # Rank 3 with border rank 2.
    values = sum(np.einsum("i,j,k", *vectors) for vectors in ((x, b, c), (a, y, c), (a, b, z)))
    values += 0.1 * rng.standard_normal(values.shape)
    unpenalized, penalized = (fit_model(values, ranks=[2], lambdas=[0], weight_penalty=mu) for mu in (0, 0.3))
    assert unpenalized.degeneracy == pytest.approx(tlviz.factor_tools.degeneracy_score(unpenalized.cp))
    assert unpenalized.status.tolist() == ["cancelling"] * 2
    assert "degenerate" in get_messages(unpenalized)
    assert not unpenalized.recommended
    assert unpenalized.search.cells.n_matched.max() == 0
    assert penalized.degeneracy > unpenalized.degeneracy + 0.1


@pytest.mark.parametrize("offset", [1e5, 1e9])
def test_large_offset_is_reported_and_components_are_recovered(offset):
    model = fit_model(make_tensor() + offset)
    assert model.robust.tolist() == [True, True]
    assert (model.findings[0].code, model.findings[0].severity) == ("large_offset", "note")


def test_one_sample_component_is_not_a_result():
    values = make_tensor(shape=(200, 12, 4))
    values[:, 3] += 3 * np.random.default_rng(0).standard_normal((200, 1))
    model = fit_model(values, ranks=[1, 2, 3, 4], bootstraps=4)
    assert model.status.tolist() == ["result", "result", "one_sample"]
    assert "(sample4)" in get_messages(model)["one_sample"]


def test_depth_component_is_not_a_result():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(5, 1, (80, 1, 1)) * rng.lognormal(0, 0.7, (12, 1)) * np.ones(4))
    model = fit_model(rankpick.load(counts, preprocess={"transform": "log1p", "center": True}))
    assert model.status.tolist() == ["depth"]
    assert "log2cpm" in model.findings[0].advice


def test_negative_values_are_reported_and_not_fitted_by_nonnegative_model():
    model, values = fit_model(nonneg_modes=["feature", "sample", "time"]), make_tensor()
    assert model.search.cells.mean_cv_sse.min() > 0.9 * (values[values < 0] ** 2).sum() / (values**2).sum()
    assert "are negative" in get_messages(model)["negative_values"]


@pytest.mark.parametrize("axis", [0, 2])
def test_unconnected_blocks_are_counted(axis):
    values = np.moveaxis(make_tensor(shape=(20, 12, 6)), axis, 0)
    values[:3, :6] = values[3:, 6:] = np.nan
    model = fit_model(np.moveaxis(values, 0, axis), ranks=[2])
    assert "2 unconnected blocks" in get_messages(model)["unconnected_blocks"]


@pytest.mark.parametrize("transform", ["log2cpm", "clr"])
def test_zeros_of_shallow_libraries_are_depth_after_normalization(transform):
    rng = np.random.default_rng(0)
    counts = rng.poisson(
        rng.lognormal(0, 1.5, (200, 1, 1)) * np.exp(np.outer(rng.normal(0, 1, 16), [1, 0.5, -0.5, -1]))
    )
    model = fit_model(rankpick.load(counts, preprocess={"transform": transform}), ranks=[1], lambdas=[0])
    assert model.status.tolist() == ["depth"]


def test_result_that_partly_follows_totals_is_reported():
    rng = np.random.default_rng(0)
    amounts = np.outer(rng.standard_normal(16), [1, 0.5, -0.5, -1])
    logs = 8 + 0.3 * amounts + 0.1 * rng.standard_normal((60, 16, 4))
    logs[0] = 11 + 0.5 * rng.standard_normal((16, 4))  # one abundant feature adds its own noise to the totals
    model = fit_model(rankpick.load(np.exp(logs).round(), preprocess={"transform": "log1p"}), ranks=[1], lambdas=[0])
    assert model.status.tolist() == ["result"]
    assert "partly follows sequencing depth" in get_messages(model)["depth_component"]


def test_two_results_that_raise_totals_together_are_not_reported():
    rng, modules = np.random.default_rng(0), np.eye(5)[:, :2].repeat(12, axis=0)
    subjects = rng.standard_normal((16, 1)) + 0.5 * rng.standard_normal((16, 2))
    logs = 8 + 0.5 * np.einsum("ir,jr,kr->ijk", modules, subjects, [[0, 0], [1, 0.3], [1, 1], [0.3, 1]])
    counts = np.exp(logs + 0.1 * rng.standard_normal(logs.shape)).round()
    model = fit_model(rankpick.load(counts, preprocess={"transform": "log1p"}), ranks=[2], lambdas=[0])
    assert model.status.tolist() == ["result", "result"]
    assert "depth_component" not in get_messages(model)


@pytest.mark.parametrize(
    ("columns", "expected_codes"),
    [
        ({"mean_cv_sse": [2, 1, 1.5]}, []),
        ({"mean_cv_sse": [3, 1.05, 1]}, ["rank_at_edge"]),
        ({"rank": [2, 3, 4], "mean_cv_sse": [1, 2, 3]}, ["rank_at_edge"]),
        ({"mean_cv_sse": [1.05, 1, 1.05]}, ["all_within_1se"]),
        ({"mean_cv_sse": [2, 1, 1.5], "se_cv_sse": np.nan}, ["single_score"]),
        ({"rank": [1, 1, 2], "lambda": [0, 1, 0], "mean_cv_sse": [1, 1, 2]}, ["lambda_at_edge"]),
    ],
)
def test_selection_findings_of_summary_table(columns, expected_codes):
    defaults = {"rank": [1, 2, 3], "lambda": 0.0, "se_cv_sse": 0.1, "mean_cv_fms": 0.9, "se_cv_fms": 0.1}
    selection = rankpick.select(pd.DataFrame(defaults | columns))
    assert [finding.code for finding in collect_selection_findings(selection)] == expected_codes


def test_selection_advice_omits_settings_in_use():
    grid = run_search(rankpick.load(make_tensor(), preprocess={"center": True}), se="paired")
    selection = replace(rankpick.select(grid.cells.assign(mean_cv_sse=0.5, se_cv_sse=0.1)), se="paired")
    advice = {finding.code: finding.advice for finding in collect_selection_findings(selection, grid)}
    assert advice["all_within_1se"] == "Try more bootstraps."


def test_grid_boundary_findings_are_dropped_for_overridden_values():
    grid, codes = run_search(ranks=[1, 2], lambdas=[0.01]), {"rank_at_edge", "lambda_at_edge"}
    assert get_messages(rankpick.refit(grid)).keys() >= codes
    assert not get_messages(rankpick.refit(grid, rank=1, lam=0)).keys() & codes
