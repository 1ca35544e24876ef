"""Diagnostic findings of a PLS cross-validation, and helpers shared by its tables and figures."""

from collections.abc import Iterator

import numpy as np

from rankpick.io import Regression
from rankpick.pls.cv import PLSCrossValidation
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_count, format_list, format_significant

_USEFUL_Q2 = 0.5
_UNEQUAL_SD = 3  # one response then weighs about ten times another
_DOMINANT_SHARE = 0.9


def collect_pls_findings(data: Regression, cv: PLSCrossValidation) -> list[Finding]:
    """Return the findings on `cv`, a cross-validation of `data`."""
    return [*_iter_accuracy_findings(data, cv), *_iter_range_findings(data, cv), *_iter_data_findings(data, cv)]


def _iter_accuracy_findings(data: Regression, cv: PLSCrossValidation) -> Iterator[Finding]:
    k, q2 = cv.n_components, cv.q2[cv.n_components]
    if not cv.recommended:
        scaling = "" if cv.settings.scale else " If the predictors have different units, try scale: true."
        pooled_rmsep = np.sqrt((cv.rmsep**2).mean(axis=1))
        yield Finding(
            "no_structure",
            f"The lowest RMSEP with components is {format_significant(pooled_rmsep[1:].min())}, against "
            f"{format_significant(pooled_rmsep[0])} with none.",
            f"Check that responses and predictors belong to the same rows, and look for outliers.{scaling}",
            "unusable",
        )
        return
    if failed := [name for name, share in zip(data.responses, q2, strict=True) if share <= 0]:
        yield Finding(
            "not_predicted",
            f"With {format_count(k, 'component')}, the model predicts {format_list(failed)} "
            "no better than the mean does.",
            "Do not rely on those predictions.",
            "caution",
        )
    if weak := [name for name, share in zip(data.responses, q2, strict=True) if 0 < share < _USEFUL_Q2]:
        yield Finding(
            "weak_prediction",
            f"The model predicts less than half of the variance of {format_list(weak)}.",
            "That may show a relation, but is seldom enough to predict single samples.",
            "caution",
        )


def _iter_range_findings(data: Regression, cv: PLSCrossValidation) -> Iterator[Finding]:
    fitted, requested = cv.fold_rmse.shape[1], cv.settings.max_components
    training_rows = len(data.X) - int(np.bincount(cv.folds).max())
    limit = {
        training_rows - 1: f"the smallest training set has {training_rows} rows",
        len(data.predictors): f"the data have {format_count(fitted, 'predictor')}",
    }.get(fitted)
    if fitted < requested:
        reason = limit or f"the centred predictors have rank {fitted}"
        yield Finding("components_capped", f"Models stop at {format_count(fitted, 'component')}, because {reason}.")
    elif cv.recommended and not limit and any(choice.best == requested for choice in cv.choices.values()):
        yield Finding(
            "components_at_edge",
            f"The error was lowest with {format_count(requested, 'component')}, the most that were tried, so "
            "it may still be falling and the choice could change.",
            f"Raise max_components above {requested}.",
            "caution",
        )


def _iter_data_findings(data: Regression, cv: PLSCrossValidation) -> Iterator[Finding]:
    sd = data.Y.std(axis=0, ddof=1)
    if sd.max() > _UNEQUAL_SD * sd.min():
        yield Finding(
            "unequal_responses",
            f"The SD of {data.responses[sd.argmax()]} is {format_significant(sd.max())} and that of "
            f"{data.responses[sd.argmin()]} is {format_significant(sd.min())}. "
            "Responses are not scaled, so the widest lead both the fit and the choice.",
            "To weigh them equally, divide each by its SD first, or model each by itself.",
            "caution",
        )
    shares = data.X.var(axis=0) / data.X.var(axis=0).sum()
    if not cv.settings.scale and len(shares) > 1 and shares.max() >= _DOMINANT_SHARE:
        yield Finding(
            "dominant_predictor",
            f"{data.predictors[shares.argmax()]} holds {shares.max():.1%} of the predictors’ variance, so it leads "
            "the first component.",
            "If the predictors have different units, set scale: true.",
            "caution",
        )
    fold_shifts = np.array([data.Y[rows].mean(axis=0) for rows in cv.segments]) - data.Y.mean(axis=0)
    between_share = (fold_shifts[cv.folds] ** 2).mean() / data.Y.var(axis=0).mean()
    # With fewer than five units in a fold, half of the variation can lie between folds by chance.
    min_unit_count = min(len(set(cv.units[rows])) for rows in cv.segments)
    if cv.settings.fold_type == "consecutive" and min_unit_count >= 5 and between_share >= 0.5:
        yield Finding(
            "ordered_rows",
            f"The rows seem to be sorted: {between_share:.0%} of the variation in the response lies between folds, "
            "so each model has to extrapolate.",
            "Unless that is the test you want, set fold_type: interleaved.",
            "caution",
        )


def is_spectrum(X: np.ndarray) -> bool:
    """Return whether `X` (n_rows, n_predictors) has many predictors, most highly correlated with the next one."""
    variances = X.var(axis=0)
    difference_variances = np.diff(X, axis=1).var(axis=0)
    return X.shape[1] > 25 and bool(np.mean(difference_variances < 0.1 * (variances[1:] + variances[:-1])) > 0.5)


def format_q2(q2: float) -> str:
    """Format `q2` with two decimals, or up to four if needed to distinguish it from 1.

    Examples
    --------
    >>> format_q2(0.456), format_q2(0.9987), format_q2(-0.2)
    ('0.46', '0.999', '−0.20')
    """
    decimals = next((count for count in (2, 3, 4) if round(q2, count) < 1), 4)
    return f"{q2:z.{decimals}f}".replace("-", "−")
