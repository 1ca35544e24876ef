"""Scores, courses, and statements that are true of the data whatever the signs and the centering."""

import re
from itertools import product

import numpy as np
import pytest
import yaml
from context_helpers import ARM, add_covariates, make_dataset, make_model, make_study, set_preprocess

import rankpick
from rankpick import (
    associate,
    enrich,
    library_scores,
    load_context,
    member_table,
    sample_table,
    summarise,
    time_courses,
)
from rankpick.interpretation.associations import get_tested_scores

TREATED, JITTER = ARM == "treated", np.linspace(-0.05, 0.05, 12)
RISE = "rises from day 0 to day 7"


def make_summary(model, context):
    return summarise(model, context, associate(model, context), enrich(model, context))


def fit_model(dataset, rank):
    return rankpick.refit(rankpick.search(dataset, ranks=[rank], lambdas=[0], bootstraps=3, jobs=1, progress=False))


def test_library_scores_recover_planted_scores_with_missing_cells():
    rng = np.random.default_rng(0)
    genes, subjects, times = (rng.normal(size=(length, 2)) for length in (30, 12, 3))
    values = np.einsum("gr,sr,tr->gst", genes, subjects, times)
    values[rng.random(values.shape) < 0.1] = np.nan
    values[:, 4, 1] = np.nan
    dataset = make_dataset(values=values)
    model = make_model(dataset, [genes, subjects / 3, times])
    model.weights *= 3
    scores = library_scores(model, load_context(dataset))
    expected = np.delete(np.einsum("sr,tr->rst", subjects, times).reshape(2, -1), 13, axis=1).ravel()
    assert scores.observed.tolist() == pytest.approx(expected)
    assert scores.fitted.tolist() == pytest.approx(expected)
    assert scores.position[:3].tolist() == [0, 3, 7]


@pytest.mark.parametrize(("center", "axis"), [(False, None), ("within_sample", 2), ("across_samples", 1)])
def test_time_courses_are_group_means_of_the_uncentered_data(center, axis):
    dataset, model = make_study(TREATED + JITTER, noise=0.5, covariates={"arm": ARM}, preprocess={"center": center})
    scores = np.linalg.lstsq(model.factors[0], dataset.values.reshape(60, -1))[0].reshape(12, 3)
    if center:
        model.values, scores = dataset.values - dataset.values.mean(axis, keepdims=True), scores - scores.mean()
    treated = time_courses(model, load_context(dataset), by="arm").query("group == 'treated'")
    assert treated.observed.tolist() == pytest.approx(scores[TREATED].mean(axis=0))
    assert treated.se.tolist() == pytest.approx(scores[TREATED].std(axis=0, ddof=1) / np.sqrt(6))
    assert (treated.high - treated.observed).tolist() == pytest.approx(2.570582 * treated.se)


