"""The search against planted factors, and its result, cost estimate and progress output."""

import pickle

import numpy as np
import pytest
import tlviz
from search_helpers import assert_same_tables, get_findings, make_replicated_dataset, make_tensor, run_search
from simulators import make_planted, make_replicated

import rankpick
from rankpick import select
from rankpick.config.settings import CPSettings
from rankpick.model_selection.cost import estimate_cost
from rankpick.model_selection.grid_search import extend_search, plan_search
from rankpick.model_selection.screening import find_gross_cells

AUTO_GRIDS = {"ranks": "auto", "lambdas": "auto", "bootstraps": 5, "search": "sequential"}


@pytest.mark.parametrize(
    ("shape", "rank", "missing"), [((300, 20, 6), 5, 0.1), ((30, 24, 8), 3, 0), ((80, 12, 4, 3), 2, 0)]
)
def test_auto_grids_recover_planted_rank_and_members(shape, rank, missing):
    simulation = make_planted(shape, rank, noise=0.5, missing=missing, seed=rank)
    grid = run_search(simulation.dataset, **AUTO_GRIDS)
    model = rankpick.refit(grid)
    assert model.rank == rank
    assert {rank - 1, rank + 1} <= set(grid.ranks)
    score, order = tlviz.factor_tools.factor_match_score(
        (None, simulation.factors), model.cp, consider_weights=False, return_permutation=True
    )
    truth, members = simulation.factors[0] != 0, model.members[:, order]
    assert score > 0.98
    assert 2 * (truth & members).sum() / (truth.sum() + members.sum()) > 0.95
    assert get_findings(grid).keys() <= {"few_non_members"}


@pytest.mark.parametrize("cv", ["groups", "cells"])
def test_overlapping_splitters_recover_rank(cv):
    assert (
        rankpick.select(
            run_search(make_tensor(shape=(200, 8, 6), rank=3), ranks=range(1, 6), lambdas=[0], cv=cv, se="paired")
        ).rank
        == 3
    )


def test_replicate_splitter_recovers_rank():
    simulation = make_replicated(9016)
    grid = run_search(simulation.dataset, ranks=range(1, 8), lambdas=[0], bootstraps=1, nonneg_modes=["sample", "time"])
    assert rankpick.select(grid, "min").rank == simulation.factors[0].shape[1]


def test_search_recovers_exact_rank_without_noise():
    assert (
        rankpick.select(run_search(make_planted((60, 12, 5), 3, noise=0).dataset, ranks=range(1, 6), lambdas=[0])).rank
        == 3
    )


@pytest.mark.parametrize("sparse", [["feature"], ["feature", "time"]])
def test_search_is_invariant_to_units(sparse):
    values = make_tensor(shape=(100, 12, 5), rank=3)
    unscaled, *scaled = (
        rankpick.refit(run_search(values * unit, sparse_modes=sparse, **AUTO_GRIDS)) for unit in (1, 1e3, 1e-3)
    )
    for other in scaled:
        assert other.rank == unscaled.rank
        np.testing.assert_array_equal(other.members, unscaled.members)


@pytest.mark.parametrize("baseline", [0, 10])
def test_auto_lambdas_span_dense_to_nearly_empty(baseline):
    values = make_tensor(shape=(200, 12, 5)) + baseline * np.random.default_rng(0).random((200, 1, 1))
    cells = run_search(values, ranks=[3], lambdas="auto", search="grid").cells
    loadings = cells.features_per_component * cells.mean_alive / (3 * 200)
    assert loadings.iloc[1] > 0.8
    assert loadings.iloc[-1] < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_find_gross_cells_ignores_heavy_tails_zeros_and_other_units(seed):
    rng = np.random.default_rng(seed)
    other_units = rng.standard_normal((100, 10, 4))
    other_units[7] *= 1000
    sparse = rng.lognormal(size=(100, 10, 4)) * (rng.random((100, 10, 4)) < 0.01)
    for values in (rng.lognormal(size=(100, 10, 4)), rng.standard_t(5, (100, 10, 4)), other_units, sparse):
        assert not len(find_gross_cells(values)[0])


def test_search_result_round_trips_through_pickle():
    result = run_search(lambdas="auto")
    restored = pickle.loads(pickle.dumps(result))
    assert_same_tables(restored, result)
    assert select(restored, "joint").as_json() == select(result, "joint").as_json()


@pytest.mark.parametrize("lam", [None, 0.5])
def test_extend_search_adds_fits_without_changing_selections(lam):
    result = run_search(ranks=[1, 3])
    extended, curve = extend_search(result, select(result), 2, lam)
    assert extended.cells.query("rank == 2")["lambda"].tolist() == curve.cells["lambda"].tolist()
    assert curve.cells["lambda"].tolist() == ([0, 1, 3] if lam is None else [0, 0.5])
    assert 2 not in result.cells["rank"].tolist()
    assert (extended.fits_computed, extended.fits_reused) == (len(extended.fits), 0)
    assert extended.alternatives == result.alternatives
    assert select(extended).as_json() == select(result).as_json()


def test_estimate_cost_counts_fits_of_fixed_grid():
    keys = {"ranks": [1, 2, 3], "lambdas": [1, 3], "bootstraps": 2, "jobs": 1, "rank_rule": "1se"}
    dataset = make_replicated_dataset()
    cost = estimate_cost(plan_search(dataset, CPSettings.parse(keys)))
    fit_count = sum(len(record["fits"]) for record in run_search(dataset, **keys).records.values())
    assert cost.fits == (fit_count, fit_count)
    assert 0 < cost.seconds[0] < cost.seconds[1]


def test_progress_is_throttled_in_pipe(monkeypatch, capsys):
    clock = iter(range(10**6))  # one second per reading
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    update_counts = []
    for is_tty in ("1", ""):
        monkeypatch.setenv("RANKPICK_STDERR_IS_TTY", is_tty)
        run_search(progress=True, bootstraps=6)
        update_counts.append(capsys.readouterr().err.count("%|"))
    assert update_counts[0] > 15
    assert update_counts[1] <= 2
