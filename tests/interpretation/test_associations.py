"""The table of covariate tests, against SciPy and least squares."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from context_helpers import ARM, add_covariates, make_dataset, make_model, make_study, set_preprocess
from scipy import stats

from rankpick import InputError, associate, enrich, library_scores, load_context, member_table, sample_table
from rankpick.interpretation.associations import get_tested_scores, significant_associations


def associate_levels(model, context):
    return associate(model, context).query("term == 'level'").reset_index(drop=True)


@pytest.mark.parametrize("count", [16, 80])
def test_associate_ignores_a_shared_trend_but_finds_a_real_link(count):
    rng = np.random.default_rng(count)
    genes, shock = rng.normal(size=(30, 1)), rng.normal(size=(count, 3))
    scores = np.array([0, 5, 10]) + shock
    values = genes[:, :, None] * scores
    values[:, np.arange(0, count, 2), rng.integers(3, size=count // 2)] = np.nan
    dataset = make_dataset(values=values)
    trend, linked = np.array([0, 5, 10]) + rng.normal(size=(count, 3)), -shock + rng.normal(0, 0.3, (count, 3))
    plate = np.where(shock > 0.5, "x", np.where(shock < -0.5, "y", "z"))
    context = load_context(add_covariates(dataset, trend=trend.ravel(), linked=linked.ravel(), plate=plate.ravel()))
    model = make_model(dataset, [genes, np.ones((count, 1)), np.array([[0], [5], [10.0]])])
    table = associate(model, context).set_index("covariate")
    assert stats.spearmanr(trend.ravel(), scores.ravel()).pvalue < 1e-6
    assert table.p.trend > 0.05
    assert max(table.p.linked, table.p.plate) < 0.005
    assert table.effect.linked < -0.8
    assert table.direction.plate == "highest in x, lowest in y"
    assert table.n.max() <= count


def test_associate_without_covariates_is_empty():
    dataset, model = make_study(np.arange(12))
    table = associate(model, load_context(dataset))
    assert table.empty
    assert list(table)[:7] == ["component", "covariate", "test", "n", "effect", "p", "q"]
    assert isinstance(sample_table(model, load_context(dataset)), pd.DataFrame)


def test_associate_averages_replicates_and_drops_missing_values():
    loadings = np.random.default_rng(0).normal(size=24)
    dataset, model = make_study(loadings, samples=[f"P{n // 2:02}" for n in range(24)], replicates=["a", "b"] * 12)
    context = load_context(add_covariates(dataset, arm=[*ARM[:-1], None]))
    means = loadings.reshape(12, 2).mean(axis=1)
    (row,) = associate_levels(model, context).itertuples()
    assert (row.n, row.p) == (11, pytest.approx(stats.mannwhitneyu(means[1:11:2], means[::2]).pvalue))
    assert sample_table(model, context).component_1.tolist() == pytest.approx(means)


def test_associate_tests_only_results_and_corrects_them_together():
    rng = np.random.default_rng(0)
    subjects = rng.normal(size=(12, 3)) - np.outer(np.arange(12) % 2, [9, 0, 0])
    covariates = {"arm": ARM, "age": range(12), "site": list("xyz") * 4}
    dataset, model = make_study(subjects, rng.random((3, 3)), rng.normal(size=(60, 3)), covariates=covariates)
    model.robust[2] = False
    table = associate(model, load_context(dataset))
    assert table.component.tolist() == [1] * 6 + [2] * 6
    assert table.q.tolist() == pytest.approx(stats.false_discovery_control(table.p))
    row = table[table.covariate == "arm"].iloc[0]
    assert (row.effect, row.higher, row.lower, row.effect_magnitude) == (
        pytest.approx(-1),
        "control",
        "treated",
        "large",
    )
    unadjusted = table[table.adjusted_for == ""]
    assert unadjusted[["p_adjusted", "q_adjusted"]].to_numpy().tolist() == unadjusted[["p", "q"]].to_numpy().tolist()


def test_associate_permutes_within_removed_batches():
    sex = list("FFMM") * 3
    dataset, model = make_study(np.array([sex]).T == "M", covariates={"batch": [1, 2] * 6, "arm": ARM, "sex": sex})
    (row,) = associate_levels(model, load_context(set_preprocess(dataset, remove=["batch"]))).itertuples()
    # Each batch has 20 ways to pick three males, and one pair of picks in each direction is as extreme.
    assert (row.covariate, row.effect, row.p) == ("sex", pytest.approx(1), pytest.approx(2 / 400, abs=0.002))


def test_associate_tests_a_removed_covariate_only_in_interaction_with_time():
    covariates = {"batch": list("aabb") * 3, "arm": ARM}
    dataset, model = make_study(np.array(covariates["batch"]) == "a", [-1, 0, 1], noise=0.1, covariates=covariates)
    dataset = set_preprocess(dataset, remove=["batch"])
    table = associate(model, load_context(dataset)).set_index("covariate")
    assert set(table.index) == {"batch × day", "arm", "arm × day"}
    assert table.reported["batch × day"]
    assert set(associate(model, load_context(dataset, covariates="arm")).variable) == {"arm"}


def test_associate_adjusts_for_a_removed_number():
    dataset, model = make_study(ARM == "treated", covariates={"arm": ARM, "age": 20 + 3 * np.arange(12)})
    (row,) = associate_levels(model, load_context(set_preprocess(dataset, remove=["age"]))).itertuples()
    assert (row.covariate, row.n, row.higher, row.reported) == ("arm", 12, "treated", True)


@pytest.mark.parametrize("count", [30, 90])
def test_adjusted_p_value_equals_partial_f_test_on_ranks(count):
    rng = np.random.default_rng(1)
    age, site = rng.normal(size=count), rng.integers(3, size=count)
    dose = age + rng.normal(size=count)
    loadings = age + site + 0.3 * dose + rng.normal(size=count)
    dataset, model = make_study(loadings, covariates={"dose": dose, "age": age, "site": site})
    (row,) = associate_levels(model, load_context(dataset, covariates="dose", adjust=["age", "site"])).itertuples()
    reduced = np.c_[np.eye(3)[site], stats.rankdata(age)]
    errors = [
        np.linalg.lstsq(design, stats.rankdata(loadings))[1][0]
        for design in (reduced, np.c_[reduced, stats.rankdata(dose)])
    ]
    expected = stats.f.sf((errors[0] - errors[1]) / errors[1] * (count - 5), 1, count - 5)
    assert row.adjusted_for == "age; site"
    assert row.p_adjusted == pytest.approx(expected, rel=0.15 if count == 30 else 1e-9)


def test_associate_drops_a_covariate_that_only_follows_the_arm():
    arm, sex = np.repeat(["control", "treated"], 20), np.repeat(list("FMFM"), [16, 4, 4, 16])
    loadings = 5 * (arm == "treated") + np.random.default_rng(0).normal(size=40)
    dataset, model = make_study(loadings, noise=0.1, covariates={"sex": sex, "arm": arm})
    table = associate(model, load_context(dataset))
    assert table.set_index("covariate").q["sex"] < 0.05
    assert significant_associations(table).covariate.tolist() == ["arm", "arm × day"]


def test_associate_reports_the_strongest_of_inseparable_covariates():
    rng = np.random.default_rng(0)
    age = np.arange(20.0)
    covariates = {"age": age, "height": age + rng.normal(0, 0.6, 20)}
    dataset, model = make_study(age + rng.normal(0, 4, 20), times=[1, 1, 1], noise=1, covariates=covariates)
    (row,) = significant_associations(associate(model, load_context(dataset))).itertuples()
    assert row.q < 0.05 < row.q_adjusted
    assert {row.covariate, row.confounded_with} == {"age", "height"}


def test_independent_unit_permutes_whole_units():
    donors = np.repeat(np.arange(10), [3, 1, 2, 1, 1, 2, 1, 3, 1, 1])
    covariates = {"donor": [f"d{n}" for n in donors], "species": np.where(donors < 4, "chimp", "human")}
    dataset, model = make_study(donors, covariates=covariates)
    table = associate(model, load_context(replace(dataset, independent_unit="donor"))).set_index("covariate")
    assert (table.n["species"], table.p["species"]) == (10, pytest.approx(2 / 210))
    assert table.p["species × day"] > 1 / 210 - 0.002


def test_independent_unit_compares_paired_samples_within_units():
    donors = np.arange(12) // 2
    dataset, model = make_study(10 * donors + (ARM == "treated"), covariates={"donor": donors, "arm": ARM})
    (row,) = associate_levels(model, load_context(replace(dataset, independent_unit="donor"))).itertuples()
    assert (row.higher, row.p) == ("treated", pytest.approx(2 / 64, abs=0.005))


@pytest.mark.parametrize(("times", "expected_share"), [([0, 1, 2], 1), ([1, 1, 1], 0.05)])
def test_interaction_needs_courses_that_differ(times, expected_share):
    subjects = np.tile(ARM == "treated", (40, 1)).T
    dataset, model = make_study(subjects, np.tile(times, (40, 1)).T, np.eye(40), noise=0.1, covariates={"arm": ARM})
    table = associate(model, load_context(dataset))
    shares = (table.p < 0.05).groupby(table.covariate).mean()
    assert shares.to_dict() == {"arm": 1, "arm × day": pytest.approx(expected_share, abs=0.051)}


def test_tested_scores_agree_with_direction_under_negative_time_loadings():
    dataset, model = make_study(ARM == "treated", [0, -1, -2], noise=0.1, covariates={"arm": ARM})
    context = load_context(dataset)
    tests = associate(model, context).set_index("term", drop=False)
    assert tests.direction["level"] == "higher in control than in treated at day 7"
    assert tests.direction["interaction"] == "falls more in treated than in control from day 0 to day 7"
    for term, label in {"level": "Score at day 7", "interaction": "Score, day 7 minus day 0"}.items():
        points = get_tested_scores(library_scores(model, context), context, tests.loc[term])
        assert points.attrs["label"] == label
        assert points.groupby("covariate").score.mean().tolist() == pytest.approx([0, -2], abs=0.05)


def test_tested_scores_of_a_library_covariate_are_relative_to_their_time():
    loadings = np.arange(12.0)
    dataset, model = make_study(loadings, covariates={"rin": np.outer(loadings, [1, 2, 3]).ravel()})
    context = load_context(dataset)
    points = get_tested_scores(library_scores(model, context), context, associate(model, context).iloc[0])
    assert points.score.tolist() == pytest.approx(np.outer(loadings - 5.5, [0, 1, 2]).ravel())
    assert points.covariate[3:6].tolist() == [1, 2, 3]


@pytest.mark.parametrize("function", [associate, enrich, library_scores, member_table, sample_table])
def test_context_of_another_dataset_is_rejected(function):
    dataset, model = make_study(np.arange(12), covariates={"arm": ARM})
    renamed = replace(dataset, labels=(dataset.labels[0], dataset.labels[1][::-1], dataset.labels[2]))
    with pytest.raises(InputError, match="differ in their subject labels"):
        function(model, load_context(renamed))
    with pytest.raises(InputError, match="differ in their values"):
        function(model, load_context(replace(dataset, values=dataset.values[:, ::-1])))