@pytest.mark.parametrize(
    ("subjects", "times", "keys", "expected"),
    [
        (TREATED, [0, 1, 2], {}, f"{RISE} in treated subjects, with little change in control subjects"),
        (
            TREATED,
            [0, 2, 0.5],
            {"time": "hours"},
            "rises from 0 h to a peak at 3 h, then falls, in treated subjects, with little change in control subjects",
        ),
        (
            ~TREATED,
            [0, -1, -2],
            {},
            "falls from day 0 to day 7 in control subjects, with little change in treated subjects",
        ),
        (np.ones(12), [0, 0.2, 2], {}, f"{RISE} in all subjects"),
        (np.arange(12) != 4, [0, 1, 2], {}, f"{RISE} in the subjects other than S04, with little change in S04"),
        (1.0 + TREATED, [0, 1, 2], {}, f"{RISE} in treated subjects, and less so in control subjects"),
        (TREATED - 0.4, [0, 1, 2], {}, f"{RISE} in treated subjects, and falls in control subjects"),
        (TREATED, [-1, -1.1, -1], {}, "is higher in control than in treated subjects throughout"),
        (TREATED - 0.5, [0.9, 2, 0.2], {}, "is higher in treated than in control subjects at day 3"),
        (TREATED - 0.5, [2, 0.4, 0], {}, "is higher in treated than in control subjects at day 0"),
        (TREATED - 0.5, [2, 1.6, 0], {}, "is higher in treated than in control subjects, most at day 0"),
        (
            TREATED,
            [0, 1, 2],
            {"time": "cell_type", "labels": ["B cells", "NK", "CD14 Mono"]},
            "is higher in treated than in control subjects in CD14 Mono",
        ),
        (
            np.arange(12),
            [0, -1, -2],
            {},
            "falls from day 0 to day 7 in subjects with higher age, and less so in subjects with lower age",
        ),
        (np.array([1, 2, 2, 1] * 3), [1, 0, -1], {}, "falls from day 0 to day 7 in all subjects"),
        (np.array([1, -1, -1, 1] * 3), [0, 1, 0], {}, "differs between subjects, most at day 3"),
        (
            np.isin(np.arange(12), [2, 5, 9]),
            [0, 1, 2],
            {},
            f"{RISE} in S02, S05 and S09, with little change in the other subjects",
        ),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_behaviour_does_not_depend_on_signs(subjects, times, keys, expected, sign):
    covariates = {"arm": ARM, "age": range(12)}
    dataset, model = make_study(sign * (subjects + JITTER), sign * np.array(times), covariates=covariates, **keys)
    assert (
        make_summary(model, load_context(dataset, covariates="age" if "age" in expected else "arm")).behaviour[1]
        == expected
    )


def test_behaviour_omits_a_shape_that_only_the_model_has():
    dataset, model = make_study(TREATED + JITTER - 0.5, [2, 0.8, 0.2], covariates={"arm": ARM})
    model.factors[2][:, 0] = [2, 1, -1.2]
    summary = make_summary(model, load_context(dataset))
    assert summary.behaviour[1] == "is higher in treated than in control subjects at day 0"


def test_behaviour_omits_time_without_a_time_profile():
    dataset, model = make_study(TREATED + JITTER, covariates={"arm": ARM})
    model.has_time_profile[0] = False
    context = load_context(dataset)
    assert make_summary(model, context).behaviour[1] == "is higher in treated than in control subjects on average"
    assert associate(model, context).direction.tolist() == ["higher in treated than in control"]
    assert make_summary(model, load_context(dataset, covariates=[])).behaviour[1] == "differs between subjects"


def test_behaviour_states_no_direction_for_a_chance_profile_of_mixed_sign():
    dataset, model = make_study(TREATED + JITTER, [1, -1.1, 0.2], covariates={"arm": ARM})
    model.has_time_profile[0] = False
    context = load_context(dataset)
    assert make_summary(model, context).behaviour[1] == "differs between subjects, and is associated with arm"
    assert associate(model, context).direction.tolist() == ["none"]


def test_direction_of_crossing_groups_names_the_time_that_the_sentence_names():
    dataset, model = make_study(TREATED + JITTER - 0.4, [-1.2, 0, 1], covariates={"arm": ARM})
    context = load_context(dataset)
    assert make_summary(model, context).behaviour[1].startswith(f"{RISE} in treated subjects")
    assert (
        associate(model, context).set_index("term").direction["level"] == "higher in treated than in control at day 7"
    )


def test_sentence_of_an_interaction_states_the_tested_contrast():
    dataset, model = make_study(5.0 + TREATED + JITTER, covariates={"arm": ARM})
    model.sample_scores = np.arange(12.0)[:, None] // 2
    context = load_context(dataset)
    assert make_summary(model, context).behaviour[1] == f"{RISE} in treated subjects, and less so in control subjects"
    row = associate(model, context).iloc[0]
    assert (row.direction, row["at"]) == ("rises more in treated than in control from day 0 to day 7", "7")


def test_behaviour_leads_with_a_change_that_one_group_only_makes_later():
    dataset, model = make_study(np.ones(12) + JITTER, [0, 1, 2], covariates={"arm": ARM})
    dataset.values[:, :, 1] += np.outer(model.factors[0], np.where(TREATED, 0.9, -0.9))
    behaviour = make_summary(model, load_context(dataset)).behaviour[1]
    assert behaviour == f"{RISE} in all subjects, and rises more in treated than in control from day 0 to day 3"


@pytest.mark.parametrize(("time", "when"), [("day", "at day 3"), ("tissue", "at tissue 3")])
def test_behaviour_omits_the_means_that_across_samples_removes(time, when):
    loadings = np.array([1, -1, -1, 1] * 3) + JITTER
    dataset, model = make_study(loadings, [0, 1, 0], time=time, preprocess={"center": "across_samples"})
    model.values = dataset.values.copy()
    dataset.values[:, :, 2] += 3 * model.factors[0]
    assert make_summary(model, load_context(dataset)).behaviour[1] == f"differs between subjects, most {when}"


def test_sentence_names_the_strongest_members_whatever_their_sign():
    dataset, model = make_study(np.ones(12), genes=[1, 0, 2, -3, 0.5])
    sentence = make_summary(model, load_context(dataset)).sentence[1]
    assert sentence == f"{RISE} in all subjects; 4 genes, led by g3 (opposite direction), g2 and g0"


def test_sentence_remarks_once_if_all_leading_members_are_down():
    dataset, model = make_study(np.ones(12), genes=[-2, 1, 1, -3, -1.5])
    sentence = make_summary(model, load_context(dataset)).sentence[1]
    assert sentence == f"{RISE} in all subjects; 5 genes, led by g3, g0 and g4, which vary inversely with the score"


@pytest.mark.parametrize("time", ["day", "cell_type"])
def test_sentence_follows_a_centered_group_whose_course_differs(time):
    species, site = np.repeat(["apul", "peve", "ptua"], 8), np.array(["north", "south"] * 12)
    loadings = (species == "apul") * (1 + 0.2 * (site == "north")) + np.random.default_rng(0).normal(0, 0.03, 24)
    keys = {"time": time, "groups": species, "preprocess": {"center": "group"}}
    dataset, model = make_study(loadings, [-1, 0, 1], noise=0.02, covariates={"site": site}, **keys)
    summary = make_summary(model, load_context(dataset)).loc[1]
    assert (summary.covariate, summary.group_by) == ("group", "group")
    assert f"for group × {time.replace('_', ' ')}, adjusted for site; also associated with site" in summary.sentence
    if time == "day":
        assert summary.behaviour.startswith(f"{RISE} in apul subjects, with little change in peve and ptua")
    else:  # the groups' levels are removed, so none can be called higher
        assert summary.behaviour.endswith("and is associated with group × cell type")


def test_sentence_flags_a_leading_member_whose_own_values_disagree():
    genes = np.c_[[2, 1.5, 1.4, 1, 1, 1], [-3, 0, 0, 0, 0, 0]]
    dataset, model = make_study(np.ones((12, 2)), np.c_[[0, 1, 2], [0, 0.5, 2]], genes)
    sentence = make_summary(model, load_context(dataset)).sentence[1]
    assert sentence == f"{RISE} in all subjects; 6 genes, led by g0 (outweighed by other effects), g1 and g2"


def test_effect_size_is_the_stated_contrast_in_unscaled_units():
    dataset, model = make_study(TREATED, genes=[1.5, -1, 0], covariates={"arm": ARM})
    model.feature_scales = np.array([2.0, 4.0, 1.0])
    model.values = dataset.values / model.feature_scales[:, None, None]
    table = member_table(model, load_context(dataset))
    assert table.effect_size.tolist() == pytest.approx([3, -2])
    assert table.effect_contrast[0] == "treated subjects at day 7 minus treated subjects at day 0"


def test_effect_size_compares_groups_if_a_shared_course_dominates_the_change():
    genes = np.c_[[1.5, -1, 1, 0], [-2, 2, 0, 3]]
    dataset, model = make_study(
        np.c_[TREATED, np.ones(12)], np.c_[[0, 1, 2], [0, 2, 2]], genes, covariates={"arm": ARM}
    )
    table = member_table(model, load_context(dataset)).query("component == 1")
    assert table.effect_size.tolist() == pytest.approx(2 * table.loading / table.loading.iloc[0] * 1.5)
    assert table.effect_contrast.iloc[0] == "treated subjects at day 7 minus control subjects at day 7"


def test_sentence_calls_a_significant_effect_small():
    dataset, model = make_study(TREATED + JITTER, covariates={"arm": ARM})
    context = load_context(dataset)
    associations, enrichment = associate(model, context), enrich(model, context)
    assert "small" not in summarise(model, context, associations, enrichment).sentence[1]
    sentence = summarise(model, context, associations.assign(effect_magnitude="small"), enrichment).sentence[1]
    assert "(q = 0.002 for arm; a small effect)" in sentence


@pytest.mark.parametrize(("offset", "is_named"), [(0, True), (5, False)])
def test_sentence_names_the_closest_covariate_only_without_a_shared_course(offset, is_named):
    loadings = offset + np.array([1, -1, -1, 1] * 3) + JITTER
    dataset, model = make_study(loadings, covariates={"arm": ARM})
    model.evidence = np.array(["design"])
    context = load_context(dataset)
    associations = associate(model, context).assign(p_adjusted=0.03)
    sentence = summarise(model, context, associations, enrich(model, context)).sentence[1]
    assert ("the closest covariate is arm" in sentence) == is_named


def test_within_sample_statements_compare_changes_and_not_levels():
    levels = np.random.default_rng(1).normal(0, 5, 12) - 4 * TREATED
    keys = {"covariates": {"arm": ARM}, "preprocess": {"center": "within_sample"}}
    dataset, model = make_study(TREATED + JITTER / 10, noise=0.02, **keys)
    dataset.values[:] += model.factors[0][:, :, None] * levels[:, None]
    model.values = dataset.values - dataset.values.mean(axis=2, keepdims=True)
    context = load_context(dataset)
    assert (
        make_summary(model, context).behaviour[1]
        == f"{RISE} in treated subjects, with little change in control subjects"
    )
    test = associate(model, context).query("term == 'level'").iloc[0]
    assert test.direction == "higher in treated than in control at day 7, relative to day 0"
    assert test.effect == pytest.approx(1)
    drawn = get_tested_scores(library_scores(model, context), context, test)
    assert drawn.sort_values("sample").score.to_numpy() == pytest.approx(2.0 * TREATED, abs=0.05)


def test_behaviour_states_no_change_that_only_cancels_another_component():
    genes = np.repeat(np.linspace(2, 1, 20)[:, None], 2, axis=1)
    subjects, times = np.c_[TREATED - 0.4 * ~TREATED + JITTER, 0.4 * ~TREATED], np.c_[[0, 1, 2], [0, 1, 2]]
    dataset, model = make_study(subjects, times, genes, covariates={"arm": ARM})
    behaviour = make_summary(model, load_context(dataset)).behaviour[1]
    assert behaviour == f"{RISE} in treated subjects, with little change in control subjects"


def test_sentence_of_a_small_study_names_a_covariate_that_separates_its_subjects():
    dataset, model = make_study([0.01, 0.02, 0.03, 1, 1.1, 1.2], covariates={"arm": np.repeat(["sham", "drug"], 3)})
    summary = make_summary(model, load_context(dataset)).loc[1]
    assert summary.sentence.startswith(
        f"{RISE} on average (the closest covariate is arm, not significant: q = 0.1 with n = 6)"
    )
    assert summary.group_by == "arm"


def test_behaviour_credits_a_recovery_to_the_group_that_makes_it():
    dataset, model = make_study(TREATED + JITTER / 10 + 0.01, [2, 1, 0], covariates={"arm": ARM})
    assert (
        make_summary(model, load_context(dataset))
        .behaviour[1]
        .endswith("falls from day 0 to day 7 in treated subjects, with little change in control subjects")
    )


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([1, 1.05, 0], "in placebo and statin subjects, with little change in blocker subjects"),
        ([0, 1, 0.05], "in statin subjects, with little change in placebo and blocker subjects"),
        ([0.5, 1, 0], "in statin subjects, with little change in blocker subjects"),
    ],
)
def test_behaviour_joins_arms_that_respond_alike(responses, expected):
    arm = np.repeat(["placebo", "statin", "blocker"], 4)
    dataset, model = make_study(np.repeat(responses, 4) + JITTER / 10, covariates={"arm": arm})
    assert make_summary(model, load_context(dataset)).behaviour[1] == f"{RISE} {expected}"


