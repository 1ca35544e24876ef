import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorly
import tlviz
from diagnostics_helpers import fit_model, make_tensor, run_search

import rankpick
from rankpick.diagnostics import outliers


def get_arrays(model):
    return [*model.factors, model.component_table.to_dict("list"), model.feature_statistics]


@pytest.fixture(scope="module")
def transposed_model():
    values = make_tensor(rank=3).transpose(0, 2, 1)
    dataset = rankpick.load(values, modes=["gene", "time", "colony"], sample_mode="colony")
    return fit_model(dataset, final_rank=3, final_lambda=0.7)


def test_refit_weights_and_explained_equal_least_squares(transposed_model):
    model, values = transposed_model, transposed_model.dataset.values
    residual_squares = ((values - tensorly.cp_to_tensor(model.cp)) ** 2).sum()
    assert model.total_explained == pytest.approx(1 - residual_squares / (values**2).sum())
    design = tensorly.tenalg.khatri_rao(model.factors)
    np.testing.assert_allclose(model.weights, np.linalg.lstsq(design, values.ravel())[0])
    shares = tlviz.factor_tools.percentage_variation(model.cp, values, "data")
    np.testing.assert_allclose(model.explained, model.total_explained * shares / shares.sum())


def test_refit_factors_are_sorted_normalized_and_in_dataset_axis_order(transposed_model):
    assert (np.diff(transposed_model.explained) <= 0).all()
    for factor in transposed_model.factors:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    assert [loadings.index.name for loadings in transposed_model.loadings.values()] == ["gene", "time", "colony"]


def test_refit_feature_statistics_agree_with_loadings(transposed_model):
    model = transposed_model
    assert ((model.low <= model.median) & (model.median <= model.high)).all()
    assert (model.factors[0][model.members] != 0).all()
    assert (model.frequency[model.members] > 0.5).all()
    assert (np.einsum("ir,ir->r", model.median, model.factors[0]) > 0.9).all()


def test_refit_result_is_picklable(transposed_model):
    np.testing.assert_equal(get_arrays(pickle.loads(pickle.dumps(transposed_model))), get_arrays(transposed_model))


@pytest.mark.parametrize("cv", ["replicates", "split-half", "groups", "cells"])
def test_refit_is_finite_with_constant_and_nearly_missing_slices(cv):
    values = make_tensor()
    values[0], values[1, 1:], values[:, 2], values[:, :9, 3] = 0, np.nan, 0, np.nan
    dataset = rankpick.load(
        values,
        samples=np.repeat(list("abcdef"), 2),
        replicates=np.tile(["x", "y"], 6),
        groups=np.repeat(list("PQR"), 4),
        preprocess={"center": True, "scale": True},
    )
    model = fit_model(dataset, cv=cv)
    assert np.isfinite(model.search.scores.value).all()
    assert np.isfinite(model.median).all()


def test_refit_marks_only_overridden_values_as_picked():
    grid = run_search(final_rank=1)
    model = rankpick.refit(grid)
    assert (model.rank, model.picked, model.selection.rank) == (1, {"rank"}, 2)
    assert model.by_lambda.cells["rank"].unique().tolist() == [1]
    assert rankpick.refit(grid, rank=3, lam=0.5).picked == {"rank", "lambda"}


def test_refit_rejects_rank_as_selection():
    with pytest.raises(rankpick.InputError, match="use rank="):
        rankpick.refit(run_search(ranks=[2], lambdas=[0]), 3)


@pytest.mark.parametrize("final_rank", [1, 4])
@pytest.mark.parametrize("lambdas", [[1, 3], "auto"], ids=str)
def test_result_files_hold_lambda_fits_at_final_rank(final_rank, lambdas, tmp_path):
    grid = run_search(search="sequential", lambdas=lambdas, final_rank=final_rank)
    original_cells, model = grid.cells.copy(), rankpick.refit(grid)
    rankpick.write_results(tmp_path, model, model.findings)
    expected_lambdas = sorted(model.by_lambda.cells["lambda"])
    assert len(expected_lambdas) >= 3
    for name in ("scores", "fits", "full_grid_results"):
        table = pd.read_csv(tmp_path / f"{name}.csv")
        assert sorted(set(table["lambda"][table["rank"] == final_rank])) == pytest.approx(expected_lambdas)
    pd.testing.assert_frame_equal(grid.cells, original_cells)


def test_refit_recomputes_diagnostics_and_members_from_checkpoint(tmp_path, monkeypatch):
    values = make_tensor(shape=(300, 12, 4))
    first = fit_model(values, checkpoints=tmp_path, lambdas=[0])
    monkeypatch.setattr(outliers, "compute_core_consistency", lambda *arguments: -7.0)
    monkeypatch.setattr(rankpick.SparseCP, "fit", None)
    second = fit_model(values, checkpoints=tmp_path, lambdas=[0], fdr=0.5)
    assert second.core_consistency == -7
    assert second.members.sum() > first.members.sum()


def test_refit_fits_nothing_with_checkpoint(tmp_path, monkeypatch):
    grid = run_search(checkpoints=tmp_path)
    expected = get_arrays(rankpick.refit(grid))
    monkeypatch.setattr(rankpick.SparseCP, "fit", None)
    np.testing.assert_equal(get_arrays(rankpick.refit(grid)), expected)


def test_refit_never_unpickles_checkpoint(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    grid = run_search(checkpoints=tmp_path)
    expected = get_arrays(rankpick.refit(grid))
    np.savez(next(tmp_path.rglob("final_*.npz")), weights=np.array([TouchOnUnpickle()]))
    np.testing.assert_equal(get_arrays(rankpick.refit(grid)), expected)
    assert not (tmp_path / "unpickled").exists()
