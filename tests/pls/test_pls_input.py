"""The folds of `pls_cv`, the forms of input that it takes, and what it refuses."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rankpick import InputError, pls_cv

X = np.random.default_rng(0).normal(size=(23, 6))
y = X[:, 0] + 0.3 * np.random.default_rng(1).normal(size=23)


def replace_cell(table, index, value, dtype=float):
    changed = table.astype(dtype)
    changed[index] = value
    return changed


@pytest.mark.parametrize("folds", [2, 5, 7, 23])
def test_folds_consecutive_match_array_split(folds):
    expected = [held_out.tolist() for held_out in np.array_split(np.arange(23), folds)]
    assert [held_out.tolist() for held_out in pls_cv(X, y, n_folds=folds).segments] == expected


def test_folds_interleaved_and_leave_one_out():
    assert_array_equal(pls_cv(X, y, fold_type="interleaved").folds, np.arange(23) % 5)
    assert_array_equal(pls_cv(X, y, n_folds="loo", fold_type="random").folds, np.arange(23))


def test_folds_random_are_balanced_and_seeded():
    first, again, other = (pls_cv(X, y, fold_type="random", seed=seed).folds for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()
    assert sorted(np.bincount(first)) == [4, 4, 5, 5, 5]


@pytest.mark.parametrize("fold_type", ["consecutive", "interleaved", "random"])
@pytest.mark.parametrize("folds", [3, "loo"])
def test_folds_keep_groups_together(fold_type, folds):
    groups = [f"batch {row * row % 11}" for row in range(23)]
    cv = pls_cv(X, y, n_folds=folds, fold_type=fold_type, groups=groups)
    assert len(set(zip(groups, cv.folds, strict=True))) == len(set(groups)) == 6
    assert len(cv.fold_rmse) == (6 if folds == "loo" else 3)


def test_pls_cv_zero_components_predict_mean():
    cv = pls_cv(X, y)
    assert_allclose(cv.predictions[0, :, 0], [np.delete(y, row).mean() for row in range(23)])
    assert_allclose(cv.refit(n_components=0).predict(X), y.mean())


def test_pls_cv_does_not_leak_held_out_response():
    before, after = (pls_cv(X, values, scale=True) for values in (y, replace_cell(y, 2, 50)))
    assert_allclose(after.predictions[1:, :5], before.predictions[1:, :5], atol=1e-10)


def test_pls_cv_caps_components():
    assert pls_cv(X, y, max_components=10**9).rmsep.shape == (7, 1)
    assert pls_cv(X[:7], y[:7], n_folds=3).fold_rmse.shape == (3, 3)
    assert pls_cv(X[:, 0], y).rmsep.shape == (2, 1)


def test_pls_cv_accepts_array_likes_without_mutation():
    integers = np.round(100 * X)
    original, expected = integers.copy(), pls_cv(integers, y).rmsep
    for table in (pd.DataFrame(integers), integers.tolist(), np.asfortranarray(integers), integers.astype(np.int16)):
        assert_allclose(pls_cv(table, pd.Series(y), np.int64(8), scale=np.False_).rmsep, expected)
    assert_array_equal(integers, original)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": replace_cell(X, (3, 1), np.nan)}, "X is nan in row 4, column 2"),
        ({"X": replace_cell(X, (0, 5), -np.inf)}, "X is -inf in row 1, column 6"),
        ({"X": replace_cell(X, (3, 1), 1e200)}, "row 4, column 2. Use larger units"),
        ({"X": replace_cell(X, (2, 0), "n.d.", object)}, "X is 'n.d.' in row 3, column 1"),
        ({"X": np.ma.masked_equal(X, X[4, 2])}, "row 5, column 3"),
        ({"X": X + 1j}, "real number"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": X[:, :0]}, r"shape \(23, 0\)"),
        ({"X": np.full((23, 4), 0.1)}, "No predictor varies"),
        ({"X": np.ones((23, 900))}, "No predictor varies"),
        ({"y": replace_cell(y, 8, np.nan)}, "y is nan in row 9, column 1"),
        ({"y": replace_cell(y, 0, np.inf)}, "y is inf in row 1, column 1"),
        ({"y": y[:-1]}, "23 rows and y has 22"),
        ({"y": np.column_stack([y, np.full(23, 2.5)])}, "Column 2 of y is 2.5 in every row"),
        ({"y": np.column_stack([y, -y]), "rule": "onesigma"}, "takes one response"),
        ({"X": X[:3], "y": y[:3], "n_folds": 2}, "leaves 1 of 3 rows"),
        ({"n_folds": 24}, "n_folds is 24, but the data have only 23 rows"),
        ({"n_folds": 1}, "n_folds"),
        ({"max_components": 0}, "max_components"),
        ({"max_components": [3]}, "max_components"),
        ({"fold_type": "blocks"}, "fold_type"),
        ({"groups": np.arange(23) % 3}, "only 3 groups"),
        ({"groups": ["a"] * 23, "n_folds": "loo"}, "two or more groups"),
        ({"groups": [1, 2]}, "each of the 23 rows"),
        ({"groups": replace_cell(y, 6, np.nan)}, "no label for row 7"),
    ],
)
def test_pls_cv_rejects_invalid_input_with_location(arguments, message):
    with pytest.raises(InputError, match=message):
        pls_cv(**{"X": X, "y": y} | arguments)


def test_refit_rejects_untested_component_count():
    with pytest.raises(InputError, match="from 0 to 3"):
        pls_cv(X, y, max_components=3).refit(n_components=4)


def test_refit_ignores_later_mutation_of_input():
    copy = X.copy()
    cv = pls_cv(copy, y, fold_type="random")
    copy[:] = 0
    assert_allclose(cv.refit().coefficients, pls_cv(X, y).refit(n_components=cv.n_components).coefficients)