def test_sentence_names_both_factors_of_a_factorial_design():
    genotype, diet = np.repeat([0, 1], 12), np.tile(np.repeat([0, 1], 6), 2)
    covariates = {"genotype": np.array(["wild", "mutant"])[genotype], "diet": np.array(["chow", "fat"])[diet]}
    dataset, model = make_study(1.2 * genotype + diet + np.tile(JITTER[:6], 4), covariates=covariates)
    sentence = make_summary(model, load_context(dataset)).sentence[1]
    assert re.search(r"for genotype, adjusted for diet; also associated with diet.*: .* in fat than in chow", sentence)


def test_sentence_of_a_crossover_states_the_treatment_effect():
    is_drug = np.c_[TREATED, ~TREATED]
    covariates = {"sequence": np.where(TREATED, "AB", "BA"), "treatment": np.where(is_drug, "drug", "placebo").ravel()}
    dataset, model = make_study(TREATED - 0.5 + JITTER, [1, -1], noise=0.02, labels=[1, 2], covariates=covariates)
    context = load_context(dataset)
    treatment = associate(model, context).set_index("covariate").loc["treatment"]
    assert (treatment.reported, treatment.adjusted_for) == (True, "")
    assert re.search("drug than (in )?placebo", make_summary(model, context).sentence[1])


