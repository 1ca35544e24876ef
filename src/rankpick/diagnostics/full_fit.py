"""The fit of one rank and λ to all the data, with its offsets, signs and scales fixed by convention."""

from typing import Any

import numpy as np

from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.factors import normalize_columns
from rankpick.decomposition.metrics import compute_residual_moments
from rankpick.decomposition.nuisance import make_centering_precision
from rankpick.decomposition.projection import fit_component_weights
from rankpick.model_selection.reproducibility import UnitFactors
from rankpick.model_selection.splitters import Splitter
from rankpick.model_selection.training import Candidate, FitContext, TrainingSet

_MIN_CONSTANT_COSINE = 0.5  # a column closer than this to the constant vector has one dominant sign


def _has_dominant_sign(factor: np.ndarray) -> np.ndarray:
    return np.abs(factor.sum(axis=0)) > _MIN_CONSTANT_COSINE * np.sqrt(len(factor))


def _compute_signs(factor: np.ndarray, axis: int) -> np.ndarray:
    """Return +1 where the largest feature or sample loadings are positive, or a profile is positive or else rises."""
    orientation = (factor * np.abs(factor)).sum(axis=0)
    if axis > 1:
        factor, change = normalize_columns(factor)[0], factor - factor[0]
        largest_change = np.take_along_axis(change, np.abs(change).argmax(axis=0)[None], axis=0)[0]
        orientation = np.where(_has_dominant_sign(factor), factor.sum(axis=0), largest_change)
    return np.where(orientation < 0, -1.0, 1.0)


def _normalize_signs(factors: UnitFactors, context: FitContext) -> None:
    """Move the signs to the first unconstrained mode, in place, so that a positive feature loading means a rise.

    Where the sample loadings have mixed signs there is no common rise, so the features are made mostly positive.
    """
    free_axes = [axis for axis in range(len(factors)) if not context.nonneg[axis]]
    for axis in free_axes[1:]:
        parts: list[tuple[Any, np.ndarray]] = [(slice(None), factors[free_axes[0]])]
        if axis > 1 and free_axes[0] == 0:  # each block orients its own rows
            own_rows = [np.sort(block.indices[axis - 1]) for block in context.blocks]
            parts = list(zip(own_rows, context.split_features(factors[0]), strict=True))
        original = factors[axis].copy()
        for rows, loadings in parts:
            signs = _compute_signs(original[rows], axis)
            factors[axis][rows] = original[rows] * signs
            loadings *= signs
    if free_axes[:2] == [0, 1]:
        signs = np.where(_has_dominant_sign(factors[1]), 1.0, _compute_signs(factors[0], 0))
        factors[0] *= signs
        factors[1] *= signs


def _center_unidentified_mode(factors: UnitFactors, context: FitContext) -> None:
    """Give mean 0, in place, to a mode whose offset the fixed effects absorb, unless it is constrained."""
    centers = {block.design.center for block in context.blocks}
    axis = 1 if centers == {"across_samples"} else 2 if centers == {"within_sample"} and len(factors) == 3 else None
    if axis and not (context.nonneg[axis] or context.sparse[axis]):
        factors[axis] = factors[axis].copy()
        for rows in [slice(None)] if axis == 1 else [block.indices[1] for block in context.blocks]:
            factors[axis][rows] -= factors[axis][rows].mean(axis=0)


def refit_weights(training: TrainingSet, factors: UnitFactors) -> tuple[UnitFactors, np.ndarray]:
    """Return unit-norm factors and their least-squares weights. Each block has its own, since λ shrinks each apart."""
    factors, loadings = [normalize_columns(factor)[0] for factor in factors], []
    for block, own in zip(training.blocks, training.context.split_features(factors[0]), strict=True):
        own = normalize_columns(own)[0]
        loadings.append(own * fit_component_weights([block], [own, *factors[1:]])[0])
    features, weights = normalize_columns(np.vstack(loadings))
    return [np.where(weights > 0, factor, 0.0) for factor in (features, *factors[1:])], weights


def compute_explained(blocks: list[DataBlock], factors: UnitFactors, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the share of the centered sum of squares of `blocks` that each component explains, and their sum."""
    centered = [DataBlock(block.values, block.indices, make_centering_precision(block.precision)) for block in blocks]
    moments = compute_residual_moments(centered, [factors[0] * weights, *factors[1:]])
    total = 1 - moments.squared_errors.sum() / (moments.squares.sum() or 1.0)
    squares = weights**2 * fit_component_weights(centered, factors)[1] * factors[0].any(axis=0)
    return total * squares / (squares.sum() or 1.0), float(total)


def fit_full_data(
    context: FitContext, candidate: Candidate, start_count: int, splitter: Splitter
) -> tuple[UnitFactors, dict[str, Any]]:
    """Fit all the data at `candidate`, and refit the weights without the penalty."""
    training, (unpenalized, estimator) = context.full_set, context.fit_full_set(candidate, start_count, splitter)
    factors = list(estimator.factors_)
    _center_unidentified_mode(factors, context)
    factors, weights = refit_weights(training, factors)
    _normalize_signs(factors, context)
    explained, total_explained = compute_explained(training.blocks, factors, weights)
    return [factor + 0.0 for factor in factors], {  # + 0.0 converts -0.0 to 0.0
        "weights": weights,
        "explained": explained,
        "total_explained": total_explained,
        "noise_sd": unpenalized.noise_sd_,
        "objective": estimator.loss_[-1],
        "converged": estimator.converged_,
        "starts_agreeing": unpenalized.starts_agreeing_,
    }
