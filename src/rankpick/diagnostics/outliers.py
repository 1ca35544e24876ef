"""Influence, outlier and fit statistics of a CP model."""

import numpy as np
from scipy.special import betaincinv

from rankpick.decomposition.factors import khatri_rao
from rankpick.decomposition.scoring import estimate_robust_sd
from rankpick.preprocessing.nuisance import compute_feature_means

_MAX_CONDITION_NUMBER = 10
_OUTLIER_Z = 3.5  # robust standard deviations
_MIN_WITHIN_SAMPLE_CORRELATION = 0.2
_MIN_CORRELATION_GAP = 0.25
_MAX_MISFIT = 2  # times the median library's mean squared residual
_LEVERAGE_ALPHA, _MIN_LEVERAGE_THRESHOLD = 0.05, 0.2


def compute_leverage(loadings: np.ndarray) -> np.ndarray:
    """Compute the diagonal of the hat matrix of `loadings`, which may be rank deficient."""
    return np.einsum("ir,ri->i", loadings, np.linalg.pinv(loadings, rtol=1e-8))


def compute_leverage_threshold(leverage: np.ndarray) -> float:
    """Compute the Bonferroni-corrected beta quantile of the leverage under normally distributed loadings."""
    sample_count, dimension = len(leverage), round(leverage.sum())
    if not 0 < dimension < sample_count:
        return np.inf
    quantile = betaincinv(dimension / 2, (sample_count - dimension) / 2, 1 - _LEVERAGE_ALPHA / sample_count)
    return max(float(quantile), _MIN_LEVERAGE_THRESHOLD)


def compute_core_consistency(tensor: np.ndarray, weights: np.ndarray, factors: list[np.ndarray]) -> float:
    """Compute the core consistency (Bro and Kiers 2003). NaN with missing cells or ill-conditioned factors."""
    active = weights > 0
    factors, rank = [factor[:, active] for factor in factors], active.sum()
    if not 1 < rank <= min(tensor.shape) or np.isnan(tensor).any():
        return np.nan
    if max(np.linalg.cond(factor) for factor in factors) >= _MAX_CONDITION_NUMBER:
        return np.nan
    core = tensor
    for factor in (factors[0] * weights[active], *factors[1:]):
        core = np.tensordot(core, np.linalg.pinv(factor), axes=(0, 1))
    core[np.diag_indices(rank, tensor.ndim)] -= 1
    return float(100 * (1 - (core**2).sum() / rank))


def compute_library_misfit(tensor: np.ndarray, weights: np.ndarray, factors: list[np.ndarray]) -> np.ndarray:
    """Compute each library's mean squared residual over the median library's, of shape (n_libraries,)."""
    residuals = tensor.reshape(len(tensor), -1) - (factors[0] * weights) @ khatri_rao(factors[1:]).T
    mean_squares = compute_feature_means(residuals.T**2)
    return mean_squares / max(np.nanmedian(mean_squares), 1e-12 * np.nanmean(tensor**2), 1e-300)


def compute_within_sample_correlation(tensor: np.ndarray) -> np.ndarray:
    """Correlate each library with the sum of its sample's other libraries, after centering across samples.

    The samples are axis 1 of `tensor`. The result has the shape of `tensor[0]`.
    """
    values = tensor.reshape(*tensor.shape[:2], -1)
    observed = ~np.isnan(values)
    means = np.nansum(values, axis=1, keepdims=True) / np.maximum(observed.sum(axis=1, keepdims=True), 1)
    values = np.where(observed, values - means, 0.0)
    totals = values.sum(axis=2)
    squares, products = np.einsum("isk,isk->sk", values, values), np.einsum("isk,is->sk", values, totals)
    other_squares = np.einsum("is,is->s", totals, totals)[:, None] - 2 * products + squares
    defined = (squares > 0) & (other_squares > 1e-9 * squares)
    correlation = (products - squares) / np.sqrt(np.where(defined, squares * other_squares, np.nan))
    return correlation.reshape(tensor.shape[1:])


def _compute_robust_z(values: np.ndarray) -> np.ndarray:
    return (values - np.nanmedian(values)) / max(estimate_robust_sd(values), 1e-12)


def find_correlation_outliers(correlation: np.ndarray) -> np.ndarray:
    """Flag the libraries that are uncorrelated with their sample, if at least 75% of libraries are correlated."""
    ordered = np.sort(correlation[~np.isnan(correlation)])
    if not len(ordered) or np.quantile(ordered, 0.25) < _MIN_WITHIN_SAMPLE_CORRELATION:
        return np.zeros(correlation.shape, dtype=bool)
    candidates = (ordered < _MIN_WITHIN_SAMPLE_CORRELATION) & (_compute_robust_z(ordered) < -_OUTLIER_Z)
    # Require a gap, so that the tail of a wide distribution is not flagged.
    gap_indices = np.flatnonzero(candidates[:-1] & (np.diff(ordered) > _MIN_CORRELATION_GAP))
    return correlation <= (ordered[gap_indices[-1]] if len(gap_indices) else -np.inf)


def find_misfit_outliers(misfit: np.ndarray) -> np.ndarray:
    """Flag the libraries whose misfit exceeds `_MAX_MISFIT` and is an outlier on the log scale."""
    return (misfit > _MAX_MISFIT) & (_compute_robust_z(np.log(np.maximum(misfit, 1e-12))) > _OUTLIER_Z)