def test_behaviour_ignores_subjects_and_times_that_were_hardly_measured():
    dataset, model = make_study(np.ones(12) + JITTER, [5, 0, 1, 2], labels=[-7, 0, 3, 7])
    dataset.values[:, 1:, 0] = dataset.values[:, :4, 3] = np.nan
    assert make_summary(model, load_context(dataset)).behaviour[1] == f"{RISE} in all 8 measured subjects"


def test_behaviour_names_a_later_change_that_exceeds_the_first():
    dataset, model = make_study(np.ones(12) + JITTER, [0, -2, 3])
    assert make_summary(model, load_context(dataset)).behaviour[1] == (
        "falls from day 0 to a minimum at day 3, then rises well past its start by day 7, in all subjects"
    )


def test_behaviour_states_no_difference_that_only_cancels_another_component():
    genes = np.repeat(np.linspace(2, 1, 20)[:, None], 2, axis=1)
    subjects, times = np.c_[TREATED + JITTER, TREATED + JITTER], np.c_[[2, 0, 1], [-1.99, 0, 0]]
    dataset, model = make_study(subjects, times, genes, covariates={"arm": ARM})
    context = load_context(dataset)
    assert "at day 0" not in make_summary(model, context).behaviour[1]
    assert associate(model, context).query("component == 1 and term == 'level'")["at"].item() == "7"


