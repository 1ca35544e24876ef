"""Estimation of the fixed effects, the feature scales and the within-subject correlation of one tensor."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rankpick.config.data import Preprocess
from rankpick.decomposition.blocks import DataBlock, Precision, WeightedMatrix
from rankpick.io import Dataset
from rankpick.preprocessing.nuisance import NuisanceDesign, compute_feature_means, make_nuisance_design

_MAX_CORRELATION = 0.95
_MAX_CORRELATION_FEATURES = 1000  # evenly spaced features that estimate ρ


def _get_subjects(shape: tuple[int, ...]) -> np.ndarray:
    """Return the entry of each library of a tensor with the samples on axis 1."""
    return np.arange(shape[1]).repeat(np.prod(shape[2:], dtype=int))


def estimate_bulk_variance(matrix: np.ndarray, degrees_of_freedom: int) -> float:
    """Estimate the noise variance from the median singular value, which a few components do not move.

    The rows of `matrix` lie in a space of dimension `degrees_of_freedom`.
    """
    short, long = sorted((len(matrix), degrees_of_freedom))
    gram = matrix.T @ matrix if matrix.shape[1] < len(matrix) else matrix @ matrix.T
    # The denominator approximates the median of the Marchenko–Pastur distribution to within 2%.
    return max(float(np.median(np.linalg.eigvalsh(gram)[-short:])), 0.0) / (long - short / 3)


def _estimate_correlation(residuals: np.ndarray, precision: Precision) -> float:
    """Estimate ρ by one-way ANOVA of `residuals` (n_features, n_entries, n_times; NaN if missing) from `precision`.

    Components that differ between subjects inflate the median feature's estimate, and unequal feature variances
    inflate the estimate from the median singular values, so the smaller is taken.
    """
    observed, subjects = ~np.isnan(residuals), _get_subjects(residuals.shape)
    libraries, counts = precision.observed.reshape(residuals.shape[1:]), observed.sum(axis=2)
    residuals = np.where(observed, residuals, 0)
    time_means = residuals.sum(axis=1, keepdims=True) / np.maximum(observed.sum(axis=1, keepdims=True), 1)
    residuals = (residuals - time_means) * observed
    within_df = int(Precision(precision.fixed_effects, subjects, 1.0, precision.observed).degrees_of_freedom)
    between_df = int(precision.degrees_of_freedom) - within_df
    if np.abs(time_means).max() > 1e-9 * np.abs(residuals).max():
        within_df -= int(np.count_nonzero(libraries.any(axis=0))) - 1
    if min(within_df, between_df) < 1:
        return 0.0
    means = residuals.sum(axis=2) / np.maximum(counts, 1)
    # Rescale a feature with missing cells to the degrees of freedom of a complete one.
    sample_counts, sample_count = np.count_nonzero(counts, axis=1), np.count_nonzero(libraries.any(axis=1))
    within_shares = np.maximum(counts.sum(axis=1) - sample_counts, 1) / (libraries.sum() - sample_count)
    between = means * np.sqrt(counts * sample_count / np.maximum(sample_counts, 1)[:, None])
    within = ((residuals - means[..., None]) * observed)[:, libraries] / np.sqrt(within_shares)[:, None]
    between_squares = np.r_[estimate_bulk_variance(between, between_df), (between**2).sum(axis=1) / between_df]
    within_squares = np.r_[estimate_bulk_variance(within, within_df), (within**2).sum(axis=1) / within_df]
    level_variances = (between_squares - within_squares) / counts[counts > 0].mean()
    bulk, *by_feature = level_variances / np.maximum(level_variances + within_squares, 1e-300)
    return float(np.clip(min(bulk, np.median(by_feature)), 0, _MAX_CORRELATION))


def _compute_scales(residuals: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return each feature's SD, or 1 where it is only rounding error. `residuals` has the NaN of `matrix`."""
    counts = np.count_nonzero(~np.isnan(matrix), axis=1)
    variances = compute_feature_means((residuals - compute_feature_means(residuals)[:, None]) ** 2)
    sds = np.sqrt(variances * counts / np.maximum(counts - 1, 1))
    return np.where(sds > 1e-12 * np.sqrt(compute_feature_means(matrix**2)), sds, 1.0)


def make_centering_precision(precision: Precision) -> Precision:
    """Return the projection that removes what `precision` removes, without its weighting of subject levels."""
    correlation = float(precision.correlation == 1)
    return Precision(precision.fixed_effects, precision.subjects, correlation, precision.observed)


def _compute_residuals(matrix: np.ndarray, precision: Precision) -> np.ndarray:
    return np.where(np.isnan(matrix), np.nan, WeightedMatrix(matrix, precision).weighted)


def center_values(block: DataBlock) -> np.ndarray:
    """Return the (n_features, n_libraries) least-squares residuals of a block on what its W removes, with its NaN."""
    return _compute_residuals(block.matrix, make_centering_precision(block.precision))


