"""Confirmation of components by covariates and by shared courses."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import permutation_test
from search_helpers import run_search

import rankpick
from rankpick.config.params import read_params, validate_params
from rankpick.model_selection.evidence import (
    DESIGN_ALPHA,
    ComponentScores,
    _permute_jointly,
    _test_shared_course,
    collect_design_evidence,
)


def load_study(values, covariates, **keys):
    subjects, days = np.indices(values.shape[1:]).reshape(2, -1)
    sheet = pd.DataFrame({"library": [f"L{index}" for index in range(len(days))], "subject": subjects, "day": days})
    sheet = sheet.assign(**{name: np.asarray(column)[subjects] for name, column in covariates.items()})
    matrix = pd.DataFrame(values.reshape(len(values), -1), columns=sheet.library).rename(index="g{}".format)
    modes = ["gene", "subject", "day"]
    return rankpick.load(matrix.rename_axis("gene"), samples=sheet, modes=modes, preprocess={"center": True}, **keys)


def make_scores(scores):
    rank = scores.shape[1]
    return ComponentScores(scores, np.ones_like(scores), scores, np.eye(rank), np.ones(rank))


def test_single_test_equals_scipy_permutation_test():
    scores, arm = np.random.default_rng(0).standard_normal(7) + np.arange(7) / 2, np.arange(7) > 2
    unit_scores, basis = ((x - x.mean()) / np.linalg.norm(x - x.mean()) for x in (scores, arm))
    expected = permutation_test(
        (scores[arm], scores[~arm]), lambda a, b: abs(a.mean() - b.mean()), alternative="greater"
    ).pvalue
    assert _permute_jointly(unit_scores[:, None], [basis[:, None]], np.zeros(7, int)).item() == pytest.approx(expected)


def test_design_share_ignores_the_unshrunk_score_of_a_poorly_measured_sample():
    rng = np.random.default_rng(0)
    arm = np.resize([-1, 1], 20)
    context = rankpick.load_context(load_study(rng.standard_normal((5, 20, 3)), {"arm": np.resize(list("ab"), 20)}))
    loadings = (arm + 0.1 * rng.standard_normal(20))[:, None]
    model = make_scores(loadings)._replace(scores=loadings.copy())
    model.scores[0], model.variances[0] = 1000, 1e7
    [evidence] = collect_design_evidence([model], context)
    assert evidence.share == pytest.approx((arm @ loadings[:, 0]) ** 2 / 20)


def test_family_wise_error_holds_over_ranks_and_covariates():
    rng = np.random.default_rng(0)
    covariates = {"arm": np.resize(list("ab"), 20), "site": rng.permutation(np.resize(list("xyz"), 20))}
    context = rankpick.load_context(load_study(rng.standard_normal((5, 20, 3)), covariates))
    families = ([make_scores(rng.standard_normal((20, rank))) for rank in (1, 2, 3)] for _ in range(150))
    errors = [any(each.confirmed.any() for each in collect_design_evidence(models, context)) for models in families]
    assert np.mean(errors) <= 2.5 * DESIGN_ALPHA


@pytest.mark.parametrize(("independent_unit", "is_confirmed"), [(None, True), ("clone", False)])
def test_clones_do_not_count_as_independent(independent_unit, is_confirmed):
    rng = np.random.default_rng(0)
    covariates = {"arm": np.repeat(list("ab"), 10), "clone": np.repeat(list("wxyz"), 5)}
    dataset = load_study(rng.standard_normal((5, 20, 3)), covariates, independent_unit=independent_unit)
    scores = np.repeat([0, 0.2, 1, 1.2], 5)[:, None] + 0.01 * rng.standard_normal((20, 1))
    [evidence] = collect_design_evidence([make_scores(scores)], rankpick.load_context(dataset, covariates=["arm"]))
    assert evidence.confirmed.item() is is_confirmed


def test_shared_course_test_pays_for_chosen_profile():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(100):
        noise = rng.standard_normal((30, 10, 5))
        means = noise.mean(axis=1)
        profile = np.linalg.svd(means - means.mean(axis=1, keepdims=True))[2][0]
        p_values.append(_test_shared_course(noise, profile, np.arange(10)))
    assert np.mean(np.array(p_values) <= 0.05) <= 0.1
    course = 0.5 * rng.standard_normal((30, 1, 1)) * np.arange(5)
    assert _test_shared_course(noise + course, np.arange(5.0), np.arange(10)) <= DESIGN_ALPHA


def test_design_confirms_effect_too_weak_for_halves(tmp_path):
    rng = np.random.default_rng(0)
    arm = np.resize(["control", "treated"], 24)
    response = np.einsum("i,j,k", rng.choice([-0.27, 0.27], 900), arm == "treated", [0, 1, 1])
    dataset = load_study(response + rng.standard_normal(response.shape), {"arm": arm})
    model = rankpick.refit(run_search(dataset, ranks=[1, 2], checkpoints=tmp_path))
    assert model.evidence.tolist() == ["design"]
    without_covariates = rankpick.load_context(dataset, covariates=[])
    grid = run_search(dataset, ranks=[1, 2], checkpoints=tmp_path, context=without_covariates)
    assert grid.fits_computed == 0
    assert not rankpick.refit(grid).recommended


@pytest.mark.parametrize(
    ("case", "member_range"),
    [
        ("dropout", (22, 28)),
        ("batch-over-time", (22, 28)),
        ("remove-age", (22, 28)),
        ("weak-arm-effect", (0, 330)),
        ("three-responders", (22, 28)),
    ],
)
def test_designed_cases_give_one_result(case, member_range, shared_data, monkeypatch):
    monkeypatch.chdir(shared_data.parent / "cases" / case)
    params = validate_params(read_params(Path("params.yml")), case)
    dataset = rankpick.load(params.data, preprocess=params.preprocess)
    model = rankpick.refit(rankpick.search(dataset, params, jobs=1, progress=False))
    assert model.status.tolist() == ["result"]
    assert member_range[0] <= model.members.sum() <= member_range[1]
    has_arm_effect = (rankpick.associate(model, rankpick.load_context(dataset)).q < 0.05).any()
    assert has_arm_effect == (case in ("remove-age", "weak-arm-effect"))
