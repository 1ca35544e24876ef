"""The one-standard-error rule, shared by rank, penalty and PLS component selection."""

from dataclasses import dataclass
from math import isfinite

import numpy as np
from numpy.typing import ArrayLike

from rankpick.exceptions import InputError

# Thresholds are inclusive, and 0.85 - 0.05 != 0.80 in floating point.
_RELATIVE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class OneSEResult:
    """The best and the selected candidate, their scores, and the threshold. `se` is 0 if it was undefined."""

    best: float
    best_score: float
    se: float
    threshold: float
    eligible: tuple[float, ...]
    choice: float
    choice_score: float


def select_within_one_se(
    candidates: ArrayLike,
    means: ArrayLike,
    errors: ArrayLike,
    *,
    maximize: bool = False,
    prefer_larger: bool = False,
    own_error: bool = False,
) -> OneSEResult:
    """Select the simplest candidate whose mean is within one standard error of the best mean.

    Smaller candidates are simpler unless `prefer_larger`. The standard error is that of the best candidate, or with
    `own_error` each candidate's own; the reported threshold is then that of the selected candidate.
    Candidates with a non-finite mean are ignored, and a non-finite error is treated as 0.
    """
    sign = -1.0 if maximize else 1.0
    columns = (np.asarray(column).tolist() for column in (candidates, means, errors))
    rows = [
        (candidate, mean, error if isfinite(error) else 0.0)
        for candidate, mean, error in zip(*columns, strict=True)
        if isfinite(mean)
    ]
    if not rows:
        raise InputError("No candidate has a finite score, so none can be chosen.")
    rows.sort(reverse=prefer_larger)
    best, best_score, best_error = min(rows, key=lambda row: sign * row[1])
    tolerance = _RELATIVE_TOLERANCE * abs(best_score)
    eligible_rows = [
        (candidate, mean, margin)
        for candidate, mean, error in rows
        if sign * (mean - best_score) <= (margin := error if own_error else best_error) + tolerance
    ]
    choice, choice_score, se = eligible_rows[0]
    eligible = tuple(sorted(row[0] for row in eligible_rows))
    return OneSEResult(best, best_score, se, best_score + sign * se, eligible, choice, choice_score)


def compute_mean_and_se(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the column means of a (n_folds, n_candidates) matrix and their standard errors."""
    fold_count = len(scores)
    means = scores.sum(axis=0) / fold_count
    return means, np.sqrt(((scores - means) ** 2).sum(axis=0) / (fold_count * (fold_count - 1)))


def one_se_rule(fold_rmse: ArrayLike) -> int:
    """Select the smallest number of components whose mean RMSE is within one standard error of the minimum.

    Parameters
    ----------
    fold_rmse : array-like of shape (n_folds, n_components)
        Held-out RMSE. Column 0 is the model with one component.

    Returns
    -------
    int
        The number of components, at least 1.
    """
    try:
        errors = np.asarray(fold_rmse, dtype=float)
    except TypeError, ValueError:
        raise InputError("Give a folds × components matrix of numbers, with rows of one length.") from None
    if errors.ndim != 2 or errors.shape[0] < 2 or errors.shape[1] < 1:
        raise InputError(f"Give a folds × components matrix with two or more folds, not shape {errors.shape}.")
    if not (np.isfinite(errors).all() and errors.min() >= 0):
        fold, component = np.argwhere(~np.isfinite(errors) | (errors < 0))[0]
        raise InputError(
            f"The RMSE of fold {fold + 1}, component {component + 1} is {errors[fold, component]}; "
            "every RMSE must be finite and not negative."
        )
    return int(select_within_one_se(np.arange(1, errors.shape[1] + 1), *compute_mean_and_se(errors)).choice)