@dataclass(frozen=True, eq=False)
class FittedNuisance:
    """The part of a model that is not components. It can be applied to new samples."""

    keys: tuple[str, ...]  # the fixed effects that the training data had
    numeric: tuple[str, ...]  # this and the next two are as in `NuisanceDesign`
    center: bool | str | None
    remove: tuple[str, ...]
    effect_means: np.ndarray  # (n_effects,) subtracted from the columns of the design
    coefficients: np.ndarray  # (n_features, n_effects) in the data's units
    scales: np.ndarray  # (n_features,) divisors
    correlation: float  # ρ, within subjects

    @classmethod
    def fit(cls, design: NuisanceDesign, values: np.ndarray, entries: np.ndarray) -> Self:
        """Fit to `values` (n_features, len(entries), ...), as if there were no components. See `absorb`."""
        matrix, subjects = values.reshape(len(values), -1), _get_subjects(values.shape)
        observed = ~np.isnan(matrix).all(axis=0)
        effects = design.effects[entries].reshape(len(subjects), len(design.keys))[observed]
        is_numeric = np.isin(design.keys, design.numeric)
        is_seen = is_numeric | effects.any(axis=0)
        # Without `center`, the effects are contrasts, so that the overall means stay in the data.
        means = np.where(np.ptp(effects, axis=0) > 0, effects.mean(axis=0), effects[0])
        means = (means * (is_numeric | (not design.center)))[is_seen]
        keys = tuple(key for key, seen in zip(design.keys, is_seen, strict=True) if seen)
        coefficients, scales = np.zeros((len(matrix), len(keys))), np.ones(len(matrix))
        if design.center:  # where a feature lacks a batch, its overall mean stands in
            coefficients[:, 0] = np.nan_to_num(compute_feature_means(matrix))
        nuisance = cls(
            keys, design.numeric, design.center, design.remove, means, coefficients, scales, design.correlation or 0.0
        )
        precision = nuisance.make_precision(design, entries).restrict(observed)
        if design.scale:
            nuisance = replace(nuisance, scales=_compute_scales(_compute_residuals(matrix, precision), matrix))
        if design.correlation is None:
            rows = slice(None, None, -(-len(matrix) // _MAX_CORRELATION_FEATURES))
            residuals = _compute_residuals(matrix[rows], precision) / nuisance.scales[rows, None]
            residuals = residuals.reshape(len(residuals), len(entries), -1)
            nuisance = replace(nuisance, correlation=_estimate_correlation(residuals, precision))
        return nuisance.absorb(nuisance.adjust(design, values, entries).matrix, design, entries) if keys else nuisance

    def absorb(self, residuals: np.ndarray, design: NuisanceDesign, entries: np.ndarray) -> Self:
        """Return a copy that also removes the fixed effects in the scaled `residuals` (n_features, n_libraries)."""
        increments = self.make_precision(design, entries).fit_fixed_effects(residuals)
        return replace(self, coefficients=self.coefficients + increments * self.scales[:, None])

    def select_effects(self, design: NuisanceDesign, entries: np.ndarray) -> np.ndarray:
        """Return the columns `keys` of the design for `entries`, less `effect_means`: (n_libraries, n_effects)."""
        effects = design.effects[entries].reshape(len(entries) * design.effects.shape[1], len(design.keys))
        columns = dict(zip(design.keys, effects.T, strict=True))
        selected = np.array([columns.get(key, np.zeros(len(effects))) for key in self.keys])
        return np.nan_to_num(selected.reshape(len(self.keys), len(effects)).T - self.effect_means)

    def make_precision(self, design: NuisanceDesign, entries: np.ndarray) -> Precision:
        """Return W for fitting `entries`: every fixed effect is free."""
        subjects = _get_subjects((0, len(entries), design.effects.shape[1]))
        return Precision(self.select_effects(design, entries), subjects, self.correlation)

    def adjust(self, design: NuisanceDesign, values: np.ndarray, entries: np.ndarray) -> DataBlock:
        """Subtract the fixed effects and scale. The block's W leaves free only the effects that are not in `keys`."""
        matrix, subjects = values.reshape(len(values), -1), _get_subjects(values.shape)
        adjusted = self.coefficients @ self.select_effects(design, entries).T
        np.subtract(matrix, adjusted, out=adjusted)
        adjusted /= self.scales[:, None]
        unseen = design.effects[entries][..., ~np.isin(design.keys, self.keys)]
        unseen = unseen.reshape(len(subjects), unseen.shape[-1])
        if unseen.size:
            unseen = unseen * ~np.isnan(matrix).all(axis=0)[:, None]
        precision = Precision(unseen[:, unseen.any(axis=0)], subjects, self.correlation)
        return DataBlock(adjusted.reshape(values.shape), precision=precision)

    def adjust_dataset(self, dataset: Dataset) -> DataBlock:
        """Apply `adjust` to a dataset that has the model's features and times. The samples move to axis 1."""
        settings = Preprocess.model_construct(center=self.center, remove=list(self.remove))
        design = make_nuisance_design(dataset, settings, numeric=self.numeric, training_keys=self.keys)
        values = np.moveaxis(dataset.values, dataset.sample_axis, 1)
        return self.adjust(design, values, np.arange(values.shape[1]))
