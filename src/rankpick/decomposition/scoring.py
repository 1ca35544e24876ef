"""Unshrunk scores and residuals of samples under fixed loadings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankpick.decomposition.blocks import DataBlock, WeightedMatrix, split_feature_factor
from rankpick.decomposition.projection import SampleProjector

_MIN_UNUSUAL_RATIO = 1.5  # out-of-sample residuals are somewhat larger even for typical samples
_UNUSUAL_Z = 4.0
_MIN_MEASURED_SHARE = 0.05  # of a component's sum of squares, in the blocks that a sample has
_CHUNK_CELLS = 2**19


class SampleScores(NamedTuple):
    scores: np.ndarray  # (n_samples, rank), NaN where a score is not identified
    unit_variances: np.ndarray  # the same shape, per unit of residual variance
    residual_rms: np.ndarray  # (n_samples,), weighted by the blocks' precision


def score_samples(blocks: Sequence[DataBlock], factors: Sequence[np.ndarray]) -> SampleScores:
    """Project `blocks` on `factors` by generalized least squares. The sample factor, `factors[1]`, is ignored."""
    projector = SampleProjector(blocks)
    scores, unit_variances = projector.project(factors)
    # An unidentified score still has a fitted value. A negligible ridge selects the minimum-norm solution.
    fitted_scores = projector.project(factors, ridge=1e-8)[0] if np.isnan(scores).any() else scores
    fitted_factors = [factors[0], np.nan_to_num(fitted_scores), *factors[2:]]
    squares, degrees_of_freedom = np.zeros((2, len(scores)))
    for block, loadings in zip(blocks, split_feature_factor(factors[0], blocks), strict=True):
        design, samples, matrix = block.compute_design(fitted_factors), block.indices[0], block.matrix
        step = max(1, _CHUNK_CELLS // len(design))
        for start in range(0, len(matrix), step):
            residuals = matrix[start : start + step] - loadings[start : start + step] @ design.T
            products = residuals * WeightedMatrix(residuals, block.precision).weighted
            observed = ~np.isnan(products).reshape(len(products), len(samples), -1)
            squares[samples] += np.nansum(products, axis=0).reshape(len(samples), -1).sum(axis=1)
            degrees_of_freedom[samples] += observed.sum(axis=0).sum(axis=1)
            if block.precision.correlation == 1:  # each feature's level in each sample is a free parameter
                degrees_of_freedom[samples] -= observed.any(axis=2).sum(axis=0)
    variances = np.maximum(squares, 0) / np.where(degrees_of_freedom > 0, degrees_of_freedom, np.nan)
    return SampleScores(scores, unit_variances, np.sqrt(variances))


def mask_unmeasured_scores(scores: np.ndarray, blocks: Sequence[DataBlock], shares: np.ndarray) -> np.ndarray:
    """Return `scores` (n_samples, rank) with NaN where a sample's blocks hold almost none of a component.

    `shares` (n_blocks, rank) is each block's share of each component's sum of squares.
    """
    measured_shares = np.zeros_like(scores)
    for block, share in zip(blocks, shares, strict=True):
        measured_shares[block.indices[0]] += share
    return np.where(measured_shares < _MIN_MEASURED_SHARE, np.nan, scores)


def estimate_robust_sd(values: np.ndarray) -> float:
    """Return the median absolute deviation, scaled to the SD of a normal distribution. NaN is ignored."""
    return float(1.4826 * np.nanmedian(np.abs(values - np.nanmedian(values))))


def compare_residuals(residual_rms: np.ndarray, training_rms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `residual_rms` over the median of `training_rms`, and a mask of the outliers on the log scale."""
    training_logs = np.log(training_rms[training_rms > 0])
    if not training_logs.size:
        return np.full(len(residual_rms), np.nan), np.zeros(len(residual_rms), dtype=bool)
    median = np.median(training_logs)
    ratios, robust_sd = residual_rms / np.exp(median), estimate_robust_sd(training_logs)
    return ratios, ratios > max(_MIN_UNUSUAL_RATIO, np.exp(_UNUSUAL_Z * robust_sd))
