"""The partition of variation among design terms, against sums of squares and under null hypotheses."""

import numpy as np
import pytest
from context_helpers import ARM, add_covariates, make_dataset, make_study, set_preprocess

from rankpick import load, load_context
from rankpick.interpretation import design_effects, find_missed_effects

TREATED = ARM == "treated"


@pytest.mark.parametrize("feature_count", [10, 200])
def test_design_effects_equal_balanced_sums_of_squares(feature_count):
    values = np.random.default_rng(0).normal(size=(feature_count, 12, 3))
    dataset = add_covariates(make_dataset(values=values), arm=ARM)
    table = design_effects(dataset, load_context(dataset)).set_index("term")
    centered = values - values.mean(axis=(1, 2), keepdims=True)
    cells = np.stack([centered[:, group == ARM].mean(axis=1) for group in ARM], axis=1)
    day, arm = centered.mean(axis=1, keepdims=True), cells.mean(axis=2, keepdims=True)
    effects = {
        "day": day,
        "subject": centered.mean(axis=2, keepdims=True) - arm,
        "arm": arm,
        "arm × day": cells - arm - day,
    }
    expected = {term: (effect**2).mean() / (centered**2).mean() for term, effect in effects.items()}
    assert table.variance_share.to_dict() == pytest.approx(expected)
    assert table.captured_share.isna().all()
    assert table.chance_share.tolist() == pytest.approx(np.array([2, 10, 1, 2]) / 35, rel=0.25)


@pytest.mark.parametrize(("profile", "is_significant"), [([-1, 0, 1], True), ([1, 1, 1], False)])
def test_design_effects_test_a_centered_group_against_time(profile, is_significant):
    dataset, _ = make_study(TREATED - 0.5, profile, noise=0.5, groups=ARM, preprocess={"center": "group"})
    table = design_effects(dataset, load_context(dataset)).set_index("term")
    assert table.index.tolist() == ["day", "subject", "group × day"]
    assert (table.q["group × day"] < 0.05) == is_significant


def test_design_effects_report_a_term_that_the_results_miss():
    genes = np.eye(2).repeat(50, axis=0)
    subjects, times = np.c_[np.ones(12), TREATED - 0.5], np.c_[[-1, 0, 1], [2, 2, 2]]
    dataset, model = make_study(subjects, times, genes, noise=1, covariates={"arm": ARM})
    context = load_context(dataset)
    table = design_effects(model, context)
    assert table.term[table.q < 0.05].tolist() == ["day", "arm"]
    assert table.captured_share[table.q < 0.05].tolist() == pytest.approx([1, 1], abs=0.1)
    assert not find_missed_effects(table)
    model.robust[1] = False
    (finding,) = find_missed_effects(design_effects(model, context))
    assert "miss, wholly or mostly: arm (" in finding.message
    assert finding.message.endswith("0% captured).")


def test_design_effects_find_interactions_levels_and_library_covariates():
    rng = np.random.default_rng(0)
    rin = rng.normal(size=(12, 3))
    values = rng.normal(size=(100, 12, 3)) + rng.normal(size=(100, 12, 1)) + rng.normal(size=(100, 1, 1)) * rin
    values += rng.normal(size=(100, 1, 1)) * np.outer(TREATED - 0.5, [-2, 0, 2])
    dataset = add_covariates(make_dataset(values=values), arm=ARM, rin=rin.ravel())
    table = design_effects(dataset, load_context(dataset))
    assert table.term[table.q < 0.05].tolist() == ["subject", "arm × day", "rin"]


@pytest.mark.parametrize("scenario", ["dropout", "batches"])
def test_design_effects_hold_their_level(scenario):
    rng, arm, false_count = np.random.default_rng(0), np.repeat(["a", "b"], 8), 0
    batches = np.where(arm[:, None] == "a", [0, 0, 1], [0, 1, 1]) ^ (rng.random((16, 3)) < 0.2)
    for _ in range(40):
        values = rng.normal(size=(300, 16, 3)) + rng.normal(size=(300, 16, 1)) + rng.normal(size=(300, 1, 3))
        if scenario == "dropout":
            values[:, 10:, 2] = np.nan
        else:
            values += rng.normal(size=(300, 1, 1)) * batches
        dataset = add_covariates(make_dataset(values=values), arm=arm, rin=rng.random(48), batch=batches.ravel())
        dataset = set_preprocess(dataset, remove=["batch"] if scenario == "batches" else [])
        table = design_effects(dataset, load_context(dataset, covariates=["arm", "rin"])).set_index("term")
        assert table.q["day"] < 0.05
        false_count += (table.p[["arm", "arm × day", "rin"]] < 0.05).sum()
    assert false_count <= 0.08 * 120


def test_design_effects_accept_four_modes_in_any_order():
    values = np.random.default_rng(0).normal(size=(20, 2, 12, 3)) + np.arange(3)
    dataset = load(values, modes=["gene", "tissue", "mouse", "day"], sample_mode="mouse", groups=ARM)
    table = design_effects(dataset, load_context(dataset))
    assert table.term[table.q < 0.05].tolist() == ["day"]


def test_design_effects_name_modes_in_prose():
    dataset = make_dataset(list("abc"), np.random.default_rng(0).normal(size=(20, 12, 3)), time="cell_type", groups=ARM)
    terms = design_effects(dataset, load_context(dataset)).term
    assert terms.tolist() == ["cell type", "subject", "group", "group × cell type"]