def test_behaviour_states_only_group_differences_if_a_removed_batch_coincides_with_time():
    covariates = {"arm": ARM, "batch": ["a", "b", "b"] * 12}
    dataset, model = make_study(TREATED - 0.5 + JITTER, [0, 0.4, 2], covariates=covariates)
    dataset = model.dataset = set_preprocess(dataset, center=True, remove=["batch"])
    context = load_context(dataset)
    assert make_summary(model, context).behaviour[1] == "is higher in treated than in control subjects at day 7"
    assert [finding.code for finding in context.findings] == ["removed_with_batch"]


def test_behaviour_joins_an_arm_that_lacks_one_time_and_never_leads_with_one_subject():
    arm = np.repeat(["placebo", "statin", "fibrate", "sham"], [4, 4, 3, 1])
    dataset, model = make_study(np.repeat([0, 1, 0.95, 2], [4, 4, 3, 1]) + JITTER / 10, covariates={"arm": arm})
    dataset.values[:, arm == "fibrate", 1] = np.nan
    assert make_summary(model, load_context(dataset)).behaviour[1] == (
        f"{RISE} in statin and fibrate subjects, with little change in placebo subjects"
    )


def test_within_sample_statements_start_at_a_time_that_both_arms_have():
    keys = {"covariates": {"arm": ARM}, "preprocess": {"center": "within_sample"}}
    dataset, model = make_study(TREATED + JITTER / 10, **keys)
    dataset.values[:, TREATED, 0] = np.nan
    model.values = dataset.values - np.nanmean(dataset.values, axis=2, keepdims=True)
    assert associate(model, load_context(dataset)).set_index("term").direction.to_dict() == {
        "level": "higher in treated than in control at day 7, relative to day 3",
        "interaction": "rises more in treated than in control from day 3 to day 7",
    }


