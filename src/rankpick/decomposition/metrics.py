"""The prediction error of a CP model on held-out data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankpick.decomposition.blocks import DataBlock, TensorOrBlocks, WeightedMatrix, split_feature_factor, to_blocks
from rankpick.decomposition.projection import Offsets, SampleProjector

FEW_FEATURES = 50  # below this count a component may depend on one or two features
_FOLD_COUNT = 5


class ResidualMoments(NamedTuple):
    """Each feature's W-weighted sums over its observed values x and residuals e. All have shape (n_features,)."""

    counts: np.ndarray  # 1ᵀW1
    degrees_of_freedom: np.ndarray  # the rank of W
    values: np.ndarray  # 1ᵀWx
    squares: np.ndarray  # xᵀWx
    residuals: np.ndarray  # 1ᵀWe
    products: np.ndarray  # xᵀWe
    squared_errors: np.ndarray  # eᵀWe


def _compute_offset_design(block: DataBlock, factors: Sequence[np.ndarray], offset: np.ndarray | None) -> np.ndarray:
    design = block.compute_design(factors)
    return (design if offset is None else design - offset).mT


def compute_residual_moments(
    data: TensorOrBlocks, factors: Sequence[np.ndarray], offsets: Offsets = None
) -> ResidualMoments:
    """Compare data with a model that has loadings for their samples. `factors` carry the weights."""
    blocks = to_blocks(data)
    parts = zip(blocks, split_feature_factor(factors[0], blocks), offsets or [None] * len(blocks), strict=True)
    moments = [
        WeightedMatrix(block.matrix, block.precision).compute_moments(a, _compute_offset_design(block, factors, offset))
        for block, a, offset in parts
    ]
    return ResidualMoments(*np.concatenate(moments, axis=1))


