"""Decide in which blocks each component is present."""

from collections.abc import Sequence

import numpy as np

from rankpick.decomposition.blocks import DataBlock, split_feature_factor
from rankpick.decomposition.factors import normalize_columns
from rankpick.decomposition.projection import SampleProjector
from rankpick.model_selection.training import TrainingSet

PRESENCE_ALPHA = 0.01
_MIN_STRENGTH = 1e-4  # of a component's weight; the solver leaves rounding error where it removes a block
_SIGN_FLIP_COUNT = 999
_MAX_CHUNK_SIZE = 2**22  # numbers that the flipped scores and their products hold at a time


def _score_without_block(training: TrainingSet, factors: Sequence[np.ndarray], index: int) -> np.ndarray:
    """Return the (n_entries, rank) sample scores from all blocks but `index`, with 0 where they give none."""
    test_set = training.make_test_set(np.arange(len(factors[1])))
    blocks, offsets = test_set.blocks, training.compute_offsets(factors, test_set.effects)
    loadings = split_feature_factor(factors[0], blocks)
    del blocks[index], offsets[index], loadings[index]
    scores = SampleProjector(blocks).project([np.vstack(loadings), *factors[1:]], ridge=1e-8, offsets=offsets)[0]
    return np.pad(np.nan_to_num(scores), [(0, len(factors[1]) - len(scores)), (0, 0)])


def _test_scores(block: DataBlock, other_design: np.ndarray, scores: np.ndarray, signs: np.ndarray) -> float:
    """Test whether `scores` (n_entries,) predict the block at any time, given the other components' library scores.

    There are two statistics, which centering does not bias: the regression sum of squares over all features, and the
    largest share of one feature's, for a short member list. The first row of `signs` (n_flips, n_entries) is all ones.
    """
    weighted_design = block.precision.apply(other_design.T)
    projector = np.linalg.pinv(weighted_design @ other_design, rtol=1e-10, hermitian=True) @ weighted_design

    def remove_others(rows: np.ndarray) -> np.ndarray:
        weighted = block.precision.apply(rows) - rows @ weighted_design.T @ projector
        return weighted.reshape(len(rows), len(scores), -1)

    residuals = remove_others(np.nan_to_num(block.matrix))
    statistics: list[tuple[float, float]] = []
    totals = np.maximum((residuals**2).sum(axis=(1, 2)), 1e-300)
    for flipped in np.array_split(signs * scores, 1 + len(signs) * max(block.matrix.shape) // _MAX_CHUNK_SIZE):
        squares, norms = np.zeros((len(flipped), len(residuals))), np.zeros(len(flipped))
        for time, indicator in enumerate(np.eye(residuals.shape[2])):
            squares += (flipped @ np.ascontiguousarray(residuals[:, :, time]).T) ** 2
            norms += np.vecdot(remove_others(np.kron(flipped, indicator))[:, :, time], flipped)
        squares /= np.where(norms > 1e-9 * (scores @ scores), norms, np.inf)[:, None]
        statistics += zip(squares.sum(axis=1), (squares / totals).max(axis=1), strict=True)
    return min(2 * np.mean(np.array(statistics) >= np.multiply(statistics[0], 1 - 1e-9), axis=0).min(), 1.0)


def find_presence(
    training: TrainingSet, factors: Sequence[np.ndarray], units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the blocks in which each component is present, and the p-values, both (n_blocks, rank).

    A component is present in its strongest block, and in another that its scores predict when they are estimated
    without that block. Flipping the signs of whole `units` keeps the correlations between features and between times.
    """
    p_values, strengths = np.empty((2, len(training.blocks), factors[0].shape[1]))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SIGN_FLIP_COUNT + 1, units.max() + 1))
    signs[0] = 1
    for index, loadings in enumerate(split_feature_factor(factors[0], training.blocks)):
        block = training.blocks[index]
        rows, (design, norms) = block.indices[0], normalize_columns(block.compute_design(factors))
        strengths[index] = np.linalg.norm(loadings, axis=0) * norms
        for component, scores in enumerate(_score_without_block(training, factors, index)[rows].T):
            other_design = np.delete(design, component, axis=1)
            p_values[index, component] = _test_scores(block, other_design, scores, signs[:, units[rows]])
    relative_strengths = strengths / np.maximum(strengths.max(axis=0), 1e-300)
    return (relative_strengths == 1) | ((relative_strengths > _MIN_STRENGTH) & (p_values <= PRESENCE_ALPHA)), p_values