def test_within_sample_effect_between_groups_is_relative_to_the_baseline():
    keys = {"covariates": {"arm": ARM}, "preprocess": {"center": "within_sample"}}
    dataset, model = make_study(TREATED, [-2, -1.5, 0], [1.5, 1], time="tissue", labels=["gut", "lung", "skin"], **keys)
    model.values = dataset.values - dataset.values.mean(axis=2, keepdims=True)
    table = member_table(model, load_context(dataset))
    assert table.effect_size.tolist() == pytest.approx([3, 2])
    assert table.effect_contrast[0] == "treated subjects in skin minus control subjects in skin, relative to gut"


def test_behaviour_states_the_main_effect_of_a_further_mode():
    factors = [np.asarray(column, float)[:, None] for column in ([2, 1], 1 + JITTER, [1, 1, 1], [0, 3, 0])]
    labels = [["a", "b"], [f"M{n}" for n in range(12)], [0, 3, 7], ["gut", "lung", "skin"]]
    values = np.einsum("gr,sr,tr,kr->gstk", *factors)
    dataset = rankpick.load(values, modes=["gene", "mouse", "day", "tissue"], labels=labels)
    model, context = make_model(dataset, factors), load_context(dataset)
    assert make_summary(model, context).behaviour[1] == "is higher for tissue lung than elsewhere, on average"
    assert member_table(model, context).effect_size.tolist() == pytest.approx([6, 3])


def test_sample_table_marks_the_least_typical_sample():
    dataset, model = make_study(np.ones(12), noise=0.1)
    dataset.values[:, 7] += np.random.default_rng(1).normal(0, 0.5, (60, 3))
    table = sample_table(model, load_context(dataset))
    assert table.subject[table.least_typical].tolist() == ["S07"]
    assert table.misfit[7] == pytest.approx(5, rel=0.2)


@pytest.mark.parametrize(("first", "second"), list(product((1, -1), repeat=2)))
def test_sentence_holds_further_modes_at_their_strongest(first, second):
    columns = [np.ones(5), first * np.array([0.2, -1]), first * second * (TREATED + JITTER), second * np.arange(3)]
    factors = [column[:, None] * 1.0 for column in columns]
    labels = [list("abcde"), ["gut", "lung"], [f"M{n}" for n in range(12)], [0, 3, 7]]
    values, modes = np.einsum("gr,kr,sr,tr->gkst", *factors), ["gene", "tissue", "mouse", "day"]
    dataset = rankpick.load(values, modes=modes, labels=labels, sample_mode="mouse", groups=ARM)
    assert make_summary(make_model(dataset, factors), load_context(dataset)).sentence[1] == (
        "falls from day 0 to day 7 in treated mice, with little change in control mice (shown for tissue lung) "
        "(q = 0.002 for group); 5 genes, led by a, b and c"
    )


SHAPES = {  # the planted means of the control and of the treated arm
    "rise": ([0, 0, 0, 0], [0, 1, 2, 2.5]),
    "fall": ([0, 0, 0, 0], [0, -1, -2, -2.5]),
    "transient": ([0, 0, 0, 0], [0, 2.5, 1, 0]),
    "baseline": ([0, 0, 0, 0], [2.5, 1.5, 0.5, 0]),
    "crossing": ([1.2, 0.4, -0.4, -1.2], [-1.2, -0.4, 0.4, 1.2]),
}


