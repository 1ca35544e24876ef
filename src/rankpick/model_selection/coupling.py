"""How blocks are coupled: the factor rows that they share, and the weights that make them comparable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.factors import normalize_columns
from rankpick.decomposition.nuisance import center_values, estimate_bulk_variance
from rankpick.io import Dataset
from rankpick.io.blocks import get_factor_axes
from rankpick.io.labels import LabelMatcher
from rankpick.model_selection.training import FitContext, TrainingSet

_MIN_NOISE_SHARE = 1e-4  # of the mean square, so that a block without noise has a finite weight
_STRONG_SIGNAL = 10  # times the sum of squares of a block's strongest noise component
_MAX_FEATURE_NOISE = 1.5  # times the weight of a block's strongest noise component


def assign_factor_rows(datasets: Sequence[Dataset], position: int) -> list[np.ndarray]:
    """Return each block's rows in the factor at `position`, which is 2 or more.

    Blocks with the same labels, in any order, share rows. Blocks that lack the mode share one further row.
    """
    row_labels: list[tuple[str, ...]] = []
    rows = []
    for dataset in datasets:
        axes, start = get_factor_axes(dataset), 0
        labels = dataset.labels[axes[position]] if position < len(axes) else ("(none)",)
        for known in row_labels:
            indices = LabelMatcher(known).find(labels)
            if sorted(indices) == list(range(len(known))):
                break
            start += len(known)
        else:
            row_labels.append(labels)
            indices = np.arange(len(labels))
        rows.append(start + indices)
    return rows


def _whiten_block(block: DataBlock) -> np.ndarray:
    """Return the centered values in the observed libraries, with ρ removed."""
    observed = block.precision.observed.reshape(block.values.shape[1], -1)
    residuals = np.nan_to_num(center_values(block)).reshape(-1, *observed.shape)
    counts, correlation = np.maximum(observed.sum(axis=1, keepdims=True), 1), block.precision.correlation
    level_scales = np.sqrt((1 - correlation) / (1 - correlation + counts * correlation))
    residuals -= (1 - level_scales) * residuals.sum(axis=2, keepdims=True) / counts
    return residuals[:, observed]


def _estimate_noise_variance(matrix: np.ndarray, degrees_of_freedom: int) -> float:
    if not (matrix := matrix[matrix.any(axis=1)]).size:
        return 1.0
    return max(estimate_bulk_variance(matrix, degrees_of_freedom), _MIN_NOISE_SHARE * float(np.mean(matrix**2)))


def _estimate_signal(matrix: np.ndarray, degrees_of_freedom: int) -> tuple[float, float, np.ndarray]:
    """Return the noise variance, the sum of squares above the noise in variances, and the basis of that signal."""
    variance, matrix = _estimate_noise_variance(matrix, degrees_of_freedom), matrix[matrix.any(axis=1)]
    _, singular_values, basis = np.linalg.svd(matrix, full_matrices=False)
    excess = singular_values**2 / variance - np.sqrt([len(matrix), degrees_of_freedom]).sum() ** 2
    return variance, excess[excess > 0].sum(), basis[excess > 0]


class _BlockStatistics(NamedTuple):
    feature_scales: np.ndarray  # divisors, so that no feature's own noise makes a strong component
    noise_sd: float
    noise_weight: float  # of the strongest noise component, in SDs
    signal: float  # over that weight squared
    correlated_signal: float  # the same for standardized features, to which unequal noise variances add nothing


def _measure_block(block: DataBlock) -> _BlockStatistics:
    matrix, degrees_of_freedom = _whiten_block(block), max(int(block.precision.degrees_of_freedom), 1)
    feature_weight = np.sqrt(block.values.shape[1:]).sum()  # of a component fitted to one feature's noise, in its SDs
    noise_weight = feature_weight + np.sqrt(np.count_nonzero(matrix.any(axis=1)))
    _, correlated_signal, basis = _estimate_signal(normalize_columns(matrix.T)[0].T, degrees_of_freedom)
    own_sds = np.linalg.norm(matrix - matrix @ basis.T @ basis, axis=1) / np.sqrt(degrees_of_freedom)
    bulk_sd = np.sqrt(_estimate_noise_variance(matrix, degrees_of_freedom))
    scales = np.maximum(own_sds * feature_weight / (_MAX_FEATURE_NOISE * bulk_sd * noise_weight), 1)
    variance, signal, _ = _estimate_signal(matrix / scales[:, None], degrees_of_freedom)
    return _BlockStatistics(
        scales, np.sqrt(variance), noise_weight, *np.divide([signal, correlated_signal], noise_weight**2)
    )


def weight_blocks(context: FitContext, user_weights: Sequence[float]) -> FitContext:
    """Weight the blocks to equal sums of squares above their noise, then by `user_weights`.

    That would inflate a block of noise, so a weak signal is weighted down, until the block's strongest noise
    component equals that of the block with the most signal. The weighted data have a pooled noise SD of 1. Each
    `penalty_weight` is the block's weighted noise SD, so that λ is the same number of standard errors in every block.
    A single block keeps its units.
    """
    if len(context.blocks) == 1:
        return context
    training = TrainingSet(context)
    feature_scales, *statistics = zip(*map(_measure_block, training.blocks), strict=True)
    noise_sds, noise_weights, signals, correlated_signals = np.array(statistics)
    signals = np.maximum(signals, _STRONG_SIGNAL)
    noise_squares = np.maximum(np.minimum(correlated_signals / _STRONG_SIGNAL, 1) / signals, 1 / signals.max())
    weighted_sds = np.array(user_weights) * np.sqrt(noise_squares) / noise_weights
    cell_counts = [np.count_nonzero(~np.isnan(block.values)) for block in training.blocks]
    weighted_sds /= np.sqrt(np.average(weighted_sds**2, weights=cell_counts))
    blocks = [
        replace(block, weight=float(weighted_sd / noise_sd), penalty_weight=float(weighted_sd), feature_scales=scales)
        for block, noise_sd, weighted_sd, scales in zip(
            context.blocks, noise_sds, weighted_sds, feature_scales, strict=True
        )
    ]
    return replace(context, blocks=tuple(blocks))
