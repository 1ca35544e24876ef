"""The one-standard-error rule on a folds × components matrix."""

import statistics

import numpy as np
import pytest

from rankpick import InputError, one_se_rule
from rankpick.utils.one_se import compute_mean_and_se, select_within_one_se


def test_select_within_one_se_returns_reasoning():
    result = select_within_one_se([1, 2, 3, 4], *compute_mean_and_se(np.array([[5, 2.5, 1, 3], [7, 3.25, 3, 4]])))
    assert (result.best, result.best_score, result.se, result.threshold) == (3, 2, 1, 3)
    assert (result.eligible, result.choice) == ((2, 3), 2)


@pytest.mark.parametrize(
    ("fold_rmse", "expected"),
    [
        ([[3, 1], [3, 3]], 1),  # exactly on the threshold
        ([[3.001, 1], [3, 3]], 2),
        ([[2, 1, 1], [2, 1, 1]], 2),  # a tie goes to the simpler model
        ([[0, 2], [9, 2]], 2),  # only the SE at the minimum counts
        ([[0.0], [0.0]], 1),
    ],
)
def test_one_se_rule_matches_worked_cases(fold_rmse, expected):
    assert one_se_rule(fold_rmse) == expected


@pytest.mark.parametrize("seed", range(30))
def test_one_se_rule_matches_naive_formula(seed):
    rng = np.random.default_rng(seed)
    folds, components = rng.integers(2, 12), rng.integers(1, 15)
    errors = rng.gamma(9, 0.05, (folds, components)) + 1 / np.arange(1, components + 1)
    columns = errors.T.tolist()
    best = min(columns, key=statistics.mean)
    threshold = statistics.mean(best) + statistics.stdev(best) / folds**0.5
    expected = next(k for k, column in enumerate(columns, 1) if statistics.mean(column) <= threshold)
    assert one_se_rule(errors) == one_se_rule(1e-15 * rng.permutation(errors)) == expected


@pytest.mark.parametrize(
    ("fold_rmse", "message"),
    [
        ([[1, 2], [np.nan, 1]], "fold 2, component 1"),
        ([[1, -2], [1, 1]], "fold 1, component 2"),
        ([[1, 2], [1, np.inf]], "fold 2, component 2"),
        ([[1, 2, 3]], "two or more folds"),
        ([1, 2, 3], "two or more folds"),
        ([[1, 2], [1]], "rows of one length"),
    ],
)
def test_one_se_rule_rejects_invalid_matrix(fold_rmse, message):
    with pytest.raises(InputError, match=message):
        one_se_rule(fold_rmse)