def check_behaviour(text, means):
    """Assert each direction in `text` of `means`, a course for each arm. Return the number of claims."""
    claims = []
    pattern = r"(rises|falls) from day (\d) to (a \w+ at )?day (\d)(?:, then \w+,)? (?:in (\w+) subjects|on average)"
    for verb, start, extreme, end, group in re.findall(pattern, text):
        sign, start, end = 1 if verb == "rises" else -1, int(start), int(end)
        course = means.get(group, sum(means.values()) / 2)
        change = sign * (course[end] - course[start])
        is_undone = (sign * (course[end] - course[end:])).max() / change
        claims += [change > 0, is_undone > 0.3 if extreme else is_undone < 0.7]
        for contrast, other in re.findall(
            r"(little change|less so|rises|falls)(?: until day \d)? in (\w+) subjects", text
        ):
            ratio = sign * (means[other][end] - means[other][start]) / change
            claims.append({"little change": abs(ratio) < 0.55, "less so": 0 < ratio < 1}.get(contrast, ratio < 0))
    for higher, lower, when in re.findall(r"higher in (\w+) than in (\w+)(.*?)(?:, and [rf]|$)", text):
        differences = means[higher] - means[lower]
        claims += [differences.min() > 0] if "throughout" in when else []
        claims += [differences.mean() > 0] if "on average" in when else []
        claims += [(differences[int(day)] < 0) == bool(word) for word, day in re.findall(r"(lower )?at day (\d)", when)]
    assert all(claims), text
    return len(claims)


@pytest.mark.parametrize("center", [False, True, "within_sample", "across_samples"])
@pytest.mark.parametrize("shape", SHAPES)
def test_stated_directions_hold_in_uncentered_group_means(shape, center):
    rng = np.random.default_rng([list(SHAPES).index(shape), len(str(center))])
    arm = np.array(["control", "treated"] * 8)
    genes = np.r_[rng.uniform(0.8, 1.5, 20) * rng.choice([1, -1], 20, p=[0.7, 0.3]), np.zeros(60)]
    courses = np.array(SHAPES[shape])[np.arange(16) % 2] * rng.normal(1, 0.15, (16, 1))
    values = genes[:, None, None] * courses + rng.normal(0, 0.6, (80, 16, 4))
    if center:
        values += rng.normal(6, 2, (80, 1, 1)) + rng.normal(0, 0.3, (80, 16, 1))
    dataset = add_covariates(make_dataset(range(4), values, {"center": center}), arm=arm)
    model, context = fit_model(dataset, 1), load_context(dataset)
    members, tests = member_table(model, context), associate(model, context)
    signs = np.where(members.direction == "up", 1, -1)
    scores = (signs[:, None, None] * dataset.tensor.sel(gene=members.feature.tolist()).values).mean(axis=0)
    means = {group: scores[arm == group].mean(axis=0) for group in ("control", "treated")}
    assert check_behaviour(make_summary(model, context).behaviour[1], means)
    assert check_behaviour(
        tests.query("term == 'level'").direction.item() + ("" if model.has_time_profile[0] else " on average"), means
    )
    assert (members.effect_size * signs).mean() > 1
    drawn = time_courses(model, context, by="arm").observed
    assert np.corrcoef(drawn, np.concatenate(list(means.values())))[0, 1] > 0.99


def summarise_params(params, rank):
    dataset = rankpick.load(params["data"], preprocess=params["preprocess"])
    context = load_context(dataset, annotation=params.get("annotation"), gene_sets=params.get("gene_sets"))
    return make_summary(fit_model(dataset, rank), context)


def test_summary_of_trial_example_states_planted_effects(root, monkeypatch):
    monkeypatch.chdir(root)
    summary = summarise_params(yaml.safe_load((root / "params/trial_sim.yml").read_text()), 3)
    assert summary.up_set.notna().all()
    behaviours = dict(zip(summary.up_set, summary.behaviour, strict=True))
    assert behaviours["Simulated drug response"].startswith(
        "rises from day 0 to a peak at day 3, then falls, in treated"
    )
    assert "a peak at day 1, then falls, in subjects with higher age" in behaviours["Simulated early stress"]
    assert behaviours["Simulated recovery"] == f"{RISE} in all subjects"


def test_summary_of_influenza_states_interferon_rise_in_symptomatic(shared_data):
    flu = shared_data / "flu"
    data = {"path": flu / "expression.csv.gz", "modes": ["gene", "subject", "hours"], "samples": flu / "samples.csv"}
    params = {"data": data, "preprocess": {"center": True}, "gene_sets": flu / "reactome.gmt"}
    first = summarise_params(params, 2).sort_values("q").iloc[0]
    assert first.behaviour.startswith("rises from 0 h to 77 h in sx subjects")
    assert first.q < 0.005
    assert first.up_set.startswith("Interferon")