def _assign_folds(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random partition of range(count) as a (fold count, size) array, padded with `count`."""
    folds = np.full((_FOLD_COUNT, -(-count // _FOLD_COUNT)), count)
    for fold, members in zip(folds, np.array_split(rng.permutation(count), _FOLD_COUNT), strict=True):
        fold[: len(members)] = members
    return folds


class _FeatureRotation:
    """Scores each fold of a block's features, given the other folds."""

    def __init__(self, block: DataBlock, rng: np.random.Generator) -> None:
        self._folds = _assign_folds(len(block.values), rng)
        self._positions = self._folds.argsort(axis=None)[: len(block.values)]
        values = block.matrix.take(self._folds, axis=0, mode="clip")
        values[self._folds == len(block.values)] = np.nan
        self.data = WeightedMatrix(values, block.precision)

    def arrange_loadings(self, loadings: np.ndarray) -> np.ndarray:
        return loadings.take(self._folds, axis=0, mode="clip")

    def combine_equations(self, equations: np.ndarray) -> np.ndarray:
        return equations.sum(axis=0) - equations

    def compute_moments(self, loadings: np.ndarray, designs: np.ndarray) -> np.ndarray:
        moments = self.data.compute_moments(loadings, designs)
        return moments.reshape(len(moments), -1).take(self._positions, axis=1)


class _CellRotation:
    """Scores each fold of every sample's cells, conditional on the other folds."""

    def __init__(self, block: DataBlock, rng: np.random.Generator) -> None:
        values = block.values.reshape(*block.values.shape[:2], -1)
        cell_count = values.shape[0] * values.shape[2]
        scored = np.zeros((_FOLD_COUNT, cell_count + 1), dtype=bool)
        np.put_along_axis(scored, _assign_folds(cell_count, rng), True, axis=1)
        kept = np.where(scored[:, :-1].reshape(_FOLD_COUNT, len(values), 1, -1), np.nan, values)
        self.data = WeightedMatrix(kept.reshape(_FOLD_COUNT, *block.matrix.shape), block.precision)
        self._all_cells = WeightedMatrix(block.matrix, block.precision)

    def arrange_loadings(self, loadings: np.ndarray) -> np.ndarray:
        return loadings

    def combine_equations(self, equations: np.ndarray) -> np.ndarray:
        return equations

    def compute_moments(self, loadings: np.ndarray, designs: np.ndarray) -> np.ndarray:
        """A conditional quadratic form is the joint one minus the marginal one of the conditioning cells."""
        joint, marginal = (data.compute_moments(loadings, designs) for data in (self._all_cells, self.data))
        return (joint - marginal).sum(axis=1)


class HeldOutScorer:
    """Scores a model on held-out samples, for which it has no loadings.

    Scoring the cells that determined a sample's loadings would reward every added component. So each random fifth of
    the features, or of a sample's cells, is predicted from loadings that are fitted to the other four fifths.
    """

    def __init__(self, data: TensorOrBlocks, rotate_cells: bool | Sequence[bool], rng: np.random.Generator) -> None:
        self._projector = SampleProjector(data)
        blocks = self._projector.blocks
        self._rotations = [
            _CellRotation(block, rng) if by_cell else _FeatureRotation(block, rng)
            for block, by_cell in zip(blocks, np.broadcast_to(rotate_cells, len(blocks)), strict=True)
        ]

    def compute_moments(
        self, factors: Sequence[np.ndarray], noise_sd: float, nonneg: bool, offsets: Offsets = None
    ) -> ResidualMoments:
        """Score a training fit. The mean squares of `factors[1]` are the prior variances of the held-out loadings."""
        projector, blocks = self._projector, self._projector.blocks
        feature_factors = split_feature_factor(factors[0], blocks)
        parts = [
            (block, rotation, rotation.arrange_loadings(loadings), offset)
            for block, rotation, loadings, offset in zip(
                blocks, self._rotations, feature_factors, offsets or [None] * len(blocks), strict=True
            )
        ]
        equations = sum(
            rotation.combine_equations(projector.compute_block_equations(block, rotation.data, a, factors, offset))
            for block, rotation, a, offset in parts
        )
        squares = [np.einsum("ir,ir->r", factor, factor) for factor in factors]
        scales = np.prod([squares[0], *squares[2:]], axis=0)
        active = scales * squares[1] > 0
        ridge = np.where(active, noise_sd**2 * len(factors[1]) / np.where(active, squares[1], 1) + 1e-9 * scales, 1)
        samples = projector.solve_equations(np.asarray(equations), ridge, nonneg)
        predicted = [factors[0], samples, *factors[2:]]
        moments = [
            rotation.compute_moments(a, _compute_offset_design(block, predicted, offset))
            for block, rotation, a, offset in parts
        ]
        return ResidualMoments(*np.concatenate(moments, axis=1))


def compute_squared_errors(moments: ResidualMoments, means: np.ndarray) -> tuple[float, float, float]:
    """Return the weighted SSE of the model, of predicting zero, and of predicting `means` (n_features,)."""
    mean_errors = moments.squares - 2 * means * moments.values + moments.counts * means**2
    return float(moments.squared_errors.sum()), float(moments.squares.sum()), float(mean_errors.sum())


def compute_within_feature_covariance(moments: ResidualMoments) -> tuple[float, float]:
    """Return the summed within-feature cross-product of data and prediction, and its variance under permutation."""
    has_mean = moments.counts > 1e-9  # W may already remove the mean
    counts = np.where(has_mean, moments.counts, np.inf)
    predicted = moments.values - moments.residuals
    predicted_squares = moments.squares - 2 * moments.products + moments.squared_errors
    covariance = moments.squares - moments.products - moments.values * predicted / counts
    variation = np.maximum(moments.squares - moments.values**2 / counts, 0)
    predicted_variation = np.maximum(predicted_squares - predicted**2 / counts, 0)
    freedom = np.maximum(moments.degrees_of_freedom - has_mean, 1)
    return float(covariance.sum()), float((variation * predicted_variation / freedom).sum())
