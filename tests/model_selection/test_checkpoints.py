"""A search gives the same tables from any workers, grid or checkpoints."""

import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from search_helpers import assert_same_tables, get_findings, make_replicated_dataset, make_tensor, run_search

import rankpick
from rankpick import SparseCP
from rankpick.model_selection.grid_search import resume_search


@pytest.mark.parametrize("worker_start_seconds", [np.inf, 0], ids=["threads", "processes"])
def test_search_is_identical_with_two_workers(worker_start_seconds, monkeypatch):
    monkeypatch.setattr("rankpick.model_selection.parallel._WORKER_START_SECONDS", worker_start_seconds)
    values = make_tensor(shape=(3000, 10, 4))
    one, two = run_search(values), run_search(values, jobs=2)
    assert_same_tables(one, two)
    np.testing.assert_array_equal(rankpick.refit(one).median, rankpick.refit(two).median)


@pytest.mark.parametrize("grids", [{}, {"ranks": "auto", "lambdas": "auto"}])
def test_sequential_search_equals_grid_search(grids):
    full, sequential = run_search(search="grid", **grids), run_search(search="sequential", **grids)
    assert len(sequential.cells) < len(full.cells)
    choices = [rankpick.select(grid).as_json() for grid in (full, sequential)]
    for choice in choices:  # a sequential search skips the small penalties, which are eligible but never chosen
        del choice["lambda_selection"]["eligible"]
    assert choices[0] == choices[1]
    pd.testing.assert_frame_equal(
        full.cells.merge(sequential.cells[["rank", "lambda"]]), sequential.cells, check_exact=True
    )


def test_checkpoints_are_reused_by_larger_grid_and_other_rule(tmp_path):
    first = run_search(checkpoints=tmp_path)
    larger = {"ranks": [1, 2, 3, 4], "lambdas": [0.5, 1, 3], "bootstraps": 3}
    second = run_search(checkpoints=tmp_path, **larger)
    assert (first.fits_computed, second.fits_reused, second.fits_computed) == (36, 36, 96 - 36)
    assert_same_tables(second, run_search(**larger))
    assert run_search(checkpoints=tmp_path, rank_rule="joint", se="paired", **larger).fits_computed == 0


def test_unscored_warm_starts_are_not_reused_as_scored_fits(tmp_path):
    values = make_tensor()
    first = run_search(values, checkpoints=tmp_path, cv="split-half", bootstraps=2)
    with resume_search(first) as evaluator:
        evaluator.evaluate(first.plan.make_stability_keys([2], 4))
    assert "scores" not in evaluator.records[first.plan.make_cv_keys([2], [0.0], 4)[-1]]
    larger = {"cv": "split-half", "bootstraps": 4}
    assert_same_tables(run_search(values, checkpoints=tmp_path, **larger), run_search(values, **larger))


def make_perturbed_dataset():
    values = make_tensor()
    values[7, 3, 2] += 1e-9
    return make_replicated_dataset(values)


@pytest.mark.parametrize(
    "change",
    [
        {"data": make_perturbed_dataset()},
        {"data": make_replicated_dataset(center=True)},
        {"data": make_replicated_dataset(scale=True)},
        {"data": rankpick.load(make_tensor(), groups=list("PQR") * 4)},
        {"cv": "split-half"},
        {"seed": 1},
        {"tol": 1e-4},
        {"max_iter": 50},
        {"starts": 2},
        {"weight_penalty": 0},
        {"data": make_replicated_dataset(center="across_samples")},
        {"nonneg_modes": ["time"]},
        {"sparse_modes": ["feature", "time"]},
    ],
)
def test_checkpoints_are_not_reused_after_input_changes(change, tmp_path):
    keys = {"data": make_replicated_dataset(), "cv": "groups", "ranks": [1], "checkpoints": tmp_path}
    run_search(**keys)
    assert run_search(**keys).fits_computed == 0
    assert run_search(**keys | change).fits_reused == 0


def change_digit(content):
    index = next(index for index in range(len(content) // 3, len(content)) if content[index] in b"12345678")
    return content[:index] + b"9" + content[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b"fits", b"fitz", 1).replace(b"weights", b"weightz"),
        lambda content: b"",
        change_digit,
    ],
)
def test_damaged_checkpoints_are_recomputed(damage, tmp_path):
    first = run_search(checkpoints=tmp_path)
    model = rankpick.refit(first)
    for path in [*sorted(tmp_path.rglob("*lambda3*.json"))[:3], *tmp_path.rglob("*.npz")]:
        path.write_bytes(damage(path.read_bytes()))
    second = run_search(checkpoints=tmp_path)
    assert second.fits_computed == 6
    assert_same_tables(first, second)
    np.testing.assert_array_equal(rankpick.refit(second).factors[0], model.factors[0])


def test_checkpoints_survive_full_disk_without_partial_files(tmp_path, monkeypatch):
    write = Path.write_bytes

    def write_until_full(path, content):
        if len(list(tmp_path.rglob("*.json"))) < 5:
            return write(path, content)
        write(path, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(OSError, match="No space"):
            run_search(checkpoints=tmp_path)
    assert len([path for path in tmp_path.rglob("*") if path.is_file() and "reference" not in path.name]) == 5
    cv_paths = [path for path in tmp_path.rglob("*.json") if "relative" not in path.name]
    resumed = run_search(checkpoints=tmp_path)
    assert resumed.fits_reused == 2 * len(cv_paths) > 0
    assert_same_tables(resumed, run_search())


def test_failed_fit_is_counted_reported_and_retried(tmp_path, monkeypatch):
    fit, calls = SparseCP.fit, []

    def fail_once(estimator, data):
        if estimator.rank == 3 and estimator.lambdas[0] == 3 and not calls:
            calls.append(1)
            raise np.linalg.LinAlgError("singular")
        return fit(estimator, data)

    monkeypatch.setattr(SparseCP, "fit", fail_once)
    grid = run_search(checkpoints=tmp_path)
    cell = grid.cells.iloc[-1]
    assert (cell.n_failed, cell.n_successful_folds, cell.n_sse_scores) == (1, 3, 1)
    assert "1 of 36 fits failed (1 at rank 3, λ = 3)" in get_findings(grid)["failed_fits"]
    assert_same_tables(run_search(checkpoints=tmp_path), run_search())


def test_renamed_checkpoint_is_recomputed(tmp_path):
    first = run_search(checkpoints=tmp_path)
    source, target, *_ = sorted(tmp_path.rglob("*lambda3*.json"))
    target.write_bytes(source.read_bytes())
    second = run_search(checkpoints=tmp_path)
    assert second.fits_computed == 2
    assert_same_tables(first, second)
