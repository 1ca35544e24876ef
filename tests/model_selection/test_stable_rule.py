"""The default rule on worked tables, on realistic simulations and on published tensors."""

import numpy as np
import pandas as pd
import pytest
from search_helpers import run_search
from simulators import make_planted, make_realistic

import rankpick
from rankpick.config.params import read_params, validate_params
from rankpick.model_selection.rules import Comparisons
from rankpick.model_selection.stable_rule import (
    compute_support,
    find_stable_rank,
    summarize_comparisons,
)


def make_comparisons(matches, gains, confirmed=(), design_share=0.0):
    matches = np.atleast_2d(matches)
    return Comparisons([matches], np.atleast_1d(gains), np.isin(np.arange(matches.shape[1]), confirmed), design_share)


def make_stats(matches, gains):
    return {
        len(row): summarize_comparisons(make_comparisons(row, gain))[0]
        for row, gain in zip(matches, gains, strict=True)
    }


@pytest.mark.parametrize(
    ("matches", "gains", "rank"),
    [
        ([[0.9], [0.9, 0.6], [0.9, 0.6, 0.2]], [0.2, 0.3, 0.4], 2),
        ([[0.2], [0.9, 0.8], [0.9, 0.8, 0.52]], [0.2, 0.3, 0.4], 3),  # equal components tie at rank 1
        ([[0.9], [0.9, 0.9], [0.9, 0.9, 0.6]], [0.2, 0.3, 0.32], 2),  # too little gain for a doubtful component
        ([[0.99], [0.99, 0.99], [0.99, 0.99, 0.98]], [0.8, 0.97, 0.975], 3),  # a minor analyte
        ([[0.99], [0.99, 0.99], [0.99, 0.99, 0.99]], [0.8, 0.9979, 0.9982], 2),  # a negligible gain
        ([[0.9], [0.9, 0.1], [0.9, 0.8, 0.1]], [0.2, 0.21, 0.3], 3),  # a spare component absorbs an outlier
        ([[0.9], [0.9, 0.1], [0.9, 0.6, 0.1]], [0.2, 0.21, 0.27], 1),  # but not for a doubtful gain
        ([[0.9], [0.9, 0.8, 0.1, 0.1, 0.1]], [0.2, 0.35], 1),  # spare components must not swamp the model
        ([[0.53], [0.72, 0.47]], [0.04, 0.07], 2),  # as many results, but clearer
        ([[0.1], [0.4, 0.1], [0.6, 0.2, 0.1], [0.6, 0.3, 0.1, 0.1]], [0.1, 0.2, 0.3, 0.4], 3),
        ([[0.1], [0.4, 0.1]], [0.1, 0.2], None),
    ],
)
def test_find_stable_rank_matches_worked_examples(matches, gains, rank):
    assert find_stable_rank(make_stats(matches, gains), ceiling=9, max_spares=None) == rank


@pytest.mark.parametrize(("design_share", "rank"), [(0.2, 2), (0.11, 1)])
def test_confirmed_component_raises_rank_only_with_new_effect(design_share, rank):
    comparisons = [make_comparisons([0.9], 0.5, [0], 0.1), make_comparisons([0.9, 0.1], 0.505, [0, 1], design_share)]
    by_rank = {index + 1: summarize_comparisons(each)[0] for index, each in enumerate(comparisons)}
    assert find_stable_rank(by_rank, ceiling=9, max_spares=None) == rank


def test_effect_of_an_accepted_rank_is_not_new_at_a_higher_one():
    comparisons = [
        make_comparisons([0.6], 0.09, [0], 0.03),
        make_comparisons([0.66, 0.66], 0.13),  # more results, though no clear one
        make_comparisons([0.64, 0.64, 0.3], 0.14, [0], 0.025),
    ]
    by_rank = {index + 1: summarize_comparisons(each)[0] for index, each in enumerate(comparisons)}
    assert find_stable_rank(by_rank, ceiling=9, max_spares=None) == 2


def test_component_counts_if_halves_of_higher_rank_find_it():
    comparisons = Comparisons([np.array([[0.9, 0.1]]), np.array([[0.8, 0.85]])], np.array([0.3]), np.zeros(2, bool), 0)
    assert comparisons.reproducibility.tolist() == [0.9, 0.85]
    assert summarize_comparisons(comparisons)[0].n_matched == 2


