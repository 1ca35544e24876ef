"""Select each component's features by data splitting, at a false discovery rate (Dai, Lin, Xing and Liu 2023)."""

import numpy as np

from rankpick.decomposition.blocks import DataBlock, Precision, WeightedMatrix
from rankpick.decomposition.projection import compute_normal_equations
from rankpick.model_selection.plan import SearchPlan
from rankpick.model_selection.splitters import HalfSplitter, RandomStream, Splitter

# Both halves share the chance effects of the full data, so a simple majority would exceed the rate.
MEMBER_REPEATS, MEMBER_VOTES = 10, 9
_CANDIDATE_COUNT = 40  # halvings, from which each component takes those that divide it
_MIN_HALF_SHARE = 0.2  # of a component's squared scores, in each half
_MIN_EIGENVALUE = 0.05  # of the scores' correlation matrix; weaker directions are not adjusted for


def _draw_half(splitter: Splitter, block: DataBlock, repeat: int) -> np.ndarray:
    """Return a mask of the libraries of half of the samples, or of half of the libraries if samples are too few."""
    if isinstance(splitter, HalfSplitter):
        return np.isin(block.indices[0], splitter.split(repeat)[0].train).repeat(block.values[0, 0].size)
    return splitter.make_rng(repeat, RandomStream.MEMBER_HALVES).permutation(block.values[0].size) % 2 == 0


def compute_t_statistics(
    rows: np.ndarray, scores: np.ndarray, precision: Precision, is_relative: bool = False
) -> np.ndarray:
    """Regress `rows` (n_features, n_libraries) on `scores` (n_libraries, rank), and return moderated t statistics.

    Nearly collinear scores get the minimum-norm slopes. Exact adjustment would leave none of them any feature. If the
    values are relative to their library, its normalization adds one slope to all features, so the median is removed.
    """
    data = WeightedMatrix(rows, precision)
    targets = data.weighted @ scores
    if data.shares_precision:
        grams = data.precision.apply(scores.T) @ scores
    else:
        grams = compute_normal_equations(rows.T, scores, precision)[0]
    squares = np.diagonal(grams, axis1=-2, axis2=-1)
    scales = np.where(squares > 1e-9 * (scores**2).sum(axis=0).max(), squares, np.inf)[..., None] ** -0.5
    eigenvalues, vectors = np.linalg.eigh(grams * scales * scales.mT)
    roots = scales * vectors / np.sqrt(np.where(eigenvalues > _MIN_EIGENVALUE, eigenvalues, np.inf))[..., None, :]
    projections = np.vecmat(targets, roots)
    degrees_of_freedom = np.maximum(data.precision.degrees_of_freedom - scores.shape[1], 1)
    variances = np.maximum(data.squares - np.vecdot(projections, projections), 0) / degrees_of_freedom
    # Shrink each residual variance halfway to the median, since few libraries estimate it poorly.
    variances = (variances + np.median(variances)) / 2 + 1e-12 * (data.squares.mean() or 1.0)
    slopes = np.matvec(roots, projections)
    if is_relative:
        slopes -= np.median(slopes, axis=0)
    return slopes / np.sqrt(np.maximum(np.vecdot(roots, roots), 1e-300) * variances[:, None])


def select_by_mirror_statistic(products: np.ndarray, fdr: float) -> np.ndarray:
    """Select the largest `products`. Null ones are symmetric about 0, so negatives estimate the false positives."""
    ordered = products[np.argsort(-np.abs(products))]
    estimated_fdr = np.cumsum(ordered < 0) / np.maximum(np.cumsum(ordered > 0), 1)
    passing = np.flatnonzero((estimated_fdr <= fdr) & (ordered > 0))
    return products >= (ordered[passing[-1]] if len(passing) else np.inf)


def find_members(plan: SearchPlan, index: int, loadings: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Flag the features that `MEMBER_VOTES` of `MEMBER_REPEATS` halvings select with the sign of their loading.

    In block `index`, `loadings` and the result are (n_features, rank), and `scores` is (n_libraries, rank). A halving
    that puts nearly all of a component's responders in one half says nothing about its members, and is replaced.
    """
    block, is_relative = plan.fit_context.full_set.blocks[index], plan.fit_context.blocks[index].design.is_relative
    halves = np.array([_draw_half(plan.stability_splitter, block, repeat) for repeat in range(_CANDIDATE_COUNT)])
    squares = np.array(
        [
            [np.vecdot(block.precision.restrict(mask).apply(scores.T), scores.T) for mask in (half, ~half)]
            for half in halves
        ]
    )
    balance = np.minimum(squares.min(axis=1) / np.maximum(squares.sum(axis=1), 1e-300), _MIN_HALF_SHARE)
    chosen = np.argsort(-balance, axis=0, kind="stable")[:MEMBER_REPEATS]
    votes = np.zeros(loadings.shape)
    for repeat in np.unique(chosen):
        # Each half fits its own fixed effects, so that its errors are independent of the other half's.
        first, second = (
            compute_t_statistics(
                block.matrix[:, libraries], scores[libraries], block.precision.take(libraries), is_relative
            )
            for libraries in map(np.flatnonzero, (halves[repeat], ~halves[repeat]))
        )
        for column in np.flatnonzero((chosen == repeat).any(axis=0)):
            is_selected = select_by_mirror_statistic(first[:, column] * second[:, column], plan.settings.fdr)
            votes[:, column] += is_selected & (first[:, column] * loadings[:, column] > 0)
    return votes >= MEMBER_VOTES