FIRST_MATCHES = [0.9], [0.9, 0.1]  # rank 1 reproduces, and rank 2 adds nothing


@pytest.mark.parametrize(
    ("matches", "gains", "errors", "reason"),
    [
        ([*FIRST_MATCHES, [0.9, 0.1, 0.1]], [0.2, 0.3, 0.4], [3, 2, 1], "added no result"),
        ([*FIRST_MATCHES, [0.9, 0.8, 0.1]], [0.2, 0.2, 0.205], [3, 2, 1], "Rank 3 had more results, but gained too"),
        ([*FIRST_MATCHES, [0.9, 0.8, 0.1]], [0.2, 0.3, 0.4], [3, 1.001, 1], "that predicted better added no result"),
        ([*FIRST_MATCHES], [0.2, 0.2], [1, 2], "more than 1 component predicted held-out data no better"),
    ],
)
def test_stable_rule_reason_names_failed_condition(matches, gains, errors, reason):
    by_rank = make_stats(matches, gains)
    cells = pd.DataFrame(by_rank.values()).assign(rank=list(by_rank), cv="split-half", n_samples=20, mean_cv_sse=errors)
    selection = rankpick.select(
        cells.assign(**{"lambda": 0.0}, se_cv_sse=0.01, mean_cv_fms=0.9, se_cv_fms=0.01), "stable"
    )
    assert selection.rank == 1
    assert reason in selection.reason


def test_find_stable_rank_respects_ceiling_and_interior_minimum():
    by_rank = make_stats([[0.9], [0.9, 0.9], [0.9, 0.9, 0.8]], [0.2, 0.3, 0.301])
    assert [find_stable_rank(by_rank, *case) for case in [(1, None), (3, None), (3, 0)]] == [1, 2, 3]


def test_support_is_split_by_borderline_component():
    second = np.linspace(0.3, 0.7, 21)
    compared = {
        1: make_comparisons(np.full((21, 1), 0.9), np.full(21, 0.2)),
        2: make_comparisons(np.column_stack([np.full(21, 0.9), second]), np.full(21, 0.4)),
    }
    assert compute_support(compared, 2, None) == pytest.approx({1: 0.55, 2: 0.45}, abs=0.15)


@pytest.mark.parametrize("cv", ["split-half", "replicates"])
def test_subject_level_is_not_a_component(cv):
    rng = np.random.default_rng(0)
    signal = make_planted((150, 10, 5), 2, noise=0).dataset.values + 0.3 * rng.standard_normal((150, 10, 1))
    values = np.repeat(signal, 2, axis=1) + 0.3 * rng.standard_normal((150, 20, 5))
    dataset = rankpick.load(values, samples=np.repeat(np.arange(10), 2), replicates=np.tile([1, 2], 10))
    grid = run_search(dataset, cv=cv, ranks=range(1, 7), lambdas=[1], bootstraps=4, search="sequential")
    assert rankpick.refit(grid).robust.tolist() == [True, True]
    if cv == "replicates":
        assert [choice["rank"] for choice in grid.alternatives if choice["rank_rule"] == "1se"] == [6, 6]


def test_stable_rule_recovers_realistic_simulation():
    simulation = make_realistic(30)
    dataset = rankpick.load(simulation.dataset.values, preprocess={"transform": "log2cpm", "center": True})
    model = rankpick.refit(rankpick.search(dataset, jobs=1, progress=False))
    assert model.rank == model.robust.sum() == simulation.factors[0].shape[1]
    truth = simulation.factors[0][:, np.abs(model.factors[0].T @ simulation.factors[0]).argmax(axis=1)] != 0
    assert (model.members & ~truth).sum() <= 0.1 * model.members.sum()
    assert (model.members & truth).sum() >= 0.9 * truth.sum()
    assert {choice["rank_rule"] for choice in model.search.alternatives} == {"stable", "1se", "min", "joint"}


@pytest.mark.parametrize(("name", "published"), [("bread", 2), ("ploeg_upling", 2)])
def test_stable_rule_matches_published_rank(name, published, shared_data, root, monkeypatch):
    monkeypatch.chdir(root)
    params = validate_params(read_params(shared_data / "ranks" / f"{name}.yml"), name)
    grid = rankpick.search(rankpick.load(params.data, preprocess=params.preprocess), params, jobs=1, progress=False)
    assert rankpick.select(grid).rank == published
